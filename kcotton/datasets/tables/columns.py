"""Finds a table's header row, and resolves the role of each column."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kcotton.datasets.directory_names import parse_split_name
from kcotton.datasets.grades import normalize_grade
from kcotton.datasets.label_schema import SEPARATOR, LabelSchema
from kcotton.datasets.tables.headings import (
    GRADE_HEADINGS,
    GROUP_HEADINGS,
    LABEL_HEADINGS,
    PATH_HEADINGS,
    ROLE_HEADINGS,
    SPLIT_HEADINGS,
    SURVEY_HEADINGS,
    TRAINING_HEADINGS,
    match_headings,
    match_named_heading,
    normalize_heading,
    strip_qualifiers,
)
from kcotton.datasets.tables.labels import is_missing
from kcotton.datasets.tables.locate import has_photo_suffix
from kcotton.datasets.tables.positions import split_coordinates
from kcotton.datasets.tables.sheets import Row, Sheet
from kcotton.recipe.schema import Data
from kcotton.utils.arguments import format_argument, format_setting
from kcotton.utils.errors import KcottonError, suggest_choice

UNIT_ROLES = ("site", "block", "plot", "plant")
"""The design columns that identify a plant, outermost first."""
SURVEY_ROLES = ("path", *UNIT_ROLES, "date", "treatment", "latitude", "longitude")
NO_COLUMN = "none"
# Spreadsheets often have a title or notes above the header row.
_MAX_HEADER_ROW = 20
TRUE_CELLS = frozenset({"1", "true", "yes", "y", "x", "present"})
FALSE_CELLS = frozenset({"0", "false", "no", "n", "absent"})
_LABEL_OPTIONS = (
    " For columns of 0s and 1s, list them, as in data.label_column=[rust,miner]. For ordered "
    "grades, set data.grade_column."
)
_REVIEW_HEADINGS = frozenset({"digest", "decided"})


class MissingColumnsError(KcottonError):
    """No row of the table has the required headings."""

    has_path_column = False


class LabelHints(NamedTuple):
    """The schema and settings of a trained run, which are defaults for reading further data."""

    schema: LabelSchema = LabelSchema()
    settings: Data = Data()


NO_HINTS = LabelHints()


@dataclass(frozen=True)
class Columns:
    """The rows below a header row, and the column indices of each role."""

    headings: list[str]
    rows: list[Row]
    """Each has at least as many cells as there are headings."""
    paths: list[int] = field(default_factory=list)
    """Several if a survey's form has a question for each leaf."""
    roles: dict[str, int] = field(default_factory=dict)
    """The design and position columns."""
    labels: list[int] = field(default_factory=list)
    """One column of class names, or a 0/1 column for each class."""
    group: list[int] = field(default_factory=list)
    """The columns whose cells together name a group."""
    split: int | None = None
    grade: int | None = None
    separator: str | None = None
    """Between the labels in one cell."""

    @property
    def path(self) -> int:
        return self.paths[0]

    @property
    def digest(self) -> int | None:
        """Only a table from `kcotton review` has this column, beside the time of each decision."""
        is_review = _REVIEW_HEADINGS.issubset(self.headings)
        return self.headings.index("digest") if is_review else None

    @property
    def required(self) -> list[int]:
        """The columns that identify a photo, its labels, its grade, its group and its split."""
        optional = [index for index in (self.grade, self.split) if index is not None]
        return [*self.paths, *self.labels, *self.group, *optional]

    @property
    def unused(self) -> list[int]:
        used = {*self.required, *self.roles.values()}
        return [index for index, name in enumerate(self.headings) if name and index not in used]

    def get_values(self, index: int) -> set[str]:
        return {cell for cell in {row.cells[index] for row in self.rows} if not is_missing(cell)}

    def get_class_names(self, row: Row) -> list[str]:
        if len(self.labels) == 1:
            return [row.cells[self.labels[0]]]
        return [
            self.headings[index] for index in self.labels if row.cells[index].lower() in TRUE_CELLS
        ]

    def is_all_zero(self, row: Row) -> bool:
        """Whether each one-hot cell is an explicit 0. Empty cells may be an unlabelled row."""
        return len(self.labels) > 1 and {row.cells[i].lower() for i in self.labels} <= FALSE_CELLS


