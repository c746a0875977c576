"""Formats records as text for the terminal."""

from pathlib import Path

from kcotton.datasets.label_schema import LabelSchema
from kcotton.evaluation.records import (
    Bounds,
    Comparison,
    CompleteOverlap,
    Evaluation,
    GradeMetrics,
    Metrics,
    OutsideMetrics,
)
from kcotton.exporting.records import ExportChecks
from kcotton.model_selection.records import Audit
from kcotton.reporting.findings import count_split_groups, list_outside_shortfalls
from kcotton.reporting.heatmap_advice import recommend_method
from kcotton.reporting.tables import (
    RANKING_COLUMNS,
    Table,
    build_comparison_table,
    build_cost_table,
    build_task_comparison_table,
    build_teaching_table,
)
from kcotton.training.records import Training
from kcotton.utils.arguments import format_setting
from kcotton.utils.plurals import format_count
from kcotton.utils.terminal import (
    format_number,
    format_p_value,
    format_percent,
    format_percent_range,
    format_table,
    format_truncated_list,
)
from kcotton.xai.records import Explanations


def describe_classes(audit: Audit) -> str:
    """Return the numbers of classes and grades in words, such as `4 diseases and 5 grades`."""
    schema, parts = audit.schema, []
    if schema.kind != "grade_only":
        nouns = ("disease", "diseases") if schema.kind == "multi_label" else ("class", "classes")
        parts.append(format_count(len(audit.classes), *nouns))
    if schema.grades:
        parts.append(f"{len(schema.grades)} grades")
    return " and ".join(parts)


def format_audit_summary(audit: Audit) -> str:
    summary = (
        f"{audit.files:,} files are {audit.distinct_photos:,} distinct photos, "
        f"of {describe_classes(audit)}"
    )
    if audit.split_by == "group":
        summary += f"; the split keeps {count_split_groups(audit):,} groups whole"
    if audit.corrected:
        summary += (
            f"; corrections changed the label of {format_count(len(audit.corrected), 'file')}"
        )
    if (border := audit.border) and border.exceeds_baseline:
        summary += (
            f"\nBackgrounds hint at the answer: pixels from a photo's edge predict "
            f"{border.target or 'its class'} {format_percent(border.accuracy)} of the time, and "
            f"guessing {format_percent(border.chance)}. A model may learn backgrounds too."
        )
    return summary


def list_audit_warnings(audit: Audit) -> list[str]:
    warnings = []
    if audit.conflicts:
        photos = format_count(len(audit.conflicts), "photo")
        warnings.append(f"found {photos} under two labels; such photos are never scored")
    if audit.leaks:
        subject = format_count(len(audit.leaks), "training file repeats", "training files repeat")
        warnings.append(f"{subject} a photo, scene or plant of your held-out sets")
    if audit.dropped:
        subject = format_count(len(audit.dropped), "file is", "files are")
        warnings.append(f"{subject} dropped from the split, so that nothing leaks")
    if audit.moved:
        warnings.append(
            f"{format_count(len(audit.moved), 'file')} moved to the held-out side of the split, "
            "because a new photo joins them to a held-out group: "
            f"{format_truncated_list(audit.moved, 3)}"
        )
    return warnings


def format_training_summary(training: Training, file: Path) -> str:
    branches = " + ".join(training.branches)
    return f"{branches} on {training.backend} ({training.device}), saved as {file}"


def format_run_summary(evaluation: Evaluation) -> str:
    metrics = evaluation.main
    protocol = f"{len(metrics.folds)} folds" if metrics.folds else "test split"
    schema = evaluation.label_schema
    lines = _describe_results(metrics, schema)
    lines[0] += f", from the {protocol} by {evaluation.split_by}."
    if evaluation.has_only_severity:
        lines = ["the photos have one class, so the model only measures severity."]
    if evaluation.split_by == "image":
        lines.append("Copies of scored photos may be in training.")
    for name, source in evaluation.sources.items():
        results = "; ".join(_describe_results(source, schema)).removeprefix("accuracy ")
        lines.append(f"from {name}: {results}")
    for name, external_metrics in evaluation.outside.items():
        results = "; ".join(_describe_results(external_metrics, schema))
        if schema.is_plain:
            results = format_percent(external_metrics.photo_accuracy)
        lines.append(f"on {name}: {results}")
    if severity := evaluation.severity:
        lines.append(
            f"severity on {severity.leaves} unseen leaves: concordance "
            f"{format_number(severity.concordance, 2)}, "
            f"lesion IoU {format_number(severity.lesion_iou, 2)}, "
            f"mean error {severity.mean_error * 100:.1f} points"
        )
    return "\n".join(lines)


