"""Reads the labels and the grade of each row of a table."""

import re
from collections.abc import Mapping, Sequence

from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.grades import is_healthy_grade, normalize_grade, parse_grade_number
from kcotton.datasets.healthy import get_healthy_classes
from kcotton.datasets.label_schema import Annotation, LabelSchema, format_checked_annotation
from kcotton.datasets.tables.columns import FALSE_CELLS, TRUE_CELLS, Columns
from kcotton.datasets.tables.headings import GRADE_HEADINGS, match_headings
from kcotton.datasets.tables.labels import find_compound_labels, is_missing, parse_labels
from kcotton.datasets.tables.sheets import Row
from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError
from kcotton.utils.plurals import format_count
from kcotton.utils.terminal import format_truncated_list

_HEALTHY_NAME = LabelSchema().healthy_name


class AnnotationReader:
    """Converts the rows of one table's sheets to texts of a provisional `schema`.

    Args:
        name: The table's name in messages.
        known_grades: Grades that are never missing values, such as the `-` of `-`, `+` and `++`.
    """

    def __init__(self, name: str, known_grades: Sequence[str]) -> None:
        self._name, self._known_grades = name, known_grades
        self.schema = LabelSchema()

    def read_texts(self, columns: Columns, location: str, notes: list[str]) -> dict[int, str]:
        """Return the text of each annotated row by line, and append the decisions to `notes`."""
        labels = {row.line: self._read_labels(row, columns) for row in columns.rows}
        grades = {row.line: self._read_grade(row, columns) for row in columns.rows}
        # Labels from a review are as the model names them, even if they appear compound.
        if len(columns.labels) == 1 and columns.digest is None:
            self._check_no_compound_labels(labels, columns.separator)
        is_multi_label = bool(columns.labels) and (
            bool(columns.separator) or any(len(names) > 1 for names in labels.values())
        )
        if columns.labels:
            notes += _label_healthy_rows(labels, grades, columns, location, is_multi_label)
        if is_multi_label:
            notes += _clear_incomplete_rows(labels, columns, location)
        if columns.grade is None and columns.digest is None:
            notes += _suggest_grade_column(columns)
        schema = LabelSchema(
            kind="multi_label" if is_multi_label else "single_label",
            grades=tuple(filter(None, set(grades.values()))),
        )
        self.schema = merge_provisional_schemas(self.schema, schema)
        annotations = {
            line: Annotation(tuple(names), grades[line])
            for line, names in labels.items()
            if names or (grades[line] and not columns.labels)
        }
        texts = {
            # Only its own grade can occur in a text, and a column may hold thousands of values.
            annotation: format_checked_annotation(
                LabelSchema(kind=schema.kind, grades=tuple(filter(None, [annotation.grade]))),
                annotation,
            )
            for annotation in dict.fromkeys(annotations.values())
        }
        return {line: texts[annotation] for line, annotation in annotations.items()}

    def _read_labels(self, row: Row, columns: Columns) -> list[str]:
        if len(columns.labels) == 1:
            names = parse_labels(row.cells[columns.labels[0]], columns.separator)
            return list({normalize_name(name): name for name in names}.values())
        for index in columns.labels:
            cell = row.cells[index]
            if cell.lower() not in TRUE_CELLS | FALSE_CELLS and not is_missing(cell):
                raise KcottonError(
                    f"{self._name}, line {row.line}: {columns.headings[index]!r} is {cell!r}, but "
                    "each of several columns in data.label_column must hold 0 or 1. Name a column "
                    "of grades in data.grade_column."
                )
        return [name for name in columns.get_class_names(row) if not is_missing(name)]

    def _read_grade(self, row: Row, columns: Columns) -> str | None:
        cell = "" if columns.grade is None else row.cells[columns.grade]
        if is_missing(cell) and cell not in self._known_grades:
            return None
        return cell if parse_grade_number(cell) is None else normalize_grade(cell)

    def _check_no_compound_labels(
        self, labels: Mapping[int, list[str]], separator: str | None
    ) -> None:
        compounds = find_compound_labels({name for names in labels.values() for name in names})
        lines = [line for line, names in labels.items() if compounds.intersection(names)]
        if not lines:
            return
        example = next(name for name in labels[lines[0]] if name in compounds)
        likely_separator = next(iter(re.findall(r"[;|+&,/]", example)), " ")
        remedy = (
            f"Separate them with {separator!r}, which is data.label_separator"
            if separator
            else "If a photo can have several labels, add "
            + format_setting("data.label_separator", likely_separator)
        )
        raise KcottonError(
            f"{self._name}: {format_count(len(lines), 'row names', 'rows name')} "
            f"several classes, such as {example!r} "
            f"(line {format_truncated_list(list(map(str, lines)))}). {remedy}. If the mixture is "
            "one class, give it a name of its own, such as `mixed`."
        )


