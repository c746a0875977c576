"""The layers after the head: the detectors, abstention and severity."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kcotton.annotations.label_maps import LEAF, LESION
from kcotton.layers.core import Shape, Tensor, register_layer, reshape_to_tokens
from kcotton.tasks.factory import load_task
from kcotton.tasks.scores import (
    AMBIGUOUS,
    MAYBE_DAMAGED,
    NO_LEAF,
    NOT_MEASURED,
    TOO_FAR,
    UNFAMILIAR,
)
from kcotton.tasks.task import create_multi_hot

LINEAR_DETECTORS = ("damage", "too_far", "declined")
DETECTORS = (*LINEAR_DETECTORS, "subject", "distance")
"""The columns of the output of `Detectors`."""
_LEVELS = {
    "damage": MAYBE_DAMAGED,
    "too_far": TOO_FAR,
    "subject": UNFAMILIAR,
    "declined": UNFAMILIAR,
    "distance": UNFAMILIAR,
}
# The damage score of a map is the mean over this fraction of its positions, the highest ones.
_TOP_POSITION_FRACTION = 1 / 32
# A clamped logit is this far from 0, so that rounded probabilities give the same grade.
_MIN_TIED_LOGIT = 0.1
# A leaf that covers a smaller fraction of the image has too few pixels to measure.
_MIN_LEAF_FRACTION = 0.02


def concatenate_unit_vectors(vectors: list[Tensor]) -> Tensor:
    """Concatenate the vectors after L2 normalization, so that each has the same weight."""
    scaled = [v * ops.rsqrt(ops.sum(v * v, axis=-1, keepdims=True) + 1e-12) for v in vectors]
    return ops.concatenate(scaled, axis=-1)


def count_top_positions(position_count: int) -> int:
    """Return the number of a map's positions that its damage score averages."""
    return max(1, round(position_count * _TOP_POSITION_FRACTION))


