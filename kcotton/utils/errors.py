"""The exception for errors that the user can correct."""

from collections.abc import Iterable
from difflib import get_close_matches


class KcottonError(Exception):
    """Bad input or a missing resource. The message names the cause.

    Example:
        >>> try:
        ...     kcotton.load("runs/missing")
        ... except kcotton.KcottonError as error:
        ...     print(error)
        runs/missing does not exist.
    """


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return a sentence naming the choice most similar to `word`, or else all `choices`."""
    candidates = list(choices)
    close_matches = get_close_matches(word.lower(), candidates, n=1, cutoff=0.5)
    if close_matches:
        return f"Did you mean {close_matches[0]!r}?"
    return f"Choose from: {', '.join(candidates)}."
