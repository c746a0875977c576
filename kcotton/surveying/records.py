"""A survey's inputs and results. `survey.json` holds one `Survey`; fractions run from 0 to 1."""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import Field

from kcotton.datasets.dataset import Design, Photo, Position
from kcotton.inference.prediction import Prediction
from kcotton.utils.records import Record, Skipped

OVERALL = "(all plots)"
NO_CLASS = "other"
"""The checked label of a photo that shows no class. It is not a disease."""
UNIT_COLUMNS = ("site", "block", "plot", "date", "treatment")
"""The design columns that identify a plot on one date."""


@dataclass(frozen=True)
class Leaf:
    """A row of the sample table, with its digest and position filled in, and its prediction."""

    photo: Photo
    prediction: Prediction
    correction: str | None = None
    """The officer's label from the phone page, or `?` for something else."""
    grade_correction: str | None = None
    """The officer's grade from the phone page."""


class Assessment(NamedTuple):
    """What the model and the officer say of one plant.

    A class here is any value of `Prediction.label`, such as `rust`, `miner; rust` or `grade 2`.
    """

    answer: str | None
    """The class that `predict` and the phone page show. None if the plant is declined."""
    counted_as: str | None
    """The class in which incidence counts it. None if no photo supports any class."""
    suspected: str | None
    """A disease that its photos suggest too weakly to count. It widens the interval."""
    severity: float | None
    may_be_damaged: bool = False
    """Whether `counted_as` is healthy, but the plant was declined with possibly damaged leaves.

    Uncorrected incidence then counts it in the denominator only.
    """
    disease_index: float | None = None
    """The mean over its leaves of the grade over the top grade."""


@dataclass(frozen=True)
class Plant:
    design: Design
    """`design.plant` is None if the source names no plants."""
    photos: list[list[Leaf]]
    """Each distinct photo, as the list of its copies."""
    assessment: Assessment
    checked: str | None = None
    """Its true class, if the user labelled every distinct photo."""
    weight: float = 0.0
    """The number of plants that it represents, if it is checked."""
    checked_index: float | None = None
    """Its true disease index, if the user graded every distinct photo."""

    @property
    def leaves(self) -> list[Leaf]:
        return [leaf for copies in self.photos for leaf in copies]

    @property
    def unit(self) -> Design:
        """The plot and date."""
        return self.design._replace(plant=None)

    @property
    def name(self) -> str:
        return self.design.plant or self.photos[0][0].photo.path

    @property
    def position(self) -> Position | None:
        return next((leaf.photo.position for leaf in self.leaves if leaf.photo.position), None)


class Estimate(Record):
    """A value and its 95% interval."""

    value: float | None
    low: float | None
    high: float | None


class Incidence(Estimate):
    """The share of plants in one class."""

    counted: int
    """The plants whose answer is this class."""
    least: float
    """The model's share if none of the plants that it declined is of this class."""
    most: float
    """The same if all of them are."""


class PlotSummary(Record):
    site: str | None = None
    block: str | None = None
    plot: str | None = None
    date: str | None = None
    treatment: str | None = None
    photos: int
    plants: int
    declined: int
    """Plants with no answer."""
    unresolved: int
    """The declined plants that uncorrected incidence excludes, since no photo supports a class."""
    maybe_damaged: int
    """The declined plants that may be damaged. Uncorrected incidence counts them in no class."""
    relabelled: int
    """Photos whose answer is the officer's, from the phone page, and not the model's."""
    checked: int
    corrected: bool
    """Whether the incidences use checked plants, or are the model's alone."""
    incidence: dict[str, Incidence]
    """By class. With several labels a plant may count in several; with grades alone it is empty."""
    any_disease: Estimate | None = None
    """The share of plants with any disease. None if no class or grade means healthy."""
    disease_index: Estimate | None = None
    """McKinney's index: the mean grade over the top grade. None if the model gives no grades."""
    checked_grades: int = 0
    """The checked plants whose grades correct `disease_index`."""
    severity: Estimate | None = None


class Survey(Record):
    warnings: list[str]
    """Reasons to distrust the figures. The summary and the report start with them."""
    classes: list[str]
    healthy: list[str]
    multi_label: bool = False
    """Whether a plant may have several of `classes`."""
    grades: list[str] = Field(default_factory=list)
    """The model's grades, from lowest to highest."""
    plots: dict[str, PlotSummary]
    """An entry for each plot and date."""
    dates: dict[str, PlotSummary]
    """All plots on each date, if there are several dates."""
    overall: PlotSummary
    notes: list[str]
    """How the source was read."""
    skipped: list[Skipped]
