"""Scores of how well a heatmap reflects the model. They need no masks."""

import contextlib
from collections.abc import Iterator

import cv2
import numpy as np
from scipy.stats import spearmanr

from kcotton.xai.explainer import Activations, Explainer
from kcotton.xai.localization import rank_pixels

SCORES = ("deletion", "insertion", "faithfulness")


def score_deletion_and_insertion(
    activations: Activations, heatmaps: dict[str, np.ndarray]
) -> dict[str, dict[str, float]]:
    """Return the deletion, insertion and faithfulness scores of each of `heatmaps`.

    Deletion and insertion are the areas under the target's probability curve as the top-ranked
    pixels are blurred or restored. From Petsiuk et al. 2018, arXiv:1806.07421.
    """
    original, image_size = activations.pixels, len(activations.pixels)
    blurred = cv2.GaussianBlur(original, (0, 0), image_size / 12)
    # Quadratic spacing samples small fractions densely, because lesions cover few pixels.
    fractions = np.linspace(0, 1, activations.settings.steps + 1) ** 2
    original_score = activations.target_score
    blurred_activations = activations.explainer.compute_activations(blurred, activations.target)
    blurred_score = blurred_activations.target_score
    perturbed = []
    for heatmap in heatmaps.values():
        ranks = np.argsort(rank_pixels(heatmap)).reshape(image_size, image_size, 1)
        is_selected = ranks < fractions[1:-1, None, None, None] * image_size**2
        perturbed += [
            np.where(is_selected, blurred, original),
            np.where(is_selected, original, blurred),
        ]
    # All methods' images are predicted in one call, so that no batch is padded.
    probabilities = activations.explainer.predict_probabilities(np.concatenate(perturbed))[
        :, activations.target
    ]
    scores = {}
    for method, (deleted, inserted) in zip(
        heatmaps, probabilities.reshape(len(heatmaps), 2, -1), strict=True
    ):
        deletion = float(np.trapezoid([original_score, *deleted, blurred_score], fractions))
        insertion = float(np.trapezoid([blurred_score, *inserted, original_score], fractions))
        scores[method] = dict(zip(SCORES, (deletion, insertion, insertion - deletion), strict=True))
    return scores


@contextlib.contextmanager
def randomize_kernels(explainer: Explainer) -> Iterator[None]:
    """Replace every kernel with Gaussian noise of equal variance, and restore it on exit.

    This is the sanity check of Adebayo et al. 2018, arXiv:1810.03292.
    """
    submodels = (*explainer.classifier.branches, explainer.classifier.head)
    kernels = [
        weight for submodel in submodels for weight in submodel.weights if len(weight.shape) > 1
    ]
    original_values, rng = [kernel.numpy() for kernel in kernels], np.random.default_rng(0)
    try:
        for kernel, values in zip(kernels, original_values, strict=True):
            kernel.assign(rng.standard_normal(values.shape, "float32") * values.std())
        yield
    finally:
        for kernel, values in zip(kernels, original_values, strict=True):
            kernel.assign(values)


def compute_rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's correlation of `first` and `second`, or 0 if either is all zeros."""
    if not first.any() or not second.any():
        return 0.0
    return float(spearmanr(first.ravel(), second.ravel()).statistic)
