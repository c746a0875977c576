import json
import shutil

import numpy as np
import pytest
from helpers import TINY, TOY_BACKBONE, create_files, get_probabilities, read_rows, run_command
from scipy.stats import binomtest

import kcotton
from kcotton import KcottonError
from kcotton.pipeline.context import RunContext
from kcotton.pipeline.plan import create_plan
from kcotton.pipeline.run import run_stages
from kcotton.recipe import catalog
from kcotton.recipe.loader import load_recipe
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.environment import read_environment
from kcotton.utils.files import compute_file_stamp


@pytest.mark.backends
def test_metrics_match_the_saved_predictions_and_model(trained, sample):
    metrics, split = (
        json.loads((trained / "metrics.json").read_text()),
        read_rows(trained / "split.csv"),
    )
    predicted = read_rows(trained / "predictions.csv")
    assert list(split[0]) == ["path", "label", "group", "split"]
    assert list(predicted[0]) == ["path", "label", "predicted", "fold", *metrics["classes"]]
    assert [row["path"] for row in predicted] == [row["path"] for row in split]
    assert (
        metrics["cv"]["accuracy"]
        == np.mean([row["label"] == row["predicted"] for row in predicted])
        > 0.7
    )
    assert np.trace(metrics["cv"]["confusion"]) == 40 * metrics["cv"]["accuracy"]
    validated = {row["path"] for row in split if row["split"] == "val"}
    assert metrics["val"]["accuracy"] == np.mean(
        [row["label"] == row["predicted"] for row in predicted if row["path"] in validated]
    )
    assert set(metrics["seconds"]) == {"audit", "train", "evaluate"}
    tested = [row for row in split if row["split"] == "test"]
    top = get_probabilities(
        kcotton.predict(trained, [sample / row["path"] for row in tested])
    ).argmax(1)
    assert metrics["test"]["accuracy"] == np.mean(
        [metrics["classes"][c] == row["label"] for c, row in zip(top, tested, strict=True)]
    )


def test_rerun_creates_backup_only_if_settings_change(own_run, sample):
    model = (own_run / "model.keras").read_bytes()
    kcotton.run("concat", sample, own_run, settings=TINY, until="evaluate")
    assert not (own_run / "earlier").exists()
    kcotton.run("concat", sample, own_run, settings=TINY | {"split.seed": 1}, until="audit")
    assert not (own_run / "model.keras").exists()
    assert (own_run / "earlier/1/model.keras").read_bytes() == model
    assert kcotton.compare(own_run / "earlier/1")["runs"][0]["accuracy"] > 0.7


def test_changed_default_invalidates_training(own_run, sample):
    """The run was made when `train.smoothing` defaulted to another value."""
    recipe = own_run / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("smoothing: 0.1", "smoothing: 0.2"))
    context = RunContext.from_recipe(
        load_recipe("concat", TINY | {"data.sources": str(sample)}),
        RunDirectory(own_run),
        read_environment(),
    )
    assert create_plan(context, "evaluate").to_run == ["train", "evaluate"]
    untouched = create_plan(context, "audit")
    assert (untouched.outdated, untouched.recipe.train.smoothing) == ([], 0.2)


@pytest.mark.parametrize("fault", ["a class of two photos", "weights that cannot be read"])
def test_failed_rerun_preserves_existing_model(fault, own_run, leaves, tmp_path):
    before = {file: file.read_bytes() for file in own_run.glob("*.*")}
    settings = TINY | {"model.weights.toy_resnet": str(leaves / "synthetic_healthy")}
    if fault == "a class of two photos":
        settings = TINY
        (leaves / "rare").mkdir()
        for name in ("00.png", "01.png"):
            (leaves / "synthetic_healthy" / name).rename(leaves / "rare" / name)
    with pytest.raises(KcottonError, match=r"'rare' has 2|Could not load"):
        kcotton.run("concat", leaves, own_run, settings=settings)
    assert {file: file.read_bytes() for file in own_run.glob("*.*")} == before
    assert not (own_run / "earlier").exists()


