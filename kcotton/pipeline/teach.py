"""Implements the `teach` command."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kcotton.active_learning.class_mapping import (
    check_mapping_keys,
    check_schema,
    list_dataset_labels,
    map_dataset_labels,
    resolve_schema_labels,
    select_reader_aliases,
)
from kcotton.active_learning.label_table import has_only_renames
from kcotton.active_learning.merge import MergeResult, merge_datasets
from kcotton.datasets import kaggle
from kcotton.datasets.class_mappings import merge_class_mappings
from kcotton.datasets.dataset import Dataset, normalize_name
from kcotton.datasets.groups import link_groups
from kcotton.datasets.healthy import get_healthy_classes, is_healthy_name
from kcotton.datasets.review_history import (
    read_class_renames,
    rename_annotation,
    rename_labels,
    select_renames,
)
from kcotton.datasets.sources import list_unlabeled_photos, open_dataset
from kcotton.datasets.summary import describe_dataset
from kcotton.evaluation.evaluate import select_largest_held_out
from kcotton.evaluation.gain import Baseline, get_answers_by_path
from kcotton.image.decoding import Preprocessor
from kcotton.model_selection.audit import PreviousSplit
from kcotton.model_selection.near_duplicates import extend_near_duplicates
from kcotton.model_selection.records import Audit
from kcotton.pipeline.context import RunContext, check_output_directory, scan_dataset
from kcotton.pipeline.lesson import Lesson, check_overwrite, write_lesson
from kcotton.pipeline.run import run_stages
from kcotton.recipe.catalog import STAGES
from kcotton.recipe.ignored_keys import check_no_ignored_keys
from kcotton.recipe.loader import Settings, apply_settings
from kcotton.recipe.paths import resolve_recipe_paths
from kcotton.recipe.schema import Data, Recipe
from kcotton.reporting import text
from kcotton.storage.run_directory import PHOTOS, RunDirectory
from kcotton.utils.arguments import format_argument
from kcotton.utils.environment import Environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_digest
from kcotton.utils.progress import log_info
from kcotton.utils.report import Report

if TYPE_CHECKING:
    from kcotton.models.classifier import Classifier


def teach(
    run: Path,
    out: Path,
    sources: list[str],
    mapping: Mapping[str, str],
    decline: list[str],
    originals: list[str],
    settings: Settings,
    until: str,
    environment: Environment,
) -> Report:
    """Retrain the recipe of `run` on its photos plus those in `sources`, writing to `out`."""
    parent, output = RunDirectory.open(run, needs="train"), RunDirectory(out)
    if out.resolve().is_relative_to(run.resolve()) or run.resolve().is_relative_to(out.resolve()):
        raise KcottonError(
            f"Teaching leaves {run} as it is. Choose an {format_argument('out')} apart from it."
        )
    input_settings = {key: value for key, value in settings.items() if _is_input_setting(key)}
    overrides = {key: value for key, value in settings.items() if key not in input_settings}
    inputs = resolve_recipe_paths(
        apply_settings(Recipe(), {**input_settings, "data.sources": sources})
    )
    mapping, decline = {**inputs.data.aliases, **mapping}, [*decline, *inputs.not_sure.decline]
    if not sources and not decline:
        raise KcottonError(
            f"Give the new photos with {format_argument('data')}, "
            f"or photos to decline with {format_argument('decline')}."
        )
    output.check_usable()
    check_output_directory(inputs, out)

    parent_context = RunContext.from_stored_run(
        parent.read_recipe(), parent, environment, originals
    )
    new_names = _read_renamed_classes(inputs.data.sources, parent_context.dataset, mapping)
    renames = {normalize_name(name): new_name for name, new_name in new_names.items()}
    mapping = {**new_names, **mapping}
    new_dataset, labels = _open_new_photos(inputs.data, decline, parent_context, mapping, renames)
    (parent_context.dataset.photos, new_dataset.photos), group_notes = link_groups(
        [parent_context.dataset.photos, new_dataset.photos], inputs.data.group_scope
    )
    audit = parent.read_audit()
    duplicate_ids = _find_declined_duplicates(parent_context, audit, new_dataset)
    merged = merge_datasets(
        parent_context.dataset, audit, new_dataset, duplicate_ids, mapping, renames
    )
    # A `mapping` key that is absent from the data is valid only for a removed class.
    check_mapping_keys(
        mapping, labels | set(parent_context.dataset.classes) - set(merged.dataset.classes)
    )
    lesson = Lesson(
        parent_model=compute_file_digest(parent / "model.keras"), changes=merged.changes
    )
    check_overwrite(output, parent, lesson)
    for note in (*group_notes, *merged.notes):
        log_info(note)

    overrides |= {"data.masks": inputs.data.masks, "data.mask_classes": inputs.data.mask_classes}
    recipe = _rename_healthy_classes(parent_context.recipe, parent_context.dataset, renames)
    recipe = _build_taught_recipe(recipe, overrides, output, merged.dataset)
    check_no_ignored_keys([recipe], overrides, is_stored=True)
    classifier = parent.load_classifier()
    context = replace(
        parent_context,
        recipe=recipe,
        directory=output,
        dataset=merged.dataset,
        previous_split=PreviousSplit(audit, parent_context.recipe.split, keeps_groups=True),
        parent_masks=parent.read_masks("true"),
        class_mappings=merge_class_mappings(parent_context.class_mappings, mapping),
        baseline=_compute_baseline(classifier, parent_context, merged, renames),
        loaded_branches=classifier.branches
        if _can_reuse_branches(parent_context.recipe, recipe)
        else [],
    )
    # Resuming needs `lesson.json`. In a trained run, it is overwritten only after retraining.
    if not output.is_stage_finished("train"):
        with output.acquire_lock():
            write_lesson(output, lesson)
    run_stages(context, until)
    write_lesson(output, lesson)
    evaluation = output.read_evaluation()
    lines = [
        *merged.notes,
        text.format_teaching_summary(evaluation),
        f"Report: {out / 'report.html'}",
        text.format_verdict(evaluation),
    ]
    return Report.from_record(evaluation, "\n".join(lines), out)


def _is_input_setting(key: str) -> bool:
    """Return whether the recipe key `key` configures the input data instead of training."""
    return f"{key}.".startswith(("data.", "not_sure.decline."))


def _read_renamed_classes(
    sources: list[str], dataset: Dataset, mapping: Mapping[str, str]
) -> dict[str, str]:
    """Return the new name of each class of `dataset` that a review renamed, and `mapping` lacks."""
    mapped_keys = set(map(normalize_name, mapping))
    classes = [name for name in dataset.classes if normalize_name(name) not in mapped_keys]
    new_names = select_renames(read_class_renames(sources), classes)
    for name, new_name in new_names.items():
        log_info(
            f"The review renamed the class {name!r} to {new_name!r}, also in the run's photos."
        )
    return new_names


def _rename_healthy_classes(recipe: Recipe, dataset: Dataset, renames: Mapping[str, str]) -> Recipe:
    """Return `recipe`, with `not_sure.healthy` set if `renames` changes a healthy class."""
    if not renames or dataset.schema.kind != "single_label":
        return recipe
    healthy = get_healthy_classes(dataset.classes, recipe.not_sure.healthy)
    if not select_renames(renames, healthy):
        return recipe
    # A healthy class that is merged into a disease does not make that disease healthy.
    diseases = set(dataset.classes) - set(healthy)
    diseases = set(rename_labels(sorted(diseases), dataset.schema, renames))
    names = rename_labels(healthy, dataset.schema, renames)
    new_healthy = [name for name in names if name not in diseases or is_healthy_name(name)]
    return apply_settings(recipe, {"not_sure.healthy": new_healthy})


def _open_new_photos(
    data: Data,
    decline: list[str],
    parent_context: RunContext,
    mapping: Mapping[str, str],
    renames: Mapping[str, str],
) -> tuple[Dataset, set[str]]:
    """Return the scanned photos, labelled with the model's classes, and the labels as written."""
    schema, classes = parent_context.dataset.schema, parent_context.dataset.classes
    dataset = Dataset([], schema=schema)
    if renames:
        sources = [source for source in data.sources if not has_only_renames(Path(source))]
        if not sources and not decline:
            return dataset, set()
        data = data.model_copy(update={"sources": sources})
    aliases = select_reader_aliases(mapping, schema, classes) if data.sources else {}
    if data.sources:
        stored_aliases = select_reader_aliases(parent_context.class_mappings, schema, classes)
        dataset = open_dataset(
            data.model_copy(update={"aliases": aliases}),
            parent_context.images.cache,
            schema=schema,
            run_settings=parent_context.recipe.data.model_copy(update={"aliases": stored_aliases}),
            healthy=parent_context.recipe.not_sure.healthy,
        )
        check_schema(dataset.schema, schema)
    labels = set(list_dataset_labels(dataset))
    check_mapping_keys(mapping, {*labels, *aliases, *classes})
    classes = list(rename_labels(classes, schema, renames))
    class_by_label = resolve_schema_labels(
        labels, schema, classes, mapping, parent_context.class_mappings
    )
    dataset = map_dataset_labels(dataset, class_by_label)
    if data.sources:
        healthy = parent_context.recipe.not_sure.healthy
        if schema.kind == "single_label":
            healthy = get_healthy_classes(sorted({*classes, *dataset.classes}), healthy)
        log_info(describe_dataset(dataset, healthy))
    for label, name in class_by_label.items():
        if normalize_name(label) != normalize_name(name):
            origin = (
                format_argument("mapping")
                if normalize_name(label) in map(normalize_name, mapping)
                else "the run's mapping"
            )
            log_info(f"  {label!r} is read as the class {name!r}, from {origin}.")
    if new_classes := sorted(set(list_dataset_labels(dataset)) - set(classes)):
        log_info(f"  New to the model: {', '.join(new_classes)}.")
    dataset.declined += list_unlabeled_photos(decline)
    return scan_dataset(
        dataset, parent_context.images, [Preprocessor(parent_context.recipe.model.size)]
    ), labels | aliases.keys()


