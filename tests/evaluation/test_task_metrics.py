"""Evaluation of several labels and of grades, on constructed scores."""

from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from kcotton.datasets.dataset import Dataset, Photo
from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.evaluation.comparison import EvaluatedRun, compare_runs
from kcotton.evaluation.evaluate import evaluate_run
from kcotton.evaluation.gain import Baseline, get_answers_by_path, measure_gain
from kcotton.evaluation.held_out import HeldOut, find_mistakes
from kcotton.evaluation.metrics import compute_metrics
from kcotton.evaluation.outside import match_annotations
from kcotton.evaluation.prediction_tables import build_answers_table, build_predictions_table
from kcotton.evaluation.records import Cost, OutsideMetrics
from kcotton.model_selection.records import Audit
from kcotton.recipe.schema import Evaluate
from kcotton.reporting import tables, text
from kcotton.reporting.findings import compute_findings
from kcotton.tasks.factory import create_task
from kcotton.tasks.scores import Scores
from kcotton.utils.errors import KcottonError

GRADES = tuple("01234")
GRADE_TASK = create_task(LabelSchema(kind="grade_only", grades=GRADES), [])
LABEL_TASK = create_task(LabelSchema(kind="multi_label"), ["miner", "rust"], [0.5, 0.3])
BOTH_TASK = create_task(LabelSchema(kind="multi_label", grades=GRADES), ["miner", "rust"])
SETTINGS = Evaluate(resamples=100)
AUDIT = Audit.model_construct(split_by="group", synthetic=False, conflicts=[], border=None)


def create_held_out(task, probabilities, labels, copies=None):
    scores = Scores(np.pad(np.array(probabilities, float), ((0, 0), (0, 1))), task=task)
    indices = np.arange(len(labels))
    copies, names = indices if copies is None else copies, indices.astype(str)
    return HeldOut(names, scores, np.array(labels), copies, copies, indices % 2, names, names, None)


def create_graded(errors):
    """Return photos of grades 0 to 4 in turn, each predicted `errors` steps towards the middle."""
    labels = np.arange(len(errors)) % 5
    predicted = labels + np.where(labels > 2, -1, 1) * errors
    return create_held_out(GRADE_TASK, np.eye(5)[predicted], labels)


def evaluate(held_out):
    cost = Cost(**dict.fromkeys(Cost.model_fields, 1))
    held_out = HeldOut(**{**vars(held_out), "sources": np.zeros(len(held_out.paths), str)})
    parts = {"test": held_out, "val": held_out}
    return evaluate_run(parts, AUDIT, 1, cost, {}, SETTINGS)


def test_label_and_grade_metrics_match_scikit_learn():
    random = np.random.default_rng(0)
    mask, grades = random.random((90, 2)) < 0.3, random.integers(-1, 5, 90)
    probabilities = 0.3 * mask + 0.7 * random.random((90, 2))
    predicted = (grades + random.integers(-2, 3, 90)).clip(0, 4)
    held_out = create_held_out(
        BOTH_TASK, np.hstack([probabilities, np.eye(5)[predicted]]), np.column_stack([mask, grades])
    )
    actual = evaluate(held_out).test
    assert actual.macro_f1 == pytest.approx(
        metrics.f1_score(mask, probabilities >= 0.5, average="macro")
    )
    assert actual.exact_match == pytest.approx(metrics.accuracy_score(mask, probabilities >= 0.5))
    assert actual.baseline_macro_f1 == pytest.approx(
        metrics.f1_score(mask, np.ones_like(mask), average="macro")
    )
    true_grades, predicted = grades[grades >= 0], predicted[grades >= 0]
    assert actual.grade.images == len(true_grades)
    assert actual.grade.quadratic_kappa == pytest.approx(
        metrics.cohen_kappa_score(true_grades, predicted, weights="quadratic")
    )
    assert actual.grade.within_one == pytest.approx((abs(true_grades - predicted) <= 1).mean())
    assert actual.grade.baseline_mean_error == pytest.approx(
        abs(true_grades - np.median(true_grades)).mean()
    )
    for name, (low, high) in actual.grade.intervals.items():
        assert low < getattr(actual.grade, name) < high


