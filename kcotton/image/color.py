"""Converts a decoded image of any mode, bit depth or ICC profile to 8-bit sRGB."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

# Cameras and scanners store these depths in 16 bits, often without scaling them up.
_SENSOR_BITS = (8, 10, 12, 14, 16)


def convert_to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):
        image = convert_to_8_bit(np.asarray(image))
    elif image.mode == "F":
        values = np.asarray(image)
        image = _quantize_pixels(values * 255 if values.max() <= 1 else values)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _build_srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def convert_to_8_bit(values: np.ndarray) -> Image.Image:
    """Scale 16-bit values to 8 bits, from the smallest depth that holds them all."""
    bits = next((bits for bits in _SENSOR_BITS if values.max() < 2**bits), 16)
    return _quantize_pixels(values.astype("float32") * (255 / (2**bits - 1)))


def _quantize_pixels(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.round().clip(0, 255).astype("uint8"))


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from the ICC `profile` to sRGB, for images in `mode`.

    Return None for an sRGB profile, and for one that is invalid or does not fit `mode`.
    """
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in (source.profile.profile_description or "").lower():
            return None
        # Without its one-pixel cache, a transform can be shared between threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None
