"""`kcotton.load` and `kcotton.predict`, as a notebook uses them."""

import io
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import get_probabilities, run_command
from PIL import Image

import kcotton
from kcotton import KcottonError
from kcotton.inference.prediction import Prediction, Predictions


@pytest.fixture(scope="module")
def model(exported):
    return kcotton.load(exported)


@pytest.fixture
def photo(sample):
    return sample / "images/synthetic_bacterial_blight/00.png"


def test_predict_is_identical_for_every_input_type(model, photo):
    array = np.asarray(Image.open(photo))
    forms = [photo, str(photo), photo.read_bytes(), io.BytesIO(photo.read_bytes())]
    forms += [
        Image.open(photo),
        array,
        array / 255 * 1.000001,
        array.astype("float32"),
        array.astype(int),
    ]
    forms += [array.astype("uint16") * 257, np.dstack([array, np.full(array.shape[:2], 255)])]
    expected = get_probabilities(model.predict(photo))
    np.testing.assert_allclose(get_probabilities(model.predict(forms)), expected.repeat(11, 0))
    assert [len(model.predict(inputs)) for inputs in (array, np.stack([array] * 3), [])] == [
        1,
        3,
        0,
    ]
    assert len(model.predict(pd.Series([str(photo)] * 2))) == 2


def test_predict_applies_exif_orientation_without_mutating_image(model, photo, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.open(photo).resize((300, 100)).save(tmp_path / "turned.png", exif=exif)
    image = Image.open(tmp_path / "turned.png")
    from_file, from_image = model.predict([tmp_path / "turned.png", image])
    assert from_image.probabilities == from_file.probabilities
    assert image.size == (300, 100)
    heat = model.heatmap(image)
    assert (heat.shape, heat.dtype, heat.min(), heat.max()) == ((300, 100), "float32", 0, 1)
    assert not np.array_equal(
        heat, model.heatmap(image, target=min(model.classes, key=from_file.probabilities.get))
    )


@pytest.mark.parametrize(
    ("photos", "message"),
    [
        (None, "not NoneType"),
        ([3], "not int"),
        ({"a": 1}, "not dict"),
        (np.zeros((3, 20, 20)), "shape"),
        (np.zeros((0, 0, 3)), "shape"),
        (np.full((9, 9, 3), -1.0), "before any normalising"),
        (np.full((9, 9, 3), np.nan), "from 0 to 255"),
    ],
)
def test_predict_rejects_invalid_inputs(model, photos, message):
    with pytest.raises(KcottonError, match=message):
        model.predict(photos)


def test_calls_reject_invalid_arguments(model, exported, photo):
    for call in (
        lambda: kcotton.load(None),
        lambda: kcotton.run("concat", data=3),
        lambda: kcotton.audit("leaves", settings=["split.seed=1"]),
        lambda: kcotton.explain(exported, np.zeros((9, 9, 3))),
    ):
        with pytest.raises(KcottonError, match="must be a"):
            call()
    with pytest.raises(KcottonError, match="Did you mean 'gradcam'"):
        model.heatmap(photo, method="gradcom")
    with pytest.raises(KcottonError, match="needs the run directory"):
        kcotton.load(exported / "export/model.tflite").heatmap(photo)


def test_embed_returns_one_row_for_each_photo(model, exported, photo):
    other_photo = photo.parents[1] / "synthetic_healthy/00.png"
    vectors = model.embed([photo, np.asarray(Image.open(photo)), other_photo])
    assert (vectors.ndim, len(vectors), vectors.dtype) == (2, 3, "float32")
    np.testing.assert_allclose(vectors[0], vectors[1], atol=1e-4)
    assert not np.allclose(vectors[0], vectors[2], atol=1e-2)
    assert model.embed(photo.parent).shape == (10, vectors.shape[1])
    with pytest.raises(KcottonError, match="at least one photo"):
        model.embed([])
    with pytest.raises(KcottonError, match="needs the run directory"):
        kcotton.load(exported / "export/model.tflite").embed(photo)


def test_results_convert_to_dataframes(model, trained, photo):
    table = model.predict([photo, b"no photo"]).to_pandas()
    assert list(table.columns) == ["path", "label", "reason", *model.classes]
    assert table[model.classes].sum(axis=1).tolist() == pytest.approx([1, 0])
    assert list(kcotton.compare(trained).to_pandas()["name"]) == ["trained"]
    colliding_columns = Predictions(
        [Prediction("a.jpg", "label", {"label": 1.0})], ["label"]
    ).to_pandas()
    assert list(colliding_columns.columns) == ["path", "label", "reason", "label (class)"]


@pytest.mark.slow
def test_predict_is_thread_safe_and_preserves_standard_streams(exported, sample):
    code = """
import sys, kcotton
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

run, files = Path(sys.argv[1]), sorted(Path(sys.argv[2]).glob("*/0[01].png"))

def predict_photo(number):
    print("working", file=sys.stderr)
    model = run if number % 12 else run / "model.keras"
    return list(kcotton.predict(model, files[number % 8])[0].probabilities.values())

with ThreadPoolExecutor(6) as pool:
    answers = list(pool.map(predict_photo, range(24)))
print(max(abs(a - b) for n in range(24) for a, b in zip(answers[n], answers[n % 8])) < 1e-3)
"""
    line = [sys.executable, "-P", "-c", code, exported, sample / "images"]
    done = subprocess.run(line, capture_output=True, text=True)
    # TensorFlow and LiteRT log to standard error too, since a Python call does not redirect it.
    assert (done.stdout, done.stderr.count("working")) == ("True\n", 24)


def test_non_ascii_csv_has_byte_order_mark(exported, photo, tmp_path):
    run = shutil.copytree(exported / "export", tmp_path / "algodón")
    accented = shutil.copy(photo, tmp_path / "hoja-ñ.png")
    assert run_command("predict", run, accented, "--csv").stdout.startswith("\ufeffpath,label")
    assert run_command("predict", run, photo, "--csv").stdout.startswith("path,label")
