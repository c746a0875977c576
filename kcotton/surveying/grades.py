"""McKinney's disease index (1923): the mean grade over the top grade, with a 95% interval.

Checked grades correct it with the difference estimator, which is prediction-powered inference for
a mean (Angelopoulos et al. 2023, arXiv:2301.09633).
"""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import special

from kcotton.datasets.grades import normalize_grade
from kcotton.datasets.label_schema import LabelSchema
from kcotton.inference.prediction import has_numeric_grades
from kcotton.surveying.intervals import compute_mean_interval
from kcotton.surveying.records import Estimate, Plant
from kcotton.tasks.ordinal import get_grade_values, has_healthy_grade

# The weight of the whole survey's error variance in that of one plot, in checked plants.
_POOLED_VARIANCE_WEIGHT = 4
_UPPER_QUANTILE = 0.975


@functools.cache
def compute_grade_scores(schema: LabelSchema) -> dict[str, float]:
    """Return each grade's value over the top grade's."""
    values = get_grade_values(schema)
    if not has_numeric_grades(schema) and _has_ungraded_healthy_leaves(schema):
        values = values + 1
    return dict(zip(schema.grades, (values / values.max(initial=1e-9)).tolist(), strict=True))


def get_healthy_grade(schema: LabelSchema) -> str | None:
    return schema.grades[0] if has_healthy_grade(schema) else None


def get_leaf_score(schema: LabelSchema, grade: str | None, is_healthy: bool) -> float | None:
    """Return the disease index of one leaf, or None if it is unknown."""
    if not schema.grades:
        return None
    if is_healthy and (grade is None or _has_ungraded_healthy_leaves(schema)):
        return 0.0
    return None if grade is None else compute_grade_scores(schema)[grade]


def match_grade(schema: LabelSchema, cell: str) -> str | None:
    """Return the grade that `cell` names, as `2`, `2.0` or `Grade 2`, or None."""
    key = normalize_grade(cell)
    return next((name for name in schema.grades if normalize_grade(name) == key), None)


def describe_grade_scores(schema: LabelSchema) -> str:
    scores = [f"{name} as {score:.2g}" for name, score in compute_grade_scores(schema).items()]
    if _has_ungraded_healthy_leaves(schema):
        scores.insert(0, "a healthy leaf as 0")
    return f"The disease index counts the grades: {', '.join(scores)}."


def _has_ungraded_healthy_leaves(schema: LabelSchema) -> bool:
    """Whether only the labels can say that a leaf is healthy, since no grade does."""
    return schema.kind != "grade_only" and not has_healthy_grade(schema)


class DiseaseIndexEstimator:
    """Estimates the index of subsets of `plants`, which supply the pooled error variance."""

    def __init__(self, plants: Sequence[Plant], schema: LabelSchema) -> None:
        predicted, checked, _ = _get_scores(plants)
        errors = (checked - predicted)[~np.isnan(checked - predicted)]
        # A pseudo-error of one grade gives an interval to a sample in which the model was right.
        grade_step = 1 / max(1, len(schema.grades) - 1)
        self._pooled_variance = ((errors**2).sum() + grade_step**2) / (len(errors) + 1)

    def estimate_index(self, plants: Sequence[Plant], design_effect: float) -> Estimate:
        predicted, checked, weights = _get_scores(plants)
        is_predicted, is_checked = ~np.isnan(predicted), ~np.isnan(checked)
        if not is_checked.any():
            if not is_predicted.any():
                return Estimate(value=None, low=0, high=1)
            # The interval covers both extremes for the plants without a grade.
            return Estimate(
                value=predicted[is_predicted].mean(),
                low=compute_mean_interval(np.nan_to_num(predicted, nan=0), 1, design_effect)[0],
                high=compute_mean_interval(np.nan_to_num(predicted, nan=1), 1, design_effect)[1],
            )

        fill_value = predicted[is_predicted].mean() if is_predicted.any() else 0
        predicted = np.where(is_predicted, predicted, fill_value)
        errors, weights = (checked - predicted)[is_checked], weights[is_checked]
        bias = np.average(errors, weights=weights)
        value = float(np.clip(predicted.mean() + bias, 0, 1))

        # The errors of sampling plants from the plot, and checked plants from those, add in
        # quadrature.
        scores = np.where(is_checked, checked, (predicted + bias).clip(0, 1))
        low, high = compute_mean_interval(scores, 1, design_effect)
        sample_size = weights.sum() ** 2 / (weights**2).sum()
        degrees_of_freedom = sample_size - 1 + _POOLED_VARIANCE_WEIGHT
        error_variance = (
            sample_size * np.average((errors - bias) ** 2, weights=weights)
            + _POOLED_VARIANCE_WEIGHT * self._pooled_variance
        ) / degrees_of_freedom
        margin = special.stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * np.sqrt(
            design_effect * error_variance * max(0, 1 / sample_size - 1 / len(plants))
        )
        return Estimate(
            value=value,
            low=max(0, value - np.hypot(scores.mean() - low, margin)),
            high=min(1, value + np.hypot(high - scores.mean(), margin)),
        )


def _get_scores(plants: Sequence[Plant]) -> np.ndarray:
    """Return the predicted index, checked index and weight as `[3, plants]`. None becomes NaN."""
    rows = [(plant.assessment.disease_index, plant.checked_index, plant.weight) for plant in plants]
    return np.array(rows, float).T
