"""Fits the `Detectors` layer on the training photos of one fit, and on synthetic views of them."""

from typing import NamedTuple

import keras
import numpy as np

from kcotton.backbones.branch import INTERMEDIATE_TAPS
from kcotton.features.extract import View
from kcotton.inference.gallery import compute_embeddings
from kcotton.layers.decision import LINEAR_DETECTORS, Detectors, count_top_positions
from kcotton.model_selection.split_table import interleave_by_class
from kcotton.models.classifier import DETECTORS_LAYER, get_map_taps, get_vector_taps
from kcotton.training.encoder import Encoder
from kcotton.training.sampler import Sampler
from kcotton.training.subject import fit_subject_detector
from kcotton.training.trained_model import read_vectors

_MAX_TRAINING_VIEWS, _MAX_NEGATIVE_VIEWS, _MAX_POSITIONS = 1024, 256, 3000
# The L2 penalties of the linear heads, relative to the total variance of their inputs.
_PENALTY, _DAMAGE_PENALTY = 0.01, 0.003
# The fraction of a map's positions that are taken to be lesions: those that damage changed most.
_LESION_POSITION_FRACTION = 0.07
# The earliest tap encodes scale. Later ones learn the mosaics' artifacts, and miss real plants.
_SCALE_TAP = next(iter(INTERMEDIATE_TAPS))


class LinearHead(NamedTuple):
    """The score of a feature vector is `features @ kernel + bias`."""

    kernel: np.ndarray
    bias: float


def fit_detectors(
    encoder: Encoder, head: keras.Model, sampler: Sampler, training_rows: np.ndarray, seed: int
) -> Detectors:
    """Return a fitted `Detectors` layer.

    Args:
        encoder: The trained branches.
        head: The trained head. If it reads feature maps, damage is detected on those.
        sampler: Gives the labels, the synthetic views and the photos to decline.
        training_rows: The rows that the model was trained on.
        seed: Seeds the sample of their views.
    """
    views, rows = sampler.sample_epoch(training_rows, [seed])
    # If there are too many views, the classes are interleaved, so that a rare one is included.
    indices = np.sort(interleave_by_class(sampler.get_strata(rows))[:_MAX_TRAINING_VIEWS])
    views, rows = [views[index] for index in indices], rows[indices]
    vectors = read_vectors(encoder, views)
    embeddings = compute_embeddings(vectors)
    subject = fit_subject_detector(vectors, sampler.get_strata(rows), encoder)

    def read_embeddings(views: list[View]) -> np.ndarray:
        return compute_embeddings(read_vectors(encoder, views))

    # Synthetic views are made from healthy photos or, if there is no such class, from any.
    is_source = sampler.is_healthy[rows] | (not sampler.is_healthy[rows].any())
    negatives = embeddings[is_source][:_MAX_NEGATIVE_VIEWS]
    heads, map_taps = {}, get_map_taps(head)
    map_heads: list[LinearHead] = []
    if damaged_views := sampler.get_synthetic_views(training_rows, "damage"):
        sources = [view._replace(synthesis=None) for view in damaged_views]
        if map_taps:
            maps = (encoder.read_taps(map_taps, views) for views in (sources, damaged_views))
            map_heads = list(map(fit_map_head, *maps))
            bias = float(np.mean([map_head.bias for map_head in map_heads]))
            heads["damage"] = LinearHead(np.zeros_like(subject.center), bias)
        else:
            heads["damage"] = fit_linear_head(
                read_embeddings(sources), read_embeddings(damaged_views), _DAMAGE_PENALTY, negatives
            )
    if mosaics := sampler.get_synthetic_views(training_rows, "mosaic"):
        is_scale_tap = [tap.name == _SCALE_TAP for tap in get_vector_taps(encoder.branches)]
        mask = np.repeat(is_scale_tap, [vector.shape[1] for vector in vectors])
        # A branch without blocks has no such tap.
        mask |= not mask.any()
        heads["too_far"] = fit_linear_head(negatives * mask, read_embeddings(mosaics) * mask)
    if sampler.declined_views:
        kernel, bias = fit_linear_head(embeddings, read_embeddings(sampler.declined_views))
        # The threshold is 0, midway between the two means.
        heads["declined"] = LinearHead(kernel, bias - 0.5)

    # A detector without positives gets a constant score, which no threshold is below.
    constant_head = LinearHead(np.zeros_like(subject.center), -1.0)
    kernels, biases = zip(
        *(heads.get(name, constant_head) for name in LINEAR_DETECTORS), strict=True
    )
    kernel = np.column_stack([*kernels, subject.kernel])
    weights = {
        "typical": np.concatenate([vector.mean(axis=0) for vector in vectors]),
        "kernel": kernel,
        "bias": np.hstack([biases, subject.bias]) + subject.center @ kernel,
        "center": subject.center,
        "scale": subject.scale,
        "basis": subject.basis,
    }
    layer = Detectors(
        subject.basis.shape[1], len(subject.bias), len(map_heads), name=DETECTORS_LAYER
    )
    map_shapes = [(None, None, None, len(map_head.kernel)) for map_head in map_heads]
    layer.build([*(vector.shape for vector in vectors), *map_shapes])
    for variable, map_head in zip(layer.map_kernels, map_heads, strict=True):
        variable.assign((map_head.kernel[:, None] / len(map_heads)).astype("float32"))
    for name, values in weights.items():
        getattr(layer, name).assign(values.astype("float32"))
    return layer


