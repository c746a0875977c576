"""A survey's page, and its summary for the terminal."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kcotton.reporting.pages import encode_thumbnail, render_template
from kcotton.reporting.survey_ranking import (
    build_answer,
    format_audpc,
    format_audpc_range,
    format_measure,
    rank_plots,
)
from kcotton.reporting.survey_trial import (
    MAX_CHART_ROWS,
    create_comparison_charts,
    describe_test,
    format_trial_summary,
)
from kcotton.surveying.records import OVERALL, Estimate, Plant, PlotSummary, Survey
from kcotton.surveying.sample_table import SAMPLE_FILE
from kcotton.surveying.trial_progress import select_measure
from kcotton.surveying.trial_records import AnalyzedSurvey
from kcotton.utils.arguments import format_argument
from kcotton.utils.files import write_text
from kcotton.utils.plurals import format_count
from kcotton.utils.terminal import format_percent, format_percent_range, format_table

REPORT_FILE = "report.html"
_MAX_DECLINED_PHOTOS = 24
_MIN_CHECKED_PLANTS = 10
# With more plots, each gets one line, and the terminal lists only the most diseased.
_MAX_DETAILED_PLOTS = 6
_MAX_LISTED_PLOTS = 10
_MAX_TABLE_ROWS = 500


def write_survey_report(
    directory: Path, name: str, survey: AnalyzedSurvey, plants: Sequence[Plant]
) -> None:
    declined_leaves = [
        leaf for plant in plants for leaf in plant.leaves if not leaf.prediction.label
    ]
    positions = defaultdict(list)
    for plant in plants:
        if plant.position:
            positions[plant.checked or plant.assessment.answer or "not sure"].append(plant.position)
    # Strided sampling covers every plot; a prefix would cover only the first.
    stride = max(1, len(declined_leaves) // _MAX_DECLINED_PHOTOS)
    measure = select_measure(survey)
    page, _ = render_template(
        "survey.html",
        title=f"Survey: {name}",
        survey=survey,
        headline=format_headline(survey),
        answer=build_answer(survey),
        charts=create_comparison_charts(survey),
        measure_name=format_measure(measure) if measure else "",
        ranked_plots=rank_plots(survey),
        diseases=rank_diseases(survey),
        basis=describe_basis(survey),
        is_compact=len(survey.plots) > _MAX_DETAILED_PLOTS,
        declined_sample=declined_leaves[::stride][:_MAX_DECLINED_PHOTOS],
        declined_count=len(declined_leaves),
        positions=positions,
        max_chart_rows=MAX_CHART_ROWS,
        max_table_rows=_MAX_TABLE_ROWS,
        describe_test=describe_test,
        encode_thumbnail=encode_thumbnail,
        format_audpc=format_audpc,
        format_audpc_range=format_audpc_range,
        list_totals=list_totals,
    )
    write_text(directory / REPORT_FILE, page)


def rank_diseases(survey: Survey) -> list[str]:
    """Return the diseases that were found, in descending order of overall incidence."""
    values = {
        name: incidence.value
        for name, incidence in survey.overall.incidence.items()
        if incidence.value and name not in survey.healthy
    }
    return sorted(values, key=values.__getitem__, reverse=True)


def list_totals(survey: Survey, plot: PlotSummary) -> dict[str, Estimate]:
    """Return the figures of `plot` that span all diseases, by name."""
    totals = {}
    # With one disease, its own incidence is the same figure.
    if plot.any_disease and len(set(survey.classes) - set(survey.healthy)) != 1:
        totals["any disease"] = plot.any_disease
    if plot.disease_index:
        totals["disease index"] = plot.disease_index
    return totals


def format_headline(survey: Survey) -> str:
    overall = survey.overall
    resolved_count = overall.plants - (0 if overall.corrected else overall.unresolved)
    if not resolved_count:
        return "No plant could be judged"
    population = f"the {format_count(resolved_count, 'plant')}"
    if resolved_count < overall.plants:
        population += " that could be judged"
    period = f", over {len(survey.dates)} dates" if survey.dates else ""
    if diseases := rank_diseases(survey):
        share = format_percent(overall.incidence[diseases[0]].value)
        return f"{diseases[0]} is commonest, on {share} of {population}{period}"
    if overall.any_disease and overall.any_disease.value:
        return f"Disease is on {format_percent(overall.any_disease.value)} of {population}{period}"
    if overall.maybe_damaged and not overall.corrected:
        damage = f"but {overall.maybe_damaged} may be damaged"
        return f"No known disease was found in {population}, {damage}"
    return f"No disease was found in {population}"


def describe_basis(survey: Survey) -> str:
    """Return a description of the assumptions behind the estimates in `survey`."""
    overall = survey.overall
    if not overall.corrected:
        text = "These figures are the model's alone"
        if overall.relabelled:
            text += f", but for {format_count(overall.relabelled, 'photo')} labelled on the phone"
        text += ". Its mistakes bias them, and the intervals do not allow for that."
        if overall.declined:
            text += f" It declined {overall.declined} of {format_count(overall.plants, 'plant')}."
        if imputed_count := overall.declined - overall.unresolved - overall.maybe_damaged:
            text += f" {imputed_count} of those count as the class that they are most like."
        if overall.maybe_damaged:
            text += (
                f" {overall.maybe_damaged} may be damaged, and count neither as healthy nor as a "
                "known disease."
            )
        if overall.unresolved:
            text += f" {overall.unresolved} could not be judged, and only widen the intervals."
        return text
    checked_plants = format_count(overall.checked, "checked plant")
    text = f"The figures are corrected with a random sample of {checked_plants}."
    plots = survey.plots.values()
    if any(0 < plot.checked < min(_MIN_CHECKED_PLANTS, plot.plants) for plot in plots):
        text += f" A plot with under {_MIN_CHECKED_PLANTS} checked plants has wide intervals."
    if unchecked_count := sum(not plot.corrected for plot in plots):
        text += (
            f" For {format_count(unchecked_count, 'plot')} with no checked plant, the figures are "
            "the model's alone. The overall figures assume that it makes the same mistakes there."
        )
    return text


def format_survey_summary(survey: AnalyzedSurvey, output_directory: Path) -> str:
    lines = list(survey.warnings)
    if answer := build_answer(survey):
        lines += [f"{answer.headline}.", *answer.sentences]
    lines += [f"{'Over all plots: ' if answer else ''}{format_headline(survey)}.", ""]
    if survey.trial:
        lines += [*format_trial_summary(survey, survey.trial), ""]
    if len(survey.plots) > _MAX_DETAILED_PLOTS:
        if not survey.trial:
            lines += [_format_plot_list(survey, output_directory), ""]
        latest_date_summaries = [
            (f"{OVERALL} {date}", summary) for date, summary in survey.dates.items()
        ][-1:]
        lines.append(_format_details(survey, [*latest_date_summaries, (OVERALL, survey.overall)]))
    else:
        lines.append(_format_details(survey, [*survey.plots.items(), (OVERALL, survey.overall)]))
    lines.append(describe_basis(survey))
    if not survey.overall.corrected:
        lines.append(
            f"To correct them, label the first quarter of {output_directory / SAMPLE_FILE}, in a "
            "spreadsheet or with kcotton review --sample, and give those labels as "
            f"{format_argument('checked')}."
        )
    if survey.skipped:
        lines.append(
            f"Skipped {format_count(len(survey.skipped), 'file')}, which the report lists."
        )
    return "\n".join([*lines, f"Report: {output_directory / REPORT_FILE}"])


def _format_details(survey: Survey, plots: Sequence[tuple[str, PlotSummary]]) -> str:
    """Return a table with a row for each plot and class."""
    rows = []
    for name, plot in plots:
        counts = [name, str(plot.plants), str(plot.declined)]
        for label, share in plot.incidence.items():
            incidence_range = (
                "-" if plot.corrected else format_percent_range((share.least, share.most))
            )
            rows.append([*counts, label, *_format_estimate(share), incidence_range])
            counts = [""] * 3
        for label, estimate in (
            list_totals(survey, plot) | {"mean severity": plot.severity}
        ).items():
            if estimate:
                rows.append([*counts, f"({label})", *_format_estimate(estimate), ""])
                counts = [""] * 3
    header = ["plot", "plants", "declined", "class", "share", "95% interval", "with the declined"]
    return format_table(header, rows)


def _format_plot_list(survey: AnalyzedSurvey, output_directory: Path) -> str:
    """Return a row for each of the most diseased plots."""
    diseases, rows = rank_diseases(survey), []
    for name, estimate in list(rank_plots(survey).items())[:_MAX_LISTED_PLOTS]:
        if not estimate.value:
            break
        plot = survey.plots[name]
        shares = {label: share for label in diseases if (share := plot.incidence[label].value)}
        commonest = max(shares, key=shares.__getitem__, default="-")
        rows.append(
            [name, str(plot.plants), str(plot.declined), *_format_estimate(estimate), commonest]
        )
    footer = f"All {len(survey.plots)} plots are in {output_directory / 'plots.csv'}."
    measure = select_measure(survey)
    header = ["most diseased plots", "plants", "declined"]
    header += [format_measure(measure) if measure else "", "95% interval", "commonest"]
    return f"{format_table(header, rows)}\n{footer}" if rows else footer


def _format_estimate(estimate: Estimate) -> list[str]:
    return [format_percent(estimate.value), format_percent_range((estimate.low, estimate.high))]
