import io
import json
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import ModelT
from helpers import (
    TINY,
    create_random_classifier,
    create_toy_branch,
    create_toy_classifier,
    create_toy_photos,
    get_probabilities,
    read_rows,
    run_command,
    run_python,
)
from PIL import Image

import kcotton
from kcotton import KcottonError
from kcotton.backbones import load_branch
from kcotton.exporting.convert import convert
from kcotton.exporting.export import verify_file_in_batches
from kcotton.exporting.records import CheckSet
from kcotton.inference.predictor import LitePredictor
from kcotton.models.classifier import Classifier
from kcotton.recipe.catalog import FUSIONS
from kcotton.recipe.schema import Export
from kcotton.tasks.scores import Scores
from kcotton.utils.tensorflow_process import TensorFlowChild
from kcotton.web.service import InferenceService

_SIMPLE_FUSIONS = "alpha", "average", "masked_concat"


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"fusion": name}, marks=pytest.mark.slow if name in _SIMPLE_FUSIONS else ())
        for name in FUSIONS
        if name != "concat"
    ]
    + [{"fusion": "average", "attention": True, "class_of": (0, 1, 2, 1)}],
    ids=str,
)
def test_every_head_converts_with_built_in_ops(settings, tmp_path):
    create_toy_classifier(**settings).save(tmp_path / "m.keras")
    photos = create_toy_photos(3)
    converted = convert(
        tmp_path / "m.keras", tmp_path, Export(formats="tflite"), photos, photos[:0]
    )
    lite = LitePredictor(tmp_path / "model.tflite")
    np.testing.assert_allclose(lite.score(photos).values, converted.keras.values, atol=1e-3)
    assert "CUSTOM" not in lite.metadata.operators


def test_concat_converts_and_tensorflow_receives_only_ascii_paths(tmp_path, monkeypatch):
    home = tmp_path / "João"
    home.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    directories, save = [], tf.saved_model.save

    def record_and_save(module, directory, *arguments):
        directories.append(Path(directory).resolve())
        save(module, directory, *arguments)

    monkeypatch.setattr(tf.saved_model, "save", record_and_save)
    create_toy_classifier(fusion="concat").save(home / "m.keras")
    settings, photos = Export(formats=["tflite", "saved_model"]), create_toy_photos(2)
    converted = convert(home / "m.keras", home, settings, photos, photos[:0])
    assert [str(directory).isascii() for directory in directories] == [True, True]
    assert not any(directory.exists() for directory in directories)
    lite = LitePredictor(home / "model.tflite")
    np.testing.assert_allclose(lite.score(photos).values, converted.keras.values, atol=1e-3)
    assert "CUSTOM" not in lite.metadata.operators
    assert (home / "saved_model/variables/variables.index").is_file()
    np.testing.assert_allclose(converted.saved_model.values, converted.keras.values, atol=1e-3)


@pytest.mark.backends
def test_keras_tflite_and_saved_model_give_equal_probabilities(exported):
    photo = exported / "export/test_photo.png"
    expected = get_probabilities(kcotton.predict(exported / "model.keras", photo))[0]
    cli = json.loads(run_command("predict", exported, photo, "--json").stdout)[0]
    code = """
import json, sys
sys.modules["kcotton"] = sys.modules["keras"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
photo = tf.cast(tf.io.decode_png(tf.io.read_file(sys.argv[2]))[None], "float32")
print(json.dumps([model.serve(photo)[0].numpy().tolist(), model.labels()[-1].numpy().decode()]))
"""
    scores, last = run_python(
        code, exported / "export/saved_model", photo, KERAS_BACKEND="tensorflow"
    )
    np.testing.assert_allclose(list(cli["probabilities"].values()), expected, atol=1e-3)
    np.testing.assert_allclose(Scores(np.array([scores])).probabilities[0], expected, atol=1e-3)
    assert last == "not_sure"
    assert f"{scores[0]:.3f}" in (exported / "export/MODEL_CARD.md").read_text("utf-8")


def test_export_reuses_files_and_tflite_predicts_without_side_effects(exported, tmp_path):
    run = shutil.copytree(exported, tmp_path / "run")
    code = """
import json, logging, os, sys, kcotton
def get_state():
    streams = [os.fstat(descriptor).st_ino for descriptor in (1, 2)]
    loggers = logging.root.level, list(logging.root.handlers), logging.getLogger("tensorflow").level
    return os.getcwd(), os.environ.get("KERAS_BACKEND"), sys.stdout, sys.stderr, streams, loggers
def list_imported(*modules):
    return [name for name in modules if name in sys.modules]
state = get_state()
kcotton.predict(sys.argv[1], sys.argv[1] + "/export/test_photo.png")
imported = list_imported("keras", "tensorflow", "sklearn")
checks = kcotton.export(sys.argv[1], settings={"export.max_drop": 0.5})
imported += list_imported("keras", "tensorflow")
print(json.dumps([imported, get_state() == state, checks["files"], checks["max_drop"]]))
"""
    # A file that was converted again would have a new `latency_ms`.
    files = json.loads((exported / "export/checks.json").read_text("utf-8"))["files"]
    assert run_python(code, run) == [[], True, files, 0.5]
    assert (run / "export/saved_model/saved_model.pb").is_file()
    assert files["model.tflite"]["compared_photos"] >= files["model.tflite"]["photos"] > 0


