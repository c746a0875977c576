"""Estimates the shares of mutually exclusive classes among plants.

With checked plants this is prediction-powered inference (Angelopoulos et al. 2023,
arXiv:2301.09633), in the stratified Bayesian form of Hofer et al. 2024, arXiv:2405.06034. Plants
are stratified by the model's output. All plants give each stratum's size, and the checked ones its
true classes. So a class that the model lacks can be estimated too, and a small sample in which the
model made no mistake still gets an interval.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from kcotton.surveying.intervals import (
    compute_binomial_interval,
    estimate_stratified_proportions,
)
from kcotton.surveying.records import Estimate, Plant

# The pseudo-count of a class that no checked plant has.
_UNSEEN_CLASS_COUNT = 0.1
# The prior's weight on the model being wrong, where its weight on being right is 1.
_ERROR_PRIOR_WEIGHT = 0.5


class ShareEstimator:
    """Estimates the shares in subsets of `plants`, which supply the priors of each subset."""

    def __init__(
        self, plants: Sequence[Plant], classes: Sequence[str], healthy: Sequence[str]
    ) -> None:
        self._indices = {name: index for index, name in enumerate(classes)}
        self._healthy = healthy
        self._confusion = self._count_confusion(plants)

    def estimate_shares(self, plants: Sequence[Plant], design_effect: float) -> list[Estimate]:
        """Return the share of each class, corrected if any of `plants` is checked."""
        if any(plant.checked for plant in plants):
            return self._estimate_corrected_incidence(plants, design_effect)
        return self._estimate_raw_incidence(plants, design_effect)

    def _estimate_raw_incidence(
        self, plants: Sequence[Plant], design_effect: float
    ) -> list[Estimate]:
        """Estimate each class's incidence in `plants` from the predictions alone.

        The interval covers both outcomes for each plant with a suspected disease or damage.
        """
        counts = Counter(plant.assessment.counted_as for plant in plants)
        resolved_count = len(plants) - counts[None]
        if not resolved_count:
            return [Estimate(value=None, low=0, high=1) for _ in self._indices]
        suspected_counts = Counter(plant.assessment.suspected for plant in plants)
        damaged_counts = Counter(
            plant.assessment.counted_as for plant in plants if plant.assessment.may_be_damaged
        )
        certain_counts = Counter(
            plant.assessment.counted_as
            for plant in plants
            if not (plant.assessment.suspected or plant.assessment.may_be_damaged)
        )
        effective_sample_size = len(plants) / design_effect
        estimates = []
        for name in self._indices:
            value = (counts[name] - damaged_counts[name]) / resolved_count
            minimum = certain_counts[name]
            maximum = counts[name] + suspected_counts[name] + certain_counts[None]
            if name in self._healthy:
                maximum += counts[None] - certain_counts[None]
            low = compute_binomial_interval(minimum / design_effect, effective_sample_size)[0]
            high = compute_binomial_interval(maximum / design_effect, effective_sample_size)[1]
            estimates.append(Estimate(value=value, low=min(low, value), high=max(high, value)))
        return estimates

    def _estimate_corrected_incidence(
        self, plants: Sequence[Plant], design_effect: float
    ) -> list[Estimate]:
        class_counts = self._confusion.sum(axis=0) + _UNSEEN_CLASS_COUNT
        identity = np.eye(len(self._indices))
        prior = (
            np.maximum(self._confusion - self._count_confusion(plants), 0)
            + np.vstack([identity, identity, 0 * identity[:1]])
            + _ERROR_PRIOR_WEIGHT * class_counts / class_counts.sum()
        )
        rows = estimate_stratified_proportions(
            strata=np.array([self._get_stratum(plant) for plant in plants]),
            labels=np.array([self._indices.get(plant.checked or "", -1) for plant in plants]),
            weights=np.array([plant.weight for plant in plants]),
            prior=prior / prior.sum(axis=1, keepdims=True),
            design_effect=design_effect,
        )
        return [Estimate(value=value, low=low, high=high) for value, low, high in rows.clip(0, 1)]

    def _get_stratum(self, plant: Plant) -> int:
        """Return the stratum index of `plant`.

        The order is answered plants by class, declined plants by class, then unresolved plants.
        """
        answer, counted_as, *_ = plant.assessment
        if not counted_as:
            return 2 * len(self._indices)
        return self._indices[counted_as] + (0 if answer else len(self._indices))

    def _count_confusion(self, plants: Sequence[Plant]) -> np.ndarray:
        """Count the checked plants by stratum and true class."""
        counts = np.zeros((2 * len(self._indices) + 1, len(self._indices)))
        for plant in plants:
            if plant.checked:
                counts[self._get_stratum(plant), self._indices[plant.checked]] += 1
        return counts
