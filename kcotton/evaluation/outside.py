"""Scores a model on another dataset, matching classes by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from kcotton.datasets.class_mappings import apply_aliases
from kcotton.datasets.dataset import Dataset, Photo, normalize_name
from kcotton.datasets.healthy import is_healthy_name
from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.datasets.sources import open_dataset
from kcotton.evaluation.metrics import compute_metrics
from kcotton.evaluation.records import CompleteOverlap, OutsideMetrics, Unmatched
from kcotton.features.image_cache import ImageCache
from kcotton.image.decoding import UnreadablePhotoError
from kcotton.inference.predictor import Predictor
from kcotton.model_selection.assignments import join_stored_groups
from kcotton.model_selection.audit import shorten_skipped_paths
from kcotton.model_selection.near_duplicates import find_near_duplicates, merge_named_groups
from kcotton.recipe.schema import Data, Evaluate
from kcotton.tasks.scores import Scores
from kcotton.tasks.task import Task
from kcotton.utils.arguments import format_argument
from kcotton.utils.errors import KcottonError, suggest_choice


class CompleteOverlapError(KcottonError):
    """No photo is left to score once the copies of training photos are excluded."""

    def __init__(self, overlapping_files: list[str]) -> None:
        super().__init__("Every photo of the matching classes is a copy of a training photo.")
        self.result = CompleteOverlap(
            overlap=len(overlapping_files),
            overlapping_files=overlapping_files,
            accuracy=None,
            photo_accuracy=None,
        )


def open_outside_dataset(
    settings: Data,
    cache: Path,
    mapping: Mapping[str, str],
    schema: LabelSchema,
    run_settings: Data | None,
) -> tuple[Dataset, Mapping[str, str]]:
    """Read a dataset in a model's `schema`, and return it with the unapplied part of `mapping`.

    Conversion to several labels or to grades depends on the names, so it applies `mapping` first.
    """
    if schema.is_plain:
        return open_dataset(settings, cache), mapping
    settings = settings.model_copy(update={"aliases": {**settings.aliases, **mapping}})
    return open_dataset(settings, cache, schema=schema, run_settings=run_settings), {}


def match_classes(
    outside_classes: Sequence[str], model_classes: Sequence[str], mapping: Mapping[str, str]
) -> dict[str, int]:
    """Return the index into `model_classes` of each of `outside_classes` that matches one."""
    index = {normalize_name(name): class_index for class_index, name in enumerate(model_classes)}
    for name in mapping.values():
        if normalize_name(name) not in index:
            raise KcottonError(
                f"The model has no class {name!r}. {suggest_choice(name, model_classes)}"
            )
    keys = {
        label: normalize_name(name)
        for label, name in apply_aliases(set(outside_classes), mapping).items()
    }
    matched = {label: index[key] for label, key in keys.items() if key in index}
    if not matched:
        example = format_argument("mapping", {"THEIRS": "OURS"})
        raise KcottonError(
            f"None of the data's classes ({', '.join(outside_classes)}) is one of the model's "
            f"({', '.join(model_classes)}). Match them with {example}."
        )
    return matched


def match_annotations(
    dataset: Dataset, task: Task, mapping: Mapping[str, str]
) -> list[Annotation | None]:
    """Return each photo's annotation in the names of `task`, or None if it has no equivalent.

    A multi-label task ignores a label that it lacks, unless the photo has no other.
    """
    schema = task.schema
    annotations = [dataset.schema.parse_annotation(photo.label) for photo in dataset.photos]
    names_by_photo: list[tuple[str, ...]]
    if schema.kind == "grade_only" and dataset.schema.grades:
        names_by_photo = [(item.grade,) if item.grade else () for item in annotations]
    elif dataset.schema.kind == "grade_only":
        raise KcottonError("The data has only grades, but the model predicts classes.")
    else:
        names_by_photo = [item.labels or (dataset.schema.healthy_name,) for item in annotations]
    outside_names = sorted({name for names in names_by_photo for name in names})
    model_names = task.classes or list(schema.grades)
    if schema.kind == "multi_label":
        model_names = [*model_names, schema.healthy_name]
        defaults = dict.fromkeys(filter(is_healthy_name, outside_names), schema.healthy_name)
        mapping = {**defaults, **mapping}
    matched = match_classes(outside_names, model_names, mapping)

    def match_annotation(names: Sequence[str], grade: str | None) -> Annotation | None:
        known_names = tuple(model_names[matched[name]] for name in names if name in matched)
        if not known_names or (schema.kind != "multi_label" and len(names) > 1):
            return None
        if schema.kind == "grade_only":
            return Annotation(grade=known_names[0])
        # A multi-label task encodes `healthy_name`, which is none of its classes, as no label.
        return Annotation(known_names, _match_grade(grade, schema.grades))

    grades = [item.grade for item in annotations]
    return list(map(match_annotation, names_by_photo, grades))


def _match_grade(grade: str | None, model_grades: Sequence[str]) -> str | None:
    if grade is None or not model_grades:
        return None
    for name in model_grades:
        if normalize_name(name) == normalize_name(grade):
            return name
    raise KcottonError(
        f"The data has the grade {grade!r}, which is not on the model's scale: "
        f"{', '.join(model_grades)}."
    )


def score_photos(predictor: Predictor, photos: Sequence[Photo], images: ImageCache) -> Scores:
    """Return the scores of `photos`, which `images` has scanned. Duplicates are scored once."""
    unique = list({photo.digest: photo for photo in photos}.values())
    results = predictor.iter_scores(unique, lambda photo: images.get(photo, predictor.preprocessor))
    by_digest = {}
    for photo, result in zip(unique, results, strict=True):
        if isinstance(result, UnreadablePhotoError):
            raise KcottonError(f"Cannot read {photo.path}: {result.reason}.")
        by_digest[photo.digest] = Scores(result.values, task=result.task)
    return Scores.concatenate([by_digest[photo.digest] for photo in photos])


def evaluate_outside(
    predictor: Predictor,
    dataset: Dataset,
    images: ImageCache,
    mapping: Mapping[str, str],
    settings: Evaluate = Evaluate(),
    trained_on: Sequence[Photo] = (),
    drop_copies: bool = False,
) -> OutsideMetrics:
    """Score a dataset; with `trained_on`, both with and without copies of those photos."""
    task = predictor.task
    annotations = match_annotations(dataset, task, mapping)
    photos, photo_count = dataset.photos, len(dataset.photos)
    all_photos = [*photos, *trained_on]
    copies, scenes = join_stored_groups(all_photos, find_near_duplicates(all_photos, images))
    # A watermarked or cropped copy may match only as a scene, and still counts as seen.
    is_training_copy = np.isin(scenes[:photo_count], scenes[photo_count:])
    has_model_class = np.array([annotation is not None for annotation in annotations])
    is_included = ~is_training_copy if drop_copies else np.ones(photo_count, bool)
    is_scored = has_model_class & is_included
    excluded = sorted(photos[index].path for index in np.flatnonzero(~is_included))
    if not is_scored.any():
        raise CompleteOverlapError(excluded)

    scores = score_photos(predictor, photos, images)
    # Unmatched photos get placeholder labels, and always count as wrong.
    labels = scores.predicted_labels.copy()
    labels[has_model_class] = task.encode_annotations(list(filter(None, annotations)))
    correct = scores.is_correct(labels) & has_model_class
    units = merge_named_groups(photos, scenes[:photo_count])
    metrics = compute_metrics(
        scores[is_scored],
        labels[is_scored],
        copies[:photo_count][is_scored],
        units[is_scored],
        predictor.classes,
        settings,
    )
    is_unmatched = is_included & ~has_model_class
    names, is_confident = np.array([photo.label for photo in photos])[is_unmatched], scores.sure
    unmatched = {
        name: Unmatched(
            images=(names == name).sum(), coverage=is_confident[is_unmatched][names == name].mean()
        )
        for name in np.unique(names).tolist()
    }
    result = OutsideMetrics(
        **metrics.model_dump(),
        classes=predictor.classes,
        label_schema=task.schema,
        unmatched=unmatched,
        overall_coverage=_compute_mean_or_none(is_confident[is_included]),
        overall_accuracy_when_sure=_compute_mean_or_none(correct[is_included & scores.sure]),
        skipped=shorten_skipped_paths(dataset.skipped_files),
        overlap=len(excluded) if trained_on else None,
        overlapping_files=excluded,
    )
    if not trained_on:
        return result
    overlap_metrics = {
        "copies_of_training_photos": int((has_model_class & is_training_copy).sum()),
        "accuracy_with_copies": _compute_mean_or_none(correct[has_model_class]),
        "accuracy_without_copies": _compute_mean_or_none(
            correct[has_model_class & ~is_training_copy]
        ),
    }
    return result.model_copy(update=overlap_metrics)


def _compute_mean_or_none(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
