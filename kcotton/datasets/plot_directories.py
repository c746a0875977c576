"""Reads a survey's design columns from its directories."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from kcotton.datasets.boilerplate import (
    Directories,
    is_download_part,
    strip_boilerplate_directories,
)
from kcotton.datasets.dataset import Dataset, Design, Photo, Position, normalize_name
from kcotton.datasets.directory_names import is_numbered_name, split_words
from kcotton.datasets.listing import Listing
from kcotton.datasets.tables.positions import parse_position
from kcotton.utils.errors import KcottonError
from kcotton.utils.terminal import format_truncated_list

_ISO_DATE = re.compile(r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])")
_ROLE_BY_FIRST_WORD = {
    word: role
    for role, names in {
        "block": "block rep replicate bloque bloco",
        "plot": "plot parcela parcelle",
        "plant": "plant planta tree",
    }.items()
    for word in names.split()
}
_TAKEOUT_SIDECAR_SUFFIXES = (".supplemental-metadata.json", ".json")


def read_plot_directories(listing: Listing, is_archive: bool) -> Dataset:
    """Return the photos in `listing`, with design columns parsed from their directory names.

    By default, a directory is a plot and a subdirectory is a plant. A top-level photo has no plot.
    """
    directories, skipped = strip_boilerplate_directories(listing.photos)
    dates = {
        path: next(filter(_ISO_DATE.fullmatch, names), None) for path, names in directories.items()
    }
    directories = {
        path: tuple(name for name in names if name != dates[path])
        for path, names in directories.items()
    }
    is_download = all(any(map(is_download_part, path.split("/"))) for path in directories)
    directories = _strip_repeated_directories(directories)
    roles = _resolve_roles(set(directories.values()), is_archive or is_download, listing.name)
    photos = []
    for path, names in directories.items():
        # Only the plot is certain to be present, so a shallower photo is in a plot.
        photo_roles = roles if len(names) >= len(roles) else ["plot"]
        cells = {role: name for role, name in zip(photo_roles, names, strict=False) if role}
        plant = "/".join(names[len(photo_roles) :]) or None
        design = Design(**cells, plant=plant, date=dates[path])
        position = _read_takeout_position(path, listing.others)
        photos.append(Photo(path, listing.photos[path], "", design=design, position=position))
    return Dataset(photos, skipped, notes=[_describe_design(photos, listing.name)])


def _strip_repeated_directories(directories: Mapping[str, Directories]) -> dict[str, Directories]:
    """Remove each directory that is the only child of a parent with the same name.

    Unzipping creates `north/north/`. `1/1/` is retained if it has a sibling such as `1/2/`.
    """
    children = defaultdict(set)
    for names in set(directories.values()):
        for depth, name in enumerate(names):
            children[names[:depth]].add(normalize_name(name))
    return {
        path: tuple(
            name
            for depth, name in enumerate(names)
            if not depth or children[names[:depth]] != {normalize_name(names[depth - 1])}
        )
        for path, names in directories.items()
    }


def _resolve_roles(
    directories: Collection[Directories], is_archive: bool, source: str
) -> list[str]:
    """Return the role of each level down to the plots. A wrapper's role is ""."""
    levels = [
        {names[depth] for names in directories if len(names) > depth}
        for depth in range(max(map(len, directories), default=0))
    ]
    declared_roles = list(map(_get_declared_role, levels))
    if "plot" in declared_roles:
        plot_depth = declared_roles.index("plot")
    elif "plant" in declared_roles:
        plot_depth = declared_roles.index("plant") - 1
        if plot_depth < 0:
            return []
    else:
        # An archive usually wraps its plots in one directory.
        is_wrapped = len(levels) > 1 and len(levels[0]) == 1 and min(map(len, directories)) > 1
        plot_depth = int(is_archive and is_wrapped)
    roles = [
        "" if len(levels[depth]) == 1 else "block" if declared_roles[depth] == "block" else "site"
        for depth in range(plot_depth)
    ]
    if roles.count("site") > 1 or roles.count("block") > 1:
        raise KcottonError(
            f"{source} has {plot_depth} directory levels above its plots, and their roles are "
            "ambiguous. Name the blocks `block 1`, `block 2` and so on, or give a table with "
            "`path`, `site`, `block` and `plot` columns."
        )
    return [*roles, "plot"]


def _get_declared_role(names: Collection[str]) -> str | None:
    """Return the role that every name of a level starts with, as in `Block 2`."""
    roles = {
        _ROLE_BY_FIRST_WORD.get(split_words(name)[0]) if is_numbered_name(name) else None
        for name in names
    }
    return roles.pop() if len(roles) == 1 else None


def _read_takeout_position(path: str, other_files: Mapping[str, Path]) -> Position | None:
    """Return the position in the Google Takeout JSON sidecar of `path`, or None."""
    for suffix in _TAKEOUT_SIDECAR_SUFFIXES:
        if sidecar := other_files.get(path + suffix):
            try:
                position = json.loads(sidecar.read_bytes())["geoData"]
                return parse_position(str(position["latitude"]), str(position["longitude"]))
            except (ValueError, KeyError, TypeError, RecursionError):
                # It is another program's file, and is listed as not a photo.
                continue
    return None


def _describe_design(photos: list[Photo], source: str) -> str:
    parts = [
        f"{role}: {format_truncated_list(sorted(values))}"
        for role in Design._fields
        if (values := {getattr(photo.design, role) for photo in photos} - {None})
    ]
    if any(photo.design.plant is None for photo in photos):
        parts.append("a photo outside a plant's folder is a plant of its own")
    return f"Folders of {source}: {'; '.join(parts)}."
