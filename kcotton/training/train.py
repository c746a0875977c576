"""The train stage: cross-validates a recipe, then trains and calibrates the model that is saved.

No model ever trains on a test photo, not even a fold's. The folds set the temperature and the
abstention thresholds, so a test photo would otherwise leak into the saved model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import keras
import numpy as np

from kcotton.backbones import get_weights_origin
from kcotton.backbones.branch import MAP
from kcotton.features.extract import View
from kcotton.features.image_cache import ImageCache
from kcotton.inference.gallery import Gallery, compute_embeddings
from kcotton.layers.decision import Decision
from kcotton.model_selection.split import split_stratified_groups
from kcotton.model_selection.split_table import SplitTable, compute_inverse_frequency_weights
from kcotton.models.classifier import Classifier
from kcotton.recipe.catalog import get_branch_name
from kcotton.recipe.schema import Model, Recipe
from kcotton.tasks.scores import Scores
from kcotton.training.calibration import CalibrationSet, fit_decision
from kcotton.training.distillation import Distillation, Distiller
from kcotton.training.encoder import Resources, Tuning, load_encoder
from kcotton.training.objectives import Classification
from kcotton.training.raw_predictions import RawPredictions
from kcotton.training.records import HeldOutScores, Part, Training
from kcotton.training.sampler import Sampler
from kcotton.training.segmentation import train_segmenter
from kcotton.training.trained_model import TrainedModel, read_vectors
from kcotton.training.trainer import FitPlan, Trainer
from kcotton.utils import backend
from kcotton.utils.progress import log_info

# Their thumbnails take about 10 MB.
_MAX_GALLERY_PHOTOS = 2000
_NO_ROWS = np.zeros(0, int)


@dataclass(frozen=True)
class TrainResult:
    classifier: Classifier
    """Its branches may be placeholders, which `features.saving` saves or resolves."""
    training: Training
    held_out: dict[Part, HeldOutScores]
    gallery: Gallery
    held_out_masks: dict[str, np.ndarray] = field(default_factory=dict)
    """The label maps that were predicted for unseen leaves, by path."""


def train_model(
    recipe: Recipe,
    table: SplitTable,
    resources: Resources,
    work_directory: Path,
    masks: Mapping[str, np.ndarray] | None = None,
) -> TrainResult:
    """Train on a split dataset. `work_directory` holds the checkpoints of folds and epochs.

    With `masks`, label maps by the digests of their photos, the model also measures severity.
    """
    has_folds = table.folds.max() >= 0
    # Without folds, only the validation photos can calibrate the model.
    holds_out_val = recipe.needs_validation or not has_folds
    trained_on = ["train"] if holds_out_val else ["train", "val"]

    sampler = Sampler(table, recipe)
    if sampler.skips_augmentation:
        log_info("Every class has enough photos to train without edited views (augment.views).")
    trainer = build_trainer(recipe, sampler, resources)
    trainer.cache_features(_list_required_views(sampler, table, has_folds))

    raw: dict[Part, RawPredictions] = {}
    if has_folds:
        raw["cv"] = _cross_validate(trainer, sampler, table, recipe, work_directory)
    validation = table.get_rows("val") if holds_out_val else _NO_ROWS
    plan = FitPlan(
        "the model", table.get_rows(*trained_on), validation, work_directory / "model.npz"
    )
    model = trainer.fit(plan)
    raw["test"] = RawPredictions.from_model(model, sampler, table.get_rows("test"))
    if holds_out_val:
        raw["val"] = RawPredictions.from_model(model, sampler, validation)
    else:
        raw["val"] = raw["cv"].select_rows(table.get_rows("val"))

    calibration = raw.get("cv", raw["val"]).select_rows(table.get_rows("train", "val"))
    decision = _calibrate_decision(calibration, sampler, recipe)
    branches = model.encoder.branches
    result = TrainResult(
        classifier=Classifier.from_components(branches, model.head, model.detectors, decision),
        training=Training(
            classes=sampler.classes,
            branches=[branch.name for branch in branches],
            backend=backend.get_backend(),
            device=backend.get_gpu_name() or "CPU",
            weights=_get_weights_origins(recipe),
            trained_on=trained_on,
            views_per_photo=sampler.views_per_photo,
            detectors=[
                name
                for name in decision.thresholds | decision.healthy_thresholds
                if name != "declined" or table.declined
            ],
            history=model.history,
            task_config=decision.task_config,
        ),
        held_out={
            part: _apply_decision(predictions, decision, table) for part, predictions in raw.items()
        },
        gallery=_build_gallery(model, sampler, table, plan.train, resources.images),
    )
    if not masks:
        return result
    segmentation = train_segmenter(recipe, table, masks, branches, resources)
    return replace(
        result,
        classifier=Classifier.from_components(
            segmentation.branches, model.head, model.detectors, decision, segmentation.segmenter
        ),
        training=result.training.model_copy(update={"severity": segmentation.record}),
        held_out_masks=segmentation.held_out,
    )


def build_trainer(recipe: Recipe, sampler: Sampler, resources: Resources) -> Trainer | Distiller:
    """Return the recipe's trainer or, with `distil.student`, a teacher's and a student's."""
    settings, distil, blocks = recipe.model, recipe.distil, recipe.finetune.blocks
    tuning = Tuning(blocks) if recipe.tunes_model else None
    if distil.student:
        # The student matches the map of the first branch, which `keep` may leave out.
        hint_backbones = settings.backbones if settings.keep else settings.backbones[:1]
        resources = replace(resources, map_backbones={*resources.map_backbones, *hint_backbones})
    encoder = load_encoder(settings, recipe.augment, tuning, resources)
    classification = Classification(
        sampler.labels, sampler.is_local, recipe.train.smoothing, sampler.task
    )
    trainer = Trainer(recipe, settings, encoder, classification, sampler, tuning, resources.cluster)
    if not distil.student:
        return trainer

    student_settings = Model(
        backbones=[distil.student], size=distil.size, fusion="peaks", weights=settings.weights
    )
    # CutMix changes the student's photos at every step, so its early blocks cannot be cached.
    tuning = Tuning("all" if distil.tune_teacher or not blocks else blocks, from_photo=True)
    student_encoder = load_encoder(
        student_settings, recipe.augment, tuning, replace(resources, map_backbones=())
    )
    widths = [branch.get_layer(MAP).output.shape[-1] for branch in encoder.branches]
    objective = Distillation(
        recipe, sampler, student_encoder.branches[0], max(widths[: len(hint_backbones)])
    )
    student = Trainer(
        recipe, student_settings, student_encoder, objective, sampler, tuning, resources.cluster
    )
    return Distiller(trainer, student, objective, sampler)


