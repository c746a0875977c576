"""Simulates surveys with a fake model, to measure the bias and the intervals' coverage.

`python tests/surveying/simulation.py [REPETITIONS]` prints the figures in docs/surveys.md.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kcotton.datasets.dataset import Design
from kcotton.inference.prediction import Prediction
from kcotton.surveying.assessment import OUT_OF_DISTRIBUTION, assess_plant
from kcotton.surveying.incidence import SurveyEstimator
from kcotton.surveying.intervals import compute_binomial_interval
from kcotton.surveying.records import Estimate, Plant
from kcotton.tasks.scores import MAYBE_DAMAGED, REASONS
from kcotton.utils.terminal import format_percent, format_table

CLASSES, HEALTHY = ["blight", "healthy"], ["healthy"]
PLOT_SIZES = (200, 200, 20, 20, 10, 10)
# The large plots differ from the small ones, so that unweighted pooling fails.
RELATIVE_PREVALENCES = (0.5, 0.8, 1.5, 1.5, 1.5, 1)
_DECLINED_SHARE = 0.3
_PLANT_POOL_SIZE = 2000


class Outcome(NamedTuple):
    bias: float
    coverage: float
    width: float


def simulate_plant(random: np.random.Generator, is_diseased: bool, error_rate: float) -> Plant:
    """1 to 5 leaves, of which a diseased plant has at least one diseased."""
    predictions = []
    for index in range(random.integers(1, 6)):
        has_lesions = is_diseased and (index == 0 or random.random() < 0.5)
        label = "blight" if has_lesions != (random.random() < error_rate) else "healthy"
        probabilities = {name: 0.7 if name == label else 0.3 for name in CLASSES}
        severity = random.beta(1.2, 5) if has_lesions else 0.0
        prediction = Prediction("", label, probabilities, severity=severity)
        if not has_lesions and random.random() < _DECLINED_SHARE:
            prediction = replace(prediction, label=None, reason=REASONS[MAYBE_DAMAGED])
            if random.random() < 0.5:
                reason = OUT_OF_DISTRIBUTION
                prediction = Prediction("", None, probabilities, reason, None, reason)
        predictions.append(prediction)
    return Plant(Design(), [], assess_plant(predictions, HEALTHY))


def simulate_surveys(
    prevalence: float,
    error_rate: float,
    checked_count: int,
    repetitions: int,
    plot_sizes: Sequence[int] = PLOT_SIZES,
) -> dict[str, Outcome]:
    """Return the outcome of each kind of estimate. `checked_count` is for each plot."""
    random = np.random.default_rng(0)
    pools = {
        label: [
            simulate_plant(random, label == "blight", error_rate) for _ in range(_PLANT_POOL_SIZE)
        ]
        for label in CLASSES
    }
    # The mean severity of a leaf with lesions, times the expected share of such leaves.
    diseased_severity = 1.2 / 6.2 * np.mean([(1 + count) / 2 / count for count in range(1, 6)])
    prevalences = np.minimum(prevalence * np.resize(RELATIVE_PREVALENCES, len(plot_sizes)), 0.95)
    rows = defaultdict(list)

    def record_outcome(name: str, estimate: Estimate, truth: float) -> None:
        is_covered = estimate.low <= truth <= estimate.high
        rows[name].append((estimate.value - truth, is_covered, estimate.high - estimate.low))

    for _ in range(repetitions):
        plots = []
        for size, plot_prevalence in zip(plot_sizes, prevalences, strict=True):
            labels = np.where(random.random(size) < plot_prevalence, *CLASSES).tolist()
            indices = random.integers(_PLANT_POOL_SIZE, size=size).tolist()
            plants = [pools[label][index] for label, index in zip(labels, indices, strict=True)]
            sample_size = min(size, checked_count)
            for index in range(sample_size):
                plants[index] = replace(
                    plants[index], checked=labels[index], weight=size / sample_size
                )
            plots.append(plants)
            if sample_size:
                count = labels[:sample_size].count("blight")
                low, high = compute_binomial_interval(count, sample_size)
                baseline = Estimate(value=count / sample_size, low=low, high=high)
                record_outcome(f"plot of {size}, checked plants alone", baseline, plot_prevalence)
        all_plants = [plant for plants in plots for plant in plants]
        estimator = SurveyEstimator(all_plants, CLASSES, HEALTHY, with_severity=not error_rate)
        subsets = [(f"plot of {len(plants)}", plants) for plants in plots]
        truths = [*prevalences, np.average(prevalences, weights=plot_sizes)]
        for (name, plants), truth in zip([*subsets, ("overall", all_plants)], truths, strict=True):
            summary = estimator.summarize_plants(plants)
            record_outcome(name, summary.incidence["blight"], truth)
            if summary.severity:
                record_outcome(f"{name}, severity", summary.severity, truth * diseased_severity)
    return {name: Outcome(*np.mean(values, axis=0)) for name, values in sorted(rows.items())}


def print_outcomes(repetitions: int) -> None:
    prevalences = (0.02, 0.1, 0.3, 0.6)
    for error_rate, checked_count in ((0, 0), (0.05, 10), (0.15, 10)):
        results = [
            simulate_surveys(prevalence, error_rate, checked_count, repetitions)
            for prevalence in prevalences
        ]
        rows = [
            [name, *(" / ".join(map(format_percent, result[name])) for result in results)]
            for name in results[0]
        ]
        print(f"\n{error_rate=}, {checked_count=}: bias / coverage / width, by prevalence")
        print(format_table(["estimate", *map(format_percent, prevalences)], rows), flush=True)


if __name__ == "__main__":
    print_outcomes(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
