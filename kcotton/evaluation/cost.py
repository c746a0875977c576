"""What a model costs: multiply-adds, parameters and latency."""

import contextlib
import math
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from kcotton.evaluation.records import Cost
from kcotton.features.branch_cache import list_weight_shapes
from kcotton.features.saving import resolve_classifier
from kcotton.features.store import FeatureStore
from kcotton.layers.core import flatten_layers
from kcotton.models.classifier import Classifier
from kcotton.models.runner import Runner
from kcotton.utils import backend
from kcotton.utils.files import compute_fingerprint
from kcotton.utils.parallel import get_worker_count
from kcotton.utils.provenance import get_software_versions
from kcotton.utils.usage import Usage, is_machine_idle, measure_median_ms

_COUNTED_LAYER_TYPES = (
    layers.Conv2D,
    layers.DepthwiseConv2D,
    layers.Dense,
    layers.EinsumDense,
    layers.MultiHeadAttention,
)


def measure_cost(classifier: Classifier, file_bytes: int, training: Usage, cache: Path) -> Cost:
    """Return the cost. It does not depend on weight values, so it is cached per architecture."""
    store = FeatureStore(cache, "costs-3", "multiply-adds and latency of models")
    machine = (
        platform.node(),
        get_worker_count(),
        backend.get_backend(),
        backend.get_gpu_name(),
        get_software_versions(),
    )
    key = compute_fingerprint(machine, _describe_architecture(classifier))
    multiply_adds, latency_ms = _get_or_measure_cost(classifier, store, key)
    return Cost(
        multiply_adds=multiply_adds,
        parameters=count_parameters(classifier),
        latency_ms=latency_ms,
        size_mb=file_bytes / 1e6,
        training_seconds=training.seconds,
        peak_memory_mb=training.peak_memory_mb,
    )


def _get_or_measure_cost(
    classifier: Classifier, store: FeatureStore, key: str
) -> tuple[int, float]:
    """Return the multiply-adds and latency under `key`, measuring them on a cache miss.

    A latency that was measured under CPU load is measured again once the machine is idle.
    """
    is_idle, cached = is_machine_idle(), store.get(key)
    if cached is not None:
        multiply_adds, latency_ms, was_idle = cached
        if was_idle or not is_idle:
            return int(multiply_adds), float(latency_ms)
    multiply_adds, latency_ms = _measure_pass(resolve_classifier(classifier).model)
    store.put({key: np.array([multiply_adds, latency_ms, is_idle])})
    return multiply_adds, latency_ms


def _describe_architecture(classifier: Classifier) -> list[Any]:
    heads = [head for head in (classifier.head, classifier.segmenter) if head]
    return [
        [[part.input_shape, part.output_shape] for part in (*classifier.branches, *heads)],
        [shape for branch in classifier.branches for _, shape in list_weight_shapes(branch)],
        [tuple(weight.shape) for head in heads for weight in head.weights],
    ]


def _measure_pass(model: keras.Model) -> tuple[int, float]:
    """Return the multiply-adds and the milliseconds that one photo takes."""
    runner = Runner(model, batch=1, allow_xla=False)
    photo = np.full((1, *model.input_shape[1:]), 128, "float32")
    with count_multiply_adds(model) as counts:
        runner(photo)
    return sum(counts.values()), measure_median_ms(lambda: runner(photo))


def count_parameters(classifier: Classifier) -> int:
    """Count the weight values of the branches and the head, excluding running statistics."""
    weights = [weight for branch in classifier.branches for weight in list_weight_shapes(branch)]
    weights += [(weight.name, weight.shape) for weight in classifier.head.weights]
    statistics = ("moving_mean", "moving_variance", "mean", "scale", "kept")
    return sum(math.prod(shape) for name, shape in weights if name not in statistics)


@contextlib.contextmanager
def count_multiply_adds(model: keras.Model) -> Iterator[dict[int, int]]:
    """Record each layer's multiply-adds for one photo, as the model is traced or run."""
    counts: dict[int, int] = {}

    def wrap_call(layer: keras.Layer) -> Callable[..., Any]:
        call = layer.call

        def call_and_count(*inputs: Any, **keyword_inputs: Any) -> Any:
            output = call(*inputs, **keyword_inputs)
            counts[id(layer)] = _count_layer_multiply_adds(
                layer, [*inputs, *keyword_inputs.values()], output
            )
            return output

        return call_and_count

    counted_layers = [
        layer for layer in flatten_layers(model) if isinstance(layer, _COUNTED_LAYER_TYPES)
    ]
    for layer in counted_layers:
        layer.call = wrap_call(layer)
    try:
        yield counts
    finally:
        for layer in counted_layers:
            del layer.call


def _count_layer_multiply_adds(layer: keras.Layer, inputs: list[Any], output: Any) -> int:
    if isinstance(layer, layers.MultiHeadAttention):
        # Its four projections are layers of their own; these are the two attention products.
        pairs = inputs[0].shape[1] * inputs[1].shape[1]
        return int(pairs * layer.num_heads * (layer.key_dim + layer.value_dim))
    # In every other counted layer, each weight is used once at each position.
    shape = output.shape
    positions = shape[1] if isinstance(layer, layers.EinsumDense) else math.prod(shape[1:-1])
    return int(positions * math.prod(layer.kernel.shape))
