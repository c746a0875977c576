"""Trains the segmenter on the photos that have masks, and measures those that it has not seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import keras
import numpy as np

from kcotton.annotations import label_maps
from kcotton.annotations.label_maps import BACKGROUND, IGNORE, LESION
from kcotton.model_selection.split import split_stratified_groups
from kcotton.model_selection.split_table import SplitTable
from kcotton.recipe.schema import Recipe
from kcotton.tasks.factory import create_task
from kcotton.training.encoder import Resources
from kcotton.training.records import MeasuredLeaf, SeverityTraining
from kcotton.training.segmentation_trainer import SegmenterTrainer

_FOLD_COUNT = 2
# With fewer masks of a disease, the decoder underestimates its severity.
_MIN_MASKS_PER_DISEASE = 3


@dataclass(frozen=True)
class Segmentation:
    branches: list[keras.Model]
    """The classifier's branches, with the taps that the segmenter reads."""
    segmenter: keras.Model
    record: SeverityTraining
    held_out: dict[str, np.ndarray]
    """The label map that was predicted for each of the record's leaves, by path."""


def train_segmenter(
    recipe: Recipe,
    table: SplitTable,
    masks: Mapping[str, np.ndarray],
    branches: Sequence[keras.Model],
    resources: Resources,
) -> Segmentation:
    """Cross-validate and train a segmenter on `masks`: square label maps by photo digest.

    The saved segmenter trains on every mask but those of test photos that the user chose. The
    classifier's scores do not depend on it, and its own scores come from its folds.
    """
    masked_rows = np.array(
        [row for row, photo in enumerate(table.photos) if photo.origin.digest in masks]
    )
    true_maps = {row: masks[table.photos[row].origin.digest] for row in masked_rows.tolist()}
    is_reserved = table.is_user_test[masked_rows]
    training_rows = masked_rows[~is_reserved]
    training_maps = {row: true_maps[row] for row in training_rows.tolist()}
    trainer = SegmenterTrainer(recipe, table, training_maps, branches, resources)
    predicted: dict[int, np.ndarray] = {}

    def predict_label_maps(rows: np.ndarray) -> None:
        for row, logits in zip(rows.tolist(), trainer.predict_logits(rows), strict=True):
            predicted[row] = label_maps.decode_label_map(logits, true_maps[row].shape)

    # Only outlined leaves have a true severity. Stratifying on that balances the folds.
    outlined = np.array([label_maps.has_outline(true_maps[row]) for row in training_rows])
    fractions, steps = [1 / _FOLD_COUNT] * _FOLD_COUNT, recipe.severity.steps
    folds = split_stratified_groups(
        outlined, table.units[training_rows], fractions, recipe.split.seed
    )
    for fold in range(_FOLD_COUNT):
        if outlined[folds != fold].any() and outlined[folds == fold].any():
            name = f"fold {fold + 1} of {_FOLD_COUNT}"
            trainer.fit(training_rows[folds != fold], steps // _FOLD_COUNT, name)
            predict_label_maps(training_rows[(folds == fold) & outlined])
    trainer.fit(training_rows, steps, "the model")
    predict_label_maps(masked_rows[is_reserved])

    scored = {
        table.copies[row]: row
        for row in predicted
        if label_maps.has_outline(true_maps[row])
        and label_maps.compute_severity(true_maps[row]) is not None
    }
    paths = {row: table.photos[row].path for row in sorted(scored.values())}
    leaves = [_score_leaf(path, true_maps[row], predicted[row]) for row, path in paths.items()]
    task = create_task(table.schema, table.classes)
    healthy_indices = task.find_healthy_indices(recipe.not_sure.healthy)
    mask_counts = task.get_label_mask(task.encode_labels(table.labels[training_rows])).sum(axis=0)
    rare_diseases = [
        name
        for index, name in enumerate(task.classes)
        if index not in healthy_indices and mask_counts[index] < _MIN_MASKS_PER_DISEASE
    ]
    return Segmentation(
        trainer.branches,
        trainer.segmenter,
        SeverityTraining(masks=len(training_rows), leaves=leaves, short_of_masks=rare_diseases),
        {path: predicted[row] for row, path in paths.items()},
    )


def _score_leaf(path: str, true: np.ndarray, predicted: np.ndarray) -> MeasuredLeaf:
    true, predicted = true[true != IGNORE], predicted[true != IGNORE]
    true_leaf, leaf = true != BACKGROUND, predicted != BACKGROUND
    return MeasuredLeaf(
        path=path,
        true=label_maps.compute_severity(true),
        measured=label_maps.compute_severity(predicted),
        lesion_overlap=((true == LESION) & (predicted == LESION)).sum(),
        lesion_union=((true == LESION) | (predicted == LESION)).sum(),
        leaf_iou=(true_leaf & leaf).sum() / (true_leaf | leaf).sum(),
    )
