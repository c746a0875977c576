"""Parses a column of dates. The order of day and month is decided once for the column."""

import contextlib
import re
from collections.abc import Mapping
from datetime import date, datetime, timedelta

# Excel counts days from here, and writes the count if a cell has lost its date format.
_EXCEL_EPOCH = date(1899, 12, 30)
_TIME_SUFFIX = re.compile(r"(?:T|,?\s)\d{1,2}:\d\d.*")
_UNAMBIGUOUS_FORMATS = (
    "%Y %m %d",
    *(f"{order} {year}" for order in ("%d %b", "%d %B", "%b %d", "%B %d") for year in ("%Y", "%y")),
)
_NUMERIC_FORMATS = (("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y"))


def parse_dates(line_by_cell: Mapping[str, int]) -> dict[str, str]:
    """Return the ISO 8601 date of each cell.

    Raises:
        ValueError: A cell is not a date, or the column fits both orders of day and month.
    """
    day_first, month_first = (
        {cell: _parse_date(cell, formats) for cell in line_by_cell} for formats in _NUMERIC_FORMATS
    )
    for cell, line in line_by_cell.items():
        if not day_first[cell] and not month_first[cell]:
            raise ValueError(f"line {line}: {cell!r} is not a date. Write it as YYYY-MM-DD.")
    interpretations = [dates for dates in (day_first, month_first) if all(dates.values())]
    if len(interpretations) == 1 or day_first == month_first:
        return interpretations[0]
    cell = next(cell for cell in line_by_cell if day_first[cell] != month_first[cell])
    problem = (
        f"could be {day_first[cell]} or {month_first[cell]}"
        if interpretations
        else "is in a column that mixes day/month with month/day"
    )
    raise ValueError(f"line {line_by_cell[cell]}: {cell!r} {problem}. Write dates as YYYY-MM-DD.")


def _parse_date(cell: str, numeric_formats: tuple[str, ...]) -> str:
    """Return `cell` as an ISO 8601 date, or "" if no date format matches."""
    if serial := re.fullmatch(r"([3-6]\d{4})(?:[.,]\d+)?", cell):
        return (_EXCEL_EPOCH + timedelta(int(serial[1]))).isoformat()
    text = _TIME_SUFFIX.sub("", cell[:100]).lower()
    if re.fullmatch(r"\d+\. ?\d+\. ?\d+\.?", text):
        # No locale writes month.day.year.
        numeric_formats = _NUMERIC_FORMATS[0]
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", text)
    text = re.sub(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b", "", text)
    text = " ".join(re.findall(r"\d+|[^\W\d_]+", re.sub(r"\bsept\b", "sep", text)))
    for date_format in (*_UNAMBIGUOUS_FORMATS, *numeric_formats):
        with contextlib.suppress(ValueError):
            return datetime.strptime(text, date_format).date().isoformat()
    return ""
