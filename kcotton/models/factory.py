"""Creates classifiers for Keras's own `compile` and `fit`, and registers custom fusions."""

import re
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import keras
import numpy as np

from kcotton.backbones.branch import MAP, POOLED
from kcotton.backbones.factory import create_backbone
from kcotton.models.fusions import FusionFunction, HeadConfig
from kcotton.models.head import adapt_head, build_logits
from kcotton.recipe import catalog
from kcotton.utils.errors import KcottonError, suggest_choice

_ADAPT_BATCH_SIZE = 16

type BackboneSource = str | Path | keras.Model


def create_model(
    backbones: BackboneSource | Sequence[BackboneSource],
    fusion: str | FusionFunction = "concat",
    *,
    num_classes: int,
    image_size: int = 224,
    hidden_units: Sequence[int] | None = None,
    dropout: float | None = None,
) -> keras.Model:
    """Create an image classifier: frozen pretrained backbones, a fusion and an untrained MLP.

    Compile it with a loss that has `from_logits=True`. Only `"masked_concat"` needs a further step
    before `fit`, which is `adapt_model`.

    Args:
        backbones: One or more names that `create_backbone` accepts, or models that it returned.
        fusion: `"concat"`, `"cross_attention"`, `"alpha"`, `"average"`, `"masked_concat"`,
            `"peaks"` or a name from `register_fusion`. Or a layer that takes the list of pooled
            vectors and returns one `[batch, width]` tensor, which the MLP then classifies.
        num_classes: The number of logits.
        image_size: The height and width of the input.
        hidden_units: The widths of the MLP's hidden layers. The default is `[512, 256]`, or none
            for `"peaks"`.
        dropout: The MLP's dropout rate. The default is 0.3, or 0 for `"peaks"`.

    Returns:
        A functional model from RGB images, 0 to 255, to `[batch, num_classes]` logits. Each
        backbone is a nested model, as in `model.get_layer("resnet18")`.

    Example:
        >>> model = kcotton.create_model(["resnet18", "mobilenetv4"], "concat", num_classes=4)
        >>> model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        >>> model.output_shape
        (None, 4)
    """
    sources = [backbones] if isinstance(backbones, str | Path | keras.Model) else list(backbones)
    _check_backbone_names(sources)
    _check_fusion(fusion, len(sources))
    if not isinstance(num_classes, Integral) or num_classes < 1:
        raise KcottonError(
            f"`num_classes` must be a positive integer. Received: num_classes={num_classes!r}"
        )
    config = HeadConfig(
        fusion,
        catalog.get_default_hidden_units(fusion) if hidden_units is None else hidden_units,
        catalog.get_default_dropout(fusion) if dropout is None else dropout,
    )
    models = [_resolve_backbone(source, image_size) for source in sources]
    images = keras.Input((image_size, image_size, 3), name="images")
    taps = {}
    for backbone in models:
        outputs = backbone(images)
        taps[backbone.name] = {MAP: outputs["feature_map"], POOLED: outputs["pooled"]}
    return keras.Model(images, build_logits(taps, int(num_classes), config), name="classifier")


def _check_backbone_names(sources: Sequence[BackboneSource]) -> None:
    names = [
        source.name if isinstance(source, keras.Model) else catalog.get_branch_name(str(source))
        for source in sources
    ]
    if not names or len(set(names)) < len(names):
        raise KcottonError(
            f"`backbones` must be one or more distinct backbones. Received: backbones={names}"
        )


def _check_fusion(fusion: object, backbone_count: int) -> None:
    if isinstance(fusion, type) or not (isinstance(fusion, str) or callable(fusion)):
        raise KcottonError(
            "`fusion` must be a name or a layer instance, such as `MyLayer()`. "
            f"Received: fusion={fusion!r}"
        )
    if isinstance(fusion, str) and fusion not in catalog.list_fusions():
        hint = suggest_choice(fusion, catalog.list_fusions())
        raise KcottonError(f"Unknown `fusion` {fusion!r}. {hint}")
    if fusion in catalog.PAIRWISE_FUSIONS and backbone_count != 2:
        raise KcottonError(
            f"fusion={fusion!r} needs exactly two `backbones`. Received: {backbone_count}"
        )


def _resolve_backbone(source: BackboneSource, image_size: int) -> keras.Model:
    if not isinstance(source, keras.Model):
        return create_backbone(source, image_size)
    has_outputs = isinstance(source.output, dict) and {"feature_map", "pooled"} <= {*source.output}
    if not has_outputs or source.input_shape[1:] != (image_size, image_size, 3):
        raise KcottonError(
            f"A model in `backbones` must take images of image_size={image_size}, and output a "
            f'dict with "feature_map" and "pooled". Received: {source.name!r} with '
            f"input_shape={source.input_shape}, output_shape={source.output_shape}"
        )
    return source


def adapt_model(model: keras.Model, images: np.ndarray) -> None:
    """Fit the layers of a model that learn from statistics instead of gradients.

    This calls `adapt` on each `MaskedConcatFusion` and `FeatureStandardization`, with the features
    that reach it. Call it before `fit`.

    Args:
        model: A functional model with one input, such as one from `create_model`.
        images: A shuffled sample of the training images, `[count, height, width, 3]`. A hundred
            are enough.

    Example:
        >>> model = kcotton.create_model("resnet18", "masked_concat", num_classes=4, image_size=96)
        >>> kcotton.adapt_model(model, np.random.uniform(0, 255, (30, 96, 96, 3)))
    """
    images = keras.ops.convert_to_numpy(images)
    if images.shape[1:] != model.inputs[0].shape[1:] or len(images) < 2:
        raise KcottonError(
            f"`images` must be at least 2 images of shape {model.inputs[0].shape[1:]}. "
            f"Received: images.shape={images.shape}"
        )
    adapt_head(model, [images], _ADAPT_BATCH_SIZE)
    # A compiled function may hold a copy of the previous statistics.
    model.train_function = model.test_function = model.predict_function = None


def register_fusion(name: str, build_function: FusionFunction) -> None:
    """Name a custom fusion, for `create_model` and for `model.fusion` in this process's recipes.

    Args:
        name: Letters, digits and underscores. Registering it again replaces the function.
        build_function: Takes the list of pooled vectors, one `[batch, width]` tensor for each
            backbone, applies new Keras layers, and returns one `[batch, width]` tensor. kcotton
            adds the MLP that classifies it. A layer class of your own needs the decorator
            `@keras.saving.register_keras_serializable()`.

    Example:
        >>> def build_product(vectors):
        ...     return keras.layers.Multiply()([keras.layers.Dense(64)(x) for x in vectors])
        >>> kcotton.register_fusion("product", build_product)
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name) or name in catalog.FUSIONS:
        raise KcottonError(
            "`name` must be letters, digits and underscores, and not a built-in fusion. "
            f"Received: name={name!r}"
        )
    # One layer instance would share its weights between the models of different runs.
    if not callable(build_function) or isinstance(build_function, keras.Layer | type):
        raise KcottonError(
            "`build_function` must be a function that creates new layers, such as "
            f"`lambda vectors: MyLayer()(vectors)`. Received: build_function={build_function!r}"
        )
    catalog.REGISTERED_FUSIONS[name] = build_function
