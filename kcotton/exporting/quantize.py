"""Quantizes the weights of a transformer's float32 TFLite model to int8.

A transformer's activations have outlier channels, so no fixed int8 range fits them. Here they stay
in float32, and the runtime quantizes each token as it enters a dense layer. TensorFlow's converter
has that mode too, but it also rounds the head and the detectors, and uses no calibration photos.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from packaging.version import Version
from scipy.linalg import lapack

from kcotton.exporting.metadata import get_builtin_code, get_runtime_version_buffer, pack_model
from kcotton.utils.parallel import get_worker_count

# Each photo contributes about 200 tokens to the statistics.
_CALIBRATION_PHOTO_COUNT = 16
# The fraction of the mean that is added to each channel's range and variance, as regularization.
_DAMPING = 0.05
_MAX_INT8, _BLOCK_SIZE, _EPSILON = 127, 64, 1e-12
# The first versions of FULLY_CONNECTED and of the runtime with float inputs and per-channel scales.
_DENSE_VERSION, _RUNTIME_VERSION = 12, "2.17.0"
_FLOAT16_DEQUANTIZE_VERSION = 3
# Smaller constants, such as a linear head and the thresholds, stay in float32.
_MIN_FLOAT16_SIZE = 2**15
_EMPTY_BUFFER = 0
_Operator = schema.BuiltinOperator


@dataclass
class _Statistics:
    """Running statistics of a dense layer's input channels."""

    token_count: int = 0
    total: Any = 0.0
    gram_matrix: Any = 0.0
    max_magnitude: Any = 0.0

    def update(self, activations: np.ndarray) -> None:
        tokens = activations.reshape(-1, activations.shape[-1])
        self.token_count += len(tokens)
        self.total += tokens.sum(axis=0)
        self.gram_matrix += tokens.T @ tokens
        self.max_magnitude = np.maximum(self.max_magnitude, np.abs(tokens).max(axis=0))


def quantize_transformer(
    flatbuffer: bytes, float_tensors: Collection[str], calibration: np.ndarray
) -> bytes:
    """Return `flatbuffer` with int8 dense kernels, and its other large constants in float16.

    Args:
        flatbuffer: A float32 TFLite model.
        float_tensors: Tensor names. An operator whose output is among them is not quantized.
        calibration: Training photos, `[photos, rows, columns, 3]`.
    """
    model = schema.ModelT.InitFromPackedBuf(flatbuffer, 0)
    graph = model.subgraphs[0]
    dense_operators = defaultdict(list)
    for operator in _list_dense_operators(model, float_tensors):
        dense_operators[int(operator.inputs[0])].append(operator)
    statistics = _collect_statistics(
        flatbuffer, list(dense_operators), calibration[:_CALIBRATION_PHOTO_COUNT]
    )
    for input_index, operators in dense_operators.items():
        _quantize_dense_operators(model, operators, statistics.pop(input_index))
    _convert_large_constants_to_float16(model)

    used_buffers = {item.buffer for item in (*graph.tensors, *model.metadata)}
    for index, buffer in enumerate(model.buffers):
        if index not in used_buffers:
            buffer.data = None
    version_buffer = get_runtime_version_buffer(model)
    version = bytes(version_buffer.data).rstrip(b"\0").decode()
    version_buffer.data = list(
        max(version, _RUNTIME_VERSION, key=Version).encode().ljust(16, b"\0")
    )
    return pack_model(model)


def _list_dense_operators(model: Any, float_tensors: Collection[str]) -> list[Any]:
    """Return the FULLY_CONNECTED operators to quantize: those with a constant, unshared kernel."""
    graph = model.subgraphs[0]
    consumer_counts = Counter(index for operator in graph.operators for index in operator.inputs)
    return [
        operator
        for operator in graph.operators
        if get_builtin_code(model.operatorCodes[operator.opcodeIndex]) == _Operator.FULLY_CONNECTED
        and graph.tensors[operator.outputs[0]].name.decode() not in float_tensors
        and model.buffers[graph.tensors[operator.inputs[1]].buffer].data is not None
        and consumer_counts[operator.inputs[1]] == 1
    ]


