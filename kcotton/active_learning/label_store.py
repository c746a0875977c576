"""Versioned, undoable changes to a label table and its history.

A change is logged before the table is replaced. A decision counts only while the table has rows
with its timestamp, and renames are applied on every read, so a kill between the writes is harmless.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from kcotton.active_learning.label_table import LabelTable, parse_cells
from kcotton.datasets.dataset import Photo, get_canonical_spellings, normalize_name
from kcotton.datasets.label_schema import SEPARATOR, Annotation
from kcotton.datasets.review_history import Event, LabelRow, ReviewHistory, rename_labels
from kcotton.datasets.tables.labels import parse_labels
from kcotton.recipe.catalog import NOT_SURE
from kcotton.utils.errors import KcottonError, suggest_choice
from kcotton.utils.files import compute_fingerprint

MAX_LABEL_LENGTH = 80
# Only a timestamp that still has its microseconds identifies one decision.
_MICROSECONDS = re.compile(r":\d\d\.\d{6}")


class ConflictError(KcottonError):
    """The request was based on a state that has since changed. Nothing was written."""

    def __init__(self, message: str, photo_id: str | None = None) -> None:
        super().__init__(message)
        self.photo_id = photo_id


class Decision(NamedTuple):
    """The current rows of one photo, oldest first."""

    rows: list[LabelRow]
    annotation: Annotation | None
    """None if the photo was skipped."""

    @property
    def version(self) -> str:
        return compute_fingerprint(self.rows[-1].decided, self.annotation)


@dataclass(frozen=True)
class Snapshot:
    """The parsed table and history."""

    rows: Sequence[LabelRow]
    decisions: dict[str, Decision]
    """By photo id, oldest first."""
    photo_id_by_timestamp: dict[str, str]
    classes: list[str | None]
    """By key index. A merged class leaves None."""
    unlogged_classes: list[str]
    renames: dict[str, str]


class LabelStore:
    """Not thread-safe. Other processes and spreadsheets may change the table between calls."""

    def __init__(
        self, table: LabelTable, classes: Sequence[str], files_by_id: Mapping[str, list[Photo]]
    ) -> None:
        """Wrap `table`. `files_by_id` has the copies of each photo that is under review."""
        self._table, self._schema, self._history = table, table.schema, ReviewHistory(table.file)
        self._is_multi_label = self._schema.kind == "multi_label"
        self._classes = [self._schema.healthy_name] * self._is_multi_label + list(classes)
        self._files_by_id = files_by_id
        self._id_by_digest = {
            photo.origin.digest: photo_id
            for photo_id, files in files_by_id.items()
            for photo in files
        }
        self._snapshot: Snapshot | None = None
        self._snapshot_event_count = 0

    def read_snapshot(self) -> Snapshot:
        rows = self._table.read()
        self._history.reload()
        event_count = len(self._history.events)
        if (
            not self._snapshot
            or self._snapshot.rows is not rows
            or self._snapshot_event_count != event_count
        ):
            self._snapshot, self._snapshot_event_count = self._build_snapshot(rows), event_count
        return self._snapshot

    def get_files(self, photo_id: str) -> list[Photo]:
        """Return the copies of a photo that is under review, or that only the table lists."""
        if photo_id in self._files_by_id:
            return self._files_by_id[photo_id]
        if decision := self.read_snapshot().decisions.get(photo_id):
            directory = self._table.file.parent
            return [
                Photo(row.path, directory / row.path, "", digest=row.digest)
                for row in decision.rows
            ]
        raise KcottonError(f"Photo {photo_id!r:.100} is not part of this review. Reload the page.")

    def list_names(self, annotation: Annotation) -> Sequence[str]:
        """Return the labels of `annotation`, or the healthy name if a multi-label one has none."""
        return annotation.labels or [self._schema.healthy_name] * self._is_multi_label

    def describe_annotation(self, annotation: Annotation | None) -> str:
        return self._schema.format_annotation(annotation) if annotation else "skipped"

    def resolve_name(self, name: str, snapshot: Snapshot) -> str:
        """Validate the class `name`, and return its current spelling if it exists or once did."""
        name = self._validate_name(name)
        key = normalize_name(name)
        class_by_key = {normalize_name(name): name for name in snapshot.classes if name}
        return snapshot.renames.get(key) or class_by_key.get(key, name)

    def find_last_event(self, device: str, snapshot: Snapshot) -> Event | None:
        """Return the newest event of `device` that can be undone."""
        events = (event for event in reversed(self._history.events) if event.device == device)
        return next((event for event in events if self._is_undoable(event, snapshot)), None)

    def record_decision(
        self,
        photo_id: str,
        cells: tuple[str, str] | None,
        guess: str,
        request: Event,
        version: str | None,
    ) -> bool:
        """Replace the rows of `photo_id`, and return False if `request` was already applied.

        Args:
            photo_id: The photo.
            cells: The label and the grade as typed, or None to skip the photo.
            guess: The prediction that the user saw.
            request: An event with only `kind`, `request_id` and `device`.
            version: The `Decision.version` to replace, "" for none, or None for any.

        Raises:
            ConflictError: If the photo has another version.
        """
        with self._lock_snapshot() as snapshot:
            if self._is_applied(request.request_id, snapshot):
                return False
            files, current = self.get_files(photo_id), snapshot.decisions.get(photo_id)
            current_text = self.describe_annotation(current.annotation) if current else "undecided"
            if version not in (None, current.version if current else ""):
                raise ConflictError(
                    f"Not saved: {files[0].path} was changed elsewhere, and is now {current_text}.",
                    photo_id,
                )
            if cells is None and current and current.annotation:
                raise KcottonError(f"Not skipped: {files[0].path} is labelled {current_text}.")
            annotation = self._parse_decision(*cells, snapshot) if cells else None
            label, grade = self._format_cells(annotation)
            replaced_rows = current.rows if current else []
            guess = replaced_rows[-1].guess if replaced_rows else guess
            timestamp = datetime.now().astimezone().isoformat(timespec="microseconds")
            new_rows = [
                LabelRow(self._table.format_path(file), label, guess, timestamp, digest, grade)
                for file, digest in (photo.origin for photo in files)
            ]
            new_names = [
                name
                for name in (annotation.labels if annotation else ())
                if name not in snapshot.classes
            ]
            event = request.model_copy(
                update={
                    "decided": timestamp,
                    "replaced_rows": replaced_rows,
                    "new_classes": snapshot.unlogged_classes + new_names,
                }
            )
            with self._history.append(event):
                kept_rows = [row for row in snapshot.rows if row not in replaced_rows]
                self._table.write(self._rename_rows(kept_rows + new_rows, snapshot.renames))
        return True

    def rename_class(self, old_name: str, new_name: str, can_merge: bool, request: Event) -> None:
        """Rename the class `old_name`. `new_name` may be another class only if `can_merge`."""
        with self._lock_snapshot() as snapshot:
            if request.request_id in self._history.event_by_request_id:
                return
            classes = list(filter(None, snapshot.classes))
            if old_name not in classes:
                raise KcottonError(
                    f"There is no class {old_name!r:.100}. {suggest_choice(old_name, classes)}"
                )
            if self._is_multi_label and old_name == self._schema.healthy_name:
                raise KcottonError(f"{old_name!r} means no disease, and cannot be renamed.")
            new_name = self._validate_name(new_name)
            target = self.resolve_name(new_name, snapshot)
            is_merge = target != old_name and target in classes
            if is_merge and normalize_name(target) != normalize_name(new_name):
                raise KcottonError(f"{new_name!r} is a former name of {target!r}. Choose another.")
            if is_merge and not can_merge:
                raise KcottonError(f"The class {target!r} exists. Merge, or choose another name.")
            if new_name == old_name:
                return
            new_name = target if is_merge else new_name
            rows = self._rename_rows(snapshot.rows, snapshot.renames)
            new_rows = self._rename_rows(rows, {normalize_name(old_name): new_name})
            event = request.model_copy(
                update={
                    "kind": "merge" if is_merge else "rename",
                    "old_name": old_name,
                    "new_name": new_name,
                    "new_classes": snapshot.unlogged_classes,
                    "replaced_rows": [
                        row for row, new_row in zip(rows, new_rows, strict=True) if row != new_row
                    ],
                }
            )
            with self._history.append(event):
                self._table.write(new_rows)

    def undo(self, device: str, request_id: str) -> str | None:
        """Revert the event `request_id`, and return the id of the photo if it was a decision."""
        with self._lock_snapshot() as snapshot:
            event = self._history.event_by_request_id.get(request_id)
            if not event or event.device != device:
                raise ConflictError("Not undone: this device has no such decision.")
            photo_id = snapshot.photo_id_by_timestamp.get(event.decided)
            if not self._is_undoable(event, snapshot):
                if request_id in self._history.undone_request_ids:
                    return None
                raise ConflictError("Not undone: that decision has since been changed elsewhere.")
            rows = self._rename_rows(snapshot.rows, snapshot.renames)
            if event.kind == "decision":
                rows = [row for row in rows if row.decided != event.decided]
                keys = {row.key for row in rows}
                rows += [row for row in self.list_replaced_rows(event) if row.key not in keys]
            else:
                rows = self._revert_rename(rows, event)
            # The table comes first: until the undo is logged, a rename is reapplied on each read.
            self._table.write(rows)
            with self._history.append(Event(kind="undo", request_id=request_id)):
                return photo_id

    def list_replaced_rows(self, decision: Event) -> list[LabelRow]:
        """Return the rows that `decision` replaced, with the current class names."""
        rows, history = decision.replaced_rows, self._history
        if rows and any(event.old_name for event in history.class_events):
            index = history.events.index(decision)
            earlier_ids = {event.request_id for event in history.events[:index] if event.old_name}
            for event in history.events[index:]:
                if event.kind == "undo" and event.request_id in earlier_ids:
                    rows = self._revert_rename(rows, history.event_by_request_id[event.request_id])
        return self._rename_rows(rows, history.get_renames())

    @contextlib.contextmanager
    def _lock_snapshot(self) -> Iterator[Snapshot]:
        with self._table.acquire_lock():
            yield self.read_snapshot()

    def _is_undoable(self, event: Event, snapshot: Snapshot) -> bool:
        if event.kind == "decision":
            return event.decided in snapshot.photo_id_by_timestamp
        return event.kind != "undo" and event in self._history.list_rename_events()[-1:]

    def _is_applied(self, request_id: str, snapshot: Snapshot) -> bool:
        """Return whether the decision `request_id` reached the table, and not only the log."""
        if not (event := self._history.event_by_request_id.get(request_id)):
            return False
        return (
            event.decided in snapshot.photo_id_by_timestamp
            or request_id in self._history.undone_request_ids
            or any(
                row.decided == event.decided
                for later_event in self._history.events
                for row in later_event.replaced_rows
            )
        )

    def _build_snapshot(self, rows: Sequence[LabelRow]) -> Snapshot:
        renames, classes = self._history.get_renames(), self._replay_classes()
        logged_count = len(classes)
        class_by_key = {normalize_name(name): name for name in classes if name}
        annotations: dict[tuple[str, str], Annotation | None] = {}
        rows_by_id = defaultdict(list)
        id_by_timestamp: dict[str, str] = {}
        for row in sorted(rows, key=lambda row: (row.decided, row.key)):
            if (row.label, row.grade) not in annotations:
                if annotation := self._table.parse_row(row):
                    names = rename_labels(annotation.labels, self._schema, renames)
                    for name in names:
                        if normalize_name(name) not in class_by_key:
                            class_by_key[normalize_name(name)] = name
                            classes.append(name)
                    spellings = sorted({class_by_key[normalize_name(name)] for name in names})
                    annotation = Annotation(tuple(spellings), annotation.grade)
                annotations[row.label, row.grade] = annotation
            photo_id = (
                self._id_by_digest.get(row.digest) if row.digest else self._id_by_path.get(row.path)
            )
            if not photo_id and _MICROSECONDS.search(row.decided):
                photo_id = id_by_timestamp.get(row.decided)
            photo_id = photo_id or row.digest or compute_fingerprint(row.path)
            rows_by_id[photo_id].append(row)
            id_by_timestamp[row.decided] = photo_id
        id_by_timestamp.pop("", None)
        decisions = {
            photo_id: Decision(group, annotations[group[-1].label, group[-1].grade])
            for photo_id, group in rows_by_id.items()
        }
        unlogged_classes = list(filter(None, classes[logged_count:]))
        return Snapshot(rows, decisions, id_by_timestamp, classes, unlogged_classes, renames)

    @functools.cached_property
    def _id_by_path(self) -> dict[str, str]:
        return {
            self._table.format_path(photo.origin.file): photo_id
            for photo_id, files in self._files_by_id.items()
            for photo in files
        }

    def _replay_classes(self) -> list[str | None]:
        """Return the model's classes and the logged ones, after the logged renames."""
        classes: list[str | None] = list(self._classes)
        indices = {normalize_name(name): index for index, name in enumerate(self._classes)}
        for event in self._history.class_events:
            for name in event.new_classes:
                if indices.setdefault(normalize_name(name), len(classes)) == len(classes):
                    classes.append(name)
            if event.old_name and event.request_id not in self._history.undone_request_ids:
                index = indices.pop(normalize_name(event.old_name), None)
                if index is not None:
                    is_merge = indices.setdefault(normalize_name(event.new_name), index) != index
                    classes[index] = None if is_merge else event.new_name
        return classes

    def _parse_decision(self, label: str, grade: str, snapshot: Snapshot) -> Annotation:
        annotation = parse_cells(label, grade, self._schema)
        if not annotation:
            raise KcottonError(f"A decision needs a label or a grade. Received: label={label!r}.")
        names = (self.resolve_name(name, snapshot) for name in annotation.labels)
        spellings = {normalize_name(name): name for name in names}
        labels = rename_labels(list(spellings), self._schema, spellings)
        return Annotation(labels, annotation.grade)

    def _validate_name(self, name: str) -> str:
        name = get_canonical_spellings([name])[name]
        if self._schema.kind == "grade_only":
            raise KcottonError(f"The model has only grades. Received the label {name!r:.100}.")
        if (
            parse_labels(name) != [name]
            or normalize_name(name) == NOT_SURE
            or len(name) > MAX_LABEL_LENGTH
            or (self._is_multi_label and SEPARATOR.strip() in name)
        ):
            raise KcottonError(
                f"{name!r:.100} cannot be a class. A label must be one class name of up to "
                f"{MAX_LABEL_LENGTH} characters, other than {NOT_SURE!r}."
            )
        if self._schema.parse_annotation(name).grade is not None:
            raise KcottonError(f"{name!r} is a grade, and cannot be a class.")
        return name

    def _format_cells(self, annotation: Annotation | None) -> tuple[str, str]:
        if not annotation:
            return "", ""
        return SEPARATOR.join(sorted(self.list_names(annotation))), annotation.grade or ""

    def _rename_rows(self, rows: Sequence[LabelRow], renames: Mapping[str, str]) -> list[LabelRow]:
        new_cells = {}
        for cell, row in {row.label: row for row in rows if renames and row.label}.items():
            labels = (self._table.parse_row(row) or Annotation()).labels
            if (new_labels := rename_labels(labels, self._schema, renames)) != labels:
                new_cells[cell], _ = self._format_cells(Annotation(new_labels))
        return [
            row._replace(label=new_cells[row.label]) if row.label in new_cells else row
            for row in rows
        ]

    def _revert_rename(self, rows: Sequence[LabelRow], event: Event) -> list[LabelRow]:
        """Return `rows` as before `event`. After a merge, rows that were changed later are kept."""
        if event.kind == "rename":
            return self._rename_rows(rows, {normalize_name(event.new_name): event.old_name})
        merged_rows = self._rename_rows(
            event.replaced_rows, {normalize_name(event.old_name): event.new_name}
        )
        original_rows = dict(zip(merged_rows, event.replaced_rows, strict=True))
        return [original_rows.get(row, row) for row in rows]
