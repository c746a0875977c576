"""Identifies the healthy classes by name."""

import re
from collections.abc import Sequence

from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.directory_names import split_words
from kcotton.utils.errors import KcottonError, suggest_choice

_HEALTHY = frozenset(
    "healthy fresh normal asymptomatic symptomless undamaged sano sana sanas saludable saudável "
    "saudavel sadia sã sain saine gesund sehat здоровый 健康".split()
)
_NEGATIONS = frozenset({"not", "non", "no", "un", "não", "nao"})
_DISEASE = (
    "(?:disease[sd]?|symptom(?:s|atic)?|infect(?:ed|ion)|damaged?|lesions?|enfermedad|s[ií]ntomas"
    "|doen[cç]as?|maladie)"
)
# The whole name must match: `no_rust` and `pest damage, no disease` are not healthy.
_NO_DISEASE = re.compile(
    r"(?:\d+ )?(?:(?:cotton|leaf) )?"
    rf"(?:(?:no|non|not|un|without|sin|sem|sans) ?(?:visible )?{_DISEASE}|{_DISEASE} ?free)"
    "(?: (?:leaf|leaves|plants?))?"
)
_CONTROLS = frozenset({"control", "controls"})


def is_healthy_name(name: str) -> bool:
    """Whether `name` denotes a healthy class, such as `Fresh leaf` or `no_disease`."""
    return _has_healthy_word(name) or bool(_NO_DISEASE.fullmatch(" ".join(split_words(name))))


def _has_healthy_word(name: str) -> bool:
    name_words = set(split_words(name))
    return bool(name_words & _HEALTHY) and not name_words & _NEGATIONS


def get_format_1_healthy_classes(classes: Sequence[str]) -> list[str]:
    """Return the healthy `classes` by the rule of format 1, whose models do not store them."""
    return list(filter(_has_healthy_word, classes))


def get_healthy_classes(
    classes: Sequence[str], configured_names: Sequence[str] | None = None
) -> list[str]:
    """Return the `classes` in `configured_names` or, if it is None, those with a healthy name."""
    if configured_names is None:
        # If a healthy class exists, `control` more likely denotes untreated, diseased plants.
        control_classes = [name for name in classes if normalize_name(name) in _CONTROLS]
        return list(filter(is_healthy_name, classes)) or control_classes
    class_by_key = {normalize_name(name): name for name in classes}
    for name in configured_names:
        if normalize_name(name) not in class_by_key:
            raise KcottonError(
                f"not_sure.healthy names {name!r}, which is no class. "
                f"{suggest_choice(name, classes)}"
            )
    return [class_by_key[normalize_name(name)] for name in configured_names]
