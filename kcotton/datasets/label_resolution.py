"""Resolves one `LabelSchema` for all sources, and rewrites their labels as its canonical texts.

A reader leaves names as the user spelt them, under a provisional schema whose grades are unordered.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kcotton.datasets import grades as grade_names
from kcotton.datasets.class_mappings import apply_aliases
from kcotton.datasets.dataset import Dataset, normalize_name
from kcotton.datasets.healthy import get_healthy_classes
from kcotton.datasets.label_schema import (
    SEPARATOR,
    Annotation,
    LabelSchema,
    format_checked_annotation,
)
from kcotton.datasets.tables.labels import split_labels
from kcotton.recipe.schema import Data
from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError
from kcotton.utils.plurals import format_count
from kcotton.utils.terminal import format_truncated_list

type _Annotations = dict[tuple[int, str], Annotation]
"""By the index of a source, and a text in it."""


def resolve_labels(
    parts: list[Dataset],
    settings: Data,
    expected: LabelSchema | None = None,
    healthy: Sequence[str] | None = None,
) -> list[Dataset]:
    """Return `parts` with one schema, and with aliases applied to each label and grade.

    Args:
        parts: The sources, as their readers return them.
        settings: The aliases, the label separator and the order of grades.
        expected: A trained model's schema, which the result must have.
        healthy: The value of `not_sure.healthy`.
    """
    is_multi_label = any(part.schema.kind == "multi_label" for part in parts) or bool(
        settings.label_separator and not all(map(is_stored, parts))
    )
    if expected:
        is_multi_label = expected.kind == "multi_label"
    annotations = _parse_annotations(parts, settings, is_multi_label)
    name_by_spelling = _resolve_spellings(annotations, parts, settings)
    annotations = {
        key: Annotation(
            tuple(sorted({name_by_spelling[label] for label in labels})),
            grade and name_by_spelling[grade],
        )
        for key, (labels, grade) in annotations.items()
    }

    has_grades = any(grade for _, grade in annotations.values())
    if expected:
        schema = expected
    elif is_multi_label:
        schema = LabelSchema(kind="multi_label")
    elif (has_grades or settings.grade_order) and not any(map(all, annotations.values())):
        schema = LabelSchema(kind="grade_only")
    else:
        schema = LabelSchema()
    if not expected and (has_grades or settings.grade_order):
        order = _resolve_grade_order(annotations, parts, settings, schema, name_by_spelling)
        schema = schema.model_copy(update={"grades": order})

    healthy_names: list[str] = []
    if is_multi_label:
        healthy_names = _find_healthy_names(annotations, parts, name_by_spelling, expected, healthy)
        if not expected and healthy_names:
            schema = schema.model_copy(update={"healthy_name": healthy_names[0]})
        if not expected and (settings.label_separator or "").isspace():
            _check_names_are_whole(annotations)
    converter = _Converter(schema, healthy_names, is_expected=expected is not None)
    return [
        converter.convert_dataset(
            part, {text: value for (source, text), value in annotations.items() if source == index}
        )
        for index, part in enumerate(parts)
    ]


def inherit_aliases(
    parts: list[Dataset], settings: Data, run_aliases: Mapping[str, str], schema: LabelSchema
) -> Data:
    """Add the `run_aliases` that turn a name in `parts` into a grade or the absence of labels.

    Each one is noted in its source. The caller maps the other names to the model's classes.
    """
    targets = {*schema.grades, *([schema.healthy_name] if schema.kind == "multi_label" else [])}
    target_keys = set(map(grade_names.normalize_grade, targets))
    excluded_keys = set(map(normalize_name, (*targets, *settings.aliases)))
    target_by_key = {
        normalize_name(name): target
        for name, target in run_aliases.items()
        if grade_names.normalize_grade(target) in target_keys
        and normalize_name(name) not in excluded_keys
    }
    aliases = {}
    for part in parts:
        for name in (*part.classes, *part.schema.grades):
            if target := target_by_key.get(normalize_name(name)):
                aliases[name] = target
                part.notes.append(f"{name!r} is read as {target!r}, from the run's mapping.")
    return settings.model_copy(update={"aliases": aliases | settings.aliases})


def is_stored(dataset: Dataset) -> bool:
    """Whether `dataset` is a run's `photos.zip`, whose schema is final."""
    return bool(dataset.photos and dataset.photos[0].stored_from)


