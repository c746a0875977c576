"""Whether a variety trial made of real coffee leaves ends in the right ranking."""

import datetime
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import kcotton
from benchmarks.bench import Bench, print_row
from benchmarks.tasks import get_datasets

# Each variety's expected disease index on the middle date, from most to least diseased.
VARIETIES = {"Fir": 0.6, "Birch": 0.49, "Elm": 0.38, "Alder": 0.27, "Dogwood": 0.16, "Cedar": 0.06}
BLOCK_LOG_ODDS = (-0.2, 0, 0.2)
DATE_LOG_ODDS = {0: -0.8, 14: 0, 28: 0.6}
PLOT_DEVIATION = 0.1
PLANT_COUNT, TOP_GRADE = 15, 4


def run(bench: Bench) -> None:
    model = get_graded_run(bench)
    with tempfile.TemporaryDirectory(dir=bench.work) as directory:
        table = build_trial(read_test_photos(bench.data))
        table.drop(columns="grade").to_csv(source := Path(directory, "trial.csv"), index=False)
        print_results(kcotton.survey(model, source, out=Path(directory, "trial")), table)


def get_graded_run(bench: Bench) -> Path:
    """Return the run on bracol that the `tasks` benchmark makes, training it if necessary."""
    output_directory = bench.work / "tasks-bracol"
    if not (output_directory / "metrics.json").exists():
        source, settings = get_datasets(bench)["bracol"]
        kcotton.run("best", source, output_directory, settings=settings, until="evaluate")
    return output_directory


def read_test_photos(data_directory: Path) -> pd.DataFrame:
    """Return the `path` and the published `grade` of each photo in the paper's test split."""
    split = pd.read_csv(data_directory / "bracol-paper-split.csv")
    paths = [data_directory / path for path in split.path[split.split == "test"]]
    grades = pd.read_csv(data_directory / "bracol/dataset.csv", index_col="id").severity
    return pd.DataFrame(
        {"path": list(map(str, paths)), "grade": [grades[int(path.stem)] for path in paths]}
    )


def build_trial(photos: pd.DataFrame) -> pd.DataFrame:
    """Return a randomized block trial. Plots share photos, but no visit has one photo twice."""
    rng, rows = np.random.default_rng(0), []
    for block, block_log_odds in enumerate(BLOCK_LOG_ODDS, 1):
        for index, variety in enumerate(rng.permutation(list(VARIETIES)), 1):
            log_odds = rng.normal(
                special.logit(VARIETIES[variety]) + block_log_odds, PLOT_DEVIATION
            )
            for day, date_log_odds in DATE_LOG_ODDS.items():
                grades = rng.binomial(
                    TOP_GRADE, special.expit(log_odds + date_log_odds), PLANT_COUNT
                )
                unused = photos.sample(frac=1, random_state=rng)
                for plant, grade in enumerate(grades, 1):
                    # A rare grade may run out, in which case the nearest one replaces it.
                    photo = unused.loc[(unused.grade - grade).abs().idxmin()]
                    unused = unused.drop(photo.name)
                    rows.append(
                        {
                            "path": photo.path,
                            "block": block,
                            "plot": 100 * block + index,
                            "variety": variety,
                            "date": datetime.date(2026, 7, 1) + datetime.timedelta(day),
                            "plant": plant,
                            "grade": photo.grade,
                        }
                    )
    return pd.DataFrame(rows)


def print_results(result: kcotton.Report, table: pd.DataFrame) -> None:
    curves = table.pivot_table("grade", "variety", "date") / TOP_GRADE
    true_audpcs = pd.Series(np.trapezoid(curves, list(DATE_LOG_ODDS)), curves.index)
    ranking = list(result["treatments"])
    for name, treatment in result["treatments"].items():
        audpc, true_audpc = 100 * treatment["audpc"]["value"], 100 * true_audpcs[name]
        print_row(f"{name}: AUDPC", audpc, "%-days", "the published grades", true_audpc)
    correct_count = sum(
        ranking.index(first) < ranking.index(second)
        for first, second in itertools.combinations(VARIETIES, 2)
    )
    print_row("pairs of varieties in the right order, of 15", correct_count, "")
    differing_count = sum(pair["differs"] for pair in result["trial"]["comparisons"])
    print_row("pairs shown to differ", differing_count, "")