def format_verdict(evaluation: Evaluation) -> str:
    """Return the last lines of a run's output: its verdict, and the first of its next steps."""
    verdict = evaluation.verdict
    if not verdict:
        return ""
    sentences = " ".join([f"{verdict.headline}.", *verdict.reasons])
    return f"Verdict: {sentences}\nNext: {verdict.next_steps[0]}"


def format_teaching_summary(evaluation: Evaluation) -> str:
    teaching = evaluation.teaching
    if not teaching:
        return ""
    lines = [f"Added {format_count(teaching.added, 'file')}, and corrected {teaching.corrected}."]
    if teaching.new_classes:
        lines.append(f"New classes: {', '.join(teaching.new_classes)}.")
    table = build_teaching_table(teaching, with_p_values=False)
    lines.append("Did it help? Before and after, on photos that neither model trained on:")
    rows = [[f"{name.lower()} photos", *cells] for name, *cells in table.cells]
    headings = ["", "photos", *(title.lower() for title in list(table.columns)[2:])]
    lines.append(format_table(headings, rows))
    lines.append(
        "If suggest or review chose the new photos, they are the hard ones, and these figures are "
        "not the field's. For those, label a random sample and run kcotton evaluate."
    )
    return "\n".join(lines)


def list_run_warnings(evaluation: Evaluation) -> list[str]:
    metrics, kind, warnings = evaluation.main, evaluation.label_schema.kind, []
    baseline = None
    if kind == "single_label" and not metrics.beats_majority and not evaluation.has_only_severity:
        accuracy = format_percent(metrics.majority_accuracy)
        baseline = f"always answering the commonest class, which scores {accuracy}"
    elif kind == "multi_label" and not metrics.beats_baseline_f1:
        macro_f1 = format_number(metrics.baseline_macro_f1, 2)
        baseline = f"always naming every disease, which has a macro F1 of {macro_f1}"
    if baseline and metrics.per_class:
        rarest_class = min(metrics.per_class, key=lambda name: metrics.per_class[name].images)
        warnings.append(
            f"this model is not shown to beat {baseline}. It finds "
            f"{format_percent(metrics.per_class[rarest_class].recall)} of "
            f"the rarest class, {rarest_class}. Add photos, of the rare classes first."
        )
    if metrics.photo_grade and not metrics.photo_grade.beats_baseline:
        warnings.append(
            "this model's grades are not shown to beat giving every leaf the same grade. "
            "Add photos, of the rare grades first."
        )
    return warnings


def _describe_results(metrics: Metrics, schema: LabelSchema) -> list[str]:
    """Return a line for the labels and a line for the grades, for those that `schema` has."""
    lines = []
    if schema.kind == "single_label":
        lines.append(f"accuracy {_format_accuracy(metrics)}")
    elif schema.kind == "multi_label":
        lines.append(
            f"macro F1 {format_number(metrics.photo_macro_f1, 2)} (95% interval "
            f"{format_range(metrics.intervals['photo_macro_f1'])}), with all labels right on "
            f"{format_percent(metrics.photo_accuracy)} of {metrics.distinct_photos} distinct photos"
        )
    if metrics.photo_grade:
        lines.append(_describe_grades(metrics.photo_grade))
    return lines


def _describe_grades(metrics: GradeMetrics) -> str:
    return (
        f"grades: quadratic kappa {format_number(metrics.quadratic_kappa, 2)} (95% interval "
        f"{format_range(metrics.intervals['quadratic_kappa'])}), mean error "
        f"{format_number(metrics.mean_error, 2)}, {format_percent(metrics.within_one)} within one "
        f"grade and {format_percent(metrics.accuracy)} exact on {metrics.images} distinct photos"
    )


def format_range(bounds: Bounds) -> str:
    return " to ".join(format_number(bound, 2) for bound in bounds)


