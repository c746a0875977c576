"""Ranks finished runs, and tests each against the best, on the photos that they share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from kcotton.evaluation.held_out import HeldOut
from kcotton.evaluation.outputs import Output
from kcotton.evaluation.records import Bounds, ComparedRun, Comparison, Evaluation, RankingMetric
from kcotton.evaluation.statistics import (
    SIGNIFICANT,
    compute_macro_f1,
    compute_macro_f1_p_value,
    compute_paired_p_value,
)
from kcotton.model_selection.components import merge_groupings
from kcotton.model_selection.split_table import compute_inverse_frequency_weights
from kcotton.training.records import Part


@dataclass(frozen=True)
class EvaluatedRun:
    name: str
    branches: list[str]
    evaluation: Evaluation
    held_out: Mapping[Part, HeldOut]
    is_restricted_to_test: bool = False

    @property
    def scored_on(self) -> Part:
        return "test" if self.is_restricted_to_test else self.evaluation.headline

    @property
    def ranking_metric(self) -> RankingMetric:
        """The metric that its report's verdict uses."""
        kind = self.evaluation.label_schema.kind
        if kind == "single_label":
            return "concordance" if self.evaluation.has_only_severity else "accuracy"
        return "macro_f1" if kind == "multi_label" else "mean_error"

    def get_score(self, metric: RankingMetric) -> tuple[float | None, Bounds | None]:
        """Return `metric` and its interval, as its report gives them."""
        metrics, severity = self.evaluation.main, self.evaluation.severity
        if metric == "concordance":
            return (
                (severity.concordance, severity.concordance_interval) if severity else (None, None)
            )
        if metric == "mean_error" and metrics.photo_grade:
            return metrics.photo_grade.mean_error, metrics.photo_grade.intervals[metric]
        return getattr(metrics, f"photo_{metric}"), metrics.intervals[f"photo_{metric}"]


@dataclass(frozen=True)
class _SharedPhotos:
    """The files that some runs all scored, under the same label."""

    outputs: list[Output]
    """For each run."""
    weights: np.ndarray
    units: np.ndarray
    metric: RankingMetric

    def compute_summary(self, run_index: int) -> dict[str, float]:
        """Return the fields of `ComparedRun` that describe a run on these photos."""
        output = self.outputs[run_index]
        summary = {"shared_accuracy": float(np.average(output.correct, weights=self.weights))}
        if output.schema.kind == "grade_only":
            summary["shared_mean_error"] = float(np.average(output.distances, weights=self.weights))
        return summary

    def compute_error(self, run_index: int) -> float:
        """Return `metric` if it is `mean_error`, and otherwise 1 minus `metric`."""
        if self.metric == "macro_f1":
            return 1 - float(compute_macro_f1(self._count_f1_terms(run_index).sum(axis=0)))
        return float(np.average(self._get_errors(run_index), weights=self.weights))

    def compute_difference(self) -> float:
        """Return the second run's `metric` minus the first's."""
        first, second = self.compute_error(0), self.compute_error(1)
        return second - first if self.metric == "mean_error" else first - second

    def compute_p_value(self) -> float:
        """Test the first two runs for equal `metric`."""
        if self.metric == "macro_f1":
            return compute_macro_f1_p_value(self._count_f1_terms(0), self._count_f1_terms(1))
        errors = self._get_errors(0), self._get_errors(1)
        return compute_paired_p_value(*errors, self.weights, self.units)

    def _count_f1_terms(self, run_index: int) -> np.ndarray:
        """Return each unit's counts for `compute_macro_f1`, over the labels that some photo has."""
        output = self.outputs[run_index]
        columns = [index for index in np.argsort(output.names) if output.true_mask[:, index].any()]
        true, predicted = 1.0 * output.true_mask[:, columns], output.predicted_mask[:, columns]
        terms = np.stack([true * predicted, true + predicted], axis=1)
        units = np.unique(self.units, return_inverse=True)[1]
        counts = np.zeros((units.max() + 1, *terms.shape[1:]))
        np.add.at(counts, units, terms * self.weights[:, None, None])
        return counts

    def get_verdict(self, p_value: float) -> Literal["better", "worse", "can't tell"]:
        """Judge the second run against the first."""
        if p_value >= SIGNIFICANT:
            return "can't tell"
        return "worse" if self.compute_error(1) > self.compute_error(0) else "better"

    def _get_errors(self, run_index: int) -> np.ndarray:
        """Return each file's distance in grades or, for labels, whether they are wrong."""
        output = self.outputs[run_index]
        return output.distances if self.metric == "mean_error" else ~output.correct


def compare_runs(runs: Sequence[EvaluatedRun]) -> Comparison:
    """Rank `runs` by their common `ranking_metric`, else by accuracy, and run paired tests."""
    metrics = {run.ranking_metric for run in runs}
    metric: RankingMetric = metrics.pop() if len(metrics) == 1 else "accuracy"
    # If some runs have no folds to be scored on, all are compared on their common test split.
    is_mixed = len({run.evaluation.headline for run in runs}) > 1
    if is_mixed and len({tuple(run.held_out["test"].paths) for run in runs}) == 1:
        runs = [replace(run, is_restricted_to_test=True) for run in runs]
    # A split by image may leak, so its run never outranks one that is split by group.
    grouped = [run for run in runs if run.evaluation.split_by == "group"]
    ungrouped = [run for run in runs if run.evaluation.split_by == "image"]
    (best, summary), *remaining_runs = _rank_runs(grouped, metric) + _rank_runs(ungrouped, metric)
    rows = [_create_row(best, metric).model_copy(update={"paired": True} | summary)]
    # The best run was selected on these photos, so any pair could have become the tested one.
    pair_count = math.comb(len(grouped or ungrouped), 2)
    rows += [_compare_with_best(best, run, metric, pair_count) for run, _ in remaining_runs]
    return Comparison(best=best.name, metric=metric, runs=rows)


