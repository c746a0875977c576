"""Layers that only models of formats 1 and 2 refer to. Importing this module registers them.

Keras names a saved model's weight groups after each layer's Python class, so the names stay.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kcotton.layers import core, decision, fusion
from kcotton.layers.core import Shape, Tensor
from kcotton.tasks.scores import AMBIGUOUS, MAYBE_DAMAGED, UNFAMILIAR
from kcotton.tasks.task import create_multi_hot

_SIGNALS = ("distance", "no_neighbour", "weak_evidence", "spread")
_DISEASE_WEIGHT = 5

_register_legacy_layer = keras.saving.register_keras_serializable("kcotton")


@_register_legacy_layer
class Strangeness(keras.layers.Layer):
    """Out-of-distribution scores, one for each of `_SIGNALS`.

    They are complementary. The Mahalanobis distance to the nearest class (Lee et al. 2018,
    arXiv:1807.03888) finds new conditions and objects. The angle to the nearest training photo (Sun
    et al. 2022, arXiv:2204.06507), a low top logit (Hendrycks et al. 2022, arXiv:1911.11132) and an
    unusual spread of tokens find other crops.
    """

    map_count = 0

    def __init__(
        self,
        classes: int,
        rank: int,
        exemplars: int,
        spreads: tuple[int, ...] = (),
        spread_rank: int = 0,
        rejects: bool = False,
        **kwargs: Any,
    ) -> None:
        """Store the weight dimensions and the optional signals.

        `spreads` holds the indices of the standard deviation vectors among the inputs; if it is
        empty, the `spread` signal is 0. With `rejects`, one more output follows the signals, which
        is positive for an input that resembles the user's rejection examples.
        """
        super().__init__(**kwargs)
        self.sizes = (classes, rank, exemplars)
        self.spreads, self.spread_rank = tuple(spreads), spread_rank
        self.rejects = rejects

    def build(self, shapes: list[Shape]) -> None:
        class_count, rank, exemplar_count = self.sizes
        width = sum(shape[-1] for shape in shapes)
        weight_shapes = {
            "typical": (width,),
            "centre": (width,),
            "basis": (width, rank),
            "whiten": (rank, rank),
            "class_means": (class_count, rank),
            "exemplars": (rank, exemplar_count),
            "probe": (rank, class_count),
            "probe_bias": (class_count,),
        }
        if self.spreads:
            spread_width = sum(shapes[index][-1] for index in self.spreads)
            weight_shapes |= {
                "spread_centre": (spread_width,),
                "spread_basis": (spread_width, self.spread_rank),
            }
        if self.rejects:
            weight_shapes |= {"reject": (width, 1), "reject_bias": (1,)}
        for name, shape in weight_shapes.items():
            setattr(self, name, self.add_weight(shape, "zeros", trainable=False, name=name))

    def call(self, vectors: list[Tensor]) -> Tensor:
        centered = decision.concatenate_unit_vectors(vectors) - self.centre
        projected = ops.matmul(centered, self.basis)
        offsets = ops.expand_dims(ops.matmul(projected, self.whiten), 1) - self.class_means
        distance = ops.log(
            ops.min(_compute_squared_norm(offsets), axis=-1)
            + _compute_residual(centered, projected)
        )
        max_similarity = ops.max(ops.matmul(projected, self.exemplars), axis=-1)
        max_similarity *= ops.rsqrt(_compute_squared_norm(centered) + 1e-6)
        max_logit = ops.max(ops.matmul(projected, self.probe) + self.probe_bias, axis=-1)
        spread = distance * 0
        if self.spreads:
            centered_spread = (
                decision.concatenate_unit_vectors([vectors[index] for index in self.spreads])
                - self.spread_centre
            )
            spread = ops.log(
                _compute_residual(centered_spread, ops.matmul(centered_spread, self.spread_basis))
            )
        signals = ops.stack([distance, -max_similarity, -max_logit, spread], axis=-1)
        if not self.rejects:
            return signals
        return ops.concatenate([signals, ops.matmul(centered, self.reject) + self.reject_bias], -1)

    def compute_output_shape(self, shapes: list[Shape]) -> Shape:
        return (shapes[0][0], len(_SIGNALS) + self.rejects)


def _compute_squared_norm(x: Tensor) -> Tensor:
    return ops.sum(x * x, axis=-1)


def _compute_residual(centered: Tensor, projected: Tensor) -> Tensor:
    """Return the squared norm of the component that a projection discards, which is above 0."""
    return ops.relu(_compute_squared_norm(centered) - _compute_squared_norm(projected)) + 1e-6


def _compute_healthy_margin(logits: Tensor, healthy: Sequence[int]) -> Tensor:
    """Return the top healthy logit minus `_DISEASE_WEIGHT` times the top disease logit.

    Softmax weighs the two equally, so a large healthy area can outweigh a small lesion.
    """
    is_healthy = create_multi_hot(healthy, logits.shape[-1])
    # The mask value, -1e4, is below any logit and is representable in float16.
    healthy_logit = ops.max(logits - 1e4 * (1 - is_healthy), -1, keepdims=True)
    disease_logit = ops.max(logits - 1e4 * is_healthy, -1, keepdims=True)
    return healthy_logit - _DISEASE_WEIGHT * disease_logit


@_register_legacy_layer
class Decision(keras.layers.Layer):
    """Turns logits and OOD signals into the scores that `scores.py` describes.

    Its config also stores a saved model's class names and its `enhance` flag.

    Args:
        classes: The class names.
        temperature: The divisor of the logits.
        confidence: The top probability below which a photo is `AMBIGUOUS`.
        mix: The weight of each signal in the OOD score.
        limit: The OOD score above which a photo is `UNFAMILIAR`.
        enhance: Whether photos need CLAHE and denoising first.
        allowances: In format 1, the offset subtracted from the OOD score for each class.
        farthest: The `distance` signal above which a photo is also `UNFAMILIAR`.
        lead_weight: The weight of the top logit minus the mean, subtracted from the OOD score.
        healthy: The indices of the healthy classes, or None in format 1.
        healthy_confidence: The minimum total probability of `healthy` for a healthy prediction.
        enough_health: The `_compute_healthy_margin` value that overrides `healthy_confidence`.
    """

    def __init__(
        self,
        classes: list[str],
        temperature: float = 1.0,
        confidence: float = 0.0,
        mix: tuple[float, ...] = (0.0,),
        limit: float = 1.0,
        enhance: bool = False,
        allowances: tuple[float, ...] = (),
        farthest: float = 1e6,
        lead_weight: float = 0.0,
        healthy: tuple[int, ...] | None = None,
        healthy_confidence: float = 0.0,
        enough_health: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.classes, self.enhance = tuple(classes), enhance
        self.temperature, self.confidence = temperature, confidence
        self.mix, self.limit, self.farthest = tuple(mix), limit, farthest
        self.allowances = tuple(allowances) or (0.0,) * len(classes)
        self.lead_weight, self.healthy_confidence = lead_weight, healthy_confidence
        self.healthy = None if healthy is None else tuple(healthy)
        self.enough_health = enough_health

    def call(self, inputs: list[Tensor]) -> Tensor:
        logits, signals = inputs
        probabilities = ops.softmax(logits / self.temperature)
        top_probability = ops.max(probabilities, -1, keepdims=True)
        is_ambiguous = ops.cast(top_probability < self.confidence, "float32")
        not_sure = ops.maximum(
            UNFAMILIAR * self._detect_ood(logits, probabilities, signals), AMBIGUOUS * is_ambiguous
        )
        if self.healthy and self.healthy_confidence:
            is_uncertain = self._detect_uncertain_healthy(probabilities, top_probability) * (
                1 - is_ambiguous
            )
            if self.enough_health is not None:
                is_uncertain *= ops.cast(
                    _compute_healthy_margin(logits, self.healthy) < self.enough_health, "float32"
                )
            not_sure = ops.maximum(not_sure, MAYBE_DAMAGED * is_uncertain)
        return ops.concatenate([probabilities * (1 - not_sure), not_sure], axis=-1)

    def _detect_ood(self, logits: Tensor, probabilities: Tensor, signals: Tensor) -> Tensor:
        logit_margin = ops.max(logits, -1, keepdims=True) - ops.mean(logits, -1, keepdims=True)
        ood_score = _compute_weighted_sum(signals, self.mix) - self.lead_weight * logit_margin
        ood_score -= _compute_weighted_sum(probabilities, self.allowances)
        threshold_excess = ops.maximum(ood_score - self.limit, signals[:, :1] - self.farthest)
        if signals.shape[-1] > len(_SIGNALS):
            threshold_excess = ops.maximum(threshold_excess, signals[:, len(_SIGNALS) :])
        return ops.cast(threshold_excess > 0, "float32")

    def _detect_uncertain_healthy(self, probabilities: Tensor, top_probability: Tensor) -> Tensor:
        healthy_probabilities = probabilities * create_multi_hot(
            self.healthy or (), len(self.classes)
        )
        predicts_healthy = ops.cast(
            ops.max(healthy_probabilities, -1, keepdims=True) >= top_probability, "float32"
        )
        is_below_threshold = (
            ops.sum(healthy_probabilities, -1, keepdims=True) < self.healthy_confidence
        )
        return predicts_healthy * ops.cast(is_below_threshold, "float32")

    def compute_output_shape(self, shapes: list[Shape]) -> Shape:
        return (shapes[0][0], len(self.classes) + 1)

    def compute_output_spec(self, inputs: list[Tensor]) -> Tensor:
        # The branches of formats 1 and 2 have no `FeatureMap` layer, which otherwise does this.
        core.propagate_frozen_state(inputs)
        return super().compute_output_spec(inputs)

    def get_config(self) -> dict[str, Any]:
        threshold_keys = ("confidence", "mix", "limit", "allowances", "farthest", "lead_weight")
        healthy_keys = ("healthy", "healthy_confidence", "enough_health")
        config_keys = ("classes", "temperature", "enhance", *healthy_keys, *threshold_keys)
        return {**super().get_config(), **{name: getattr(self, name) for name in config_keys}}


def _compute_weighted_sum(values: Tensor, weights: tuple[float, ...]) -> Tensor:
    """Return the weighted sum of the first `len(weights)` columns."""
    factors = ops.convert_to_tensor(list(weights), "float32")
    return ops.sum(values[:, : len(weights)] * factors, -1, keepdims=True)


@_register_legacy_layer
class Spread(core.GlobalStdPooling1D):
    """The former name of `GlobalStdPooling1D`."""


@_register_legacy_layer
class Standardise(core.FeatureStandardization):
    """The former name of `FeatureStandardization`."""


@_register_legacy_layer
class AverageFusion(keras.layers.Layer):
    """Soft voting on stacked logits, `[batch, members, classes]`."""

    def call(self, members: Tensor) -> Tensor:
        return ops.logsumexp(ops.log_softmax(members), axis=1) - math.log(members.shape[1])


def _register_config_migration(layer_class: type[keras.Layer], **renamed_keys: str) -> None:
    """Make the former registered name of `layer_class` deserialize to the current class."""

    def from_config(config: dict[str, Any]) -> keras.Layer:
        return layer_class.from_config(
            {renamed_keys.get(key, key): value for key, value in config.items()}
        )

    attributes = {"from_config": staticmethod(from_config)}
    _register_legacy_layer(type(layer_class.__name__, (layer_class,), attributes))


_register_config_migration(core.SelfAttention, heads="num_heads", key_width="key_dim")
_register_config_migration(fusion.CrossAttentionFusion, heads="num_heads")
_register_config_migration(fusion.MaskedConcatFusion, share="keep_fraction", photos="sample_count")
for _layer_class in (
    core.Channels,
    core.ChannelShuffle,
    core.Stack,
    core.SumSubclasses,
    core.Tokens,
    decision.Severity,
    fusion.AlphaFusion,
    fusion.ConcatFusion,
    fusion.PeakFusion,
):
    _register_config_migration(_layer_class)
