"""timm's MobileNetV2 weights in the `keras.applications` network.

Sandler et al. 2018, arXiv:1801.04381.
"""

import keras

from kcotton.backbones import branch
from kcotton.backbones.checkpoints import copy_torch_weights, read_tensors

_BLOCKS_PER_STAGE = (1, 2, 3, 4, 3, 3, 1)


def load_pretrained(source: str, size: int) -> keras.Model:
    tensors = read_tensors(source)
    network = keras.applications.MobileNetV2((size, size, 3), include_top=False, weights=None)
    keys = ["conv_stem", "bn1"]
    for stage, block_count in enumerate(_BLOCKS_PER_STAGE):
        module_names = (
            "conv_pw bn1 conv_dw bn2 conv_pwl bn3" if stage else "conv_dw bn1 conv_pw bn2"
        )
        keys += [
            f"blocks.{stage}.{index}.{module_name}"
            for index in range(block_count)
            for module_name in module_names.split()
        ]
    keys += ["conv_head", "bn2"]
    weighted_layers = [layer for layer in network.layers if layer.weights]
    for layer, key in zip(weighted_layers, keys, strict=True):
        copy_torch_weights(layer, tensors, key)
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.epsilon = 1e-5
    photo, x = branch.create_normalized_input(size, *branch.IMAGENET)
    return branch.build_branch(photo, branch.inline_model(network, x, torch_padding=True))
