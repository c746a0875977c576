"""Prints predictions as they are computed, so that memory does not grow with their number."""

import json
import sys
from collections.abc import Iterable

from kcotton.inference.prediction import Prediction, PredictionColumns
from kcotton.inference.predictor import Predictor
from kcotton.recipe.catalog import NOT_SURE
from kcotton.utils.spreadsheets import BYTE_ORDER_MARK, write_rows
from kcotton.utils.terminal import replace_control_characters


def print_text(predictions: Iterable[Prediction]) -> None:
    for prediction in predictions:
        print(replace_control_characters(f"{prediction.path}: {prediction.verdict}"))


def print_json(predictions: Iterable[Prediction], predictor: Predictor) -> None:
    separator = "["
    for prediction in predictions:
        print(
            separator, json.dumps(prediction.as_dict(predictor.measures_severity)), sep="", end=""
        )
        separator = ",\n"
    print("]")


def print_csv(predictions: Iterable[Prediction], predictor: Predictor, paths: list[str]) -> None:
    columns = PredictionColumns(predictor.classes, predictor.schema, predictor.measures_severity)
    texts = (*columns.headings, predictor.schema.healthy_name, *paths)
    if not all(map(str.isascii, texts)) and not sys.stdout.isatty():
        sys.stdout.write(BYTE_ORDER_MARK)
    rows = (_create_csv_row(prediction, columns) for prediction in predictions)
    write_rows(sys.stdout, columns.headings, rows)


def _create_csv_row(prediction: Prediction, columns: PredictionColumns) -> list[object]:
    path, label, *cells = columns.create_row(prediction)
    return [
        replace_control_characters(path),
        (label or NOT_SURE) if prediction.is_readable else None,
        *(round(cell, 6) if isinstance(cell, float) else cell for cell in cells),
    ]
