"""Checks whether an interpretation of a source's mask values is plausible."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from kcotton.annotations.label_maps import BACKGROUND, LEAF, LESION, compose_label_map, has_outline
from kcotton.annotations.rasters import get_border
from kcotton.utils.terminal import format_percent, format_truncated_list

type MaskValue = int | str
"""A pixel code, or the name of a shape."""

# A healthy mask's maximum lesion fraction: of the leaf or, with no outline, of the image.
_MAX_HEALTHY_SEVERITY, _MAX_HEALTHY_AREA = 0.5, 0.1
_EXTREME_SEVERITY = 0.9


class SwapLimits(NamedTuple):
    """Beyond either limit, leaf and lesion are taken to be swapped."""

    lesion_outline: float
    """The share of the outline that lesions hold, in most masks, on leaves that they half cover."""
    extreme_masks: float
    """The share of diseased leaves that are over `_EXTREME_SEVERITY` lesion."""


@dataclass
class MaskProfile:
    """The values in one mask, and where they lie in a thumbnail of it."""

    name: str
    kind: str
    """A `RasterKind`, or `shape`."""
    shares: dict[MaskValue, float]
    values: list[MaskValue]
    thumbnail: np.ndarray
    """Indices into `values` or, for shapes, which may overlap, one boolean layer for each."""
    is_healthy: bool = False
    is_blended: bool = False
    aliases: dict[MaskValue, str] = field(default_factory=dict)
    """The class number of each YOLO shape name."""
    has_boxes: bool = False

    def get_layers(self) -> dict[MaskValue, np.ndarray]:
        if self.kind == "shape":
            return dict(zip(self.values, self.thumbnail, strict=True))
        return {
            value: np.array([candidate == value for candidate in self.values])[self.thumbnail]
            for value in set(self.values)
        }

    def render_label_map(self, classes: Mapping[MaskValue, int]) -> np.ndarray:
        layers = [(classes[value], layer) for value, layer in self.get_layers().items()]
        return compose_label_map(layers, self.thumbnail.shape[-2:])


def check_healthy_masks(
    profiles: Sequence[MaskProfile], classes: Mapping[MaskValue, int]
) -> str | None:
    """Return an error message if a healthy photo's mask is mostly lesion, else None."""
    names = []
    for profile in (profile for profile in profiles if profile.is_healthy):
        label_map = profile.render_label_map(classes)
        if has_outline(label_map):
            is_diseased = _compute_lesion_share(label_map) > _MAX_HEALTHY_SEVERITY
        else:
            is_diseased = bool((label_map == LESION).mean() > _MAX_HEALTHY_AREA)
        if is_diseased:
            names.append(profile.name)
    return (
        f"healthy leaves would be largely lesion ({format_truncated_list(names, 3)})"
        if names
        else None
    )


def check_geometry(
    profiles: Sequence[MaskProfile], classes: Mapping[MaskValue, int], limits: SwapLimits
) -> str | None:
    """Return an error message unless background encloses leaf and leaf encloses lesions."""
    label_maps = [profile.render_label_map(classes) for profile in profiles]
    if np.median([(get_border(label_map) == LESION).mean() for label_map in label_maps]) > 0.5:
        return "the border of the images would be lesion"
    outlined_maps = [label_map for label_map in label_maps if has_outline(label_map)]
    border_excess = [
        (get_border(label_map) == BACKGROUND).mean() - (label_map == BACKGROUND).mean() / 2
        for label_map in outlined_maps
    ]
    if outlined_maps and np.median(border_excess) < -0.01:
        return "the background would lie inside the leaf"

    pairs = zip(profiles, label_maps, strict=True)
    diseased_masks = [
        (profile.name, label_map)
        for profile, label_map in pairs
        if has_outline(label_map) and (label_map == LESION).any()
    ]
    if diseased_masks:
        severity = np.array([_compute_lesion_share(label_map) for _, label_map in diseased_masks])
        outline_shares = np.array(
            [
                _compute_lesion_share(label_map[_find_outline(label_map)])
                for _, label_map in diseased_masks
            ]
        )
        is_swapped = (severity > 0.5) & (outline_shares > limits.lesion_outline)
        is_extreme = np.minimum(severity, outline_shares) > _EXTREME_SEVERITY
        if is_swapped.mean() > 0.5 or is_extreme.mean() > limits.extreme_masks:
            indices = np.flatnonzero(is_swapped | is_extreme)
            median_severity = format_percent(float(np.median(severity[indices])))
            names = format_truncated_list([diseased_masks[index][0] for index in indices], 3)
            return f"lesions would surround the leaf and cover {median_severity} of it ({names})"

    is_nested = [
        _has_nested_layers(layers)
        for profile, label_map in zip(profiles, label_maps, strict=True)
        if not has_outline(label_map) and len(layers := _get_lesion_layers(profile, classes)) > 1
    ]
    if is_nested and np.mean(is_nested) > 0.5:
        return "one kind of lesion would enclose the others, as a leaf does"
    return None


def compute_median_severity(
    profiles: Sequence[MaskProfile], classes: Mapping[MaskValue, int]
) -> float:
    return float(
        np.median(
            [_compute_lesion_share(profile.render_label_map(classes)) for profile in profiles]
        )
    )


def _compute_lesion_share(labels: np.ndarray) -> float:
    return float((labels == LESION).sum() / max(1, np.isin(labels, (LEAF, LESION)).sum()))


def _find_outline(label_map: np.ndarray) -> np.ndarray:
    """Return the pixels that touch the background or the image's edge."""
    foreground = (label_map != BACKGROUND).astype("uint8")
    interior = cv2.erode(foreground, np.ones((3, 3), "uint8"), borderValue=(0,))
    return np.asarray(foreground > interior)


def _get_lesion_layers(profile: MaskProfile, classes: Mapping[MaskValue, int]) -> list[np.ndarray]:
    layers = profile.get_layers().items()
    return [layer for value, layer in layers if classes[value] == LESION and layer.any()]


def _has_nested_layers(layers: list[np.ndarray]) -> bool:
    """Return whether the largest region's convex hull contains most of the other `layers`."""
    largest_layer, *other_layers = sorted(layers, key=np.count_nonzero, reverse=True)
    contours, _ = cv2.findContours(
        largest_layer.astype("uint8"), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    hull = np.zeros(largest_layer.shape, "uint8")
    cv2.fillConvexPoly(hull, cv2.convexHull(max(contours, key=cv2.contourArea)), (1,))
    return bool(hull[np.any(other_layers, axis=0)].mean() > 0.5)
