"""Converts what formats 1 and 2 stored to the current format.

Reading changes no file. A run directory is migrated when a command first saves a result in it.
`recipe/migration.py` does the same for recipes.
"""

import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kcotton.datasets.dataset import Dataset
from kcotton.datasets.photo_archive import read_photo_archive, write_photo_archive
from kcotton.evaluation.held_out import HeldOut
from kcotton.evaluation.metrics import compute_metrics
from kcotton.evaluation.records import Evaluation
from kcotton.model_selection.assignments import attach_assignments
from kcotton.model_selection.audit import shorten_skipped_paths
from kcotton.model_selection.records import Audit
from kcotton.model_selection.split import DROPPED
from kcotton.recipe.schema import Evaluate, Recipe, Split
from kcotton.storage.records import RunState
from kcotton.training.records import Part
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_stamp, compute_fingerprint

_FORMAT_1_SPLIT_DEFAULTS = {"by": "group", "folds": 5, "seed": 42, "val": 0.18, "test": 0.1}


def migrate_state(state: RunState) -> RunState:
    """Return the format 1 `state` with every stage key except the audit's reset.

    Format 1 hashed settings and input files into one key, so the file stamp is unrecoverable. Each
    stage is assumed to have read no local weights, masks or external datasets; otherwise the next
    `run` recomputes it. `compute_format_1_audit_key` verifies the audit's key.
    """
    stages = {
        name: record
        if name == "audit"
        else record.model_copy(update={"key": compute_file_stamp([])})
        for name, record in state.stages.items()
    }
    return state.model_copy(update={"stages": stages})


def compute_format_1_audit_key(dataset: Dataset, split: Split) -> str:
    non_default_settings = {
        key: value for key, value in split if value != _FORMAT_1_SPLIT_DEFAULTS.get(key)
    }
    return compute_fingerprint(
        dataset.identity, {"split": non_default_settings} if non_default_settings else {}
    )


def migrate_audit(audit: Audit) -> Audit:
    """Return `audit` with skipped paths shortened and the `side` field set.

    Formats 1 and 2 may store absolute paths, and format 1 has no `side`.
    """
    rows = [
        row if row.side or row.split == DROPPED else row.model_copy(update={"side": row.split})
        for row in audit.images
    ]
    skipped = shorten_skipped_paths(audit.skipped)
    return audit.model_copy(update={"images": rows, "skipped": skipped})


def migrate_photo_archive(file: Path, audit: Audit, recipe: Recipe) -> None:
    """Add groups, splits and class mappings to `photos.zip`; remove metadata and absolute paths."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=file.parent) as directory:
        try:
            with zipfile.ZipFile(file) as archive:
                archive.extractall(directory)
        except zipfile.BadZipFile as error:
            raise KcottonError(f"{file} is damaged: {error}. Move it out of the run.") from None
        dataset = read_photo_archive(Path(directory))
        photos = attach_assignments(dataset.photos, audit, recipe.split)
        mappings = recipe.data.aliases | dataset.class_mappings
        dataset = replace(dataset, photos=photos, class_mappings=mappings)
        write_photo_archive(file, dataset, max(recipe.model.size, recipe.saved_size))


def migrate_evaluation(
    evaluation: Evaluation, held_out: Mapping[Part, HeldOut], settings: Evaluate
) -> Evaluation:
    """Return `evaluation` with per-photo accuracy computed from the `held_out` predictions.

    Existing metrics are unchanged.
    """
    metrics_by_part = {}
    for part, predictions in held_out.items():
        stored_metrics = evaluation.get_metrics(part)
        recomputed_metrics = compute_metrics(
            predictions.scores,
            predictions.labels,
            predictions.copies,
            predictions.units,
            evaluation.classes,
            settings,
        )
        metrics_by_part[str(part)] = stored_metrics.model_copy(
            update={
                "distinct_photos": recomputed_metrics.distinct_photos,
                "photo_accuracy": recomputed_metrics.photo_accuracy,
                "majority_accuracy": recomputed_metrics.majority_accuracy,
                "intervals": recomputed_metrics.intervals | stored_metrics.intervals,
            }
        )
    return evaluation.model_copy(update=metrics_by_part)
