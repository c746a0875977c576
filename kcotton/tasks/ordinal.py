"""Ordinal classification: a photo has one of several ordered grades."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from kcotton.datasets.grades import is_healthy_grade, parse_grade_number
from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.tasks import binary
from kcotton.tasks.metrics import compute_grade_metrics, compute_multiclass_metrics
from kcotton.tasks.task import NO_GRADE, MetricArrays, Task, Tensor


def get_grade_values(schema: LabelSchema) -> np.ndarray:
    """Return the grades as numbers: their names if those all are, and otherwise their ranks."""
    numbers = list(map(parse_grade_number, schema.grades))
    return np.array(range(len(numbers)) if None in numbers else numbers, float)


def has_healthy_grade(schema: LabelSchema) -> bool:
    """Return whether the lowest grade is 0 or has a healthy name."""
    return any(map(is_healthy_grade, schema.grades[:1]))


class OrdinalTask(Task):
    """Logit `k` is the log-odds of a grade above `k` (Niu et al. 2016, doi:10.1109/CVPR.2016.532).

    A label is a grade's index. The prediction is the median grade, and its confidence is the
    probability of being within one grade, so doubt between neighbours is never ambiguous.
    """

    def __init__(self, schema: LabelSchema) -> None:
        super().__init__(schema)
        self._ranks = np.arange(len(schema.grades))
        # `_is_above[grade, boundary]`, which sums probabilities into cumulative ones.
        self._is_above = (self._ranks[:, None] > self._ranks[:-1]).astype("float32")
        self._is_near = (np.abs(self._ranks[:, None] - self._ranks) <= 1).astype("float32")

    def encode_annotations(self, annotations: Sequence[Annotation]) -> np.ndarray:
        indices = {name: index for index, name in enumerate(self.schema.grades)}
        return np.array(
            [NO_GRADE if grade is None else indices[grade] for _, grade in annotations], int
        )

    def get_label_mask(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros((len(labels), 0), bool)

    def get_grade_indices(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def is_healthy(self, labels: np.ndarray, healthy: Sequence[int]) -> np.ndarray:
        return np.asarray((labels == 0) & has_healthy_grade(self.schema))

    def encode_targets(
        self, labels: np.ndarray, class_count: int | None = None, smoothing: float = 0.0
    ) -> np.ndarray:
        """Smoothing moves probability to the neighbouring grades. `NO_GRADE` gives all zeros."""
        neighbours = self._is_near / self._is_near.sum(axis=1, keepdims=True)
        targets = np.eye(len(self._ranks)) * (1 - smoothing) + neighbours * smoothing
        return np.asarray(targets[labels] * (labels != NO_GRADE)[..., None], "float32")

    def _split_targets(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities above and below each boundary."""
        return targets @ self._is_above, targets @ (1 - self._is_above)

    def compute_prior_logits(self, target_sums: np.ndarray, total: float) -> np.ndarray:
        return binary.compute_log_odds(*self._split_targets(target_sums))

    def compute_loss(self, targets: Tensor, logits: Tensor) -> Tensor:
        above, below = (_multiply(targets, mask) for mask in (self._is_above, 1 - self._is_above))
        return binary.compute_binary_loss(above, below, logits)

    def compute_accuracy(self, targets: Tensor, logits: Tensor) -> Tensor:
        from keras import ops

        is_equal = ops.equal(logits > 0, _multiply(targets, self._is_above) > 0.5)
        return ops.min(ops.cast(is_equal, "float32"), axis=-1)

    def apply_activation(self, logits: Tensor) -> Tensor:
        from keras import ops

        columns = (logits[..., index : index + 1] for index in range(self.logit_count))
        # The running minimum makes the probabilities above the boundaries monotone.
        above = ops.sigmoid(ops.concatenate(list(accumulate(columns, ops.minimum)), axis=-1))
        zeros = above[..., :1] * 0
        return ops.concatenate([zeros + 1, above], -1) - ops.concatenate([above, zeros], -1)

    def is_ambiguous(self, probabilities: Tensor, confidence: float) -> Tensor:
        from keras import ops

        is_above = ops.cast(_multiply(probabilities, self._is_above) > 0.5, "float32")
        median = ops.sum(is_above, -1, keepdims=True)
        errors = ops.abs(median - ops.convert_to_tensor(self._ranks.astype("float32")))
        near_probabilities = probabilities * ops.cast(errors < 1.5, "float32")
        return ops.sum(near_probabilities, -1, keepdims=True) < confidence

    def predicts_healthy(self, logits: Tensor, healthy: Sequence[int]) -> Tensor:
        from keras import ops

        return ops.cast(logits[..., :1] <= 0, "float32") * float(has_healthy_grade(self.schema))

    def compute_healthy_log_odds(self, logits: Tensor, healthy: Sequence[int]) -> Tensor:
        return -logits[..., :1]

    def compute_log_likelihood(self, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return binary.compute_binary_log_likelihood(*self._split_targets(targets), logits)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        from scipy.special import expit

        above = expit(np.minimum.accumulate(logits, axis=-1))
        return np.asarray(np.diff(1 - above, axis=-1, prepend=0, append=1), logits.dtype)

    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray((probabilities @ self._is_above > 0.5).sum(axis=-1))

    def compute_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        is_near = self._is_near[self.predict_labels(probabilities)]
        return np.asarray((probabilities * is_near).sum(axis=-1))

    def compute_metrics(
        self, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> MetricArrays:
        graded_weights = weights * (labels != NO_GRADE)
        overall, by_grade, confusion, _ = compute_multiclass_metrics(
            probabilities, labels.clip(0), self.predict_labels(probabilities), graded_weights
        )
        overall |= compute_grade_metrics(confusion)
        return MetricArrays(overall, by_grade, confusion, confusion)

    def fit_logit_scaling(
        self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        targets = self.encode_targets(labels, smoothing=1 / (weights.sum() + 2))
        return binary.fit_platt_scaling(*self._split_targets(targets), logits, weights)


def _multiply(tensor: Tensor, matrix: np.ndarray) -> Tensor:
    """Return `tensor @ matrix` without a dense op, whose weights an export would quantize."""
    from keras import ops

    return ops.sum(ops.expand_dims(tensor, -1) * ops.convert_to_tensor(matrix), axis=-2)
