"""Synthetic positives for the detectors. Each depends only on a seed, so it can be cached."""

from typing import Literal

import cv2
import numpy as np

type Synthesis = Literal["damage", "mosaic"]

SYNTHESIS_VERSION = 1
"""Part of the feature cache's keys. Increase it when a function here renders other pixels."""

# Brown, dark brown, tan, cream, yellow, red, purple, black and white, in RGB.
_LESION_COLORS = np.array(
    [
        (125, 80, 45),
        (75, 50, 30),
        (195, 160, 110),
        (230, 215, 175),
        (205, 195, 70),
        (150, 50, 40),
        (100, 45, 60),
        (35, 30, 25),
        (225, 225, 215),
    ],
    "float32",
)
_HALO_COLOR = np.array([190, 190, 60], "float32")
# The range of the fraction of the leaf's area that lesions cover.
_LESION_AREA_RANGE = (0.02, 0.25)
# With a smaller green fraction, the subject is taken to be the center of the image.
_MIN_GREEN_FRACTION = 0.05
# The range of the number of tiles along a mosaic's side.
_MOSAIC_GRID_RANGE = (2.5, 4.5)


def synthesize_image(pixels: np.ndarray, synthesis: Synthesis, seed: list[int]) -> np.ndarray:
    """Return the square uint8 RGB image `pixels` with lesions, or a mosaic of copies of it."""
    rng = np.random.default_rng(seed)
    return render_damage(pixels, rng)[0] if synthesis == "damage" else render_mosaic(pixels, rng)


def render_damage(pixels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return `pixels` with lesions on the leaf, and the boolean mask of those lesions.

    Thresholded noise gives their shapes, as in DRAEM (Zavrtanik et al. 2021, arXiv:2108.07610).
    """
    size, leaf = len(pixels), _estimate_leaf_mask(pixels)
    cell_count = round(np.exp(rng.uniform(np.log(5), np.log(40))))
    field = _sample_noise(size, cell_count, rng) + 0.35 * _sample_noise(size, 3 * cell_count, rng)
    # Lesions cluster, in a random part of the leaf or along its margin.
    if rng.random() < 0.25:
        depth = cv2.distanceTransform(leaf.astype("uint8"), cv2.DIST_L2, 3)
        field += 3 * np.exp(-np.minimum(depth, size) / (0.05 * size))
    else:
        field += rng.uniform(0, 1) * _sample_noise(size, 3, rng)
    field += 2 * (1 - _compute_radius(size) ** 2)
    area = np.exp(rng.uniform(*np.log(_LESION_AREA_RANGE)))
    field -= np.quantile(field[leaf], 1 - area)

    image = pixels.astype("float32")
    luma = image.mean(axis=2) + 1
    shading = np.sqrt(luma / luma[leaf].mean()) * (1 + 0.06 * _sample_noise(size, size // 3, rng))
    rim_color, core_color = _LESION_COLORS[rng.integers(len(_LESION_COLORS), size=2)]
    if rng.random() < 0.5:
        rim_color = core_color
    core_weight = np.clip(2 * field, 0, 1)[..., None]
    lesion_color = rim_color + core_weight * (core_color - rim_color) + rng.normal(0, 8, 3)
    halo_opacity = np.clip(1 + field / 0.5, 0, 1) * max(0, rng.uniform(-0.7, 0.7))
    lesion_opacity = np.clip(0.5 + field / rng.uniform(0.05, 0.4), 0, 1) * rng.uniform(0.75, 1)
    for color, opacity in ((_HALO_COLOR, halo_opacity), (lesion_color, lesion_opacity)):
        alpha = cv2.GaussianBlur((opacity * leaf).astype("float32"), (0, 0), 0.5)[..., None]
        image += alpha * (color * shading[..., None] - image)
    return np.asarray(image.clip(0, 255).round(), "uint8"), leaf & (field > 0)


def render_mosaic(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Paste small, rotated copies of the leaf over each other, like the leaves of a canopy."""
    size = len(pixels)
    grid_size = rng.uniform(*_MOSAIC_GRID_RANGE)
    tile_size = max(2, round(1.3 * size / grid_size))
    cutout = _estimate_leaf_mask(pixels) & (_compute_radius(size) < 1)
    rgba = np.dstack([pixels, cutout]).astype("float32")
    tile = cv2.resize(rgba, (tile_size, tile_size), interpolation=cv2.INTER_AREA)
    # The ground is the whole photo at the same scale, mirrored at its edges.
    padding = (0, max(0, size - tile_size))
    image = np.pad(tile[..., :3], (padding, padding, (0, 0)), "symmetric")[:size, :size].copy()
    for _ in range(round(2 * grid_size**2)):
        center = (tile_size / 2, tile_size / 2)
        warp = cv2.getRotationMatrix2D(center, rng.uniform(0, 360), rng.uniform(0.7, 1.2))
        warp[0, :2] *= (squash := rng.uniform(0.6, 1))
        warp[0, 2] *= squash
        warp[:, 2] += rng.uniform(0, size, 2) - tile_size / 2
        layer = cv2.warpAffine(tile, warp, (size, size))
        alpha = layer[..., 3:]
        image *= 1 - 0.35 * cv2.GaussianBlur(alpha, (0, 0), size / 80)[..., None]
        image += alpha * (layer[..., :3] * rng.uniform(0.8, 1.1) - image)
    return np.asarray(image.clip(0, 255).round(), "uint8")


def _estimate_leaf_mask(pixels: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the green pixels or, if there are few, of a central disc."""
    red, green, blue = cv2.split(cv2.GaussianBlur(pixels, (0, 0), 1).astype("float32"))
    is_green = (green > 1.03 * red) & (green > 1.08 * blue) & (green > 25)
    if is_green.mean() >= _MIN_GREEN_FRACTION:
        return np.asarray(is_green)
    return _compute_radius(len(pixels)) < 0.7


def _compute_radius(size: int) -> np.ndarray:
    """Return each pixel's distance from the center, which is 1 at the middle of an edge."""
    axis = np.linspace(-1, 1, size, dtype="float32")
    return np.asarray(np.hypot(axis[:, None], axis))


def _sample_noise(size: int, cell_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `[size, size]` value noise, interpolated from `cell_count` cells along each side."""
    cells = rng.standard_normal((cell_count, cell_count), "float32")
    return cv2.resize(cells, (size, size), interpolation=cv2.INTER_CUBIC)