def _collect_statistics(
    flatbuffer: bytes, tensor_indices: list[int], photos: np.ndarray
) -> dict[int, _Statistics]:
    """Run the float model on `photos`, and return the statistics of each of `tensor_indices`."""
    statistics = {index: _Statistics() for index in tensor_indices}
    if not statistics:
        return statistics
    model = schema.ModelT.InitFromPackedBuf(flatbuffer, 0)
    graph = model.subgraphs[0]
    graph.outputs, model.signatureDefs = tensor_indices, None
    interpreter = Interpreter(model_content=pack_model(model), num_threads=get_worker_count())
    interpreter.allocate_tensors()
    for photo in photos:
        interpreter.set_tensor(int(graph.inputs[0]), photo[None].astype("float32"))
        interpreter.invoke()
        for index in tensor_indices:
            statistics[index].update(interpreter.get_tensor(index))
    return statistics


def _quantize_dense_operators(model: Any, operators: list[Any], statistics: _Statistics) -> None:
    """Quantize FULLY_CONNECTED `operators`, which share the input that `statistics` describes."""
    graph, input_index = model.subgraphs[0], operators[0].inputs[0]
    kernels = [_read_constant(model, operator.inputs[1]) for operator in operators]
    channel_scales = _compute_channel_scales(np.concatenate(kernels), statistics.max_magnitude)
    scaled_input = _add_tensor(model, input_index, "scaled")
    multiplier = _add_tensor(model, input_index, "multiplier", 1 / channel_scales)
    multiply = _create_operator(model, _Operator.MUL, 1, [input_index, multiplier], scaled_input)
    multiply.builtinOptionsType = schema.BuiltinOptions.MulOptions
    multiply.builtinOptions = schema.MulOptionsT()
    graph.operators.insert(graph.operators.index(operators[0]), multiply)

    mean = statistics.total / statistics.token_count
    covariance = statistics.gram_matrix / statistics.token_count - np.outer(mean, mean)
    factor = _factor_inverse(covariance / np.outer(channel_scales, channel_scales))
    for operator, kernel in zip(operators, kernels, strict=True):
        _, kernel_index, bias_index = operator.inputs
        scaled_kernel = kernel * channel_scales
        row_scales = _get_row_maxima(scaled_kernel) / _MAX_INT8
        quantized = _round_with_error_feedback(scaled_kernel / row_scales, factor)
        # The bias absorbs the mean error of the output.
        bias = (scaled_kernel - quantized * row_scales) @ (mean / channel_scales)
        if bias_index >= 0:
            bias += _read_constant(model, bias_index)

        tensor = graph.tensors[kernel_index]
        _write_constant(model, tensor, quantized)
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale = row_scales.ravel()
        tensor.quantization.zeroPoint = np.zeros(len(kernel), "int64")
        bias_index = _add_tensor(model, kernel_index, "bias", bias.astype("float32"))
        operator.inputs = [scaled_input, kernel_index, bias_index]
        operator.builtinOptions.asymmetricQuantizeInputs = True
        operator.opcodeIndex = _register_code(model, _Operator.FULLY_CONNECTED, _DENSE_VERSION)


def _compute_channel_scales(kernel: np.ndarray, input_ranges: np.ndarray) -> np.ndarray:
    """Return per-channel factors that move half of the input's imbalance into `kernel`.

    This is SmoothQuant (Xiao et al. 2023, arXiv:2211.10438).
    """
    kernel_ranges = np.sqrt(np.square(kernel / _get_row_maxima(kernel)).mean(axis=0))
    input_ranges, kernel_ranges = (
        ranges + _DAMPING * ranges.mean() + _EPSILON for ranges in (input_ranges, kernel_ranges)
    )
    return np.asarray(np.sqrt(input_ranges / kernel_ranges), "float32")


def _get_row_maxima(kernel: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(kernel).max(axis=1, keepdims=True).clip(_EPSILON))


