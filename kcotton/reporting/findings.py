"""Grades a run's model from its held-out metrics, and recommends next steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from kcotton.evaluation.held_out import HeldOut
from kcotton.evaluation.metrics import (
    compute_masked_mean,
    compute_photo_class_metrics,
    sum_weights_by_reason,
)
from kcotton.evaluation.outputs import Output
from kcotton.evaluation.records import (
    Evaluation,
    GradeMetrics,
    Metrics,
    OutsideMetrics,
    PhotoClassMetrics,
    SeverityMetrics,
    Verdict,
)
from kcotton.model_selection.records import Audit
from kcotton.model_selection.split_table import compute_inverse_frequency_weights
from kcotton.tasks.ordinal import has_healthy_grade
from kcotton.tasks.scores import ADVICE, REASONS
from kcotton.utils.plurals import format_count
from kcotton.utils.terminal import format_number, format_percent, format_truncated_list

type Grade = Literal["good", "care", "poor"]
type _Verdict = tuple[Grade, list[str]]
# These thresholds are heuristics, which docs/reports.md documents.
_POOR_ACCURACY, _GOOD_ACCURACY, _GOOD_RECALL = 0.7, 0.85, 0.75
_POOR_F1, _GOOD_F1, _GOOD_PRECISION = 0.6, 0.75, 0.6
_POOR_KAPPA, _GOOD_KAPPA, _GOOD_GRADE_RECALL = 0.4, 0.7, 0.5
_POOR_WITHIN_ONE, _GOOD_WITHIN_ONE, _GOOD_MEAN_ERROR = 0.8, 0.9, 0.5
_POOR_CONCORDANCE, _GOOD_CONCORDANCE = 0.7, 0.85
_MAX_FALSE_HEALTHY_RATE = 0.05
_MIN_CLASS_PHOTOS = 30
_HEADLINES = {
    "good": "Fit to use on photos like these",
    "care": "Use with care",
    "poor": "Not fit to use",
}


class ClassFinding(PhotoClassMetrics):
    number: int
    name: str


class Confusion(NamedTuple):
    label: str
    taken_for: str
    photos: float
    share: float


class Abstention(NamedTuple):
    """The distinct photos that are declined for one reason."""

    reason: str
    advice: str
    photos: float
    healthy_photos: float
    """Those of `photos` whose label is a healthy class."""
    share: float
    """`photos` over all distinct photos."""


class FalseHealthyRates(NamedTuple):
    """The fractions of the diseased photos whose top class is healthy."""

    diseased: int
    answered: float
    """Those whose answer is a healthy class."""
    declined: float
    """Those that are most like a healthy class, but get "not sure"."""


@dataclass(frozen=True)
class Findings:
    """Each distinct photo has a weight of 1, which is divided among its duplicates."""

    grade: Grade
    reasons: list[str]
    classes: list[ClassFinding]
    matrix: np.ndarray | None
    """The confusion matrix of the classes, if each photo has exactly one."""
    confusions: list[Confusion]
    called_healthy: FalseHealthyRates | None
    coverage: float
    abstentions: list[Abstention]
    accuracy_when_sure: float | None
    next_steps: list[str]

    @property
    def headline(self) -> str:
        return _HEADLINES[self.grade]

    def create_verdict(self, audit: Audit, trained_on: Sequence[str]) -> Verdict:
        """Return the record for `metrics.json`. `trained_on` names the saved model's splits."""
        diseased, answered, declined = self.called_healthy or (None, None, None)
        return Verdict(
            rating=self.grade,
            headline=self.headline,
            reasons=self.reasons,
            next_steps=self.next_steps,
            diseased_photos=diseased,
            called_healthy=answered,
            declined_as_healthy=declined,
            split_groups=count_split_groups(audit),
            training_files=sum(row.split in trained_on for row in audit.images),
        )


def count_split_groups(audit: Audit) -> int:
    return len({row.unit for row in audit.images})


