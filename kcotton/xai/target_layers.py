"""Selects the layers whose outputs a CAM is computed from, and their spatial grids."""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches

import keras
import numpy as np
from keras import ops

from kcotton.backbones.branch import MAP, POOLED
from kcotton.utils.errors import KcottonError
from kcotton.xai.hooked_classifier import HookedClassifier
from kcotton.xai.hooks import PRE_ACTIVATION

type Grid = tuple[int, int]

# The most class, distillation and register tokens that may precede the patch tokens.
_MAX_PREFIX_TOKENS = 16
_LISTED_LAYER_COUNT = 10


def select_target_layers(classifier: HookedClassifier, layer_name: str | None) -> dict[str, Grid]:
    """Return the grid by path, for `layer_name` or else for each backbone's default layer."""
    grids = _find_grids(classifier)
    if not grids:
        raise KcottonError("`model` has no layer that outputs a feature map or patch tokens.")
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((1, classifier.class_count), "float32")
    gradients = classifier.compute_gradients(classifier.sample, grids, weights)
    # After a transformer's last attention layer, only the class token may affect the output.
    candidates = [path for path in grids if reshape_to_grid(gradients[path], grids[path]).any()]
    if layer_name is None:
        paths = _select_default_paths(classifier, candidates)
    else:
        paths = _resolve_layer_name(classifier, layer_name, grids, candidates)
    # A saturated or dead network has no gradient at all; gradient methods then give empty maps.
    return {path: grids[path] for path in paths or list(grids)[-1:]}


def reshape_to_grid(outputs: np.ndarray, grid: Grid) -> np.ndarray:
    """Reshape `outputs` to `[N, rows, columns, channels]`, and drop any prefix tokens."""
    tokens = outputs.reshape(len(outputs), -1, outputs.shape[-1])
    return tokens[:, -grid[0] * grid[1] :].reshape(len(outputs), *grid, -1)


def _find_grids(classifier: HookedClassifier) -> dict[str, Grid]:
    """Return the grid of every layer call that outputs a feature map or patch tokens, by path."""
    height, width = classifier.sample.shape[1:3]
    # Used if patches are extracted by reshaping, so that no layer outputs their grid.
    patch_grids = [(height // size, width // size) for size in range(1, min(height, width) + 1)]
    grids: dict[str, Grid] = {}
    for path, (_, _, output) in classifier.calls.items():
        if not ops.is_tensor(output) or len(output.shape) not in (3, 4) or output.shape[0] != 1:
            continue
        if path.endswith(PRE_ACTIVATION) or not keras.backend.is_float_dtype(output.dtype):
            continue
        if _is_inside_attention(classifier, path):
            continue
        if len(output.shape) == 4:
            grid: Grid | None = (output.shape[1], output.shape[2])
        else:
            earlier_grids = list(reversed(grids.values()))
            token_count = output.shape[1]
            grid = _match_grid(token_count, earlier_grids) or _match_grid(token_count, patch_grids)
        if grid and grid != (1, 1):
            grids[path] = grid
    return grids


def _match_grid(token_count: int, grids: Sequence[Grid]) -> Grid | None:
    """Return the grid in `grids` that leaves the fewest of `token_count` as prefix tokens."""
    matches = [grid for grid in grids if 0 <= token_count - grid[0] * grid[1] <= _MAX_PREFIX_TOKENS]
    return max(matches, key=lambda grid: grid[0] * grid[1], default=None)


def _is_inside_attention(classifier: HookedClassifier, path: str) -> bool:
    """Return whether `path` is inside an attention layer, whose rank-4 tensors are not spatial."""
    parent = classifier.calls.get(path.rpartition("/")[0])
    if not parent or isinstance(parent.layer, keras.Model):
        return False
    return "Attention" in type(parent.layer).__name__


def _select_default_paths(classifier: HookedClassifier, candidates: Sequence[str]) -> list[str]:
    """Return the last path in `candidates` for each parallel branch of the model."""
    # kcotton's backbones declare their feature map.
    if declared_paths := [
        path
        for path in candidates
        if path.endswith(f"/{MAP}") and path.removesuffix(MAP) + POOLED in classifier.calls
    ]:
        return declared_paths
    # A transformer's query, key and value projections would count as three branches.
    projection_types = keras.layers.Dense | keras.layers.EinsumDense | keras.layers.Softmax
    remaining_paths = [
        path
        for path in candidates
        if not isinstance(classifier.calls[path].layer, projection_types)
    ] or list(candidates)
    selected_paths, rng = [], np.random.default_rng(0)
    while remaining_paths:
        selected_paths.append(remaining_paths.pop())
        if remaining_paths:
            # Discard the layers that the selected one is computed from.
            shape = tuple(classifier.calls[selected_paths[-1]].output.shape)
            weights = rng.standard_normal(shape, "float32")
            gradients = classifier.compute_gradients(
                classifier.sample, remaining_paths, weights, source_path=selected_paths[-1]
            )
            remaining_paths = [path for path in remaining_paths if not gradients[path].any()]
    return selected_paths


def _resolve_layer_name(
    classifier: HookedClassifier, layer_name: str, grids: Collection[str], candidates: list[str]
) -> list[str]:
    """Return the paths that match `layer_name`. A nested model resolves to its default layer."""
    # A layer that is called several times resolves to its last call.
    matches = {
        _strip_call_index(path): path
        for path in classifier.calls
        if f"/{_strip_call_index(path)}".endswith(f"/{layer_name}")
    }
    candidate_names = list(dict.fromkeys(map(_strip_call_index, candidates or grids)))
    hint = f"The last candidate layers are: {', '.join(candidate_names[-_LISTED_LAYER_COUNT:])}."
    received = f"Received: layer_name={layer_name!r}."
    if not matches:
        close_matches = get_close_matches(
            layer_name, [name.rpartition("/")[2] for name in candidate_names], n=1
        )
        suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        raise KcottonError(f"`model` has no layer of that name. {received}{suggestion} {hint}")
    if len(matches) > 1 and layer_name not in matches:
        raise KcottonError(
            f"`layer_name` matches {len(matches)} layers. {received} "
            f"Pass a full path, such as: {', '.join(list(matches)[-_LISTED_LAYER_COUNT:])}."
        )
    path = matches.get(layer_name) or next(iter(matches.values()))
    if path in candidates or (path in grids and not candidates):
        return [path]
    is_model = isinstance(classifier.calls[path].layer, keras.Model)
    if is_model and (nested_paths := [name for name in candidates if name.startswith(f"{path}/")]):
        return _select_default_paths(classifier, nested_paths)
    if path in grids:
        raise KcottonError(
            "The spatial positions of `layer_name` do not affect the model's output, so its "
            f"heatmap would be empty. {received} {hint}"
        )
    raise KcottonError(
        "`layer_name` must output [N, rows, columns, channels] or [N, tokens, channels]. "
        f"{received} {hint}"
    )


def _strip_call_index(path: str) -> str:
    return re.sub(r":\d+(?=/|$)", "", path)
