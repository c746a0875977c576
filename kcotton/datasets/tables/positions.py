"""Parses latitudes and longitudes."""

import re

from kcotton.datasets.dataset import Position

_NUMBER = r"\d{1,3}(?:[.,]\d+)?"
_COORDINATE = re.compile(
    rf"(?P<sign>[-+\u2212]?)(?P<degrees>{_NUMBER}(?:e-\d\d?)?)\s*[°º]?\s*"
    rf"(?:(?P<minutes>{_NUMBER})['\u2032]\s*)?(?:(?P<seconds>{_NUMBER})[\"\u2033]\s*)?"
    r"(?P<hemisphere>[nsew]?)"
)
# ODK and Kobo append the altitude and the accuracy.
_PAIR = re.compile(r"(-?\d+\.\d+)[;,\s]+(-?\d+\.\d+)(?:[;,\s]+-?[\d.]+){0,2}")


def split_coordinates(cell: str) -> tuple[str, str] | None:
    """Split a cell that holds a latitude and then a longitude."""
    match = _PAIR.fullmatch(cell)
    return (match[1], match[2]) if match else None


def parse_position(latitude: str, longitude: str) -> Position | None:
    """Parse `latitude` and `longitude` into a `Position` in decimal degrees.

    Return None for an empty cell, and for (0, 0), which devices write without a GPS fix.

    Raises:
        ValueError: A cell is not a coordinate, or is out of range.
    """
    if not latitude or not longitude:
        return None
    position = Position(
        _parse_coordinate(latitude, "latitude", 90, "ns"),
        _parse_coordinate(longitude, "longitude", 180, "ew"),
    )
    return position if any(position) else None


def _parse_coordinate(cell: str, name: str, limit: int, hemispheres: str) -> float:
    match = _COORDINATE.fullmatch(" ".join(cell.lower().split()))
    if match and match["hemisphere"] in hemispheres:
        parts = (match[unit] or "0" for unit in ("degrees", "minutes", "seconds"))
        value = sum(float(part.replace(",", ".")) / 60**index for index, part in enumerate(parts))
        if value <= limit:
            is_negative = match["sign"] not in "+" or match["hemisphere"] == hemispheres[1]
            return float(-value if is_negative else value)
    raise ValueError(f"{cell!r} is not a {name} in degrees, from -{limit} to {limit}.")
