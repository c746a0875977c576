"""SqueezeNet 1.1 with torchvision's weights.

Iandola et al. 2016, arXiv:1602.07360.
"""

import keras
from keras import layers

from kcotton.backbones import branch
from kcotton.backbones.checkpoints import copy_torch_weights, read_tensors
from kcotton.layers.core import Tensor

_POOLING_INDICES = (2, 5, 8)


def load_pretrained(source: str, size: int) -> keras.Model:
    tensors = read_tensors(source)

    def apply_convolution(x: Tensor, key: str, strides: int = 1, padding: str = "same") -> Tensor:
        filters, _, kernel_size, _ = tensors[f"{key}.weight"].shape
        name = key.replace(".", "_")
        layer = layers.Conv2D(filters, kernel_size, strides, padding, activation="relu", name=name)
        x = layer(x)
        copy_torch_weights(layer, tensors, key)
        return x

    photo, x = branch.create_normalized_input(size, *branch.IMAGENET)
    x = apply_convolution(x, "features.0", strides=2, padding="valid")
    for index in range(2, 13):
        if index in _POOLING_INDICES:
            # torchvision rounds the output size up. After ReLU, zero padding is equivalent.
            pad_widths = (0, 1 - x.shape[1] % 2)
            x = layers.ZeroPadding2D((pad_widths, pad_widths), name=f"pad{index}")(x)
            x = layers.MaxPooling2D(3, 2, name=f"pool{index}")(x)
        else:
            x = apply_convolution(x, f"features.{index}.squeeze")
            expand_outputs = [
                apply_convolution(x, f"features.{index}.expand{k}") for k in ("1x1", "3x3")
            ]
            x = layers.Concatenate(name=f"fire{index}")(expand_outputs)
    return branch.build_branch(photo, x)
