"""A student's batches: warping, synthetic views, and the losses that skip unknown targets."""

import keras
import numpy as np
import pytest

from kcotton.recipe.schema import Augment
from kcotton.training.cutmix import warp_batch
from kcotton.training.distillation import compute_hint_loss
from kcotton.training.student_detectors import (
    OUTPUT_WIDTH,
    compute_detector_loss,
    create_unknown_masks,
    insert_synthetic_views,
)

GREEN, BLUE = (60, 160, 50), (20, 20, 220)


def create_batch(is_healthy):
    photos = np.zeros((len(is_healthy), 64, 64, 3), "uint8")
    photos[:, 8:56, 8:56] = np.where(is_healthy[:, None], GREEN, BLUE)[:, None, None]
    probabilities = np.eye(2, dtype="float32")[is_healthy.astype(int)]
    hints = np.broadcast_to(is_healthy[:, None, None, None], (len(photos), 4, 4, 1))
    return photos, [probabilities, create_unknown_masks(len(photos), 4), hints.astype("float32")]


def test_warp_keeps_photo_and_map_aligned():
    maps = np.random.default_rng(0).random((16, 4, 4, 1), "float32")
    photos = maps.repeat(32, 1).repeat(32, 2).repeat(3, 3)
    warped, (_, hints) = warp_batch(photos, [np.eye(16), maps], Augment(rotation=180), [0])
    assert not np.array_equal(hints, maps)
    # A cell's center can fall on the interpolated border between two source cells.
    assert np.isclose(warped[:, 16::32, 16::32, :1], hints, atol=1e-3).mean() > 0.95


def test_synthetic_views_derive_from_healthy_photos_and_have_matching_targets():
    is_healthy = np.arange(64) % 2 == 0
    photos, targets = create_batch(is_healthy)
    views, (probabilities, masks, hints) = insert_synthetic_views(photos, targets, is_healthy, [0])
    is_synthetic = (views != photos).any(axis=(1, 2, 3))
    assert (masks == 1).any(axis=(0, 1, 2)).tolist() == [True, True]
    np.testing.assert_array_equal((masks == 1).any(axis=(1, 2, 3)), is_synthetic)
    assert not (views[is_synthetic] == BLUE).all(axis=-1).any()
    assert (probabilities[is_synthetic] == 0.5).all()
    np.testing.assert_array_equal(probabilities[~is_synthetic], targets[0][~is_synthetic])
    np.testing.assert_array_equal(np.isnan(hints[..., 0]), (masks == 1).any(axis=-1))
    assert np.nanmin(hints[is_synthetic]) == 1
    assert (masks[~is_synthetic & is_healthy] == 0).all()
    assert (masks[~is_synthetic & ~is_healthy] == 0.5).all()


def test_batch_without_healthy_photos_is_unchanged():
    is_healthy = np.zeros(16, bool)
    photos, targets = create_batch(is_healthy)
    views, (_, masks, _) = insert_synthetic_views(photos, targets, is_healthy, [0])
    np.testing.assert_array_equal(views, photos)
    np.testing.assert_array_equal(masks, create_unknown_masks(16, 4))


def test_losses_skip_unknown_targets():
    masks = create_unknown_masks(3, 4)
    masks[1] = 0
    masks[2, 0, 0, 0] = 1
    logits = keras.ops.zeros((3, 2, 2, OUTPUT_WIDTH))
    losses = keras.ops.convert_to_numpy(compute_detector_loss(masks, logits))
    assert losses == pytest.approx(np.log(2) * np.array([0, 3, 1.25]))

    hints = np.full((1, 4, 4, 1), 3, "float32")
    hints[0, 0, 0] = np.nan
    losses = keras.ops.convert_to_numpy(compute_hint_loss(hints, keras.ops.ones((1, 2, 2, 1))))
    assert losses == pytest.approx([4 * 3 / 4])
