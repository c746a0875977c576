"""Writes SavedModel and TFLite files. Runs with Keras on TensorFlow, in a subprocess."""

import contextlib
import functools
import io
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from kcotton.backbones.branch import MAP, POOLED
from kcotton.datasets.dataset import Photo
from kcotton.exporting import metadata
from kcotton.exporting.quantize import quantize_transformer
from kcotton.exporting.records import HEATMAP_TFLITE, SAVED_MODEL, Converted, list_file_names
from kcotton.features.image_cache import ImageCache
from kcotton.inference.cached_model import compute_scores_and_embeddings
from kcotton.inference.named_outputs import join_outputs, list_score_outputs, split_scores
from kcotton.inference.predictor import KerasPredictor
from kcotton.layers.core import Tensor, flatten_layers
from kcotton.models.classifier import (
    Classifier,
    build_severity_outputs,
    get_vector_taps,
    run_branches,
)
from kcotton.models.head import Tap, apply_head, create_position_model, get_head_taps
from kcotton.recipe.catalog import NOT_SURE
from kcotton.recipe.schema import Export
from kcotton.tasks.scores import Scores
from kcotton.utils.environment import DEBUG
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import create_ascii_directory
from kcotton.utils.native_logs import suppress_native_logs
from kcotton.utils.usage import measure_median_ms

_SEVERITY_OUTPUTS = ["severity", "regions"]


def convert(
    model: Path,
    output_directory: Path,
    settings: Export,
    photos: np.ndarray,
    calibration: np.ndarray,
    names: Sequence[str] | None = None,
) -> Converted:
    """Write the files `names` (default: all that `settings` requests) to `output_directory`.

    `photos`, if any, are scored with Keras, and with the SavedModel if that is written.
    """
    names = names or list_file_names(settings)
    classifier = _load_classifier(model)
    keras_scores = score_with_keras(model, photos) if len(photos) else None
    try:
        with _suppress_output():
            if tflite_names := [name for name in names if name != SAVED_MODEL]:
                _write_tflite_files(
                    classifier, output_directory, tflite_names, settings.precision, calibration
                )
            if SAVED_MODEL not in names:
                return Converted(keras_scores)
            with create_ascii_directory() as temporary_directory:
                saved_model = Path(temporary_directory, SAVED_MODEL)
                _write_saved_model(classifier, saved_model)
                shutil.copytree(saved_model, output_directory / SAVED_MODEL)
                reloaded_model = tf.saved_model.load(str(saved_model))
            batches = photos.astype("float32")[:, None]
            scores = Scores.concatenate(
                [_decode_served(reloaded_model.serve(batch), classifier) for batch in batches]
            )
            return Converted(
                keras_scores, scores, measure_median_ms(lambda: reloaded_model.serve(batches[0]))
            )
    except (OSError, KcottonError):
        raise
    # The converter's own error type is not public.
    except Exception as error:
        raise KcottonError(
            f"The export failed; the trained model is safe. TensorFlow's error: {error!s:.400}"
        ) from None


def _decode_served(result: Any, classifier: Classifier) -> Scores:
    """Return the scores in `result`, the return value of a SavedModel's `serve`."""
    outputs = result if isinstance(result, dict) else {"scores": result}
    return join_outputs({name: outputs[name].numpy() for name in outputs}, classifier.task)


def score_with_keras(model: Path, photos: np.ndarray) -> Scores:
    """Return the Keras `model`'s scores for `photos`, the reference for exported files."""
    return _load_predictor(model).score(photos)


def score_cached_features(model: Path, photos: Sequence[Photo], images: ImageCache) -> Scores:
    """Return the Keras `model`'s scores for `photos`, from the features that training cached."""
    return compute_scores_and_embeddings(_load_classifier(model), photos, images)[0]


# One subprocess handles one export, so its calls share the loaded and compiled model.
@functools.lru_cache(maxsize=1)
def _load_classifier(model: Path) -> Classifier:
    return Classifier.load(model)


@functools.lru_cache(maxsize=1)
def _load_predictor(model: Path) -> KerasPredictor:
    return KerasPredictor(_load_classifier(model))


