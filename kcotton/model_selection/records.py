"""The results of an audit. `audit.json` stores one `Audit`."""

from typing import Literal

from kcotton.annotations.records import MaskSummary
from kcotton.datasets.label_schema import LabelSchema
from kcotton.utils.records import Record, Skipped


class AuditedPhoto(Record):
    path: str
    label: str
    copies: int
    """A number shared by the copies of one photo."""
    group: int
    """Copies, joined further by the plants that the user named."""
    unit: int
    """The id that splits keep together and intervals resample: a scene group or, by image, a file.
    """
    scene: int | None = None
    """Copies, joined with other shots of one scene, such as a burst. New in format 3."""
    conflict: bool
    """Whether a copy has another label. Such photos are never scored."""
    split: str
    """`train`, `val`, `test`, or `dropped` so that nothing leaks."""
    fold: int
    """-1 with no cross-validation."""
    source: str = ""
    digest: str | None = None
    """The digest of the file's content, by which a later audit identifies it."""
    side: str | None = None
    """The split that its unit is in, even if the photo itself is dropped."""
    mask_severity: float | None = None
    """Lesion area over leaf area in its mask. Null with no mask, or no outline of the leaf."""


class ClassCounts(Record):
    distinct_photos: int
    files: int
    train: int = 0
    val: int = 0
    test: int = 0
    dropped: int = 0


class BorderScore(Record):
    """The accuracy of a classifier on eight edge pixels, and of the majority class."""

    accuracy: float
    chance: float
    target: str | None = None
    """With several labels or grades, the label, or `grade`, that the border predicts best."""

    @property
    def exceeds_baseline(self) -> bool:
        return self.accuracy > self.chance + 0.1


class Audit(Record):
    files: int
    distinct_photos: int
    groups: int
    named_plants: int
    split_by: Literal["group", "image"]
    ready_made_split: bool
    has_given_test_split: bool = False
    """Whether the user's data names the test photos, whose scores are then the headline."""
    synthetic: bool
    label_schema: LabelSchema = LabelSchema()
    classes: dict[str, ClassCounts]
    """With several labels, the photos that have each disease. With only grades, empty."""
    grades: dict[str, ClassCounts] = {}
    """From lowest to highest."""
    healthy: ClassCounts | None = None
    """With several labels, the photos that have none."""
    test_with_copy_in_training: int
    conflicts: list[dict[str, str]]
    """For each photo with several labels, the label of each of its files."""
    leaks: list[str]
    """The user's training files that repeat a photo, scene or plant of their held-out sets."""
    dropped: list[str]
    moved: list[str] = []
    """Files that an earlier split trained on, and that a new photo ties to a held-out one."""
    corrected: list[str] = []
    """Files whose label a table from `kcotton review` changed."""
    border: BorderScore | None
    skipped: list[Skipped]
    kaggle_versions: dict[str, int] = {}
    masks: MaskSummary | None = None
    images: list[AuditedPhoto]

    @property
    def schema(self) -> LabelSchema:  # type: ignore[override]
        """`label_schema`. Pydantic reserves this name, so a field cannot have it."""
        return self.label_schema

    @property
    def sources(self) -> list[str]:
        return sorted({row.source for row in self.images} - {""})
