import numpy as np
import pytest
from scipy import stats
from surveying.simulation import simulate_surveys

from kcotton.datasets.dataset import Design
from kcotton.inference.prediction import Prediction
from kcotton.surveying.assessment import OUT_OF_DISTRIBUTION, assess_plant
from kcotton.surveying.incidence import SurveyEstimator
from kcotton.surveying.intervals import compute_binomial_interval
from kcotton.surveying.records import Assessment, Plant
from kcotton.tasks.scores import AMBIGUOUS, MAYBE_DAMAGED, REASONS, TOO_FAR

CLASSES, HEALTHY = ["blight", "healthy"], ["healthy"]


def create_prediction(blight_probability, reason=None):
    probabilities = {"blight": blight_probability, "healthy": 1 - blight_probability}
    label = None if reason else max(probabilities, key=probabilities.get)
    return Prediction("", label, probabilities, reason)


def summarize_plants(plants, classes=CLASSES):
    return SurveyEstimator(plants, classes, HEALTHY, with_severity=True).summarize_plants(plants)


@pytest.mark.parametrize(
    ("prevalence", "error_rate", "checked_count"), [(0.1, 0, 0), (0.2, 0.05, 10)]
)
def test_simulated_surveys_are_unbiased_and_covered(prevalence, error_rate, checked_count):
    outcomes = simulate_surveys(
        prevalence, error_rate, checked_count, repetitions=200, plot_sizes=(100, 100, 10)
    )
    for name, outcome in outcomes.items():
        assert abs(outcome.bias) < 0.02, name
        assert outcome.coverage >= 0.92, name
    if checked_count:
        assert outcomes["plot of 100"].width < outcomes["plot of 100, checked plants alone"].width
    else:
        assert outcomes["overall"].width < 0.14
        assert outcomes["overall, severity"].width < 0.04


@pytest.mark.parametrize("total", [5, 10, 40, 200])
def test_binomial_interval_has_exact_coverage_of_92_percent(total):
    counts, proportions = np.arange(total + 1), np.linspace(0.005, 0.995, 199)[:, None]
    low, high = np.transpose([compute_binomial_interval(count, total) for count in counts])
    is_covered = (low <= proportions) & (proportions <= high)
    assert (stats.binom.pmf(counts, total, proportions) * is_covered).sum(axis=1).min() >= 0.92


@pytest.mark.parametrize(
    ("leaves", "expected"),
    [
        ([(0.1, None), (0.4, REASONS[AMBIGUOUS])], (None, "healthy", None)),
        ([(0.1, None), (0.6, REASONS[AMBIGUOUS])], (None, "blight", None)),
        ([(0.5, REASONS[AMBIGUOUS])], (None, "healthy", None)),
        ([(0.1, None), (0.99, OUT_OF_DISTRIBUTION)], ("healthy", "healthy", "blight")),
        ([(0.01, OUT_OF_DISTRIBUTION)], (None, None, None)),
        ([(0.01, REASONS[TOO_FAR])], (None, None, None)),
        ([(0.99, REASONS[TOO_FAR])], (None, None, "blight")),
        ([(0.99, OUT_OF_DISTRIBUTION)], (None, None, "blight")),
        ([(0.9, None), (0.99, OUT_OF_DISTRIBUTION)], ("blight", "blight", None)),
    ],
)
def test_declined_leaves_count_as_top_class_unless_out_of_distribution(leaves, expected):
    assert assess_plant([create_prediction(*leaf) for leaf in leaves], HEALTHY)[:3] == expected


