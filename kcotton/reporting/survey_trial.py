"""The charts and the terminal table that compare a survey's plots and treatments."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from kcotton.reporting.survey_ranking import (
    format_audpc,
    format_audpc_range,
    format_measure,
    rank_plots,
    rank_treatments,
)
from kcotton.surveying.records import Estimate
from kcotton.surveying.trial_progress import get_estimate, select_measure
from kcotton.surveying.trial_records import AnalyzedSurvey, Trial
from kcotton.utils.terminal import (
    format_p_value,
    format_percent,
    format_percent_range,
    format_table,
)

if TYPE_CHECKING:
    from kcotton.reporting.plots import Chart

MAX_CHART_ROWS = 60
_MAX_CURVE_CHARTS = 6
_MAX_LISTED_ROWS = 20

type _Curves = dict[str, dict[str, Estimate]]
"""Estimates by name, then by date."""


@dataclass(frozen=True)
class ComparisonCharts:
    plots: "Chart | None" = None
    treatments: "Chart | None" = None
    curves: "dict[str | None, Chart]" = field(default_factory=dict)
    """By site, or under None for all sites."""


def create_comparison_charts(survey: AnalyzedSurvey) -> ComparisonCharts:
    """Return the charts that `survey` has data for, each with at most `MAX_CHART_ROWS` rows."""
    measure, plots, trial = select_measure(survey), rank_plots(survey), survey.trial
    days = trial.days if trial else None
    if not measure or (len(plots) < 2 and not days):
        return ComparisonCharts()
    # Importing matplotlib is slow, and a survey of one plot does not need it.
    from kcotton.reporting.survey_plots import plot_progress_curves, plot_ranked_estimates

    name = format_measure(measure)
    name = name[0].upper() + name[1:]
    axis_label = f"{name} (%)" + (f",\nmean over {days:.0f} days" if days else "")
    treatments = rank_treatments(survey)
    if trial and len(treatments) > 1:
        plots = {f"{trial.plots[key].treatment or '-'}: {key}": row for key, row in plots.items()}

    def plot_ranking(estimates: dict[str, Estimate]) -> "Chart | None":
        rows = dict(islice(estimates.items(), MAX_CHART_ROWS))
        return plot_ranked_estimates(rows, axis_label) if len(rows) > 1 else None

    curves_by_site = _collect_curves(survey, trial) if trial and days else {}
    return ComparisonCharts(
        plots=plot_ranking(plots),
        treatments=plot_ranking(treatments),
        curves={
            site: plot_progress_curves(dict(islice(curves.items(), MAX_CHART_ROWS)), name)
            for site, curves in islice(curves_by_site.items(), _MAX_CURVE_CHARTS)
        },
    )


def describe_test(trial: Trial) -> str:
    """Return how the treatments of `trial` were tested, or why they were not."""
    if not (anova := trial.anova):
        return (
            f"No test is possible, because {trial.no_test_reason}. The intervals do not show "
            "whether treatments differ."
        )
    design = f"in {anova.blocks} blocks" if anova.blocks > 1 else "without blocks"
    return (
        "Treatments that share a letter are not shown to differ, by Tukey's test at 5%. "
        f"Analysis of variance {design}: F({anova.treatment_df}, {anova.error_df}) = "
        f"{anova.f_value:.2f}, {format_p_value(anova.p_value)}."
    )


def format_trial_summary(survey: AnalyzedSurvey, trial: Trial) -> list[str]:
    """Return the terminal's lines: a table of the treatments or else the plots, and the notes."""
    if survey.treatments:
        heading, file_name = "treatment", "treatments.csv"
        entries = [(key, row.mean, row.audpc, row.groups) for key, row in survey.treatments.items()]
    else:
        heading, file_name = "plot", "audpc.csv"
        entries = [
            (key, mean, trial.plots[key].audpc, None) for key, mean in rank_plots(survey).items()
        ]
    header = [heading, "mean " * bool(trial.days) + format_measure(trial.measure)]
    header += ["AUDPC (%-days)"] * bool(trial.days) + ["95% interval"]
    header += ["group"] * bool(trial.anova)
    rows = []
    for name, mean, audpc, groups in entries[:_MAX_LISTED_ROWS]:
        row = [name, format_percent(mean.value if mean else None)]
        if trial.days:
            row += [format_audpc(audpc.value if audpc else None), format_audpc_range(audpc)]
        else:
            row.append(format_percent_range((mean.low, mean.high) if mean else None))
        rows.append(row + [groups or "-"] * bool(trial.anova))
    lines = [format_table(header, rows)]
    if len(entries) > len(rows):
        lines.append(f"And {len(entries) - len(rows)} more, in {file_name}.")
    if survey.treatments:
        lines.append(describe_test(trial))
    return [*lines, *trial.notes]


def _collect_curves(survey: AnalyzedSurvey, trial: Trial) -> dict[str | None, _Curves]:
    """Return the treatments' curves by site or, without treatments, the plots' curves."""
    curves: dict[str | None, _Curves] = defaultdict(lambda: defaultdict(dict))
    for name, treatment in (survey.treatments or {}).items():
        for point in treatment.curve:
            curves[point.site][name][point.date] = point
    if not survey.treatments:
        for name in rank_plots(survey):
            for summary in map(survey.plots.__getitem__, trial.plots[name].visits):
                if summary.date and (estimate := get_estimate(summary, trial.measure)):
                    curves[None][name][summary.date] = estimate
    return curves
