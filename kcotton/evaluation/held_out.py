"""Predictions for photos that their model did not train on, with their true labels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kcotton.evaluation.outputs import Output, Outputs
from kcotton.evaluation.records import Mistake
from kcotton.model_selection.records import Audit
from kcotton.tasks.scores import Scores
from kcotton.training.records import HeldOutScores

# A label is flagged as likely wrong when another class is this likely. Tuned on cotton4.
_WRONG_LABEL_CONFIDENCE = 0.7


@dataclass(frozen=True)
class HeldOut:
    """Arrays in order of path. `AuditedPhoto` says what units, copies and folds are."""

    paths: np.ndarray
    scores: Scores
    labels: np.ndarray
    """From `Task.encode_labels`."""
    units: np.ndarray
    copies: np.ndarray
    folds: np.ndarray
    sources: np.ndarray
    digests: np.ndarray
    """Empty strings in format 1."""
    teacher_logits: np.ndarray | None

    @classmethod
    def from_scores(cls, held_out: HeldOutScores, audit: Audit) -> "HeldOut":
        task = held_out.scores.task
        order = np.argsort(held_out.paths)
        by_path = {row.path: row for row in audit.images}
        rows = [by_path[path] for path in held_out.paths[order]]
        return cls(
            paths=held_out.paths[order],
            scores=held_out.scores[order],
            labels=task.encode_labels(row.label for row in rows),
            units=np.array([row.unit for row in rows]),
            copies=np.array([row.copies for row in rows]),
            folds=np.array([row.fold for row in rows]),
            sources=np.array([row.source for row in rows]),
            digests=np.array([row.digest or "" for row in rows]),
            teacher_logits=None
            if held_out.teacher_logits is None
            else held_out.teacher_logits[order],
        )

    @cached_property
    def outputs(self) -> Outputs:
        return Outputs.from_scores(self.scores, self.labels)

    @cached_property
    def correct(self) -> np.ndarray:
        """Whether each file's labels are correct or, for a model of grades alone, its grade."""
        return self.outputs.primary.correct


def find_mistakes(held_out: HeldOut) -> list[Mistake]:
    """Return one file per distinct photo with a wrong prediction, by descending confidence.

    A prediction is wrong if its labels are, or if its grade is more than one step from the truth.
    """
    primary, grades = held_out.outputs.primary, held_out.outputs.grades
    is_confident = held_out.scores.sure
    has_wrong_labels = ~primary.correct & (primary is not grades)
    is_wrong, confidence = has_wrong_labels, primary.confidence
    if grades:
        is_wrong = has_wrong_labels | (grades.has_target & (grades.distances > 1))
        confidence = np.where(has_wrong_labels, confidence, grades.confidence)
    true_texts = held_out.scores.task.decode_labels(held_out.labels)
    mistakes: dict[int, Mistake] = {}
    for row in np.argsort(-confidence, kind="stable"):
        if not is_wrong[row] or held_out.copies[row] in mistakes:
            continue
        copies = held_out.copies == held_out.copies[row]
        output = grades if grades and not has_wrong_labels[row] else primary
        is_consistent = (
            _compute_mean_confidence(output, copies, row) >= _WRONG_LABEL_CONFIDENCE
            and is_wrong[copies].all()
        )
        mistakes[held_out.copies[row]] = Mistake(
            path=str(held_out.paths[row]),
            label=true_texts[row],
            predicted=held_out.scores.predicted_texts[row],
            confidence=confidence[row],
            files=copies.sum(),
            wrong_files=is_wrong[copies].sum(),
            likely_wrong_label=is_consistent
            and is_confident[row]
            and is_confident[copies].mean() >= 0.5,
            declined=not is_confident[row],
        )
    return list(mistakes.values())


def _compute_mean_confidence(output: Output, rows: np.ndarray, row: int) -> float:
    """Return the mean probability that the files in `rows` give to the prediction of `row`."""
    selected = replace(output[rows], predicted_mask=output.predicted_mask[row])
    return float(selected.confidence.mean())
