"""`best` beside `concat` and a fine-tuned ResNet18, on five datasets. Each photo counts once."""

import numpy as np

from benchmarks.bench import Bench, print_row
from benchmarks.peers import fine_tune_resnet18
from kcotton.model_selection.split_table import compute_inverse_frequency_weights
from kcotton.storage.run_directory import RunDirectory

# The last is scored on its paper's own test split, and the others by cross-validation.
PAPER_SPLIT = "bracol-paper-split.csv"
SETS = ("cotton4", "cotton6", "cotton-lab", "beans", PAPER_SPLIT)


def run(bench: Bench) -> None:
    errors: dict[str, list[float]] = {"best": [], "concat": [], "ResNet18": []}
    for name in SETS:
        runs = {
            recipe: RunDirectory(bench.get_trained_run(recipe, "evaluate", name))
            for recipe in ("best", "concat")
        }
        for recipe, directory in runs.items():
            evaluation = directory.read_evaluation()
            figures = evaluation.test if name == PAPER_SPLIT else evaluation.cv
            errors[recipe].append(100 * (1 - figures.photo_accuracy))
        errors["ResNet18"].append(_measure_resnet18_error(bench, runs["best"], name))
        for model, model_errors in errors.items():
            print_row(f"{name}: error of {model}", model_errors[-1], "%")
        for recipe, directory in runs.items():
            print_row(f"  training {recipe}", directory.state.stages["train"].seconds, "s")
    for peer in ("concat", "ResNet18"):
        print_row("mean error of best", np.mean(errors["best"]), "%", peer, np.mean(errors[peer]))


def _measure_resnet18_error(bench: Bench, best: RunDirectory, name: str) -> float:
    """On the same folds, which share the time that `best` took to train all of its own."""
    table, _ = bench.read_split(best.path)
    training_rows = table.get_rows("train", "val")
    fits = [(training_rows, table.get_rows("test"))]
    if name != PAPER_SPLIT:
        fits = []
        for fold in np.unique(table.folds[~table.conflicts]):
            unseen = np.flatnonzero((table.folds == fold) & ~table.conflicts)
            fits.append((np.setdiff1d(training_rows, unseen), unseen))

    files = np.array([photo.file for photo in table.photos])
    seconds = best.state.stages["train"].seconds / len(fits)
    wrong = np.zeros(len(files), bool)
    for seen, unseen in fits:
        answers = fine_tune_resnet18(files[seen], table.labels[seen], files[unseen], seconds)
        wrong[unseen] = answers != table.labels[unseen]
    scored = np.concatenate([unseen for _, unseen in fits])
    return 100 * np.average(
        wrong[scored], weights=compute_inverse_frequency_weights(table.copies[scored])
    )
