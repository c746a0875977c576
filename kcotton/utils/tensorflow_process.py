"""Calls functions that need Keras on TensorFlow: tf-keras-vis and the TFLite converter."""

import contextlib
import functools
import importlib
import os
import sys
import threading
import time
from typing import Any, Self

from kcotton.utils import backend
from kcotton.utils.arguments import is_command_line, use_command_line_syntax
from kcotton.utils.errors import KcottonError
from kcotton.utils.process import configure_process
from kcotton.utils.progress import disable_propagation, logger
from kcotton.utils.random_state import preserve_random_state


def call(module: str, function: str, *arguments: Any) -> Any:
    """Return `module.function(*arguments)`, executed with Keras on the TensorFlow backend.

    On another backend it runs in a persistent child process. `module` and `function` are strings,
    since importing them in this process would require the TensorFlow backend.
    """
    if backend.get_backend() == "tensorflow":
        return _call_in_process(module, function, *arguments)
    return _get_persistent_child().call(module, function, *arguments)


class TensorFlowChild:
    """A child process on TensorFlow. It also isolates work that may abort or leak memory.

    It begins to import TensorFlow at once, and ends with its `with` block.
    """

    def __init__(self) -> None:
        import loky

        # loky starts a fresh interpreter. Unlike multiprocessing, it never reruns a user's script.
        variables = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"}
        # By default loky restarts a worker that has grown by 300 MB, as loading a model does.
        variables["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e15"
        self._executor = loky.ProcessPoolExecutor(
            1, env=variables, initializer=_initialize_child, initargs=(os.getpid(),)
        )
        self._executor.submit(backend.import_keras)

    def call(self, module: str, function: str, *arguments: Any) -> Any:
        import loky

        log_level = logger.getEffectiveLevel()
        try:
            return self._executor.submit(
                _call_in_child,
                log_level,
                is_command_line(),
                _get_user_layers(),
                module,
                function,
                *arguments,
            ).result()
        except loky.BrokenProcessPool:
            _get_persistent_child.cache_clear()
            raise KcottonError(
                f"TensorFlow stopped abruptly during {function}, perhaps out of memory. "
                "The trained model is safe. Set KCOTTON_DEBUG=1 to see its log."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(kill_workers=True)


def _initialize_child(parent_pid: int) -> None:
    """Configure this process, and exit when the parent does, even if it is killed."""
    import psutil

    configure_process()

    def monitor_parent(process: psutil.Process) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=monitor_parent, args=(psutil.Process(parent_pid),), daemon=True).start()


_get_persistent_child = functools.cache(TensorFlowChild)


def _get_user_layers() -> dict[str, type]:
    """Return the user-registered layer classes by name.

    loky pickles classes defined in `__main__` by value.
    """
    if not (keras := sys.modules.get("keras")):
        return {}
    return {
        name: value
        for name, value in keras.saving.get_custom_objects().items()
        if isinstance(value, type)
        and issubclass(value, keras.Layer)
        and not name.startswith(("kcotton>", "kcotton.layers>", "keras_hub>"))
    }


def _call_in_child(
    log_level: int,
    is_cli: bool,
    user_layers: dict[str, type],
    module: str,
    function: str,
    *arguments: Any,
) -> Any:
    """Call `module.function` with the parent's `log_level`, `is_cli` and `user_layers`."""
    if user_layers:
        importlib.import_module("keras").saving.get_custom_objects().update(user_layers)
    logger.setLevel(log_level)
    with use_command_line_syntax(is_cli), disable_propagation():
        return _call_in_process(module, function, *arguments)


def _call_in_process(module: str, function: str, *arguments: Any) -> Any:
    backend.import_keras()
    with backend.KERAS_LOCK, preserve_random_state():
        return getattr(importlib.import_module(module), function)(*arguments)