def compute_findings(
    audit: Audit, evaluation: Evaluation, held_out: HeldOut, healthy: Sequence[str]
) -> Findings:
    """Summarize `held_out`. `healthy` lists the healthy classes of single-label data."""
    weights, is_answered = compute_inverse_frequency_weights(held_out.copies), held_out.scores.sure
    output = held_out.outputs.primary
    matrix = None
    if output.schema.kind == "single_label":
        matrix = np.zeros((len(output.names), len(output.names)))
        np.add.at(matrix, (output.true_indices, output.predicted_indices), weights)
    classes = [
        _summarize_class(held_out, index)
        for index in np.flatnonzero(output.true_mask.any(axis=0)).tolist()
    ]
    is_healthy_column = _find_healthy_columns(output, healthy)
    is_healthy = ~output.true_mask[:, ~is_healthy_column].any(axis=1)
    called_healthy = None
    if (output.is_multi_label or is_healthy_column.any()) and not is_healthy.all():
        is_predicted_healthy = ~output.predicted_mask[:, ~is_healthy_column].any(axis=1)
        called_healthy = _compute_false_healthy_rates(
            is_predicted_healthy, is_answered, weights * ~is_healthy
        )
    grade, reasons = _grade_model(evaluation, classes, called_healthy)
    return Findings(
        grade=grade,
        reasons=reasons,
        classes=classes,
        matrix=matrix,
        confusions=_count_confusions(output, weights),
        called_healthy=called_healthy,
        coverage=np.average(is_answered, weights=weights),
        abstentions=_count_abstentions(held_out, is_healthy),
        accuracy_when_sure=compute_masked_mean(held_out.correct, is_answered, weights),
        next_steps=_recommend_next_steps(audit, evaluation, classes, grade),
    )


def _find_healthy_columns(output: Output, healthy: Sequence[str]) -> np.ndarray:
    """Return a mask of the `output.names` that do not denote a disease."""
    if output.schema.kind == "single_label":
        return np.isin(output.names, healthy)
    is_healthy = np.zeros(len(output.names), bool)
    if output.schema.kind == "grade_only":
        is_healthy[0] = has_healthy_grade(output.schema)
    return is_healthy


def _count_confusions(output: Output, weights: np.ndarray) -> list[Confusion]:
    """Return each pair of a true and a different predicted text, most frequent first."""
    totals: defaultdict[str, float] = defaultdict(float)
    counts: defaultdict[tuple[str, str], float] = defaultdict(float)
    texts = output.true_texts.tolist(), output.predicted_texts.tolist()
    for true_text, predicted_text, weight in zip(*texts, weights.tolist(), strict=True):
        totals[true_text] += weight
        counts[true_text, predicted_text] += weight
    confusions = [
        Confusion(true_text, predicted_text, count, count / totals[true_text])
        for (true_text, predicted_text), count in sorted(counts.items())
        if true_text != predicted_text
    ]
    return sorted(confusions, key=lambda confusion: -confusion.photos)


def _summarize_class(held_out: HeldOut, index: int) -> ClassFinding:
    output = held_out.outputs.primary
    metrics = compute_photo_class_metrics(
        output, index, held_out.scores.sure, held_out.copies, held_out.units
    )
    return ClassFinding(number=index + 1, name=output.names[index], **dict(metrics))


def _count_abstentions(held_out: HeldOut, is_healthy: np.ndarray) -> list[Abstention]:
    weights = compute_inverse_frequency_weights(held_out.copies)
    counts = sum_weights_by_reason(held_out.scores, weights)
    healthy_counts = sum_weights_by_reason(held_out.scores, weights * is_healthy)
    return [
        Abstention(reason, ADVICE[level], count, healthy_counts[reason], count / weights.sum())
        for level, reason in REASONS.items()
        if (count := counts[reason])
    ]


def _compute_false_healthy_rates(
    is_predicted_healthy: np.ndarray, is_answered: np.ndarray, diseased_weights: np.ndarray
) -> FalseHealthyRates:
    return FalseHealthyRates(
        round(diseased_weights.sum()),
        answered=np.average(is_predicted_healthy & is_answered, weights=diseased_weights),
        declined=np.average(is_predicted_healthy & ~is_answered, weights=diseased_weights),
    )


