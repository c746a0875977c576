"""Auxiliary outputs that make a student's features sensitive to damage and to distance.

The detectors are linear heads on pooled features, and a small pretrained CNN's features do not
separate small lesions. So fine-tuning replaces part of each batch with synthetic views, which need
no teacher, and predicts their masks. These outputs are discarded after training.
"""

import cv2
import numpy as np
from keras import ops

from kcotton.image.synthesis import synthesize_image
from kcotton.layers.core import Tensor

# The logits of a cell: damage, too far, and its contribution to the whole photo's damage logit.
OUTPUT_WIDTH = 3
_DAMAGE, _TOO_FAR, _PHOTO_DAMAGE = range(OUTPUT_WIDTH)
# A target with no loss. It lies between 0 and 1, so the maximum of some cells is their target.
_UNKNOWN = 0.5
_DAMAGE_PROBABILITY, _MOSAIC_PROBABILITY = 0.17, 0.08
# The range of the side of the window in which lesions are kept, as a fraction of the photo's side.
_WINDOW_SIDE_RANGE = (0.3, 1.0)
# A cell is damaged if this fraction of its pixels changes by this many levels in some channel.
_MIN_CHANGED_FRACTION, _MIN_PIXEL_CHANGE = 0.02, 24


def create_unknown_masks(count: int, grid_size: int) -> np.ndarray:
    """Return `[count, grid_size, grid_size, 2]` targets for which the loss is zero."""
    return np.full((count, grid_size, grid_size, 2), _UNKNOWN, "float32")


def insert_synthetic_views(
    photos: np.ndarray,
    targets: list[np.ndarray],
    is_healthy: np.ndarray,
    seed: list[int],
    grade_count: int = 0,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Replace random rows of a batch with damaged copies and mosaics of its healthy photos.

    `targets` are the probabilities, the masks and, optionally, the hints. A synthetic view gets
    uniform class probabilities, zeros for the last `grade_count`, which then have no loss, and NaN
    hints in the cells that changed. The masks of a diseased photo stay unknown, since its lesions
    are not labelled.
    """
    if not is_healthy.any():
        return photos, targets
    rng = np.random.default_rng(seed)
    new_photos = photos.copy()
    probabilities, masks, *hints = (target.copy() for target in targets)
    masks[is_healthy] = 0
    class_count = probabilities.shape[1] - grade_count
    uniform = np.pad(np.full(class_count, 1 / max(class_count, 2)), (0, grade_count))
    for row, draw in enumerate(rng.random(len(photos))):
        if draw >= _DAMAGE_PROBABILITY + _MOSAIC_PROBABILITY:
            continue
        source = rng.choice(np.flatnonzero(is_healthy))
        if draw < _DAMAGE_PROBABILITY:
            view = _synthesize_damage(photos[source], [*seed, row])
            channel, is_changed = _DAMAGE, _find_changed_cells(photos[source], view, masks.shape[1])
        else:
            view = synthesize_image(photos[source], "mosaic", [*seed, row])
            channel, is_changed = _TOO_FAR, np.ones(masks.shape[1:3], bool)
        if not is_changed.any():
            continue
        new_photos[row], probabilities[row], masks[row] = view, uniform, 0
        masks[row, ..., channel] = is_changed
        for hint, original in zip(hints, targets[2:], strict=True):
            hint[row] = np.where(is_changed[..., None], np.nan, original[source])
    return new_photos, [probabilities, masks, *hints]


def _synthesize_damage(photo: np.ndarray, seed: list[int]) -> np.ndarray:
    """Return `photo` with lesions in one random window, so that a few small ones must suffice."""
    rng = np.random.default_rng([*seed, 1])
    side = round(rng.uniform(*_WINDOW_SIDE_RANGE) * len(photo))
    top, left = rng.integers(len(photo) - side + 1, size=2)
    window, view = np.s_[top : top + side, left : left + side], photo.copy()
    view[window] = synthesize_image(photo, "damage", seed)[window]
    return view


def _find_changed_cells(before: np.ndarray, after: np.ndarray, grid_size: int) -> np.ndarray:
    is_changed = cv2.absdiff(before, after).max(axis=-1) >= _MIN_PIXEL_CHANGE
    fractions = cv2.resize(
        is_changed.astype("float32"), (grid_size, grid_size), interpolation=cv2.INTER_AREA
    )
    return fractions >= _MIN_CHANGED_FRACTION


def compute_detector_loss(masks: Tensor, logits: Tensor) -> Tensor:
    """Return the cross-entropy of each cell's logits, and of the photo's mean damage logit.

    The grid of `masks` is a multiple of the grid of `logits`.
    """
    cell_masks = ops.max_pool(masks, masks.shape[1] // logits.shape[1])
    cell_losses = _compute_masked_cross_entropy(cell_masks, logits[..., :_PHOTO_DAMAGE])
    photo_losses = _compute_masked_cross_entropy(
        ops.max(masks[..., _DAMAGE], axis=(1, 2)), ops.mean(logits[..., _PHOTO_DAMAGE], axis=(1, 2))
    )
    return ops.mean(ops.sum(cell_losses, axis=-1), axis=(1, 2)) + photo_losses


def _compute_masked_cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    return ops.abs(2 * targets - 1) * ops.binary_crossentropy(targets, logits, from_logits=True)
