"""Classifies an image pair as duplicates, shots of one leaf, or images of one background.

SIFT keypoints (Lowe 2004) and RANSAC align the images. The region that still differs is assumed to
be the leaf, which is the same leaf if a second alignment explains that difference.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import cv2
import numpy as np

from kcotton.model_selection.optical_flow import matches_rigid_motion
from kcotton.model_selection.overlap import SCALE, Overlap

MAX_KEYPOINTS = 400
# Mirroring an image reverses each SIFT descriptor's rows and its orientation bins.
MIRROR_PERMUTATION = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()
# Lowe's ratio: a match must be this much nearer than the next best.
_LOWE_RATIO = 0.8
# The remaining thresholds were tuned on cotton4 and on the synthetic cases in `benchmarks/`.
_CONFIDENT_INLIERS, _MIN_INLIERS, _MIN_LEAF_INLIERS = 15, 4, 6
_MIN_CONFIDENT_CORRELATION, _MIN_WEAK_CORRELATION, _MIN_CENTER_CORRELATION = 0.25, 0.7, 0.3
_MIN_EXPLAINED_FRACTION = 0.3
# A changed region above this fraction of the image has enough keypoints without optical flow.
_MAX_FLOW_AREA = 0.35
_MIN_SHARED_AREA = 0.1


class Match(IntEnum):
    NONE = 0
    BACKGROUND = 1
    """The same background with another foreground: another leaf, or a watermarked copy."""
    LEAF = 2
    """The same leaf, displaced relative to the background."""
    COPY = 3


class Signature(NamedTuple):
    points: np.ndarray
    descriptors: np.ndarray
    thumbnail: np.ndarray
    """The grayscale image at `SCALE`."""
    read_grayscale: Callable[[], np.ndarray]
    """Returns the image at the keypoints' scale. Few pairs need it, so it is not kept in memory."""


class _Alignment(NamedTuple):
    warp: np.ndarray
    """The affine transform from the second image to the first."""
    inliers: np.ndarray
    """A boolean mask of the point pairs that `warp` fits."""


def compute_signature(read_pixels: Callable[[], np.ndarray], aspect: float) -> Signature:
    """Return the SIFT keypoints, descriptors and thumbnail of an image.

    `read_pixels` returns the image resized to a square. `aspect` is its original width / height.
    """
    stretch = float(np.clip(aspect, 0.25, 4)) ** 0.5

    def read_grayscale() -> np.ndarray:
        square = cv2.cvtColor(read_pixels(), cv2.COLOR_RGB2GRAY)
        return cv2.resize(square, None, fx=stretch, fy=1 / stretch)

    grayscale = read_grayscale()
    # A low contrast threshold finds points on smooth, dim leaves too; the strongest are kept.
    sift = cv2.SIFT.create(MAX_KEYPOINTS, contrastThreshold=0.01)
    keypoints, descriptors = sift.detectAndCompute(grayscale, None)
    points = np.array([keypoint.pt for keypoint in keypoints], "float32").reshape(-1, 2)
    rows = descriptors.astype("uint8") if keypoints else np.zeros((0, 128), "uint8")
    thumbnail = cv2.resize(grayscale, None, fx=SCALE, fy=SCALE, interpolation=cv2.INTER_AREA)
    return Signature(points, rows, thumbnail, read_grayscale)


def compute_root_sift(descriptors: np.ndarray) -> np.ndarray:
    """Return RootSIFT unit vectors (Arandjelović and Zisserman 2012)."""
    values = descriptors.astype("float32")
    return np.sqrt(values / (values.sum(axis=1, keepdims=True) + 1e-6))


def match_images(first: Signature, second: Signature) -> Match:
    """Align `first` and `second`, with and without mirroring, and return the strongest match."""
    if min(len(first.points), len(second.points)) < _MIN_INLIERS:
        return Match.NONE
    first_descriptors, second_descriptors = (
        compute_root_sift(first.descriptors),
        compute_root_sift(second.descriptors),
    )
    best_match = Match.NONE
    for descriptors in (second_descriptors, second_descriptors[:, MIRROR_PERMUTATION]):
        pairs = _match_keypoints(first, second, first_descriptors @ descriptors.T)
        alignment = _estimate_alignment(pairs, _MIN_INLIERS)
        if not alignment:
            continue
        best_match = max(best_match, _classify_alignment(first, second, pairs, alignment))
        # A leaf is nearly symmetric, so a weak alignment may have the wrong mirroring.
        if best_match == Match.COPY or (
            best_match and alignment.inliers.sum() >= _CONFIDENT_INLIERS
        ):
            break
    return best_match