def test_grade_intervals_resample_groups_and_are_never_empty():
    single = create_graded(np.zeros(20, int))
    rows = np.arange(20).repeat(10)
    copied = compute_metrics(single.scores[rows], single.labels[rows], rows, rows, [], SETTINGS)
    expected = evaluate(single).test.grade.intervals
    assert expected["within_one"][0] < 0.95
    for name, bounds in expected.items():
        assert copied.grade.intervals[name] == pytest.approx(bounds)
    assert (copied.grade.images, copied.photo_grade.images) == (200, 20)


def test_healthy_only_set_has_no_macro_f1():
    actual = evaluate(create_held_out(LABEL_TASK, [[0.1, 0.1], [0.1, 0.4]], [[0, 0], [0, 0]])).test
    assert (actual.macro_f1, actual.exact_match, actual.per_class) == (None, 0.5, {})


@pytest.mark.parametrize(
    ("error_counts", "expected"),
    [((160, 40, 0), "good"), ((100, 84, 16), "care"), ((40, 60, 100), "poor")],
)
def test_grades_are_judged_by_distance(error_counts, expected):
    held_out = create_graded(
        np.random.default_rng(0).permutation(np.repeat(range(3), error_counts))
    )
    evaluation = evaluate(held_out)
    assert compute_findings(AUDIT, evaluation, held_out, []).grade == expected
    assert "quadratic kappa" in text.format_run_summary(evaluation)
    assert [row[0] for row in tables.build_grade_table(evaluation).rows] == list(GRADES)


def test_several_labels_are_judged_against_naming_every_disease():
    labels = np.tile([[1, 1], [1, 1], [1, 0], [0, 1]], (50, 1))
    for probabilities, expected in ((np.ones_like(labels), "poor"), (labels, "good")):
        held_out = create_held_out(LABEL_TASK, probabilities, labels)
        evaluation = evaluate(held_out)
        findings = compute_findings(AUDIT, evaluation, held_out, [])
        assert findings.grade == expected
        assert bool(text.list_run_warnings(evaluation)) == (expected == "poor")
    table = tables.build_disease_table(findings, evaluation.main)
    assert [row[list(table.columns).index("Threshold")] for row in table.rows] == [0.5, 0.3]


def test_mistakes_and_tables_separate_labels_and_grades():
    probabilities = np.hstack(
        [[[0.9, 0.9], [0.9, 0.1], [0.1, 0.1], [0.9, 0.1]], np.eye(5)[[2] * 4]]
    )
    held_out = create_held_out(
        BOTH_TASK, probabilities, [[1, 0, 2], [1, 0, 1], [0, 0, -1], [1, 0, 4]]
    )
    assert {item.path: (item.label, item.predicted) for item in find_mistakes(held_out)} == {
        "0": ("miner; grade 2", "miner; rust; grade 2"),
        "3": ("miner; grade 4", "miner; grade 2"),
    }
    header, rows = build_predictions_table(held_out, has_folds=True)
    assert header[:10] == [
        *("path", "label", "predicted", "grade", "predicted_grade", "expected_grade", "fold"),
        *("miner", "rust", "grade 0"),
    ]
    assert rows[2][:9] == ("2", "healthy", "healthy", "", "2", 2, 0, 0.1, 0.1)
    header, rows = build_answers_table(held_out)
    assert rows[0][header.index("answer")] == "miner; rust"


def test_compare_and_teaching_judge_grades_by_mean_error():
    """The run that is more often exact has the larger errors."""
    near, far = create_graded(np.ones(100, int)), create_graded(2 * (np.arange(100) >= 20))
    runs = [
        EvaluatedRun(name, [], evaluate(held_out), {"test": held_out})
        for name, held_out in (("far", far), ("near", near))
    ]
    comparison = compare_runs(runs)
    assert [(run.name, run.verdict, run.shared_mean_error) for run in comparison.runs] == [
        ("near", None, 1),
        ("far", "worse", 1.6),
    ]
    assert "far is worse than near by mean error" in text.format_comparison(comparison)
    answers = get_answers_by_path(far.paths.tolist(), far.scores, [])
    gain = measure_gain(Baseline([], answers, {}, 0), near).old_photos
    assert (gain.before.mean_error, gain.after.mean_error, gain.grade_verdict) == (1.6, 1, "better")


