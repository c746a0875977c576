"""Measures time and memory."""

import contextlib
import statistics
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil


@dataclass
class Usage:
    seconds: float = 0.0
    peak_memory_mb: float = 0.0


@contextlib.contextmanager
def measure_usage() -> Iterator[Usage]:
    """Yield a `Usage` that contains the block's duration and peak RSS on exit."""
    process, stop_event, usage = psutil.Process(), threading.Event(), Usage()

    # Poll RSS, because the OS peak counter does not reset between the runs of a study.
    def sample_memory() -> None:
        while True:
            usage.peak_memory_mb = max(usage.peak_memory_mb, process.memory_info().rss / 1e6)
            if stop_event.wait(0.2):
                return

    start_time = time.monotonic()
    sampler = threading.Thread(target=sample_memory, daemon=True)
    sampler.start()
    try:
        yield usage
    finally:
        stop_event.set()
        sampler.join()
        usage.seconds = round(time.monotonic() - start_time, 2)


def measure_median_ms(function: Callable[[], object], repeats: int = 5) -> float:
    return statistics.median(timeit.repeat(function, number=1, repeat=repeats)) * 1000


def is_machine_idle() -> bool:
    """Return whether system-wide CPU utilization is below 25% over 0.1 seconds."""
    return psutil.cpu_percent(interval=0.1) < 25
