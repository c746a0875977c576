"""A survey's tidy tables, with one row for each observation."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from kcotton.datasets.dataset import Design
from kcotton.recipe.catalog import NOT_SURE
from kcotton.surveying.records import (
    OVERALL,
    UNIT_COLUMNS,
    Estimate,
    Incidence,
    Plant,
    PlotSummary,
    Survey,
)
from kcotton.utils.spreadsheets import write_csv

type Row = dict[str, object]
"""Cells by heading."""

TABLE_FILES = ("plots.csv", "incidence.csv", "plants.csv", "photos.csv")
# The headings that identify a phone log, whose other cells describe single photos.
_PHONE_COLUMNS = frozenset({"answer", "confidence", "severity"})


def write_rows(file: Path, rows: Sequence[Row], first_headings: Sequence[str] = ()) -> None:
    """Write `rows` to `file` as CSV, with the union of their keys in first-occurrence order."""
    headings = list(dict.fromkeys(chain(first_headings, *rows)))
    write_csv(file, headings, ([row.get(heading) for heading in headings] for row in rows))


def get_design_cells(plant: Plant) -> Row:
    return {**_get_unit_cells(plant.unit), "plant": plant.name}


def write_tables(directory: Path, survey: Survey, units: Mapping[str, Sequence[Plant]]) -> None:
    """Write `TABLE_FILES` to `directory`. `units` has the plants of each of `survey.plots`."""
    summaries: list[tuple[Row, PlotSummary, Sequence[Plant]]] = [
        (_get_unit_cells(units[name][0].unit), summary, units[name])
        for name, summary in survey.plots.items()
    ]
    summaries += [({"plot": OVERALL, "date": date}, row, []) for date, row in survey.dates.items()]
    summaries.append(({"plot": OVERALL}, survey.overall, []))

    plot_rows, incidence_rows, plant_rows, photo_rows = [], [], [], []
    for design, summary, plants in summaries:
        shared_cells = get_shared_cells(plants)
        severity = dict(summary.severity) if summary.severity else {}
        row = {
            **design,
            **summary.model_dump(include={"photos", "plants", "declined", "checked"}),
            "severity": severity.get("value"),
            "severity_low": severity.get("low"),
            "severity_high": severity.get("high"),
            "unresolved": summary.unresolved,
            "maybe_damaged": summary.maybe_damaged,
            **_get_estimate_cells("any_disease", summary.any_disease),
            **_get_estimate_cells("disease_index", summary.disease_index),
        }
        if survey.grades:
            row["checked_grades"] = summary.checked_grades
        plot_rows.append(append_cells(row, shared_cells))
        for label, incidence in summary.incidence.items():
            row = {**design, "class": label, "corrected": summary.corrected, **dict(incidence)}
            incidence_rows.append(append_cells(row, shared_cells))
        for plant in plants:
            row = _build_plant_row(plant, has_grades=bool(survey.grades))
            plant_rows.append(append_cells(row, get_shared_cells([plant])))
            for leaf in plant.leaves:
                row = {
                    "path": leaf.photo.path,
                    **get_design_cells(plant),
                    "answer": leaf.prediction.label or NOT_SURE,
                    "reason": leaf.prediction.reason,
                    "severity": leaf.prediction.severity,
                }
                if survey.grades:
                    row["answer_grade"] = leaf.prediction.grade
                photo_rows.append(append_cells(row, leaf.photo.other_columns))
    tables = (plot_rows, incidence_rows, plant_rows, photo_rows)
    for name, rows in zip(TABLE_FILES, tables, strict=True):
        # A grade-only model has no classes, and so no rows of incidence.
        write_rows(
            directory / name, rows, () if rows else ("plot", "class", *Incidence.model_fields)
        )


def _get_estimate_cells(name: str, estimate: Estimate | None) -> Row:
    if estimate is None:
        return {}
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def _build_plant_row(plant: Plant, has_grades: bool) -> Row:
    indices = {
        "disease_index": plant.assessment.disease_index,
        "checked_index": plant.checked_index,
    }
    latitude, longitude = plant.position or (None, None)
    return {
        **get_design_cells(plant),
        "photos": len(plant.leaves),
        "answer": plant.assessment.answer or NOT_SURE,
        "checked": plant.checked,
        "severity": plant.assessment.severity,
        "latitude": latitude,
        "longitude": longitude,
        "counted_as": "maybe damaged"
        if plant.assessment.may_be_damaged
        else plant.assessment.counted_as,
        **(indices if has_grades else {}),
    }


def _get_unit_cells(unit: Design) -> Row:
    return {name: getattr(unit, name) for name in UNIT_COLUMNS if getattr(unit, name) is not None}


def get_shared_cells(plants: Sequence[Plant]) -> dict[str, str]:
    """Return the user's other columns that have one non-empty value in all photos of `plants`."""
    rows = [leaf.photo.other_columns for plant in plants for leaf in plant.leaves]
    if not rows or rows[0].keys() >= _PHONE_COLUMNS:
        return {}
    return {
        heading: cell
        for heading, cell in rows[0].items()
        if cell and all(row.get(heading) == cell for row in rows)
    }


def append_cells(row: Row, cells: Mapping[str, str]) -> Row:
    """Return `row` extended with `cells`, adding a suffix to each duplicate heading."""
    result = dict(row)
    for heading, cell in cells.items():
        while heading in result:
            heading += " (source)"
        result[heading] = cell
    return result
