"""One suite that every layer in `kcotton.layers` must pass, on each backend."""

import json
from typing import NamedTuple

import keras
import numpy as np
import pytest
from helpers import run_python
from keras import ops

from kcotton import layers

pytestmark = pytest.mark.backends
BATCH_SIZE = 4


class Case(NamedTuple):
    """Shapes have no batch axis. A list of shapes stands for a list of inputs."""

    arguments: dict
    input_shape: tuple | list
    output_shape: tuple
    invalid_shapes: list


CASES = {
    "AlphaFusion": Case({}, [(3,), (3,)], (3,), [(3,), [(3,)], [(3,), (4,)], [(3,)] * 3]),
    "AverageFusion": Case({}, [(3,)] * 3, (3,), [(2, 3), [(3,), (4,)], [(2, 3), (2, 3)]]),
    "ConcatFusion": Case({}, [(3,), (5,)], (8,), [(3,), [(3,), (2, 2, 3)], [(3,), (None,)]]),
    "CrossAttentionFusion": Case(
        {"width": 6, "num_heads": 2}, [(2, 2, 3), (5, 4)], (12,), [(3,), [(2, 3)], [(2, 3)] * 3]
    ),
    "FeatureStandardization": Case({}, (2, 3), (2, 3), [(), [(3,), (3,)]]),
    "GlobalStdPooling1D": Case({}, (5, 3), (3,), [(3,), (2, 2, 3)]),
    "MaskedConcatFusion": Case(
        {"keep_fraction": 0.5, "sample_count": 3}, [(4,), (6,)], (5,), [(4,), [(2, 4), (2, 6)]]
    ),
    "PeakFusion": Case({}, [(2, 2, 3), (5, 3)], (3,), [(2, 2, 3), [(3,)], [(2, 3), (2, 4)]]),
    "SelfAttention": Case({"num_heads": 2, "key_dim": 4}, (2, 2, 3), (2, 2, 3), [(3,), (4, 3)]),
}
for_each_layer = pytest.mark.parametrize("name", layers.__all__)


def map_shapes(function, shapes):
    return [function(shape) for shape in shapes] if isinstance(shapes, list) else function(shapes)


def create_inputs(name):
    random = np.random.default_rng(0)
    return map_shapes(
        lambda shape: random.normal(size=(BATCH_SIZE, *shape)).astype("float32"),
        CASES[name].input_shape,
    )


def create_layer(name, **kwargs):
    """Return the layer, built, adapted and with random trainable weights."""
    layer = getattr(layers, name)(**CASES[name].arguments, **kwargs)
    layer(map_shapes(keras.Input, CASES[name].input_shape))
    if hasattr(layer, "adapt"):
        layer.adapt(create_inputs(name))
    random = np.random.default_rng(1)
    for weight in layer.trainable_weights:
        weight.assign(random.normal(0, 0.3, weight.shape).astype("float32"))
    return layer


def compute_output(layer, name):
    return ops.convert_to_numpy(ops.cast(layer(create_inputs(name)), "float32"))


@for_each_layer
def test_symbolic_and_eager_output_shapes_agree(name):
    layer, case = create_layer(name), CASES[name]
    assert layer(map_shapes(keras.Input, case.input_shape)).shape == (None, *case.output_shape)
    assert compute_output(layer, name).shape == (BATCH_SIZE, *case.output_shape)


@for_each_layer
def test_config_round_trip(name):
    layer = create_layer(name)
    serialized = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    restored = keras.saving.deserialize_keras_object(serialized)
    assert restored.get_config() == layer.get_config()
    assert CASES[name].arguments.items() <= restored.get_config().items()
    restored.set_weights(layer.get_weights())
    np.testing.assert_array_equal(compute_output(restored, name), compute_output(layer, name))


@for_each_layer
def test_invalid_shapes_raise_value_error(name):
    for shapes in CASES[name].invalid_shapes:
        with pytest.raises(ValueError, match=rf"{name}` must be called on|'probe'|\"probe\""):
            getattr(layers, name)(name="probe")(map_shapes(keras.Input, shapes))


@for_each_layer
@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_mixed_precision_matches_float32(name, dtype):
    layer = create_layer(name, dtype=f"mixed_{dtype}")
    assert keras.backend.standardize_dtype(layer(create_inputs(name)).dtype) == dtype
    assert {weight.dtype for weight in layer.trainable_weights} <= {"float32"}
    np.testing.assert_allclose(
        compute_output(layer, name), compute_output(create_layer(name), name), atol=0.06
    )


@for_each_layer
def test_trainable_false_freezes_sublayers(name):
    assert not any(weight.trainable for weight in create_layer(name, trainable=False).weights)


def test_every_layer_trains_and_loads_in_a_new_process(tmp_path):
    """The new process runs on TensorFlow, and imports a layer before Keras and kcotton."""
    inputs, outputs, values = [], [], []
    for name in layers.__all__:
        symbolic = map_shapes(keras.Input, CASES[name].input_shape)
        projected = keras.tree.map_structure(lambda x: keras.layers.Dense(x.shape[-1])(x), symbolic)
        outputs.append(keras.layers.Flatten()(create_layer(name)(projected)))
        inputs += keras.tree.flatten(symbolic)
        values += keras.tree.flatten(create_inputs(name))
    model = keras.Model(inputs, keras.layers.Concatenate()(outputs))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    kernels = [weight for weight in model.trainable_weights if weight.name != "bias"]
    initial_values = [weight.numpy() for weight in kernels]
    model.fit(values, np.ones((BATCH_SIZE, model.output_shape[1]), "float32"), verbose=0)
    for weight, initial_value in zip(kernels, initial_values, strict=True):
        assert np.abs(weight.numpy() - initial_value).max() > 0, weight.path

    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "inputs.npz", *values)
    code = """
from kcotton.layers import ConcatFusion
import json, sys, keras, numpy
model = keras.saving.load_model(sys.argv[1])
print(json.dumps(keras.ops.convert_to_numpy(model([*numpy.load(sys.argv[2]).values()])).tolist()))
"""
    reloaded = run_python(
        code, tmp_path / "model.keras", tmp_path / "inputs.npz", KERAS_BACKEND="tensorflow"
    )
    np.testing.assert_allclose(reloaded, ops.convert_to_numpy(model(values)), atol=1e-5)
