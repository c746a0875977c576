"""No information leaks from held-out photos into training."""

import shutil

import keras
import numpy as np
import pytest
from helpers import TINY
from PIL import Image, ImageOps

import kcotton

pytestmark = pytest.mark.usefixtures("fast_runs")


@pytest.mark.slow
def test_random_labels_give_chance_accuracy(sample, tmp_path):
    """The head memorizes its training rows, so any leak into a fold would score 100%."""
    for number, file in enumerate(sorted(sample.glob("images/*/*.png"))):
        directory = tmp_path / "leaves" / "ab"[number % 2]
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory / f"{number}.png")
        Image.open(file).save(directory / f"{number}-copy.jpg", quality=95)
    settings = TINY | {"train.epochs": 40, "augment.views": 1, "model.dropout": 0}
    metrics = kcotton.run(
        "concat", tmp_path / "leaves", tmp_path / "run", settings=settings, until="evaluate"
    )
    predictions = kcotton.predict(tmp_path / "run", tmp_path / "leaves/a")
    assert np.mean([prediction.probabilities["a"] > 0.5 for prediction in predictions]) > 0.7
    assert metrics["cv"]["accuracy"] < 0.7


def test_saved_weights_are_independent_of_test_split(sample, tmp_path):
    leaves = tmp_path / "leaves"
    for file in sample.glob("images/*/*.png"):
        split = {"00": "test", "01": "val"}.get(file.stem, "train")
        (leaves / split / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, leaves / split / file.parent.name)

    def train_and_load_model(name):
        kcotton.run("concat", leaves, tmp_path / name, settings=TINY, until="train")
        return keras.saving.load_model(tmp_path / name / "model.keras")

    before = train_and_load_model("before")
    for file in leaves.glob("test/*/*.png"):
        ImageOps.invert(Image.open(file)).save(file)
    after = train_and_load_model("after")

    # Threads add in any order, which moves the last digits.
    for old, new in zip(before.get_weights(), after.get_weights(), strict=True):
        np.testing.assert_allclose(old, new, atol=1e-4)
