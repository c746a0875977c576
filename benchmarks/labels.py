"""Finding wrong labels that were planted, beside cleanlab."""

import numpy as np
from cleanlab.filter import find_label_issues

import kcotton
from benchmarks.bench import Bench
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.files import remove_path
from kcotton.utils.spreadsheets import write_csv

LABEL_NOISE_RATE = 0.1


def run(bench: Bench) -> None:
    for name in ("beans", "coffee/images"):
        files, rng = bench.list_photos(name, 400), np.random.default_rng(0)
        labels = {str(file): file.parent.name for file in files}
        classes = set(labels.values())
        corrupted = set(
            rng.choice(list(labels), round(LABEL_NOISE_RATE * len(files)), replace=False)
        )
        for path in sorted(corrupted):
            labels[path] = rng.choice(sorted(classes - {labels[path]}))
        write_csv(table := bench.work / "planted.csv", ["path", "label"], labels.items())
        remove_path(out := bench.work / f"planted-{name[:5]}")
        mistakes = kcotton.run("best", table, out, until="evaluate")["mistakes"]

        # cleanlab gets the same out-of-fold probabilities, so only the rules differ.
        held_out = RunDirectory(out).read_held_out()["cv"]
        issues = find_label_issues(held_out.labels, held_out.scores.probabilities, n_jobs=1)
        flagged_by_kcotton = {
            mistake["path"] for mistake in mistakes if mistake["likely_wrong_label"]
        }
        for finder, flagged in (
            ("kcotton", flagged_by_kcotton),
            ("cleanlab", set(held_out.paths[issues])),
        ):
            found = len(flagged & corrupted)
            print(
                f"| {name}, {len(corrupted)} planted | {finder} | {len(flagged)} flagged | "
                f"precision {found / len(flagged):.0%} | recall {found / len(corrupted):.0%} |"
            )