def fit_linear_head(
    negatives: np.ndarray,
    positives: np.ndarray,
    penalty: float = _PENALTY,
    covariance_sample: np.ndarray | None = None,
) -> LinearHead:
    """Return a regularized linear discriminant with mean scores of 0 and 1 on the two sets.

    If `covariance_sample` is given, it replaces `negatives` in the estimate of the covariance.
    """
    negative_mean = negatives.mean(axis=0, dtype="float64")
    shift = positives.mean(axis=0, dtype="float64") - negative_mean
    groups = negatives if covariance_sample is None else covariance_sample, positives
    residuals = np.vstack([(x - x.mean(axis=0)) / (2 * len(x)) ** 0.5 for x in groups])
    # With fewer samples than features, Woodbury's identity gives a smaller system.
    is_wide = len(residuals) < len(shift)
    gram = (residuals @ residuals.T if is_wide else residuals.T @ residuals).astype("float64")
    gram[np.diag_indices_from(gram)] += penalty * np.trace(gram) + 1e-9
    if is_wide:
        kernel = shift - np.linalg.solve(gram, residuals @ shift) @ residuals
    else:
        kernel = np.linalg.solve(gram, shift)
    kernel /= shift @ kernel + 1e-12
    return LinearHead(kernel, float(-negative_mean @ kernel))


def fit_map_head(source_maps: np.ndarray, damaged_maps: np.ndarray) -> LinearHead:
    """Return a head for a map's positions, from the maps of views before and after damage.

    Pooled as in `Detectors`, its mean score is 0 on `source_maps` and 1 on `damaged_maps`.
    """
    width = source_maps.shape[-1]
    sources, damaged = (maps.reshape(len(maps), -1, width) for maps in (source_maps, damaged_maps))
    change = np.linalg.norm(damaged - sources, axis=-1)
    lesions = damaged[change >= np.quantile(change, 1 - _LESION_POSITION_FRACTION)]
    rng = np.random.default_rng(0)
    negatives, positives = (
        positions[rng.permutation(len(positions))[:_MAX_POSITIONS]]
        for positions in (sources.reshape(-1, width), lesions)
    )
    kernel = fit_linear_head(negatives, positives, _DAMAGE_PENALTY).kernel.astype("float32")
    top_count = count_top_positions(sources.shape[1])
    source_score, damaged_score = (
        float(np.sort(positions @ kernel)[:, -top_count:].mean())
        for positions in (sources, damaged)
    )
    # The floor applies only to features that do not respond to damage.
    scale = 1 / max(damaged_score - source_score, 0.01)
    return LinearHead(kernel * scale, -source_score * scale)
