"""Suppresses the frameworks' native logs, and preserves Python's output to stderr."""

import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from kcotton.utils.environment import DEBUG
from kcotton.utils.process import is_process_owned

_STDERR = 2
_lock = threading.Lock()
_active_count = 0
_redirection = contextlib.ExitStack()


@contextlib.contextmanager
def suppress_native_logs() -> Iterator[None]:
    """Discard native output to standard error, unless KCOTTON_DEBUG is set.

    File descriptor 2 is process-wide, so this does nothing in a process that kcotton does not own.
    The first thread to enter redirects it, and the last to leave restores it.
    """
    global _active_count
    with _lock:
        if _active_count == 0 and is_process_owned() and not DEBUG:
            _redirection.enter_context(_redirect_stderr())
        _active_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if _active_count == 0:
                _redirection.close()


@contextlib.contextmanager
def _redirect_stderr() -> Iterator[None]:
    stderr_duplicate = _get_stderr_duplicate()
    os.dup2(_STDERR, stderr_duplicate.fileno(), inheritable=False)
    # Python's messages keep their destination. A replaced `sys.stderr` does not use descriptor 2.
    python_stream = stderr_duplicate if sys.stderr is sys.__stderr__ else sys.stderr
    with Path(os.devnull).open("w") as null_device, contextlib.redirect_stderr(python_stream):
        os.dup2(null_device.fileno(), _STDERR)
        try:
            yield
        finally:
            stderr_duplicate.flush()
            os.dup2(stderr_duplicate.fileno(), _STDERR)


class _PersistentStream(io.TextIOWrapper):
    def close(self) -> None:
        """Do nothing: absl's log handler keeps this stream, and closes it in `dictConfig`."""


@functools.cache
def _get_stderr_duplicate() -> TextIO:
    """Return a duplicate of standard error. It stays open, since other threads may write to it."""
    encoding = sys.__stderr__.encoding if sys.__stderr__ else "utf-8"
    buffer = os.fdopen(os.dup(_STDERR), "wb")
    return _PersistentStream(buffer, encoding, errors="backslashreplace", line_buffering=True)
