"""Reads each photo once per run, and serves its resized pixels from then on."""

import contextlib
import hashlib
import io
import os
import shutil
import tempfile
import threading
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from kcotton.datasets.corrections import apply_corrections
from kcotton.datasets.dataset import Dataset, Photo, Shot
from kcotton.datasets.inputs import PhotoInput, parse_photo_inputs
from kcotton.features.store import FeatureStore
from kcotton.image.decoding import (
    DRAFT_SIDE,
    Preprocessor,
    UnreadablePhotoError,
    read_bytes,
    read_photo,
    read_shot_metadata,
)
from kcotton.image.metadata import strip_metadata
from kcotton.utils.environment import read_scratch_limit
from kcotton.utils.errors import KcottonError
from kcotton.utils.parallel import map_in_threads
from kcotton.utils.progress import show_progress

# The audit reads every photo at this size, whatever the model, so all models get the same split.
OVERVIEW = Preprocessor(256)
_THUMBNAIL_SIZE = 144


class _Properties(NamedTuple):
    """What a scan caches about a file, so that a warm scan decodes nothing."""

    aspect: float
    camera_id: float
    """0 if the file does not name its camera and capture time."""
    capture_time: float
    content_hash: np.ndarray
    """Equal for two files that differ only in metadata which does not affect their pixels."""
    border_colors: np.ndarray

    @classmethod
    def from_array(cls, array: np.ndarray) -> "_Properties":
        aspect, camera_id, capture_time = array[:3].tolist()
        return cls(aspect, camera_id, capture_time, array[3:7], array[7:])


