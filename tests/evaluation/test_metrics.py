import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from kcotton.evaluation.metrics import compute_metrics
from kcotton.evaluation.statistics import compute_paired_p_value, compute_proportion_interval
from kcotton.recipe.schema import Evaluate
from kcotton.tasks.scores import Scores

CLASSES = ["a", "b", "c"]


def compute_test_metrics(probabilities, labels, copies=None, **settings):
    copies = np.arange(len(labels)) if copies is None else copies
    scores = Scores(np.pad(probabilities, ((0, 0), (0, 1))))
    return compute_metrics(
        scores, labels, copies, copies, CLASSES, Evaluate(**settings)
    ).model_dump()


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(seed):
    random = np.random.default_rng(seed)
    labels = random.choice(3, 101, p=[0.6, 0.3, 0.1])
    probabilities = (random.integers(1, 5, (101, 3)) + np.eye(3)[labels]).astype(float)
    probabilities /= probabilities.sum(1, keepdims=True)
    actual, predicted = compute_test_metrics(probabilities, labels), probabilities.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "kappa": metrics.cohen_kappa_score(labels, predicted),
        "mcc": metrics.matthews_corrcoef(labels, predicted),
        "brier": metrics.brier_score_loss(labels, probabilities),
    }
    # Ties between scores must survive the summary's own normalising.
    same = probabilities / probabilities.sum(1, keepdims=True)
    for average in ("macro", "weighted"):
        three = metrics.precision_recall_fscore_support(labels, predicted, average=average)[:3]
        expected |= {
            f"{average}_{n}": v for n, v in zip(("precision", "recall", "f1"), three, strict=True)
        }
        expected[f"{average}_auc"] = metrics.roc_auc_score(
            labels, same, average=average, multi_class="ovr"
        )
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
    assert actual["confusion"] == metrics.confusion_matrix(labels, predicted).tolist()
    assert actual["per_class"]["a"]["npv"] == pytest.approx((labels[predicted != 0] != 0).mean())


def test_perfect_score_has_exact_binomial_interval():
    labels = np.arange(24) % 3
    perfect = compute_test_metrics(np.eye(3)[labels], labels, resamples=4000)["intervals"]
    exact = stats.binomtest(24, 24).proportion_ci().low
    assert perfect["accuracy"] == pytest.approx([exact, 1], abs=0.01)
    assert perfect["macro_f1"][0] < 0.9
    assert compute_test_metrics(np.eye(3)[labels], labels, interval="percentile")["intervals"][
        "accuracy"
    ] == (
        1,
        1,
    )


def test_copies_do_not_narrow_the_interval():
    labels = np.arange(30) % 3
    probabilities = np.eye(3)[np.where(np.arange(30) < 6, (labels + 1) % 3, labels)]
    copied = compute_test_metrics(
        probabilities.repeat(20, 0), labels.repeat(20), np.arange(30).repeat(20)
    )
    assert copied["intervals"]["accuracy"] == pytest.approx(
        compute_test_metrics(probabilities, labels)["intervals"]["accuracy"]
    )


def test_single_class_metrics_have_no_nan():
    actual = compute_test_metrics(np.eye(3)[[1, 1, 2]], np.array([1, 1, 1]))
    assert (list(actual["per_class"]), actual["macro_auc"]) == (["b"], None)
    assert actual["accuracy"] == actual["balanced_accuracy"] == pytest.approx(2 / 3)


def test_paired_test_counts_groups():
    first, second = np.ones(10, bool), np.zeros(10, bool)
    assert compute_paired_p_value(first, second, np.ones(10), np.arange(10)) == pytest.approx(
        2 / 2**10
    )
    assert compute_paired_p_value(first, second, np.ones(10), np.zeros(10)) == 1
    # Four groups of unequal size all favour the first: 2 of the 16 ways to swap them do as much.
    assert (
        compute_paired_p_value(first, second, np.ones(10), np.repeat(range(4), [1, 2, 3, 4]))
        == 2 / 16
    )


def test_each_distinct_photo_counts_once():
    """One photo that is right has eight files; two that are wrong have one each."""
    actual = compute_test_metrics(
        np.eye(3)[[0] * 10], np.array([0] * 8 + [1, 2]), np.array([0] * 8 + [1, 2])
    )
    assert (actual["accuracy"], actual["distinct_photos"]) == (0.8, 3)
    assert actual["photo_accuracy"] == pytest.approx(1 / 3)
    assert actual["intervals"]["photo_accuracy"][1] < actual["intervals"]["accuracy"][1]


def test_coverage_and_calibration_error_match_known_values():
    sure, declined = [0.95, 0.05, 0, 0], [0.165, 0.135, 0, 0.7]
    scores, rows = Scores(np.array([sure] * 4 + [declined] * 2)), np.arange(6)
    actual = compute_metrics(scores, np.array([0, 0, 0, 1, 0, 0]), rows, rows, CLASSES)
    assert (actual.coverage, actual.accuracy_when_sure) == (4 / 6, 3 / 4)
    assert actual.per_class["a"].coverage == 3 / 5
    # Four claim 95% and are right 75% of the time; two claim 55% and are always right.
    assert actual.calibration_error == pytest.approx((4 * 0.2 + 2 * 0.45) / 6)


def test_recall_uses_wilson_interval():
    successes = np.arange(20) < 15
    assert compute_proportion_interval(successes, np.arange(20)) == pytest.approx(
        (0.531, 0.888), abs=1e-3
    )
    copied = compute_proportion_interval(successes.repeat(5), np.arange(20).repeat(5))
    assert copied == pytest.approx((0.531, 0.888), abs=1e-3)


def test_majority_class_accuracy_is_the_baseline():
    labels = np.array([0] * 97 + [1] * 3)
    rows, scores = np.arange(100), Scores(np.eye(4)[[0] * 100])
    majority_metrics = compute_metrics(scores, labels, rows, rows, CLASSES)
    assert (
        majority_metrics.photo_accuracy,
        majority_metrics.majority_accuracy,
        majority_metrics.beats_majority,
    ) == (0.97, 0.97, False)
    assert compute_metrics(
        Scores(np.eye(4)[rows % 2]), rows % 2, rows, rows, CLASSES
    ).beats_majority
