"""The head that labels each pixel as background, leaf or lesion.

A small U-Net (Ronneberger et al. 2015, arXiv:1505.04597) over the branches' coarsest maps finds the
leaf in focus. A pointwise network then classifies each cell of 4x4 pixels from that context, the
finer maps and the pixels, so it can train on a sample of cells (Kirillov et al. 2020,
arXiv:1912.08193).
"""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from kcotton.backbones.branch import MAP, PHOTO, SCALES, list_output_taps
from kcotton.layers.core import FeatureStandardization, Tensor

SEGMENTER = "segmenter"
CELL_SIZE = 4
"""The side of a cell in pixels. Each cell has 2x2 outputs."""
_CONTEXT_WIDTH, _POINT_WIDTH, _DROPOUT = 24, 48, 0.1
_CONTEXT_DEPTH = 2
_MAX_CONTEXT_SIZE = 28
_RAY_CHANNELS = 4
# Keeps a ray's sum near the scale of the other features, at any context size.
_RAY_UNITS_PER_SIDE = 8


class SegmenterModels(NamedTuple):
    """Two models that share their weights."""

    dense: keras.Model
    """From the coarse maps, the fine maps and the photo, to 3 logits per 2x2 pixel block."""
    sampled: keras.Model
    """Takes the same inputs, with the fine maps and the photo reduced to a column of cells. Two
    further inputs give each cell's 4 indices into the flattened context, and their weights."""
    coarse_map_count: int
    context_size: int


def build_segmenter(branches: Sequence[keras.Model]) -> SegmenterModels:
    coarse_maps, fine_maps = [], []
    for branch in branches:
        taps = [name for name in SCALES if name in list_output_taps(branch)] or [MAP]
        maps = [
            keras.Input(branch.get_layer(tap).output.shape[1:], name=f"{branch.name}__{tap}")
            for tap in taps
        ]
        fine_maps += maps[:-1]
        coarse_maps.append(maps[-1])
    photo = keras.Input(branches[0].input_shape[1:], name=f"{branches[0].name}__{PHOTO}")
    context = _build_context(coarse_maps)

    projections = [_create_projection(x.name, _POINT_WIDTH) for x in fine_maps]
    # The input pixels locate edges more precisely than any feature map.
    projections.append(_create_projection("pixels", _POINT_WIDTH, CELL_SIZE))
    projections.append([layers.Conv2D(_POINT_WIDTH, 1, name="context_project")])
    point_layers = [
        layers.Add(name="sum"),
        layers.ReLU(name="relu"),
        layers.Conv2D(_POINT_WIDTH, 1, activation="relu", name="mix"),
        layers.Conv2DTranspose(3, 2, strides=2, name="regions"),
    ]

    def classify_cells(sources: list[Tensor]) -> Tensor:
        return _apply_layers(point_layers, list(map(_apply_layers, projections, sources)))

    grid_size = photo.shape[1] // CELL_SIZE
    *resized_maps, resized_context = (_resize_map(x, grid_size) for x in (*fine_maps, context))
    logits = classify_cells([*resized_maps, photo, resized_context])
    dense = keras.Model([*coarse_maps, *fine_maps, photo], logits, name=SEGMENTER)

    cells = [keras.Input((None, 1, x.shape[-1])) for x in fine_maps]
    cells.append(keras.Input((None, CELL_SIZE, 3)))
    indices, weights = keras.Input((None, 4), dtype="int32"), keras.Input((None, 4))
    logits = classify_cells([*cells, _BilinearGather()([context, indices, weights])])
    sampled = keras.Model([*coarse_maps, *cells, indices, weights], logits)
    return SegmenterModels(dense, sampled, len(coarse_maps), context.shape[1])


