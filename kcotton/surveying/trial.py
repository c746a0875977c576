"""Analyzes a survey that has treatments or repeated visits.

The plot is the experimental unit. Its dates are reduced to one value, the relative AUDPC, so
neither more plants nor more dates count as replicates.
"""

import itertools
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from kcotton.datasets.dataset import Design
from kcotton.surveying.records import Survey
from kcotton.surveying.trial_anova import (
    ALPHA,
    BlockFit,
    assign_group_letters,
    compare_treatments,
    compute_interaction_p_value,
    fit_block_model,
)
from kcotton.surveying.trial_progress import (
    Series,
    Visit,
    compute_time_average,
    create_estimate,
    format_day,
    get_estimate,
    group_by,
    group_rounds,
    parse_day,
    select_measure,
    select_period,
)
from kcotton.surveying.trial_records import (
    AnalyzedSurvey,
    Anova,
    Comparison,
    CurvePoint,
    Measure,
    PlotProgress,
    Treatment,
    Trial,
)
from kcotton.utils.terminal import format_p_value, format_truncated_list

MAX_TESTED_TREATMENTS = 500
_ZERO_VARIANCE = 1e-14

type _PlotValues = Mapping[Design, np.ndarray]
"""Each plot's value, lower bound and upper bound."""


class _TreatmentMeans(NamedTuple):
    means: dict[str, np.ndarray]
    """Each treatment's value, lower bound and upper bound."""
    fit: BlockFit | None = None
    """None if no test is possible."""
    error_variance: float = 0
    no_test_reason: str | None = None


def analyze_trial(survey: Survey) -> AnalyzedSurvey:
    """Return `survey`, with `trial` and `treatments` where its design has them."""
    measure = select_measure(survey)
    if not measure:
        return AnalyzedSurvey(**dict(survey))
    series_by_plot, notes = _collect_series(survey, measure)
    all_series = [series for series in series_by_plot.values() if series]
    has_treatments = any(plot.treatment for plot in series_by_plot)
    periods = _select_periods(all_series)
    if not all_series or not (has_treatments or periods):
        return AnalyzedSurvey(**dict(survey))

    names = _format_plot_names(list(series_by_plot))
    if periods:
        values = _average_over_periods(all_series, periods, names, notes)
    else:
        values = _select_single_visits(all_series, notes)
    durations = {site: end - start for site, (start, end) in periods.items()}
    days = statistics.fmean(durations.values()) if periods else None
    if has_treatments and len(set(durations.values())) > 1:
        notes.append(
            f"The sites were followed for {min(durations.values())} to {max(durations.values())} "
            f"days, so each treatment's AUDPC is scaled to their mean of {days:.4g} days."
        )
    plots = {}
    for plot, series in series_by_plot.items():
        value = values.get(plot)
        duration = None if value is None else durations.get(plot.site)
        plots[names[plot]] = PlotProgress(
            site=plot.site,
            block=plot.block,
            plot=plot.plot,
            treatment=plot.treatment,
            visits=[visit.name for visit in series],
            mean=None if value is None else create_estimate(value),
            audpc=create_estimate(value, duration) if duration and value is not None else None,
            days=duration,
        )
    trial = Trial(
        measure=measure,
        days=days,
        plots=plots,
        anova=None,
        no_test_reason=None,
        comparisons=[],
        notes=notes,
    )
    if not has_treatments:
        return AnalyzedSurvey(**dict(survey), trial=trial)
    return _analyze_treatments(survey, trial, series_by_plot, values)


