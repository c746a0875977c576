"""The class mappings that a run accumulates from `data.aliases` and `teach --map`."""

from collections.abc import Iterable, Mapping

from kcotton.datasets.dataset import get_canonical_spellings, normalize_name
from kcotton.utils.errors import KcottonError, suggest_choice


def apply_aliases(labels: set[str], aliases: Mapping[str, str]) -> dict[str, str]:
    """Return the class of each label, after applying `aliases` and unifying spellings."""
    keys = {normalize_name(label) for label in labels}
    for alias in aliases:
        if normalize_name(alias) not in keys:
            raise KcottonError(
                f"The data has no class {alias!r}. {suggest_choice(alias, sorted(labels))}"
            )
    target_by_key = {normalize_name(alias): target for alias, target in aliases.items()}
    aliased_labels = {label: target_by_key.get(normalize_name(label), label) for label in labels}
    canonical_spellings = get_canonical_spellings(aliased_labels.values())
    return {label: canonical_spellings[name] for label, name in aliased_labels.items()}


def merge_class_mappings(older: Mapping[str, str], newer: Mapping[str, str]) -> dict[str, str]:
    """Merge two mappings from labels to classes. For a shared label, `newer` overrides `older`."""
    items = (*older.items(), *newer.items())
    return dict({normalize_name(label): (label, target) for label, target in items}.values())


def select_class_mappings(
    mappings: Mapping[str, str], labels: Iterable[str], classes: Iterable[str]
) -> dict[str, str]:
    """Return the class that `mappings` gives each of `labels` that is not itself in `classes`.

    A chain is followed, since a later run may have renamed the target of an earlier mapping.
    """
    targets = {normalize_name(label): normalize_name(target) for label, target in mappings.items()}
    classes_by_key = {normalize_name(name): name for name in classes}
    class_by_label = {}
    for label in labels:
        key, visited = normalize_name(label), set()
        while key not in classes_by_key and key in targets and key not in visited:
            visited.add(key)
            key = targets[key]
        if visited and key in classes_by_key:
            class_by_label[label] = classes_by_key[key]
    return class_by_label
