"""Divides a survey's plants into plots and dates, and summarizes each and the whole."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kcotton.datasets.dataset import Design
from kcotton.datasets.label_schema import LabelSchema
from kcotton.surveying.grades import describe_grade_scores
from kcotton.surveying.incidence import PLAIN_SCHEMA, SurveyEstimator
from kcotton.surveying.records import UNIT_COLUMNS, Plant, PlotSummary, Survey
from kcotton.utils.plurals import format_count
from kcotton.utils.records import Skipped

_MAX_DECLINED_SHARE = 0.5


def group_units(plants: Sequence[Plant]) -> dict[str, list[Plant]]:
    """Return the plants of each plot and date, by a unique name.

    The name is the plot's if that is unique. Otherwise it has the design values that vary in the
    survey, as in `block 1, plot 2, 2026-07-10`.
    """
    units = defaultdict(list)
    for plant in plants:
        units[plant.unit].append(plant)
    plot_counts = Counter(unit.plot for unit in units)
    columns = [
        column
        for column in UNIT_COLUMNS
        if column == "plot" or len({getattr(unit, column) for unit in units}) > 1
    ]
    plants_by_name: dict[str, list[Plant]] = {}
    for unit, unit_plants in units.items():
        name = str(unit.plot) if plot_counts[unit.plot] == 1 else _format_unit(unit, columns)
        while name in plants_by_name:
            name += "'"
        plants_by_name[name] = unit_plants
    return plants_by_name


def summarize_survey(
    units: dict[str, list[Plant]],
    classes: list[str],
    healthy: list[str],
    with_severity: bool,
    warnings: Sequence[str] = (),
    notes: Sequence[str] = (),
    skipped: Sequence[Skipped] = (),
    schema: LabelSchema = PLAIN_SCHEMA,
) -> Survey:
    """Return the estimates for each unit, each date and the whole survey.

    `units` is the result of `group_units`. The result extends `warnings` and `notes`.
    """
    plants = [plant for unit_plants in units.values() for plant in unit_plants]
    distinct_plants: dict[tuple[str | None, frozenset[str]], Plant] = {}
    for plant in plants:
        digests = frozenset(leaf.photo.digest for leaf in plant.leaves)
        distinct_plants.setdefault((plant.design.date, digests), plant)
    plants_by_date = defaultdict(list)
    for plant in distinct_plants.values():
        plants_by_date[plant.design.date or "(no date)"].append(plant)
    estimator = SurveyEstimator(
        list(distinct_plants.values()), classes, healthy, with_severity, schema
    )
    overall = estimator.summarize_plants(list(distinct_plants.values()))

    def summarize_unit(unit_plants: Sequence[Plant]) -> PlotSummary:
        design = {column: getattr(unit_plants[0].design, column) for column in UNIT_COLUMNS}
        return estimator.summarize_plants(unit_plants).model_copy(update=design)

    warnings, notes = list(warnings), list(notes)
    if overall.declined > _MAX_DECLINED_SHARE * overall.plants and not overall.corrected:
        warnings.append(
            f"The model declined {overall.declined} of {overall.plants} plants, so these figures "
            "rest mostly on its guesses. Check a sample before you use them."
        )
    if schema.grades:
        notes.append(describe_grade_scores(schema))
    if schema.grades and overall.checked and not overall.checked_grades:
        warnings.append(
            "The checked table has no grades, so the disease index is the model's alone."
        )
    if copy_count := sum(len(plant.leaves) - len(plant.photos) for plant in plants):
        notes.append(f"Found {format_count(copy_count, 'repeated file')}. Copies count once.")
    if repeated_count := len(plants) - len(distinct_plants):
        plant_count = format_count(repeated_count, "plant")
        notes.append(f"Found {plant_count} in several plots. Each counts once overall.")
    return Survey(
        warnings=warnings,
        classes=classes,
        healthy=healthy,
        multi_label=schema.kind == "multi_label",
        grades=list(schema.grades),
        plots={name: summarize_unit(unit_plants) for name, unit_plants in units.items()},
        dates={
            date: estimator.summarize_plants(plants_by_date[date])
            for date in sorted(plants_by_date)
            if len(plants_by_date) > 1
        },
        overall=overall,
        notes=notes,
        skipped=list(skipped),
    )


def _format_unit(unit: Design, columns: Sequence[str]) -> str:
    parts = []
    for column in columns:
        if value := getattr(unit, column):
            # Prefix a numeric value with its column name, since it is ambiguous alone.
            parts.append(f"{column} {value}" if value.isdecimal() or column == "block" else value)
    return ", ".join(parts)
