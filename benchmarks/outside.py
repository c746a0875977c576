"""Models trained on cotton4, on photos from elsewhere: what they answer, and what they decline."""

import shutil
from collections import Counter
from collections.abc import Callable
from itertools import batched
from pathlib import Path

import numpy as np

import kcotton
from benchmarks.bench import Bench
from kcotton.datasets.discovery import find_photos
from kcotton.inference.plant import combine_predictions
from kcotton.inference.prediction import Prediction
from kcotton.utils.backend import import_keras
from kcotton.utils.environment import read_environment

HEALTHY, BLIGHT = "healthy", "bacterial_blight"
DISEASES = (BLIGHT, "curl_virus", "fussarium_wilt")
# The last stage of each recipe. One that exports is scored with its TFLite file.
RECIPES = {"best": "evaluate", "field": "export", "concat": "evaluate", "tiny": "export"}
CONDITIONS: dict[str, Callable[[str | None], bool]] = {
    "miss healthy": lambda label: label != HEALTHY,
    "called healthy": lambda label: label == HEALTHY,
    "named blight": lambda label: label == BLIGHT,
    "given a disease": lambda label: label not in (None, HEALTHY),
    "given a class": lambda label: label is not None,
}
# By directory of photos, the condition that is counted.
FIGURES = {
    "cotton-field/Fresh_Leaf": "miss healthy",
    "cotton-phone/healthy": "miss healthy",
    "cotton-lab/Healthy Leaf": "miss healthy",
    "cotton-field/Leaf_Spot_Bacterial_Blight": "named blight",
    "cotton-phone/scorched": "called healthy",
    "cotton-plants/diseased": "called healthy",
    "cotton-field/Leaf_Reddening": "called healthy",
    "beans": "given a disease",
    "apple": "given a class",
    "not-leaves": "given a class",
}
_LEAVES_PER_PLANT, _SHUFFLE_COUNT = 3, 20


def run(bench: Bench) -> None:
    for recipe, last_stage in RECIPES.items():
        print_outside_figures(bench, recipe, bench.get_trained_run(recipe, last_stage))
        for disease in DISEASES:
            print_left_out_figure(bench, recipe, disease)


def print_outside_figures(
    bench: Bench, recipe: str, run_directory: Path, max_photo_count: int | None = None
) -> None:
    """Print each of `FIGURES`, on up to `max_photo_count` evenly spaced photos of its directory."""
    predict = create_predict_function(recipe, run_directory)
    for directory, condition in FIGURES.items():
        files = sorted(find_photos([bench.data / directory]))
        count = min(len(files), max_photo_count or len(files))
        leaves = predict([files[i] for i in np.linspace(0, len(files) - 1, count, dtype=int)])
        print_figure(recipe, f"{directory} ({count})", condition, leaves)
        if condition == "miss healthy":
            plants = draw_plants(leaves)
            print_figure(recipe, f"{directory}, three-leaf plants", "called healthy", plants)


def print_left_out_figure(bench: Bench, recipe: str, disease: str) -> None:
    """Train `recipe` without `disease`, and print the fraction of it that is called healthy."""
    data_directory = bench.work / f"cotton4-without-{disease}"
    if not data_directory.exists():
        ignore = shutil.ignore_patterns(disease)
        shutil.copytree(bench.data / "cotton4", data_directory, ignore=ignore)
    run_directory = bench.work / f"{recipe}-without-{disease}"
    kcotton.run(recipe, data_directory, run_directory, until=RECIPES[recipe])
    files = sorted(find_photos([bench.data / "cotton4" / disease]))
    predictions = create_predict_function(recipe, run_directory)(files)
    print_figure(recipe, f"{disease}, left out ({len(files)})", "called healthy", predictions)


def create_predict_function(
    recipe: str, run_directory: Path
) -> Callable[[list[Path]], list[Prediction]]:
    """Return a function that runs the exported file or, on cached features, the Keras model."""
    if RECIPES[recipe] == "export":
        return kcotton.load(run_directory / "export/model.tflite").predict

    import_keras()
    from kcotton.features.image_cache import ImageCache, parse_photo_rows
    from kcotton.inference.cached_model import compute_scores_and_embeddings
    from kcotton.models.classifier import Classifier

    classifier = Classifier.load(run_directory / "model.keras")
    images = ImageCache(read_environment().cache)

    def predict(files: list[Path]) -> list[Prediction]:
        photos = images.scan_inputs(parse_photo_rows(files))
        scores, _ = compute_scores_and_embeddings(classifier, photos, images)
        return [
            Prediction.from_scores(str(file), row, classifier.classes)
            for file, row in zip(files, scores.split_rows(), strict=True)
        ]

    return predict


def draw_plants(leaves: list[Prediction]) -> list[Prediction]:
    """Return the combined predictions of random groups of `_LEAVES_PER_PLANT` leaves."""
    generator = np.random.default_rng(0)
    return [
        combine_predictions([leaves[index] for index in indices], [HEALTHY])
        for _ in range(_SHUFFLE_COUNT)
        for indices in batched(generator.permutation(len(leaves)), _LEAVES_PER_PLANT)
        if len(indices) == _LEAVES_PER_PLANT
    ]


def print_figure(recipe: str, photos: str, condition: str, predictions: list[Prediction]) -> None:
    """Print the fraction of `predictions` that meet `condition`, and that of each reason."""
    fraction = np.mean([CONDITIONS[condition](prediction.label) for prediction in predictions])
    reason_counts = Counter(prediction.reason for prediction in predictions if prediction.reason)
    reasons = "; ".join(
        f"{count / len(predictions):.1%} {reason}" for reason, count in reason_counts.most_common()
    )
    print(f"| {recipe} | {photos} | {fraction:.1%} {condition} | {reasons} |", flush=True)
