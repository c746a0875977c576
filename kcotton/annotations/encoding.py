"""Decides once for a source which pixel values, colours and shapes are leaf and which are lesion.

`data.mask_classes` has priority, then a class table, then the documented conventions. If they leave
no plausible reading, or two, the user is asked for `data.mask_classes`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from kcotton.annotations import conventions as conventions
from kcotton.annotations import rasters
from kcotton.annotations.checks import (
    MaskProfile,
    MaskValue,
    SwapLimits,
    check_geometry,
    check_healthy_masks,
    compute_median_severity,
)
from kcotton.annotations.class_tables import ClassTable, Color
from kcotton.annotations.label_maps import (
    BACKGROUND,
    CLASS_NAMES,
    IGNORE,
    LABEL_COLORS,
    LEAF,
    LESION,
)
from kcotton.annotations.rasters import TRANSPARENT, get_color, get_number
from kcotton.datasets.dataset import normalize_name
from kcotton.utils.arguments import format_argument
from kcotton.utils.errors import KcottonError
from kcotton.utils.terminal import format_truncated_list

type Classes = dict[MaskValue, int]
type DeclaredKey = int | Color | str

SETTING = "data.mask_classes"
_MAX_LISTED_VALUES = 12
# A name is stronger evidence than a colour. Numbers are weakest: some tools assign them per file.
_NAMED_LIMITS = SwapLimits(lesion_outline=0.9, extreme_masks=0.25)
_COLOR_LIMITS = SwapLimits(lesion_outline=0.5, extreme_masks=0.25)
_NUMBER_LIMITS = SwapLimits(lesion_outline=0.5, extreme_masks=0)
# When a palette's indices and colours disagree, the geometry decides only below this severity.
_MAX_DECISIVE_SEVERITY = 0.35


class AmbiguousMasksError(KcottonError):
    """The masks cannot be read without `data.mask_classes`, or with the value that it has."""


@dataclass(frozen=True)
class MaskEncoding:
    classes: dict[str, Classes]
    """For each kind of mask in the source, the class of each value."""
    class_names: dict[str, str]
    """The same as text, in the form of `data.mask_classes`."""
    notes: list[str]


class _Interpretation(NamedTuple):
    classes: Classes
    origin: str
    limits: SwapLimits = _NUMBER_LIMITS


def resolve_encoding(
    profiles: Sequence[MaskProfile],
    tables: Sequence[ClassTable],
    mask_classes: Mapping[str, str],
    lesions_only: bool = False,
) -> MaskEncoding:
    """Infer each mask value's class. With `lesions_only`, any color may be lesion."""
    labels = {name: label for label, name in CLASS_NAMES.items()}
    declared_classes = {_parse_key(key): labels[name] for key, name in mask_classes.items()}
    profiles_by_kind = defaultdict(list)
    for profile in profiles:
        profiles_by_kind[profile.kind].append(profile)
    colors = {value for profile in profiles_by_kind.get("color", []) for value in profile.shares}

    encoding, used_keys = MaskEncoding({}, {}, []), set()
    # Binary masks come last, so that an error lists the masks with the most distinct values.
    for kind in sorted(profiles_by_kind, key=lambda kind: (kind == "binary", kind)):
        group = _MaskGroup(profiles_by_kind[kind], colors)
        interpretation = group.resolve_classes(tables, declared_classes, lesions_only)
        used_keys |= {group.find_key(value, declared_classes) for value in group.shares}
        names = {
            group.format_value(value): CLASS_NAMES[interpretation.classes[value]]
            for value in group.shares
        }
        encoding.classes[kind] = interpretation.classes
        encoding.class_names.update(names)
        values_by_class = {
            name: [value for value in names if names[value] == name] for name in labels
        }
        summary = "; ".join(
            f"{name} = {format_truncated_list(values)}"
            for name, values in values_by_class.items()
            if values
        )
        if summary:
            encoding.notes.append(f"Encoding, from {interpretation.origin}: {summary}.")
    if unused_keys := [key for key in mask_classes if _parse_key(key) not in used_keys]:
        encoding.notes.append(
            f"Not used, since no mask has them: {SETTING} {format_truncated_list(unused_keys)}."
        )
    return encoding


