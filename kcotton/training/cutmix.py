"""Augments a student's batch at each step, so that it cannot memorise its cached views.

Each transform also applies to the teacher's cached map, so the teacher needs no forward pass.
"""

import numpy as np

from kcotton.image.augmentation import augment_image
from kcotton.recipe.schema import Augment

# The share of photos that get a patch, and the range of its sides. Chosen on folds of cotton4.
_PATCH_PROBABILITY = 0.5
_PATCH_SIDE_RANGE = (0.25, 0.9)
_WARP_PROBABILITY = 0.5


def warp_batch(
    photos: np.ndarray, targets: list[np.ndarray], settings: Augment, seed: list[int]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Rotate and zoom some photos. Each cell of a map gets the target of its nearest source cell.

    `targets` are the probabilities and then the maps, which share one grid.
    """
    photos, (probabilities, *maps) = photos.copy(), (target.copy() for target in targets)
    size, grid_size = photos.shape[1], maps[0].shape[1]
    pixel_cells = (np.arange(size, dtype="float32") + 0.5) * grid_size / size
    coordinates = np.dstack(np.meshgrid(pixel_cells, pixel_cells, indexing="ij"))
    centers = (2 * np.arange(grid_size) + 1) * size // (2 * grid_size)
    is_warped = np.random.default_rng(seed).random(len(photos)) < _WARP_PROBABILITY
    for row in np.flatnonzero(is_warped).tolist():
        photos[row] = augment_image(photos[row], settings, [*seed, row], is_mask=True)
        warped = augment_image(coordinates, settings, [*seed, row], is_mask=True)
        source_rows, source_columns = (
            warped[np.ix_(centers, centers)].astype(int).transpose(2, 0, 1)
        )
        for array in maps:
            array[row] = array[row, source_rows, source_columns]
    return photos, [probabilities, *maps]


def apply_cutmix(
    photos: np.ndarray, targets: list[np.ndarray], settings: Augment, seed: list[int]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Apply colour jitter and flips to each photo, and paste a patch of another into some.

    The patches are CutMix, Yun et al. 2019, arXiv:1905.04899. `targets` are the probabilities and
    then the maps, whose cells the patches follow.
    """
    rng = np.random.default_rng(seed)
    probabilities, *maps = targets
    photos = _jitter_color(photos, settings, seed)

    can_transpose = settings.rotation >= 90 or (settings.flips == "both" and settings.rotation > 0)
    allowed = settings.flips != "none", settings.flips == "both", can_transpose
    flip_flags = rng.integers(0, 2, (len(photos), 3)) * allowed
    arrays = [np.stack(list(map(_flip_array, batch, flip_flags))) for batch in (photos, *maps)]

    grid_size = maps[0].shape[1]
    patch_sources = [np.roll(batch, 1, axis=0) for batch in arrays]
    patch_fractions = np.zeros((len(photos), 1), "float32")
    for row in np.flatnonzero(rng.random(len(photos)) < _PATCH_PROBABILITY):
        extent = np.round(rng.uniform(*_PATCH_SIDE_RANGE, 2) * grid_size).astype(int)
        corner = rng.integers(grid_size - extent + 1)
        patch_fractions[row] = extent.prod() / grid_size**2
        for array, patch_source in zip(arrays, patch_sources, strict=True):
            top, left = corner * array.shape[1] // grid_size
            bottom, right = (corner + extent) * array.shape[1] // grid_size
            array[row, top:bottom, left:right] = patch_source[row, top:bottom, left:right]
    probabilities = (1 - patch_fractions) * probabilities + patch_fractions * np.roll(
        probabilities, 1, axis=0
    )
    return arrays[0], [probabilities, *arrays[1:]]


def _jitter_color(photos: np.ndarray, settings: Augment, seed: list[int]) -> np.ndarray:
    color_only = settings.model_copy(update={"flips": "none", "rotation": 0, "zoom": (1, 1)})
    numbered = enumerate(photos)
    return np.stack([augment_image(photo, color_only, [*seed, index]) for index, photo in numbered])


def _flip_array(array: np.ndarray, flags: np.ndarray) -> np.ndarray:
    horizontal, vertical, transpose = flags
    if horizontal:
        array = array[:, ::-1]
    if vertical:
        array = array[::-1]
    if transpose:
        array = array.swapaxes(0, 1)
    return array
