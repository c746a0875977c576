"""Samples the cells of one view that the segmenter trains on, with their features and targets."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from kcotton.annotations.label_maps import BACKGROUND, LESION
from kcotton.features.extract import cast_to_float32
from kcotton.models.segmenter import CELL_SIZE

# The sampling mass of the cells near a lesion, and of those on the leaf's edge. All cells have 1.
_FOCUS_MASS = 0.5
_MAX_FOCUS_DENSITY = 8


class CellSample(NamedTuple):
    """Each array has one row per cell. The cells are in random order."""

    features: list[np.ndarray]
    """Each fine map's interpolated values, `[cells, 1, channels]`."""
    pixels: np.ndarray
    context_indices: np.ndarray
    context_weights: np.ndarray
    targets: np.ndarray
    """`[cells, 2, 2, labels]`: each label's fraction, times the cell's importance weight."""

    def get_chunk(self, chunk: slice) -> list[np.ndarray]:
        """Return the fields of some cells, with pixels and targets as an image one cell wide."""
        return [
            *(values[chunk] for values in self.features),
            self.pixels[chunk].reshape(-1, *self.pixels.shape[2:]),
            self.context_indices[chunk],
            self.context_weights[chunk],
            self.targets[chunk].reshape(-1, *self.targets.shape[2:]),
        ]


def sample_cells(
    fine_maps: Sequence[np.ndarray],
    pixels: np.ndarray,
    fractions: np.ndarray,
    context_size: int,
    count: int,
    rng: np.random.Generator,
) -> CellSample:
    """Draw `count` cells, mostly near lesions and edges. Their weights remove that bias.

    `fractions` is `[rows, columns, labels]`, from 0 to 255, with 2x2 entries per cell.
    """
    grid_size = len(pixels) // CELL_SIZE
    density = _compute_density(fractions, grid_size)
    cumulative = np.cumsum(density)
    # Systematic sampling repeats fewer cells than independent draws do.
    quantiles = (rng.permutation(count) + rng.random()) / count
    cells = np.searchsorted(cumulative, quantiles * cumulative[-1])
    rows, columns = np.divmod(cells, grid_size)

    def read_blocks(image: np.ndarray, side: int) -> np.ndarray:
        image = image[: grid_size * side, : grid_size * side]
        return image.reshape(grid_size, side, grid_size, side, -1)[rows, :, columns]

    features = [
        cv2.resize(cast_to_float32(values), (grid_size, grid_size))[rows, columns, None]
        for values in fine_maps
    ]
    importance = (density.mean() / density[cells] / 255).astype("float32")
    return CellSample(
        features,
        read_blocks(pixels, CELL_SIZE),
        *_compute_bilinear_corners(rows, columns, grid_size, context_size),
        read_blocks(fractions, 2) * importance[:, None, None, None],
    )


def _compute_density(fractions: np.ndarray, grid_size: int) -> np.ndarray:
    """Return the unnormalized sampling probability of each cell, flattened."""
    cells = cv2.resize(fractions, (grid_size, grid_size), interpolation=cv2.INTER_AREA)
    kernel = np.ones((5, 5), "uint8")
    near_lesion = cv2.dilate(cells[..., LESION], kernel) > 0
    near_edge = cv2.morphologyEx(cells[..., BACKGROUND], cv2.MORPH_GRADIENT, kernel) > 0
    density = np.ones(grid_size * grid_size)
    for region in (near_lesion, near_edge):
        density += region.ravel() * min(_MAX_FOCUS_DENSITY, _FOCUS_MASS / (region.mean() + 1e-9))
    return density


def _compute_bilinear_corners(
    rows: np.ndarray, columns: np.ndarray, grid_size: int, map_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the 4 flat indices and weights with which resizing to `grid_size` reads a map."""
    positions = ((np.stack([rows, columns]) + 0.5) * map_size / grid_size - 0.5).clip(0)
    lower = positions.astype("int32")
    row_indices, column_indices = np.stack([lower, lower + 1], -1).clip(max=map_size - 1)
    row_weights, column_weights = np.stack([1 - positions + lower, positions - lower], -1)
    indices = row_indices[:, :, None] * map_size + column_indices[:, None]
    weights = row_weights[:, :, None] * column_weights[:, None]
    return indices.reshape(-1, 4), weights.reshape(-1, 4).astype("float32")
