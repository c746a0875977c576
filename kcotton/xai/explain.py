"""The explain stage: writes heatmap overlays to a directory, and scores the heatmaps."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from kcotton.annotations.masks import create_synthetic_mask
from kcotton.image.decoding import UnreadablePhotoError, downscale_image, read_photo
from kcotton.image.overlay import overlay_heatmap
from kcotton.recipe.catalog import CONTROLS
from kcotton.recipe.schema import Explain
from kcotton.utils.errors import KcottonError, suggest_choice
from kcotton.utils.progress import log_warning, show_progress
from kcotton.utils.records import Skipped
from kcotton.xai import faithfulness
from kcotton.xai.explainer import Activations, Explainer, open_explainer
from kcotton.xai.heatmaps import Heatmap, compute_concentration, compute_heatmap
from kcotton.xai.localization import score_against_mask
from kcotton.xai.ranking import rank_methods
from kcotton.xai.records import ExplainedPhoto, Explanations, PhotoToExplain
from kcotton.xai.targets import select_targets

_MAX_OVERLAY_SIZE = 1024
_SLOW_METHODS = ("scorecam",)


@dataclass(frozen=True)
class _PhotoHeatmaps:
    """One photo's heatmaps, and the scores computed so far."""

    activations: Activations
    by_method: dict[str, Heatmap]
    scores: dict[str, dict[str, float]]

    def render_non_empty(self) -> dict[str, np.ndarray]:
        """Return the nonzero heatmaps by method, at the size of the model's input."""
        image_size = len(self.activations.pixels)
        rendered_maps = {
            method: heatmap.render(image_size, image_size)
            for method, heatmap in self.by_method.items()
        }
        return {
            method: rendered_map
            for method, rendered_map in rendered_maps.items()
            if rendered_map.any()
        }


def explain_photos(
    model: Path,
    photos: Sequence[PhotoToExplain],
    settings: Explain,
    output_directory: Path,
    target: str | None = None,
) -> Explanations:
    """Explain each label, and the grade, that `model` predicts for each photo, or else `target`."""
    explainer = open_explainer(model)
    if settings.branch and settings.branch not in explainer.branch_names:
        hint = suggest_choice(settings.branch, explainer.branch_names)
        raise KcottonError(f"The model has no branch {settings.branch!r}. {hint}")
    target_index = explainer.get_class_index(target)
    methods = list(dict.fromkeys([*settings.methods, *CONTROLS]))
    # The randomization check doubles a photo's cost, so only a few photos get it.
    randomization_count = min(len(photos), 2 + len(photos) // 12) if settings.steps else 0

    records: list[ExplainedPhoto] = []
    skipped: list[Skipped] = []
    randomization_samples: list[tuple[_PhotoHeatmaps, ExplainedPhoto]] = []
    with show_progress("Explaining", len(photos) + randomization_count) as advance:
        for photo in photos:
            try:
                pixels = explainer.classifier.preprocessor.read(photo.file)
            except UnreadablePhotoError as error:
                log_warning(f"skipped {photo.name}: {error.reason}")
                skipped.append(Skipped(path=photo.name, reason=error.reason))
                continue
            if not records:
                _compile_methods(
                    explainer.compute_activations(pixels, target_index, settings), methods
                )
            excluded_methods = _SLOW_METHODS if photo.skips_slow_methods else ()
            photo_methods = [method for method in methods if method not in excluded_methods]
            heatmaps = _compute_heatmaps(explainer, pixels, target_index, settings, photo_methods)
            directory = (
                output_directory / f"{len(records) + 1:03}-{_sanitize_name(photo.file.stem)}"
            )
            other_targets = [] if target else select_targets(heatmaps.activations.scores)[1:]
            records.append(_write_and_score_heatmaps(photo, heatmaps, other_targets, directory))
            if len(randomization_samples) < randomization_count:
                randomization_samples.append((heatmaps, records[-1]))
            advance(1)
        if not records:
            raise KcottonError("No photo could be read.")
        if randomization_samples:
            with faithfulness.randomize_kernels(explainer):
                for heatmaps, record in randomization_samples:
                    for method, correlation in _correlate_with_current_weights(heatmaps).items():
                        record.scores[method]["randomised_likeness"] = correlation
                    advance(1)

    masks: Literal["real", "synthetic"] | None = None
    if settings.masks:
        masks = "synthetic" if settings.masks == "synthetic" else "real"
    return Explanations(
        **dict(rank_methods(records, methods)),
        controls=list(CONTROLS),
        branch=settings.branch,
        masks=masks,
        empty_masks=sum(record.mask == "empty" for record in records),
        missing_masks=sum(record.mask == "missing" for record in records),
        photos=records,
        skipped=skipped,
    )


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:40]


