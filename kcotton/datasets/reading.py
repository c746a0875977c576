"""Reads one directory, archive or table into samples, for training or for a survey."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from kcotton.datasets.archives import is_archive
from kcotton.datasets.boxes import VOC_PHOTO_DIRECTORY, read_boxes
from kcotton.datasets.class_directories import read_class_directories
from kcotton.datasets.dataset import NOT_A_PHOTO, Dataset, Design, Photo, normalize_name
from kcotton.datasets.listing import Listing, list_directory, list_source, pop_mask_directory
from kcotton.datasets.photo_archive import MANIFEST, read_photo_archive
from kcotton.datasets.plot_directories import read_plot_directories
from kcotton.datasets.tables import sheets
from kcotton.datasets.tables.annotations import merge_provisional_schemas
from kcotton.datasets.tables.columns import NO_COLUMN, NO_HINTS, LabelHints, MissingColumnsError
from kcotton.datasets.tables.locate import PhotoFinder
from kcotton.datasets.tables.table import NOT_FOUND, read_table
from kcotton.recipe.schema import Data
from kcotton.utils.arguments import format_argument, format_setting
from kcotton.utils.dataframes import get_base_directory
from kcotton.utils.errors import KcottonError

# Directories that commonly hold a table, beside the directory of photos.
_TABLE_DIRECTORIES = frozenset({"labels", "annotations", "metadata", "csv", "tables"})
# Kaggle's sample submissions and kcotton's predictions have a label column, but are not labels.
_NON_LABEL_PATTERNS = ("*submission*", "predictions*")


def read_source(
    source: Path,
    settings: Data,
    cache: Path,
    name: str,
    survey_columns: Mapping[str, str] | None = None,
    hints: LabelHints = NO_HINTS,
) -> Dataset:
    """Read the directory, archive or table at `source` into a `Dataset`.

    Args:
        source: A directory, archive or table.
        settings: The layout, headings and encoding that the recipe names.
        cache: Where archives are unpacked.
        name: The source's name in messages.
        survey_columns: For a survey, which needs no labels: the headings that the user named.
        hints: The defaults from a trained run.
    """
    if source.is_file() and source.suffix.lower() in sheets.SUFFIXES:
        return _read_table_source(source, settings, cache, survey_columns, hints)
    if not source.is_dir() and not is_archive(source.name):
        raise KcottonError(
            f"{name} is not a directory, a zip or tar file, a table or kaggle:owner/name. "
            "If it is another kind of archive, unpack it first. For a VOC, COCO or YOLO export, "
            "give its directory."
        )
    listing = list_source(
        source, cache, name, settings.encoding, unpack_all=survey_columns is not None
    )
    if MANIFEST in listing.others:
        return read_photo_archive(listing.others[MANIFEST].parent)
    unfiltered_listing = replace(listing, others=dict(listing.others))
    masks = pop_mask_directory(listing)
    if survey_columns is not None:
        dataset = _read_survey_listing(listing, settings, survey_columns, source.is_file())
    elif settings.layout:
        dataset = read_class_directories(listing, settings)
    else:
        dataset = _read_labeled_listing(listing, unfiltered_listing, settings, hints)
    if dataset.has_boxes:
        # Boxes that name diseases are not lesion masks, unless the recipe names them as such.
        listing = unfiltered_listing
        masks = masks if masks and masks.name.lower() == "masks" else None
    for path in listing.others:
        reason = "an archive beside folders of photos" if is_archive(path) else NOT_A_PHOTO
        dataset.skipped.setdefault(path, reason)
    return replace(dataset, masks=masks)


def _read_table_source(
    table: Path,
    settings: Data,
    cache: Path,
    survey_columns: Mapping[str, str] | None,
    hints: LabelHints,
) -> Dataset:
    directory = get_base_directory(table)
    if normalize_name(directory.name) in _TABLE_DIRECTORIES:
        directory = directory.parent
    finder = PhotoFinder(lambda: list_directory(directory).photos)
    dataset = read_table(table, table.name, finder, settings, survey_columns, hints)
    if not dataset.photos and not dataset.corrections and NOT_FOUND in dataset.skipped.values():
        example = next(path for path, reason in dataset.skipped.items() if reason == NOT_FOUND)
        raise KcottonError(
            f"None of the photos in {table}, such as {example!r}, is in {directory} or below it. "
            "Put the table beside the photos, or beside their directory, and unpack them if zipped."
        )
    if survey_columns is not None and dataset.photos:
        _check_has_plots(dataset, table.name, survey_columns)
    return dataset


def _has_plots(dataset: Dataset) -> bool:
    """Whether any photo has a site, block or plot, or comes from a phone log."""
    return any(any(photo.design[:3]) or _is_phone_row(photo) for photo in dataset.photos)


def _is_phone_row(photo: Photo) -> bool:
    return {"label", "answer"} <= photo.other_columns.keys()


def _check_has_plots(dataset: Dataset, name: str, survey_columns: Mapping[str, str]) -> None:
    if not _has_plots(dataset) and survey_columns.get("plot") != NO_COLUMN:
        raise KcottonError(
            f"{name} names no plots. {' '.join(dataset.notes)} Name the column of plots with "
            f"{format_argument('columns', {'plot': 'HEADING'})} or, if every photo is of one plot, "
            f"add {format_argument('columns', {'plot': NO_COLUMN})}."
        )


def _list_tables(listing: Listing) -> dict[str, Path]:
    # Nested `.txt` files are usually notes or masks. A `.txt` table must be the source itself.
    return {
        path: file
        for path, file in listing.others.items()
        if file.suffix.lower() in sheets.SUFFIXES - {".txt"}
    }


def _read_survey_listing(
    listing: Listing, settings: Data, survey_columns: Mapping[str, str], is_archive: bool
) -> Dataset:
    """Read the survey design from the tables in `listing`, or else from its directories."""
    finder, dataset = (
        PhotoFinder(lambda: listing.photos),
        Dataset([], has_table=True),
    )
    errors = []
    for path, file in _list_tables(listing).items():
        del listing.others[path]
        try:
            table_dataset = read_table(file, path, finder, settings, survey_columns)
        except MissingColumnsError as error:
            errors.append(error)
            table_dataset = Dataset([])
        if not table_dataset.photos:
            dataset.skipped[path] = "a table that names none of the photos"
            continue
        dataset.photos += table_dataset.photos
        dataset.skipped |= table_dataset.skipped
        dataset.notes += table_dataset.notes
    if not dataset.photos:
        if survey_columns:
            if errors:
                raise errors[0]
            raise KcottonError(
                f"{format_argument('columns')} needs a table that names the photos, and "
                f"{listing.name} has none."
            )
        directory_dataset = read_plot_directories(listing, is_archive)
        return replace(directory_dataset, skipped=dataset.skipped | directory_dataset.skipped)
    dataset.photos = _merge_survey_rows(dataset.photos)
    if not _has_plots(dataset) and survey_columns.get("plot") != NO_COLUMN:
        directory_dataset = read_plot_directories(listing, is_archive)
        dataset.photos = _merge_survey_rows(dataset.photos + directory_dataset.photos, force=True)
        _check_has_plots(dataset, listing.name, survey_columns)
        dataset.skipped |= directory_dataset.skipped
        dataset.notes += directory_dataset.notes
    listed_files = {photo.file for photo in dataset.photos}
    for path, file in listing.photos.items():
        if file not in listed_files:
            dataset.skipped.setdefault(path, "not listed in any table")
    return dataset


def _merge_survey_rows(photos: list[Photo], force: bool = False) -> list[Photo]:
    """Merge the rows of one file whose designs are compatible.

    With `force`, incompatible rows are merged too, and the first row's cells take precedence.
    """
    rows_by_file: dict[Path, list[Photo]] = {}
    for photo in photos:
        rows = rows_by_file.setdefault(photo.file, [])
        cell_pairs = list(zip(rows[-1].design, photo.design, strict=True)) if rows else []
        is_compatible = force or all(None in pair or pair[0] == pair[1] for pair in cell_pairs)
        if rows and is_compatible and not _is_phone_row(photo):
            design = Design(
                *(previous_cell or current_cell for previous_cell, current_cell in cell_pairs)
            )
            position = rows[-1].position or photo.position
            rows[-1] = replace(rows[-1], design=design, position=position)
        else:
            rows.append(photo)
    return [photo for rows in rows_by_file.values() for photo in rows]


def _read_labeled_listing(
    listing: Listing, unfiltered_listing: Listing, settings: Data, hints: LabelHints
) -> Dataset:
    """Read labels from tables or class directories or, if there are neither, from boxes.

    `unfiltered_listing` also has the annotation files of a mask directory.
    """
    table_dataset, table_errors = _read_nested_tables(listing, settings, hints)
    directory_dataset, directory_error = Dataset([]), None
    try:
        directory_dataset = read_class_directories(listing, settings)
    except KcottonError as error:
        directory_error = error
    if table_dataset.photos and directory_error:
        return table_dataset
    if table_dataset.photos:
        return replace(_reconcile_labels(table_dataset, directory_dataset, listing), has_table=True)
    class_keys = set(map(normalize_name, directory_dataset.classes))
    names_columns = settings.label_column or settings.grade_column
    expects_table = names_columns or any(error.has_path_column for error in table_errors.values())
    has_classes = len(class_keys) > 1 and VOC_PHOTO_DIRECTORY not in class_keys
    if not has_classes and not expects_table and (box_dataset := read_boxes(unfiltered_listing)):
        return replace(box_dataset, has_boxes=True)
    if table_errors and (len(directory_dataset.classes) < 2 or names_columns):
        raise next(iter(table_errors.values()))
    if directory_error:
        raise directory_error
    for path in table_errors:
        directory_dataset.skipped[path] = "a table whose headings do not name a photo and a label"
    return directory_dataset


def _read_nested_tables(
    listing: Listing, settings: Data, hints: LabelHints
) -> tuple[Dataset, dict[str, MissingColumnsError]]:
    """Return the merged rows of the source's tables, and the error of each unusable table."""
    finder, merged_dataset = (
        PhotoFinder(lambda: listing.photos),
        Dataset([], has_table=True),
    )
    rows_by_file: dict[Path, tuple[Photo, str]] = {}
    table_errors: dict[str, MissingColumnsError] = {}
    for path, file in _list_tables(listing).items():
        if any(fnmatch(file.name.lower(), pattern) for pattern in _NON_LABEL_PATTERNS):
            continue
        try:
            table_dataset = read_table(file, path, finder, settings, hints=hints)
        except MissingColumnsError as error:
            table_errors[path] = error
            continue
        if not table_dataset.photos:
            continue
        for photo in table_dataset.photos:
            first_photo, first_table = rows_by_file.setdefault(photo.file, (photo, path))
            if normalize_name(first_photo.label) != normalize_name(photo.label):
                raise KcottonError(
                    f"{first_table} and {path} give {photo.path} different labels. "
                    "Give the right table itself as the data."
                )
            rows_by_file[photo.file] = _fill_missing_fields(first_photo, photo), first_table
        merged_dataset.skipped |= table_dataset.skipped
        merged_dataset.notes += table_dataset.notes
        merged_dataset.schema = merge_provisional_schemas(
            merged_dataset.schema, table_dataset.schema
        )
        merged_dataset.corrections |= table_dataset.corrections
        del listing.others[path]
    merged_dataset.photos = [photo for photo, _ in rows_by_file.values()]
    for path, file in listing.photos.items():
        if file not in rows_by_file:
            merged_dataset.skipped.setdefault(path, "not labelled in any table")
    return merged_dataset, table_errors


