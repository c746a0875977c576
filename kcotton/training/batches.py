"""Feeds `model.fit` with equal batches, so that nothing is compiled twice."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kcotton.utils import backend
from kcotton.utils.environment import Cluster


class Batch(NamedTuple):
    inputs: list[np.ndarray]
    targets: list[np.ndarray]
    """One for each of the objective's losses."""


class BatchDataset(keras.utils.PyDataset):
    """One pass over some examples. The last batch is padded with zero-weight examples.

    Args:
        load: Gives the batch for some indices into `weights`.
        weights: Each example's weight in the loss.
        size: Examples in a batch.
        cluster: With several processes, each feeds its own shard of every batch.
    """

    def __init__(
        self,
        load: Callable[[np.ndarray], Batch],
        weights: np.ndarray,
        size: int,
        cluster: Cluster = Cluster(),
    ) -> None:
        super().__init__()
        self._load, self._example_count = load, len(weights)
        self._shard = slice(None)
        if keras.distribution.distribution():
            size += -size % len(keras.distribution.list_devices())
            shard_size = size // cluster.size
            self._shard = slice(cluster.rank * shard_size, (cluster.rank + 1) * shard_size)
        self._batch_size = size
        padded = np.pad(weights, (0, -self._example_count % size)).astype("float32")
        self._weights = padded / padded.mean()

    def __len__(self) -> int:
        return len(self._weights) // self._batch_size

    def __getitem__(self, index: int) -> tuple[Any, Any, Any]:
        rows = np.arange(index * self._batch_size, (index + 1) * self._batch_size)[self._shard]
        inputs, targets = self._load(rows % self._example_count)
        weights = [self._weights[rows]] * len(targets)
        return unwrap_single(inputs), unwrap_single(targets), unwrap_single(weights)


def create_input_pipeline(get_batch: Callable[[int], Any], batch_count: int) -> Any:
    """Return the batches `get_batch(0)`, `get_batch(1)`, ... as input for one call to Keras.

    On TensorFlow, Keras would wrap a generator in an autotuned `tf.data.Dataset`. Closing that
    waits for the sleeping tuner thread, which adds half to the time of a short fit.
    """
    if backend.get_backend() != "tensorflow":
        return (get_batch(index) for index in range(batch_count))
    import tensorflow as tf

    example = get_batch(0)
    arrays = tf.nest.flatten(example)

    def load_tensors(index: Any) -> Any:
        tensors = tf.numpy_function(
            lambda index: tf.nest.flatten(get_batch(int(index))),
            [index],
            [array.dtype for array in arrays],
        )
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.set_shape(array.shape)
        return tf.nest.pack_sequence_as(example, tensors)

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    dataset = tf.data.Dataset.range(batch_count)
    dataset = dataset.map(tf.autograph.experimental.do_not_convert(load_tensors))
    return dataset.prefetch(2).with_options(options)


def unwrap_single(parts: Sequence[Any]) -> Any:
    """Return the only item of `parts`, or a tuple of several, as Keras expects."""
    return parts[0] if len(parts) == 1 else tuple(parts)
