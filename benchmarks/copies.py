"""Finding planted copies, beside imagehash and cleanvision."""

import contextlib
import io
import tempfile
import time
from collections import Counter
from pathlib import Path

import imagehash
import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from scipy.sparse.csgraph import connected_components

from benchmarks.bench import Bench, time_command
from kcotton.utils.files import read_json

EDITS = ("crop", "rotation", "flip", "recolouring", "recompression")


def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
        directory = Path(scratch, "photos")
        # Each of these is a photo of another leaf.
        files = write_edited_copies(
            bench.list_photos("beans", 300) + bench.list_photos("coffee/images", 392), directory
        )
        for finder in (group_with_kcotton, group_with_imagehash, group_with_cleanvision):
            start_time = time.perf_counter()
            groups = finder(directory, files)
            elapsed_seconds, originals = time.perf_counter() - start_time, groups[::2]
            found = np.mean(originals == groups[1::2])
            merged = np.mean([Counter(originals)[group] > 1 for group in originals])
            print(
                f"| {finder.__name__[3:]}, {len(files)} files | {found:.1%} found | "
                f"{merged:.1%} wrongly merged | {elapsed_seconds:.1f} s |"
            )


def write_edited_copies(sources: list[Path], directory: Path) -> list[Path]:
    """Each photo, then its copy with two of the edits."""
    rng, files = np.random.default_rng(1), []
    # The audit needs two classes, and the files must sort as they are listed.
    for name in "ab":
        (directory / name).mkdir(parents=True)
    for number, source in enumerate(sources):
        image = copy = Image.open(source).convert("RGB")
        edits = rng.choice(EDITS, 2, replace=False)
        if "crop" in edits:
            size = np.array(image.size) * rng.uniform(0.55, 0.9)
            corner = rng.uniform(0, np.array(image.size) - size)
            copy = copy.crop((*corner, *(corner + size))).resize(image.size)
        if "rotation" in edits:
            copy = copy.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)
        if "flip" in edits:
            copy = ImageOps.mirror(copy) if rng.random() < 0.5 else ImageOps.flip(copy)
        if "recolouring" in edits:
            for change in (ImageEnhance.Color, ImageEnhance.Brightness, ImageEnhance.Contrast):
                copy = change(copy).enhance(rng.uniform(0.6, 1.4))
        files += [
            directory / "ab"[2 * number // len(sources)] / f"{number:04}{kind}.jpg" for kind in "ab"
        ]
        image.save(files[-2], quality=92)
        copy.save(files[-1], quality=30 if "recompression" in edits else 92)
    return files


def group_with_kcotton(directory: Path, files: list[Path]) -> np.ndarray:
    time_command(
        "audit", directory, "--out", directory.parent / "audit", cache=directory.parent / "cache"
    )
    return np.array(
        [row["group"] for row in read_json(directory.parent / "audit/audit.json")["images"]]
    )


def group_with_imagehash(directory: Path, files: list[Path]) -> np.ndarray:
    bits = np.array([imagehash.phash(Image.open(file)).hash.ravel() for file in files])
    return connected_components((bits[:, None] != bits).sum(-1) <= 10)[1]


def group_with_cleanvision(directory: Path, files: list[Path]) -> np.ndarray:
    from cleanvision import Imagelab

    kinds, groups = (
        ("exact_duplicates", "near_duplicates"),
        {str(file): n for n, file in enumerate(files)},
    )
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        lab = Imagelab(filepaths=list(groups))
        lab.find_issues({kind: {} for kind in kinds})
    for same in (same for kind in kinds for same in lab.info[kind]["sets"]):
        groups |= dict.fromkeys(same, groups[same[0]])
    return np.array(list(groups.values()))
