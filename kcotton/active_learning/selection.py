"""Active learning: selects the photos whose labels are most informative.

The first batch is the medoids of k-means clusters, for diversity. Once there are labels, the
clusters are made of the most uncertain and novel photos, after Zhdanov 2019, "Diverse
mini-batch active learning", arXiv:1901.05954.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from kcotton.active_learning.class_mapping import map_annotation
from kcotton.active_learning.pool import Pool
from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.datasets.review_history import rename_annotation
from kcotton.tasks.ordinal import OrdinalTask
from kcotton.training.local_weights import compute_local_weights
from kcotton.utils.parallel import limit_blas_threads
from kcotton.utils.warning_filters import suppress_warnings

# Both were tuned on cotton-lab, on different splits from the benchmark's.
_CANDIDATES_PER_SELECTION = 3
_PROBE_C = 10
# Clustering more photos takes seconds, and gives similar clusters.
_MAX_CLUSTERED_PHOTOS = 4000


class PoolPredictions(NamedTuple):
    """Each field has a row for each of the pool's photos."""

    texts: Sequence[str]
    """The canonical text of the predicted annotation."""
    probabilities: np.ndarray
    """`[photos, classes]`. In a multi-label schema, each column is independent."""
    grade_probabilities: np.ndarray | None
    schema: LabelSchema

    def get_confidence(self, row: int) -> float | None:
        """Return the top class's probability, which only a plain schema's prediction has."""
        return float(self.probabilities[row].max()) if self.schema.is_plain else None

    def compute_uncertainty(self) -> np.ndarray:
        """Return each photo's uncertainty from 0 to 1: that of its least certain part.

        That is 1 minus the margin between the two likeliest outcomes of the class, of a label, or
        of a boundary between two grades.
        """
        margins = []
        if self.schema.kind == "single_label":
            margins.append(np.diff(np.sort(self.probabilities, axis=1)[:, -2:]))
        else:
            margins.append(np.abs(2 * self.probabilities - 1))
        if self.grade_probabilities is not None:
            margins.append(np.abs(2 * self.grade_probabilities.cumsum(axis=1) - 1))
        return np.asarray(1 - np.hstack(margins).min(axis=1))


def predict_pool(
    pool: Pool, labels: Mapping[str, str], renames: Mapping[str, str] | None = None
) -> PoolPredictions:
    """Return predictions for `pool`, from linear probes or the saved model.

    The probes are used if `labels` (canonical texts by digest) labels a photo of `pool`. They are
    logistic regressions on the embeddings of the run's photos and of the newly labelled ones: one
    for the class or for each label, and one for the grade. They serve only to propose labels and
    select photos. `renames` is applied to their training labels.
    """
    scores, schema = pool.scores, pool.scores.task.schema
    labeled_rows = _find_labeled_rows(pool, labels)
    if not len(labeled_rows):
        return PoolPredictions(
            scores.predicted_texts, scores.probabilities, scores.grade_probabilities, schema
        )
    class_by_key = {normalize_name(name): name for name in scores.task.classes}
    local_texts = [labels[pool.photos[row].digest] for row in labeled_rows]
    spellings = {
        label: class_by_key.get(normalize_name(label), label)
        for label in schema.list_classes(local_texts)
    }
    texts = [
        *pool.gallery.labels,
        *(map_annotation(text, schema, spellings) for text in local_texts),
    ]
    texts = [rename_annotation(text, schema, renames or {}) for text in texts]
    annotations, classes = list(map(schema.parse_annotation, texts)), schema.list_classes(texts)
    embeddings = np.vstack([pool.gallery.embeddings, pool.embeddings[labeled_rows]])
    weights = compute_local_weights(
        np.array(texts), is_local=np.arange(len(texts)) >= len(pool.gallery.labels)
    )
    mean, std = embeddings.mean(axis=0), embeddings.std(axis=0)
    scale = (std + 0.1 * std.mean() + 1e-9) * np.sqrt(embeddings.shape[1], dtype="float32")
    training_features, pool_features = (embeddings - mean) / scale, (pool.embeddings - mean) / scale

    def fit_and_predict(targets: Sequence[int], outcome_count: int) -> np.ndarray:
        """Return `[photos, outcome_count]` probabilities. A target of -1 is missing."""
        target_array = np.array(targets, int)
        is_known = target_array >= 0
        outcomes = np.unique(target_array[is_known])
        result = np.zeros((len(pool_features), outcome_count))
        if len(outcomes) < 2:
            result[:, outcomes] = 1
            return result
        with suppress_warnings(), limit_blas_threads():
            probe = LogisticRegression(C=_PROBE_C).fit(
                training_features[is_known], target_array[is_known], weights[is_known]
            )
        result[:, outcomes] = probe.predict_proba(pool_features)
        return result

    probabilities = np.zeros((len(pool_features), len(classes)))
    if schema.kind == "single_label":
        targets = [classes.index(annotation.labels[0]) for annotation in annotations]
        probabilities = fit_and_predict(targets, len(classes))
        label_mask = np.arange(len(classes)) == probabilities.argmax(axis=1, keepdims=True)
    else:
        for index, name in enumerate(classes):
            targets = [name in annotation.labels for annotation in annotations]
            probabilities[:, index] = fit_and_predict(targets, 2)[:, 1]
        label_mask = probabilities >= 0.5

    grade_probabilities = None
    grades: list[str | None] = [None] * len(pool_features)
    if schema.grades:
        targets = [-1 if grade is None else schema.grades.index(grade) for _, grade in annotations]
        grade_probabilities = fit_and_predict(targets, len(schema.grades))
        medians = OrdinalTask(schema).predict_labels(grade_probabilities)
        grades = [schema.grades[index] for index in medians]
    predicted_texts = [
        schema.format_annotation(Annotation(tuple(itertools.compress(classes, mask)), grade))
        for mask, grade in zip(label_mask.tolist(), grades, strict=True)
    ]
    return PoolPredictions(predicted_texts, probabilities, grade_probabilities, schema)


