"""Whether a survey's intervals hold the truth in simulated plots, and its time at 20,000 photos."""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import kcotton
from benchmarks.bench import Bench, print_row, time_command
from kcotton.datasets.dataset import Design
from kcotton.datasets.discovery import find_photos
from kcotton.datasets.healthy import is_healthy_name
from kcotton.surveying.assessment import assess_plant
from kcotton.surveying.incidence import SurveyEstimator
from kcotton.surveying.intervals import compute_binomial_interval
from kcotton.surveying.records import Plant

PLOTS, PLANTS, CHECKED = 200, 80, 20
PHOTO_SIDE = 256


def run(bench: Bench) -> None:
    model = bench.get_trained_run("tiny")
    measure_coverage(bench, kcotton.load(model))
    measure_scaling(bench, model)


def measure_scaling(bench: Bench, model: Path) -> None:
    """Each survey starts with an empty cache."""
    for count in (2000, 20_000):
        with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
            write_plots(bench.list_photos("bracol", 1700), count, Path(scratch, "plots"))
            start_times = os.times()
            seconds, memory = time_command(
                "survey",
                model,
                f"{scratch}/plots",
                "--out",
                f"{scratch}/out",
                cache=Path(scratch, "cache"),
            )
            cpu_seconds = sum(os.times()[2:4]) - sum(start_times[2:4])
        print_row(f"a survey of {count} photos", seconds, "s")
        print_row("  CPU time per photo", 1000 * cpu_seconds / count, "ms")
        print_row("  peak memory", memory, "GB")


def measure_coverage(bench: Bench, model: kcotton.Model) -> None:
    """Each plot is surveyed alone. Its truth is the share that its plants were drawn with."""
    names = {
        "Fresh_Leaf": "healthy",
        "Leaf_Spot_Bacterial_Blight": "bacterial_blight",
        "Leaf_Reddening": "reddening",
    }
    labels, classes = list(names.values()), [*model.classes, "reddening"]
    healthy = list(filter(is_healthy_name, classes))
    assessments = [
        [
            assess_plant([prediction], healthy)
            for prediction in model.predict(find_photos([bench.data / "cotton-field" / name]))
        ]
        for name in names
    ]
    rng, results = np.random.default_rng(0), []
    for _ in range(PLOTS):
        shares = rng.dirichlet([3, 2, 1])
        truth = rng.choice(3, PLANTS, p=shares)
        plants = [
            Plant(
                Design(),
                [],
                assessments[class_index][rng.integers(len(assessments[class_index]))],
                checked=labels[class_index] if rank < CHECKED else None,
                weight=PLANTS / CHECKED,
            )
            for rank, class_index in enumerate(truth)
        ]
        plot = SurveyEstimator(plants, classes, healthy, with_severity=False).summarize_plants(
            plants
        )
        for class_index, label in enumerate(labels):
            estimate = plot.incidence[label]
            low, high = compute_binomial_interval((truth[:CHECKED] == class_index).sum(), CHECKED)
            is_covered = estimate.low <= shares[class_index] <= estimate.high
            results.append([is_covered, estimate.high - estimate.low, high - low])
    for label, figures in zip(labels, np.reshape(results, (PLOTS, 3, 3)).mean(0), strict=True):
        print_row(f"{label}: intervals that hold the truth", 100 * figures[0], "%")
        print_row("  their mean width", figures[1], "", "the checked photos alone", figures[2])


def write_plots(sources: list[Path], count: int, directory: Path) -> None:
    """Write plots of 100 small photos. Each is another crop, so no two files are equal."""
    for source_index, source in enumerate(sources):
        image = Image.open(source)
        image.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        for repetition, number in enumerate(range(source_index, count, len(sources))):
            (plot := directory / f"plot{number // 100}").mkdir(parents=True, exist_ok=True)
            image.crop((repetition, 0, *image.size)).save(plot / f"{number}.jpg")