def _find_declined_duplicates(
    parent_context: RunContext, audit: Audit, new_dataset: Dataset
) -> dict[str, int]:
    """Return duplicate ids by digest, for photos that may change to or from declined."""
    if not new_dataset.declined and not (parent_context.dataset.declined and new_dataset.photos):
        return {}
    old_photos = parent_context.dataset.photos if new_dataset.declined else []
    # `extend_near_duplicates` recognises audited photos by path, which a new photo may share.
    unaudited_photos = [
        replace(photo, path="")
        for photo in (*parent_context.dataset.declined, *new_dataset.photos, *new_dataset.declined)
    ]
    photos = [*old_photos, *unaudited_photos]
    audited = {row.path: (row.copies, row.copies) for row in audit.images} if old_photos else {}
    ids, _ = extend_near_duplicates(photos, audited, parent_context.images)
    return dict(zip((photo.origin.digest for photo in photos), ids.tolist(), strict=True))


def _build_taught_recipe(
    recipe: Recipe, settings: Settings, output: RunDirectory, dataset: Dataset
) -> Recipe:
    """Return `recipe` with `settings` applied, and `output`'s `photos.zip` as its data source."""
    # The paths in evaluate.outside and explain.masks may exist only on the host of the parent run.
    outside = {
        name: entry
        for name, entry in recipe.evaluate.outside.items()
        if kaggle.parse_source(entry.source) or Path(entry.source).exists()
    }
    # Later lessons and evaluations may have the columns of the first training table.
    column_keys = {"label_column", "label_separator", "grade_column"}
    columns = {} if dataset.schema.is_plain else recipe.data.model_dump(include=column_keys)
    sections = {
        "data": Data(sources=[str((output / PHOTOS).absolute())], **columns),
        "evaluate": recipe.evaluate.model_copy(update={"outside": outside}),
    }
    changes: dict[str, object] = {"stages": list(STAGES), "not_sure.decline": []}
    changes["severity.measure"] = recipe.measures_severity
    if (healthy := recipe.not_sure.healthy) and dataset.schema.kind == "single_label":
        class_keys = set(map(normalize_name, dataset.classes))
        changes["not_sure.healthy"] = [
            name for name in healthy if normalize_name(name) in class_keys
        ]
    if recipe.model.enhance and not recipe.distil.student:
        changes["stages"] = [stage for stage in STAGES if stage != "export"]
    if recipe.export.wording and not Path(recipe.export.wording).exists():
        changes["export.wording"] = None
    if recipe.explain.masks != "synthetic":
        changes["explain.masks"] = None
    return apply_settings(recipe.model_copy(update=sections), {**changes, **settings})