def _format_accuracy(metrics: Metrics) -> str:
    interval = format_percent_range(metrics.intervals["photo_accuracy"])
    text = (
        f"{format_percent(metrics.photo_accuracy)} (95% interval {interval}) "
        f"on {metrics.distinct_photos} distinct photos"
    )
    if metrics.images != metrics.distinct_photos:
        text += f" ({format_percent(metrics.accuracy)} of their {metrics.images} files)"
    return text


def _format_overlap(paths: list[str]) -> str:
    subject = "1 file that repeats" if len(paths) == 1 else f"{len(paths):,} files that repeat"
    return f"{subject} a training photo or its scene: {format_truncated_list(paths, 10)}"


def format_complete_overlap(result: CompleteOverlap) -> str:
    return (
        "No accuracy: every photo of the model's classes is a copy of a training photo.\n"
        f"Left out {_format_overlap(result.overlapping_files)}.\n"
        "Score the model on new photos, or read the held-out figures in the run's report."
    )


def format_outside_summary(metrics: OutsideMetrics, has_subfolder_groups: bool) -> str:
    results = _describe_results(metrics, metrics.label_schema)
    lines = [f"{line[0].upper()}{line[1:]}." for line in results]
    if metrics.overlap:
        lines.append(
            f"Left out {_format_overlap(metrics.overlapping_files)}. "
            f"With them, accuracy by file would be {format_percent(metrics.accuracy_with_copies)}."
        )
    elif metrics.overlap is None:
        lines.append("These photos were not checked for copies of the training photos.")
    if metrics.groups < (metrics.distinct_photos or 0):
        lines.append(
            f"The photos fall into {metrics.groups} groups: plots, plants or shots of one scene. "
            "Photos in a group are alike, so the interval counts groups, and is wide when they are "
            "few."
        )
        if has_subfolder_groups:
            setting = format_setting("data.subfolders", "ignore")
            lines[-1] += f" If the subfolders are not plots or plants, add {setting}."
    rows = [
        [
            name,
            str(class_metrics.images),
            str(by_photo.photos),
            format_percent(by_photo.recall),
            format_percent_range(by_photo.recall_interval),
            format_percent(by_photo.coverage),
        ]
        for name, class_metrics in metrics.per_class.items()
        if (by_photo := class_metrics.by_photo)
    ]
    rows += [
        [
            name,
            str(class_metrics.images),
            "-",
            "-",
            "matches no class",
            format_percent(class_metrics.coverage),
        ]
        for name, class_metrics in metrics.unmatched.items()
    ]
    lines.append(format_table(["class", "files", "photos", "recall", "interval", "answered"], rows))
    lines += [f"Skipped {file.path}: {file.reason}" for file in metrics.skipped]
    if metrics.unmatched:
        lines.append(
            "The accuracy above leaves out the classes that the model lacks. "
            "In the next line, every answer for those counts as wrong."
        )
    if metrics.overall_accuracy_when_sure is None:
        lines.append('It says "not sure" for every photo.')
    elif not metrics.unmatched:
        lines.append(
            f"It answers for {format_percent(metrics.photo_coverage)} of the photos, and is right "
            f"for {format_percent(metrics.photo_accuracy_when_sure)} of those."
        )
    else:
        lines.append(
            f"Sure of {format_percent(metrics.overall_coverage)} of all the files, and right on "
            f"{format_percent(metrics.overall_accuracy_when_sure)} of those."
        )
    lines += [
        f"  It declined {format_count(round(count), 'photo')} of its classes because {reason}."
        for reason, count in (metrics.declined_photos or {}).items()
        if round(count)
    ]
    return "\n".join([*lines, _format_outside_verdict(metrics)])


def _format_outside_verdict(metrics: OutsideMetrics) -> str:
    if shortfalls := list_outside_shortfalls(metrics):
        return (
            f"Verdict: Do not rely on it for photos like these: {' and '.join(shortfalls)}.\n"
            "Next: Add labelled photos like these with kcotton teach, and score it on others."
        )
    step = "Use it on such photos, if these are a random sample and the interval is narrow enough."
    if metrics.unmatched:
        step = f"Add {format_truncated_list(list(metrics.unmatched))} with kcotton teach."
    return f"Verdict: It scores well on these photos of its own classes.\nNext: {step}"


