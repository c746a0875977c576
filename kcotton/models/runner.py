"""Runs a Keras model on arrays, compiled once."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kcotton.layers.core import flatten_layers
from kcotton.models import bfloat16
from kcotton.utils import backend
from kcotton.utils.native_logs import suppress_native_logs


def should_jit_compile(model: keras.Model) -> bool:
    """Return whether XLA helps. On a CPU it gains up to 40%, but greatly slows some layers."""
    if backend.get_backend() != "tensorflow":
        return backend.get_backend() == "jax"
    slow_layer_types = keras.layers.DepthwiseConv2D | keras.layers.Conv2DTranspose
    return backend.has_gpu() or not any(
        isinstance(layer, slow_layer_types) for layer in flatten_layers(model)
    )


class Runner:
    """Runs a model at one batch size, padding the inputs, because each new size recompiles.

    Args:
        model: The model to run. The runner shares its weights.
        batch: The batch size, or None for the device's default.
        bfloat16_branches: Branches of the model that may trade precision for speed; see `bfloat16`.
        allow_xla: If False, use Keras's default, which on a CPU is TensorFlow's plain graph.
            XLA takes as long to compile as it saves in hundreds of photos.
    """

    def __init__(
        self,
        model: keras.Model,
        batch: int | None = None,
        bfloat16_branches: Sequence[keras.Model] = (),
        allow_xla: bool = True,
    ) -> None:
        self._bfloat16_branches = bfloat16_branches
        # On a CPU, batch sizes above 8 do not increase throughput.
        self.batch = batch or (64 if backend.has_gpu() else 8)
        # A separate model, so that compiling does not modify the caller's.
        self._model = keras.Model(model.inputs, model.outputs)
        if allow_xla:
            self._model.jit_compile = should_jit_compile(model)

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Return each of the model's outputs, for every row of the inputs."""
        row_count, results = len(inputs[0]), []
        for start in range(0, row_count, self.batch):
            rows = np.arange(start, start + self.batch).clip(max=row_count - 1)
            batch = [array[rows].astype("float32", copy=False) for array in inputs]
            results.append(keras.tree.flatten(self._predict_batch(batch)))
        return [np.concatenate(output)[:row_count] for output in zip(*results, strict=True)]

    def _predict_batch(self, batch: list[np.ndarray]) -> Any:
        with backend.KERAS_LOCK, backend.disable_gradients(), contextlib.ExitStack() as stack:
            # The first call triggers compilation, which writes native logs.
            if not self._model.predict_function:
                stack.enter_context(suppress_native_logs())
                stack.enter_context(bfloat16.use_bfloat16_matmul(self._bfloat16_branches))
            return self._model.predict_on_batch(batch if len(batch) > 1 else batch[0])