def _collect_series(survey: Survey, measure: Measure) -> tuple[dict[Design, Series], list[str]]:
    """Return each plot's usable visits, and notes on the others."""
    has_dates = any(summary.date for summary in survey.plots.values())
    visits: dict[Design, list[Visit]] = {}
    unmeasured_names, undated_names = [], []
    for name, summary in survey.plots.items():
        plot = Design(summary.site, summary.block, summary.plot, treatment=summary.treatment)
        plot_visits = visits.setdefault(plot, [])
        estimate = get_estimate(summary, measure)
        if not estimate:
            unmeasured_names.append(name)
        elif has_dates and not summary.date:
            undated_names.append(name)
        else:
            bounded_value = (estimate.value or 0, estimate.low or 0, estimate.high or 0)
            plot_visits.append(Visit(plot, name, parse_day(summary.date), bounded_value))
    notes = [
        *_describe_exclusions("no plant could be judged", unmeasured_names),
        *_describe_exclusions("they have no date", undated_names),
    ]
    if len({summary.corrected for summary in survey.plots.values()}) > 1:
        notes.append(
            "Only some plots and dates have checked plants, so the model's mistakes bias the "
            "others. Check some plants of each before you trust the comparison."
        )
    return {plot: sorted(rows, key=lambda row: row.day) for plot, rows in visits.items()}, notes


def _select_periods(all_series: Sequence[Series]) -> dict[str | None, tuple[int, int]]:
    """Return each site's AUDPC period, or none if most plots have one visit."""
    if 2 * sum(len(series) > 1 for series in all_series) <= len(all_series):
        return {}
    series_by_site = group_by(all_series, lambda series: series[0].plot.site)
    return {
        site: period
        for site, site_series in series_by_site.items()
        if (period := select_period(site_series))
    }


def _average_over_periods(
    all_series: Sequence[Series],
    periods: Mapping[str | None, tuple[int, int]],
    names: Mapping[Design, str],
    notes: list[str],
) -> _PlotValues:
    """Return the relative AUDPC of each plot that covers its site's period; extend `notes`."""
    values, excluded_names, interpolated_names = {}, [], []
    for site, site_series in group_by(all_series, lambda series: series[0].plot.site).items():
        start, end = periods.get(site, (0, 0))
        usual_visit_count = statistics.median_high(map(len, site_series))
        for series in site_series:
            plot = series[0].plot
            if not series[0].day <= start < end <= series[-1].day:
                excluded_names.append(names[plot])
                continue
            values[plot] = compute_time_average(series, start, end)
            if len(series) < usual_visit_count:
                interpolated_names.append(names[plot])
        if end and any(series[0].day < start or series[-1].day > end for series in site_series):
            notes.append(
                f"Plots{f' at {site}' if site else ''} were visited on different days, so AUDPC "
                f"covers the days that they share, {format_day(start)} to {format_day(end)}."
            )
    notes += _describe_exclusions("the first or last visit is missing", excluded_names)
    if interpolated_names:
        notes.append(
            "A straight line bridges a missing visit in: "
            f"{format_truncated_list(interpolated_names)}."
        )
    return values


def _select_single_visits(all_series: Sequence[Series], notes: list[str]) -> _PlotValues:
    """Return each plot's value from the visit nearest its site's median date; extend `notes`."""
    values: dict[Design, np.ndarray] = {}
    for site, site_series in group_by(all_series, lambda series: series[0].plot.site).items():
        median_day = statistics.median_high(visit.day for row in site_series for visit in row)
        visits = [
            series[int(np.argmin([abs(visit.day - median_day) for visit in series]))]
            for series in site_series
        ]
        values |= {visit.plot: np.array(visit.bounded_value) for visit in visits}
        if len(days := {visit.day for visit in visits}) > 1:
            notes.append(
                f"Plots{f' at {site}' if site else ''} were visited from {format_day(min(days))} "
                f"to {format_day(max(days))}, and are compared as if on one day."
            )
    if any(len(series) > 1 for series in all_series):
        notes.append(
            "Too few plots were visited again for an AUDPC, so each counts with its visit "
            "nearest to the others'."
        )
    return values


