"""The audit stage: groups duplicates, splits the dataset, and reports leaks and label conflicts."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from kcotton.datasets.dataset import SPLITS, Dataset, Photo
from kcotton.datasets.strata import group_by_stratum
from kcotton.features.image_cache import ImageCache
from kcotton.model_selection.assignments import is_single_archive, join_stored_groups
from kcotton.model_selection.near_duplicates import extend_near_duplicates, merge_named_groups
from kcotton.model_selection.records import Audit, AuditedPhoto, ClassCounts
from kcotton.model_selection.shortcuts import compute_border_score
from kcotton.model_selection.split import DROPPED, UNASSIGNED, assign_folds, assign_splits
from kcotton.model_selection.split_table import compute_inverse_frequency_weights, sort_by_digest
from kcotton.recipe.paths import shorten_absolute_path
from kcotton.recipe.schema import Split
from kcotton.utils.records import Skipped


class PreviousSplit(NamedTuple):
    """A previous audit whose assignments are preserved, and its split settings."""

    audit: Audit
    settings: Split
    keeps_groups: bool = False
    """Whether its groups are reused, so that only new photos are searched for duplicates."""


def audit_dataset(
    dataset: Dataset, images: ImageCache, settings: Split, previous: PreviousSplit | None = None
) -> Audit:
    """Group and split a dataset whose photos `images` has scanned."""
    photos, schema = sort_by_digest(dataset.photos), dataset.schema
    paths = np.array([photo.path for photo in photos])
    labels = np.array([photo.label for photo in photos])
    user_splits = np.array([photo.split or "" for photo in photos])

    duplicates = None
    if not is_single_archive(photos):
        duplicates = extend_near_duplicates(photos, _get_previous_groups(previous), images)
    copies, scenes = join_stored_groups(photos, duplicates)
    groups, scene_groups = merge_named_groups(photos, copies), merge_named_groups(photos, scenes)
    units = scene_groups if settings.by == "group" else np.arange(len(photos))
    weights = (
        compute_inverse_frequency_weights(copies)
        if settings.by == "group"
        else np.ones(len(photos))
    )
    conflicts = _find_label_conflicts(photos, copies)
    has_conflict = np.isin(copies, list(conflicts))

    previous_splits, previous_folds = _get_previous_assignments(photos, previous, settings)
    # Taught photos are too few to hold out, and cross-validation scores them anyway.
    is_train_only = np.array([photo.local and settings.folds > 1 for photo in photos])
    splits, unit_splits = assign_splits(
        labels,
        units,
        weights,
        has_conflict,
        is_train_only,
        user_splits,
        previous_splits,
        settings,
        schema,
    )
    is_moved = _rank_splits(unit_splits) > _rank_splits(previous_splits)
    is_moved &= (previous_splits != "") & (user_splits != unit_splits)
    # A group that merges with a held-out group inherits its fold.
    inherits_fold = is_moved & np.isin(units, units[~is_moved & (previous_folds != UNASSIGNED)])
    folds = assign_folds(
        labels,
        units,
        weights,
        unit_splits,
        np.where(inherits_fold, UNASSIGNED, previous_folds),
        settings,
        schema,
    )

    rows = [
        AuditedPhoto(
            path=photo.path,
            label=photo.label,
            copies=copies[row],
            group=groups[row],
            unit=units[row],
            scene=scenes[row],
            conflict=has_conflict[row],
            split=splits[row],
            fold=folds[row],
            source=photo.source,
            digest=photo.origin.digest,
            side=unit_splits[row],
        )
        for row, photo in enumerate(photos)
    ]
    strata = group_by_stratum(rows, schema)
    is_leaked = (user_splits == "train") & np.isin(
        scene_groups, scene_groups[np.isin(user_splits, ("val", "test"))]
    )
    return Audit(
        files=len(photos),
        distinct_photos=len(np.unique(copies)),
        groups=len(np.unique(groups)),
        named_plants=len({photo.group for photo in photos if photo.group}),
        split_by=settings.by,
        ready_made_split=(user_splits != "").any(),
        has_given_test_split=((user_splits == "test") & (splits == "test")).any(),
        synthetic=dataset.synthetic,
        label_schema=schema,
        classes={name: _count_photos(members) for name, members in strata.classes.items()},
        grades={name: _count_photos(members) for name, members in strata.grades.items()},
        healthy=_count_photos(strata.healthy) if schema.kind == "multi_label" else None,
        test_with_copy_in_training=np.isin(
            copies[splits == "test"], copies[splits == "train"]
        ).sum(),
        conflicts=list(conflicts.values()),
        leaks=sorted(paths[is_leaked].tolist()),
        dropped=sorted(paths[splits == DROPPED].tolist()),
        moved=sorted(paths[is_moved].tolist()),
        corrected=dataset.corrected_paths,
        border=compute_border_score(
            np.array([images.get_border_colors(photo) for photo in photos]),
            labels,
            groups,
            images.cache,
            schema,
        ),
        skipped=shorten_skipped_paths(dataset.skipped_files),
        kaggle_versions=dataset.kaggle_versions,
        images=sorted(rows, key=lambda row: row.path),
    )


def shorten_skipped_paths(files: list[Skipped]) -> list[Skipped]:
    """Return `files` with each absolute path reduced to its file name, for shared reports."""
    return [Skipped(path=shorten_absolute_path(file.path), reason=file.reason) for file in files]


def _get_previous_groups(previous: PreviousSplit | None) -> dict[str, tuple[int, int]]:
    """Return the duplicate id and scene id of each path in `previous`, if they are reused."""
    if not previous or not previous.keeps_groups:
        return {}
    by_group = previous.audit.split_by == "group"
    groups = {}
    for row in previous.audit.images:
        # Formats 1 and 2 did not record the scene.
        fallback = row.unit if by_group else row.copies
        groups[row.path] = row.copies, fallback if row.scene is None else row.scene
    return groups


def _find_label_conflicts(photos: list[Photo], copies: np.ndarray) -> dict[int, dict[str, str]]:
    """Return the label of each file, by path, for each duplicate id that has several labels."""
    labels: dict[int, dict[str, str]] = defaultdict(dict)
    for photo, duplicate_id in zip(photos, copies.tolist(), strict=True):
        labels[duplicate_id][photo.path] = photo.label
    return {
        duplicate_id: files
        for duplicate_id, files in labels.items()
        if len(set(files.values())) > 1
    }


def _get_previous_assignments(
    photos: list[Photo], previous: PreviousSplit | None, settings: Split
) -> tuple[np.ndarray, np.ndarray]:
    """Return each photo's split and fold in `previous` or else in `photos.zip`.

    An assignment that was made with other `settings` is ignored.
    """
    splits, folds = np.full(len(photos), "", "<U5"), np.full(len(photos), UNASSIGNED)

    def record_assignment(index: int, split: str, fold: int, previous_settings: Split) -> None:
        if (
            previous_settings.by,
            previous_settings.seed,
            previous_settings.val,
            previous_settings.test,
        ) == split_key:
            splits[index] = split
            folds[index] = fold if previous_settings.folds == settings.folds else UNASSIGNED

    split_key = settings.by, settings.seed, settings.val, settings.test
    rows = previous.audit.images if previous else []
    by_path, by_digest = {row.path: row for row in rows}, {row.digest: row for row in rows}
    for index, photo in enumerate(photos):
        if stored_assignment := photo.assignment:
            record_assignment(
                index, stored_assignment.split, stored_assignment.fold, stored_assignment.settings
            )
        # Relabeling changes a file's path and editing changes its digest, so either may match.
        row = by_path.get(photo.path)
        if not row or row.digest != photo.origin.digest:
            row = by_digest.get(photo.origin.digest, row)
        if row and previous:
            record_assignment(index, row.side or "", row.fold, previous.settings)
    return splits, folds


def _rank_splits(splits: np.ndarray) -> np.ndarray:
    """Return each split's index in `SPLITS`, which is larger for a more strictly held-out one."""
    return np.array([SPLITS.index(split) if split else UNASSIGNED for split in splits.tolist()])


def _count_photos(rows: list[AuditedPhoto]) -> ClassCounts:
    return ClassCounts(
        distinct_photos=len({row.copies for row in rows}),
        files=len(rows),
        **Counter(row.split for row in rows),
    )
