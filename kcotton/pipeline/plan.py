"""Decides which of a run's stages to execute, keep or discard."""

from dataclasses import dataclass

from kcotton.pipeline.context import RunContext
from kcotton.recipe.catalog import STAGES
from kcotton.recipe.schema import Recipe

# The recipe's sections that determine each stage's result. The input digest covers `data`.
_SECTIONS = {
    "audit": ("split",),
    "train": ("model", "augment", "train", "finetune", "distil", "severity", "not_sure"),
    "evaluate": ("evaluate",),
    "explain": ("explain",),
    "export": ("export",),
}
_DEPENDENCIES = {"train": "audit", "evaluate": "train", "explain": "train", "export": "train"}


@dataclass(frozen=True)
class Plan:
    requested: list[str]
    to_run: list[str]
    outdated: list[str]
    """Finished stages whose results must be discarded."""
    recipe: Recipe
    """The recipe to save. A stage that is kept has the settings that it was made with."""


def create_plan(context: RunContext, until: str | None) -> Plan:
    """Return the stages up to `until` to execute, and the outdated stages to discard."""
    directory, recipe = context.directory, context.recipe
    requested = list_requested_stages(recipe, until)
    recorded_stages = [stage for stage in STAGES if stage in directory.state.stages]
    stored_recipe = directory.read_recipe() if recorded_stages else recipe

    outdated: list[str] = []
    for stage in recorded_stages:
        has_same_settings = all(
            getattr(stored_recipe, name).model_dump() == getattr(recipe, name).model_dump()
            for name in _SECTIONS[stage]
        )
        # A stage that was not requested is kept, unless its dependency is outdated.
        has_changed = stage in requested and not (
            has_same_settings and context.has_same_files(stage)
        )
        is_missing = stage in requested and not directory.is_stage_finished(stage)
        if has_changed or is_missing or _DEPENDENCIES.get(stage) in outdated:
            outdated.append(stage)

    valid_stages = [stage for stage in recorded_stages if stage not in outdated]
    stored_settings = {
        name: getattr(stored_recipe, name) for stage in valid_stages for name in _SECTIONS[stage]
    }
    to_run = [
        stage for stage in requested if stage in outdated or not directory.is_stage_finished(stage)
    ]
    return Plan(requested, to_run, outdated, recipe.model_copy(update=stored_settings))


def list_requested_stages(recipe: Recipe, until: str | None) -> list[str]:
    """Return the recipe's stages up to `until`, with their dependencies."""
    last_index = max(map(STAGES.index, recipe.stages), default=0)
    if until:
        last_index = min(last_index, STAGES.index(until))
    # Only `explain` is never needed by a later stage.
    return [
        stage for stage in STAGES[: last_index + 1] if stage != "explain" or stage in recipe.stages
    ]
