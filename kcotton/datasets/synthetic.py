"""Generates the built-in sample: synthetic cotton leaves for each class, with exact masks."""

from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock
from PIL import Image

from kcotton.utils.files import write_atomically

CLASSES = ("bacterial_blight", "curl_virus", "fusarium_wilt", "healthy")
PER_CLASS, IMAGE_SIZE = 16, 256


def get_sample_directory(cache: Path) -> Path:
    """Return the synthetic sample's directory in `cache`, generating it if absent."""
    directory = cache / "kcotton-sample" / "leaves-1"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.is_dir():
            with write_atomically(directory) as temporary_directory:
                generate_sample_dataset(temporary_directory)
    return directory


def generate_sample_dataset(directory: Path, per_class: int = PER_CLASS) -> None:
    """Write `per_class` synthetic images and masks for each class to `directory`."""
    for index, disease in enumerate(CLASSES):
        for number in range(per_class):
            arrays = draw_leaf(disease, np.random.default_rng([index, number]))
            for kind, pixels in zip(("images", "masks"), arrays, strict=True):
                file = directory / kind / f"synthetic_{disease}" / f"{number:02}.png"
                file.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(file, compress_level=1)


def draw_leaf(disease: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a synthetic photo, and the boolean mask of its diseased pixels."""
    center = IMAGE_SIZE * rng.uniform(0.42, 0.58, 2)
    rotation, max_radius = rng.uniform(-np.pi, np.pi), IMAGE_SIZE * rng.uniform(0.36, 0.46)
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] - center[:, None, None]
    angle = np.angle((x + 1j * y) * np.exp(-1j * rotation))
    lobes = np.array([-1.9, -0.95, 0, 0.95, 1.9]) + rng.normal(0, 0.08, 5)
    lobe_distances = np.abs(angle[..., None] - lobes)
    lengths = np.array([0.25, 0.42, 0.5, 0.42, 0.25]) * rng.uniform(0.85, 1.1, 5)
    outline = 0.55 + (lengths * np.clip(1 - lobe_distances / 0.55, 0, 1)).max(-1)
    outline -= 0.35 * np.exp(-(((np.pi - np.abs(angle)) / 0.18) ** 2))
    if disease == "curl_virus":
        outline *= 0.9 + 0.05 * np.sin(angle * rng.integers(15, 22))
    radius = np.hypot(x, y) / (max_radius * outline)
    leaf = radius < 1
    vein_distance = lobe_distances.min(-1) * np.hypot(x, y)

    soil = rng.uniform((90, 70, 45), (150, 125, 95))
    photo = soil * (1 + 0.16 * _sample_noise(rng, 9) + 0.1 * _sample_noise(rng, 90))[..., None]
    shade = (1 + 0.08 * _sample_noise(rng, 5) + 0.03 * _sample_noise(rng, 100))[..., None]

    def paint_region(region: np.ndarray, color: object) -> np.ndarray:
        photo[region & leaf] = (np.array(color) * shade)[region & leaf]
        return region & leaf

    paint_region(leaf, rng.uniform((45, 110, 35), (85, 150, 70)))
    paint_region(vein_distance < 1.1, (150, 185, 110))
    mask = np.zeros_like(leaf)
    if disease == "bacterial_blight":
        spots = np.zeros((IMAGE_SIZE, IMAGE_SIZE), "uint8")
        for row, column in rng.permutation(np.argwhere(radius < 0.85))[: rng.integers(7, 15)]:
            corners = (np.array([column, row]) + rng.normal(0, 4.5, (6, 2))).astype("int32")
            cv2.fillConvexPoly(spots, cv2.convexHull(corners), (1,))
        mask = paint_region(cv2.dilate(spots, np.ones((5, 5), "uint8")) > 0, (175, 170, 60))
        paint_region(spots > 0, (65, 38, 25))
    elif disease == "curl_virus":
        shade = shade * (1 + 0.25 * _sample_noise(rng, 28))[..., None]
        mask = paint_region(radius > 0.8, (105, 160, 75)) | paint_region(
            vein_distance < 3.2, (30, 80, 35)
        )
    elif disease == "fusarium_wilt":
        decay = radius + 0.14 * _sample_noise(rng, 8) + 0.25 * np.cos(angle - rng.uniform(-2, 2))
        mask = paint_region((decay > 0.85) & (vein_distance > 2), (205, 190, 70))
        paint_region((decay > 1.05) & mask, (135, 85, 45))
    return photo.clip(0, 255).astype("uint8"), mask


def _sample_noise(rng: np.random.Generator, grid_size: int) -> np.ndarray:
    return cv2.resize(
        rng.normal(size=(grid_size, grid_size)),
        (IMAGE_SIZE, IMAGE_SIZE),
        interpolation=cv2.INTER_CUBIC,
    )
