"""Infers the role of a directory, file or cell in a dataset from its name."""

import re
from collections.abc import Iterable
from pathlib import Path

from kcotton.datasets.dataset import normalize_name

# English, then Spanish, Portuguese and French.
_SPLIT_WORDS = {
    "train": "train training trainval entrenamiento treino treinamento entrainement entraînement",
    "val": "val valid validation validate dev eval validacion validación validacao validação",
    "test": "test testing prueba teste",
}
_SPLIT_BY_WORD = {word: split for split, words in _SPLIT_WORDS.items() for word in words.split()}
# Words that describe a directory's content type, and not its class.
_GENERIC_WORDS = frozenset(
    "set sets data dataset datasets image images img imgs photo photos pictures folder dir files "
    "split jpg jpeg".split()
)
# A version or a portion of a whole dataset.
_SUBSET_WORDS = frozenset("original originals augmented aug raw resized extra additional".split())
_UNLABELED_WORDS = frozenset({"unlabelled", "unlabeled", "unsorted"})
_PLOT_WORDS = frozenset("plot plant field site block farm row tree parcela planta".split())
MASK_DIRECTORY_NAMES = frozenset({"masks", "labels", "annotations"})


def split_words(name: str) -> list[str]:
    """Split `name` into lowercase words: `TrainData_2024` gives `train`, `data` and `2024`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"\d+|[^\W\d_]+", normalize_name(spaced))


def parse_split_name(name: str) -> str | None:
    """Return the split that the whole name denotes, as `Training Set` or `test_images` does."""
    specific_words = [word for word in split_words(name) if word not in _GENERIC_WORDS]
    return _lookup_split(specific_words[0]) if len(specific_words) == 1 else None


def find_split_name(name: str) -> str | None:
    """Return the only split that the name mentions, as `cotton_train` or `val2017` does."""
    splits = {_lookup_split(word) for word in split_words(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def _lookup_split(word: str) -> str | None:
    return _SPLIT_BY_WORD.get(re.sub("(set|data|images)$", "", word))


def is_generic_name(name: str) -> bool:
    words = split_words(name)
    return bool(words) and _GENERIC_WORDS.issuperset(words)


def find_mask_directories(files: Iterable[Path]) -> set[Path]:
    """Return the ancestors of `files` that are named like `masks/` and lie beside `images/`."""
    parents = {file.parent for file in files}
    directories = parents.union(*(parent.parents for parent in parents))
    image_parents = {
        directory.parent for directory in directories if directory.name.lower() == "images"
    }
    return {
        directory
        for directory in directories
        if directory.name.lower() in MASK_DIRECTORY_NAMES and directory.parent in image_parents
    }


def is_subset_name(name: str) -> bool:
    """Whether the name denotes a subset or version, such as `Original Dataset` or `augmented`."""
    words = set(split_words(name))
    return bool(words & _SUBSET_WORDS) and words <= _SUBSET_WORDS | _GENERIC_WORDS


def is_unlabeled_name(name: str) -> bool:
    return bool(_UNLABELED_WORDS & set(split_words(name)))


def is_plot_name(name: str) -> bool:
    """Whether the name has a form such as `plot3`, `Field A` or `plant_12b`."""
    first_word, *remaining_words = split_words(name) or [""]
    has_only_ids = all(word.isdecimal() or len(word) == 1 for word in remaining_words)
    return first_word in _PLOT_WORDS and bool(remaining_words) and has_only_ids


def is_numbered_name(name: str) -> bool:
    """Whether the name is an id, such as `P-07`, `R1P2` or `2026-05-01`, unlike `2_rust`."""
    words = split_words(name)
    has_number = any(word.isdecimal() for word in words)
    ends_with_id = bool(words) and (words[-1].isdecimal() or len(words[-1]) == 1)
    return (has_number and ends_with_id) or is_plot_name(name)
