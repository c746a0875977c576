"""Decodes a mask image into pixel codes, without deciding what any code means.

A code packs a pixel's RGB colour into its low 24 bits. Above them is its grey value or palette
index plus 1, or 0 if the pixel has only a colour.
"""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from kcotton.image.decoding import apply_orientation, decode_image

type RasterKind = Literal["binary", "number", "palette", "color", "layer"]
"""`binary` holds only 0 and 255. `layer` is paint on a transparent background."""

TRANSPARENT = -1
# JPEG and soft brushes move a colour by less than this Euclidean distance in RGB.
COLOR_TOLERANCE = 60
MAX_SIDE = 2048
_RGB_BITS, _RGB_MASK, _GRAY_MULTIPLIER = 24, 0xFFFFFF, 0x010101
_MAX_EXACT_VALUES, _MAX_BLENDED_VALUES = 8, 16
# Pixel values below this are class numbers, and not intensities.
_MIN_INTENSITY = 64
_MAX_FLAT_GRADIENT = 10
_MAX_BLEND_SHARE = 0.005


class Raster(NamedTuple):
    kind: RasterKind
    codes: np.ndarray
    shares: dict[int, float]
    """Each code's share of the pixels. If `is_blended`, only the codes of uniform regions."""
    is_blended: bool
    """Whether JPEG or antialiasing has mixed the colours at the regions' edges."""


def pack_color(red: int, green: int, blue: int) -> int:
    return red << 16 | green << 8 | blue


def pack_number(number: int) -> int:
    return (number + 1) << _RGB_BITS | min(number, 255) * _GRAY_MULTIPLIER


def get_number(code: int) -> int | None:
    return (code >> _RGB_BITS) - 1 if code > _RGB_MASK else None


def get_color(code: int) -> tuple[int, int, int]:
    return code >> 16 & 255, code >> 8 & 255, code & 255


def read_raster(file: Path) -> Raster:
    """Decode `file` with its EXIF orientation, downscaled to at most `MAX_SIDE` per side."""
    stored_image = decode_image(file)
    image = apply_orientation(stored_image, stored_image)
    if (scale := MAX_SIDE / max(image.size)) < 1:
        size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        image = image.resize(size, Image.Resampling.NEAREST)
    kind, codes = _encode_pixels(image, _is_white_zero(stored_image))
    shares = compute_shares(codes)
    max_intensity = max(max(get_color(code)) for code in shares)
    is_jpeg = stored_image.format in ("JPEG", "MPO")
    if is_jpeg and 0 < max_intensity < _MIN_INTENSITY:
        raise ValueError("JPEG does not preserve class numbers; save the mask as PNG")

    is_blended = is_jpeg
    if is_jpeg or (len(shares) > _MAX_EXACT_VALUES and max_intensity >= _MIN_INTENSITY):
        uniform_shares = _compute_uniform_shares(codes, 0)
        is_blended = is_jpeg or len(uniform_shares) < len(shares) / 2
    if is_blended:
        if kind == "palette":
            kind, codes = "color", codes & _RGB_MASK
        uniform_shares = _compute_uniform_shares(codes, _MAX_FLAT_GRADIENT)
        shares = merge_similar_codes(uniform_shares or shares)
        if kind == "number":
            shares = {_round_extreme_gray(code): share for code, share in shares.items()}
    if kind == "number" and {get_number(code) for code in shares} <= {0, 255}:
        kind = "binary"
    return Raster(kind, codes, shares, is_blended)


def _is_white_zero(image: Image.Image) -> bool:
    """Return whether `image` is a WhiteIsZero TIFF, which Pillow inverts on load."""
    return (
        image.format == "TIFF" and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0
    )


def _encode_pixels(image: Image.Image, is_white_zero: bool) -> tuple[RasterKind, np.ndarray]:
    if image.mode in ("1", "L", "F") or image.mode.startswith("I"):
        numbers = np.asarray(image.convert("L") if image.mode == "1" else image)
        if numbers.min() < 0 or (numbers % 1).any():
            raise ValueError("its pixel values must be whole numbers from 0 up")
        # The stored numbers are the classes, unless the writer inverted them for display.
        if is_white_zero and np.median(get_border(numbers)) == 255:
            numbers = 255 - numbers
        return "number", _pack_numbers(numbers)
    red, green, blue, alpha = (np.asarray(band) for band in image.convert("RGBA").split())
    colors = red.astype("int64") << 16 | green.astype("int64") << 8 | blue
    if image.mode == "P":
        return "palette", (np.asarray(image, "int64") + 1) << _RGB_BITS | colors * (alpha > 0)
    if alpha.min() == 0:
        return "layer", np.where(alpha > alpha.max() / 2, colors, TRANSPARENT)
    if np.array_equal(red, green) and np.array_equal(green, blue):
        return "number", _pack_numbers(red)
    return "color", colors


