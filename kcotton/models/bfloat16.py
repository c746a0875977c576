"""Runs a transformer's matrix products in bfloat16, on processors that have instructions for it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
from keras import layers

from kcotton.layers.core import flatten_layers
from kcotton.utils import backend

_INSTRUCTIONS = {"avx512_bf16", "amx_bf16"}


def should_use_bfloat16(branch: keras.Model) -> bool:
    """Return whether bfloat16 speeds up this branch. Convolutions gain little."""
    is_transformer = any(isinstance(layer, layers.MultiHeadAttention) for layer in branch.layers)
    return is_transformer and is_bfloat16_faster()


def is_bfloat16_faster() -> bool:
    """Return whether this backend and CPU gain from bfloat16. Only XLA fuses the conversions."""
    return (
        backend.get_backend() != "torch" and _has_bfloat16_instructions() and not backend.has_gpu()
    )


@functools.cache
def _has_bfloat16_instructions() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.is_file() and not _INSTRUCTIONS.isdisjoint(cpu_info.read_text().split())


@contextlib.contextmanager
def use_bfloat16_matmul(branches: Sequence[keras.Model]) -> Iterator[None]:
    """Use bfloat16 matrix products in functions compiled in this block, where it is faster.

    Weights, sums and normalisations stay in float32, so that rounding errors do not accumulate.
    """
    matmul_layers = []
    for branch in filter(should_use_bfloat16, branches):
        for layer in branch.layers:
            if isinstance(layer, layers.Dense | layers.MultiHeadAttention):
                matmul_layers += [layer, *flatten_layers(layer)]
    original_policies = [layer.dtype_policy for layer in matmul_layers]
    try:
        for layer in matmul_layers:
            layer.dtype_policy = "mixed_bfloat16"
        yield
    finally:
        for layer, policy in zip(matmul_layers, original_policies, strict=True):
            layer.dtype_policy = policy
