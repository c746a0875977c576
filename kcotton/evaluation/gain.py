"""Compares a model before and after teaching, on photos that neither trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kcotton.datasets.label_schema import Annotation
from kcotton.evaluation.held_out import HeldOut
from kcotton.evaluation.outputs import Output, create_mask
from kcotton.evaluation.records import Outcome, PairedOutcomes, Teaching
from kcotton.evaluation.statistics import compute_paired_p_value
from kcotton.model_selection.split_table import compute_inverse_frequency_weights
from kcotton.tasks.factory import create_task
from kcotton.tasks.scores import Scores


class Answer(NamedTuple):
    text: str
    """The canonical text of the prediction, ignoring abstention."""
    sure: bool


@dataclass(frozen=True)
class Baseline:
    """The parent run's classes, and its predictions by path."""

    classes: list[str]
    held_out_answers: Mapping[str, Answer]
    """Its own held-out predictions."""
    new_photo_answers: Mapping[str, Answer]
    corrected: int


def get_answers_by_path(paths: list[str], scores: Scores, classes: list[str]) -> dict[str, Answer]:
    """Return the predictions in `scores`, of a model with `classes`, by path."""
    texts = create_task(scores.task.schema, classes).decode_labels(scores.predicted_labels)
    return dict(zip(paths, map(Answer, texts, scores.sure.tolist()), strict=True))


def measure_gain(baseline: Baseline, held_out: HeldOut) -> Teaching:
    """Compare the new run's `held_out` predictions with the parent's in `baseline`."""
    classes = held_out.scores.task.classes
    is_new = np.isin(held_out.paths, list(baseline.new_photo_answers))
    # The old model may have trained on a copy of a new photo, or on another shot of its plant.
    is_unseen = is_new & ~np.isin(held_out.units, held_out.units[~is_new])
    is_old = np.isin(held_out.paths, list(baseline.held_out_answers))
    return Teaching(
        added=len(baseline.new_photo_answers),
        corrected=baseline.corrected,
        new_classes=[name for name in classes if name not in baseline.classes],
        removed_classes=[name for name in baseline.classes if name not in classes],
        new_photos=_compare_outcomes(baseline.new_photo_answers, held_out, is_unseen),
        old_photos=_compare_outcomes(baseline.held_out_answers, held_out, is_old),
    )


def _compare_outcomes(
    before: Mapping[str, Answer], held_out: HeldOut, rows: np.ndarray
) -> PairedOutcomes | None:
    """Return both models' metrics on the boolean mask `rows`, or None if it is all False."""
    if not rows.any():
        return None
    weights, units = compute_inverse_frequency_weights(held_out.copies[rows]), held_out.units[rows]
    old_answers = [before[path] for path in held_out.paths[rows].tolist()]
    new = held_out.outputs[rows]
    annotations = [held_out.scores.task.schema.parse_annotation(item.text) for item in old_answers]
    old_primary = _replace_predictions(new.primary, annotations)
    outcomes = [
        _compute_outcome(old_primary, np.array([item.sure for item in old_answers]), weights),
        _compute_outcome(new.primary, held_out.scores.sure[rows], weights),
    ]
    grade_test = {}
    if new.grades and new.grades.has_target.any():
        grade_weights = weights * new.grades.has_target
        old_errors = _replace_predictions(new.grades, annotations).distances
        new_errors = new.grades.distances
        for outcome, errors in zip(outcomes, (old_errors, new_errors), strict=True):
            outcome["mean_error"] = np.average(errors, weights=grade_weights)
        grade_test["grade_p_value"] = compute_paired_p_value(
            new_errors, old_errors, grade_weights, units
        )
    return PairedOutcomes(
        distinct_photos=len(np.unique(held_out.copies[rows])),
        before=Outcome(**outcomes[0]),
        after=Outcome(**outcomes[1]),
        p_value=compute_paired_p_value(new.primary.correct, old_primary.correct, weights, units),
        **grade_test,
    )


def _replace_predictions(output: Output, annotations: list[Annotation]) -> Output:
    """Return `output` with the predictions in `annotations`, and its own ground truth."""
    if output.schema.kind == "grade_only":
        mask = create_mask([(item.grade,) for item in annotations], output.schema.grades)
    else:
        mask = create_mask([item.labels for item in annotations], output.names)
    return replace(output, predicted_mask=mask)


def _compute_outcome(
    output: Output, is_confident: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """Return the fields of an `Outcome`. Classes with no photo are left out of the means."""
    is_present = output.true_mask.any(axis=0)
    true_mask, predicted_mask = (
        output.true_mask[:, is_present],
        output.predicted_mask[:, is_present],
    )
    true_positives, true_counts = weights @ (true_mask & predicted_mask), weights @ true_mask
    accuracy = np.average(output.correct, weights=weights)
    outcome = {
        "photo_accuracy": accuracy,
        # Only healthy photos of multi-label data have no class, and their recall is the accuracy.
        "mean_recall": np.mean(true_positives / true_counts) if is_present.any() else accuracy,
        "coverage": np.average(is_confident, weights=weights),
    }
    if output.is_multi_label and is_present.any():
        outcome["macro_f1"] = np.mean(2 * true_positives / (true_counts + weights @ predicted_mask))
    return outcome
