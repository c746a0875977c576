"""Severity from a few masks, on unseen leaves, beside a colour model as pliman's.

The segmenter is trained as in a run of `severity`, but without the classifier, folds and export.
"""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression

from benchmarks.bench import Bench
from kcotton.active_learning.mask_proposals import MaskAssistant
from kcotton.annotations.label_maps import BACKGROUND, LESION, compute_severity, decode_label_map
from kcotton.annotations.masks import Mask, load_masks
from kcotton.datasets.dataset import Dataset, Photo
from kcotton.evaluation.severity import compute_concordance
from kcotton.features.image_cache import ImageCache
from kcotton.model_selection.split_table import SplitTable
from kcotton.recipe.loader import load_recipe
from kcotton.utils import backend
from kcotton.utils.environment import read_environment

# Each dataset's photos, masks, mask classes and number of unseen leaves.
DATASETS = {
    "coffee": ("coffee/images", "coffee-label-maps", {"#00b000": "leaf", "#ff0000": "lesion"}, 100),
    "rocole": ("rocole/Photos", "rocole/RoCoLE-coco.json", {}, 100),
    "potato": (
        "potato/images",
        "potato/masks",
        {"#aa5500": "leaf", "#ffaaff": "lesion", "#55aa7f": "lesion"},
        25,
    ),
}
# The dataset, the seed and the mask counts. The segmenter was developed on seed 10.
TRIALS = (
    ("coffee", 0, (10, 20, 50)),
    ("coffee", 1, (20,)),
    ("coffee", 2, (20,)),
    ("rocole", 0, (20,)),
    ("potato", 0, (20,)),
)


@dataclass
class Trial:
    """One random split of a dataset. The unseen leaves take no part in selection or training."""

    candidates: list[Photo]
    unseen: list[Photo]
    masks: dict[Path, Mask]

    def read_true_map(self, photo: Photo) -> np.ndarray:
        with Image.open(photo.file) as image:
            return self.masks[photo.file].read_label_map(image.size)


def run(bench: Bench) -> None:
    images = ImageCache(read_environment().cache)
    for name, seed, mask_counts in TRIALS:
        trial = create_trial(bench.data, name, seed, images)
        selected = trial.candidates
        if name == "coffee":
            selected = select_photos(trial, max(mask_counts), seed, images)
        for mask_count in mask_counts:
            print(f"| {name}, {mask_count} masks, seed {seed} | | |")
            score_trial(trial, selected[:mask_count], seed, images)


def create_trial(data_directory: Path, name: str, seed: int, images: ImageCache) -> Trial:
    photo_directory, mask_source, mask_classes, unseen_count = DATASETS[name]
    files = sorted((data_directory / photo_directory).rglob("*.jpg"))
    masks = load_masks(data_directory / mask_source, files, mask_classes).by_photo
    listed = [Photo(file.name, file, file.parent.name) for file in files if file in masks]
    photos = images.scan_dataset(Dataset(listed)).photos
    photos = [photos[index] for index in np.random.default_rng(seed).permutation(len(photos))]
    return Trial(photos[unseen_count:], photos[:unseen_count], masks)


def select_photos(trial: Trial, count: int, seed: int, images: ImageCache) -> list[Photo]:
    """Return the photos that the outlining page asks for, if the user draws the true masks."""
    assistant, selected, masks = MaskAssistant(trial.candidates, images, seed=seed), [], {}
    while len(selected) < count and (photo := assistant.select_next(masks)):
        selected.append(photo)
        masks[photo.digest] = trial.read_true_map(photo)
        assistant.update(masks)
    return selected


def score_trial(trial: Trial, masked: list[Photo], seed: int, images: ImageCache) -> None:
    true = [trial.read_true_map(photo) for photo in trial.unseen]
    logits = fit_segmenter(trial, masked, seed, images)
    predicted = [
        decode_label_map(values, label_map.shape[::-1])
        for values, label_map in zip(logits, true, strict=True)
    ]
    score_severity("kcotton", true, predicted)
    score_severity("colour model", true, fit_color_model(trial, masked))


def fit_segmenter(
    trial: Trial, masked: list[Photo], seed: int, images: ImageCache
) -> list[np.ndarray]:
    """Return the logits of the unseen leaves."""
    backend.import_keras()
    from kcotton.training.encoder import Resources, load_encoder
    from kcotton.training.segmentation_trainer import SegmenterTrainer

    recipe, resources = load_recipe("severity", {"split.seed": seed}), Resources(images)
    photos = [*trial.candidates, *trial.unseen]
    rows = np.arange(len(photos))
    table = SplitTable(
        photos,
        labels=np.array([photo.label for photo in photos]),
        copies=rows,
        units=rows,
        conflicts=np.zeros(len(rows), bool),
        splits=np.where(rows < len(trial.candidates), "train", "test"),
        folds=np.zeros_like(rows),
    )
    size = (recipe.model.size, recipe.model.size)
    true_maps = {
        photos.index(photo): cv2.resize(
            trial.read_true_map(photo), size, interpolation=cv2.INTER_NEAREST_EXACT
        )
        for photo in masked
    }
    branches = load_encoder(recipe.model, recipe.augment, None, resources).branches
    trainer = SegmenterTrainer(recipe, table, true_maps, branches, resources)
    trainer.fit(np.array(list(true_maps)), recipe.severity.steps, "the model")
    return list(trainer.predict_logits(table.get_rows("test")))


def fit_color_model(trial: Trial, masked: list[Photo]) -> list[np.ndarray]:
    """Two logistic models of RGB: leaf against ground, then lesion against leaf."""

    def read_colors(photo: Photo) -> np.ndarray:
        return np.asarray(Image.open(photo.file).convert("RGB")).reshape(-1, 3) / 255

    pixels = np.vstack([read_colors(photo)[::97] for photo in masked])
    labels = np.concatenate([trial.read_true_map(photo).ravel()[::97] for photo in masked])
    on_leaf = labels != BACKGROUND
    leaf = LogisticRegression(C=1e4).fit(pixels, on_leaf)
    if LESION not in labels:
        return [leaf.predict(read_colors(photo)).astype("uint8") for photo in trial.unseen]
    lesion = LogisticRegression(C=1e4).fit(pixels[on_leaf], labels[on_leaf] == LESION)
    return [
        (leaf.predict(colors) * (1 + lesion.predict(colors))).astype("uint8")
        for colors in map(read_colors, trial.unseen)
    ]


def score_severity(name: str, true: list[np.ndarray], predicted: list[np.ndarray]) -> None:
    pairs = [(first.ravel(), second.ravel()) for first, second in zip(true, predicted, strict=True)]
    leaf_ious = [compute_iou(first != BACKGROUND, second != BACKGROUND) for first, second in pairs]
    cells = [name, f"leaf IoU {np.mean(leaf_ious):.3f}"]
    actual, measured = np.array([[compute_severity(x) or 0 for x in pair] for pair in pairs]).T
    if actual.any():
        lesions = (np.concatenate(maps) == LESION for maps in zip(*pairs, strict=True))
        cells += [
            f"concordance {compute_concordance(actual, measured):.3f}",
            f"lesion IoU {compute_iou(*lesions):.3f}",
            f"mean error {100 * np.abs(measured - actual).mean():.2f} points",
        ]
    print(f"|   {' | '.join(cells)} |", flush=True)


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return float((first & second).sum() / (first | second).sum())
