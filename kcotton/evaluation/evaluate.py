"""The evaluate stage: computes metrics from the held-out predictions that training made."""

from collections.abc import Mapping

import numpy as np

from kcotton.evaluation.gain import Baseline, measure_gain
from kcotton.evaluation.held_out import HeldOut, find_mistakes
from kcotton.evaluation.metrics import compute_metrics
from kcotton.evaluation.records import Cost, Evaluation, Metrics, OutsideMetrics
from kcotton.model_selection.records import Audit
from kcotton.recipe.schema import Evaluate
from kcotton.training.records import Part


def evaluate_run(
    held_out: Mapping[Part, HeldOut],
    audit: Audit,
    temperature: float,
    cost: Cost,
    outside: dict[str, OutsideMetrics],
    settings: Evaluate,
    chosen_on_validation: bool = False,
    baseline: Baseline | None = None,
) -> Evaluation:
    """Compute a run's metrics.

    Cross-validation is the headline whenever there are folds, since it scores every photo. But if
    the model was `chosen_on_validation`, those photos are biased in its favor, so the headline is
    the test split. The same applies if `audit.has_given_test_split`.
    """
    prefers_test = chosen_on_validation or audit.has_given_test_split
    headline: Part = "cv" if "cv" in held_out and not prefers_test else "test"
    parts = {
        name: _compute_part_metrics(name, predictions, settings)
        for name, predictions in held_out.items()
    }
    largest = select_largest_held_out(held_out)
    evaluation = Evaluation(
        headline=headline,
        split_by=audit.split_by,
        synthetic=audit.synthetic,
        classes=largest.scores.task.classes,
        label_schema=largest.scores.task.schema,
        temperature=temperature,
        mistakes=find_mistakes(largest),
        cost=cost,
        outside=outside,
        sources=_compute_source_metrics(largest, settings),
        **parts,
    )
    if baseline:
        return evaluation.model_copy(update={"teaching": measure_gain(baseline, largest)})
    return evaluation


def _compute_source_metrics(predictions: HeldOut, settings: Evaluate) -> dict[str, Metrics]:
    names = np.unique(predictions.sources).tolist()
    metrics = {}
    for name in names if len(names) > 1 else ():
        in_source = predictions.sources == name
        rows = (
            predictions.scores[in_source],
            predictions.labels[in_source],
            predictions.copies[in_source],
            predictions.units[in_source],
        )
        metrics[name] = compute_metrics(*rows, predictions.scores.task.classes, settings)
    return metrics


def select_largest_held_out(held_out: Mapping[Part, HeldOut]) -> HeldOut:
    """Return the out-of-fold predictions or, with no folds, those of the test split."""
    return held_out.get("cv", held_out["test"])


def _compute_part_metrics(part: Part, predictions: HeldOut, settings: Evaluate) -> Metrics:
    metrics = compute_metrics(
        predictions.scores,
        predictions.labels,
        predictions.copies,
        predictions.units,
        predictions.scores.task.classes,
        settings,
    )
    if predictions.teacher_logits is not None:
        task = predictions.scores.task
        probabilities = task.compute_probabilities(predictions.teacher_logits)
        accuracy = float(task.is_correct(probabilities, predictions.labels).mean())
        metrics = metrics.model_copy(update={"teacher_accuracy": accuracy})
    if part == "cv":
        folds = [
            float(predictions.correct[predictions.folds == fold].mean())
            for fold in np.unique(predictions.folds)
        ]
        metrics = metrics.model_copy(update={"folds": folds})
    return metrics
