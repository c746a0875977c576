"""Layers that combine a list of tensors into one. CITATION.cff names the fusion paper."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from kcotton.layers.core import (
    Shape,
    Tensor,
    check_positive,
    inherit_frozen_state,
    register_layer,
    reshape_to_tokens,
)


class _Fusion(layers.Layer):
    """Base class that validates a list of inputs, when it is built and on each later call."""

    input_ranks: Collection[int] = (2,)
    input_count: int | None = None
    requires_equal_widths = False

    def build(self, input_shapes: list[Shape]) -> None:
        requirement = self._find_unmet_requirement(input_shapes)
        if requirement:
            raise ValueError(
                f"`{type(self).__name__}` must be called on {requirement}. "
                f"Received: input_shape={input_shapes}"
            )
        self.input_spec = [
            layers.InputSpec(ndim=len(shape), axes={-1: shape[-1]}) for shape in input_shapes
        ]

    def _find_unmet_requirement(self, shapes: list[Shape]) -> str | None:
        """Return a description of the first requirement that `shapes` violates, or None."""
        is_list = isinstance(shapes, list | tuple) and len(shapes) > 0
        if not is_list or not all(isinstance(shape, list | tuple) for shape in shapes):
            return "a list of tensors, as in `layer([a, b])`"
        if self.input_count not in (None, len(shapes)):
            return f"a list of exactly {self.input_count} tensors"
        if any(len(shape) not in self.input_ranks for shape in shapes):
            return f"tensors of rank {' or '.join(map(str, self.input_ranks))}"
        if len({shape[0] for shape in shapes} - {None}) > 1:
            return "tensors with the same batch size"
        widths = {shape[-1] for shape in shapes}
        if None in widths:
            return "tensors whose last dimension is defined"
        if self.requires_equal_widths and len(widths) > 1:
            return "logits with the same last dimension, the number of classes"
        return None

    def compute_output_shape(self, input_shapes: list[Shape]) -> Shape:
        return (input_shapes[0][0], self._get_output_width([shape[-1] for shape in input_shapes]))

    def _get_output_width(self, input_widths: list[int]) -> int:
        return input_widths[0]


@register_layer
class ConcatFusion(_Fusion):
    """Concatenates feature vectors. This is the fusion paper's most accurate method.

    It takes a list of `[batch, width]` tensors, whose widths may differ, and returns
    `[batch, sum of widths]`.

    Args:
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Example:
        >>> ConcatFusion()([keras.Input((512,)), keras.Input((384,))]).shape
        (None, 896)
    """

    def call(self, inputs: list[Tensor]) -> Tensor:
        return ops.concatenate(inputs, axis=-1)

    def _get_output_width(self, input_widths: list[int]) -> int:
        return sum(input_widths)


@register_layer
class AlphaFusion(_Fusion):
    """Computes `alpha * second + (1 - alpha) * first`, with a learned `alpha`.

    It takes a list of two `[batch, classes]` logits, and returns `[batch, classes]` logits.
    `alpha` starts at 0.5, and a sigmoid keeps it between 0 and 1.

    Args:
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Example:
        >>> AlphaFusion()([keras.Input((4,)), keras.Input((4,))]).shape
        (None, 4)
    """

    input_count = 2
    requires_equal_widths = True

    def build(self, input_shapes: list[Shape]) -> None:
        super().build(input_shapes)
        self.alpha_logit = self.add_weight((), "zeros", name="alpha_logit")

    @property
    def alpha(self) -> Tensor:
        """The weight of the second input."""
        return ops.sigmoid(self.alpha_logit)

    def call(self, inputs: list[Tensor]) -> Tensor:
        first, second = inputs
        return self.alpha * second + (1 - self.alpha) * first


@register_layer
class AverageFusion(_Fusion):
    """Soft voting: the logarithm of the mean of the members' softmax probabilities.

    It takes a list of `[batch, classes]` logits. It returns `[batch, classes]` log-probabilities,
    which are valid logits, so use a loss with `from_logits=True`.

    Args:
        binary_logit_count: The number of trailing logits that have a sigmoid each, as in
            multi-label classification. For those it returns the log-odds of the mean probability.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Example:
        >>> AverageFusion()([keras.Input((4,)), keras.Input((4,))]).shape
        (None, 4)
    """

    requires_equal_widths = True

    def __init__(self, binary_logit_count: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.binary_logit_count = binary_logit_count

    def _find_unmet_requirement(self, shapes: list[Shape]) -> str | None:
        requirement = super()._find_unmet_requirement(shapes)
        if not requirement and not 0 <= self.binary_logit_count <= shapes[0][-1]:
            return f"at least binary_logit_count={self.binary_logit_count} logits"
        return requirement

    def call(self, inputs: list[Tensor]) -> Tensor:
        logits = ops.stack(inputs, axis=1)
        softmax_count, parts = logits.shape[-1] - self.binary_logit_count, []
        if softmax_count:
            log_probabilities = ops.log_softmax(logits[..., :softmax_count])
            parts.append(ops.logsumexp(log_probabilities, axis=1) - math.log(len(inputs)))
        if self.binary_logit_count:
            binary_logits = logits[..., softmax_count:]
            # This is log(1 + exp(x)) from operations that TFLite has, and it cannot overflow.
            normalizer = ops.logsumexp(ops.stack([binary_logits, binary_logits * 0]), axis=0)
            present, absent = (
                ops.logsumexp(x, axis=1) for x in (binary_logits - normalizer, -normalizer)
            )
            parts.append(present - absent)
        return ops.concatenate(parts, axis=-1)


@register_layer
class CrossAttentionFusion(_Fusion):
    """Multi-head attention from the first input's positions to the second's.

    It takes a list of two tensors. Each is a feature map `[batch, rows, columns, channels]`, a
    sequence `[batch, tokens, channels]` or a vector `[batch, channels]`. It returns the mean query
    concatenated with the mean attention output, `[batch, 2 * width]`.

    Args:
        width: The dimension that both inputs are projected to. A multiple of `num_heads`.
        num_heads: The number of attention heads.
        pool_first: Whether to average each input over its positions first, as the fusion paper
            does. As with vector inputs there is then one key, whose softmax is always 1, so the
            attention output does not depend on the first input.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Example:
        >>> feature_map, tokens = keras.Input((7, 7, 512)), keras.Input((196, 384))
        >>> CrossAttentionFusion(width=64)([feature_map, tokens]).shape
        (None, 128)
    """

    input_ranks = (2, 3, 4)
    input_count = 2

    def __init__(
        self, width: int = 128, num_heads: int = 4, pool_first: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_positive(width=width, num_heads=num_heads)
        if width % num_heads:
            raise ValueError(
                "`width` must be a multiple of `num_heads`. "
                f"Received: width={width}, num_heads={num_heads}"
            )
        self.width, self.num_heads, self.pool_first = width, num_heads, pool_first
        # Saved models store the sublayers' weights under these attribute names.
        self.project = [layers.Dense(width, dtype=self.dtype_policy) for _ in range(2)]
        self.attention = layers.MultiHeadAttention(
            num_heads, width // num_heads, dtype=self.dtype_policy
        )

    def build(self, input_shapes: list[Shape]) -> None:
        super().build(input_shapes)
        for dense, shape in zip(self.project, input_shapes, strict=True):
            dense.build((None, None, shape[-1]))
        self.attention.build((None, None, self.width), (None, None, self.width))
        inherit_frozen_state(self)

    def call(self, inputs: list[Tensor]) -> Tensor:
        sequences = [reshape_to_tokens(tensor) for tensor in inputs]
        if self.pool_first:
            sequences = [ops.mean(tokens, axis=1, keepdims=True) for tokens in sequences]
        queries, context = self.project[0](sequences[0]), self.project[1](sequences[1])
        attended = self.attention(queries, context)
        return ops.mean(ops.concatenate([queries, attended], axis=-1), axis=1)

    def _get_output_width(self, input_widths: list[int]) -> int:
        return 2 * self.width


class _IndexVariable(keras.Variable):
    """Indices that are -1 until `adapt`, `set_weights` or loading assigns them.

    A traced function cannot read a variable's value, so `is_set` records it at assignment.
    """

    is_set = False

    def assign(self, value: Any) -> Any:
        self.is_set = bool(ops.convert_to_numpy(value).min() >= 0)
        return super().assign(value)


@register_layer
class MaskedConcatFusion(_Fusion):
    """Concatenates the features of each input that have the highest variance in training data.

    It takes a list of `[batch, width]` tensors, and returns `[batch, selected features]`. Call
    `adapt` before running it. The selection is saved with the weights.

    Args:
        keep_fraction: The fraction of each input's features to select.
        sample_count: The number of leading rows that `adapt` uses. Both defaults are the fusion
            paper's.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Example:
        >>> features = [np.random.rand(30, 100), np.random.rand(30, 50)]
        >>> layer = MaskedConcatFusion(keep_fraction=0.2)
        >>> layer.adapt(features)
        >>> tuple(layer(features).shape)
        (30, 30)
    """

    def __init__(self, keep_fraction: float = 0.3, sample_count: int = 30, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < keep_fraction <= 1:
            raise ValueError(
                "`keep_fraction` must be above 0 and at most 1. "
                f"Received: keep_fraction={keep_fraction}"
            )
        if sample_count < 2:
            raise ValueError(
                f"`sample_count` must be at least 2. Received: sample_count={sample_count}"
            )
        self.keep_fraction, self.sample_count = keep_fraction, sample_count

    def build(self, input_shapes: list[Shape]) -> None:
        super().build(input_shapes)
        width = self.compute_output_shape(input_shapes)[-1]
        self.indices = _IndexVariable(
            keras.initializers.Constant(-1), (width,), "int32", trainable=False, name="indices"
        )

    def adapt(self, features: Sequence[Tensor]) -> None:
        """Select the features from a list with one `[rows, width]` array for each input."""
        if not isinstance(features, list | tuple):
            raise ValueError(
                "`features` must be a list with one array for each input. "
                f"Received: features of type {type(features).__name__}"
            )
        samples = [ops.convert_to_numpy(values[: self.sample_count]) for values in features]
        shapes = [sample.shape for sample in samples]
        if not self.built:
            self.build(shapes)
        widths = [spec.axes[-1] for spec in self.input_spec]
        row_count = min(map(len, samples), default=0)
        if row_count < 2 or [shape[1:] for shape in shapes] != [(width,) for width in widths]:
            raise ValueError(
                f"`features` must be arrays of at least 2 rows, with widths {widths}. "
                f"Received: shapes={shapes}"
            )
        indices, offset = [], 0
        for sample, width in zip(samples, widths, strict=True):
            ranking = np.argsort(-sample.astype("float32").std(axis=0), kind="stable")
            indices.append(offset + np.sort(ranking[: self._count_selected(width)]))
            offset += width
        self.indices.assign(np.concatenate(indices).astype("int32"))

    def call(self, inputs: list[Tensor]) -> Tensor:
        if not self.indices.is_set:
            raise ValueError(
                "`MaskedConcatFusion` has not selected its features. Call `layer.adapt([a, b])` on "
                "training features, or `kcotton.adapt_model(model, images)`, before running it."
            )
        return ops.take(ops.concatenate(inputs, axis=-1), self.indices, axis=-1)

    def _count_selected(self, width: int) -> int:
        return max(1, int(width * self.keep_fraction))

    def _get_output_width(self, input_widths: list[int]) -> int:
        return sum(map(self._count_selected, input_widths))


@register_layer
class PeakFusion(_Fusion):
    """Pools each map of logits by log-mean-exp over its positions, and sums the results.

    Unlike average pooling, this does not dilute a small lesion (Pinheiro and Collobert 2015,
    arXiv:1411.6228). It takes a list of `[batch, rows, columns, classes]` or
    `[batch, tokens, classes]` logits, whose sizes may differ, and returns `[batch, classes]`.

    Args:
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Example:
        >>> PeakFusion()([keras.Input((7, 7, 4)), keras.Input((16, 16, 4))]).shape
        (None, 4)
    """

    input_ranks = (3, 4)
    requires_equal_widths = True

    def call(self, inputs: list[Tensor]) -> Tensor:
        return sum(_compute_log_mean_exp(reshape_to_tokens(tensor)) for tensor in inputs)


def _compute_log_mean_exp(tokens: Tensor) -> Tensor:
    token_count = ops.cast(ops.shape(tokens)[1], "float32")
    return ops.logsumexp(tokens, axis=1) - ops.cast(ops.log(token_count), tokens.dtype)
