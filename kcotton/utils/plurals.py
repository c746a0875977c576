"""Formats a count with its noun."""


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return text such as `1 photo` or `1,200 photos`. `plural` defaults to `singular` + `s`."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