class ImageCache:
    """Decoded photos, keyed by content and preprocessing."""

    def __init__(self, cache: Path) -> None:
        self.cache = cache
        """The persistent cache directory."""
        # An unlinked file uses no memory, and the OS deletes it if the process is killed.
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
        self._spool_limit = min(read_scratch_limit(), free_bytes // 2)
        self._offsets: dict[tuple[str, Preprocessor], int] = {}
        self._lock = threading.Lock()
        self._in_memory_photos: dict[str, bytes | Image.Image] = {}
        self._properties = FeatureStore(cache, "photos-3", "photo shapes and borders")
        self._enhanced = FeatureStore(cache, "enhanced-2", "photos after CLAHE and denoising")
        self._thumbnails = FeatureStore(cache, "thumbnails-1", "photo thumbnails")

    def __del__(self) -> None:
        self._spool.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the cache directory, since the spool file is local to this process."""
        return ImageCache, (self.cache,)

    def scan_dataset(self, dataset: Dataset, preprocessors: Sequence[Preprocessor] = ()) -> Dataset:
        """Fill in digests and shapes, apply label corrections, and skip unreadable photos.

        A photo that has to be decoded is also resized for each of `preprocessors`.
        """
        new_properties: dict[str, np.ndarray] = {}
        skipped = dict(dataset.skipped)
        draft_preprocessors = [
            preprocessor
            for preprocessor in preprocessors
            if not preprocessor.enhance and preprocessor.size <= DRAFT_SIDE
        ]

        def scan_photo(photo: Photo) -> Photo | UnreadablePhotoError:
            try:
                data = read_bytes(photo.file)
                digest = _compute_digest(data)
                array = new_properties.get(digest, self._properties.get(digest))
                if array is None:
                    image = read_photo(data, DRAFT_SIDE)
                    overview = self._resize_and_spool(digest, OVERVIEW, image)
                    for preprocessor in draft_preprocessors:
                        self._resize_and_spool(digest, preprocessor, image)
                    new_properties[digest] = array = _compute_properties(image, overview, data)
            except UnreadablePhotoError as error:
                return error
            aspect, camera_id, capture_time, *_ = _Properties.from_array(array)
            shot = Shot(int(camera_id), capture_time) if camera_id else None
            return replace(photo, digest=digest, aspect=aspect, shot=shot)

        def scan_photos(photos: list[Photo]) -> list[Photo]:
            readable_photos = []
            with show_progress("Reading photos", len(photos)) as advance:
                for photo, result in zip(photos, map_in_threads(scan_photo, photos), strict=True):
                    if isinstance(result, UnreadablePhotoError):
                        skipped[photo.path] = result.reason
                    else:
                        readable_photos.append(result)
                    advance(1)
            return readable_photos

        photos = scan_photos(dataset.photos)
        declined = scan_photos(dataset.declined)
        self._properties.put(new_properties)
        if not photos and not declined and not dataset.corrections:
            example = "".join(f" {path}: {reason}." for path, reason in list(skipped.items())[:1])
            raise KcottonError(f"There is no readable, labelled photo.{example}")
        return apply_corrections(
            replace(dataset, photos=photos, declined=declined, skipped=skipped)
        )

    def scan_inputs(self, inputs: Sequence[PhotoInput]) -> list[Photo]:
        """Return one `Photo` per input. Decoding waits until the pixels are needed."""

        def scan_input(photo_input: PhotoInput) -> Photo:
            name, data = photo_input
            try:
                if isinstance(data, Path):
                    return Photo(name, data, "", digest=_compute_digest(read_bytes(data)))
            except UnreadablePhotoError as error:
                raise KcottonError(f"Cannot read {name}: {error.reason}.") from None
            if isinstance(data, bytes):
                digest = _compute_digest(data)
            else:
                image = read_photo(data)
                digest = _compute_digest(f"RGB {image.size}".encode() + image.tobytes())
            self._in_memory_photos[digest] = data
            return Photo(name, Path(name), "", digest=digest)

        return list(map_in_threads(scan_input, inputs))

    def get_pixel_key(self, photo: Photo) -> str:
        """Return the cache key of the photo's pixels.

        A run's copy that lost only metadata has its original's key, and so its cached features.
        """
        if photo.digest == photo.origin.digest:
            return photo.digest
        arrays = [self._properties.get(digest) for digest in (photo.digest, photo.origin.digest)]
        hashes = [_Properties.from_array(row).content_hash for row in arrays if row is not None]
        is_identical = len(hashes) == 2 and np.array_equal(hashes[0], hashes[1])
        return photo.origin.digest if is_identical else photo.digest

    def get(self, photo: Photo, preprocessor: Preprocessor) -> np.ndarray:
        """Return the uint8 pixels of `photo` after `preprocessor`, decoding on a cache miss."""
        size = preprocessor.size
        with self._lock:
            if (offset := self._offsets.get((photo.digest, preprocessor))) is not None:
                self._spool.seek(offset)
                data = self._spool.read(size * size * 3)
                return np.frombuffer(data, "uint8").reshape(size, size, 3)
        if not preprocessor.enhance:
            return self._resize_and_spool(
                photo.digest, preprocessor, self._decode_photo(photo, size)
            )
        key = f"{self.get_pixel_key(photo)}:{size}"
        if (pixels := self._enhanced.get(key)) is None:
            pixels = preprocessor.apply(self._decode_photo(photo, size))
            self._enhanced.put({key: pixels})
        return pixels

    def enhance_photos(self, photos: Sequence[Photo], preprocessor: Preprocessor) -> None:
        """Cache the enhanced pixels of `photos`, with a progress bar."""
        by_key = {f"{self.get_pixel_key(photo)}:{preprocessor.size}": photo for photo in photos}
        missing = [by_key[key] for key in self._enhanced.find_missing_keys(by_key)]
        with show_progress("Enhancing photos", len(missing)) as advance:
            for _ in map_in_threads(lambda photo: self.get(photo, preprocessor), missing):
                advance(1)

    def get_thumbnails(self, photos: Sequence[Photo]) -> list[bytes]:
        """Return a small JPEG of each photo, at its own aspect ratio."""

        def encode_thumbnail(photo: Photo) -> np.ndarray:
            width = max(1, round(_THUMBNAIL_SIZE * min(1, photo.aspect)))
            height = max(1, round(_THUMBNAIL_SIZE * min(1, 1 / photo.aspect)))
            image = Image.fromarray(self.get(photo, OVERVIEW)).resize((width, height))
            image.save(buffer := io.BytesIO(), "JPEG", quality=80)
            return np.frombuffer(buffer.getvalue(), "uint8")

        jpegs = {photo.digest: self._thumbnails.get(photo.digest) for photo in photos}
        cached = {digest: jpeg for digest, jpeg in jpegs.items() if jpeg is not None}
        missing = {photo.digest: photo for photo in photos if photo.digest not in cached}
        new_jpegs = dict(
            zip(missing, map_in_threads(encode_thumbnail, missing.values()), strict=True)
        )
        self._thumbnails.put(new_jpegs)
        cached |= new_jpegs
        return [cached[photo.digest].tobytes() for photo in photos]

    def get_border_colors(self, photo: Photo) -> np.ndarray:
        """Return the colors of eight pixels on the photo's edge."""
        array = self._properties.get(photo.digest)
        if array is None:
            return _sample_border(self.get(photo, OVERVIEW)).astype("float64")
        return _Properties.from_array(array).border_colors

    def _decode_photo(self, photo: Photo, size: int) -> Image.Image:
        try:
            if photo.digest in self._in_memory_photos:
                return read_photo(self._in_memory_photos[photo.digest], size)
            data = read_bytes(photo.file)
            if not _compute_digest(data).startswith(photo.digest):
                raise KcottonError(f"{photo.file} was modified after it was scanned. Run again.")
            return read_photo(data, size)
        except UnreadablePhotoError as error:
            raise KcottonError(f"Cannot read {photo.file}: {error.reason}.") from None

    def _resize_and_spool(
        self, digest: str, preprocessor: Preprocessor, image: Image.Image
    ) -> np.ndarray:
        pixels = preprocessor.apply(image)
        # Past the limit, or on a full disk, the photo is decoded again on each use.
        with self._lock, contextlib.suppress(OSError):
            offset = self._spool.seek(0, io.SEEK_END)
            is_within_limit = offset + pixels.nbytes <= self._spool_limit
            if is_within_limit and self._spool.write(pixels.tobytes()) == pixels.nbytes:
                self._offsets[digest, preprocessor] = offset
        return pixels


def parse_photo_rows(photos: Any) -> list[PhotoInput]:
    """Return exactly one input per row of `photos`. A directory is not expanded."""
    shape: tuple[int, ...] = getattr(photos, "shape", ())
    if len(shape) == 2 and shape[1] == 1:
        photos = np.asarray(photos)[:, 0]
    elif len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4)):
        raise KcottonError(
            "Expected a sequence of photos, or a table with one column of paths. To pass a single "
            f"photo, put it in a list. Received: shape={tuple(shape)}"
        )
    if isinstance(photos, str | bytes) or not isinstance(photos, Iterable):
        raise KcottonError(
            "Expected a sequence of photos. To pass a single photo, put it in a list. "
            f"Received: {type(photos).__name__}"
        )
    inputs = []
    for index, photo in enumerate(photos):
        if isinstance(photo, str | os.PathLike):
            inputs.append(PhotoInput(os.fspath(photo), Path(photo).expanduser()))
            continue
        try:
            inputs.append(PhotoInput(f"<photo {index}>", parse_photo_inputs([photo])[0].data))
        except KcottonError as error:
            raise KcottonError(f"Cannot read <photo {index}>. {error}") from None
    if not inputs:
        raise KcottonError("Expected at least one photo. Received an empty sequence.")
    return inputs


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _compute_properties(image: Image.Image, overview: np.ndarray, data: bytes) -> np.ndarray:
    """Return the fields of `_Properties` as one array."""
    camera, capture_time = read_shot_metadata(data) or ("", 0)
    # The stripped file covers the full resolution; the pixels cover orientation and ICC profile.
    content = hashlib.sha256(strip_metadata(data) or data)
    content.update(str(image.size).encode() + image.tobytes())
    return np.array(
        [
            image.width / image.height,
            zlib.crc32(camera.encode()),
            capture_time,
            *np.frombuffer(content.digest()[:16], "<u4"),
            *_sample_border(overview),
        ]
    )


def _sample_border(overview: np.ndarray) -> np.ndarray:
    indices = [0, len(overview) // 2, -1]
    return np.delete(overview[np.ix_(indices, indices)].reshape(9, 3), 4, axis=0).ravel()
