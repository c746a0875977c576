"""The append-only log that `kcotton review` keeps beside a label table.

The table is the source of truth for labels. The log adds what a spreadsheet cannot hold: the device
of each decision, the rows that it replaced, the order of the classes, and their renames.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from kcotton.datasets.dataset import normalize_name
from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import translate_write_errors
from kcotton.utils.records import Record

_SUFFIX = ".history.jsonl"


class LabelRow(NamedTuple):
    """One file. The files of one photo share a decision, and so have the same `decided`."""

    path: str
    label: str
    """One class, or several labels joined by `SEPARATOR`. A skipped photo has no label or grade."""
    guess: str
    """The canonical text of the prediction."""
    decided: str
    """The decision's ISO 8601 timestamp."""
    digest: str
    """The content hash, which identifies the photo even if its file moves."""
    grade: str = ""

    @property
    def key(self) -> str:
        """`digest` or, in a row that the user added without one, `path`."""
        return self.digest or self.path


class Event(Record):
    """One line of the log."""

    kind: Literal["decision", "rename", "merge", "undo"]
    request_id: str
    """Chosen by the client. An undo has the `request_id` of the event that it reverts."""
    device: str = ""
    decided: str = ""
    """The `decided` cell of the rows that a decision wrote."""
    replaced_rows: list[LabelRow] = Field(default_factory=list)
    new_classes: list[str] = Field(default_factory=list)
    """The classes that no earlier event lists, in the order of their keys."""
    old_name: str = ""
    new_name: str = ""


class ReviewHistory:
    """The log of `table`. Call `reload` before reading, and hold the table's lock to append."""

    def __init__(self, table: Path) -> None:
        self.file, self._table = table.with_suffix(_SUFFIX), table
        self._clear()

    def _clear(self) -> None:
        self._content = b""
        self.events: list[Event] = []
        self.class_events: list[Event] = []
        """The subset of `events` that adds or renames classes."""
        self.event_by_request_id: dict[str, Event] = {}
        self.undone_request_ids: set[str] = set()

    def reload(self) -> None:
        """Parse the new lines. A partial last line, or the log of a deleted table, is ignored."""
        content = b""
        if self._table.is_file() and self.file.is_file():
            try:
                content = self.file.read_bytes()
            except OSError as error:
                raise KcottonError(f"Cannot read {self.file}: {error.strerror}.") from None
        content = content[: content.rfind(b"\n") + 1]
        if not content.startswith(self._content):
            self._clear()
        try:
            lines = content[len(self._content) :].splitlines()
            events = [Event.model_validate(json.loads(line)) for line in lines]
        except ValueError as error:
            raise KcottonError(
                f"{self.file} is damaged: {error!s:.300} Deleting it keeps the labels in "
                f"{self._table.name}, and discards the undo history and the class renames."
            ) from None
        self._content = content
        self.events += events
        for event in events:
            if event.kind == "undo":
                self.undone_request_ids.add(event.request_id)
                continue
            self.event_by_request_id[event.request_id] = event
            if event.new_classes or event.old_name:
                self.class_events.append(event)

    @contextlib.contextmanager
    def append(self, event: Event) -> Iterator[None]:
        """Append `event` before the block runs, and remove it if the block raises."""
        line = json.dumps(event.model_dump(exclude_defaults=True)).encode() + b"\n"
        try:
            with translate_write_errors(self.file), self.file.open("ab") as stream:
                stream.truncate(len(self._content))
                stream.write(line)
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                os.truncate(self.file, len(self._content))
            raise

    def list_rename_events(self) -> list[Event]:
        """Return the renames and merges that have not been undone, oldest first."""
        return [
            event
            for event in self.class_events
            if event.old_name and event.request_id not in self.undone_request_ids
        ]

    def get_renames(self) -> dict[str, str]:
        """Return the current name of each renamed class, by its normalized former name."""
        renames: dict[str, str] = {}
        for event in self.list_rename_events():
            old_key = normalize_name(event.old_name)
            for key, name in renames.items():
                if normalize_name(name) == old_key:
                    renames[key] = event.new_name
            renames[old_key] = event.new_name
        return renames


def read_class_renames(sources: Iterable[str]) -> dict[str, str]:
    """Return `get_renames` of the tables that are in `sources`, or directly in its directories."""
    renames: dict[str, str] = {}
    for source in (Path(source).expanduser() for source in sources):
        for table in sorted(source.glob("*")) if source.is_dir() else [source]:
            if table.suffix.lower() == ".csv":
                history = ReviewHistory(table)
                history.reload()
                renames |= history.get_renames()
    return renames


def select_renames(renames: Mapping[str, str], classes: Iterable[str]) -> dict[str, str]:
    """Return the new name of each of `classes` that `renames` changes."""
    new_names = {name: renames.get(normalize_name(name), name) for name in classes}
    return {name: new_name for name, new_name in new_names.items() if new_name != name}


def rename_labels(
    labels: Sequence[str], schema: LabelSchema, renames: Mapping[str, str]
) -> tuple[str, ...]:
    """Apply `renames`, keyed by normalized name. A disease merged into healthy is removed."""
    names = dict.fromkeys(renames.get(normalize_name(label), label) for label in labels)
    if schema.kind == "multi_label":
        names.pop(schema.healthy_name, None)
    return tuple(names)


def rename_annotation(text: str, schema: LabelSchema, renames: Mapping[str, str]) -> str:
    """Apply `rename_labels` to the canonical `text`."""
    if not renames:
        return text
    labels, grade = schema.parse_annotation(text)
    return schema.format_annotation(Annotation(rename_labels(labels, schema, renames), grade))
