"""Fetches published checkpoints and copies PyTorch-style tensors into Keras layers."""

from pathlib import Path
from typing import Any

import huggingface_hub
import keras
import numpy as np
import safetensors.numpy

from kcotton.utils.errors import KcottonError
from kcotton.utils.files import read_json
from kcotton.utils.progress import log_info

type Tensors = dict[str, np.ndarray]
_WEIGHTS = "model.safetensors"
_FILES = ["*.json", "model*.safetensors", "*.weights.h5"]


def download_hub_model(source: str) -> Path:
    """Return the local directory of `hf://owner/name[@commit]`, downloading it unless cached."""
    repository, _, commit = source.removeprefix("hf://").partition("@")
    revision = commit or None
    weights_path = huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS, revision=revision)
    if isinstance(weights_path, str) and _has_normalization_config(Path(weights_path).parent):
        return Path(weights_path).parent
    log_info(f"Fetching the weights of {repository}")
    return Path(
        huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=_FILES)
    )


def _has_normalization_config(directory: Path) -> bool:
    """Return whether `directory` has the model config and the input normalization statistics.

    A cache entry that another library downloaded may omit these files.
    """
    if not (directory / "config.json").is_file():
        return False
    is_timm_model = "pretrained_cfg" in read_json(directory / "config.json")
    return is_timm_model or (directory / "preprocessor_config.json").is_file()


def read_tensors(source: str) -> Tensors:
    """Read the tensors of a hub model, a torchvision URL, or a local file or directory."""
    if source.startswith("hf://"):
        path = download_hub_model(source) / _WEIGHTS
    elif source.startswith("https://"):
        state = _import_torch().hub.load_state_dict_from_url(
            source, check_hash=True, weights_only=True
        )
        return {key: value.numpy() for key, value in state.items()}
    else:
        path = Path(source) / _WEIGHTS if Path(source).is_dir() else Path(source)
    if path.suffix == ".safetensors":
        return dict(safetensors.numpy.load_file(path))
    state = _import_torch().load(path, map_location="cpu", weights_only=True)
    return {key: value.numpy() for key, value in state.items()}


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise KcottonError(
            "These weights are a PyTorch file. To read it, run in kcotton's source tree: "
            'pip install ".[torch]", or pass a .safetensors file.'
        ) from None
    return torch


def copy_torch_weights(layer: keras.Layer, tensors: Tensors, key: str) -> None:
    """Set the weights of `layer` from the PyTorch module named `key` in `tensors`."""
    weight = tensors[f"{key}.weight"]
    if isinstance(layer, keras.layers.DepthwiseConv2D):
        weight = weight.transpose(2, 3, 0, 1)
    elif weight.ndim == 4:
        weight = weight.transpose(2, 3, 1, 0)
    elif weight.ndim == 2:
        weight = weight.T
    optional_keys = [f"{key}.{suffix}" for suffix in ("bias", "running_mean", "running_var")]
    layer.set_weights([weight, *(tensors[name] for name in optional_keys if name in tensors)])
