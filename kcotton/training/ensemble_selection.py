"""Selects models from their logits: collapse detection, and the ranking of ensemble members."""

import numpy as np

from kcotton.tasks.task import Task

# Collapse is undefined for a model that beats the majority class by less than this accuracy.
_MIN_ACCURACY_GAIN = 0.2


def has_collapsed(
    logits_before: np.ndarray,
    logits_after: np.ndarray,
    labels: np.ndarray,
    task: Task,
) -> bool:
    """Return whether `logits_after` lost half of the accuracy gain over the majority class."""
    majority_accuracy = np.bincount(task.get_strata(labels)).max() / len(labels)
    gain_before, gain_after = (
        task.is_correct(task.compute_probabilities(logits), labels).mean() - majority_accuracy
        for logits in (logits_before, logits_after)
    )
    return bool(gain_before >= _MIN_ACCURACY_GAIN and gain_after < gain_before / 2)


def rank_members(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, task: Task
) -> list[int]:
    """Return member indices by descending accuracy. `logits` is `[photos, members, classes]`."""
    correct = weights @ task.is_correct(task.compute_probabilities(logits), labels[:, None])
    targets = task.encode_targets(labels, logits.shape[-1])
    likelihood = weights @ task.compute_log_likelihood(targets[:, None], logits)
    return np.lexsort((-likelihood, -correct.round(6))).tolist()
