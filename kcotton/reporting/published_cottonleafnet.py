"""The CottonLeafNet paper's Tables 4 to 12. The settings of a run select those that apply."""

from collections.abc import Iterator, Sequence

from kcotton.reporting.published_rows import (
    PAPER_SOURCE,
    ModelRun,
    PublishedTable,
    Row,
    build_table,
)
from kcotton.reporting.published_values import (
    COTTONLEAFNET_CLASSES,
    COTTONLEAFNET_DATASETS,
    COTTONLEAFNET_MODELS,
    Figures,
)

_ENSEMBLE = "cottonleafnet"
_TEST_KEYS = ("macro_precision", "macro_recall", "macro_f1", "weighted_f1", "accuracy")
_RELIABILITY_KEYS = ("kappa", "mean_brier", "low", "high", "macro_precision", "mean_npv")


def build_cottonleafnet_tables(runs: Sequence[ModelRun]) -> list[PublishedTable]:
    attention_runs = [run for run in runs if run.recipe.model.attention]
    rows = [row for run in attention_runs for row in run.list_metric_rows(_get_published(run))]
    dataset, study = _get_dataset(runs[0]), _get_study(runs[0])
    note = "The paper has no dataset with this number of classes."
    if dataset:
        note = f"The paper's values are for its dataset {dataset}, which has as many classes."

    if study == "imbalance":
        table = build_table("Model", ("macro_f1", "weighted_f1", "accuracy"), rows)
        return [PublishedTable(6, "Imbalanced classes", table, note)]
    if study == "folds":
        table = build_table("Model", ("fold_mean", "fold_deviation", "photo_accuracy"), rows)
        return [PublishedTable(7, "Cross-validation", table, note)]

    test_table = build_table("Model", (*_TEST_KEYS, "photo_accuracy"), rows)
    costs = [row for run in attention_runs for row in run.list_cost_rows(_get_published(run))]
    classes = [row for run in attention_runs if _is_ensemble(run) for row in _list_class_rows(run)]
    tables = [
        PublishedTable(10 if dataset == "D1+D2" else 4, "Test performance", test_table, note),
        PublishedTable(5, "Each class", build_table("Class", ("roc_auc", "pr_auc"), classes)),
        PublishedTable(
            8,
            "Cost",
            build_table("Model", ("training_seconds", "latency_ms"), costs),
            "The paper's times are for a Tesla P100, and ours for the machine that made this run.",
        ),
        PublishedTable(
            9,
            "Reliability",
            build_table("Model", _RELIABILITY_KEYS, rows),
            "P(M) is the mean PPV. The Brier score and the NPV are means over the classes.",
        ),
        PublishedTable(
            11,
            "Without attention",
            build_table("Model", ("accuracy", "attention_gain"), _list_ablation_rows(runs)),
            "The decrease is from the same model with attention, in points.",
        ),
        PublishedTable(
            12,
            "Another dataset",
            build_table("Model and dataset", ("outside_accuracy",), _list_outside_rows(runs)),
            "The paper scores D1's model on D2, D2's on D1, and the merged one on a third set.",
        ),
    ]
    return sorted(tables, key=lambda table: table.number)


def _get_dataset(run: ModelRun) -> str:
    return COTTONLEAFNET_DATASETS.get(len(run.directory.read_training().classes), "")


def _get_study(run: ModelRun) -> str:
    if run.recipe.data.imbalance < 1:
        return "imbalance"
    return "folds" if run.recipe.split.folds > 1 else "test"


def _is_ensemble(run: ModelRun) -> bool:
    return len(run.recipe.model.backbones) > 1 and run.recipe.tunes_model


def _get_published(run: ModelRun) -> Figures:
    name = _ENSEMBLE if _is_ensemble(run) else "+".join(run.recipe.model.backbones)
    return COTTONLEAFNET_MODELS.get((_get_study(run), _get_dataset(run), name), {})


def _list_class_rows(run: ModelRun) -> list[Row]:
    from sklearn.metrics import average_precision_score

    classes = run.directory.read_training().classes
    rows = [
        Row(name, PAPER_SOURCE, {"roc_auc": roc_auc, "pr_auc": pr_auc})
        for name in classes
        for keyword, (roc_auc, pr_auc) in COTTONLEAFNET_CLASSES.get(_get_dataset(run), {}).items()
        if keyword in name.lower()
    ]
    for source, directory in run.directories.items():
        evaluation = directory.read_evaluation()
        output = directory.read_held_out()[evaluation.headline].outputs.primary
        for index, name in enumerate(output.names):
            if name in evaluation.main.per_class:
                figures = {
                    "roc_auc": evaluation.main.per_class[name].auc,
                    "pr_auc": average_precision_score(
                        output.true_mask[:, index], output.probabilities[:, index]
                    ),
                }
                rows.append(Row(name, source, figures))
    return sorted(rows, key=lambda row: row.name)


def _list_ablation_rows(runs: Sequence[ModelRun]) -> Iterator[Row]:
    """Yield the rows of each run without attention, against the same model with attention."""
    for run in runs:
        if run.recipe.model.attention:
            continue
        model = run.recipe.model.model_copy(update={"attention": True})
        accuracies = {
            row.source: row.figures["accuracy"]
            for other in runs
            if other.recipe.model.model_dump() == model.model_dump()
            for row in other.list_metric_rows({})[1:]
        }
        published = _get_published(run).get("attention_gain")
        yield Row(run.name, PAPER_SOURCE, {"attention_gain": published})
        for name, source, figures in run.list_metric_rows({})[1:]:
            with_attention, accuracy = accuracies.get(source), figures["accuracy"] or 0
            gain = None if with_attention is None else with_attention - accuracy
            yield Row(name, source, {"accuracy": accuracy, "attention_gain": gain})


def _list_outside_rows(runs: Sequence[ModelRun]) -> Iterator[Row]:
    for run in runs:
        for dataset_name, metrics in run.directory.read_evaluation().outside.items():
            name = f"{run.name} on {dataset_name}"
            yield Row(name, PAPER_SOURCE, _get_published(run))
            yield Row(name, "with copies", {"outside_accuracy": metrics.accuracy_with_copies})
            yield Row(name, "without copies", {"outside_accuracy": metrics.accuracy_without_copies})