def format_comparison(result: Comparison) -> str:
    parts = [build_comparison_table(result), build_cost_table(result)]
    if any(run.label_schema.grades for run in result.runs):
        parts.insert(1, build_task_comparison_table(result))
    return "\n\n".join([*map(_format_report_table, parts), "\n".join(describe_comparison(result))])


def _format_report_table(table: Table) -> str:
    return format_table(list(table.columns), table.cells)


def format_comparison_verdict(result: Comparison) -> str:
    """Return the last lines of a comparison's output."""
    best, *others = result.runs
    contenders = [best, *(run for run in others if run.verdict != "worse")]
    if not others:
        return "Verdict: There is only one run.\nNext: Name another run to compare it with."
    if len(contenders) == 1:
        return f"Verdict: {best.name} is better.\nNext: Read its report before you use it."
    step = "Score each on the same new photos, with kcotton evaluate."
    if all(run.paired and run.verdict != "better" for run in contenders):
        fastest = min(contenders, key=lambda run: run.latency_ms)
        step = f"Read the report of {fastest.name}, the fastest run that is not shown to be worse."
    return f"Verdict: No clear winner.\nNext: {step}"


def describe_comparison(result: Comparison) -> list[str]:
    sentences = []
    for run in result.runs[1:]:
        evidence = (
            f"on the {run.shared_photos} photos that they share ({format_p_value(run.p_value)})"
        )
        if result.metric != "accuracy":
            title = RANKING_COLUMNS[result.metric][0]
            evidence = f"by {title[0].lower()}{title[1:]}, {evidence}"
        if run.verdict in ("better", "worse"):
            sentences.append(f"{run.name} is {run.verdict} than {result.best} {evidence}.")
        elif run.paired:
            sentences.append(f"Can't tell {run.name} from {result.best} {evidence}.")
        elif result.metric == "concordance":
            sentences.append(f"Severity has no paired test, so {run.name} is only ranked.")
        else:
            sentences.append(
                f"Can't tell {run.name} from {result.best}: they were scored on other photos, or "
                "split in another way. Run kcotton evaluate with each on the same new photos."
            )
        if run.grade_verdict:
            relation = f"{run.grade_verdict} than"
            if run.grade_verdict == "can't tell":
                relation = "not clearly different from"
            sentences.append(
                f"By mean error, its grades are {relation} those of {result.best} "
                f"({format_p_value(run.grade_p_value)})."
            )
    if any(run.unadjusted_p_value not in (None, run.p_value) for run in result.runs):
        sentences.append(
            f"Each p allows for {result.best} having been picked as the best of several runs on "
            "these same photos."
        )
    return sentences


def format_explain_summary(explanations: Explanations) -> str:
    photos = format_count(len(explanations.photos), "test photo")
    return f"{photos}. {recommend_method(explanations).text}"


def format_method_table(explanations: Explanations) -> str:
    columns = [*explanations.scores, "seconds_per_photo"]
    verdicts = {True: "yes", False: "no", None: "-"}
    rows = [
        [
            name,
            *(format_number(getattr(scores, key), 2) for key in columns),
            verdicts[scores.beats_controls],
        ]
        for name, scores in explanations.methods.items()
        if name not in explanations.omitted_methods
    ]
    lines = [format_table(["method", *columns, "beats controls"], rows)]
    if omitted := explanations.omitted_methods:
        lines.append(f"Left out, with scores for too few photos: {', '.join(omitted)}.")
    group_count = len({photo.group for photo in explanations.photos})
    if group_count < len(explanations.photos):
        lines.append(f"Some photos are copies, so they count as {group_count} in all.")
    lines.append(recommend_method(explanations).text)
    return "\n".join(lines)


def format_exports(checks: ExportChecks) -> str:
    lines = []
    for name, file in checks.files.items():
        baseline = checks.keras_accuracy if file.keras_accuracy is None else file.keras_accuracy
        lines.append(
            f"{name}: {file.precision}, {file.size_mb:.1f} MB, {file.latency_ms:.1f} ms a photo, "
            f"{format_percent(file.accuracy)} right (Keras {format_percent(baseline)}) "
            f"on {file.photos or checks.photos} photos"
        )
    if checks.web_mb:
        lines.append(f"web/index.html: {checks.web_mb:.1f} MB; copy it to a phone and open it")
    return "\n".join(lines)
