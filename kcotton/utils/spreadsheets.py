"""Writes CSV for spreadsheets: UTF-8 with a byte order mark, and formulas escaped."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

from kcotton.utils.files import write_atomically

# Without this mark, Excel reads UTF-8 in the local code page. ASCII text needs none.
BYTE_ORDER_MARK = "\ufeff"
# Spreadsheets evaluate a cell that starts with one of these characters as a formula.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    buffer = io.StringIO()
    write_rows(buffer, header, rows)
    text = buffer.getvalue()
    if not text.isascii():
        text = BYTE_ORDER_MARK + text
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode(errors="backslashreplace"))


def write_rows(stream: IO[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_escape_cell, header))
    for row in rows:
        writer.writerow(map(_escape_cell, row))


def append_class_columns(columns: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return `columns`, then `classes`. A class called `label` becomes `label (class)`."""
    headings = list(columns)
    for name in classes:
        while name.casefold() in map(str.casefold, headings):
            name += " (class)"
        headings.append(name)
    return headings


def unescape_cell(cell: str) -> str:
    """Remove the leading apostrophe that `_escape_cell` adds to a formula-like `cell`."""
    if cell.startswith("'") and _FORMULA.match(cell):
        return cell[1:]
    return cell


def _escape_cell(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell):
        return f"'{cell}"
    return cell
