"""The rows that both papers' tables share: a model's published, by-image and by-group figures."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kcotton.evaluation.records import Evaluation
from kcotton.recipe.schema import Recipe
from kcotton.reporting.published_values import Figures
from kcotton.reporting.tables import Formatter, Table
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.terminal import format_number

PAPER_SOURCE = "paper"


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


_format_four_decimals: Formatter = partial(format_number, places=4)
_format_integer: Formatter = partial(format_number, places=0)
# The heading and the formatter of each key of `Figures`.
_COLUMNS: dict[str, tuple[str, Formatter]] = {
    "accuracy": ("Acc.", _format_percent),
    "low": ("CI L", _format_percent),
    "high": ("CI H", _format_percent),
    "balanced_accuracy": ("Bal.", _format_percent),
    "macro_precision": ("P(M)", _format_four_decimals),
    "weighted_precision": ("P(W)", _format_four_decimals),
    "macro_recall": ("R(M)", _format_four_decimals),
    "weighted_recall": ("R(W)", _format_four_decimals),
    "macro_f1": ("F1(M)", _format_four_decimals),
    "weighted_f1": ("F1(W)", _format_four_decimals),
    "kappa": ("Kappa", _format_four_decimals),
    "mcc": ("MCC", _format_four_decimals),
    "macro_auc": ("AUC(M)", _format_four_decimals),
    "weighted_auc": ("AUC(W)", _format_four_decimals),
    "photo_accuracy": ("Acc., each photo once", _format_percent),
    "mean_brier": ("Brier", _format_four_decimals),
    "mean_npv": ("NPV", _format_four_decimals),
    "fold_mean": ("Mean accuracy", _format_percent),
    "fold_deviation": ("Standard deviation", _format_four_decimals),
    "roc_auc": ("ROC AUC", _format_four_decimals),
    "pr_auc": ("PR AUC", _format_four_decimals),
    "attention_gain": ("Decrease", _format_percent),
    "outside_accuracy": ("Acc.", _format_percent),
    "giga_multiply_adds": ("G multiply-adds", format_number),
    "million_parameters": ("M parameters", format_number),
    "latency_ms": ("Inference, ms", _format_integer),
    "size_mib": ("Size, MiB", partial(format_number, places=2)),
    "training_seconds": ("Training, s", _format_integer),
    "pointing_game": ("Pointing game", format_number),
    "iou": ("IoU", format_number),
    "auc": ("AUC", format_number),
    "localisation": ("Localisation", format_number),
}


class Row(NamedTuple):
    name: str
    source: str
    figures: Figures


@dataclass(frozen=True)
class PublishedTable:
    number: int
    """Its number in the paper."""
    title: str
    table: Table
    note: str = ""


@dataclass(frozen=True)
class ModelRun:
    """An evaluated run of a paper's recipe."""

    name: str
    recipe: Recipe
    directory: RunDirectory
    grouped_directory: RunDirectory | None
    """The same model's run with a split by group."""

    @property
    def directories(self) -> dict[str, RunDirectory]:
        """The run and its grouped run, by the source that their rows name."""
        grouped = {"by group": self.grouped_directory} if self.grouped_directory else {}
        return {f"by {self.recipe.split.by}": self.directory} | grouped

    def list_metric_rows(self, published: Figures) -> list[Row]:
        rows = [Row(self.name, PAPER_SOURCE, published)]
        for source, directory in self.directories.items():
            rows.append(Row(self.name, source, _extract_metrics(directory.read_evaluation())))
        return rows

    def list_cost_rows(self, published: Figures) -> list[Row]:
        cost = self.directory.read_evaluation().cost
        figures: Figures = {
            "giga_multiply_adds": cost.multiply_adds / 1e9,
            "million_parameters": cost.parameters / 1e6,
            "latency_ms": cost.latency_ms,
            "size_mib": cost.size_mb * 1e6 / 2**20,
            "training_seconds": cost.training_seconds,
        }
        return [Row(self.name, PAPER_SOURCE, published), Row(self.name, "kcotton", figures)]


def _extract_metrics(evaluation: Evaluation) -> Figures:
    metrics = evaluation.main
    classes, folds = metrics.per_class.values(), metrics.folds or []
    figures: Figures = metrics.model_dump(include=set(_COLUMNS))
    figures["low"], figures["high"] = metrics.intervals["accuracy"]
    return figures | {
        "mean_brier": _compute_mean(result.brier for result in classes),
        "mean_npv": _compute_mean(result.npv for result in classes),
        "fold_mean": _compute_mean(folds),
        "fold_deviation": statistics.pstdev(folds) if folds else None,
    }


def _compute_mean(values: Iterable[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return statistics.fmean(defined_values) if defined_values else None


def build_table(heading: str, keys: Sequence[str], rows: Iterable[Row]) -> Table:
    """Return a table with a column for each of `keys`. A row without any of them is omitted."""
    columns = {heading: str, "Source": str} | dict(_COLUMNS[key] for key in keys)
    cells = [[row.name, row.source, *map(row.figures.get, keys)] for row in rows]
    return Table(columns, [row for row in cells if any(cell is not None for cell in row[2:])])
