"""`suggest`, `review` and `teach` with the quick recipe, at the usual size and ten times that."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench, print_row, time_command
from benchmarks.scale import create_dataset
from kcotton.api.labelling import open_review
from kcotton.datasets.discovery import find_photos
from kcotton.utils.environment import read_environment
from kcotton.utils.spreadsheets import write_csv

# Photos to choose from, of which a fifth are labelled and taught.
POOLS = (300, 3000)


def run(bench: Bench) -> None:
    model = bench.get_trained_run("quick", "evaluate")
    for count in POOLS:
        pool = create_dataset(bench.work, count)
        with tempfile.TemporaryDirectory(dir=bench.work) as directory:
            scratch = Path(directory)
            table, cache = scratch / "taught.csv", scratch / "cache"
            labelled = find_photos([pool])[::5]
            write_csv(
                table, ["path", "label"], [[str(file), file.parent.name] for file in labelled]
            )
            lines = {
                f"suggest among {count}": ["suggest", model, pool],
                f"teach {len(labelled)}": ["teach", model, "--data", table, "--out", scratch / "t"],
            }
            for description, line in lines.items():
                elapsed_seconds, memory = time_command(*line, cache=cache)
                print_row(f"{description} ({memory:.1f} GB)", elapsed_seconds, "s")
            latencies = _measure_review_latency(model, pool, scratch / "reviewed.csv", cache)
        print_row(
            f"review among {count}: the usual wait for the next photo", np.median(latencies), "s"
        )
        print_row("  the longest", max(latencies), "s")


def _measure_review_latency(model: Path, pool: Path, table: Path, cache: Path) -> list[float]:
    """The server's seconds for each of 30 decisions."""
    session = open_review(model, [str(pool)], table, replace(read_environment(), cache=cache))
    state, latencies = session.get_state("new"), []
    for _ in range(30):
        start_time, card = time.perf_counter(), state.cards[0]
        session.record_decision(card.id, session.find_file(card.id).parent.name)
        state = session.get_state("new")
        latencies.append(time.perf_counter() - start_time)
    return latencies
