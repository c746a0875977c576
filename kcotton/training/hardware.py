"""Fine-tunes a copy of the model when the hardware calls for 16 bits or several devices."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from kcotton.utils import backend, distributed

_MIXED_POLICY = "mixed_float16"


def copy_model(model: keras.Model, mixed_precision: bool = False) -> keras.Model:
    """Return a deep copy of `model`, with the `mixed_float16` policy if `mixed_precision`."""
    config = keras.saving.serialize_keras_object(model)
    if mixed_precision:
        config = _apply_mixed_policy(config)
    copy = keras.saving.deserialize_keras_object(config)
    copy.set_weights(model.get_weights())
    if mixed_precision:
        # Keras adds loss scaling only if the outermost model has the policy, and a functional
        # model's config holds none. Without scaling, small gradients round to zero in 16 bits.
        copy.dtype_policy = _MIXED_POLICY
    return copy


@contextlib.contextmanager
def use_training_copy(model: keras.Model, mixed_precision: bool) -> Iterator[keras.Model]:
    """Yield `model`, or a distributed or mixed-precision copy whose weights it gets on exit."""
    distribution = distributed.create_data_parallel()
    mixed_precision = mixed_precision and backend.has_gpu()
    if not distribution and not mixed_precision:
        yield model
        return
    with distribution.scope() if distribution else contextlib.nullcontext():
        copy = copy_model(model, mixed_precision)
        yield copy
        weights = copy.get_weights()
    model.set_weights(weights)


def _apply_mixed_policy(config: Any) -> Any:
    if isinstance(config, list | tuple):
        return type(config)(map(_apply_mixed_policy, config))
    if not isinstance(config, dict):
        return config
    if config.get("class_name") == "DTypePolicy":
        return config | {"config": {"name": _MIXED_POLICY}}
    return {key: _apply_mixed_policy(value) for key, value in config.items()}
