"""Measures background bias: how well the image border alone predicts the class.

The eight-pixel test is from Noyan 2022, "Uncovering bias in the PlantVillage dataset",
arXiv:2206.04374.
"""

from pathlib import Path

import numpy as np

from kcotton.datasets.label_schema import LabelSchema
from kcotton.features.store import FeatureStore
from kcotton.model_selection.records import BorderScore
from kcotton.model_selection.split import split_stratified_groups
from kcotton.utils.files import compute_fingerprint
from kcotton.utils.warning_filters import suppress_warnings

_FOLD_COUNT, _MAX_PHOTOS = 5, 3000


def compute_border_score(
    borders: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    cache: Path,
    schema: LabelSchema | None = None,
) -> BorderScore | None:
    """Return the cross-validated accuracy from eight edge pixels, and the majority baseline."""
    sample_indices = np.random.default_rng(0).permutation(len(labels))[:_MAX_PHOTOS]
    borders, labels, groups = (
        borders[sample_indices],
        labels[sample_indices],
        groups[sample_indices],
    )
    if len(set(labels.tolist())) < 2 or len(set(groups.tolist())) < 2 * _FOLD_COUNT:
        return None
    targets = _encode_targets(labels, schema or LabelSchema())
    store = FeatureStore(cache, "border-scores-1", "accuracies from border pixels")
    inputs = [borders.tolist(), labels.tolist(), groups.tolist()]
    key = compute_fingerprint(*inputs, *filter(None, targets))
    if (accuracies := store.get(key)) is None:
        accuracies = _cross_validate(borders, labels, np.stack([*targets.values()], 1), groups)
        store.put({key: accuracies})
    chances = [
        np.unique(values, return_counts=True)[1].max() / len(labels) for values in targets.values()
    ]
    index = int(np.argmax(accuracies - np.array(chances)))
    score = BorderScore(accuracy=accuracies[index], chance=chances[index])
    target = list(targets)[index]
    return score.model_copy(update={"target": target}) if target else score


def _encode_targets(labels: np.ndarray, schema: LabelSchema) -> dict[str, np.ndarray]:
    """Return the values of each output of the task. The output of a single class has no name."""
    if schema.is_plain:
        return {"": labels}
    annotations = list(map(schema.parse_annotation, labels.tolist()))
    targets: dict[str, list[str]] = {}
    if schema.kind == "single_label":
        targets[""] = [names[0] for names, _ in annotations]
    elif schema.kind == "multi_label":
        for name in schema.list_classes(labels.tolist()):
            targets[name] = [str(name in names) for names, _ in annotations]
    if schema.grades:
        targets["grade"] = [grade or "" for _, grade in annotations]
    return {name: np.unique(values, return_inverse=True)[1] for name, values in targets.items()}


def _cross_validate(
    borders: np.ndarray, labels: np.ndarray, targets: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return the accuracy for each column of `targets`."""
    from sklearn.ensemble import ExtraTreesClassifier
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    folds = PredefinedSplit(
        split_stratified_groups(labels, groups, [1 / _FOLD_COUNT] * _FOLD_COUNT, 0)
    )
    with suppress_warnings():
        forest = ExtraTreesClassifier(60, min_samples_leaf=2, random_state=0)
        predicted = cross_val_predict(forest, borders, targets, cv=folds)
    return np.asarray((predicted.reshape(targets.shape) == targets).mean(axis=0))