@pytest.mark.reference
def test_mediapipe_matches_predict(exported, sample, tmp_path):
    for file in sample.glob("images/*/0[012].png"):
        Image.open(file).resize((2000, 1500)).save(tmp_path / f"{file.parent.name}{file.stem}.jpg")
    Image.new("RGB", (900, 900), "grey").save(tmp_path / "card.jpg")
    predictions = kcotton.predict(exported, [exported / "export/test_photo.png", tmp_path])
    # The manual's Android code halves a photo until it is under twice the model's size.
    halved_files = [tmp_path / f"halved{index}.png" for index in range(len(predictions) - 2)]
    for prediction, file in zip(predictions[2:], halved_files, strict=True):
        Image.open(prediction.path).reduce(8).save(file)
    code = """
import json, sys, mediapipe as mp
with mp.tasks.vision.ImageClassifier.create_from_model_path(sys.argv[1]) as classifier:
    results = [classifier.classify(mp.Image.create_from_file(file)) for file in sys.argv[2:]]
found = [result.classifications[0].categories for result in results]
print(json.dumps([{c.category_name: c.score for c in categories} for categories in found]))
"""
    named_scores = run_python(
        code, exported / "export/model.tflite", *(item.path for item in predictions), *halved_files
    )
    labels = [*predictions[0].probabilities, "not_sure"]
    mediapipe_scores = Scores(np.array([[item[name] for name in labels] for item in named_scores]))
    np.testing.assert_allclose(
        mediapipe_scores.probabilities[0], get_probabilities(predictions)[0], atol=1e-3
    )
    answers = [labels[answer] for answer in mediapipe_scores.answers]
    expected = [item.label or "not_sure" for item in predictions]
    assert predictions[1].label is None
    assert answers[:2] == expected[:2]
    assert np.mean(np.equal(answers[len(predictions) :], expected[2:])) >= 0.75
    # MediaPipe shrinks without smoothing. The detectors may abstain on that aliasing, but the most
    # probable class stays.
    top_classes = get_probabilities(predictions).argmax(axis=1)
    assert np.mean(mediapipe_scores.top_class[2 : len(predictions)] == top_classes[2:]) >= 0.75


@pytest.mark.usefixtures("no_xla")
def test_model_abstains_on_noise_and_uniform_gray(trained, tmp_path):
    Image.new("RGB", (200, 200), "grey").save(tmp_path / "card.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), "uint8")).save(
        tmp_path / "noise.png"
    )
    assert {(item.label, item.reason) for item in kcotton.predict(trained, tmp_path)} == {
        (None, "it is unlike the training photos")
    }


def test_int8_export_matches_keras_and_is_served_with_scorecam(tmp_path):
    photos = create_toy_photos(12)
    classifier = create_random_classifier(
        [create_toy_branch("cnn", 12, 8, 1)], photos, fusion="peaks"
    )
    classifier.save(tmp_path / "model.keras")
    settings = Export(formats="tflite", precision="int8", heatmap=True)
    converted = convert(tmp_path / "model.keras", tmp_path, settings, photos, photos)
    scores = LitePredictor(tmp_path / "model.tflite").score(photos)
    assert np.abs(scores.probabilities - converted.keras.probabilities).mean() < 0.05
    lite = Interpreter(str(tmp_path / "heatmap.tflite"))
    assert np.int8 in {tensor["dtype"] for tensor in lite.get_tensor_details()}
    assert [output["shape"].tolist() for output in lite.get_output_details()] == [[1, 4], [1, 4, 4]]

    Image.fromarray(photos[0].astype("uint8")).save(png := io.BytesIO(), "PNG")
    png.seek(0)
    (finding,) = InferenceService(tmp_path).predict_photos([("a", png)], "scorecam")
    assert [heatmap.size for heatmap in finding.heatmaps.values()] == [(32, 32)]
    np.testing.assert_allclose(
        get_probabilities([finding.prediction]), scores.probabilities[:1], atol=1e-4
    )


