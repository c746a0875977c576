"""Seeded simulations of the error rate and power of `compare`."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from kcotton.evaluation import comparison
from kcotton.evaluation.comparison import EvaluatedRun, compare_runs
from kcotton.evaluation.held_out import HeldOut
from kcotton.evaluation.records import ComparedRun
from kcotton.evaluation.statistics import compute_paired_p_value
from kcotton.tasks.scores import Scores
from kcotton.tasks.single_label import SingleLabelTask

TASK = SingleLabelTask(classes=["a", "b"])


@pytest.fixture(autouse=True)
def omit_costs(monkeypatch):
    monkeypatch.setattr(
        comparison, "_create_row", lambda run, _: ComparedRun.model_construct(name=run.name)
    )


def simulate_study(random, accuracies, photo_count=300, units=None):
    """Return the names of the runs that are called worse. Half the variance is photo difficulty."""
    indices = np.arange(photo_count)
    units = indices if units is None else units
    difficulty, runs = random.normal(size=photo_count), []
    for name, accuracy in enumerate(accuracies):
        latent = (difficulty + random.normal(size=photo_count)[units]) / np.sqrt(2)
        is_correct = latent < stats.norm.ppf(accuracy)
        scores = Scores(np.eye(3)[np.where(is_correct, 0, 1)], task=TASK)
        names, labels = indices.astype(str), np.zeros(photo_count, int)
        held_out = HeldOut(names, scores, labels, units, indices, indices, names, names, None)
        evaluation = SimpleNamespace(
            headline="cv", split_by="group", label_schema=TASK.schema, has_only_severity=False
        )
        runs.append(EvaluatedRun(str(name), [], evaluation, {"cv": held_out}))
    return [run.name for run in compare_runs(runs).runs if run.verdict == "worse"]


@pytest.mark.parametrize("run_count", [6, pytest.param(12, marks=pytest.mark.slow)])
def test_false_positive_rate_is_at_most_5_percent(run_count):
    random = np.random.default_rng(0)
    assert np.mean([bool(simulate_study(random, [0.85] * run_count)) for _ in range(100)]) <= 0.05


def test_10_point_difference_is_detected_among_12_models():
    random = np.random.default_rng(0)
    assert np.mean(["0" in simulate_study(random, [0.8] + [0.9] * 11) for _ in range(30)]) >= 0.9


def test_paired_test_resolves_p_values_below_the_resampling_limit():
    units = np.repeat(np.arange(60), np.arange(60) % 3 + 1)
    assert compute_paired_p_value(units >= 0, units < 0, np.ones(len(units)), units) < 1e-8
