"""Groups photos by each label and each grade, for counts and stratified splits."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kcotton.datasets.label_schema import LabelSchema


class _Labeled(Protocol):
    @property
    def label(self) -> str: ...


@dataclass(frozen=True)
class Strata[Row]:
    """The rows of each class and each grade. A row can be in several strata."""

    classes: dict[str, list[Row]]
    healthy: list[Row]
    """In multi-label data, the rows that have no label."""
    grades: dict[str, list[Row]]
    """Every grade of the schema, from lowest to highest, even if it has no rows."""


def encode_strata(texts: Sequence[str], schema: LabelSchema) -> np.ndarray:
    """Return a boolean matrix with a row for each of `texts`.

    Its columns are the sorted classes, then the absence of any label, then the grades.
    """
    columns = {name: index for index, name in enumerate(schema.list_classes(texts))}
    membership = np.zeros((len(texts), len(columns) + 1 + len(schema.grades)), bool)
    for row, (labels, grade) in zip(membership, map(schema.parse_annotation, texts), strict=True):
        row[[columns[label] for label in labels]] = True
        row[len(columns)] = schema.kind == "multi_label" and not labels
        if grade is not None:
            row[len(columns) + 1 + schema.grades.index(grade)] = True
    return membership


def group_by_stratum[Row: _Labeled](rows: Iterable[Row], schema: LabelSchema) -> Strata[Row]:
    """Group `rows` by the parts of their `label`, which is a canonical text of `schema`."""
    parse_annotation = functools.cache(schema.parse_annotation)
    classes: dict[str, list[Row]] = defaultdict(list)
    grades: dict[str, list[Row]] = {name: [] for name in schema.grades}
    healthy = []
    for row in rows:
        labels, grade = parse_annotation(row.label)
        for label in labels:
            classes[label].append(row)
        if schema.kind == "multi_label" and not labels:
            healthy.append(row)
        if grade is not None:
            grades[grade].append(row)
    return Strata(dict(sorted(classes.items())), healthy, grades)