def _reconcile_labels(
    table_dataset: Dataset, directory_dataset: Dataset, listing: Listing
) -> Dataset:
    """Choose between the labels of a table and those of its photos' directories."""
    table_photos = {photo.file: photo for photo in table_dataset.photos}
    if table_dataset.corrections:
        directory_photos = {photo.file: photo for photo in directory_dataset.photos}
        photos = list((table_photos | directory_photos).values())
        return replace(
            directory_dataset,
            photos=photos,
            corrections=table_dataset.corrections,
            schema=table_dataset.schema,
        )
    if not table_dataset.schema.is_plain:
        return table_dataset
    label_pairs = {
        (normalize_name(table_photos[photo.file].label), normalize_name(photo.label))
        for photo in directory_dataset.photos
        if photo.file in table_photos
    }
    table_labels, directory_labels = (
        {table_label for table_label, _ in label_pairs},
        {directory_label for _, directory_label in label_pairs},
    )
    is_one_to_one = len(label_pairs) == len(table_labels) == len(directory_labels)
    if (
        label_pairs
        and is_one_to_one
        and all(
            table_label == directory_label or table_label.isdecimal()
            for table_label, directory_label in label_pairs
        )
    ):
        # The labels are consistent, so the table contributes only groups and splits.
        has_one_split = len({photo.split for photo in table_dataset.photos}) == 1
        has_directory_splits = any(photo.split for photo in directory_dataset.photos)
        if has_one_split and (
            has_directory_splits or len(table_photos) < len(directory_dataset.photos)
        ):
            # A table called `train.csv` must not move the photos of `test/`.
            table_photos = {file: replace(row, split=None) for file, row in table_photos.items()}
        photos = [
            replace(
                _fill_missing_fields(table_photos.get(photo.file, photo), photo),
                path=photo.path,
                label=photo.label,
            )
            for photo in directory_dataset.photos
        ]
        return replace(
            directory_dataset, photos=photos, notes=directory_dataset.notes + table_dataset.notes
        )
    table_covers_majority = len(table_photos) * 2 >= len(directory_dataset.photos)
    if len(directory_dataset.classes) < 2 or (
        table_covers_majority and not table_labels & directory_labels
    ):
        return table_dataset
    raise KcottonError(
        f"{listing.name} has class directories and also a table, and they do not agree. To use the "
        f"directories, add {format_setting('data.layout', 'class/plot')}. To use the table, "
        "give it as the data."
    )


def _fill_missing_fields(photo: Photo, fallback_photo: Photo) -> Photo:
    """Return `photo` with its empty fields filled from `fallback_photo`, a row of the same file."""
    return replace(
        photo,
        group=photo.group or fallback_photo.group,
        split=photo.split or fallback_photo.split,
        design=Design(
            *(
                value or fallback
                for value, fallback in zip(photo.design, fallback_photo.design, strict=True)
            )
        ),
        position=photo.position or fallback_photo.position,
    )
