"""Summarizes a dataset, and rejects an untrainable one before any slow work."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from kcotton.datasets.dataset import NOT_A_PHOTO, SPLITS, Dataset, Photo
from kcotton.datasets.grades import MAX_GRADES, is_healthy_grade, parse_grade_number
from kcotton.datasets.healthy import get_healthy_classes, is_healthy_name
from kcotton.datasets.strata import group_by_stratum
from kcotton.recipe.catalog import NOT_SURE
from kcotton.recipe.schema import Split
from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError
from kcotton.utils.plurals import format_count
from kcotton.utils.terminal import format_table, format_truncated_list

MAX_CLASSES = 1000
_MAX_LISTED_CLASSES = 60
_MIN_SUGGESTED_GRADES = 3


def describe_dataset(dataset: Dataset, healthy: Sequence[str] | None = None) -> str:
    """Summarise the classes, the healthy class, the splits, the plots and the skipped files.

    Args:
        dataset: The sample table.
        healthy: The value of `not_sure.healthy`.
    """
    schema, strata = dataset.schema, group_by_stratum(dataset.photos, dataset.schema)
    photos_by_class = strata.classes
    listed_strata = list(photos_by_class.items())[:_MAX_LISTED_CLASSES]
    if schema.kind == "multi_label":
        listed_strata.append((schema.healthy_name, strata.healthy))
    listed_strata += [(f"grade {name}", photos) for name, photos in strata.grades.items()]
    splits = [name for name in SPLITS if any(photo.split == name for photo in dataset.photos)]
    plots = sorted({photo.group for photo in dataset.photos if photo.group})
    header = ["class" if schema.is_plain else "label or grade", "files", *splits]
    if plots:
        header.append("plots")
    rows = []
    for name, photos in listed_strata:
        count_by_split = Counter(photo.split or "train" for photo in photos)
        counts = [len(photos), *(count_by_split[split] for split in splits)]
        if plots:
            counts.append(len({photo.group for photo in photos if photo.group}))
        rows.append([name, *map(str, counts)])

    lines = [format_table(header, rows), *dataset.notes]
    if len(photos_by_class) > _MAX_LISTED_CLASSES:
        lines.insert(1, f"and {len(photos_by_class) - _MAX_LISTED_CLASSES} more classes")
    if schema.kind == "single_label":
        lines.append(_describe_healthy(list(photos_by_class), healthy))
    lines += _describe_grades(dataset, strata.grades) or _suggest_grade_order(dataset)
    lines.append("Your own split is kept." if splits else "No split is given, so one is made.")
    if plots:
        lines.append(
            f"{len(plots)} plants or plots are each kept whole: {format_truncated_list(plots)}."
        )
    skipped_by_reason = defaultdict(list)
    for file in dataset.skipped_files:
        skipped_by_reason[file.reason].append(file.path)
    for reason, paths in skipped_by_reason.items():
        max_listed = 3 if reason == NOT_A_PHOTO else 5
        lines.append(
            f"Left out {format_count(len(paths), 'file')}, {reason}: "
            f"{format_truncated_list(paths, max_listed)}"
        )
    contents = {
        "single_label": [f"in {len(photos_by_class)} classes"],
        "multi_label": [f"with any number of {len(photos_by_class)} labels"],
        "grade_only": [],
    }[schema.kind] + [f"in {len(schema.grades)} ordered grades"] * bool(schema.grades)
    heading = f"Found {len(dataset.photos):,} photos {', and '.join(contents)}."
    return "\n  ".join([heading, *"\n".join(lines).splitlines()])


def _describe_grades(dataset: Dataset, photos_by_grade: dict[str, list[Photo]]) -> list[str]:
    grades = dataset.schema.grades
    if not grades:
        return []
    lines = [f"Grades, from lowest to highest: {', '.join(grades)}."]
    if dataset.schema.kind == "grade_only":
        lines.append(
            f"The lowest grade, {grades[0]}, means no disease."
            if is_healthy_grade(grades[0])
            else "No grade is healthy, since the lowest is neither 0 nor has a healthy name."
        )
    if empty_grades := [name for name, photos in photos_by_grade.items() if not photos]:
        lines.append(f"No photo has grade {', '.join(empty_grades)}, which stays on the scale.")
    if all(map(str.isdecimal, grades)):
        gaps = set(range(int(grades[0]), min(int(grades[-1]), 10))) - set(map(int, grades))
        if 0 < len(gaps) < len(grades) - 1:
            lines.append(
                f"No photo has grade {', '.join(map(str, sorted(gaps)))}. If it is on your scale, "
                "list every grade in data.grade_order."
            )
    if ungraded_count := len(dataset.photos) - sum(map(len, photos_by_grade.values())):
        subject = format_count(ungraded_count, "photo has", "photos have")
        lines.append(f"{subject} no grade, so only the labels are used.")
    return lines


def _suggest_grade_order(dataset: Dataset) -> list[str]:
    """Suggest `data.grade_order` if the classes differ only in a number, as `level_1` does."""
    names = sorted(dataset.classes, key=lambda name: (not is_healthy_name(name), len(name), name))
    stems = [
        "" if parse_grade_number(name) is not None else re.sub(r"\d+", "", name)
        for name in names
        if re.search(r"\d", name)
    ]
    stem, count = Counter(stems).most_common(1)[0] if stems else ("", 0)
    if not dataset.schema.is_plain or count < _MIN_SUGGESTED_GRADES:
        return []
    order = [
        name
        for name in names
        if is_healthy_name(name) or re.sub(r"[\d.,%]+" if not stem else r"\d+", "", name) == stem
    ]
    if len(order) > MAX_GRADES:
        return []
    option = format_setting("data.grade_order", order)
    return [f"The classes are treated as unrelated. If they are ordered grades, add {option}."]


def _describe_healthy(classes: list[str], configured_names: Sequence[str] | None) -> str:
    # The photos given to `teach` may lack a class that the run's setting names.
    names = get_healthy_classes(classes) if configured_names is None else list(configured_names)
    if not names:
        return (
            "There is no healthy class, so each class counts as a disease. If one is healthy, "
            f"add {format_setting('not_sure.healthy', 'CLASS')}."
        )
    origin = (
        "by its name; not_sure.healthy sets another"
        if configured_names is None
        else "not_sure.healthy"
    )
    return f"Healthy class: {format_truncated_list(names)} ({origin})."


def check_counts(dataset: Dataset, settings: Split, has_masks: bool = False) -> None:
    """Raise if the class counts are too low to train. Grouping duplicates can only lower them.

    With `has_masks`, one class is enough, since the model still learns severity.
    """
    schema, strata = dataset.schema, group_by_stratum(dataset.photos, dataset.schema)
    photos_by_class = strata.classes
    if schema.grades:
        check_grade_count(
            [
                name
                for name, photos in strata.grades.items()
                if any(photo.split not in ("val", "test") for photo in photos)
            ]
        )
    if NOT_SURE in photos_by_class:
        raise KcottonError(
            f"{NOT_SURE!r} is the model's own answer, and cannot be a class. Rename it."
        )
    if schema.kind == "multi_label":
        _check_labels_vary(photos_by_class, len(dataset.photos))
    if schema.kind == "single_label" and len(photos_by_class) < (1 if has_masks else 2):
        description = f"only {next(iter(photos_by_class))!r}" if photos_by_class else "none"
        raise KcottonError(
            f"Training needs at least two classes, and there is {description}."
            + (
                f" To learn only the grades, add {format_setting('data.label_column', 'none')}."
                if schema.grades
                else ""
            )
        )
    if len(photos_by_class) > MAX_CLASSES:
        raise KcottonError(
            f"There are {len(photos_by_class):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Are these really the labels?"
        )
    for name, photos in photos_by_class.items():
        if any(photo.local for photo in photos):
            continue
        plots = {photo.group for photo in photos if photo.group and settings.by == "group"}
        ungrouped_count = sum(photo.group not in plots for photo in photos)
        if plots and len(plots) + ungrouped_count < len(SPLITS):
            raise KcottonError(
                f"Class {name!r} comes from only "
                f"{format_count(len(plots), 'plant or plot', 'plants or plots')}: "
                f"{format_truncated_list(sorted(plots))}. It needs {len(SPLITS)}, one each to "
                "train, validate and test, or its score would not hold for a new plot. Add photos "
                "from other plots. If these are not plants or plots, add "
                f"{format_setting('data.subfolders', 'ignore')}."
            )
        check_class_size(name, len(plots) + ungrouped_count)
        if all(photo.split in ("val", "test") for photo in photos):
            raise KcottonError(f"Class {name!r} has no photos in the training split.")


def check_class_size(name: str, count: int) -> None:
    """Raise if class `name` has a unit `count` below the number of splits."""
    if count < len(SPLITS):
        raise KcottonError(
            f"Class {name!r} has "
            f"{format_count(count, 'distinct photo or plant', 'distinct photos or plants')}, "
            f"and needs {len(SPLITS)}: "
            "one each to train, validate and test. Add photos or remove the class."
        )


def check_grade_count(training_grades: Sequence[str]) -> None:
    """Raise unless `training_grades`, the distinct grades of the training photos, are several."""
    if len(training_grades) < 2:
        description = f"only grade {training_grades[0]}" if training_grades else "none"
        raise KcottonError(
            f"Training needs at least two grades, and the training photos have {description}. "
            "Add photos, or check data.grade_column and data.grade_order."
        )


def _check_labels_vary(photos_by_label: dict[str, list[Photo]], photo_count: int) -> None:
    if not photos_by_label:
        raise KcottonError("Every photo is healthy. Training needs photos of a disease too.")
    for name, photos in photos_by_label.items():
        if len(photos) == photo_count:
            raise KcottonError(
                f"Every photo has the label {name!r}, so its absence cannot be learnt. Add photos "
                "without it or, if it is no disease, add "
                f"{format_setting('data.aliases', {name: 'healthy'})}."
            )
