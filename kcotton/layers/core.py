"""Small layers that backbones and heads need and Keras lacks.

Saved models refer to these by name. `legacy.py` maps earlier names and config keys to them.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

Tensor = Any
type Shape = tuple[Any, ...]
register_layer = keras.saving.register_keras_serializable("kcotton.layers")


def flatten_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the sublayers at any depth. Keras has no public API for those of a non-model."""
    return list(model._flatten_layers(include_self=False))


def check_positive(**arguments: int) -> None:
    """Raise ValueError for the first argument that is not a positive integer."""
    for name, value in arguments.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"`{name}` must be a positive integer. Received: {name}={value!r}")


def reshape_to_tokens(x: Tensor) -> Tensor:
    """Reshape a feature map, a sequence or a vector to `[batch, tokens, channels]`."""
    _, *positions, channels = x.shape
    if None in positions:
        return ops.reshape(x, (ops.shape(x)[0], -1, channels))
    return ops.reshape(x, (-1, math.prod(positions), channels))


def inherit_frozen_state(layer: keras.Layer) -> None:
    """Freeze the sublayers of a frozen layer.

    Keras does not apply a constructor's or a config's `trainable=False` to sublayers, such as the
    projections of `MultiHeadAttention`. They would train after `load_model`.
    """
    # A functional model's config holds the state of each of its layers.
    if not layer.trainable and type(layer).__name__ != "Functional":
        for sublayer in flatten_layers(layer):
            sublayer.trainable = False


def propagate_frozen_state(tensors: Tensor) -> None:
    """Apply `inherit_frozen_state` to each layer that these symbolic tensors are computed from."""
    pending, visited = keras.tree.flatten(tensors), set()
    while pending:
        history = getattr(pending.pop(), "_keras_history", None)
        if history is None or (id(history.operation), history.node_index) in visited:
            continue
        operation = history.operation
        visited.add((id(operation), history.node_index))
        pending += operation._inbound_nodes[history.node_index].input_tensors
        if isinstance(operation, keras.Layer):
            for layer in [operation, *flatten_layers(operation)]:
                inherit_frozen_state(layer)


@register_layer
class FeatureMap(keras.layers.Identity):
    """Marks a backbone's output, and keeps its frozen layers frozen when it is deserialized."""

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        # This runs before a loaded model's optimizer is built from the trainable variables.
        propagate_frozen_state(inputs)
        return super().compute_output_spec(inputs)


