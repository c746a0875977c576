"""Threads for decoding and matching. Pillow, OpenCV and LiteRT release the interpreter lock."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController


def get_worker_count() -> int:
    return min(16, os.process_cpu_count() or 1)


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context manager that limits BLAS to one thread.

    Idle BLAS threads busy-wait after a matrix multiplication, and starve other threads.
    """
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


@functools.cache
def _get_threadpool_controller() -> "ThreadpoolController":
    # Listing the pools is slow, so it is done once, after SciPy has loaded a BLAS of its own.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], max_pending: int = 32
) -> Iterator[R]:
    """Yield `function(item)` for `items` in order, prefetching up to `max_pending` results."""
    with ThreadPoolExecutor(get_worker_count()) as pool:
        futures: deque[Future[R]] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > max_pending:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
