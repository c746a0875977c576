"""The head's options, and one builder for each fusion: from the branches' features to logits."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
from keras import initializers, layers

from kcotton.backbones.branch import MAP, POOLED, TOKEN
from kcotton.layers.core import Channels, FeatureStandardization, Tensor
from kcotton.layers.fusion import (
    AlphaFusion,
    AverageFusion,
    ConcatFusion,
    CrossAttentionFusion,
    MaskedConcatFusion,
    PeakFusion,
)
from kcotton.recipe.catalog import REGISTERED_FUSIONS, is_map_fusion
from kcotton.utils.errors import KcottonError

FUSION = "fusion"
"""The name of a built-in fusion's layer."""
FUSED = "fused"
"""The prefix of the layers that classify a fused feature vector."""

type FusionFunction = Callable[[list[Tensor]], Tensor]


@dataclass(frozen=True)
class HeadConfig:
    """The architecture of a head."""

    fusion: str | FusionFunction = "concat"
    """A built-in or registered name, or a callable on the list of pooled vectors."""
    hidden_units: Sequence[int] = ()
    dropout: float = 0.0
    attention: bool = False
    """Whether to apply `SelfAttention` to each feature map."""
    class_token: bool = False
    """Whether to use the class token of each branch that has one."""
    detector_count: int = 1
    """For `peaks`: the number of logit maps for each class."""
    pool_first: bool = False
    """For `cross_attention`."""
    mask_fraction: float = 0.3
    """For `masked_concat`, as is `mask_sample_count`."""
    mask_sample_count: int = 30
    binary_logit_count: int = 0
    """For soft voting: the number of trailing logits that have a sigmoid each."""

    @property
    def fuses_maps(self) -> bool:
        """Whether the fusion takes feature maps instead of pooled vectors."""
        return is_map_fusion(self.fusion, self.pool_first)

    def select_taps(self, available_taps: Collection[str]) -> list[str]:
        """Return the names of the taps that the head reads from a branch with these outputs."""
        names = [MAP] if self.attention or self.fuses_maps else [POOLED]
        return [*names, TOKEN] if self.class_token and TOKEN in available_taps else names


class BranchFeatures(NamedTuple):
    """One branch's input to a fusion."""

    name: str
    tensor: Tensor
    """The feature map if `HeadConfig.fuses_maps`, or else the feature vector."""
    class_token: Tensor = None
    """Set only beside a feature map, which it cannot be concatenated to."""


type _Branches = Sequence[BranchFeatures]


def build_fusion(branches: _Branches, num_classes: int, config: HeadConfig) -> Tensor:
    """Apply new layers to the branches' features, and return `[batch, num_classes]` logits."""
    if isinstance(config.fusion, str) and config.fusion in _BUILDERS:
        return _BUILDERS[config.fusion](branches, num_classes, config)
    fused = _get_fusion_function(config.fusion)([branch.tensor for branch in branches])
    if not isinstance(fused, keras.KerasTensor) or len(fused.shape) != 2:
        raise KcottonError(
            "A custom fusion must return one tensor of shape [batch, width]. "
            f"Received: {fused!r} from fusion={config.fusion!r}"
        )
    return _build_mlp(fused, num_classes, config, FUSED)


def _get_fusion_function(fusion: str | FusionFunction) -> FusionFunction:
    if not isinstance(fusion, str):
        return fusion
    if fusion not in REGISTERED_FUSIONS:
        raise KcottonError(
            f"The fusion {fusion!r} is not registered in this process. To train with it, first "
            f"call kcotton.register_fusion({fusion!r}, build_function) in Python."
        )
    return REGISTERED_FUSIONS[fusion]


def _build_concat(branches: _Branches, num_classes: int, config: HeadConfig) -> Tensor:
    fused = ConcatFusion(name=FUSION)([branch.tensor for branch in branches])
    return _build_mlp(fused, num_classes, config, FUSED)


def _build_masked_concat(branches: _Branches, num_classes: int, config: HeadConfig) -> Tensor:
    fusion = MaskedConcatFusion(config.mask_fraction, config.mask_sample_count, name=FUSION)
    return _build_mlp(fusion([branch.tensor for branch in branches]), num_classes, config, FUSED)


