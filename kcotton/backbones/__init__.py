"""Pretrained networks. A loader module has `load_pretrained(source, size)`."""

import importlib

import keras

from kcotton.backbones.checkpoints import download_hub_model
from kcotton.recipe.catalog import BACKBONES, Backbone, get_branch_name
from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError


def get_weights_origin(backbone: str, weights: str | None = None) -> str:
    """Return the source of a backbone's weights, with the commit for Hugging Face."""
    source = weights or BACKBONES.get(backbone, Backbone(backbone)).source
    if source.startswith("hf://") and "@" not in source:
        return f"{source}@{download_hub_model(source).name}"
    return source


def load_branch(
    backbone: str, size: int, weights: str | None = None, weights_argument: str | None = None
) -> keras.Model:
    """Load the frozen branch for a built-in name, a preset address or a directory.

    Args:
        backbone: The name, address or directory.
        size: The height and width of the input.
        weights: A local copy to use instead of the published weights.
        weights_argument: How an error names `weights`. The default is the recipe key.
    """
    entry = BACKBONES.get(backbone, Backbone(backbone))
    name, source = get_branch_name(backbone), weights or entry.source
    loader = importlib.import_module(f"{__name__}.{entry.loader}")
    try:
        branch = loader.load_pretrained(source, size)
    except KcottonError:
        raise
    # The hubs, safetensors and h5py each raise their own types, so all are caught here.
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0] or repr(error)
        weights_argument = weights_argument or format_setting(f"model.weights.{name}", "PATH")
        raise KcottonError(
            f"Could not load the pretrained weights of {backbone} from {source}: "
            f"{first_line}\n"
            f"Check the connection, or name a local copy with {weights_argument}."
        ) from error
    branch.name = name
    branch.trainable = False
    return branch
