"""Loads the masks of a run's photos for its audit, its training and its heatmaps."""

import base64
import io
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from kcotton.annotations.encoding import SETTING, AmbiguousMasksError
from kcotton.annotations.label_maps import LEAF, LESION, compute_severity, has_outline
from kcotton.annotations.masks import Mask, MaskSet, load_masks
from kcotton.annotations.records import ClassSeverity, MaskSummary
from kcotton.datasets.dataset import Dataset, Photo
from kcotton.datasets.grades import find_healthy_texts
from kcotton.model_selection.records import Audit
from kcotton.model_selection.split_table import SplitTable
from kcotton.pipeline.context import RunContext, get_severity_mask_source
from kcotton.recipe.schema import Recipe
from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError
from kcotton.utils.parallel import map_in_threads
from kcotton.utils.progress import log_info, log_warning
from kcotton.utils.terminal import format_percent, format_truncated_list

MAX_MASKS = 5000
# The shorter sides at which the audit measures a mask, and stores an example.
_AUDIT_SIDE, _EXAMPLE_SIDE = 640, 320
_EXAMPLE_COUNT = 8
# On a diseased photo, a "leaf" with no lesion and under this share of the median leaf's area is
# more likely a lesion that was saved with the leaf's value.
_MIN_RELATIVE_LEAF_AREA = 0.1


def find_masks(
    source: str | None,
    photos: Sequence[Path],
    required: bool,
    mask_classes: Mapping[str, str] | None = None,
) -> dict[Path, Mask]:
    """Return the lesion mask of each photo that has one. If `required`, at least one must."""
    if not source or source == "synthetic":
        return {}
    masks = _load_and_log_masks(source, photos, mask_classes, required, lesions_only=True)
    return masks.by_photo


def find_explanation_masks(context: RunContext, severity_masks: MaskSet | None) -> dict[Path, Mask]:
    """Return the masks that a run's heatmaps are scored against, by `Photo.file`."""
    recipe, photos = context.recipe, context.dataset.photos
    if severity_masks and context.masks == context.severity_masks:
        masks_by_file = severity_masks.by_photo
        return {
            photo.file: masks_by_file[photo.origin.file]
            for photo in photos
            if photo.origin.file in masks_by_file
        }
    files, required = [photo.file for photo in photos], bool(recipe.explain.masks)
    # `data.mask_classes` describes the severity masks; other masks use it only if they need it.
    mask_classes = {} if severity_masks else recipe.data.mask_classes
    try:
        return find_masks(context.masks, files, required, mask_classes)
    except AmbiguousMasksError as error:
        if mask_classes != recipe.data.mask_classes:
            return find_masks(context.masks, files, required, recipe.data.mask_classes)
        if required:
            raise
        log_warning(f"the heatmaps are not scored against the masks beside images/. {error}")
        return {}


def load_severity_masks(recipe: Recipe, dataset: Dataset) -> MaskSet | None:
    """Return the masks of leaves and lesions by `Photo.origin.file`, or None with no source."""
    source = get_severity_mask_source(recipe, dataset)
    if not source:
        return None
    healthy = find_healthy_texts(dataset, recipe.not_sure.healthy)
    masks = _load_and_log_masks(
        source,
        [photo.origin.file for photo in dataset.photos],
        recipe.data.mask_classes,
        required=True,
        healthy_photos={photo.origin.file for photo in dataset.photos if photo.label in healthy},
    )
    if len(masks.by_photo) > MAX_MASKS:
        raise KcottonError(
            f"{source} has {len(masks.by_photo):,} masks. The maximum is {MAX_MASKS:,}."
        )
    return masks


def _load_and_log_masks(
    source: str,
    photos: Sequence[Path],
    mask_classes: Mapping[str, str] | None,
    required: bool,
    healthy_photos: Collection[Path] = (),
    lesions_only: bool = False,
) -> MaskSet:
    masks = load_masks(Path(source), photos, mask_classes, healthy_photos, lesions_only)
    if masks.by_photo:
        summary = f"Masks: {len(masks.by_photo):,} of the {len(photos):,} photos have one."
        log_info("\n  ".join([summary, *masks.notes]))
    elif required:
        example = Path(photos[0].parent.name, f"{photos[0].stem}.png")
        problem = f"{source} has no mask for any of the photos."
        hint = f"Name each like its photo, such as {example}."
        raise KcottonError(" ".join([problem, hint, *masks.notes[-1:]]))
    return masks


def add_mask_audit(
    findings: Audit, recipe: Recipe, dataset: Dataset, masks: MaskSet | None = None
) -> Audit:
    """Return `findings` with each image's `mask_severity`, and print each class's range.

    `masks` is the result of `load_severity_masks`, if the caller has it already.
    """
    masks = masks or load_severity_masks(recipe, dataset)
    severities: dict[str, float | None] = {}
    changes: dict[str, object] = {}
    if masks:
        photos = [photo for photo in dataset.photos if photo.origin.file in masks.by_photo]
        healthy = find_healthy_texts(dataset, recipe.not_sure.healthy)
        severities = _measure_severities(photos, masks, healthy)
        changes["masks"] = summary = _summarize_masks(photos, masks, severities)
        log_info(_format_severity_ranges(summary))
    changes["images"] = [
        row.model_copy(update={"mask_severity": severities.get(row.path)})
        for row in findings.images
    ]
    return findings.model_copy(update=changes)


