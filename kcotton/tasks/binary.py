"""The loss and the calibration of logits that each have a sigmoid.

`positives` and `negatives` are the weights of the two outcomes of each logit. They sum to 1, or to
0 where the outcome is unknown.
"""

import numpy as np

from kcotton.tasks.task import Tensor

# The L2 penalty on a logit's log scale and offset, against the summed loss of the held-out photos.
# It keeps the shared temperature for a class that has few of them.
_SCALING_PENALTY = 1.0
# This fraction is added to each outcome, so that the prior logit of an absent one is finite.
_PRIOR_FLOOR = 1e-3


def compute_binary_loss(positives: Tensor, negatives: Tensor, logits: Tensor) -> Tensor:
    """Return the cross-entropy, summed over the last axis, as a Keras tensor."""
    from keras import ops

    return ops.sum(positives * ops.softplus(-logits) + negatives * ops.softplus(logits), axis=-1)


def compute_binary_log_likelihood(
    positives: np.ndarray, negatives: np.ndarray, logits: np.ndarray
) -> np.ndarray:
    losses = positives * np.logaddexp(0, -logits) + negatives * np.logaddexp(0, logits)
    return np.asarray(-losses.sum(axis=-1))


def compute_log_odds(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    floor = _PRIOR_FLOOR * (positives + negatives) + 1e-9
    return np.asarray(np.log((positives + floor) / (negatives + floor)))


def fit_platt_scaling(
    positives: np.ndarray, negatives: np.ndarray, logits: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return a positive scale and an offset for each column of `logits`, as two rows.

    This is Platt scaling (Platt 1999). The offset undoes class weights and label smoothing.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_scales, offsets = parameters.reshape(2, -1)
        scaled = logits * np.exp(log_scales)
        loss = -weights @ compute_binary_log_likelihood(positives, negatives, scaled + offsets)
        residuals = (positives + negatives) * expit(scaled + offsets) - positives
        gradient = np.concatenate([weights @ (residuals * scaled), weights @ residuals])
        penalty_gradient = _SCALING_PENALTY * parameters
        return loss + penalty_gradient @ parameters / 2, gradient + penalty_gradient

    initial = np.zeros(2 * logits.shape[1])
    result = minimize(compute_loss_and_gradient, initial, method="L-BFGS-B", jac=True)
    log_scales, offsets = result.x.reshape(2, -1)
    return np.stack([np.exp(log_scales), offsets])