def _can_reuse_branches(parent_recipe: Recipe, new_recipe: Recipe) -> bool:
    """Return whether both recipes use the same frozen, pretrained branches."""
    # Fine-tuning starts from branches whose maps are not blended.
    is_frozen = not (
        parent_recipe.finetune.blocks or new_recipe.finetune.blocks or parent_recipe.distil.student
    )
    return is_frozen and new_recipe.model == parent_recipe.model


def _compute_baseline(
    classifier: "Classifier",
    parent_context: RunContext,
    merged: MergeResult,
    renames: Mapping[str, str],
) -> Baseline:
    from kcotton.inference.cached_model import compute_scores_and_embeddings

    held_out, classes = (
        select_largest_held_out(parent_context.directory.read_held_out()),
        classifier.classes,
    )
    new_photo_answers = {}
    if merged.added:
        scores, _ = compute_scores_and_embeddings(classifier, merged.added, parent_context.images)
        new_photo_answers = get_answers_by_path(
            [photo.path for photo in merged.added], scores, classes
        )
    held_out_answers = get_answers_by_path(held_out.paths.tolist(), held_out.scores, classes)
    schema = merged.dataset.schema
    held_out_answers, new_photo_answers = (
        {
            path: answer._replace(text=rename_annotation(answer.text, schema, renames))
            for path, answer in answers.items()
        }
        for answers in (held_out_answers, new_photo_answers)
    )
    return Baseline(classes, held_out_answers, new_photo_answers, merged.corrected_count)
