"""What evaluation returns. `metrics.json` holds an `Evaluation`; fractions run from 0 to 1.

A figure is None where it is undefined, such as an AUC with only one class.
"""

from typing import Literal

from kcotton.datasets.label_schema import LabelSchema
from kcotton.training.records import Part
from kcotton.utils.records import Interval, Record, Skipped

Bounds = tuple[float | None, float | None]
RankingMetric = Literal["accuracy", "macro_f1", "mean_error", "concordance"]


class PhotoClassMetrics(Record):
    """A class's figures in which each distinct photo counts once, as the report shows them."""

    photos: int
    recall: float
    recall_interval: Interval
    precision: float | None
    """Null if the model never predicts this class."""
    f1: float
    coverage: float


class ClassMetrics(Record):
    images: int
    precision: float | None
    recall: float
    recall_interval: Interval
    f1: float | None
    auc: float | None
    specificity: float | None
    npv: float | None
    brier: float | None
    coverage: float
    threshold: float | None = None
    """With several labels, the probability from which the saved model names this one."""
    by_photo: PhotoClassMetrics | None = None


class GradeMetrics(Record):
    """The figures for the photos that have a grade. Errors are counted in steps of the scale."""

    images: int
    accuracy: float
    within_one: float
    quadratic_kappa: float | None
    mean_error: float
    baseline_mean_error: float
    """`mean_error` of always answering the median grade."""
    intervals: dict[str, Bounds]
    confusion: list[list[float]]
    """A row for each true grade, and a column for each predicted one, from the lowest."""

    @property
    def beats_baseline(self) -> bool:
        """Whether the lower bound of `quadratic_kappa` exceeds 0, a constant answer's value."""
        return (self.intervals["quadratic_kappa"][0] or 0) > 0


class Metrics(Record):
    """The figures for one set of photos. They count files, unless their name says otherwise.

    Except for `grade` and `photo_grade`, they describe the labels: with several labels, a photo is
    correct if all of its labels are. For a model of grades alone, each grade counts as a class.
    """

    images: int
    groups: int
    distinct_photos: int | None = None
    photo_accuracy: float | None = None
    """Accuracy in which each distinct photo counts once, however many copies it has."""
    majority_accuracy: float | None = None
    """`photo_accuracy` of always answering the commonest class."""
    accuracy: float
    group_accuracy: float
    balanced_accuracy: float | None = None
    macro_precision: float | None
    macro_recall: float | None
    macro_f1: float | None
    photo_macro_f1: float | None = None
    """With several labels, `macro_f1` in which each distinct photo counts once."""
    baseline_macro_f1: float | None = None
    """`photo_macro_f1` of always naming every label, the best that ignores the photo."""
    exact_match: float | None = None
    """With several labels, the fraction of files for which all are correct."""
    macro_auc: float | None
    weighted_precision: float | None
    weighted_recall: float | None
    weighted_f1: float | None
    weighted_auc: float | None
    kappa: float | None = None
    mcc: float | None = None
    brier: float
    calibration_error: float
    coverage: float
    """The fraction that gets a diagnosis, and not "not sure"."""
    declined_photos: dict[str, float] | None = None
    """The number of distinct photos that get "not sure", by reason."""
    accuracy_when_sure: float | None
    photo_coverage: float | None = None
    """`coverage` in which each distinct photo counts once: the report's "Answered"."""
    photo_accuracy_when_sure: float | None = None
    """`accuracy_when_sure` in which each distinct photo counts once."""
    intervals: dict[str, Bounds]
    per_class: dict[str, ClassMetrics]
    confusion: list[list[int]] | None = None
    """A row for each label, and a column for each of the model's answers. Single labels only."""
    photo_confusion: list[list[float]] | None = None
    """`confusion` in which each distinct photo counts once, as the report draws it."""
    grade: GradeMetrics | None = None
    photo_grade: GradeMetrics | None = None
    """`grade` in which each distinct photo counts once."""
    teacher_accuracy: float | None = None
    folds: list[float] | None = None
    """Each fold's accuracy."""

    @property
    def beats_majority(self) -> bool:
        """Whether the lower bound of `photo_accuracy` exceeds `majority_accuracy`."""
        return (self.intervals["photo_accuracy"][0] or 0) > (self.majority_accuracy or 0)

    @property
    def beats_baseline_f1(self) -> bool:
        """Whether the lower bound of `photo_macro_f1` exceeds `baseline_macro_f1`."""
        return (self.intervals["photo_macro_f1"][0] or 0) > (self.baseline_macro_f1 or 0)


class Unmatched(Record):
    """Photos of a class that the model lacks. Every answer for them is wrong."""

    images: int
    coverage: float


class OutsideMetrics(Metrics):
    """The figures for another dataset, over the classes that it shares with the model."""

    classes: list[str]
    label_schema: LabelSchema = LabelSchema()
    unmatched: dict[str, Unmatched]
    overall_coverage: float | None = None
    """`coverage` over every photo, those of unmatched classes included."""
    overall_accuracy_when_sure: float | None = None
    skipped: list[Skipped]
    copies_of_training_photos: int | None = None
    accuracy_with_copies: float | None = None
    accuracy_without_copies: float | None = None
    overlap: int | None = None
    """The number of files left out as copies of training photos; null if that was not checked."""
    overlapping_files: list[str] = []


class CompleteOverlap(Record):
    """The result when every photo of the matched classes is a copy of a training photo."""

    overlap: int
    overlapping_files: list[str]
    images: int = 0
    accuracy: None
    photo_accuracy: None
    per_class: dict[str, ClassMetrics] = {}


