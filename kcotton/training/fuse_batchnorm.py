"""Speeds up fine-tuning by folding each frozen BatchNorm into the convolution before it."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import layers, ops

from kcotton.layers.core import Tensor, flatten_layers


@contextlib.contextmanager
def fuse_batchnorm(model: keras.Model) -> Iterator[None]:
    """Temporarily fold each frozen BatchNorm of `model` into the preceding convolution.

    Outputs and weights are unchanged. Scaling the kernel is faster than scaling the feature map.
    """
    models = [part for part in (model, *flatten_layers(model)) if isinstance(part, keras.Model)]
    pairs = [pair for part in models for pair in _find_fusable_pairs(part)]
    for convolution, norm in pairs:
        convolution.call = _build_fused_call(convolution, norm)
        norm.call = lambda inputs, **_: inputs
    try:
        yield
    finally:
        for convolution, norm in pairs:
            del convolution.call, norm.call


def _find_fusable_pairs(model: keras.Model) -> Iterator[tuple[keras.Layer, keras.Layer]]:
    """Yield `(convolution, norm)` for each frozen BatchNorm that is its only consumer."""
    producers = {id(layer.output): layer for layer in model.layers}
    input_ids = [id(tensor) for layer in model.layers for tensor in keras.tree.flatten(layer.input)]
    for norm in model.layers:
        if not isinstance(norm, layers.BatchNormalization):
            continue
        producer = producers.get(id(norm.input))
        is_frozen = not norm.trainable and norm.center and norm.scale
        if is_frozen and _is_plain_convolution(producer) and input_ids.count(id(norm.input)) == 1:
            yield producer, norm


def _is_plain_convolution(layer: keras.Layer) -> bool:
    if type(layer) not in (layers.Conv2D, layers.DepthwiseConv2D):
        return False
    return not layer.use_bias and layer.activation is keras.activations.linear


def _build_fused_call(convolution: keras.Layer, norm: keras.Layer) -> Callable[[Tensor], Tensor]:
    gamma, beta, mean, variance = norm.get_weights()
    scale = gamma / np.sqrt(variance + norm.epsilon)
    depthwise = isinstance(convolution, layers.DepthwiseConv2D)
    convolve = ops.depthwise_conv if depthwise else ops.conv

    def call(inputs: Tensor) -> Tensor:
        factor = scale.reshape(convolution.kernel.shape[2:]) if depthwise else scale
        kernel = ops.cast(ops.multiply(convolution.kernel, factor), inputs.dtype)
        result = convolve(
            inputs,
            kernel,
            convolution.strides,
            convolution.padding,
            dilation_rate=convolution.dilation_rate,
        )
        return result + ops.cast(beta - mean * scale, inputs.dtype)

    return call