def _parse_key(key: str) -> DeclaredKey:
    key = key.strip()
    if match := re.fullmatch(r"#([0-9a-fA-F]{6})", key):
        red, green, blue = bytes.fromhex(match[1])
        return red, green, blue
    if match := re.fullmatch(r"\(?(\d+), ?(\d+), ?(\d+)\)?", key):
        return int(match[1]), int(match[2]), int(match[3])
    return int(key) if key.isdecimal() else normalize_name(key)


class _MaskGroup:
    """The masks of a source that are stored in the same way."""

    def __init__(self, profiles: list[MaskProfile], source_colors: set[MaskValue]) -> None:
        self.profiles, self.kind = profiles, profiles[0].kind
        self.is_blended = any(profile.is_blended for profile in profiles)
        self.aliases = {
            key: alias for profile in profiles for key, alias in profile.aliases.items()
        }
        self.shares = self._aggregate_shares()
        self.codes = [value for value in self.shares if isinstance(value, int)]
        self.has_numbers = self.kind in ("binary", "number")
        if self.kind == "palette":
            # An image optimiser renumbers the palette in each file, so its indices are arbitrary.
            colors = {rasters.pack_color(*get_color(code)) for code in self.codes}
            indices = {get_number(code) for code in self.codes}
            self.has_numbers = len(indices) == len(self.codes) and not colors <= source_colors

    def _aggregate_shares(self) -> dict[MaskValue, float]:
        """Return each value's mean share, and snap the blended masks' thumbnails to the values."""
        shares: dict[MaskValue, float] = defaultdict(float)
        blended_shares: dict[int, float] = defaultdict(float)
        for profile in self.profiles:
            for value, share in profile.shares.items():
                if profile.is_blended:
                    blended_shares[int(value)] += share / len(self.profiles)
                else:
                    shares[value] += share / len(self.profiles)
        if self.is_blended:
            merged_shares = rasters.merge_similar_codes(blended_shares, map(int, shares))
            for code, share in rasters.remove_blends(merged_shares).items():
                shares[code] += share
            for profile in (profile for profile in self.profiles if profile.is_blended):
                codes = np.array(profile.values, "int64")
                profile.values = rasters.snap_codes(codes, map(int, shares)).tolist()
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def format_value(self, value: MaskValue) -> str:
        """Return the `data.mask_classes` key that denotes `value`."""
        if isinstance(value, str):
            return value
        if value == TRANSPARENT:
            return "transparent"
        return str(get_number(value)) if self.has_numbers else f"#{bytes(get_color(value)).hex()}"

    def find_key(self, value: MaskValue, keys: Mapping[DeclaredKey, object]) -> DeclaredKey | None:
        """Return the member of `keys` that refers to `value`, or None."""
        candidates: list[DeclaredKey | None]
        if isinstance(value, str):
            alias = self.aliases.get(value, value)
            candidates = [_parse_key(value), _parse_key(alias), conventions.get_base_name(value)]
        elif value == TRANSPARENT:
            candidates = ["transparent"]
        else:
            color = get_color(value)
            candidates = [get_number(value) if self.has_numbers else None, color]
            if len(set(color)) == 1 and self.kind == "color":
                candidates.append(color[0])
            if self.is_blended:
                distances = {
                    key: math.dist(color, (key,) * 3 if isinstance(key, int) else key)
                    for key in keys
                    if isinstance(key, tuple) or (isinstance(key, int) and self.has_numbers)
                }
                nearby_keys = [key for key in distances if distances[key] < rasters.COLOR_TOLERANCE]
                candidates += sorted(nearby_keys, key=distances.__getitem__)
        return next((key for key in candidates if key is not None and key in keys), None)

    def resolve_classes(
        self,
        tables: Sequence[ClassTable],
        declared_classes: Mapping[DeclaredKey, int],
        lesions_only: bool,
    ) -> _Interpretation:
        """Return the only valid interpretation of the values, or raise `AmbiguousMasksError`."""
        declared: Classes = {
            value: declared_classes[key]
            for value in self.shares
            if (key := self.find_key(value, declared_classes)) is not None
        }
        undeclared = set(self.shares) - set(declared)
        if declared and undeclared <= self._find_background():
            classes = dict.fromkeys(undeclared, BACKGROUND) | declared
            # A setting overrides the geometry checks, but a healthy leaf is never mostly lesion.
            if error_message := check_healthy_masks(self.profiles, classes):
                self._raise_ambiguity_error(
                    f"With the given {SETTING}, {error_message}. Check those photos' labels too."
                )
            return _Interpretation(classes, SETTING)

        if self.kind == "shape":
            names = {value: str(value) for value in self.shares}
            interpretations = [self._interpret_names(names, declared, "the shapes' names")]
        else:
            interpretations = self._interpret_tables(
                tables, declared
            ) or self._interpret_conventions(declared, lesions_only)
        if not interpretations:
            self._raise_ambiguity_error("Nothing declares what their values mean.", declared)
        error_messages = [
            check_healthy_masks(self.profiles, interpretation.classes)
            or check_geometry(self.profiles, interpretation.classes, interpretation.limits)
            for interpretation in interpretations
        ]
        plausible = [
            candidate
            for candidate, error_message in zip(interpretations, error_messages, strict=True)
            if not error_message
        ]
        if not plausible:
            self._raise_ambiguity_error(
                f"Read from {interpretations[0].origin}, {error_messages[0]}.", declared
            )
        if len(plausible) > 1 or (len(interpretations) > 1 and not self._is_decisive(plausible[0])):
            origins = " and ".join(interpretation.origin for interpretation in interpretations)
            self._raise_ambiguity_error(
                f"Their encoding is ambiguous, since {origins} disagree.", declared
            )
        origin = f"{SETTING} and {plausible[0].origin}" if declared else plausible[0].origin
        return plausible[0]._replace(origin=origin)

    def _is_decisive(self, interpretation: _Interpretation) -> bool:
        return (
            any(profile.is_healthy for profile in self.profiles)
            or LEAF not in interpretation.classes.values()
            or compute_median_severity(self.profiles, interpretation.classes)
            < _MAX_DECISIVE_SEVERITY
        )

    def _find_background(self) -> set[MaskValue]:
        """Return the values that default to background."""
        if self.has_numbers:
            return {code for code in self.codes if get_number(code) == 0}
        return set(conventions.find_background(self.codes))

    def _interpret_tables(
        self, tables: Sequence[ClassTable], declared: Classes
    ) -> list[_Interpretation]:
        """Return the distinct interpretations that `tables` give the mask values."""
        interpretations = []
        for table in tables:
            labels = {conventions.classify_name(name) for name in table.names.values()}
            # Any other table lists the photos' classes, and does not describe the masks.
            if BACKGROUND not in labels and "leaf" not in " ".join(table.names.values()).casefold():
                continue
            offset = table.is_list and BACKGROUND not in labels
            entries: dict[DeclaredKey, str] = {
                key + offset if isinstance(key, int) else key: name
                for key, name in table.names.items()
            }
            names: dict[MaskValue, str] = dict.fromkeys(self._find_background(), "background")
            if self.has_numbers and self.kind != "binary":
                names |= {code: "ignore" for code in self.codes if get_number(code) == 255}
            keys = {value: self.find_key(value, entries) for value in self.shares}
            table_names = {value: entries[key] for value, key in keys.items() if key is not None}
            if set(table_names) - self._find_background():
                interpretations.append(
                    self._interpret_names(names | table_names, declared, table.file.name)
                )
        return _deduplicate_interpretations(interpretations)

    def _interpret_names(
        self, names: Mapping[MaskValue, str], declared: Classes, origin: str
    ) -> _Interpretation:
        classes = {
            value: label
            for value, name in names.items()
            if (label := conventions.classify_name(name)) is not None
        } | declared
        if unknown_names := [
            names.get(value, self.format_value(value))
            for value in self.shares
            if value not in classes
        ]:
            self._raise_ambiguity_error(
                f"From {origin}, the class of {format_truncated_list(unknown_names)} is not known.",
                classes,
            )
        for profile in self.profiles:
            # In a mask that also has `leaf`, `dead leaf` may denote lesion or leaf.
            leaf_names = {
                value: names.get(value, "leaf")
                for value in profile.values
                if classes[value] == LEAF
            }
            ambiguous_names = [
                name
                for value, name in leaf_names.items()
                if value not in declared and not conventions.is_plain_leaf_name(name)
            ]
            if (
                ambiguous_names
                and len({conventions.get_base_name(name) for name in leaf_names.values()}) > 1
            ):
                self._raise_ambiguity_error(
                    f"In {profile.name}, {ambiguous_names[0]!r} may be leaf or lesion.", classes
                )
        return _Interpretation(classes, origin, _NAMED_LIMITS)

    def _interpret_conventions(
        self, declared: Classes, lesions_only: bool
    ) -> list[_Interpretation]:
        interpretations = [
            interpretation
            for interpretation in self._apply_conventions(self.codes, lesions_only)
            if declared.items() <= interpretation.classes.items()
        ]
        if declared and not interpretations and LEAF not in declared.values():
            # The setting may name only the extra values, such as `3: ignore` beside 0, 1 and 2.
            undeclared_codes = [code for code in self.codes if code not in declared]
            interpretations = [
                interpretation._replace(classes=interpretation.classes | declared)
                for interpretation in self._apply_conventions(undeclared_codes, lesions_only)
                if {LEAF, LESION} <= set(interpretation.classes.values())
            ]
        return interpretations

    def _apply_conventions(self, codes: list[int], lesions_only: bool) -> list[_Interpretation]:
        interpretations = []
        if self.has_numbers and (classes := conventions.classify_numbers(codes)):
            origin = "the palette indices" if self.kind == "palette" else "the pixel values"
            interpretations.append(_Interpretation(dict(classes.items()), origin))
        if self.kind in ("palette", "color", "layer"):
            codes_by_file = [list(map(int, profile.values)) for profile in self.profiles]
            classes = conventions.classify_colors(codes, codes_by_file)
            if classes and LESION not in classes.values():
                is_kcotton_green = tuple(LABEL_COLORS[LEAF]) in map(get_color, codes)
                # Green-only masks are leaf if they use kcotton's color or a leaf is required.
                classes = (
                    classes if is_kcotton_green or not (lesions_only or interpretations) else None
                )
            if classes:
                interpretations.append(
                    _Interpretation(dict(classes.items()), "the colours", _COLOR_LIMITS)
                )
        if (
            lesions_only
            and not interpretations
            and (classes := conventions.classify_foreground(codes))
        ):
            interpretations.append(
                _Interpretation(dict(classes.items()), "the rule that all paint is lesion")
            )
        return _deduplicate_interpretations(interpretations)

    def _suggest_classes(self) -> Classes:
        """Return heuristic classes from position and area, for the error message's example."""
        classes: Classes = dict.fromkeys(self.shares, LESION)
        if self.kind != "shape":
            border_shares: dict[MaskValue, float] = defaultdict(float)
            for profile in self.profiles:
                for value, layer in profile.get_layers().items():
                    border_shares[value] += rasters.get_border(layer).mean()
            classes[max(border_shares, key=border_shares.__getitem__)] = BACKGROUND
        if self.has_numbers and len(classes) > 3:
            classes |= {
                code: IGNORE for code in self.codes if get_number(code) == 255 and classes[code]
            }
        foreground_values = [value for value in classes if classes[value] == LESION]
        if len(foreground_values) > 1 or (
            foreground_values and self.shares[foreground_values[0]] > 0.15
        ):
            classes[foreground_values[0]] = LEAF
        return classes

    def _raise_ambiguity_error(
        self, reason: str, resolved_classes: Classes | None = None
    ) -> NoReturn:
        classes = self._suggest_classes() | (resolved_classes or {})
        shares: dict[str, float] = defaultdict(float)
        suggested_classes: dict[str, str] = {}
        for value, share in self.shares.items():
            shares[self.format_value(value)] += share
            suggested_classes.setdefault(self.format_value(value), CLASS_NAMES[classes[value]])
        keys = list(shares)[:_MAX_LISTED_VALUES]
        value_list = format_truncated_list(
            [f"{key} ({share:.2%})" for key, share in shares.items()], _MAX_LISTED_VALUES
        )
        options = format_argument(
            "settings", {f"{SETTING}.{key}": suggested_classes[key] for key in keys}
        )
        raise AmbiguousMasksError(
            f"Cannot tell leaf from lesion in the masks, such as {self.profiles[0].name}. "
            f"{reason}\nValues found, with their shares of the pixels: {value_list}.\n"
            f"Set {SETTING} to background, leaf, lesion or ignore for each. "
            f"Check this guess against a mask before you use it:\n  {options}"
        )


def _deduplicate_interpretations(interpretations: list[_Interpretation]) -> list[_Interpretation]:
    distinct: list[_Interpretation] = []
    for interpretation in interpretations:
        if all(interpretation.classes != previous.classes for previous in distinct):
            distinct.append(interpretation)
    return distinct
