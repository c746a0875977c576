"""The fusion paper's Tables 7 to 12."""

from collections.abc import Sequence

from kcotton.recipe.catalog import CONTROLS
from kcotton.reporting.published_rows import (
    PAPER_SOURCE,
    ModelRun,
    PublishedTable,
    Row,
    build_table,
)
from kcotton.reporting.published_values import (
    CAM_METHODS,
    CAM_SCORE_KEYS,
    FUSION_COST_KEYS,
    FUSION_METRIC_KEYS,
    FUSION_MODELS,
    Figures,
)
from kcotton.reporting.tables import Formatter, Table
from kcotton.utils.terminal import format_number
from kcotton.xai.records import Explanations

_COST_NOTE = (
    "The paper calls multiply-adds FLOPs. Its times are for a Core i5-5200U, and ours for the "
    "machine that made this run."
)


def build_fusion_tables(runs: Sequence[ModelRun]) -> list[PublishedTable]:
    singles = [run for run in runs if len(run.recipe.model.backbones) == 1]
    fusions = [run for run in runs if len(run.recipe.model.backbones) > 1]
    pairs = ", ".join(sorted({" + ".join(run.recipe.model.backbones) for run in fusions}))
    pair_note = f"The paper fuses densenet121 + vit_base, and this run {pairs}."
    tables = [
        PublishedTable(7, "Single backbones", _build_metric_table("Model", singles)),
        PublishedTable(8, "Cost of the backbones", _build_cost_table("Model", singles), _COST_NOTE),
        PublishedTable(9, "Fusions", _build_metric_table("Fusion", fusions), pair_note),
        PublishedTable(10, "Cost of the fusions", _build_cost_table("Fusion", fusions)),
    ]
    explained = [run for run in runs if run.directory.is_stage_finished("explain")]
    if explained:
        tables += build_cam_tables(explained[0].name, explained[0].directory.read_explanations())
    return tables


def _get_published(run: ModelRun) -> Figures:
    model = run.recipe.model
    return FUSION_MODELS.get(model.fusion if model.backbones[1:] else model.backbones[0], {})


def _build_metric_table(heading: str, runs: Sequence[ModelRun]) -> Table:
    rows = [row for run in runs for row in run.list_metric_rows(_get_published(run))]
    return build_table(heading, (*FUSION_METRIC_KEYS, "photo_accuracy"), rows)


def _build_cost_table(heading: str, runs: Sequence[ModelRun]) -> Table:
    rows = [row for run in runs for row in run.list_cost_rows(_get_published(run))]
    return build_table(heading, FUSION_COST_KEYS, rows)


def build_cam_tables(model_name: str, explanations: Explanations) -> list[PublishedTable]:
    """Return Tables 11 and 12, each with the controls. Without masks, return no table."""
    methods = {name: item for name, item in explanations.methods.items() if item.mean is not None}
    if not methods:
        return []
    rows = []
    for name in dict.fromkeys([*filter(methods.__contains__, CAM_METHODS), *methods]):
        rows.append(Row(name, PAPER_SOURCE, CAM_METHODS.get(name, {})))
        source = "control" if name in CONTROLS else "kcotton"
        rows.append(Row(name, source, methods[name].model_dump(include=set(CAM_SCORE_KEYS))))
    score_note = (
        f"{model_name} explains {len(explanations.photos)} test photos, scored against "
        f"{explanations.masks} masks. The controls never look at the photo: centre is a fixed "
        "blob, and random is noise."
    )

    paper_order = sorted(CAM_METHODS, key=lambda name: -(CAM_METHODS[name]["normalised_mean"] or 0))
    columns: dict[str, Formatter] = dict.fromkeys(["Rank", "Paper's rank", "Method"], str)
    headings = ["Mean", "Paper's mean", "Combined score", "Paper's combined score"]
    ranking = [
        [
            rank,
            paper_order.index(name) + 1 if name in paper_order else "-",
            f"{name} (control)" if name in CONTROLS else name,
            methods[name].mean,
            CAM_METHODS.get(name, {}).get("mean"),
            methods[name].normalised_mean,
            CAM_METHODS.get(name, {}).get("normalised_mean"),
        ]
        for rank, name in enumerate(sorted(methods, key=lambda name: -(methods[name].mean or 0)), 1)
    ]
    ranking_note = (
        "The rank follows the mean of the four scores, as in the paper's Algorithm 2; the paper's "
        "mean is computed from its Table 11. The combined score normalises each score first. The "
        "paper does not say how, and ours scales from the worst method to the best, so the two "
        "combined scores are on different scales."
    )
    ranking_table = Table(columns | dict.fromkeys(headings, format_number), ranking)
    return [
        PublishedTable(
            11, "Heatmap scores", build_table("Method", CAM_SCORE_KEYS, rows), score_note
        ),
        PublishedTable(12, "Ranking of the heatmap methods", ranking_table, ranking_note),
    ]
