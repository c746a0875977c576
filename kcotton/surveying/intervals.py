"""Point estimates and 95% intervals for a proportion and for a zero-inflated mean.

`design_effect` is the factor by which repeated observations of a plant inflate the variance.
"""

import numpy as np
from scipy import optimize, special

from kcotton.utils.records import Interval

_TAIL = 0.025
_DRAWS = 2000
# The weight of the observed count in a binomial tail. At mid-p's 0.5, coverage dips below 92%.
_TIE_WEIGHT = 0.6
# Prior weight of each stratum's expected class proportions, in checked plants.
_PRIOR_WEIGHT = 0.25
# Each bound adds this many pseudo-observations on its own side, as a mid-p interval does.
_PSEUDO_COUNT = 0.5


def compute_binomial_interval(count: float, total: float) -> Interval:
    """Return a slightly conservative mid-p interval for `count` successes in `total` trials.

    The Wilson interval undercovers for a rare class.
    """

    def solve_lower_bound(successes: float) -> float:
        def compute_residual(proportion: float) -> float:
            inclusive_tail = special.betainc(successes, total - successes + 1, proportion)
            exclusive_tail = special.betainc(
                successes + 1, max(total - successes, 1e-12), proportion
            )
            return float(_TIE_WEIGHT * inclusive_tail + (1 - _TIE_WEIGHT) * exclusive_tail) - _TAIL

        return float(optimize.brentq(compute_residual, 0, 1)) if successes > 1e-9 else 0.0

    return solve_lower_bound(count), 1 - solve_lower_bound(total - count)


def estimate_stratified_proportions(
    strata: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    prior: np.ndarray,
    design_effect: float = 1.0,
) -> np.ndarray:
    """Return each class's value, lower bound and upper bound, as `[classes, 3]`.

    The value is the post-stratified Hajek estimator. The bounds are posterior quantiles, at each
    stratum's Kish effective sample size.

    Args:
        strata: Each plant's stratum index, which depends only on the model's output.
        labels: Each plant's true class index, or -1 if it was not checked.
        weights: The inverse of each checked plant's inclusion probability.
        prior: `[strata, classes]`: the class proportions expected in each stratum.
        design_effect: See the module's docstring.
    """
    is_checked = labels >= 0
    checked_strata, weights = strata[is_checked], weights[is_checked]
    totals = np.zeros(prior.shape)
    np.add.at(totals, (checked_strata, labels[is_checked]), weights)
    weight_sums = totals.sum(axis=1, keepdims=True)
    proportions = np.divide(totals, weight_sums, out=prior.copy(), where=weight_sums > 0)
    squared_sums = np.bincount(checked_strata, weights**2, len(prior))[:, None]
    sample_sizes = weight_sums**2 / np.maximum(squared_sums, 1e-12) / design_effect
    shares = (np.bincount(strata, minlength=len(prior)) / len(strata))[:, None]

    is_present = shares[:, 0] > 0
    successes = (sample_sizes * proportions + _PRIOR_WEIGHT * prior)[is_present]
    failures = (sample_sizes + _PRIOR_WEIGHT)[is_present] - successes + 1e-9
    # A pseudo-observation has the largest weight, since a stratum's sample may lack such plants.
    relative_weights = weights.max() * weight_sums / np.maximum(squared_sums, 1e-12)
    relative_weights = np.maximum(relative_weights, 1)[is_present]
    rng = np.random.default_rng(0)
    drawn_shares = rng.dirichlet(shares[is_present, 0] * len(strata) / design_effect, _DRAWS)

    def allocate_pseudo_counts(opposite_counts: np.ndarray) -> np.ndarray:
        """Distribute the pseudo-count over the strata by their influence on the bound."""
        trials = successes + failures
        influence = shares[is_present] * opposite_counts / trials / (trials + 1)
        return np.asarray(_PSEUDO_COUNT * relative_weights * influence / influence.sum(axis=0))

    def compute_bound(alpha: np.ndarray, beta: np.ndarray, probability: float) -> np.ndarray:
        draws = rng.beta(alpha, beta, (_DRAWS, *alpha.shape))
        return np.asarray(np.quantile(np.einsum("ds,dsc->dc", drawn_shares, draws), probability, 0))

    values = (shares * proportions).sum(axis=0)
    low = compute_bound(successes, failures + allocate_pseudo_counts(successes), _TAIL)
    high = compute_bound(successes + allocate_pseudo_counts(failures), failures, 1 - _TAIL)
    # A class that no checked plant has may be absent, and one that all have may be universal.
    low = np.where(totals.any(axis=0), low, 0)
    high = np.where((totals < weight_sums).any(axis=0), high, 1)
    return np.stack([values, np.minimum(low, values), np.maximum(high, values)], axis=1)


def compute_mean_interval(
    values: np.ndarray, upper_value: float, design_effect: float = 1.0
) -> Interval:
    """Return an interval for the mean of zero-inflated `values` in [0, 1].

    This is the Bayesian bootstrap (Rubin 1981) with a pseudo-observation at 0 for the lower bound,
    and at `upper_value` for the upper bound. The t interval undercovers for small, skewed samples.
    """
    weights = np.append(np.full(len(values), 1 / design_effect), _PSEUDO_COUNT)

    def compute_bound(pseudo_value: float, probability: float) -> float:
        points = np.append(values, pseudo_value)
        mean = np.average(points, weights=weights)
        variance = np.average((points - mean) ** 2, weights=weights) / (weights.sum() + 1)
        if variance < 1e-15:
            return float(mean)
        # The posterior is approximated by the Beta distribution with the same two moments.
        concentration = mean * (1 - mean) / variance - 1
        alpha, beta = mean * concentration, (1 - mean) * concentration
        return float(special.betaincinv(alpha, beta, probability))

    mean = float(values.mean())
    return min(compute_bound(0, _TAIL), mean), max(compute_bound(upper_value, 1 - _TAIL), mean)
