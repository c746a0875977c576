"""A survey's charts of plots and treatments."""

import datetime
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import DateFormatter, date2num
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kcotton.reporting.plots import COLORS, format_numbered_names, resize_figure, wrap_in_chart
from kcotton.surveying.records import Estimate

_MARKERS = "osD^vPX"
_MAX_DATE_TICKS = 6


@wrap_in_chart
def plot_ranked_estimates(axes: Axes, estimates: Mapping[str, Estimate], axis_label: str) -> None:
    """Plot `estimates` in percent from top to bottom, and highlight the first."""
    resize_figure(axes, 4.8, max(2.2, 1 + 0.24 * len(estimates)))
    values, lows, highs = _stack_percentages(list(estimates.values()))
    rows = range(len(estimates))
    axes.hlines(rows, lows, highs, color="0.55")
    colors = [COLORS[1] if value == values[0] > 0 else COLORS[0] for value in values]
    axes.scatter(values, rows, color=colors, zorder=3, clip_on=False)
    axes.set_yticks(rows, format_numbered_names(list(estimates)))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)
    axes.set(xlabel=axis_label, xlim=(0, None), ylim=(len(estimates) - 0.5, -0.5))


@wrap_in_chart
def plot_progress_curves(
    axes: Axes, curves: Mapping[str, Mapping[str, Estimate]], axis_label: str
) -> None:
    """Plot each of `curves`, which map ISO dates to estimates. The later curves are gray."""
    legend_count = min(len(curves), len(COLORS))
    resize_figure(axes, 4.8, 3.5 + 0.22 * -(-legend_count // 2))
    names = format_numbered_names(list(curves))
    colors = [COLORS[1], COLORS[0], *COLORS[2:]]
    all_days = set()
    for index, points in enumerate(curves.values()):
        days = date2num([datetime.datetime.fromisoformat(date) for date in points])
        all_days |= set(days)
        values, lows, highs = _stack_percentages(list(points.values()))
        if index >= legend_count:
            axes.plot(days, values, color="0.8", linewidth=1, zorder=0)
            continue
        axes.plot(
            days,
            values,
            marker=_MARKERS[index],
            color=colors[index],
            label=names[index],
            clip_on=False,
        )
        axes.fill_between(days, lows, highs, color=colors[index], alpha=0.1, linewidth=0)
    # Ticks at the visits would overlap if a round takes several days.
    ticks = np.array(sorted(all_days))
    if len(ticks) > 1 and np.diff(ticks).min() < np.ptp(ticks) / _MAX_DATE_TICKS:
        ticks = np.unique(np.linspace(ticks[0], ticks[-1], _MAX_DATE_TICKS - 1).round())
    axes.set_xticks(ticks)
    axes.xaxis.set_major_formatter(DateFormatter("%d %b\n%Y"))
    axes.yaxis.set_major_formatter(PercentFormatter(decimals=None))
    axes.set(ylabel=axis_label, ylim=(0, None))
    axes.figure.legend(loc="outside lower center", ncols=2, fontsize=9)


def _stack_percentages(estimates: Sequence[Estimate]) -> np.ndarray:
    """Return the values, lower bounds and upper bounds, as `[3, estimates]`."""
    return 100 * np.array([[row.value, row.low, row.high] for row in estimates], float).T
