"""Single-label classification: each photo has exactly one class."""

from collections.abc import Sequence

import numpy as np

from kcotton.datasets.label_schema import Annotation
from kcotton.tasks.metrics import compute_multiclass_metrics
from kcotton.tasks.task import MetricArrays, Task, Tensor, create_multi_hot


class SingleLabelTask(Task):
    """One-hot targets, cross-entropy, softmax and argmax. A label is a class index."""

    def encode_annotations(self, annotations: Sequence[Annotation]) -> np.ndarray:
        indices = {name: index for index, name in enumerate(self.classes)}
        return np.array([indices[annotation.labels[0]] for annotation in annotations], int)

    def get_label_mask(self, labels: np.ndarray) -> np.ndarray:
        return np.asarray(labels[:, None] == np.arange(len(self.classes)))

    def is_healthy(self, labels: np.ndarray, healthy: Sequence[int]) -> np.ndarray:
        return np.isin(labels, healthy)

    def encode_targets(
        self, labels: np.ndarray, class_count: int | None = None, smoothing: float = 0.0
    ) -> np.ndarray:
        class_count = class_count or len(self.classes)
        one_hot = np.eye(class_count, dtype="float32")[labels]
        return np.asarray(one_hot * (1 - smoothing) + smoothing / class_count)

    def compute_prior_logits(self, target_sums: np.ndarray, total: float) -> np.ndarray:
        # The floor avoids log(0) for a class with no samples in the fold.
        log_counts = np.log(np.maximum(target_sums, total * 1e-6))
        return np.asarray(log_counts - log_counts.max())

    def compute_loss(self, targets: Tensor, logits: Tensor) -> Tensor:
        from keras import ops

        return -ops.sum(targets * ops.log_softmax(logits), axis=-1)

    def compute_accuracy(self, targets: Tensor, logits: Tensor) -> Tensor:
        from keras import ops

        correct = ops.equal(ops.argmax(logits, axis=-1), ops.argmax(targets, axis=-1))
        return ops.cast(correct, "float32")

    def apply_activation(self, logits: Tensor) -> Tensor:
        from keras import ops

        return ops.softmax(logits)

    def is_ambiguous(self, probabilities: Tensor, confidence: float) -> Tensor:
        from keras import ops

        return ops.max(probabilities, -1, keepdims=True) < confidence

    def predicts_healthy(self, logits: Tensor, healthy: Sequence[int]) -> Tensor:
        from keras import ops

        healthy_logit, disease_logit = (
            ops.max(part, -1, keepdims=True) for part in _split_logits(logits, healthy)
        )
        return healthy_logit >= disease_logit

    def compute_healthy_log_odds(self, logits: Tensor, healthy: Sequence[int]) -> Tensor:
        from keras import ops

        healthy_logit, disease_logit = (
            ops.logsumexp(part, -1, keepdims=True) for part in _split_logits(logits, healthy)
        )
        return healthy_logit - disease_logit

    def compute_log_likelihood(self, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
        from scipy.special import log_softmax

        return np.asarray((targets * log_softmax(logits, axis=-1)).sum(axis=-1))

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        from scipy.special import softmax

        return np.asarray(softmax(logits, axis=-1))

    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities.argmax(axis=-1))

    def compute_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities.max(axis=-1))

    def compute_metrics(
        self, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> MetricArrays:
        predictions = self.predict_labels(probabilities)
        return compute_multiclass_metrics(probabilities, labels, predictions, weights)


SINGLE_LABEL = SingleLabelTask()
"""The task without class names, for code that needs only their indices."""


def _split_logits(logits: Tensor, healthy: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return `logits` with the diseases masked, and `logits` with the classes `healthy` masked."""
    is_healthy = create_multi_hot(healthy, logits.shape[-1])
    # The mask value, -1e4, is below any logit and is representable in float16.
    return logits - 1e4 * (1 - is_healthy), logits - 1e4 * is_healthy
