"""Multi-label classification: a photo has any number of diseases, and is healthy with none."""

from collections.abc import Sequence

import numpy as np

from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.tasks import binary
from kcotton.tasks.metrics import compute_one_vs_rest_metrics
from kcotton.tasks.task import MetricArrays, Task, Tensor

_DEFAULT_THRESHOLD, _MIN_THRESHOLD = 0.5, 0.25


class MultiLabelTask(Task):
    """A sigmoid and a threshold for each class. `labels` are 0 or 1, `[photos, classes]`.

    A prediction's confidence is the probability of its likeliest disease or, if it is healthy, of
    that disease's absence. It is ambiguous only if it may be wrong about whether there is any
    disease, since the thresholds already decide each one.
    """

    def __init__(
        self, schema: LabelSchema, classes: Sequence[str], thresholds: Sequence[float] = ()
    ) -> None:
        super().__init__(schema, classes, tuple(thresholds) or [_DEFAULT_THRESHOLD] * len(classes))

    def encode_annotations(self, annotations: Sequence[Annotation]) -> np.ndarray:
        rows = [[name in annotation.labels for name in self.classes] for annotation in annotations]
        return np.array(rows, int).reshape(len(annotations), len(self.classes))

    def get_label_mask(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(bool)

    def get_strata(self, labels: np.ndarray) -> np.ndarray:
        """Count a photo under its rarest class, so that a rare combination forms no stratum."""
        rarity = len(labels) + 1 - labels.sum(axis=0)
        return np.where(labels.any(axis=1), (labels * rarity).argmax(axis=1), len(self.classes))

    def is_healthy(self, labels: np.ndarray, healthy: Sequence[int]) -> np.ndarray:
        return np.asarray(~labels.any(axis=-1))

    def encode_targets(
        self, labels: np.ndarray, class_count: int | None = None, smoothing: float = 0.0
    ) -> np.ndarray:
        return np.asarray(labels * (1 - smoothing) + smoothing / 2, "float32")

    def compute_prior_logits(self, target_sums: np.ndarray, total: float) -> np.ndarray:
        return binary.compute_log_odds(target_sums, total - target_sums)

    def compute_loss(self, targets: Tensor, logits: Tensor) -> Tensor:
        return binary.compute_binary_loss(targets, 1 - targets, logits)

    def compute_accuracy(self, targets: Tensor, logits: Tensor) -> Tensor:
        from keras import ops

        return ops.min(ops.cast(ops.equal(logits > 0, targets > 0.5), "float32"), axis=-1)

    def apply_activation(self, logits: Tensor) -> Tensor:
        from keras import ops

        return ops.sigmoid(logits)

    def is_ambiguous(self, probabilities: Tensor, confidence: float) -> Tensor:
        from keras import ops

        top = ops.max(probabilities, -1, keepdims=True)
        # The probability of no disease, if the diseases are independent.
        no_disease = ops.exp(ops.sum(ops.log(1 - probabilities + 1e-6), -1, keepdims=True))
        return 1 - ops.where(self._has_no_label(probabilities), top, no_disease) < confidence

    def predicts_healthy(self, logits: Tensor, healthy: Sequence[int]) -> Tensor:
        return self._has_no_label(self.apply_activation(logits))

    def _has_no_label(self, probabilities: Tensor) -> Tensor:
        from keras import ops

        thresholds = ops.convert_to_tensor(list(self.thresholds), "float32")
        return ops.max(probabilities - thresholds, -1, keepdims=True) < 0

    def compute_healthy_log_odds(self, logits: Tensor, healthy: Sequence[int]) -> Tensor:
        from keras import ops

        return -ops.logsumexp(logits, -1, keepdims=True)

    def compute_log_likelihood(self, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return binary.compute_binary_log_likelihood(targets, 1 - targets, logits)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        from scipy.special import expit

        return np.asarray(expit(logits))

    def decode_probabilities(self, scores: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(scores / scale, 0, 1))

    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities >= self.thresholds, int)

    def compute_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        top = probabilities.max(axis=-1)
        return np.where(self.predict_labels(probabilities).any(axis=-1), top, 1 - top)

    def is_correct(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.asarray((self.predict_labels(probabilities) == labels).all(axis=-1))

    def compute_metrics(
        self, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> MetricArrays:
        is_predicted = self.predict_labels(probabilities).astype(bool)
        metrics = compute_one_vs_rest_metrics(
            probabilities, labels.astype(bool), is_predicted, weights
        )
        metrics.overall["exact_match"] = metrics.overall["accuracy"]
        return metrics

    def fit_logit_scaling(
        self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        targets = self.encode_targets(labels, smoothing=1 / (weights.sum() + 2))
        return binary.fit_platt_scaling(targets, 1 - targets, logits, weights)

    def fit_thresholds(
        self, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Task:
        """Set each class's threshold to half of its best F1.

        For calibrated probabilities that maximizes F1 (Lipton et al. 2014, arXiv:1402.1892), and it
        varies far less between samples than the threshold that was best on this one.
        """
        order = np.argsort(-probabilities, axis=0)
        true_positives = (np.take_along_axis(labels, order, 0) * weights[order]).cumsum(axis=0)
        f1_scores = 2 * true_positives / (weights[order].cumsum(axis=0) + true_positives[-1])
        thresholds = np.where(
            labels.any(axis=0),
            np.maximum(f1_scores.max(axis=0) / 2, _MIN_THRESHOLD),
            _DEFAULT_THRESHOLD,
        )
        return MultiLabelTask(self.schema, self.classes, thresholds.round(3).tolist())
