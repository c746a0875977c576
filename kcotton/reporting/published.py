"""Writes a paper's tables, with its published values, from a finished run or study."""

from pathlib import Path

from kcotton.reporting.pages import render_template
from kcotton.reporting.published_cottonleafnet import build_cottonleafnet_tables
from kcotton.reporting.published_fusion import build_fusion_tables
from kcotton.reporting.published_rows import ModelRun, PublishedTable
from kcotton.storage.run_directory import PAPER, RunDirectory
from kcotton.utils.files import remove_path, write_text

_TITLES = {"fusion": "The fusion paper's tables", "cottonleafnet": "CottonLeafNet's tables"}
_BUILDERS = {"fusion": build_fusion_tables, "cottonleafnet": build_cottonleafnet_tables}


def list_model_directories(directory: RunDirectory) -> dict[str, RunDirectory]:
    """Return the variants of a study by name, or else the single run under its model's name."""
    if variants := directory.state.variants:
        return {name: RunDirectory(directory / name) for name in variants}
    model = directory.read_recipe().model
    name = model.fusion if model.backbones[1:] else model.backbones[0]
    is_cottonleafnet = model.backbones[1:] and directory.read_recipe().paper == "cottonleafnet"
    return {"cottonleafnet" if is_cottonleafnet else name: directory}


def get_grouped_directory(run: RunDirectory) -> RunDirectory:
    return RunDirectory(run / "by-group")


def read_model_runs(directory: RunDirectory) -> list[ModelRun]:
    runs = []
    for name, run in list_model_directories(directory).items():
        recipe, grouped = run.read_recipe(), get_grouped_directory(run)
        is_grouped = recipe.split.by == "image" and grouped.is_stage_finished("evaluate")
        runs.append(ModelRun(name, recipe, run, grouped if is_grouped else None))
    return runs


def build_published_tables(paper: str, runs: list[ModelRun]) -> list[PublishedTable]:
    """Return those of the tables of `paper` for which `runs` have figures."""
    return [item for item in _BUILDERS[paper](runs) if item.table.rows]


def write_published_report(directory: RunDirectory) -> Path:
    """Write `published.html` and each table's files to `paper/`, and return the page's path."""
    paper, runs = directory.read_recipe().paper, read_model_runs(directory)
    page, artifacts = render_template(
        "published.html",
        title=_TITLES[paper],
        paper=paper,
        runs=runs,
        evaluations={source: run.read_evaluation() for source, run in runs[0].directories.items()},
        published_tables=build_published_tables(paper, runs),
    )
    output_directory = directory / PAPER
    output_directory.mkdir(exist_ok=True)
    for stale_file in output_directory.glob("published-table-*"):
        remove_path(stale_file)
    for name, artifact in artifacts.items():
        artifact.save(output_directory, name)
    write_text(output_directory / "published.html", page)
    return output_directory / "published.html"
