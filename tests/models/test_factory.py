"""`create_backbone`, `create_model` and `register_fusion`, as a Keras user calls them."""

import keras
import numpy as np
import pytest
from helpers import TOY_BACKBONE, create_toy_branch, create_toy_photos

import kcotton
from kcotton import KcottonError
from kcotton.backbones import branch
from kcotton.layers import legacy
from kcotton.models.fusions import HeadConfig
from kcotton.models.head import create_head
from kcotton.recipe import catalog
from kcotton.recipe.schema import Model

pytestmark = pytest.mark.backends
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
IMAGES, LABELS = create_toy_photos(12), np.arange(12) % 2
IMAGES[LABELS == 1, :, :, 0] //= 4
TAP_SHAPES = {"a": {"pooled": (4,)}, "b": {"pooled": (6,)}}


@pytest.fixture(autouse=True)
def empty_registry():
    yield
    catalog.REGISTERED_FUSIONS.clear()


def wrap_branch(model):
    outputs = {"feature_map": model.outputs[0], "pooled": model.outputs[1]}
    backbone = keras.Model(model.inputs[0], outputs, name=model.name)
    backbone.trainable = False
    return backbone


@pytest.fixture(scope="module")
def backbones():
    return [
        wrap_branch(create_toy_branch(name, 12, 8, seed)) for seed, name in enumerate(("a", "b"))
    ]


def build_product(vectors):
    return keras.layers.Multiply()([keras.layers.Dense(8)(vector) for vector in vectors])


def test_create_backbone_returns_frozen_map_and_its_average():
    backbone = kcotton.create_backbone(TOY_BACKBONE, image_size=32)
    outputs = keras.tree.map_structure(keras.ops.convert_to_numpy, backbone(IMAGES))
    assert set(outputs) == {"feature_map", "pooled"}
    np.testing.assert_allclose(outputs["pooled"], outputs["feature_map"].mean((1, 2)), atol=1e-5)
    assert backbone.weights
    assert not any(weight.trainable for weight in backbone.weights)


@pytest.mark.parametrize("fusion", [*catalog.FUSIONS, "product", "layer"])
def test_create_model_trains_with_plain_fit(fusion, backbones):
    kcotton.register_fusion("product", build_product)
    model = kcotton.create_model(
        backbones,
        keras.layers.Maximum() if fusion == "layer" else fusion,
        num_classes=2,
        image_size=32,
        hidden_units=[],
        dropout=0,
    )
    if fusion == "masked_concat":
        with pytest.raises(ValueError, match=r"kcotton\.adapt_model"):
            model(IMAGES)
        kcotton.adapt_model(model, IMAGES)
    model.compile(keras.optimizers.SGD(0.1), LOSS)
    losses = [model.train_on_batch(IMAGES, LABELS) for _ in range(5)]
    assert model.output_shape == (None, 2)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backbones": "resnet19"}, "Did you mean 'resnet18'"),
        ({"backbones": []}, "`backbones` must be"),
        ({"backbones": ["resnet18", "resnet18"]}, "distinct"),
        ({"fusion": "concatenate"}, "Did you mean 'concat'"),
        ({"fusion": "alpha"}, "exactly two `backbones`"),
        ({"fusion": keras.layers.Add}, "layer instance"),
        ({"num_classes": 0}, "num_classes=0"),
        ({"image_size": (224, 224)}, "`image_size` must be an integer"),
    ],
)
def test_create_model_names_invalid_argument(arguments, message):
    with pytest.raises(KcottonError, match=message):
        kcotton.create_model(**{"backbones": "resnet18", "num_classes": 2, **arguments})


def test_frozen_attention_and_batchnorm_stay_frozen_after_loading(tmp_path):
    images, x = branch.create_normalized_input(32, *branch.IMAGENET)
    x = keras.layers.BatchNormalization()(keras.layers.Conv2D(4, 16, 16)(x))
    x = keras.layers.MultiHeadAttention(1, 4)(x, x)
    backbone = wrap_branch(branch.build_branch(images, x))
    model = kcotton.create_model(backbone, num_classes=2, image_size=32, hidden_units=[])
    model.compile("adam", LOSS)
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.trainable_weights) == 2
    loaded.fit(IMAGES, LABELS, batch_size=4, verbose=0)
    np.testing.assert_equal(loaded.get_layer(backbone.name).get_weights(), backbone.get_weights())


def test_frozen_attention_stays_frozen_in_format_2_architecture():
    """Formats 1 and 2 have no `FeatureMap`, and their blended branch is marked as trainable."""
    tokens = keras.Input((3, 4))
    attention = keras.layers.MultiHeadAttention(1, 4, trainable=False)
    old_branch = keras.Model(tokens, legacy.Spread()(attention(tokens, tokens)))
    inputs = keras.Input((3, 4))
    vector = old_branch(inputs)
    config = keras.Model(inputs, legacy.Decision(list("abcd"))([vector, vector])).get_config()
    assert keras.Model.from_config(config).trainable_weights == []


def test_recipe_with_registered_fusion_opens_without_registration():
    with pytest.raises(ValueError, match="'product' is not known"):
        Model(fusion="product")
    kcotton.register_fusion("product", build_product)
    saved = Model(fusion="product").model_dump()
    assert Model(**saved).fusion == "product"
    catalog.REGISTERED_FUSIONS.clear()
    reopened = Model(**saved)
    assert reopened.model_dump() == saved
    with pytest.raises(KcottonError, match=r"register_fusion\('product'"):
        create_head(TAP_SHAPES, range(2), HeadConfig(**reopened.head_arguments))


class UnregisteredFusion(keras.layers.Concatenate):
    pass


@pytest.mark.parametrize(
    ("build_function", "message"),
    [
        (lambda vectors: vectors, "must return one tensor"),
        (lambda vectors: UnregisteredFusion()(vectors), "register_keras_serializable"),
        (lambda vectors: keras.layers.Lambda(lambda x: x)(build_product(vectors)), "Lambda"),
        (lambda vectors: keras.layers.Normalization()(build_product(vectors)), "Normalization"),
    ],
)
def test_invalid_custom_fusion_fails_before_training(build_function, message):
    kcotton.register_fusion("invalid", build_function)
    with pytest.raises(KcottonError, match=message):
        create_head(TAP_SHAPES, range(2), HeadConfig("invalid"))


def test_register_fusion_rejects_builtin_name_and_layer_instance():
    with pytest.raises(KcottonError, match="name='concat'"):
        kcotton.register_fusion("concat", build_product)
    with pytest.raises(KcottonError, match="`build_function` must be"):
        kcotton.register_fusion("product", keras.layers.Add())