def find_columns(
    sheet: Sheet, settings: Data, table: str, hints: LabelHints = NO_HINTS
) -> Columns | None:
    """Resolve a training table, from the first row that has a path, and labels or a grade."""
    for header_index, (_, headings) in enumerate(sheet.rows[:_MAX_HEADER_ROW]):
        if _REVIEW_HEADINGS.issubset(headings) and "path" in headings:
            # The settings describe the user's own tables, and not one from `kcotton review`.
            names: dict[str, object] = {
                "path_column": None,
                "label_column": [],
                "label_separator": SEPARATOR.strip() if "labels" in headings else None,
                "grade_column": "grade" if "grade" in headings else NO_COLUMN,
            }
            settings, hints = settings.model_copy(update=names), NO_HINTS
        elif "answer_grade" in headings:
            # A phone log has fixed headings. Its `severity` is a share of lesion, not a grade.
            names = {"path_column": None, "label_column": [], "grade_column": "grade"}
            names["label_separator"] = settings.label_separator and SEPARATOR.strip()
            settings, hints = settings.model_copy(update=names), LabelHints(hints.schema)
        paths = _match_columns(headings, settings.path_column, PATH_HEADINGS)
        if not paths:
            continue
        body = _read_body(sheet, header_index)
        grade = _find_grade_column(body, settings, hints, table)
        labels = _find_label_columns(body, settings, hints, grade, table)
        if labels is None or (not labels and grade is None):
            continue
        # Of several sources, some may have no grades.
        if grade is None and settings.grade_column and len(settings.sources) < 2:
            _find_named_column(headings, settings.grade_column, table, "data.grade_column")
        paths = [
            _require_single_column(
                paths, headings, table, format_setting("data.path_column", "HEADING")
            )
        ]
        reserved = {*paths, *labels, *([] if grade is None else [grade])}
        candidates = _find_role_candidates(body, {}, TRAINING_HEADINGS, reserved, table)
        roles = {role: indices[0] for role, indices in candidates.items()}
        group = _find_group_columns(body, candidates, settings, table)
        split = _find_split_column(body, settings, table)
        separator = settings.label_separator or _find_default_separator(body, labels, hints)
        return Columns(headings, body.rows, paths, roles, labels, group, split, grade, separator)
    return None


def find_survey_columns(
    sheet: Sheet, user_headings: Mapping[str, str], table: str
) -> Columns | None:
    """Resolve a survey's table, from the row that has the most known headings.

    Args:
        sheet: The rows.
        user_headings: The heading of each role that the user named, or `none`.
        table: The table's name in messages.
    """
    known_headings = _list_known_headings(
        *SURVEY_HEADINGS.values(), map(normalize_heading, user_headings.values())
    )
    scores = [
        sum(
            not known_headings.isdisjoint(map(normalize_heading, (cell, strip_qualifiers(cell))))
            for cell in row.cells
        )
        for row in sheet.rows[:_MAX_HEADER_ROW]
    ]
    if not scores:
        return None
    body = _read_body(sheet, scores.index(max(scores)))
    if len(body.headings) < 2 or not (
        paths := _find_photo_columns(body, user_headings.get("path"), table)
    ):
        return None
    candidates = _find_role_candidates(body, user_headings, SURVEY_HEADINGS, set(paths), table)
    if "plant" in candidates and not candidates.keys() & {"site", "block", "plot"}:
        is_group = match_headings([body.headings[candidates["plant"][0]]], GROUP_HEADINGS)
        if is_group and not user_headings.keys() & {"plot", "plant"}:
            candidates["plot"] = candidates.pop("plant")
    for role in candidates:
        _check_columns_equivalent(
            body, candidates, role, table, format_argument("columns", {role: "HEADING"})
        )
    roles = {role: indices[0] for role, indices in candidates.items()}
    return Columns(body.headings, body.rows, paths, roles)


def create_missing_columns_error(
    sheets: Sequence[Sheet],
    settings: Data,
    table: str,
    survey_columns: Mapping[str, str] | None = None,
) -> MissingColumnsError:
    """Create the error for a table without the required columns."""
    if survey_columns is None:
        names = [*settings.label_column, *filter(None, [settings.grade_column])]
        names = [name for name in names if name != NO_COLUMN]
        names = [settings.path_column or "path", *(names or ["label"])]
        options = format_argument(
            "settings", {"data.path_column": "HEADING", "data.label_column": "HEADING"}
        )
    else:
        names = [survey_columns.get("path", "path"), survey_columns.get("plot", "plot")]
        options = format_argument("columns", {"path": "HEADING", "plot": "HEADING"})
    rows = [row.cells for sheet in sheets for row in sheet.rows[:_MAX_HEADER_ROW]]
    widest_row = max(rows, key=lambda cells: sum(map(bool, cells)), default=[])
    heading_list = ", ".join(f"{heading!r:.40}" for heading in widest_row[:30] if heading) or "none"
    error = MissingColumnsError(
        f"{table} needs a row of headings with {' and '.join(map(repr, names))}. Its headings are: "
        f"{heading_list}. Name the columns with {options}."
        + (_LABEL_OPTIONS if survey_columns is None else "")
    )
    error.has_path_column = bool(
        _match_columns(widest_row, settings.path_column, PATH_HEADINGS[:-1])
    )
    return error


