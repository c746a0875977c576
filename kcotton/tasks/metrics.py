"""Weighted metrics that several tasks share. `weights` are `[weightings, photos]`.

scikit-learn accepts one `sample_weight` per call, which is too slow for a bootstrap. The tests
check that the two implementations agree.
"""

import numpy as np

from kcotton.tasks.task import MetricArrays


@np.errstate(invalid="ignore", divide="ignore")
def compute_one_vs_rest_metrics(
    probabilities: np.ndarray, is_true: np.ndarray, is_predicted: np.ndarray, weights: np.ndarray
) -> MetricArrays:
    """Return each class's metrics and their averages, from `[photos, classes]` arrays."""
    true_positives, false_negatives, false_positives, true_negatives = (
        weights @ (true_mask & predicted_mask)
        for true_mask in (is_true, ~is_true)
        for predicted_mask in (is_predicted, ~is_predicted)
    )
    true_counts = true_positives + false_negatives
    predicted_counts = true_positives + false_positives
    aucs = [
        _compute_auc(scores, is_positive, weights)
        for scores, is_positive in zip(probabilities.T, is_true.T, strict=True)
    ]
    by_class = {
        "precision": np.nan_to_num(true_positives / predicted_counts),
        "recall": true_positives / true_counts,
        "f1": 2 * true_positives / (true_counts + predicted_counts),
        "auc": np.stack(aucs, axis=1),
        "specificity": true_negatives / (true_negatives + false_positives),
        "npv": true_negatives / (true_negatives + false_negatives),
        "brier": weights @ (probabilities - is_true) ** 2 / weights.sum(axis=1, keepdims=True),
    }
    is_exact = (is_true == is_predicted).all(axis=1)
    correct_weights = weights @ is_exact
    overall = {"accuracy": correct_weights / (correct_weights + weights @ ~is_exact)}
    for average, class_weights in (("macro", true_counts > 0), ("weighted", true_counts)):
        for name in ("precision", "recall", "f1", "auc"):
            terms = np.where(true_counts > 0, by_class[name] * class_weights, 0)
            overall[f"{average}_{name}"] = terms.sum(axis=1) / class_weights.sum(axis=1)
    overall["brier"] = by_class["brier"].sum(axis=1)
    cells = np.stack([true_negatives, false_positives, false_negatives, true_positives], axis=-1)
    return MetricArrays(overall, by_class, cells.reshape(len(weights), -1, 2, 2))


@np.errstate(invalid="ignore", divide="ignore")
def compute_multiclass_metrics(
    probabilities: np.ndarray, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray
) -> MetricArrays:
    """Return the metrics of `predictions` against `labels`, which are both class indices."""
    class_count = probabilities.shape[1]
    one_hot = np.eye(class_count, dtype=bool)
    overall, by_class, *_ = compute_one_vs_rest_metrics(
        probabilities, one_hot[labels], one_hot[predictions], weights
    )
    cell_indices = labels * class_count + predictions
    confusion = np.array([np.bincount(cell_indices, row, class_count**2) for row in weights])
    confusion = confusion.reshape(-1, class_count, class_count)
    true_shares, predicted_shares = (
        counts / counts.sum(axis=1, keepdims=True)
        for counts in (confusion.sum(axis=2), confusion.sum(axis=1))
    )
    expected_accuracy = (true_shares * predicted_shares).sum(axis=1)
    impurities = (1 - (true_shares**2).sum(axis=1)) * (1 - (predicted_shares**2).sum(axis=1))
    gain = overall["accuracy"] - expected_accuracy
    overall["balanced_accuracy"] = overall["macro_recall"]
    overall["kappa"] = gain / (1 - expected_accuracy)
    overall["mcc"] = gain / np.sqrt(impurities)
    return MetricArrays(overall, by_class, confusion)


@np.errstate(invalid="ignore", divide="ignore")
def compute_grade_metrics(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """Return the metrics of `[weightings, grades, grades]` matrices. Errors count grade steps."""
    ranks = np.arange(confusion.shape[1])
    errors = np.abs(ranks[:, None] - ranks)
    shares = confusion / confusion.sum(axis=(1, 2), keepdims=True)
    chance_shares = shares.sum(axis=2, keepdims=True) * shares.sum(axis=1, keepdims=True)
    return {
        "grade.accuracy": 1 - np.tensordot(shares, errors > 0),
        "grade.within_one": 1 - np.tensordot(shares, errors > 1),
        "grade.quadratic_kappa": (
            1 - np.tensordot(shares, errors**2) / np.tensordot(chance_shares, errors**2)
        ),
        "grade.mean_error": np.tensordot(shares, errors),
    }


def _compute_auc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the ROC AUC of `scores` for each row of `weights`. A tie counts as 0.5."""
    ranks = np.unique(scores, return_inverse=True)[1]
    positives = np.array([np.bincount(ranks, row * is_positive) for row in weights])
    negatives = np.array([np.bincount(ranks, row * ~is_positive) for row in weights])
    negatives_below = negatives.cumsum(axis=1) - negatives / 2
    pair_count = positives.sum(axis=1) * negatives.sum(axis=1)
    return np.asarray((positives * negatives_below).sum(axis=1) / pair_count)
