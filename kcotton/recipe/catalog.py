"""The valid names in a recipe. Imports no framework, so that validation is fast."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_TORCHVISION = "https://download.pytorch.org/models"


@dataclass(frozen=True)
class Backbone:
    """Where a network's weights are published, and its loader in `kcotton.backbones`."""

    source: str
    """`hf://owner/name@commit` pins the weights, so that a new upload changes no result."""
    loader: str = "hub"
    transformer: bool = False


BACKBONES = {
    "deit_small": Backbone(
        "hf://timm/deit_small_patch16_224.fb_in1k@91327a9c99f98fe6b524cd4d397b7226b80e1365",
        loader="deit",
        transformer=True,
    ),
    "densenet121": Backbone(
        "hf://timm/densenet121.tv_in1k@f0d0f2698a02cb133b09d48396db6e1e46fe9f3b"
    ),
    "dinov2_small": Backbone(
        "hf://facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056", transformer=True
    ),
    "efficientnet_b0": Backbone(
        "hf://timm/efficientnet_b0.ra_in1k@1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a"
    ),
    "mobilenetv2": Backbone(
        "hf://timm/mobilenetv2_100.ra_in1k@5afa12513b048c79b9147a5d210e9bdc50035481",
        loader="mobilenetv2",
    ),
    "mobilenetv4": Backbone(
        "hf://timm/mobilenetv4_conv_small.e2400_r224_in1k@331fb803779522b685cf942e15f914fb6741c1eb",
        loader="mobilenetv4",
    ),
    "resnet18": Backbone("hf://timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf"),
    "resnet50": Backbone("hf://timm/resnet50.a1_in1k@767268603ca0cb0bfe326fa87277f19c419566ef"),
    "resnet101": Backbone("hf://timm/resnet101.tv_in1k"),
    "shufflenetv2": Backbone(f"{_TORCHVISION}/shufflenetv2_x1-5666bf0f80.pth", "shufflenetv2"),
    "squeezenet": Backbone(f"{_TORCHVISION}/squeezenet1_1-b8a52dc0.pth", "squeezenet"),
    "vgg19": Backbone("hf://timm/vgg19.tv_in1k"),
    "vit_base": Backbone(
        "hf://google/vit-base-patch16-224@3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
        transformer=True,
    ),
}
PRESET_SCHEMES = ("hf://", "kaggle://", "preset://")

# Each has a builder in `models/fusions.py`.
FUSIONS = ("concat", "cross_attention", "alpha", "average", "masked_concat", "peaks")
# These fusions take each branch's feature map, where the others take its pooled vector.
MAP_FUSIONS = ("cross_attention", "peaks")
# These fusions take exactly two branches.
PAIRWISE_FUSIONS = ("cross_attention", "alpha")
# The build functions that `register_fusion` received in this process, by name.
REGISTERED_FUSIONS: dict[str, Callable[[list[Any]], Any]] = {}

# The heatmap methods that `xai.heatmaps.compute_heatmap` dispatches on.
METHODS = (
    "gradcam",
    "gradcam++",
    "scorecam",
    "layercam",
    "eigencam",
    "ablationcam",
    "detail",
    "centre",
    "random",
)
CONTROLS = ("centre", "random")

STAGES = ("audit", "train", "evaluate", "explain", "export")
FORMATS = ("saved_model", "tflite", "web")
NOT_SURE = "not_sure"

# A study's variant can name these as backbones: the best single one so far, on validation.
# The value says whether it is a transformer.
WINNERS = {"best_cnn": False, "best_transformer": True}

ENHANCED_EXPORT_ERROR = (
    "This model needs CLAHE and denoising, which an exported file cannot hold. Distil it into "
    "one that takes raw photos, with the settings distil.student=mobilenetv2 and "
    "distil.tune_teacher=true."
)


def get_branch_name(backbone: str) -> str:
    """Return the last component of `backbone` (a name, URL or path) as a valid layer name."""
    last_part = re.split(r"[/\\]", backbone.rstrip("/\\"))[-1]
    return re.sub(r"[^A-Za-z0-9]+", "_", last_part).strip("_") or "branch"


def is_backbone_source(name: str) -> bool:
    """Return whether `name` is a built-in backbone, a URL or a path, which need not exist."""
    return name in BACKBONES or "/" in name or "\\" in name or Path(name).is_dir()


def is_map_fusion(fusion: object, pool_first: bool) -> bool:
    """Return whether `fusion` reads feature maps. With `pool_first`, pooled vectors suffice."""
    return fusion in MAP_FUSIONS and not (pool_first and fusion == "cross_attention")


def list_fusions() -> list[str]:
    """Return the names of the built-in and registered fusions."""
    return [*FUSIONS, *REGISTERED_FUSIONS]


def get_default_hidden_units(fusion: object) -> list[int]:
    """Return the default hidden layer widths for `fusion`.

    `peaks` has none, since its head is applied at every spatial position.
    """
    return [] if fusion == "peaks" else [512, 256]


def get_default_dropout(fusion: object) -> float:
    return 0.0 if fusion == "peaks" else 0.3
