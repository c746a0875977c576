"""The damage and too-far detectors: synthetic views, linear heads and thresholds."""

import keras
import numpy as np
import pytest

from kcotton.datasets.dataset import Photo
from kcotton.image.synthesis import synthesize_image
from kcotton.layers.decision import DETECTORS, Decision, Detectors
from kcotton.model_selection.split_table import SplitTable
from kcotton.recipe.loader import load_recipe
from kcotton.recipe.schema import NotSure
from kcotton.tasks.scores import AMBIGUOUS, MAYBE_DAMAGED, SURE, TOO_FAR, UNFAMILIAR
from kcotton.tasks.single_label import SingleLabelTask
from kcotton.training.calibration import CalibrationSet, fit_decision
from kcotton.training.detectors import fit_linear_head, fit_map_head
from kcotton.training.sampler import Sampler

PHOTO_COUNT = 2000
IS_HEALTHY = np.arange(PHOTO_COUNT) % 2 == 1


def test_damage_is_seeded_and_stays_on_the_leaf():
    pixels = np.full((96, 96, 3), (120, 90, 60), "uint8")
    pixels[:, :48] = 60, 150, 50
    first, repeated, other = (synthesize_image(pixels, "damage", [seed]) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert not np.array_equal(first[:, :48], pixels[:, :48])
    np.testing.assert_array_equal(first[:, 52:], pixels[:, 52:])


@pytest.mark.parametrize("synthesis", ["damage", "mosaic"])
def test_synthesis_changes_a_subject_that_is_not_green(synthesis):
    pixels = np.linspace(0, 255, 32 * 32 * 3).astype("uint8").reshape(32, 32, 3)
    actual = synthesize_image(pixels, synthesis, [0])
    assert (actual.shape, actual.dtype) == (pixels.shape, pixels.dtype)
    assert np.abs(actual.astype(int) - pixels).max() > 20


def create_sampler(classes, photo_count):
    rows = np.arange(photo_count)
    labels = np.array(classes)[rows % 2]
    photos = [Photo(str(row), None, labels[row], digest=f"{row:x}") for row in rows]
    splits = np.where(rows < 2, "test", "train")
    return Sampler(SplitTable(photos, labels, *[rows] * 3, splits, rows), load_recipe("concat"))


def test_synthetic_views_are_capped_and_come_from_healthy_training_rows():
    sampler, rows = create_sampler(["rust", "healthy"], 1000), np.arange(1000)
    views = sampler.get_synthetic_views(rows, "damage")
    assert len({view.photo for view in views}) == len(views) == 64
    assert {view.photo.label for view in views} == {"healthy"}
    assert "1" not in {view.photo.path for view in views}
    assert sampler.get_synthetic_views(rows[20:], "damage") == [
        view for view in views if int(view.photo.path) >= 20
    ]


def test_dataset_without_healthy_class_gets_only_mosaics():
    sampler, rows = create_sampler(["rust", "mildew"], 6), np.arange(2, 6)
    assert sampler.get_synthetic_views(rows, "damage") == []
    sources = [
        view._replace(synthesis=None) for view in sampler.get_synthetic_views(rows, "mosaic")
    ]
    assert set(sources) == set(sampler.get_all_views(rows))


@pytest.mark.parametrize("sample_count", [10, 200])
def test_linear_head_ignores_a_direction_of_high_variance(sample_count):
    negatives, positives = np.random.default_rng(0).normal(0, 0.1, (2, sample_count, 30))
    negatives[:, 0] *= 30
    positives[:, 0] *= 30
    positives[:, :2] += 1
    kernel, bias = fit_linear_head(negatives, positives)
    assert (negatives @ kernel + bias).mean() == pytest.approx(0, abs=1e-6)
    assert (positives @ kernel + bias).mean() == pytest.approx(1)
    assert abs(kernel[0]) < 0.1 * kernel[1]


@pytest.mark.backends
def test_map_head_finds_one_damaged_position():
    sources, maps = np.random.default_rng(0).normal(0, 0.1, (2, 20, 4, 4, 6)).astype("float32")
    damaged = sources.copy()
    damaged[:, 0, :2, 3] += 2
    maps[10:, 3, 1, 3] += 2
    kernel, bias = fit_map_head(sources, damaged)
    layer = Detectors.from_config(Detectors(1, map_count=1).get_config())
    layer.build([(None, 2), maps.shape])
    layer.map_kernels[0].assign(kernel[:, None])
    scores = keras.ops.convert_to_numpy(layer([np.ones((20, 2), "float32"), maps]))
    np.testing.assert_allclose(
        scores[:, DETECTORS.index("damage")] + bias, np.arange(20) >= 10, atol=0.25
    )


def create_calibration_set(**deviations):
    """Return correct predictions, with detector scores that have these standard deviations."""
    rng = np.random.default_rng(0)
    labels = IS_HEALTHY.astype(int)
    logits = np.eye(2)[labels] * rng.normal(6, 1, (PHOTO_COUNT, 1))
    scores = rng.normal(0, [deviations.get(name, 0) for name in DETECTORS], (PHOTO_COUNT, 5))
    return CalibrationSet(
        logits.astype("float32"), scores.astype("float32"), labels, np.ones(PHOTO_COUNT)
    )


def predict_levels(photos, classes=("rust", "Healthy Leaf"), **settings):
    fitted = fit_decision(photos, NotSure(**settings), False, SingleLabelTask(classes=classes))
    scores = Decision.from_config(fitted.get_config())([photos.logits, photos.detector_scores])
    return keras.ops.convert_to_numpy(scores)[:, -1].astype("float64").round(2)


@pytest.mark.parametrize(
    ("deviations", "settings", "level"),
    [
        ({"damage": 1}, {"damaged": 0.2, "doubtful": 0}, MAYBE_DAMAGED),
        ({"too_far": 1}, {"too_far": 0.2, "doubtful": 0}, TOO_FAR),
        ({}, {"doubtful": 0.2}, MAYBE_DAMAGED),
    ],
)
def test_threshold_declines_its_fraction_of_healthy_photos(deviations, settings, level):
    levels = predict_levels(create_calibration_set(**deviations), **settings)
    assert (levels[IS_HEALTHY] == level).mean() == pytest.approx(0.2, abs=0.02)
    assert set(levels) == {SURE, level}
    assert (levels[~IS_HEALTHY] == SURE).mean() > 0.97


def test_low_variance_scores_decline_nothing():
    assert not predict_levels(create_calibration_set(damage=0.03, too_far=0.03), doubtful=0).any()


def test_healthy_thresholds_follow_the_healthy_class():
    photos = create_calibration_set(damage=1)
    assert not predict_levels(photos, ("rust", "not healthy")).any()
    np.testing.assert_array_equal(
        predict_levels(photos, ("a", "b"), healthy="b"), predict_levels(photos)
    )


def test_settings_of_zero_disable_abstention():
    photos = create_calibration_set(damage=1, too_far=1, subject=1, distance=1)
    assert not predict_levels(photos, unfamiliar=0, confidence=0).any()
    assert MAYBE_DAMAGED not in predict_levels(photos, healthy_confidence=0)


def test_healthy_confidence_keeps_the_damage_detector():
    levels = predict_levels(create_calibration_set(damage=1), healthy_confidence=0.6, damaged=0.2)
    assert (levels[IS_HEALTHY] == MAYBE_DAMAGED).mean() == pytest.approx(0.2, abs=0.02)


@pytest.mark.backends
def test_reasons_have_a_fixed_precedence():
    decision = Decision(
        ["rust", "healthy"], 1, 0.6, {"declined": 0}, [1], {"damage": 0.5, "too_far": 0.5}
    )
    scores = np.tril(np.ones((4, len(DETECTORS)), "float32"), -1)
    logits = np.tile(np.array([0, 0.1], "float32"), (4, 1))
    np.testing.assert_allclose(
        keras.ops.convert_to_numpy(decision([logits, scores]))[:, -1],
        [AMBIGUOUS, MAYBE_DAMAGED, TOO_FAR, UNFAMILIAR],
        rtol=1e-6,
    )
