"""Each command with a small backbone, from 100 photos to 15,000."""

import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import kcotton
from benchmarks.bench import Bench, print_row, time_command
from kcotton.datasets.discovery import find_photos
from kcotton.utils.files import write_atomically
from kcotton.utils.parallel import map_in_threads


def run(bench: Bench) -> None:
    sets = {
        "100 photos": create_dataset(bench.work, 100),
        "cotton4": bench.data / "cotton4",
        "15,000 photos": create_dataset(bench.work, 15_000),
    }
    for name, directory in sets.items():
        with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
            _measure_commands(name, directory, Path(scratch, "run"), Path(scratch, "cache"), bench)


def _measure_commands(name: str, directory: Path, out: Path, cache: Path, bench: Bench) -> None:
    # One view, or a set of distinct photos would get three times cotton4's work.
    recipe = ["run", "quick", "--data", directory, "--out", out, "--set=augment.views=1"]
    tiny, files = bench.get_trained_run("tiny"), find_photos([directory])
    first = min(directory.iterdir()).name
    lines = {
        "audit": [*recipe, "--until=audit"],
        "train and evaluate": [*recipe, "--until=evaluate"],
        "export": ["export", out, "--format=tflite"],
        "compare": ["compare", out],
        "predict, tiny model": ["predict", tiny, directory],
        "evaluate, tiny model": ["evaluate", tiny, directory, f"--map={first}=bacterial_blight"],
    }
    for description, line in lines.items():
        elapsed_seconds, memory = time_command(*line, cache=cache)
        print_row(
            f"{description}, {name} ({elapsed_seconds:.0f} s, {memory:.1f} GB)",
            elapsed_seconds / len(files) * 1000,
            "ms a photo",
        )
    start_time = time.perf_counter()
    kcotton.predict(tiny, files)
    print_row(
        f"kcotton.predict, {name}",
        (time.perf_counter() - start_time) / len(files) * 1000,
        "ms a photo",
    )


def create_dataset(work: Path, count: int) -> Path:
    """Distinct textures in four tints. One in a hundred is 12 megapixels."""
    directory = work / f"textures-{count}"

    def write_random_photo(number: int) -> None:
        rng = np.random.default_rng(number)
        layers = (
            cv2.resize(rng.standard_normal((n, n, 3), "float32"), (256, 256)) for n in (6, 20, 64)
        )
        image = Image.fromarray(
            (sum(layers) * 25 + np.eye(4, 3)[number % 4] * 30 + 110).clip(0, 255).astype("uint8")
        )
        (scratch / str(number % 4)).mkdir(parents=True, exist_ok=True)
        (image if number % 100 else image.resize((4000, 3000))).save(
            scratch / f"{number % 4}/{number}.jpg"
        )

    if not directory.exists():
        with write_atomically(directory) as scratch:
            list(map_in_threads(write_random_photo, range(count)))
    return directory
