"""Scales and resizes raw CAMs. Imports no deep learning framework."""

from collections.abc import Iterable

import cv2
import numpy as np


def normalize_heatmap(values: np.ndarray) -> np.ndarray:
    """Scale to 0..1 in float32. A map that is constant up to rounding error becomes all zeros."""
    values = np.nan_to_num(values.astype("float32"), posinf=0, neginf=0)
    value_range = np.ptp(values)
    if value_range <= 1e-5 * np.abs(values).max():
        return np.zeros_like(values)
    return (values - values.min()) / value_range


def combine_cams(
    cams: Iterable[np.ndarray], weights: Iterable[float], width: int, height: int
) -> np.ndarray:
    """Normalize and resize each of `cams`, and return their normalized sum under `weights`."""
    total = np.zeros((height, width), "float32")
    for cam, weight in zip(cams, weights, strict=True):
        total += weight * cv2.resize(normalize_heatmap(cam), (width, height))
    return normalize_heatmap(total)
