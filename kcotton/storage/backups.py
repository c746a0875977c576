"""Numbered backups in `earlier/`, and the detection of generated files that the user has edited."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from kcotton.utils.files import compute_file_digest, remove_path, write_atomically

BACKUP_DIRECTORY = "earlier"
# Model files are large, and only ever replaced atomically, so a hard link is a safe copy.
_LINKED_SUFFIXES = (".keras", ".npz", ".zip", ".tflite", ".data-00000-of-00001")


def create_backup(directory: Path, names: Iterable[str]) -> Path:
    """Copy those of `names` that exist in `directory` to a new `earlier/N`, and return its path."""
    parent = directory / BACKUP_DIRECTORY
    numbers = [int(path.name) for path in parent.glob("*") if path.name.isdecimal()]
    backup = parent / str(max(numbers, default=0) + 1)
    with write_atomically(backup) as temporary_directory:
        temporary_directory.mkdir()
        for name in names:
            source, target = directory / name, temporary_directory / name
            if source.is_dir():
                shutil.copytree(source, target, symlinks=True, copy_function=_link_or_copy)
            elif source.exists():
                _link_or_copy(source, target)
    return backup


def remove_backup(backup: Path) -> None:
    remove_path(backup)
    if not any(backup.parent.iterdir()):
        backup.parent.rmdir()


def compute_digests(directory: Path, files: Iterable[Path]) -> dict[str, str]:
    """Return each file's digest, by its path relative to `directory`."""
    return {
        file.relative_to(directory).as_posix(): compute_file_digest(file)[:16] for file in files
    }


def find_modified_files(directory: Path, digests: Mapping[str, str]) -> list[str]:
    """Return the names in `digests` whose files exist and now have another digest."""
    files = [directory / name for name in digests if (directory / name).is_file()]
    current_digests = compute_digests(directory, files)
    return [name for name, digest in current_digests.items() if digest != digests[name]]


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    if Path(source).suffix in _LINKED_SUFFIXES:
        # Cloud drives and FAT have no hard links.
        with contextlib.suppress(OSError):
            os.link(source, target)
            return
    shutil.copy2(source, target)