def _build_cross_attention(branches: _Branches, num_classes: int, config: HeadConfig) -> Tensor:
    feature_maps = [
        FeatureStandardization(name=f"{branch.name}_standardise")(branch.tensor)
        for branch in branches
    ]
    fused = CrossAttentionFusion(pool_first=config.pool_first, name=FUSION)(feature_maps)
    return _build_mlp(fused, num_classes, config, FUSED)


def _build_alpha(branches: _Branches, num_classes: int, config: HeadConfig) -> Tensor:
    logits = [_build_mlp(branch.tensor, num_classes, config, branch.name) for branch in branches]
    return AlphaFusion(name=FUSION)(logits)


def _build_average(branches: _Branches, num_classes: int, config: HeadConfig) -> Tensor:
    logits = [_build_mlp(branch.tensor, num_classes, config, branch.name) for branch in branches]
    return AverageFusion(config.binary_logit_count, name=FUSION)(logits)


def _build_peaks(branches: _Branches, num_classes: int, config: HeadConfig) -> Tensor:
    logits = [_build_peaks_member(branch, num_classes, config) for branch in branches]
    # Voting allows one loss for each member. With a shared loss, the first branch to fit a sample
    # removes the gradient of the others.
    if len(logits) == 1:
        return logits[0]
    return AverageFusion(config.binary_logit_count, name=FUSION)(logits)


_BUILDERS = {
    "alpha": _build_alpha,
    "average": _build_average,
    "concat": _build_concat,
    "cross_attention": _build_cross_attention,
    "masked_concat": _build_masked_concat,
    "peaks": _build_peaks,
}


def _build_peaks_member(branch: BranchFeatures, num_classes: int, config: HeadConfig) -> Tensor:
    """Return one branch's logits: the mean of its detectors' peaks, plus a class token term.

    WILDCAT also has several maps for each class (Durand et al. 2017, doi:10.1109/CVPR.2017.631).
    """
    name, detector_count = branch.name, config.detector_count
    pooling = PeakFusion(name=f"{name}_peaks")
    logit_map = _build_mlp(branch.tensor, num_classes, config, name, detector_count)
    if detector_count == 1:
        logits = pooling([logit_map])
    else:
        detector_maps = [
            Channels(start, start + num_classes, name=f"{name}_detector{index}")(logit_map)
            for index, start in enumerate(range(0, detector_count * num_classes, num_classes))
        ]
        logits = layers.Rescaling(1 / detector_count, name=f"{name}_mean")(pooling(detector_maps))
    if branch.class_token is None:
        return logits
    # The class token holds global evidence, such as wilting, that no single position shows.
    token = FeatureStandardization(name=f"{name}_token_standardise")(branch.class_token)
    dense = layers.Dense(
        num_classes, use_bias=False, kernel_initializer="zeros", name=f"{name}_token"
    )
    return layers.Add(name=f"{name}_sum")([logits, dense(token)])


def _build_mlp(
    x: Tensor, num_classes: int, config: HeadConfig, name: str, detector_count: int = 1
) -> Tensor:
    """Return `num_classes` logits for each detector, concatenated, from the last axis of `x`."""
    x = FeatureStandardization(name=f"{name}_standardise")(x)
    for depth, units in enumerate(config.hidden_units):
        x = layers.Dense(units, activation="relu", name=f"{name}_hidden{depth}")(x)
        x = _apply_dropout(x, config.dropout, f"{name}_dropout{depth}")
    if not config.hidden_units:
        x = _apply_dropout(x, config.dropout, f"{name}_dropout")
    # Zeros leave no random component in the trained kernel, but several detectors need a random
    # initialization to break their symmetry.
    initializer = "zeros" if detector_count == 1 else initializers.RandomNormal(stddev=0.05)
    units = num_classes * detector_count
    return layers.Dense(units, kernel_initializer=initializer, name=f"{name}_logits")(x)


def _apply_dropout(x: Tensor, rate: float, name: str) -> Tensor:
    if not rate:
        return x
    # Without an explicit seed, PyTorch uses a global state that a resumed run cannot restore.
    return layers.Dropout(rate, seed=random.randint(1, 10**9), name=name)(x)
