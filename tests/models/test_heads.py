import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import create_toy_classifier, create_toy_photos, run_python
from packaging.version import Version
from scipy.special import softmax

from kcotton import KcottonError
from kcotton.layers.core import SumSubclasses
from kcotton.layers.decision import DETECTORS, Decision
from kcotton.models.classifier import Classifier
from kcotton.models.head import (
    HeadConfig,
    call_model,
    create_head,
    create_position_model,
    set_output_biases,
)
from kcotton.recipe.catalog import FUSIONS
from kcotton.tasks.scores import AMBIGUOUS, MAYBE_DAMAGED, REASONS, UNFAMILIAR, Scores
from kcotton.tasks.single_label import SINGLE_LABEL

pytestmark = pytest.mark.backends
FORMAT_2 = Path(__file__).parents[1] / "stored" / "format-2"
HEADS = [{"fusion": name} for name in FUSIONS] + [
    {"fusion": "average", "attention": True, "class_of": (0, 1, 2, 1)},
    {"fusion": "peaks", "detectors": 2, "class_of": (0, 1, 2, 1)},
]


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def assert_close(tensor, expected):
    np.testing.assert_allclose(keras.ops.convert_to_numpy(tensor), expected, atol=1e-4)


def test_sum_subclasses_adds_probabilities():
    logits = sample_normal(2, 3)
    first, second, third = softmax(logits, 1).T
    assert_close(keras.ops.softmax(SumSubclasses((0, 1, 0))(logits)), np.c_[first + third, second])


def test_peaks_pools_each_detector_and_averages_their_maps():
    values = sample_normal(1, 2, 2, 6)
    head = create_head({"b": {"map": (2, 2, 6)}}, range(3), HeadConfig("peaks", detector_count=2))
    dense = head.get_layer("b_logits")
    assert not np.allclose(*np.hsplit(dense.get_weights()[0], 2))
    set_output_biases(head, SINGLE_LABEL.compute_prior_logits(np.array([4, 2, 1]), 7))
    dense.kernel.assign(np.eye(6, dtype="float32"))
    first, second = (tensor + np.log([1, 1 / 2, 1 / 4]) for tensor in np.split(values, 2, axis=-1))
    assert_close(
        call_model(head, [values]), sum(np.log(np.exp(x).mean((1, 2))) for x in (first, second)) / 2
    )
    assert_close(call_model(create_position_model(head), [values]), (first + second) / 2)


def test_peaks_applies_hidden_layers_and_dropout():
    head = create_toy_classifier(fusion="peaks", hidden=[5], dropout=0.2).head
    assert head.get_layer("cnn_hidden0").output.shape == (None, 4, 4, 5)
    assert head.get_layer("cnn_dropout0").rate == 0.2


def test_peaks_adds_class_token_logits():
    tap_shapes = {"b": {"map": (2, 2, 4), "class_token": (4,)}}
    model = create_head(tap_shapes, range(4), HeadConfig("peaks", class_token=True))
    model.get_layer("b_token").set_weights([np.eye(4)])
    assert_close(model([sample_normal(1, 2, 2, 4), sample_normal(1, 4)]), sample_normal(1, 4))


@pytest.mark.parametrize("settings", HEADS, ids=str)
def test_head_depends_on_both_branches_and_reloads(settings, tmp_path):
    classifier = create_toy_classifier(**settings)
    inputs = [sample_normal(8, *tensor.shape[1:]) for tensor in classifier.head.inputs]
    base = classifier.head.predict_on_batch(inputs)
    for signs in ((-1, 1), (1, -1)):
        moved = classifier.head.predict_on_batch(
            [x * sign for x, sign in zip(inputs, signs, strict=True)]
        )
        assert np.abs(moved - base).max() > 1e-3
    classifier.save(tmp_path / "m.keras")
    loaded = Classifier.load(tmp_path / "m.keras")
    assert (loaded.classes, [b.name for b in loaded.branches]) == (["a", "b", "c"], ["cnn", "vit"])
    assert_close(
        loaded.model.predict_on_batch(create_toy_photos(3)),
        classifier.model.predict_on_batch(create_toy_photos(3)),
    )


@pytest.mark.skipif(Version(keras.__version__) < Version("3.15"), reason="saved by a later Keras")
@pytest.mark.parametrize("fusion", FUSIONS)
def test_format_2_model_gives_stored_scores(fusion):
    expected = json.loads((FORMAT_2 / "scores.json").read_text())[f"{fusion}.keras"]
    model = keras.saving.load_model(FORMAT_2 / f"{fusion}.keras")
    assert_close(model(create_toy_photos(2)), expected)


@pytest.mark.slow
def test_saved_model_loads_on_tensorflow_without_custom_objects(trained):
    code = """
import json, sys, keras, numpy, kcotton
photo = numpy.random.default_rng(0).uniform(0, 255, (1, 96, 96, 3))
print(json.dumps(keras.saving.load_model(sys.argv[1]).predict_on_batch(photo).tolist()))
"""
    photo = np.random.default_rng(0).uniform(0, 255, (1, 96, 96, 3)).astype("float32")
    in_process_scores = Classifier.load(trained / "model.keras").model.predict_on_batch(photo)
    np.testing.assert_allclose(
        run_python(code, trained / "model.keras", KERAS_BACKEND="tensorflow"),
        in_process_scores,
        atol=1e-3,
    )


def test_abstention_is_top_score_and_preserves_probabilities():
    logits = np.array([[9, 0], [0.1, 0], [9, 0]], "float32")
    detector_scores = np.zeros((3, len(DETECTORS)), "float32")
    detector_scores[2, DETECTORS.index("subject")] = 2
    scores = keras.ops.convert_to_numpy(
        Decision(["a", "b"], 2.0, 0.6, {"subject": 1.5})([logits, detector_scores])
    )
    assert scores.argmax(1).tolist() == [0, 2, 2]
    assert Scores(scores).reasons == [None, REASONS[AMBIGUOUS], REASONS[UNFAMILIAR]]
    assert Scores(scores.astype("float16")).answers.tolist() == [0, -1, -1]
    np.testing.assert_allclose(Scores(scores).probabilities, softmax(logits / 2, 1), atol=1e-6)


def test_healthy_threshold_applies_only_to_healthy_class():
    logits = np.log(np.array([[0.9, 0.1], [0.1, 0.9], [0.01, 0.99]], "float32"))
    decision = Decision(["rust", "healthy"], healthy=(1,), min_healthy_log_odds=3.5)
    stored = Decision.from_config(decision.get_config())
    scores = Scores(keras.ops.convert_to_numpy(stored([logits, np.zeros((3, 4), "float32")])))
    assert scores.reasons == [None, REASONS[MAYBE_DAMAGED], None]


def test_load_rejects_lambda_layer(tmp_path):
    config = keras.saving.serialize_keras_object(
        keras.Sequential([keras.layers.Lambda(lambda x: x)])
    )
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(config))
    with pytest.raises(KcottonError, match="Lambda"):
        Classifier.load(tmp_path / "m.keras")


def test_load_reports_newer_keras_version(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr("metadata.json", '{"keras_version": "99.0.0"}')
        archive.writestr("config.json", '{"class_name": "NewLayer", "config": {}}')
    with pytest.raises(KcottonError, match="saved by Keras 99"):
        Classifier.load(tmp_path / "m.keras")
