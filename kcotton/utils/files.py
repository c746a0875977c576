"""Digests, and atomic writes: a killed process leaves the old file or the new one."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kcotton.utils.errors import KcottonError
from kcotton.utils.records import Record

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY_ADVICE = "Nothing was changed; make it writable, or work on a copy."


def compute_fingerprint(*parts: object) -> str:
    """Return a truncated SHA-256 digest of the JSON-serialized `parts`."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_file_stamp(paths: Iterable[Path]) -> str:
    """Return a digest of the path, size and modification time of each file under `paths`."""
    stamps = []
    for path in paths:
        for file in sorted(child for child in (path, *path.rglob("*")) if child.is_file()):
            status = file.stat()
            stamps.append((file.relative_to(path).as_posix(), status.st_size, status.st_mtime_ns))
    return compute_fingerprint(stamps)


def get_disk_usage(path: Path) -> int:
    """Return the size in bytes of a file, or of all the files under a directory."""
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, file or directory, that replaces `path` if the block succeeds.

    Raises:
        KcottonError: If `path` is locked or read-only, or the disk is full. `path` is unchanged.
    """
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _restore_backup(path)
            check_writable(path)
        with translate_write_errors(path, only_under=temporary_path):
            yield temporary_path
        with translate_write_errors(path):
            if temporary_path.is_dir() and path.exists():
                _replace_directory(temporary_path, path)
            else:
                temporary_path.replace(path)
    finally:
        with contextlib.suppress(OSError):
            remove_path(temporary_path)


def check_writable(path: Path) -> None:
    """Raise `KcottonError` if `path` or its parent directory exists and is read-only."""
    for candidate in (path, path.parent):
        if candidate.exists() and not os.access(candidate, os.W_OK):
            raise KcottonError(
                f"Cannot write {path}: {candidate} is read-only. {_READ_ONLY_ADVICE}"
            )


@contextlib.contextmanager
def translate_write_errors(path: Path, only_under: Path | None = None) -> Iterator[None]:
    """Convert an `OSError` that the user can resolve into a `KcottonError` that names `path`.

    With `only_under`, an access error on a file outside that path propagates unchanged.
    """
    try:
        yield
    except OSError as error:
        is_unrelated = only_under and only_under.name not in f"{error.filename}{error.filename2}"
        if error.errno in _DISK_FULL_ERRNOS:
            advice = "Finished work is kept; make room and run the same command again."
        elif is_unrelated:
            raise
        elif error.errno == errno.EROFS:
            advice = _READ_ONLY_ADVICE
        elif isinstance(error, PermissionError) or error.errno == errno.EBUSY:
            # Windows reports a locked file and a missing permission with the same error code.
            advice = (
                "It is open in another program, such as Excel, or it is read-only. "
                "Nothing was changed; close it and try again."
            )
        else:
            raise
        cause = os.strerror(error.errno or errno.EACCES)
        raise KcottonError(f"Cannot write {path}: {cause}. {advice}") from None


def _replace_directory(source: Path, target: Path) -> None:
    """Replace `target` with `source` by renaming. Deletion could fail midway on a locked file."""
    backup = _get_backup_path(target)
    remove_path(backup)
    target.replace(backup)
    try:
        source.replace(target)
    finally:
        _restore_backup(target)
    with contextlib.suppress(OSError):
        remove_path(backup)


def _restore_backup(path: Path) -> None:
    """Roll back a `_replace_directory` that failed or was killed between its two renames."""
    backup = _get_backup_path(path)
    if backup.exists() and not path.exists():
        backup.replace(path)


def _get_backup_path(path: Path) -> Path:
    return path.with_name(f".previous-{compute_fingerprint(path.name)[:8]}")


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_record(path: Path, record: Record) -> None:
    # Python's encoder, unlike pydantic's, can write a file name whose bytes are not UTF-8.
    write_text(path, json.dumps(record.model_dump(), indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    import numpy as np

    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, **arrays)


def create_ascii_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a temporary directory whose resolved path is ASCII.

    On Windows, TensorFlow fails on any other path, even a relative one (tensorflow/tensorflow
    issue 60682), and the default temporary directory contains the user's name.
    """
    parents = [tempfile.gettempdir(), os.environ.get("PROGRAMDATA"), os.environ.get("PUBLIC")]
    if os.name == "posix":
        parents.append("/tmp")
    for parent in (str(Path(parent).resolve()) for parent in parents if parent):
        if parent.isascii():
            # Windows cannot delete a file that TensorFlow still has open.
            with contextlib.suppress(OSError):
                return tempfile.TemporaryDirectory(
                    prefix="kcotton-", dir=parent, ignore_cleanup_errors=True
                )
    raise KcottonError(
        f"TensorFlow needs a temporary directory with an ASCII path, and {parents[0]} is not one. "
        "Set the environment variable TMPDIR to one, such as C:\\Temp."
    )
