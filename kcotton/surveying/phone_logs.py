"""Applies the phone page's logs: the answers that the officer saw, and their corrections."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.label_schema import SEPARATOR, Annotation
from kcotton.inference.prediction import Prediction, format_label
from kcotton.recipe.catalog import NOT_SURE
from kcotton.surveying.assessment import get_top_class
from kcotton.surveying.grades import match_grade
from kcotton.surveying.records import Leaf
from kcotton.tasks.scores import AMBIGUOUS, REASONS
from kcotton.utils.arguments import format_argument
from kcotton.utils.plurals import format_count

# A log that names no model is attributed to a model that reproduces this share of its answers.
_MIN_AGREEMENT = 0.8


def apply_phone_logs(
    leaves: Sequence[Leaf], model_ids: Collection[str], rescore: bool
) -> tuple[list[Leaf], list[str]]:
    """Return the leaves, the latest log's first, and notes on what was decided.

    The phone stores a smaller JPEG than it scored, so scoring that again changes a few answers.
    The logged answers are therefore kept if the same model made them.

    Args:
        leaves: All of a survey's leaves. Those that are not from a log are unchanged.
        model_ids: The values of a log's `model` column that denote the survey's model.
        rescore: Whether to ignore the logged answers even so.
    """
    logs, other_leaves = defaultdict(list), []
    for leaf in leaves:
        if "answer" in leaf.photo.other_columns:
            logs[PurePosixPath(leaf.photo.path).parent.parent].append(leaf)
        else:
            other_leaves.append(leaf)
    if not logs:
        return other_leaves, []

    log_paths = sorted(
        logs, key=lambda log_path: (_get_recency(logs[log_path]), log_path.stem), reverse=True
    )
    logged_leaves = _merge_logs([logs[log_path] for log_path in log_paths])
    notes = []
    if superseded_count := sum(map(len, logs.values())) - len(logged_leaves):
        notes.append(
            f"A later log replaced {format_count(superseded_count, 'row')} of the phone logs. "
            f"The latest log is {log_paths[0]}."
        )
    trusted_ids = (
        set() if rescore else {*model_ids, *([""] if _is_reproduced(logged_leaves) else [])}
    )
    reused_count = 0
    for index, leaf in enumerate(logged_leaves):
        if _get_cell(leaf, "model") in trusted_ids and (prediction := _read_prediction(leaf)):
            logged_leaves[index] = replace(leaf, prediction=prediction)
            reused_count += 1
    if reused_count:
        notes.append(
            f"Kept this model's answer on the phone for {format_count(reused_count, 'photo')}. "
            f"To score them again, add {format_argument('rescore', True)}."
        )
    if rescored_count := len(logged_leaves) - reused_count:
        cause = "" if rescore else ", since the phone's answers are from another model"
        subject = format_count(rescored_count, "logged photo was", "logged photos were")
        notes.append(f"{subject} scored again{cause}.")
    return logged_leaves + other_leaves, notes


def _get_cell(leaf: Leaf, heading: str) -> str:
    return leaf.photo.other_columns.get(heading, "")


def _get_recency(log: Sequence[Leaf]) -> tuple[str, int]:
    """Return the last ISO 8601 timestamp and, to break ties, the number of corrections."""
    timestamp = max(_get_cell(leaf, heading) for leaf in log for heading in ("time", "saved"))
    return timestamp, sum(
        bool(_get_cell(leaf, heading)) for leaf in log for heading in ("label", "grade")
    )


def _merge_logs(logs: Sequence[Sequence[Leaf]]) -> list[Leaf]:
    """Merge `logs`, taking each plant's rows from the first log that contains it.

    Successive downloads repeat earlier plants.
    """
    merged_leaves: list[Leaf] = []
    seen_keys: set[tuple[str | None, str]] = set()
    corrections: dict[str, str] = {}
    grades: dict[str, str] = {}
    for log in logs:
        keys = [(leaf.photo.design.plant, leaf.photo.digest) for leaf in log]
        repeated_plants = {key[0] for key in keys if key in seen_keys} - {None}
        merged_leaves += [leaf for leaf in log if leaf.photo.design.plant not in repeated_plants]
        seen_keys.update(keys)
        for leaf in log:
            if label := _get_cell(leaf, "label"):
                corrections.setdefault(leaf.photo.digest, _match_label(leaf, label) or label)
            if grade := match_grade(leaf.prediction.schema, _get_cell(leaf, "grade")):
                grades.setdefault(leaf.photo.digest, grade)
    return [
        replace(
            leaf,
            correction=corrections.get(leaf.photo.digest),
            grade_correction=grades.get(leaf.photo.digest),
        )
        for leaf in merged_leaves
    ]


def _match_label(leaf: Leaf, text: str) -> str | None:
    """Return the `Prediction.label` that `text` spells, or None if the model lacks a class."""
    schema = leaf.prediction.schema
    classes = {normalize_name(name): name for name in leaf.prediction.probabilities}
    if schema.kind != "multi_label":
        return classes.get(normalize_name(text))
    keys = set(map(normalize_name, text.split(SEPARATOR.strip())))
    keys.discard(normalize_name(schema.healthy_name))
    if not keys <= classes.keys():
        return None
    return format_label(schema, Annotation(tuple(classes[key] for key in keys)))


def _is_reproduced(leaves: Sequence[Leaf]) -> bool:
    """Return whether the predictions match the logged answers of `leaves` with no model ID."""
    agreements = []
    for leaf in leaves:
        answer = _get_cell(leaf, "answer")
        if not _get_cell(leaf, "model") and answer not in ("", NOT_SURE):
            prediction, schema = leaf.prediction, leaf.prediction.schema
            label = answer if schema.kind == "grade_only" else _match_label(leaf, answer)
            if not label:
                return False
            if schema.kind == "single_label":
                agreements.append(label == get_top_class(prediction, ()))
            else:
                agreements.append(label == format_label(schema, prediction.top_annotation))
    return sum(agreements) >= _MIN_AGREEMENT * len(agreements)


def _read_prediction(leaf: Leaf) -> Prediction | None:
    """Return the prediction with the logged answer and severity, or None if there is no answer."""
    prediction, answer = leaf.prediction, _get_cell(leaf, "answer")
    schema = prediction.schema
    grade = match_grade(schema, _get_cell(leaf, "answer_grade"))
    if answer == NOT_SURE:
        # The logs of kcotton 0.3.0 have no `reason` column.
        reason = _get_cell(leaf, "reason")
        if reason not in REASONS.values():
            reason = prediction.reason or REASONS[AMBIGUOUS]
        prediction = replace(
            prediction, label=None, reason=reason, grade_name=None, expected_grade=None
        )
    elif schema.kind == "grade_only" and grade is not None:
        prediction = prediction.with_annotation(Annotation(grade=grade))
    elif label := _match_label(leaf, answer):
        labels = schema.parse_annotation(label).labels
        grade = grade or prediction.top_annotation.grade
        prediction = prediction.with_annotation(Annotation(labels, grade))
    else:
        return None
    try:
        severity = float(_get_cell(leaf, "severity"))
    except ValueError:
        return prediction
    if not 0 <= severity <= 1:
        return prediction
    return replace(prediction, severity=severity, severity_reason=None)
