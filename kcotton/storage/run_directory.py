"""A run directory: serializes the stages' records, and tracks which stages are finished."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import filelock
import numpy as np

from kcotton.datasets.class_mappings import merge_class_mappings
from kcotton.evaluation.evaluate import select_largest_held_out
from kcotton.evaluation.held_out import HeldOut
from kcotton.evaluation.prediction_tables import build_answers_table, build_predictions_table
from kcotton.evaluation.records import Comparison, Evaluation
from kcotton.exporting.records import ExportChecks
from kcotton.model_selection.records import Audit
from kcotton.model_selection.split import DROPPED
from kcotton.recipe.loader import dump_recipe, load_recipe
from kcotton.recipe.paths import remove_absolute_paths, shorten_absolute_path
from kcotton.recipe.schema import Recipe
from kcotton.storage import backups, migration
from kcotton.storage.records import RunState, StageRecord
from kcotton.tasks.scores import Scores
from kcotton.training.records import PARTS, HeldOutScores, Part, Training
from kcotton.utils import backend
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import (
    check_writable,
    read_json,
    remove_path,
    translate_write_errors,
    write_arrays,
    write_atomically,
    write_record,
    write_text,
)
from kcotton.utils.progress import log_info
from kcotton.utils.records import Record
from kcotton.utils.spreadsheets import write_csv
from kcotton.utils.terminal import format_truncated_list
from kcotton.utils.version import FORMAT
from kcotton.xai.records import Explanations

if TYPE_CHECKING:
    from kcotton.models.classifier import Classifier


STAGE_FILES = {
    "audit": ("audit.json", "split.csv"),
    "train": ("model.keras", "training.json", "held_out.npz", "gallery.npz"),
    "evaluate": ("metrics.json", "predictions.csv"),
    "explain": ("explain",),
    "export": ("export",),
}
PHOTOS, _MASKS, _ANSWERS = "photos.zip", "masks.npz", "answers.csv"
# A run of format 1 is complete without these.
_OPTIONAL_FILES = {"train": (PHOTOS, _MASKS), "evaluate": (_ANSWERS,)}
PAPER = "paper"
WORDING = "export/web/wording.csv"
_STATE, _RECIPE, _REPORT, _COMPARISON = "run.json", "recipe.yaml", "report.html", "comparison.json"
# Formats 1 and 2 wrote `paper/` within this time after the report. A later file has been edited.
_REPORT_WRITE_SECONDS = 120


class RunDirectory:
    """`directory / name` is the path of a file in it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @classmethod
    def open(cls, path: str | Path, needs: str | None = None) -> "RunDirectory":
        """Open the run at `path`. Raise `KcottonError` if the stage `needs` is unfinished."""
        directory = cls(path)
        if not (directory / _STATE).is_file():
            raise KcottonError(f"{path} is not a run directory: it has no {_STATE}.")
        variants = directory.state.variants
        if variants and needs:
            raise KcottonError(
                f"{path} is a study. Name one of its runs, such as {directory / variants[0]}."
            )
        if needs and not directory.is_stage_finished(needs):
            raise KcottonError(f"{path} has not finished its {needs} stage. Run its recipe again.")
        return directory

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    # Reading

    @property
    def state(self) -> RunState:
        if not (self / _STATE).is_file():
            return RunState()
        state = self._read_record(_STATE, RunState)
        if "format" not in state.model_fields_set:
            raise KcottonError(
                f"{self / _STATE} was not written by kcotton. Choose another directory."
            )
        if state.format > FORMAT:
            raise KcottonError(f"{self.path} was made by a newer kcotton. Upgrade to open it.")
        return migration.migrate_state(state) if state.format == 1 else state

    def is_stage_finished(self, stage: str) -> bool:
        has_all_files = all((self / name).exists() for name in STAGE_FILES[stage])
        return has_all_files and stage in self.state.stages

    def read_recipe(self) -> Recipe:
        if not (self / _RECIPE).is_file():
            raise KcottonError(f"{self.path} is missing {_RECIPE}. Choose another directory.")
        return load_recipe(self / _RECIPE)

    def read_class_mappings(self) -> dict[str, str]:
        """Return the accumulated mappings. Formats 1 and 2 have only the recipe's aliases."""
        return merge_class_mappings(self.read_recipe().data.aliases, self.state.class_mappings)

    def read_display_recipe(self) -> str:
        """Return the recipe's YAML for a report, without absolute paths."""
        return dump_recipe(remove_absolute_paths(self.read_recipe()))

    def read_audit(self) -> Audit:
        audit = self._read_record("audit.json", Audit)
        return migration.migrate_audit(audit) if self.state.format < FORMAT else audit

    def read_training(self) -> Training:
        training = self._read_record("training.json", Training)
        weight_sources = {
            name: shorten_absolute_path(path) for name, path in training.weights.items()
        }
        return training.model_copy(update={"weights": weight_sources})

    def load_classifier(self) -> "Classifier":
        backend.import_keras()
        from kcotton.models.classifier import Classifier

        return Classifier.load(self / "model.keras")

    def read_held_out(self) -> dict[Part, HeldOut]:
        audit, task = self.read_audit(), self.read_training().task
        held_out = {}
        with np.load(self / "held_out.npz") as arrays:
            for part in PARTS:
                if f"{part}.paths" in arrays:
                    paths = arrays[f"{part}.paths"]
                    scores = Scores(arrays[f"{part}.scores"], task=task)
                    held_out_scores = HeldOutScores(
                        paths, scores, arrays.get(f"{part}.teacher_logits")
                    )
                    held_out[part] = HeldOut.from_scores(held_out_scores, audit)
        return held_out

    def read_masks(self, kind: Literal["true", "predicted"]) -> dict[str, np.ndarray]:
        """Return label maps: by photo digest if `kind` is "true", by path if "predicted"."""
        if not (self / _MASKS).is_file():
            return {}
        with np.load(self / _MASKS) as arrays:
            return dict(zip(arrays[f"{kind}.keys"].tolist(), arrays[f"{kind}.maps"], strict=True))

    def read_evaluation(self) -> Evaluation:
        evaluation = self._read_record("metrics.json", Evaluation)
        if self.state.format == 1:
            settings = self.read_recipe().evaluate
            return migration.migrate_evaluation(evaluation, self.read_held_out(), settings)
        return evaluation

    def read_explanations(self) -> Explanations:
        return self._read_record("explain/scores.json", Explanations)

    def read_export_checks(self) -> ExportChecks:
        return self._read_record("export/checks.json", ExportChecks)

    def read_comparison(self) -> Comparison:
        return self._read_record(_COMPARISON, Comparison)

    def _read_record[R: Record](self, name: str, record_type: type[R]) -> R:
        try:
            return record_type.model_validate(read_json(self / name))
        except ValueError as error:
            raise KcottonError(f"{self / name} is damaged: {error!s:.300}") from None

    # Writing, which needs the lock

    def check_usable(self) -> None:
        """Raise `KcottonError` if the directory has non-hidden files but no `run.json`."""
        visible_paths = [path for path in self.path.glob("*") if not path.name.startswith(".")]
        if visible_paths and not (self / _STATE).exists():
            raise KcottonError(f"{self.path} holds other files. Choose an empty or new directory.")

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory for writing. An older format stays until `update_state` is called."""
        self.check_usable()
        if self.path.exists():
            check_writable(self / _STATE)
        lock_file = self / ".lock"
        lock, had_lock_file = filelock.FileLock(lock_file, blocking=False), lock_file.exists()
        with translate_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise KcottonError(f"Another kcotton process has locked {self.path}.") from None
        try:
            for stale_path in (*self.path.glob(".partial-*"), *self.path.glob("*/.partial-*")):
                remove_path(stale_path)
            if not (self / _STATE).exists():
                self.update_state()
            yield
        finally:
            # A failed command must create no file. Windows deletes `lock_file` on release.
            if not had_lock_file:
                with contextlib.suppress(OSError):
                    lock_file.unlink()
            lock.release()

    def update_state(self, **changes: object) -> None:
        """Change fields of `run.json`, after migrating a directory of an older format."""
        state = self.state
        if state.format < FORMAT:
            self._migrate_files()
            changes = {"report_digests": self._estimate_report_digests()} | changes
        write_record(self / _STATE, state.model_copy(update={"format": FORMAT} | changes))

    def _migrate_files(self) -> None:
        """Migrate the files in idempotent steps, so that an interrupted call can be repeated."""
        if self.is_stage_finished("audit"):
            if (self / PHOTOS).is_file():
                migration.migrate_photo_archive(
                    self / PHOTOS, self.read_audit(), self.read_recipe()
                )
            write_record(self / "audit.json", self.read_audit())
            if self.is_stage_finished("evaluate") and self.is_stage_finished("train"):
                write_record(self / "metrics.json", self.read_evaluation())

    def _estimate_report_digests(self) -> dict[str, str]:
        """Return digests of the report files, for formats 1 and 2, which stored none.

        A file modified over `_REPORT_WRITE_SECONDS` after the report gets "", marking it as edited.
        """
        if not (self / _REPORT).is_file():
            return {}
        deadline = (self / _REPORT).stat().st_mtime + _REPORT_WRITE_SECONDS
        digests = backups.compute_digests(self.path, self._list_report_files())
        return {
            name: digest if (self / name).stat().st_mtime <= deadline else ""
            for name, digest in digests.items()
        }

    def _list_report_files(self) -> list[Path]:
        return sorted(filter(Path.is_file, (self / _REPORT, *(self / PAPER).glob("*"))))

    @contextlib.contextmanager
    def replace_report(self) -> Iterator[None]:
        """Back up any edits to `report.html` and `paper/` before the block regenerates them."""
        self.update_state()
        if edited_files := backups.find_modified_files(self.path, self.state.report_digests):
            backup = self.create_backup()
            log_info(
                "The report is written again. "
                f"Your edits to {format_truncated_list(edited_files)} are in {backup}."
            )
        modified_times = {file: file.stat().st_mtime_ns for file in self._list_report_files()}
        try:
            yield
        finally:
            tracked_files = {self / name for name in self.state.report_digests}
            generated_files = [
                file
                for file in self._list_report_files()
                if file in tracked_files or file.stat().st_mtime_ns != modified_times.get(file)
            ]
            self.update_state(report_digests=backups.compute_digests(self.path, generated_files))

    def mark_stage_finished(self, stage: str, record: StageRecord) -> None:
        stages = self.state.stages | {stage: record}
        self.update_state(stages=stages)
        if self.is_stage_finished("evaluate"):
            seconds = {name: stage_record.seconds for name, stage_record in stages.items()}
            evaluation = self.read_evaluation().model_copy(update={"seconds": seconds})
            write_record(self / "metrics.json", evaluation)

    def save_recipe(self, recipe: Recipe) -> None:
        write_text(self / _RECIPE, dump_recipe(recipe))

    def save_audit(self, audit: Audit) -> None:
        included_rows = [row for row in audit.images if row.split != DROPPED]
        rows = [[row.path, row.label, row.group, row.split] for row in included_rows]
        write_csv(self / "split.csv", ["path", "label", "group", "split"], rows)
        write_record(self / "audit.json", audit)

    def save_training(self, training: Training, held_out: Mapping[Part, HeldOutScores]) -> None:
        arrays = {}
        for part, predictions in held_out.items():
            arrays[f"{part}.paths"] = predictions.paths
            arrays[f"{part}.scores"] = predictions.scores.values
            if predictions.teacher_logits is not None:
                arrays[f"{part}.teacher_logits"] = predictions.teacher_logits
        write_arrays(self / "held_out.npz", arrays)
        write_record(self / "training.json", training)

    def save_masks(
        self, true: Mapping[str, np.ndarray], predicted: Mapping[str, np.ndarray]
    ) -> None:
        arrays: dict[str, Any] = {}
        for kind, masks in (("true", true), ("predicted", predicted)):
            arrays |= {f"{kind}.keys": list(masks), f"{kind}.maps": list(masks.values())}
        with write_atomically(self / _MASKS) as temporary_path:
            np.savez_compressed(temporary_path, **arrays)

    def save_evaluation(self, evaluation: Evaluation, held_out: Mapping[Part, HeldOut]) -> None:
        predictions = select_largest_held_out(held_out)
        write_csv(self / "predictions.csv", *build_predictions_table(predictions, "cv" in held_out))
        write_csv(self / _ANSWERS, *build_answers_table(predictions))
        write_record(self / "metrics.json", evaluation)

    def has_stage_files(self, stage: str) -> bool:
        """Return whether any output file of `stage` exists."""
        names = (*STAGE_FILES[stage], *_OPTIONAL_FILES.get(stage, ()))
        return any((self / name).exists() for name in names)

    def delete_stage_outputs(self, stages: Sequence[str]) -> None:
        """Delete the outputs of `stages`, and the report. Call `create_backup` first."""
        # A stale `paper/` must not be mistaken for the new model's.
        names = [_REPORT, PAPER]
        for stage in stages:
            names += (*STAGE_FILES[stage], *_OPTIONAL_FILES.get(stage, ()))
        remaining_stages = {
            name: record for name, record in self.state.stages.items() if name not in stages
        }
        self.update_state(stages=remaining_stages, report_digests={})
        for name in names:
            with translate_write_errors(self / name):
                remove_path(self / name)

    def create_backup(self) -> Path:
        """Copy the run's current files to `earlier/N`, and return that directory."""
        stage_files = itertools.chain(*STAGE_FILES.values(), *_OPTIONAL_FILES.values())
        names = (_STATE, _RECIPE, _REPORT, _COMPARISON, "lesson.json", PAPER, *stage_files)
        return backups.create_backup(self.path, names)


def find_enclosing_run(model: Path) -> RunDirectory | None:
    """Return the trained run that contains the path `model`, or None.

    `model` may be the run directory, its `model.keras`, `export/` or a file in `export/`.
    """
    path = model.expanduser().absolute()
    if path.is_file() and (path.name == "model.keras" or path.parent.name == "export"):
        path = path.parent
    if path.name == "export" and not (path / _STATE).is_file():
        path = path.parent
    run = RunDirectory(path)
    has_records = all((run / name).is_file() for name in (_STATE, "audit.json", "training.json"))
    return run if has_records else None
