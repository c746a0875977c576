"""Checks the paths that a recipe names, and makes them absolute for the saved copy."""

from pathlib import Path, PureWindowsPath
from typing import Any

from kcotton.recipe import catalog
from kcotton.recipe.loader import apply_settings
from kcotton.recipe.schema import Recipe
from kcotton.utils.errors import KcottonError

_REMOTE = ("kaggle:", "https://", "www.kaggle.com/", "kaggle.com/", *catalog.PRESET_SCHEMES)


def resolve_recipe_paths(recipe: Recipe) -> Recipe:
    model = recipe.model
    settings: dict[str, object] = {
        "data.sources": [_resolve_path(source, "the data") for source in recipe.data.sources],
        "model.backbones": [_resolve_backbone(name, "model.backbones") for name in model.backbones],
        "model.weights": {
            name: _resolve_path(path, "model.weights") for name, path in model.weights.items()
        },
        "not_sure.decline": [
            _resolve_path(path, "not_sure.decline") for path in recipe.not_sure.decline
        ],
        "evaluate.outside": {
            name: {"source": _resolve_path(outside.source, f"evaluate.outside.{name}")}
            for name, outside in recipe.evaluate.outside.items()
        },
    }
    if recipe.distil.student:
        settings["distil.student"] = _resolve_backbone(recipe.distil.student, "distil.student")
    if recipe.explain.masks and recipe.explain.masks != "synthetic":
        settings["explain.masks"] = _resolve_path(recipe.explain.masks, "explain.masks")
    if recipe.data.masks:
        settings["data.masks"] = _resolve_path(recipe.data.masks, "data.masks")
    if recipe.export.wording:
        settings["export.wording"] = _resolve_path(recipe.export.wording, "export.wording")
    return apply_settings(recipe, settings)


def shorten_absolute_path(text: str) -> str:
    """Return the last component of an absolute POSIX or Windows path, or else `text` unchanged."""
    path = PureWindowsPath(text)
    return (path.name or text) if path.root else text


def remove_absolute_paths(recipe: Recipe) -> Recipe:
    """Return a display-only copy of `recipe`, with each absolute path shortened to `.../name`."""

    def shorten_paths(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shorten_paths(item) for key, item in value.items()}
        if isinstance(value, list):
            return [shorten_paths(item) for item in value]
        if isinstance(value, str) and (name := shorten_absolute_path(value)) != value:
            return f".../{name}"
        return value

    return Recipe.model_validate(shorten_paths(recipe.model_dump(mode="json", exclude_unset=True)))


def _resolve_backbone(name: str, key: str) -> str:
    if name in catalog.BACKBONES or name in catalog.WINNERS:
        return name
    return _resolve_path(name, key)


def _resolve_path(name: str, key: str) -> str:
    if name.startswith(_REMOTE):
        return name
    path = Path(name).expanduser()
    if not path.exists():
        raise KcottonError(f"{name} does not exist ({key}).")
    return str(path.absolute())
