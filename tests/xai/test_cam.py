"""`compute_cam` on models that kcotton did not build, against closed forms and pytorch-grad-cam."""

import gc

import cv2
import keras
import numpy as np
import pytest
from helpers import create_toy_classifier, create_toy_photos
from keras import layers, ops
from scipy.ndimage import zoom
from scipy.special import expit, softmax

from kcotton.models.factory import create_model
from kcotton.utils.errors import KcottonError
from kcotton.xai.cam import CAM_METHODS, compute_cam

IMAGES = np.random.default_rng(0).random((2, 12, 16, 1), "float32")
CONV_KERNEL = np.random.default_rng(1).normal(size=(4, 4, 1, 6)).astype("float32")
DENSE_KERNEL = np.random.default_rng(2).normal(size=(6, 3)).astype("float32")


def create_conv(name="conv"):
    initializer = keras.initializers.Constant(CONV_KERNEL)
    return layers.Conv2D(6, 4, 4, activation="relu", kernel_initializer=initializer, name=name)


def create_dense(activation=None, kernel=DENSE_KERNEL):
    initializer = keras.initializers.Constant(kernel)
    return layers.Dense(kernel.shape[1], activation, kernel_initializer=initializer)


def create_cnn(*head):
    pool = layers.GlobalAveragePooling2D(name="pool")
    return keras.Sequential([keras.Input(IMAGES.shape[1:]), create_conv(), pool, *head])


def create_nested_cnn():
    inputs = keras.Input(IMAGES.shape[1:])
    backbone = keras.Model(inputs, create_conv()(inputs), name="backbone")
    inputs = keras.Input(IMAGES.shape[1:])
    pooled = layers.GlobalAveragePooling2D()(backbone(inputs))
    return keras.Model(inputs, create_dense("softmax")(layers.Dropout(0.5)(pooled)))


class SubclassedCNN(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.dense = create_conv(), create_dense()
        self(IMAGES)

    def call(self, images):
        return ops.softmax(self.dense(ops.mean(self.conv(images), axis=(1, 2))))


def compute_features(images):
    patches = images.reshape(-1, 3, 4, 4, 4)
    return np.einsum("nyixj,ijk->nyxk", patches, CONV_KERNEL[:, :, 0]).clip(0)


def scale_to_unit_range(cam):
    return (cam - cam.min()) / (np.ptp(cam) or 1)


def resize_cam(cam):
    return scale_to_unit_range(cv2.resize(cam.clip(0).astype("float32"), (16, 12)))


def compute_expected_cam(method, image, class_index, activation=lambda x: softmax(x, axis=1)):
    """The closed form for a convolution, global average pooling and a dense layer."""
    features, kernel = compute_features(image)[0], DENSE_KERNEL[:, class_index]
    if method == "eigencam":
        positions = features.reshape(12, 6)
        centered = positions - positions.mean(0)
        component = centered @ np.linalg.svd(centered)[2][0]
        sign = np.sign(component @ np.linalg.norm(positions, axis=1))
        return resize_cam(sign * component.reshape(3, 4))
    masks = [scale_to_unit_range(zoom(features[..., k], 4, order=1)) for k in range(6)]
    masked_logits = compute_features(image[..., 0] * masks).mean((1, 2)) @ DENSE_KERNEL
    weights = {
        "gradcam": kernel,
        # The gradient is constant over positions, so the normalized alpha is too.
        "gradcam++": kernel.clip(0),
        "layercam": kernel.clip(0),
        "ablationcam": kernel * features.mean((0, 1)),
        "scorecam": activation(masked_logits)[:, class_index],
    }
    return resize_cam(features @ weights[method])


def assert_matches_closed_form(model, method, class_indices=(0, 2), **arguments):
    actual = compute_cam(model, IMAGES, method, class_index=class_indices, **arguments)
    expected = [
        compute_expected_cam(method, *pair) for pair in zip(IMAGES, class_indices, strict=True)
    ]
    assert np.any(expected)
    assert actual.dtype == "float32"
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.backends
def test_every_method_matches_closed_form_on_nested_softmax_model():
    model = create_nested_cnn()
    attributes = [dict(vars(layer)) for layer in model._flatten_layers()]
    for method in CAM_METHODS:
        assert_matches_closed_form(model, method, layer_name="conv")
    for layer, before in zip(model._flatten_layers(), attributes, strict=True):
        assert "call" not in vars(layer)
        assert vars(layer).get("activation") is before.get("activation")


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: create_cnn(create_dense()),
        lambda: create_cnn(create_dense(), layers.Softmax()),
        lambda: create_cnn(create_dense("softmax", DENSE_KERNEL * 1e4)),
        lambda: create_cnn(create_dense("sigmoid")),
        SubclassedCNN,
    ],
    ids=["logits", "softmax_layer", "saturated", "sigmoid", "subclassed"],
)
def test_logits_are_explained_for_every_output_activation(build_model):
    model = build_model()
    assert_matches_closed_form(model, "gradcam")
    assert_matches_closed_form(model, "ablationcam")