def select_informative_rows(
    pool: Pool, predictions: PoolPredictions, labels: Mapping[str, str], count: int
) -> list[int]:
    """Return the rows of up to `count` distinct photos that are not in `labels` or the run."""
    is_labeled = pool.trained_on.copy()
    is_labeled[_find_labeled_rows(pool, labels)] = True
    is_excluded = is_labeled | [photo.digest in labels for photo in pool.photos]
    rows = _find_group_representatives(pool.scenes, is_excluded)
    if len(rows) < count:
        # Further photos of a scene are less informative, so they are ranked last.
        is_excluded[rows] = True
        return [*rows.tolist(), *_find_group_representatives(pool.copies, is_excluded).tolist()][
            :count
        ]

    unit_embeddings = normalize(pool.embeddings - pool.embeddings.mean(axis=0))
    if is_labeled.any():
        uncertainty = predictions.compute_uncertainty()[rows]
        novelty = 1 - (unit_embeddings[rows] @ unit_embeddings[is_labeled].T).max(axis=1)
        scores = uncertainty**2 * novelty.clip(min=0) + 1e-9
        top_indices = np.argsort(-scores, kind="stable")[: _CANDIDATES_PER_SELECTION * count]
        rows, weights = rows[top_indices], scores[top_indices]
    else:
        rows = np.random.default_rng(0).permutation(rows)[: max(_MAX_CLUSTERED_PHOTOS, count)]
        weights = np.ones(len(rows))
    return rows[_find_cluster_medoids(unit_embeddings[rows], weights, count)].tolist()


def _find_labeled_rows(pool: Pool, labels: Mapping[str, str]) -> np.ndarray:
    """Return one row for each distinct photo that has a label."""
    rows = np.flatnonzero([bool(labels.get(photo.digest)) for photo in pool.photos])
    return rows[np.unique(pool.copies[rows], return_index=True)[1]]


def _find_group_representatives(groups: np.ndarray, is_excluded: np.ndarray) -> np.ndarray:
    """Return the first row index of each group that has no row in `is_excluded`."""
    rows = np.flatnonzero(~np.isin(groups, groups[is_excluded]))
    return rows[np.unique(groups[rows], return_index=True)[1]]


def _find_cluster_medoids(points: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    """Return the index of the point nearest each centroid, by descending cluster weight."""
    with suppress_warnings():
        clusters = KMeans(count, n_init=1, random_state=0).fit(points, sample_weight=weights)
    distances, indices = clusters.transform(points), []
    for cluster in np.argsort(-np.bincount(clusters.labels_, weights, count), kind="stable"):
        indices.append(int(distances[:, cluster].argmin()))
        distances[indices[-1]] = np.inf
    return indices