def _write_tflite_files(
    classifier: Classifier,
    output_directory: Path,
    names: list[str],
    precision: str,
    calibration: np.ndarray,
) -> None:
    """Write the TFLite files `names` from one conversion, so that their scores are equal."""
    function = _create_serving_function(classifier, HEATMAP_TFLITE in names)
    flatbuffer = _convert_to_tflite(classifier, function, precision, calibration)
    severity_outputs = _SEVERITY_OUTPUTS if classifier.segmenter else []
    for name in names:
        output_names = [
            *list_score_outputs(classifier.task),
            *(["heatmap"] if name == HEATMAP_TFLITE else []),
            *severity_outputs,
        ]
        model = metadata.select_outputs(flatbuffer, output_names)
        metadata.write_tflite(
            output_directory / name,
            model,
            output_names,
            classifier.task,
            classifier.healthy,
            precision,
        )


@contextlib.contextmanager
def _suppress_output() -> Iterator[None]:
    """Discard the converter's native and Python output. Nothing else runs in this process."""
    if DEBUG:
        yield
        return
    discarded = io.StringIO()
    with (
        suppress_native_logs(),
        contextlib.redirect_stdout(discarded),
        contextlib.redirect_stderr(discarded),
    ):
        yield


def _write_saved_model(classifier: Classifier, directory: Path) -> None:
    def serve(photo: Tensor) -> Any:
        outputs = split_scores(keras.tree.flatten(classifier.model(photo))[0], classifier.task)
        return outputs.get("scores", outputs)

    functions: dict[str, Callable[[Tensor], Any]] = {"serve": serve}
    if classifier.segmenter:
        functions["measure"] = _create_serving_function(classifier, with_heatmap=False)
    _save_functions(classifier, functions, directory, None)


def _save_functions(
    classifier: Classifier,
    functions: Mapping[str, Callable[[Tensor], Any]],
    directory: Path,
    batch_size: int | None,
) -> None:
    # Keras's own exporter stores every weight twice.
    module = tf.Module()
    module.weights = [variable.value for variable in classifier.model.variables]
    input_spec = tf.TensorSpec((batch_size, *classifier.model.input_shape[1:]), tf.float32, "photo")
    for name, function in functions.items():
        setattr(module, name, tf.function(function, [input_spec], autograph=False))
    task = classifier.task
    constants: dict[str, tuple[Sequence[Any], Any]] = {
        "labels": ([*task.classes, NOT_SURE], tf.string)
    }
    if not task.schema.is_plain:
        constants = {
            "labels": (task.classes, tf.string),
            "thresholds": (task.thresholds, tf.float32),
            "grades": (task.schema.grades, tf.string),
        }
    for name, arguments in constants.items():
        setattr(module, name, _create_constant_function(*arguments))
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(directory), module.serve, options)


def _create_constant_function(values: Sequence[Any], dtype: Any) -> Any:
    return tf.function(lambda: tf.constant(values, dtype), [], autograph=False)


def _convert_to_tflite(
    classifier: Classifier,
    function: Callable[[Tensor], Any],
    precision: str,
    calibration: np.ndarray,
) -> bytes:
    with create_ascii_directory() as temporary_directory:
        _save_functions(classifier, {"serve": function}, Path(temporary_directory), 1)

        def create_converter() -> Any:
            return tf.lite.TFLiteConverter.from_saved_model(
                temporary_directory, ["serving_default"]
            )

        converter = create_converter()
        is_transformer = any(
            isinstance(layer, keras.layers.LayerNormalization)
            for layer in flatten_layers(classifier.model)
        )
        if precision == "int8" and is_transformer:
            flatbuffer = converter.convert()
            float_tensors = _list_float_tensors(classifier, flatbuffer)
            return quantize_transformer(flatbuffer, float_tensors, calibration)
        if precision != "float32":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if precision == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if precision != "int8":
            return converter.convert()
        converter.representative_dataset = lambda: (
            [photo[None].astype("float32")] for photo in calibration
        )
        # The head and the decision stay in float, so probabilities and thresholds stay exact.
        float_tensors = _list_float_tensors(classifier, create_converter().convert())
        options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=float_tensors)
        quantizer = tf.lite.experimental.QuantizationDebugger(
            converter=converter,
            debug_dataset=converter.representative_dataset,
            debug_options=options,
        )
        if not classifier.task.schema.is_plain:
            # The denylist does not stop the rounding around sliced logits and sigmoids.
            float_tensors = _list_float_tensors(classifier, quantizer.calibrated_model)
            quantizer.calibrated_model = _remove_ranges(quantizer.calibrated_model, float_tensors)
        return quantizer.get_nondebug_quantized_model()


