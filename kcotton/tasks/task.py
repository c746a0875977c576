"""The interface between a kind of label and the code that trains on it and scores it."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kcotton.datasets.healthy import get_healthy_classes
from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.utils.errors import KcottonError

type Tensor = Any
"""A Keras tensor. This package imports Keras only inside the methods that take one."""

NO_GRADE = -1
"""The grade index of a photo that has labels but no grade."""
_PLAIN_SCHEMA = LabelSchema()
# Temperatures from 0.08 to 20, far wider than any head has needed.
_LOG_TEMPERATURE_BOUNDS = (-2.5, 3)


def create_multi_hot(indices: Sequence[int], class_count: int) -> Tensor:
    """Return a float32 tensor of length `class_count` that is 1 at `indices`."""
    from keras import ops

    values = [float(index in indices) for index in range(class_count)]
    return ops.convert_to_tensor(values, "float32")


class MetricArrays(NamedTuple):
    """Metrics by name. The first axis of each array is the weighting."""

    overall: dict[str, np.ndarray]
    by_class: dict[str, np.ndarray]
    """One column for each class or, if there are no classes, for each grade."""
    confusion: np.ndarray
    """True by predicted. With several labels there is a 2 by 2 matrix for each class."""
    grade_confusion: np.ndarray | None = None


class Task(abc.ABC):
    """Gives the targets, loss, activation, decision and metrics for one kind of label.

    `labels` are integer arrays from `encode_labels`, with one row for each photo. Probabilities and
    targets have the classes and then the grades on their last axis, and other axes broadcast.
    `healthy` holds the indices of the healthy classes, which only single-label data has.

    Args:
        schema: The kind of labels, and the grades.
        classes: The class names.
        thresholds: With several labels, the probability from which each class is predicted.
    """

    def __init__(
        self,
        schema: LabelSchema = _PLAIN_SCHEMA,
        classes: Sequence[str] = (),
        thresholds: Sequence[float] = (),
    ) -> None:
        self.schema, self.classes, self.thresholds = schema, list(classes), tuple(thresholds)

    def get_config(self) -> dict[str, Any]:
        """Return the JSON object from which `load_task` recreates this task."""
        return {
            "schema": self.schema.model_dump(mode="json"),
            "classes": list(self.classes),
            "thresholds": list(self.thresholds),
        }

    @property
    def logit_count(self) -> int:
        """One logit for each class, then one for each boundary between two grades."""
        return len(self.classes) + max(len(self.schema.grades) - 1, 0)

    @property
    def binary_logit_count(self) -> int:
        """The number of trailing logits that have a sigmoid each. The others share a softmax."""
        return self.logit_count - (len(self.classes) if self.schema.kind == "single_label" else 0)

    @property
    def probability_count(self) -> int:
        return len(self.classes) + len(self.schema.grades)

    # Labels

    def encode_labels(self, texts: Iterable[str]) -> np.ndarray:
        """Return the `labels` for canonical `texts`.

        Raises:
            KcottonError: If a text has a label that is not in `classes`.
        """
        annotations = [self.schema.parse_annotation(str(text)) for text in texts]
        names = {name for annotation in annotations for name in annotation.labels}
        if unknown_names := sorted(names - set(self.classes)):
            raise KcottonError(
                f"The label {unknown_names[0]!r} is not one of the model's: "
                f"{', '.join(self.classes or self.schema.grades)}."
            )
        return self.encode_annotations(annotations)

    def decode_labels(self, labels: np.ndarray) -> list[str]:
        """Return the canonical text of each row of `labels`."""
        masks, grade_indices = self.get_label_mask(labels), self.get_grade_indices(labels)
        return [
            self.schema.format_annotation(
                Annotation(
                    tuple(self.classes[index] for index in np.flatnonzero(mask)),
                    None if grade_index == NO_GRADE else self.schema.grades[grade_index],
                )
            )
            for mask, grade_index in zip(masks, grade_indices, strict=True)
        ]

    @abc.abstractmethod
    def encode_annotations(self, annotations: Sequence[Annotation]) -> np.ndarray:
        """Return the `labels` for `annotations`."""

    @abc.abstractmethod
    def get_label_mask(self, labels: np.ndarray) -> np.ndarray:
        """Return whether each photo has each class, `[photos, classes]`."""

    def get_grade_indices(self, labels: np.ndarray) -> np.ndarray:
        """Return each photo's index into `schema.grades`, or `NO_GRADE`."""
        return np.full(len(labels), NO_GRADE)

    def get_strata(self, labels: np.ndarray) -> np.ndarray:
        """Return the index of the class or grade under which each photo counts when balancing."""
        return labels

    def find_healthy_indices(self, names: Sequence[str] | None = None) -> list[int]:
        """Return `healthy`: the indices of the classes `names`, or of those with a healthy name."""
        if self.schema.kind != "single_label":
            return []
        return [self.classes.index(name) for name in get_healthy_classes(self.classes, names)]

    @abc.abstractmethod
    def is_healthy(self, labels: np.ndarray, healthy: Sequence[int]) -> np.ndarray:
        """Return whether each row of `labels` denotes a healthy photo."""

    # Training

    @abc.abstractmethod
    def encode_targets(
        self, labels: np.ndarray, class_count: int | None = None, smoothing: float = 0.0
    ) -> np.ndarray:
        """Return the target probabilities for `labels`, with label `smoothing`.

        `class_count` overrides `len(classes)` for single-label data, which may have subclasses.
        """

    @abc.abstractmethod
    def compute_prior_logits(self, target_sums: np.ndarray, total: float) -> np.ndarray:
        """Return the logits of the mean target, from the sum of `total` photos' targets."""

    @abc.abstractmethod
    def compute_loss(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Return each example's training loss, as a Keras tensor."""

    @abc.abstractmethod
    def compute_accuracy(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Return each example's accuracy, as a Keras tensor, for the learning curves."""

    # The `Decision` layer

    @abc.abstractmethod
    def apply_activation(self, logits: Tensor) -> Tensor:
        """Return the probabilities, as a Keras tensor."""

    @abc.abstractmethod
    def is_ambiguous(self, probabilities: Tensor, confidence: float) -> Tensor:
        """Return a `[batch, 1]` mask of the predictions that are less likely than `confidence`."""

    @abc.abstractmethod
    def predicts_healthy(self, logits: Tensor, healthy: Sequence[int]) -> Tensor:
        """Return a `[batch, 1]` mask of the predictions that are healthy."""

    @abc.abstractmethod
    def compute_healthy_log_odds(self, logits: Tensor, healthy: Sequence[int]) -> Tensor:
        """Return the `[batch, 1]` log-odds of healthy against diseased."""

    # Predictions and metrics

    @abc.abstractmethod
    def compute_log_likelihood(self, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the log-likelihood of each example's targets."""

    @abc.abstractmethod
    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Apply the output activation."""

    def decode_probabilities(self, scores: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Return the probabilities from `scores`, which are their rounded products with `scale`."""
        return np.asarray(scores / scores.sum(axis=1, keepdims=True))

    @abc.abstractmethod
    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Apply the decision rule, without abstention."""

    @abc.abstractmethod
    def compute_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probability that is reported with each prediction."""

    def is_correct(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return whether all of each example's classes are correct or, if none exist, its grade."""
        return np.asarray(self.predict_labels(probabilities) == labels)

    @abc.abstractmethod
    def compute_metrics(
        self, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> MetricArrays:
        """Return every metric for each row of `weights`, which is `[weightings, photos]`.

        An undefined metric is NaN.
        """

    # Calibration

    def fit_temperature(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
        """Return the temperature that minimizes the weighted loss of `logits` on `labels`.

        This is temperature scaling, from Guo et al. 2017, arXiv:1706.04599.
        """
        from scipy.optimize import minimize_scalar

        # As in Platt scaling, smoothed targets prevent overconfidence on a few correct photos.
        targets = self.encode_targets(labels, logits.shape[1], smoothing=1 / (weights.sum() + 2))

        def compute_mean_loss(log_temperature: float) -> float:
            log_likelihoods = self.compute_log_likelihood(targets, logits / np.exp(log_temperature))
            return float(np.average(-log_likelihoods, weights=weights))

        result = minimize_scalar(
            compute_mean_loss, bounds=_LOG_TEMPERATURE_BOUNDS, method="bounded"
        )
        return float(np.exp(result.x))

    def fit_logit_scaling(
        self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return the scale and the offset that calibrate each of `logits`, as two rows."""
        return np.stack([np.ones(logits.shape[1]), np.zeros(logits.shape[1])])

    def fit_thresholds(
        self, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> "Task":
        """Return this task with `thresholds` that are fitted on calibrated `probabilities`."""
        return self
