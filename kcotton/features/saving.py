"""Saves a classifier whose branches are placeholders, without building those branches.

A `.keras` file is a zip of `config.json` and `model.weights.h5`, in both of which a nested model
is one subtree. Each placeholder's subtrees are replaced by those of its cache entry.
"""

import io
import json
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py

from kcotton.features.branch_cache import get_cached_branch, resolve_branch
from kcotton.models.classifier import Classifier
from kcotton.utils.files import write_atomically

_METADATA, _CONFIG, _WEIGHTS = "metadata.json", "config.json", "model.weights.h5"


class _DamagedEntryError(Exception):
    pass


def resolve_classifier(classifier: Classifier) -> Classifier:
    """Return an equal classifier that can run, by loading the branches behind any placeholders."""
    if not any(map(get_cached_branch, classifier.branches)):
        return classifier
    return Classifier.from_components(
        [resolve_branch(branch) for branch in classifier.branches],
        classifier.head,
        classifier.detectors,
        classifier.decision,
        classifier.segmenter,
    )


def save_classifier(classifier: Classifier, file: Path) -> None:
    """Write an ordinary `.keras` file, whether or not the branches are placeholders."""
    entries = filter(None, map(get_cached_branch, classifier.branches))
    branch_files = {entry.info.name: entry.file for entry in entries}
    if not branch_files:
        classifier.save(file)
        return
    try:
        with (
            write_atomically(file) as output_file,
            tempfile.TemporaryDirectory(prefix=".partial-", dir=file.parent) as directory,
        ):
            classifier.model.save(skeleton_file := Path(directory, "skeleton.keras"))
            _insert_branches(skeleton_file, branch_files, output_file)
    except _DamagedEntryError:
        resolve_classifier(classifier).save(file)


def _insert_branches(
    skeleton_file: Path, branch_files: Mapping[str, Path], output_file: Path
) -> None:
    with zipfile.ZipFile(skeleton_file) as skeleton:
        metadata, config = skeleton.read(_METADATA), json.loads(skeleton.read(_CONFIG))
        # In memory: HDF5 reports a full disk as a RuntimeError, and a file would be written twice.
        weights_buffer = io.BytesIO(skeleton.read(_WEIGHTS))
    layer_configs = {layer["name"]: layer for layer in config["config"]["layers"]}

    with h5py.File(weights_buffer, "r+") as weights:
        groups = weights["layers"]
        # Keras names a layer's group after its class, and keeps its name in an attribute.
        keys = {group["vars"].attrs["name"]: key for key, group in groups.items()}
        for name, branch_file in branch_files.items():
            layer_configs[name]["config"], branch_weights = _read_branch(branch_file)
            del groups[keys[name]]
            with h5py.File(branch_weights) as source:
                source.copy("/", groups, keys[name])

    with zipfile.ZipFile(output_file, "w") as archive:
        archive.writestr(_METADATA, metadata)
        archive.writestr(_CONFIG, json.dumps(config))
        archive.writestr(_WEIGHTS, weights_buffer.getbuffer())


def _read_branch(file: Path) -> tuple[dict[str, Any], io.BytesIO]:
    """Return an entry's config and weights, both verified by the zip's checksums."""
    try:
        with zipfile.ZipFile(file) as archive:
            config = json.loads(archive.read(_CONFIG), object_hook=_remove_object_id)
            return config["config"], io.BytesIO(archive.read(_WEIGHTS))
    except (OSError, zipfile.BadZipFile) as error:
        raise _DamagedEntryError from error


def _remove_object_id(config: dict[str, Any]) -> dict[str, Any]:
    """The IDs of shared dtype policies are memory addresses, which may collide between files."""
    config.pop("shared_object_id", None)
    return config