@pytest.mark.backends
def test_run_records_software_versions_and_device(trained):
    training = json.loads((trained / "training.json").read_text())
    software = json.loads((trained / "run.json").read_text())["stages"]["train"]["software"]
    assert (software["kcotton"], software["numpy"]) == (kcotton.__version__, np.__version__)
    assert training["weights"] == {"toy_resnet": TOY_BACKBONE}
    assert training["device"]
    assert training["trained_on"] == ["train", "val"]


def test_missing_model_invalidates_dependent_stages(own_run, sample):
    (own_run / "model.keras").unlink()
    recipe = load_recipe("concat", TINY | {"data.sources": str(sample)})
    context = RunContext.from_recipe(recipe, RunDirectory(own_run), read_environment())
    assert create_plan(context, "train").outdated == ["train", "evaluate"]


def test_relabelling_an_outside_set_changes_its_stamp(leaves):
    before = compute_file_stamp([leaves])
    (leaves / "synthetic_healthy").rename(leaves / "synthetic_healthy2")
    assert compute_file_stamp([leaves]) != before


def test_changed_photos_invalidate_audit(leaves, tmp_path):
    kcotton.audit(leaves, tmp_path / "out")
    (leaves / "synthetic_healthy/00.png").unlink()
    assert kcotton.audit(leaves, tmp_path / "out")["files"] == 39


def test_unusable_output_directories_are_rejected(leaves, own_run, tmp_path):
    with pytest.raises(KcottonError, match="inside the data"):
        kcotton.audit(leaves, leaves / "out")
    with pytest.raises(KcottonError, match="holds other files"):
        kcotton.audit(leaves, tmp_path)
    with pytest.raises(KcottonError, match="holds a trained run"):
        kcotton.audit(leaves, own_run)
    with (
        RunDirectory(tmp_path / "busy").acquire_lock(),
        pytest.raises(KcottonError, match="Another kcotton"),
    ):
        kcotton.audit(leaves, tmp_path / "busy")
    RunDirectory(own_run).update_state(format=99)
    with pytest.raises(KcottonError, match="newer kcotton"):
        kcotton.compare(own_run)


def test_run_rejects_too_few_classes_or_photos(leaves, tmp_path):
    for file in sorted(leaves.glob("synthetic_healthy/*"))[1:]:
        file.unlink()
    assert (
        "'synthetic_healthy' has 1 distinct"
        in run_command(
            "run", "concat", "--data", leaves, "--out", tmp_path / "a", check=False
        ).stderr
    )
    for directory in sorted(leaves.iterdir())[1:]:
        shutil.rmtree(directory)
    assert (
        "at least two classes"
        in run_command(
            "run", "concat", "--data", leaves, "--out", tmp_path / "b", check=False
        ).stderr
    )


@pytest.mark.usefixtures("no_xla")
def test_class_names_are_escaped_in_html_and_csv(leaves, tmp_path):
    names = ["<b onclick=x>$枯萎病$", "=1+1"]
    for number, directory in enumerate(sorted(leaves.iterdir())):
        directory.rename(leaves / names[number]) if number < 2 else shutil.rmtree(directory)
    settings = TINY | {"split.folds": 2, "train.epochs": 1}
    result = kcotton.run("concat", leaves, tmp_path / "r", settings=settings, until="evaluate")
    page = (tmp_path / "r/report.html").read_text(encoding="utf-8")
    assert result["classes"] == names
    assert (tmp_path / "r/predictions.csv").read_bytes().startswith(b"\xef\xbb\xbfpath,")
    assert "<b onclick" not in page
    assert "&lt;b onclick=x&gt;$枯萎病$" in page
    assert {row["label"] for row in read_rows(tmp_path / "r/predictions.csv")} == {
        names[0],
        "'=1+1",
    }
    assert kcotton.predict(tmp_path / "r", leaves / names[0] / "00.png")[
        0
    ].probabilities.keys() == set(names)


