"""Suppresses Python warnings in one thread, for the duration of a block.

`warnings.catch_warnings` replaces the filters of the whole process, and two threads that overlap
in it can leave the wrong ones installed.
"""

import contextlib
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _ThreadPattern(threading.local):
    """Replaces a filter's module regex. It matches only in a thread inside `suppress_warnings`."""

    depth = 0

    def match(self, module: str) -> bool:
        return self.depth > 0

    @property
    def pattern(self) -> str:
        """The equivalent regex. scikit-learn reads it, to copy the filters to its workers."""
        return ".*" if self.depth else "(?!)"

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern,)


_PATTERN = _ThreadPattern()
_FILTER = ("ignore", None, Warning, _PATTERN, 0)


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Ignore the calling thread's warnings. It can also be used as a decorator."""
    filters: Any = warnings.filters
    filters.insert(0, _FILTER)
    _PATTERN.depth += 1
    try:
        yield
    finally:
        _PATTERN.depth -= 1
        # Another thread may have called `warnings.resetwarnings`.
        with contextlib.suppress(ValueError):
            filters.remove(_FILTER)
