"""Converts the `photos` argument of a Python call to named inputs for the photo reader."""

import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from kcotton.datasets.discovery import find_photos
from kcotton.image.decoding import PhotoData
from kcotton.utils.errors import KcottonError

_ACCEPTED_TYPES = "a path, a file's bytes, a PIL image or an RGB array"
# Resizing can overshoot the range [0, 1] slightly.
_MAX_UNIT_RANGE_VALUE = 1.5
_DECODE_LOCK = threading.Lock()


class PhotoInput(NamedTuple):
    name: str
    """The path or, for a photo held in memory, its position, as in `<photo 0>`."""
    data: PhotoData


def parse_photo_inputs(photos: object) -> list[PhotoInput]:
    """Return an input for each photo in `photos`, which is one item or an iterable of items."""
    inputs: list[PhotoInput] = []
    for item in _iterate_items(photos):
        if isinstance(item, str | os.PathLike):
            inputs += [PhotoInput(str(file), file) for file in find_photos([os.fspath(item)])]
        else:
            inputs.append(PhotoInput(f"<photo {len(inputs)}>", _convert_photo_data(item)))
    return inputs


def _iterate_items(photos: Any) -> Iterator[object]:
    """Yield the items of `photos`. A string, file object or single-image array is one item."""
    is_single_item = isinstance(photos, (str, bytes, bytearray, memoryview, io.IOBase, Mapping))
    is_single_array = _is_numeric_array(photos) and np.ndim(photos) != 4
    if is_single_item or is_single_array or not isinstance(photos, Iterable):
        yield photos
    else:
        yield from photos


def _is_numeric_array(value: Any) -> bool:
    """Whether `value` is array-like with a numeric dtype, unlike a pandas column of paths."""
    return hasattr(value, "__array__") and np.asarray(value).dtype.kind in "biuf"


def _convert_photo_data(item: object) -> PhotoData:
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    if isinstance(item, io.BufferedIOBase | io.RawIOBase):
        return item.read() or b""
    if isinstance(item, Image.Image):
        return _load_image(item)
    if _is_numeric_array(item):
        return _convert_array(np.asarray(item))
    raise KcottonError(f"A photo must be {_ACCEPTED_TYPES}, not {type(item).__name__}.")


def _load_image(image: Image.Image) -> Image.Image:
    try:
        # Pillow decodes on first use, and two threads must not do that to one image at once.
        with _DECODE_LOCK:
            image.load()
    # Pillow asserts that the image's file is still open.
    except (OSError, ValueError, AssertionError) as error:
        raise KcottonError(f"The PIL image is closed or damaged. {error}") from None
    if not image.width or not image.height:
        raise KcottonError("The PIL image has no pixels.")
    return image


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (3, 4))
    if not is_image or not array.size:
        raise KcottonError(
            f"A photo's array must have the shape (height, width, 3), not {array.shape}."
        )
    if array.dtype == "uint8":
        return Image.fromarray(array)
    if array.dtype == "uint16" and array.max() > 255:
        array = array / 257
    elif array.dtype.kind == "f" and array.max() < _MAX_UNIT_RANGE_VALUE:
        array = np.minimum(array, 1) * 255
    # The negated comparison also rejects NaN.
    if not (array.min() >= 0 and array.max() <= 255):
        raise KcottonError(
            "A photo's array must run from 0 to 255, or from 0 to 1. Pass it before any "
            "normalising: the model does that itself."
        )
    return Image.fromarray(np.round(array.astype("float32")).astype("uint8"))