@pytest.mark.usefixtures("fast_runs")
def test_study_shares_split_selects_winners_and_excludes_duplicates(
    sample, leaves, tmp_path, monkeypatch
):
    for name in ("mobilenetv2", "resnet18"):
        monkeypatch.setitem(catalog.BACKBONES, name, catalog.Backbone(TOY_BACKBONE))
    shutil.rmtree(leaves / "synthetic_curl_virus")
    variants = {
        "untrained": {"model.backbones": ["mobilenetv2"], "train": {"rate": 1e-9, "epochs": 1}},
        "good": {"model.backbones": ["resnet18"]},
        "winner": {"model.backbones": ["best_cnn"], "evaluate.outside.same.source": str(leaves)},
    }
    variant_keys = ("model.backbones", "train.epochs", "train.rate")
    shared = {key: value for key, value in TINY.items() if key not in variant_keys}
    for name in ("good", "winner"):
        variants[name]["train"] = {"rate": 0.01, "epochs": 4}
    study = tmp_path / "s"
    result = kcotton.run(
        "concat", sample, study, settings=shared | {"variants": variants}, until="evaluate"
    )
    assert read_rows(study / "good/split.csv") == read_rows(study / "winner/split.csv")
    runs = {entry["name"]: entry for entry in result["runs"]}
    assert runs["winner"]["branches"] == ["resnet18"]
    assert runs["good"]["parameters"] == 114_736 + 33 * 32 + 33 * 4
    # The winner was chosen on the validation photos, so those must not be in its headline.
    assert {entry["scored_on"] for entry in runs.values()} == {"test"}
    metrics = json.loads((study / "winner/metrics.json").read_text())
    assert metrics["headline"] == "test"
    outside = metrics["outside"]["same"]
    assert (outside["images"], outside["copies_of_training_photos"]) == (3, 27)
    assert kcotton.compare(study) == result

    best, other = kcotton.compare([study / "untrained", study / "good"])["runs"]
    good, poor = (
        np.array(
            [row["label"] == row["predicted"] for row in read_rows(study / n / "predictions.csv")]
        )
        for n in (best["name"], other["name"])
    )
    wins, losses = int((good & ~poor).sum()), int((poor & ~good).sum())
    assert other["p_value"] == pytest.approx(binomtest(wins, wins + losses).pvalue)


def test_output_directory_named_like_a_backbone_does_not_outdate_training(
    sample, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    settings = {"data.sources": str(sample), "model.backbones": "mobilenetv2"}
    recipe = load_recipe("concat", settings | {"explain.masks": "synthetic"})
    context = RunContext.from_recipe(recipe, RunDirectory("mobilenetv2"), read_environment())
    keys = context.compute_input_digest("train"), context.compute_input_digest("explain")
    create_files(tmp_path, "mobilenetv2/model.keras", "synthetic/model.keras")
    assert (context.compute_input_digest("train"), context.compute_input_digest("explain")) == keys


def test_each_variant_gets_its_own_declined_photos(sample, leaves, tmp_path, monkeypatch):
    counts = {}

    def count_declined(context, until):
        counts[context.directory.path.name] = len(context.dataset.declined)
        run_stages(context, until)

    monkeypatch.setattr("kcotton.pipeline.study.run_stages", count_declined)
    variants = {
        "base": {},
        "none": {"not_sure.decline": []},
        "other": {"not_sure.decline": str(leaves / "synthetic_healthy")},
    }
    recipe = {"not_sure.decline": str(leaves / "synthetic_healthy/00.png"), "variants": variants}
    (tmp_path / "study.yaml").write_text(json.dumps(recipe))
    kcotton.run(tmp_path / "study.yaml", sample, tmp_path / "study", until="audit")
    assert counts == {"base": 1, "none": 0, "other": 10}


def test_provided_test_split_gives_primary_metrics(sample, tmp_path):
    for file in sample.glob("images/*/*.png"):
        directory = tmp_path / "data" / ("test" if file.stem < "03" else "train") / file.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory)
    settings = TINY | {"split.folds": 2, "train.epochs": 1}
    result = kcotton.run(
        "concat", tmp_path / "data", tmp_path / "run", settings=settings, until="evaluate"
    )
    assert (result["headline"], result["test"]["images"], "cv" in result) == ("test", 12, True)
