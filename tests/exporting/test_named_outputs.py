"""The exported files and the predictions of models that give several labels or a grade."""

import csv
import json
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import run_command
from PIL import Image

import kcotton


@pytest.mark.parametrize(
    ("schema_name", "classes"), [("labels_grade", ["mildew", "rust"]), ("grade", [])]
)
def test_files_alone_give_the_prediction(schema_name, classes, exported_tasks):
    directory = exported_tasks(schema_name) / "export"
    photo = directory / "test_photo.png"
    pixels = np.asarray(Image.open(photo), "float32")[None]
    (expected,) = kcotton.predict(directory / "model.tflite", photo)
    run_signature = Interpreter(str(directory / "model.tflite")).get_signature_runner()
    saved_model = tf.saved_model.load(str(directory / "saved_model"))
    probabilities = {"grade_probabilities": expected.grade_probabilities}
    probabilities |= {"probabilities": expected.probabilities} if classes else {}
    for outputs in (run_signature(photo=pixels), saved_model.serve(pixels)):
        assert set(outputs) == {*probabilities, "not_sure"}
        for name, values in probabilities.items():
            np.testing.assert_allclose(outputs[name][0], list(values.values()), atol=1e-3)

    with zipfile.ZipFile(directory / "model.tflite") as archive:
        task = json.loads(archive.read("kcotton.json"))["task"]
        assert archive.read("grades.txt").split() == list(saved_model.grades().numpy())
    assert (task["classes"], task["schema"]["grades"]) == (classes, ["0", "1", "2", "3"])
    assert len(task["thresholds"]) == len(classes)
    np.testing.assert_allclose(saved_model.thresholds(), task["thresholds"], atol=1e-6)


def test_csv_json_and_dataframe_agree(exported_tasks, toy_tasks):
    arguments = exported_tasks("labels_grade"), toy_tasks / "new"
    entries = json.loads(run_command("predict", *arguments, "--json").stdout)
    rows = list(csv.DictReader(run_command("predict", *arguments, "--csv").stdout.splitlines()))
    table = kcotton.predict(*arguments).to_pandas()
    headings = ["path", "label", "reason", "grade", "expected_grade", "mildew", "rust"]
    assert list(table) == list(rows[0]) == [*headings, *(f"grade {rank}" for rank in range(4))]
    assert table["grade"].dropna().tolist() == [item["grade"] for item in entries if item["label"]]
    assert [row["label"] for row in rows] == [item["label"] or "not_sure" for item in entries]
    (plant,) = json.loads(run_command("predict", *arguments, "--combine", "--json").stdout)
    assert plant["labels"] == sorted({name for item in entries for name in item["labels"] or ()})
