"""Applies a heatmap method to each branch of a run's model, and combines the branches' maps."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kcotton.utils.parallel import limit_blas_threads
from kcotton.xai import formulas
from kcotton.xai.detail import compute_detail_cam
from kcotton.xai.explainer import Activations, open_explainer
from kcotton.xai.normalization import combine_cams


@dataclass(frozen=True)
class Heatmap:
    """Each branch's raw CAM at its own resolution, with its weight in the sum."""

    maps: dict[str, np.ndarray]
    weights: dict[str, float]

    def render(self, width: int, height: int) -> np.ndarray:
        """Return the combined map, `[height, width]` from 0 to 1, or zeros if it is constant."""
        weights = [self.weights[branch] for branch in self.maps]
        return combine_cams(self.maps.values(), weights, width, height)

    def select_branch(self, branch: str) -> "Heatmap":
        return Heatmap({branch: self.maps[branch]}, {branch: 1.0})


def compute_heatmap(method: str, activations: Activations) -> Heatmap:
    """Return the heatmap of `method` for `activations`, with a CAM for each selected branch."""
    explainer, selected_branch = activations.explainer, activations.settings.branch
    branches = [selected_branch] if selected_branch else explainer.branch_names
    # A soft vote's members have equal weights, which gives CottonLeafNet's mean Grad-CAM.
    is_uniform = selected_branch or explainer.is_voting_ensemble
    weights = dict.fromkeys(branches, 1.0) if is_uniform else activations.branch_shares
    with limit_blas_threads():
        maps = {branch: _compute_branch_cam(method, activations, branch) for branch in branches}
    return Heatmap(maps, weights)


def _compute_branch_cam(method: str, activations: Activations, branch: str) -> np.ndarray:
    feature_map = activations.get_feature_map(branch)
    match method:
        case "eigencam":
            return formulas.compute_eigencam(feature_map)
        case "ablationcam":
            return formulas.compute_ablationcam(feature_map, *activations.ablate_channels(branch))
        case "scorecam":
            channel_count = activations.settings.scorecam_channels
            return formulas.compute_scorecam(
                feature_map,
                activations.pixels,
                activations.predict_binary_logits,
                class_index=1,
                max_channels=None if channel_count == "all" else channel_count,
            )
        case "detail":
            return compute_detail_cam(activations, branch)
        case "centre":  # A control: a central Gaussian that ignores the image.
            profile = np.exp(-2 * np.linspace(-1, 1, 63) ** 2)
            return np.outer(profile, profile)
        case "random":  # A control: noise at a typical CAM's resolution, seeded by the image.
            return np.random.default_rng(zlib.crc32(activations.pixels.tobytes())).random((14, 14))
        case _:
            return formulas.GRADIENT_FORMULAS[method](feature_map, activations.gradients[branch])


def explain_pixels(
    model: Path, pixels: np.ndarray, method: str, target: str | None, size: tuple[int, int]
) -> np.ndarray:
    """Return the heatmap of `pixels` for the `.keras` file `model`. `size` is (width, height)."""
    explainer = open_explainer(model)
    activations = explainer.compute_activations(pixels, explainer.get_class_index(target))
    return compute_heatmap(method, activations).render(*size)


def compute_concentration(heatmap: np.ndarray) -> float | None:
    """Return the smallest fraction of pixels that holds half of the sum of `heatmap`."""
    cumulative = np.sort(heatmap, axis=None)[::-1].cumsum(dtype="float64")
    if not cumulative[-1]:
        return None
    return float(np.searchsorted(cumulative, cumulative[-1] / 2) + 1) / heatmap.size
