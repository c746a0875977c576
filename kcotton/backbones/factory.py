"""Creates a pretrained backbone for use in any Keras model."""

import os
from pathlib import Path

import keras

from kcotton.backbones import load_branch
from kcotton.backbones.branch import MAP, POOLED
from kcotton.recipe.catalog import BACKBONES, is_backbone_source
from kcotton.utils.errors import KcottonError, suggest_choice

MIN_IMAGE_SIZE = 28


def create_backbone(
    name: str | Path, image_size: int = 224, weights: str | Path | None = None
) -> keras.Model:
    """Create a frozen, pretrained feature extractor.

    Args:
        name: A built-in name such as `"resnet18"` or `"dinov2_small"`, an `hf://`, `kaggle://` or
            `preset://` address, or a directory that keras-hub can load.
        image_size: The height and width of the input. For a transformer, a multiple of its patch
            size: 14 for `dinov2_small`, and 16 for `vit_base` and `deit_small`.
        weights: A local copy to load instead of downloading the weights.

    Returns:
        A functional model that takes RGB images from 0 to 255, and normalizes them itself. It
        outputs a dict: `"feature_map"` is `[batch, rows, columns, channels]`, also for a
        transformer, and `"pooled"` is its average, `[batch, channels]`.

    Example:
        >>> backbone = kcotton.create_backbone("resnet18", image_size=96)
        >>> backbone.output["feature_map"].shape, backbone.output["pooled"].shape
        ((None, 3, 3, 512), (None, 512))
    """
    if not isinstance(name, str | Path):
        raise KcottonError(f"`name` must be a backbone's name or path. Received: name={name!r}")
    name = os.fspath(name)
    if not is_backbone_source(name):
        raise KcottonError(f"Unknown backbone {name!r}. {suggest_choice(name, BACKBONES)}")
    if not isinstance(image_size, int) or image_size < MIN_IMAGE_SIZE:
        raise KcottonError(
            f"`image_size` must be an integer of at least {MIN_IMAGE_SIZE}. "
            f"Received: image_size={image_size!r}"
        )
    weights = None if weights is None else os.fspath(weights)
    branch = load_branch(name, image_size, weights, "`create_backbone(name, weights=PATH)`")
    outputs = {
        "feature_map": branch.get_layer(MAP).output,
        "pooled": branch.get_layer(POOLED).output,
    }
    backbone = keras.Model(branch.inputs[0], outputs, name=branch.name)
    backbone.trainable = False
    return backbone
