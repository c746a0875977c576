"""Matches masks to photos by their paths, through the renaming that annotation tools do."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.directory_names import MASK_DIRECTORY_NAMES, is_generic_name, parse_split_name
from kcotton.utils.errors import KcottonError

_TOOL_DIRECTORY = re.compile(r"segmentationclass(png)?|obj_\w+_data|default(annot)?|mask|label")
_AUXILIARY_DIRECTORY = re.compile(r"segmentationobject\w*|\w+visualization|jpegimages|imagesets")
_MASK_SUFFIX = re.compile(r"[_-]mask$", re.IGNORECASE)
_PHOTO_SUFFIX = r"(?:jpe?g|png|bmp|tiff?|webp|heic)"
# Roboflow saves `NAME.jpg` as `NAME_jpg.rf.HASH.jpg`, and Label Studio as `HASH-NAME.jpg`.
_ROBOFLOW_NAME = re.compile(rf"(.+?)(?:_{_PHOTO_SUFFIX})*\.rf\.[0-9a-z]+", re.IGNORECASE)
_LABEL_STUDIO_NAME = re.compile(r"[0-9a-f]{8}(?:-|__)(.+)")

type _Key = tuple[str, list[str]]
"""A stem, and the directories that identify the photo."""


def is_auxiliary(path: Path) -> bool:
    """Return whether `path` is a photo, preview or instance mask of a Pascal VOC export."""
    return any(_AUXILIARY_DIRECTORY.fullmatch(part.casefold()) for part in path.parts[:-1])


def list_photo_stems(drawn_masks: Iterable[Path], images: Iterable[Path]) -> set[str]:
    """Return the stems of the images that are photos, since another file is their mask."""
    suffixed_masks = [path for path in images if _MASK_SUFFIX.search(path.stem)]
    return {path.stem for path in drawn_masks} | {
        _MASK_SUFFIX.sub("", path.stem) for path in suffixed_masks
    }


def match_masks(masks: Sequence[Path], photos: Sequence[Path]) -> dict[Path, int]:
    """Return the index in `masks` of each photo's mask.

    `rust/12.png` matches only `.../rust/12.jpg`. Masks without an exact match are retried after
    removing the prefixes, suffixes and directories that export tools add.
    """
    matches = _match_keys(masks, range(len(masks)), photos, _get_exact_key, _get_exact_key)
    matched_indices = set(matches.values())
    unmatched_indices = [index for index in range(len(masks)) if index not in matched_indices]
    unmatched_photos = [photo for photo in photos if photo not in matches]
    matches |= _match_keys(
        masks, unmatched_indices, unmatched_photos, _get_original_key, _get_relaxed_key
    )
    return {photo: matches[photo] for photo in photos if photo in matches}


def _match_keys(
    masks: Sequence[Path],
    indices: Iterable[int],
    photos: Sequence[Path],
    get_mask_key: Callable[[Path], _Key],
    get_photo_key: Callable[[Path], _Key],
) -> dict[Path, int]:
    indices_by_key = defaultdict(list)
    for index in indices:
        stem, directories = get_mask_key(masks[index])
        indices_by_key[stem.removesuffix("_mask"), *directories].append(index)
    matches: dict[Path, int] = {}
    photo_by_index: dict[int, Path] = {}
    for photo in photos:
        stem, directories = get_photo_key(photo.absolute())
        keys = ((stem, *directories[start:]) for start in range(len(directories) + 1))
        candidates = next((indices_by_key[key] for key in keys if key in indices_by_key), [])
        candidates = [index for index in candidates if _has_same_split(masks[index], photo)]
        if len(candidates) > 1:
            first_mask, second_mask = (masks[index] for index in candidates[:2])
            raise KcottonError(
                f"Both {first_mask} and {second_mask} could be the mask of {photo}. "
                "Keep one mask for each "
                "photo, and export them without augmentation."
            )
        for index in candidates:
            if photo_by_index.setdefault(index, photo).parent != photo.parent:
                raise KcottonError(
                    f"{masks[index]} could be the mask of {photo_by_index[index]} or of {photo}. "
                    "Put the masks in directories that are named like the photos' directories."
                )
            matches[photo] = index
    return matches


def _get_exact_key(path: Path) -> _Key:
    """Return the normalized stem and directories of `path`, omitting generic directories."""
    keys = [normalize_name(part) for part in path.parts[:-1] if part != ".."]
    return normalize_name(path.stem), [
        key for key in keys if key not in MASK_DIRECTORY_NAMES and not is_generic_name(key)
    ]


def _get_relaxed_key(path: Path) -> _Key:
    """Return the key of `path` without split or tool directories, and with uniform punctuation.

    Annotation tools replace punctuation in file names.
    """
    stem, directories = _get_exact_key(path)
    identifying_directories = [
        key for key in directories if not (parse_split_name(key) or _TOOL_DIRECTORY.fullmatch(key))
    ]
    return re.sub(r"[\W_]+", "_", stem).strip("_"), identifying_directories


def _get_original_key(mask: Path) -> _Key:
    """Return the key of `mask` after reversing an export tool's renaming."""
    stem = _MASK_SUFFIX.sub("", unquote(mask.stem))
    stem = re.sub(rf"\.{_PHOTO_SUFFIX}$", "", stem, flags=re.IGNORECASE)
    directory = mask.parent
    if match := _ROBOFLOW_NAME.fullmatch(stem):
        stem = match[1]
    if match := _LABEL_STUDIO_NAME.fullmatch(stem):
        # Label Studio generates its directories: `upload/`, and a project's number.
        stem = match[1]
        directory = Path(
            *(part for part in directory.parts if part != "upload" and not part.isdecimal())
        )
    if PureWindowsPath(directory).anchor:
        # A COCO file may contain absolute paths from the annotator's machine.
        directory = Path(directory.name)
    return _get_relaxed_key(directory / f"{stem}.png")


def _has_same_split(mask: Path, photo: Path) -> bool:
    """Return whether the paths of `mask` and `photo` name compatible splits.

    A path with no split matches any, as does a Roboflow mask, since Roboflow reassigns splits.
    """
    mask_splits, photo_splits = (
        {parse_split_name(part) for part in path.parent.parts[-3:]} - {None}
        for path in (mask, photo)
    )
    is_unconstrained = not mask_splits or not photo_splits or ".rf." in mask.name
    return is_unconstrained or bool(mask_splits & photo_splits)
