"""Toy photos with several labels and a grade, and a table of them for each label schema."""

import csv
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from kcotton.datasets.synthetic import draw_leaf

SPOT_COLORS = {"mildew": (235, 235, 225), "rust": (215, 95, 20)}
GRADES = ("0", "1", "2", "3")
PHOTO_COUNT, NEW_PHOTO_COUNT = 48, 12
SCHEMA_SETTINGS = {
    "labels_grade": {"data.label_separator": ";", "data.grade_column": "grade"},
    "grade": {"data.grade_column": "grade"},
    "labels": {"data.label_separator": ";"},
    "class_grade": {"data.grade_column": "grade"},
}
"""The recipe settings that read `NAME.csv`. Default tests use only the first two."""


class ToyRow(NamedTuple):
    path: str
    labels: tuple[str, ...]
    grade: str


def list_toy_rows(directory="images", count=PHOTO_COUNT):
    """Cycle through healthy (grade 0), mildew, rust and both, and through grades 1 to 3."""
    combinations = [(), ("mildew",), ("rust",), ("mildew", "rust")]
    return [
        ToyRow(
            f"{directory}/{index:02}.png",
            combinations[index % 4],
            GRADES[1 + index // 4 % 3] if index % 4 else GRADES[0],
        )
        for index in range(count)
    ]


def draw_spotted_leaf(row, rng):
    """Return a leaf with spots of each label's color, whose area increases with the grade."""
    pixels, _ = draw_leaf("healthy", rng)
    for label in row.labels:
        for x, y in rng.integers(75, 180, (4 * int(row.grade) // len(row.labels), 2)).tolist():
            cv2.circle(pixels, (x, y), 6 + 3 * int(row.grade), SPOT_COLORS[label], -1)
    return pixels


def write_toy_table(file, rows, schema_name):
    """Write the columns of `rows` that the schema `schema_name` has."""
    separator = ";" if schema_name.startswith("labels") else "_and_"
    headings = ["path"]
    headings += ["label"] if schema_name != "grade" else []
    headings += ["grade"] if schema_name != "labels" else []
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, headings, extrasaction="ignore")
        writer.writeheader()
        for row in rows:
            label = separator.join(row.labels) or "healthy"
            writer.writerow({"path": row.path, "label": label, "grade": row.grade})
    return file


def generate_toy_tasks(directory: Path):
    """Write `images/`, a table of them for each schema, and `new/`, which no table lists."""
    rows = list_toy_rows()
    for index, row in enumerate([*rows, *list_toy_rows("new", NEW_PHOTO_COUNT)]):
        (directory / row.path).parent.mkdir(parents=True, exist_ok=True)
        pixels = draw_spotted_leaf(row, np.random.default_rng([25, index]))
        Image.fromarray(pixels).save(directory / row.path, compress_level=1)
    for schema_name in SCHEMA_SETTINGS:
        write_toy_table(directory / f"{schema_name}.csv", rows, schema_name)
