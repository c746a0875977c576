"""`export`, which converts a run's model for other runtimes."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from kcotton.api.arguments import (
    PathLike,
    Sources,
    check_dict,
    check_path,
    check_setting_keys,
    check_sources,
    check_string,
    check_strings,
)
from kcotton.pipeline.context import RunContext
from kcotton.pipeline.run import update_report
from kcotton.pipeline.stages import Stages
from kcotton.pipeline.web_export import WebExport, check_page_size, fit_precision_to_page, fits_page
from kcotton.recipe.loader import apply_settings
from kcotton.recipe.schema import Recipe
from kcotton.reporting import text
from kcotton.storage.backups import remove_backup
from kcotton.storage.run_directory import WORDING, RunDirectory
from kcotton.utils import tensorflow_process
from kcotton.utils.environment import read_environment
from kcotton.utils.files import compute_file_stamp
from kcotton.utils.progress import log_info, log_warning
from kcotton.utils.report import Report


def export(
    run: PathLike,
    formats: str | Iterable[str] = (),
    precision: str | None = None,
    data: Sources = (),
    settings: Mapping[str, object] | None = None,
    wording: PathLike | None = None,
) -> Report:
    """Write a run's model for other runtimes, and check each file against Keras.

    Args:
        run: A run directory.
        formats: Any of `tflite`, `saved_model` and `web`. By default, the recipe's.
        precision: Of the TFLite file: `float32`, `float16` or `int8`. By default, the recipe's, or
            `int8` if the `web` page cannot hold the model otherwise.
        data: The run's photos, if they have moved.
        settings: `export.` keys.
        wording: A table of names, advice and translations for the `web` page, which it implies.

    Returns:
        Each file's size, speed and accuracy, as `export/checks.json` holds them.

    Example:
        >>> kcotton.export("runs/mine", "tflite", precision="float16").folder
    """
    overrides, format_names = check_dict(settings, "settings"), check_strings(formats, "formats")
    check_setting_keys(overrides, "export.")
    if wording:
        overrides["export.wording"] = check_string(wording, "wording")
        format_names = list(dict.fromkeys([*format_names, "web"]))
    if precision:
        overrides["export.precision"] = precision
    if format_names:
        overrides["export.formats"] = format_names
    sources, environment = check_sources(data, "data"), read_environment()
    directory = RunDirectory.open(check_path(run, "run"), needs="evaluate")
    stored_recipe = directory.read_recipe()
    recipe = apply_settings(stored_recipe, overrides)
    is_exported = directory.is_stage_finished("export")
    if recipe.export.wording:
        wording_file = Path(recipe.export.wording).expanduser().absolute()
        # Fall back to the last export's copy if the configured wording file is missing.
        if (
            "export.wording" not in overrides
            and not wording_file.exists()
            and (directory / WORDING).exists()
        ):
            wording_file = (directory / WORDING).absolute()
        recipe = apply_settings(recipe, {"export.wording": str(wording_file)})
    parameter_count = directory.read_evaluation().cost.parameters
    requests_page = "web" in recipe.export.formats and "export.formats" in overrides
    if is_exported:
        # Requesting one format must not remove another that is already exported.
        format_names = list(dict.fromkeys([*stored_recipe.export.formats, *recipe.export.formats]))
        recipe = apply_settings(recipe, {"export.formats": format_names})
    if "export.precision" in overrides and requests_page:
        check_page_size(parameter_count, recipe.export.precision)
    elif "export.precision" in overrides:
        recipe = _drop_oversized_page(recipe, parameter_count)
    recipe = fit_precision_to_page(recipe, parameter_count)
    with directory.acquire_lock():
        context = RunContext.from_stored_run(recipe, directory, environment, sources)
        has_same_settings = recipe.export.model_dump() == stored_recipe.export.model_dump()
        if not (is_exported and has_same_settings and context.has_same_files("export")):
            WebExport.from_context(context)
            with _back_up_export(directory), tensorflow_process.TensorFlowChild() as converter:
                Stages(context).run_export_stage(converter)
            directory.save_recipe(context.recipe)
            update_report(context)
    checks, export_directory = directory.read_export_checks(), directory / "export"
    return Report.from_record(
        checks, f"{text.format_exports(checks)}\nFiles: {export_directory}", export_directory
    )


def _drop_oversized_page(recipe: Recipe, parameter_count: int) -> Recipe:
    """Return `recipe` without the `web` format, if the page cannot hold its `export.precision`."""
    settings = recipe.export
    if "web" not in settings.formats or fits_page(parameter_count, settings.precision):
        return recipe
    log_warning(
        f"the phone page cannot hold this model in {settings.precision}, so this export has none."
    )
    format_names = dict.fromkeys("tflite" if name == "web" else name for name in settings.formats)
    return apply_settings(recipe, {"export.formats": list(format_names)})


@contextlib.contextmanager
def _back_up_export(directory: RunDirectory) -> Iterator[None]:
    """Back up `directory` if it has `export/`. Delete the backup if `export/` is unchanged."""
    if not directory.has_stage_files("export"):
        yield
        return
    stamp, backup = compute_file_stamp([directory / "export"]), directory.create_backup()
    try:
        yield
    finally:
        if compute_file_stamp([directory / "export"]) == stamp:
            remove_backup(backup)
        else:
            log_info(f"The earlier export is kept in {backup}.")
