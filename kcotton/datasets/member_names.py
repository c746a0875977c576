"""Decodes the names of archive members, and escapes those that the file system cannot store."""

import ntpath
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError

# What Windows Explorer writes in Western Europe and Latin America.
DEFAULT_CODE_PAGE = "cp850"
_IS_WINDOWS = sys.platform == "win32"
# As in Cygwin and WSL, a forbidden character is shifted into Unicode's private use area.
_ESCAPE_OFFSET = 0xF000
_COLLISION_MARKER = chr(_ESCAPE_OFFSET)
_FORBIDDEN_CHARACTER = re.compile(r'[\x01-\x1f<>:"|?*]|[. ]\Z')
_UNESCAPE_TABLE = {_ESCAPE_OFFSET: ""} | {
    _ESCAPE_OFFSET + code: chr(code) for code in range(128) if _FORBIDDEN_CHARACTER.match(chr(code))
}


def decode_names(
    names: Sequence[str | bytes], encoding: str | None, archive: Path
) -> tuple[list[str], str | None]:
    """Decode the `bytes` among `names`, with one encoding for the whole archive.

    Returns:
        The names, and one that needed a code page, or None if all are Unicode.
    """

    def decode_with_codec(codec: str) -> list[str]:
        return [name.decode(codec) if isinstance(name, bytes) else name for name in names]

    try:
        # macOS, Info-ZIP and tar write UTF-8 without declaring it.
        return decode_with_codec("utf-8"), None
    except UnicodeDecodeError as error:
        example_index = names.index(error.object)
    try:
        decoded_names = decode_with_codec(encoding or DEFAULT_CODE_PAGE)
    except (UnicodeError, LookupError) as error:
        raise KcottonError(
            f"Cannot decode the names in {archive} with data.encoding={encoding} ({error}); "
            f"{format_encoding_advice()}."
        ) from None
    return decoded_names, decoded_names[example_index]


def format_encoding_advice() -> str:
    return (
        f"name the code page, as in {format_setting('data.encoding', 'cp857')} for Turkish, "
        "cp866 for Russian or gbk for Chinese"
    )


def escape_path(path: str) -> str:
    """On Windows, replace forbidden characters and device names. `unescape_path` inverts this."""
    if not _IS_WINDOWS:
        return path
    return "/".join(_escape_component(part) for part in path.split("/") if part != ".")


def mark_collision(path: Path) -> Path:
    """Return another name for a file that collides on a case-insensitive file system."""
    return path.with_stem(path.stem + _COLLISION_MARKER)


def unescape_path(path: str) -> str:
    """Return the original member name for `path`, the relative path of an extracted file."""
    return path.translate(_UNESCAPE_TABLE)


def _escape_component(name: str) -> str:
    name = _FORBIDDEN_CHARACTER.sub(lambda match: chr(_ESCAPE_OFFSET + ord(match[0])), name)
    return _COLLISION_MARKER + name if ntpath.isreserved(name) else name