@register_layer
class Tokens(keras.layers.Layer):
    """Adds position embeddings to a patch grid, flattens it, and prepends `extra` tokens."""

    def __init__(self, extra: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.extra = extra

    def build(self, shape: Shape) -> None:
        _, rows, columns, width = shape
        self.leading = self.add_weight((1, self.extra, width), "zeros", name="leading")
        self.positions = self.add_weight((1, rows, columns, width), "zeros", name="positions")

    def call(self, patches: Tensor) -> Tensor:
        _, rows, columns, channels = patches.shape
        tokens = ops.reshape(patches + self.positions, (-1, rows * columns, channels))
        # Broadcasting, unlike tiling, needs no batch size and so converts to plain TFLite ops.
        prefix_tokens = ops.zeros_like(tokens[:, :1]) + self.leading
        return ops.concatenate([prefix_tokens, tokens], axis=1)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (shape[0], self.extra + shape[1] * shape[2], shape[3])


@register_layer
class ChannelShuffle(keras.layers.Layer):
    """Interleaves the two halves of the channels."""

    def call(self, x: Tensor) -> Tensor:
        half_width = x.shape[-1] // 2
        pairs = ops.stack([x[..., :half_width], x[..., half_width:]], axis=-1)
        return ops.reshape(pairs, (-1, *x.shape[1:]))

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape


@register_layer
class Channels(keras.layers.Layer):
    """Keeps the channels from `start` up to `stop`."""

    def __init__(self, start: int, stop: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start, self.stop = start, stop

    def call(self, x: Tensor) -> Tensor:
        return x[..., self.start : self.stop]

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.stop - self.start)


@register_layer
class Stack(keras.layers.Layer):
    """Stacks tensors along a new second axis."""

    def call(self, parts: list[Tensor]) -> Tensor:
        return ops.stack(parts, axis=1)


@register_layer
class GlobalStdPooling1D(keras.layers.Layer):
    """Computes each channel's standard deviation over a sequence.

    It takes `[batch, tokens, channels]`, and returns `[batch, channels]`.

    Args:
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Example:
        >>> GlobalStdPooling1D()(keras.Input((196, 384))).shape
        (None, 384)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_spec = keras.layers.InputSpec(ndim=3)

    def call(self, tokens: Tensor) -> Tensor:
        centered = tokens - ops.mean(tokens, axis=1, keepdims=True)
        return ops.sqrt(ops.mean(centered * centered, axis=1))

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (shape[0], shape[2])


@register_layer
class FeatureStandardization(keras.layers.Layer):
    """Centers and scales each channel by statistics from `adapt`. Until then, it is the identity.

    It differs from `keras.layers.Normalization` in two ways. The standard deviation has a floor, so
    a channel that was constant in training stays bounded. And `call` reads the statistics from the
    weights, so a model that is compiled once can be adapted again for each fold.

    Args:
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Example:
        >>> features = np.random.rand(100, 512)
        >>> layer = FeatureStandardization()
        >>> layer.adapt(features)
        >>> tuple(layer(features).shape)
        (100, 512)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_spec = keras.layers.InputSpec(min_ndim=2)

    def build(self, shape: Shape) -> None:
        self.input_spec = keras.layers.InputSpec(min_ndim=2, axes={-1: shape[-1]})
        self.mean = self.add_weight(shape[-1:], "zeros", trainable=False, name="mean")
        self.scale = self.add_weight(shape[-1:], "ones", trainable=False, name="scale")

    def adapt(self, features: Tensor) -> None:
        """Compute the statistics from an array whose last axis is the channels."""
        features = ops.convert_to_numpy(features).astype("float32", copy=False)
        if not self.built:
            self.build(features.shape)
        rows = features.reshape(-1, features.shape[-1])
        mean = rows.mean(axis=0, dtype="float64").astype("float32")
        centered = rows - mean
        std = np.sqrt(np.einsum("rc,rc->c", centered, centered) / len(rows))
        self.mean.assign(mean)
        self.scale.assign((1 / (std + 0.1 * std.mean() + 1e-6)).astype("float32"))

    def call(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.scale

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape


@register_layer
class SelfAttention(keras.layers.Layer):
    """CottonLeafNet's self-attention over a feature map's positions, with a residual connection.

    It takes `[batch, rows, columns, channels]`, returns the same shape, and starts as the identity.

    Args:
        num_heads: The number of attention heads.
        key_dim: The size of each head.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Example:
        >>> SelfAttention(num_heads=4)(keras.Input((7, 7, 512))).shape
        (None, 7, 7, 512)
    """

    def __init__(self, num_heads: int = 4, key_dim: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(num_heads=num_heads, key_dim=key_dim)
        self.num_heads, self.key_dim = num_heads, key_dim
        self.input_spec = keras.layers.InputSpec(ndim=4)
        self.attention = keras.layers.MultiHeadAttention(
            num_heads, key_dim, dtype=self.dtype_policy
        )

    def build(self, shape: Shape) -> None:
        self.input_spec = keras.layers.InputSpec(ndim=4, axes={-1: shape[-1]})
        self.attention.build((None, None, shape[-1]), (None, None, shape[-1]))
        kernel = self.attention.output_dense.kernel
        kernel.assign(ops.zeros(kernel.shape))
        inherit_frozen_state(self)

    def call(self, feature_map: Tensor) -> Tensor:
        tokens = reshape_to_tokens(feature_map)
        attended = self.attention(tokens, tokens)
        return feature_map + ops.reshape(attended, (-1, *ops.shape(feature_map)[1:]))

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape


@register_layer
class SumSubclasses(keras.layers.Layer):
    """Turns the logits of subclasses into those of their classes, by adding their probabilities."""

    def __init__(self, class_of: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.class_of = tuple(class_of)

    def call(self, logits: Tensor) -> Tensor:
        is_member = np.arange(max(self.class_of) + 1)[:, None] == np.array(self.class_of)
        # -1e4 is below any logit, and is representable in float16.
        mask = ops.cast(np.where(is_member, 0, -1e4).astype("float32"), logits.dtype)
        return ops.logsumexp(ops.expand_dims(logits, -2) + mask, axis=-1)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], max(self.class_of) + 1)
