"""A head: a neck for each branch, then a fusion. Its inputs are named `<branch>__<tap>`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

from kcotton.layers.core import FeatureStandardization, SelfAttention, Stack, SumSubclasses, Tensor
from kcotton.layers.fusion import AverageFusion, PeakFusion
from kcotton.models.fusions import FUSED, FUSION, BranchFeatures, HeadConfig, build_fusion
from kcotton.recipe.catalog import FUSIONS
from kcotton.utils import backend
from kcotton.utils.errors import KcottonError

# In formats 1 and 2, the layer that stacks the logits of an ensemble's members.
_STACKED_MEMBERS = "members"
_SUBCLASSES = "sum_subclasses"


class Tap(NamedTuple):
    """One named tensor of one branch."""

    branch: str
    name: str


def create_head(
    tap_shapes: Mapping[str, Mapping[str, Sequence[int]]],
    class_of: Sequence[int],
    config: HeadConfig,
) -> keras.Model:
    """Create an untrained model from the branches' taps to one logit for each class.

    Args:
        tap_shapes: For each branch name, the shape of each tap without the batch axis.
        class_of: The class index of each of the fusion's outputs. A class has two outputs if it
            has a subclass for local photos.
        config: The architecture.
    """
    inputs = {
        branch: {
            tap: keras.Input(tuple(shapes[tap]), name=f"{branch}__{tap}")
            for tap in config.select_taps(shapes)
        }
        for branch, shapes in tap_shapes.items()
    }
    logits = build_logits(inputs, len(class_of), config)
    if len(set(class_of)) < len(class_of):
        logits = SumSubclasses(tuple(class_of), name=_SUBCLASSES)(logits)
    flat_inputs = [tensor for taps in inputs.values() for tensor in taps.values()]
    if config.fusion in FUSIONS:
        return keras.Model(flat_inputs, logits, name="head")
    return _create_custom_head(flat_inputs, logits, config)


def _create_custom_head(inputs: list[Tensor], logits: Tensor, config: HeadConfig) -> keras.Model:
    """Create the head of a custom fusion, and fail before training if it could not be reloaded."""
    try:
        head = keras.Model(inputs, logits, name="head")
        keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(head))
    except (TypeError, ValueError, NotImplementedError) as error:
        raise KcottonError(
            f"The fusion {config.fusion!r} could not be saved and loaded. It must use every input "
            "and no `Lambda` layer, and each layer class of your own needs the decorator "
            f"`@keras.saving.register_keras_serializable()`. Keras reports: {error!s:.200}"
        ) from error
    # `Normalization` compiles its statistics as constants, so every fold would use the first's.
    if any(isinstance(layer, layers.Normalization) for layer in head.layers):
        raise KcottonError(
            f"The fusion {config.fusion!r} has a `keras.layers.Normalization`, which cannot be "
            "adapted for each fold. Use `kcotton.layers.FeatureStandardization`."
        )
    return head


def build_logits(
    taps: Mapping[str, Mapping[str, Tensor]], num_classes: int, config: HeadConfig
) -> Tensor:
    """Apply a new head's layers to symbolic tensors, which are keyed by branch and tap name."""
    branches = [_build_neck(name, tensors, config) for name, tensors in taps.items()]
    return build_fusion(branches, num_classes, config)


def _build_neck(name: str, taps: Mapping[str, Tensor], config: HeadConfig) -> BranchFeatures:
    """Return one branch's input to the fusion."""
    x, *class_token = (taps[tap] for tap in config.select_taps(taps))
    if config.attention:
        x = FeatureStandardization(name=f"{name}_neck")(x)
        x = SelfAttention(name=f"{name}_attention")(x)
        if not config.fuses_maps:
            x = layers.GlobalAveragePooling2D(name=f"{name}_pool")(x)
    if class_token and not config.fuses_maps:
        return BranchFeatures(name, layers.Concatenate(name=f"{name}_join")([x, *class_token]))
    return BranchFeatures(name, x, *class_token)


def get_head_taps(head: keras.Model) -> list[Tap]:
    """Return the tap of each input. A saved model stores it only in the input's name."""
    return [Tap(*tensor.name.split("__")) for tensor in head.inputs]