def _grade_model(
    evaluation: Evaluation, classes: list[ClassFinding], called_healthy: FalseHealthyRates | None
) -> _Verdict:
    """Return the worst of the verdicts on the model's labels and on its grades."""
    metrics, verdicts = evaluation.main, []
    if evaluation.synthetic:
        return "poor", ["It was trained on drawings, and cannot diagnose a real plant."]
    if evaluation.has_only_severity:
        verdicts.append(_judge_severity(evaluation.severity))
    elif evaluation.label_schema.kind == "single_label":
        verdicts.append(_judge_single_label(metrics, classes))
    elif evaluation.label_schema.kind == "multi_label":
        verdicts.append(_judge_multi_label(metrics, classes))
    if metrics.photo_grade:
        verdicts.append(_judge_grades(metrics.photo_grade))
    outside_reasons = [
        f"On the outside set {name}, {' and '.join(shortfalls)}."
        for name, outside in evaluation.outside.items()
        if (shortfalls := list_outside_shortfalls(outside))
    ]
    if failures := [reason for grade, reasons in verdicts if grade == "poor" for reason in reasons]:
        return "poor", failures + outside_reasons

    reasons = outside_reasons + [reason for _, part_reasons in verdicts for reason in part_reasons]
    if evaluation.split_by == "image":
        reasons.insert(
            0, "Copies of the scored photos may be in training, so it may only remember."
        )
    if called_healthy and called_healthy.answered > _MAX_FALSE_HEALTHY_RATE:
        reasons.append(
            f"It calls {format_percent(called_healthy.answered)} of diseased leaves healthy."
        )
    return ("care" if reasons else "good"), reasons


def list_outside_shortfalls(metrics: OutsideMetrics) -> list[str]:
    """Return a clause for each figure of an outside set that is below its threshold for `good`.

    A set may have a single class or grade, so these use no baseline, interval or kappa.
    """
    shortfalls = []
    if metrics.photo_macro_f1 is not None:
        if metrics.photo_macro_f1 < _GOOD_F1:
            shortfalls.append(f"its macro F1 is only {format_number(metrics.photo_macro_f1, 2)}")
    elif metrics.label_schema.kind != "grade_only":
        accuracy = metrics.accuracy if metrics.photo_accuracy is None else metrics.photo_accuracy
        if accuracy < _GOOD_ACCURACY:
            shortfalls.append(f"it is right for only {format_percent(accuracy)}")
    if grades := metrics.photo_grade:
        if grades.within_one < _GOOD_WITHIN_ONE:
            shortfalls.append(f"only {format_percent(grades.within_one)} are within one grade")
        elif grades.mean_error > _GOOD_MEAN_ERROR:
            shortfalls.append(f"it is {format_number(grades.mean_error, 2)} grades out on average")
    return shortfalls


def _judge_severity(metrics: SeverityMetrics | None) -> _Verdict:
    if metrics is None or metrics.concordance is None:
        return "poor", ["It has too few masks for its severity to be checked."]
    if metrics.concordance < _POOR_CONCORDANCE:
        return "poor", ["Its severity agrees little with your masks."]
    lower_bound = metrics.concordance_interval[0] if metrics.concordance_interval else 0
    if lower_bound < _GOOD_CONCORDANCE:
        return "care", [f"Its concordance may be as low as {format_number(lower_bound, 2)}."]
    return "good", []


def _judge_single_label(metrics: Metrics, classes: list[ClassFinding]) -> _Verdict:
    if not metrics.beats_majority:
        baseline = format_percent(metrics.majority_accuracy)
        return "poor", [f"It is not shown to beat always naming the commonest class ({baseline})."]
    if (metrics.photo_accuracy or 0) < _POOR_ACCURACY:
        return "poor", [
            f"It is wrong for {format_percent(1 - (metrics.photo_accuracy or 0))} of the photos."
        ]
    reasons = _describe_low_recalls(classes)
    if (lower_bound := metrics.intervals["photo_accuracy"][0] or 0) < _GOOD_ACCURACY:
        reasons.insert(0, f"Its accuracy may be as low as {format_percent(lower_bound)}.")
    return ("care" if reasons else "good"), reasons


def _judge_multi_label(metrics: Metrics, classes: list[ClassFinding]) -> _Verdict:
    if not metrics.beats_baseline_f1:
        baseline = format_number(metrics.baseline_macro_f1, 2)
        return "poor", [
            f"It is not shown to beat naming every disease on every leaf (macro F1 {baseline})."
        ]
    if (metrics.photo_macro_f1 or 0) < _POOR_F1:
        return "poor", [
            "It misses or wrongly names too many diseases: its macro F1 is "
            f"{format_number(metrics.photo_macro_f1, 2)}."
        ]
    reasons = _describe_low_recalls(classes)
    if (lower_bound := metrics.intervals["photo_macro_f1"][0] or 0) < _GOOD_F1:
        reasons.insert(0, f"Its macro F1 may be as low as {format_number(lower_bound, 2)}.")
    if names := [item.name for item in classes if (item.precision or 1) < _GOOD_PRECISION]:
        reasons.append(
            f"It is wrong over {1 - _GOOD_PRECISION:.0%} of the times that it names "
            f"{format_truncated_list(names)}."
        )
    return ("care" if reasons else "good"), reasons


