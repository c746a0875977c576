"""Data augmentation. A view depends only on its seed, so it can be cached."""

import cv2
import numpy as np

from kcotton.recipe.schema import Augment

# The luma weights of ITU-R BT.601.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def augment_image(
    pixels: np.ndarray,
    settings: Augment,
    seed: list[int],
    is_mask: bool = False,
    border_mode: int = cv2.BORDER_REFLECT,
) -> np.ndarray:
    """Return one augmented view. With `is_mask`, only the seed's geometric transforms apply."""
    rng = np.random.default_rng(seed)
    enabled = {
        "flips": settings.flips != "none",
        "rotation": settings.rotation > 0,
        "zoom": settings.zoom != (1, 1),
        "brightness": settings.brightness > 0,
        "colour": settings.colour > 0,
    }
    transforms = rng.permutation(
        [transform for transform, is_enabled in enabled.items() if is_enabled]
    ).tolist()
    transforms = transforms[: settings.edits]

    def sample_factor(transform: str, max_change: float) -> float:
        """Return a random factor within `max_change` of 1, or 1 if `transform` is disabled.

        The generator advances in both cases, so later random values are unaffected.
        """
        change = rng.uniform(-max_change, max_change)
        return 1 + change if transform in transforms else 1

    if "flips" in transforms:
        column_step, row_step = rng.choice([1, -1], 2)
        pixels = pixels[:: row_step if settings.flips == "both" else 1, ::column_step]
    angle = rng.uniform(-1, 1) * settings.rotation
    zoom = float(np.exp(rng.uniform(*np.log(sorted(settings.zoom)))))
    if "rotation" not in transforms:
        angle = 0
    if "zoom" not in transforms:
        zoom = 1
    size = len(pixels)
    warp = cv2.getRotationMatrix2D(((size - 1) / 2,) * 2, angle, zoom)
    warp[:, 2] += rng.uniform(-1, 1, 2) * abs(zoom - 1) * size / 2
    view = np.ascontiguousarray(pixels)
    if angle or zoom != 1:
        view = cv2.warpAffine(view, warp, (size, size), borderMode=border_mode)
    if is_mask:
        return view
    saturation, contrast = (
        sample_factor("colour", settings.colour),
        sample_factor("colour", settings.colour),
    )
    # One matrix for all three edits is many times faster than three passes.
    color_matrix = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS)
    color_offset = np.full(3, (1 - contrast) * _LUMA_WEIGHTS @ cv2.mean(view)[:3])
    return cv2.transform(
        view, np.c_[color_matrix, color_offset] * sample_factor("brightness", settings.brightness)
    )
