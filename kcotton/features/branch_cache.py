"""Caches each pretrained branch under its specification, so that a warm run does not build it.

An entry is the branch as a `.keras` file, plus its `BranchInfo`. On a hit, training gets a
placeholder: a model with the branch's name, input and outputs, but without its layers.
"""

import functools
import hashlib
import importlib.metadata
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kcotton.backbones import load_branch
from kcotton.backbones.branch import MAP, PHOTO, blend_feature_map, list_output_taps, slice_branch
from kcotton.layers.core import Shape, Tensor
from kcotton.recipe.catalog import BACKBONES, get_branch_name
from kcotton.utils.cache import BRANCHES, lease_entry
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_digest, compute_fingerprint, write_atomically
from kcotton.utils.progress import log_warning
from kcotton.utils.records import Record

_INFO_MEMBER = "kcotton-branch.json"
# A Hugging Face commit, or a torchvision file whose name holds the hash that its download checks.
_PINNED_SOURCE = re.compile(r"hf://[^@]+@[0-9a-f]{40}|https://.+-[0-9a-f]{8,}\.pth")
# The configuration values that change a layer's output while its weights stay the same.
_DIGESTED_CONFIG_KEYS = (
    *("activation", "max_value", "negative_slope", "epsilon", "scale", "offset"),
    *("strides", "padding", "dilation_rate", "pool_size", "cropping"),
)


@dataclass(frozen=True)
class BranchSpec:
    """The arguments that determine a pretrained branch."""

    backbone: str
    size: int
    weights: str | None = None
    blend: bool = False

    def build_branch(self) -> keras.Model:
        branch = load_branch(self.backbone, self.size, self.weights)
        return blend_feature_map(branch) if self.blend else branch

    def compute_key(self) -> str | None:
        """Return the cache key, or None for an unpinned source, whose weights may have changed."""
        entry = BACKBONES.get(self.backbone)
        source = self.weights or (entry.source if entry else self.backbone)
        if _PINNED_SOURCE.fullmatch(source):
            weights_id = source
        elif "://" not in source and Path(source).exists():
            weights_id = _compute_tree_digest(Path(source), "*")
        else:
            return None
        loader, name = entry and entry.loader, get_branch_name(self.backbone)
        return compute_fingerprint(
            weights_id, loader, name, self.size, self.blend, _compute_code_digest()
        )


class BranchInfo(Record):
    """What training needs to know of a frozen branch whose features are cached."""

    name: str
    size: int
    tap_shapes: dict[str, tuple[int, ...]]
    tap_digests: dict[str, str]
    weight_shapes: list[tuple[str, tuple[int, ...]]]
    is_transformer: bool


@dataclass(frozen=True)
class CachedBranch:
    """A cache entry. The branch is loaded on first use of `model`."""

    spec: BranchSpec
    file: Path
    info: BranchInfo

    @functools.cached_property
    def model(self) -> keras.Model:
        try:
            with zipfile.ZipFile(self.file) as archive:
                # Keras reads the weights in place, which skips their checksum.
                if damaged_member := archive.testzip():
                    raise zipfile.BadZipFile(f"wrong CRC of {damaged_member}")
            branch = keras.saving.load_model(self.file, compile=False)
        except (OSError, zipfile.BadZipFile) as error:
            log_warning(f"rebuilding {self.info.name}, whose cache entry is damaged ({error}).")
            branch = self.spec.build_branch()
            if compute_tap_digests(branch, list(self.info.tap_digests)) != self.info.tap_digests:
                raise KcottonError(
                    f"The weights of {self.spec.backbone} changed during the run. Run again."
                ) from None
            _write_entry(branch, self.file)
        branch.trainable = False
        return branch


class _PlaceholderTap(keras.layers.Layer):
    """Has the shape of one output of a cached branch, and raises if it is executed."""

    def __init__(self, cached_branch: CachedBranch, name: str) -> None:
        super().__init__(name=name)
        self.cached_branch = cached_branch

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *self.cached_branch.info.tap_shapes[self.name])

    def call(self, photo: Tensor) -> Tensor:
        raise RuntimeError("A placeholder branch cannot run. Call resolve_branch on it first.")

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}


