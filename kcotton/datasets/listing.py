"""Lists the files of a directory or archive, including those of nested archives."""

import filecmp
import itertools
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from kcotton.datasets.archives import UnpackBudget, is_archive, strip_archive_suffix, unpack_archive
from kcotton.datasets.directory_names import find_mask_directories
from kcotton.datasets.discovery import list_files
from kcotton.datasets.member_names import unescape_path
from kcotton.image.decoding import is_photo
from kcotton.utils.errors import KcottonError

MAX_FILES = 500_000
# A download that holds a zip for each split, each with a zip for each class.
MAX_ARCHIVE_DEPTH = 3


@dataclass
class Listing:
    """Files by their path from the source, with forward slashes."""

    name: str
    """The source's name in messages."""
    photos: dict[str, Path] = field(default_factory=dict)
    others: dict[str, Path] = field(default_factory=dict)


def list_directory(directory: Path, name: str | None = None, is_unpacked: bool = False) -> Listing:
    listing = Listing(name or str(directory))
    files = list(itertools.islice(list_files(directory), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise KcottonError(
            f"{listing.name} holds over {MAX_FILES:,} files. Is it the right directory?"
        )
    depth = len(directory.parts)
    for file in files:
        files_by_path = listing.photos if is_photo(file) else listing.others
        path = "/".join(file.parts[depth:])
        files_by_path[unescape_path(path) if is_unpacked else path] = file
    return listing


def list_source(
    source: Path, cache: Path, name: str, encoding: str | None = None, unpack_all: bool = False
) -> Listing:
    """List a directory or archive. An archive inside it counts as a directory of its name.

    Args:
        source: The directory or archive.
        cache: Where archives are unpacked.
        name: The source's name in messages.
        encoding: The code page of a zip's member names, if they are not Unicode.
        unpack_all: Also unpack archives beside photo directories, unless already unpacked there.
    """
    budget = None
    if source.is_file():
        budget = UnpackBudget.for_archives([source])
        source = unpack_archive(source, cache, budget, encoding)
    listing = list_directory(source, name, is_unpacked=budget is not None)
    for _ in range(MAX_ARCHIVE_DEPTH - bool(budget)):
        default_archives = _select_archives(listing)
        additional_archives = [path for path in listing.others if unpack_all and is_archive(path)]
        archives = list(dict.fromkeys(default_archives + additional_archives))
        budget = budget or UnpackBudget.for_archives([listing.others[path] for path in archives])
        for path in archives:
            directory = unpack_archive(listing.others[path], cache, budget, encoding)
            contents = list_directory(directory, is_unpacked=True)
            if path not in default_archives and _is_already_listed(contents, listing):
                continue
            del listing.others[path]
            prefix = strip_archive_suffix(path)
            if any(f"{prefix}/{key}" in listing.photos for key in contents.photos):
                # Such as `rust.zip` beside `rust.tar`.
                prefix += f"/{Path(prefix).name}"
            listing.photos |= {f"{prefix}/{key}": file for key, file in contents.photos.items()}
            listing.others |= {f"{prefix}/{key}": file for key, file in contents.others.items()}
    return listing


def pop_mask_directory(listing: Listing) -> Path | None:
    """Remove the files of the mask directory beside `images/` from `listing`, and return it."""
    annotation_files = {
        path: file
        for path, file in listing.others.items()
        if file.suffix.lower() in (".json", ".txt")
    }
    candidates = listing.photos | annotation_files
    mask_directories, matches = find_mask_directories(map(Path, candidates)), []
    if not mask_directories:
        return None
    for path, file in candidates.items():
        for depth, parent in enumerate(Path(path).parents):
            if parent in mask_directories:
                matches.append(file.parents[depth])
                del (listing.others if path in annotation_files else listing.photos)[path]
                break
    return Path(os.path.commonpath(matches)) if matches else None


def _is_already_listed(contents: Listing, listing: Listing) -> bool:
    """Whether `listing` has an identical file for each file of an archive's `contents`."""
    files_by_name = defaultdict(list)
    for file in (listing.photos | listing.others).values():
        if file.is_file():
            files_by_name[file.name, file.stat().st_size].append(file)
    return all(
        any(
            filecmp.cmp(file, listed_file, shallow=False)
            for listed_file in files_by_name[file.name, file.stat().st_size]
        )
        for file in (contents.photos | contents.others).values()
    )


def _select_archives(listing: Listing) -> list[str]:
    """Return the archives in `listing` to unpack, excluding siblings of photo directories.

    Those directories are usually the archive's extracted contents.
    """
    directories = {path.rpartition("/")[0] for path in listing.photos}
    ancestors = {ancestor for directory in directories for ancestor in Path(directory).parents}
    return [
        path for path in listing.others if is_archive(path) and Path(path).parent not in ancestors
    ]
