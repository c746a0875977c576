"""The documented meanings of pixel values, colours and class names in masks."""

from collections.abc import Collection, Mapping, Sequence

from kcotton.annotations.label_maps import BACKGROUND, IGNORE, LEAF, LESION
from kcotton.annotations.rasters import TRANSPARENT, get_color, get_number
from kcotton.datasets.directory_names import split_words

_LEAF_NOUNS = frozenset({"leaf", "leaves", "leafs", "folha", "hoja", "feuille", "blade"})
_LEAF_WORDS = _LEAF_NOUNS | {"healthy", "whole", "outline", "area", "tissue"}
_BACKGROUND_WORDS = frozenset({"background", "bg", "ground", "unlabeled", "unlabelled"})
_IGNORE_WORDS = frozenset({"ignore", "void"})
# These objects are not lesions; the user must declare whether they count as leaf.
_OTHER_OBJECTS = frozenset(
    "stem petiole vein hole shadow hand finger ruler coin soil plant other".split()
)
_VOID_NUMBER = 255
_MIN_MIDDLE_GRAY = 16


def get_base_name(name: str) -> str:
    """Return `name` normalized and without numbers: `leaf` for `Leaf1` or `leaf_02`."""
    return "_".join(word for word in split_words(name) if not word.isdecimal())


def classify_name(name: str) -> int | None:
    """Return the mask class that `name` denotes, or None if it is ambiguous."""
    name_words = get_base_name(name).split("_")
    if _BACKGROUND_WORDS.issuperset(name_words):
        return BACKGROUND
    if _IGNORE_WORDS.issuperset(name_words):
        return IGNORE
    if is_plain_leaf_name(name) or name_words[-1] in _LEAF_NOUNS:
        return LEAF
    return None if (_OTHER_OBJECTS | _LEAF_NOUNS).issuperset(name_words) else LESION


def is_plain_leaf_name(name: str) -> bool:
    """Return whether `name` is unqualified, like `leaf` or `healthy tissue` but not `dead leaf`."""
    name_words = set(get_base_name(name).split("_"))
    return name_words <= _LEAF_WORDS and bool(name_words & (_LEAF_NOUNS | {"healthy"}))


def classify_numbers(codes: Collection[int]) -> dict[int, int] | None:
    """Map `codes` to mask classes by pixel value, or return None if no convention applies.

    0, 1 and 2, or three gray levels, are background, leaf and lesion. Two values are background and
    lesion.
    """
    numbers = sorted({get_number(code) or 0 for code in codes})
    if len(numbers) != len(codes) or numbers[:1] != [0]:
        return None
    if len(numbers) <= 2:
        classes = [BACKGROUND, LESION]
    elif numbers in ([0, 1, 2], [0, 1, 2, _VOID_NUMBER]):
        classes = [BACKGROUND, LEAF, LESION, IGNORE]
    elif len(numbers) == 3 and numbers[1] >= _MIN_MIDDLE_GRAY:
        classes = [BACKGROUND, LEAF, LESION]
    else:
        return None
    return {code: classes[numbers.index(get_number(code) or 0)] for code in codes}


def classify_colors(
    codes: Collection[int], codes_by_file: Sequence[Collection[int]]
) -> dict[int, int] | None:
    """Map green `codes` to leaf, and one other color or any reds to lesion; else return None."""
    background_codes = find_background(codes)
    green_codes = {code for code in codes if code not in background_codes and _is_green(code)}
    lesion_codes = set(codes) - background_codes - green_codes
    # Two greens in one mask are two classes; in different masks, both denote leaf.
    if not background_codes or any(
        len(green_codes.intersection(file_codes)) > 1 for file_codes in codes_by_file
    ):
        return None
    if len({get_color(code) for code in lesion_codes}) > 1 and not all(map(_is_red, lesion_codes)):
        return None
    return _invert_class_codes(
        {BACKGROUND: background_codes, LEAF: green_codes, LESION: lesion_codes}
    )


def classify_foreground(codes: Collection[int]) -> dict[int, int] | None:
    """Map black or transparent `codes` to background and all others to lesion."""
    background_codes = {code for code in codes if code == TRANSPARENT} or {
        code for code in codes if get_color(code) == (0, 0, 0) or get_number(code) == 0
    }
    return (
        _invert_class_codes({BACKGROUND: background_codes, LESION: set(codes) - background_codes})
        if background_codes
        else None
    )


def find_background(codes: Collection[int]) -> set[int]:
    """Return the background codes: transparent if present, else black, else white."""
    if TRANSPARENT in codes:
        return {TRANSPARENT}
    gray_codes = [code for code in codes if max(get_color(code)) - min(get_color(code)) <= 8]
    black_codes = {code for code in gray_codes if max(get_color(code)) <= 40}
    return black_codes or {code for code in gray_codes if min(get_color(code)) >= 225}


def _is_red(code: int) -> bool:
    red, green, blue = get_color(code)
    return red > 2 * max(green, blue)


def _is_green(code: int) -> bool:
    red, green, blue = get_color(code)
    return green > 1.15 * max(red, blue)


def _invert_class_codes(codes_by_class: Mapping[int, set[int]]) -> dict[int, int]:
    return {code: label for label, codes in codes_by_class.items() for code in codes}