def _parse_annotations(parts: list[Dataset], settings: Data, is_multi_label: bool) -> _Annotations:
    """Parse each distinct text. A photo with no disease gets its source's healthy name."""
    annotations = {}
    for index, part in enumerate(parts):
        for text in {*(photo.label for photo in part.photos), *part.corrections.values()}:
            labels, grade = part.schema.parse_annotation(text)
            if part.schema.kind == "multi_label":
                labels = labels or (part.schema.healthy_name,)
            elif is_multi_label and labels:
                # A directory's name, or a cell of a table from `kcotton review`.
                is_directory = not part.has_table and not is_stored(part)
                separator = settings.label_separator if is_directory else None
                labels = tuple(split_labels(labels[0], separator or SEPARATOR.strip()))
            annotations[index, text] = Annotation(labels, grade)
    return annotations


def _resolve_spellings(
    annotations: _Annotations, parts: list[Dataset], settings: Data
) -> dict[str, str]:
    """Return the final name of each label and grade."""
    labels = {label for annotation in annotations.values() for label in annotation.labels}
    labels |= {part.schema.healthy_name for part in parts if _is_stored_multi_label(part)}
    grades = {grade for part in parts for grade in part.schema.grades}
    aliased_names = apply_aliases(labels | grades, settings.aliases)
    # A grade must not change the spelling of a label that has the same key.
    keys = set(map(normalize_name, labels))
    aliases = {key: name for key, name in settings.aliases.items() if normalize_name(key) in keys}
    return aliased_names | apply_aliases(labels, aliases)


def _is_stored_multi_label(dataset: Dataset) -> bool:
    return is_stored(dataset) and dataset.schema.kind == "multi_label"


def _resolve_grade_order(
    annotations: _Annotations,
    parts: list[Dataset],
    settings: Data,
    schema: LabelSchema,
    name_by_spelling: Mapping[str, str],
) -> tuple[str, ...]:
    """Return `data.grade_order`, the order in `photos.zip`, or else the numbers in the data."""
    names = {grade for _, grade in annotations.values() if grade}
    if settings.grade_order:
        if not names and schema.kind != "grade_only":
            raise KcottonError(
                "data.grade_order is set, but photos with several labels need their grade in a "
                f"column of its own. Name it with {format_setting('data.grade_column', 'HEADING')}."
            )
        return grade_names.validate_grade_order(settings.grade_order)
    stored_orders = {
        tuple(dict.fromkeys(name_by_spelling[grade] for grade in part.schema.grades))
        for part in parts
        if is_stored(part) and part.schema.grades
    }
    if len(stored_orders) == 1:
        return stored_orders.pop()
    return grade_names.infer_grade_order(names.union(*stored_orders))


def _find_healthy_names(
    annotations: _Annotations,
    parts: list[Dataset],
    name_by_spelling: Mapping[str, str],
    expected: LabelSchema | None,
    configured_names: Sequence[str] | None,
) -> list[str]:
    """Return the labels that mean the absence of disease, with the preferred name first."""
    labels = sorted({label for annotation in annotations.values() for label in annotation.labels})
    stored_parts = list(filter(_is_stored_multi_label, parts))
    stored_names = [name_by_spelling[part.schema.healthy_name] for part in stored_parts]
    if configured_names is None:
        # A run has already decided that its classes are diseases.
        diseases = {name for part in stored_parts for name in part.classes}
        names = get_healthy_classes([label for label in labels if label not in diseases])
    elif expected or stored_parts:
        names = list(configured_names)
    else:
        names = get_healthy_classes(labels, configured_names)
    default_name = LabelSchema().healthy_name
    implicit_names = [name_by_spelling.get(default_name, default_name), "none"]
    implicit_names += [expected.healthy_name] if expected else []
    keys = set(map(normalize_name, (*stored_names, *names, *implicit_names)))
    matches = [label for label in labels if normalize_name(label) in keys]
    return [*stored_names, *sorted(matches, key=lambda label: label != default_name)]


def _check_names_are_whole(annotations: _Annotations) -> None:
    """Raise if two labels always occur together, as the words of `leaf spot` would."""
    keys_by_label = defaultdict(set)
    for key, annotation in annotations.items():
        for label in annotation.labels:
            keys_by_label[label].add(key)
    label_by_keys: dict[frozenset[tuple[int, str]], str] = {}
    for label, keys in sorted(keys_by_label.items()):
        if (other_label := label_by_keys.setdefault(frozenset(keys), label)) != label:
            raise KcottonError(
                f"With a space as data.label_separator, {other_label!r} and {label!r} are two "
                "labels, but neither occurs without the other. If they are one name, join its "
                "words with `_`, or separate the labels with `;`."
            )


