"""Label maps, which classify each pixel as background, leaf or lesion."""

from collections.abc import Iterable

import cv2
import numpy as np
from PIL import Image

BACKGROUND, LEAF, LESION = 0, 1, 2
NOT_LESION = 3
"""Background or leaf, in a mask that marks only the lesions."""
IGNORE = 4
"""Counted in neither severity nor the loss."""
CLASS_NAMES = {BACKGROUND: "background", LEAF: "leaf", LESION: "lesion", IGNORE: "ignore"}
# The colors of BRACOL's label maps.
LABEL_COLORS = np.array([(0, 0, 0), (0, 176, 0), (255, 0, 0)], "uint8")
_OUTLINE_COLORS = {LEAF: (0, 255, 255), LESION: (255, 0, 255)}


def has_outline(label_map: np.ndarray) -> bool:
    return not (label_map == NOT_LESION).any()


def compute_severity(label_map: np.ndarray) -> float | None:
    """Return the lesion area over the whole leaf's area, or None if there is no leaf."""
    lesion, leaf = (label_map == LESION).sum(), (label_map == LEAF).sum()
    return float(lesion / (lesion + leaf)) if lesion + leaf else None


def convert_lesion_mask(lesions: np.ndarray, leaf: np.ndarray | None = None) -> np.ndarray:
    """Build a label map from boolean masks. Without `leaf`, other pixels are `NOT_LESION`."""
    non_lesion_labels = NOT_LESION if leaf is None else np.where(leaf, LEAF, BACKGROUND)
    return np.where(lesions, LESION, non_lesion_labels).astype("uint8")


def compose_label_map(
    layers: Iterable[tuple[int, np.ndarray]], shape: tuple[int, ...]
) -> np.ndarray:
    """Merge (class, boolean mask) `layers`, with precedence `IGNORE` > `LESION` > `LEAF`."""
    regions = {label: np.zeros(shape, bool) for label in CLASS_NAMES}
    for label, layer in layers:
        regions[label] |= layer
    label_map = convert_lesion_mask(regions[LESION], regions[LEAF] if regions[LEAF].any() else None)
    label_map[regions[IGNORE]] = IGNORE
    return label_map


def decode_label_map(probabilities: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the label map of `[rows, columns, 3]` probabilities, at `size` (width, height)."""
    background, leaf, lesion = (cv2.resize(channel, size) for channel in cv2.split(probabilities))
    return convert_lesion_mask(lesion >= np.maximum(background, leaf), leaf >= background)


def draw_outlines(photo: Image.Image, label_map: np.ndarray, thickness: int = 1) -> Image.Image:
    """Return the photo with the leaf's contour in cyan, and each lesion's in magenta."""
    pixels = np.array(photo)
    labels = cv2.resize(label_map, photo.size, interpolation=cv2.INTER_NEAREST_EXACT)
    for label, region in ((LEAF, np.isin(labels, (LEAF, LESION))), (LESION, labels == LESION)):
        contours, _ = cv2.findContours(region.astype("uint8"), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        cv2.drawContours(pixels, contours, -1, _OUTLINE_COLORS[label], thickness)
    return Image.fromarray(pixels)
