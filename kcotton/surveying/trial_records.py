"""The results of a trial, which extend a `Survey`. An AUDPC is in fractions times days."""

from typing import Literal

from kcotton.surveying.records import Estimate, Survey
from kcotton.utils.records import Record


class Measure(Record):
    """The figure by which plots and treatments are compared."""

    kind: Literal["disease_index", "severity", "any_disease", "incidence"]
    label: str | None = None
    """The class, if `kind` is `incidence`."""


class CurvePoint(Estimate):
    """A treatment's mean in one round of visits."""

    site: str | None
    """None if all sites share the round."""
    date: str
    """The median date of the round."""
    plots: int


class PlotProgress(Record):
    """One plot over all its dates."""

    site: str | None
    block: str | None
    plot: str | None
    treatment: str | None
    visits: list[str]
    """Its keys in the survey's `plots`, in date order."""
    mean: Estimate | None
    """The measure's time average, which is the relative AUDPC. None if the plot is excluded."""
    audpc: Estimate | None
    days: int | None
    """The length of the period that `audpc` covers."""


class Treatment(Record):
    plots: int
    """The plots in the analysis."""
    rank: int | None
    """1 for the most diseased. None if all its plots are excluded."""
    mean: Estimate | None
    """The block-adjusted mean of its plots' `mean`."""
    audpc: Estimate | None
    """`mean` times the trial's `days`. None with one date."""
    groups: str | None
    """Treatments that share a letter are not shown to differ. None without a test."""
    final_incidence: dict[str, float]
    """Each disease's incidence on a plot's last date, averaged over the plots."""
    curve: list[CurvePoint]


class Comparison(Estimate):
    """The `mean` of `first` minus that of `second`. All pairs' intervals hold simultaneously."""

    first: str
    second: str
    p_value: float
    """Adjusted for the number of pairs."""
    differs: bool


class Anova(Record):
    """The analysis of variance of the plots' `mean`, with treatments adjusted for blocks."""

    blocks: int
    treatment_df: int
    error_df: int
    error_variance: float
    f_value: float
    p_value: float


class Trial(Record):
    measure: Measure
    days: float | None
    """The mean length of the sites' AUDPC periods. None with one date."""
    plots: dict[str, PlotProgress]
    anova: Anova | None
    no_test_reason: str | None
    """Why the treatments could not be tested."""
    comparisons: list[Comparison]
    notes: list[str]
    """What the analysis excluded or assumed."""


class AnalyzedSurvey(Survey):
    treatments: dict[str, Treatment] | None = None
    """From the most diseased to the least. Absent if the source names no treatments."""
    trial: Trial | None = None
    """Absent if the source has neither treatments nor repeated visits."""
