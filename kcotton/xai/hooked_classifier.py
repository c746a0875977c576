"""Reads logits, layer outputs, gradients and ablations from any Keras image classifier."""

import itertools
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from scipy.special import expit, log_softmax, softmax

from kcotton.layers.core import Tensor, flatten_layers
from kcotton.layers.fusion import AverageFusion
from kcotton.models.classifier import DECISION, DETECTORS_LAYER, Classifier, run_branches
from kcotton.models.head import apply_head, create_member_model
from kcotton.utils import backend
from kcotton.utils.errors import KcottonError
from kcotton.xai.hooks import Hook, LayerThunk, compute_gradients, convert_to_float32, register_hook
from kcotton.xai.targets import create_target_matrix

BATCH_SIZE = 8
# AblationCAM caches the layer outputs that an ablation leaves unchanged: at most 512 MB of them.
_MAX_CACHED_VALUES = 2**27
_MAX_ABLATION_BATCH_SIZE = 32
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": lambda logits: softmax(logits, axis=1),
    "log_softmax": lambda logits: log_softmax(logits, axis=1),
    "sigmoid": expit,
}
# Cached by head, since each new member model adds graph nodes that the head's layers retain.
_member_models = weakref.WeakKeyDictionary[keras.Model, keras.Model | None]()


class LayerCall(NamedTuple):
    layer: keras.Layer
    arguments: tuple[Any, ...]
    output: Any


