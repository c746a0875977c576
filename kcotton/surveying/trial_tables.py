"""A trial's tidy tables, with one row for each observation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from kcotton.surveying.records import Estimate, Plant
from kcotton.surveying.tables import Row, append_cells, get_shared_cells, write_rows
from kcotton.surveying.trial_progress import group_by
from kcotton.surveying.trial_records import AnalyzedSurvey
from kcotton.utils.spreadsheets import write_csv

# Each table's leading headings, which it has even without rows.
_KEY_HEADINGS = {
    "audpc.csv": ["plot"],
    "treatments.csv": ["treatment"],
    "curves.csv": ["treatment", "date"],
    "comparisons.csv": ["first", "second"],
}
TRIAL_TABLE_FILES = tuple(_KEY_HEADINGS)


def write_trial_tables(
    directory: Path, survey: AnalyzedSurvey, units: Mapping[str, Sequence[Plant]]
) -> None:
    """Write `TRIAL_TABLE_FILES` to `directory`, if `survey` has a trial.

    `units` has the plants of each of `survey.plots`.
    """
    if not (trial := survey.trial):
        return
    measure = {"measure": trial.measure.label or trial.measure.kind}
    plot_rows, treatment_rows, curve_rows = [], [], []
    for plot in trial.plots.values():
        row = {
            **plot.model_dump(include={"site", "block", "plot", "treatment"}, exclude_none=True),
            **measure,
            "visits": len(plot.visits),
            "days": plot.days,
            **_get_estimate_cells("audpc", plot.audpc),
            **_get_estimate_cells("mean", plot.mean),
        }
        plants = [plant for name in plot.visits for plant in units[name]]
        plot_rows.append(append_cells(row, get_shared_cells(plants)))

    plants_by_treatment = group_by(
        (plant for plants in units.values() for plant in plants),
        lambda plant: plant.design.treatment,
    )
    for name, treatment in (survey.treatments or {}).items():
        shared_cells = get_shared_cells(plants_by_treatment[name])
        row = {
            "treatment": name,
            **measure,
            "rank": treatment.rank,
            "plots": treatment.plots,
            **_get_estimate_cells("audpc", treatment.audpc),
            **_get_estimate_cells("mean", treatment.mean),
            "groups": treatment.groups,
        }
        treatment_rows.append(append_cells(row, shared_cells))
        for point in treatment.curve:
            row = {
                "treatment": name,
                **point.model_dump(include={"site", "date"}, exclude_none=True),
                **measure,
                **point.model_dump(exclude={"site", "date"}),
            }
            curve_rows.append(append_cells(row, shared_cells))

    comparison_rows: list[Row] = [
        {
            "first": pair.first,
            "second": pair.second,
            **measure,
            **_get_estimate_cells("audpc_difference", pair if trial.days else None, trial.days),
            **_get_estimate_cells("mean_difference", pair),
            "p_value": pair.p_value,
            "differs": pair.differs,
        }
        for pair in trial.comparisons
    ]
    tables = (plot_rows, treatment_rows, curve_rows, comparison_rows)
    for (name, headings), rows in zip(_KEY_HEADINGS.items(), tables, strict=True):
        if rows:
            write_rows(directory / name, rows)
        else:
            write_csv(directory / name, headings, [])


def _get_estimate_cells(heading: str, estimate: Estimate | None, scale: float | None = None) -> Row:
    values = (estimate.value, estimate.low, estimate.high) if estimate else (None,) * 3
    return {
        heading + suffix: None if value is None else value * (scale or 1)
        for suffix, value in zip(("", "_low", "_high"), values, strict=True)
    }
