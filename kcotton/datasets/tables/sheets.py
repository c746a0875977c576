"""Reads a CSV, TSV, JSON Lines or Excel file as rows of text."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import python_calamine

from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError
from kcotton.utils.spreadsheets import unescape_cell

MAX_BYTES = 100_000_000
MAX_UNPACKED_BYTES = 10 * MAX_BYTES
_WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"})
SUFFIXES = _WORKBOOK_SUFFIXES | {".csv", ".tsv", ".txt", ".jsonl"}
_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    cells: list[str]


class Sheet(NamedTuple):
    name: str
    """A workbook's name for it, or "" in a text file."""
    rows: list[Row]
    """The non-empty rows."""


def read_sheets(file: Path, encoding: str | None) -> Iterator[Sheet]:
    """Yield a workbook's visible sheets, or a text file parsed with each candidate delimiter."""
    if file.stat().st_size > MAX_BYTES:
        raise KcottonError(f"{file.name} is over {MAX_BYTES // 10**6} MB.")
    if is_workbook(file):
        yield from _read_workbook(file)
        return
    text = _decode_text(file, encoding)
    if file.suffix.lower() == ".jsonl":
        yield Sheet("", _read_json_lines(text, file))
        return
    for delimiter in _DELIMITERS:
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [Row(reader.line_num, list(map(_format_cell, cells))) for cells in reader]
        except csv.Error as error:
            raise KcottonError(f"{file.name}, line {reader.line_num}: {error}.") from None
        yield Sheet("", [row for row in rows if any(row.cells)])


def is_workbook(file: Path) -> bool:
    return file.suffix.lower() in _WORKBOOK_SUFFIXES


def _decode_text(file: Path, encoding: str | None) -> str:
    """Decode with `encoding` or, if it is None, as Unicode. A code page is never guessed."""
    data = file.read_bytes()
    # This selects among UTF-8, UTF-16 and UTF-32, by the byte order mark.
    encoding = encoding or json.detect_encoding(data)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise KcottonError(f"data.encoding={encoding} is not a known encoding.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise KcottonError(
            f"{file.name}, line {line}: the text is not valid {encoding}. Save it as "
            '"CSV UTF-8" or as an Excel workbook. For training data, you can instead name its '
            f"code page, as in {format_setting('data.encoding', 'cp1252')} (Western European "
            "Windows)."
        ) from None


def _read_workbook(file: Path) -> Iterator[Sheet]:
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as parts:
                if sum(part.file_size for part in parts.infolist()) > MAX_UNPACKED_BYTES:
                    raise KcottonError(f"{file.name} unpacks to over 1 GB.")
        with python_calamine.CalamineWorkbook.from_path(file) as workbook:
            for metadata in workbook.sheets_metadata:
                if metadata.visible == python_calamine.SheetVisibleEnum.Visible:
                    values = _read_cells(workbook, metadata.name, file)
                    rows = [
                        Row(number, list(map(_format_cell, row)))
                        for number, row in enumerate(values, 1)
                    ]
                    yield Sheet(metadata.name, [row for row in rows if any(row.cells)])
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise KcottonError(f"Cannot read the workbook {file.name}: {error}.") from None


def _read_cells(workbook: Any, name: str, file: Path) -> list[list[object]]:
    """Return a sheet's values. A vertically merged cell is repeated in each of its rows."""
    can_merge = file.suffix.lower() != ".ods"
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=can_merge)
    values: list[list[object]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if can_merge else ():
        for row in values[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = values[top][left]
    return values


def _read_json_lines(text: str, file: Path) -> list[Row]:
    """Parse `text` as JSON Lines, such as `metadata.jsonl`. The keys form the header row."""
    try:
        lines = enumerate(text.split("\n"), 1)
        objects = {number: dict(json.loads(line)) for number, line in lines if line.strip()}
    except (ValueError, TypeError, RecursionError) as error:
        raise KcottonError(f"{file.name} does not hold a JSON object a line: {error}.") from None
    headings = list(dict.fromkeys(key for record in objects.values() for key in record))
    rows = [
        Row(number, [_format_cell(record.get(key)) for key in headings])
        for number, record in objects.items()
    ]
    return [Row(0, headings), *rows]


def _format_cell(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    text = "" if value is None else unescape_cell(str(value).strip(" \t\r\n\xa0\u200b\ufeff"))
    # A spreadsheet or pandas writes the whole number 3 as 3.0.
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)
