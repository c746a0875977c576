"""The reports' tables, built once for the page, for CSV and for LaTeX."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kcotton.datasets.label_schema import GRADE_PREFIX
from kcotton.evaluation.records import Comparison, Evaluation, Metrics, RankingMetric, Teaching
from kcotton.exporting.records import ExportChecks
from kcotton.model_selection.records import Audit
from kcotton.reporting.findings import Findings
from kcotton.training.records import PARTS
from kcotton.utils.files import write_text
from kcotton.utils.spreadsheets import write_csv
from kcotton.utils.terminal import format_number, format_p_value, format_percent
from kcotton.xai.records import Explanations

_SCORE_TITLES = {
    "pointing_game": "Peak inside a lesion",
    "iou": "IoU at 0.5",
    "auc": "Pixel AUC",
    "localisation": "Lesion in top 20%",
    "mean": "Mean of the four",
    "deletion": "Deletion",
    "insertion": "Insertion",
    "faithfulness": "Faithfulness",
}
_SYNTHETIC_SCORE_TITLES = {
    "pointing_game": "Peak inside a synthetic mask",
    "iou": "IoU with synthetic mask",
    "auc": "Pixel AUC, synthetic mask",
    "localisation": "Synthetic mask in top 20%",
    "mean": "Mean, synthetic masks",
}
_PART_TITLES = {"cv": "Cross-validation", "test": "Test", "val": "Validation"}
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)
_NO_INTERVAL = (None, None)
type Formatter = Callable[[Any], str]
_format_one_decimal: Formatter = partial(format_number, places=1)
_format_two_decimals: Formatter = partial(format_number, places=2)
RANKING_COLUMNS: dict[RankingMetric, tuple[str, Formatter]] = {
    "accuracy": ("Accuracy", format_percent),
    "macro_f1": ("Macro F1", _format_two_decimals),
    "mean_error": ("Mean error", _format_two_decimals),
    "concordance": ("Concordance", _format_two_decimals),
}
_GRADE_COLUMNS: dict[str, tuple[str, Formatter]] = {
    "quadratic_kappa": ("Quadratic kappa", _format_two_decimals),
    "mean_error": ("Mean error", _format_two_decimals),
    "within_one": ("Within one grade", format_percent),
}


@dataclass(frozen=True)
class Table:
    columns: Mapping[str, Formatter]
    """The formatter of each column, by heading."""
    rows: list[list[Any]]

    @property
    def cells(self) -> list[list[str]]:
        formatters = self.columns.values()
        return [
            [formatter(value) for formatter, value in zip(formatters, row, strict=True)]
            for row in self.rows
        ]

    def save(self, directory: Path, name: str) -> None:
        """Write CSV with unrounded values, in which fractions run from 0 to 1, and LaTeX."""
        write_csv(directory / f"{name}.csv", list(self.columns), self.rows)
        heading, *body = (
            " & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) + r" \\"
            for row in (self.columns, *self.cells)
        )
        start = r"\begin{tabular}{l" + "r" * (len(self.columns) - 1) + "}"
        lines = [start, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}"]
        write_text(directory / f"{name}.tex", "\n".join(lines) + "\n")


def _create_interval_columns(title: str, formatter: Formatter) -> dict[str, Formatter]:
    """Return columns for a value and its two bounds, so that each cell holds one number."""
    return {title: formatter, "95% low": formatter, "95% high": formatter}


def build_class_table(findings: Findings) -> Table:
    columns = {
        "Class": str,
        "Photos": str,
        **_create_interval_columns("Found", format_percent),
        "Answered": format_percent,
    }
    rows = [
        [
            f"{finding.number}. {finding.name}",
            finding.photos,
            finding.recall,
            *finding.recall_interval,
            finding.coverage,
        ]
        for finding in findings.classes
    ]
    return Table(columns, rows)


def build_disease_table(findings: Findings, metrics: Metrics) -> Table:
    """Return a row for each label of a multi-label model."""
    columns = {
        "Disease": str,
        "Photos": str,
        **_create_interval_columns("Found", format_percent),
        "Right when named": format_percent,
        "F1": _format_two_decimals,
        "Threshold": _format_two_decimals,
        "Answered": format_percent,
    }
    rows = [
        [
            f"{finding.number}. {finding.name}",
            finding.photos,
            finding.recall,
            *finding.recall_interval,
            finding.precision,
            finding.f1,
            metrics.per_class[finding.name].threshold,
            finding.coverage,
        ]
        for finding in findings.classes
    ]
    return Table(columns, rows)


def build_grade_table(evaluation: Evaluation) -> Table:
    """Return a row for each true grade, in order. Each distinct photo counts once."""
    columns: dict[str, Formatter] = {"Grade": str, "Photos": str}
    columns |= dict.fromkeys(["Exact", "Within one", "Too low", "Too high"], format_percent)
    metrics, rows = evaluation.main.photo_grade, []
    for index, counts in enumerate(metrics.confusion if metrics else ()):
        if total := sum(counts):
            neighbors = counts[max(index - 1, 0) : index + 2]
            parts = [counts[index]], neighbors, counts[:index], counts[index + 1 :]
            shares = [sum(part) / total for part in parts]
            rows.append([evaluation.label_schema.grades[index], round(total), *shares])
    return Table(columns, rows)


def build_teaching_table(teaching: Teaching, with_p_values: bool = True) -> Table:
    """Return the metrics of the parent model and the taught one, as `before -> after`."""
    pairs = {"New": teaching.new_photos, "Old": teaching.old_photos}
    fields = {
        "photo_accuracy": ("Right", format_percent),
        "mean_recall": ("Mean recall", format_percent),
        "macro_f1": ("Macro F1", _format_two_decimals),
        "coverage": ("Answered", format_percent),
    }

    def format_verdict(verdict: str, p_value: float | None) -> str:
        return f"{verdict} ({format_p_value(p_value)})" if with_p_values else verdict

    cells_by_row = []
    for name, pair in pairs.items():
        if not pair:
            continue
        cells = {"Photos": name, "How many": str(pair.distinct_photos)}
        for key, (title, formatter) in fields.items():
            before, after = getattr(pair.before, key), getattr(pair.after, key)
            if after is not None:
                cells[title] = f"{formatter(before)} -> {formatter(after)}"
        cells["Verdict"] = format_verdict(pair.verdict, pair.p_value)
        if pair.grade_verdict:
            errors = map(_format_two_decimals, (pair.before.mean_error, pair.after.mean_error))
            cells["Mean error in grades"] = " -> ".join(errors)
            cells["Verdict on grades"] = format_verdict(pair.grade_verdict, pair.grade_p_value)
        cells_by_row.append(cells)
    titles = list(dict.fromkeys(title for cells in cells_by_row for title in cells))
    rows = [[cells.get(title, "-") for title in titles] for cells in cells_by_row]
    return Table(dict.fromkeys(titles, str), rows)


def _add_task_columns(table: Table, results: Sequence[Metrics]) -> Table:
    """Append macro F1 and the grade metrics of each of `results`, for the models that have them."""
    columns, rows = dict(table.columns), [list(row) for row in table.rows]
    candidates: dict[str, tuple[Formatter, list[float | None]]] = {
        "Macro F1": (_format_two_decimals, [result.photo_macro_f1 for result in results])
    }
    for key, (title, formatter) in _GRADE_COLUMNS.items():
        candidates[title] = formatter, [getattr(item.photo_grade, key, None) for item in results]
    for title, (formatter, values) in candidates.items():
        if any(value is not None for value in values):
            columns[title] = formatter
            rows = [[*row, value] for row, value in zip(rows, values, strict=True)]
    return Table(columns, rows)


def build_confusion_table(findings: Findings) -> Table:
    columns: dict[str, Formatter] = {"Label": str, "Taken for": str, "Photos": _format_one_decimal}
    return Table({**columns, "Of that label": format_percent}, list(map(list, findings.confusions)))


def build_abstention_table(findings: Findings) -> Table:
    columns: dict[str, Formatter] = {
        "Not sure, because": str,
        "Photos": _format_one_decimal,
        "Of all": format_percent,
        "Labelled healthy": _format_one_decimal,
    }
    rows = [[row.reason, row.photos, row.share, row.healthy_photos] for row in findings.abstentions]
    return Table(columns, rows)


def build_class_metrics_table(evaluation: Evaluation) -> Table:
    percent_fields = {
        "Recall": "recall",
        "Precision": "precision",
        "Specificity": "specificity",
        "NPV": "npv",
    }
    number_fields = {"F1": "f1", "AUC": "auc", "Brier": "brier"}
    columns = (
        {"Class": str, "Files": str}
        | dict.fromkeys(percent_fields, format_percent)
        | dict.fromkeys(number_fields, format_number)
    )
    rows = [
        [
            name,
            result.images,
            *(getattr(result, key) for key in (percent_fields | number_fields).values()),
        ]
        for name, result in evaluation.main.per_class.items()
    ]
    return Table(columns, rows)


def build_metrics_table(evaluation: Evaluation) -> Table:
    metrics_by_split = {
        _PART_TITLES[part]: result for part in PARTS if (result := getattr(evaluation, part))
    }
    main_metrics, rows = evaluation.main, []
    extra_metrics = ["calibration_error", "coverage", "accuracy_when_sure"]
    extra_metrics += ["photo_coverage", "photo_accuracy_when_sure", "teacher_accuracy"]
    for name in (*main_metrics.intervals, *extra_metrics):
        if getattr(main_metrics, name) is not None:
            values = [
                getattr(result, name)
                for result in metrics_by_split.values()
                if result is not main_metrics
            ]
            interval = main_metrics.intervals.get(name, _NO_INTERVAL)
            rows.append([name.replace("_", " "), getattr(main_metrics, name), *interval, *values])
    other_grades = [item.grade for item in metrics_by_split.values() if item is not main_metrics]
    for name, interval in main_metrics.grade.intervals.items() if main_metrics.grade else ():
        value, *values = (getattr(item, name, None) for item in (main_metrics.grade, *other_grades))
        rows.append([f"grade {name.replace('_', ' ')}", value, *interval, *values])
    columns = {
        "Metric": str,
        **_create_interval_columns(_PART_TITLES[evaluation.headline], format_number),
    }
    return Table(
        columns
        | {
            title: format_number
            for title, result in metrics_by_split.items()
            if result is not main_metrics
        },
        rows,
    )


def build_source_table(evaluation: Evaluation) -> Table:
    columns = {"Source": str, "Photos": str, **_create_interval_columns("Right", format_percent)}
    rows = [
        [
            name,
            result.distinct_photos,
            result.photo_accuracy,
            *result.intervals["photo_accuracy"],
            result.photo_coverage,
        ]
        for name, result in evaluation.sources.items()
    ]
    table = Table(columns | {"Answered": format_percent}, rows)
    return _add_task_columns(table, list(evaluation.sources.values()))


def build_external_set_table(evaluation: Evaluation) -> Table:
    columns = {
        "Set": str,
        "Photos": str,
        **_create_interval_columns("Right", format_percent),
        "Answered": format_percent,
    }
    columns |= {
        "Copies of training photos": str,
        "Files right, with them": format_percent,
        "Files right, without": format_percent,
    }
    rows = [
        [
            name,
            result.distinct_photos or result.images,
            result.photo_accuracy if result.distinct_photos else result.accuracy,
            *result.intervals.get("photo_accuracy", result.intervals["accuracy"]),
            result.photo_coverage,
            result.copies_of_training_photos,
            result.accuracy_with_copies,
            result.accuracy_without_copies,
        ]
        for name, result in evaluation.outside.items()
    ]
    return _add_task_columns(Table(columns, rows), list(evaluation.outside.values()))


def build_severity_table(evaluation: Evaluation) -> Table:
    columns = {"Leaves": str, **_create_interval_columns("Concordance", _format_two_decimals)}
    columns |= {"Bias": format_percent, "Mean error": format_percent}
    columns |= {"Lesion IoU": _format_two_decimals, "Leaf IoU": _format_two_decimals}
    rows = [
        [
            result.leaves,
            result.concordance,
            *(result.concordance_interval or _NO_INTERVAL),
            result.bias,
            result.mean_error,
            result.lesion_iou,
            result.leaf_iou,
        ]
        for result in filter(None, [evaluation.severity])
    ]
    return Table(columns, rows)


def build_photo_count_table(audit: Audit) -> Table:
    headings = ["Class", "Files", "Distinct photos", "Train", "Validation", "Test", "Dropped"]
    counts_by_name = dict(audit.classes)
    if audit.healthy:
        counts_by_name[audit.schema.healthy_name] = audit.healthy
    counts_by_name |= {GRADE_PREFIX + grade: counts for grade, counts in audit.grades.items()}
    rows = [
        [
            name,
            counts.files,
            counts.distinct_photos,
            counts.train,
            counts.val,
            counts.test,
            counts.dropped,
        ]
        for name, counts in counts_by_name.items()
    ]
    return Table(dict.fromkeys(headings, str), rows)


def get_score_titles(explanations: Explanations) -> dict[str, str]:
    return _SCORE_TITLES | (_SYNTHETIC_SCORE_TITLES if explanations.masks == "synthetic" else {})


def build_heatmap_score_table(explanations: Explanations) -> Table:
    """Return a row for each method. Beside ranked methods, an unranked one has no scores."""
    ranking_metric, titles = (
        explanations.ranked_by or "faithfulness",
        get_score_titles(explanations),
    )
    extra_metrics = {titles[key]: key for key in explanations.scores if key != ranking_metric}
    if "mean" in explanations.scores:
        extra_metrics["Mean, normalised"] = "normalised_mean"
    extra_metrics |= {"Likeness": "randomised_likeness"}
    columns = {
        "Method": str,
        "Photos": str,
        **_create_interval_columns(titles[ranking_metric], _format_two_decimals),
    }
    rows = []
    for name, result in explanations.methods.items():
        scores = [
            getattr(result, ranking_metric),
            *(result.intervals.get(ranking_metric) or _NO_INTERVAL),
            *(getattr(result, key) for key in extra_metrics.values()),
        ]
        if name in explanations.omitted_methods:
            scores = [None] * len(scores)
        photo_count = len(explanations.scores.get(ranking_metric, {}).get(name, ()))
        rows.append([name, photo_count, *scores, result.seconds_per_photo])
    return Table(columns | dict.fromkeys([*extra_metrics, "Seconds"], _format_two_decimals), rows)


def build_export_table(checks: ExportChecks) -> Table:
    columns = {
        "File": str,
        "Precision": str,
        "MB": _format_one_decimal,
        "ms a photo": _format_one_decimal,
    }
    rows = [
        [name, check.precision, check.size_mb, check.latency_ms, check.accuracy, check.same_answer]
        for name, check in checks.files.items()
    ]
    return Table(columns | {"Right": format_percent, "Same answer": format_percent}, rows)


def build_comparison_table(comparison: Comparison) -> Table:
    """Return each run's figure from its own report, and its paired difference from the first."""
    title, formatter = RANKING_COLUMNS[comparison.metric]

    def format_difference(difference: float | None) -> str:
        if difference is None:
            return "-"
        is_percent = comparison.metric == "accuracy"
        return f"{100 * difference:+.1f} points" if is_percent else f"{difference:+.2f}"

    columns: dict[str, Formatter] = {
        "Run": str,
        **_create_interval_columns(title, formatter),
        "From": str,
        "Against the first": str,
        "Difference on shared photos": format_difference,
        "Evidence": format_p_value,
    }
    rows = [
        [
            f"{rank}. {run.name}",
            run.score,
            *(run.score_interval or _NO_INTERVAL),
            f"{run.headline} by {run.split_by}",
            run.verdict or "-",
            run.shared_difference,
            run.p_value,
        ]
        for rank, run in enumerate(comparison.runs, 1)
    ]
    return Table(columns, rows)


def build_task_comparison_table(comparison: Comparison) -> Table:
    """Return each run's macro F1 and grade metrics, on its own held-out photos."""
    columns: dict[str, Formatter] = {"Run": str, "Macro F1": _format_two_decimals}
    rows = [[run.name, run.photo_macro_f1] for run in comparison.runs]
    if any(run.grade for run in comparison.runs):
        columns |= dict(_GRADE_COLUMNS.values())
        for row, run in zip(rows, comparison.runs, strict=True):
            row += [getattr(run.grade, key, None) for key in _GRADE_COLUMNS]
    return Table(columns, rows)


def build_cost_table(comparison: Comparison) -> Table:
    headings = ["G multiply-adds", "M parameters", "ms a photo", "MB", "Training, s", "Memory, GB"]
    rows = [
        [
            run.name,
            " + ".join(run.branches),
            run.multiply_adds / 1e9,
            run.parameters / 1e6,
            run.latency_ms,
            run.size_mb,
            run.training_seconds,
            run.peak_memory_mb / 1000,
        ]
        for run in comparison.runs
    ]
    return Table(
        {"Run": str, "Backbones": str} | dict.fromkeys(headings, _format_one_decimal), rows
    )
