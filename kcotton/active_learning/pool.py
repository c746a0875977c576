"""The candidates for labelling, with a trained model's embeddings and predictions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kcotton.datasets.dataset import Photo
from kcotton.inference.gallery import Gallery
from kcotton.tasks.scores import Scores


@dataclass(frozen=True)
class Pool:
    """Each array has a row for each photo."""

    photos: list[Photo]
    embeddings: np.ndarray
    scores: Scores
    """The saved model's. Their task has the schema and the classes."""
    copies: np.ndarray
    scenes: np.ndarray
    trained_on: np.ndarray
    """Whether the run already has the photo."""
    gallery: Gallery
    """The run's own training photos."""


@dataclass(frozen=True)
class SuspectLabel:
    """One of a run's own photos whose label may be wrong."""

    files: list[Photo]
    """All its copies, each with the label that it has now."""
    guess: str | None
    confidence: float | None


def group_copies(photos: Sequence[Photo], copy_ids: np.ndarray) -> list[list[Photo]]:
    """Return the members of `photos` for each distinct value of `copy_ids`."""
    groups = defaultdict(list)
    for photo, copy_id in zip(photos, copy_ids.tolist(), strict=True):
        groups[copy_id].append(photo)
    return list(groups.values())