def _read_body(sheet: Sheet, header_index: int) -> Columns:
    headings = sheet.rows[header_index].cells
    padding = [""] * len(headings)
    rows = [
        Row(line, cells + padding[len(cells) :])
        for line, cells in sheet.rows[header_index + 1 :]
        # Concatenated tables repeat their header row.
        if cells != headings
    ]
    return Columns(headings, rows)


def _list_known_headings(*extra_tiers: Iterable[str]) -> set[str]:
    tiers = (PATH_HEADINGS, GROUP_HEADINGS, SPLIT_HEADINGS, *ROLE_HEADINGS.values(), *extra_tiers)
    return {key for tier_list in tiers for tier in tier_list for key in tier.split()}


def _match_columns(headings: list[str], name: str | None, tiers: Sequence[str]) -> list[int]:
    return match_named_heading(headings, name) if name else match_headings(headings, tiers)


def _require_single_column(indices: list[int], headings: list[str], table: str, option: str) -> int:
    if len(indices) > 1:
        names = " and ".join(repr(headings[index]) for index in indices)
        raise KcottonError(
            f"{table} has columns {names} for one role. Rename all but one, or choose one with "
            f"{option}."
        )
    return indices[0]


def _find_named_column(headings: list[str], name: str, table: str, option: str) -> list[int]:
    if name == NO_COLUMN:
        return []
    if indices := match_named_heading(headings, name):
        return [_require_single_column(indices, headings, table, option)]
    raise KcottonError(f"{table} has no column {name!r}. {suggest_choice(name, headings)}")


def _find_role_candidates(
    body: Columns,
    user_headings: Mapping[str, str],
    extra_tiers: Mapping[str, Sequence[str]],
    reserved: set[int],
    table: str,
) -> dict[str, list[int]]:
    """Return the columns that match each role. A heading that is the role's name comes first."""
    candidates = {
        role: _find_named_column(
            body.headings, name, table, format_argument("columns", {role: "HEADING"})
        )
        for role, name in user_headings.items()
        if role != "path"
    }
    pair_columns = [
        index
        for index in match_headings(body.headings, ROLE_HEADINGS["position"])
        if all(map(split_coordinates, body.get_values(index)))
    ]
    used_indices = reserved.union(pair_columns, *candidates.values())
    for role, default_tiers in ROLE_HEADINGS.items():
        if role in candidates or role == "position":
            continue
        tiers = (*default_tiers, *extra_tiers.get(role, ()))
        headings = [
            "" if index in used_indices else name for index, name in enumerate(body.headings)
        ]
        unqualified = list(map(strip_qualifiers, headings))
        indices = match_headings(headings, tiers) or match_headings(unqualified, tiers)
        candidates[role] = sorted(indices, key=lambda i: normalize_heading(headings[i]) != role)
        used_indices.update(indices)
    if not candidates["latitude"] and "latitude" not in user_headings:
        candidates["position"] = [index for index in pair_columns if body.get_values(index)]
    return {role: indices for role, indices in candidates.items() if indices}


def _check_columns_equivalent(
    body: Columns, candidates: Mapping[str, list[int]], role: str, table: str, option: str
) -> None:
    """Raise if `role` has several columns, unless they partition the rows identically."""
    indices = candidates[role]
    if len(indices) > 1 and role in UNIT_ROLES:
        outer_roles = UNIT_ROLES[: UNIT_ROLES.index(role)]
        outer_indices = [candidates[name][0] for name in outer_roles if name in candidates]
        keys = [[*outer_indices, *indices], *([*outer_indices, index] for index in indices)]
        counts = {len({tuple(row.cells[i] for i in key) for row in body.rows}) for key in keys}
        if len(counts) == 1:
            return
    _require_single_column(indices, body.headings, table, option)


def _find_group_columns(
    body: Columns, candidates: Mapping[str, list[int]], settings: Data, table: str
) -> list[int]:
    option = format_setting("data.group_column", "HEADING")
    if settings.group_column:
        return _find_named_column(body.headings, settings.group_column, table, option)
    if indices := match_headings(body.headings, GROUP_HEADINGS):
        return [_require_single_column(indices, body.headings, table, option)]
    if not candidates.keys() & {"plot", "plant"}:
        return []
    roles = [role for role in UNIT_ROLES if role in candidates]
    for role in roles:
        _check_columns_equivalent(body, candidates, role, table, option)
    return [candidates[role][0] for role in roles]


def _find_split_column(body: Columns, settings: Data, table: str) -> int | None:
    """Return the split column's index. An ambiguous heading, such as `set`, needs split values."""
    option = format_setting("data.split_column", "HEADING")
    if settings.split_column:
        indices = _find_named_column(body.headings, settings.split_column, table, option)
    else:
        indices = match_headings(body.headings, SPLIT_HEADINGS[:1]) or [
            index
            for index in match_headings(body.headings, SPLIT_HEADINGS)
            if any(map(parse_split_name, body.get_values(index)))
        ]
    return _require_single_column(indices, body.headings, table, option) if indices else None


