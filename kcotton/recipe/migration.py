"""Migrates recipes saved by earlier releases, preserving their behavior."""

from pathlib import Path
from typing import Any

from kcotton.recipe.catalog import MAP_FUSIONS
from kcotton.utils.errors import KcottonError
from kcotton.utils.version import FORMAT


def migrate_recipe(tree: dict[str, Any], file: Path) -> dict[str, Any]:
    """Convert `tree` to the current format. Formats 2 and 3 have the same keys."""
    saved_format = tree.pop("format", None)
    if saved_format not in (None, *range(2, FORMAT + 1)):
        raise KcottonError(f"{file} was saved by a newer kcotton. Upgrade to open it.")
    if saved_format is None and _is_format_1(tree):
        _drop_ignored_head_keys(tree["model"])
    return tree


def is_saved_by_run(tree: dict[str, Any]) -> bool:
    return "format" in tree or _is_format_1(tree)


def _is_format_1(tree: dict[str, Any]) -> bool:
    """Return whether `tree` is in format 1, which has every key but no `format` field."""
    model = tree.get("model")
    return "variants" in tree and isinstance(model, dict) and {"keep", "mask_photos"} <= set(model)


def _drop_ignored_head_keys(model: dict[str, Any]) -> None:
    """Remove from `model` the keys that format 1 ignored and the current format validates."""
    if model.get("fusion") == "peaks":
        model.pop("hidden", None)
        model.pop("dropout", None)
    if model.get("fusion") in MAP_FUSIONS:
        model.pop("class_token", None)
