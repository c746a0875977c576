"""Reads the rows of one table into samples, for training or for a survey."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from kcotton.datasets.dataset import SPLITS, Dataset, Design, Photo, Position, normalize_name
from kcotton.datasets.directory_names import find_split_name, parse_split_name
from kcotton.datasets.label_schema import GRADE_PREFIX, SEPARATOR
from kcotton.datasets.tables.annotations import AnnotationReader
from kcotton.datasets.tables.columns import (
    NO_HINTS,
    UNIT_ROLES,
    Columns,
    LabelHints,
    create_missing_columns_error,
    find_columns,
    find_survey_columns,
)
from kcotton.datasets.tables.dates import parse_dates
from kcotton.datasets.tables.labels import is_missing
from kcotton.datasets.tables.locate import PhotoFinder, has_photo_suffix
from kcotton.datasets.tables.positions import parse_position, split_coordinates
from kcotton.datasets.tables.repeats import read_joined_sheets
from kcotton.datasets.tables.sheets import Row, Sheet, is_workbook
from kcotton.recipe.schema import Data
from kcotton.utils.dataframes import get_base_directory
from kcotton.utils.errors import KcottonError
from kcotton.utils.terminal import format_truncated_list

NOT_FOUND = "in the table, but no such photo was found"
DIGEST_NOT_FOUND = "reviewed, but no file has that photo's content now"
NO_LABEL = "no label"
_UUID_HEADINGS = ("_uuid", "_submission__uuid")
_POSITION_ROLES = ("latitude", "longitude", "position")


def read_table(
    file: Path,
    path: str,
    finder: PhotoFinder,
    settings: Data,
    survey_columns: Mapping[str, str] | None = None,
    hints: LabelHints = NO_HINTS,
) -> Dataset:
    """Read every sheet of a table that has the required columns.

    Args:
        file: The table.
        path: Its path from the source, which may name its split, as `train/labels.csv` does.
        finder: Looks up the photos that are not at the written path.
        settings: The headings and encoding that the recipe names.
        survey_columns: For a survey, which needs no labels: the headings that the user named.
        hints: The defaults from a trained run.
    """
    annotations = AnnotationReader(path, settings.grade_order or hints.schema.grades)
    reader = _TableReader(file, path, finder, annotations, is_survey=survey_columns is not None)
    rejected_sheets: list[Sheet] = []
    sheet_count = 0
    for sheet in read_joined_sheets(file, settings.encoding):
        if survey_columns is None:
            columns = find_columns(sheet, settings, path, hints)
        else:
            columns = find_survey_columns(sheet, survey_columns, path)
        if not columns:
            rejected_sheets.append(sheet)
            continue
        reader.read_sheet(sheet.name, columns)
        sheet_count += 1
        if not is_workbook(file):
            break
    if not sheet_count:
        raise create_missing_columns_error(rejected_sheets, settings, path, survey_columns)
    if unused_sheet_names := [
        repr(sheet.name) for sheet in rejected_sheets if sheet.name and sheet.rows
    ]:
        reader.dataset.notes.append(
            f"Sheets of {path} that were not used: {format_truncated_list(unused_sheet_names)}."
        )
    return reader.build_dataset()


class _TableReader:
    def __init__(
        self,
        file: Path,
        path: str,
        finder: PhotoFinder,
        annotations: AnnotationReader,
        is_survey: bool,
    ) -> None:
        self._file, self._name, self._finder, self._is_survey = file, path, finder, is_survey
        self._base_directory = get_base_directory(file)
        self._path_prefix = path.removesuffix(file.name)
        self._photos: dict[object, Photo] = {}
        self._annotations = annotations
        self.dataset = Dataset([], has_table=True)

    def read_sheet(self, sheet_name: str, columns: Columns) -> None:
        location = f"{self._name}, sheet {sheet_name}" if sheet_name else self._name
        for row in columns.rows:
            self._check_alignment(row, columns)
        if self._is_survey:
            columns = self._select_photo_rows(columns, location)
        columns, dates, positions = self._parse_typed_columns(columns, location)
        self.dataset.notes.append(_describe_columns(location, columns))
        split_candidates = map(find_split_name, (sheet_name, *reversed(self._name.split("/"))))
        sheet_split = next(filter(None, split_candidates), None)
        texts = {}
        if not self._is_survey:
            texts = self._annotations.read_texts(columns, location, self.dataset.notes)
        unused_indices = columns.unused
        for row in columns.rows:
            cells = {role: _get_cell(row, columns.roles.get(role)) for role in Design._fields}
            cells["date"] = dates.get(cells["date"], "")
            sample = Photo(
                row.cells[columns.paths[0]],
                self._file,
                label="",
                design=Design(**{role: cell or None for role, cell in cells.items()}),
                position=positions.get(row.line),
                other_columns={
                    columns.headings[index]: row.cells[index] for index in unused_indices
                },
            )
            if self._is_survey:
                self._add_survey_row(row, columns, sample)
            else:
                self._add_labeled_row(row, columns, sample, sheet_split, texts.get(row.line, ""))

    def build_dataset(self) -> Dataset:
        self.dataset.schema = self._annotations.schema
        self.dataset.photos = self._relativize_paths(list(self._photos.values()))
        if not self._is_survey:
            self.dataset.photos.sort(key=lambda photo: photo.path)
        return self.dataset

    def _check_alignment(self, row: Row, columns: Columns) -> None:
        indices = [*columns.required, *(columns.roles.values() if self._is_survey else ())]
        if any(row.cells[len(columns.headings) :]) or any("\n" in row.cells[i] for i in indices):
            raise self._create_error(
                row,
                "the cells do not match the headings. Look for an unclosed quote, or for a comma "
                "in a cell that has no quotes.",
            )

    def _select_photo_rows(self, columns: Columns, location: str) -> Columns:
        """Drop rows without a photo. Field Book's `value` column also holds other traits."""
        has_other_traits = "trait" in map(normalize_name, columns.headings)
        rows: list[Row] = []
        dropped_lines = []
        for row in columns.rows:
            cells = [_get_cell(row, index) for index in columns.paths]
            if any(map(has_photo_suffix, cells) if has_other_traits else cells):
                rows.append(row)
            else:
                dropped_lines.append(str(row.line))
        if dropped_lines:
            self.dataset.notes.append(
                f"Rows of {location} that name no photo: line "
                f"{format_truncated_list(dropped_lines)}."
            )
        return replace(columns, rows=rows)

    def _parse_typed_columns(
        self, columns: Columns, location: str
    ) -> tuple[Columns, dict[str, str], dict[int, Position | None]]:
        """Return the columns that remain in use, dates by cell, and positions by line."""
        dates: dict[str, str] = {}
        positions: dict[int, Position | None] = {}
        try:
            cells = {
                _get_cell(row, columns.roles.get("date")): row.line for row in columns.rows[::-1]
            }
            dates = parse_dates({cell: cells[cell] for cell in reversed(cells) if cell})
        except ValueError as error:
            columns = self._reject_roles(columns, ("date",), f"{location}, {error}")
        for row in columns.rows:
            *coordinates, pair = (
                _get_cell(row, columns.roles.get(role)) for role in _POSITION_ROLES
            )
            try:
                positions[row.line] = parse_position(*(split_coordinates(pair) or coordinates))
            except ValueError as error:
                message = f"{location}, line {row.line}: {error}"
                return self._reject_roles(columns, _POSITION_ROLES, message), dates, {}
        return columns, dates, positions

    def _reject_roles(self, columns: Columns, roles: tuple[str, ...], message: str) -> Columns:
        """Return `columns` without `roles`, and note `message`. For a survey, raise `message`.

        Training does not depend on dates or positions.
        """
        if self._is_survey:
            raise KcottonError(message)
        self.dataset.notes.append(f"{message} That column is not used.")
        return replace(
            columns,
            roles={role: index for role, index in columns.roles.items() if role not in roles},
        )

    def _add_survey_row(self, row: Row, columns: Columns, sample: Photo) -> None:
        for raw_path in filter(None, (_get_cell(row, index) for index in columns.paths)):
            if photo := self._locate_photo(replace(sample, path=raw_path)):
                self._photos[photo.file, photo.design] = photo

    def _add_labeled_row(
        self,
        row: Row,
        columns: Columns,
        sample: Photo,
        split: str | None,
        text: str,
    ) -> None:
        if not text:
            if sample.path:
                self._record_skipped(sample.path, NO_LABEL)
            return
        if not sample.path:
            raise self._create_error(row, "the path is empty.")
        if digest := _get_cell(row, columns.digest):
            self.dataset.corrections[digest] = text
        if columns.split is not None and (cell := row.cells[columns.split]):
            split = parse_split_name(cell)
            if not split:
                raise self._create_error(row, f"the split is {cell!r}, not {', '.join(SPLITS)}.")
        group = _get_group(row, columns)
        photo = self._locate_photo(
            replace(sample, label=text, group=group, split=split, digest=digest)
        )
        if not photo:
            return
        previous_photo = self._photos.get(photo.file, photo)
        # For review rows with the same digest, the last row takes precedence.
        if not digest and _get_assignment(previous_photo) != _get_assignment(photo):
            raise self._create_error(
                row,
                f"{sample.path} is listed before with other values. Give a photo one row, with "
                "all its labels in one cell (data.label_separator).",
            )
        self._photos[photo.file] = photo

    def _locate_photo(self, sample: Photo) -> Photo | None:
        """Resolve `sample.path`, which is the cell as written. A miss is recorded as skipped."""
        raw_path = sample.path.replace("\\", "/")
        file = self._base_directory / raw_path
        path = raw_path if Path(raw_path).is_absolute() else self._path_prefix + raw_path
        match: tuple[str, Path] | None
        if sample.digest:
            match = self._finder.find_by_digest(path, file, sample.digest)
        # Unlike pathlib's, this check is false for a name that the file system cannot hold.
        elif os.path.isfile(file):  # noqa: PTH113
            match = path, file
        else:
            # Kobo stores each submission's photos in a directory named by its UUID.
            labels = sample.label.split(SEPARATOR)
            labels += [label.removeprefix(GRADE_PREFIX) for label in labels]
            hints = [*labels, *sample.design, *map(sample.other_columns.get, _UUID_HEADINGS)]
            match = self._finder.find_photo(
                sample.path, self._file, sample.split, filter(None, hints)
            )
        if not match:
            self._record_skipped(sample.path, DIGEST_NOT_FOUND if sample.digest else NOT_FOUND)
            return None
        return replace(sample, path=match[0], file=match[1])

    def _record_skipped(self, raw_path: str, reason: str) -> None:
        """Record `raw_path` as skipped for `reason`. An absolute path is shortened for reports.

        The path of an existing, unlabeled file remains resolvable from the table's directory.
        """
        path = raw_path
        if PureWindowsPath(raw_path).root:
            path = "/".join(PureWindowsPath(raw_path).parts[1:][-2:])
            # On Windows, there is no relative path to another drive.
            with contextlib.suppress(ValueError):
                if reason == NO_LABEL and os.path.isfile(raw_path):  # noqa: PTH113
                    path = raw_path
                    path = Path(os.path.relpath(raw_path, self._base_directory)).as_posix()
        self.dataset.skipped[path] = reason

    def _relativize_paths(self, photos: list[Photo]) -> list[Photo]:
        """Make absolute paths relative to the table's directory, or to their common ancestor."""
        paths = {photo.path: Path(photo.path) for photo in photos if Path(photo.path).is_absolute()}
        relative_paths, external_paths = {}, {}
        for raw_path, path in paths.items():
            if path.is_relative_to(self._base_directory):
                relative_path = path.relative_to(self._base_directory).as_posix()
                relative_paths[raw_path] = self._path_prefix + relative_path
            else:
                external_paths[raw_path] = path.parts
        levels = zip(*(parts[:-1] for parts in external_paths.values()), strict=False)
        depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        used_paths = {photo.path for photo in photos} | set(relative_paths.values())
        for raw_path, parts in external_paths.items():
            relative_path = "/".join(parts[max(depth - 1, 1) :])
            while relative_path in used_paths:
                relative_path = f"outside/{relative_path}"
            used_paths.add(relative_path)
            relative_paths[raw_path] = relative_path
        return [replace(photo, path=relative_paths.get(photo.path, photo.path)) for photo in photos]

    def _create_error(self, row: Row, message: str) -> KcottonError:
        return KcottonError(f"{self._name}, line {row.line}: {message}")


