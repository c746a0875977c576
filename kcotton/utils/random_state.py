"""Restores the caller's random number generators, which training seeds and new layers advance."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np

# Keras and TensorFlow have no public functions that read their global seeds.
_KERAS_STATE, _TENSORFLOW_STATE = (
    "keras.src.backend.common.global_state",
    "tensorflow.python.eager.context",
)
_KERAS_ATTRIBUTES = ("global_random_seed", "global_seed_generator")


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy, Keras, TensorFlow and PyTorch on exit.

    A framework that is first imported inside the block is left unseeded.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras_state, tensorflow_state = map(sys.modules.get, (_KERAS_STATE, _TENSORFLOW_STATE))
    keras_values = {
        name: keras_state and keras_state.get_global_attribute(name) for name in _KERAS_ATTRIBUTES
    }
    tensorflow_seed = tensorflow_state and tensorflow_state.global_seed()
    try:
        with _preserve_torch_state():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if keras_state := sys.modules.get(_KERAS_STATE):
            for name, value in keras_values.items():
                keras_state.set_global_attribute(name, value)
        tensorflow_state = sys.modules.get(_TENSORFLOW_STATE)
        if tensorflow_state and tensorflow_state.global_seed() != tensorflow_seed:
            tensorflow_state.set_global_seed(tensorflow_seed)


@contextlib.contextmanager
def _preserve_torch_state() -> Iterator[None]:
    if torch := sys.modules.get("torch"):
        device_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        with torch.random.fork_rng(devices=range(device_count)):
            yield
        return
    try:
        yield
    finally:
        if torch := sys.modules.get("torch"):
            torch.seed()
