"""`kcotton evaluate`: class matching, and the exclusion of training duplicates."""

import json
import shutil

import pytest
from helpers import read_rows, run_command
from PIL import Image, ImageOps

import kcotton
from kcotton.datasets.class_mappings import merge_class_mappings, select_class_mappings
from kcotton.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("no_xla")


@pytest.fixture
def bare_model(exported, tmp_path):
    """A model file outside its run, so that every photo is scored."""
    return shutil.copy(exported / "export/model.tflite", tmp_path)


def list_training_paths(run):
    paths = [row["path"] for row in read_rows(run / "split.csv") if row["split"] != "test"]
    return sorted(path.removeprefix("images/") for path in paths)


@pytest.mark.parametrize("name", ["", "model.keras", "export/model.tflite"])
def test_evaluate_excludes_training_duplicates(name, exported, leaves):
    paths = list_training_paths(exported)
    ImageOps.mirror(Image.open(leaves / paths[0])).save(leaves / paths[0])
    result = kcotton.evaluate(exported / name, leaves)
    assert (result["overlap"], result["overlapping_files"], result["images"]) == (36, paths, 4)
    assert result["accuracy"] == RunDirectory(exported).read_evaluation().test.accuracy
    assert f"Left out 36 files that repeat a training photo or its scene: {paths[0]}" in result.text


def test_evaluate_reports_no_accuracy_when_every_photo_overlaps(exported, leaves):
    for row in read_rows(exported / "split.csv"):
        if row["split"] == "test":
            (leaves / row["path"].removeprefix("images/")).unlink()
    result = json.loads(run_command("evaluate", exported, leaves, "--json").stdout)
    assert (result["overlap"], result["images"], result["accuracy"]) == (36, 0, None)
    assert "No accuracy: every photo" in run_command("evaluate", exported, leaves).stdout


def test_evaluate_warns_that_a_bare_model_cannot_be_checked(bare_model, leaves):
    result = run_command("evaluate", bare_model, leaves, "--json")
    assert json.loads(result.stdout)["overlap"] is None
    assert "copies of its training photos cannot be found" in result.stderr


def test_evaluate_applies_stored_class_mappings(own_run, leaves):
    mappings = {"fresh": "synthetic_healthy", "absent": "synthetic_curl_virus"}
    RunDirectory(own_run).update_state(class_mappings=mappings)
    (leaves / "synthetic_healthy").rename(leaves / "Fresh")
    result = kcotton.evaluate(own_run, leaves)
    assert (result["images"], result["unmatched"]) == (4, {})
    overridden = kcotton.evaluate(own_run, leaves, {"Fresh": "synthetic_curl_virus"})
    assert "synthetic_healthy" not in overridden["per_class"]


def test_class_mappings_are_transitive_and_newer_overrides_older():
    older = {"Fresh": "ok", "sick": "rust", "x": "y", "y": "x", "wilt": "rust"}
    mappings = merge_class_mappings(older, {"ok": "healthy", "Sick": "wilt"})
    selected = select_class_mappings(
        mappings, ["fresh", "sick", "x", "wilt", "other"], ["healthy", "rust", "wilt"]
    )
    assert selected == {"fresh": "healthy", "sick": "wilt"}


def test_evaluate_matches_classes_by_name(bare_model, leaves):
    whole = kcotton.evaluate(bare_model, leaves)["per_class"]
    shutil.rmtree(leaves / "synthetic_bacterial_blight")
    (leaves / "synthetic_healthy").rename(leaves / "Fresh")
    (leaves / "synthetic_curl_virus").rename(leaves / "aphids")
    (leaves / "empty").mkdir()
    result = json.loads(
        run_command(
            "evaluate", bare_model, leaves, "--map=fresh=synthetic_healthy", "--json"
        ).stdout
    )
    assert (result["images"], list(result["unmatched"])) == (20, ["aphids"])
    right = result["coverage"] * 20 * result["accuracy_when_sure"]
    answered = result["coverage"] * 20 + result["unmatched"]["aphids"]["coverage"] * 10
    text = kcotton.evaluate(bare_model, leaves, {"fresh": "synthetic_healthy"}).text
    lines = [line for line in text.splitlines() if "It declined" not in line]
    assert answered > right
    assert lines[-3].endswith(f"right on {right / answered:.1%} of those.")
    assert [line.split(":")[0] for line in lines[-2:]] == ["Verdict", "Next"]
    assert {name: metrics["recall"] for name, metrics in result["per_class"].items()} == {
        name: whole[name]["recall"] for name in ("synthetic_fusarium_wilt", "synthetic_healthy")
    }


def test_evaluate_explains_a_wide_interval_and_takes_settings(bare_model, leaves):
    for file in list(leaves.glob("*/*")):
        (file.parent / f"plot{int(file.stem) % 2}").mkdir(exist_ok=True)
        file.rename(file.parent / f"plot{int(file.stem) % 2}" / file.name)
    assert "fall into 2 groups" in kcotton.evaluate(bare_model, leaves).text
    done = run_command("evaluate", bare_model, leaves, "--set=data.subfolders=ignore", "--json")
    assert json.loads(done.stdout)["groups"] == 40
