"""The directory in which `kcotton review` stores its masks."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from kcotton.annotations.saved_masks import (
    PhotoReference,
    decode_saved_mask,
    encode_saved_mask,
    list_saved_masks,
    read_photo_reference,
)
from kcotton.datasets.dataset import Photo
from kcotton.datasets.discovery import list_files
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import check_writable, translate_write_errors, write_atomically

_LOCK_TIMEOUT_SECONDS = 10


class MaskConflictError(KcottonError):
    """The stored mask is not the revision that the edit was based on."""

    def __init__(self, revision: str) -> None:
        super().__init__("This leaf's mask was changed on another device or in another program.")
        self.revision = revision


class StoredMask(NamedTuple):
    label_map: np.ndarray
    revision: str
    """The digest of the file."""


class MaskStore:
    """Writes one PNG file for each photo. It replaces only a file that it saved for that photo."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        if self.directory.exists() and not self.directory.is_dir():
            raise KcottonError(f"{directory} must be a directory, since masks are saved in it.")
        with translate_write_errors(directory):
            self.directory.mkdir(parents=True, exist_ok=True)
        lock_file = self.directory / ".kcotton.lock"
        check_writable(lock_file)
        self._lock = FileLock(lock_file, _LOCK_TIMEOUT_SECONDS)
        references = list_saved_masks(list_files(self.directory))
        files = sorted(references, key=lambda file: file.stat().st_mtime_ns)
        self._files = {references[file].digest: file for file in files}

    def read(self, photo: Photo) -> StoredMask | None:
        if not (file := self._find_file(photo)):
            return None
        png = file.read_bytes()
        return StoredMask(decode_saved_mask(png), _compute_revision(png))

    def write(self, photo: Photo, label_map: np.ndarray, base_revision: str) -> None:
        """Save `label_map` if the stored mask has `base_revision`, which is "" for no mask."""
        if not photo.file.is_file():
            raise KcottonError(f"{photo.file} was moved or deleted, so its mask was not saved.")
        png = encode_saved_mask(label_map, PhotoReference(photo.digest, photo.file.stat().st_size))
        try:
            with translate_write_errors(self.directory), self._lock:
                file = self._find_file(photo)
                revision = _compute_revision(file.read_bytes()) if file else ""
                # A repeated request, whose first response was lost, is no conflict.
                if file and revision not in (base_revision, _compute_revision(png)):
                    raise MaskConflictError(revision)
                file = file or self._find_unused_path(photo)
                with write_atomically(file) as temporary_path:
                    temporary_path.write_bytes(png)
                self._files[photo.digest] = file
        except Timeout:
            raise KcottonError(
                f"Cannot lock {self.directory} within {_LOCK_TIMEOUT_SECONDS} s: another process "
                "holds it, or it is read-only. The mask was not saved."
            ) from None

    def _list_paths(self, photo: Photo) -> list[Path]:
        """Return the conventional path of the photo's mask, then one for a name collision."""
        directory = self.directory / photo.file.resolve().parent.name.lstrip(".")
        return [directory / f"{photo.file.stem.lstrip('.')}.png", directory / f"{photo.digest}.png"]

    def _find_file(self, photo: Photo) -> Path | None:
        for file in filter(None, [self._files.get(photo.digest), *self._list_paths(photo)]):
            if (reference := read_photo_reference(file)) and reference.digest == photo.digest:
                return file
        return None

    def _find_unused_path(self, photo: Photo) -> Path:
        paths = self._list_paths(photo)
        for path in paths:
            if not path.exists(follow_symlinks=False) and not path.name.startswith("."):
                return path
        raise KcottonError(f"Cannot save the mask: another program wrote {paths[-1]}. Move it.")


def _compute_revision(png: bytes) -> str:
    return hashlib.sha256(png).hexdigest()[:16]
