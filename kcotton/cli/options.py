"""Options that several commands share, and the printing of their results."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import click

from kcotton.utils.report import Report
from kcotton.utils.terminal import replace_control_characters


def _parse_settings(
    _context: click.Context, _option: click.Parameter, pairs: Iterable[str]
) -> dict[str, Any]:
    from kcotton.recipe.loader import parse_settings

    return parse_settings(pairs)


def _parse_mapping(
    _context: click.Context, _option: click.Parameter, pairs: Iterable[str]
) -> dict[str, str]:
    mapping = {}
    for pair in pairs:
        label, separator, class_name = pair.partition("=")
        if not separator:
            raise click.UsageError(f"--map needs THEIRS=OURS, not {pair!r}.")
        mapping[label] = class_name
    return mapping


map_option = click.option(
    "--map",
    "mapping",
    multiple=True,
    metavar="THEIRS=OURS",
    callback=_parse_mapping,
    help="Match one of the data's classes to one of the model's.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
set_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_settings,
    help="Override a recipe key.",
)
data_option = click.option(
    "--data",
    multiple=True,
    metavar="SRC",
    help="Class folders, an archive, a table or kaggle:owner/name. Repeat to merge.",
)
wording_option = click.option(
    "--wording", metavar="TABLE", help="The page's names, advice and translations."
)
out_option = click.option("--out", type=click.Path(file_okay=False), help="Folder for the results.")


def print_report(report: Report, as_json: bool) -> None:
    click.echo(json.dumps(report, indent=1) if as_json else replace_control_characters(report.text))


def add_server_options[Command: Callable[..., None]](command: Command) -> Command:
    options = [
        click.option(
            "--host", default="127.0.0.1", show_default=True, help="0.0.0.0 lets other devices in."
        ),
        click.option(
            "--port",
            default=7860,
            show_default=True,
            type=click.IntRange(1, 65535),
            help="The port to listen on.",
        ),
        click.option(
            "--password",
            envvar="KCOTTON_PASSWORD",
            show_envvar=True,
            help="Ask visitors for this, with any user name. With --host, one is generated.",
        ),
        click.option(
            "--allow-host",
            "allowed_hosts",
            multiple=True,
            metavar="NAME",
            help="Also answer to this name, which a proxy on this machine passes on.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command