def test_averaged_probabilities_use_the_mean_member_logits():
    trunk = create_cnn()
    offsets = np.arange(6, dtype="float32")[:, None] * 500
    kernels = [DENSE_KERNEL * 1e3 + sign * offsets for sign in (-1, 1)]
    members = [create_dense("softmax", kernel)(trunk.outputs[0]) for kernel in kernels]
    assert_matches_closed_form(keras.Model(trunk.inputs, layers.Average()(members)), "gradcam")


def test_default_class_is_the_top_class_and_single_image_needs_no_batch_axis():
    model = create_cnn(create_dense())
    top_class = (compute_features(IMAGES).mean((1, 2)) @ DENSE_KERNEL).argmax(1)[0]
    expected = compute_expected_cam("gradcam", IMAGES[0], top_class)
    for images in (IMAGES[0], IMAGES[0, ..., 0], IMAGES[:1, ..., 0], [IMAGES[0]] * 9):
        np.testing.assert_allclose(compute_cam(model, images)[-1], expected, atol=2e-3)
    assert not compute_cam(model, IMAGES * 0).any()


def test_single_sigmoid_unit_has_a_negative_and_a_positive_class():
    model = create_cnn(create_dense("sigmoid", DENSE_KERNEL[:, :1]))
    features = compute_features(IMAGES)[0]
    expected = [resize_cam(sign * features @ DENSE_KERNEL[:, 0]) for sign in (-1, 1)]
    actual = compute_cam(model, IMAGES[[0, 0]], class_index=[0, 1])
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    np.testing.assert_allclose(
        compute_cam(model, IMAGES[0], "scorecam", class_index=1)[0],
        compute_expected_cam("scorecam", IMAGES[0], 0, expit),
        atol=2e-3,
    )


@pytest.mark.parametrize("use_convolution", [True, False])
def test_transformer_default_layer_has_patch_tokens_that_affect_the_output(use_convolution):
    inputs = keras.Input(IMAGES.shape[1:])
    if use_convolution:
        patches = layers.Reshape((12, 6))(create_conv()(inputs))
    else:
        patches = ops.reshape(ops.image.extract_patches(inputs, 4), (-1, 12, 16))
        patches = create_dense("relu", CONV_KERNEL.reshape(16, 6))(patches)
    # One class token and two register tokens. Zero queries and keys make the attention uniform.
    tokens = layers.ZeroPadding1D((3, 0))(patches)
    attention = layers.MultiHeadAttention(1, 6, use_bias=False)
    tokens = layers.Add(name="last_block")([tokens, attention(tokens, tokens)])
    identity = np.eye(6, dtype="float32")
    attention.set_weights([identity[:, None] * scale for scale in (0, 0, 1)] + [identity[None]])
    model = keras.Model(inputs, create_dense()(tokens[:, 0]))
    for method in ("gradcam", "ablationcam"):
        assert_matches_closed_form(model, method)
    with pytest.raises(KcottonError, match=r"do not affect the model's output.*zero_padding1d"):
        compute_cam(model, IMAGES, layer_name="last_block")


def test_parallel_backbones_are_averaged_and_selectable_by_path():
    inputs = keras.Input(IMAGES.shape[1:])
    first = keras.Sequential([create_conv()], name="first")(inputs)
    second = keras.Sequential([create_conv()], name="second")(1 - inputs)
    pooled = layers.Concatenate()([layers.GlobalAveragePooling2D()(x) for x in (first, second)])
    model = keras.Model(inputs, create_dense(kernel=np.tile(DENSE_KERNEL, (2, 1)))(pooled))
    assert_matches_closed_form(model, "ablationcam", layer_name="first/conv")
    cams = [compute_features(x)[0] @ DENSE_KERNEL[:, 0].clip(0) for x in (IMAGES, 1 - IMAGES)]
    expected = resize_cam(sum(map(scale_to_unit_range, cams)))
    actual = compute_cam(model, IMAGES[0], "layercam", class_index=0)[0]
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    with pytest.raises(KcottonError, match=r"matches 2 layers.*first/conv"):
        compute_cam(model, IMAGES, layer_name="conv")


