"""Fits the two scores that detect another subject than the training photos show.

`subject` is a linear head that separates the training photos from other crops' leaves, which it
samples from shipped statistics. `distance` finds pictures of no leaf, such as soil. Both read a
transformer's class token if there is one, since it depends least on the background and the camera.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from sklearn.linear_model import LogisticRegression
from sklearn.utils.extmath import randomized_svd

from kcotton.backbones.branch import TOKEN
from kcotton.inference.gallery import compute_embeddings
from kcotton.models.classifier import get_vector_taps
from kcotton.training.encoder import Encoder
from kcotton.training.subject_reference import CropStatistics, load_crop_statistics
from kcotton.utils.warning_filters import suppress_warnings

# The constants were chosen by training on cotton4, cotton-lab, cotton-phone, coffee, rocole and
# apple in turn. Variances and squared distances are multiples of `CropStatistics.variance`.
_OWN_VARIANCE, _OTHER_VARIANCE = 1.2, 1.7
_SAMPLE_COUNT = 1024
# scikit-learn's C for one sample.
_INVERSE_PENALTY = 20000
# Own samples move by up to this multiple of another crop's disease shift.
_MAX_DISEASE_SHIFT = 2.0
# A shipped crop is excluded if its cosine similarity to a training class is above this.
_MAX_CROP_SIMILARITY = 0.65
# The logit that becomes a score of 0, for training photos with at least `_OWN_VARIANCE`.
_BASE_LOGIT = 0.95
# Photos from one setting say less about their crop, so the logit rises as their variance falls.
_LOGIT_PER_MISSING_VARIANCE = 3.0
# The squared distance from the mean class token that becomes a score of 0.
_BASE_SQUARED_DISTANCE = 2.3
_MAX_SUBSPACE_RANK = 16


class SubjectWeights(NamedTuple):
    """The weights of the `subject` and `distance` scores of `Detectors`, on embeddings."""

    kernel: np.ndarray
    bias: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    basis: np.ndarray


def fit_subject_detector(
    vectors: list[np.ndarray], labels: np.ndarray, encoder: Encoder
) -> SubjectWeights:
    """Return the weights for the training views whose vector taps are `vectors`."""
    taps = get_vector_taps(encoder.branches)
    token_indices = [index for index, tap in enumerate(taps) if tap.name == TOKEN]
    for index in token_indices:
        branch_name = taps[index].branch
        statistics = load_crop_statistics(branch_name)
        # The statistics do not describe a fine-tuned branch, or other weights under this name.
        is_frozen = branch_name not in encoder.computed_from
        if statistics and is_frozen and statistics.means.shape[1] == vectors[index].shape[1]:
            return fit_against_crops(vectors, labels, index, statistics)
    return fit_distance(vectors, token_indices)


def fit_against_crops(
    vectors: list[np.ndarray], labels: np.ndarray, token_index: int, statistics: CropStatistics
) -> SubjectWeights:
    """Fit both scores on `vectors[token_index]`, the class token that `statistics` describes."""
    embeddings = compute_embeddings(vectors)
    is_token = _create_column_mask(vectors, [token_index])
    tokens = embeddings[:, is_token]
    kernel, bias = np.zeros((len(is_token), 1)), np.array([-1.0])
    class_means = np.array([tokens[labels == label].mean(axis=0) for label in np.unique(labels)])
    if len(other_means := _select_other_crops(class_means, statistics.means)):
        kernel[is_token, 0], bias[0] = _fit_linear_head(
            tokens, class_means, other_means, statistics
        )
    scale = is_token / np.sqrt(_BASE_SQUARED_DISTANCE * statistics.variance)
    return SubjectWeights(kernel, bias, embeddings.mean(axis=0), scale, np.zeros_like(kernel))


def fit_distance(vectors: list[np.ndarray], token_indices: Sequence[int]) -> SubjectWeights:
    """Fit `distance` alone, so that the mean squared distance of the training views scores 0.

    It is measured from the mean of the class tokens at `token_indices`. If there are none, it is
    measured from the principal subspace of all `vectors`.
    """
    embeddings = compute_embeddings(vectors)
    center = embeddings.mean(axis=0)
    is_selected = _create_column_mask(vectors, token_indices or range(len(vectors)))
    centered = (embeddings - center) * is_selected
    kernel = basis = np.zeros((len(center), 1))
    if not token_indices:
        # With few views, a higher rank would make every residual zero.
        rank = min(_MAX_SUBSPACE_RANK, 1 + len(embeddings) // 8, len(center) // 2)
        basis = randomized_svd(centered, rank, n_iter=2, random_state=0)[2].T
    residuals = centered - centered @ basis @ basis.T
    unit = np.sqrt(np.sum(residuals**2) / len(residuals) + 1e-3)
    return SubjectWeights(kernel, np.array([-1.0]), center, is_selected / unit, basis / unit)


def _create_column_mask(vectors: list[np.ndarray], indices: Sequence[int]) -> np.ndarray:
    """Return which columns of the concatenated `vectors` belong to those at `indices`."""
    widths = [vector.shape[1] for vector in vectors]
    return np.repeat(np.isin(np.arange(len(vectors)), indices), widths)


def _select_other_crops(class_means: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the rows of `means` that resemble no row of `class_means`."""
    crop_directions, class_directions = (
        compute_embeddings([rows - means.mean(axis=0)]) for rows in (means, class_means)
    )
    return means[(crop_directions @ class_directions.T).max(axis=1) <= _MAX_CROP_SIMILARITY]


def _fit_linear_head(
    tokens: np.ndarray, class_means: np.ndarray, other_means: np.ndarray, statistics: CropStatistics
) -> tuple[np.ndarray, float]:
    """Return the kernel and bias of a logistic regression that is positive for other crops.

    Noise raises the variance of `tokens` to `_OWN_VARIANCE`, so that the head does not rely on
    directions in which a crop varies with disease and background.
    """
    generator = np.random.default_rng(0)
    unit = np.sqrt(statistics.variance)

    def draw_samples(centers: np.ndarray, variance: float) -> np.ndarray:
        noise = generator.normal(size=(_SAMPLE_COUNT, len(statistics.factors))) @ statistics.factors
        indices = np.resize(generator.permutation(len(centers)), _SAMPLE_COUNT)
        return (centers[indices] + np.sqrt(variance) * noise) / unit

    token_variance = float(tokens.var(axis=0).sum()) / statistics.variance
    missing_variance = max(_OWN_VARIANCE - token_variance, 0)
    # Without this, the head takes lesions that the training photos lack for another crop.
    shifts = generator.choice(statistics.disease_shifts, _SAMPLE_COUNT)
    shifts *= generator.uniform(0, _MAX_DISEASE_SHIFT, (_SAMPLE_COUNT, 1))
    own_samples = draw_samples(tokens, missing_variance) + shifts / unit
    samples = np.vstack([own_samples, draw_samples(other_means, _OTHER_VARIANCE)])
    # The directions between the training classes are symptoms, so they are projected out.
    class_basis = orth((class_means - class_means[0]).T)
    samples -= samples @ class_basis @ class_basis.T
    with suppress_warnings():
        regression = LogisticRegression(C=_INVERSE_PENALTY / len(samples))
        regression.fit(samples, np.arange(len(samples)) >= _SAMPLE_COUNT)
    base_logit = _BASE_LOGIT + _LOGIT_PER_MISSING_VARIANCE * missing_variance
    return regression.coef_[0] / unit, float(regression.intercept_[0]) - base_logit
