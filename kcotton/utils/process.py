"""Process-wide settings, for the processes that kcotton owns: the CLI and its children.

A Python call runs in the user's process, and leaves these settings unchanged.
"""

import atexit
import contextlib
import ctypes
import gc
import logging
import os
import platform
import warnings
from collections.abc import Iterator, Mapping

# mallopt's parameters, from glibc's malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_MB = 2**20

_GPU_MEMORY_VARIABLES = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_LOG_LEVEL_VARIABLES = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GLOG_minloglevel": "3",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}

_is_owned = False


def configure_process() -> None:
    """Mark the process as owned by kcotton, and configure GPU memory, logging and GC."""
    global _is_owned
    _is_owned = True
    for name, value in (_GPU_MEMORY_VARIABLES | _LOG_LEVEL_VARIABLES).items():
        os.environ.setdefault(name, value)
    # Keras and TensorFlow create millions of long-lived objects, and a full collection visits all.
    gc.set_threshold(100_000)
    # The operating system frees memory far faster than a final collection would.
    atexit.register(gc.freeze)
    # Pillow warns of invalid EXIF data and large images, which the photo reader handles.
    warnings.filterwarnings("ignore", module=r"PIL\.")


def is_process_owned() -> bool:
    return _is_owned


def tune_allocator() -> None:
    """Raise glibc's malloc thresholds so that freed memory is reused instead of unmapped.

    Otherwise each training step maps and page-faults its large arrays again.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 32 * _MB)
    mallopt(_TRIM_THRESHOLD, 256 * _MB)
    mallopt(_TOP_PAD, 64 * _MB)


def silence_frameworks() -> None:
    """Suppress the frameworks' warnings and their logs below ERROR.

    Call this after importing them, since they configure their loggers on import.
    """
    for name in ("tensorflow", "absl", "jax"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(keras|keras_hub|tensorflow|tf_keras_vis|torch)\b")


@contextlib.contextmanager
def suppress_logger(name: str) -> Iterator[None]:
    """Set the level of the logger `name` to CRITICAL inside the block."""
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def allocate_gpu_memory_on_demand() -> contextlib.AbstractContextManager[None]:
    """Return a context manager that disables GPU memory preallocation.

    Keras imports TensorFlow on every backend, so two frameworks may share the GPU.
    """
    return override_environment(
        {name: os.environ.get(name, value) for name, value in _GPU_MEMORY_VARIABLES.items()}
    )


@contextlib.contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment `variables` inside the block, and restore them on exit."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
