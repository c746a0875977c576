"""ShuffleNetV2 1.0x with torchvision's weights.

Ma et al. 2018, arXiv:1807.11164.
"""

import keras
from keras import layers

from kcotton.backbones import branch
from kcotton.backbones.checkpoints import copy_torch_weights, read_tensors
from kcotton.layers.core import Channels, ChannelShuffle, Tensor

_UNITS_PER_STAGE = {2: 4, 3: 8, 4: 4}


def load_pretrained(source: str, size: int) -> keras.Model:
    tensors = read_tensors(source)

    def apply_convolution(x: Tensor, module: str, index: int, strides: int = 1) -> Tensor:
        filters, input_channels, kernel_size, _ = tensors[f"{module}.{index}.weight"].shape
        name = f"{module}_{index}".replace(".", "_")
        if kernel_size > 1:
            x = layers.ZeroPadding2D(1, name=f"{name}_pad")(x)
        depthwise = input_channels == 1
        if depthwise:
            layer = layers.DepthwiseConv2D(kernel_size, strides, use_bias=False, name=name)
        else:
            layer = layers.Conv2D(filters, kernel_size, strides, use_bias=False, name=name)
        norm = layers.BatchNormalization(epsilon=1e-5, name=f"{name}_bn")
        x = norm(layer(x))
        copy_torch_weights(layer, tensors, f"{module}.{index}")
        copy_torch_weights(norm, tensors, f"{module}.{index + 1}")
        return x if depthwise else layers.ReLU(name=f"{name}_relu")(x)

    photo, x = branch.create_normalized_input(size, *branch.IMAGENET)
    x = layers.ZeroPadding2D(1, name="pool_pad")(apply_convolution(x, "conv1", 0, strides=2))
    x = layers.MaxPooling2D(3, 2, name="pool")(x)
    for stage, unit_count in _UNITS_PER_STAGE.items():
        for unit_index in range(unit_count):
            key, name, width = (
                f"stage{stage}.{unit_index}",
                f"stage{stage}_{unit_index}",
                x.shape[-1],
            )
            if unit_index:
                shortcut = Channels(0, width // 2, name=f"{name}_left")(x)
                x = Channels(width // 2, width, name=f"{name}_right")(x)
            else:
                shortcut = apply_convolution(
                    apply_convolution(x, f"{key}.branch1", 0, strides=2), f"{key}.branch1", 2
                )
            for index, strides in ((0, 1), (3, 1 if unit_index else 2), (5, 1)):
                x = apply_convolution(x, f"{key}.branch2", index, strides)
            x = ChannelShuffle(name=f"{name}_shuffle")(layers.Concatenate(name=name)([shortcut, x]))
    return branch.build_branch(photo, apply_convolution(x, "conv5", 0))
