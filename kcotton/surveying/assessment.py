"""Decides in which class a plant counts, including when the model declines it.

Models decline healthy leaves more often than diseased ones, so excluding declined plants would
inflate incidence. The plant rule is therefore applied again, with each declined leaf as its most
probable class, unless that is a disease with a probability of at most 0.5. A photo of another
subject or from too far never counts.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from kcotton.datasets.label_schema import Annotation
from kcotton.inference.plant import NO_EVIDENCE_REASONS, combine_predictions
from kcotton.inference.prediction import (
    REJECTED_BY_OFFICER,
    Prediction,
    format_label,
    list_healthy_labels,
)
from kcotton.surveying.grades import get_leaf_score
from kcotton.surveying.records import Assessment
from kcotton.tasks.scores import MAYBE_DAMAGED, REASONS, UNFAMILIAR

OUT_OF_DISTRIBUTION = REASONS[UNFAMILIAR]
_MIN_DISEASE_PROBABILITY = 0.5


def assess_plant(predictions: Sequence[Prediction], healthy: Sequence[str]) -> Assessment:
    """Return a plant's answer, counted class, suspected disease, severity and disease index.

    `predictions` has one entry per distinct photo. `healthy` lists the healthy classes.
    """
    schema = predictions[0].schema
    healthy_labels = list_healthy_labels(schema, healthy)
    answer = combine_predictions(predictions, healthy).label
    imputed_predictions, suspected_labels, severities, scores = [], [], [], []
    for prediction in predictions:
        label, is_probable = _get_likeliest_label(prediction, healthy)
        has_evidence = prediction.reason not in NO_EVIDENCE_REASONS
        grade = prediction.grade_name or prediction.top_annotation.grade
        if prediction.reason == REJECTED_BY_OFFICER:
            imputed_predictions.append(prediction)
            has_evidence = False
        elif not (has_evidence and is_probable) and label not in healthy_labels:
            suspected_labels.append(label)
        elif has_evidence:
            imputed_predictions.append(replace(prediction, label=label, grade_name=grade))
        if grade is not None and (has_evidence or prediction.grade_name):
            scores.append(get_leaf_score(schema, grade, label in healthy_labels) or 0.0)
        if prediction.severity is not None:
            severities.append(prediction.severity)
        elif prediction.severity_reason == OUT_OF_DISTRIBUTION and label in healthy_labels:
            # Out-of-distribution leaves have no severity; omitting them would inflate the mean.
            severities.append(0.0)

    counted_as = answer or combine_predictions(imputed_predictions, healthy).label
    if not counted_as and not healthy:
        # Without a healthy class the plant rule needs a majority. Fall back to the plurality.
        classes = list(predictions[0].probabilities)
        counted_as = combine_predictions(imputed_predictions, classes).label
    suspected = None
    if schema.kind == "multi_label":
        # Any declined leaf may have a disease that the plant's other leaves lack.
        texts = [*suspected_labels, *(leaf.label or "" for leaf in imputed_predictions)]
        diseases = set(schema.list_classes(texts)) - set(schema.list_classes([counted_as or ""]))
        suspected = format_label(schema, Annotation(tuple(diseases))) if diseases else None
    elif suspected_labels and counted_as in (None, *healthy_labels):
        suspected = suspected_labels[-1]
    may_be_damaged = (
        not answer
        and counted_as in healthy_labels
        and any(prediction.reason == REASONS[MAYBE_DAMAGED] for prediction in predictions)
    )
    severity = fmean(severities) if severities else None
    disease_index = fmean(scores) if scores else None
    return Assessment(answer, counted_as, suspected, severity, may_be_damaged, disease_index)


def _get_likeliest_label(prediction: Prediction, healthy: Sequence[str]) -> tuple[str, bool]:
    """Return the label of `prediction` ignoring abstention, and whether it is probable."""
    if prediction.label:
        return prediction.label, True
    if prediction.schema.kind != "single_label":
        return format_label(prediction.schema, prediction.top_annotation), True
    label = get_top_class(prediction, healthy)
    return label, prediction.probabilities[label] > _MIN_DISEASE_PROBABILITY


def get_top_class(prediction: Prediction, healthy: Sequence[str]) -> str:
    """Return the most probable class, breaking ties in favor of the `healthy` classes."""
    probabilities = prediction.probabilities
    return max(probabilities, key=lambda name: (probabilities[name], name in healthy))
