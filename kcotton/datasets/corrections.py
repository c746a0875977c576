"""Applies the labels of a table from `kcotton review` to the photos that they correct."""

from dataclasses import replace

from kcotton.datasets.dataset import Dataset
from kcotton.datasets.healthy import is_healthy_name
from kcotton.datasets.label_schema import Annotation, LabelSchema


def apply_corrections(dataset: Dataset) -> Dataset:
    """Return the scanned `dataset` with its `corrections` applied, and `corrected_paths` set."""
    photos, corrected_paths = [], []
    for photo in dataset.photos:
        label = photo.label
        if correction := dataset.corrections.get(photo.origin.digest):
            label = inherit_grade(correction, photo.label, dataset.schema)
        if label != photo.label:
            corrected_paths.append(photo.path)
        photos.append(photo if label == photo.label else replace(photo, label=label))
    return replace(dataset, photos=photos, corrected_paths=sorted(corrected_paths))


def inherit_grade(new_text: str, old_text: str, schema: LabelSchema) -> str:
    """Return `new_text`, with the grade of `old_text` if it has none.

    A change between healthy and diseased contradicts the old grade, which is then dropped.
    """
    new, old = schema.parse_annotation(new_text), schema.parse_annotation(old_text)
    if new.grade is not None or old.grade is None:
        return new_text
    if all(map(is_healthy_name, new.labels)) != all(map(is_healthy_name, old.labels)):
        return new_text
    return schema.format_annotation(Annotation(new.labels, old.grade))
