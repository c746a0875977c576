import json

import numpy as np
import pytest
from keras import ops
from scipy.special import expit
from sklearn import metrics

from kcotton.datasets.label_schema import LabelSchema
from kcotton.layers import AverageFusion
from kcotton.layers.decision import DETECTORS
from kcotton.recipe.schema import NotSure
from kcotton.tasks.factory import create_task, load_task
from kcotton.tasks.scores import UNFAMILIAR, Scores
from kcotton.training.calibration import CalibrationSet, fit_decision
from kcotton.utils.errors import KcottonError

CLASSES, GRADES = ["miner", "rust"], ("0", "1", "3", "5")
MULTI_LABEL = create_task(LabelSchema(kind="multi_label"), CLASSES)
ORDINAL = create_task(LabelSchema(kind="grade_only", grades=GRADES), [])
MULTI_LABEL_GRADED = create_task(
    LabelSchema(kind="multi_label", grades=GRADES), CLASSES, [0.3, 0.5]
)
TASKS_AND_TEXTS = [
    (MULTI_LABEL, ["healthy", "miner; rust", "rust"]),
    (ORDINAL, ["grade 0", "grade 5", "grade 1"]),
    (MULTI_LABEL_GRADED, ["healthy; grade 0", "miner; rust; grade 3", "rust"]),
    (create_task(LabelSchema(grades=GRADES), CLASSES), ["miner; grade 5", "rust", "rust; grade 1"]),
]


@pytest.mark.parametrize(("task", "texts"), TASKS_AND_TEXTS)
def test_labels_and_config_round_trip(task, texts):
    loaded = load_task(json.loads(json.dumps(task.get_config())))
    assert type(loaded) is type(task)
    assert loaded.thresholds == task.thresholds
    assert loaded.decode_labels(task.encode_labels(texts)) == texts
    with pytest.raises(KcottonError, match="'phoma' is not one of"):
        task.encode_labels(["phoma"])


def test_scores_decode_labels_and_grades_of_a_declined_photo():
    probabilities = np.array([[0.35, 0.45, 0.4, 0.2, 0.3, 0.1]])
    values = np.append(probabilities * (1 - UNFAMILIAR), [[UNFAMILIAR]], axis=1)
    scores = Scores(values.astype("float16"), task=MULTI_LABEL_GRADED)
    np.testing.assert_allclose(scores.all_probabilities, probabilities, atol=2e-3)
    assert scores.label_mask.tolist() == [[True, False]]
    assert scores.predicted_texts == ["miner; grade 1"]
    assert scores.expected_grades == pytest.approx([1.6], abs=0.01)
    assert not scores.sure.any()


def test_grade_probabilities_are_a_distribution_for_unordered_logits():
    probabilities = ORDINAL.compute_probabilities(np.random.default_rng(0).normal(size=(50, 3)))
    assert probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_metrics_match_scikit_learn_and_skip_missing_grades():
    rng, task = np.random.default_rng(0), MULTI_LABEL_GRADED
    labels = np.column_stack([rng.integers(2, size=(80, 2)), rng.integers(-1, 4, 80)])
    probabilities, weights = task.compute_probabilities(rng.normal(size=(80, 5))), rng.random(80)
    predictions, is_graded = task.predict_labels(probabilities), labels[:, -1] >= 0
    classes = labels[:, :2], predictions[:, :2]
    grades, grade_weights = (labels[is_graded, 2], predictions[is_graded, 2]), weights[is_graded]
    expected = {
        "macro_f1": metrics.f1_score(*classes, average="macro", sample_weight=weights),
        "exact_match": metrics.accuracy_score(*classes, sample_weight=weights),
        "grade.accuracy": metrics.accuracy_score(*grades, sample_weight=grade_weights),
        "grade.within_one": np.average(abs(grades[0] - grades[1]) <= 1, weights=grade_weights),
        "grade.mean_error": metrics.mean_absolute_error(*grades, sample_weight=grade_weights),
        "grade.quadratic_kappa": metrics.cohen_kappa_score(
            *grades, weights="quadratic", sample_weight=grade_weights
        ),
    }
    overall = task.compute_metrics(probabilities, labels, weights[None]).overall
    assert {name: overall[name][0] for name in expected} == pytest.approx(expected)


def test_logit_scaling_recovers_each_class_calibration():
    rng = np.random.default_rng(0)
    logits, expected = rng.normal(0, 2, (5000, 2)), np.array([[2, 0.5], [-1.5, 1]])
    labels = (rng.random(logits.shape) < expit(logits * expected[0] + expected[1])).astype(int)
    scaling = MULTI_LABEL.fit_logit_scaling(logits, labels, np.ones(5000))
    np.testing.assert_allclose(scaling, expected, atol=0.15)


def test_threshold_is_half_of_the_best_f1_and_the_default_without_positives():
    probabilities = np.array([[0.9, 0.1], [0.6, 0.1], [0.4, 0.1], [0.1, 0.1]])
    labels = np.array([[1, 0], [0, 0], [1, 0], [0, 0]])
    assert MULTI_LABEL.fit_thresholds(probabilities, labels, np.ones(4)).thresholds == (0.4, 0.5)


