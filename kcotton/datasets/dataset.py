"""The sample table, and the normalization of class names."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kcotton.datasets.label_schema import LabelSchema
from kcotton.recipe.schema import Split
from kcotton.utils.records import Skipped

SPLITS = ("train", "val", "test")
NOT_A_PHOTO = "not a photo"


class Shot(NamedTuple):
    """The camera id and capture timestamp of a photo."""

    camera: int
    time: float


class Origin(NamedTuple):
    """The original file, and the digest of its content."""

    file: Path
    digest: str


class Design(NamedTuple):
    """The design columns of a survey or trial. None is an absent column or an empty cell."""

    site: str | None = None
    block: str | None = None
    plot: str | None = None
    plant: str | None = None
    date: str | None = None
    """In ISO 8601 form, such as `2026-07-10`."""
    treatment: str | None = None


class Position(NamedTuple):
    """In decimal degrees."""

    latitude: float
    longitude: float


class Assignment(NamedTuple):
    """The groups, split and fold that a run's audit gave a sample. `photos.zip` stores them."""

    duplicate_id: str
    scene_id: str
    """Shared by duplicates and by shots of one scene, such as a burst."""
    split: str
    fold: int
    settings: Split


@dataclass(frozen=True)
class Photo:
    """One row of the sample table."""

    path: str
    """Relative to the source, with forward slashes."""
    file: Path
    label: str
    """The canonical text of its labels and grade: see `LabelSchema`."""
    group: str | None = None
    """The plant or plot that the user named, which splits keep whole."""
    split: str | None = None
    """The split that the user assigned."""
    digest: str = ""
    aspect: float = 1.0
    """Width over height."""
    shot: Shot | None = None
    source: str = ""
    """The name of the `--data` that it came from."""
    local: bool = False
    """Whether it was taught, and so is from the field where the model will be used."""
    stored_from: Origin | None = None
    """Set if `file` is a run's own copy."""
    design: Design = field(default_factory=Design)
    position: Position | None = None
    """From a table's latitude and longitude columns."""
    other_columns: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The cells of a table's columns that have no role, by heading."""
    assignment: Assignment | None = None

    @property
    def origin(self) -> Origin:
        return self.stored_from or Origin(self.file, self.digest)


@dataclass
class Dataset:
    """The sample table: a `Photo` for each row, and how its sources were read."""

    photos: list[Photo]
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each file left out, by path."""
    corrections: dict[str, str] = field(default_factory=dict)
    """The labels of a table from `kcotton review`, by digest. They override other labels."""
    declined: list[Photo] = field(default_factory=list)
    """Photos that the model must answer with "not sure"."""
    notes: list[str] = field(default_factory=list)
    """Sentences on how the source was understood."""
    masks: Path | None = None
    synthetic: bool = False
    has_table: bool = False
    """Whether a source was read from a table, so that the column settings applied."""
    has_boxes: bool = False
    """Whether a source's labels are the names of its boxes."""
    kaggle_versions: dict[str, int] = field(default_factory=dict)
    """The version that was read of each Kaggle dataset, by `owner/name`."""
    class_mappings: dict[str, str] = field(default_factory=dict)
    """From a run's `photos.zip`: the class of each label that the run renamed."""
    schema: LabelSchema = field(default_factory=LabelSchema)
    """How to parse the photos' labels, and the corrections."""
    corrected_paths: list[str] = field(default_factory=list)
    """The photos whose label `corrections` changed when the dataset was scanned."""

    @property
    def classes(self) -> list[str]:
        return self.schema.list_classes(photo.label for photo in self.photos)

    @property
    def identity(self) -> list[tuple[str, ...]]:
        """The fields of each scanned photo, and the schema, which determine a run's results."""
        schema: list[tuple[str, ...]] = [(self.schema.kind, *self.schema.grades)]
        return ([] if self.schema.is_plain else schema) + sorted(
            (photo.path, photo.label, photo.group or "", photo.split or "", photo.origin.digest)
            for photo in self.photos
        )

    @property
    def skipped_files(self) -> list[Skipped]:
        """The skipped files, photos first, so that a truncated list still shows corrupt photos."""
        files = [Skipped(path=path, reason=reason) for path, reason in self.skipped.items()]
        return sorted(files, key=lambda file: (file.reason == NOT_A_PHOTO, file.path))


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return a key that ignores case, spacing, `_`, `-` and Unicode form."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).casefold().strip())


def get_canonical_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name to one spelling for its normalized key, independently of input order."""
    # A name may hold control codes or bytes that are not text, which no label file could store.
    printable_names = {name: name.encode(errors="backslashreplace").decode() for name in names}
    printable_names = {
        name: re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f]", "", printable_names[name])
        for name in printable_names
    }
    normalized_names = {
        name: " ".join(unicodedata.normalize("NFC", printable_names[name]).split())
        for name in printable_names
    }
    spelling_by_key = {normalize_name(name): name for name in sorted(normalized_names.values())}
    return {
        name: spelling_by_key[normalize_name(normalized_names[name])] for name in normalized_names
    }