@register_layer
class Detectors(keras.layers.Layer):
    """Computes one score for each of `DETECTORS` from a list of taps.

    A higher score is more reason to abstain. Each of `LINEAR_DETECTORS` is a linear head, `subject`
    is the maximum of several, and `distance` is the log of the squared distance from a subspace.
    `training.detectors` fits the weights.

    Args:
        rank: The dimension of that subspace.
        subject_head_count: The number of linear heads of `subject`.
        map_count: The number of feature maps that follow the vectors in the inputs. Each adds to
            `damage` the top scores of a linear head at its positions.
    """

    def __init__(
        self, rank: int, subject_head_count: int = 1, map_count: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.rank, self.subject_head_count = rank, subject_head_count
        self.map_count = map_count

    def build(self, shapes: list[Shape]) -> None:
        vector_count = len(shapes) - self.map_count
        width = sum(shape[-1] for shape in shapes[:vector_count])
        head_count = len(LINEAR_DETECTORS) + self.subject_head_count
        weight_shapes = {
            # The mean of the vectors in training, which heatmaps use as their baseline.
            "typical": (width,),
            "kernel": (width, head_count),
            "bias": (head_count,),
            "center": (width,),
            "scale": (width,),
            "basis": (width, self.rank),
        }
        for name, shape in weight_shapes.items():
            setattr(self, name, self.add_weight(shape, "zeros", trainable=False, name=name))
        self.map_kernels = [
            self.add_weight((shape[-1], 1), "zeros", trainable=False, name=f"map_kernel{index}")
            for index, shape in enumerate(shapes[vector_count:])
        ]

    def call(self, taps: list[Tensor]) -> Tensor:
        vector_count = len(taps) - self.map_count
        vectors, maps = taps[:vector_count], taps[vector_count:]
        # Centering first keeps the products small, and so accurate with rounded weights.
        centered = concatenate_unit_vectors(vectors) - self.center
        squared_norm, projected_norm = (
            ops.sum(x * x, axis=-1, keepdims=True)
            for x in (centered * self.scale, ops.matmul(centered, self.basis))
        )
        distance = ops.log(ops.relu(squared_norm - projected_norm) + 1e-6)
        scores = ops.matmul(centered, self.kernel) + self.bias
        subject = ops.max(scores[:, len(LINEAR_DETECTORS) :], axis=-1, keepdims=True)
        damage, other_scores = scores[:, :1], scores[:, 1 : len(LINEAR_DETECTORS)]
        for feature_map, kernel in zip(maps, self.map_kernels, strict=True):
            position_scores = ops.matmul(reshape_to_tokens(feature_map), kernel)[..., 0]
            top_scores, _ = ops.top_k(
                position_scores, count_top_positions(position_scores.shape[1])
            )
            damage = damage + ops.mean(top_scores, axis=-1, keepdims=True)
        return ops.concatenate([damage, other_scores, subject, distance], axis=-1)

    def compute_output_shape(self, shapes: list[Shape]) -> Shape:
        return (shapes[0][0], len(DETECTORS))


@register_layer
class Decision(keras.layers.Layer):
    """Turns logits and detector scores into the scores that `tasks/scores.py` describes.

    Its config also stores a saved model's class names and its `enhance` flag.

    Args:
        classes: The class names.
        temperature: The divisor of the logits.
        confidence: The probability below which a prediction is `AMBIGUOUS`.
        thresholds: By detector name, the score above which the model abstains.
        healthy: The indices of the healthy classes.
        healthy_thresholds: Like `thresholds`, but only for photos that are predicted healthy.
        min_healthy_log_odds: The calibrated log-odds below which those are `MAYBE_DAMAGED`.
        enhance: Whether photos need CLAHE and denoising first.
        task_config: The result of `Task.get_config`. The default is one class for each photo.
        logit_scaling: A list of scales and a list of offsets, applied after `temperature`.
        ties_grade_to_health: Whether a photo gets the lowest grade exactly if its classes are
            healthy, so that an answer cannot contradict itself. Unless `confidence` is 0, a photo
            with healthy classes and a higher grade keeps that grade and is `MAYBE_DAMAGED`.
    """

    def __init__(
        self,
        classes: Sequence[str],
        temperature: float = 1.0,
        confidence: float = 0.0,
        thresholds: Mapping[str, float] | None = None,
        healthy: Sequence[int] = (),
        healthy_thresholds: Mapping[str, float] | None = None,
        min_healthy_log_odds: float | None = None,
        enhance: bool = False,
        task_config: Mapping[str, Any] | None = None,
        logit_scaling: Sequence[Sequence[float]] = (),
        ties_grade_to_health: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.task = load_task(task_config, classes)
        self.logit_scaling = tuple(map(tuple, logit_scaling))
        self.ties_grade_to_health = ties_grade_to_health
        self.classes, self.healthy, self.enhance = tuple(classes), tuple(healthy), enhance
        self.temperature, self.confidence = temperature, confidence
        self.thresholds = dict(thresholds or {})
        self.healthy_thresholds = dict(healthy_thresholds or {})
        self.min_healthy_log_odds = min_healthy_log_odds

    @property
    def task_config(self) -> dict[str, Any]:
        return self.task.get_config()

    def calibrate_logits(self, logits: Tensor) -> Tensor:
        """Return the logits that the task's activation takes, from the head's."""
        logits = logits / self.temperature
        if not self.logit_scaling:
            return logits
        scales, offsets = (ops.convert_to_tensor([*row], "float32") for row in self.logit_scaling)
        return logits * scales + offsets

    def call(self, inputs: list[Tensor]) -> Tensor:
        logits, detector_scores = inputs
        logits = self.calibrate_logits(logits)
        predicts_healthy = _cast_to_float(self.task.predicts_healthy(logits, self.healthy))
        is_contradictory = ops.zeros_like(predicts_healthy)
        if self.ties_grade_to_health:
            if self.confidence:
                grade_logit = logits[:, len(self.classes) : len(self.classes) + 1]
                is_contradictory = predicts_healthy * _cast_to_float(grade_logit > 0)
            sign = 1 - 2 * (predicts_healthy - is_contradictory)
            logits = self._clamp_lowest_grade_logit(logits, sign)
        probabilities = self.task.apply_activation(logits)
        is_ambiguous = _cast_to_float(self.task.is_ambiguous(probabilities, self.confidence))

        # Each is 1 where its reason applies.
        flags = dict.fromkeys(_LEVELS.values(), ops.zeros_like(is_ambiguous))
        flags[MAYBE_DAMAGED] = is_contradictory
        for thresholds, mask in ((self.thresholds, 1), (self.healthy_thresholds, predicts_healthy)):
            for name, threshold in thresholds.items():
                index = DETECTORS.index(name)
                is_above = _cast_to_float(detector_scores[:, index : index + 1] > threshold)
                flags[_LEVELS[name]] = ops.maximum(flags[_LEVELS[name]], mask * is_above)
        if self.min_healthy_log_odds is not None:
            log_odds = self.task.compute_healthy_log_odds(logits, self.healthy)
            is_below = _cast_to_float(log_odds < self.min_healthy_log_odds)
            flags[MAYBE_DAMAGED] = ops.maximum(flags[MAYBE_DAMAGED], predicts_healthy * is_below)
        flags[AMBIGUOUS] = is_ambiguous

        not_sure = ops.zeros_like(is_ambiguous)
        # A later reason overrides an earlier one.
        for level in (AMBIGUOUS, MAYBE_DAMAGED, TOO_FAR, UNFAMILIAR):
            not_sure = flags[level] * level + (1 - flags[level]) * not_sure
        return ops.concatenate([probabilities * (1 - not_sure), not_sure], axis=-1)

    def _clamp_lowest_grade_logit(self, logits: Tensor, sign: Tensor) -> Tensor:
        """Return `logits` in which the log-odds of a grade above the lowest have `sign`."""
        is_clamped = create_multi_hot([len(self.classes)], self.task.logit_count)
        return logits + is_clamped * sign * ops.relu(_MIN_TIED_LOGIT - sign * logits)

    def compute_output_shape(self, shapes: list[Shape]) -> Shape:
        return (shapes[0][0], self.task.probability_count + 1)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "classes": self.classes,
            "temperature": self.temperature,
            "confidence": self.confidence,
            "thresholds": dict(self.thresholds),
            "healthy": self.healthy,
            "healthy_thresholds": dict(self.healthy_thresholds),
            "min_healthy_log_odds": self.min_healthy_log_odds,
            "enhance": self.enhance,
            "task_config": self.task_config,
            "logit_scaling": self.logit_scaling,
            "ties_grade_to_health": self.ties_grade_to_health,
        }


def _cast_to_float(mask: Tensor) -> Tensor:
    return ops.cast(mask, "float32")


@register_layer
class Severity(keras.layers.Layer):
    """Computes lesion area over leaf area from pixel probabilities. See `tasks/scores.py`."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        regions, scores = inputs
        one_hot = ops.cast(regions >= ops.max(regions, -1, keepdims=True), "float32")
        areas = ops.mean(one_hot, axis=(1, 2))
        lesion_area = areas[:, LESION : LESION + 1]
        leaf_area = areas[:, LEAF : LEAF + 1] + lesion_area
        severity = ops.where(
            leaf_area < _MIN_LEAF_FRACTION, NO_LEAF, lesion_area / (leaf_area + 1e-9)
        )
        # The levels above this are `UNFAMILIAR` and `TOO_FAR`.
        is_unmeasurable = scores[:, -1:] > (MAYBE_DAMAGED + UNFAMILIAR) / 2
        return ops.where(is_unmeasurable, NOT_MEASURED, severity)

    def compute_output_shape(self, shapes: list[Shape]) -> Shape:
        return (shapes[0][0], 1)