def test_rare_combination_shares_the_stratum_of_its_rarest_class():
    labels = MULTI_LABEL.encode_labels(["rust"] * 5 + ["miner", "miner; rust", "healthy"])
    assert MULTI_LABEL.get_strata(labels).tolist() == [1] * 5 + [0, 0, 2]


@pytest.mark.backends
@pytest.mark.parametrize(("task", "texts"), TASKS_AND_TEXTS)
def test_tensor_methods_match_array_methods(task, texts):
    logits = np.random.default_rng(0).normal(0, 1.5, (30, task.logit_count)).astype("float32")
    targets = task.encode_targets(task.encode_labels(texts * 10), smoothing=0.1)
    probabilities, tensor = task.compute_probabilities(logits), ops.convert_to_tensor(logits)
    activations = task.apply_activation(tensor)
    pairs = [
        (activations, probabilities),
        (
            task.compute_loss(ops.convert_to_tensor(targets), tensor),
            -task.compute_log_likelihood(targets, logits),
        ),
        (
            task.predicts_healthy(tensor, [0])[:, 0],
            task.is_healthy(task.predict_labels(probabilities), [0]),
        ),
    ]
    if task.schema.kind != "multi_label":
        is_ambiguous = task.compute_confidence(probabilities) < 0.7
        pairs.append((task.is_ambiguous(activations, 0.7)[:, 0], is_ambiguous))
    for actual, expected in pairs:
        np.testing.assert_allclose(ops.convert_to_numpy(actual) * 1.0, expected * 1.0, atol=1e-5)


@pytest.mark.backends
def test_several_labels_are_ambiguous_only_if_the_presence_of_disease_is():
    probabilities = [[1, 0.5], [0.55, 0.45], [0.55, 0.05], [0.45, 0.05], [0.3, 0.3]]
    is_ambiguous = MULTI_LABEL.is_ambiguous(ops.convert_to_tensor(probabilities), 0.6)
    assert ops.convert_to_numpy(is_ambiguous)[:, 0].tolist() == [False, False, True, True, False]


def test_doubt_between_neighbouring_grades_is_not_ambiguous():
    probabilities = ops.convert_to_tensor([[0, 0.5, 0.5, 0], [0.51, 0, 0, 0.49]])
    is_ambiguous = ops.convert_to_numpy(ORDINAL.is_ambiguous(probabilities, 0.6))
    assert is_ambiguous[:, 0].tolist() == [False, True]


@pytest.mark.backends
@pytest.mark.parametrize("task", [task for task, _ in TASKS_AND_TEXTS])
def test_soft_voting_averages_the_task_probabilities(task):
    # Descending logits are already monotone, so averaging commutes with the activation.
    members = -np.sort(np.random.default_rng(0).normal(0, 3, (3, 5, task.logit_count)))
    fused = AverageFusion(task.binary_logit_count)(list(members.astype("float32")))
    np.testing.assert_allclose(
        task.compute_probabilities(ops.convert_to_numpy(fused)),
        task.compute_probabilities(members).mean(axis=0),
        atol=1e-5,
    )


@pytest.mark.backends
@pytest.mark.parametrize(("miner_grade", "is_tied"), [("1", True), ("0", False)])
def test_lowest_grade_implies_healthy_only_if_it_does_in_the_data(miner_grade, is_tied):
    task, texts = MULTI_LABEL_GRADED, ["healthy; grade 0", "rust; grade 3"]
    labels = task.encode_labels([*texts, f"miner; grade {miner_grade}"] * 20)
    is_positive = np.hstack([labels[:, :2], labels[:, 2:] > np.arange(3)])
    logits = np.random.default_rng(0).normal(2 * is_positive - 1, 1.5).astype("float32")
    detector_scores = np.zeros((len(labels), len(DETECTORS)), "float32")
    held_out = CalibrationSet(logits, detector_scores, labels, np.ones(len(labels)))
    fitted = fit_decision(held_out, NotSure(), False, task)
    decision = type(fitted).from_config(json.loads(json.dumps(fitted.get_config())))
    values = ops.convert_to_numpy(decision([logits, detector_scores]))
    scores = Scores(values.astype("float16"), task=decision.task)
    is_consistent = scores.label_mask.any(axis=1) == (scores.grade_indices > 0)
    if is_tied:
        # A higher grade is evidence against "healthy", so the model abstains and keeps the grade.
        assert not is_consistent.all()
        assert not scores.sure[~is_consistent].any()
        assert not scores.label_mask[~is_consistent].any()

    decision = fit_decision(held_out, NotSure(confidence=0), False, task)
    values = ops.convert_to_numpy(decision([logits, detector_scores]))
    scores = Scores(values.astype("float16"), task=decision.task)
    assert (scores.label_mask.any(axis=1) == (scores.grade_indices > 0)).all() == is_tied
