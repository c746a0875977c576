"""Maps the labels of new data to a model's classes, and rejects the ambiguous ones."""

import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import replace
from difflib import get_close_matches

from kcotton.datasets.class_mappings import merge_class_mappings, select_class_mappings
from kcotton.datasets.dataset import Dataset, normalize_name
from kcotton.datasets.grades import normalize_grade
from kcotton.datasets.healthy import get_healthy_classes
from kcotton.datasets.label_schema import SEPARATOR, Annotation, LabelSchema
from kcotton.utils.arguments import format_argument
from kcotton.utils.errors import KcottonError, suggest_choice

# `Fusarium Wilt` and `fussarium_wilt` are above this ratio; early and late blight are below it.
_SIMILARITY_CUTOFF = 0.85


def check_schema(data_schema: LabelSchema, run_schema: LabelSchema) -> None:
    """Raise if new data has another kind of label or other grades than the run."""
    if (data_schema.kind, data_schema.grades) != (run_schema.kind, run_schema.grades):
        raise KcottonError(
            f"The run has {_describe_schema(run_schema)}, but the new data has "
            f"{_describe_schema(data_schema)}. Give labels of the run's kind, or train a new "
            "model with kcotton run."
        )


def _describe_schema(schema: LabelSchema) -> str:
    kinds = {"single_label": "one class for a photo", "multi_label": "several labels for a photo"}
    grades = f"the grades {', '.join(schema.grades)}" if schema.grades else None
    return " and ".join(filter(None, (kinds.get(schema.kind), grades)))


def split_labels(text: str, schema: LabelSchema) -> list[str]:
    """Return the labels in `text` as a user types it. Only a multi-label schema splits it."""
    parts = text.split(SEPARATOR.strip()) if schema.kind == "multi_label" else [text]
    return [part.strip() for part in parts if part.strip()]


def list_dataset_labels(dataset: Dataset) -> list[str]:
    """Return the labels that occur in the photos or the corrections of `dataset`."""
    texts = [*(photo.label for photo in dataset.photos), *dataset.corrections.values()]
    return dataset.schema.list_classes(texts)


def map_annotation(text: str, schema: LabelSchema, class_by_label: Mapping[str, str]) -> str:
    """Return the canonical `text` with each label replaced by its entry in `class_by_label`.

    In a multi-label schema, an entry may be several classes, or the healthy name for none.
    """
    labels, grade = schema.parse_annotation(text)
    classes = [name for label in labels for name in split_labels(class_by_label[label], schema)]
    if schema.kind == "multi_label":
        classes = [name for name in classes if name != schema.healthy_name]
    return schema.format_annotation(Annotation(tuple(classes), grade))


def map_dataset_labels(dataset: Dataset, class_by_label: Mapping[str, str]) -> Dataset:
    texts = {*(photo.label for photo in dataset.photos), *dataset.corrections.values()}
    mapped_texts = {text: map_annotation(text, dataset.schema, class_by_label) for text in texts}
    return replace(
        dataset,
        photos=[replace(photo, label=mapped_texts[photo.label]) for photo in dataset.photos],
        corrections={key: mapped_texts[text] for key, text in dataset.corrections.items()},
    )


def select_reader_aliases(
    mapping: Mapping[str, str], schema: LabelSchema, classes: Collection[str]
) -> dict[str, str]:
    """Return the entries of `mapping` whose target is a grade or a multi-label healthy name.

    Reading data with `schema` removes or rejects such names, so the reader must rename them.
    """
    class_keys = set(map(normalize_name, classes))
    target_keys = set(map(normalize_grade, schema.grades))
    if schema.kind == "multi_label":
        target_keys.add(normalize_grade(schema.healthy_name))
    return {
        source: target
        for source, target in mapping.items()
        if normalize_grade(target) in target_keys
        and class_keys.isdisjoint(map(normalize_name, (source, target)))
    }


def resolve_schema_labels(
    labels: Collection[str],
    schema: LabelSchema,
    classes: Collection[str],
    mapping: Mapping[str, str],
    stored_mapping: Mapping[str, str],
) -> dict[str, str]:
    """Apply `resolve_labels`, allowing a multi-label target to be healthy or several classes."""
    if schema.kind != "multi_label":
        return resolve_labels(labels, classes, mapping, stored_mapping)
    targets = {
        normalize_name(source): split_labels(target, schema)
        for source, target in merge_class_mappings(stored_mapping, mapping).items()
    }
    parts_by_label = {
        label: parts if len(parts := targets.get(normalize_name(label), [])) > 1 else [label]
        for label in labels
    }
    class_by_part = resolve_labels(
        {part for parts in parts_by_label.values() for part in parts},
        [*classes, schema.healthy_name],
        mapping,
        stored_mapping,
    )
    return {
        label: SEPARATOR.join(class_by_part[part] for part in parts)
        for label, parts in parts_by_label.items()
    }


