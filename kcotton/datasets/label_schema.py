"""What a dataset's labels consist of, and the text in which a photo's annotation is stored."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError
from kcotton.utils.records import Record

SEPARATOR = "; "
GRADE_PREFIX = "grade "


class Annotation(NamedTuple):
    """The labels and the grade of one photo."""

    labels: tuple[str, ...] = ()
    """In multi-label data these are the diseases, so a healthy photo has none."""
    grade: str | None = None


class LabelSchema(Record):
    """The kind of a dataset's labels.

    `Photo.label` holds a photo's whole annotation as one canonical text, such as `rust`,
    `miner; rust; grade 2` or `grade 2`. Code that only compares or stores annotations therefore
    needs no schema.
    """

    kind: Literal["single_label", "multi_label", "grade_only"] = "single_label"
    grades: tuple[str, ...] = ()
    """The names of the grades from lowest to highest, or none if photos are not graded."""
    healthy_name: str = "healthy"
    """In multi-label data, the text for a photo that has no label."""

    @property
    def is_plain(self) -> bool:
        """Whether each photo has one class and no grade, so that its text is its class name."""
        return self.kind == "single_label" and not self.grades

    def format_annotation(self, annotation: Annotation) -> str:
        """Return the canonical text of `annotation`."""
        parts = sorted(set(annotation.labels))
        if self.kind == "multi_label" and not parts:
            parts = [self.healthy_name]
        if annotation.grade is not None:
            parts.append(GRADE_PREFIX + annotation.grade)
        return SEPARATOR.join(parts)

    def parse_annotation(self, text: str) -> Annotation:
        """Return the annotation whose canonical text is `text`."""
        grade = None
        for name in self.grades:
            suffix = SEPARATOR + GRADE_PREFIX + name
            if (SEPARATOR + text).endswith(suffix):
                text, grade = (SEPARATOR + text).removesuffix(suffix).removeprefix(SEPARATOR), name
                break
        labels = text.split(SEPARATOR) if self.kind == "multi_label" else [text]
        if self.kind == "multi_label":
            labels = [label for label in labels if label != self.healthy_name]
        return Annotation(tuple(filter(None, labels)), grade)

    def list_classes(self, texts: Iterable[str]) -> list[str]:
        """Return the sorted labels that occur in the canonical `texts`."""
        return sorted(
            {label for text in set(texts) for label in self.parse_annotation(text).labels}
        )


def format_checked_annotation(schema: LabelSchema, annotation: Annotation) -> str:
    """Return the canonical text of `annotation`, or raise if parsing it would give other labels."""
    text = schema.format_annotation(annotation)
    parsed = schema.parse_annotation(text)
    if parsed.grade != annotation.grade or not set(parsed.labels) <= set(annotation.labels):
        raise KcottonError(
            f"Cannot store the labels {list(annotation.labels)}: a label must not contain "
            f"{SEPARATOR!r}, or be named like a grade. Rename it or, if it is several labels, add "
            f"{format_setting('data.label_separator', SEPARATOR.strip())}."
        )
    return text
