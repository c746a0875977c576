"""`survey`, which estimates incidence and severity from a field's photos."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from kcotton.active_learning.merge import match_known_spellings
from kcotton.api.arguments import (
    PathLike,
    Source,
    check_dict,
    check_optional_path,
    check_path,
    check_source,
    check_string,
)
from kcotton.datasets.class_mappings import apply_aliases, select_class_mappings
from kcotton.datasets.healthy import is_healthy_name
from kcotton.datasets.label_schema import Annotation
from kcotton.datasets.sources import get_source_name, open_survey_samples
from kcotton.inference.prediction import list_healthy_labels
from kcotton.inference.predictor import find_model_file, open_predictor
from kcotton.reporting.findings import compute_findings
from kcotton.reporting.survey import REPORT_FILE, format_survey_summary, write_survey_report
from kcotton.storage.run_directory import RunDirectory, find_enclosing_run
from kcotton.surveying.checked_labels import parse_annotations
from kcotton.surveying.outputs import stage_outputs
from kcotton.surveying.phone_logs import apply_phone_logs
from kcotton.surveying.plants import group_plants, score_photos
from kcotton.surveying.records import Plant
from kcotton.surveying.sample_table import (
    ORDER_FILE,
    SAMPLE_FILE,
    LabelledRow,
    build_sample,
    identify_photos,
    read_rows,
    read_sample_order,
    select_labelled_rows,
)
from kcotton.surveying.sampling import SampleOrder, apply_checked_labels, extend_order
from kcotton.surveying.summary import group_units, summarize_survey
from kcotton.surveying.tables import TABLE_FILES, write_rows, write_tables
from kcotton.surveying.trial import analyze_trial
from kcotton.surveying.trial_tables import TRIAL_TABLE_FILES, write_trial_tables
from kcotton.utils.arguments import format_argument
from kcotton.utils.environment import read_environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_digest, read_json, remove_path, write_record
from kcotton.utils.progress import log_info, log_warning
from kcotton.utils.report import Report

MAX_PHOTOS = 100_000
_RECORD_FILE = "survey.json"
_MODEL_ID_LENGTH = 16


def survey(
    model: PathLike,
    data: Source,
    checked: PathLike | None = None,
    out: PathLike | None = None,
    mapping: Mapping[str, str] | None = None,
    columns: Mapping[str, str] | None = None,
    rescore: bool = False,
) -> Report:
    """Estimate each plot's incidence, and its disease index and severity if the model gives them.

    Args:
        model: A run directory, a `.keras` file or a `.tflite` file.
        data: A directory with a subdirectory for each plot, a table, a DataFrame, or the phone
            page's zip.
        checked: A table of labels and grades for the first rows of `sample.csv`. They correct the
            estimates.
        out: The directory for the tables and the report. By default it is `surveys/<data>`.
        mapping: The model's class for each checked label that is named otherwise.
        columns: The table's heading for each role, where it is not a usual one. The roles are
            `path`, `site`, `block`, `plot`, `plant`, `date`, `treatment`, `latitude` and
            `longitude`.
        rescore: Score a phone zip's photos again, even if this model made the logged answers.

    Returns:
        `plots`, with an entry for each plot and date, and `overall`, as `survey.json` holds them.

    Example:
        >>> kcotton.survey("runs/mine", "plots")["plots"]["north"]["incidence"]["blight"]["value"]
    """
    model, source = check_path(model, "model"), Path(check_source(data, "data")).expanduser()
    checked, mapping = check_optional_path(checked, "checked"), check_dict(mapping, "mapping")
    columns = {
        role: check_string(heading, f"columns[{role!r}]")
        for role, heading in check_dict(columns, "columns").items()
    }
    environment = read_environment()
    output_directory = check_optional_path(out, "out") or Path(
        "surveys", get_source_name(str(source))
    )
    _check_output_directory(output_directory, source, checked)
    # A survey into a new directory may be checked with the sample of an earlier one.
    sample_directory = output_directory
    if checked and not (output_directory / _RECORD_FILE).is_file():
        sample_directory = checked.parent
    has_sample = all((sample_directory / name).is_file() for name in (SAMPLE_FILE, _RECORD_FILE))
    stored_order = read_sample_order(sample_directory)

    samples = open_survey_samples(source, environment.cache, columns)
    if len(samples.photos) > MAX_PHOTOS:
        raise KcottonError(f"A survey may hold {MAX_PHOTOS:,} photos, not {len(samples.photos):,}.")
    for note in samples.notes:
        log_info(note)
    predictor, run = open_predictor(model), find_enclosing_run(model)
    schema, classes, healthy = predictor.schema, predictor.classes, predictor.healthy
    sample_rows = read_rows(sample_directory / SAMPLE_FILE, schema) if has_sample else []
    checked_rows = read_rows(checked, schema) if checked else []
    leaves, unreadable = score_photos(samples.photos, predictor)
    if not leaves:
        raise KcottonError(f"No photo could be read. {unreadable[0].path}: {unreadable[0].reason}.")
    leaves, notes = apply_phone_logs(leaves, _compute_model_ids(model, run), rescore)
    plants = group_plants(leaves, predictor.healthy, environment.cache)

    sample_rows = identify_photos(sample_rows, sample_directory, stored_order, plants)
    order = extend_order(_restore_order(stored_order, sample_rows), plants)
    if checked:
        checked_rows = identify_photos(checked_rows, checked.parent, stored_order, plants)
        healthy_labels = list_healthy_labels(schema, healthy)
        known_labels = list(dict.fromkeys([*classes, *healthy_labels]))
        labels = parse_annotations(
            select_labelled_rows(checked_rows, order, plants, str(checked)),
            schema,
            classes,
            healthy_labels,
            list(mapping),
            lambda names: _map_labels(names, mapping, known_labels, run),
            str(checked),
        )
        new_classes = _find_new_classes(labels, plants, known_labels)
        new_healthy = list(filter(is_healthy_name, new_classes))
        plants = apply_checked_labels(
            plants, labels, order, schema, healthy_labels + new_healthy, str(checked)
        )
        classes, healthy = classes + new_classes, [*healthy, *new_healthy]

    units = group_units(plants)
    result = summarize_survey(
        units,
        classes,
        healthy,
        predictor.measures_severity,
        warnings=_get_model_warnings(run, predictor.healthy),
        # The report may be shared, so it omits the directories above the source.
        notes=[note.replace(str(source), source.name or ".") for note in samples.notes] + notes,
        skipped=[*samples.skipped_files, *unreadable],
        schema=schema,
    )
    for note in result.notes[len(samples.notes) :]:
        log_info(note)
    result = analyze_trial(result)
    was_trial = _has_trial_results(output_directory)
    with stage_outputs(output_directory) as staging:
        write_record(staging / _RECORD_FILE, result)
        write_record(staging / ORDER_FILE, order)
        write_rows(staging / SAMPLE_FILE, build_sample(plants, order, sample_rows, schema))
        write_tables(staging, result, units)
        write_survey_report(staging, output_directory.resolve().name, result, plants)
        write_trial_tables(staging, result, units)
    if was_trial and not result.trial:
        for name in TRIAL_TABLE_FILES:
            remove_path(output_directory / name)
    return Report.from_record(
        result, format_survey_summary(result, output_directory), output_directory
    )


def _has_trial_results(directory: Path) -> bool:
    record_file = directory / _RECORD_FILE
    return record_file.is_file() and bool(read_json(record_file).get("trial"))


def _check_output_directory(directory: Path, source: Path, checked: Path | None) -> None:
    if directory.resolve().is_relative_to(source.resolve()):
        raise KcottonError(
            f"{directory} is inside the survey's photos. "
            f"Choose another with {format_argument('out')}."
        )
    has_files = any(not path.name.startswith(".") for path in directory.glob("*"))
    if has_files and not (directory / _RECORD_FILE).is_file():
        raise KcottonError(f"{directory} holds other files. Choose an empty or new directory.")
    output_paths = {
        (directory / name).resolve() for name in (*TABLE_FILES, *TRIAL_TABLE_FILES, REPORT_FILE)
    }
    for file in (source, checked):
        if file and file.resolve() in output_paths:
            raise KcottonError(
                f"The survey would replace {file}. Rename it, or change {format_argument('out')}."
            )


def _restore_order(order: SampleOrder, sample_rows: Sequence[LabelledRow]) -> SampleOrder:
    """Rebuild an empty `order` from `sample_rows`. Version 0.3.0 stored only the rows."""
    digests = {row.path: row.digest for row in sample_rows if row.digest}
    if order.batches or not digests:
        return order
    return SampleOrder(batches=[list(digests.values())], digests=digests)


def _compute_model_ids(model: Path, run: RunDirectory | None) -> set[str]:
    """Return the digest prefixes that identify `model` in the logs of its web export."""
    file = find_model_file(model)
    files = {file, *((run / "export") if run else file.parent).glob("*.tflite")}
    if not run:
        files = {path for path in files if path == file or path.name == "heatmap.tflite"}
    return {
        compute_file_digest(path)[:_MODEL_ID_LENGTH] for path in files if path.suffix != ".keras"
    }


def _map_labels(
    labels: set[str], mapping: Mapping[str, str], classes: list[str], run: RunDirectory | None
) -> dict[str, str]:
    """Return the class of each of `labels`. `mapping` overrides the mappings in `run`."""
    stored_mappings = run.read_class_mappings() if run else {}
    mapping = {**select_class_mappings(stored_mappings, labels, classes), **mapping}
    aliases = apply_aliases(labels, mapping)
    class_names = match_known_spellings(set(aliases.values()), classes, mapping)
    return {label: class_names[aliases[label]] for label in labels}


def _find_new_classes(
    labels: Mapping[str, Annotation], plants: Sequence[Plant], classes: Sequence[str]
) -> list[str]:
    digests = {leaf.photo.digest for plant in plants for leaf in plant.leaves}
    used_labels = {name for digest in digests & labels.keys() for name in labels[digest].labels}
    if new_classes := sorted(used_labels - set(classes)):
        log_warning(
            f"the model lacks the checked classes {', '.join(new_classes)}. They are estimated "
            f"too; if one is an alias of a model class, "
            f"add {format_argument('mapping', {'THEIRS': 'OURS'})}."
        )
    return new_classes


def _get_model_warnings(run: RunDirectory | None, healthy: Sequence[str]) -> list[str]:
    if not run or not run.is_stage_finished("evaluate"):
        return []
    evaluation = run.read_evaluation()
    held_out = run.read_held_out()[evaluation.headline]
    findings = compute_findings(run.read_audit(), evaluation, held_out, healthy)
    if findings.grade != "poor":
        return []
    return [f"The model's own report says: {findings.headline}. {' '.join(findings.reasons)}"]
