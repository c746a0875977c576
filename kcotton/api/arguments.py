"""Validates and converts the arguments of the Python calls."""

import os
import sys
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kcotton.utils.environment import read_environment
from kcotton.utils.errors import KcottonError

if TYPE_CHECKING:
    import pandas as pd

    from kcotton.recipe.schema import Recipe

PathLike = str | os.PathLike[str]
PathLikes = PathLike | Iterable[PathLike]
type Source = PathLike | pd.DataFrame
type Sources = Source | Iterable[Source]


def check_string(value: object, name: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise KcottonError(f"`{name}` must be a string or a path, not {type(value).__name__}.")
    return os.fsdecode(value)


def check_strings(values: object, name: str) -> list[str]:
    """Return `values`, a string or path or an iterable of them, as a list of strings."""
    return [check_string(value, name) for value in _wrap_scalar(values)]


def check_source(value: Any, name: str) -> str:
    """Return the path or URL of the data source `value`. A DataFrame is first stored as CSV."""
    if not _is_dataframe(value):
        return check_string(value, name)
    from kcotton.utils.dataframes import store_dataframe

    return str(store_dataframe(value, read_environment().cache))


def check_sources(values: object, name: str) -> list[str]:
    """Return the path or URL of each data source in `values`, a scalar or an iterable."""
    return [check_source(value, name) for value in _wrap_scalar(values)]


def _wrap_scalar(values: object) -> Iterable[object]:
    if isinstance(values, str | bytes | Mapping) or _is_dataframe(values):
        return [values]
    return values if isinstance(values, Iterable) else [values]


def _is_dataframe(value: object) -> bool:
    # Importing pandas is slow, and it is already imported if `value` is a DataFrame.
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def check_path(value: object, name: str) -> Path:
    return Path(check_string(value, name)).expanduser()


def check_optional_path(value: object, name: str) -> Path | None:
    return None if value is None else check_path(value, name)


def check_dict(value: object, name: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise KcottonError(f"`{name}` must be a dict with string keys, not {value!r:.80}.")
    return dict(value)


def check_positive_integer(value: object, name: str) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise KcottonError(f"`{name}` must be a positive integer, not {value!r:.80}.")
    return int(value)


def check_setting_keys(settings: Mapping[str, object], *prefixes: str) -> None:
    """Raise `KcottonError` if a key of `settings` starts with none of `prefixes`."""
    for key in settings:
        if not f"{key}.".startswith(prefixes):
            allowed_prefixes = ", ".join(f"`{prefix}`" for prefix in prefixes)
            raise KcottonError(
                f"{key} has no effect here; only {allowed_prefixes} keys can be set."
            )


def create_recipe(settings: Mapping[str, object]) -> "Recipe":
    """Return the default recipe with `settings` applied, and its paths checked."""
    from kcotton.recipe.loader import apply_settings
    from kcotton.recipe.paths import resolve_recipe_paths
    from kcotton.recipe.schema import Recipe

    return resolve_recipe_paths(apply_settings(Recipe(), settings))
