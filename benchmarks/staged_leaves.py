"""Stages real leaves as bursts of shots, and as different leaves on one ground."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

WIDTH, HEIGHT = 640, 480
BACKGROUNDS = ("cork", "ruled page", "printed page", "cutting mat", "sheet with a ruler")


def extract_leaf(file: Path) -> np.ndarray:
    """A leaf that was photographed on white, as RGBA."""
    photo = np.asarray(Image.open(file).convert("RGB"))
    coloured = (cv2.cvtColor(photo, cv2.COLOR_RGB2HSV)[..., 1] > 70).astype("uint8")
    coloured = cv2.morphologyEx(coloured, cv2.MORPH_CLOSE, np.ones((15, 15)))
    outline = max(cv2.findContours(coloured, cv2.RETR_EXTERNAL, 1)[0], key=cv2.contourArea)
    return np.dstack([photo, cv2.drawContours(coloured * 0, [outline], 0, 255, -1)])


def draw_background(kind: str, rng: np.random.Generator) -> np.ndarray:
    noise = cv2.GaussianBlur(rng.normal(0, 1, (HEIGHT, WIDTH)), (0, 0), 2.2)
    if kind == "cork":
        return np.array([150, 120, 90]) + 22 * (noise / noise.std())[..., None]
    mat = kind == "cutting mat"
    picture = np.full((HEIGHT, WIDTH, 3), (40, 110, 70) if mat else 232, "uint8")
    ink = (220, 220, 200) if mat else (40, 40, 70)

    def draw_text(character_count: int, x: int, y: int) -> None:
        text = "".join(rng.choice(list("abcdeghkmnrstw 0123456789"), character_count))
        cv2.putText(picture, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.7, ink, 2)

    for y in range(24, HEIGHT, 32):
        if kind == "printed page":
            draw_text(48, 8, y)
        elif kind != "sheet with a ruler":
            cv2.line(picture, (0, y), (WIDTH, y), ink, 1)
            draw_text(3, 8, y - 4)
    for x in range(24, WIDTH, 32):
        cv2.line(picture, (x, 0 if mat else HEIGHT - 25), (x, HEIGHT), ink, 1)
        draw_text(2, x - 12, HEIGHT - 35)
    draw_text(20, 200, 20)
    return picture + 20 * noise[..., None]


def composite_leaf(
    leaf: np.ndarray, background: np.ndarray, cover: float, angle: float, shift: np.ndarray
) -> np.ndarray:
    """The leaf on the ground, covering that fraction of it."""
    scale = np.sqrt(cover * WIDTH * HEIGHT / (leaf[..., 3] > 0).sum())
    centre = np.argwhere(leaf[..., 3]).mean(axis=0)[::-1]
    warp = cv2.getRotationMatrix2D(tuple(centre), angle, scale)
    warp[:, 2] += np.array([WIDTH, HEIGHT]) / 2 - centre + shift
    moved = cv2.warpAffine(leaf, warp, (WIDTH, HEIGHT)).astype("float32")
    opacity = moved[..., 3:] / 255
    return opacity * moved[..., :3] + (1 - opacity) * background


def simulate_photo(scene: np.ndarray, file: Path, jitter: float, rng: np.random.Generator) -> None:
    """Save a shot, in which the camera has moved by up to `shake` of the frame."""
    angle, zoom = rng.uniform(-100, 100) * jitter, 1 + 4 * jitter
    warp = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), angle, zoom)
    warp[:, 2] += rng.uniform(-jitter, jitter, 2) * HEIGHT
    frame = cv2.warpAffine(scene, warp, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)
    frame = frame * rng.uniform(0.93, 1.07) + 2 * rng.standard_normal(frame.shape, "float32")
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(frame.clip(0, 255).astype("uint8")).save(file, quality=90)


def stage_bench(leaves: list[Path], kind: str, cover: float, out: Path, seed: int) -> None:
    """One shot of each leaf on one ground, from a tripod or by hand."""
    rng = np.random.default_rng(seed)
    background, jitter = draw_background(kind, rng), rng.choice([0, 0.02])
    max_shift = rng.choice([15, 100 * (1 - 2 * cover) + 15])
    for number, file in enumerate(leaves):
        angle, shift = rng.uniform(-20, 20), rng.uniform(-max_shift, max_shift, 2)
        scene = composite_leaf(extract_leaf(file), background, cover, angle, shift)
        simulate_photo(scene, out / "ab"[number % 2] / f"{number}_0.jpg", jitter, rng)


def stage_bursts(
    leaves: list[Path], background_files: list[Path], cover: float, out: Path, seed: int
) -> None:
    """5 to 30 shots of each leaf, as it sways over a ground of its own."""
    rng = np.random.default_rng(seed)
    lengths = np.linspace(5, 30, len(leaves)).astype(int)
    for number, (file, background_file, shots) in enumerate(
        zip(leaves, background_files, lengths, strict=False)
    ):
        leaf = extract_leaf(file)
        background = np.asarray(Image.open(background_file).convert("RGB").resize((WIDTH, HEIGHT)))
        for shot in range(shots):
            scene = composite_leaf(
                leaf, background, cover, rng.uniform(-10, 10), rng.uniform(-25, 25, 2)
            )
            simulate_photo(scene, out / "ab"[number % 2] / f"{number}_{shot}.jpg", 0.04, rng)
