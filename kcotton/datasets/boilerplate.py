"""Removes from photo paths the directories that cameras, downloads and unzipping add."""

import re
from collections import defaultdict
from collections.abc import Iterable

from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.directory_names import is_generic_name

type Directories = tuple[str, ...]
"""The directories above a photo, outermost first."""

# Google Drive and Takeout split a download into `NAME-20260528T090000Z-001.zip` and so on.
_DOWNLOAD_PART = re.compile(r".+-\d{8}T\d{6}Z(?:-\d+)?-\d{3}(?: ?\(\d+\))?")
_GOOGLE_PHOTOS = re.compile(r"google_(?:ph|f)oto'?s?")
_TAKEOUT_YEAR = re.compile(r"(?:ph|f)oto'?s?_(?:from|de|del|dal|von|uit)_\d{4}")
_TAKEOUT_NON_ALBUMS = frozenset(
    "trash bin archive locked_folder failed_videos papelera lixeira corbeille papierkorb".split()
)
_TOOL_DIRECTORY = re.compile(
    r"dcim|camera|camera_roll|media|whatsapp_images|takeout(?:_\(?\d+\)?)?"
    r"|\d{3}(?:canon|apple|nikon|msdcf|andro|olymp|gopro|media|_fuji|_pana)"
)
# The Design rule for Camera File system names the directories inside DCIM.
_DCF_DIRECTORY = re.compile(r"[1-9]\d\d\w{5}")


def is_download_part(name: str) -> bool:
    return bool(_DOWNLOAD_PART.fullmatch(name))


def strip_boilerplate_directories(
    paths: Iterable[str],
) -> tuple[dict[str, Directories], dict[str, str]]:
    """Return the informative directories of each path, and the reason for each excluded path."""
    paths_by_parent = defaultdict(list)
    for path in paths:
        paths_by_parent[tuple(path.split("/")[:-1])].append(path)
    excluded_parents = _find_takeout_non_albums(paths_by_parent)
    directories: dict[str, Directories] = {}
    exclusion_reasons: dict[str, str] = {}
    for parent, members in paths_by_parent.items():
        if parent in excluded_parents:
            exclusion_reasons |= dict.fromkeys(
                members, f"{parent[-1]}/ is not a Google Photos album"
            )
        else:
            pairs = zip(("", *parent), parent, strict=False)
            informative_names = tuple(
                name for parent_name, name in pairs if not _is_boilerplate(name, parent_name)
            )
            directories |= dict.fromkeys(members, informative_names)
    return directories, exclusion_reasons


def _is_boilerplate(name: str, parent_name: str) -> bool:
    key = normalize_name(name)
    return bool(
        is_generic_name(name)
        or is_download_part(name)
        or any(
            pattern.fullmatch(key) for pattern in (_TOOL_DIRECTORY, _GOOGLE_PHOTOS, _TAKEOUT_YEAR)
        )
        or (normalize_name(parent_name) == "dcim" and _DCF_DIRECTORY.fullmatch(name))
    )


def _find_takeout_non_albums(parents: Iterable[Directories]) -> set[Directories]:
    """Return the `parents` that are Google Takeout system or per-year directories.

    A per-year directory duplicates the albums, so it is returned only if an album exists.
    """
    siblings = defaultdict(list)
    for parent in parents:
        ancestor_keys = tuple(
            normalize_name(name) for name in parent[:-1] if not is_download_part(name)
        )
        if parent and (not ancestor_keys or _GOOGLE_PHOTOS.fullmatch(ancestor_keys[-1])):
            siblings[ancestor_keys].append(parent)
    non_albums: set[Directories] = set()
    for ancestor_keys, members in siblings.items():
        year_directories = {
            parent for parent in members if _TAKEOUT_YEAR.fullmatch(normalize_name(parent[-1]))
        }
        if ancestor_keys or year_directories:
            system_directories = {
                parent for parent in members if normalize_name(parent[-1]) in _TAKEOUT_NON_ALBUMS
            }
            has_albums = len(year_directories) + len(system_directories) < len(members)
            non_albums |= system_directories | (year_directories if has_albums else set())
    return non_albums
