"""Any keras-hub preset, or a timm or transformers model that keras-hub can convert."""

import math
from pathlib import Path

import keras
import keras_hub
import numpy as np

from kcotton.backbones import branch, transformers
from kcotton.backbones.checkpoints import download_hub_model
from kcotton.layers.core import Tensor
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import read_json


def load_pretrained(source: str, size: int) -> keras.Model:
    preset = str(download_hub_model(source)) if source.startswith("hf://") else source
    preset = preset.removeprefix("preset://")
    backbone = keras_hub.models.Backbone.from_preset(preset)
    photo, x = branch.create_normalized_input(size, *_read_input_statistics(preset))
    if isinstance(backbone, keras_hub.models.ViTBackbone):
        return branch.build_branch(photo, *transformers.unroll_vit(backbone, x))
    if isinstance(backbone, keras_hub.models.DINOV2Backbone):
        return branch.build_branch(photo, *transformers.unroll_dinov2(backbone, x))
    if len(backbone.inputs) != 1 or len(backbone.outputs[0].shape) not in (3, 4):
        raise KcottonError(f"{source} is a {type(backbone).__name__}, not an image backbone.")
    if len(backbone.outputs[0].shape) == 4:
        torch_padding = isinstance(backbone, keras_hub.models.DenseNetBackbone)
        x = branch.inline_model(backbone, x, torch_padding)
    else:
        x = _apply_generic_transformer(backbone, x)
    return branch.build_branch(photo, x)


def _apply_generic_transformer(backbone: keras.Model, x: Tensor) -> Tensor:
    tokens = backbone(keras.tree.pack_sequence_as(backbone.input, [x]))
    return branch.reshape_to_grid(tokens, math.isqrt(tokens.shape[1]))


def _read_input_statistics(preset: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the input mean and standard deviation of the pretraining, on a 0-1 scale."""
    directory = Path(preset)
    if (directory / "preprocessor_config.json").is_file():
        config = read_json(directory / "preprocessor_config.json")
        return np.array(config["image_mean"]), np.array(config["image_std"])
    converter = keras_hub.layers.ImageConverter.from_preset(preset)
    if converter is None:
        raise KcottonError(f"The preset {preset} has no input normalization config.")
    scale = np.broadcast_to(1.0 if converter.scale is None else converter.scale, 3)
    offset = np.broadcast_to(0.0 if converter.offset is None else converter.offset, 3)
    return -offset / scale / 255, 1 / scale / 255
