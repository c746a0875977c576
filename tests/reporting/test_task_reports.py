"""The reports and heatmaps of runs with several labels and with grades."""

import numpy as np
import pytest
from helpers import read_rows

import kcotton
from kcotton.datasets.label_schema import LabelSchema
from kcotton.storage.run_directory import RunDirectory
from kcotton.tasks.factory import create_task
from kcotton.tasks.scores import Scores
from kcotton.xai import targets


@pytest.mark.parametrize(
    ("name", "has_labels"), [("labels_grade", True), ("grade", False)], ids=["both", "grade"]
)
def test_report_states_the_metrics_of_predictions_csv(trained_tasks, name, has_labels):
    run = trained_tasks(name)
    evaluation, rows = RunDirectory(run).read_evaluation(), read_rows(run / "predictions.csv")
    errors = [int(row["grade"]) - int(row["predicted_grade"]) for row in rows if row["grade"]]
    metrics = evaluation.cv or evaluation.test
    assert metrics.grade.mean_error == pytest.approx(np.abs(errors).mean())
    page = (run / "report.html").read_text()
    assert f"quadratic kappa is {evaluation.main.photo_grade.quadratic_kappa:.2f}" in page
    assert ("macro F1, which is" in page) == ("label" in rows[0]) == has_labels
    assert [row["Grade"] for row in read_rows(run / "paper/grades.csv")] == list("0123")
    assert "quadratic weighted kappa" in (run / "paper/methods.md").read_text()


def test_targets_are_the_predicted_labels_and_then_the_grade():
    schema = LabelSchema(kind="multi_label", grades=("0", "1", "2"))
    task = create_task(schema, ["a", "b", "c"])
    diseased, healthy = Scores(
        np.array([[0.6, 0.1, 0.9, 0, 0.5, 0.5, 0], [0.1, 0.2, 0.1, 1, 0, 0, 0]]), task=task
    ).split_rows()
    assert (targets.select_targets(diseased), targets.select_targets(healthy)) == (
        [2, 0, 3],
        [1, 3],
    )
    assert targets.compute_target_scores(task, diseased.all_probabilities)[0, 3] == 0.75
    assert (np.array([1, 2, 3, 4, 6]) @ targets.create_target_matrix(task)).tolist() == [1, 2, 3, 5]
    assert targets.create_contrast(task, 1).tolist() == [0, 1, 0, 0]


def test_explain_draws_a_heatmap_for_each_target(trained_tasks, toy_tasks, tmp_path):
    both = next(row for row in read_rows(toy_tasks / "labels.csv") if ";" in row["label"])
    result = kcotton.explain(
        trained_tasks("labels_grade"),
        toy_tasks / both["path"],
        "gradcam",
        out=tmp_path,
        settings={"explain.steps": 0},
    )
    (photo,) = result["photos"]
    directories = {photo["explained"]: photo["folder"], **photo["other_targets"]}
    assert set(directories) == {"mildew", "rust", "grade"}
    overlays = {(tmp_path / path / "gradcam.png").read_bytes() for path in directories.values()}
    assert len(overlays) == 3
    assert "For <b>grade</b>" in (tmp_path / "report.html").read_text()
