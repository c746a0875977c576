"""The explain stage's heatmap methods, which run on a model's head alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import create_toy_classifier, create_toy_photos
from tf_keras_vis.gradcam import Gradcam
from tf_keras_vis.gradcam_plus_plus import GradcamPlusPlus
from tf_keras_vis.layercam import Layercam
from tf_keras_vis.scorecam import Scorecam

from kcotton.models.head import apply_head
from kcotton.recipe.catalog import FUSIONS, METHODS
from kcotton.recipe.schema import Explain
from kcotton.xai import formulas
from kcotton.xai.explainer import Explainer
from kcotton.xai.heatmaps import compute_heatmap
from kcotton.xai.normalization import normalize_heatmap

PHOTOS = create_toy_photos(4).astype("uint8")
EXACT = Explain(scorecam_channels="all")
HEADS = {name: {"fusion": name} for name in FUSIONS} | {
    "attention": {"fusion": "average", "attention": True, "class_of": (0, 1, 2, 1)}
}


def build_end_to_end_model(classifier):
    """One graph from image to logits, with a layer named `<branch>_tap` on each feature map."""
    photo, taps = keras.Input(PHOTOS.shape[1:]), {}
    for branch in classifier.branches:
        feature_map = keras.layers.Identity(name=f"{branch.name}_tap")(branch(photo)[0])
        taps[branch.name, "map"] = feature_map
        taps[branch.name, "pooled"] = keras.layers.GlobalAveragePooling2D()(feature_map)
    return keras.Model(photo, apply_head(classifier.head, taps))


def compute_linear_logits(explainer, features):
    """The logits of a linear head for concatenated pooled features, one row each."""
    taps = {("cnn", "pooled"): features[:, :12], ("vit", "pooled"): features[:, 12:]}
    return apply_head(explainer.classifier.head, taps).numpy()


def get_linear_kernel(explainer):
    """`[features, classes]`: a linear head's kernel, including its input normalization."""
    logits = compute_linear_logits(explainer, np.eye(23, 22, dtype="float32"))
    return logits[:22] - logits[22]


@pytest.fixture(scope="module")
def explainer():
    return Explainer(create_toy_classifier())


@pytest.fixture(scope="module")
def linear_explainer():
    return Explainer(create_toy_classifier(hidden=[]))


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("gradcam", Gradcam),
        ("gradcam++", GradcamPlusPlus),
        ("layercam", Layercam),
        ("scorecam", Scorecam),
    ],
)
def test_head_only_cam_matches_tf_keras_vis_on_the_whole_model(
    explainer, name, method, monkeypatch
):
    monkeypatch.setattr(formulas, "_SCORECAM_CHUNK_SIZE", 7)
    reference, non_empty_count = method(build_end_to_end_model(explainer.classifier)), 0
    for target in range(3):
        heatmap = compute_heatmap(name, explainer.compute_activations(PHOTOS[0], target, EXACT))
        for branch, actual in heatmap.maps.items():
            expected = reference(
                lambda logits, index=target: logits[:, index],
                tf.cast(PHOTOS[:1], "float32"),
                penultimate_layer=f"{branch}_tap",
                **formulas.RAW_CAM_OPTIONS,
            )
            np.testing.assert_allclose(
                normalize_heatmap(actual), normalize_heatmap(np.asarray(expected)[0]), atol=2e-3
            )
            non_empty_count += bool(actual.any())
    assert non_empty_count >= 2


def test_linear_head_cams_match_closed_forms(linear_explainer):
    activations = linear_explainer.compute_activations(PHOTOS[0], 1)
    kernel = get_linear_kernel(linear_explainer)[:, 1]
    for branch, weights in (("cnn", kernel[:12]), ("vit", kernel[12:])):
        feature_map = activations.get_feature_map(branch)
        position_count = feature_map[..., 0].size
        closed_forms = {
            "gradcam": feature_map @ weights / position_count,
            "layercam": feature_map @ weights.clip(0) / position_count,
            "ablationcam": feature_map @ (weights * feature_map.mean((0, 1))),
        }
        for name, expected in closed_forms.items():
            actual = compute_heatmap(name, activations).maps[branch]
            np.testing.assert_allclose(actual, expected.clip(0), atol=1e-3, rtol=1e-3)