class Mistake(Record):
    """One file of a distinct photo that the model got wrong."""

    path: str
    label: str
    predicted: str
    confidence: float
    files: int
    wrong_files: int | None = None
    """How many of its `files` the model got wrong."""
    likely_wrong_label: bool
    declined: bool = False
    """Whether this file gets "not sure"."""


class Cost(Record):
    multiply_adds: int
    parameters: int
    latency_ms: float
    size_mb: float
    training_seconds: float
    peak_memory_mb: float


class Outcome(Record):
    """Each distinct photo counts once."""

    photo_accuracy: float
    mean_recall: float
    coverage: float
    macro_f1: float | None = None
    """With several labels."""
    mean_error: float | None = None
    """With grades, in steps of the scale."""


class PairedOutcomes(Record):
    """The old model and the taught one, on the same photos, which neither trained on."""

    distinct_photos: int
    before: Outcome
    after: Outcome
    p_value: float
    grade_p_value: float | None = None
    """For equal `mean_error`."""

    @property
    def verdict(self) -> str:
        return _describe_change(
            self.after.photo_accuracy - self.before.photo_accuracy, self.p_value
        )

    @property
    def grade_verdict(self) -> str | None:
        if self.grade_p_value is None:
            return None
        improvement = (self.before.mean_error or 0) - (self.after.mean_error or 0)
        return _describe_change(improvement, self.grade_p_value)


def _describe_change(improvement: float, p_value: float) -> str:
    if p_value >= 0.05:
        return "no clear change"
    return "better" if improvement > 0 else "worse"


class Teaching(Record):
    added: int
    corrected: int
    new_classes: list[str]
    removed_classes: list[str] = []
    new_photos: PairedOutcomes | None
    old_photos: PairedOutcomes | None


class SeverityMetrics(Record):
    """Measured against true severity, on outlined leaves that their model did not train on."""

    leaves: int
    no_leaf_found: int
    concordance: float | None
    """Lin's coefficient: 1 when the two agree exactly."""
    concordance_interval: Interval | None
    bias: float
    mean_error: float
    lesion_iou: float | None
    """Over all the leaves' pixels together."""
    leaf_iou: float


class Verdict(Record):
    """The box at the top of the report, and the figures in it that `Metrics` lacks."""

    rating: Literal["good", "care", "poor"]
    headline: str
    reasons: list[str]
    next_steps: list[str]
    diseased_photos: int | None = None
    called_healthy: float | None = None
    """The fraction of `diseased_photos` whose answer is healthy."""
    declined_as_healthy: float | None = None
    """The fraction of `diseased_photos` that are predicted healthy, but get "not sure"."""
    split_groups: int
    """The number of groups in all the data, each of which lies on one side of the split."""
    training_files: int
    """The number of files that the saved model trained on."""


class Evaluation(Record):
    headline: Part
    """Which of `cv` and `test` to quote."""
    split_by: Literal["group", "image"]
    synthetic: bool
    classes: list[str]
    label_schema: LabelSchema = LabelSchema()
    temperature: float
    cv: Metrics | None = None
    test: Metrics
    val: Metrics
    mistakes: list[Mistake]
    cost: Cost
    outside: dict[str, OutsideMetrics]
    sources: dict[str, Metrics] = {}
    """The figures for each source of a merged or taught run."""
    teaching: Teaching | None = None
    severity: SeverityMetrics | None = None
    verdict: Verdict | None = None
    seconds: dict[str, float] = {}
    """How long each finished stage took."""

    def get_metrics(self, name: Part) -> Metrics:
        metrics: Metrics = getattr(self, name)
        return metrics

    @property
    def main(self) -> Metrics:
        return self.get_metrics(self.headline)

    @property
    def has_only_severity(self) -> bool:
        """Whether the model has a single class, so that its accuracy is trivially 100%."""
        return self.label_schema.is_plain and len(self.classes) == 1


class ComparedRun(Cost):
    name: str
    branches: list[str]
    scored_on: Part
    split_by: Literal["group", "image"]
    synthetic: bool
    headline: Part | None = None
    """The part that its report quotes. `scored_on` differs if the runs share only a test split."""
    score: float | None = None
    """The comparison's `metric`, as its own report gives it."""
    score_interval: Bounds | None = None
    shared_difference: float | None = None
    """Its `metric` minus the best run's, on the photos that the two share."""
    photo_macro_f1: float | None = None
    """With several labels, as its own report gives it."""
    photo_accuracy: float | None = None
    photo_interval: tuple[float | None, float | None] | None = None
    accuracy: float
    interval: tuple[float | None, float | None]
    group_accuracy: float
    macro_f1: float | None
    mcc: float | None
    label_schema: LabelSchema = LabelSchema()
    grade: GradeMetrics | None = None
    """Each distinct photo counts once."""
    paired: bool
    """Whether it shares scored photos with the best run."""
    p_value: float | None
    """Adjusted for the number of pairs of runs, since the best was picked on the same photos."""
    unadjusted_p_value: float | None = None
    shared_photos: int | None = None
    shared_accuracy: float | None = None
    """Its accuracy on those photos. The best run's own is on the photos that all runs share."""
    verdict: Literal["better", "worse", "can't tell"] | None = None
    """Against the best run: by the comparison's `metric`."""
    shared_mean_error: float | None = None
    """Its grades' mean error on the shared photos."""
    grade_p_value: float | None = None
    grade_verdict: Literal["better", "worse", "can't tell"] | None = None
    """For grades beside labels: against the best run, by mean error."""


class Comparison(Record):
    best: str
    metric: RankingMetric = "accuracy"
    """The figure by which the runs are ranked and tested. Each distinct photo counts once."""
    runs: list[ComparedRun]