def test_possibly_damaged_plants_count_in_the_denominator_only():
    damaged, healthy = create_prediction(0.1, REASONS[MAYBE_DAMAGED]), create_prediction(0.1)
    leaves_by_plant = [[damaged, damaged, healthy]] * 60 + [[damaged, healthy, healthy]] * 30
    leaves_by_plant += [[create_prediction(0.9)]] * 10
    plants = [Plant(Design(), [], assess_plant(leaves, HEALTHY)) for leaves in leaves_by_plant]
    summary = summarize_plants(plants)
    assert (summary.declined, summary.maybe_damaged, summary.unresolved) == (60, 60, 0)
    assert [share.value for share in summary.incidence.values()] == [0.1, 0.3]
    assert summary.incidence["healthy"].high > 0.9


def test_weak_top_class_does_not_count_as_disease():
    probabilities = {"blight": 0.4, "wilt": 0.3, "healthy": 0.3}
    prediction = Prediction("", None, probabilities, REASONS[AMBIGUOUS])
    assert assess_plant([prediction], HEALTHY)[:3] == (None, None, "blight")


def test_model_without_healthy_class_counts_the_plurality():
    predictions = [create_prediction(0.9), create_prediction(0.2)]
    assert assess_plant(predictions, healthy=[])[:2] == (None, "blight")


def test_unresolved_plants_only_widen_the_interval():
    healthy = Plant(Design(), [], Assessment("healthy", "healthy", None, None))
    unresolved = Plant(Design(), [], Assessment(None, None, "blight", None))
    blight = summarize_plants([healthy] * 80 + [unresolved] * 20).incidence["blight"]
    assert (blight.value, blight.low) == (0, 0)
    assert 0.2 < blight.high < 0.3


def test_checked_plants_are_weighted_by_plot_size():
    # The model calls everything healthy. Only the small plot is diseased.
    assessment = Assessment("healthy", "healthy", None, None)
    large = [Plant(Design(), [], assessment, "healthy", 9)] * 10
    small = [Plant(Design(), [], assessment, "reddening", 1)] * 10
    plants = large + [Plant(Design(), [], assessment)] * 80 + small
    incidence = summarize_plants(plants, [*CLASSES, "reddening"]).incidence
    assert incidence["reddening"].value == pytest.approx(0.1)


def test_repeated_dates_do_not_narrow_the_interval():
    def create_plants(date):
        return [
            Plant(Design(plant=str(index), date=date), [], Assessment(label, label, None, 0.1))
            for index, label in enumerate(CLASSES * 10)
        ]

    single = summarize_plants(create_plants("2026-07-10"))
    repeated = summarize_plants(create_plants("2026-07-10") + create_plants("2026-07-17"))
    assert repeated.incidence["blight"].low == pytest.approx(single.incidence["blight"].low)


def test_corrected_intervals_cover_a_class_that_the_model_lacks():
    classes = [*CLASSES, "reddening"]
    assessments = [Assessment(label, label, None, None) for label in (*CLASSES, None)]
    # The probability of each assessment, by true class.
    confusion = np.array([[0.85, 0.05, 0.1], [0.05, 0.8, 0.15], [0.1, 0.5, 0.4]])
    random, is_covered, widths, baseline_widths = np.random.default_rng(0), [], [], []
    for _ in range(100):
        shares = random.dirichlet([3, 2, 1])
        truth = random.choice(3, 80, p=shares)
        answers = random.multinomial(1, confusion[truth]).argmax(axis=1)
        labels = [classes[index] for index in truth[:20]] + [None] * 60
        plants = [
            Plant(Design(), [], assessments[answer], label, weight=4)
            for answer, label in zip(answers, labels, strict=True)
        ]
        estimates = summarize_plants(plants, classes).incidence.values()
        low, high = np.transpose([(estimate.low, estimate.high) for estimate in estimates])
        is_covered.append((low <= shares) & (shares <= high))
        widths.append(high - low)
        baseline_widths.append(
            [np.ptp(compute_binomial_interval(labels.count(name), 20)) for name in classes]
        )
    assert np.mean(is_covered, axis=0).min() >= 0.92
    assert (np.mean(widths, axis=0) < np.mean(baseline_widths, axis=0)).all()
