"""The train stage on toy branches, with no run directory."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import create_toy_branch, open_data

from kcotton.datasets.label_schema import LabelSchema
from kcotton.features.image_cache import ImageCache
from kcotton.image.decoding import Preprocessor
from kcotton.model_selection.audit import audit_dataset
from kcotton.model_selection.split_table import SplitTable
from kcotton.recipe.loader import load_recipe
from kcotton.training.encoder import Resources
from kcotton.training.raw_predictions import RawPredictions
from kcotton.training.sampler import Sampler
from kcotton.training.train import build_trainer, train_model
from kcotton.training.trainer import FitPlan, Trainer

pytestmark = pytest.mark.usefixtures("fast_runs")

TOY = {"model.backbones": ["resnet18"], "model.hidden": [], "train": {"epochs": 3, "rate": 0.05}}
TUNED = {"finetune": {"blocks": 1, "epochs": 1, "rate": 0.01}}


@pytest.fixture(autouse=True)
def toy_backbones(monkeypatch):
    """`resnet50` has zero weights, so ensemble selection should drop it."""

    def load_branch(name, size, weights):
        branch = create_toy_branch(
            name, {"resnet50": 6, "resnet18": 12, "mobilenetv2": 8}[name], 8, 1
        )
        if name == "resnet50":
            branch.set_weights([weight * 0 for weight in branch.get_weights()])
        branch.trainable = False
        return branch

    monkeypatch.setattr("kcotton.features.branch_cache.load_branch", load_branch)


@pytest.fixture(scope="module")
def data(sample, tmp_path_factory):
    images = ImageCache(tmp_path_factory.mktemp("cache"))
    dataset = images.scan_dataset(open_data(sample))
    return SplitTable.from_audit(
        dataset, audit_dataset(dataset, images, load_recipe("concat").split)
    ), Resources(images)


@pytest.fixture
def fits(monkeypatch):
    """Each fit's plan and model, as they happen."""
    seen, fit = [], Trainer.fit

    def fit_and_record(trainer, plan):
        seen.append((plan, fit(trainer, plan)))
        return seen[-1][1]

    monkeypatch.setattr(Trainer, "fit", fit_and_record)
    return seen


def label_by_background_color(table, resources, enhance=False):
    """Random convolutions cannot tell diseases apart, but they can tell red ground from green."""
    seen = np.array(
        [resources.images.get(photo, Preprocessor(32, enhance)) for photo in table.photos]
    )
    redness = seen[..., 0].mean(axis=(1, 2)) - seen[..., 1].mean(axis=(1, 2))
    return replace(table, labels=np.where(redness > np.median(redness), "red", "green"))


@pytest.mark.parametrize("needs_validation", [False, True])
def test_folds_exclude_scored_and_test_rows(needs_validation, data, fits, tmp_path):
    table, resources = data
    recipe = load_recipe("concat", TOY | {"train.patience": 2 if needs_validation else None})
    result = train_model(recipe, table, resources, tmp_path)
    *folds, (final, _) = fits

    assert len(folds) == 5
    for fold, (plan, _) in enumerate(folds):
        scored = RawPredictions.load(tmp_path / f"fold{fold}.npz").rows
        seen = np.concatenate([plan.train, plan.validation])
        assert set(table.folds[scored]) == {fold}
        assert not set(table.units[scored]) & set(table.units[seen])
        assert "test" not in table.splits[seen]
        assert bool(len(plan.validation)) == needs_validation
    assert len(result.held_out["cv"].paths) == 40
    assert set(table.splits[final.train]) == ({"train"} if needs_validation else {"train", "val"})


