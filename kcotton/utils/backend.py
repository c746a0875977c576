"""Selects the Keras backend, and imports Keras on it."""

import contextlib
import importlib
import importlib.util
import os
import shutil
import sys
import threading

from kcotton.utils import process
from kcotton.utils.errors import KcottonError, suggest_choice
from kcotton.utils.native_logs import suppress_native_logs

BACKENDS = ("tensorflow", "jax", "torch")
KERAS_LOCK = threading.RLock()
"""Held to import Keras, or to load, compile or run a model that threads may share."""

_GPU_EXTRAS = {"tensorflow": "gpu", "jax": "jax-gpu", "torch": "torch"}

_selected_backend: str | None = None


def get_backend() -> str:
    """Return the backend that Keras runs on, or would start on."""
    with KERAS_LOCK:
        if "keras" in sys.modules:
            return str(sys.modules["keras"].backend.backend())
    return _selected_backend or os.environ.get("KERAS_BACKEND") or "tensorflow"


def select_backend(name: str | None) -> None:
    """Select the backend `name` for the first Keras import. None keeps the current backend."""
    global _selected_backend
    name = name or get_backend()
    if name not in BACKENDS:
        raise KcottonError(f"Unknown backend {name!r}. {suggest_choice(name, BACKENDS)}")
    if name != get_backend() and "keras" in sys.modules:
        raise KcottonError(
            f"Keras already runs on {get_backend()} in this process. Restart Python to use {name}."
        )
    if importlib.util.find_spec(name) is None:
        raise KcottonError(
            f"The {name} backend is not installed. "
            f'In kcotton\'s directory, run: pip install ".[{name}]"'
        )
    _selected_backend = name


def import_keras() -> None:
    """Import Keras. Call this before importing any module that needs it."""
    with KERAS_LOCK:
        if "keras" not in sys.modules:
            select_backend(None)
            if process.is_process_owned():
                process.tune_allocator()
            # Keras reads the variable only on import.
            variables = {"KERAS_BACKEND": get_backend()}
            with process.override_environment(variables), suppress_native_logs():
                _import_frameworks()
        if process.is_process_owned():
            process.silence_frameworks()


def _import_frameworks() -> None:
    if get_backend() == "torch":
        # Triton's LLVM crashes if TensorFlow's was loaded first.
        importlib.import_module("torch._dynamo")
    # keras-hub imports TensorFlow on every backend, and it logs as it loads.
    try:
        importlib.import_module("tensorflow")
    except ImportError as error:
        if sys.platform != "win32" or "dll" not in str(error).lower():
            raise
        raise KcottonError(
            "TensorFlow cannot load its DLLs. Install the Microsoft Visual C++ Redistributable "
            "from https://aka.ms/vs/17/release/vc_redist.x64.exe, and run the command again."
        ) from error
    importlib.import_module("keras")
    # TensorFlow logs on its first device query. JAX must not initialize before `connect_cluster`.
    if get_backend() == "tensorflow":
        get_gpu_name()


def get_gpu_name() -> str | None:
    """Return the name of the GPU that Keras computes on. Every backend uses one by default."""
    framework = importlib.import_module(get_backend())
    if get_backend() == "torch":
        return framework.cuda.get_device_name() if framework.cuda.is_available() else None
    if get_backend() == "jax":
        device = framework.local_devices()[0]
        return device.device_kind if device.platform == "gpu" else None
    gpus = framework.config.list_physical_devices("GPU")
    if not gpus:
        return None
    return framework.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")


def has_gpu() -> bool:
    return get_gpu_name() is not None


def get_gpu_install_hint() -> str | None:
    """Return an installation hint if an NVIDIA driver exists but the backend has no GPU."""
    if has_gpu() or not shutil.which("nvidia-smi"):
        return None
    return (
        f"this machine has an NVIDIA driver, but {get_backend()} sees no GPU. To use one, run in "
        f'kcotton\'s directory: pip install ".[{_GPU_EXTRAS[get_backend()]}]"'
    )


def disable_gradients() -> contextlib.AbstractContextManager[None]:
    """Return a context manager that disables autograd on PyTorch, and is otherwise a no-op."""
    if get_backend() != "torch":
        return contextlib.nullcontext()
    return importlib.import_module("torch").no_grad()
