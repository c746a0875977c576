"""Converts the cells of a `--checked` table to annotations in the model's label schema."""

import re
from collections.abc import Callable, Mapping, Sequence

from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.healthy import is_healthy_name
from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.surveying.grades import get_healthy_grade, match_grade
from kcotton.surveying.records import NO_CLASS
from kcotton.surveying.sample_table import LabelledRow, format_rows
from kcotton.utils.errors import KcottonError


def parse_annotations(
    rows: Sequence[LabelledRow],
    schema: LabelSchema,
    classes: Sequence[str],
    healthy: Sequence[str],
    aliases: Sequence[str],
    map_labels: Callable[[set[str]], Mapping[str, str]],
    table_name: str,
) -> dict[str, Annotation]:
    """Return the annotation of each of the labelled `rows`, by digest.

    A healthy photo keeps its label, even in a multi-label schema, so `labels` is empty only if
    the table has grades alone.

    Args:
        rows: The rows that have a label or a grade.
        schema: The model's schema.
        classes: The model's classes.
        healthy: Its healthy labels.
        aliases: The labels that `--map` renames, which are never split.
        map_labels: Returns the class of each label.
        table_name: The table's name in messages.

    Raises:
        KcottonError: If a row is invalid, lacks a part that other rows have, or contradicts one.
    """

    def check_no_rows(invalid_rows: Sequence[LabelledRow], problem: str) -> None:
        if invalid_rows:
            raise KcottonError(f"{table_name}: {problem} {format_rows(invalid_rows)}.")

    rows = [_split_cells(row, schema, [*classes, *healthy, *aliases]) for row in rows]
    if schema.kind != "multi_label":
        check_no_rows([row for row in rows if len(row.labels) > 1], "expected one label in")
    check_no_rows(
        [row for row in rows if row.grade and match_grade(schema, row.grade) is None],
        f"expected one of the model's grades ({', '.join(schema.grades)}) in",
    )
    class_by_label = map_labels({label for row in rows for label in row.labels})

    def is_healthy(label: str) -> bool:
        return label in healthy or (label not in classes and is_healthy_name(label))

    has_grades = any(row.grade for row in rows)
    has_labels = any(label != NO_CLASS for row in rows for label in row.labels)
    annotations, unlabelled_rows, ungraded_rows, mixed_rows = [], [], [], []
    for row in rows:
        labels = sorted({class_by_label[label] for label in row.labels})
        grade = match_grade(schema, row.grade)
        if has_labels and not labels:
            labels = list(healthy[:1]) if grade == get_healthy_grade(schema) else []
            unlabelled_rows += [] if labels else [row]
        if len(labels) > 1 and any(map(is_healthy, labels)):
            mixed_rows.append(row)
        is_diseased = not all(is_healthy(label) or label == NO_CLASS for label in labels)
        if has_grades and grade is None and is_diseased:
            ungraded_rows.append(row)
        annotations.append(Annotation(tuple(labels), grade))
    check_no_rows(mixed_rows, "a photo is both healthy and diseased in")
    check_no_rows(unlabelled_rows, "the sample would be biased without the label of")
    check_no_rows(ungraded_rows, "the sample would be biased without the grade of")

    pairs = list(zip(rows, annotations, strict=True))
    by_digest = {row.digest: annotation for row, annotation in pairs}
    check_no_rows(
        [row for row, annotation in pairs if annotation != by_digest[row.digest]],
        "a later row gives the same photo another label than",
    )
    return by_digest


def _split_cells(row: LabelledRow, schema: LabelSchema, known_labels: Sequence[str]) -> LabelledRow:
    """Return `row` with one name in each of `labels`, and only the parts that `schema` has."""
    labels, grade = list(row.labels), row.grade if schema.grades else ""
    if schema.kind == "grade_only":
        labels, grade = [], grade or "; ".join(labels)
    if normalize_name(grade) == NO_CLASS and match_grade(schema, grade) is None:
        labels, grade = labels or [NO_CLASS], ""
    if schema.kind == "multi_label":
        known_keys = set(map(normalize_name, known_labels))
        labels = [name for cell in labels for name in _split_labels(cell, known_keys)]
    labels = [NO_CLASS if normalize_name(label) == NO_CLASS else label for label in labels]
    return row._replace(labels=tuple(labels), grade=grade)


def _split_labels(cell: str, known_keys: set[str]) -> list[str]:
    """Split `cell` at punctuation, and at spaces if every word is in `known_keys`."""
    if normalize_name(cell) in known_keys:
        return [cell]
    for separator in (";", "[,|+]"):
        if len(parts := re.split(separator, cell)) > 1:
            return [name for part in parts for name in _split_labels(part.strip(), known_keys)]
    return cell.split() if known_keys.issuperset(map(normalize_name, cell.split())) else [cell]
