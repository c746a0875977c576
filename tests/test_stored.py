"""What earlier releases wrote must still open. The files in `stored/` are never regenerated."""

import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import yaml
from helpers import create_toy_photos, get_probabilities
from packaging.version import Version

import kcotton
from kcotton.inference.predictor import open_predictor
from kcotton.recipe.loader import load_recipe
from kcotton.recipe.schema import Recipe
from kcotton.storage.run_directory import RunDirectory

STORED = Path(__file__).parent / "stored" / "format-1"
EXPECTED = json.loads((STORED / "scores.json").read_text())
OLD_KERAS = Version(keras.__version__) < Version("3.15")


@pytest.mark.backends
@pytest.mark.parametrize("name", EXPECTED)
def test_stored_model_reproduces_scores(name):
    if name.endswith(".keras") and OLD_KERAS:
        pytest.skip("saved by a later Keras than this one")
    np.testing.assert_allclose(
        open_predictor(STORED / name).score(create_toy_photos(2)).values, EXPECTED[name], atol=1e-3
    )


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_stored_recipe_keeps_every_saved_value(name):
    file = STORED.parent / name / "whole/run/recipe.yaml"
    saved, loaded = yaml.safe_load(file.read_text()), load_recipe(file).model_dump(mode="json")
    assert saved["split"]["folds"] == 2 != Recipe().split.folds
    for section, values in saved.items():
        if isinstance(values, dict):
            assert {key: loaded[section][key] for key in values} == values


def test_recipe_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "recipe.yaml").write_text("format: 4")
    with pytest.raises(kcotton.KcottonError, match="newer kcotton"):
        load_recipe(tmp_path / "recipe.yaml")


def test_stored_peaks_recipe_keeps_linear_head(tmp_path):
    text = (STORED / "recipe.yaml").read_text().replace("fusion: concat", "fusion: peaks")
    (tmp_path / "saved.yaml").write_text(text.replace("class_token: false", "class_token: true"))
    model = load_recipe(tmp_path / "saved.yaml").model
    assert (model.hidden, model.dropout, model.class_token) == ([], 0, False)


@pytest.fixture(params=["format-1", "format-2"])
def old_run(request, tmp_path, monkeypatch):
    """A copy of a complete run, in a working directory that also contains its photos."""
    if OLD_KERAS:
        pytest.skip("saved by a later Keras than this one")
    shutil.copytree(STORED.parent / request.param / "whole", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_reading_stored_run_reproduces_predictions_without_writing(old_run):
    before = read_files(old_run)
    answers = json.loads(Path("answers.json").read_text())
    for model in (old_run, old_run / "model.keras"):
        found = kcotton.predict(model, list(answers))
        assert [prediction.label for prediction in found] == [
            label for label, _ in answers.values()
        ]
        expected = [values for _, values in answers.values()]
        np.testing.assert_allclose(get_probabilities(found), expected, atol=1e-3)
    compared = kcotton.compare(old_run)["runs"][0]
    assert compared["accuracy"] == json.loads(before[old_run / "metrics.json"])["cv"]["accuracy"]
    assert compared["photo_accuracy"] == pytest.approx(compared["group_accuracy"])
    assert kcotton.explain(old_run, "photos/healthy/3.jpg", "gradcam", out="maps")["photos"]
    assert read_files(old_run) == before


def test_export_migrates_stored_run(old_run):
    model, metrics = (old_run / "model.keras").read_bytes(), (old_run / "metrics.json").read_text()
    checks = kcotton.export(old_run, precision="float16")
    assert checks["files"]["model.tflite"]["difference"] < 0.02
    assert json.loads((old_run / "run.json").read_text())["format"] == 3
    assert json.loads((old_run / "earlier/1/export/checks.json").read_text())["photos"] > 0
    migrated = json.loads((old_run / "metrics.json").read_text())
    for key, value in json.loads(metrics)["cv"].items():
        assert migrated["cv"][key] == value or value.items() <= migrated["cv"][key].items()
    assert "distinct photos" in (old_run / "report.html").read_text(encoding="utf-8")
    assert (old_run / "model.keras").read_bytes() == model
    assert [path.name for path in (old_run / "earlier").iterdir()] == ["1"]


def test_refused_export_leaves_a_stored_run_unchanged(old_run, monkeypatch):
    def refuse_export(*_):
        raise kcotton.KcottonError("The accuracy drops too far.")

    monkeypatch.setattr("kcotton.pipeline.stages.export_model", refuse_export)
    Path("wording.csv").write_text("")
    before = read_files(old_run)
    for arguments in ({"precision": "int8"}, {"wording": "wording.csv"}):
        with pytest.raises(kcotton.KcottonError):
            kcotton.export(old_run, **arguments)
    assert read_files(old_run) == before
    assert not (old_run / "earlier").exists()


def test_evaluate_finds_a_stored_runs_training_photos(old_run):
    run = RunDirectory(old_run)
    splits, audit = run.read_training().trained_on, run.read_audit()
    expected = sorted(row.path for row in audit.images if row.split in splits)
    assert kcotton.evaluate(old_run, "photos")["overlapping_files"] == expected


@pytest.mark.parametrize("old_run", ["format-2"], indirect=True)
def test_format_2_archive_gives_the_runs_split_before_and_after_migration(old_run):
    def get_assignments(audit):
        return {row["path"]: (row["side"], row["fold"]) for row in audit["images"]}

    # No new audit would choose these folds.
    audit = json.loads((old_run / "audit.json").read_text())
    for row in audit["images"]:
        row["fold"] = 1 - row["fold"]
    (old_run / "audit.json").write_text(json.dumps(audit))
    expected, settings = get_assignments(audit), {"split.folds": 2}
    assert get_assignments(kcotton.audit(old_run / "photos.zip", settings=settings)) == expected

    RunDirectory(old_run).update_state()
    shutil.copy(old_run / "photos.zip", "migrated.zip")
    assert get_assignments(kcotton.audit("migrated.zip", settings=settings)) == expected
    assert b"/home/user" not in zipfile.ZipFile("migrated.zip").read("kcotton-photos.json")


@pytest.mark.parametrize("old_run", ["format-1"], indirect=True)
def test_teach_requires_moved_photos_of_format_1_run(old_run, sample):
    Path("photos").rename("moved")
    with pytest.raises(kcotton.KcottonError, match="`originals=`"):
        kcotton.teach(old_run, sample / "images", "taught")


@pytest.mark.parametrize(
    "old_run", [pytest.param("format-1", marks=pytest.mark.slow), "format-2"], indirect=True
)
@pytest.mark.usefixtures("fast_runs")
def test_teach_accepts_stored_run_with_original_photos(old_run, sample):
    before, new = read_files(old_run), sample / "images/synthetic_curl_virus"
    shutil.copytree(new, "local/curl")
    Path("photos").rename("moved")
    originals = () if (old_run / "photos.zip").exists() else "moved"
    taught = kcotton.teach(old_run, "local", "taught", originals=originals)
    assert taught["classes"] == ["bacterial_blight", "curl", "fusarium_wilt", "healthy"]
    assert read_files(old_run) == before


def test_stored_split_is_preserved_when_photos_are_added(old_run, sample):
    before = json.loads((old_run / "audit.json").read_text())["images"]
    for file in sample.glob("images/synthetic_curl_virus/*"):
        shutil.copy(file, "photos/healthy")
    after = kcotton.run("concat", "photos", old_run, settings={"split.folds": 2}, until="audit")
    assignments = {row["path"]: (row["split"], row["fold"]) for row in after["images"]}
    assert all(assignments[row["path"]] == (row["split"], row["fold"]) for row in before)
