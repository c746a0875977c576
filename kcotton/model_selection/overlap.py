"""Warps one image onto another, and measures the local correlation of their band-passed detail.

The thresholds were tuned on cotton4 and on the synthetic cases in `benchmarks/`.
"""

from functools import cached_property

import cv2
import numpy as np

SCALE = 0.5
"""The scale of the images here, relative to the scale at which keypoints are detected."""
_WINDOW = 13
# Local variances, in squared gray levels: enough to correlate, and clearly above noise.
_MIN_TEXTURE_VARIANCE, _MIN_CHANGE_VARIANCE = 0.5, 4
_MIN_PIXELS = 200
# Correlations below which a window differs, and above which it is the same.
_MAX_CHANGED_CORRELATION, _MEDIAN_MARGIN, _MIN_MATCHING_CORRELATION = 0.4, 0.3, 0.8
# A changed object covers at least this much of the overlap, mostly away from its edge.
_MIN_OBJECT_AREA, _EDGE_DISTANCE, _MIN_INTERIOR_FRACTION = 0.02, 0.2, 0.75
_CENTER_DISTANCE = 0.55
# Gray levels up to this are the padding of a rotated copy.
_MAX_PADDING_LEVEL = 6


class Overlap:
    """Two grayscale images at `SCALE`, with the second warped onto the first."""

    def __init__(self, first: np.ndarray, second: np.ndarray, warp: np.ndarray) -> None:
        warp, size = warp * [1, 1, SCALE], first.shape[::-1]
        warped = cv2.warpAffine(second, warp, size, borderMode=cv2.BORDER_REPLICATE)
        self._is_covered = (
            cv2.warpAffine(np.ones_like(second), warp, size, flags=cv2.INTER_NEAREST) > 0
        )
        self._is_covered &= ~_find_padding(np.minimum(first, warped))
        details = apply_band_pass(first), apply_band_pass(warped)
        self._correlation = compute_local_correlation(*details, _WINDOW)
        self._variances = np.stack([cv2.blur(detail**2, (_WINDOW, _WINDOW)) for detail in details])
        self._is_textured = self._is_covered & (self._variances.min(axis=0) > _MIN_TEXTURE_VARIANCE)

    @cached_property
    def median_correlation(self) -> float:
        """The median correlation, where both images have texture."""
        if self._is_textured.sum() < _MIN_PIXELS:
            return 0
        return float(np.median(self._correlation[self._is_textured]))

    @property
    def center_correlation(self) -> float:
        """The lower quartile of the correlation at the center, where the leaf usually is."""
        center_values = self._correlation[
            self._is_textured & (self._edge_distance > _CENTER_DISTANCE)
        ]
        return (
            float(np.quantile(center_values, 0.25)) if len(center_values) >= _MIN_PIXELS / 2 else 1
        )

    @cached_property
    def changed_region(self) -> np.ndarray | None:
        """A mask of the leaf-sized changed regions, excluding padding, or None."""
        count, regions, stats, _ = cv2.connectedComponentsWithStats(
            self._is_changed.astype("uint8")
        )
        areas = stats[:, cv2.CC_STAT_AREA]
        interior_areas = np.bincount(regions[self._edge_distance > _EDGE_DISTANCE], minlength=count)
        is_object = (areas > _MIN_OBJECT_AREA * self._is_covered.sum()) & (
            interior_areas > _MIN_INTERIOR_FRACTION * areas
        )
        # Component 0 is the unchanged area.
        is_object[0] = False
        return is_object[regions] if is_object.any() else None

    def compute_explained_fraction(self, second: "Overlap") -> float:
        """Return the fraction of the changed pixels that match in the overlap `second`."""
        is_matching = second._is_covered & (second._correlation > _MIN_MATCHING_CORRELATION)
        return float(
            (is_matching & self._is_changed).sum() / max(self._is_changed.sum(), _MIN_PIXELS)
        )

    @cached_property
    def _is_changed(self) -> np.ndarray:
        # Two leaves of one shape are correlated, but much less than their shared background.
        is_uncorrelated = self._correlation < max(
            _MAX_CHANGED_CORRELATION, self.median_correlation - _MEDIAN_MARGIN
        )
        is_textured = self._variances.max(axis=0) > _MIN_CHANGE_VARIANCE
        return np.asarray(is_uncorrelated & is_textured & self._is_covered)

    @cached_property
    def _edge_distance(self) -> np.ndarray:
        """The distance to the overlap's edge, normalized to run from 0 to 1."""
        padded = np.pad(self._is_covered, 1).astype("uint8")
        distance = cv2.distanceTransform(padded, cv2.DIST_L2, 3)[1:-1, 1:-1]
        return np.asarray(distance / max(distance.max(), 1))


def _find_padding(grayscale: np.ndarray) -> np.ndarray:
    """Return a mask of a rotated copy's black corners, dilated by the correlation window."""
    black_mask = cv2.erode((grayscale <= _MAX_PADDING_LEVEL).astype("uint8"), np.ones((3, 3)))
    return np.asarray(cv2.dilate(black_mask, np.ones((_WINDOW + 6, _WINDOW + 6))) > 0)


def apply_band_pass(grayscale: np.ndarray) -> np.ndarray:
    """Apply a difference of Gaussians, which removes illumination and JPEG noise."""
    values = grayscale.astype("float32")
    return np.asarray(cv2.GaussianBlur(values, (0, 0), 0.8) - cv2.GaussianBlur(values, (0, 0), 3))


def compute_local_correlation(first: np.ndarray, second: np.ndarray, window: int) -> np.ndarray:
    """Return the normalized cross-correlation in a `window`-sized square around each pixel."""
    covariance, first_variance, second_variance = (
        cv2.blur(product, (window, window))
        for product in (first * second, first * first, second * second)
    )
    return np.asarray(covariance / np.sqrt(np.abs(first_variance * second_variance) + 1e-2))