def _find_grade_column(body: Columns, settings: Data, hints: LabelHints, table: str) -> int | None:
    """Return the column that is named or, if the grades are known, has a usual heading."""
    indices = []
    if settings.grade_column:
        if settings.grade_column != NO_COLUMN:
            indices = match_named_heading(body.headings, settings.grade_column)
    elif order := settings.grade_order or hints.schema.grades:
        keys = set(map(normalize_grade, order))
        run_heading = hints.settings.grade_column
        indices = match_named_heading(body.headings, run_heading) if run_heading else []
        for index in [] if indices else match_headings(body.headings, GRADE_HEADINGS):
            values = set(map(normalize_grade, body.get_values(index)))
            indices += [index] if values & keys or not values else []
    option = format_setting("data.grade_column", "HEADING")
    return _require_single_column(indices, body.headings, table, option) if indices else None


def _find_default_separator(body: Columns, labels: list[int], hints: LabelHints) -> str | None:
    """For a multi-label model, return kcotton's separator if a cell has it, or else the run's."""
    if hints.schema.kind != "multi_label":
        return None
    separator = SEPARATOR.strip()
    is_used = any(separator in cell for index in labels for cell in body.get_values(index))
    return separator if is_used else hints.settings.label_separator or separator


def _find_label_columns(
    body: Columns, settings: Data, hints: LabelHints, grade: int | None, table: str
) -> list[int] | None:
    """Return the label columns, or None if one that `settings` names is absent."""
    if settings.label_column == [NO_COLUMN] or (
        grade is not None and hints.schema.kind == "grade_only"
    ):
        return []
    # Without its heading, the grade column can match no other role.
    headings = ["" if index == grade else name for index, name in enumerate(body.headings)]
    option = format_setting("data.label_column", "HEADING")
    for names in filter(None, (settings.label_column, hints.settings.label_column)):
        matches = [match_named_heading(body.headings, name) for name in names]
        if all(matches):
            indices = [_require_single_column(match, headings, table, option) for match in matches]
            return [index for index in indices if index != grade]
        if settings.label_column:
            return None
    user_headings = filter(
        None, (settings.path_column, settings.group_column, settings.split_column)
    )
    known_headings = _list_known_headings(
        *TRAINING_HEADINGS.values(), map(normalize_heading, user_headings)
    )
    unmatched_indices = [
        i
        for i, name in enumerate(headings)
        if name and normalize_heading(name) not in known_headings
    ]
    cells = {row.cells[index].lower() for row in body.rows for index in unmatched_indices} - {""}
    # A class may be called `disease` or `target`, so one-hot columns are tested first.
    is_one_hot = (
        len(unmatched_indices) > 1 and cells & TRUE_CELLS and cells <= TRUE_CELLS | FALSE_CELLS
    )
    if is_one_hot and not match_headings(headings, LABEL_HEADINGS[:1]):
        return unmatched_indices
    indices = match_headings(headings, LABEL_HEADINGS)
    if grade is not None and body.get_values(grade):
        indices = [index for index in indices if body.get_values(index)]
    return [_require_single_column(indices, headings, table, option)] if indices else []


def _find_photo_columns(body: Columns, name: str | None, table: str) -> list[int]:
    """Return the indices of the path columns, matched by heading or by photo suffixes in cells.

    Survey forms use the question as the heading, so headings alone are insufficient.
    """
    headings = body.headings
    if indices := _match_columns(headings, name, PATH_HEADINGS[:1]):
        return [
            _require_single_column(
                indices, headings, table, format_argument("columns", {"path": "HEADING"})
            )
        ]
    if name:
        return []
    indices = [i for i in range(len(headings)) if any(map(has_photo_suffix, body.get_values(i)))]
    # Kobo adds a column of download addresses beside each column of file names.
    indices = [i for i in indices if not headings[i].endswith("_URL")] or indices
    known_indices = match_headings(headings, PATH_HEADINGS[:-1] if indices else PATH_HEADINGS)
    # `photo1` and `photo2` are leaves of one row.
    stems = {
        i: re.sub(r"\d+", "", normalize_heading(headings[i])) for i in (*known_indices, *indices)
    }
    first_by_stem = {stems[index]: index for index in reversed(known_indices or indices)}
    if not first_by_stem:
        return []
    selected_index = _require_single_column(
        sorted(first_by_stem.values()),
        headings,
        table,
        format_argument("columns", {"path": "HEADING"}),
    )
    return sorted(index for index in stems if stems[index] == stems[selected_index])
