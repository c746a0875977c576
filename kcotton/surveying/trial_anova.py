"""The least-squares analysis of a block design, and Tukey-Kramer comparisons of its treatments."""

import functools
import string
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import interpolate, stats

ALPHA = 0.05
# Each studentized range probability is a double integral of about 10 ms.
_MAX_INTEGRALS = 48
_MIN_P_VALUE = 1e-9


@dataclass(frozen=True)
class BlockFit:
    """A fit of `value ~ block + treatment`. Blocks may be incomplete and of unequal sizes."""

    treatments: list[str]
    block_count: int
    means: np.ndarray
    """The least-squares means, in which every block has the same weight."""
    covariance: np.ndarray
    """The covariance of `means`, divided by the error variance."""
    treatment_sum_of_squares: float
    error_sum_of_squares: float
    error_df: int
    is_connected: bool
    """Whether shared blocks link all treatments. If not, `means` are not estimable."""

    def compute_margins(self, error_variance: float) -> np.ndarray:
        """Return the half-width of each mean's 95% interval."""
        standard_errors = np.sqrt(error_variance * np.diag(self.covariance))
        return stats.t.isf(ALPHA / 2, self.error_df) * standard_errors

    def compute_f_test(self, error_variance: float) -> tuple[float, float]:
        """Return the F statistic and the p-value of the hypothesis that all means are equal."""
        treatment_df = len(self.treatments) - 1
        f_value = self.treatment_sum_of_squares / treatment_df / error_variance
        return f_value, float(stats.f.sf(f_value, treatment_df, self.error_df))


@dataclass(frozen=True)
class TukeyTest:
    """All pairwise comparisons, as `[treatments, treatments]` arrays."""

    differences: np.ndarray
    margins: np.ndarray
    """The half-widths of the simultaneous 95% intervals."""
    studentized_ranges: np.ndarray
    error_df: int

    @property
    def differs(self) -> np.ndarray:
        return np.abs(self.differences) > self.margins

    def compute_p_values(self) -> np.ndarray:
        """Return the adjusted p-values. Above `_MAX_INTEGRALS` pairs they are interpolated."""
        ranges = self.studentized_ranges.round(9)
        nodes = np.unique(ranges)
        if len(nodes) > _MAX_INTEGRALS:
            nodes = np.expm1(np.linspace(0, np.log1p(nodes[-1]), _MAX_INTEGRALS))
        p_values = stats.studentized_range.sf(nodes, len(ranges), self.error_df)
        p_values = p_values.clip(_MIN_P_VALUE, 1)
        if len(nodes) == 1:
            return np.full(ranges.shape, p_values[0])
        return np.exp(interpolate.pchip_interpolate(nodes, np.log(p_values), ranges)).clip(0, 1)


def fit_block_model(
    values: Sequence[float], treatments: Sequence[str], blocks: Sequence[Hashable]
) -> BlockFit:
    """Fit one value per plot by the intrablock equations, in time linear in the plot count."""
    treatment_lookup, treatment_indices = _encode_levels(treatments)
    block_lookup, block_indices = _encode_levels(blocks)
    treatment_count, block_count = len(treatment_lookup), len(block_lookup)
    plot_counts = np.zeros((block_count, treatment_count))
    np.add.at(plot_counts, (block_indices, treatment_indices), 1)
    block_sizes = plot_counts.sum(axis=1)
    block_shares = plot_counts / block_sizes[:, None]
    block_means = np.bincount(block_indices, values) / block_sizes
    deviations = np.asarray(values) - block_means[block_indices]

    information = np.diag(plot_counts.sum(axis=0)) - plot_counts.T @ block_shares
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    is_estimable = eigenvalues > 1e-8
    basis = eigenvectors[:, is_estimable]
    inverse = basis / eigenvalues[is_estimable] @ basis.T
    adjusted_totals = np.bincount(treatment_indices, deviations)
    effects = inverse @ adjusted_totals
    residuals = deviations - effects[treatment_indices] + (block_shares @ effects)[block_indices]
    contrasts = np.eye(treatment_count) - block_shares.mean(axis=0)
    rank = int(is_estimable.sum())
    return BlockFit(
        treatments=treatment_lookup,
        block_count=block_count,
        means=block_means.mean() + contrasts @ effects,
        # Block means are uncorrelated with intrablock effects, so their variances add.
        covariance=contrasts @ inverse @ contrasts.T + (1 / block_sizes).sum() / block_count**2,
        treatment_sum_of_squares=max(float(effects @ adjusted_totals), 0),
        error_sum_of_squares=float(residuals @ residuals),
        error_df=len(values) - block_count - rank,
        is_connected=rank == treatment_count - 1,
    )


def compare_treatments(fit: BlockFit, error_variance: float) -> TukeyTest:
    """Compare all pairs of `fit.treatments`, at a family-wise error rate of `ALPHA`."""
    variances = np.diag(fit.covariance)
    difference_variances = variances[:, None] + variances - 2 * fit.covariance
    np.fill_diagonal(difference_variances, 1)
    scales = np.sqrt(error_variance * difference_variances / 2)
    differences = fit.means[:, None] - fit.means
    margins = _compute_critical_range(len(fit.treatments), fit.error_df) * scales
    return TukeyTest(differences, margins, np.abs(differences) / scales, fit.error_df)


def assign_group_letters(differs: np.ndarray) -> list[str]:
    """Return a compact letter display: two rows share a letter unless `differs` marks the pair."""
    is_covered = differs.copy()
    letters = [""] * len(differs)
    group_count = 0
    for row in range(len(differs)):
        while not is_covered[row].all():
            members = {row, int(is_covered[row].argmin())}
            is_candidate = ~differs[list(members)].any(axis=0)
            for index in map(int, np.flatnonzero(is_candidate)):
                if is_candidate[index]:
                    members.add(index)
                    is_candidate &= ~differs[index]
            is_covered[np.ix_(list(members), list(members))] = True
            cycle, letter_index = divmod(group_count, len(string.ascii_letters))
            for index in members:
                letters[index] += f"{string.ascii_letters[letter_index]}{cycle or ''}"
            group_count += 1
    return letters


def compute_interaction_p_value(fit: BlockFit, site_fits: Sequence[BlockFit]) -> float | None:
    """Return the p-value of the treatment-by-site interaction, or None if it has no test."""
    error_df = sum(site_fit.error_df for site_fit in site_fits)
    error_sum = sum(site_fit.error_sum_of_squares for site_fit in site_fits)
    interaction_df = fit.error_df - error_df
    if not (error_df and interaction_df) or error_sum < 1e-12:
        return None
    f_value = (fit.error_sum_of_squares - error_sum) / interaction_df / (error_sum / error_df)
    return float(stats.f.sf(f_value, interaction_df, error_df))


@functools.cache
def _compute_critical_range(treatment_count: int, error_df: int) -> float:
    return float(stats.studentized_range.isf(ALPHA, treatment_count, error_df))


def _encode_levels[T: Hashable](values: Sequence[T]) -> tuple[list[T], np.ndarray]:
    """Return the distinct `values` in first-occurrence order, and each value's index in them."""
    indices = {level: index for index, level in enumerate(dict.fromkeys(values))}
    return list(indices), np.array([indices[value] for value in values])
