"""Forward hooks and gradients for Keras models, on every backend.

Keras has no equivalent of PyTorch's forward hooks, and `keras.Model(inputs, layer.output)` cannot
reach into a nested or subclassed model. So each layer's `call` is wrapped for one eager pass.
"""

import contextlib
import functools
import importlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from kcotton.layers.core import Tensor, flatten_layers

type LayerThunk = functools.partial[Any]
type Hook = Callable[[str, keras.Layer, LayerThunk], Any]
"""`hook(path, layer, compute_output)` returns the output that the rest of the model receives.

`path` joins the names of the enclosing layers, as in `backbone/block1/conv`. A layer's second call
in one parent is `conv:1`. `compute_output.args` holds the positional arguments of the call.
"""

# The last path component for the input of a layer's built-in output activation.
PRE_ACTIVATION = "<pre_activation>"
_OUTPUT_ACTIVATIONS = tuple(map(keras.activations.get, ("softmax", "log_softmax", "sigmoid")))


@contextlib.contextmanager
def register_hook(model: keras.Model, hook: Hook) -> Iterator[None]:
    """Route this thread's calls of every layer in `model` through `hook`, then restore them."""
    thread_id = threading.get_ident()
    stack: list[str] = []
    call_counts: Counter[str] = Counter()

    def wrap_call(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def call_with_hook(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread_id:
                return call(*args, **kwargs)
            name = "/".join([*stack[-1:], layer.name])
            stack.append(f"{name}:{call_counts[name]}" if call_counts[name] else name)
            call_counts[name] += 1
            try:
                return hook(stack[-1], layer, functools.partial(call, *args, **kwargs))
            finally:
                stack.pop()

        return call_with_hook

    def wrap_activation(layer: keras.Layer, activation: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(activation)
        def activate_with_hook(x: Tensor) -> Tensor:
            if threading.get_ident() != thread_id or not stack:
                return activation(x)
            path = f"{stack[-1]}/{PRE_ACTIVATION}"
            return activation(hook(path, layer, functools.partial(lambda: x)))

        return activate_with_hook

    with contextlib.ExitStack() as cleanup:
        for layer in flatten_layers(model):
            # Writing to the instance dictionary bypasses Keras's attribute tracking.
            attributes = vars(layer)
            method = "quantized_call" if layer.quantization_mode else "call"
            wrappers = {method: wrap_call(layer, getattr(layer, method))}
            activation = attributes.get("activation")
            if activation in _OUTPUT_ACTIVATIONS:
                wrappers["activation"] = wrap_activation(layer, activation)
            for name, wrapper in wrappers.items():
                if name in attributes:
                    cleanup.callback(attributes.__setitem__, name, attributes[name])
                else:
                    cleanup.callback(attributes.pop, name)
                attributes[name] = wrapper
        yield


def compute_gradients(
    function: Callable[[dict[str, Tensor]], Tensor], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    """Return the gradients of the scalar `function` at float32 zero tensors of `shapes`."""
    zeros = {name: ops.zeros(shape, "float32") for name, shape in shapes.items()}
    backend_name = keras.backend.backend()
    framework = importlib.import_module(backend_name)
    if backend_name == "jax":
        gradients = framework.grad(function)(zeros)
    elif backend_name == "torch":
        with framework.enable_grad():
            inputs = [tensor.requires_grad_() for tensor in zeros.values()]
            # The second term keeps the result differentiable if it depends on no input.
            result = function(zeros) + 0 * inputs[0].sum()
            values = framework.autograd.grad(result, inputs, materialize_grads=True)
        gradients = dict(zip(zeros, values, strict=True))
    else:
        with framework.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(zeros)
            result = function(zeros)
        gradients = tape.gradient(result, zeros, unconnected_gradients="zero")
    return {name: convert_to_float32(gradient) for name, gradient in gradients.items()}


def convert_to_float32(tensor: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))
