"""The fusion paper's recipe at full size on cotton4. It rewrites the tables in docs/papers.md."""

from pathlib import Path

from benchmarks.bench import Bench, print_row, time_command
from kcotton.reporting.published import build_published_tables, read_model_runs
from kcotton.reporting.published_rows import PublishedTable
from kcotton.storage.run_directory import PAPER, RunDirectory
from kcotton.utils.files import write_text

PAGE = Path(__file__).parents[1] / "docs/papers.md"
START_MARKER = "<!-- benchmarks/papers.py writes the tables from here -->"
END_MARKER = "<!-- to here -->"


def run(bench: Bench) -> None:
    """Run or resume the study in `bench.work`, unless it is finished, and update the page."""
    study = RunDirectory(bench.work / "fusion")
    if not (study / PAPER / "published.html").is_file():
        arguments = ("papers/fusion", "--data", bench.data / "cotton4", "--out", study.path)
        print_row("papers/fusion", time_command("run", *arguments)[0], "s")
    tables = build_published_tables("fusion", read_model_runs(study))
    before, generated = PAGE.read_text("utf-8").split(START_MARKER)
    after = generated.split(END_MARKER)[1]
    sections = [before + START_MARKER, *map(format_section, tables), END_MARKER + after]
    write_text(PAGE, "\n\n".join(sections))


def format_section(published: PublishedTable) -> str:
    """Return the table's heading, note and cells as Markdown."""
    table = published.table
    rows = [list(table.columns), ["---"] * len(table.columns), *table.cells]
    cells = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    heading = f"### Table {published.number}. {published.title}"
    return "\n\n".join(filter(None, [heading, published.note, cells]))
