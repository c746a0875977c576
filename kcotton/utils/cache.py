"""Enforces the cache's size limit by evicting the least recently used entries.

A process records the entries that it uses in a lease: a text file beside a file lock that it holds
until it exits. The operating system releases the lock of a killed process, which voids its lease.
"""

import atexit
import contextlib
import os
import threading
import uuid
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from kcotton.utils.environment import read_cache_limit
from kcotton.utils.files import get_disk_usage, remove_path
from kcotton.utils.progress import log_info

ARRAYS, ARCHIVES, BRANCHES = "kcotton-arrays", "kcotton-zips", "kcotton-branches"
"""The subdirectories whose entries can be evicted, since kcotton can recompute them offline."""
_LEASES = "kcotton-leases"


class _Lease:
    def __init__(self, cache: Path) -> None:
        self.file = cache / _LEASES / f"{uuid.uuid4().hex}.txt"
        self._lock = FileLock(self.file.with_suffix(".lock"), thread_local=False)
        self._lock.acquire()

    def add(self, entry: Path) -> None:
        with self.file.open("a", encoding="utf-8") as stream:
            print(entry.name, file=stream)

    def release(self) -> None:
        self._lock.release()


_leases: dict[Path, _Lease] = {}
_leases_lock = threading.Lock()


def lease_entry(cache: Path, entry: Path) -> None:
    """Mark `entry`, which need not exist yet, as just used, and protect it until the process exits.

    The size limit is enforced when a process takes its first lease, and again when it exits.
    """
    # The caller reports an unwritable cache when it accesses the entry.
    with _leases_lock, contextlib.suppress(OSError):
        with _get_cache_lock(cache):
            is_first_use = cache not in _leases or not _leases[cache].file.exists()
            if is_first_use:
                _leases[cache] = _Lease(cache)
            _leases[cache].add(entry)
            if entry.exists():
                os.utime(entry)
        if is_first_use:
            size_limit = read_cache_limit()
            atexit.register(_release_and_evict, cache, _leases[cache], size_limit)
            evict_entries(cache, size_limit)


def evict_entries(cache: Path, size_limit: int) -> None:
    """Remove unleased entries, least recently used first, until `size_limit` bytes is met."""
    with _get_cache_lock(cache):
        stats = {}
        patterns = (f"{ARRAYS}/*.sqlite", f"{ARCHIVES}/*", f"{BRANCHES}/*")
        for entry in [entry for pattern in patterns for entry in cache.glob(pattern)]:
            # Another process may rename its temporary directory during the scan.
            with contextlib.suppress(FileNotFoundError):
                if entry.suffix != ".lock":
                    stats[entry] = entry.stat().st_mtime_ns, get_disk_usage(entry)
        excess_bytes, evicted_bytes = sum(size for _, size in stats.values()) - size_limit, 0
        for entry in _exclude_leased(cache, sorted(stats, key=stats.__getitem__)):
            if evicted_bytes >= excess_bytes:
                break
            with contextlib.suppress(OSError):
                _remove_entry(entry)
                evicted_bytes += stats[entry][1]
    if evicted_bytes:
        log_info(
            f"Removed {evicted_bytes / 1e6:,.1f} MB of least recently used entries from the cache, "
            f"whose limit is {size_limit / 1e9:g} GB (KCOTTON_CACHE_LIMIT_GB)."
        )


def remove_entries(cache: Path, entries: Iterable[Path]) -> list[Path]:
    """Remove those of `entries` that no other process has leased, and return them."""
    with _get_cache_lock(cache):
        unleased_entries = _exclude_leased(cache, entries, ignored_lease=_leases.get(cache))
        for entry in unleased_entries:
            _remove_entry(entry)
    return unleased_entries


def _remove_entry(entry: Path) -> None:
    remove_path(entry)
    # SQLite would replay a killed writer's journal into the next database of that name.
    remove_path(entry.with_name(f"{entry.name}-journal"))


def _exclude_leased(
    cache: Path, entries: Iterable[Path], ignored_lease: _Lease | None = None
) -> list[Path]:
    """Return the unleased `entries`, and delete stale leases. Requires the cache lock."""
    leased_names: set[str] = set()
    for file in (cache / _LEASES).glob("*.txt"):
        if ignored_lease and file == ignored_lease.file:
            continue
        try:
            with FileLock(file.with_suffix(".lock"), timeout=0):
                file.unlink()
            remove_path(file.with_suffix(".lock"))
        except Timeout:
            leased_names.update(file.read_text("utf-8").splitlines())
    # A temporary directory has a random name, so any live lease may be its owner.
    return [
        entry
        for entry in entries
        if entry.name not in leased_names and not (leased_names and entry.name.startswith("."))
    ]


def _release_and_evict(cache: Path, lease: _Lease, size_limit: int) -> None:
    with contextlib.suppress(OSError):
        lease.release()
        if lease.file.exists():
            evict_entries(cache, size_limit)


def _get_cache_lock(cache: Path) -> FileLock:
    (cache / _LEASES).mkdir(parents=True, exist_ok=True)
    return FileLock(cache / _LEASES / "cache.lock")
