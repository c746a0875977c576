"""Each plot's disease over time: the measure, the rounds of visits and the area under the curve."""

import datetime
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kcotton.datasets.dataset import Design
from kcotton.surveying.records import Estimate, PlotSummary, Survey
from kcotton.surveying.trial_records import Measure

# A plot's first or last visit may miss its site's by this fraction of the time between visits.
_END_TOLERANCE = 1 / 3


class Visit(NamedTuple):
    """The measure of one plot on one date."""

    plot: Design
    """The design values, without the date."""
    name: str
    """The key in `Survey.plots`."""
    day: int
    """The date's Gregorian ordinal, or 0 without a date."""
    bounded_value: tuple[float, float, float]
    """The value, its lower bound and its upper bound."""


type Series = Sequence[Visit]
"""The visits of one plot, in date order."""


def select_measure(survey: Survey) -> Measure | None:
    """Return the most informative measure that `survey` has for its plots."""
    overall = survey.overall
    for kind in ("disease_index", "severity", "any_disease"):
        if (estimate := getattr(overall, kind)) and estimate.value is not None:
            return Measure(kind=kind)
    shares = {label: share.value or 0 for label, share in overall.incidence.items()}
    diseases = [label for label in shares if label not in survey.healthy]
    if not diseases:
        return None
    return Measure(kind="incidence", label=max(diseases, key=shares.__getitem__))


def get_estimate(plot: PlotSummary, measure: Measure) -> Estimate | None:
    """Return the `measure` of `plot`, or None if it has no value."""
    estimate = plot.incidence[measure.label] if measure.label else getattr(plot, measure.kind)
    return estimate if estimate and estimate.value is not None else None


def create_estimate(bounded_value: Sequence[float] | np.ndarray, scale: float = 1) -> Estimate:
    """Return `bounded_value`, clipped to [0, 1] and multiplied by `scale`."""
    value, low, high = (scale * np.clip(bounded_value, 0, 1)).round(10).tolist()
    return Estimate(value=value, low=low, high=high)


def parse_day(date: str | None) -> int:
    return datetime.datetime.fromisoformat(date).toordinal() if date else 0


def format_day(day: int) -> str:
    return datetime.date.fromordinal(day).isoformat()


def group_by[T, K: Hashable](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def compute_audpc(days: Sequence[int], values: Sequence[float], start: int, end: int) -> float:
    """Return the trapezoidal area under `values` from day `start` to day `end`."""
    nodes = [start, *(day for day in days if start < day < end), end]
    return float(np.trapezoid(np.interp(nodes, days, values), nodes))


def compute_time_average(series: Series, start: int, end: int) -> np.ndarray:
    """Return the relative AUDPC of `series`, with its bounds.

    The bounds are integrated too, which covers any correlation between the dates' errors.
    """
    days = [visit.day for visit in series]
    columns = zip(*(visit.bounded_value for visit in series), strict=True)
    return np.array([compute_audpc(days, column, start, end) for column in columns]) / (end - start)


def select_period(site_series: Sequence[Series]) -> tuple[int, int] | None:
    """Return the first and last day that one site's plots cover, apart from incomplete plots.

    Areas are comparable only over one period. A plot that missed the first or last round would
    shorten it for all, so such a plot does not constrain it.
    """
    start = statistics.median_high(series[0].day for series in site_series)
    end = statistics.median_low(series[-1].day for series in site_series)
    if end <= start:
        return None
    visit_count = statistics.median_high(map(len, site_series))
    tolerance = _END_TOLERANCE * (end - start) / max(visit_count - 1, 1)
    complete_series = [
        series
        for series in site_series
        if series[0].day <= start + tolerance and series[-1].day >= end - tolerance
    ]
    return (
        max((series[0].day for series in complete_series), default=start),
        min((series[-1].day for series in complete_series), default=end),
    )


def group_rounds(all_series: Sequence[Series]) -> list[list[Visit]]:
    """Group the visits into rounds, each of which may take several days.

    A round ends when a plot recurs, or after half of the median time between a plot's visits.
    """
    gaps = [gap for series in all_series for gap in np.diff([visit.day for visit in series])]
    max_duration = np.median(gaps) / 2 if gaps else np.inf
    visits = (visit for series in all_series for visit in series)
    rounds: list[list[Visit]] = []
    visited_plots: set[Design] = set()
    for day, day_visits in sorted(group_by(visits, lambda visit: visit.day).items()):
        plots = {visit.plot for visit in day_visits}
        if not rounds or plots & visited_plots or day - rounds[-1][0].day > max_duration:
            rounds.append([])
            visited_plots.clear()
        rounds[-1] += day_visits
        visited_plots |= plots
    return rounds
