"""The values that the two papers publish. CITATION.cff names both. Fractions run from 0 to 1."""

type Figures = dict[str, float | None]

# fmt: off
FUSION_METRIC_KEYS = (
    "accuracy", "low", "high", "balanced_accuracy", "macro_precision", "weighted_precision",
    "macro_recall", "weighted_recall", "macro_f1", "weighted_f1", "kappa", "mcc", "macro_auc",
    "weighted_auc",
)
# Tables 7 and 9, by backbone or fusion.
_FUSION_METRICS = {
    "resnet50": (.8596, .813, .912, .8587, .8659, .8648, .8587,
                 .8596, .8590, .8589, .8127, .8147, .9673, .9671),
    "efficientnet_b0": (.9181, .877, .953, .9175, .9179, .9182, .9175,
                        .9181, .9176, .9181, .8908, .8908, .9875, .9876),
    "densenet121": (.9240, .883, .962, .9234, .9262, .9264, .9234,
                    .9240, .9237, .9241, .8986, .8993, .9858, .9859),
    "mobilenetv2": (.9006, .854, .947, .9004, .9016, .9017, .9004,
                    .9006, .8997, .8999, .8674, .8682, .9815, .9814),
    "vit_base": (.9649, .930, .988, .9643, .9648, .9650, .9643,
                 .9649, .9642, .9646, .9532, .9534, .9994, .9995),
    "deit_small": (.8713, .821, .918, .8710, .8885, .8881, .8710,
                   .8713, .8731, .8732, .8284, .8328, .9818, .9819),
    "concat": (.9942, .982, 1, .9940, .9942, .9943, .9940,
               .9942, .9940, .9942, .9922, .9922, .9999, .9999),
    "cross_attention": (.9708, .947, .994, .9710, .9717, .9722, .9710,
                        .9708, .9709, .9710, .9610, .9613, .9996, .9996),
    "alpha": (.9532, .918, .982, .9528, .9531, .9532, .9528,
              .9532, .9528, .9531, .9376, .9377, .9979, .9980),
    "average": (.9766, .953, .994, .9766, .9770, .9774, .9766,
                .9766, .9765, .9767, .9688, .9690, .9998, .9998),
    "masked_concat": (.9883, .971, 1, .9881, .9884, .9886, .9881,
                      .9883, .9880, .9882, .9844, .9845, .9997, .9997),
}
# fmt: on

FUSION_COST_KEYS = ("giga_multiply_adds", "million_parameters", "latency_ms", "size_mib")
# Tables 8 and 10.
_FUSION_COSTS = {
    "resnet50": (4.132, 23.516, 140.33, 89.91),
    "efficientnet_b0": (0.41387, 4.013, 57.13, 15.47),
    "densenet121": (2.896, 6.958, 149.67, 26.86),
    "mobilenetv2": (0.326212, 2.229, 40.67, 8.63),
    "vit_base": (16.848, 85.611, 346.87, 327.31),
    "deit_small": (4.241, 21.572, 106.07, 82.66),
    "concat": (19.745, 93.612, 552.74, 358.18),
    "cross_attention": (19.744, 93.055, 516.54, 357.06),
    "alpha": (19.744, 92.569, 503.00, 354.20),
    "average": (19.744, 92.569, 500.81, 354.17),
    "masked_concat": (19.744, 92.733, 557.74, 354.83),
}
FUSION_MODELS: dict[str, Figures] = {
    name: dict(
        zip(FUSION_METRIC_KEYS + FUSION_COST_KEYS, metrics + _FUSION_COSTS[name], strict=True)
    )
    for name, metrics in _FUSION_METRICS.items()
}

CAM_SCORE_KEYS = ("pointing_game", "iou", "auc", "localisation")
# Table 11, followed by the combined score of Table 12.
_CAM_SCORES = {
    "gradcam": (0.583, 0.330, 0.674, 0.336, 0.682),
    "gradcam++": (0.500, 0.451, 0.742, 0.413, 0.707),
    "scorecam": (0.417, 0.435, 0.750, 0.413, 0.700),
    "layercam": (0.417, 0.433, 0.748, 0.441, 0.695),
    "eigencam": (0.750, 0.457, 0.806, 0.613, 0.906),
    "ablationcam": (0.500, 0.322, 0.638, 0.301, 0.564),
}
CAM_METHODS: dict[str, Figures] = {
    name: {
        **dict(zip(CAM_SCORE_KEYS, scores, strict=True)),
        "mean": sum(scores) / len(scores),
        "normalised_mean": combined,
    }
    for name, (*scores, combined) in _CAM_SCORES.items()
}

# The CottonLeafNet paper's datasets, by class count.
COTTONLEAFNET_DATASETS = {6: "D1", 4: "D2", 8: "D1+D2"}
# By study, dataset and model: only what the paper's text states, since its tables were unavailable.
COTTONLEAFNET_MODELS: dict[tuple[str, str, str], Figures] = {
    ("test", "D1", "cottonleafnet"): {
        "accuracy": 0.9833,
        "low": 0.9667,
        "high": 0.9958,
        "macro_f1": 0.9833,
        "kappa": 0.9800,
        "mean_brier": 0.0051,
        "macro_precision": 0.9838,
        "mean_npv": 0.9967,
        "training_seconds": 994.87,
        "latency_ms": 510,
        "attention_gain": 0.0041,
        "outside_accuracy": 0.8717,
    },
    ("test", "D1", "efficientnet_b0"): {"accuracy": 0.9750},
    ("test", "D1", "shufflenetv2"): {"attention_gain": 0.0542},
    ("test", "D1", "vgg19"): {"attention_gain": 0.0542},
    ("test", "D2", "cottonleafnet"): {
        "accuracy": 0.9943,
        "low": 0.9829,
        "high": 1,
        # The abstract's value. The conclusion has 0.9924, which is also its kappa.
        "macro_f1": 0.9942,
        "kappa": 0.9924,
        "macro_precision": 0.9943,
        "mean_npv": 0.9981,
        "training_seconds": 408.47,
        "latency_ms": 400,
        "attention_gain": 0.0172,
        "outside_accuracy": 0.9337,
    },
    ("test", "D2", "shufflenetv2"): {"attention_gain": 0.120},
    ("test", "D1+D2", "cottonleafnet"): {
        # The abstract's value. The results section has 0.9904.
        "accuracy": 0.9908,
        "macro_precision": 0.9908,
        "macro_recall": 0.9904,
        "macro_f1": 0.9904,
        "outside_accuracy": 0.8305,
    },
    ("imbalance", "D1", "cottonleafnet"): {"macro_f1": 0.9857, "weighted_f1": 0.9858},
    ("imbalance", "D2", "cottonleafnet"): {"macro_f1": 0.9930, "weighted_f1": 0.9930},
    ("folds", "D1", "cottonleafnet"): {"fold_mean": 0.9956, "fold_deviation": 0.0022},
    ("folds", "D2", "cottonleafnet"): {"fold_mean": 0.9985, "fold_deviation": 0.0009},
}
# Table 5: ROC AUC and PR AUC, by dataset and by a substring of the class's lowercase name.
COTTONLEAFNET_CLASSES = {
    "D1": {"aphid": (0.9999, 0.9994), "army": (1, 1), "blight": (1, 1), "target": (0.9975, 0.9917)},
    "D2": {"blight": (1, 1), "curl": (1, 1), "healthy": (1, 1), "wilt": (0.9991, 0.9972)},
}
