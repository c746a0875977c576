"""Heatmaps of the fused model, beside pytorch-grad-cam and plain tf-keras-vis."""

import time
from pathlib import Path

# Before TensorFlow, whose LLVM would clash with PyTorch's.
import torch._dynamo  # isort: skip
import numpy as np
import pytorch_grad_cam
import torch

from benchmarks.bench import Bench, measure_seconds, print_row
from benchmarks.peers import Fused
from kcotton.recipe.schema import Explain
from kcotton.utils import backend

PEERS = {
    "gradcam": "GradCAM",
    "gradcam++": "GradCAMPlusPlus",
    "layercam": "LayerCAM",
    "eigencam": "EigenCAM",
    "ablationcam": "AblationCAM",
}
ABLATED_FRACTION = 1 / 8


def run(bench: Bench) -> None:
    backend.import_keras()
    from kcotton.xai.explainer import open_explainer
    from kcotton.xai.heatmaps import compute_heatmap

    explainer = open_explainer(bench.get_trained_run("concat", "evaluate") / "model.keras")
    pixels = explainer.classifier.preprocessor.read(bench.list_photos("cotton6", 3)[1])

    def compute_heatmaps(*methods: str, **settings: object) -> list[np.ndarray]:
        activations = explainer.compute_activations(pixels, settings=Explain(**settings))
        return [compute_heatmap(method, activations).render(224, 224) for method in methods]

    # In pairs, since the machine's speed drifts by more than the difference.
    compute_heatmaps(*PEERS)
    ratios = [
        _time_call(lambda: compute_heatmaps(*PEERS))[0] / _time_call(compute_heatmaps)[0]
        for _ in range(15)
    ]
    print_row("all five cheap CAMs, both branches", float(np.median(ratios)), "forward passes")
    print_row("detail", measure_seconds(lambda: compute_heatmaps("detail")), "s")
    print_row(
        "gradcam",
        measure_seconds(lambda: compute_heatmaps("gradcam"), 7),
        "s",
        "tf-keras-vis",
        _time_tf_keras_vis(explainer, pixels),
    )
    model, photo = Fused(), torch.rand(1, 3, 224, 224)
    for method, name in PEERS.items():
        peer_seconds = _time_peer(name, model, photo)
        print_row(
            method,
            measure_seconds(lambda m=method: compute_heatmaps(m), 7),
            "s",
            "pytorch-grad-cam",
            peer_seconds,
        )
    compute_heatmaps("scorecam", scorecam_channels=2)
    print_row("scorecam", _time_call(lambda: compute_heatmaps("scorecam"))[0], "s")
    for recipe in ("tiny", "best"):
        _compare_scorecam_with_exact(bench, recipe)


def _time_peer(name: str, model: Fused, photo: torch.Tensor) -> float:
    method, layers = getattr(pytorch_grad_cam, name), [model.cnn.features.norm5]
    if name != "AblationCAM":
        with method(model, layers) as cam:
            return measure_seconds(lambda: cam(photo, None))
    # It runs the whole model once per channel, so the total time is extrapolated.
    with method(model, layers, ratio_channels_to_ablate=ABLATED_FRACTION) as cam:
        return _time_call(lambda: cam(photo, None))[0] / ABLATED_FRACTION


def _compare_scorecam_with_exact(bench: Bench, recipe: str) -> None:
    from kcotton.xai.explainer import open_explainer
    from kcotton.xai.faithfulness import compute_rank_correlation
    from kcotton.xai.heatmaps import compute_heatmap

    explainer = open_explainer(bench.get_trained_run(recipe, "evaluate") / "model.keras")

    def compute_scorecam(file: Path, channels: int | str) -> np.ndarray:
        pixels = explainer.classifier.preprocessor.read(file)
        activations = explainer.compute_activations(
            pixels, settings=Explain(scorecam_channels=channels)
        )
        return compute_heatmap("scorecam", activations).render(224, 224)

    exact = {file: compute_scorecam(file, "all") for file in bench.list_photos("cotton6", 3)}
    for channels in (12, 24, 48):
        correlations = [
            compute_rank_correlation(compute_scorecam(file, channels), expected)
            for file, expected in exact.items()
        ]
        print_row(
            f"{recipe}: scorecam's rank correlation at {channels} channels",
            np.mean(correlations),
            "",
        )


def _time_call(function):
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


def _time_tf_keras_vis(explainer, pixels: np.ndarray) -> float:
    import keras
    from tf_keras_vis.gradcam import Gradcam

    from kcotton.models.classifier import run_branches
    from kcotton.models.head import apply_head

    photo = keras.Input(pixels.shape)
    taps, cnn = run_branches(explainer.classifier.branches, photo), explainer.branch_names[0]
    taps[cnn, "pooled"] = keras.layers.GlobalAveragePooling2D()(
        keras.layers.Identity(name="tap")(taps[cnn, "map"])
    )
    cam = Gradcam(keras.Model(photo, apply_head(explainer.classifier.head, taps)), clone=False)
    options = {"penultimate_layer": "tap", "seek_penultimate_conv_layer": False}
    return measure_seconds(lambda: cam(lambda y: y[:, 0], pixels.astype("float32"), **options), 1)
