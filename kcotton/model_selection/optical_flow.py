"""Detects the rigid motion of a small, smooth leaf that has too few keypoints to match.

DIS optical flow (Kroeger et al. 2016, arXiv:1603.03590) estimates the motion, and local correlation
verifies it.
"""

import cv2
import numpy as np

from kcotton.model_selection.overlap import apply_band_pass, compute_local_correlation

_MARGIN, _WINDOW, _MIN_POINTS = 10, 7, 10
# The motion explained at least 64% of the changed pixels for synthetic bursts, and at most 20% for
# different leaves of one shape.
_MIN_EXPLAINED_FRACTION = 0.4
_MAX_CHANGED_CORRELATION, _MIN_MATCHING_CORRELATION = 0.6, 0.8


def matches_rigid_motion(
    first: np.ndarray, second: np.ndarray, warp: np.ndarray, region: np.ndarray
) -> bool:
    """Whether one rigid motion explains the differences in `region` of two grayscale images.

    Args:
        first: A grayscale image.
        second: An image of the same background.
        warp: The affine transform that aligns the background of `second` with that of `first`.
        region: A boolean mask of the changed part of `first`, at any scale.
    """
    size = first.shape[::-1]
    points = cv2.findNonZero(cv2.resize(region.astype("uint8"), size))
    hull = cv2.fillConvexPoly(np.zeros_like(first), cv2.convexHull(points), 1)
    x, y, width, height = cv2.boundingRect(hull)
    box = np.s_[
        max(0, y - _MARGIN) : y + height + _MARGIN, max(0, x - _MARGIN) : x + width + _MARGIN
    ]
    before, after = first[box].copy(), cv2.warpAffine(second, warp, size)[box].copy()

    detail_before, detail_after = apply_band_pass(before), apply_band_pass(after)
    is_changed = (
        compute_local_correlation(detail_before, detail_after, _WINDOW) < _MAX_CHANGED_CORRELATION
    ) & (hull[box] > 0)
    transform = _estimate_motion(before, after, is_changed)
    if transform is None:
        return False
    warped_after = cv2.warpAffine(detail_after, transform, before.shape[::-1])
    is_matching = (
        compute_local_correlation(detail_before, warped_after, _WINDOW) > _MIN_MATCHING_CORRELATION
    )
    return bool(is_matching[is_changed].mean() > _MIN_EXPLAINED_FRACTION)


def _estimate_motion(before: np.ndarray, after: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    """Estimate the rigid transform from `after` to `before`, from the flow inside `mask`."""
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    flow_estimator.setFinestScale(1)
    flow_estimator.setVariationalRefinementIterations(0)
    # Subsample the pixels, for speed.
    source_points = np.argwhere(mask)[::5, ::-1]
    flow = flow_estimator.calc(before, after, None)[source_points[:, 1], source_points[:, 0]]
    is_moving = np.hypot(*flow.T) > 1
    if is_moving.sum() < _MIN_POINTS:
        return None
    source_points = source_points[is_moving].astype("float32")
    return cv2.estimateAffinePartial2D(
        source_points + flow[is_moving], source_points, ransacReprojThreshold=1
    )[0]
