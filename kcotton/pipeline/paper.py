"""Runs a recipe and, if it sets `paper`, repeats its models by group and writes the tables."""

from dataclasses import replace

from kcotton.pipeline.context import RunContext, apply_not_sure_settings, read_stored_split
from kcotton.pipeline.run import run_stages
from kcotton.pipeline.study import run_study
from kcotton.recipe.loader import apply_settings
from kcotton.recipe.schema import Evaluate, Recipe, Split, Train
from kcotton.reporting.published import (
    get_grouped_directory,
    list_model_directories,
    write_published_report,
)
from kcotton.utils.progress import log_info


def run_recipe(context: RunContext, until: str | None) -> None:
    """Execute `context.recipe`, a single run or a study, up to the stage `until`."""
    (run_study if context.recipe.variants else run_stages)(context, until)
    if context.recipe.paper == "none" or until == "audit":
        return
    directory = context.directory
    with directory.acquire_lock():
        runs = list_model_directories(directory)
        for name, run in runs.items():
            # The stored recipe names the backbones that a study selected.
            recipe = run.read_recipe()
            if recipe.split.by == "image" and run.is_stage_finished("train"):
                log_info(f"\n{name}, split by group")
                grouped = get_grouped_directory(run)
                dataset = context.dataset
                if context.recipe.variants:
                    dataset = apply_not_sure_settings(dataset, recipe, context.images)
                grouped_context = replace(
                    context,
                    recipe=create_grouped_recipe(recipe),
                    directory=grouped,
                    dataset=dataset,
                    previous_split=read_stored_split(grouped),
                )
                run_stages(grouped_context, "evaluate" if context.recipe.variants else until)
        if all(run.is_stage_finished("evaluate") for run in runs.values()):
            with directory.replace_report():
                file = write_published_report(directory)
            log_info(f"\nThe paper's tables, with its values and these: {file}")


def create_grouped_recipe(recipe: Recipe) -> Recipe:
    """Return `recipe` with a split by group. Its model and cached features stay the same."""
    # An epoch over distinct photos has far fewer steps than one over files, so the papers'
    # learning rate would underfit the head.
    train_keys = {"weigh", "batch", "rate", "patience", "plateau"}
    settings = {
        "paper": "none",
        "stages": ["evaluate"],
        "split.by": "group",
        # Each fold would be fine-tuned again.
        "split.folds": recipe.split.folds if recipe.finetune.blocks else Split().folds,
        "train": Train().model_dump(include=train_keys),
        "evaluate": Evaluate().model_dump(),
    }
    return apply_settings(recipe, settings)