def _pack_numbers(numbers: np.ndarray) -> np.ndarray:
    numbers = numbers.astype("int64")
    return np.asarray((numbers + 1) << _RGB_BITS | np.minimum(numbers, 255) * _GRAY_MULTIPLIER)


def _round_extreme_gray(code: int) -> int:
    gray = get_color(code)[0]
    return pack_number(0) if gray < 16 else pack_number(255) if gray > 239 else code


def get_border(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def compute_shares(codes: np.ndarray, total: int | None = None) -> dict[int, float]:
    """Return each code's share of `total` pixels, in ascending order of code."""
    flat = codes.ravel()
    # Masks are long runs of one code, and sorting the runs is much faster than sorting the pixels.
    starts = np.flatnonzero(np.diff(flat, prepend=TRANSPARENT - 1))
    values, indices = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(indices, np.diff(starts, append=flat.size))
    return dict(zip(values.tolist(), (counts / (total or flat.size)).tolist(), strict=True))


def _compute_uniform_shares(codes: np.ndarray, max_gradient: int) -> dict[int, float]:
    """Count only pixels whose 3x3 neighbourhood varies by at most `max_gradient` in a channel."""
    channels = _unpack_channels(codes).astype("uint8")
    gradient = cv2.morphologyEx(channels, cv2.MORPH_GRADIENT, np.ones((3, 3), "uint8"))
    return compute_shares(codes[gradient.max(axis=-1) <= max_gradient], codes.size)


def _unpack_channels(codes: np.ndarray) -> np.ndarray:
    """Return the RGBA channels of `codes`. Alpha separates transparency from every color."""
    alpha = np.where(codes == TRANSPARENT, 0, 255)
    return np.stack([codes >> 16 & 255, codes >> 8 & 255, codes & 255, alpha], axis=-1)


def merge_similar_codes(
    shares: Mapping[int, float], anchors: Iterable[int] = ()
) -> dict[int, float]:
    """Merge each code into an anchor, or a more frequent code, within `COLOR_TOLERANCE`."""
    centers = dict.fromkeys(anchors, 0.0)
    codes = np.array(sorted(shares, key=shares.__getitem__, reverse=True), "int64")
    weights = np.array([shares[code] for code in codes.tolist()])
    pending = list(centers)
    for _ in range(len(pending) + _MAX_BLENDED_VALUES):
        if not len(codes):
            break
        center = pending.pop() if pending else int(codes[0])
        offsets = _unpack_channels(codes) - _unpack_channels(np.array(center))
        is_near = np.linalg.norm(offsets, axis=-1) < COLOR_TOLERANCE
        centers[center] = float(weights[is_near].sum())
        codes, weights = codes[~is_near], weights[~is_near]
    return {code: share for code, share in centers.items() if share}


def remove_blends(shares: Mapping[int, float]) -> dict[int, float]:
    """Drop each rare code that is a mixture of two more frequent ones."""
    retained_shares: dict[int, float] = {}
    for code in sorted(shares, key=shares.__getitem__, reverse=True):
        pairs = itertools.combinations(list(retained_shares)[:_MAX_BLENDED_VALUES], 2)
        if shares[code] > _MAX_BLEND_SHARE or not any(_is_between(code, *pair) for pair in pairs):
            retained_shares[code] = shares[code]
    return retained_shares


def _is_between(code: int, first: int, second: int) -> bool:
    point, start, end = _unpack_channels(np.array([code, first, second]))
    direction = end - start
    position = np.clip((point - start) @ direction / max(1, direction @ direction), 0, 1)
    return bool(np.linalg.norm(start + position * direction - point) < COLOR_TOLERANCE)


def snap_codes(codes: np.ndarray, anchors: Iterable[int]) -> np.ndarray:
    """Replace each of a vector of codes by the anchor with the nearest colour."""
    targets = np.array(list(anchors), "int64")
    offsets = _unpack_channels(codes)[:, None] - _unpack_channels(targets)
    return np.asarray(targets[np.square(offsets).sum(axis=-1).argmin(axis=1)])
