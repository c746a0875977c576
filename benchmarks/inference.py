"""Prediction through each interface, beside timm."""

import timm
import torch

import kcotton
from benchmarks.bench import Bench, measure_seconds, print_row, time_command
from benchmarks.peers import Fused
from kcotton.inference.predictor import open_predictor


def run(bench: Bench) -> None:
    torch.set_grad_enabled(False)
    photo, fused, small = (
        torch.rand(1, 3, 224, 224),
        Fused(),
        timm.create_model("mobilenetv2_100").eval(),
    )
    peer_time, tiny = (
        measure_seconds(lambda: fused(photo), 9) * 1000,
        bench.get_trained_run("tiny"),
    )
    files = bench.list_photos("cotton4", 100)
    for name in ("concat", "field", "tiny"):
        model = open_predictor(bench.get_trained_run(name))
        pixels = model.preprocessor.read(files[0])[None]
        kcotton_time = measure_seconds(lambda m=model, x=pixels: m.score(x), 15) * 1000
        print_row(f"{name} TFLite file, one photo", kcotton_time, "ms", "timm fused", peer_time)
    print_row(
        "tiny TFLite file, one photo",
        kcotton_time,
        "ms",
        "timm MobileNetV2",
        measure_seconds(lambda: small(photo), 15) * 1000,
    )
    large = bench.write_large_photo()
    print_row("kcotton --help", measure_seconds(lambda: time_command("--help")), "s")
    print_row(
        "kcotton predict, one 12-megapixel photo",
        measure_seconds(lambda: time_command("predict", tiny, large)),
        "s",
    )
    print_row(
        "kcotton.predict, 100 photos",
        100 / measure_seconds(lambda: kcotton.predict(tiny, files)),
        "photos/s",
    )
    dataset_directory = bench.data / "cotton4"
    count = len(list(dataset_directory.glob("*/*")))
    print_row(
        "kcotton predict, cotton4",
        count / time_command("predict", tiny, dataset_directory)[0],
        "photos/s",
    )
