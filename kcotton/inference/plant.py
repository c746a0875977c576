"""Combines the predictions for several photos of one plant. web/static/plant.js mirrors it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.inference.prediction import (
    REJECTED_BY_OFFICER,
    UNDECIDED,
    Prediction,
    list_healthy_labels,
)
from kcotton.tasks.ordinal import get_grade_values, has_healthy_grade
from kcotton.tasks.scores import AMBIGUOUS, REASONS, TOO_FAR, UNFAMILIAR

NO_EVIDENCE_REASONS = (REASONS[UNFAMILIAR], REASONS[TOO_FAR])
# A declined leaf offsets one healthy leaf, or two if the classifier itself suspects a disease.
_WEIGHTS: dict[str | None, int] = {REASONS[AMBIGUOUS]: 2}
_COMBINED = "combined"


def combine_predictions(predictions: Iterable[Prediction], healthy: Sequence[str]) -> Prediction:
    """Return one diagnosis for several photos of one plant.

    Photos with one of `NO_EVIDENCE_REASONS` are ignored. One confidently diseased leaf makes the
    plant diseased. Otherwise it is healthy if its healthy leaves outweigh its declined ones. If
    a single-label model's `healthy` is empty, a class needs more than half of the leaves. With
    several labels, the plant has each label that one of its leaves has. Its grade and its severity
    are the means of the leaves that have one.
    """
    predictions = list(predictions)
    schema = predictions[0].schema if predictions else LabelSchema()
    readable = [prediction for prediction in predictions if prediction.is_readable]
    if not readable:
        return Prediction(_COMBINED, None, {}, "no photo can be read", schema=schema)
    leaves = [leaf for leaf in readable if leaf.reason not in NO_EVIDENCE_REASONS]
    labels = _select_labels(leaves, schema, healthy)
    graded = [leaf for leaf in leaves if leaf.label and leaf.grade_name is not None]
    plant = Prediction(
        _COMBINED,
        None,
        _average_probabilities(leaves or readable, labels, schema),
        _select_reason(leaves or readable[-1:]),
        grade_probabilities={
            name: fmean(leaf.grade_probabilities.get(name, 0) for leaf in graded or readable)
            for name in schema.grades
        },
        schema=schema,
        healthy=healthy,
    )
    if labels is not None:
        plant = plant.with_annotation(Annotation(labels, _select_grade(graded, schema)))
        if values := [leaf.expected_grade for leaf in graded if leaf.expected_grade is not None]:
            plant = replace(plant, expected_grade=fmean(values))
    if severities := [leaf.severity for leaf in readable if leaf.severity is not None]:
        return replace(plant, severity=fmean(severities))
    return replace(plant, severity_reason=readable[0].severity_reason)


def _select_labels(
    leaves: Sequence[Prediction], schema: LabelSchema, healthy: Sequence[str]
) -> tuple[str, ...] | None:
    """Return the labels of the plant's `Annotation`, or None if it is undecided."""
    answers = [leaf.label for leaf in leaves if leaf.label]
    if not answers:
        return None
    healthy_labels = list_healthy_labels(schema, healthy)
    if set(answers) <= set(healthy_labels) and not _is_healthy(leaves):
        return None
    if schema.kind != "single_label":
        return tuple(schema.list_classes(answers))
    evidence = dict.fromkeys(answers, 0.0)
    for leaf in leaves:
        if leaf.label:
            evidence[leaf.label] += leaf.probabilities[leaf.label]
    label = max(evidence, key=lambda name: (name not in healthy, evidence[name]))
    return (label,) if healthy or 2 * answers.count(label) > len(leaves) else None


def _is_healthy(leaves: Sequence[Prediction]) -> bool:
    """Return whether the answered `leaves`, which are all healthy, outweigh the declined ones."""
    reasons = [leaf.reason for leaf in leaves if not leaf.label]
    declined_weight = sum(_WEIGHTS.get(reason, 1) for reason in reasons)
    return len(leaves) - len(reasons) > declined_weight and REJECTED_BY_OFFICER not in reasons


def _select_grade(graded: Sequence[Prediction], schema: LabelSchema) -> str | None:
    """Return the grade nearest to the mean grade of the leaves `graded`, the higher in a tie.

    It is the healthy grade only if every leaf's is, since one diseased leaf makes a diseased plant.
    """
    if not graded:
        return None
    values = dict(zip(schema.grades, get_grade_values(schema).tolist(), strict=True))
    mean = fmean(values[str(leaf.grade_name)] for leaf in graded)
    if has_healthy_grade(schema) and any(leaf.grade_name != schema.grades[0] for leaf in graded):
        del values[schema.grades[0]]
    return min(reversed(values), key=lambda name: abs(values[name] - mean))


def _average_probabilities(
    leaves: Sequence[Prediction], labels: tuple[str, ...] | None, schema: LabelSchema
) -> dict[str, float]:
    """Return each class's mean probability over the `leaves` that support the plant's `labels`."""
    probabilities = {}
    for name in leaves[0].probabilities:
        required = {name} & set(labels or ()) if schema.kind == "multi_label" else set(labels or ())
        supporting = [
            leaf for leaf in leaves if required <= set((leaf.annotation or Annotation()).labels)
        ]
        probabilities[name] = fmean(leaf.probabilities[name] for leaf in supporting)
    return probabilities


def _select_reason(leaves: Sequence[Prediction]) -> str:
    reasons = {leaf.reason for leaf in leaves}
    if REJECTED_BY_OFFICER in reasons:
        return REJECTED_BY_OFFICER
    return (reasons.pop() if len(reasons) == 1 else None) or UNDECIDED
