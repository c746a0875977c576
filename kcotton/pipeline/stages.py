"""Connects each stage's function to the run directory: gathers its inputs, and saves its record."""

import contextlib
import gc
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kcotton.annotations.masks import Mask, MaskSet
from kcotton.evaluation.evaluate import evaluate_run
from kcotton.evaluation.outside import evaluate_outside, open_outside_dataset
from kcotton.evaluation.records import OutsideMetrics
from kcotton.evaluation.severity import compute_severity_metrics
from kcotton.exporting.export import export_model
from kcotton.exporting.records import ExportChecks
from kcotton.inference.predictor import KerasPredictor
from kcotton.model_selection.audit import audit_dataset
from kcotton.model_selection.records import Audit
from kcotton.model_selection.split_table import SplitTable
from kcotton.pipeline.context import RunContext
from kcotton.pipeline.masks import (
    add_mask_audit,
    check_masks_outside_test,
    find_explanation_masks,
    load_severity_masks,
    read_training_label_maps,
)
from kcotton.pipeline.web_export import WebExport, fit_precision_to_page
from kcotton.recipe.schema import Data
from kcotton.reporting import text
from kcotton.reporting.report import render_model_card
from kcotton.storage.records import StageRecord
from kcotton.utils import backend, tensorflow_process
from kcotton.utils.files import (
    compute_fingerprint,
    remove_path,
    write_atomically,
    write_record,
    write_text,
)
from kcotton.utils.progress import log_info, log_warning
from kcotton.utils.provenance import get_software_versions
from kcotton.utils.tensorflow_process import TensorFlowChild
from kcotton.utils.terminal import format_truncated_list
from kcotton.utils.usage import Usage, measure_usage
from kcotton.utils.version import __version__
from kcotton.xai.records import Explanations, PhotoToExplain

if TYPE_CHECKING:
    from kcotton.models.classifier import Classifier
    from kcotton.training.train import TrainResult

# Enough photos to compare the CAM methods.
_EXPLAINED_PHOTO_COUNT = 16
# ScoreCAM alone would take longer than all the other methods and their scores.
_SLOW_METHOD_PHOTO_COUNT = 2
_WORK_DIRECTORY = ".work"


