"""Writes predicted label maps as images: black ground, green leaf and red lesions."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from kcotton.datasets.inputs import PhotoInput
from kcotton.image.decoding import read_photo
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import write_atomically

_SOFTWARE_TAG = ("Software", "kcotton")


def get_mask_paths(photos: Sequence[PhotoInput], output_directory: Path) -> dict[str, Path]:
    """Return the path `<stem>.png` in `output_directory` for each of `photos`, by name.

    Colliding stems are disambiguated by subdirectory or, if needed, by file suffix.
    """
    paths = {
        photo.name: Path(os.path.normpath(Path(photo.name.strip("<>")).absolute()))
        for photo in photos
    }
    stems = Counter(path.stem.casefold() for path in paths.values())
    siblings = Counter(str(path.with_suffix("")).casefold() for path in set(paths.values()))
    common_parent = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
    files = {}
    for name, path in paths.items():
        stem = path.stem if siblings[str(path.with_suffix("")).casefold()] == 1 else path.name
        subdirectory = (
            path.parent.relative_to(common_parent) if stems[path.stem.casefold()] > 1 else ""
        )
        files[name] = output_directory / subdirectory / f"{stem}.png"
        if files[name].exists() and not _has_software_tag(files[name]):
            raise KcottonError(
                f"{files[name]} exists, and kcotton did not write it. Choose another directory."
            )
    return files


def _has_software_tag(file: Path) -> bool:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            return bool(image.info.get(_SOFTWARE_TAG[0]) == _SOFTWARE_TAG[1])
    except OSError:
        return False


def write_mask(file: Path, photo: PhotoInput, regions: np.ndarray) -> None:
    """Write the label map of `regions` at the size of the upright photo."""
    # OpenCV takes longer to import than a prediction without masks does.
    from kcotton.annotations import label_maps

    label_map = label_maps.decode_label_map(regions, read_photo(photo.data).size)
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text(*_SOFTWARE_TAG)
    with write_atomically(file) as temporary_file:
        Image.fromarray(label_maps.LABEL_COLORS[label_map]).save(
            temporary_file, pnginfo=png_info, compress_level=3
        )
