"""The detector of another subject, on tokens that are sampled from the shipped statistics."""

from types import SimpleNamespace

import numpy as np
import pytest

from kcotton.inference.gallery import compute_embeddings
from kcotton.recipe.catalog import BACKBONES
from kcotton.training.calibration import fit_subject_thresholds
from kcotton.training.subject import fit_against_crops, fit_distance, fit_subject_detector
from kcotton.training.subject_reference import (
    STATISTICS_DIRECTORY,
    CropStatistics,
    load_crop_statistics,
)

STATISTICS = load_crop_statistics("dinov2_small")
LABELS = np.zeros(100, int)


def sample_vectors(crop, seed=0):
    """Return two taps for 100 photos of `crop`: a constant one, then the class token."""
    noise = np.random.default_rng(seed).normal(size=(100, len(STATISTICS.factors)))
    mean = STATISTICS.means[list(STATISTICS.crops).index(crop)]
    return [np.ones((100, 4)), mean + 0.9 * noise @ STATISTICS.factors]


def compute_scores(weights, vectors):
    embeddings = compute_embeddings(vectors)
    centered = embeddings - weights.center
    squared_norm, projected_norm = (
        np.sum(x**2, axis=1) for x in (centered * weights.scale, centered @ weights.basis)
    )
    subject = (embeddings @ weights.kernel + weights.bias).max(axis=1)
    return subject, np.log(np.maximum(squared_norm - projected_norm, 1e-6))


def test_shipped_statistics_are_small_and_omit_the_benchmark_crops():
    files = list(STATISTICS_DIRECTORY.glob("*.npz"))
    assert 0 < sum(file.stat().st_size for file in files) < 10**6
    for file in files:
        assert BACKBONES[file.stem].transformer
        assert not {"apple", "bean", "cotton"} & set(load_crop_statistics(file.stem).crops)
    assert load_crop_statistics("resnet18") is None


def test_statistics_recover_the_means_and_the_within_crop_variance():
    generator = np.random.default_rng(0)
    statistics = CropStatistics.from_tokens(
        {crop: generator.normal(mean, 0.5, (500, 4)) for crop, mean in {"a": 0, "b": 3}.items()},
        np.zeros((1, 4)),
    )
    np.testing.assert_allclose(statistics.means, [[0] * 4, [3] * 4], atol=0.1)
    assert statistics.variance == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("own_crop", "other_crop"), [("grape", "corn"), ("coffee", "tomato")])
def test_a_shipped_crop_is_accepted_only_if_it_is_the_training_crop(own_crop, other_crop):
    weights = fit_against_crops(sample_vectors(own_crop), LABELS, 1, STATISTICS)
    assert not weights.kernel[:4].any()
    subject, distance = compute_scores(weights, sample_vectors(own_crop, seed=1))
    assert np.mean((subject > 0) | (distance > 0)) <= 0.03
    assert np.mean(compute_scores(weights, sample_vectors(other_crop))[0] > 0) >= 0.95
    unrelated_vectors = [np.ones((20, 4)), np.random.default_rng(0).normal(size=(20, 384))]
    assert (compute_scores(weights, unrelated_vectors)[1] > 0).all()


def test_the_head_scores_all_training_classes_alike():
    vectors = sample_vectors("grape")
    labels = np.arange(100) % 2
    vectors[1][labels == 1] += STATISTICS.disease_shifts[0]
    subject, _ = compute_scores(fit_against_crops(vectors, labels, 1, STATISTICS), vectors)
    assert subject[labels == 0].mean() == pytest.approx(subject[labels == 1].mean(), abs=0.01)


def test_no_head_is_fitted_if_every_shipped_crop_is_a_training_class():
    weights = fit_against_crops([STATISTICS.means], np.arange(len(STATISTICS.means)), 0, STATISTICS)
    assert not weights.kernel.any()
    assert weights.bias < 0


@pytest.mark.parametrize(
    ("name", "computed_from", "width", "expects_head"),
    [
        ("dinov2_small", {}, 384, True),
        ("dinov2_small", {"dinov2_small": "block10"}, 384, False),
        ("dinov2_small", {}, 32, False),
        ("deit_small", {}, 384, False),
    ],
)
def test_statistics_apply_only_to_their_own_frozen_backbone(
    name, computed_from, width, expects_head
):
    layers = [SimpleNamespace(name=tap) for tap in ("pooled", "class_token")]
    branch = SimpleNamespace(name=name, layers=layers)
    encoder = SimpleNamespace(branches=[branch], computed_from=computed_from)
    vectors = [vector[:, :width] for vector in sample_vectors("grape")]
    assert fit_subject_detector(vectors, LABELS, encoder).kernel.any() == expects_head


@pytest.mark.parametrize("token_indices", [[1], []])
def test_distance_works_without_statistics(token_indices):
    weights = fit_distance(sample_vectors("grape"), token_indices)
    subject, own_distance = compute_scores(weights, sample_vectors("grape", seed=1))
    other_distance = compute_scores(weights, sample_vectors("corn"))[1]
    assert (subject < 0).all()
    assert np.quantile(own_distance, 0.95) < np.quantile(other_distance, 0.05)


def test_thresholds_decline_at_most_the_fraction_and_are_not_negative():
    subject, distance = np.random.default_rng(0).normal(size=(2, 1000))
    thresholds = fit_subject_thresholds(subject, distance, np.ones(1000), 0.1)
    assert 0.09 <= np.mean((subject > thresholds[0]) | (distance > thresholds[1])) <= 0.1
    assert fit_subject_thresholds(subject - 9, distance - 9, np.ones(1000), 0.1) == (0, 0)
