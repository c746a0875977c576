"""Which plot or treatment of a survey is the most diseased, and how sure that is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

from kcotton.surveying.records import Estimate
from kcotton.surveying.trial_anova import ALPHA
from kcotton.surveying.trial_progress import get_estimate, select_measure
from kcotton.surveying.trial_records import AnalyzedSurvey, Measure, Trial
from kcotton.utils.terminal import (
    format_p_value,
    format_percent,
    format_percent_range,
    format_truncated_list,
)

_MEASURE_NAMES = {
    "disease_index": "disease index",
    "severity": "severity",
    "any_disease": "incidence of any disease",
}


@dataclass(frozen=True)
class Answer:
    headline: str
    sentences: list[str]
    is_certain: bool
    """Whether the most diseased plot or treatment is shown to differ from all others."""


def format_measure(measure: Measure) -> str:
    return _MEASURE_NAMES.get(measure.kind, f"incidence of {measure.label}")


def format_audpc(value: float | None) -> str:
    """Format `value`, which is in fractions times days, in percent times days."""
    return "-" if value is None else f"{100 * value:,.0f}"


def format_audpc_range(audpc: Estimate | None) -> str:
    return f"{format_audpc(audpc.low)} to {format_audpc(audpc.high)}" if audpc else "-"


def rank_plots(survey: AnalyzedSurvey) -> dict[str, Estimate]:
    """Return each plot's measure, averaged over its dates if it has an AUDPC, highest first."""
    if survey.trial:
        estimates = {name: plot.mean for name, plot in survey.trial.plots.items()}
    elif measure := select_measure(survey):
        estimates = {name: get_estimate(plot, measure) for name, plot in survey.plots.items()}
    else:
        return {}
    rows = [(name, estimate) for name, estimate in estimates.items() if estimate]
    return dict(sorted(rows, key=lambda row: -(row[1].value or 0)))


def rank_treatments(survey: AnalyzedSurvey) -> dict[str, Estimate]:
    """Return each analyzed treatment's mean, highest first."""
    return {name: row.mean for name, row in (survey.treatments or {}).items() if row.mean}


def build_answer(survey: AnalyzedSurvey) -> Answer | None:
    """Return the comparison that leads the report, or None without disease or a second plot."""
    measure, plots = select_measure(survey), rank_plots(survey)
    if not measure or len(plots) < 2 or not any(plot.value for plot in plots.values()):
        return None
    if survey.trial and len(rank_treatments(survey)) > 1:
        return _compare_treatments(survey, survey.trial)
    worst, *others = plots
    rivals = _find_rival_plots(plots)
    sentences = [_describe_level("It", plots[worst], measure, survey.trial)]
    if not rivals:
        headline = f"{worst} is the most diseased plot"
        sentences.append("It is clearly worse than every other plot.")
    elif len(rivals) == len(others):
        headline = "No plot is clearly the most diseased"
        sentences = [
            _describe_level(
                f"None is higher than {worst}, which", plots[worst], measure, survey.trial
            ),
            "With this many plants, its lead over any other plot could be chance.",
        ]
    else:
        headline = f"{worst} is among the most diseased plots"
        sentences.append(
            f"It is clearly worse than {len(others) - len(rivals)} of the other {len(others)} "
            f"plots, but {format_truncated_list(rivals)} may be as bad."
        )
    return Answer(headline, sentences, is_certain=not rivals)


def _compare_treatments(survey: AnalyzedSurvey, trial: Trial) -> Answer:
    means = rank_treatments(survey)
    worst, *others = means
    best = others[-1]
    if not trial.anova:
        headline = f"{worst} has the most disease, but no test is possible"
        sentences = [
            _describe_level("It", means[worst], trial.measure, trial),
            f"No test is possible, because {trial.no_test_reason}. The differences may be "
            "between the plots, and not between the treatments.",
        ]
        return Answer(headline, sentences, is_certain=False)
    if not any(pair.differs for pair in trial.comparisons):
        sentences = [
            _describe_level(
                f"None is higher than {worst}, which", means[worst], trial.measure, trial
            ),
            f"{best} has {format_percent(means[best].value)}. Plots of one treatment vary enough "
            "for that gap to be chance. More blocks could show a smaller difference.",
        ]
        return Answer("No treatment is shown to differ from another", sentences, is_certain=False)

    worst_rivals = _find_rival_treatments(trial, worst)
    sentences = [_describe_level("It", means[worst], trial.measure, trial)]
    if worst_rivals:
        headline = f"{worst} is among the most diseased treatments"
        sentences.append(
            f"It is clearly worse than {len(others) - len(worst_rivals)} of the other "
            f"{len(others)}, but {format_truncated_list(worst_rivals)} may be as bad."
        )
    else:
        headline = f"{worst} is the most diseased treatment"
        p_value = max(pair.p_value for pair in trial.comparisons if pair.first == worst)
        sentences.append(
            f"It is clearly worse than every other ({format_p_value(p_value)} for the closest)."
        )
    best_rivals = _find_rival_treatments(trial, best)[::-1]
    certainty = (
        f"but {format_truncated_list(best_rivals)} may be as good"
        if best_rivals
        else "and is clearly better than every other"
    )
    sentences.append(f"{best} has the least, {format_percent(means[best].value)}, {certainty}.")
    return Answer(headline, sentences, is_certain=not worst_rivals)


def _describe_level(subject: str, mean: Estimate, measure: Measure, trial: Trial | None) -> str:
    name = format_measure(measure)
    article = "an" if name.startswith("i") else "a"
    period = f" on average over {trial.days:.0f} days" if trial and trial.days else ""
    return (
        f"{subject} has {article} {name} of {format_percent(mean.value)}{period} "
        f"(95% interval {format_percent_range((mean.low, mean.high))})."
    )


def _find_rival_treatments(trial: Trial, name: str) -> list[str]:
    """Return the treatments that are not shown to differ from `name`, most diseased first."""
    return [
        pair.second if pair.first == name else pair.first
        for pair in trial.comparisons
        if name in (pair.first, pair.second) and not pair.differs
    ]


def _find_rival_plots(plots: Mapping[str, Estimate]) -> Sequence[str]:
    """Return the plots that are not shown to be below the first of `plots`.

    Margins combine as in Newcombe's interval for a difference. They are widened by the Bonferroni
    correction for all pairs, since the data selected the first plot.
    """
    (_, worst), *others = plots.items()
    quantile = NormalDist().inv_cdf
    inflation = quantile(ALPHA / (len(plots) * len(others))) / quantile(ALPHA / 2)
    value = worst.value or 0
    return [
        name
        for name, other in others
        if value - (other.value or 0)
        <= inflation * math.hypot(value - (worst.low or 0), (other.high or 0) - (other.value or 0))
    ]
