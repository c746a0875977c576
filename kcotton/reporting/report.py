"""Writes `report.html` and `paper/` from the finished stages of a run directory."""

import base64
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from kcotton.annotations.label_maps import draw_outlines
from kcotton.datasets.dataset import Dataset, Photo
from kcotton.datasets.healthy import get_healthy_classes
from kcotton.evaluation.records import Comparison, Evaluation
from kcotton.exporting.records import ExportChecks
from kcotton.image.decoding import decode_image
from kcotton.image.overlay import encode_jpeg_data_url
from kcotton.model_selection.records import Audit, AuditedPhoto
from kcotton.recipe.paths import remove_absolute_paths
from kcotton.reporting.citations import collect_references
from kcotton.reporting.findings import compute_findings
from kcotton.reporting.pages import (
    LARGE_SIDE,
    SMALL_SIDE,
    Artifacts,
    encode_thumbnail,
    read_thumbnail,
    render_template,
)
from kcotton.reporting.text import describe_comparison
from kcotton.storage.run_directory import PAPER, RunDirectory
from kcotton.tasks.scores import ADVICE, REASONS
from kcotton.training.records import MeasuredLeaf, Training
from kcotton.utils.arguments import format_argument
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import write_record, write_text
from kcotton.xai.records import Explanations

_MAX_GROUPS, _MAX_COPIES, _MAX_LEAVES = 3, 6, 3
_COMPARISON_TITLE = "Comparison"


def render_model_card(
    audit: Audit,
    training: Training,
    evaluation: Evaluation,
    checks: ExportChecks,
    size: int,
    sources: list[str],
) -> str:
    values = {"audit": audit, "training": training, "metrics": evaluation, "checks": checks}
    reasons = [(level, reason, ADVICE[level]) for level, reason in REASONS.items()]
    return render_template("model_card.md", size=size, sources=sources, reasons=reasons, **values)[
        0
    ]


def write_run_report(run_directory: RunDirectory, dataset: Dataset) -> None:
    """Write the report and `paper/`, and add the report's verdict to `metrics.json`."""
    photos, audit = {photo.path: photo for photo in dataset.photos}, run_directory.read_audit()
    paths_by_duplicate_id = defaultdict(list)
    for row in audit.images:
        paths_by_duplicate_id[row.copies].append(row.path)
    values: dict[str, Any] = {
        "title": run_directory.path.resolve().name,
        "audit": audit,
        "files_of": {row.path: paths_by_duplicate_id[row.copies] for row in audit.images},
        "copies": _find_largest_groups(list(paths_by_duplicate_id.values()), photos),
        "mask_examples": _draw_mask_examples(audit, photos),
        "metrics": None,
        "training": run_directory.read_training()
        if run_directory.is_stage_finished("train")
        else None,
        "explained": run_directory.read_explanations()
        if run_directory.is_stage_finished("explain")
        else None,
        "exported": run_directory.read_export_checks()
        if run_directory.is_stage_finished("export")
        else None,
        "recipe_text": run_directory.read_display_recipe(),
        "encode_photo": lambda path: encode_thumbnail(photos[path].file),
        "encode_small_photo": lambda path: encode_thumbnail(photos[path].file, SMALL_SIDE),
        "encode_overlay": lambda name: encode_thumbnail(
            run_directory / "explain" / name, SMALL_SIDE
        ),
    }
    if not run_directory.is_stage_finished("evaluate"):
        write_text(run_directory / "report.html", render_template("run.html", **values)[0])
        return
    values |= _read_results(run_directory, audit, photos)
    if values["metrics"] != run_directory.read_evaluation():
        write_record(run_directory / "metrics.json", values["metrics"])
    values["methods"] = render_template("methods.md", **values)[0]
    page, artifacts = render_template("run.html", **values)
    write_text(run_directory / "report.html", page)
    _write_paper_files(run_directory / PAPER, artifacts, values["methods"])


def _read_results(
    run_directory: RunDirectory, audit: Audit, photos: dict[str, Photo]
) -> dict[str, Any]:
    evaluation, recipe = run_directory.read_evaluation(), run_directory.read_recipe()
    held_out, training = (
        run_directory.read_held_out()[evaluation.headline],
        run_directory.read_training(),
    )
    healthy = []
    if evaluation.label_schema.kind == "single_label":
        healthy = get_healthy_classes(evaluation.classes, recipe.not_sure.healthy)
    leaves = training.severity.leaves if training.severity else []
    findings = compute_findings(audit, evaluation, held_out, healthy)
    verdict = findings.create_verdict(audit, training.trained_on)
    return {
        "metrics": evaluation.model_copy(update={"verdict": verdict}),
        "held": held_out,
        "findings": findings,
        "outlines": _draw_extreme_leaves(leaves, run_directory, photos) if leaves else [],
        "recipe": remove_absolute_paths(recipe),
        "software": run_directory.state.stages["train"].software,
        "references": collect_references(recipe, "explain" in run_directory.state.stages),
    }


