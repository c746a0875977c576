"""The JSON responses of the labelling page's server."""

from typing import Literal

from kcotton.utils.records import Record

Queue = Literal["new", "doubts", "skipped"]
"""Unlabelled photos, the run's own photos whose labels are in doubt, or skipped photos."""


class CardDecision(Record):
    labels: list[str]
    """In a multi-label schema, a healthy photo has the healthy name."""
    grade: str | None
    text: str
    is_skipped: bool


class Card(Record):
    """One photo, with all its copies."""

    id: str
    files: list[str]
    copies: int
    labels: list[str]
    """The canonical text of the photo's annotation in the run, if the run contains the photo."""
    guess: str | None
    confidence: float | None
    plot: str | None
    version: str
    """Changes whenever `decision` does. It is empty if the photo is undecided."""
    decision: CardDecision | None


class ClassEntry(Record):
    name: str
    count: int
    key_index: int
    """The index of its keyboard shortcut, which never changes."""


class ClassCheck(Record):
    name: str
    """The validated name, with the spelling of the existing class if there is one."""
    exists: bool
    similar: str | None


class LastDecision(Record):
    """The decision or rename that the device's next undo reverts."""

    id: str
    text: str
    replaced_text: str | None
    card: Card | None


class PlotProgress(Record):
    name: str
    labeled_count: int
    target_count: int
    photo_count: int


class GalleryPage(Record):
    cards: list[Card]
    total_count: int
    offset: int


class ReviewState(Record):
    queue: Queue
    cards: list[Card]
    """The device's next cards, which the page prefetches."""
    remaining: dict[Queue, int]
    classes: list[ClassEntry]
    """A multi-label model's healthy name is first."""
    grades: list[tuple[str, int]]
    """Each grade and its count, from lowest to highest."""
    multi_label: bool
    healthy_name: str
    labeled_count: int
    recent_guesses: int
    recent_correct: int
    last_decision: LastDecision | None
    plots: list[PlotProgress]
    table: str
    is_sample: bool
    """Whether the labels are for a survey, and not for teaching."""
    next_step: str
