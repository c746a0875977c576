"""The prediction for one photo or plant, and a list of them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

from kcotton.datasets.label_schema import GRADE_PREFIX, Annotation, LabelSchema
from kcotton.tasks.ordinal import get_grade_values, has_healthy_grade
from kcotton.tasks.scores import ADVICE, REASONS, Scores
from kcotton.utils.spreadsheets import append_class_columns

if TYPE_CHECKING:
    import pandas as pd

# Reasons that do not come from the model's scores.
UNDECIDED = "the photos do not agree"
REJECTED_BY_OFFICER = "the officer says that it is something else"
_ADVICE_BY_REASON = {REASONS[level]: advice for level, advice in ADVICE.items()} | {
    UNDECIDED: "Photograph more leaves of this plant, and ask an expert if that does not settle it."
}
_SEVERITY_COLUMNS = ("severity", "severity_reason")
_GRADE_COLUMNS = ("grade", "expected_grade")
PLAIN_SCHEMA = LabelSchema()


@dataclass(frozen=True)
class Prediction:
    """The diagnosis of one photo.

    Attributes:
        path: The file, or `<photo N>` for a photo that was passed in memory.
        label: The class or, for several labels, a text such as `miner; rust` or `healthy`. A model
            that only grades gives `grade 2`. None when the model is not sure, or the photo cannot
            be read.
        labels: The diseases, as a list. It is empty for a healthy leaf and for a model that only
            grades, and None when `label` is.
        probabilities: Each class's probability. Empty when the photo cannot be read.
        reason: Why there is no label.
        severity: The share of the leaf that is lesion, if the model measures that.
        severity_reason: Why such a model gives no number.
        grade: The grade, if the model grades and is sure: a number, or a name if grades are named.
        expected_grade: The mean of the grades, weighted by their probabilities. Named grades count
            from 0.
        grade_probabilities: Each grade's probability.
    """

    path: str
    label: str | None
    probabilities: dict[str, float]
    reason: str | None = None
    severity: float | None = None
    severity_reason: str | None = None
    grade_name: str | None = None
    expected_grade: float | None = None
    grade_probabilities: dict[str, float] = field(default_factory=dict)
    top_annotation: Annotation = field(default=Annotation(), repr=False, compare=False)
    """The model's labels and grade, ignoring abstention."""
    schema: LabelSchema = field(default=PLAIN_SCHEMA, repr=False, compare=False)
    healthy: Sequence[str] = field(default=(), repr=False, compare=False)
    """The model's classes that are not diseases."""

    @property
    def is_readable(self) -> bool:
        return bool(self.probabilities or self.grade_probabilities)

    @property
    def annotation(self) -> Annotation | None:
        """The labels and the grade, or None if `label` is None."""
        if not self.label:
            return None
        return Annotation(self.schema.parse_annotation(self.label).labels, self.grade_name)

    @property
    def labels(self) -> list[str] | None:
        if self.annotation is None:
            return None
        return [name for name in self.annotation.labels if name not in self.healthy]

    @property
    def is_healthy(self) -> bool:
        return self.label in list_healthy_labels(self.schema, self.healthy)

    @property
    def grade(self) -> int | float | str | None:
        if self.grade_name is None or not has_numeric_grades(self.schema):
            return self.grade_name
        value = float(self.grade_name)
        return int(value) if value.is_integer() else value

    @property
    def advice(self) -> str | None:
        """What to do to get an answer, if the model is not sure."""
        return _ADVICE_BY_REASON.get(self.reason or "")

    @property
    def verdict(self) -> str:
        """The diagnosis in words, with any advice."""
        if not self.is_readable:
            return str(self.reason)
        text = self._format_answer() or f"not sure, because {self.reason}"
        if self.severity is not None:
            text += f"; lesions cover {self.severity:.1%} of the leaf"
        elif self.severity_reason:
            text += f"; no severity, because {self.severity_reason}"
        return f"{text}. {self.advice}" if self.advice else text

    def _format_answer(self) -> str | None:
        if self.annotation is None:
            return None
        parts = [f"{name} ({self.probabilities[name]:.0%})" for name in self.annotation.labels]
        if self.schema.kind == "multi_label" and not parts:
            parts = [self.schema.healthy_name]
        if self.grade_name is not None:
            parts.append(GRADE_PREFIX + self.grade_name)
            if has_numeric_grades(self.schema):
                parts[-1] += f" (expected {self.expected_grade:.1f})"
        return "; ".join(parts)

    def with_annotation(self, annotation: Annotation) -> "Prediction":
        """Return a copy that does not abstain, with the labels and the grade of `annotation`."""
        expected_grade = None
        if annotation.grade is not None:
            expected_grade = float(
                get_grade_values(self.schema)[self.schema.grades.index(annotation.grade)]
            )
        return replace(
            self,
            label=format_label(self.schema, annotation),
            reason=None,
            grade_name=annotation.grade,
            expected_grade=expected_grade,
        )

    def as_dict(self, with_severity: bool) -> dict[str, Any]:
        """Return the JSON-serializable fields, with those of severity only if `with_severity`."""
        names = ["path", "label", "labels", "probabilities", "reason"]
        names += [*_GRADE_COLUMNS, "grade_probabilities"] if self.schema.grades else []
        names += _SEVERITY_COLUMNS if with_severity else []
        return {name: getattr(self, name) for name in (*names, "advice")}

    @classmethod
    def from_read_error(
        cls, path: str, reason: str, schema: LabelSchema = PLAIN_SCHEMA
    ) -> "Prediction":
        return cls(path, None, {}, f"cannot be read: {reason}", schema=schema)

    @classmethod
    def from_scores(
        cls, path: str, scores: Scores, classes: Sequence[str], healthy: Sequence[str] = ()
    ) -> "Prediction":
        """Create the prediction for `path` from a single row of `scores`."""
        schema, is_sure = scores.task.schema, bool(scores.sure[0])
        grade_name, expected_grade, grade_probabilities = None, None, {}
        if scores.grade_probabilities is not None:
            assert scores.grade_indices is not None
            assert scores.expected_grades is not None
            grade_name = schema.grades[scores.grade_indices[0]]
            expected_grade = float(scores.expected_grades[0])
            grade_probabilities = dict(
                zip(schema.grades, scores.grade_probabilities[0].tolist(), strict=True)
            )
        annotation = Annotation(tuple(compress(classes, scores.label_mask[0])), grade_name)
        return cls(
            path,
            format_label(schema, annotation) if is_sure else None,
            dict(zip(classes, scores.probabilities[0].tolist(), strict=True)),
            scores.reasons[0],
            *scores.get_severity(0),
            grade_name=grade_name if is_sure else None,
            expected_grade=expected_grade if is_sure else None,
            grade_probabilities=grade_probabilities,
            top_annotation=annotation,
            schema=schema,
            healthy=healthy,
        )