def _describe_low_recalls(classes: list[ClassFinding]) -> list[str]:
    names = [finding.name for finding in classes if finding.recall < _GOOD_RECALL]
    if not names:
        return []
    return [f"It misses over {1 - _GOOD_RECALL:.0%} of {format_truncated_list(names)}."]


def _judge_grades(metrics: GradeMetrics) -> _Verdict:
    far_errors = (
        f"It is two or more grades out for {format_percent(1 - metrics.within_one)} of the photos."
    )
    if not metrics.beats_baseline:
        return "poor", ["Its grades are not shown to beat giving every leaf the same grade."]
    if (metrics.quadratic_kappa or 0) < _POOR_KAPPA:
        kappa = format_number(metrics.quadratic_kappa, 2)
        return "poor", [f"Its grades agree little with yours: the quadratic kappa is {kappa}."]
    if metrics.within_one < _POOR_WITHIN_ONE:
        return "poor", [far_errors]
    reasons = []
    if (lower_bound := metrics.intervals["quadratic_kappa"][0] or 0) < _GOOD_KAPPA:
        kappa = format_number(lower_bound, 2)
        reasons.append(f"The quadratic kappa of its grades may be as low as {kappa}.")
    if metrics.within_one < _GOOD_WITHIN_ONE:
        reasons.append(far_errors)
    if metrics.mean_error > _GOOD_MEAN_ERROR:
        reasons.append(f"It is {format_number(metrics.mean_error, 2)} grades out on average.")
    return ("care" if reasons else "good"), reasons


def _recommend_next_steps(
    audit: Audit, evaluation: Evaluation, classes: list[ClassFinding], grade: Grade
) -> list[str]:
    if evaluation.synthetic:
        return ["Run it again on real photos, with --data."]
    if evaluation.has_only_severity:
        return [
            "Look at the outlines in the report. If they are wrong, add masks with kcotton review "
            "--masks, and train again.",
            *(["Measure your leaves with kcotton predict."] if grade != "poor" else []),
        ]
    steps = []
    if evaluation.split_by == "image":
        steps.append("Run it again with --set split.by=group, to learn what a new leaf will get.")
    weak_sets = [name for name, item in evaluation.outside.items() if list_outside_shortfalls(item)]
    if weak_sets:
        steps.append(
            f"Add labelled photos like those of {format_truncated_list(weak_sets)} with kcotton "
            "teach, and keep others back to score it."
        )
    suspect_count = len(audit.conflicts) + sum(
        mistake.likely_wrong_label for mistake in evaluation.mistakes
    )
    if suspect_count:
        steps.append(f"Check {format_count(suspect_count, 'doubtful label')}, with kcotton review.")
    # Neighboring grades overlap, so even a good model has a lower recall of each.
    min_recall = (
        _GOOD_GRADE_RECALL if evaluation.label_schema.kind == "grade_only" else _GOOD_ACCURACY
    )
    deficient_classes = [
        finding
        for finding in classes
        if finding.recall < min_recall or finding.photos < _MIN_CLASS_PHOTOS
    ]
    if deficient_classes:
        names = [
            finding.name
            for finding in sorted(deficient_classes, key=lambda finding: finding.recall)
        ]
        steps.append(f"Add photos of {format_truncated_list(names)}, each of another leaf.")
    if audit.border and audit.border.exceeds_baseline:
        steps.append("Photograph every class on the same backgrounds, which now hint at the class.")
    if grade == "poor":
        return steps or ["Add photos, of the rare classes or grades first, and train again."]
    if not evaluation.teaching and not weak_sets:
        steps.append(
            "Before you use it in another field, label 50 to 100 photos from there with "
            "kcotton review, and add them with kcotton teach."
        )
    return [*steps, "Score it on a random sample from your field, with kcotton evaluate."]
