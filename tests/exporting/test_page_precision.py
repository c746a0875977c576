import contextlib
import logging

import pytest

import kcotton
from kcotton import KcottonError
from kcotton.pipeline.stages import Stages
from kcotton.pipeline.web_export import WebExport, fit_precision_to_page
from kcotton.recipe.loader import apply_settings, load_recipe
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils import tensorflow_process
from kcotton.web import bundle


@pytest.mark.parametrize(
    ("formats", "parameter_count", "expected_precision"),
    [("web", 3_000_000, "float32"), ("web", 22_000_000, "int8"), ("tflite", 93_000_000, "float32")],
)
def test_precision_is_lowered_only_for_a_page_that_needs_it(
    formats, parameter_count, expected_precision, caplog
):
    with caplog.at_level(logging.INFO, "kcotton"):
        recipe = load_recipe("best", {"export.formats": formats})
        assert fit_precision_to_page(recipe, parameter_count).export.precision == expected_precision
    assert ("exported in int8" in caplog.text) == (expected_precision == "int8")


def test_model_that_is_too_large_in_int8_is_rejected_with_alternatives():
    with pytest.raises(KcottonError, match=r"int8 .* 93 MB.*field\.yaml.*tiny\.yaml"):
        fit_precision_to_page(load_recipe("concat", {"export.formats": "web"}), 93_000_000)


def test_export_lowers_the_stored_precision_but_never_an_explicit_one(own_run, monkeypatch):
    directory = RunDirectory(own_run)
    monkeypatch.setattr(bundle, "MAX_MODEL_MB", directory.read_evaluation().cost.parameters / 4e5)
    monkeypatch.setattr(WebExport, "from_context", lambda *_: None)
    monkeypatch.setattr(tensorflow_process, "TensorFlowChild", contextlib.nullcontext)

    def report_settings(stages, _):
        settings = stages._recipe.export
        raise KcottonError(f"Exporting {settings.formats} in {settings.precision}")

    monkeypatch.setattr(Stages, "run_export_stage", report_settings)
    with pytest.raises(KcottonError, match=r"Exporting \['web'\] in int8"):
        kcotton.export(own_run, "web")
    with pytest.raises(KcottonError, match=r"Exporting \['web'\] in float16"):
        kcotton.export(own_run, "web", "float16")
    with pytest.raises(KcottonError, match=r"It fits with .*int8"):
        kcotton.export(own_run, "web", "float32")
    directory.save_recipe(apply_settings(directory.read_recipe(), {"export.formats": "web"}))
    with pytest.raises(KcottonError, match=r"Exporting \['tflite'\] in float32"):
        kcotton.export(own_run, precision="float32")


def test_field_recipe_trains_the_model_of_best():
    field, best = (
        load_recipe(name).model_dump(exclude={"stages", "export"}) for name in ("field", "best")
    )
    assert field == best