def _analyze_treatments(
    survey: Survey, trial: Trial, series_by_plot: Mapping[Design, Series], values: _PlotValues
) -> AnalyzedSurvey:
    values = {plot: value for plot, value in values.items() if plot.treatment}
    result = _estimate_means(values)
    ranking = sorted(result.means, key=lambda name: (-result.means[name][0].round(10), name))
    anova, comparisons, letters = _test_treatments(result, ranking)
    series_by_treatment = group_by(
        (series for plot, series in series_by_plot.items() if plot.treatment and series),
        lambda series: series[0].plot.treatment,
    )
    treated_series = [series for group in series_by_treatment.values() for series in group]
    curves = _compute_curves(treated_series) if trial.days else {}
    plot_counts = Counter(plot.treatment for plot in values)
    all_names = sorted({plot.treatment for plot in series_by_plot if plot.treatment})
    treatments = {}
    for rank, name in enumerate(dict.fromkeys([*ranking, *all_names]), 1):
        mean = result.means.get(name)
        treatments[name] = Treatment(
            plots=plot_counts[name],
            rank=None if mean is None else rank,
            mean=None if mean is None else create_estimate(mean),
            audpc=create_estimate(mean, trial.days) if trial.days and mean is not None else None,
            groups=letters.get(name),
            final_incidence=_compute_final_incidence(survey, series_by_treatment.get(name, [])),
            curve=curves.get(name, []),
        )
    untreated_names = [name for name, plot in trial.plots.items() if not plot.treatment]
    update = {
        "anova": anova,
        "no_test_reason": result.no_test_reason,
        "comparisons": comparisons,
        "notes": [
            *trial.notes,
            *_describe_exclusions("they have no treatment", untreated_names),
            *(_check_assumptions(result.fit, values) if result.fit else []),
        ],
    }
    return AnalyzedSurvey(
        **dict(survey), treatments=treatments, trial=trial.model_copy(update=update)
    )


def _fit_plots(values: _PlotValues) -> BlockFit:
    """Fit `values` with blocks nested in sites. A site without blocks is one block."""
    return fit_block_model(
        [value[0] for value in values.values()],
        [str(plot.treatment) for plot in values],
        [(plot.site, plot.block) for plot in values],
    )


def _estimate_means(values: _PlotValues) -> _TreatmentMeans:
    """Return block-adjusted means or, if there is no test, the means of the plots' bounds."""
    plots_by_treatment = group_by(values, lambda plot: str(plot.treatment))
    if len(plots_by_treatment) < 2:
        reason = "there is no second treatment to compare with"
    elif len(plots_by_treatment) == len(values):
        reason = "no treatment has a second plot, so there are no replicates"
    elif len(plots_by_treatment) > MAX_TESTED_TREATMENTS:
        reason = f"there are more than {MAX_TESTED_TREATMENTS} treatments"
    elif not (fit := _fit_plots(values)).is_connected:
        reason = "some treatments never share a block or site with the others"
    elif not fit.error_df:
        reason = "there are too few replicates for the number of blocks"
    else:
        error_variance = fit.error_sum_of_squares / fit.error_df
        if error_variance < _ZERO_VARIANCE:
            # Identical replicates, as at 0% or 100%, still have the plants' sampling error.
            margins = np.array([np.diff(value[[1, 0, 2]]).max() for value in values.values()])
            sampling_variance = float(np.mean((margins / special.ndtri(1 - ALPHA / 2)) ** 2))
            error_variance = max(sampling_variance, _ZERO_VARIANCE)
        rows = fit.means[:, None] + np.outer(fit.compute_margins(error_variance), [0, -1, 1])
        return _TreatmentMeans(dict(zip(fit.treatments, rows, strict=True)), fit, error_variance)
    means = {
        name: np.mean([values[plot] for plot in plots], axis=0)
        for name, plots in plots_by_treatment.items()
    }
    return _TreatmentMeans(means, no_test_reason=reason)


