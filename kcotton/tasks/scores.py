"""Decodes the outputs of a saved or exported model. This is the only Python decoder.

The scores are the class probabilities, the grade probabilities if there are grades, and `not_sure`.
That is 0 when the model is sure, and otherwise large enough to be the top score, with a value that
tells the reason. The probabilities are multiplied by `1 - not_sure`, so the N + 1 scores of N
exclusive classes sum to 1.

A model that measures severity has two more outputs. `severity` is lesion over leaf or, below 0, the
reason code for a missing value. `regions` has each pixel's probabilities of being ground, leaf and
lesion.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kcotton.tasks.ordinal import get_grade_values
from kcotton.tasks.single_label import SINGLE_LABEL
from kcotton.tasks.task import Task

SURE, AMBIGUOUS, MAYBE_DAMAGED, UNFAMILIAR, TOO_FAR = 0.0, 0.7, 0.8, 0.9, 0.95
# Users' logs and tables store these strings, so they must not change.
REASONS = {
    AMBIGUOUS: "it fits more than one class",
    MAYBE_DAMAGED: "it is most like a healthy leaf, but may be damaged",
    UNFAMILIAR: "it is unlike the training photos",
    TOO_FAR: "it was taken from too far away",
}
ADVICE = {
    AMBIGUOUS: "Photograph the leaf that shows the signs most clearly.",
    MAYBE_DAMAGED: "Photograph more leaves, and ask an expert if they look damaged too.",
    UNFAMILIAR: "Photograph one leaf of the model's crop, sharp and in even light.",
    TOO_FAR: "Come closer, so that one leaf fills the picture.",
}
NO_LEAF, NOT_MEASURED = -1.0, -2.0
SEVERITY_REASONS = {NO_LEAF: "no leaf was found", NOT_MEASURED: REASONS[UNFAMILIAR]}


@dataclass(frozen=True)
class Scores:
    """A model's output for some photos. Index it like an array to select photos."""

    values: np.ndarray
    """`[photos, classes + grades + 1]`, the model's raw output."""
    severity: np.ndarray | None = None
    """`[photos, 1]`."""
    regions: np.ndarray | None = None
    """`[photos, rows, columns, 3]`."""
    task: Task = field(default=SINGLE_LABEL, kw_only=True)

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def concatenate(cls, parts: Sequence["Scores"]) -> "Scores":
        outputs = zip(*(part.outputs for part in parts), strict=True)
        return cls(*map(np.concatenate, outputs), task=parts[0].task)

    def __getitem__(self, rows: np.ndarray | slice) -> "Scores":
        return Scores(*(output[rows] for output in self.outputs), task=self.task)

    def split_rows(self) -> list["Scores"]:
        return [self[row : row + 1] for row in range(len(self))]

    @property
    def outputs(self) -> list[np.ndarray]:
        outputs = self.values, self.severity, self.regions
        return [output for output in outputs if output is not None]

    def get_severity(self, row: int) -> tuple[float | None, str | None]:
        """Return `(severity, None)` for `row`, or `(None, reason)` if it has no severity."""
        if self.severity is None:
            return None, None
        value = float(self.severity[row, 0])
        if value >= 0:
            return value, None
        if round(value) == NOT_MEASURED and self._levels[row] == TOO_FAR:
            return None, REASONS[TOO_FAR]
        return None, SEVERITY_REASONS[round(value)]

    @cached_property
    def all_probabilities(self) -> np.ndarray:
        """The class and then the grade probabilities, which the task's methods take."""
        values = self.values.astype("float64")
        return self.task.decode_probabilities(values[:, :-1], 1 - values[:, -1:])

    @property
    def probabilities(self) -> np.ndarray:
        """The class probabilities, `[photos, classes]`, rescaled without `not_sure`."""
        return self.all_probabilities[:, : -len(self.task.schema.grades) or None]

    @property
    def grade_probabilities(self) -> np.ndarray | None:
        """`[photos, grades]`, or None if the model gives no grades."""
        grade_count = len(self.task.schema.grades)
        return self.all_probabilities[:, -grade_count:] if grade_count else None

    @cached_property
    def predicted_labels(self) -> np.ndarray:
        """The predictions in the form of `Task.encode_labels`, ignoring abstention."""
        return self.task.predict_labels(self.all_probabilities)

    @cached_property
    def predicted_texts(self) -> list[str]:
        """The canonical text of each prediction, ignoring abstention."""
        return self.task.decode_labels(self.predicted_labels)

    @cached_property
    def label_mask(self) -> np.ndarray:
        """Whether each class is predicted, `[photos, classes]`, ignoring abstention."""
        if self.task.schema.is_plain:
            return np.asarray(self.top_class[:, None] == np.arange(self.probabilities.shape[1]))
        return self.task.get_label_mask(self.predicted_labels)

    @property
    def grade_indices(self) -> np.ndarray | None:
        """Each predicted grade's index into `task.schema.grades`, or None if there are none."""
        if not self.task.schema.grades:
            return None
        return self.task.get_grade_indices(self.predicted_labels)

    @cached_property
    def expected_grades(self) -> np.ndarray | None:
        """The mean of each grade distribution, on the scale of `get_grade_values`, or None."""
        if self.grade_probabilities is None:
            return None
        return np.asarray(self.grade_probabilities @ get_grade_values(self.task.schema))

    @cached_property
    def confidences(self) -> np.ndarray:
        """The probability of each prediction, as its task defines it."""
        return self.task.compute_confidence(self.all_probabilities)

    @cached_property
    def top_class(self) -> np.ndarray:
        """The index of each photo's most probable class, ignoring abstention."""
        return np.asarray(self.probabilities.argmax(axis=1))

    def is_correct(self, labels: np.ndarray) -> np.ndarray:
        """Return whether each prediction matches `labels`, ignoring abstention."""
        return self.task.is_correct(self.all_probabilities, labels)

    @cached_property
    def reasons(self) -> list[str | None]:
        """The abstention reason of each photo, or None where the model does not abstain."""
        return [REASONS.get(level) for level in self._levels.tolist()]

    @property
    def sure(self) -> np.ndarray:
        """A boolean mask of the photos on which the model does not abstain."""
        return np.asarray(self._levels == SURE)

    @property
    def answers(self) -> np.ndarray:
        """The top class's index for each photo, or -1 where the model abstains."""
        return np.where(self.sure, self.top_class, -1)

    @cached_property
    def _levels(self) -> np.ndarray:
        """The level nearest to each `not_sure` score, since 16-bit files round it."""
        levels = np.array([SURE, *REASONS])
        return np.asarray(levels[np.abs(self.values[:, -1:] - levels).argmin(axis=1)])