def test_keras_hub_task_applies_its_preprocessor():
    import keras_hub

    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.ViTBackbone((16, 16, 3), 4, 2, 2, 8, 16)
    converter = keras_hub.layers.ViTImageConverter(image_size=(16, 16), scale=1 / 255)
    preprocessor = keras_hub.models.ViTImageClassifierPreprocessor(converter)
    task = keras_hub.models.ViTImageClassifier(backbone, 3, preprocessor, activation="softmax")
    images = create_toy_photos(1)
    actual = compute_cam(task, images[:, ::2, ::2], "eigencam")
    assert compute_cam(task, images[:, :20], "layercam").shape == (1, 20, 32)
    task.preprocessor = None
    # keras-hub 0.26 misspells this name as "tranformer_block_2".
    block_name = next(x.name for x in backbone._flatten_layers() if x.name.endswith("block_2"))
    expected = compute_cam(task, images[:, ::2, ::2] / 255, "eigencam", f"{block_name}/ln_1")
    assert expected.any()
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_create_model_vote_explains_each_backbone_with_its_member_logits():
    images = create_toy_photos(1)
    backbones = []
    keras.utils.set_random_seed(0)
    for name, stride in (("coarse", 8), ("fine", 4)):
        inputs = keras.Input((32, 32, 3))
        feature_map = layers.Conv2D(6, stride, stride, activation="relu", name="map")(inputs)
        pooled = layers.GlobalAveragePooling2D(name="pooled")(feature_map)
        outputs = {"feature_map": feature_map, "pooled": pooled}
        backbones.append(keras.Model(inputs, outputs, name=name))
    model = create_model(backbones, "average", num_classes=3, image_size=32, hidden_units=[])
    cams = []
    for backbone in backbones:
        model.get_layer(f"{backbone.name}_logits").kernel.assign(DENSE_KERNEL * 100)
        cam = ops.convert_to_numpy(backbone(images)["feature_map"])[0] @ DENSE_KERNEL[:, 0].clip(0)
        cams.append(cv2.resize(scale_to_unit_range(cam), (32, 32)))
    for layer_name, expected in ((None, sum(cams)), ("fine", cams[1])):
        actual = compute_cam(model, images, "layercam", layer_name, class_index=0)
        np.testing.assert_allclose(actual[0], scale_to_unit_range(expected), atol=2e-3)


@pytest.mark.parametrize("fusion", ["concat", "average"])
def test_saved_model_matches_the_explain_stage(fusion):
    from kcotton.xai.explainer import Explainer
    from kcotton.xai.heatmaps import compute_heatmap

    classifier, photos = create_toy_classifier(fusion=fusion), create_toy_photos(1)
    activations = Explainer(classifier).compute_activations(photos[0])
    for method in ("layercam", "ablationcam"):
        heatmap = compute_heatmap(method, activations)
        expected = heatmap.select_branch("cnn").render(32, 32)
        actual = compute_cam(classifier.model, photos, method, "cnn", activations.target)
        np.testing.assert_allclose(actual[0], expected, atol=2e-3)
        assert expected.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "model.keras"}, "`model` must be a keras.Model"),
        ({"method": "detail"}, "`method` must be one of gradcam"),
        ({"images": IMAGES[:, :8]}, r"`images` must have .*\(None, 12, 16, 1\)"),
        ({"images": IMAGES * np.nan}, "finite pixel values"),
        ({"images": ["leaf.jpg"]}, "finite pixel values"),
        ({"class_index": 3}, "`class_index` must be from 0 to 2"),
        ({"class_index": [0, 1, 2]}, "or 2 integers"),
        ({"layer_name": "conv1"}, "Did you mean 'conv'.*candidate layers are: conv"),
        ({"layer_name": "pool"}, "`layer_name` must output.*candidate layers are: conv"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(KcottonError, match=message):
        compute_cam(**{"model": create_cnn(create_dense()), "images": IMAGES} | arguments)


def test_repeated_calls_retain_no_objects():
    model = create_nested_cnn()

    def count_objects_after(call_count):
        for method in ("gradcam", "scorecam") * call_count:
            compute_cam(model, IMAGES[0], method)
        gc.collect()
        return len(gc.get_objects())

    before = count_objects_after(1)
    assert count_objects_after(5) - before < 50


@pytest.mark.reference
def test_methods_match_pytorch_grad_cam():
    import pytorch_grad_cam
    import torch
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    # A flattened head gives each position its own gradient.
    kernel = np.random.default_rng(3).normal(0.3, 1, (72, 3)).astype("float32")
    head = [layers.Flatten(), create_dense("softmax", kernel)]
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), create_conv(), *head])
    conv, dense = torch.nn.Conv2d(1, 6, 4, 4, bias=False), torch.nn.Linear(72, 3, bias=False)
    conv.weight.data = torch.tensor(CONV_KERNEL).permute(3, 2, 0, 1)
    dense.weight.data = torch.tensor(kernel.reshape(12, 6, 3)).permute(2, 1, 0).reshape(3, 72)
    reference = torch.nn.Sequential(conv, torch.nn.ReLU(), torch.nn.Flatten(), dense)
    inputs = torch.tensor(IMAGES).permute(0, 3, 1, 2)
    # pytorch-grad-cam divides by the logit, which would invert its AblationCAM if negative.
    assert (reference(inputs)[:, 1] > 0).all()
    for name in ("GradCAM", "LayerCAM", "AblationCAM"):
        with getattr(pytorch_grad_cam, name)(reference, [reference[1]]) as cam:
            expected = cam(inputs, [ClassifierOutputTarget(1)] * 2)
        assert expected.any()
        actual = compute_cam(model, IMAGES, name.lower(), class_index=1)
        np.testing.assert_allclose(actual, expected, atol=2e-3)
