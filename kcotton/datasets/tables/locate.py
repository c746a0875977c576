"""Resolves a table's cell to a photo, though the cell may lack a directory, a suffix or both."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.directory_names import MASK_DIRECTORY_NAMES, find_split_name
from kcotton.image.decoding import SUFFIXES
from kcotton.utils.dataframes import get_base_directory
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_digest

# Label Studio prepends this to the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def has_photo_suffix(cell: str) -> bool:
    return f".{cell.rpartition('.')[2].lower()}" in SUFFIXES and "." in cell


class PhotoFinder:
    """Looks up cells among the photos of a source.

    Args:
        list_photos: Returns the photos by relative path. It is called only for a search.
    """

    def __init__(self, list_photos: Callable[[], Mapping[str, Path]]) -> None:
        self._list_photos = list_photos
        self._get_digest = functools.cache(compute_file_digest)
        self._get_base_directory = functools.cache(get_base_directory)
        self._list_nearby_photos = functools.cache(_list_nearby_photos)
        self._digest_indices: dict[int, dict[str, str]] = {}

    def find_photo(
        self, cell: str, table: Path, split: str | None, hints: Iterable[str]
    ) -> tuple[str, Path] | None:
        """Return the photo's relative path and its file.

        Args:
            cell: The path as written.
            table: The file that holds the cell.
            split: The row's split, which selects among files of one name.
            hints: The row's other cells that may name the photo's directories, such as its label.
        """
        cell_path = PurePosixPath(unquote(cell).replace("\\", "/").rpartition("?d=")[2])
        name = cell_path.name
        candidates = self._find_by_name(name) or self._find_by_name(_UPLOAD_PREFIX.sub("", name))
        directories = [normalize_name(part) for part in cell_path.parts[:-1]]
        if directories and directories[-1] in self._directory_names:
            # A missing `plot2/001.jpg` must not resolve to `plot1/001.jpg`.
            candidates = [
                path for path in candidates if _count_shared_directories(path, directories)
            ]
        hint_keys = set(map(normalize_name, hints))
        scorers: list[Callable[[str], int]] = [
            lambda path: _count_shared_directories(path, directories),
            lambda path: self._photos[path].is_relative_to(self._get_base_directory(table)),
            lambda path: bool(split) and split in map(find_split_name, _get_directories(path)),
            lambda path: sum(directory in hint_keys for directory in _get_directories(path)),
            lambda path: not MASK_DIRECTORY_NAMES.intersection(_get_directories(path)),
            lambda path: normalize_name(PurePosixPath(path).name) == normalize_name(name),
            lambda path: normalize_name(PurePosixPath(path).stem) == normalize_name(name),
        ]
        for scorer in scorers:
            if len(candidates) > 1:
                best_score = max(map(scorer, candidates))
                candidates = [path for path in candidates if scorer(path) == best_score]
        if len(candidates) > 1:
            raise KcottonError(
                f"In {table.name}, {cell!r} could be {candidates[0]} or {candidates[1]}. "
                "Write its directory in the table too."
            )
        return (candidates[0], self._photos[candidates[0]]) if candidates else None

    def find_by_digest(self, path: str, file: Path, digest: str) -> tuple[str, Path] | None:
        """Return the photo whose content has `digest`: `file`, or one that was moved or renamed."""
        # Unlike pathlib's, this check is false for a name that the file system cannot hold.
        if os.path.isfile(file) and self._get_digest(file).startswith(digest):  # noqa: PTH113
            return path, file
        for candidate in self._find_by_name(file.name):
            if self._get_digest(self._photos[candidate]).startswith(digest):
                return candidate, self._photos[candidate]
        # Search sibling directories too, since a photo may move from `inbox/` to `done/`.
        for directory in (file.parent, file.parent.parent):
            for candidate_file in self._list_nearby_photos(directory).get(file.name, []):
                if self._get_digest(candidate_file).startswith(digest):
                    return candidate_file.as_posix(), candidate_file
        renamed_path = self._index_by_digest(len(digest)).get(digest)
        return (renamed_path, self._photos[renamed_path]) if renamed_path else None

    def _index_by_digest(self, length: int) -> dict[str, str]:
        if length not in self._digest_indices:
            self._digest_indices[length] = {
                self._get_digest(file)[:length]: path
                for path, file in self._photos.items()
                if os.access(file, os.R_OK)
            }
        return self._digest_indices[length]

    def _find_by_name(self, name: str) -> list[str]:
        return self._paths_by_stem.get(_normalize_stem(name), [])

    @functools.cached_property
    def _photos(self) -> Mapping[str, Path]:
        return self._list_photos()

    @functools.cached_property
    def _paths_by_stem(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._photos:
            paths[_normalize_stem(PurePosixPath(path).name)].append(path)
        return dict(paths)

    @functools.cached_property
    def _directory_names(self) -> set[str]:
        """The names of the directories that directly contain photos."""
        return {normalize_name(PurePosixPath(path).parent.name) for path in self._photos}


def _list_nearby_photos(directory: Path) -> dict[str, list[Path]]:
    """Return the photos in a directory and its direct subdirectories, by file name."""
    files = defaultdict(list)
    for file in sorted((*directory.glob("*"), *directory.glob("*/*"))):
        if has_photo_suffix(file.name) and file.is_file() and os.access(file, os.R_OK):
            files[file.name].append(file)
    return files


def _normalize_stem(name: str) -> str:
    path = PurePosixPath(name)
    stem = normalize_name(path.stem if path.suffix.lower() in SUFFIXES else name)
    # A spreadsheet drops leading zeros.
    return stem.lstrip("0") if stem.isdecimal() else stem


def _get_directories(path: str) -> list[str]:
    return [normalize_name(part) for part in path.split("/")[:-1]]


def _count_shared_directories(path: str, expected_directories: list[str]) -> int:
    """Count the trailing directories of `path` that match `expected_directories`."""
    count = 0
    for actual, expected in zip(
        reversed(_get_directories(path)), reversed(expected_directories), strict=False
    ):
        if actual != expected:
            break
        count += 1
    return count