def has_numeric_grades(schema: LabelSchema) -> bool:
    try:
        return all(math.isfinite(float(name)) for name in schema.grades)
    except ValueError:
        return False


def format_label(schema: LabelSchema, annotation: Annotation) -> str:
    """Return the `Prediction.label` of `annotation`: its labels, or the grade if grade-only."""
    is_grade_only = schema.kind == "grade_only"
    return schema.format_annotation(annotation if is_grade_only else Annotation(annotation.labels))


def list_healthy_labels(schema: LabelSchema, healthy: Sequence[str]) -> list[str]:
    """Return the values of `Prediction.label` that are healthy, given the `healthy` classes."""
    if schema.kind == "multi_label":
        return [schema.healthy_name]
    if schema.kind == "grade_only":
        return [GRADE_PREFIX + schema.grades[0]] if has_healthy_grade(schema) else []
    return list(healthy)


@dataclass(frozen=True)
class PredictionColumns:
    """The columns of a table of one model's predictions."""

    classes: Sequence[str]
    schema: LabelSchema
    with_severity: bool

    @property
    def headings(self) -> list[str]:
        grades = [GRADE_PREFIX + name for name in self.schema.grades]
        return append_class_columns(self._attribute_names, [*self.classes, *grades])

    def create_row(self, prediction: Prediction) -> list[Any]:
        """Return the cells of `prediction` under `headings`. A missing value is None."""
        return [
            *(getattr(prediction, name) for name in self._attribute_names),
            *map(prediction.probabilities.get, self.classes),
            *map(prediction.grade_probabilities.get, self.schema.grades),
        ]

    @property
    def _attribute_names(self) -> list[str]:
        grade_names = _GRADE_COLUMNS if self.schema.grades else ()
        severity_names = _SEVERITY_COLUMNS if self.with_severity else ()
        return ["path", "label", "reason", *grade_names, *severity_names]


class Predictions(list[Prediction]):
    """A list of `Prediction`, one for each photo, in the order given."""

    def __init__(
        self,
        predictions: Iterable[Prediction],
        classes: Sequence[str],
        with_severity: bool = False,
        schema: LabelSchema = PLAIN_SCHEMA,
    ) -> None:
        super().__init__(predictions)
        self.classes = list(classes)
        self._columns = PredictionColumns(self.classes, schema, with_severity)

    def to_pandas(self) -> "pd.DataFrame":
        """A table with `path`, `label`, `reason`, and a column of probabilities for each class.

        A model that grades adds `grade`, `expected_grade` and each grade's probability.

        Example:
            >>> kcotton.predict("runs/mine", "leaves").to_pandas()["label"].value_counts()
        """
        import pandas as pd

        headings = self._columns.headings
        table = pd.DataFrame(map(self._columns.create_row, self), columns=headings)
        probability_count = len(self.classes) + len(self._columns.schema.grades)
        return table.astype(dict.fromkeys(headings[len(headings) - probability_count :], float))
