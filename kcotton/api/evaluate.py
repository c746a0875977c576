"""`evaluate`, which scores a model on labelled photos that it was not trained on."""

from collections.abc import Mapping, Sequence

from kcotton.api.arguments import (
    PathLike,
    Source,
    check_dict,
    check_path,
    check_setting_keys,
    check_source,
    create_recipe,
)
from kcotton.datasets.class_mappings import select_class_mappings
from kcotton.datasets.dataset import Dataset, Photo, normalize_name
from kcotton.evaluation.outside import CompleteOverlapError, evaluate_outside, open_outside_dataset
from kcotton.features.image_cache import ImageCache
from kcotton.inference.predictor import open_predictor
from kcotton.pipeline.context import RunContext
from kcotton.reporting import text
from kcotton.storage.run_directory import RunDirectory, find_enclosing_run
from kcotton.utils.environment import Environment, read_environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.progress import log_info, log_warning
from kcotton.utils.report import Report


def evaluate(
    model: PathLike,
    data: Source,
    mapping: Mapping[str, str] | None = None,
    settings: Mapping[str, object] | None = None,
) -> Report:
    """Score a model on labelled photos. Classes match by name.

    With a run directory, copies of its training photos are left out, and its class mappings apply.

    Args:
        model: A run directory, a `.keras` file or a `.tflite` file.
        data: Labelled photos: one directory, archive, table or DataFrame.
        mapping: The model's class for each of the data's that is named otherwise.
        settings: `data.` keys, `evaluate.interval` or `evaluate.resamples`.

    Returns:
        The metrics, with `per_class`, `unmatched` for classes that the model lacks, and `overlap`,
        the number of files left out. If no photo is left, `accuracy` is None.

    Example:
        >>> kcotton.evaluate("runs/mine", "other", mapping={"Fresh": "healthy"})["accuracy"]
    """
    model, source = check_path(model, "model"), check_source(data, "data")
    mapping, settings = check_dict(mapping, "mapping"), check_dict(settings, "settings")
    check_setting_keys(settings, "data.", "evaluate.interval", "evaluate.resamples")
    recipe, environment = create_recipe({**settings, "data.sources": [source]}), read_environment()

    predictor, run = open_predictor(model), find_enclosing_run(model)
    run_settings = run.read_recipe().data if run and not predictor.schema.is_plain else None
    dataset, mapping = open_outside_dataset(
        recipe.data, environment.cache, mapping, predictor.schema, run_settings
    )
    images = ImageCache(environment.cache)
    dataset = images.scan_dataset(dataset, [predictor.preprocessor])
    training_photos: list[Photo] = []
    if run:
        mapping = _add_stored_mappings(mapping, run, dataset.classes, predictor.classes)
        training_photos = _find_training_photos(run, dataset, environment)
    else:
        log_warning(
            f"{model} is not inside its run folder, so copies of its training photos cannot be "
            "found, and would raise the score. Give the run folder to check for them."
        )
    try:
        metrics = evaluate_outside(
            predictor, dataset, images, mapping, recipe.evaluate, training_photos, drop_copies=True
        )
    except CompleteOverlapError as error:
        return Report.from_record(error.result, text.format_complete_overlap(error.result))
    has_subfolder_groups = any(
        photo.group and photo.path.count("/") > 1 for photo in dataset.photos
    )
    return Report.from_record(metrics, text.format_outside_summary(metrics, has_subfolder_groups))


def _add_stored_mappings(
    mapping: Mapping[str, str], run: RunDirectory, labels: Sequence[str], classes: Sequence[str]
) -> dict[str, str]:
    """Add the run's mappings for the `labels` that `mapping` does not cover."""
    mapped_keys = set(map(normalize_name, mapping))
    unmapped_labels = [label for label in labels if normalize_name(label) not in mapped_keys]
    stored_mappings = select_class_mappings(run.read_class_mappings(), unmapped_labels, classes)
    if stored_mappings:
        pairs = ", ".join(f"{label}={name}" for label, name in stored_mappings.items())
        log_info(f"Using the class mappings stored in the run: {pairs}.")
    return {**stored_mappings, **mapping}


def _find_training_photos(
    run: RunDirectory, dataset: Dataset, environment: Environment
) -> list[Photo]:
    """Return the training photos of `run`'s saved model.

    If they are unreadable, return the photos in `dataset` whose digests match theirs.
    """
    splits = run.read_training().trained_on
    rows = [row for row in run.read_audit().images if row.split in splits]
    try:
        photos = RunContext.from_stored_run(run.read_recipe(), run, environment, []).dataset.photos
    except KcottonError:
        training_digests = {row.digest for row in rows if row.digest}
        exclusions = "only identical files are" if training_digests else "no copies are"
        log_warning(
            f"{run.path} has no readable copy of its training photos, so {exclusions} left out."
        )
        return [photo for photo in dataset.photos if photo.origin.digest in training_digests]
    training_paths = {row.path for row in rows}
    return [photo for photo in photos if photo.path in training_paths]
