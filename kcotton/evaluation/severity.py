"""Scores measured severity as plant pathologists do.

See Bock et al. 2010, doi:10.1080/07352681003617285.
"""

from collections.abc import Sequence

import numpy as np

from kcotton.evaluation.records import SeverityMetrics
from kcotton.evaluation.statistics import draw_bootstrap_weights
from kcotton.training.records import MeasuredLeaf

_RESAMPLES = 1000
_MIN_LEAVES_FOR_INTERVAL = 5


def compute_concordance(
    true: np.ndarray, measured: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Return Lin's concordance correlation of `true` and `measured` (doi:10.2307/2532051)."""
    covariance = np.cov(true, measured, bias=True, aweights=weights)
    bias = np.average(measured - true, weights=weights)
    return float(2 * covariance[0, 1] / (np.trace(covariance) + bias**2))


def compute_severity_metrics(leaves: Sequence[MeasuredLeaf]) -> SeverityMetrics | None:
    measured_leaves = [leaf for leaf in leaves if leaf.measured is not None]
    if not measured_leaves:
        return None
    true, measured = np.array([(leaf.true, leaf.measured) for leaf in measured_leaves]).T
    has_variance, interval = np.ptp(true) > 0, None
    if has_variance and len(measured_leaves) >= _MIN_LEAVES_FOR_INTERVAL:
        bootstrap_weights = np.vstack(
            [*draw_bootstrap_weights(len(measured_leaves), _RESAMPLES, bayesian=True)]
        )
        values = [compute_concordance(true, measured, weights) for weights in bootstrap_weights]
        interval = np.quantile(values, [0.025, 0.975]).tolist()
    union = sum(leaf.lesion_union for leaf in leaves)
    return SeverityMetrics(
        leaves=len(leaves),
        no_leaf_found=len(leaves) - len(measured_leaves),
        concordance=compute_concordance(true, measured) if has_variance else None,
        concordance_interval=interval,
        bias=np.mean(measured - true),
        mean_error=np.mean(np.abs(measured - true)),
        lesion_iou=sum(leaf.lesion_overlap for leaf in leaves) / union if union else None,
        leaf_iou=np.mean([leaf.leaf_iou for leaf in leaves]),
    )
