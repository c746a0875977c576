"""Unpacks zip and tar files into the cache, once."""

import contextlib
import json
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from filelock import FileLock

from kcotton.datasets import member_names
from kcotton.datasets.discovery import list_files
from kcotton.utils.cache import ARCHIVES, lease_entry
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import (
    compute_file_digest,
    compute_fingerprint,
    read_json,
    write_atomically,
)
from kcotton.utils.progress import log_info, log_warning

MAX_BYTES, MAX_MEMBERS, MAX_RATIO = 200 * 10**9, 500_000, 200
# Below this size the ratio does not matter.
_ALWAYS_ALLOWED_BYTES = 10**8
_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
# Listings skip it, because its name starts with a dot.
_MANIFEST = ".kcotton-manifest.json"

# From the zip specification, APPNOTE.TXT.
_UTF8_FLAG, _DEFLATE64 = 0x800, 9
# zipfile raises RuntimeError for a password and for unknown compression.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    UnicodeError,
)


class _Member(NamedTuple):
    name: str | bytes
    """`bytes` if the archive does not declare the encoding."""
    size: int
    open: Callable[[], IO[bytes] | None]


@dataclass
class UnpackBudget:
    """The remaining byte and file limits of a source, shared by its nested archives."""

    bytes: int
    files: int = MAX_MEMBERS

    @classmethod
    def for_archives(cls, archives: list[Path]) -> "UnpackBudget":
        """Create a budget of `MAX_RATIO` times the size of `archives`, at most `MAX_BYTES`."""
        packed_bytes = sum(archive.stat().st_size for archive in archives)
        return cls(min(MAX_BYTES, max(_ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed_bytes)))

    def consume_member(self, size: int, archive: Path) -> None:
        """Subtract one member of `size` bytes. Raise if `archive` exceeds the budget."""
        self.bytes -= size
        self.files -= 1
        if self.bytes < 0 or self.files < 0:
            raise KcottonError(
                f"{archive} would unpack to more than the limits, which are {MAX_BYTES // 10**9} "
                f"GB, {MAX_RATIO} times its own size and {MAX_MEMBERS:,} files."
            )


def is_archive(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def strip_archive_suffix(name: str) -> str:
    return _SUFFIX.sub("", name)


def unpack_archive(
    archive: Path, cache: Path, budget: UnpackBudget, encoding: str | None = None
) -> Path:
    """Return the cache directory with the archive's files, unpacking it if absent or incomplete.

    Args:
        archive: A zip or tar file.
        cache: The cache's root directory.
        budget: The remaining size and file limits. If they are exceeded, nothing is written.
        encoding: The code page of member names that are not Unicode.
    """
    suffix = f"-{compute_fingerprint(encoding)[:8]}" if encoding else ""
    directory = cache / ARCHIVES / f"2-{compute_file_digest(archive)[:24]}{suffix}"
    lease_entry(cache, directory)
    with FileLock(directory.with_suffix(".lock")):
        if not _is_complete(directory):
            if directory.exists():
                log_info(
                    f"The cached copy of {archive.name} is incomplete, so it is unpacked again."
                )
            try:
                _extract_archive(archive, directory, budget, encoding)
            except _CORRUPTION_ERRORS as error:
                raise KcottonError(f"Cannot unpack {archive}: {error}") from None
        example_name = read_json(directory / _MANIFEST)["code_page_example"]
    if example_name:
        log_warning(
            f"the names in {archive.name} are not Unicode, and were decoded as "
            f"{encoding or member_names.DEFAULT_CODE_PAGE}, such as {example_name!r}. "
            f"If that is garbled, {member_names.format_encoding_advice()}."
        )
    return directory


def _is_complete(directory: Path) -> bool:
    try:
        return read_json(directory / _MANIFEST)["listing"] == _hash_listing(directory)
    except (OSError, ValueError):
        return False


def _hash_listing(directory: Path) -> str:
    files = list_files(directory)
    return compute_fingerprint(
        [(file.relative_to(directory), file.stat().st_size) for file in files]
    )


def _extract_archive(
    archive: Path, directory: Path, budget: UnpackBudget, encoding: str | None
) -> None:
    with _open_members(archive) as listing:
        members = []
        for member in listing:
            budget.consume_member(member.size, archive)
            members.append(member)
        raw_names = [member.name for member in members]
        names, example_name = member_names.decode_names(raw_names, encoding, archive)
        # Of several members with one name, the last is the current version.
        members_by_name = {
            _validate_name(name, archive): member
            for name, member in zip(names, members, strict=True)
        }
        with write_atomically(directory) as temporary_directory:
            temporary_directory.mkdir()
            for name, member in members_by_name.items():
                if not name.endswith("/"):
                    _extract_member(member, temporary_directory / member_names.escape_path(name))
            manifest = {
                "listing": _hash_listing(temporary_directory),
                "code_page_example": example_name,
            }
            (temporary_directory / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def _validate_name(name: str, archive: Path) -> str:
    name = name.replace("\\", "/")
    path = PurePosixPath(name)
    if re.match("/|[A-Za-z]:", name) or ".." in path.parts:
        raise KcottonError(f"{archive} has a member outside its own directory: {name!r}.")
    return f"{path}/" if name.endswith("/") else str(path)


def _extract_member(member: _Member, target: Path) -> None:
    if not (source_file := member.open()):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    while target.exists():
        target = member_names.mark_collision(target)
    with source_file, target.open("wb") as target_file:
        shutil.copyfileobj(source_file, target_file)


@contextlib.contextmanager
def _open_members(archive: Path) -> Iterator[Iterator[_Member]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zip_file:
            yield _list_zip_members(zip_file)
    else:
        with tarfile.open(archive, encoding="utf-8") as tar:
            yield _list_tar_members(tar)


def _list_tar_members(tar: tarfile.TarFile) -> Iterator[_Member]:
    """Yield the members of `tar`. A hard link becomes a copy; other non-files have no content."""
    sizes: dict[str, int] = {}
    for member in tar:
        name = member.name.encode(errors="surrogateescape")
        if member.isfile():
            sizes[member.name] = member.size
            yield _Member(name, member.size, partial(tar.extractfile, member))
        elif member.islnk() and member.linkname in sizes:
            yield _Member(name, sizes[member.linkname], partial(tar.extractfile, member))
        else:
            yield _Member(name + b"/", member.size, lambda: None)


def _list_zip_members(zip_file: zipfile.ZipFile) -> Iterator[_Member]:
    for member in zip_file.infolist():
        if member.compress_type == _DEFLATE64:
            raise KcottonError(
                f"{zip_file.filename} uses Deflate64, as Windows does for large zips, and Python "
                "cannot read that. Unpack it with Windows or 7-Zip, and give the directory instead."
            )
        yield _Member(_get_zip_name(member), member.file_size, partial(zip_file.open, member))


def _get_zip_name(member: zipfile.ZipInfo) -> str | bytes:
    """Return the name of `member`, as `bytes` if its encoding is undeclared."""
    # WinZip and WinRAR add a field with the name in Unicode, by which zipfile renames the member.
    is_renamed = member.filename != zipfile.ZipInfo(member.orig_filename).filename
    if is_renamed or member.flag_bits & _UTF8_FLAG:
        return member.filename
    return member.orig_filename.encode("cp437")
