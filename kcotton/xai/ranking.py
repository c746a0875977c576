"""Aggregates per-photo scores into a ranking of methods. Duplicates count once."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from kcotton.evaluation.statistics import compute_mean_interval, compute_proportion_interval
from kcotton.recipe.catalog import CONTROLS
from kcotton.utils.records import Interval
from kcotton.xai import faithfulness, localization
from kcotton.xai.records import MIN_PHOTOS_TO_RANK, ExplainedPhoto, MethodSummary, Ranking


def rank_methods(photos: Sequence[ExplainedPhoto], methods: list[str]) -> Ranking:
    """Rank by the mean of the mask scores where there are masks, and else by faithfulness."""
    scores = {}
    for score in (*localization.SCORES, "mean", *faithfulness.SCORES):
        values = {
            method: list(_average_by_group(photos, method, score).values()) for method in methods
        }
        if any(values.values()):
            scores[score] = values
    ranked_by = next((score for score in ("mean", "faithfulness") if score in scores), None)

    summaries = [_summarize_method(photos, method, scores, ranked_by) for method in methods]
    if "mean" in scores:
        summaries = _add_normalized_mean(summaries, scores["mean"])

    def get_sort_key(summary: MethodSummary) -> float:
        return -getattr(summary, ranked_by) if ranked_by and summary.is_ranked else np.inf

    ranked = {summary.name: summary for summary in sorted(summaries, key=get_sort_key)}
    return Ranking(ranked_by=ranked_by, methods=ranked, scores=scores)


def _summarize_method(
    photos: Sequence[ExplainedPhoto], method: str, scores: Collection[str], ranked_by: str | None
) -> MethodSummary:
    def get_values(score: str) -> np.ndarray:
        return np.array(list(_average_by_group(photos, method, score).values()))

    def compute_mean(score: str) -> float | None:
        return float(get_values(score).mean()) if len(get_values(score)) else None

    return MethodSummary(
        name=method,
        seconds_per_photo=compute_mean("seconds"),
        intervals={score: _compute_interval(score, get_values(score)) for score in scores},
        empty=sum(method in photo.empty for photo in photos),
        randomised_likeness=compute_mean("randomised_likeness"),
        beats_controls=_is_better_than_controls(CONTROLS, photos, method, ranked_by),
        beats_controls_on_faithfulness=_is_better_than_controls(
            CONTROLS, photos, method, "faithfulness"
        ),
        beats_random=_is_better_than_controls(["random"], photos, method, ranked_by),
        is_ranked=len(get_values(ranked_by or "")) >= MIN_PHOTOS_TO_RANK,
        **{score: compute_mean(score) for score in scores},
    )


def _average_by_group(
    photos: Sequence[ExplainedPhoto], method: str, score: str
) -> dict[int | None, float]:
    """Return the mean `score` of `method` for each duplicate group in `photos` that has it."""
    values = defaultdict(list)
    for photo in photos:
        if score in photo.scores.get(method, ()):
            values[photo.group].append(photo.scores[method][score])
    return {group: float(np.mean(group_values)) for group, group_values in values.items()}


def _compute_interval(score: str, values: np.ndarray) -> Interval | None:
    if score == "pointing_game" and len(values):
        return compute_proportion_interval(values, np.arange(len(values)))
    interval = compute_mean_interval(values)
    if interval is None:
        return None
    lower_bound = -1.0 if score == "faithfulness" else 0.0
    return max(interval[0], lower_bound), min(interval[1], 1.0)


def _is_better_than_controls(
    controls: Sequence[str], photos: Sequence[ExplainedPhoto], method: str, score: str | None
) -> bool | None:
    """Return whether `method` exceeds each of `controls` on `score`, with 95% confidence.

    The test uses paired differences by duplicate group. The result is None for a control, without a
    `score`, or with fewer than `MIN_PHOTOS_TO_RANK` groups.
    """
    if method in CONTROLS or not score:
        return None
    method_scores = _average_by_group(photos, method, score)
    if len(method_scores) < MIN_PHOTOS_TO_RANK:
        return None
    for control_scores in (_average_by_group(photos, name, score) for name in controls):
        differences = [
            method_scores[group] - value
            for group, value in control_scores.items()
            if group in method_scores
        ]
        interval = compute_mean_interval(np.array(differences))
        if not interval or interval[0] <= 0:
            return False
    return True


def _add_normalized_mean(
    summaries: list[MethodSummary], values_by_method: dict[str, list[float]]
) -> list[MethodSummary]:
    """Return `summaries` with `normalised_mean` set, as the fusion paper defines it.

    It is the mean of the localization scores, each min-max scaled across the methods. A method
    with under half of another's photos in `values_by_method` is excluded.
    """
    min_count = max(map(len, values_by_method.values())) / 2
    scored_summaries = [
        summary
        for summary in summaries
        if summary.name not in CONTROLS and len(values_by_method[summary.name]) >= min_count
    ]
    means = {}
    if len(scored_summaries) > 1:
        values = np.array(
            [
                [getattr(summary, score) for score in localization.SCORES]
                for summary in scored_summaries
            ]
        )
        rescaled = (values - values.min(axis=0)) / np.maximum(np.ptp(values, axis=0), 1e-12)
        means = {
            summary.name: float(row.mean())
            for summary, row in zip(scored_summaries, rescaled, strict=True)
        }
    return [
        summary.model_copy(update={"normalised_mean": means.get(summary.name)})
        for summary in summaries
    ]