def _match_keypoints(first: Signature, second: Signature, similarity: np.ndarray) -> np.ndarray:
    """Return `[x1, y1, x2, y2]` for mutual nearest neighbors that pass the ratio test."""
    rows = np.arange(len(similarity))
    best_indices = similarity.argmax(axis=1)
    best_similarity = similarity[rows, best_indices]
    is_mutual = best_similarity >= similarity.max(axis=0)[best_indices]
    similarity[rows, best_indices] = 0
    is_match = is_mutual & (1 - best_similarity < _LOWE_RATIO**2 * (1 - similarity.max(axis=1)))
    # SIFT repeats a keypoint for each dominant orientation, which would inflate the inliers.
    return np.unique(
        np.hstack([first.points[is_match], second.points[best_indices[is_match]]]), axis=0
    )


def _classify_alignment(
    first: Signature, second: Signature, pairs: np.ndarray, alignment: _Alignment
) -> Match:
    warp, inliers = alignment
    # Compare at the lower of the two resolutions.
    if abs(np.linalg.det(warp[:, :2])) > 1:
        first, second, warp = second, first, cv2.invertAffineTransform(warp)
        pairs = np.roll(pairs, 2, axis=1)
    is_confident = inliers.sum() >= _CONFIDENT_INLIERS
    overlap = Overlap(first.thumbnail, second.thumbnail, warp)
    is_correlated = overlap.median_correlation > (
        _MIN_CONFIDENT_CORRELATION if is_confident else _MIN_WEAK_CORRELATION
    )
    if not is_confident and not is_correlated:
        return Match.NONE
    # A shared watermark, ruler or backdrop aligns too, but the leaf differs.
    is_correlated = is_correlated and overlap.center_correlation > _MIN_CENTER_CORRELATION
    changed_region = overlap.changed_region
    if is_correlated and changed_region is None:
        return Match.COPY

    if leaf_alignment := _estimate_alignment(pairs[~inliers], _MIN_LEAF_INLIERS):
        leaf_overlap = Overlap(first.thumbnail, second.thumbnail, leaf_alignment.warp)
        if overlap.compute_explained_fraction(leaf_overlap) > _MIN_EXPLAINED_FRACTION:
            return Match.LEAF
    if (
        changed_region is not None
        and changed_region.mean() < _MAX_FLOW_AREA
        and matches_rigid_motion(
            first.read_grayscale(), second.read_grayscale(), warp, changed_region
        )
    ):
        return Match.LEAF
    shared_area = (
        cv2.contourArea(cv2.convexHull(pairs[inliers, :2])) * SCALE**2 / first.thumbnail.size
    )
    return (
        Match.BACKGROUND
        if is_correlated or (is_confident and shared_area > _MIN_SHARED_AREA)
        else Match.NONE
    )


def _estimate_alignment(pairs: np.ndarray, min_inliers: int) -> _Alignment | None:
    """Fit an affine transform to `pairs` with RANSAC. Return None below `min_inliers`."""
    if len(pairs) < min_inliers:
        return None
    warp, inlier_mask = cv2.estimateAffine2D(
        pairs[:, 2:].copy(), pairs[:, :2].copy(), ransacReprojThreshold=4, maxIters=300
    )
    if warp is None or inlier_mask.sum() < min_inliers or not np.isfinite(warp).all():
        return None
    # Reject scales and anisotropy beyond those of a plausible crop or resize.
    max_scale, min_scale = np.linalg.svd(warp[:, :2], compute_uv=False)
    if min_scale < 0.15 or max_scale > 6 or max_scale > 3 * min_scale:
        return None
    return _Alignment(warp, inlier_mask[:, 0] > 0)
