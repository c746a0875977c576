"""The CSV table in which `kcotton review` stores its decisions."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from kcotton.active_learning.class_mapping import split_labels
from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.grades import normalize_grade
from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.datasets.review_history import LabelRow, read_class_renames
from kcotton.datasets.tables.sheets import read_sheets
from kcotton.utils.arguments import format_argument
from kcotton.utils.errors import KcottonError, suggest_choice
from kcotton.utils.files import check_writable, translate_write_errors
from kcotton.utils.spreadsheets import write_csv

# On Windows, filelock retries indefinitely in a read-only directory.
_LOCK_TIMEOUT_SECONDS = 10
# The plural heading tells a reader without the run's schema that a cell can hold several labels.
_LABEL_HEADINGS = {"single_label": ["label"], "multi_label": ["labels"], "grade_only": []}
_FIELD_BY_HEADING = {"labels": "label"}


def read_rows_with_digest(file: Path) -> list[LabelRow]:
    """Return the rows of `file` that have a digest, ignoring any user-added columns."""
    return [row for _, rows in _read_candidate_tables(file) for row in rows if row.digest]


def has_only_renames(file: Path) -> bool:
    """Return whether `file` is the table of a review that renamed classes and labelled nothing."""
    if not file.is_file() or not read_class_renames([str(file)]):
        return False
    return not any(
        row.label or row.grade for _, rows in _read_candidate_tables(file) for row in rows
    )


def _read_candidate_tables(file: Path) -> Iterator[tuple[set[str], list[LabelRow]]]:
    """Yield the headings and rows of each sheet of `file` that has a path, and labels or grades."""
    with _translate_read_errors(file):
        sheets = list(read_sheets(file, None))
    for sheet in sheets:
        for index, (_, headings) in enumerate(sheet.rows):
            fields = list(map(_get_field_name, headings))
            if "path" in fields and not {"label", "grade"}.isdisjoint(fields):
                records = [
                    dict(zip(fields, row.cells, strict=False))
                    for row in sheet.rows[index + 1 :]
                    if row.cells != headings
                ]
                rows = [
                    LabelRow(*(cells.get(key, "") for key in LabelRow._fields)) for cells in records
                ]
                yield set(headings) - {""}, rows
                break


@contextlib.contextmanager
def _translate_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KcottonError(
            f"Cannot read {file}: {error.strerror}. If it is open in another program, such as "
            "Excel, close it and try again. Nothing was changed."
        ) from None


def _get_field_name(heading: str) -> str:
    return _FIELD_BY_HEADING.get(heading, heading)


def parse_cells(label: str, grade: str, schema: LabelSchema) -> Annotation | None:
    """Return the annotation in a label cell and a grade cell, or None if both are empty."""
    labels = split_labels(label, schema)
    if not labels and not grade:
        return None
    grade_by_key = {normalize_grade(name): name for name in schema.grades}
    if grade and normalize_grade(grade) not in grade_by_key:
        raise KcottonError(
            f"The model has no grade {grade!r:.100}. {suggest_choice(grade, schema.grades)}"
        )
    if schema.kind == "grade_only" and labels:
        raise KcottonError(f"The model has only grades. Received the label {label!r:.100}.")
    if schema.kind != "grade_only" and not labels:
        raise KcottonError(f"The grade {grade!r} needs a label beside it.")
    if schema.kind == "multi_label":
        healthy_key = normalize_name(schema.healthy_name)
        diseases = [name for name in labels if normalize_name(name) != healthy_key]
        if diseases and diseases != labels:
            raise KcottonError(f"A photo cannot be both healthy and diseased: {label!r:.100}.")
        labels = diseases
    return Annotation(tuple(labels), grade_by_key.get(normalize_grade(grade)))


class LabelTable:
    """A CSV of labels. It is replaced atomically, and parsed only if its bytes have changed."""

    def __init__(self, file: Path, schema: LabelSchema | None = None) -> None:
        if file.suffix.lower() != ".csv":
            raise KcottonError(f"{file} must be a .csv file, since each decision is written to it.")
        self.file, self.schema = file.absolute(), schema or LabelSchema()
        self._headings = [
            "path",
            *_LABEL_HEADINGS[self.schema.kind],
            *(["grade"] if self.schema.grades else []),
            *("guess", "decided", "digest"),
        ]
        self._content = b""
        self._rows: Sequence[LabelRow] = ()

    def check_usable(self) -> None:
        """Raise, without changing anything, if the table cannot be read or is read-only."""
        for row in self.read():
            self.parse_row(row)
        try:
            check_writable(self.file)
        except KcottonError as error:
            raise KcottonError(
                f"{error} Or keep the labels elsewhere, with {format_argument('labels')}."
            ) from None

    def read(self) -> Sequence[LabelRow]:
        """Return the rows. The result is the same object for as long as the file is unchanged."""
        with _translate_read_errors(self.file):
            content = self.file.read_bytes() if self.file.is_file() else b""
        if content != self._content:
            self._rows, self._content = self._parse_file() if content else (), content
        return self._rows

    def write(self, rows: Sequence[LabelRow]) -> None:
        """Replace the rows. Call it inside `acquire_lock`, after `read`."""
        get_cells = operator.attrgetter(*map(_get_field_name, self._headings))
        write_csv(self.file, self._headings, map(get_cells, rows))
        # The write has succeeded, so a failure here must only leave the cache stale.
        with contextlib.suppress(OSError):
            self._content, self._rows = self.file.read_bytes(), rows

    def _parse_file(self) -> list[LabelRow]:
        for headings, rows in _read_candidate_tables(self.file):
            if headings <= {*self._headings, *map(_get_field_name, self._headings)}:
                return rows
        raise KcottonError(
            f"{self.file} has other columns than {', '.join(self._headings)}, which writing to "
            f"it would lose. Name a new file with {format_argument('labels')}."
        )

    def parse_row(self, row: LabelRow) -> Annotation | None:
        """Return the annotation of `row`, or None if its photo was skipped."""
        try:
            return parse_cells(row.label, row.grade, self.schema)
        except KcottonError as error:
            raise KcottonError(f"{self.file}, the row of {row.path}: {error}") from None

    def format_path(self, photo: Path) -> str:
        """Return the POSIX path of `photo`, relative to the table's directory if it is inside."""
        photo = photo.absolute()
        if photo.is_relative_to(self.file.parent):
            photo = photo.relative_to(self.file.parent)
        return photo.as_posix()

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other processes from changing the table and its history."""
        lock = FileLock(self.file.with_name(f".{self.file.name}.lock"), _LOCK_TIMEOUT_SECONDS)
        try:
            with translate_write_errors(self.file):
                self.file.parent.mkdir(parents=True, exist_ok=True)
                with lock:
                    yield
        except Timeout:
            raise KcottonError(
                f"Cannot lock {self.file} within {_LOCK_TIMEOUT_SECONDS} s: another process holds "
                "it, or its directory is read-only. Nothing was changed."
            ) from None
