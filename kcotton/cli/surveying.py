"""The `survey` command."""

from collections.abc import Iterable
from typing import Any

import click

import kcotton
from kcotton.cli.options import json_option, map_option, out_option, print_report


def _parse_columns(
    _context: click.Context, _option: click.Parameter, pairs: Iterable[str]
) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in pairs:
        role, _, heading = map(str.strip, pair.partition("="))
        if not heading:
            raise click.UsageError(f"--column needs ROLE=HEADING, not {pair!r}.")
        if columns.setdefault(role.lower(), heading) != heading:
            raise click.UsageError(f"--column gives the role {role!r} two headings.")
    return columns


@click.command()
@click.argument("model")
@click.argument("data", metavar="SRC")
@click.option("--checked", metavar="TABLE", help="Your labels for the first rows of sample.csv.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="ROLE=HEADING",
    callback=_parse_columns,
    help="The table's heading for path, site, block, plot, plant, date, treatment, latitude or "
    "longitude.",
)
@click.option("--rescore", is_flag=True, help="Ignore the model's answers in a phone's log.")
@map_option
@out_option
@json_option
def survey(as_json: bool, **options: Any) -> None:
    """Estimate the disease in each plot, and compare treatments."""
    print_report(kcotton.survey(**options), as_json)