def test_outside_annotations_are_matched_by_name():
    def create_dataset(schema, *texts):
        return Dataset([Photo(label, Path(label), label) for label in texts], schema=schema)

    plain = create_dataset(LabelSchema(), "Rust", "Fresh leaf", "scab")
    labels = LABEL_TASK.encode_annotations(match_annotations(plain, LABEL_TASK, {})[:2])
    assert LABEL_TASK.decode_labels(labels) == ["rust", "healthy"]
    assert match_annotations(plain, GRADE_TASK, {"Rust": "3"})[::2] == [Annotation(grade="3"), None]
    schema = LabelSchema(kind="multi_label", grades=("1", "9"))
    graded = create_dataset(schema, "rust; scab; grade 1", "scab")
    assert match_annotations(graded, BOTH_TASK, {}) == [Annotation(("rust",), "1"), None]
    with pytest.raises(KcottonError, match="grade '9', which is not on the model's scale"):
        match_annotations(create_dataset(schema, "rust; grade 9"), BOTH_TASK, {})


def test_compare_ranks_and_tests_several_labels_by_macro_f1():
    """The run that never names the rare disease is more often exactly right."""
    labels = np.column_stack([np.arange(300) < 20, np.arange(300) % 2]).astype(int)
    blind, noisy = labels * [0, 1], labels.copy()
    noisy[100:130, 1] ^= 1
    runs = []
    for name, predicted in (("blind", blind), ("noisy", noisy), ("same", noisy)):
        held_out = create_held_out(LABEL_TASK, predicted, labels)
        runs.append(EvaluatedRun(name, [], evaluate(held_out), {"test": held_out}))
    comparison = compare_runs(runs)
    best, same, worst = comparison.runs
    assert (comparison.metric, best.name, worst.verdict) == ("macro_f1", "noisy", "worse")
    assert (same.p_value, best.photo_accuracy < worst.photo_accuracy) == (1, True)
    assert best.score == pytest.approx(metrics.f1_score(labels, noisy, average="macro"))
    assert worst.shared_difference == pytest.approx(worst.score - best.score)
    assert "blind is worse than noisy by macro F1" in text.format_comparison(comparison)


@pytest.mark.parametrize(
    ("task", "labels", "expected"),
    [
        (create_task(LabelSchema(), ["a", "b"]), [0, 1], "right for only 55.6%"),
        (LABEL_TASK, [[1, 0], [0, 1]], "macro F1 is only 0.56"),
        (GRADE_TASK, [0, 4], "only 55.6% are within one grade"),
    ],
)
def test_verdict_names_a_weak_outside_set(task, labels, expected):
    labels = np.array(labels * 90)
    correct = labels if labels.ndim > 1 else np.eye(labels.max() + 1)[labels]
    held_out = create_held_out(task, correct, labels)
    weak = create_held_out(task, np.vstack([correct[:100], correct[100:, ::-1]]), labels)
    outside = OutsideMetrics(
        **dict(evaluate(weak).test), classes=[], label_schema=task.schema, unmatched={}, skipped=[]
    )
    evaluation = evaluate(held_out)
    assert compute_findings(AUDIT, evaluation, held_out, []).grade == "good"
    evaluation = evaluation.model_copy(update={"outside": {"field": outside}})
    findings = compute_findings(AUDIT, evaluation, held_out, [])
    assert (findings.grade, expected in findings.reasons[0]) == ("care", True)
    assert "like those of field" in findings.next_steps[0]
    assert expected in text.format_outside_summary(outside, False).splitlines()[-2]


def test_report_figures_are_saved_with_each_distinct_photo_counted_once():
    """The first photo has four files, of which one is wrong."""
    task, labels = create_task(LabelSchema(), ["a", "b"]), [0, 0, 0, 0, 0, 1]
    copies = np.array([0, 0, 0, 0, 1, 2])
    held_out = create_held_out(task, np.eye(2)[[1, 0, 0, 0, 0, 1]], labels, copies)
    held_out.scores.values[4] = [0.1, 0, 0.9]
    evaluation = evaluate(held_out)
    saved, findings = evaluation.test, compute_findings(AUDIT, evaluation, held_out, [])
    assert (saved.coverage, saved.photo_coverage) == pytest.approx((5 / 6, 2 / 3))
    assert findings.coverage == saved.photo_coverage
    assert findings.accuracy_when_sure == saved.photo_accuracy_when_sure == 0.875
    assert findings.classes[0].recall == saved.per_class["a"].by_photo.recall == 0.875
    assert findings.matrix.tolist() == saved.photo_confusion == [[1.75, 0.25], [0, 1]]
    assert [item.wrong_files / item.files for item in evaluation.mistakes] == [0.25]
