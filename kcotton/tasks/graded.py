"""A grade beside the classes of a single-label or multi-label task."""

from collections.abc import Sequence

import numpy as np

from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.tasks.ordinal import OrdinalTask
from kcotton.tasks.task import MetricArrays, Task, Tensor


class GradedTask(Task):
    """Concatenates `class_task` and an `OrdinalTask`. The last column of `labels` is the grade.

    The classes alone decide whether a prediction is healthy or correct, and give its confidence.
    """

    def __init__(self, schema: LabelSchema, class_task: Task) -> None:
        super().__init__(schema, class_task.classes, class_task.thresholds)
        self.class_task = class_task
        self.grade_task = OrdinalTask(LabelSchema(kind="grade_only", grades=schema.grades))

    def _split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classes' and the grades' part of logits, probabilities or targets."""
        return values[..., : len(self.classes)], values[..., len(self.classes) :]

    def _get_class_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels[..., :-1] if self.schema.kind == "multi_label" else labels[..., 0]

    def encode_annotations(self, annotations: Sequence[Annotation]) -> np.ndarray:
        tasks = self.class_task, self.grade_task
        return np.column_stack([task.encode_annotations(annotations) for task in tasks])

    def get_label_mask(self, labels: np.ndarray) -> np.ndarray:
        return self.class_task.get_label_mask(self._get_class_labels(labels))

    def get_grade_indices(self, labels: np.ndarray) -> np.ndarray:
        return labels[..., -1]

    def get_strata(self, labels: np.ndarray) -> np.ndarray:
        return self.class_task.get_strata(self._get_class_labels(labels))

    def is_healthy(self, labels: np.ndarray, healthy: Sequence[int]) -> np.ndarray:
        return self.class_task.is_healthy(self._get_class_labels(labels), healthy)

    def encode_targets(
        self, labels: np.ndarray, class_count: int | None = None, smoothing: float = 0.0
    ) -> np.ndarray:
        parts = (
            self.class_task.encode_targets(self._get_class_labels(labels), smoothing=smoothing),
            self.grade_task.encode_targets(self.get_grade_indices(labels), smoothing=smoothing),
        )
        return np.concatenate(parts, axis=-1)

    def compute_prior_logits(self, target_sums: np.ndarray, total: float) -> np.ndarray:
        class_sums, grade_sums = self._split(target_sums)
        parts = (
            self.class_task.compute_prior_logits(class_sums, total),
            self.grade_task.compute_prior_logits(grade_sums, total),
        )
        return np.concatenate(parts)

    def compute_loss(self, targets: Tensor, logits: Tensor) -> Tensor:
        class_arguments, grade_arguments = zip(*map(self._split, (targets, logits)), strict=True)
        class_loss = self.class_task.compute_loss(*class_arguments)
        return class_loss + self.grade_task.compute_loss(*grade_arguments)

    def compute_accuracy(self, targets: Tensor, logits: Tensor) -> Tensor:
        return self.class_task.compute_accuracy(self._split(targets)[0], self._split(logits)[0])

    def apply_activation(self, logits: Tensor) -> Tensor:
        from keras import ops

        class_logits, grade_logits = self._split(logits)
        parts = [
            self.class_task.apply_activation(class_logits),
            self.grade_task.apply_activation(grade_logits),
        ]
        return ops.concatenate(parts, axis=-1)

    def is_ambiguous(self, probabilities: Tensor, confidence: float) -> Tensor:
        return self.class_task.is_ambiguous(self._split(probabilities)[0], confidence)

    def predicts_healthy(self, logits: Tensor, healthy: Sequence[int]) -> Tensor:
        return self.class_task.predicts_healthy(self._split(logits)[0], healthy)

    def compute_healthy_log_odds(self, logits: Tensor, healthy: Sequence[int]) -> Tensor:
        return self.class_task.compute_healthy_log_odds(self._split(logits)[0], healthy)

    def compute_log_likelihood(self, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
        class_arguments, grade_arguments = zip(*map(self._split, (targets, logits)), strict=True)
        class_term = self.class_task.compute_log_likelihood(*class_arguments)
        return np.asarray(class_term + self.grade_task.compute_log_likelihood(*grade_arguments))

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        class_logits, grade_logits = self._split(logits)
        parts = (
            self.class_task.compute_probabilities(class_logits),
            self.grade_task.compute_probabilities(grade_logits),
        )
        return np.concatenate(parts, axis=-1)

    def decode_probabilities(self, scores: np.ndarray, scale: np.ndarray) -> np.ndarray:
        class_scores, grade_scores = self._split(scores)
        parts = (
            self.class_task.decode_probabilities(class_scores, scale),
            self.grade_task.decode_probabilities(grade_scores, scale),
        )
        return np.concatenate(parts, axis=-1)

    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        class_probabilities, grade_probabilities = self._split(probabilities)
        class_labels = self.class_task.predict_labels(class_probabilities)
        return np.column_stack([class_labels, self.grade_task.predict_labels(grade_probabilities)])

    def compute_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return self.class_task.compute_confidence(self._split(probabilities)[0])

    def is_correct(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        class_labels = self._get_class_labels(labels)
        return self.class_task.is_correct(self._split(probabilities)[0], class_labels)

    def compute_metrics(
        self, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> MetricArrays:
        class_probabilities, grade_probabilities = self._split(probabilities)
        metrics = self.class_task.compute_metrics(
            class_probabilities, self._get_class_labels(labels), weights
        )
        overall, _, confusion, _ = self.grade_task.compute_metrics(
            grade_probabilities, self.get_grade_indices(labels), weights
        )
        grade_metrics = {name: overall[name] for name in overall if name.startswith("grade.")}
        return metrics._replace(overall=metrics.overall | grade_metrics, grade_confusion=confusion)

    def fit_temperature(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
        class_labels = self._get_class_labels(labels)
        return self.class_task.fit_temperature(self._split(logits)[0], class_labels, weights)

    def fit_logit_scaling(
        self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        class_logits, grade_logits = self._split(logits)
        parts = (
            self.class_task.fit_logit_scaling(
                class_logits, self._get_class_labels(labels), weights
            ),
            self.grade_task.fit_logit_scaling(
                grade_logits, self.get_grade_indices(labels), weights
            ),
        )
        return np.concatenate(parts, axis=-1)

    def fit_thresholds(
        self, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Task:
        class_task = self.class_task.fit_thresholds(
            self._split(probabilities)[0], self._get_class_labels(labels), weights
        )
        return GradedTask(self.schema, class_task)
