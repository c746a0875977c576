"""Intervals and paired tests in which a group of copies counts as one piece of evidence."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from kcotton.utils.records import Interval

SIGNIFICANT = 0.05
# Resamples held in memory at once.
_CHUNK_SIZE = 100
_PERMUTATIONS = 10_000


def draw_bootstrap_weights(
    group_count: int, resamples: int, bayesian: bool
) -> Iterator[np.ndarray]:
    """Yield weights of shape `[resamples, group_count]`, in chunks of `_CHUNK_SIZE` rows.

    If `bayesian`, they follow Rubin's Bayesian bootstrap (1981); otherwise they are counts.
    """
    rng = np.random.default_rng(0)
    for start in range(0, resamples, _CHUNK_SIZE):
        rows = min(_CHUNK_SIZE, resamples - start)
        if bayesian:
            yield rng.exponential(size=(rows, group_count))
        else:
            yield rng.multinomial(group_count, np.full(group_count, 1 / group_count), rows).astype(
                float
            )


def compute_proportion_interval(successes: np.ndarray, units: np.ndarray) -> Interval:
    """Return Wilson's 95% interval of `successes`, at Kish's effective sample size of `units`."""
    sizes = np.unique(units, return_counts=True)[1]
    trials, proportion = round(sizes.sum() ** 2 / (sizes**2).sum()), float(successes.mean())
    # SciPy requires integer counts, so both bounds are rounded outward.
    min_successes, max_successes = (
        np.floor(proportion * trials + 1e-9),
        np.ceil(proportion * trials - 1e-9),
    )
    low = stats.binomtest(int(min_successes), trials).proportion_ci(method="wilson").low
    high = stats.binomtest(int(max_successes), trials).proportion_ci(method="wilson").high
    return float(low), float(high)


def compute_mean_interval(values: np.ndarray) -> Interval | None:
    """Return Student's 95% interval of the mean of `values`, or None for a single value."""
    if len(values) < 2:
        return None
    mean, error = float(values.mean()), stats.sem(values)
    if not error:
        return mean, mean
    low, high = stats.t.interval(0.95, len(values) - 1, mean, error)
    return float(low), float(high)


def compute_paired_p_value(
    first: np.ndarray, second: np.ndarray, weights: np.ndarray, units: np.ndarray
) -> float:
    """Return the two-sided p-value for equal means of `first` and `second`, by `units`.

    It is a permutation test of the difference in weighted means, which swaps the models within
    whole groups. If those that differ all differ equally, that is McNemar's exact test.
    """
    differences = np.bincount(
        np.unique(units, return_inverse=True)[1], weights * (1.0 * first - second)
    )
    differences = differences[np.abs(differences) > 1e-9]
    if not len(differences):
        return 1.0
    if np.allclose(np.abs(differences), abs(differences[0])):
        return float(stats.binomtest(int((differences > 0).sum()), len(differences)).pvalue)
    test = stats.permutation_test(
        [differences],
        np.sum,
        permutation_type="samples",
        vectorized=True,
        batch=_CHUNK_SIZE,
        random_state=0,
    )
    # Resampling cannot resolve p below 2e-4, which a correction for many pairs needs.
    hoeffding_bound = 2 * np.exp(-(differences.sum() ** 2) / (2 * (differences**2).sum()))
    return float(min(test.pvalue, hoeffding_bound))


def compute_macro_f1(counts: np.ndarray) -> np.ndarray:
    """Return macro F1 from `[..., 2, classes]`: true positives, then true plus predicted counts."""
    return np.asarray((2 * counts[..., 0, :] / counts[..., 1, :]).mean(axis=-1))


def compute_macro_f1_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the two-sided p-value for equal macro F1, from a paired permutation test.

    `first` and `second` are two models' `[units, 2, classes]` counts for `compute_macro_f1`.
    """
    first_total, second_total = first.sum(axis=0), second.sum(axis=0)
    observed = abs(compute_macro_f1(first_total) - compute_macro_f1(second_total))
    differences = (second - first)[(second != first).any(axis=(1, 2))]
    rng, extreme_count = np.random.default_rng(0), 0
    for _ in range(_PERMUTATIONS // _CHUNK_SIZE):
        shifts = np.tensordot(rng.integers(2, size=(_CHUNK_SIZE, len(differences))), differences, 1)
        permuted = compute_macro_f1(first_total + shifts) - compute_macro_f1(second_total - shifts)
        extreme_count += int((np.abs(permuted) >= observed - 1e-12).sum())
    return (extreme_count + 1) / (_PERMUTATIONS + 1)
