"""Class activation maps for any Keras image classifier."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from kcotton.utils import backend
from kcotton.utils.errors import KcottonError
from kcotton.xai import formulas
from kcotton.xai.hooked_classifier import BATCH_SIZE, HookedClassifier, get_image_converter
from kcotton.xai.hooks import convert_to_float32
from kcotton.xai.normalization import combine_cams
from kcotton.xai.target_layers import Grid, reshape_to_grid, select_target_layers

CAM_METHODS = ("gradcam", "gradcam++", "scorecam", "layercam", "eigencam", "ablationcam")


def compute_cam(
    model: keras.Model,
    images: ArrayLike,
    method: str = "gradcam",
    layer_name: str | None = None,
    class_index: int | Sequence[int] | np.ndarray | None = None,
    *,
    scorecam_channels: int | None = None,
) -> np.ndarray:
    """Compute a class activation map (CAM) for each image.

    The logits are explained, so a final softmax or sigmoid is bypassed. `model` is left unchanged.

    Args:
        model: A Functional, Sequential or subclassed classifier with one image input, a keras-hub
            `ImageClassifier`, or a run's loaded `model.keras`.
        images: `[N, height, width, channels]`, as passed to `model.predict`. A single image needs
            no batch axis.
        method: `gradcam`, `gradcam++`, `scorecam`, `layercam`, `eigencam` or `ablationcam`.
        layer_name: The name of a layer at any depth, or its path, such as `"backbone/conv5"`. By
            default, the last feature map or token sequence whose spatial positions affect the
            output. With several backbones, their normalized maps are averaged.
        class_index: The class to explain, or one for each image. By default, each image's top
            class. A model with a single output unit has the classes 0 (negative) and 1 (positive).
        scorecam_channels: ScoreCAM needs one forward pass for each channel. This approximates it
            with that many clusters of channels.

    Returns:
        A float32 array `[N, height, width]` from 0 to 1. A map is all zeros if the method finds no
        positive evidence for the class.

    Raises:
        KcottonError: An argument is invalid. For `layer_name`, the message lists candidate layers.

    Example:
        >>> model = kcotton.create_model(["resnet18"], num_classes=4, image_size=224)
        >>> images = np.random.default_rng(0).uniform(0, 255, (2, 224, 224, 3))
        >>> kcotton.compute_cam(model, images, method="layercam", class_index=1).shape
        (2, 224, 224)
    """
    _validate_arguments(model, method, layer_name, scorecam_channels)
    batch = _validate_images(model, images)
    height, width = batch.shape[1:3]
    heatmaps = np.zeros((len(batch), height, width), "float32")
    if not len(batch):
        return heatmaps
    with backend.KERAS_LOCK:
        # A constant image may have no gradient, so layers are selected on the highest-variance one.
        sample_index = int(np.argmax([image.std() for image in batch]))
        classifier = HookedClassifier(model, _prepare_inputs(model, batch[[sample_index]]))
        class_indices = _validate_class_index(class_index, len(batch), classifier.class_count)
        grids = select_target_layers(classifier, layer_name)
        for start in range(0, len(batch), BATCH_SIZE):
            rows = slice(start, start + BATCH_SIZE)
            layer_cams = _compute_layer_cams(
                classifier,
                _prepare_inputs(model, batch[rows]),
                method,
                grids,
                None if class_indices is None else class_indices[rows],
                scorecam_channels,
            )
            heatmaps[rows] = [
                combine_cams(cams, [1.0] * len(cams), width, height) for cams in layer_cams
            ]
    return heatmaps


def _compute_layer_cams(
    classifier: HookedClassifier,
    images: np.ndarray,
    method: str,
    grids: dict[str, Grid],
    class_indices: np.ndarray | None,
    scorecam_channels: int | None,
) -> list[list[np.ndarray]]:
    """Return the unnormalized CAM of each of `images` at each target layer in `grids`."""
    logits, outputs = classifier.record_outputs(images, grids)
    targets = logits.argmax(axis=1) if class_indices is None else class_indices
    feature_maps = {
        path: reshape_to_grid(convert_to_float32(outputs[path]), grids[path]) for path in grids
    }
    gradients = {}
    if method in formulas.GRADIENT_FORMULAS:
        one_hot = (np.arange(classifier.class_count) == targets[:, None]).astype("float32")
        gradients = classifier.compute_gradients(images, grids, one_hot)

    def compute_layer_cam(index: int, path: str) -> np.ndarray:
        feature_map, image, target = feature_maps[path][index], images[index], int(targets[index])
        if method in formulas.GRADIENT_FORMULAS:
            gradient = reshape_to_grid(gradients[path], grids[path])[index]
            return formulas.GRADIENT_FORMULAS[method](feature_map, gradient)
        if method == "eigencam":
            return formulas.compute_eigencam(feature_map)
        if method == "ablationcam":
            ablated_logits = classifier.predict_ablated_logits(image, path)[:, target]
            return formulas.compute_ablationcam(feature_map, logits[index, target], ablated_logits)

        def predict_logits(masked_images: np.ndarray) -> np.ndarray:
            masked_logits = classifier.predict_logits(masked_images)
            if not classifier.is_sigmoid:
                return masked_logits
            # ScoreCAM applies a softmax, and sigmoid(y) = softmax([0, y])[1].
            return np.stack([np.zeros_like(masked_logits[:, 0]), masked_logits[:, target]], axis=1)

        column = 1 if classifier.is_sigmoid else target
        return formulas.compute_scorecam(
            feature_map, image, predict_logits, column, scorecam_channels
        )

    return [[compute_layer_cam(index, path) for path in grids] for index in range(len(images))]


def _prepare_inputs(model: keras.Model, images: np.ndarray) -> np.ndarray:
    """Return `images` as float32, resized if `model` is a keras-hub task, which would crop them."""
    images = images.astype("float32")
    size = getattr(get_image_converter(model), "image_size", None)
    if size and tuple(size) != images.shape[1:3]:
        return convert_to_float32(ops.image.resize(images, size))
    return images


def _validate_arguments(
    model: object, method: object, layer_name: object, scorecam_channels: object
) -> None:
    if not isinstance(model, keras.Model):
        raise KcottonError(
            "`model` must be a keras.Model; load a file with keras.saving.load_model. "
            f"Received: model of type {type(model).__name__}"
        )
    if not model.built:
        raise KcottonError("`model` is not built. Call it on a batch of images first.")
    if method not in CAM_METHODS:
        raise KcottonError(
            f"`method` must be one of {', '.join(CAM_METHODS)}. Received: method={method!r}"
        )
    if not isinstance(layer_name, str | None):
        raise KcottonError(
            f"`layer_name` must be a string or None. Received: layer_name={layer_name!r}"
        )
    is_valid_count = isinstance(scorecam_channels, int | np.integer) and scorecam_channels >= 2
    if scorecam_channels is not None and not is_valid_count:
        raise KcottonError(
            "`scorecam_channels` must be None or an integer of at least 2. "
            f"Received: scorecam_channels={scorecam_channels!r}"
        )


def _validate_images(model: keras.Model, images: ArrayLike) -> np.ndarray:
    """Return `images` as `[N, height, width, channels]`, checked against the model's input."""
    try:
        batch = convert_to_float32(images) if ops.is_tensor(images) else np.asarray(images)
    except ValueError as error:
        raise KcottonError("All of `images` must have the same shape.") from error
    if batch.dtype.kind not in "buif" or not np.isfinite(batch).all():
        raise KcottonError(
            f"`images` must be an array of finite pixel values. Received: dtype={batch.dtype}"
        )
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1:
        raise KcottonError(f"`model` must have one image input. Received: {len(inputs)} inputs")
    expected_shape = tuple(inputs[0].shape[1:]) if inputs else (None, None, None)
    if len(expected_shape) != 3:
        raise KcottonError(
            "`model` must take [N, height, width, channels]. "
            f"Received: input shape {(None, *expected_shape)}"
        )
    if getattr(get_image_converter(model), "image_size", None):
        expected_shape = (None, None, expected_shape[2])
    received_shape = batch.shape
    if batch.ndim == 2 or (batch.ndim == 3 and expected_shape[2] == 1 and batch.shape[2] != 1):
        batch = batch[..., None]
    if batch.ndim == 3:
        batch = batch[None]
    if batch.ndim != 4 or any(
        size not in (None, actual)
        for size, actual in zip(expected_shape, batch.shape[1:], strict=True)
    ):
        raise KcottonError(
            f"`images` must have the model's input shape {(None, *expected_shape)}. "
            f"Received: images.shape={received_shape}"
        )
    return batch


def _validate_class_index(
    class_index: ArrayLike | None, image_count: int, class_count: int
) -> np.ndarray | None:
    """Return one class index for each image, or None for the top classes."""
    if class_index is None:
        return None
    indices = np.asarray(
        ops.convert_to_numpy(class_index) if ops.is_tensor(class_index) else class_index
    )
    if indices.dtype.kind not in "iu" or indices.shape not in ((), (image_count,)):
        raise KcottonError(
            f"`class_index` must be None, an integer, or {image_count} integers, one for each of "
            f"`images`. Received: class_index={class_index!r:.200}"
        )
    if indices.min() < 0 or indices.max() >= class_count:
        raise KcottonError(
            f"`class_index` must be from 0 to {class_count - 1}. "
            f"Received: class_index={class_index!r:.200}"
        )
    return np.broadcast_to(indices, image_count)
