"""Sample weights that keep a large public dataset from dominating a few local photos."""

import numpy as np

from kcotton.model_selection.split_table import compute_inverse_frequency_weights

# A higher weight lowers the accuracy on the original photos, and adds little on the local ones.
_LOCAL_WEIGHT_RATIO, _MAX_MEAN_WEIGHT = 0.5, 3


def compute_local_weights(labels: np.ndarray, is_local: np.ndarray) -> np.ndarray:
    """Return 1 for non-local rows, and class-balanced weights for the local ones.

    Local weights sum to half of the others', with their mean clipped to [1, `_MAX_MEAN_WEIGHT`].
    """
    weights = np.ones(len(labels))
    if is_local.any():
        mean_weight = np.clip(
            _LOCAL_WEIGHT_RATIO * (~is_local).sum() / is_local.sum(), 1, _MAX_MEAN_WEIGHT
        )
        balanced = compute_inverse_frequency_weights(labels[is_local])
        weights[is_local] = mean_weight * balanced / balanced.mean()
    return weights