def _rank_runs(
    runs: list[EvaluatedRun], metric: RankingMetric
) -> list[tuple[EvaluatedRun, dict[str, float]]]:
    """Sort `runs` by error on their shared photos, else on their held-out sets."""
    shared = _find_shared_photos(runs, metric) if runs else None
    if shared:
        order = sorted(range(len(runs)), key=shared.compute_error)
        return [(runs[index], shared.compute_summary(index)) for index in order]

    def get_own_error(run: EvaluatedRun) -> float:
        score = run.get_score(metric)[0]
        if score is None:
            return math.inf
        return score if metric == "mean_error" else -score

    return [(run, {}) for run in sorted(runs, key=get_own_error)]


def _compare_with_best(
    best: EvaluatedRun, run: EvaluatedRun, metric: RankingMetric, pair_count: int
) -> ComparedRun:
    """Apply Bonferroni's correction for `pair_count` pairs to a paired test."""
    shared = _find_shared_photos([best, run], metric)
    if not shared or best.evaluation.split_by != run.evaluation.split_by:
        return _create_row(run, metric).model_copy(update={"verdict": "can't tell"})
    unadjusted = shared.compute_p_value()
    p_value = min(1.0, unadjusted * pair_count)
    fields: dict[str, object] = {
        "paired": True,
        "p_value": p_value,
        "unadjusted_p_value": unadjusted,
        "shared_photos": round(shared.weights.sum()),
        "shared_difference": shared.compute_difference(),
        "verdict": shared.get_verdict(p_value),
        **shared.compute_summary(1),
    }
    if metric != "mean_error" and (graded := _find_shared_photos([best, run], "mean_error")):
        grade_p_value = min(1.0, graded.compute_p_value() * pair_count)
        fields |= {
            "shared_mean_error": graded.compute_error(1),
            "grade_p_value": grade_p_value,
            "grade_verdict": graded.get_verdict(grade_p_value),
        }
    return _create_row(run, metric).model_copy(update=fields)


def _find_shared_photos(
    runs: Sequence[EvaluatedRun], metric: RankingMetric
) -> _SharedPhotos | None:
    """Return the intersection of the held-out photos of `runs`, or None if it is empty.

    The photos must agree in their grade for `mean_error`, and otherwise in their primary output.
    """
    # Concordance is scored on masks, which are not among the held-out predictions.
    if metric == "concordance":
        return None
    # A file may have been renamed between the runs. Format 1 has only its path.
    by_content = all((run.held_out[run.scored_on].digests != "").all() for run in runs)
    rows_by_key, outputs = [], []
    for run in runs:
        held_out = run.held_out[run.scored_on]
        output = held_out.outputs.grades if metric == "mean_error" else held_out.outputs.primary
        if output is None:
            return None
        files = held_out.digests if by_content else held_out.paths
        all_keys = list(zip(files.tolist(), output.true_texts.tolist(), strict=True))
        graded_rows = np.flatnonzero(output.has_target).tolist()
        rows_by_key.append({all_keys[row]: row for row in graded_rows})
        outputs.append(output)
    keys = sorted(set(rows_by_key[0]).intersection(*rows_by_key))
    if not keys:
        return None
    rows = [[run_rows[key] for key in keys] for run_rows in rows_by_key]
    if metric == "macro_f1" and not outputs[0].true_mask[rows[0]].any():
        return None
    pairs = [
        (run.held_out[run.scored_on], run_rows) for run, run_rows in zip(runs, rows, strict=True)
    ]
    return _SharedPhotos(
        [output[np.array(run_rows)] for output, run_rows in zip(outputs, rows, strict=True)],
        compute_inverse_frequency_weights(
            merge_groupings([held_out.copies[run_rows] for held_out, run_rows in pairs])
        ),
        merge_groupings([held_out.units[run_rows] for held_out, run_rows in pairs]),
        metric,
    )


def _create_row(run: EvaluatedRun, metric: RankingMetric) -> ComparedRun:
    evaluation, metrics = run.evaluation, run.evaluation.get_metrics(run.scored_on)
    score, score_interval = run.get_score(metric)
    return ComparedRun(
        name=run.name,
        branches=run.branches,
        scored_on=run.scored_on,
        headline=evaluation.headline,
        score=score,
        score_interval=score_interval,
        photo_macro_f1=evaluation.main.photo_macro_f1,
        split_by=evaluation.split_by,
        synthetic=evaluation.synthetic,
        photo_accuracy=metrics.photo_accuracy,
        photo_interval=metrics.intervals["photo_accuracy"],
        accuracy=metrics.accuracy,
        interval=metrics.intervals["accuracy"],
        group_accuracy=metrics.group_accuracy,
        macro_f1=metrics.macro_f1,
        mcc=metrics.mcc,
        label_schema=evaluation.label_schema,
        grade=evaluation.main.photo_grade,
        paired=False,
        p_value=None,
        **evaluation.cost.model_dump(),
    )
