"""The `detail` method: localizes lesions from three layers that are finer than the last cam.

At each layer, the evidence is (A - spatial mean of A) * d(y - mean logit)/dA, summed over channels.
The mean logit is subtracted only for a class that shares a softmax with others.
The result is the geometric mean over the layers. The method is kcotton's, and extends LayerCAM.
"""

from collections.abc import Callable

import cv2
import keras
import numpy as np
import tensorflow as tf

from kcotton.backbones.branch import (
    MAP,
    get_block_at_depth,
    list_blocks,
    list_finer_blocks,
    list_output_taps,
    slice_branch,
)
from kcotton.layers.core import Tensor
from kcotton.models.head import Tap
from kcotton.models.runner import should_jit_compile
from kcotton.xai.explainer import Activations, Explainer

# At 1, negative evidence cancels much of a lesion. At 0, every class gets a similar map.
_NEGATIVE_WEIGHT = 0.5
# Tuned, like `_NEGATIVE_WEIGHT`, on the training and validation leaves of the coffee set.
_DEPTHS = (0.25, 0.42, 0.58)


def compute_detail_cam(activations: Activations, branch: str) -> np.ndarray:
    """Return the `detail` CAM of `branch`, at the size of the model's input."""
    explainer, image_size = activations.explainer, len(activations.pixels)
    if branch not in explainer.detail_functions:
        explainer.detail_functions[branch] = _compile_evidence_function(explainer, branch)
    photo = activations.pixels[None].astype("float32")
    maps = explainer.detail_functions[branch](
        photo, activations.contrast, [activations.taps[tap] for tap in explainer.head_taps]
    )
    resized = [cv2.resize(np.maximum(cam.numpy(), 0), (image_size, image_size)) for cam in maps]
    return np.prod(np.power(resized, 1 / len(resized)), axis=0)


def _select_inner_taps(branch: keras.Model) -> list[str]:
    """Return a CNN's last block at each of 3 finer scales, or 3 middle blocks of a transformer."""
    shapes = {name: branch.get_layer(name).output.shape for name in list_blocks(branch)}
    if token_blocks := [name for name, shape in shapes.items() if len(shape) == 3]:
        return list(dict.fromkeys(get_block_at_depth(token_blocks, depth) for depth in _DEPTHS))
    return list_finer_blocks(branch) or [MAP]


def _compile_evidence_function(
    explainer: Explainer, branch_name: str
) -> Callable[..., list[Tensor]]:
    branch = explainer.classifier.branches[explainer.branch_names.index(branch_name)]
    inner_taps, grid_size = _select_inner_taps(branch), branch.get_layer(MAP).output.shape[1]
    sliced_branch = slice_branch(branch, [*inner_taps, *list_output_taps(branch)])

    def reshape_to_grid(x: Tensor) -> Tensor:
        return (
            x[0]
            if len(x.shape) == 4
            else tf.reshape(x[0, -(grid_size**2) :], (grid_size, grid_size, -1))
        )

    def compute_evidence(
        photo: Tensor, contrast: Tensor, head_inputs: list[Tensor]
    ) -> list[Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(photo)
            values = sliced_branch(photo)
            taps = dict(zip(explainer.head_taps, head_inputs, strict=True))
            for tap, value in zip(list_output_taps(branch), values[len(inner_taps) :], strict=True):
                taps[Tap(branch_name, tap)] = value
            score = tf.reduce_sum(explainer.compute_head_logits(taps) * contrast)
        evidence_maps, layer_outputs = [], values[: len(inner_taps)]
        for layer_output, gradient in zip(
            layer_outputs, tape.gradient(score, layer_outputs), strict=True
        ):
            grid = reshape_to_grid(layer_output)
            evidence = reshape_to_grid(gradient) * (grid - tf.reduce_mean(grid, (0, 1)))
            evidence_maps.append(
                tf.reduce_sum(tf.maximum(evidence, _NEGATIVE_WEIGHT * evidence), -1)
            )
        return evidence_maps

    return tf.function(compute_evidence, jit_compile=should_jit_compile(branch), autograph=False)
