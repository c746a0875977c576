"""Computes the metrics of a set of predictions, with intervals that resample groups, not files."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from kcotton.evaluation.outputs import Output, Outputs
from kcotton.evaluation.records import (
    Bounds,
    ClassMetrics,
    GradeMetrics,
    Metrics,
    PhotoClassMetrics,
)
from kcotton.evaluation.statistics import compute_proportion_interval, draw_bootstrap_weights
from kcotton.model_selection.split_table import compute_inverse_frequency_weights
from kcotton.recipe.schema import Evaluate
from kcotton.tasks.factory import create_task
from kcotton.tasks.scores import REASONS, Scores
from kcotton.tasks.task import MetricArrays

_CALIBRATION_BINS = 10
_GRADE_PREFIX = "grade."


def compute_metrics(
    scores: Scores,
    labels: np.ndarray,
    copies: np.ndarray,
    units: np.ndarray,
    classes: list[str],
    settings: Evaluate = Evaluate(),
) -> Metrics:
    """Compute the overall and per-class metrics of `scores` against `labels`.

    Args:
        scores: The model's output for each file.
        labels: Each file's ground truth, from `Task.encode_labels`.
        copies: A number shared by the files of one distinct photo.
        units: A number shared by the files that intervals resample together.
        classes: The model's classes.
        settings: Which kind of interval, and how many resamples.
    """
    task = create_task(scores.task.schema, classes, scores.task.thresholds)
    scores = replace(scores, task=task)
    outputs, is_confident = Outputs.from_scores(scores, labels), scores.sure
    primary, correct = outputs.primary, outputs.primary.correct
    file_weights, photo_weights = np.ones(len(labels)), compute_inverse_frequency_weights(copies)
    by_file, by_photo = (
        task.compute_metrics(scores.all_probabilities, labels, weights[None])
        for weights in (file_weights, photo_weights)
    )
    file_intervals = photo_intervals = _compute_intervals(
        scores, labels, file_weights, units, settings
    )
    if (photo_weights != 1).any():
        photo_intervals = _compute_intervals(scores, labels, photo_weights, units, settings)
    intervals = {"photo_accuracy": photo_intervals["accuracy"]}
    text_indices = np.unique(primary.true_texts, return_inverse=True)[1]
    fields = {
        name: _replace_nan_with_none(values[0]) for name, values in by_file.overall.items()
    } | {
        "images": len(labels),
        "groups": len(np.unique(units)),
        "distinct_photos": len(np.unique(copies)),
        "photo_accuracy": np.average(correct, weights=photo_weights),
        "majority_accuracy": np.bincount(text_indices, photo_weights).max() / photo_weights.sum(),
        "group_accuracy": np.average(correct, weights=compute_inverse_frequency_weights(units)),
        "calibration_error": compute_calibration_error(primary.confidence, correct),
        "coverage": is_confident.mean(),
        "declined_photos": sum_weights_by_reason(scores, photo_weights),
        "accuracy_when_sure": correct[is_confident].mean() if is_confident.any() else None,
        "photo_coverage": np.average(is_confident, weights=photo_weights),
        "photo_accuracy_when_sure": compute_masked_mean(correct, is_confident, photo_weights),
        "per_class": _compute_class_metrics(scores, primary, by_file, copies, units),
    }
    if primary.is_multi_label:
        prevalences = np.average(primary.true_mask, axis=0, weights=photo_weights)
        baselines = [2 * share / (1 + share) for share in prevalences if share]
        fields["baseline_macro_f1"] = np.mean(baselines) if baselines else None
        fields["photo_macro_f1"] = _replace_nan_with_none(by_photo.overall["macro_f1"][0])
        intervals["photo_macro_f1"] = photo_intervals["macro_f1"]
    else:
        fields["confusion"] = by_file.confusion[0].round().astype(int).tolist()
        fields["photo_confusion"] = by_photo.confusion[0].tolist()
    if outputs.grades and outputs.grades.has_target.any():
        fields["grade"] = _summarize_grades(by_file, file_intervals)
        fields["photo_grade"] = _summarize_grades(by_photo, photo_intervals)
    fields["intervals"] = intervals | {
        name: bounds
        for name, bounds in file_intervals.items()
        if not name.startswith(_GRADE_PREFIX)
    }
    return Metrics.model_validate(fields)


def _compute_class_metrics(
    scores: Scores, output: Output, metrics: MetricArrays, copies: np.ndarray, units: np.ndarray
) -> dict[str, ClassMetrics]:
    """Return the metrics of each of `output.names` that at least one file has."""
    per_class = {}
    for index in np.flatnonzero(output.true_mask.any(axis=0)).tolist():
        in_class = output.true_mask[:, index]
        is_found = output.predicted_mask[in_class, index]
        fields = {
            name: _replace_nan_with_none(values[0, index])
            for name, values in metrics.by_class.items()
        } | {
            "images": in_class.sum(),
            "coverage": scores.sure[in_class].mean(),
            "recall_interval": compute_proportion_interval(is_found, units[in_class]),
            "by_photo": compute_photo_class_metrics(output, index, scores.sure, copies, units),
        }
        if output.is_multi_label:
            fields["threshold"] = scores.task.thresholds[index]
        per_class[output.names[index]] = ClassMetrics.model_validate(fields)
    return per_class


def compute_photo_class_metrics(
    output: Output, index: int, is_answered: np.ndarray, copies: np.ndarray, units: np.ndarray
) -> PhotoClassMetrics:
    """Return the metrics of the class `index`, with a weight of 1 for each distinct photo."""
    is_in_class, is_predicted = output.true_mask[:, index], output.predicted_mask[:, index]
    _, first_indices, photo_indices = np.unique(
        copies[is_in_class], return_index=True, return_inverse=True
    )
    recalls = np.bincount(photo_indices, is_predicted[is_in_class]) / np.bincount(photo_indices)
    recall, weights = recalls.mean(), compute_inverse_frequency_weights(copies)
    precision = compute_masked_mean(is_in_class, is_predicted, weights)
    return PhotoClassMetrics(
        photos=len(recalls),
        recall=recall,
        recall_interval=compute_proportion_interval(recalls, units[is_in_class][first_indices]),
        precision=precision,
        f1=2 * precision * recall / (precision + recall) if precision else 0,
        coverage=np.average(is_answered, weights=weights * is_in_class),
    )


def compute_masked_mean(values: np.ndarray, mask: np.ndarray, weights: np.ndarray) -> float | None:
    """Return the weighted mean of `values` where `mask` is True, or None if it never is."""
    return float(np.average(values, weights=weights * mask)) if mask.any() else None


def _summarize_grades(metrics: MetricArrays, intervals: dict[str, Bounds]) -> GradeMetrics:
    assert metrics.grade_confusion is not None
    confusion = metrics.grade_confusion[0]
    counts, ranks = confusion.sum(axis=1), np.arange(len(confusion))
    keys = {key.removeprefix(_GRADE_PREFIX): key for key in intervals if _GRADE_PREFIX in key}
    return GradeMetrics.model_validate(
        {name: _replace_nan_with_none(metrics.overall[key][0]) for name, key in keys.items()}
        | {
            "images": round(counts.sum()),
            "baseline_mean_error": (np.abs(ranks[:, None] - ranks) @ counts).min() / counts.sum(),
            "intervals": {name: intervals[key] for name, key in keys.items()},
            "confusion": confusion.tolist(),
        }
    )


def sum_weights_by_reason(scores: Scores, weights: np.ndarray) -> dict[str, float]:
    """Return the total of `weights` over the rows of `scores` that have each abstention reason."""
    reasons = np.array(scores.reasons)
    return {reason: float(weights[reasons == reason].sum()) for reason in REASONS.values()}


def compute_calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Return the expected calibration error (Naeini et al. 2015, doi:10.1609/aaai.v29i1.9602)."""
    bins = np.minimum(confidence * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(correct))


