"""The six CAM formulas, on the NumPy arrays of one image.

`feature_map` is A, of shape `[rows, columns, channels]`. `gradient` is dy/dA for the logit y of the
explained class. Each function returns a non-negative `[rows, columns]` array that is not
normalized. Callers run the model, so these functions work on every Keras backend.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy.linalg import eigh
from sklearn.cluster import KMeans
from tf_keras_vis.gradcam import Gradcam
from tf_keras_vis.gradcam_plus_plus import GradcamPlusPlus
from tf_keras_vis.layercam import Layercam
from tf_keras_vis.scorecam import Scorecam

from kcotton.utils.warning_filters import suppress_warnings

type PredictLogits = Callable[[np.ndarray], np.ndarray]

# Makes tf-keras-vis use the given layer, and return a map that is neither resized nor normalized.
RAW_CAM_OPTIONS = {
    "seek_penultimate_conv_layer": False,
    "expand_cam": False,
    "normalize_cam": False,
}
# The number of masked images in memory at once: 29 MB at 224x224 pixels.
_SCORECAM_CHUNK_SIZE = 48


def compute_gradcam(feature_map: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return relu(sum_k mean(dy/dA_k) * A_k). Selvaraju et al. 2017, arXiv:1610.02391."""
    return _apply_gradient_method(Gradcam, feature_map, gradient)


