"""An audit's rows as arrays, beside the photos that they describe."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kcotton.datasets.dataset import Dataset, Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.model_selection.records import Audit


@dataclass(frozen=True)
class SplitTable:
    """Each array has one entry for each photo; `AuditedPhoto` says what they mean.

    Elsewhere, "rows" are indices into these arrays.
    """

    photos: list[Photo]
    labels: np.ndarray
    copies: np.ndarray
    units: np.ndarray
    conflicts: np.ndarray
    splits: np.ndarray
    folds: np.ndarray
    declined: Sequence[Photo] = ()
    """Photos that must get "not sure". They have no rows."""
    schema: LabelSchema = field(default_factory=LabelSchema)

    @classmethod
    def from_audit(cls, dataset: Dataset, audit: Audit) -> "SplitTable":
        by_path = {row.path: row for row in audit.images}
        photos = sort_by_digest([photo for photo in dataset.photos if photo.path in by_path])
        rows = [by_path[photo.path] for photo in photos]
        return cls(
            photos,
            labels=np.array([row.label for row in rows]),
            copies=np.array([row.copies for row in rows]),
            units=np.array([row.unit for row in rows]),
            conflicts=np.array([row.conflict for row in rows]),
            splits=np.array([row.split for row in rows]),
            folds=np.array([row.fold for row in rows]),
            declined=sort_by_digest(dataset.declined),
            schema=audit.schema,
        )

    @property
    def classes(self) -> list[str]:
        return self.schema.list_classes(self.labels.tolist())

    @property
    def is_user_test(self) -> np.ndarray:
        """Whether each row is in a test unit that the user chose, rather than the audit."""
        is_chosen = np.array([photo.split == "test" for photo in self.photos])
        return np.isin(self.units, self.units[is_chosen])

    def get_rows(self, *splits: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.splits, splits))

    def get_photos(self, rows: np.ndarray) -> list[Photo]:
        return [self.photos[row] for row in rows]

    def sample_balanced_rows(self, rows: np.ndarray, max_count: int) -> np.ndarray:
        """Return up to `max_count` of `rows`, without duplicates and interleaved by class."""
        first_indices = np.unique(self.copies[rows], return_index=True)[1]
        rows = rows[np.sort(first_indices)]
        return rows[interleave_by_class(self.labels[rows])[:max_count]]


def interleave_by_class(labels: np.ndarray) -> np.ndarray:
    """Return the indices of each class's first item, then of each class's second, and so on."""
    ranks = np.zeros(len(labels), int)
    for label in np.unique(labels):
        ranks[labels == label] = np.arange((labels == label).sum())
    return np.lexsort((labels, ranks))


def sort_by_digest(photos: list[Photo]) -> list[Photo]:
    """Sort by content, so that renaming, zipping or reordering the files changes no result."""
    return sorted(photos, key=lambda photo: (photo.origin.digest, photo.label, photo.path))


def compute_inverse_frequency_weights(groups: np.ndarray) -> np.ndarray:
    """Return a weight for each row, such that each group's weights sum to 1."""
    _, index, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.asarray(1 / sizes[index])
