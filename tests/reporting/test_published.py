"""The papers' tables, with the published values beside a run's."""

import pytest
import yaml
from helpers import TINY, TOY_BACKBONE, read_rows

import kcotton
from kcotton.pipeline.paper import create_grouped_recipe
from kcotton.recipe.loader import apply_settings, expand_variants, load_recipe
from kcotton.reporting.published import build_published_tables
from kcotton.reporting.published_fusion import build_cam_tables
from kcotton.reporting.published_rows import ModelRun
from kcotton.reporting.published_values import FUSION_MODELS
from kcotton.storage.run_directory import RunDirectory
from kcotton.xai.records import Explanations, MethodSummary


def build_tables(recipe_name, directory, settings=None):
    """Return the rows of each table by number, as if each variant had produced `directory`."""
    recipe, run = load_recipe(recipe_name, settings), RunDirectory(directory)
    variants = expand_variants(recipe) or {"model": recipe}
    runs = [ModelRun(name, variant, run, run) for name, variant in variants.items()]
    return {item.number: item.table.rows for item in build_published_tables(recipe.paper, runs)}


def test_fusion_tables_pair_each_model_with_its_published_values(trained):
    tables, evaluation = (
        build_tables("papers/fusion", trained),
        RunDirectory(trained).read_evaluation(),
    )
    assert {number: len(rows) for number, rows in tables.items()} == {7: 18, 8: 12, 9: 15, 10: 10}
    assert tables[7][6][:5] == ["densenet121", "paper", 0.924, 0.883, 0.962]
    assert tables[7][7][:3] == ["densenet121", "by image", evaluation.main.accuracy]
    assert tables[9][12][:3] == ["masked_concat", "paper", 0.9883]
    assert tables[10][0] == ["concat", "paper", 19.745, 93.612, 552.74, 358.18]
    assert tables[10][1][3] == evaluation.cost.parameters / 1e6


def test_published_fusion_values_are_consistent():
    for figures in FUSION_MODELS.values():
        assert figures["accuracy"] * 171 == pytest.approx(
            round(figures["accuracy"] * 171), abs=0.01
        )
        assert figures["weighted_recall"] == figures["accuracy"]
        assert figures["macro_recall"] == figures["balanced_accuracy"]


def test_cam_ranking_includes_the_controls():
    means = {"gradcam": 0.5, "centre": 0.8, "eigencam": 0.6}
    methods = {
        name: MethodSummary.model_construct(name=name, mean=mean, iou=mean)
        for name, mean in means.items()
    }
    explanations = Explanations.model_construct(methods=methods, photos=[], masks="synthetic")
    scores, ranking = (item.table.rows for item in build_cam_tables("concat", explanations))
    assert scores[-1] == ["centre", "control", None, 0.8, None, None]
    assert [row[:5] for row in ranking] == [
        [1, "-", "centre (control)", 0.8, None],
        [2, 1, "eigencam", 0.6, pytest.approx(0.6565)],
        [3, 5, "gradcam", 0.5, pytest.approx(0.48075)],
    ]


@pytest.mark.parametrize(
    ("name", "numbers", "first_values"),
    [
        ("cottonleafnet", [4, 5, 8, 9], [0.9943, None, 0.9942]),
        ("ablation", [4, 5, 8, 9, 11], [0.9943, None, 0.9942]),
        ("imbalance", [6], [0.993, 0.993, None]),
        ("cross_validation", [7], [0.9985, 0.0009, None]),
    ],
)
def test_cottonleafnet_recipe_selects_its_tables(trained, name, numbers, first_values):
    tables = build_tables(f"papers/{name}", trained)
    assert list(tables) == numbers
    assert tables[numbers[0]][0][1:5] == ["paper", *first_values]
    if name == "ablation":
        assert [row[-1] for row in tables[11]] == [0.0172, 0, 0]


def test_grouped_recipe_keeps_the_model_and_its_views():
    recipe = load_recipe("papers/fusion_protocol")
    grouped = create_grouped_recipe(recipe)
    assert grouped.model.model_dump() == recipe.model.model_dump()
    assert grouped.augment.model_dump() == recipe.augment.model_dump()
    assert (grouped.split.by, grouped.split.folds, grouped.train.weigh) == ("group", 5, "photo")
    assert create_grouped_recipe(apply_settings(recipe, {"finetune.blocks": 1})).split.folds == 0


def test_fusion_study_is_offered_frozen_and_fine_tuned():
    frozen, tuned = (
        expand_variants(load_recipe(f"papers/{name}")) for name in ("fusion", "fusion_finetuned")
    )
    assert [run.model for run in frozen.values()] == [run.model for run in tuned.values()]
    assert {run.finetune.blocks for run in frozen.values()} == {0}
    assert {run.finetune.blocks for run in tuned.values()} == {"all"}


@pytest.mark.usefixtures("fast_runs")
def test_paper_recipe_writes_by_image_and_by_group_rows(sample, tmp_path):
    recipe = {"extends": "papers/fusion_protocol", "variants": {"toy": {}}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    settings = TINY | {"model.backbones": [TOY_BACKBONE], "split.folds": 0, "train.epochs": 1}
    kcotton.run(tmp_path / "recipe.yaml", sample, tmp_path / "run", None, settings, "evaluate")
    grouped = RunDirectory(tmp_path / "run/toy/by-group").read_evaluation()
    rows = read_rows(tmp_path / "run/paper/published-table-7.csv")
    assert [row["Source"] for row in rows] == ["by image", "by group"]
    assert grouped.split_by == "group"
    assert float(rows[1]["Acc."]) == pytest.approx(grouped.cv.accuracy)
    assert "<b>by group</b> score 40 files" in (tmp_path / "run/paper/published.html").read_text(
        "utf-8"
    )
