"""`best` on several labels and on ordered grades, beside ResNet50 features with scikit-learn."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, cohen_kappa_score, f1_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kcotton
from benchmarks.bench import Bench, print_row
from benchmarks.peers import extract_resnet50_features
from kcotton.model_selection.split_table import SplitTable
from kcotton.storage.run_directory import RunDirectory
from kcotton.tasks.factory import create_task

type Settings = dict[str, Any]

BRACOL_DISEASES = ["miner", "rust", "phoma", "cercospora"]
ROCOLE_GRADES = ["healthy", *(f"rust_level_{level}" for level in range(1, 5))]
TIMED_TASKS: dict[str, Settings] = {
    "one label": {"data.label_column": "label"},
    "several labels": {"data.label_column": BRACOL_DISEASES},
    "grades": {"data.label_column": "none", "data.grade_column": "severity"},
}


def run(bench: Bench) -> None:
    for name, (source, settings) in get_datasets(bench).items():
        directory = RunDirectory(bench.work / f"tasks-{name}")
        kcotton.run("best", source, directory.path, settings=settings, until="evaluate")
        print_metrics(name, directory)
        print_peer_metrics(name, bench.read_split(directory.path)[0])
    print_cpu_times(bench)


def get_datasets(bench: Bench) -> dict[str, tuple[Path, Settings]]:
    """Return the source and the recipe settings of each dataset."""
    return {
        "bracol": (
            write_bracol_table(bench),
            {"data.label_column": BRACOL_DISEASES, "data.grade_column": "severity"},
        ),
        "apple": (bench.data / "apple/train.csv", {"data.label_separator": " "}),
        "cotton-stages": (bench.data / "cotton-stages", {}),
        "rocole": (
            bench.data / "rocole",
            {"data.label_column": "Multiclass.Label", "data.grade_order": ROCOLE_GRADES},
        ),
    }


def write_bracol_table(bench: Bench) -> Path:
    """Join the paper's split with the published disease and severity columns."""
    table = pd.read_csv(bench.data / "bracol-paper-split.csv")
    annotations = pd.read_csv(bench.data / "bracol/dataset.csv", index_col="id")
    table["id"] = [int(Path(path).stem) for path in table["path"]]
    table["path"] = [bench.data / path for path in table["path"]]
    table = table.join(annotations[[*BRACOL_DISEASES, "severity"]], on="id").drop(columns="id")
    table_path = bench.work / "bracol.csv"
    table.to_csv(table_path, index=False)
    return table_path


def print_metrics(name: str, directory: RunDirectory) -> None:
    evaluation = directory.read_evaluation()
    for part, metrics in (("cv", evaluation.cv), ("test", evaluation.test)):
        print_row(f"{name}, {part}, {metrics.images} files: answered", 100 * metrics.coverage, "%")
        if evaluation.classes:
            print_row("  macro F1", metrics.macro_f1, "")
        if metrics.grade:
            print_row("  grades right", 100 * metrics.grade.accuracy, "%")
            print_row("  within one grade", 100 * metrics.grade.within_one, "%")
            print_row("  quadratic kappa", metrics.grade.quadratic_kappa, "")


def print_peer_metrics(name: str, table: SplitTable) -> None:
    """Score logistic regression on ResNet50's features, with the run's folds and test split."""
    features = extract_resnet50_features([photo.file for photo in table.photos])
    task = create_task(table.schema, table.classes)
    labels = task.encode_labels(table.labels.tolist())
    if table.classes:
        targets = task.get_label_mask(labels)
        estimator = OneVsRestClassifier(LogisticRegression(class_weight="balanced", max_iter=500))
        search = _create_search(estimator, "estimator__alpha", "f1_macro")
        for part, (rows, predictions) in _predict_held_out(
            search, features, targets, table
        ).items():
            macro_f1 = f1_score(targets[rows], predictions, average="macro")
            print_row(f"{name}, {part}: ResNet50's macro F1", macro_f1, "")
    if table.schema.grades:
        grades = task.get_grade_indices(labels)
        search = _create_search(LogisticRegression(max_iter=500), "alpha", "accuracy")
        for part, (rows, predictions) in _predict_held_out(search, features, grades, table).items():
            accuracy = accuracy_score(grades[rows], predictions)
            print_row(f"{name}, {part}: ResNet50's grades right", 100 * accuracy, "%")
            kappa = cohen_kappa_score(grades[rows], predictions, weights="quadratic")
            print_row("  quadratic kappa", kappa, "")


def _create_search(estimator: Any, parameter: str, scoring: str) -> GridSearchCV:
    folds = KFold(3, shuffle=True, random_state=0)
    return GridSearchCV(estimator, {parameter: [1000, 100, 10]}, scoring=scoring, cv=folds)


def _predict_held_out(
    search: GridSearchCV, features: np.ndarray, targets: np.ndarray, table: SplitTable
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the rows and the predictions of `cv` and `test`. No test row selects `alpha`."""
    training_rows, test_rows = table.get_rows("train", "val"), table.get_rows("test")
    model = make_pipeline(StandardScaler(), search)
    model.fit(features[training_rows], targets[training_rows])
    test_predictions = model.predict(features[test_rows])

    model = make_pipeline(StandardScaler(), search.best_estimator_)
    cv_rows, cv_predictions = np.flatnonzero(~table.conflicts), np.zeros_like(targets)
    for fold in np.unique(table.folds[cv_rows]):
        fit_rows = training_rows[table.folds[training_rows] != fold]
        model.fit(features[fit_rows], targets[fit_rows])
        cv_predictions[table.folds == fold] = model.predict(features[table.folds == fold])
    return {"cv": (cv_rows, cv_predictions[cv_rows]), "test": (test_rows, test_predictions)}


def print_cpu_times(bench: Bench) -> None:
    """Time each task on the same photos, with their features cached and Keras imported."""
    table_path, cpu_seconds = write_bracol_table(bench), {}
    for name, settings in TIMED_TASKS.items():
        with tempfile.TemporaryDirectory(dir=bench.work) as output_directory:
            start_time = time.process_time()
            kcotton.run("best", table_path, output_directory, settings=settings, until="evaluate")
            cpu_seconds[name] = time.process_time() - start_time
        print_row(f"{name}: CPU time", cpu_seconds[name], "s")
        print_row("  relative to one label", cpu_seconds[name] / cpu_seconds["one label"], "x")