class Stages:
    """The stages of one run, in a directory whose lock the caller holds.

    Auditing and training each return their result, and are saved by a second call. So a model that
    is already in the directory is kept until the new one is trained.
    """

    def __init__(self, context: RunContext) -> None:
        self._context, self._directory, self._recipe = context, context.directory, context.recipe
        self._usage: dict[str, Usage] = {}
        self._classifier: Classifier | None = None
        self._explanation_masks: dict[Path, Mask] | None = None

    def run_audit_stage(self) -> Audit:
        context = self._context
        with self._measure_stage("audit"):
            masks = self._severity_mask_set
            dataset = context.dataset
            audit = audit_dataset(
                dataset, context.images, self._recipe.split, context.previous_split
            )
            return add_mask_audit(audit, self._recipe, dataset, masks)

    def save_audit(self, audit: Audit) -> None:
        self._directory.save_audit(audit)
        for warning in text.list_audit_warnings(audit):
            log_warning(warning)
        self._finish_stage("audit", text.format_audit_summary(audit))

    @cached_property
    def _severity_mask_set(self) -> MaskSet | None:
        return load_severity_masks(self._recipe, self._context.dataset)

    @cached_property
    def severity_masks(self) -> dict[str, np.ndarray]:
        if not self._recipe.measures_severity:
            return {}
        return read_training_label_maps(self._context, self._severity_mask_set)

    def check_severity_masks(self) -> None:
        """Raise before any training if the masks cannot train a segmenter."""
        if self.severity_masks:
            log_info(f"Found masks for {len(self.severity_masks)} photos.")

    def run_train_stage(self, table: SplitTable) -> "TrainResult":
        context = self._context
        check_masks_outside_test(self.severity_masks, table)
        cluster = context.environment.cluster
        # Distributed processes must execute the same steps, so none may resume a checkpoint.
        if cluster.size > 1:
            remove_path(self._directory / _WORK_DIRECTORY)
        with self._measure_stage("train"):
            backend.import_keras()
            from kcotton.training.encoder import Resources
            from kcotton.training.train import train_model

            if gpu_warning := backend.get_gpu_install_hint():
                log_warning(gpu_warning)
            work_directory = self._directory / _WORK_DIRECTORY / self._compute_training_key(table)
            resources = Resources(
                context.images, cluster, context.map_backbones, context.loaded_branches
            )
            return train_model(self._recipe, table, resources, work_directory, self.severity_masks)

    def _compute_training_key(self, table: SplitTable) -> str:
        """Return a digest of the training inputs, which names the checkpoint directory."""
        settings = self._recipe.model_dump(exclude={"stages", "evaluate", "explain", "export"})
        keys = [self._context.compute_input_digest(stage) for stage in ("audit", "train")]
        keys += [photo.digest for photo in table.declined]
        return compute_fingerprint(
            __version__, settings, keys, table.splits.tolist(), table.folds.tolist()
        )

    def save_training(self, result: "TrainResult") -> None:
        from kcotton.features.saving import save_classifier

        with self._measure_stage("train"):
            self._directory.save_training(result.training, result.held_out)
            if self.severity_masks:
                self._directory.save_masks(self.severity_masks, result.held_out_masks)
            result.gallery.save(self._directory / "gallery.npz")
            save_classifier(result.classifier, self._directory / "model.keras")
            self._context.save_photo_archive()
        remove_path(self._directory / _WORK_DIRECTORY)
        self._classifier = result.classifier
        if (severity := result.training.severity) and severity.short_of_masks:
            names = format_truncated_list(severity.short_of_masks)
            log_warning(
                f"there are few masks of {names}, whose severity may be far too low. Add some."
            )
        self._finish_stage(
            "train", text.format_training_summary(result.training, self._directory / "model.keras")
        )

    def run_evaluate_stage(self) -> None:
        directory = self._directory
        with self._measure_stage("evaluate"):
            classifier = self._classifier or directory.load_classifier()
            from kcotton.evaluation.cost import measure_cost

            trained = directory.state.stages["train"]
            usage = Usage(trained.seconds, trained.peak_memory_mb)
            file_bytes = (directory / "model.keras").stat().st_size
            held_out = directory.read_held_out()
            evaluation = evaluate_run(
                held_out,
                directory.read_audit(),
                classifier.decision.temperature,
                measure_cost(classifier, file_bytes, usage, self._context.images.cache),
                self._compute_outside_metrics(classifier),
                self._recipe.evaluate,
                self._context.chosen_on_validation,
                self._context.baseline,
            )
            if severity_training := directory.read_training().severity:
                severity_metrics = compute_severity_metrics(severity_training.leaves)
                evaluation = evaluation.model_copy(update={"severity": severity_metrics})
            directory.save_evaluation(evaluation, held_out)
        if directory.is_stage_finished("export"):
            card = self._render_model_card(directory.read_export_checks())
            write_text(directory / "export/MODEL_CARD.md", card)
        self._finish_stage("evaluate", text.format_run_summary(evaluation))
        for warning in text.list_run_warnings(evaluation):
            log_warning(warning)

    def _compute_outside_metrics(self, classifier: "Classifier") -> dict[str, OutsideMetrics]:
        from kcotton.features.saving import resolve_classifier

        images, settings, table = (
            self._context.images,
            self._recipe.evaluate,
            self._read_split_table(),
        )
        trained_on = table.get_photos(table.get_rows(*self._directory.read_training().trained_on))
        metrics = {}
        for name, outside in settings.outside.items():
            dataset, mapping = open_outside_dataset(
                Data(sources=[outside.source]),
                images.cache,
                outside.map,
                classifier.task.schema,
                self._recipe.data,
            )
            metrics[name] = evaluate_outside(
                KerasPredictor(resolve_classifier(classifier)),
                images.scan_dataset(dataset, [classifier.preprocessor]),
                images,
                mapping,
                settings,
                trained_on,
                outside.drop_copies,
            )
        return metrics

    def run_explain_stage(self) -> None:
        settings, photos = self._recipe.explain, self._select_photos_to_explain()
        # Masks that came with the data may cover none of these photos.
        if any(photo.mask for photo in photos):
            settings = settings.model_copy(update={"masks": self._context.masks})
        self._release_classifier()
        with (
            self._measure_stage("explain"),
            write_atomically(self._directory / "explain") as output_directory,
        ):
            explanations: Explanations = tensorflow_process.call(
                "kcotton.xai.explain",
                "explain_photos",
                (self._directory / "model.keras").absolute(),
                photos,
                settings,
                output_directory.absolute(),
            )
            write_record(output_directory / "scores.json", explanations)
        self._finish_stage("explain", text.format_explain_summary(explanations))

    def _select_photos_to_explain(self) -> list[PhotoToExplain]:
        requested_count = self._recipe.explain.photos
        count = requested_count or _EXPLAINED_PHOTO_COUNT
        table, masks = self._read_split_table(), self.get_explanation_masks()
        photos = []
        for index, row in enumerate(table.sample_balanced_rows(table.get_rows("test"), count)):
            photo, unit = table.photos[row], int(table.units[row])
            skip_slow_methods = not requested_count and index >= _SLOW_METHOD_PHOTO_COUNT
            mask = masks.get(photo.file)
            photos.append(
                PhotoToExplain(photo.path, photo.file, unit, mask, photo.label, skip_slow_methods)
            )
        return photos

    def get_explanation_masks(self) -> dict[Path, Mask]:
        """Return the mask of each of the run's photos that has one."""
        if self._explanation_masks is None:
            self._explanation_masks = find_explanation_masks(self._context, self._severity_mask_set)
        return self._explanation_masks

    def run_export_stage(self, converter: TensorFlowChild) -> None:
        directory = self._directory
        recipe = fit_precision_to_page(self._recipe, directory.read_evaluation().cost.parameters)
        model, images = directory / "model.keras", self._context.images
        training = directory.read_training()
        web_export = WebExport.from_context(self._context)
        previous_export = None
        if directory.is_stage_finished("export"):
            previous_export = directory / "export", directory.read_export_checks()
        self._release_classifier()
        with (
            self._measure_stage("export"),
            write_atomically(directory / "export") as output_directory,
        ):
            output_directory.mkdir()
            checks = export_model(
                model,
                recipe,
                training,
                self._read_split_table(),
                images,
                output_directory,
                converter,
                previous_export,
            )
            if web_export:
                checks = web_export.write_bundle(output_directory, checks)
            write_record(output_directory / "checks.json", checks)
            write_text(output_directory / "MODEL_CARD.md", self._render_model_card(checks))
        self._finish_stage("export", text.format_exports(checks))

    def _render_model_card(self, checks: ExportChecks) -> str:
        directory, recipe = self._directory, self._recipe
        return render_model_card(
            directory.read_audit(),
            directory.read_training(),
            directory.read_evaluation(),
            checks,
            recipe.saved_size,
            sorted({photo.source for photo in self._context.dataset.photos}),
        )

    def _read_split_table(self) -> SplitTable:
        return SplitTable.from_audit(self._context.dataset, self._directory.read_audit())

    def _release_classifier(self) -> None:
        """Free the in-memory classifier, before a stage loads it from disk."""
        self._classifier = None
        gc.collect()

    @contextlib.contextmanager
    def _measure_stage(self, stage: str) -> Iterator[None]:
        """Add the block's time and memory to the stage's."""
        with measure_usage() as usage:
            yield
        previous_usage = self._usage.get(stage, Usage())
        seconds = round(previous_usage.seconds + usage.seconds, 2)
        self._usage[stage] = Usage(
            seconds, max(previous_usage.peak_memory_mb, usage.peak_memory_mb)
        )

    def _finish_stage(self, stage: str, summary: str) -> None:
        usage = self._usage[stage]
        record = StageRecord(
            key=self._context.compute_input_digest(stage),
            seconds=usage.seconds,
            peak_memory_mb=usage.peak_memory_mb,
            software=get_software_versions(),
        )
        self._directory.mark_stage_finished(stage, record)
        log_info(f"{stage} ({usage.seconds:.0f} s): " + summary.replace("\n", "\n  "))
