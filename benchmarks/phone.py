"""Whether MediaPipe, which shrinks photos without smoothing, answers as `kcotton predict` does."""

import tempfile
from pathlib import Path

import mediapipe as mp
import numpy as np
from PIL import Image

import kcotton
from benchmarks.bench import Bench, print_row
from kcotton.recipe.catalog import NOT_SURE

# Sides, and the deviation of the grain that stands in for a sensor's noise.
KINDS = {"at 256 px": ((256, 256), 0), "enlarged to 12 megapixels, with grain": ((4000, 3000), 6)}


def run(bench: Bench) -> None:
    model = bench.get_trained_run("tiny") / "export" / "model.tflite"
    with mp.tasks.vision.ImageClassifier.create_from_model_path(str(model)) as classifier:
        for kind, (size, noise_std) in KINDS.items():
            with tempfile.TemporaryDirectory(dir=bench.work) as directory:
                _write_noisy_photos(
                    bench.list_photos("cotton4", 100), size, noise_std, Path(directory)
                )
                same = []
                for prediction in kcotton.predict(model, directory):
                    result = classifier.classify(mp.Image.create_from_file(prediction.path))
                    top = result.classifications[0].categories[0].category_name
                    same.append(top == (prediction.label or NOT_SURE))
            print_row(f"MediaPipe's answer is kcotton's, {kind}", 100 * np.mean(same), "%")


def _write_noisy_photos(
    files: list[Path], size: tuple[int, int], noise_std: int, directory: Path
) -> None:
    noise = np.random.default_rng(0).normal(0, noise_std, (*size[::-1], 1)).astype("int16")
    for number, file in enumerate(files):
        pixels = np.asarray(Image.open(file).convert("RGB").resize(size)) + noise
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(
            directory / f"{number}.jpg", quality=92
        )
