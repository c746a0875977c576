"""Finds and parses a recipe, applies `extends` and overrides, and formats validation errors."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from kcotton.recipe.ignored_keys import check_no_ignored_keys
from kcotton.recipe.migration import is_saved_by_run, migrate_recipe
from kcotton.recipe.schema import Outside, Recipe, Section
from kcotton.utils.errors import KcottonError, suggest_choice
from kcotton.utils.version import FORMAT

MAX_BYTES, MAX_DEPTH, MAX_EXTENDS = 100_000, 12, 16
_RESERVED_VARIANT_NAMES = ("earlier", "paper")
type Tree = dict[str, Any]
type Settings = Mapping[str, object]
"""Recipe overrides, by dotted key."""


def list_builtin_recipes() -> dict[str, Path]:
    """Return the path of each built-in recipe by name, from the wheel or a source checkout."""
    package = Path(__file__).parents[1]
    directory = (
        package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    )
    files = sorted(directory.rglob("*.yaml"), key=lambda file: (len(file.parts), file))
    return {file.relative_to(directory).with_suffix("").as_posix(): file for file in files}


def find_recipe(name: str | Path, base_directory: Path = Path()) -> Path:
    if (base_directory / name).is_file():
        return base_directory / name
    builtin_recipes = list_builtin_recipes()
    recipe_name = Path(name).as_posix().removeprefix("recipes/").removesuffix(".yaml")
    if recipe_name not in builtin_recipes:
        raise KcottonError(
            f"There is no recipe {str(name)!r}. {suggest_choice(recipe_name, builtin_recipes)}"
        )
    return builtin_recipes[recipe_name]


def load_recipe(name: str | Path, settings: Mapping[str, Any] | None = None) -> Recipe:
    """Return the validated recipe. `settings`, by dotted key, overrides the variants too."""
    override_tree = _expand_dotted_keys(settings or {})
    file = find_recipe(name)
    tree = _merge_trees(_read_recipe_file(file, ()), override_tree)
    if isinstance(tree.get("variants"), dict):
        shared_overrides = {
            k: v for k, v in override_tree.items() if k not in ("variants", "data", "split")
        }
        tree["variants"] = {
            key: _merge_trees(_expand_dotted_keys(overrides), shared_overrides)
            if isinstance(overrides, dict)
            else overrides
            for key, overrides in tree["variants"].items()
        }
    recipe = _validate_recipe(tree, str(name))
    runs = list(expand_variants(recipe).values()) or [recipe]
    check_no_ignored_keys(
        runs, override_tree, is_saved_by_run(_parse_yaml(file.read_bytes(), str(file)))
    )
    return recipe


def expand_variants(study: Recipe) -> dict[str, Recipe]:
    base_tree: Tree = _dump_set_keys(study) | {"variants": {}}
    recipes = {}
    for name, overrides in study.variants.items():
        if shared_keys := sorted({"data", "split", "variants"} & set(overrides)):
            raise KcottonError(
                f"Variant {name} sets {shared_keys[0]}, which a study's runs must share."
            )
        if name.casefold() in _RESERVED_VARIANT_NAMES:
            raise KcottonError(f"A variant cannot be named {name!r}: a study uses that directory.")
        recipes[name] = _validate_recipe(_merge_trees(base_tree, overrides), f"variant {name}")
    return recipes


def apply_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    return _validate_recipe(
        _merge_trees(_dump_set_keys(recipe), _expand_dotted_keys(settings)), "the settings"
    )


def parse_settings(pairs: Iterable[str]) -> Tree:
    """Parse `KEY=VALUE` strings in `pairs` into a dict. Each value is parsed as YAML."""
    settings = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if not separator or not key.strip():
            raise KcottonError(f"--set needs KEY=VALUE, not {pair!r}.")
        # YAML has its own meaning for a space, a comma, `|` and `&`.
        is_literal = key.strip() == "data.label_separator" and re.fullmatch(r"[^\w'\"~]+", value)
        settings[key.strip()] = value if is_literal else _parse_yaml(value, f"--set {key}")
    return settings


def dump_recipe(recipe: Recipe) -> str:
    """Serialize `recipe` to YAML, including defaults, so that a changed default has no effect."""
    # Defaults depend on the variant, so a study serializes only its explicitly set keys.
    tree = _dump_set_keys(recipe) if recipe.variants else recipe.model_dump(mode="json")
    return yaml.safe_dump({"format": FORMAT} | tree, sort_keys=False, allow_unicode=True)


def _dump_set_keys(recipe: Recipe) -> Tree:
    """Return the explicitly set keys of `recipe`. Some defaults depend on other keys."""
    return recipe.model_dump(mode="json", exclude_unset=True)


def _read_recipe_file(path: Path, visited_paths: tuple[Path, ...]) -> Tree:
    if path.resolve() in visited_paths or len(visited_paths) > MAX_EXTENDS:
        raise KcottonError(f"{path} extends itself, or through more than {MAX_EXTENDS} recipes.")
    if path.stat().st_size > MAX_BYTES:
        raise KcottonError(f"{path} is over {MAX_BYTES:,} bytes, too large for a recipe.")
    tree = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(tree, dict):
        raise KcottonError(f"{path} must hold `key: value` lines.")
    tree = migrate_recipe(_expand_dotted_keys(tree), path)
    parent_name = tree.pop("extends", None)
    if parent_name is None:
        return tree
    parent_path = find_recipe(str(parent_name), path.parent)
    # A user's concat.yaml that extends "concat.yaml" refers to the built-in recipe.
    if parent_path.resolve() == path.resolve():
        parent_path = list_builtin_recipes().get(path.stem, parent_path)
    return _merge_trees(_read_recipe_file(parent_path, (*visited_paths, path.resolve())), tree)


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that also rejects aliases, deep nesting and duplicate keys."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not allowed; use `extends`")
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it nests deeper than {MAX_DEPTH} levels")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.YAMLError(
                    f"{key.value!r} appears again on line {key.start_mark.line + 1}"
                )
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, location: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise KcottonError(f"Cannot read {location}: {error}") from None


def _expand_dotted_keys(settings: Mapping[Any, Any]) -> Tree:
    tree: Tree = {}
    for key, value in settings.items():
        for part in reversed(str(key).split(".", MAX_DEPTH)):
            value = {part: value}
        tree = _merge_trees(tree, value)
    return tree


def _merge_trees(base: Tree, overrides: Tree) -> Tree:
    merged = dict(base)
    for key, value in overrides.items():
        base_value = base.get(key)
        if isinstance(base_value, dict) and isinstance(value, dict) and value:
            merged[key] = _merge_trees(base_value, value)
        # A section whose lines are all commented out parses as null.
        elif value is None and key in Recipe.model_fields:
            continue
        else:
            merged[key] = value
    return merged


def _validate_recipe(tree: Tree, location: str) -> Recipe:
    try:
        return Recipe.model_validate(tree)
    except pydantic.ValidationError as error:
        error_details = [
            detail for detail in error.errors() if detail["type"] != "default_factory_not_called"
        ]
        lines = dict.fromkeys(map(_format_validation_error, error_details[:8]))
        raise KcottonError(f"In {location}:\n  " + "\n  ".join(lines)) from None


def _format_validation_error(error: Any) -> str:
    key = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
    key = key.removesuffix(".constrained-int")
    if error["type"] == "extra_forbidden":
        is_outside_key = key.startswith("evaluate.outside.")
        valid_keys = (
            list(Outside.model_fields) if is_outside_key else ["extends", *list_recipe_keys()]
        )
        leaf_key = str(error["loc"][-1])
        suffix_matches = [name for name in valid_keys if name.endswith(f".{leaf_key}")]
        hint = suggest_choice(leaf_key if is_outside_key else key, suffix_matches or valid_keys)
        return f"{key}: unknown key. {hint}"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    return f"{key}: {error['msg']}, not {error['input']!r:.80}"


def list_recipe_keys() -> Tree:
    """Return every dotted key, with its pydantic field."""
    keys = {}
    for name, field in Recipe.model_fields.items():
        keys[name] = field
        if isinstance(field.default, Section):
            keys |= {
                f"{name}.{key}": child for key, child in type(field.default).model_fields.items()
            }
    return keys