def compute_gradcam_plus_plus(feature_map: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return relu(sum_k sum(alpha_k * relu(g_k)) * A_k).

    From Chattopadhay et al. 2018, arXiv:1710.11063.
    Here g = dy/dA and alpha = g^2 / (2 g^2 + g^3 sum(A_k)). tf-keras-vis also normalizes alpha to
    sum to 1 in each channel, as the authors' code does.
    """
    return _apply_gradient_method(GradcamPlusPlus, feature_map, gradient)


def compute_layercam(feature_map: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return relu(sum_k relu(dy/dA_k) * A_k). Jiang et al. 2021, doi:10.1109/TIP.2021.3089943."""
    return _apply_gradient_method(Layercam, feature_map, np.maximum(gradient, 0))


GRADIENT_FORMULAS = {
    "gradcam": compute_gradcam,
    "gradcam++": compute_gradcam_plus_plus,
    "layercam": compute_layercam,
}


def compute_eigencam(feature_map: np.ndarray) -> np.ndarray:
    """Return relu(first principal component of A). Muhammad and Yeasin 2020, arXiv:2008.00299.

    The result does not depend on the class.
    """
    positions = feature_map.reshape(-1, feature_map.shape[-1])
    centered = positions - positions.mean(0)
    # Decompose the smaller of the Gram matrix and the covariance matrix.
    use_gram = len(centered) <= centered.shape[1]
    matrix = centered @ centered.T if use_gram else centered.T @ centered
    eigenvalues, eigenvectors = eigh(matrix, subset_by_index=[len(matrix) - 1] * 2)
    component = (
        eigenvectors[:, 0] * np.sqrt(max(eigenvalues[0], 0))
        if use_gram
        else centered @ eigenvectors[:, 0]
    )
    # An eigenvector's sign is arbitrary. Choose the one that correlates with the activation norm.
    sign = 1 if component @ np.linalg.norm(positions, axis=1) >= 0 else -1
    return np.maximum(sign * component, 0).reshape(feature_map.shape[:2])


def compute_ablationcam(
    feature_map: np.ndarray, logit: float, ablated_logits: np.ndarray
) -> np.ndarray:
    """Return relu(sum_k (y - y_k) * A_k).

    From Desai and Ramaswamy 2020, doi:10.1109/WACV45572.2020.9093360.
    `ablated_logits[k]` is y_k, the logit with channel k set to 0. The paper also divides by y,
    which only rescales the map, or inverts it when y is negative.
    """
    return np.maximum(feature_map @ (logit - ablated_logits), 0)


def compute_scorecam(
    feature_map: np.ndarray,
    image: np.ndarray,
    predict_logits: PredictLogits,
    class_index: int,
    max_channels: int | None = None,
) -> np.ndarray:
    """Return relu(sum_k p(image * mask_k) * A_k). Wang et al. 2020, arXiv:1910.01279.

    mask_k is A_k, resized to the image and scaled to 0..1, and p is the softmax probability of
    `class_index`. Each channel costs one forward pass; `max_channels` clusters them first.
    """
    if max_channels and max_channels < feature_map.shape[-1]:
        feature_map = cluster_channels(feature_map, max_channels)
    # The map is a sum over channels, so chunks give the same result in bounded memory.
    boundaries = range(_SCORECAM_CHUNK_SIZE, feature_map.shape[-1], _SCORECAM_CHUNK_SIZE)
    cam = np.zeros(feature_map.shape[:2], "float32")
    for channels in np.split(feature_map, boundaries, axis=-1):
        adapter = _ScorecamAdapter(image.shape, channels, predict_logits)
        cam += np.asarray(
            Scorecam(adapter)(
                lambda probabilities: probabilities[:, class_index],
                image[None].astype("float32"),
                activation_modifier=None,
                **RAW_CAM_OPTIONS,
            )
        )[0]
    return np.maximum(cam, 0)


def cluster_channels(feature_map: np.ndarray, cluster_count: int) -> np.ndarray:
    """Sum the channels that give similar masks, so that one forward pass scores each cluster."""
    channels = feature_map.reshape(-1, feature_map.shape[-1]).T
    ranges = np.ptp(channels, axis=1) + 1e-9
    masks = (channels - channels.min(1, keepdims=True)) / ranges[:, None]
    kmeans = KMeans(cluster_count, n_init=1, random_state=0)
    with suppress_warnings():
        clusters = kmeans.fit_predict(masks, sample_weight=ranges)
    return feature_map @ np.eye(cluster_count, dtype="float32")[clusters]


def _apply_gradient_method(
    method: Any, feature_map: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """Run a tf-keras-vis method on a precomputed gradient, passed through `gradient_modifier`."""
    cam = method(_get_identity_model())(
        # A score of 0 keeps Grad-CAM++'s exp(score), which only rescales the map, from overflowing.
        lambda _: tf.zeros(1),
        feature_map[None],
        gradient_modifier=lambda _: tf.constant(gradient[None]),
        unconnected_gradients=tf.UnconnectedGradients.ZERO,
        **RAW_CAM_OPTIONS,
    )
    return np.asarray(cam)[0]


@functools.cache
def _get_identity_model() -> keras.Model:
    """Return an identity model that outputs a `tf.Tensor` on every backend, for tf-keras-vis."""
    inputs = keras.Input((None, None, None), dtype="float32")
    convert = keras.layers.Lambda(
        lambda x: tf.constant(keras.ops.convert_to_numpy(x)), inputs.shape[1:], dtype="float32"
    )
    return keras.Model(inputs, convert(inputs))


class _ScorecamAdapter(keras.Model):
    """The interface that `Scorecam` needs: a layer that outputs the feature map, and `predict`.

    `Scorecam` cannot take the classifier itself, since it reads neither nested layers nor tokens.
    """

    def __init__(
        self, image_shape: tuple[int, ...], feature_map: np.ndarray, predict_logits: PredictLogits
    ) -> None:
        inputs = keras.Input(image_shape, dtype="float32")
        constant = keras.layers.Lambda(
            lambda _: tf.constant(feature_map[None]), feature_map.shape, dtype="float32"
        )
        super().__init__(inputs, constant(inputs))
        self._predict_logits = predict_logits

    def predict(self, inputs: list[np.ndarray], batch_size: int) -> np.ndarray:
        logits = self._predict_logits(inputs[0])
        # The lower bound keeps a saturated model's probabilities from all underflowing to 0.
        return np.maximum(logits, logits.max(1, keepdims=True) - 30)
