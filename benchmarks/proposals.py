"""The overlap of the outlining page's proposals with true masks, as masks are saved."""

import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.bench import Bench
from kcotton.active_learning.mask_proposals import MaskAssistant
from kcotton.annotations.label_maps import BACKGROUND, LESION
from kcotton.annotations.masks import load_masks
from kcotton.datasets.dataset import Dataset, Photo
from kcotton.features.image_cache import ImageCache
from kcotton.utils.environment import read_environment

MASK_COUNTS, TEST_COUNT, SEED = (0, 1, 5, 20), 20, 11
# The photos, masks and mask classes of each dataset.
DATASETS = (
    ("coffee/images", "coffee-label-maps", {"#00b000": "leaf", "#ff0000": "lesion"}),
    ("rocole/Photos", "rocole/RoCoLE-coco.json", None),
    (
        "potato/images",
        "potato/masks",
        {"#aa5500": "leaf", "#ffaaff": "lesion", "#55aa7f": "lesion"},
    ),
)


def run(bench: Bench) -> None:
    for photo_directory, mask_source, classes in DATASETS:
        score_dataset(bench.data / photo_directory, bench.data / mask_source, classes)


def score_dataset(photo_directory: Path, mask_source: Path, classes: dict[str, str] | None) -> None:
    files = sorted(file for file in photo_directory.rglob("*") if file.is_file())
    masks = load_masks(mask_source, files, classes).by_photo
    files = np.random.default_rng(SEED).permutation(sorted(masks))[: TEST_COUNT + MASK_COUNTS[-1]]
    images = ImageCache(read_environment().cache)
    photos = images.scan_dataset(Dataset([Photo(file.name, file, "") for file in files])).photos
    label_maps = {
        photo.digest: masks[photo.file].read_label_map((512, round(512 / photo.aspect)))
        for photo in photos
    }
    assistant = MaskAssistant(photos, images)
    for count in MASK_COUNTS:
        assistant.update(dict(list(label_maps.items())[TEST_COUNT:][:count]))
        leaf_ious, lesion_areas, start_time = [], np.zeros(2), time.process_time()
        for photo in photos[:TEST_COUNT]:
            expected = label_maps[photo.digest]
            proposal = cv2.resize(
                assistant.propose(photo), expected.shape[::-1], interpolation=cv2.INTER_NEAREST
            )
            pair = np.stack([expected, proposal])
            leaves, lesions = pair != BACKGROUND, pair == LESION
            leaf_ious.append(leaves.all(0).sum() / leaves.any(0).sum())
            lesion_areas += lesions.all(0).sum(), lesions.any(0).sum()
        print(
            f"| {photo_directory.parent.name}, {count} masks | leaf IoU {np.mean(leaf_ious):.2f} | "
            f"lesion IoU {lesion_areas[0] / max(1, lesion_areas[1]):.2f} | "
            f"{(time.process_time() - start_time) / TEST_COUNT:.2f} CPU s a photo |",
            flush=True,
        )
