"""Replaces a survey's output files together, and preserves the other files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kcotton.utils.files import check_writable, remove_path, translate_write_errors


@contextlib.contextmanager
def stage_outputs(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, and move all or none of its files to `output_directory`."""
    with translate_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
        staging_directory = Path(tempfile.mkdtemp(prefix=".partial-", dir=output_directory))
    try:
        yield staging_directory
        _commit_files(staging_directory, output_directory)
    finally:
        with contextlib.suppress(OSError):
            remove_path(staging_directory)


def _commit_files(staging_directory: Path, output_directory: Path) -> None:
    """Move the changed files of `staging_directory` to `output_directory`; roll back on error.

    Each replacement is atomic, so a killed process leaves no file missing.
    """
    original_contents: dict[Path, bytes | None] = {}
    try:
        for file in sorted(staging_directory.iterdir()):
            target = output_directory / file.name
            with translate_write_errors(target):
                content = target.read_bytes() if target.exists() else None
                # Skip unchanged files, which a spreadsheet program may have locked.
                if content != file.read_bytes():
                    check_writable(target)
                    file.replace(target)
                    original_contents[target] = content
    except BaseException:
        for target, content in original_contents.items():
            if content is None:
                target.unlink()
            else:
                (staging_directory / target.name).write_bytes(content)
                (staging_directory / target.name).replace(target)
        raise
