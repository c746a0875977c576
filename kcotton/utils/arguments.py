"""Formats an argument for a message, in the syntax of the interface that the user called.

Call these functions when the message is built, never in a module-level constant.
"""

import contextlib
import json
import re
import shlex
from collections.abc import Iterator, Mapping

# The options whose names differ from those of their Python arguments.
_OPTION_NAMES = {
    "settings": "set",
    "mapping": "map",
    "columns": "column",
    "allowed_hosts": "allow-host",
}
_SHELL_SAFE = re.compile(r"[\w@%+=:,./-]+")
_EXPANDED_IN_DOUBLE_QUOTES = re.compile(r'["$`!\\]')

_is_command_line = False


@contextlib.contextmanager
def use_command_line_syntax(enabled: bool = True) -> Iterator[None]:
    """Format arguments as command-line options inside the block, in every thread."""
    global _is_command_line
    previous, _is_command_line = _is_command_line, enabled
    try:
        yield
    finally:
        _is_command_line = previous


def is_command_line() -> bool:
    return _is_command_line


def format_argument(name: str, value: object = None) -> str:
    """Format the Python argument `name`, or its command-line option, with an optional `value`.

    | call                        | Python                 | command line    |
    | --------------------------- | ---------------------- | --------------- |
    | `("out")`                   | `out=`, in backticks   | `--out`         |
    | `("backend", "jax")`        | `backend="jax"`        | `--backend jax` |
    | `("rescore", True)`         | `rescore=True`         | `--rescore`     |
    | `("mapping", {"a": "b"})`   | `mapping={"a": "b"}`   | `--map a=b`     |
    """
    if not _is_command_line:
        return f"`{name}=`" if value is None else f"{name}={_format_literal(value)}"
    option = f"--{_OPTION_NAMES.get(name, name.replace('_', '-'))}"
    if value is None or value is True:
        return option
    if not isinstance(value, Mapping):
        return f"{option} {_quote_word(str(value))}"
    pairs = (
        f"{key}={str(item).lower() if isinstance(item, bool) else item}"
        for key, item in value.items()
    )
    return " ".join(f"{option} {_quote_word(pair)}" for pair in pairs)


def format_setting(key: str, value: object) -> str:
    """Format one recipe override: `settings={"key": value}`, or `--set key=value`."""
    return format_argument("settings", {key: value})


def _format_literal(value: object) -> str:
    if isinstance(value, Mapping):
        items = (f"{_format_literal(key)}: {_format_literal(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _quote_word(word: str) -> str:
    """Quote `word` for a shell, preferring double quotes, which Windows also accepts."""
    if _SHELL_SAFE.fullmatch(word):
        return word
    return shlex.quote(word) if _EXPANDED_IN_DOUBLE_QUOTES.search(word) else f'"{word}"'
