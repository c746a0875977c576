"""Messages and progress bars, controlled by the logger `kcotton`.

They go to standard error, so that `--json` output stays clean.
"""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console
from rich.logging import RichHandler

from kcotton.utils.terminal import replace_control_characters

# Messages contain user-supplied file names, so markup is disabled.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

type Advance = Callable[[int], None]
"""Advances a progress bar by a number of steps."""

_LOG_INTERVAL_SECONDS = 30


class _DefaultHandler(logging.Handler):
    """Prints a record, unless the user has configured a console handler that receives it too."""

    def emit(self, record: logging.LogRecord) -> None:
        if _has_console_handler(logger):
            return
        if record.levelno < logging.WARNING:
            console.print(record.getMessage())
        else:
            console.print(f"Warning: {record.getMessage()}", style="yellow")


def _has_console_handler(current_logger: logging.Logger) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    for handler in current_logger.handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream in streams:
            return True
        if isinstance(handler, RichHandler):
            return True
    return bool(
        current_logger.propagate
        and current_logger.parent
        and _has_console_handler(current_logger.parent)
    )


logger = logging.getLogger("kcotton")
logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


@contextlib.contextmanager
def disable_propagation() -> Iterator[None]:
    """Disable propagation to the root logger, to which a framework may add a handler."""
    previous, logger.propagate = logger.propagate, False
    try:
        yield
    finally:
        logger.propagate = previous


def log_info(message: str) -> None:
    logger.info(replace_control_characters(message), stacklevel=2)


def log_warning(message: str) -> None:
    logger.warning(replace_control_characters(message), stacklevel=2)


@contextlib.contextmanager
def show_progress(title: str, total: int, shown: bool = True) -> Iterator[Advance]:
    """Display a progress bar of `total` steps if `shown`, and yield its update callback."""
    shown = shown and logger.isEnabledFor(logging.INFO)
    # Progress bars from concurrent threads would overwrite each other.
    if not shown or not total or threading.current_thread() is not threading.main_thread():
        yield lambda steps: None
    elif console.is_terminal or console.is_jupyter:
        with _create_progress_bar() as progress:
            task = progress.add_task(title, total=total)
            yield lambda steps: progress.advance(task, steps)
    else:
        yield _create_progress_logger(title, total)


def _create_progress_bar() -> bars.Progress:
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )


def _create_progress_logger(title: str, total: int) -> Advance:
    """Return a callback that periodically logs progress toward `total`, for non-TTY output."""
    start_time = last_log_time = time.monotonic()
    completed_steps = 0

    def advance_progress(steps: int) -> None:
        nonlocal completed_steps, last_log_time
        completed_steps += steps
        now = time.monotonic()
        if completed_steps and now - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = now
            remaining_seconds = (now - start_time) * (total / completed_steps - 1)
            log_info(f"  {title}: {completed_steps}/{total}, {remaining_seconds:.0f} s left")

    return advance_progress
