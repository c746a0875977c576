"""`review` with `masks`, which collects the masks that severity is learnt from."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kcotton.active_learning.mask_proposals import MaskAssistant
from kcotton.active_learning.mask_session import TRAINING_MASK_SIDE, MaskSession
from kcotton.active_learning.mask_store import MaskStore
from kcotton.annotations.masks import load_masks
from kcotton.datasets.dataset import Dataset, Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.datasets.sources import list_unlabeled_photos, open_dataset
from kcotton.features.image_cache import ImageCache
from kcotton.pipeline.context import scan_dataset
from kcotton.recipe.schema import Data, Recipe
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.arguments import format_argument, format_setting, use_command_line_syntax
from kcotton.utils.environment import read_environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.parallel import map_in_threads
from kcotton.utils.progress import log_info

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from kcotton.web.hosting import Address

MAX_PHOTO_COUNT = 100_000


def serve_outlining(run: Path, photo_paths: list[str], masks: Path, address: "Address") -> None:
    """Serve the outlining page until interrupted. `run` need not exist yet."""
    from kcotton.web.hosting import host_app
    from kcotton.web.masks import MAX_REQUEST_BYTES, build_masks_app

    def build_app() -> "ASGIApp":
        session, commands = open_outlining(run, photo_paths, masks)
        session.open_next_task()
        log_info("\n  ".join(["When about 20 masks are saved, run:", *commands]))
        return build_masks_app(session, commands)

    host_app(build_app, address, MAX_REQUEST_BYTES)


def open_outlining(run: Path, photo_paths: list[str], masks: Path) -> tuple[MaskSession, list[str]]:
    """Return the session, and the commands that train on its masks and measure the photos."""
    _check_paths(photo_paths, masks)
    run_directory = RunDirectory.open(run, needs="audit") if run.exists() else None
    recipe = run_directory.read_recipe() if run_directory else Recipe()
    files = list_unlabeled_photos(photo_paths)
    if not 0 < len(files) <= MAX_PHOTO_COUNT:
        raise KcottonError(
            f"`photos` must contain 1 to {MAX_PHOTO_COUNT:,} photos, not {len(files):,}."
        )
    store, images = MaskStore(masks), ImageCache(read_environment().cache)
    files = scan_dataset(Dataset(files), images, []).photos

    audit = run_directory.read_audit() if run_directory else None
    labels = {row.digest: row.label for row in audit.images if row.digest} if audit else {}
    if audit and any(photo.digest in labels for photo in files):
        log_info(f"The classes are those of {run}.")
        data, schema, healthy_classes = recipe.data, audit.schema, recipe.not_sure.healthy
    else:
        data, healthy_classes = Data(sources=photo_paths), None
        labels, schema = _read_directory_labels(data, files, images)
    photos = {
        photo.digest: replace(photo, label=labels.get(photo.digest, "")) for photo in files[::-1]
    }
    candidates = list(photos.values())
    assistant = MaskAssistant(candidates, images, schema, healthy_classes)
    session = MaskSession(candidates, assistant, store, _read_masks(masks, files, recipe.data))
    is_reusable = not run_directory or (recipe.severity.measure and data is recipe.data)
    output_directory = str(run) if is_reusable else f"{os.path.normpath(run)}-severity"
    return session, _format_commands(data, photo_paths, masks, output_directory)


def _check_paths(photo_paths: list[str], masks: Path) -> None:
    if not photo_paths:
        raise KcottonError(
            f"{format_argument('masks')} needs both a run, which may be new, and the photos, as "
            "in: kcotton review runs/severity leaves --masks masks"
        )
    for path in photo_paths:
        if masks.resolve().is_relative_to(Path(path).expanduser().resolve()):
            raise KcottonError(
                f"{format_argument('masks', str(masks))} is inside {path}, where the masks would "
                "be read as photos. Choose a directory outside it."
            )


def _read_directory_labels(
    data: Data, photos: list[Photo], images: ImageCache
) -> tuple[dict[str, str], LabelSchema]:
    """Return the labels that training would read from `data`, by digest, and their schema."""
    try:
        dataset = open_dataset(data, images.cache)
    except KcottonError:
        log_info("No classes were found, so the photos are picked as one group.")
        return {}, LabelSchema()
    log_info(f"The classes are those of {', '.join(data.sources)}.")
    labels = {photo.file.resolve(): photo.label for photo in dataset.photos}
    return {photo.digest: labels.get(photo.file.resolve(), "") for photo in photos}, dataset.schema


def _read_masks(directory: Path, photos: list[Photo], data: Data) -> dict[str, np.ndarray]:
    """Return the label maps that `data.masks` reads from `directory`, by digest."""
    masks = load_masks(directory, [photo.file for photo in photos], data.mask_classes)
    # Among identical files, a mask from `review` comes last, and so has priority.
    masked_photos = sorted(
        (photo for photo in photos if photo.file in masks.by_photo),
        key=lambda photo: masks.by_photo[photo.file].is_from_review,
    )
    summary = f"Masks: {len(masked_photos):,} of the {len(photos):,} photos have one."
    log_info("\n  ".join([summary, *masks.notes]))

    def read_label_map(photo: Photo) -> tuple[str, np.ndarray]:
        width = max(1, round(TRAINING_MASK_SIDE * min(1, photo.aspect)))
        height = max(1, round(TRAINING_MASK_SIDE * min(1, 1 / photo.aspect)))
        return photo.digest, masks.by_photo[photo.file].read_label_map((width, height))

    return dict(map_in_threads(read_label_map, masked_photos))


def _format_commands(
    data: Data, photo_paths: list[str], masks: Path, output_directory: str
) -> list[str]:
    settings = data.model_dump(exclude={"sources", "masks"}, exclude_defaults=True)
    with use_command_line_syntax():
        options = [
            *(format_argument("data", source) for source in data.sources),
            *(format_setting(f"data.{key}", value) for key, value in settings.items()),
            format_setting("data.masks", masks),
            format_argument("out", output_directory),
        ]
        quoted_paths = [
            format_argument("path", path).removeprefix("--path ")
            for path in (output_directory, *photo_paths)
        ]
    return [
        f"kcotton run recipes/severity.yaml {' '.join(options)}",
        f"kcotton predict {' '.join(quoted_paths)} --csv",
    ]