def _compile_methods(activations: Activations, methods: list[str]) -> None:
    """Run each of `methods` once, so that `seconds_per_photo` excludes compilation time."""
    minimal_settings = activations.settings.model_copy(update={"scorecam_channels": 2})
    activations = replace(activations, settings=minimal_settings)
    for method in methods:
        compute_heatmap(method, activations)


def _compute_heatmaps(
    explainer: Explainer,
    pixels: np.ndarray,
    target: int | None,
    settings: Explain,
    methods: list[str],
) -> _PhotoHeatmaps:
    """Compute and time the heatmap of `pixels` for each of `methods`.

    The time of the shared forward pass is added to every method except `CONTROLS`.
    """
    start_time = time.perf_counter()
    heatmaps = _PhotoHeatmaps(explainer.compute_activations(pixels, target, settings), {}, {})
    shared_seconds = time.perf_counter() - start_time
    for method in methods:
        start_time = time.perf_counter()
        heatmaps.by_method[method] = compute_heatmap(method, heatmaps.activations)
        seconds = time.perf_counter() - start_time
        if method not in CONTROLS:
            seconds += shared_seconds
        heatmaps.scores[method] = {"seconds": seconds}
    return heatmaps


def _write_and_score_heatmaps(
    photo: PhotoToExplain, heatmaps: _PhotoHeatmaps, other_targets: list[int], directory: Path
) -> ExplainedPhoto:
    """Write the overlays of `heatmaps` to `directory`, and return the scored record of `photo`.

    Each of `other_targets` gets a subdirectory of overlays, which are not scored.
    """
    activations, scores, rendered = (
        heatmaps.activations,
        heatmaps.scores,
        heatmaps.render_non_empty(),
    )
    image = downscale_image(read_photo(photo.file, _MAX_OVERLAY_SIZE), _MAX_OVERLAY_SIZE)
    # Pillow would copy a comment from the photo's metadata.
    image.info.clear()
    _write_overlays(image, heatmaps.by_method, directory)
    image.save(directory / "photo.jpg", quality=90)
    names, target_directories = activations.explainer.target_names, {}
    methods = [method for method in heatmaps.by_method if method not in CONTROLS]
    for number, target in enumerate(other_targets, 2):
        target_activations = replace(activations, target=target)
        by_method = {method: compute_heatmap(method, target_activations) for method in methods}
        subdirectory = f"{number}-{_sanitize_name(names[target])}"
        _write_overlays(image, by_method, directory / subdirectory)
        target_directories[names[target]] = f"{directory.name}/{subdirectory}"

    if activations.settings.steps:
        for method, faithfulness_scores in faithfulness.score_deletion_and_insertion(
            activations, rendered
        ).items():
            scores[method] |= faithfulness_scores
    mask = None
    if activations.settings.masks == "synthetic":
        mask = create_synthetic_mask(photo.file.name, image.size)
    elif photo.mask:
        mask = photo.mask.read(image.size)
    mask_state: Literal["missing", "empty", "scored"] = "missing" if mask is None else "empty"
    if mask is not None and mask.any():
        mask_state = "scored"
        for method in rendered:
            scores[method] |= score_against_mask(
                heatmaps.by_method[method].render(*image.size), mask
            )

    record = ExplainedPhoto(
        path=photo.name,
        folder=directory.name,
        group=photo.group,
        label=activations.scores.predicted_texts[0] if activations.scores.sure[0] else None,
        true_label=photo.label,
        explained=names[activations.target],
        branch_shares=activations.branch_shares,
        driving_share=compute_concentration(rendered["detail"]) if "detail" in rendered else None,
        empty=[method for method in heatmaps.by_method if method not in rendered],
        scores=scores,
        mask=mask_state,
    )
    return (
        record.model_copy(update={"other_targets": target_directories}) if other_targets else record
    )


def _write_overlays(image: Image.Image, heatmaps: dict[str, Heatmap], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for method, heatmap in heatmaps.items():
        if method in CONTROLS:
            continue
        overlay_heatmap(image, heatmap.render(*image.size)).save(
            directory / f"{method}.png", compress_level=1
        )
        if len(heatmap.maps) > 1:
            for branch in heatmap.maps:
                overlay = overlay_heatmap(image, heatmap.select_branch(branch).render(*image.size))
                overlay.save(directory / f"{method}-{branch}.jpg", quality=85)


def _correlate_with_current_weights(heatmaps: _PhotoHeatmaps) -> dict[str, float]:
    """Return each heatmap's rank correlation with its recomputation under the current weights."""
    original, image_size = heatmaps.activations, len(heatmaps.activations.pixels)
    recomputed = original.explainer.compute_activations(
        original.pixels, original.target, original.settings
    )
    return {
        method: faithfulness.compute_rank_correlation(
            heatmap, compute_heatmap(method, recomputed).render(image_size, image_size)
        )
        for method, heatmap in heatmaps.render_non_empty().items()
    }