class HookedClassifier:
    """Runs a classifier eagerly, with its final softmax or sigmoid bypassed.

    Args:
        model: The classifier. It is unchanged after each method returns.
        sample: A batch of one image, used to trace the model's layers and to locate its logits.
    """

    def __init__(self, model: keras.Model, sample: np.ndarray) -> None:
        self._model, self.sample = model, sample
        self._forward = _create_forward_function(model)
        has_run_sigmoids = (
            _is_run_model(model) and Classifier(model).task.schema.kind != "single_label"
        )
        self.calls: dict[str, LayerCall] = {}
        """Every layer call on `sample` by path, in order of completion."""

        def record_call(path: str, layer: keras.Layer, compute_output: LayerThunk) -> Any:
            self.calls[path] = LayerCall(layer, compute_output.args, compute_output())
            return self.calls[path].output

        with backend.disable_gradients(), register_hook(model, record_call):
            output = convert_to_float32(self._forward(sample))
        if not np.isfinite(output).all():
            raise KcottonError("`model` outputs NaN or infinity for `images`.")
        self._logit_paths, self._activation = _find_logits(self.calls, output)
        self._is_binary = output.shape[1] == 1
        self.is_sigmoid = self._is_binary or self._activation == "sigmoid" or has_run_sigmoids
        self.class_count = max(2, output.shape[1])

    def predict_logits(self, images: np.ndarray, hook: Hook | None = None) -> np.ndarray:
        """Return the logits, `[N, class_count]`. With a `hook`, `images` is run as one batch."""
        batch_size = len(images) if hook else BATCH_SIZE
        batches = np.split(images, range(batch_size, len(images), batch_size))
        with backend.disable_gradients():
            return np.concatenate(
                [convert_to_float32(self._run_forward_pass(x, hook)) for x in batches]
            )

    def record_outputs(
        self, images: np.ndarray, paths: Collection[str], hook: Hook | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the logits of `images`, and the output tensors of the layer calls at `paths`."""
        outputs = {}

        def record_output(path: str, layer: keras.Layer, compute_output: LayerThunk) -> Any:
            output = hook(path, layer, compute_output) if hook else compute_output()
            if path in paths:
                outputs[path] = output
            return output

        return self.predict_logits(images, record_output), outputs

    def compute_gradients(
        self,
        images: np.ndarray,
        paths: Collection[str],
        weights: np.ndarray,
        source_path: str | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the gradient of `sum(weights * logits)` for the output at each of `paths`.

        With `source_path`, that layer's output is differentiated in place of the logits.
        """

        def compute_score(offsets: Mapping[str, Tensor]) -> Tensor:
            sources = []

            def add_offset(path: str, _: keras.Layer, compute_output: LayerThunk) -> Any:
                output = compute_output()
                if path in offsets:
                    output = ops.add(output, ops.cast(offsets[path], output.dtype))
                if path == source_path:
                    sources.append(ops.cast(output, "float32"))
                return output

            logits = self._run_forward_pass(images, add_offset)
            return ops.sum(ops.multiply(sources[0] if source_path else logits, weights))

        shapes = {path: (len(images), *self.calls[path].output.shape[1:]) for path in paths}
        return compute_gradients(compute_score, shapes)

    def predict_ablated_logits(self, image: np.ndarray, target_path: str) -> np.ndarray:
        """Return `[channels, class_count]` logits, with each channel at `target_path` set to 0.

        Only the layers that depend on `target_path` run for each channel.
        """
        cached_paths = self._find_independent_paths(image, target_path) | {target_path}
        tensors = keras.tree.flatten([self.calls[path].output for path in cached_paths])
        value_count = sum(int(np.prod(tuple(tensor.shape))) for tensor in tensors)
        channel_count = self.calls[target_path].output.shape[-1]
        batch_size = min(_MAX_CACHED_VALUES // value_count, _MAX_ABLATION_BATCH_SIZE, channel_count)
        images = np.repeat(image[None], max(1, batch_size), axis=0)
        _, cache = self.record_outputs(images, cached_paths)
        target = cache[target_path]

        def replay_output(path: str, _: keras.Layer, compute_output: LayerThunk) -> Any:
            return cache[path] if path in cache else compute_output()

        logits = []
        for start in range(0, channel_count, len(images)):
            channel_mask = (
                np.arange(channel_count) != np.arange(start, start + len(images))[:, None]
            )
            channel_mask = channel_mask.reshape(
                len(images), *[1] * (len(target.shape) - 2), channel_count
            )
            cache[target_path] = ops.multiply(target, ops.cast(channel_mask, target.dtype))
            logits.append(self.predict_logits(images, replay_output))
        return np.concatenate(logits)[:channel_count]

    def _find_independent_paths(self, image: np.ndarray, target_path: str) -> set[str]:
        """Return the outermost paths whose outputs are unchanged if `target_path` outputs NaN."""

        def inject_nan(path: str, _: keras.Layer, compute_output: LayerThunk) -> Any:
            return compute_output() * np.nan if path == target_path else compute_output()

        _, original = self.record_outputs(image[None], self.calls)
        _, corrupted = self.record_outputs(image[None], self.calls, inject_nan)
        required_paths = [target_path, *self._logit_paths]
        independent = {
            path
            for path in original
            if _are_tensors_equal(original[path], corrupted[path])
            and not any(required.startswith(f"{path}/") for required in required_paths)
        }
        skipped_parents = independent | {target_path}
        return {path for path in independent if path.rpartition("/")[0] not in skipped_parents}

    def _run_forward_pass(self, images: np.ndarray, hook: Hook | None) -> Tensor:
        """Return the float32 logits of `images`."""
        member_logits = []

        def collect_logits(path: str, layer: keras.Layer, compute_output: LayerThunk) -> Any:
            output = hook(path, layer, compute_output) if hook else compute_output()
            if path in self._logit_paths:
                member_logits.append(ops.reshape(ops.cast(output, "float32"), (len(images), -1)))
            return output

        with register_hook(self._model, collect_logits):
            logits = ops.cast(self._forward(images), "float32")
        if member_logits:
            logits = sum(member_logits) / len(member_logits)
        elif self._activation == "softmax":
            # Log-probabilities equal the logits up to a constant, which centering removes.
            logits = ops.log(logits + 1e-30)
            logits = logits - ops.mean(logits, axis=1, keepdims=True)
        return ops.concatenate([-logits, logits], axis=1) if self._is_binary else logits


def _is_run_model(model: keras.Model) -> bool:
    return {"head", DETECTORS_LAYER, DECISION} <= {layer.name for layer in model.layers}


def _create_forward_function(model: keras.Model) -> Callable[[np.ndarray], Tensor]:
    """Return a function from a batch of images to the `[N, classes]` output of `model`."""
    if _is_run_model(model):
        # A run's model.keras ends in an abstention rule that sets its probabilities to 0.
        classifier = Classifier(model)
        if classifier.head not in _member_models:
            _member_models[classifier.head] = create_member_model(classifier.head)
        member_model = _member_models[classifier.head]

        def run_saved_model(images: np.ndarray) -> Tensor:
            taps = run_branches(classifier.branches, ops.convert_to_tensor(images))
            if member_model is not None:
                logits = ops.mean(apply_head(member_model, taps), axis=1)
            else:
                logits = apply_head(classifier.head, taps)
            # The grade is a target only if there are no classes, which `class_index` refers to.
            matrix = create_target_matrix(classifier.task)[:, : len(classifier.classes) or 1]
            return ops.matmul(logits, matrix)

        return run_saved_model

    if any(getattr(x, "data_format", None) == "channels_first" for x in flatten_layers(model)):
        raise KcottonError('`model` must use data_format="channels_last".')
    # A keras-hub task applies its preprocessor in `predict`, but not in `call`.
    converter = get_image_converter(model)

    def run_model(images: np.ndarray) -> Tensor:
        inputs = ops.convert_to_tensor(converter(images) if converter else images)
        if isinstance(model, keras.Function):
            inputs = keras.tree.pack_sequence_as(model.input, [inputs])
        outputs = keras.tree.flatten(model(inputs, training=False))
        scores = [output for output in outputs if len(output.shape) == 2]
        if len(scores) != 1:
            raise KcottonError(
                "`model` must have exactly one output of shape [N, classes]. "
                f"Received: output shapes {[tuple(output.shape) for output in outputs]}"
            )
        return scores[0]

    return run_model


def get_image_converter(model: keras.Model) -> keras.Layer | None:
    """Return the resizing and normalization layer of a keras-hub task `model`, or None."""
    return getattr(getattr(model, "preprocessor", None), "image_converter", None)


def _find_logits(
    calls: Mapping[str, LayerCall], output: np.ndarray
) -> tuple[list[str], str | None]:
    """Return the paths whose mean output is the logits, and the final activation's name.

    Values are compared instead of layer types, so that a softmax is also found inside a `Lambda`
    or a subclass's `call`. There is no path if the model outputs logits, or if no layer does.
    """
    values = {
        path: convert_to_float32(call.output).reshape(output.shape)
        for path, call in calls.items()
        if ops.is_tensor(call.output) and np.prod(tuple(call.output.shape)) == output.size
    }

    def is_close(first: np.ndarray, second: np.ndarray) -> bool:
        return np.allclose(first, second, rtol=0.02, atol=1e-6)  # bfloat16 has 8 significant bits

    def is_activation_of(logits: np.ndarray, name: str, result: np.ndarray) -> bool:
        return is_close(_ACTIVATIONS[name](logits), result) and bool((logits != result).any())

    def is_average_of(paths: list[str], probabilities: np.ndarray) -> bool:
        members = [softmax(values[path], axis=1) for path in paths]
        return len(paths) > 1 and is_close(np.mean(members, axis=0), probabilities)

    # An average of probabilities has no logits, so the mean of its members' logits is explained.
    softmax_inputs = [
        path
        for path, logits in values.items()
        if output.size > 1 and any(is_activation_of(logits, "softmax", x) for x in values.values())
    ]
    if is_average_of(softmax_inputs, output):
        return softmax_inputs, "softmax"
    # `AverageFusion` outputs the logarithm of such an average.
    for fusion in (calls[path] for path in values if isinstance(calls[path].layer, AverageFusion)):
        paths_by_value = {value.tobytes(): path for path, value in values.items()}
        keys = [convert_to_float32(x).tobytes() for x in keras.tree.flatten(fusion.arguments)]
        member_paths = [paths_by_value[key] for key in keys if key in paths_by_value]
        if output.max() < 1e-3 and is_average_of(member_paths, np.exp(output)):
            return member_paths, "log_softmax"
    for path, name in itertools.product(reversed(values), _ACTIVATIONS):
        if is_activation_of(values[path], name, output):
            return [path], name
    if output.size > 1 and output.min() >= 0 and is_close(output.sum(), np.ones(1)):
        return softmax_inputs, "softmax"
    return [], None


def _are_tensors_equal(first: Any, second: Any) -> bool:
    """Return whether the structures `first` and `second` hold only tensors, with equal values."""
    pairs = zip(keras.tree.flatten(first), keras.tree.flatten(second), strict=True)
    return all(ops.is_tensor(x) and bool(ops.all(ops.equal(x, y))) for x, y in pairs)