def call_model(model: keras.Model, inputs: Sequence[Tensor]) -> Tensor:
    """Call a model on a list. A loaded model with a single input takes it without the list."""
    return model(keras.tree.pack_sequence_as(model.input, list(inputs)))


def apply_head(head: keras.Model, taps: Mapping[Tap, Tensor]) -> Tensor:
    return call_model(head, [taps[tap] for tap in get_head_taps(head)])


def create_member_model(head: keras.Model) -> keras.Model | None:
    """Return the head up to its members' logits, or None if it is not a voting ensemble."""
    member_logits = _stack_member_logits(head)
    return None if member_logits is None else _truncate_head(head, member_logits)


def _stack_member_logits(head: keras.Model) -> Tensor | None:
    if _has_layer(head, _STACKED_MEMBERS):
        return head.get_layer(_STACKED_MEMBERS).output
    # In a custom fusion, an `AverageFusion` combines features and has an MLP after it.
    if _has_layer(head, FUSION) and not _has_layer(head, f"{FUSED}_logits"):
        fusion_layer = head.get_layer(FUSION)
        if isinstance(fusion_layer, AverageFusion):
            return Stack()(keras.tree.flatten(fusion_layer.input))
    return None


def create_position_model(head: keras.Model) -> keras.Model:
    """Return a single branch's `peaks` head up to the logits at each position of its map."""
    peak_fusion = next(layer for layer in head.layers if isinstance(layer, PeakFusion))
    logit_maps = keras.tree.flatten(peak_fusion.input)
    return _truncate_head(
        head, layers.Average()(logit_maps) if len(logit_maps) > 1 else logit_maps[0]
    )


def _truncate_head(head: keras.Model, logits: Tensor) -> keras.Model:
    """Return the head up to `logits`, with subclasses summed on the last axis."""
    if _has_layer(head, _SUBCLASSES):
        logits = SumSubclasses(head.get_layer(_SUBCLASSES).class_of)(logits)
    return keras.Model(head.inputs, logits)


def compute_member_logits(head: keras.Model, taps: Mapping[Tap, Tensor]) -> Tensor:
    """Return `[batch, members, subclasses]` logits. A head that does not vote has one member."""
    if (member_logits := _stack_member_logits(head)) is not None:
        return apply_head(keras.Model(head.inputs, member_logits), taps)
    if _has_layer(head, _SUBCLASSES):
        head = keras.Model(head.inputs, head.get_layer(_SUBCLASSES).input)
    return layers.Reshape((1, -1))(apply_head(head, taps))


def _has_layer(head: keras.Model, name: str) -> bool:
    return any(layer.name == name for layer in head.layers)


def adapt_head(
    head: keras.Model, sample: Sequence[np.ndarray], batch_size: int | None = None
) -> None:
    """Call `adapt` on each layer that has it, with the layer's input for the rows of `sample`."""
    row_count = len(sample[0])
    batch_size = batch_size or row_count
    for layer in head.layers:
        if not hasattr(layer, "adapt"):
            continue
        outputs = [layers.Identity()(tensor) for tensor in keras.tree.flatten(layer.input)]
        upstream, batches = keras.Model(head.inputs, outputs), []
        for start in range(0, row_count, batch_size):
            with backend.disable_gradients():
                tensors = call_model(upstream, [x[start : start + batch_size] for x in sample])
            batches.append([keras.ops.convert_to_numpy(x) for x in keras.tree.flatten(tensors)])
        values = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
        takes_list = isinstance(getattr(layer, "input_spec", None), list) or len(values) > 1
        layer.adapt(values if takes_list else values[0])


def set_output_biases(head: keras.Model, prior_logits: np.ndarray) -> None:
    """Set the output biases to the logits of the class prior (Lin et al. 2017, arXiv:1708.02002).

    AdamW moves a bias by about the learning rate in each step, so a short training cannot reach
    these values. With zero biases, a third of the common class's samples are misclassified.
    """
    for layer in head.layers:
        if layer.name.endswith("_logits"):
            # The prior is tiled for each of `model.detectors`.
            prior = np.resize(prior_logits, layer.bias.shape)
            layer.bias.assign(prior.astype("float32"))
