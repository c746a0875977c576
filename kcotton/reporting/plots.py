"""The reports' charts."""

import base64
import contextlib
import functools
import io
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kcotton.evaluation.outputs import Output
from kcotton.reporting.fonts import add_fallback_fonts, replace_undrawable_labels
from kcotton.training.records import Epoch
from kcotton.utils.files import write_atomically, write_text
from kcotton.utils.warning_filters import suppress_warnings

# Okabe and Ito's color-blind-safe palette.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_STYLE: Any = {
    # Keep text as text elements, so that the browser renders any script and it stays editable.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLORS),
    "legend.frameon": False,
}
_MAX_NAME_LENGTH = 26
_INCHES_PER_CHARACTER = 0.08
_RELIABILITY_BINS = 10


# `rc_context` swaps global settings, so overlapping threads would restore the wrong ones.
_STYLE_LOCK = threading.RLock()


@contextlib.contextmanager
def _apply_style() -> Iterator[None]:
    # Missing-glyph warnings only affect matplotlib's text measurement.
    with _STYLE_LOCK, matplotlib.rc_context(_STYLE), suppress_warnings():
        yield


class Chart:
    def __init__(self, figure: Figure) -> None:
        self._figure = figure
        self.is_wide = figure.get_figwidth() > 6
        with _apply_style():
            self._has_fallback_fonts = add_fallback_fonts(figure)
            # With any layout engine set, even "none", each `savefig` draws the figure twice.
            if layout_engine := figure.get_layout_engine():
                layout_engine.execute(figure)
            figure.set_layout_engine(None)
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        self._svg = svg.getvalue()

    @property
    def data_url(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self._svg).decode()

    def save(self, directory: Path, name: str) -> None:
        write_text(directory / f"{name}.svg", self._svg.decode())
        with _apply_style(), write_atomically(directory / f"{name}.pdf") as temporary_file:
            replace_undrawable_labels(self._figure)
            if self._has_fallback_fonts:
                # Type 42 embeds only TrueType outlines, which many CJK fonts lack.
                matplotlib.rcParams["pdf.fonttype"] = 3
            self._figure.savefig(temporary_file)


def wrap_in_chart[**P](draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, Chart]:
    @functools.wraps(draw)
    def create_chart(*args: P.args, **kwargs: P.kwargs) -> Chart:
        with _apply_style():
            figure = Figure((4.8, 3.8), dpi=72, layout="constrained")
            FigureCanvasSVG(figure)
            draw(figure.subplots(), *args, **kwargs)
        return Chart(figure)

    return create_chart


def resize_figure(axes: Axes, width: float, height: float) -> None:
    assert isinstance(axes.figure, Figure)
    axes.figure.set_size_inches(width, height)


def format_numbered_names(names: Sequence[str]) -> list[str]:
    """Prefix each name with its number in the report's table, and truncate long names."""
    half = _MAX_NAME_LENGTH // 2
    return [
        f"{number}. {name if len(name) <= _MAX_NAME_LENGTH else name[:half] + '…' + name[-half:]}"
        for number, name in enumerate(names, 1)
    ]


@wrap_in_chart
def plot_confusion_matrix(axes: Axes, matrix: np.ndarray, classes: list[str]) -> None:
    numbers = [str(number + 1) for number in range(len(classes))]
    _draw_matrix(axes, matrix, format_numbered_names(classes), numbers)
    axes.set(xlabel="The model's likeliest class", ylabel="Label")


@wrap_in_chart
def plot_grade_matrix(axes: Axes, matrix: list[list[float]], grades: Sequence[str]) -> None:
    """Plot the confusion matrix of `grades`, in the order of the scale."""
    names = [name[:_MAX_NAME_LENGTH] for name in grades]
    if not "".join(names).isascii():
        names = format_numbered_names(grades)
    _draw_matrix(axes, np.array(matrix), names, names)
    if max(map(len, names)) > 3:
        axes.set_xticks(range(len(names)), names, rotation=35, ha="right")
    axes.set(xlabel="The model's grade", ylabel="Your grade")


def _draw_matrix(
    axes: Axes, matrix: np.ndarray, row_names: list[str], column_names: list[str]
) -> None:
    matrix_inches = max(3.4, 0.8 + 0.24 * len(matrix))
    # The matrix stays square, so long names would otherwise push the axis's label off the page.
    resize_figure(
        axes, matrix_inches + 0.4 + _INCHES_PER_CHARACTER * max(map(len, row_names)), matrix_inches
    )
    fractions = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set_xticks(range(len(matrix)), column_names)
    axes.set_yticks(range(len(matrix)), row_names)
    font_size = 10 if len(matrix) <= 8 else 8
    for row, column in np.argwhere(matrix):
        color = "white" if fractions[row, column] > 0.5 else "black"
        count = f"{round(matrix[row, column], 1):g}"
        axes.text(column, row, count, ha="center", va="center", color=color, size=font_size)