def merge_provisional_schemas(first: LabelSchema, second: LabelSchema) -> LabelSchema:
    """Return a schema that parses the texts of both. Its grades are not in their order yet."""
    return LabelSchema(
        kind="multi_label" if "multi_label" in (first.kind, second.kind) else "single_label",
        grades=tuple(sorted({*first.grades, *second.grades})),
    )


def _label_healthy_rows(
    labels: dict[int, list[str]],
    grades: Mapping[int, str | None],
    columns: Columns,
    location: str,
    is_multi_label: bool,
) -> list[str]:
    """Label the rows that state the absence of disease without naming it, and return notes."""
    empty_rows = [row for row in columns.rows if not labels[row.line]]
    class_names = {name for names in labels.values() for name in names}
    if len(columns.labels) > 1:
        class_names = {columns.headings[index] for index in columns.labels}
    healthy_names = get_healthy_classes(sorted(class_names))
    lines_by_reason = {
        "with 0 in every class column": [
            row.line for row in empty_rows if columns.is_all_zero(row) and not healthy_names
        ],
        "with an empty list": [
            row.line
            for row in empty_rows
            if is_multi_label and row.cells[columns.labels[0]] == "[]"
        ],
        "with no label and a healthy grade": [
            row.line for row in empty_rows if is_healthy_grade(grades[row.line] or "")
        ],
    }
    name, notes = next(iter(healthy_names), _HEALTHY_NAME), []
    for reason, candidate_lines in lines_by_reason.items():
        if lines := [line for line in candidate_lines if not labels[line]]:
            labels |= {line: [name] for line in lines}
            notes.append(
                f"Rows of {location} {reason} are the class {name!r}: {len(lines)}. "
                "To rename it, set data.aliases."
            )
    if is_multi_label and columns.digest is None and not all(labels.values()):
        value = "0 in each label's column" if len(columns.labels) > 1 else f"{name!r} in them"
        notes.append(
            f"Rows of {location} with no label are left out. If they are healthy, write "
            f"{f'1 under {name!r}' if healthy_names and len(columns.labels) > 1 else value}."
        )
    return notes


def _clear_incomplete_rows(
    labels: dict[int, list[str]], columns: Columns, location: str
) -> list[str]:
    """Remove the labels of rows in which a 0/1 cell, such as `NA`, says that one is unknown."""
    lines = [
        row.line
        for row in columns.rows
        if labels[row.line]
        and len(columns.labels) > 1
        and any(
            row.cells[index].strip("-") and is_missing(row.cells[index]) for index in columns.labels
        )
    ]
    labels |= {line: [] for line in lines}
    line_list = format_truncated_list(list(map(str, lines)))
    note = f"Rows of {location} in which a label is unknown are left out: line {line_list}."
    return [note] if lines else []


def _suggest_grade_column(columns: Columns) -> list[str]:
    headings = [columns.headings[index] for index in columns.unused]
    return [
        f"To learn the grades in {headings[index]!r} too, add "
        f"{format_setting('data.grade_column', headings[index])}."
        for index in match_headings(headings, GRADE_HEADINGS[:-1])[:1]
    ]