def _list_required_views(sampler: Sampler, table: SplitTable, has_folds: bool) -> list[View]:
    """Return every view that a fit trains on or scores."""
    training_rows = table.get_rows("train", "val") if has_folds else table.get_rows("train")
    scored_rows = np.arange(len(table.photos)) if has_folds else table.get_rows("val", "test")
    return [
        *sampler.get_all_views(training_rows),
        *sampler.get_synthetic_views(training_rows, "damage"),
        *sampler.get_synthetic_views(training_rows, "mosaic"),
        *sampler.get_plain_views(scored_rows),
        *sampler.declined_views,
    ]


def _cross_validate(
    trainer: Trainer | Distiller,
    sampler: Sampler,
    table: SplitTable,
    recipe: Recipe,
    work_directory: Path,
) -> RawPredictions:
    """Predict every photo with a model that trained only on other folds."""
    folds = np.unique(table.folds[~table.conflicts]).tolist()
    training_rows = table.get_rows("train", "val")
    parts = []
    for number, fold in enumerate(folds, 1):
        file = work_directory / f"fold{fold}.npz"
        if not file.exists():
            rows, validation = training_rows[table.folds[training_rows] != fold], _NO_ROWS
            if recipe.needs_validation:
                rows, validation = _split_validation_rows(rows, table, recipe)
            name = f"fold {number} of {len(folds)}"
            checkpoint = work_directory / f"tuning{fold}.npz"
            model = trainer.fit(FitPlan(name, rows, validation, checkpoint))
            scored_rows = np.flatnonzero((table.folds == fold) & ~table.conflicts)
            RawPredictions.from_model(model, sampler, scored_rows).save(file)
        parts.append(RawPredictions.load(file))
    return RawPredictions.concatenate(parts)


def _split_validation_rows(
    rows: np.ndarray, table: SplitTable, recipe: Recipe
) -> tuple[np.ndarray, np.ndarray]:
    """Split `rows` into training and validation rows, for model selection inside a fold."""
    fractions = [1 - recipe.split.val, recipe.split.val]
    parts = split_stratified_groups(
        table.labels[rows],
        table.units[rows],
        fractions,
        recipe.split.seed,
        weights=compute_inverse_frequency_weights(table.copies[rows]),
    )
    if not parts.any():
        # Each class has a single group here, so none can be held out.
        return rows, rows
    return rows[parts == 0], rows[parts == 1]


def _calibrate_decision(held_out: RawPredictions, sampler: Sampler, recipe: Recipe) -> Decision:
    """Fit the temperature and the abstention thresholds on held-out predictions."""
    labels, weights = sampler.labels[held_out.rows], sampler.compute_photo_weights(held_out.rows)
    return fit_decision(
        CalibrationSet(held_out.logits, held_out.detector_scores, labels, weights),
        recipe.not_sure,
        enhance=recipe.model.enhance and not recipe.distil.student,
        task=sampler.task,
    )


def _apply_decision(raw: RawPredictions, decision: Decision, table: SplitTable) -> HeldOutScores:
    scores = keras.ops.convert_to_numpy(decision([raw.logits, raw.detector_scores]))
    paths = np.array([photo.path for photo in table.get_photos(raw.rows)])
    return HeldOutScores(paths, Scores(scores, task=decision.task), raw.teacher_logits)


def _get_weights_origins(recipe: Recipe) -> dict[str, str]:
    backbones = filter(None, [*recipe.model.backbones, recipe.distil.student])
    return {
        get_branch_name(name): get_weights_origin(
            name, recipe.model.weights.get(get_branch_name(name))
        )
        for name in backbones
    }


def _build_gallery(
    model: TrainedModel, sampler: Sampler, table: SplitTable, rows: np.ndarray, images: ImageCache
) -> Gallery:
    rows = table.sample_balanced_rows(rows, _MAX_GALLERY_PHOTOS)
    return Gallery(
        labels=table.labels[rows].tolist(),
        embeddings=compute_embeddings(read_vectors(model.encoder, sampler.get_plain_views(rows))),
        jpegs=images.get_thumbnails(table.get_photos(rows)),
    )
