"""Reads classes, splits and plots from a directory layout."""

import filecmp
import itertools
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from kcotton.datasets import directory_names as names
from kcotton.datasets.boilerplate import Directories, strip_boilerplate_directories
from kcotton.datasets.dataset import Dataset, Design, Photo, normalize_name
from kcotton.datasets.layouts import Layout, choose_layout
from kcotton.datasets.listing import Listing
from kcotton.recipe.schema import Data
from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError


@dataclass
class _Entry:
    """A photo, and its parent directories that have no role yet."""

    path: str
    file: Path
    directories: Directories
    split: str | None = None


def read_class_directories(listing: Listing, settings: Data) -> Dataset:
    directories, skipped = strip_boilerplate_directories(listing.photos)
    dataset = Dataset([], skipped)
    photos = [
        _Entry(path, file, _strip_repeated_directories(directories[path]))
        for path, file in listing.photos.items()
        if path in directories
    ]
    _extract_splits(photos, keep_class=bool(settings.layout))
    photos = _skip_unlabeled_photos(photos, dataset)
    _strip_wrappers(photos)
    if not settings.layout:
        _strip_containers(photos)
    photos = _skip_unlabeled_photos(photos, dataset)
    photos = _skip_unknown_classes(photos, dataset)
    if not photos:
        raise KcottonError(
            f"{listing.name} has no class directories with photos. Put each class in a "
            "directory of its own, such as healthy/ and blight/, or give a table of paths and "
            "labels."
        )
    photos = _skip_duplicate_trees(photos, dataset)

    layout = choose_layout([photo.directories for photo in photos], settings, listing.name)
    dataset.photos = _create_photos(photos, layout, dataset)
    has_plots = any(photo.group for photo in dataset.photos)
    pattern = layout.pattern if has_plots or settings.layout else "class"
    dataset.notes.append(f"Folders of {listing.name} are read as data.layout={pattern}.")
    return dataset


def _extract_splits(photos: list[_Entry], keep_class: bool) -> None:
    """Move the directory that names a split from each photo's `directories` to its `split`."""
    siblings: dict[Directories, set[str]] = defaultdict(set)
    for directories in {photo.directories for photo in photos}:
        for depth, name in enumerate(directories):
            siblings[directories[:depth]].add(name)
    split_by_directories: dict[Directories, str | None] = {}
    for parent, children in siblings.items():
        split_by_name = {name: names.find_split_name(name) for name in children}
        # `cotton_train` is a split beside `cotton_test`, but alone it could be a class.
        is_split_level = (
            "train" in split_by_name.values() and len(set(split_by_name.values()) - {None}) > 1
        )
        for name in children:
            split_by_directories[*parent, name] = (
                split_by_name[name] if is_split_level else names.parse_split_name(name)
            )

    for photo in photos:
        splits = [
            split_by_directories[photo.directories[: depth + 1]]
            for depth in range(len(photo.directories))
        ]
        non_split_directories = tuple(
            name for name, split in zip(photo.directories, splits, strict=True) if not split
        )
        if non_split_directories or not keep_class:
            # The innermost counts, as in `train/val/rust`.
            photo.split = next(filter(None, reversed(splits)), None)
            photo.directories = non_split_directories


def _strip_repeated_directories(directories: Directories) -> Directories:
    """Drop the directory that unzipping doubles, as in `rust/rust/`."""
    return tuple(next(run) for _, run in itertools.groupby(directories, normalize_name))


def _skip_unlabeled_photos(photos: list[_Entry], dataset: Dataset) -> list[_Entry]:
    for photo in photos:
        if photo.directories and names.is_unlabeled_name(photo.directories[0]):
            dataset.skipped[photo.path] = f"{photo.directories[0]}/ holds unlabelled photos"
        elif not photo.directories and photo.split:
            dataset.skipped[photo.path] = (
                f"in the {photo.split} split, but in no class folder; if that folder is itself a "
                f"class, add {format_setting('data.layout', 'class')}"
            )
        elif not photo.directories:
            dataset.skipped[photo.path] = "not inside a class folder"
    return [photo for photo in photos if photo.path not in dataset.skipped]


