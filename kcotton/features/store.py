"""Persistent arrays, in one SQLite file per store.

SQLite's transactions make it safe against a kill and against two runs at once. The cache is
never the only copy of anything, so a run continues in memory when it fails. diskcache and joblib
unpickle what they read, which is unsafe for a cache on a shared drive.
"""

import contextlib
import json
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kcotton.utils.cache import ARRAYS, BRANCHES, lease_entry, remove_entries
from kcotton.utils.files import get_disk_usage
from kcotton.utils.progress import log_warning

_SCHEMA = """
CREATE TABLE IF NOT EXISTS arrays (key TEXT PRIMARY KEY, layout TEXT, crc INTEGER, data BLOB);
CREATE TABLE IF NOT EXISTS about (text TEXT PRIMARY KEY);
"""
# Each epoch reads the same arrays again, so a store keeps this much of what it has read.
_MAX_MEMORY_BYTES = 400 * 10**6
_DIRECTORY_DESCRIPTIONS = {
    "zips": "unpacked archive",
    "runtime": "LiteRT.js",
    "sample": "synthetic sample",
    "weights": "downloaded weights",
}


class FeatureStore:
    """Arrays by key. `name` is the file's stem, and `kcotton cache` lists `description`."""

    def __init__(self, cache: Path, name: str, description: str) -> None:
        self._cache = cache
        self._file = cache / ARRAYS / f"{name}.sqlite"
        self._description = description
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._unsaved: dict[str, np.ndarray] = {}
        self._in_memory: dict[str, np.ndarray] = {}
        self._failed = False

    def get(self, key: str) -> np.ndarray | None:
        """Return the array under `key`, or None if it is absent or fails its checksum."""
        if key in self._unsaved:
            return self._unsaved[key]
        if key in self._in_memory:
            return self._in_memory[key]
        with self._handle_errors():
            query = "SELECT layout, crc, data FROM arrays WHERE key = ?"
            row = self._connect().execute(query, (key,)).fetchone()
            with contextlib.suppress(TypeError):
                if row and row[1] == _compute_checksum(key, row[0], row[2]):
                    dtype, shape = json.loads(row[0])
                    array = np.frombuffer(row[2], dtype).reshape(shape)
                    if array.nbytes * len(self._in_memory) < _MAX_MEMORY_BYTES:
                        self._in_memory[key] = array
                    return array
        return None

    def find_missing_keys(self, keys: Iterable[str]) -> set[str]:
        missing_keys = set(keys) - set(self._unsaved)
        with self._handle_errors():
            missing_keys -= {key for (key,) in self._connect().execute("SELECT key FROM arrays")}
        return missing_keys

    def put(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Write `arrays` by key, or hold them in memory if the database is unavailable."""
        rows = []
        for key, array in arrays.items():
            layout, data = json.dumps([array.dtype.str, array.shape]), array.tobytes()
            rows.append((key, layout, _compute_checksum(key, layout, data), data))
        if not self._failed:
            with self._handle_errors():
                with self._connect() as connection:
                    connection.executemany("REPLACE INTO arrays VALUES (?, ?, ?, ?)", rows)
                return
        self._unsaved |= arrays

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    __del__ = close

    def _connect(self) -> sqlite3.Connection:
        if not self._connection:
            lease_entry(self._cache, self._file)
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self._file, timeout=60, check_same_thread=False)
            self._connection.executescript(_SCHEMA)
            with self._connection as connection:
                if not connection.execute("SELECT text FROM about").fetchone():
                    connection.execute("REPLACE INTO about VALUES (?)", (self._description,))
        return self._connection

    @contextlib.contextmanager
    def _handle_errors(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.OperationalError, OSError) as error:
                if not self._failed:
                    log_warning(
                        f"Cannot use the cache in {self._cache} ({error}). Working in memory."
                    )
                self._failed = True
            except sqlite3.DatabaseError:
                log_warning(f"The cache of {self._description} was damaged, and is being rebuilt.")
                self.close()
                with contextlib.suppress(OSError):
                    self._file.unlink()


def _compute_checksum(key: str, layout: str, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(f"{key}{layout}".encode()))


@dataclass(frozen=True)
class Entry:
    path: Path
    about: str
    bytes: int


def list_entries(cache: Path, matching: str = "") -> list[Entry]:
    """Return the cache's entries. Files that kcotton did not write are not listed."""
    entries = []
    for file in sorted((cache / ARRAYS).glob("*.sqlite")):
        description = "damaged"
        with (
            contextlib.suppress(sqlite3.Error, TypeError),
            contextlib.closing(sqlite3.connect(file)) as connection,
        ):
            description = connection.execute("SELECT text FROM about").fetchone()[0]
        entries.append(Entry(file, description, file.stat().st_size))
    for file in sorted((cache / BRANCHES).glob("*-*-*.keras")):
        name, size, _ = file.stem.rsplit("-", 2)
        entries.append(Entry(file, f"{name} backbone at {size} px", file.stat().st_size))
    for name, description in _DIRECTORY_DESCRIPTIONS.items():
        for path in sorted((cache / f"kcotton-{name}").glob("*")):
            if path.suffix != ".lock":
                entries.append(Entry(path, description, get_disk_usage(path)))
    return [entry for entry in entries if matching.lower() in entry.about.lower()]


def clear_entries(cache: Path, matching: str = "") -> list[Entry]:
    """Remove and return the entries whose description contains `matching`, unless in use."""
    matches = {entry.path: entry for entry in list_entries(cache, matching)}
    removed = remove_entries(cache, matches) if matches else []
    if in_use_count := len(matches) - len(removed):
        log_warning(f"entries kept because another kcotton command is using them: {in_use_count}.")
    return [matches[path] for path in removed]
