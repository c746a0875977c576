"""The audit's record of the masks."""

from kcotton.utils.records import Record


class ClassSeverity(Record):
    """The range of severity in one class's masks. It is null if none of them outlines the leaf."""

    masks: int
    outlined: int
    minimum: float | None
    median: float | None
    maximum: float | None


class MaskSummary(Record):
    encoding: dict[str, str]
    """The mask class of each pixel value, colour or shape name."""
    notes: list[str]
    """Where the encoding came from, and what was not used."""
    classes: dict[str, ClassSeverity]
    examples: dict[str, str]
    """A few label maps as base64 PNGs, by photo path, so that the report needs no mask file."""
