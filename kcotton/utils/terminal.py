"""Plain text for the terminal."""

import io
import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def replace_control_characters(text: str) -> str:
    """Replace control characters and surrogates in `text` with U+FFFD.

    File names may contain undecodable bytes and terminal escape sequences.
    """
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format `header` and `rows` as aligned columns, without wrapping, truncation or markup."""
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(replace_control_characters(cell)) for cell in row))
    buffer = io.StringIO()
    Console(file=buffer, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def format_number(value: float | None, places: int = 3) -> str:
    return "-" if value is None else f"{value:,.{places}f}"


def format_p_value(value: float | None) -> str:
    if value is None:
        return "-"
    # Report an upper bound, since a p-value must not be rounded to 0.
    return "p < 0.001" if value < 0.001 else f"p = {format_number(value)}"


def format_percent_range(interval: Sequence[float | None] | None) -> str:
    return " to ".join(map(format_percent, interval)) if interval else "-"


def format_truncated_list(names: Sequence[str], max_count: int = 6) -> str:
    """Join the first `max_count` of `names`, and append the count of the rest."""
    joined_names = ", ".join(names[:max_count])
    return (
        f"{joined_names} and {len(names) - max_count} more"
        if len(names) > max_count
        else joined_names
    )