def _remove_ranges(flatbuffer: bytes, tensor_names: Sequence[str]) -> bytes:
    """Return the calibrated `flatbuffer` without the value ranges of `tensor_names`."""
    model, names = schema.ModelT.InitFromPackedBuf(flatbuffer, 0), set(tensor_names)
    for tensor in model.subgraphs[0].tensors:
        if tensor.name.decode() in names:
            tensor.quantization = None
    return metadata.pack_model(model)


def _list_float_tensors(classifier: Classifier, flatbuffer: bytes) -> list[str]:
    """Return the names of the tensors in `flatbuffer` from global pooling onward.

    A tensor's name contains the names of its enclosing layers.
    """
    branch_names = {branch.name for branch in classifier.branches}
    pooling_layers = {tap.name for tap in get_vector_taps(classifier.branches)}
    float_tensors = []
    for tensor in tf.lite.Interpreter(model_content=flatbuffer).get_tensor_details():
        # TensorFlow appends a numeric suffix to a duplicate scope name.
        scopes = set(re.split("[/;]", tensor["name"]))
        scopes |= {re.sub(r"_\d+$", "", scope) for scope in scopes}
        if scopes & pooling_layers or not scopes & branch_names:
            float_tensors.append(tensor["name"])
    return float_tensors


def _create_serving_function(
    classifier: Classifier, with_heatmap: bool
) -> Callable[[Tensor], dict[str, Tensor]]:
    def compute_outputs(photo: Tensor) -> dict[str, Tensor]:
        taps = run_branches(classifier.branches, photo)
        logits = apply_head(classifier.head, taps)
        scores = classifier.compute_scores(taps, logits)
        outputs = split_scores(scores, classifier.task)
        if classifier.segmenter:
            severity_outputs = build_severity_outputs(classifier.segmenter, photo, taps, scores)
            outputs |= dict(zip(_SEVERITY_OUTPUTS, severity_outputs, strict=True))
        if with_heatmap:
            outputs["heatmap"] = _compute_heatmap(classifier, taps, logits)
        return outputs

    return compute_outputs


def _compute_heatmap(classifier: Classifier, taps: Mapping[Tap, Tensor], logits: Tensor) -> Tensor:
    """Return `[1, rows, columns]` from 0 to 1, with a last axis for several labels' classes."""
    evidence, class_count = _compute_position_logits(classifier, taps), len(classifier.classes)
    if classifier.task.schema.kind == "single_label":
        evidence, logits = evidence[..., :class_count], logits[:, :class_count]
        if Tap(classifier.branches[0].name, MAP) not in get_head_taps(classifier.head):
            evidence -= tf.reduce_mean(evidence, -1, keepdims=True)
        top_class_mask = tf.cast(logits >= tf.reduce_max(logits), tf.float32)
        evidence = tf.reduce_sum(evidence * top_class_mask, -1)
    else:
        # Without classes, every logit is evidence for a higher grade.
        evidence = evidence[..., :class_count] if class_count else tf.reduce_sum(evidence, -1)
        # A sigmoid's logit has no rival class, so its baseline is its mean over the photo.
        evidence -= tf.reduce_mean(evidence, (1, 2), keepdims=True)
    heatmap = tf.nn.relu(evidence)
    return heatmap / (tf.reduce_max(heatmap, (1, 2), keepdims=True) + 1e-9)


def _compute_position_logits(classifier: Classifier, taps: Mapping[Tap, Tensor]) -> Tensor:
    """Return `[1, rows, columns, logits]`, for each position of a single branch's map."""
    head, name = classifier.head, classifier.branches[0].name
    if Tap(name, MAP) in get_head_taps(head):
        return apply_head(create_position_model(head), taps)
    # Each position replaces the pooled vector. For a linear head, this gives the class activation
    # map of Zhou et al. 2016, arXiv:1512.04150.
    _, rows, columns, width = taps[Tap(name, MAP)].shape
    inputs = {tap: tf.repeat(taps[tap], rows * columns, axis=0) for tap in get_head_taps(head)}
    inputs[Tap(name, POOLED)] = tf.reshape(taps[Tap(name, MAP)], (-1, width))
    return tf.reshape(apply_head(head, inputs), (1, rows, columns, -1))