def _measure_severities(
    photos: list[Photo], masks: MaskSet, healthy: Collection[str]
) -> dict[str, float | None]:
    """Return each photo's severity by path, and raise if the diseased photos' are implausible."""

    def measure_photo(photo: Photo) -> tuple[float | None, float, float]:
        label_map = _read_label_map(photo, masks, _AUDIT_SIDE)
        severity = compute_severity(label_map) if has_outline(label_map) else None
        return severity, (label_map == LEAF).mean(), (label_map == LESION).mean()

    severities, leaf_areas, lesion_areas = zip(*map_in_threads(measure_photo, photos), strict=True)
    diseased_indices = [index for index, photo in enumerate(photos) if photo.label not in healthy]
    encoding = format_truncated_list(
        [f"{key}={name}" for key, name in masks.encoding.class_names.items()], 12
    )
    hint = f"They were read as {encoding or 'empty'}. If that is wrong, set {SETTING}."
    if diseased_indices and not any(lesion_areas):
        raise KcottonError(f"The masks show no lesion, even on diseased leaves. {hint}")
    outlined_areas = [leaf_areas[i] for i in diseased_indices if leaf_areas[i] and lesion_areas[i]]
    min_area = _MIN_RELATIVE_LEAF_AREA * np.median(outlined_areas or [0])
    if undersized_paths := [
        photos[i].path
        for i in diseased_indices
        if 0 < leaf_areas[i] < min_area and not lesion_areas[i]
        if not masks.by_photo[photos[i].origin.file].is_from_review
    ]:
        raise KcottonError(
            f"The masks of {format_truncated_list(undersized_paths, 3)} show a tiny leaf "
            f"and no lesion. All masks must use the same values. {hint}"
        )
    return {photo.path: severity for photo, severity in zip(photos, severities, strict=True)}


def _summarize_masks(
    photos: list[Photo], masks: MaskSet, severities: Mapping[str, float | None]
) -> MaskSummary:
    by_class = defaultdict(list)
    for photo in sorted(photos, key=lambda photo: -(severities[photo.path] or 0)):
        by_class[photo.label].append(photo)
    classes = {}
    for label, members in sorted(by_class.items()):
        values = [value for photo in members if (value := severities[photo.path]) is not None]
        classes[label] = ClassSeverity(
            masks=len(members),
            outlined=len(values),
            minimum=min(values, default=None),
            median=np.median(values) if values else None,
            maximum=max(values, default=None),
        )
    # Each class's most severe mask comes first, and then its median one.
    ranked = [members[0] for members in by_class.values()]
    ranked += [members[len(members) // 2] for members in by_class.values() if len(members) > 1]
    examples = {
        photo.path: _encode_png(_read_label_map(photo, masks, _EXAMPLE_SIDE))
        for photo in sorted(ranked[:_EXAMPLE_COUNT], key=lambda photo: photo.label)
    }
    return MaskSummary(
        encoding=masks.encoding.class_names, notes=masks.notes, classes=classes, examples=examples
    )


def _format_severity_ranges(summary: MaskSummary) -> str:
    lines = ["Severity in the masks:"]
    for label, row in summary.classes.items():
        minimum, median, maximum = map(format_percent, (row.minimum, row.median, row.maximum))
        range_text = f"{minimum} to {maximum}, median {median}"
        text = range_text if row.outlined else "not measured"
        lines.append(f"{label}: {text} ({row.outlined} of {row.masks} masks outline the leaf)")
    return "\n  ".join(lines)


def _encode_png(label_map: np.ndarray) -> str:
    Image.fromarray(label_map).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def _read_label_map(photo: Photo, masks: MaskSet, short_side: int) -> np.ndarray:
    size = round(short_side * max(1, photo.aspect)), round(short_side * max(1, 1 / photo.aspect))
    return masks.by_photo[photo.origin.file].read_label_map(size)


def read_training_label_maps(context: RunContext, masks: MaskSet | None) -> dict[str, np.ndarray]:
    """Return square label maps at the model's size, by the digest of the user's file."""
    image_size = context.recipe.saved_size

    def resize_to_square(label_map: np.ndarray) -> np.ndarray:
        return cv2.resize(
            label_map, (image_size, image_size), interpolation=cv2.INTER_NEAREST_EXACT
        )

    label_maps = {digest: resize_to_square(mask) for digest, mask in context.parent_masks.items()}
    if masks:
        photos = [photo for photo in context.dataset.photos if photo.origin.file in masks.by_photo]
        resized_maps = map_in_threads(
            lambda photo: resize_to_square(_read_label_map(photo, masks, image_size)), photos
        )
        label_maps |= zip((photo.origin.digest for photo in photos), resized_maps, strict=True)
    if not label_maps:
        raise KcottonError(
            "Measuring severity needs masks of some photos; 20 are enough to start. "
            f"Name their directory with {format_setting('data.masks', 'DIR')}."
        )
    _check_trainable(list(label_maps.values()), "The masks")
    return label_maps


def check_masks_outside_test(masks: dict[str, np.ndarray], table: SplitTable) -> None:
    digests = {
        photo.origin.digest for photo in table.get_photos(np.flatnonzero(~table.is_user_test))
    }
    if masks:
        remaining = [masks[digest] for digest in digests & set(masks)]
        _check_trainable(remaining, "Test photos aside, the masks")


def _check_trainable(label_maps: list[np.ndarray], subject: str) -> None:
    """Raise `KcottonError` unless `label_maps` include a lesion and a leaf outline."""
    if not any((label_map == LESION).any() for label_map in label_maps):
        raise KcottonError(f"{subject} show no lesion. Add masks of diseased leaves.")
    if not any(map(has_outline, label_maps)):
        raise KcottonError(
            f"{subject} show only lesions, and severity also needs a few outlines of the leaf. "
            "In five or so, paint the rest of the leaf green, or draw a shape called `leaf`. "
            f"If they do show the leaf, name its value in {SETTING}."
        )
