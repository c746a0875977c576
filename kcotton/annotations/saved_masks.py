"""The masks that `kcotton review` saves: PNG files in `LABEL_COLORS`, which identify their photo.

A text chunk holds the photo's digest and size in bytes. It marks the encoding as known, and
matches the mask to its photo whatever either file is named.
"""

import contextlib
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from kcotton.annotations.label_maps import LABEL_COLORS
from kcotton.image.decoding import decode_image
from kcotton.utils.files import compute_file_digest

_KEYWORD = "kcotton photo"
_DIGEST_LENGTH = 32


class PhotoReference(NamedTuple):
    digest: str
    """Equal to `Photo.digest`."""
    byte_count: int


def encode_saved_mask(label_map: np.ndarray, reference: PhotoReference) -> bytes:
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(_KEYWORD, f"{reference.digest} {reference.byte_count}")
    Image.fromarray(LABEL_COLORS[label_map]).save(png := io.BytesIO(), "PNG", pnginfo=metadata)
    return png.getvalue()


def decode_saved_mask(png: Path | bytes) -> np.ndarray:
    """Return the label map. A color that a paint program added gets the nearest class."""
    palette = Image.new("P", (1, 1))
    palette.putpalette(LABEL_COLORS.tobytes())
    image = decode_image(png).convert("RGB")
    return np.asarray(image.quantize(palette=palette, dither=Image.Dither.NONE))


def read_photo_reference(file: Path) -> PhotoReference | None:
    """Return the photo that `file` belongs to, or None if `kcotton review` did not save it."""
    if file.suffix.lower() != ".png":
        return None
    with (
        contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(file, formats=["PNG"]) as image,
    ):
        if match := re.fullmatch(r"([0-9a-f]{32}) (\d+)", image.info.get(_KEYWORD, "")):
            return PhotoReference(match[1], int(match[2]))
    return None


def list_saved_masks(files: Iterable[Path]) -> dict[Path, PhotoReference]:
    return {file: reference for file in files if (reference := read_photo_reference(file))}


def match_saved_masks(
    references: Mapping[Path, PhotoReference], photos: Iterable[Path]
) -> dict[Path, Path]:
    """Return each photo's mask file. Of several with one reference, the newest is used."""
    files = sorted(references, key=lambda file: file.stat().st_mtime_ns)
    file_by_digest = {references[file].digest: file for file in files}
    byte_counts = {reference.byte_count for reference in references.values()}
    digests = {
        photo: compute_file_digest(photo)[:_DIGEST_LENGTH]
        for photo in photos
        if byte_counts and photo.is_file() and photo.stat().st_size in byte_counts
    }
    return {
        photo: file_by_digest[digest]
        for photo, digest in digests.items()
        if digest in file_by_digest
    }
