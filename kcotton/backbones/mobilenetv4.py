"""timm's MobileNetV4-Conv-Small, of Qin et al. 2024, arXiv:2404.10518.

It has few depthwise convolutions at fine scales, so a CPU fine-tunes it quickly.
"""

import keras
from keras import layers

from kcotton.backbones import branch
from kcotton.backbones.checkpoints import Tensors, copy_torch_weights, read_tensors
from kcotton.layers.core import Tensor

_PLAIN_STAGES, _BOTTLENECK_STAGES = (0, 1), (2, 3)
_BOTTLENECKS_PER_STAGE = 6


def load_pretrained(source: str, size: int) -> keras.Model:
    tensors = read_tensors(source)
    photo, x = branch.create_normalized_input(size, *branch.IMAGENET)
    x = _apply_convolution(x, tensors, "conv_stem", "bn1", stride=2)
    for stage in _PLAIN_STAGES:
        for index, stride in enumerate((2, 1)):
            key = f"blocks.{stage}.{index}"
            x = _apply_convolution(x, tensors, f"{key}.conv", f"{key}.bn1", stride)
    for stage in _BOTTLENECK_STAGES:
        for index in range(_BOTTLENECKS_PER_STAGE):
            x = _apply_bottleneck(x, tensors, f"blocks.{stage}.{index}", stride=1 if index else 2)
    x = _apply_convolution(x, tensors, "blocks.4.0.conv", "blocks.4.0.bn1")
    return branch.build_branch(photo, x)


def _apply_bottleneck(x: Tensor, tensors: Tensors, key: str, stride: int) -> Tensor:
    """Apply a universal inverted bottleneck. Either depthwise convolution may be absent."""
    y = x
    for module_name in ("dw_start", "pw_exp", "dw_mid", "pw_proj"):
        if f"{key}.{module_name}.conv.weight" in tensors:
            module_stride, use_relu = (
                stride if module_name == "dw_mid" else 1,
                module_name in ("pw_exp", "dw_mid"),
            )
            y = _apply_convolution(
                y,
                tensors,
                f"{key}.{module_name}.conv",
                f"{key}.{module_name}.bn",
                module_stride,
                use_relu,
            )
    return y if stride > 1 else layers.Add(name=key.replace(".", "_"))([x, y])


def _apply_convolution(
    x: Tensor, tensors: Tensors, key: str, norm_key: str, stride: int = 1, relu: bool = True
) -> Tensor:
    filters, input_channels, kernel_size, _ = tensors[f"{key}.weight"].shape
    name, padding = key.replace(".", "_"), "same"
    if stride > 1:
        # For stride 2, Keras would pad one side where PyTorch pads both.
        x, padding = layers.ZeroPadding2D(kernel_size // 2, name=f"{name}_pad")(x), "valid"
    if input_channels == 1:
        convolution = layers.DepthwiseConv2D(
            kernel_size, stride, padding, use_bias=False, name=name
        )
    else:
        convolution = layers.Conv2D(
            filters, kernel_size, stride, padding, use_bias=False, name=name
        )
    norm = layers.BatchNormalization(epsilon=1e-5, name=f"{name}_norm")
    x = norm(convolution(x))
    copy_torch_weights(convolution, tensors, key)
    copy_torch_weights(norm, tensors, norm_key)
    return layers.ReLU(name=f"{name}_relu")(x) if relu else x
