"""A model's label and grade outputs beside their ground truth, in one form for every schema."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.tasks.scores import Scores


@dataclass(frozen=True)
class Output:
    """The labels or the grades of some photos. Each array is `[photos, len(names)]`."""

    names: list[str]
    schema: LabelSchema
    """The schema of this output alone, so its kind is `grade_only` for grades."""
    probabilities: np.ndarray
    predicted_mask: np.ndarray
    true_mask: np.ndarray
    """A row of grades is all False if the photo has no grade."""

    def __getitem__(self, rows: np.ndarray) -> "Output":
        return replace(
            self,
            probabilities=self.probabilities[rows],
            predicted_mask=self.predicted_mask[rows],
            true_mask=self.true_mask[rows],
        )

    @property
    def is_multi_label(self) -> bool:
        return self.schema.kind == "multi_label"

    @property
    def has_target(self) -> np.ndarray:
        return np.asarray(self.true_mask.any(axis=1) | self.is_multi_label)

    @property
    def correct(self) -> np.ndarray:
        return np.asarray((self.predicted_mask == self.true_mask).all(axis=1))

    @property
    def true_indices(self) -> np.ndarray:
        return np.asarray(self.true_mask.argmax(axis=1))

    @property
    def predicted_indices(self) -> np.ndarray:
        return np.asarray(self.predicted_mask.argmax(axis=1))

    @property
    def distances(self) -> np.ndarray:
        """The number of steps between each predicted grade and the true one."""
        return np.asarray(np.abs(self.predicted_indices - self.true_indices))

    @property
    def confidence(self) -> np.ndarray:
        """The probability of each prediction. Several labels are taken as independent."""
        unselected = 1 - self.probabilities if self.is_multi_label else 1
        return np.asarray(np.where(self.predicted_mask, self.probabilities, unselected).prod(1))

    @property
    def true_texts(self) -> np.ndarray:
        return self._format_rows(self.true_mask)

    @property
    def predicted_texts(self) -> np.ndarray:
        return self._format_rows(self.predicted_mask)

    def _format_rows(self, mask: np.ndarray) -> np.ndarray:
        """Format each distinct row of `mask` once."""
        keys = np.packbits(mask, axis=1)
        keys = np.ascontiguousarray(keys).view(f"V{keys.shape[1]}").ravel()
        _, first_rows, indices = np.unique(keys, return_index=True, return_inverse=True)
        names = np.array(self.names)
        annotations = (Annotation(tuple(names[row].tolist())) for row in mask[first_rows])
        return np.array([self.schema.format_annotation(item) for item in annotations])[indices]


@dataclass(frozen=True)
class Outputs:
    primary: Output
    """What accuracy refers to: the labels or, for a model that has none, the grades."""
    grades: Output | None

    @classmethod
    def from_scores(cls, scores: Scores, labels: np.ndarray) -> "Outputs":
        """Pair `scores` with the ground truth `labels`, from `Task.encode_labels`."""
        task, schema, grades = scores.task, scores.task.schema, None
        if scores.grade_probabilities is not None:
            ranks = np.arange(len(schema.grades))
            grades = Output(
                list_grade_names(schema),
                schema.model_copy(update={"kind": "grade_only"}),
                scores.grade_probabilities,
                task.get_grade_indices(scores.predicted_labels)[:, None] == ranks,
                task.get_grade_indices(labels)[:, None] == ranks,
            )
            if schema.kind == "grade_only":
                return cls(grades, grades)
        primary = Output(
            task.classes,
            schema.model_copy(update={"grades": ()}),
            scores.probabilities,
            scores.label_mask,
            task.get_label_mask(labels),
        )
        return cls(primary, grades)

    @property
    def distinct(self) -> list[Output]:
        """The labels and then the grades, for those that the model has."""
        if self.grades is None or self.grades is self.primary:
            return [self.primary]
        return [self.primary, self.grades]

    def __getitem__(self, rows: np.ndarray) -> "Outputs":
        selected = [output[rows] for output in self.distinct]
        return Outputs(selected[0], selected[-1] if self.grades else None)


def list_grade_names(schema: LabelSchema) -> list[str]:
    """Return the canonical text of each grade alone, such as `grade 2`."""
    grade_schema = schema.model_copy(update={"kind": "grade_only"})
    return [grade_schema.format_annotation(Annotation(grade=grade)) for grade in schema.grades]


def create_mask(rows: Sequence[Sequence[str | None]], names: Sequence[str]) -> np.ndarray:
    """Return a boolean `[len(rows), len(names)]` array of the `names` that each row contains."""
    return np.array([[name in row for name in names] for row in rows], bool)