def _compute_intervals(
    scores: Scores,
    labels: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    settings: Evaluate,
) -> dict[str, Bounds]:
    """Return 95% bounds of each overall metric, from a bootstrap over units.

    The smoothed kind adds one pseudo-unit of average size, with a photo of each class and grade:
    all wrong for the worse bound, and all correct for the better. So a perfect score still has an
    interval.
    """
    smoothed = settings.interval == "smoothed"
    units = np.unique(units, return_inverse=True)[1]
    unit_count = int(units.max()) + 1
    pseudo_labels, *pseudo_predictions = _create_pseudo_photos(scores, labels)
    pseudo_weight = weights.sum() / unit_count / len(pseudo_labels) if smoothed else 0
    units = np.concatenate([units, np.full(len(pseudo_labels), unit_count)])
    weights = np.concatenate([weights, np.full(len(pseudo_labels), pseudo_weight)])
    labels, task = np.concatenate([labels, pseudo_labels]), scores.task

    bounds: dict[str, list[float]] = defaultdict(list)
    for pseudo_probabilities in pseudo_predictions:
        probabilities = np.vstack([scores.all_probabilities, pseudo_probabilities])
        parts = [
            task.compute_metrics(probabilities, labels, unit_weights[:, units] * weights).overall
            for unit_weights in draw_bootstrap_weights(
                unit_count + 1, settings.resamples, bayesian=smoothed
            )
        ]
        for name in parts[0]:
            bounds[name] += _compute_95_percent_bounds(
                np.concatenate([part[name] for part in parts])
            )
    return {
        name: (_replace_nan_with_none(np.min(values)), _replace_nan_with_none(np.max(values)))
        for name, values in bounds.items()
    }


def _create_pseudo_photos(
    scores: Scores, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return labels that cover every class and grade, and wrong and correct probabilities."""
    outputs = Outputs.from_scores(scores, labels).distinct
    true_mask = np.hstack([output.true_mask for output in outputs])
    rows = true_mask.argmax(axis=0)[true_mask.any(axis=0)] if true_mask.any() else np.array([0])
    wrong_masks = []
    for output in (output[rows] for output in outputs):
        if output.schema.kind == "grade_only":
            # Two steps is the smallest error that every grade metric counts.
            last, true_indices = len(output.names) - 1, output.true_indices
            indices = (true_indices + np.where(true_indices > last / 2, -2, 2)).clip(0, last)
            wrong_masks.append(np.eye(last + 1, dtype=bool)[indices])
        elif output.is_multi_label:
            wrong_masks.append(~output.true_mask)
        else:
            wrong_masks.append(np.roll(output.true_mask, 1, axis=1))
    return labels[rows], np.hstack(wrong_masks), true_mask[rows]


def _compute_95_percent_bounds(values: np.ndarray) -> list[float]:
    defined = values[np.isfinite(values)]
    return np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else [np.nan]


def _replace_nan_with_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
