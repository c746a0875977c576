"""Parses label cells, and detects those that name several classes."""

import json
import re
from collections.abc import Collection

from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.directory_names import split_words

# What R, pandas, Excel and Roboflow write where there is no label.
_MISSING = frozenset(
    [
        "",
        *"_ na n/a nan null ? unlabeled unlabelled #n/a #div/0! #ref! #value! #name? #num!".split(),
    ]
)


def is_missing(cell: str) -> bool:
    return normalize_name(cell) in _MISSING


def parse_labels(cell: str, separator: str | None = None) -> list[str]:
    """Return a cell's labels. Label Studio and Hugging Face write lists, such as `["rust"]`."""
    labels = split_labels(cell, separator) if separator and not is_missing(cell) else [cell]
    if cell.startswith(("[", '{"choices"')) and cell.endswith(("]", "}")):
        labels = _parse_list(cell)
    return [label for label in labels if not is_missing(label)]


def split_labels(text: str, separator: str) -> list[str]:
    """Split `text` at `separator`. Spaces around either are ignored."""
    parts = text.split(separator.strip() or None)
    return [label for part in parts if (label := part.strip().strip(",;"))] or [text]


def _parse_list(cell: str) -> list[str]:
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        # As Python prints a list.
        return [item.strip(" '\"") for item in cell[1:-1].split(",")]
    items = value["choices"] if isinstance(value, dict) else value
    return [str(item) for item in items] if isinstance(items, list) else [str(items)]


def find_compound_labels(labels: Collection[str]) -> set[str]:
    """Return the labels that concatenate others, such as `rust scab` beside `rust` and `scab`."""
    tokenized_labels = {tuple(split_words(label)) for label in labels}
    return {label for label in labels if _is_compound_label(label, tokenized_labels)}


def _is_compound_label(label: str, tokenized_labels: set[tuple[str, ...]]) -> bool:
    # These separators delimit labels even if only one part occurs alone.
    parts = re.split(r"[;|+&]", label)
    if len(parts) > 1 and any(tuple(split_words(part)) in tokenized_labels for part in parts):
        return True
    # Without a space or a comma, `rust_scab` is one name, as its author meant.
    if not re.search(r"[\s,/]", label):
        return False
    label_words = tuple(split_words(label))
    prefix_lengths = [
        end for end in range(1, len(label_words)) if label_words[:end] in tokenized_labels
    ]
    return bool(prefix_lengths) and any(
        label_words[start:] in tokenized_labels
        for start in range(prefix_lengths[0], len(label_words))
    )
