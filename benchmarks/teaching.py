"""Teaching `best` another station's leaves, beside random labels and a fine-tuned ResNet18."""

from pathlib import Path

import numpy as np
from sklearn.metrics import recall_score
from sklearn.model_selection import StratifiedGroupKFold

import kcotton
from benchmarks.bench import Bench, print_row
from benchmarks.peers import fine_tune_resnet18
from kcotton.datasets.dataset import Dataset
from kcotton.datasets.sources import list_unlabeled_photos
from kcotton.features.image_cache import ImageCache
from kcotton.model_selection.split_table import compute_inverse_frequency_weights
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.environment import read_environment
from kcotton.utils.files import remove_path
from kcotton.utils.spreadsheets import write_csv

OURS = {
    "Healthy Leaf": "healthy",
    "Bacterial Blight": "bacterial_blight",
    "Fusarium Wilt": "fussarium_wilt",
}
# The method was developed on the splits of seeds 10 to 14.
SEEDS = (0, 1, 2)
BATCHES = (25, 25, 25, 25)


def run(bench: Bench) -> None:
    best = bench.get_trained_run("best", "evaluate")
    for seed in SEEDS:
        pool, test, weights = split_pool_and_test(bench.data / "cotton-lab", seed)
        chosen = select_suggested_photos(best, pool, bench.work / "labels.csv")
        drawn = [pool[index] for index in np.random.default_rng(seed).permutation(len(pool))]
        for count in (50, 100):
            for name, files in (("suggested", chosen[:count]), ("random", drawn[:count])):
                taught = teach_photos(best, files, bench.work)
                top_classes, is_answered = predict_top_classes(taught.folder, test)
                recall = compute_mean_recall(top_classes, test, weights)
                print_row(f"seed {seed}, {count} {name} labels: mean recall", 100 * recall, "%")
                print_row("  answered", 100 * np.average(is_answered, weights=weights), "%")
                old = taught["teaching"]["old_photos"]
                accuracy_drop = old["before"]["photo_accuracy"] - old["after"]["photo_accuracy"]
                print_row("  lost on cotton4", 100 * accuracy_drop, "points")
            seconds = RunDirectory(taught.folder).state.stages["train"].seconds
            answers = fine_tune_resnet18(files, list(map(get_label, files)), test, seconds)
            print_row(
                "  ResNet18 on the random labels",
                100 * compute_mean_recall(answers, test, weights),
                "%",
            )


def split_pool_and_test(directory: Path, seed: int) -> tuple[list[Path], list[Path], np.ndarray]:
    """A pool and a test part, 60 to 40 by group, with a weight for each test file."""
    images = [image for image in kcotton.audit(directory)["images"] if not image["conflict"]]
    labels, units = ([image[key] for image in images] for key in ("label", "unit"))
    folds = list(
        StratifiedGroupKFold(5, shuffle=True, random_state=seed).split(images, labels, units)
    )
    tested = {*folds[0][1], *folds[1][1]}
    pool = {
        image["copies"]: directory / image["path"]
        for n, image in enumerate(images)
        if n not in tested
    }
    test = [images[index] for index in sorted(tested)]
    weights = compute_inverse_frequency_weights(np.array([image["copies"] for image in test]))
    return list(pool.values()), [directory / image["path"] for image in test], weights


def get_label(file: Path) -> str:
    return OURS.get(file.parent.name, file.parent.name)


def select_suggested_photos(run: Path, pool: list[Path], table: Path) -> list[Path]:
    chosen: list[Path] = []
    for count in BATCHES:
        chosen += map(Path, kcotton.suggest(run, pool, count, table if chosen else None))
        write_csv(table, ["path", "label"], [[str(file), get_label(file)] for file in chosen])
    return chosen


def teach_photos(run: Path, files: list[Path], work_directory: Path) -> kcotton.Report:
    write_csv(
        work_directory / "taught.csv",
        ["path", "label"],
        [[str(file), get_label(file)] for file in files],
    )
    remove_path(work_directory / "taught")
    return kcotton.teach(run, work_directory / "taught.csv", work_directory / "taught")


def predict_top_classes(run: Path, files: list[Path]) -> tuple[list[str], np.ndarray]:
    """Return each file's top class, and whether it is answered, from cached features."""
    classifier, images = RunDirectory(run).load_classifier(), ImageCache(read_environment().cache)
    from kcotton.inference.cached_model import compute_scores_and_embeddings

    photos = images.scan_dataset(Dataset(list_unlabeled_photos(map(str, files)))).photos
    scores, _ = compute_scores_and_embeddings(classifier, photos, images)
    return [classifier.classes[index] for index in scores.top_class], scores.sure


def compute_mean_recall(answers: list[str], files: list[Path], weights: np.ndarray) -> float:
    truth = list(map(get_label, files))
    classes = sorted(set(truth))
    return recall_score(truth, answers, labels=classes, average="macro", sample_weight=weights)
