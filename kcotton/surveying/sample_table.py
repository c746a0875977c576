"""Reads and extends `sample.csv`, and matches the rows of a `--checked` table to the photos."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from kcotton.datasets.label_schema import LabelSchema
from kcotton.datasets.tables.columns import LabelHints, create_missing_columns_error, find_columns
from kcotton.datasets.tables.labels import is_missing, parse_labels
from kcotton.datasets.tables.sheets import read_sheets
from kcotton.image.decoding import read_bytes
from kcotton.recipe.schema import Data
from kcotton.surveying.plants import compute_digest
from kcotton.surveying.records import Plant
from kcotton.surveying.sampling import SampleOrder, sort_plants
from kcotton.surveying.tables import Row, get_design_cells
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import read_json
from kcotton.utils.plurals import format_count
from kcotton.utils.terminal import format_truncated_list

SAMPLE_FILE, ORDER_FILE = "sample.csv", "sample_order.json"


class LabelledRow(NamedTuple):
    line: int
    path: str
    labels: tuple[str, ...]
    """As typed, so one of them may hold several names."""
    grade: str
    """Empty if the row has none."""
    digest: str
    """Empty if the photo was not identified."""
    cells: dict[str, str]
    """By heading."""


def read_sample_order(directory: Path) -> SampleOrder:
    """Return the sample order stored in `directory`, or an empty one if there is none."""
    file = directory / ORDER_FILE
    if not file.is_file():
        return SampleOrder(batches=[], digests={})
    try:
        return SampleOrder.model_validate(read_json(file))
    except ValueError as error:
        raise KcottonError(f"{file} is damaged: {error!s:.300}") from None


def read_rows(table: Path, schema: LabelSchema) -> list[LabelledRow]:
    """Return every row, with a `digest` only if `kcotton review` wrote the table."""
    if not table.is_file():
        raise KcottonError(f"{table} does not exist, or is not a file.")
    settings, sheets = Data(group_column="none"), []
    for sheet in read_sheets(table, None):
        sheets.append(sheet)
        # A `grade` column is read even if none of its cells is valid, so that they are reported.
        has_grade = schema.grades and any("grade" in row.cells for row in sheet.rows[:1])
        settings = settings.model_copy(update={"grade_column": "grade" if has_grade else None})
        if columns := find_columns(sheet, settings, table.name, LabelHints(schema)):
            break
    else:
        raise create_missing_columns_error(sheets, settings, table.name)
    rows = []
    for row in columns.rows:
        names = columns.get_class_names(row)
        if schema.kind == "multi_label" and columns.is_all_zero(row):
            names = [schema.healthy_name]
        labels = tuple(label for name in names for label in parse_labels(name))
        grade = "" if columns.grade is None else row.cells[columns.grade]
        grade = "" if is_missing(grade) else grade
        headings = [*columns.headings, *[""] * (len(row.cells) - len(columns.headings))]
        cells: dict[str, str] = {}
        for number, (heading, cell) in enumerate(zip(headings, row.cells, strict=True), 1):
            if heading or cell:
                cells[heading if heading and heading not in cells else f"column {number}"] = cell
        digest = "" if columns.digest is None else row.cells[columns.digest]
        rows.append(LabelledRow(row.line, row.cells[columns.path], labels, grade, digest, cells))
    return rows


def identify_photos(
    rows: Sequence[LabelledRow], directory: Path, order: SampleOrder, plants: Sequence[Plant]
) -> list[LabelledRow]:
    """Fill in each row's `digest`. Relative paths start from `directory` or the survey's source."""
    digests_by_suffix = defaultdict(set)
    for plant in plants:
        for leaf in plant.leaves:
            parts = PureWindowsPath(leaf.photo.path).parts
            for start in range(len(parts)):
                digests_by_suffix[parts[start:]].add(leaf.photo.digest)

    def find_digest(path: str) -> str:
        if path in order.digests:
            return order.digests[path]
        file = directory / path.replace("\\", "/")
        # Unlike pathlib's, this check returns False for a name that the OS rejects.
        if os.path.isfile(file):  # noqa: PTH113
            return compute_digest(read_bytes(file))
        parts = PureWindowsPath(path).parts
        # A sample of 0.3.0 has no stored order, so a moved photo is matched by path suffix.
        for start in range(1 if order.batches else len(parts)):
            if digests := digests_by_suffix.get(parts[start:]):
                return next(iter(digests)) if len(digests) == 1 else ""
        return ""

    return [row._replace(digest=row.digest or find_digest(row.path)) for row in rows]


def select_labelled_rows(
    rows: Sequence[LabelledRow], order: SampleOrder, plants: Sequence[Plant], table_name: str
) -> list[LabelledRow]:
    """Return the `rows` that have a label or a grade.

    Raises:
        KcottonError: If a labelled photo was never in the survey, or was selected by an
            ordinary review.
    """
    rows = [row for row in rows if row.labels or row.grade]
    survey_digests = set(order.digests.values()).union(*order.batches)
    if unmatched_rows := [row for row in rows if row.digest not in survey_digests]:
        raise KcottonError(
            f"{table_name}: {format_count(len(unmatched_rows), 'labelled row')} cannot be matched "
            "to a photo of this survey, "
            f"and omitting them would bias the sample: {format_rows(unmatched_rows)}. "
            "Correct their paths."
        )
    digests = {row.digest for row in rows}
    is_census = all(leaf.photo.digest in digests for plant in plants for leaf in plant.leaves)
    if not is_census and (non_random_rows := [row for row in rows if row.cells.get("guess")]):
        raise KcottonError(
            f"{table_name} is not a random sample: kcotton review selected the hardest photos for "
            f"{format_rows(non_random_rows)}. Label {SAMPLE_FILE} into a new table, with "
            "kcotton review --sample and --labels."
        )
    return rows


def build_sample(
    plants: Sequence[Plant],
    order: SampleOrder,
    previous_rows: Sequence[LabelledRow],
    schema: LabelSchema,
) -> list[Row]:
    """Return the rows of `sample.csv`, preserving the user-edited cells of `previous_rows`.

    Edited rows whose photo is no longer in `plants` are appended last.
    """
    generated_headings = {"path", *plants[0].design._fields}
    rows_by_digest = defaultdict(list)
    for row in previous_rows:
        if any(cell for heading, cell in row.cells.items() if heading not in generated_headings):
            rows_by_digest[row.digest].append(row)
    empty_cells = {} if schema.kind == "grade_only" else {"label": ""}
    empty_cells |= {"grade": ""} if schema.grades else {}
    rows: list[Row] = []
    for _, index in sort_plants(order, plants):
        plant = plants[index]
        for leaf in plant.leaves:
            generated_cells = {"path": str(leaf.photo.file.absolute()), **get_design_cells(plant)}
            matches = rows_by_digest[leaf.photo.digest]
            user_cells = matches.pop(0).cells if matches else {}
            rows.append({**generated_cells, **empty_cells, **user_cells} | generated_cells)
    return rows + [dict(row.cells) for matches in rows_by_digest.values() for row in matches]


def format_rows(rows: Sequence[LabelledRow]) -> str:
    return format_truncated_list([f"line {row.line} ({row.path})" for row in rows], 10)
