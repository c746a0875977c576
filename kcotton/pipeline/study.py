"""A study: several variants of a recipe, on one split and one cache."""

from collections.abc import Mapping
from dataclasses import replace

from kcotton.evaluation.comparison import EvaluatedRun, compare_runs
from kcotton.evaluation.records import Comparison
from kcotton.model_selection.audit import PreviousSplit
from kcotton.pipeline.context import RunContext, apply_not_sure_settings
from kcotton.pipeline.run import run_stages
from kcotton.recipe import catalog
from kcotton.recipe.loader import apply_settings, expand_variants
from kcotton.recipe.paths import resolve_recipe_paths
from kcotton.recipe.schema import Recipe
from kcotton.reporting.report import write_study_report
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import remove_path, write_record
from kcotton.utils.progress import log_info


def run_study(context: RunContext, until: str | None) -> None:
    """Run each variant of `context.recipe` up to the stage `until`, then compare them."""
    study, variants = context.directory, expand_variants(context.recipe)
    recipes = {name: resolve_recipe_paths(recipe) for name, recipe in variants.items()}
    # Read before any training, so that a bad path in the last variant fails early.
    datasets = {
        name: apply_not_sure_settings(context.dataset, recipe, context.images)
        for name, recipe in recipes.items()
    }
    context = replace(context, map_backbones=_find_map_backbones(list(recipes.values())))
    # `_select_winner` reads validation metrics, so every trained variant is evaluated.
    until = "evaluate" if until == "train" else until
    with study.acquire_lock():
        if study.state.stages:
            raise KcottonError(
                f"{study.path} holds a single run. Choose another directory for a study."
            )
        if _has_changed_recipe(study, context.recipe):
            log_info(f"The study's earlier recipe and report are kept in {study.create_backup()}.")
        study.update_state(variants=list(recipes))
        with study.replace_report():
            for name in ("comparison.json", "report.html"):
                remove_path(study / name)
        study.save_recipe(context.recipe)

        evaluated: dict[str, RunDirectory] = {}
        for number, (name, recipe) in enumerate(recipes.items(), 1):
            log_info(f"\n{name} ({number} of {len(recipes)})")
            directory = RunDirectory(study / name)
            has_winners = any(backbone in catalog.WINNERS for backbone in recipe.model.backbones)
            if until != "audit":
                recipe = _substitute_winners(recipe, list(evaluated.values()))
            variant = replace(
                context,
                recipe=recipe,
                directory=directory,
                dataset=datasets[name],
                chosen_on_validation=has_winners,
            )
            run_stages(variant, until)
            # Later variants preserve this split.
            split = PreviousSplit(directory.read_audit(), recipe.split)
            context = replace(context, previous_split=split)
            if directory.is_stage_finished("evaluate"):
                evaluated[name] = directory
        if evaluated:
            comparison = compare_directories(evaluated)
            write_record(study / "comparison.json", comparison)
            with study.replace_report():
                write_study_report(study / "report.html", comparison, in_study=True)


def _has_changed_recipe(study: RunDirectory, recipe: Recipe) -> bool:
    has_recipe = (study / "recipe.yaml").is_file()
    return has_recipe and study.read_recipe().model_dump() != recipe.model_dump()


def compare_directories(directories: Mapping[str, RunDirectory]) -> Comparison:
    """Compare evaluated runs, given by display name."""
    runs = [
        EvaluatedRun(name, run.read_training().branches, run.read_evaluation(), run.read_held_out())
        for name, run in directories.items()
    ]
    return compare_runs(runs)


def _find_map_backbones(recipes: list[Recipe]) -> frozenset[str]:
    """Return the backbones whose maps some variant reads, so that one pass can cache them."""
    models = [recipe.model for recipe in recipes]
    map_models = [
        model
        for model in models
        if model.attention or catalog.is_map_fusion(model.fusion, model.pool_first)
    ]
    return frozenset(name for model in map_models for name in model.backbones)


def _substitute_winners(recipe: Recipe, previous_runs: list[RunDirectory]) -> Recipe:
    """Replace `best_cnn` and `best_transformer` by the backbones that they stand for."""
    branch = recipe.explain.branch
    if branch and "explain" in recipe.stages:
        branch = _select_winner(branch, previous_runs)
    backbones = [_select_winner(name, previous_runs) for name in recipe.model.backbones]
    return apply_settings(recipe, {"model.backbones": backbones, "explain.branch": branch})


def _select_winner(name: str, previous_runs: list[RunDirectory]) -> str:
    """Return the single backbone of the kind `name` with the best validation score."""
    if name not in catalog.WINNERS:
        return name
    scores = {}
    for directory in previous_runs:
        first_backbone, *extra_backbones = directory.read_recipe().model.backbones
        catalog_entry = catalog.BACKBONES.get(first_backbone)
        if (
            not extra_backbones
            and catalog_entry
            and catalog_entry.transformer == catalog.WINNERS[name]
        ):
            val = directory.read_evaluation().val
            scores[first_backbone] = (val.photo_accuracy or 0, -val.brier)
    if not scores:
        raise KcottonError(f"{name} needs an earlier variant with one backbone of that kind.")
    return max(scores, key=lambda backbone: scores[backbone])
