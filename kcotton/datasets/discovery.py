"""Finds the photo files below a directory."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from kcotton.datasets.directory_names import find_mask_directories
from kcotton.image.decoding import is_photo
from kcotton.utils.errors import KcottonError

_SYSTEM_NAMES = frozenset(
    {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "thumbs", "thumbnails"}
)


def is_system_file(name: str) -> bool:
    # Excel keeps a `~$` file beside a workbook that is open.
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def list_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, sorted, following links and skipping system files."""
    for parent, subdirectories, names in os.walk(
        directory, onerror=_raise_listing_error, followlinks=True
    ):
        current = Path(parent)
        ancestors = (
            {ancestor.resolve() for ancestor in (current, *current.parents)}
            if subdirectories
            else set()
        )
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not is_system_file(name) and (current / name).resolve() not in ancestors
        )
        yield from (current / name for name in sorted(names) if not is_system_file(name))


def _raise_listing_error(error: OSError) -> None:
    raise KcottonError(f"Cannot list {error.filename}: {error.strerror}.")


def find_photos(paths: Iterable[str | Path]) -> list[Path]:
    """Return the files in `paths`, and the photos under the directories in `paths`."""
    files = []
    for path in (Path(item).expanduser() for item in paths):
        if not path.exists():
            raise KcottonError(f"{path} does not exist.")
        photos = _list_photos(path) if path.is_dir() else [path]
        if not photos:
            raise KcottonError(f"There are no photos in {path}.")
        files += photos
    return files


def _list_photos(directory: Path) -> list[Path]:
    photos = [file for file in list_files(directory) if is_photo(file)]
    mask_directories = find_mask_directories(photos)
    return [file for file in photos if mask_directories.isdisjoint(file.parents)]
