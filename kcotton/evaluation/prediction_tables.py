"""The rows of `predictions.csv` and `answers.csv`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kcotton.evaluation.held_out import HeldOut
from kcotton.recipe.catalog import NOT_SURE
from kcotton.utils.spreadsheets import append_class_columns


class CsvTable(NamedTuple):
    header: list[str]
    rows: Sequence[Sequence[object]]


def build_predictions_table(held_out: HeldOut, has_folds: bool) -> CsvTable:
    """Return each file's annotation, prediction, fold and probabilities."""
    columns = _get_prediction_columns(held_out)
    columns["fold"] = held_out.folds if has_folds else np.full(len(held_out.paths), "")
    names = [name for output in held_out.outputs.distinct for name in output.names]
    header = append_class_columns(list(columns), names)
    probabilities = held_out.scores.all_probabilities.round(6)
    return _create_table(header, [*columns.values(), *probabilities.T])


def build_answers_table(held_out: HeldOut) -> CsvTable:
    """Return each file's annotation, prediction, answer after abstention, and groups."""
    columns = _get_prediction_columns(held_out)
    predicted = columns["predicted" if "predicted" in columns else "predicted_grade"]
    columns["answer"] = np.where(held_out.scores.sure, predicted, NOT_SURE)
    columns |= {"copies": held_out.copies, "unit": held_out.units}
    return _create_table(list(columns), list(columns.values()))


def _get_prediction_columns(held_out: HeldOut) -> dict[str, np.ndarray]:
    primary, grades = held_out.outputs.primary, held_out.outputs.grades
    columns = {"path": held_out.paths}
    if primary is not grades:
        columns |= {"label": primary.true_texts, "predicted": primary.predicted_texts}
    if grades:
        names = np.array(grades.schema.grades)
        columns["grade"] = np.where(grades.has_target, names[grades.true_indices], "")
        columns["predicted_grade"] = names[grades.predicted_indices]
        columns["expected_grade"] = np.asarray(held_out.scores.expected_grades).round(4)
    return columns


def _create_table(header: list[str], columns: Sequence[np.ndarray]) -> CsvTable:
    return CsvTable(header, list(zip(*(column.tolist() for column in columns), strict=True)))
