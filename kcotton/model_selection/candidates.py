"""Proposes candidate duplicates: each keypoint votes for the photo of its nearest neighbor.

Unlike whole-photo features, this finds a small crop, and needs no network or weights.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.cluster.vq import kmeans2

from kcotton.model_selection.matching import MIRROR_PERMUTATION, Signature, compute_root_sift
from kcotton.utils.parallel import map_in_threads
from kcotton.utils.warning_filters import suppress_warnings

_DIMENSION_COUNT, _MAX_CLUSTER_SIZE, _BRANCHING_FACTOR = 40, 768, 16
# The decay scale of a vote's weight, in squared descriptor distance.
_VOTE_DECAY_SCALE = 0.04


class KeypointIndex:
    """The descriptors of all photos, reduced by PCA and made invariant to mirroring."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        self._photo_count = len(signatures)
        self._photo_indices = np.repeat(
            np.arange(self._photo_count, dtype="int32"),
            [len(signature.points) for signature in signatures],
        )
        sample = compute_root_sift(
            np.vstack(
                [signature.descriptors for signature in signatures[:: 1 + self._photo_count // 64]]
            )
        )
        mirror_axis = _compute_principal_axes(sample - sample[:, MIRROR_PERMUTATION])[:, 0]

        def normalize_mirroring(vectors: np.ndarray) -> np.ndarray:
            return np.where(
                (vectors @ mirror_axis < 0)[:, None], vectors[:, MIRROR_PERMUTATION], vectors
            )

        basis = _compute_principal_axes(normalize_mirroring(sample))[:, :_DIMENSION_COUNT]
        self._vectors = np.vstack(
            [
                (normalize_mirroring(compute_root_sift(signature.descriptors)) @ basis).astype(
                    "float16"
                )
                for signature in signatures
            ]
        )

    def compute_votes(self, groups: np.ndarray, seed: int) -> sparse.csr_array:
        """Return the votes between photos of different `groups`. `seed` varies the clustering."""

        def compute_cluster_votes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            vectors, photo_indices = (
                self._vectors[rows].astype("float32"),
                self._photo_indices[rows],
            )
            half_squared_norms = (vectors**2).sum(1) / 2
            similarity = vectors @ vectors.T - half_squared_norms
            similarity[groups[photo_indices, None] == groups[photo_indices]] = -9
            neighbors = similarity.argmax(1)
            weight = np.exp(
                2
                * (similarity[np.arange(len(rows)), neighbors] - half_squared_norms)
                / _VOTE_DECAY_SCALE
            )
            return weight, photo_indices, photo_indices[neighbors]

        clusters = self._cluster_rows(
            np.arange(len(self._photo_indices), dtype="int32"), np.random.default_rng(seed)
        )
        weights, voters, candidates = map(
            np.concatenate, zip(*map_in_threads(compute_cluster_votes, clusters), strict=True)
        )
        votes = sparse.csr_array((weights, (voters, candidates)), shape=(self._photo_count,) * 2)
        return votes + votes.T

    def _cluster_rows(self, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Cluster `rows` recursively, so that the nearest-neighbor search is not quadratic."""
        if len(rows) <= _MAX_CLUSTER_SIZE:
            yield rows
            return
        cluster_count = min(_BRANCHING_FACTOR, 2 * len(rows) // _MAX_CLUSTER_SIZE)
        sample = self._vectors[rng.choice(rows, 64 * cluster_count)].astype("float32")
        with suppress_warnings():
            centroids = kmeans2(sample, sample[:cluster_count], iter=5, minit="matrix")[0]
        cluster_ids = np.concatenate(
            [
                (
                    self._vectors[row_batch].astype("float32") @ centroids.T
                    - (centroids**2).sum(1) / 2
                ).argmax(1)
                for row_batch in np.array_split(rows, 1 + len(rows) // 65536)
            ]
        )
        if np.ptp(cluster_ids) == 0:
            cluster_ids = np.arange(len(rows)) % 2
        for cluster in np.unique(cluster_ids):
            yield from self._cluster_rows(rows[cluster_ids == cluster], rng)


def _compute_principal_axes(vectors: np.ndarray) -> np.ndarray:
    centered = vectors - vectors.sum(0) / max(1, len(vectors))
    directions = np.linalg.eigh(centered.T.astype("float64") @ centered)[1][:, ::-1]
    return directions.astype("float32")