def _draw_mask_examples(audit: Audit, photos: dict[str, Photo]) -> list[tuple[AuditedPhoto, str]]:
    """Return each example's row of the audit, and its photo with the mask's outlines."""
    rows, examples = {row.path: row for row in audit.images}, []
    for path, encoded in audit.masks.examples.items() if audit.masks else ():
        label_map = np.asarray(decode_image(base64.b64decode(encoded)))
        image = draw_outlines(read_thumbnail(photos[path].file, LARGE_SIDE), label_map, thickness=2)
        examples.append((rows[path], encode_jpeg_data_url(image)))
    return examples


def _draw_extreme_leaves(
    leaves: list[MeasuredLeaf], run_directory: RunDirectory, photos: dict[str, Photo]
) -> list[tuple[str, MeasuredLeaf, str, str]]:
    """Return the best and worst leaves by lesion IoU, each with its true and predicted outlines."""
    sorted_leaves = sorted(
        (leaf for leaf in leaves if leaf.lesion_union),
        key=lambda leaf: leaf.lesion_overlap / leaf.lesion_union,
    )
    count = min(_MAX_LEAVES, len(sorted_leaves) // 2)
    selected_leaves = [("best", leaf) for leaf in sorted_leaves[::-1][:count]]
    selected_leaves += [("worst", leaf) for leaf in sorted_leaves[:count]]
    true_masks, predicted_masks, examples = (
        run_directory.read_masks("true"),
        run_directory.read_masks("predicted"),
        [],
    )
    for caption, leaf in selected_leaves:
        photo = photos[leaf.path]
        image = read_thumbnail(photo.file, LARGE_SIDE)
        true_url = encode_jpeg_data_url(draw_outlines(image, true_masks[photo.origin.digest]))
        examples.append(
            (
                caption,
                leaf,
                true_url,
                encode_jpeg_data_url(draw_outlines(image, predicted_masks[leaf.path])),
            )
        )
    return examples


def _find_largest_groups(
    groups: list[list[str]], photos: dict[str, Photo]
) -> list[tuple[int, list[str]]]:
    """Return the size of each of the largest duplicate groups, and some of its distinct files."""
    sorted_groups = sorted((paths for paths in groups if len(paths) > 1), key=len, reverse=True)
    return [
        (len(paths), list({photos[path].digest: path for path in paths}.values())[:_MAX_COPIES])
        for paths in sorted_groups[:_MAX_GROUPS]
    ]


def _write_paper_files(directory: Path, artifacts: Artifacts, methods: str | None = None) -> None:
    """Write `artifacts` and `methods` to `directory`, preserving its other files."""
    directory.mkdir(exist_ok=True)
    for name, artifact in artifacts.items():
        artifact.save(directory, name)
    if methods:
        write_text(directory / "methods.md", methods)


def write_explanation_report(output_directory: Path, explanations: Explanations) -> None:
    page, artifacts = render_template(
        "explanation.html",
        title="Heatmaps",
        explained=explanations,
        encode_overlay=lambda name: encode_thumbnail(output_directory / name),
    )
    write_text(output_directory / "report.html", page)
    _write_paper_files(output_directory / PAPER, artifacts)


def write_study_report(file: Path, comparison: Comparison, in_study: bool = False) -> None:
    page, artifacts = render_template(
        "study.html",
        title=_COMPARISON_TITLE,
        comparison=comparison,
        sentences=describe_comparison(comparison),
        linked=in_study,
    )
    write_text(file, page)
    if in_study:
        _write_paper_files(file.with_name(PAPER), artifacts)


def check_comparison_file(file: Path) -> None:
    """Raise unless `file` is absent, empty or a previous comparison outside a study."""
    is_run_report = file.name == "report.html" and file.with_name("run.json").exists()
    header = b""
    if file.is_file():
        with file.open("rb") as stream:
            header = stream.read(2000)
    if is_run_report or (header and f"<title>{_COMPARISON_TITLE} - kcotton".encode() not in header):
        raise KcottonError(
            f"{file} is not a comparison, and would be lost. "
            f"Choose another {format_argument('out')}."
        )
