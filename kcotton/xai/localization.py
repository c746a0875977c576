"""The fusion paper's four scores of a heatmap against a ground-truth mask."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.metrics import roc_auc_score

from kcotton.utils.errors import KcottonError
from kcotton.xai.normalization import combine_cams

# The column of `score_heatmaps` for each key of scores.json.
SCORES = {
    "pointing_game": "pointing_game",
    "iou": "iou",
    "auc": "auc",
    "localisation": "localization_accuracy",
}


def score_heatmaps(
    heatmaps: ArrayLike | Iterable[ArrayLike], masks: ArrayLike | Iterable[ArrayLike]
) -> pd.DataFrame:
    """Score how well each heatmap localizes the foreground of its mask.

    Args:
        heatmaps: `[N, height, width]`, a list of 2-D arrays, or one 2-D array. Each is resized to
            its mask's shape and scaled to 0..1.
        masks: One binary mask for each heatmap: boolean, 0/1 or 0/255.

    Returns:
        A DataFrame with one row for each heatmap. The row is NaN if the mask is empty or the
        heatmap is constant, so `scores.mean()` excludes it. The columns are:

        - `pointing_game`: 1 if the heatmap's maximum is inside the mask, else 0.
        - `iou`: the intersection over union of the mask and `heatmap >= 0.5`.
        - `auc`: the ROC AUC over pixels.
        - `localization_accuracy`: the fraction of the mask inside the top 20% of pixels.

    Raises:
        KcottonError: The counts differ, a value is not finite, or a mask is not binary.

    Example:
        >>> heatmaps = np.array([[[1.0, 0.6], [0.2, 0.0]]])
        >>> masks = np.array([[[255, 0], [0, 0]]])
        >>> kcotton.score_heatmaps(heatmaps, masks)
           pointing_game  iou  auc  localization_accuracy
        0            1.0  0.5  1.0                    1.0
    """
    heatmap_list, mask_list = _split_batch(heatmaps, "heatmaps"), _split_batch(masks, "masks")
    if len(heatmap_list) != len(mask_list):
        raise KcottonError(
            "`heatmaps` and `masks` must have the same length. "
            f"Received: {len(heatmap_list)} heatmaps and {len(mask_list)} masks"
        )
    rows = []
    for index, (heatmap, mask) in enumerate(zip(heatmap_list, mask_list, strict=True)):
        if mask.min() < 0 or len(np.unique(mask[mask != 0])) > 1:
            raise KcottonError(
                f"`masks[{index}]` must be binary; threshold it first, as in `mask > 127`. "
                f"Received: {len(np.unique(mask))} distinct values up to {mask.max()}"
            )
        if heatmap.shape != mask.shape and heatmap.shape == mask.shape[::-1]:
            raise KcottonError(
                f"`masks[{index}]` is transposed relative to `heatmaps[{index}]`. "
                f"Received: shapes {mask.shape} and {heatmap.shape}"
            )
        resized = combine_cams([heatmap], [1.0], width=mask.shape[1], height=mask.shape[0])
        is_scorable = mask.any() and resized.any()
        rows.append(score_against_mask(resized, mask != 0) if is_scorable else {})
    return pd.DataFrame(rows, columns=list(SCORES), dtype=float).rename(columns=SCORES)


def score_against_mask(heatmap: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """Return `SCORES` and their mean, for a normalized `heatmap` and a non-empty boolean `mask`."""
    is_inside, predicted = mask.ravel()[rank_pixels(heatmap)], heatmap >= 0.5
    scores = {
        "pointing_game": float(is_inside[0]),
        "iou": float((predicted & mask).sum() / (predicted | mask).sum()),
        "auc": 0.5 if mask.all() else float(roc_auc_score(mask.ravel(), heatmap.ravel())),
        "localisation": float(is_inside[: round(0.2 * heatmap.size)].sum() / mask.sum()),
    }
    return scores | {"mean": sum(scores.values()) / len(scores)}


def rank_pixels(heatmap: np.ndarray) -> np.ndarray:
    """Return the flat indices of `heatmap` by descending value. A seeded shuffle breaks ties."""
    shuffled = np.random.default_rng(0).permutation(heatmap.size)
    return shuffled[np.argsort(-heatmap.ravel()[shuffled], kind="stable")]


def _split_batch(batch: ArrayLike | Iterable[ArrayLike], argument_name: str) -> list[np.ndarray]:
    """Return the 2-D arrays in `batch`, without a trailing channel axis of size 1."""
    items = batch if isinstance(batch, Iterable) else np.atleast_1d(np.asarray(batch))
    arrays = [np.asarray(item) for item in items]
    if arrays and all(array.shape == (arrays[0].size,) for array in arrays):
        arrays = [np.stack(arrays)]
    arrays = [array[..., 0] if array.shape[2:] == (1,) else array for array in arrays]
    for index, array in enumerate(arrays):
        if array.ndim != 2 or not array.size or array.dtype.kind not in "buif":
            raise KcottonError(
                f"`{argument_name}[{index}]` must be a numeric array of shape [height, width]. "
                f"Received: shape={array.shape}, dtype={array.dtype}"
            )
        if not np.isfinite(array).all():
            raise KcottonError(f"`{argument_name}[{index}]` contains NaN or infinity.")
    return arrays
