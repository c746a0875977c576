"""Fits the temperature and the abstention thresholds on held-out predictions."""

from typing import NamedTuple

import keras
import numpy as np
from scipy.special import logit

from kcotton.layers.decision import DETECTORS, Decision
from kcotton.models.classifier import DECISION
from kcotton.recipe.schema import NotSure
from kcotton.tasks.task import NO_GRADE, Task

# Whatever the prediction, this multiple of `not_sure.too_far` of all photos may be declined.
_TOO_FAR_RATE_FACTOR = 0.1
# Synthetic positives score 1 on average, and their sources 0. No threshold is below these, so that
# a uniform dataset does not have its fraction declined for differences that are only noise.
_MIN_DAMAGE_THRESHOLD, _MIN_TOO_FAR_THRESHOLD, _MIN_HEALTHY_TOO_FAR_THRESHOLD = 0.26, 0.4, 0.21
# Keeps the photo that defines a threshold on the same side of it in every runtime.
_THRESHOLD_MARGIN = 0.01
# Below 1, to allow for mistakes in a table.
_MIN_TIED_FRACTION = 0.98


class CalibrationSet(NamedTuple):
    """Predictions for held-out photos, with their labels."""

    logits: np.ndarray
    detector_scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def fit_decision(
    held_out: CalibrationSet,
    settings: NotSure,
    enhance: bool,
    task: Task,
) -> Decision:
    """Return a `Decision` layer whose calibration and thresholds are fitted on `held_out`."""
    labels, weights = held_out.labels, held_out.weights
    temperature = task.fit_temperature(held_out.logits, labels, weights)
    scales, offsets = task.fit_logit_scaling(held_out.logits / temperature, labels, weights)
    logits = held_out.logits / temperature * scales + offsets
    task = task.fit_thresholds(task.compute_probabilities(logits), labels, weights)
    healthy = task.find_healthy_indices(settings.healthy)
    healthy_weights = weights * task.is_healthy(labels, healthy)
    scores = dict(zip(DETECTORS, held_out.detector_scores.T, strict=True))

    thresholds, healthy_thresholds = {"declined": 0.0}, {}
    if settings.unfamiliar:
        thresholds["subject"], thresholds["distance"] = fit_subject_thresholds(
            scores["subject"], scores["distance"], weights, settings.unfamiliar
        )
    # `unfamiliar=0` with `confidence=0` gives a model that never abstains.
    if settings.unfamiliar and settings.too_far:
        rate = settings.too_far
        thresholds["too_far"] = _fit_threshold(
            scores["too_far"], weights, rate * _TOO_FAR_RATE_FACTOR, _MIN_TOO_FAR_THRESHOLD
        )
        if healthy_weights.any():
            healthy_thresholds["too_far"] = _fit_threshold(
                scores["too_far"], healthy_weights, rate, _MIN_HEALTHY_TOO_FAR_THRESHOLD
            )
            # Photos that are declined as too far would only loosen the thresholds below.
            healthy_weights *= scores["too_far"] <= healthy_thresholds["too_far"]

    min_log_odds = None
    tests_health = (
        settings.confidence and settings.healthy_confidence != 0 and healthy_weights.any()
    )
    if tests_health and settings.damaged:
        healthy_thresholds["damage"] = _fit_threshold(
            scores["damage"], healthy_weights, settings.damaged, _MIN_DAMAGE_THRESHOLD
        )
    if settings.healthy_confidence:
        min_log_odds = float(logit(min(settings.healthy_confidence, 1 - 1e-9)))
    elif tests_health and settings.doubtful:
        tensor = keras.ops.convert_to_tensor(logits, "float32")
        log_odds = keras.ops.convert_to_numpy(task.compute_healthy_log_odds(tensor, healthy))
        min_log_odds = -_fit_threshold(-log_odds[:, 0], healthy_weights, settings.doubtful)
    return Decision(
        task.classes,
        temperature,
        settings.confidence,
        thresholds,
        healthy,
        healthy_thresholds,
        min_log_odds,
        enhance,
        task.get_config(),
        (scales.tolist(), offsets.tolist()) if task.binary_logit_count else (),
        _is_grade_tied_to_health(task, labels, healthy),
        name=DECISION,
    )


def _is_grade_tied_to_health(task: Task, labels: np.ndarray, healthy: list[int]) -> bool:
    """Return whether, in `labels`, the photos of the lowest grade are the healthy ones."""
    grade_indices = task.get_grade_indices(labels)
    is_graded = grade_indices != NO_GRADE
    is_healthy, is_lowest = task.is_healthy(labels, healthy), grade_indices == 0
    if not task.classes or not (is_healthy & is_lowest).any():
        return False
    return bool((is_healthy == is_lowest)[is_graded].mean() >= _MIN_TIED_FRACTION)


def fit_subject_thresholds(
    subject: np.ndarray, distance: np.ndarray, weights: np.ndarray, fraction: float
) -> tuple[float, float]:
    """Return both scores' thresholds, which together decline at most `fraction` of the photos.

    Neither is below 0. A tighter one would fit the held-out photos, but decline other fields'.
    """
    # Without shipped statistics `subject` is constant, so `distance` takes a larger part.
    distance_threshold = _fit_threshold(
        distance, weights, fraction / (4 if np.ptp(subject) else 2), 0.0
    )
    # Photos that `distance` declines count towards `fraction`.
    subject = np.where(distance > distance_threshold, subject.max(), subject)
    return _fit_threshold(subject, weights, fraction, 0.0), distance_threshold


def _fit_threshold(
    scores: np.ndarray, weights: np.ndarray, rate: float, minimum: float = -np.inf
) -> float:
    """Return the value that the fraction `rate` of `scores` exceeds, or `minimum` if higher."""
    quantile = np.quantile(scores, 1 - rate, weights=weights, method="inverted_cdf")
    return max(float(quantile) + _THRESHOLD_MARGIN, minimum)