def _factor_inverse(covariance: np.ndarray) -> np.ndarray:
    """Return the upper Cholesky factor of the inverse of the damped `covariance`."""
    damping = _DAMPING * np.abs(covariance.diagonal()).mean() + _EPSILON
    damped = covariance + damping * np.eye(len(covariance), dtype="float32")
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray(lapack.strtri(upper)[0])


def _round_with_error_feedback(kernel: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Round `kernel` to int8 by column, and offset each error in the columns that remain.

    This is GPTQ (Frantar et al. 2023, arXiv:2210.17323). `factor` is from `_factor_inverse`.
    """
    columns = kernel.T.copy()
    for start in range(0, len(columns), _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, len(columns))
        errors = np.zeros_like(columns[start:stop])
        for index in range(start, stop):
            column = columns[index] - factor[start:index, index] @ errors[: index - start]
            columns[index] = np.rint(column).clip(-_MAX_INT8, _MAX_INT8)
            errors[index - start] = (column - columns[index]) / factor[index, index]
        columns[stop:] -= factor[start:stop, stop:].T @ errors
    return columns.T.astype("int8")


def _convert_large_constants_to_float16(model: Any) -> None:
    """Store large float32 constants in float16. The runtime restores them as it loads the file."""
    graph, max_value = model.subgraphs[0], np.finfo("float16").max
    for index, tensor in enumerate(list(graph.tensors)):
        if tensor.type != schema.TensorType.FLOAT32 or model.buffers[tensor.buffer].data is None:
            continue
        values = _read_constant(model, index)
        if values.size >= _MIN_FLOAT16_SIZE and np.abs(values).max() < max_value:
            source = _add_tensor(model, index, "float16", values.astype("float16"))
            tensor.buffer = _EMPTY_BUFFER
            dequantize = _create_operator(
                model, _Operator.DEQUANTIZE, _FLOAT16_DEQUANTIZE_VERSION, [source], index
            )
            graph.operators.insert(0, dequantize)


def _read_constant(model: Any, tensor_index: int) -> np.ndarray:
    tensor = model.subgraphs[0].tensors[tensor_index]
    return np.frombuffer(model.buffers[tensor.buffer].data, "float32").reshape(tensor.shape)


def _write_constant(model: Any, tensor: Any, values: np.ndarray) -> None:
    """Store `values` in a new buffer of `tensor`, since equal tensors may share their old one."""
    buffer: Any = schema.BufferT()
    buffer.data = np.frombuffer(values.tobytes(), "uint8")
    tensor.buffer, tensor.shape = len(model.buffers), list(values.shape)
    tensor.type = getattr(schema.TensorType, values.dtype.name.upper())
    model.buffers.append(buffer)


def _add_tensor(
    model: Any, source_index: int, suffix: str, values: np.ndarray | None = None
) -> int:
    """Add a constant with `values`, or else a float32 activation, and return its index.

    It has the name of the tensor at `source_index` with `suffix` and, without `values`, its shape.
    """
    tensors, tensor = model.subgraphs[0].tensors, schema.TensorT()
    tensor.name = tensors[source_index].name + f"/{suffix}".encode()
    tensor.shape = tensors[source_index].shape
    if values is not None:
        _write_constant(model, tensor, values)
    tensors.append(tensor)
    return len(tensors) - 1


def _create_operator(model: Any, code: int, version: int, inputs: list[int], output: int) -> Any:
    operator = schema.OperatorT()
    operator.opcodeIndex = _register_code(model, code, version)
    operator.inputs, operator.outputs = inputs, [output]
    return operator


def _register_code(model: Any, code: int, version: int) -> int:
    """Return the index of `code` in `model.operatorCodes`, with at least `version`."""
    codes = [get_builtin_code(entry) for entry in model.operatorCodes]
    if code not in codes:
        entry = schema.OperatorCodeT()
        entry.builtinCode = entry.deprecatedBuiltinCode = code
        model.operatorCodes.append(entry)
        codes.append(code)
    entry = model.operatorCodes[codes.index(code)]
    entry.version = max(entry.version, version)
    return codes.index(code)
