"""Normalizes the names of grades, and resolves their order."""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches

from kcotton.datasets.dataset import Dataset, get_canonical_spellings, normalize_name
from kcotton.datasets.healthy import get_healthy_classes, is_healthy_name
from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError
from kcotton.utils.terminal import format_truncated_list

MAX_GRADES = 30
# `sever` and `severe`, or `rust_level_3` and `rust_level_4`, are above this ratio.
_SIMILARITY_CUTOFF = 0.8


def parse_grade_number(name: str) -> float | None:
    """Return the non-negative number that `name` spells, as in `2`, `2.0`, `2,5` or `25%`."""
    match = re.fullmatch(r"(\d{1,9}(?:[.,]\d+)?) ?%?", name.strip())
    return float(match[1].replace(",", ".")) if match else None


def normalize_grade(name: str) -> str:
    """Return a key that is equal for `2`, `02`, `2.0` and `Grade 2`, and ignores case."""
    name = re.sub(r"^grade[\s_-]*(?=\d)|^grade\s+", "", name.strip(), flags=re.IGNORECASE)
    number = parse_grade_number(name)
    return normalize_name(name) if number is None else f"{number:.10g}"


def is_healthy_grade(name: str) -> bool:
    return normalize_grade(name) in ("0", "none") or is_healthy_name(name)


def find_healthy_texts(dataset: Dataset, configured_names: Sequence[str] | None) -> set[str]:
    """Return the values of `Photo.label` that are healthy, given `not_sure.healthy`."""
    schema, texts = dataset.schema, {photo.label for photo in dataset.photos}
    annotations = {text: schema.parse_annotation(text) for text in texts}
    if schema.kind == "grade_only":
        grades = list(filter(is_healthy_grade, schema.grades[:1]))
        if set(map(normalize_grade, configured_names or ())) - set(map(normalize_grade, grades)):
            raise KcottonError(
                "not_sure.healthy does not apply to grades: the lowest is healthy if it is 0 or "
                "has a healthy name. Remove the setting, and rename that grade with data.aliases."
            )
        return {text for text in texts if annotations[text].grade in grades}
    classes = []
    if schema.kind == "single_label":
        classes = get_healthy_classes(dataset.classes, configured_names)
    return {text for text in texts if set(annotations[text].labels) <= set(classes)}


def validate_grade_order(order: Sequence[str]) -> tuple[str, ...]:
    """Return the value of `data.grade_order` with canonical spellings."""
    keys = list(map(normalize_grade, order))
    if len(set(keys)) < len(keys) or not all(keys) or not 2 <= len(keys) <= MAX_GRADES:
        raise KcottonError(
            f"data.grade_order must list 2 to {MAX_GRADES} different grades, as in "
            f"[healthy,mild,severe]. Received: {format_truncated_list(list(map(repr, order)))}."
        )
    spellings = get_canonical_spellings(order)
    return tuple(
        spellings[name] if parse_grade_number(name) is None else key
        for name, key in zip(order, keys, strict=True)
    )


def infer_grade_order(names: Collection[str]) -> tuple[str, ...]:
    """Return the distinct numbers in `names`, ascending. Other names have no implicit order."""
    keys = set(map(normalize_grade, names))
    if words := sorted(
        {name for name in names if parse_grade_number(normalize_grade(name)) is None}
    ):
        raise KcottonError(
            f"The grades {format_truncated_list(list(map(repr, words)))} are not numbers from 0 "
            "up, so their order is unknown. Correct them, or list every grade from lowest to "
            f"highest, as in {format_setting('data.grade_order', ['healthy', 'mild', 'severe'])}."
        )
    if len(keys) > MAX_GRADES:
        raise KcottonError(
            f"data.grade_column has {len(keys)} different values, and the limit is {MAX_GRADES}. "
            "If they are measurements, such as percentages, round them to the levels of a scale."
        )
    return tuple(sorted(keys, key=float))


def resembles_grade(name: str, order: Sequence[str]) -> bool:
    """Whether `name`, which is not in `order`, is likely a misspelt or omitted grade."""
    key, keys = normalize_grade(name), list(map(normalize_grade, order))
    return parse_grade_number(key) is not None or bool(
        get_close_matches(key, keys, 1, _SIMILARITY_CUTOFF)
    )
