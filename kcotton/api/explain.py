"""`explain`, which writes and scores the heatmaps of photos."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

from kcotton.api.arguments import (
    PathLike,
    PathLikes,
    check_dict,
    check_optional_path,
    check_path,
    check_setting_keys,
    check_string,
    check_strings,
    create_recipe,
)
from kcotton.datasets.dataset import Dataset
from kcotton.datasets.discovery import find_photos
from kcotton.datasets.sources import list_unlabeled_photos
from kcotton.features.image_cache import ImageCache
from kcotton.inference.predictor import find_keras_file
from kcotton.model_selection.near_duplicates import find_near_duplicates
from kcotton.pipeline.masks import find_masks
from kcotton.reporting import text
from kcotton.reporting.report import write_explanation_report
from kcotton.storage.backups import BACKUP_DIRECTORY, create_backup
from kcotton.utils import tensorflow_process
from kcotton.utils.environment import read_environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import check_writable, write_record
from kcotton.utils.progress import log_info
from kcotton.utils.report import Report
from kcotton.xai.records import Explanations, PhotoToExplain


def explain(
    run: PathLike,
    photos: PathLikes,
    methods: str | Iterable[str] = (),
    masks: PathLike | None = None,
    out: PathLike | None = None,
    target: str | None = None,
    settings: Mapping[str, object] | None = None,
) -> Report:
    """Draw heatmaps into a directory, and score the methods. For one array, see `Model.heatmap`.

    Args:
        run: A run directory, or its `model.keras`.
        photos: Files or directories.
        methods: Heatmap methods. By default, all of them.
        masks: A directory of lesion masks to score against.
        out: The directory for the pictures. By default it is a new one inside the run.
        target: The class to explain, or `grade`. By default, each photo's likeliest class or
            each of its predicted diseases, and its grade.
        settings: `explain.` keys.

    Returns:
        The scores of each method and photo, as `scores.json` holds them.

    Example:
        >>> kcotton.explain("runs/mine", "leaves/blight", methods=["gradcam", "detail"]).folder
    """
    overrides = check_dict(settings, "settings")
    check_setting_keys(overrides, "explain.", "data.mask_classes.")
    if masks:
        overrides["explain.masks"] = check_string(masks, "masks")
    if method_names := check_strings(methods, "methods"):
        overrides["explain.methods"] = method_names
    photo_paths = check_strings(photos, "photos")
    target = None if target is None else check_string(target, "target")
    model_file = find_keras_file(check_path(run, "run"))
    if not model_file:
        raise KcottonError(
            "Explaining needs the run directory or its model.keras, not a TFLite file."
        )
    recipe, files = create_recipe(overrides), find_photos(photo_paths)
    directory = check_optional_path(out, "out") or _find_unused_directory(model_file.parent)
    existing_names = _check_output_directory(directory)

    mask_by_file = find_masks(
        recipe.explain.masks, files, required=True, mask_classes=recipe.data.mask_classes
    )
    scene_ids = _find_scene_ids(files, ImageCache(read_environment().cache))
    samples = [
        PhotoToExplain(str(file), file.absolute(), scene_ids.get(file, -1), mask_by_file.get(file))
        for file in files
    ]
    if existing_names:
        log_info(f"The earlier heatmaps are kept in {create_backup(directory, existing_names)}.")
    explanations: Explanations = tensorflow_process.call(
        "kcotton.xai.explain",
        "explain_photos",
        model_file,
        samples,
        recipe.explain,
        directory.absolute(),
        target,
    )
    write_record(directory / "scores.json", explanations)
    write_explanation_report(directory, explanations)
    summary = f"{text.format_method_table(explanations)}\nPictures: {directory / 'report.html'}"
    return Report.from_record(explanations, summary, directory)


def _find_unused_directory(run_directory: Path) -> Path:
    """Return the first `explanations/N` that does not exist, so that no output is replaced."""
    candidates = (run_directory / "explanations" / str(number) for number in itertools.count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def _check_output_directory(directory: Path) -> list[str]:
    """Return the names of existing outputs in `directory`.

    Raise `KcottonError` if it contains unrelated files or is read-only.
    """
    names = [path.name for path in directory.glob("*") if path.name != BACKUP_DIRECTORY]
    if names and not (directory / "scores.json").is_file():
        raise KcottonError(f"{directory} holds other files. Choose an empty or new directory.")
    paths = (directory / "scores.json", directory, *directory.parents)
    check_writable(next(path for path in paths if path.parent.exists()))
    return names


def _find_scene_ids(files: list[Path], images: ImageCache) -> dict[Path, int]:
    """Return the scene ID of each readable path in `files`. Near-duplicates share an ID."""
    photos = images.scan_dataset(Dataset(list_unlabeled_photos(map(str, files)))).photos
    scenes = find_near_duplicates(photos, images).scenes
    return {photo.file: scene for photo, scene in zip(photos, scenes.tolist(), strict=True)}
