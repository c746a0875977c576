"""Overlays heatmaps on photos, and encodes images as data URLs."""

import base64
import io

import numpy as np
from PIL import Image


def create_color_scale() -> np.ndarray:
    """Return RGBA for each of 256 levels. Opacity increases with the level."""
    import matplotlib

    # Plasma is colorblind-safe and, unlike viridis, contrasts with green leaves.
    scale = matplotlib.colormaps["plasma"](np.arange(256), bytes=True)
    scale[:, 3] = 255 * (0.3 + 0.7 * np.linspace(0, 1, 256) ** 2)
    return np.asarray(scale)


def overlay_heatmap(photo: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """Composite `heatmap`, which has the shape of `photo` and values in [0, 1], over `photo`."""
    colors = Image.fromarray(create_color_scale()[(heatmap * 255).astype("uint8")])
    return Image.alpha_composite(photo.convert("RGBA"), colors).convert("RGB")


def encode_jpeg_data_url(image: Image.Image | bytes) -> str:
    """Return a data URL for a PIL image, or for the bytes of a JPEG file."""
    if isinstance(image, Image.Image):
        # Pillow would copy a comment from the photo's metadata.
        image = Image.fromarray(np.asarray(image))
        image.save(buffer := io.BytesIO(), "JPEG", quality=85)
        image = buffer.getvalue()
    return "data:image/jpeg;base64," + base64.b64encode(image).decode()
