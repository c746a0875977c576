import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from helpers import create_random_classifier, create_toy_photos

from kcotton.backbones import branch
from kcotton.exporting import quantize
from kcotton.exporting.convert import convert
from kcotton.inference.predictor import LitePredictor
from kcotton.recipe.schema import Export


def create_transformer_branch():
    """A patch embedding and one MLP, whose input has an outlier channel."""
    keras.utils.set_random_seed(0)
    photo, x = branch.create_normalized_input(32, *branch.IMAGENET)
    x = keras.layers.Conv2D(48, 8, 8, name="embed")(x)
    norm, expand = keras.layers.LayerNormalization(), keras.layers.Dense(96, "gelu", name="expand")
    x = keras.layers.Dense(40, use_bias=False, name="project")(expand(norm(x)))
    gains = np.float32([100] + [1] * 47)
    norm.gamma.assign(gains)
    expand.kernel.assign(expand.kernel / gains[:, None])
    model = branch.build_branch(photo, x)
    model.name = "vit"
    return model


def test_int8_transformer_tolerates_outliers_and_keeps_its_head_in_float(tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "_MIN_FLOAT16_SIZE", 9000)
    photos = create_toy_photos(24)
    classifier = create_random_classifier([create_transformer_branch()], photos, hidden=[32])
    classifier.save(tmp_path / "model.keras")
    settings = Export(formats="tflite", precision="int8")
    converted = convert(tmp_path / "model.keras", tmp_path, settings, photos[16:], photos[:16])
    predictor = LitePredictor(tmp_path / "model.tflite")
    np.testing.assert_allclose(
        predictor.score(photos[16:]).probabilities, converted.keras.probabilities, atol=0.03
    )
    shapes = {np.int8: set(), np.float16: set()}
    for tensor in Interpreter(str(tmp_path / "model.tflite")).get_tensor_details():
        if tensor["name"]:
            shapes.get(tensor["dtype"], set()).add(tuple(tensor["shape"]))
    assert shapes == {np.int8: {(96, 48), (40, 96)}, np.float16: {(48, 8, 8, 3)}}
    assert predictor.metadata.operators["FULLY_CONNECTED"] == 12
    assert predictor.metadata.oldest_runtime == "2.17.0"
    assert b"0.95 if it was taken from too far away" in (tmp_path / "model.tflite").read_bytes()


def test_error_feedback_lowers_the_output_error_on_correlated_inputs():
    random = np.random.default_rng(0)
    inputs = (random.normal(size=(500, 20)) @ random.normal(size=(20, 150))).astype("float32")
    kernel = random.uniform(-120, 120, (30, 150)).astype("float32")
    factor = quantize._factor_inverse(inputs.T @ inputs / len(inputs))
    quantized = quantize._round_with_error_feedback(kernel, factor)
    feedback_error, rounding_error = (
        np.std(inputs @ (kernel - rounded).T) for rounded in (quantized, np.rint(kernel))
    )
    assert feedback_error < 0.6 * rounding_error
