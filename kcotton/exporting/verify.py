"""Compares an exported file's scores with the Keras model's, and rejects a file that deviates."""

import math

import numpy as np
from scipy.stats import binom, hypergeom

from kcotton.exporting.records import Agreement, CheckSet
from kcotton.tasks.scores import Scores
from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError

FLOAT32_TOLERANCE = 1e-3
# Quantization moves photos that lie near an abstention threshold across it. A file is rejected if
# the changed predictions exceed both this fraction of the photos and a count of 1.
_MAX_CHANGED_FRACTIONS = {"float32": 0.0, "float16": 0.05, "int8": 0.15}
# About a model's own mean error on coffee leaves.
_MAX_SEVERITY_ERROR = 0.01
# The level of each test in `is_decided`. It is small because the tests repeat after every batch.
_SIGNIFICANCE_LEVEL = 0.005
_EPSILON = 1e-9


def verify_agreement(
    name: str,
    precision: str,
    scores: Scores,
    keras_scores: Scores,
    check_set: CheckSet,
    max_drop: float,
) -> Agreement:
    """Return the agreement of the file `name`'s `scores` with `keras_scores` on `check_set`.

    Raises:
        KcottonError: If its probabilities, accuracy, severity or answers exceed their tolerances.
    """
    max_difference = float(np.abs(scores.all_probabilities - keras_scores.all_probabilities).max())
    # The negated comparison also catches NaN.
    if not max_difference <= (FLOAT32_TOLERANCE if precision == "float32" else 1):
        raise KcottonError(
            f"{name} differs from the Keras model by {max_difference:.4f}, so it was not kept."
        )
    hint = ""
    if precision == "int8":
        hint = f" Try {format_setting('export.precision', 'float16')}."

    weights = check_set.weights
    accuracy_drop = np.average(
        _compute_losses(scores, keras_scores, check_set.labels), weights=weights
    )
    if accuracy_drop > max_drop + _EPSILON:
        raise KcottonError(
            f"In {precision}, the accuracy of {name} is {accuracy_drop:.1%} below the Keras "
            f"model's. That exceeds export.max_drop={max_drop}, so it was not kept.{hint}"
        )

    severity_error = _compute_severity_error(scores, keras_scores)
    if not severity_error <= _MAX_SEVERITY_ERROR:
        raise KcottonError(
            f"In {precision}, the severity of {name} differs from the Keras model's by "
            f"{severity_error * 100:.1f} points on average, so it was not kept.{hint}"
        )

    is_changed = _compare_answers(scores, keras_scores)
    max_changed_count = max(_MAX_CHANGED_FRACTIONS[precision] * weights.sum(), 1)
    if is_changed.all() or weights @ is_changed > max_changed_count + _EPSILON:
        raise KcottonError(
            f"In {precision}, {name} changes the Keras model's answer for {is_changed.sum()} of "
            f'{len(is_changed)} photos, counting "not sure", so it was not kept.{hint}'
        )
    held_out_weights = weights * check_set.held_out
    return Agreement(
        accuracy=np.average(scores.is_correct(check_set.labels), weights=held_out_weights),
        keras_accuracy=np.average(
            keras_scores.is_correct(check_set.labels), weights=held_out_weights
        ),
        photos=round(held_out_weights.sum()),
        difference=max_difference,
        same_answer=1 - np.average(is_changed, weights=weights),
        compared_photos=check_set.distinct_count,
    )


def is_decided(
    precision: str, scores: Scores, keras_scores: Scores, check_set: CheckSet, max_drop: float
) -> bool:
    """Return whether the rows scored so far are sufficient for `verify_agreement`.

    `scores` and `keras_scores` cover the first rows of `check_set`, which must list each distinct
    photo once, in random order, before any duplicate. All duplicates are scored if the error on the
    distinct photos exceeds half of a tolerance, and otherwise none are.
    """
    sample_size, population_size = len(scores), check_set.distinct_count
    if sample_size > population_size:
        return False
    max_changed_fraction = _MAX_CHANGED_FRACTIONS[precision]
    changed_count = int(_compare_answers(scores, keras_scores).sum())
    if (
        changed_count > 1
        and binom.sf(changed_count - 1, sample_size, max_changed_fraction) < _SIGNIFICANCE_LEVEL
    ):
        return True
    if not _compute_severity_error(scores, keras_scores) <= _MAX_SEVERITY_ERROR / 2:
        return False
    losses = _compute_losses(scores, keras_scores, check_set.labels[:sample_size])
    if sample_size == population_size:
        return bool(
            losses.mean() <= max_drop / 2
            and changed_count / sample_size <= max_changed_fraction / 2
        )

    def is_below_limit(observed_count: int, max_fraction: float) -> bool:
        """Return whether a hypergeometric test rejects a population rate above `max_fraction`."""
        min_failing_count = math.floor(max_fraction * population_size + _EPSILON) + 1
        p_value = hypergeom.cdf(observed_count, population_size, min_failing_count, sample_size)
        return bool(p_value < _SIGNIFICANCE_LEVEL)

    # Gains are ignored, so the count of losses is an upper bound of the net drop.
    loss_count = int((losses > 0).sum())
    return is_below_limit(loss_count, max_drop) and is_below_limit(
        changed_count, max_changed_fraction
    )


def _compare_answers(scores: Scores, keras_scores: Scores) -> np.ndarray:
    """Return True where only one model abstains, or neither does and a label or grade differs."""
    differences = scores.predicted_labels != keras_scores.predicted_labels
    is_different = differences.reshape(len(scores), -1).any(axis=1)
    return np.asarray((scores.sure != keras_scores.sure) | (scores.sure & is_different))


def _compute_losses(scores: Scores, keras_scores: Scores, labels: np.ndarray) -> np.ndarray:
    """Return 1 where only Keras is correct, -1 where only the file is, and 0 if both abstain."""
    losses = keras_scores.is_correct(labels).astype(int) - scores.is_correct(labels)
    return np.asarray(losses * (scores.sure | keras_scores.sure))


def _compute_severity_error(scores: Scores, keras_scores: Scores) -> float:
    """Return the mean absolute severity difference on the rows where both have one, or 0."""
    if scores.severity is None or keras_scores.severity is None:
        return 0.0
    is_measured = (scores.severity >= 0) & (keras_scores.severity >= 0)
    return float(
        np.abs(scores.severity - keras_scores.severity)[is_measured].sum()
        / max(1, is_measured.sum())
    )