@wrap_in_chart
def plot_class_curves(axes: Axes, kind: str, output: Output) -> None:
    """Plot ROC or precision-recall curves, with a legend for the lowest-confidence classes."""
    from sklearn.metrics import precision_recall_curve, roc_curve

    probabilities, true_mask = output.probabilities, output.true_mask
    labels_by_confidence = sorted(
        np.flatnonzero(true_mask.any(axis=0)),
        key=lambda label: probabilities[true_mask[:, label], label].mean(),
    )
    legend_labels = sorted(labels_by_confidence[: len(COLORS)])
    for label in [*labels_by_confidence[len(legend_labels) :], *legend_labels]:
        style: Any = (
            {"label": format_numbered_names(output.names)[label]}
            if label in legend_labels
            else {"color": "0.85"}
        )
        if kind == "roc":
            axes.plot(*roc_curve(true_mask[:, label], probabilities[:, label])[:2], **style)
        else:
            precision, recall, _ = precision_recall_curve(
                true_mask[:, label], probabilities[:, label]
            )
            axes.plot(recall, precision, drawstyle="steps-post", **style)
    resize_figure(axes, 4.8, 3.6 + 0.2 * len(legend_labels))
    axes.figure.legend(loc="outside lower center")
    if kind == "roc":
        axes.set(xlabel="Share of other leaves given this class", ylabel="Share found (recall)")
    else:
        axes.set(xlabel="Share found (recall)", ylabel="Precision", ylim=(0, 1.03))


@wrap_in_chart
def plot_reliability(axes: Axes, confidence: np.ndarray, correct: np.ndarray) -> None:
    bins = np.minimum(confidence * _RELIABILITY_BINS, _RELIABILITY_BINS - 1).astype(int)
    bin_masks = [bins == bin_index for bin_index in np.unique(bins)]
    mean_confidence, accuracy = (
        [values[mask].mean() for mask in bin_masks] for values in (confidence, correct)
    )
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    axes.scatter(mean_confidence, accuracy, [12 + 200 * mask.mean() for mask in bin_masks])
    axes.set(xlabel="Stated confidence", ylabel="Share right")


@wrap_in_chart
def plot_learning_curve(axes: Axes, history: list[Epoch], metric: str) -> None:
    epochs = range(1, len(history) + 1)
    for name, label in ((metric, "training"), (f"val_{metric}", "validation")):
        values = [getattr(epoch, name) for epoch in history]
        # A model that trained on the validation photos has no curve for them.
        if None not in values:
            axes.plot(epochs, values, marker=".", label=label)
    if fine_tuning_epochs := sum(epoch.fine_tuning for epoch in history):
        axes.axvspan(
            len(history) - fine_tuning_epochs + 0.5, len(history), color="0.93", label="fine-tuning"
        )
    axes.legend()
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Epoch", ylabel=metric.capitalize())


@wrap_in_chart
def plot_ranking(
    axes: Axes,
    names: list[str],
    values: list[float],
    intervals: Sequence[Sequence[Any] | None],
    title: str,
) -> None:
    resize_figure(axes, 4.8, max(2.2, 1 + 0.28 * len(names)))
    for row, (value, interval) in enumerate(zip(values, intervals, strict=True)):
        axes.plot(interval or [value] * 2, [row] * 2, color="0.6")
    axes.plot(values, range(len(names)), "o", color=COLORS[0])
    axes.set_yticks(range(len(names)), format_numbered_names(names))
    axes.set(xlabel=title, ylim=(len(names) - 0.5, -0.5))


@wrap_in_chart
def plot_boxes(axes: Axes, values: dict[str, list[float]], title: str) -> None:
    axes.boxplot(list(values.values()), medianprops={"color": COLORS[1]})
    axes.set_xticks(range(1, len(values) + 1), list(values), rotation=35, ha="right")
    axes.set(ylabel=title)


@wrap_in_chart
def plot_severity_agreement(
    axes: Axes, true_severities: list[float], predicted_severities: list[float]
) -> None:
    axis_limit = 1.05 * max(*true_severities, *predicted_severities, 0.01)
    axes.plot([0, axis_limit], [0, axis_limit], color="grey", linestyle=":")
    axes.scatter(true_severities, predicted_severities, 16)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Severity in your mask", ylabel="Severity measured", aspect="equal")


@wrap_in_chart
def plot_positions(
    axes: Axes, positions_by_answer: Mapping[str, Sequence[tuple[float, float]]]
) -> None:
    """Plot the plants' latitudes and longitudes, with a marker for each answer."""
    resize_figure(axes, 4.8, 4.4 + 0.2 * len(positions_by_answer))
    names = format_numbered_names(list(positions_by_answer))
    for index, coordinates in enumerate(positions_by_answer.values()):
        latitudes, longitudes = np.array(coordinates).T
        axes.scatter(longitudes, latitudes, 22, marker="o^sDvP"[index % 6], label=names[index])
    # Away from the equator a degree of longitude is shorter.
    axes.set_aspect(1 / max(np.cos(np.radians(latitudes.mean())), 0.1), "datalim")
    axes.ticklabel_format(useOffset=False)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.set(xlabel="Longitude", ylabel="Latitude")
    axes.figure.legend(loc="outside lower center")
