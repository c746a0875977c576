"""Loads and validates the offline page's inputs, so that an error precedes any slow stage."""

from dataclasses import dataclass
from pathlib import Path

from kcotton.exporting.records import HEATMAP_TFLITE, MODEL_TFLITE, ExportChecks
from kcotton.pipeline.context import RunContext
from kcotton.recipe.schema import Recipe
from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import get_disk_usage
from kcotton.utils.progress import log_info
from kcotton.web import bundle, litert
from kcotton.web.wording import Wording, read_wording

_BYTES_PER_WEIGHT = {"float32": 4, "float16": 2, "int8": 1}


def fits_page(parameter_count: int, precision: str) -> bool:
    return _estimate_size_mb(parameter_count, precision) <= bundle.MAX_MODEL_MB


def check_page_size(parameter_count: int, precision: str) -> None:
    """Raise KcottonError if a model of `parameter_count` weights is too large in `precision`."""
    if fits_page(parameter_count, precision):
        return
    advice = (
        "Distil it, or train a smaller one on the photos.zip in its run directory: "
        "recipes/field.yaml is the most accurate that fits, and recipes/tiny.yaml is under 5 MB."
    )
    if fits_page(parameter_count, "int8"):
        advice = f"It fits with {format_setting('export.precision', 'int8')}."
    raise KcottonError(f"{_describe_size(parameter_count, precision)}. {advice}")


def fit_precision_to_page(recipe: Recipe, parameter_count: int) -> Recipe:
    """Return `recipe`, with `export.precision=int8` if its page cannot hold the model otherwise.

    Raises:
        KcottonError: If the model is too large for the page in int8 too.
    """
    settings = recipe.export
    if "web" not in settings.formats or fits_page(parameter_count, settings.precision):
        return recipe
    check_page_size(parameter_count, "int8")
    log_info(f"{_describe_size(parameter_count, settings.precision)}, so it is exported in int8.")
    return recipe.model_copy(update={"export": settings.model_copy(update={"precision": "int8"})})


def _estimate_size_mb(parameter_count: int, precision: str) -> float:
    return parameter_count * _BYTES_PER_WEIGHT[precision] / 1e6


def _describe_size(parameter_count: int, precision: str) -> str:
    return (
        f"In {precision} this model would take {_estimate_size_mb(parameter_count, precision):.0f} "
        f"MB, and a phone's page may hold {bundle.MAX_MODEL_MB} MB"
    )


@dataclass(frozen=True)
class WebExport:
    runtime: litert.Runtime
    wording: Wording
    synthetic: bool

    @classmethod
    def from_context(cls, context: RunContext) -> "WebExport | None":
        """Load the web export's inputs, or return None if `export.formats` lacks `web`."""
        settings, dataset = context.recipe.export, context.dataset
        if "web" not in settings.formats:
            return None
        table = Path(settings.wording) if settings.wording else None
        sources = list({photo.source for photo in dataset.photos})
        wording = read_wording(dataset.classes, table, sources, dataset.schema)
        return cls(litert.fetch_runtime(context.environment.cache), wording, dataset.synthetic)

    def write_bundle(self, export_directory: Path, checks: ExportChecks) -> ExportChecks:
        """Bundle the verified TFLite file into `web/`, and return `checks` with `web_mb` set."""
        name = HEATMAP_TFLITE if HEATMAP_TFLITE in checks.files else MODEL_TFLITE
        model_file, web_directory = export_directory / name, export_directory / "web"
        bundle.write_bundle(web_directory, model_file, self.runtime, self.wording, self.synthetic)
        return checks.model_copy(
            update={"web_mb": get_disk_usage(web_directory / "index.html") / 1e6}
        )
