"""Scores a survey's photos, and groups them into plants."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kcotton.datasets.dataset import Design, Photo, Position
from kcotton.datasets.label_schema import Annotation
from kcotton.image.decoding import UnreadablePhotoError, read_bytes, read_position
from kcotton.inference.prediction import REJECTED_BY_OFFICER, Prediction, list_healthy_labels
from kcotton.inference.predictor import Predictor
from kcotton.model_selection.components import merge_groupings
from kcotton.surveying.assessment import assess_plant
from kcotton.surveying.copies import find_copies
from kcotton.surveying.grades import get_healthy_grade
from kcotton.surveying.records import Leaf, Plant
from kcotton.utils.records import Skipped

_NO_PLOT = "(no plot)"


def score_photos(photos: Sequence[Photo], predictor: Predictor) -> tuple[list[Leaf], list[Skipped]]:
    """Return a `Leaf` for each readable photo, and the reason for each unreadable one."""
    photos_by_index = {}

    def read_pixels(index: int) -> np.ndarray:
        photo = photos[index]
        data = read_bytes(photo.file)
        pixels = predictor.preprocessor.read(data)
        exif_position = read_position(data)
        photos_by_index[index] = replace(
            photo,
            digest=compute_digest(data),
            design=photo.design._replace(plot=photo.design.plot or _NO_PLOT),
            position=photo.position or (Position(*exif_position) if exif_position else None),
        )
        return pixels

    leaves, skipped = [], []
    for index, scores in enumerate(predictor.iter_scores(range(len(photos)), read_pixels)):
        path = photos[index].path
        if isinstance(scores, UnreadablePhotoError):
            skipped.append(Skipped(path=path, reason=scores.reason))
        else:
            prediction = predictor.create_prediction(path, scores)
            leaves.append(Leaf(photos_by_index.pop(index), prediction))
    return leaves, skipped


def compute_digest(data: bytes) -> str:
    """Return the `Photo.digest` of a file's content."""
    return hashlib.sha256(data).hexdigest()[:32]


def group_plants(leaves: Sequence[Leaf], healthy: Sequence[str], cache: Path) -> list[Plant]:
    """Group `leaves` by every design column, and by being copies within one plot and date."""
    units = defaultdict(list)
    for leaf in leaves:
        units[leaf.photo.design._replace(plant=None)].append(leaf)
    copies = find_copies([[leaf.photo for leaf in unit] for unit in units.values()], cache)
    return [
        plant
        for unit_leaves, canonical_digests in zip(units.values(), copies, strict=True)
        for plant in _group_unit(unit_leaves, canonical_digests, healthy)
    ]


def _group_unit(
    leaves: Sequence[Leaf], canonical_digests: Mapping[str, str], healthy: Sequence[str]
) -> list[Plant]:
    photo_ids = [canonical_digests[leaf.photo.digest] for leaf in leaves]
    plant_ids = [leaf.photo.design.plant or index for index, leaf in enumerate(leaves)]
    groups = merge_groupings([photo_ids, plant_ids]).tolist()
    members: dict[int, dict[str, list[Leaf]]] = defaultdict(lambda: defaultdict(list))
    designs: dict[int, Design] = {}
    for leaf, photo_id, group in zip(leaves, photo_ids, groups, strict=True):
        members[group][photo_id].append(leaf)
        if group not in designs or not designs[group].plant:
            designs[group] = leaf.photo.design

    plants = []
    for group, copies_by_photo in members.items():
        photos = list(copies_by_photo.values())
        predictions = [_apply_corrections(copies, healthy) for copies in photos]
        plants.append(Plant(designs[group], photos, assess_plant(predictions, healthy)))
    return plants


def _apply_corrections(copies: Sequence[Leaf], healthy: Sequence[str]) -> Prediction:
    """Return the prediction for `copies`, overridden by their first logged label and grade."""
    prediction = copies[0].prediction
    schema = prediction.schema
    label = next((leaf.correction for leaf in copies if leaf.correction), None)
    grade = next((leaf.grade_correction for leaf in copies if leaf.grade_correction), None)
    if not label:
        if grade and schema.kind == "grade_only":
            return prediction.with_annotation(Annotation(grade=grade))
        return replace(prediction, grade_name=grade) if grade else prediction
    labels = schema.parse_annotation(label).labels
    if not set(labels) <= prediction.probabilities.keys():
        return replace(prediction, label=None, reason=REJECTED_BY_OFFICER, grade_name=grade)
    if label in list_healthy_labels(schema, healthy):
        grade = grade or get_healthy_grade(schema)
    grade = grade or prediction.grade_name or prediction.top_annotation.grade
    one_hot = {name: float(name in labels) for name in prediction.probabilities}
    return replace(prediction.with_annotation(Annotation(labels, grade)), probabilities=one_hot)