@pytest.mark.slow
def test_student_is_exported_in_int8_with_heatmap(sample, tmp_path):
    settings = TINY | {
        "model.backbones": ["resnet18"],
        "split.folds": 0,
        "distil.size": 96,
        "finetune.epochs": 1,
        "export.max_drop": 0.25,
        "distil.student": "mobilenetv2",
        "finetune.blocks": 7,
        "export.precision": "int8",
        "export.formats": ["tflite"],
        "stages": ["export"],
    }
    result = kcotton.run("tiny", sample, tmp_path / "r", settings=settings)
    assert "teacher_accuracy" in result["test"]
    assert (tmp_path / "r/export/model.tflite").stat().st_size < 5e6
    (student,) = Classifier.load(tmp_path / "r/model.keras").branches
    pretrained = load_branch("mobilenetv2", 96, None)
    changed = [
        not np.array_equal(student.get_layer(name).kernel, pretrained.get_layer(name).kernel)
        for name in ("block_5_project", "block_6_expand")
    ]
    assert changed == [False, True]
    lite = Interpreter(str(tmp_path / "r/export/heatmap.tflite"))
    assert [item["shape"].tolist() for item in lite.get_output_details()] == [[1, 5], [1, 3, 3]]
    photo = np.asarray(Image.open(tmp_path / "r/export/test_photo.png"), "float32")[None]
    lite.allocate_tensors()
    lite.set_tensor(lite.get_input_details()[0]["index"], photo)
    lite.invoke()
    scores, heatmap = (lite.get_tensor(item["index"])[0] for item in lite.get_output_details())
    head = Classifier.load(tmp_path / "r/model.keras").head
    position_logits = keras.Model(head.inputs, head.get_layer("mobilenetv2_logits").output)
    evidence = position_logits([student(photo)[0]]).numpy()[0, ..., scores[:-1].argmax()].clip(0)
    np.testing.assert_allclose(heatmap, evidence / evidence.max(), atol=0.25)
    unseen = [
        sample / row["path"]
        for row in read_rows(tmp_path / "r/split.csv")
        if row["split"] != "train"
    ]
    lite_probabilities, keras_probabilities = (
        get_probabilities(kcotton.predict(tmp_path / "r" / name, unseen))
        for name in ("", "model.keras")
    )
    assert np.abs(lite_probabilities - keras_probabilities).mean() < 0.1


def test_tflite_file_with_damaged_weights_is_refused(exported, sample, tmp_path):
    intact = LitePredictor(exported / "export/model.tflite")
    paths = sorted(sample.glob("images/*/*.png"))
    pixels = np.stack([intact.preprocessor.read(path) for path in paths])
    labels = np.searchsorted(intact.classes, [path.parent.name for path in paths])
    photos = CheckSet(labels, np.arange(len(paths)), np.ones(len(paths), bool))

    def verify_file(predictor):
        def load_batch(start):
            return pixels[start : start + 24], intact.score(pixels[start : start + 24])

        return verify_file_in_batches("m", predictor, photos, load_batch, Export(precision="int8"))

    assert verify_file(intact).same_answer == 1
    content = (exported / "export/model.tflite").read_bytes()
    buffers = ModelT.InitFromPackedBuf(content, 0).buffers
    weights = max((bytes(buffer.data) for buffer in buffers if buffer.data is not None), key=len)
    damaged = (np.frombuffer(weights, "float32") * -3).tobytes()
    (tmp_path / "damaged.tflite").write_bytes(content.replace(weights, damaged))
    with pytest.raises(KcottonError, match="not kept"):
        verify_file(LitePredictor(tmp_path / "damaged.tflite"))


def test_rerun_until_evaluate_keeps_the_export(exported, sample, tmp_path):
    run = shutil.copytree(exported, tmp_path / "run")
    changed = TINY | {"export.precision": "int8"}
    kcotton.run("concat", sample, run, settings=changed, until="evaluate")
    assert (run / "export/model.tflite").exists()
    assert not (run / "earlier").exists()
    assert "precision: float32" in (run / "recipe.yaml").read_text("utf-8")


def list_workers(earlier_children):
    started = set(psutil.Process().children()) - earlier_children
    return [child for child in started if "resource_tracker" not in " ".join(child.cmdline())]


def test_killed_converter_raises_a_clear_error():
    children = set(psutil.Process().children())
    with TensorFlowChild() as converter:
        (worker,) = list_workers(children)
        worker.kill()
        with pytest.raises(KcottonError, match="trained model is safe"):
            converter.call("os", "getpid")


def test_unused_converter_exits_with_its_context():
    children = set(psutil.Process().children())
    with TensorFlowChild():
        workers = list_workers(children)
    assert len(workers) == 1
    assert not workers[0].is_running()


def test_export_rejects_changed_photos(own_run, sample, tmp_path):
    changed = shutil.copytree(sample, tmp_path / "moved")
    (changed / "images/synthetic_healthy/00.png").unlink()
    with pytest.raises(KcottonError, match="not the photos"):
        kcotton.export(own_run, data=changed)
