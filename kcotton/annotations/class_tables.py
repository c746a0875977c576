"""Reads the tables in which annotation tools name their class numbers and colours."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

type Color = tuple[int, int, int]

MAX_TABLE_BYTES = 100_000
_PARENT_LEVELS = 3
_SUFFIXES = frozenset({".txt", ".names", ".csv", ".tsv", ".yaml", ".yml", ".json"})
# Such as `labelmap.txt`, `obj.names`, `_classes.csv`, `class_dict.csv` and `id2label.json`.
_TABLE_NAME = re.compile(
    r"class|label|names|colou?r|palette|legend|pixel|values|^data(set)?\.ya?ml$", re.IGNORECASE
)


@dataclass(frozen=True)
class ClassTable:
    file: Path
    names: dict[int | Color, str]
    """The class name of each number or colour."""
    is_list: bool = False
    """Whether the numbers are only positions in a list, from 0."""


def list_parent_tables(source: Path) -> list[Path]:
    """Return the candidate class tables in the ancestors of `source`, nearest first."""
    return [
        file
        for directory in source.absolute().parents[:_PARENT_LEVELS]
        for file in sorted(directory.glob("*.*"))
        if file.suffix.lower() in _SUFFIXES and _TABLE_NAME.search(file.name) and file.is_file()
    ]


def read_class_tables(files: Iterable[Path]) -> list[ClassTable]:
    """Parse those of `files` that are class tables."""
    candidates = (
        file
        for file in files
        if file.suffix.lower() in _SUFFIXES and file.stat().st_size <= MAX_TABLE_BYTES
    )
    return [table for file in candidates if (table := _read_table(file)) and table.names]


def _read_table(file: Path) -> ClassTable | None:
    try:
        if file.suffix.lower() == ".json":
            return _parse_document(file, json.loads(file.read_bytes()))
        if file.suffix.lower() in (".yaml", ".yml"):
            return _parse_document(file, yaml.safe_load(file.read_bytes()))
        return _parse_lines(file, file.read_text("utf-8-sig").splitlines())
    except (ValueError, yaml.YAMLError, RecursionError):
        return None


def _parse_document(file: Path, document: Any) -> ClassTable | None:
    """Parse `document` as a list of names, or a mapping between names and values."""
    if isinstance(document, dict):
        document = document.get("names", document.get("id2label", document))
    if isinstance(document, list) and all(isinstance(name, str | int) for name in document):
        return ClassTable(file, {i: str(name) for i, name in enumerate(document)}, is_list=True)
    if not isinstance(document, dict):
        return None
    names: dict[int | Color, str] = {}
    for key, value in document.items():
        channels = value if isinstance(value, list) else [value]
        if not all(isinstance(channel, str | int) for channel in channels):
            return None
        if str(key).isdecimal() and isinstance(value, str):
            names[int(key)] = value
        elif row := _parse_row(",".join(map(str, [key, *channels]))):
            names |= row
        else:
            return None
    # YOLO's `names` counts from 0 whether it is a list or a mapping.
    return ClassTable(file, names, is_list=list(names) == list(range(len(names))))


def _parse_lines(file: Path, lines: list[str]) -> ClassTable | None:
    lines = [line.strip() for line in lines if line.strip() and not line.startswith("# ")]
    rows = [_parse_row(line) for line in lines]
    # Only the first line may be a header.
    if rows and all(rows[1:]) and rows[-1] and file.suffix.lower() != ".names":
        names = {key: name for row in rows for key, name in row.items()}
        if len(names) >= len(rows) - 1:
            return ClassTable(file, names)
    is_name_list = file.suffix.lower() in (".txt", ".names") and _TABLE_NAME.search(file.name)
    if not is_name_list or not any(re.search(r"[^\W\d]", line) for line in lines):
        return None
    # LabelMe numbers `__ignore__` as -1.
    class_names = [line for line in lines if line != "__ignore__"]
    return ClassTable(file, dict(enumerate(class_names)), is_list=True)


def _parse_row(line: str) -> dict[int | Color, str]:
    """Parse a name with a number, a colour or both, as in `1, leaf` or `leaf:51,221,255::`."""
    numbers: list[int] = []
    name_words = []
    for token in re.findall(r"[^\s,:;=|\"'()\[\]]+", line):
        if re.fullmatch(r"#[0-9a-fA-F]{6}", token):
            numbers += bytes.fromhex(token[1:])
        elif token.isdecimal():
            numbers.append(int(token))
        elif re.search(r"[^\W\d]", token):
            name_words.append(token)
    if not name_words or len(numbers) not in (1, 2, 3, 4):
        return {}
    keys: list[int | Color] = [] if len(numbers) == 3 else [numbers[0]]
    if len(numbers) >= 3:
        keys.append((numbers[-3], numbers[-2], numbers[-1]))
    return dict.fromkeys(keys, " ".join(name_words))
