"""Rejects recipe keys that the other keys would make ineffective."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from kcotton.recipe.catalog import get_branch_name
from kcotton.recipe.schema import Finetune, Recipe
from kcotton.utils.errors import KcottonError, suggest_choice


class _Dependency(NamedTuple):
    section: str
    keys: Collection[str]
    switch: str
    """The key of the same section that enables them."""
    requirement: str
    is_met: Callable[[Recipe], object]


def _create_fusion_dependency(fusion: str, *keys: str) -> _Dependency:
    return _Dependency(
        "model", keys, "fusion", f"model.fusion={fusion}", lambda run: run.model.fusion == fusion
    )


_DEPENDENCIES = (
    _Dependency(
        "finetune",
        [key for key in Finetune.model_fields if key != "blocks"],
        "blocks",
        "finetune.blocks of 1 or more, or a distil.student. For the head, use the `train` keys",
        lambda run: run.finetune.blocks or run.distil.student,
    ),
    _Dependency(
        "distil", ("size", "hint"), "student", "a distil.student", lambda run: run.distil.student
    ),
    _create_fusion_dependency("peaks", "detectors"),
    _create_fusion_dependency("cross_attention", "pool_first"),
    _create_fusion_dependency("masked_concat", "mask_share", "mask_photos"),
)


def check_no_ignored_keys(
    runs: Collection[Recipe], overrides: Mapping[str, Any], is_stored: bool = False
) -> None:
    """Raise KcottonError for a key that is set, and has no effect on any of `runs`.

    A recipe may inherit such keys and then disable them, as `finetune.blocks: 0` does.

    Args:
        runs: A recipe, or the variants of a study.
        overrides: The `--set` values, by dotted key or nested.
        is_stored: Whether a run saved the recipe. If so, only `overrides` are checked.
    """
    overridden_keys = set(_flatten_keys(overrides))
    for dependency in _DEPENDENCIES:
        if any(map(dependency.is_met, runs)):
            continue
        for run in runs:
            section = getattr(run, dependency.section)
            is_disabled = is_stored or dependency.switch in section.model_fields_set
            for name in dependency.keys:
                key, value = f"{dependency.section}.{name}", getattr(section, name)
                is_default = value == type(section).model_fields[name].default
                if not is_default and (key in overridden_keys or not is_disabled):
                    raise KcottonError(
                        f"{key}={value} would have no effect. It needs {dependency.requirement}."
                    )

    backbones = [name for run in runs for name in (*run.model.backbones, run.distil.student)]
    branches = sorted(set(map(get_branch_name, filter(None, backbones))))
    is_disabled = is_stored or "model.backbones" in overridden_keys
    for name in sorted({name for run in runs for name in run.model.weights}.difference(branches)):
        if f"model.weights.{name}" in overridden_keys or not is_disabled:
            raise KcottonError(
                f"model.weights.{name} names no backbone of the recipe. "
                f"{suggest_choice(name, branches)}"
            )


def _flatten_keys(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"