def test_test_photos_affect_neither_weights_nor_thresholds(data, tmp_path):
    table, resources = data
    photos = list(table.photos)
    for row in table.get_rows("test"):
        photos[row] = replace(photos[table.get_rows("val")[0]], path=photos[row].path)
    recipe = load_recipe("concat", TOY)
    original, modified = (
        train_model(recipe, split_table, resources, tmp_path / name).classifier
        for name, split_table in (("original", table), ("modified", replace(table, photos=photos)))
    )
    for key in ("temperature", "thresholds", "healthy_thresholds", "min_healthy_log_odds"):
        assert getattr(original.decision, key) == pytest.approx(
            getattr(modified.decision, key), abs=1e-3
        )
    for actual, expected in zip(
        original.head.get_weights(), modified.head.get_weights(), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.backends
def test_later_fit_does_not_modify_trained_model(data, tmp_path):
    table, resources = data
    recipe = load_recipe("concat", TOY | TUNED)
    sampler, rows = Sampler(table, recipe), np.arange(40)
    trainer, views = build_trainer(recipe, sampler, resources), sampler.get_plain_views(rows)
    first = trainer.fit(FitPlan("first", rows[:20], rows[:0], tmp_path / "first.npz"))
    before = first.predict(views)[0]
    second = trainer.fit(FitPlan("second", rows[20:], rows[:0], tmp_path / "second.npz"))
    np.testing.assert_array_equal(first.predict(views)[0], before)
    assert np.abs(second.predict(views)[0] - before).max() > 0.01


@pytest.mark.parametrize(
    ("max_stable_rate", "is_tuned"), [(0.005, True), pytest.param(0, False, marks=pytest.mark.slow)]
)
def test_collapsed_fine_tuning_is_retried_or_reverted(
    max_stable_rate, is_tuned, data, monkeypatch, tmp_path
):
    table, resources = data
    table, fine_tune = label_by_background_color(table, resources), Trainer._fine_tune

    def fine_tune_and_collapse(trainer, plan, phase, encoder, head):
        history = fine_tune(trainer, plan, phase, encoder, head)
        if phase.rate > max_stable_rate:
            kernel = encoder.branches[0].get_layer("last").kernel
            kernel.assign(kernel * 0)
        return history

    monkeypatch.setattr(Trainer, "_fine_tune", fine_tune_and_collapse)
    recipe = load_recipe("concat", TOY | TUNED | {"train.epochs": 20, "augment.views": 1})
    sampler, rows = Sampler(table, recipe), np.arange(40)
    plan = FitPlan("the model", rows, rows[:0], tmp_path / "model.npz")
    model = build_trainer(recipe, sampler, resources).fit(plan)
    logits, _ = model.predict(sampler.get_plain_views(rows))
    assert np.mean(logits.argmax(1) == sampler.labels) > 0.75
    assert model.history[-1].fine_tuning == is_tuned


def test_fine_tuned_ensemble_is_pruned_and_distilled(data, fits, tmp_path):
    table, resources = data
    settings = {
        "model": {"backbones": ["resnet50", "resnet18"], "keep": 1, "attention": False},
        "distil": {"student": "mobilenetv2", "size": 32},
        "train": {"epochs": 40, "rate": 0.05},
        "augment": {"views": 2, "brightness": 0},
    }
    recipe = load_recipe("cottonleafnet", settings | {"finetune": {"epochs": 1, "rate": 1e-5}})
    table = label_by_background_color(table, resources, enhance=True)
    result = train_model(recipe, replace(table, folds=table.folds * 0 - 1), resources, tmp_path)
    (_, teacher), _ = fits
    assert [branch.name for branch in teacher.encoder.branches] == ["resnet18"]
    assert teacher.history[-1].fine_tuning
    assert result.training.branches == ["mobilenetv2"]
    assert not result.classifier.preprocessor.enhance


def test_class_prior_favors_majority_class(data, tmp_path):
    """With labels that the photos cannot predict, the best answer is always the common class."""
    table, resources = data
    rare = np.isin(np.arange(40), [table.get_rows("train")[0], table.get_rows("val")[0]])
    table = replace(table, labels=np.where(rare, "rare", "common"))
    result = train_model(
        load_recipe("concat", TOY | {"train.rate": 1e-3}), table, resources, tmp_path
    )
    assert (result.held_out["cv"].scores.top_class == 0).mean() >= 0.95


GRADES = ("0", "1", "2", "3")
GRADED_TEXTS = {
    "multi_label": ["healthy; grade 0", "curl; grade 1", "curl; wilt; grade 2", "wilt; grade 3"],
    "single_label": ["healthy; grade 0", "curl; grade 1", "curl; grade 2", "wilt"],
    "grade_only": [f"grade {name}" for name in GRADES],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", GRADED_TEXTS)
def test_graded_ensemble_with_local_photos_is_pruned_and_distilled(kind, data, fits, tmp_path):
    table, resources = data
    settings = {
        "model": {"backbones": ["resnet50", "resnet18"], "keep": 1, "attention": False},
        "distil": {"student": "mobilenetv2", "size": 32},
        "train": {"epochs": 20, "rate": 0.05, "class_weights": True},
        "finetune": {"epochs": 1, "rate": 1e-5},
        "augment": {"views": 2, "brightness": 0},
    }
    colors = label_by_background_color(table, resources, enhance=True).labels
    color_indices = np.unique(colors, return_inverse=True)[1]
    table = replace(
        table,
        photos=[replace(photo, local=row % 5 == 0) for row, photo in enumerate(table.photos)],
        labels=np.array(GRADED_TEXTS[kind])[2 * color_indices + (np.arange(len(colors)) % 7 == 0)],
        folds=table.folds * 0 - 1,
        schema=LabelSchema(kind=kind, grades=GRADES),
    )
    result = train_model(load_recipe("cottonleafnet", settings), table, resources, tmp_path)
    assert [branch.name for branch in fits[0][1].encoder.branches] == ["resnet18"]
    assert np.isfinite([epoch.loss for epoch in result.training.history]).all()
    scores = result.held_out["test"].scores
    assert scores.values.shape[1] == len(table.classes) + len(GRADES) + 1
    assert result.training.task.get_config() == result.classifier.task.get_config()
    assert scores.task.thresholds == result.classifier.task.thresholds