def check_mapping_keys(mapping: Mapping[str, str], names: Collection[str]) -> None:
    """Raise if a key of `mapping` is neither in `names` nor the target of another entry."""
    valid_keys = {normalize_name(name) for name in names}
    for source in mapping:
        targets = {
            normalize_name(target)
            for other_source, target in mapping.items()
            if other_source != source
        }
        if normalize_name(source) not in valid_keys | targets:
            raise KcottonError(
                f"The data has no class {source!r}. {suggest_choice(source, sorted(names))}"
            )


def resolve_labels(
    labels: Collection[str],
    classes: Collection[str],
    mapping: Mapping[str, str],
    stored_mapping: Mapping[str, str],
) -> dict[str, str]:
    """Return the class of each label: one of `classes`, or a new one.

    Args:
        labels: The labels as the data spells them.
        classes: The model's classes.
        mapping: This command's `--map`. An entry `name=name` confirms that `name` is a new class.
        stored_mapping: The run's mapping from earlier commands, which `mapping` overrides.

    Raises:
        KcottonError: Listing every ambiguous label, with the `--map` options that resolve it.
    """
    class_by_key = {normalize_name(name): name for name in classes}
    explicit_mapping = {normalize_name(source): target for source, target in mapping.items()}
    stored_targets = {
        normalize_name(source): target
        for source, target in stored_mapping.items()
        if normalize_name(target) in class_by_key
    }
    selected_mapping = select_class_mappings(stored_mapping, labels, classes)
    stored_targets |= {normalize_name(label): target for label, target in selected_mapping.items()}
    confirmed_keys = {
        key for key, target in explicit_mapping.items() if key == normalize_name(target)
    }

    targets = {
        label: (stored_targets | explicit_mapping).get(normalize_name(label), label)
        for label in sorted(labels)
    }
    spelling_by_key = {normalize_name(target): target for target in targets.values()} | class_by_key
    new_classes = [name for key, name in spelling_by_key.items() if key not in class_by_key]

    conflicts = []
    for label, target in targets.items():
        key, target_key = normalize_name(label), normalize_name(target)
        if key in class_by_key and key not in explicit_mapping and key != target_key:
            conflicts.append(
                f"{label!r} is a class of the model, but the run maps it to {target!r}. Add "
                f"{_format_mapping(label, target)} or {_format_mapping(label, label)}."
            )
        if target_key in class_by_key or target_key in confirmed_keys:
            continue
        if similar_class := find_similar_class(target, classes):
            question = f"Is {target!r} the model's class {similar_class!r}?"
        elif similar_class := _find_earlier_variant(spelling_by_key[target_key], new_classes):
            question = f"Is {target!r} the data's class {similar_class!r}?"
        else:
            continue
        conflicts.append(
            f"{question} If so, add {_format_mapping(label, similar_class)}. "
            f"If it is a new class, add {_format_mapping(target, target)}."
        )
    if conflicts:
        raise KcottonError("\n".join(conflicts))
    return {label: spelling_by_key[normalize_name(target)] for label, target in targets.items()}


def _format_mapping(label: str, target: str) -> str:
    return format_argument("mapping", {label: target})


def find_similar_class(name: str, classes: Collection[str]) -> str | None:
    """Return the member of `classes` that has a similar spelling or is healthy like `name`."""
    class_by_normal_form = {
        _strip_accents_and_separators(class_name): class_name for class_name in classes
    }
    matches = get_close_matches(
        _strip_accents_and_separators(name), class_by_normal_form, 1, _SIMILARITY_CUTOFF
    )
    if matches:
        return class_by_normal_form[matches[0]]
    return (
        next(iter(get_healthy_classes(list(classes))), None)
        if get_healthy_classes([name])
        else None
    )


def _find_earlier_variant(name: str, names: list[str]) -> str | None:
    """Return the first name before `name` that differs from it only in accents or separators."""
    earlier_names, normal_form = names[: names.index(name)], _strip_accents_and_separators(name)
    return next(
        (
            candidate
            for candidate in earlier_names
            if _strip_accents_and_separators(candidate) == normal_form
        ),
        None,
    )


def _strip_accents_and_separators(name: str) -> str:
    """Return `normalize_name(name)` without accents or separators."""
    decomposed = unicodedata.normalize("NFKD", normalize_name(name)).replace("_", "")
    return "".join(char for char in decomposed if not unicodedata.combining(char))