def _strip_wrappers(photos: list[_Entry]) -> None:
    """Drop leading directories that contain the whole dataset, ignoring loose photos in them."""
    while True:
        nested_photos = [photo for photo in photos if photo.directories]
        multi_level_count = sum(len(photo.directories) > 1 for photo in nested_photos)
        if len(
            {normalize_name(photo.directories[0]) for photo in nested_photos}
        ) != 1 or multi_level_count * 2 <= len(nested_photos):
            return
        for photo in nested_photos:
            photo.directories = photo.directories[1:]


def _strip_containers(photos: list[_Entry]) -> None:
    """Drop directories that contain a subset: `Augmented/`, or `more/rust` beside `rust`."""
    children: dict[str, set[str]] = defaultdict(set)
    classes = set()
    for directories in {photo.directories for photo in photos if photo.directories}:
        if len(directories) == 1:
            classes.add(normalize_name(directories[0]))
        else:
            children[directories[0]].add(normalize_name(directories[1]))
    containers = {
        name
        for name, child_names in children.items()
        if names.is_subset_name(name) or len(child_names & classes) * 2 > len(child_names)
    }
    for photo in photos:
        if photo.directories and photo.directories[0] in containers:
            photo.directories = photo.directories[1:]


def _skip_unknown_classes(photos: list[_Entry], dataset: Dataset) -> list[_Entry]:
    """Skip unlabelled photos beside a training split, such as `test/unknown/`."""
    classes_by_split: dict[str | None, set[str]] = defaultdict(set)
    for photo in photos:
        classes_by_split[photo.split].add(normalize_name(photo.directories[0]))
    train_classes = classes_by_split.get("train", set())
    if len(train_classes) < 2:
        return photos
    # An unknown class in a split with training classes is rejected by `check_counts`.
    unlabeled_splits = {
        split
        for split, class_keys in classes_by_split.items()
        if len(class_keys) == 1 and not class_keys & train_classes
    }
    for photo in photos:
        top_directory = photo.directories[0]
        is_unknown = (
            photo.split in (None, *unlabeled_splits)
            and normalize_name(top_directory) not in train_classes
        )
        if is_unknown and len(photo.directories) == 1:
            dataset.skipped[photo.path] = (
                f"{top_directory}/ is not one of the training folder's classes"
            )
    return [photo for photo in photos if photo.path not in dataset.skipped]


def _skip_duplicate_trees(photos: list[_Entry], dataset: Dataset) -> list[_Entry]:
    """Return `photos` without the files of duplicate directory trees, and record those skipped."""
    first_by_key: dict[tuple[object, ...], _Entry] = {}
    for photo in photos:
        key = (photo.split, *map(normalize_name, photo.directories), photo.file.name)
        first_photo = first_by_key.setdefault(key, photo)
        if first_photo is not photo and filecmp.cmp(first_photo.file, photo.file, shallow=False):
            dataset.skipped[photo.path] = "the same file is in another copy of this folder"
    return [photo for photo in photos if photo.path not in dataset.skipped]


def _create_photos(photos: list[_Entry], layout: Layout, dataset: Dataset) -> list[Photo]:
    """Convert each entry of `photos` to a `Photo`, with the label and plot from `layout`."""
    plots_by_class: dict[str, set[str | None]] = defaultdict(set)
    for photo in photos:
        plots_by_class[normalize_name(layout.get_label(photo.directories))].add(
            layout.get_plot(photo.directories)
        )
    distinct_plots = {plot for plots in plots_by_class.values() if len(plots) > 1 for plot in plots}

    labeled_photos = []
    for photo in photos:
        label, plot = layout.get_label(photo.directories), layout.get_plot(photo.directories)
        if not label:
            dataset.skipped[photo.path] = "not inside a class folder"
            continue
        # A class's only subdirectory is a wrapper, unless it is named like a plot.
        if plot and plot not in distinct_plots and not names.is_numbered_name(plot):
            plot = None
        design = Design(plot=plot)
        labeled_photos.append(
            Photo(photo.path, photo.file, label, plot, photo.split, design=design)
        )
    return labeled_photos