def open_branch(spec: BranchSpec, cache: Path) -> keras.Model:
    """Return a placeholder if `spec` is cached. Otherwise build, cache and return the branch."""
    key = spec.compute_key()
    if key is None:
        return spec.build_branch()
    file = cache / BRANCHES / f"{get_branch_name(spec.backbone)}-{spec.size}-{key}.keras"
    lease_entry(cache, file)
    try:
        with zipfile.ZipFile(file) as archive:
            info = BranchInfo.model_validate_json(archive.read(_INFO_MEMBER))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile):
        branch = spec.build_branch()
        # Local weights may have been overwritten while they were being read.
        if spec.compute_key() == key:
            _write_entry(branch, file)
        return branch
    cached_branch = CachedBranch(spec, file, info)
    photo = keras.Input((info.size, info.size, 3), name=PHOTO)
    outputs = [_PlaceholderTap(cached_branch, tap)(photo) for tap in info.tap_shapes]
    return keras.Model(photo, outputs, name=info.name, trainable=False)


def get_cached_branch(branch: keras.Model) -> CachedBranch | None:
    """Return the entry behind a placeholder, or None for a real branch."""
    layer = branch.get_layer(MAP)
    return layer.cached_branch if isinstance(layer, _PlaceholderTap) else None


def resolve_branch(branch: keras.Model) -> keras.Model:
    """Return a branch that can run: `branch` itself, or the one behind a placeholder."""
    cached_branch = get_cached_branch(branch)
    return cached_branch.model if cached_branch else branch


def is_transformer(branch: keras.Model) -> bool:
    if cached_branch := get_cached_branch(branch):
        return cached_branch.info.is_transformer
    return any(isinstance(layer, keras.layers.MultiHeadAttention) for layer in branch.layers)


def list_weight_shapes(branch: keras.Model) -> list[tuple[str, tuple[int, ...]]]:
    """Return the name and shape of each weight."""
    if cached_branch := get_cached_branch(branch):
        return cached_branch.info.weight_shapes
    return [(weight.name, tuple(weight.shape)) for weight in branch.weights]


def compute_tap_digests(branch: keras.Model, taps: Sequence[str]) -> dict[str, str]:
    """Return for each tap a digest of the input size and of all upstream layers and weights.

    Features are stored under these digests. So a saved frozen model shares them with training,
    and a fine-tuned one shares only the taps before its first changed layer.
    """
    if cached_branch := get_cached_branch(branch):
        return {tap: cached_branch.info.tap_digests[tap] for tap in taps}

    @functools.cache
    def compute_layer_digest(layer: keras.Layer) -> str:
        config = layer.get_config()
        settings = {key: config[key] for key in _DIGESTED_CONFIG_KEYS if key in config}
        digest = hashlib.sha256(compute_fingerprint(settings).encode())
        for weight in layer.get_weights():
            digest.update(np.ascontiguousarray(weight).data)
        return digest.hexdigest()

    return {
        tap: compute_fingerprint(
            branch.input_shape,
            {
                layer.name: compute_layer_digest(layer)
                for layer in slice_branch(branch, [tap]).layers
            },
        )
        for tap in taps
    }


def _write_entry(branch: keras.Model, file: Path) -> None:
    taps = list_output_taps(branch)
    info = BranchInfo(
        name=branch.name,
        size=branch.input_shape[1],
        tap_shapes={tap: branch.get_layer(tap).output.shape[1:] for tap in taps},
        tap_digests=compute_tap_digests(branch, taps),
        weight_shapes=list_weight_shapes(branch),
        is_transformer=is_transformer(branch),
    )
    try:
        with write_atomically(file) as temporary_file:
            branch.save(temporary_file)
            with zipfile.ZipFile(temporary_file, "a") as archive:
                archive.writestr(_INFO_MEMBER, info.model_dump_json())
    except (KcottonError, OSError) as error:
        log_warning(f"{branch.name} was not cached, so the next run builds it again: {error}")


def _compute_tree_digest(root: Path, pattern: str) -> str:
    """Return a digest of the contents of `root`, or of the matching files below it."""
    files = filter(Path.is_file, (root, *root.rglob(pattern)))
    return compute_fingerprint(
        {file.relative_to(root).as_posix(): compute_file_digest(file) for file in files}
    )


@functools.cache
def _compute_code_digest() -> str:
    """Return a digest of the code that builds and serializes branches."""
    package = Path(__file__).parents[1]
    return compute_fingerprint(
        [_compute_tree_digest(package / name, "*.py") for name in ("backbones", "layers")],
        compute_file_digest(Path(__file__)),
        keras.__version__,
        importlib.metadata.version("keras-hub"),
    )
