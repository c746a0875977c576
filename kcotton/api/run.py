"""`run`, which executes a recipe.

The pipeline is imported after the recipe is validated, so that a recipe error is reported at once.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from kcotton.api.arguments import (
    PathLike,
    Sources,
    check_dict,
    check_optional_path,
    check_path,
    check_sources,
    check_string,
)
from kcotton.recipe.catalog import STAGES, WINNERS
from kcotton.recipe.loader import load_recipe
from kcotton.recipe.paths import resolve_recipe_paths
from kcotton.recipe.schema import Recipe
from kcotton.utils.arguments import format_argument
from kcotton.utils.backend import select_backend
from kcotton.utils.distributed import connect_cluster
from kcotton.utils.environment import read_environment
from kcotton.utils.errors import KcottonError, suggest_choice
from kcotton.utils.progress import log_warning
from kcotton.utils.report import Report


def run(
    recipe: PathLike,
    data: Sources = (),
    out: PathLike | None = None,
    backend: str | None = None,
    settings: Mapping[str, object] | None = None,
    until: str | None = None,
) -> Report:
    """Audit, train, evaluate, explain and export, as a recipe says.

    Args:
        recipe: A YAML file, or the name of a recipe that comes with kcotton.
        data: Labelled photos: a directory, archive, table or DataFrame, or a list of them. Relative
            paths in a DataFrame start at the working directory. By default, a synthetic sample.
        out: The run directory. By default it is `runs/<recipe>-<data>`.
        backend: `tensorflow`, `jax` or `torch`.
        settings: Overrides of the recipe, by dotted key.
        until: The last stage to execute.

    Returns:
        The run's metrics. For a study it is the comparison, and before evaluation the audit.

    Example:
        >>> kcotton.run("best", data="leaves", settings={"split.seed": 1})["cv"]["photo_accuracy"]
    """
    if until not in (None, *STAGES):
        raise KcottonError(f"There is no stage {until!r}. {suggest_choice(str(until), STAGES)}")
    recipe_file, overrides = check_path(recipe, "recipe"), check_dict(settings, "settings")
    if sources := check_sources(data, "data"):
        overrides["data.sources"] = sources
    resolved_recipe = resolve_recipe_paths(load_recipe(recipe_file, overrides))
    winner_placeholders = set(resolved_recipe.model.backbones) & set(WINNERS)
    if winner_placeholders and not resolved_recipe.variants:
        raise KcottonError(
            f"{min(winner_placeholders)} can only be a backbone in a study's variant."
        )
    select_backend(None if backend is None else check_string(backend, "backend"))

    from kcotton.datasets.sources import get_source_name

    data_name = "+".join(map(get_source_name, resolved_recipe.data.sources)) or "sample"
    default_directory = Path("runs", f"{recipe_file.stem}-{data_name}")
    return execute_recipe(
        resolved_recipe, check_optional_path(out, "out") or default_directory, until
    )


def execute_recipe(recipe: Recipe, output_directory: Path, until: str | None) -> Report:
    """Run `recipe` or its variants in `output_directory`, and return the resulting report."""
    from kcotton.pipeline.context import RunContext, check_output_directory
    from kcotton.pipeline.paper import run_recipe
    from kcotton.reporting.text import format_comparison, format_comparison_verdict, format_verdict
    from kcotton.storage.run_directory import RunDirectory

    check_output_directory(recipe, output_directory)
    if not recipe.data.sources:
        log_warning(
            f"no {format_argument('data')} given, so this run uses SYNTHETIC leaves. "
            "Its model cannot diagnose real plants."
        )
    environment, directory = read_environment(), RunDirectory(output_directory)
    connect_cluster(environment.cluster)
    if environment.cluster.rank > 0:
        # Only rank 0 stores results. The other processes contribute their devices to training.
        with tempfile.TemporaryDirectory() as temporary_directory:
            context = RunContext.from_recipe(recipe, directory, environment)
            last_stage = "audit" if until == "audit" else "train"
            run_recipe(context.replace_directory(Path(temporary_directory)), last_stage)
        return Report({})
    directory.check_usable()
    run_recipe(RunContext.from_recipe(recipe, directory, environment), until)

    summary = f"Report: {directory / 'report.html'}"
    if (directory / "comparison.json").exists():
        comparison = directory.read_comparison()
        verdict = format_comparison_verdict(comparison)
        summary = f"{format_comparison(comparison)}\n{summary}\n{verdict}"
        return Report.from_record(comparison, summary, directory.path)
    if directory.is_stage_finished("evaluate"):
        evaluation = directory.read_evaluation()
        summary = f"{summary}\n{format_verdict(evaluation)}"
        return Report.from_record(evaluation, summary, directory.path)
    if directory.is_stage_finished("audit"):
        return Report.from_record(directory.read_audit(), summary, directory.path)
    return Report({}, directory.path, f"Results: {directory.path}")