class _Converter:
    """Converts annotations to the canonical texts of the resolved `schema`."""

    def __init__(self, schema: LabelSchema, healthy: Collection[str], is_expected: bool) -> None:
        self._schema, self._healthy, self._is_expected = schema, healthy, is_expected
        self._grade_by_key = {grade_names.normalize_grade(name): name for name in schema.grades}

    def convert_dataset(self, dataset: Dataset, annotations: Mapping[str, Annotation]) -> Dataset:
        texts = {text: self._convert(annotations[text]) for text in sorted(annotations)}
        photos, skipped = [], dict(dataset.skipped)
        for photo in dataset.photos:
            if text := texts[photo.label]:
                photos.append(replace(photo, label=text))
            elif labels := annotations[photo.label].labels:
                skipped[photo.path] = f"{labels[0]!r} is not one of the ordered grades"
            else:
                skipped[photo.path] = "a grade, but no label"
        if dataset.photos and not photos:
            raise KcottonError(self._describe_mismatch(annotations.values()))
        corrections = {key: texts[text] for key, text in dataset.corrections.items() if texts[text]}
        return replace(
            dataset,
            photos=photos,
            skipped=skipped,
            corrections=corrections,
            notes=dataset.notes + self._describe_decisions(dataset, annotations),
            schema=self._schema,
        )

    def _convert(self, annotation: Annotation) -> str:
        """Return the canonical text, or "" if the photo is left out."""
        labels, grade = annotation
        if self._schema.kind == "grade_only":
            if grade is None and not self._is_grade(labels[0]):
                return ""
            grade = grade or labels[0]
            labels = ()
        elif not labels:
            return ""
        elif self._schema.kind == "multi_label":
            labels = tuple(label for label in labels if label not in self._healthy)
        elif len(labels) > 1:
            raise KcottonError(
                f"A photo has the labels {format_truncated_list(labels)}, but the model gives each "
                "photo one class. Keep the main disease, or train a new model on this data."
            )
        grade = self._get_grade(grade) if grade and self._schema.grades else None
        return format_checked_annotation(self._schema, Annotation(labels, grade))

    def _is_grade(self, label: str) -> bool:
        """Whether a class is a grade, even a misspelt one, and not another condition."""
        return grade_names.resembles_grade(label, self._schema.grades)

    def _get_grade(self, name: str) -> str:
        if grade := self._grade_by_key.get(grade_names.normalize_grade(name)):
            return grade
        origin = "the model's grades" if self._is_expected else "data.grade_order"
        remedy = "Correct it" if self._is_expected else "Add it there, correct it"
        raise KcottonError(
            f"The grade {name!r} is not in {origin}: {', '.join(self._schema.grades)}. {remedy}, "
            "or rename it with data.aliases. If a column mixes grades with other conditions, "
            "name it in data.label_column instead of data.grade_column, which leaves those out."
        )

    def _describe_mismatch(self, annotations: Collection[Annotation]) -> str:
        labels = sorted({label for annotation in annotations for label in annotation.labels})
        if not labels:
            return (
                "A source has only grades, but labels are needed too. Name its labels with "
                f"{format_setting('data.label_column', 'HEADING')}."
            )
        return (
            f"A source's classes ({format_truncated_list(labels)}) are not among the grades "
            f"({', '.join(self._schema.grades)}). Name its grades with data.grade_column, rename "
            "them with data.aliases, or correct data.grade_order."
        )

    def _describe_decisions(
        self, dataset: Dataset, annotations: Mapping[str, Annotation]
    ) -> list[str]:
        notes = []
        if dataset.schema.grades and not self._schema.grades:
            notes.append("The grades are not used, since the model has none.")
        label_sets = [set(annotations[photo.label].labels) for photo in dataset.photos]
        healthy_names = set(self._healthy).intersection(set().union(*label_sets))
        names = format_truncated_list(list(map(repr, sorted(healthy_names))))
        if healthy_names - {LabelSchema().healthy_name}:
            notes.append(f"Labels that mean no disease: {names} (not_sure.healthy sets others).")
        if mixed_count := sum(
            bool(labels & healthy_names and labels - healthy_names) for labels in label_sets
        ):
            photos = format_count(mixed_count, "photo")
            notes.append(f"Counted {photos} with {names} and a disease as diseased.")
        return notes