def _get_cell(row: Row, index: int | None) -> str:
    """Return the cell of `row` at `index`, or "" if `index` is None or the value is missing."""
    return "" if index is None or is_missing(row.cells[index]) else row.cells[index]


def _get_group(row: Row, columns: Columns) -> str | None:
    cells = {index: _get_cell(row, index) for index in columns.group}
    site_block_indices = (
        {columns.roles.get(role) for role in UNIT_ROLES[:2]} if len(cells) > 1 else set()
    )
    # A site or a block alone does not identify a plant or a plot.
    if not any(cell for index, cell in cells.items() if index not in site_block_indices):
        return None
    return "/".join(cells.values()).strip("/")


def _get_assignment(photo: Photo) -> tuple[str | None, ...]:
    return normalize_name(photo.label), photo.group, photo.split


def _describe_columns(location: str, columns: Columns) -> str:
    if columns.digest is not None:
        return f"{location} is from kcotton review, so its labels win over any others."
    indices_by_role = {
        "photos": columns.paths,
        "labels": columns.labels,
        "grades": [] if columns.grade is None else [columns.grade],
        "plants or plots": columns.group,
        "splits": [] if columns.split is None else [columns.split],
        **{role: [index] for role, index in columns.roles.items() if index not in columns.group},
        "not used": columns.unused,
    }
    parts = [
        f"{role}: {format_truncated_list([repr(columns.headings[index]) for index in indices], 30)}"
        for role, indices in indices_by_role.items()
        if indices
    ]
    return f"Columns of {location}: {'; '.join(parts)}."
