"""The inputs and outputs of the explain stage. `scores.json` holds one `Explanations`."""

from pathlib import Path
from typing import Literal, NamedTuple

from kcotton.annotations.masks import Mask
from kcotton.utils.records import Interval, Record, Skipped

# With fewer distinct photos than this, a method is neither ranked nor compared with the controls.
MIN_PHOTOS_TO_RANK = 10


class PhotoToExplain(NamedTuple):
    name: str
    file: Path
    group: int
    """The duplicate group. Scores are averaged within each group first."""
    mask: Mask | None = None
    label: str | None = None
    skips_slow_methods: bool = False


class ExplainedPhoto(Record):
    path: str
    folder: str
    """The name of the directory that holds its overlays."""
    group: int | None = None
    label: str | None
    """The predicted label, or None if the model abstains."""
    true_label: str | None = None
    explained: str
    """The target whose heatmaps are in `folder`, and are scored."""
    other_targets: dict[str, str] | None = None
    """With several labels or grades: the directory of each further target's overlays, by name."""
    branch_shares: dict[str, float]
    driving_share: float | None
    empty: list[str]
    """The methods whose heatmap is all zeros."""
    scores: dict[str, dict[str, float]]
    """By method, then by score. What could not be scored is absent."""
    mask: Literal["missing", "empty", "scored"]


class MethodSummary(Record):
    """A method's means over the distinct photos. docs/explanations.md defines the scores."""

    name: str
    seconds_per_photo: float | None
    pointing_game: float | None = None
    iou: float | None = None
    auc: float | None = None
    localisation: float | None = None
    mean: float | None = None
    normalised_mean: float | None = None
    deletion: float | None = None
    insertion: float | None = None
    faithfulness: float | None = None
    intervals: dict[str, Interval | None]
    empty: int
    randomised_likeness: float | None
    beats_controls: bool | None
    beats_controls_on_faithfulness: bool | None
    beats_random: bool | None = None
    is_ranked: bool = False
    """Whether it has scores for enough photos."""


class Ranking(Record):
    ranked_by: str | None
    methods: dict[str, MethodSummary]
    """Ranked methods from best to worst, followed by unranked ones."""
    scores: dict[str, dict[str, list[float]]]
    """By score, then by method: a value for each distinct photo."""

    @property
    def omitted_methods(self) -> list[str]:
        """The unranked methods, if any other is ranked. Their scores are not comparable."""
        unranked = [name for name, summary in self.methods.items() if not summary.is_ranked]
        return unranked if len(unranked) < len(self.methods) else []


class Explanations(Ranking):
    controls: list[str]
    branch: str | None
    masks: Literal["real", "synthetic"] | None
    empty_masks: int
    missing_masks: int
    photos: list[ExplainedPhoto]
    skipped: list[Skipped]