def _test_treatments(
    result: _TreatmentMeans, ranking: Sequence[str]
) -> tuple[Anova | None, list[Comparison], dict[str, str]]:
    """Return the F test, the pairwise comparisons in the order of `ranking`, and the letters."""
    if not (fit := result.fit):
        return None, [], {}
    f_value, p_value = fit.compute_f_test(result.error_variance)
    anova = Anova(
        blocks=fit.block_count,
        treatment_df=len(ranking) - 1,
        error_df=fit.error_df,
        error_variance=result.error_variance,
        f_value=f_value,
        p_value=p_value,
    )
    test = compare_treatments(fit, result.error_variance)
    p_values, differs = test.compute_p_values(), test.differs
    order = [fit.treatments.index(name) for name in ranking]
    comparisons = [
        Comparison(
            first=fit.treatments[pair[0]],
            second=fit.treatments[pair[1]],
            value=test.differences[pair],
            low=test.differences[pair] - test.margins[pair],
            high=test.differences[pair] + test.margins[pair],
            p_value=p_values[pair],
            differs=bool(differs[pair]),
        )
        for pair in itertools.combinations(order, 2)
    ]
    letters = assign_group_letters(differs[np.ix_(order, order)])
    return anova, comparisons, dict(zip(ranking, letters, strict=True))


def _check_assumptions(fit: BlockFit, values: _PlotValues) -> list[str]:
    """Return a note for each assumption of the block model that `values` violate."""
    notes = []
    if fit.error_sum_of_squares / fit.error_df < _ZERO_VARIANCE:
        notes.append(
            "The replicates agree exactly, so the test uses the sampling error within plots."
        )
    site_fits = [
        _fit_plots({plot: values[plot] for plot in plots})
        for plots in group_by(values, lambda plot: plot.site).values()
    ]
    p_value = compute_interaction_p_value(fit, site_fits)
    if p_value is not None and p_value < ALPHA:
        notes.append(
            f"The differences between treatments change from site to site "
            f"({format_p_value(p_value)}). The ranking is their average: survey each site alone "
            "for its own."
        )
    return notes


def _compute_curves(all_series: Sequence[Series]) -> dict[str, list[CurvePoint]]:
    """Return each treatment's mean in each round; for each site if their rounds differ."""
    series_by_site = group_by(all_series, lambda series: series[0].plot.site)
    rounds_by_site: dict[str | None, list[list[Visit]]] = {None: group_rounds(all_series)}
    if any(
        len({visit.plot.site for visit in visits}) < len(series_by_site)
        for visits in rounds_by_site[None]
    ):
        rounds_by_site = {site: group_rounds(series) for site, series in series_by_site.items()}
    curves: dict[str, list[CurvePoint]] = {}
    for site, rounds in rounds_by_site.items():
        for visits in rounds:
            date = format_day(statistics.median_low(visit.day for visit in visits))
            plot_counts = Counter(visit.plot.treatment for visit in visits)
            values = {visit.plot: np.array(visit.bounded_value) for visit in visits}
            for name, mean in _estimate_means(values).means.items():
                point = CurvePoint(
                    **dict(create_estimate(mean)), site=site, date=date, plots=plot_counts[name]
                )
                curves.setdefault(name, []).append(point)
    return curves


def _compute_final_incidence(survey: Survey, all_series: Sequence[Series]) -> dict[str, float]:
    shares: dict[str, list[float]] = {}
    for series in all_series:
        for label, share in survey.plots[series[-1].name].incidence.items():
            if share.value is not None and label not in survey.healthy:
                shares.setdefault(label, []).append(share.value)
    return {label: statistics.fmean(values) for label, values in shares.items()}


def _format_plot_names(plots: Sequence[Design]) -> dict[Design, str]:
    """Return a unique name for each of `plots`, from the fewest design values that identify it."""
    name_counts = Counter(plot.plot for plot in plots)
    location_counts = Counter(plot._replace(treatment=None) for plot in plots)
    names: dict[str, Design] = {}
    for plot in plots:
        name = f"plot {plot.plot}" if str(plot.plot).isdecimal() else str(plot.plot)
        if name_counts[plot.plot] > 1:
            is_shared = location_counts[plot._replace(treatment=None)] > 1
            block = plot.block and f"block {plot.block}"
            treatment = plot.treatment if is_shared else None
            name = " / ".join(filter(None, [plot.site, block, name, treatment]))
        while name in names:
            name += "'"
        names[name] = plot
    return {plot: name for name, plot in names.items()}


def _describe_exclusions(reason: str, names: Sequence[str]) -> list[str]:
    if not names:
        return []
    return [f"Left out of the comparison, because {reason}: {format_truncated_list(names)}."]
