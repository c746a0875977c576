"""Copies an audit's groups, splits and folds to the sample table, and reads the groups back."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kcotton.datasets.dataset import Assignment, Photo
from kcotton.model_selection.components import merge_groupings
from kcotton.model_selection.near_duplicates import NearDuplicates
from kcotton.model_selection.records import Audit
from kcotton.recipe.schema import Split


def attach_assignments(photos: Sequence[Photo], audit: Audit, settings: Split) -> list[Photo]:
    """Return `photos`, each with the `Assignment` that `audit` gives it, if any.

    A group's id is the smallest digest in it, so the ids of different runs never collide.
    """
    # Before format 3, an audit by image did not record scenes.
    rows = [
        (row, row.digest, row.unit if row.scene is None else row.scene)
        for row in audit.images
        if row.digest and (row.scene is not None or audit.split_by == "group")
    ]
    duplicate_ids: dict[int, str] = {}
    scene_ids: dict[int, str] = {}
    assignments: dict[tuple[str, str | None], Assignment] = {}
    for row, digest, scene in sorted(rows, key=lambda item: item[1]):
        assignments[digest, row.path] = assignments[digest, None] = Assignment(
            duplicate_ids.setdefault(row.copies, digest),
            scene_ids.setdefault(scene, digest),
            row.side or "",
            row.fold,
            settings,
        )

    def find_assignment(photo: Photo) -> Assignment | None:
        digest = photo.origin.digest
        return assignments.get((digest, photo.path)) or assignments.get((digest, None))

    return [replace(photo, assignment=find_assignment(photo)) for photo in photos]


def is_single_archive(photos: Sequence[Photo]) -> bool:
    """Whether all `photos` have stored assignments from a single archive."""
    directories = {photo.file.parent for photo in photos}
    return len(directories) == 1 and all(photo.assignment for photo in photos)


def join_stored_groups(
    photos: Sequence[Photo], duplicates: NearDuplicates | None
) -> NearDuplicates:
    """Merge `duplicates` where photos share an original digest or a stored group id."""
    digests = [photo.origin.digest for photo in photos]
    stored_assignments = [photo.assignment or (photo.origin.digest,) * 2 for photo in photos]

    def join_level(level: int) -> np.ndarray:
        stored_ids = [ids[level] for ids in stored_assignments]
        return merge_groupings([digests, stored_ids, duplicates[level] if duplicates else digests])

    return NearDuplicates(join_level(0), join_level(1))
