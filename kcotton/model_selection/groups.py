"""The audit's grouping, as a function for scikit-learn's group splitters."""

import os
from collections.abc import Iterable, Mapping, Set
from pathlib import Path

import numpy as np

from kcotton.datasets.dataset import Dataset, Photo
from kcotton.features.image_cache import ImageCache
from kcotton.model_selection.near_duplicates import find_near_duplicates
from kcotton.utils.environment import read_environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.plurals import format_count
from kcotton.utils.terminal import format_truncated_list


def find_groups(paths: Iterable[str | os.PathLike[str]]) -> np.ndarray:
    """Find the photos that must be in the same split.

    Edited copies of a photo, shots of one leaf and a camera's burst share a group, as in
    `kcotton audit`. Groups depend on the files' content, and not on their names or order.

    Args:
        paths: The photo files, as a list, a pandas Series or a one-dimensional array.

    Returns:
        An `int64` array with the group of each path, in the order of `paths`. Groups are numbered
        from 0.

    Raises:
        KcottonError: If `paths` is not a sequence of paths, or a file cannot be read.

    Example:
        >>> groups = kcotton.find_groups(paths)
        >>> cross_val_score(pipeline, paths, labels, groups=groups, cv=GroupKFold(5))
    """
    photos = [Photo(str(file), file, label="") for file in _parse_paths(paths)]
    if not photos:
        return np.zeros(0, "int64")
    images = ImageCache(read_environment().cache)
    dataset = images.scan_dataset(Dataset(photos))
    if dataset.skipped:
        failures = [f"{path} ({reason})" for path, reason in dataset.skipped.items()]
        raise KcottonError(
            f"Cannot read {format_count(len(failures), 'file')} in `paths`: "
            f"{format_truncated_list(failures)}."
        )
    return np.array(find_near_duplicates(dataset.photos, images).scenes, "int64")


def _parse_paths(paths: object) -> list[Path]:
    is_sequence = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping | Set)
    if not isinstance(paths, Iterable) or not is_sequence or getattr(paths, "ndim", 1) != 1:
        raise KcottonError(
            "`paths` must be a list, Series or one-dimensional array of photo files. "
            f"Received: {type(paths).__name__} {paths!r:.80}"
        )
    files = []
    for index, path in enumerate(paths):
        if not isinstance(path, str | os.PathLike):
            raise KcottonError(
                f"Each item of `paths` must be a str or a Path. Received: {path!r:.80} "
                f"at index {index}"
            )
        files.append(Path(path).expanduser())
    return files