def _build_context(coarse_maps: Sequence[Tensor]) -> Tensor:
    """Return a map whose receptive field is the whole photo."""
    size = min(_MAX_CONTEXT_SIZE, max(x.shape[1] for x in coarse_maps))
    levels = [
        _resize_map(_apply_layers(_create_projection(x.name, _CONTEXT_WIDTH), x), size)
        for x in coarse_maps
    ]
    local = layers.Add(name="context_sum")(levels) if len(levels) > 1 else levels[0]
    x = layers.ReLU(name="context_relu")(local)
    x = layers.Conv2D(_CONTEXT_WIDTH, 3, padding="same", activation="relu", name="context_mix")(x)
    x = layers.Concatenate(name="context_rays")([x, _integrate_rays(x)])
    skips = []
    for depth in range(_CONTEXT_DEPTH):
        skips.append(x)
        x = layers.AveragePooling2D(2, padding="same", name=f"pool{depth}")(x)
        x = layers.Conv2D(
            _CONTEXT_WIDTH, 3, padding="same", activation="relu", name=f"down{depth}"
        )(x)
    for depth, skip in reversed(list(enumerate(skips))):
        x = layers.Concatenate(name=f"skip{depth}")([skip, _resize_map(x, skip.shape[1])])
        x = layers.Conv2D(
            _CONTEXT_WIDTH, 3 if depth else 1, padding="same", activation="relu", name=f"up{depth}"
        )(x)
    return layers.Concatenate(name="context")([local, x])


def _integrate_rays(x: Tensor) -> Tensor:
    """Return, for each position, sums of learned edge scores along the ray from the center.

    A ray to a leaf in the background crosses an edge, and a ray within the leaf in focus does not:
    the star shape prior of Veksler 2008, doi:10.1007/978-3-540-88690-7_34.
    """
    size = x.shape[1]
    x = layers.Conv2D(_RAY_CHANNELS, 1, activation="sigmoid", name="edges")(x)
    x = layers.Reshape((1, size * size, _RAY_CHANNELS), name="edges_flatten")(x)
    x = layers.Permute((1, 3, 2), name="edges_transpose")(x)
    integral = layers.Conv2D(
        size * size, 1, use_bias=False, kernel_initializer="zeros", trainable=False, name="rays"
    )
    x = layers.Permute((1, 3, 2), name="rays_transpose")(integral(x))
    integral.set_weights([_compute_ray_matrix(size).T[None, None]])
    return layers.Reshape((size, size, _RAY_CHANNELS), name="rays_grid")(x)


def _compute_ray_matrix(size: int) -> np.ndarray:
    """Return the `[end, position]` length of the ray from the center to `end` in `position`."""
    offsets = np.indices((size, size)).reshape(2, -1, 1) - (size - 1) / 2
    fractions = (np.arange(2 * size) + 0.5) / (2 * size)
    rows, columns = np.rint((size - 1) / 2 + offsets * fractions).astype(int)
    matrix = np.zeros((size * size, size * size), "float32")
    step_lengths = np.hypot(*offsets) / len(fractions)
    np.add.at(matrix, (np.arange(size * size)[:, None], rows * size + columns), step_lengths)
    return matrix * (_RAY_UNITS_PER_SIDE / size)


def _create_projection(name: str, width: int, stride: int = 1) -> list[keras.Layer]:
    dropout = [layers.SpatialDropout2D(_DROPOUT, name=f"{name}_dropout")] if stride == 1 else []
    return [
        FeatureStandardization(name=f"{name}_standardise"),
        *dropout,
        layers.Conv2D(width, stride, strides=stride, name=f"{name}_project"),
    ]


def _apply_layers(stack: Sequence[keras.Layer], x: Tensor) -> Tensor:
    for layer in stack:
        x = layer(x)
    return x


def _resize_map(x: Tensor, size: int) -> Tensor:
    return x if x.shape[1] == size else layers.Resizing(size, size)(x)


class _BilinearGather(keras.layers.Layer):
    """Reads a map at some points, each given as 4 flat indices and 4 weights. It is never saved."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        feature_map, indices, weights = inputs
        _, rows, columns, channels = feature_map.shape
        offsets = ops.arange(ops.shape(indices)[0], dtype="int32")[:, None, None] * rows * columns
        corners = ops.take(ops.reshape(feature_map, (-1, channels)), indices + offsets, axis=0)
        return ops.matmul(weights[:, :, None], corners)

    def compute_output_shape(self, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
        return (*shapes[1][:2], 1, shapes[0][-1])