def test_branch_shares_of_a_linear_head_equal_its_terms(linear_explainer):
    kernel, mixed_count = get_linear_kernel(linear_explainer), 0
    # `create_toy_classifier` takes its feature means from these photos.
    passes = [linear_explainer.compute_activations(photo) for photo in create_toy_photos(12)]
    features = np.array(
        [np.r_[x.taps["cnn", "pooled"][0], x.taps["vit", "pooled"][0]] for x in passes]
    )
    for activations, centered in zip(passes, features - features.mean(0), strict=True):
        terms = centered * (kernel[:, activations.target] - kernel.mean(1))
        contributions = np.array([terms[:12].sum(), terms[12:].sum()]).clip(0)
        expected = contributions / contributions.sum() if contributions.any() else [0.5, 0.5]
        assert list(activations.branch_shares.values()) == pytest.approx(expected, abs=1e-3)
        mixed_count += contributions.all()
    assert mixed_count


@pytest.mark.parametrize(
    "head",
    [
        name if name in ("average", "peaks") else pytest.param(name, marks=pytest.mark.slow)
        for name in HEADS
    ],
)
def test_every_method_explains_a_saturated_head(head):
    classifier = create_toy_classifier(**HEADS[head])
    for layer in classifier.head.layers:
        if layer.name.endswith("_logits"):
            layer.set_weights([weight * 500 for weight in layer.get_weights()])
    explainer = Explainer(classifier)
    passes = [
        explainer.compute_activations(photo, settings=Explain(scorecam_channels=3))
        for photo in (*PHOTOS[:3], PHOTOS[0] * 0)
    ]
    for method in METHODS:
        maps = np.array([compute_heatmap(method, x).render(20, 10) for x in passes])
        assert (maps.shape, maps.min(), maps.max()) == ((4, 10, 20), 0, 1), method


def test_chunked_ablation_equals_ablating_one_channel_at_a_time(monkeypatch):
    monkeypatch.setattr("kcotton.xai.explainer._ABLATION_CHUNK_VALUES", 5 * (16 * 12 + 64 * 10))
    explainer = Explainer(create_toy_classifier(fusion="cross_attention"))
    activations, head = explainer.compute_activations(PHOTOS[0]), explainer.classifier.head
    cnn_map, vit_map = activations.taps["cnn", "map"], activations.taps["vit", "map"]
    masks = 1 - np.eye(10, dtype="float32")[:, None, None]
    drops = head([cnn_map, vit_map]) - head([cnn_map.repeat(10, 0), vit_map * masks])
    expected = (vit_map[0] @ drops.numpy()[:, activations.target]).clip(0)
    actual = compute_heatmap("ablationcam", activations).maps["vit"]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("channel_count", [32, 64])
@pytest.mark.parametrize("seed", range(6))
def test_eigencam_finds_a_planted_blob(seed, channel_count):
    random = np.random.default_rng(seed)
    feature_map, blob = random.random((7, 7, channel_count)), np.zeros((7, 7), bool)
    blob[: 2 + seed // 2 * 2, :5] = True
    feature_map[blob] += 3 * random.random(channel_count)
    assert np.array_equal(formulas.compute_eigencam(feature_map) > 0, blob)


def test_clustering_preserves_the_channel_sum():
    feature_map = np.random.default_rng(0).random((5, 5, 40), "float32")
    clustered = formulas.cluster_channels(feature_map, 6)
    np.testing.assert_allclose(clustered.sum(-1), feature_map.sum(-1), rtol=1e-5)
