"""The commands that adapt a trained run to the user's own field."""

import json
from typing import Any

import click

import kcotton
from kcotton.api.teach import LAST_STAGES
from kcotton.cli.options import (
    add_server_options,
    data_option,
    json_option,
    map_option,
    out_option,
    print_report,
    set_option,
)
from kcotton.utils.terminal import replace_control_characters


@click.command()
@click.argument("run")
@click.argument("photos", metavar="PHOTO_OR_DIR...", nargs=-1, required=True)
@click.option("--count", default=20, show_default=True, type=click.IntRange(1), help="How many.")
@click.option("--labels", metavar="TABLE", help="The photos labelled so far.")
@json_option
def suggest(as_json: bool, **options: Any) -> None:
    """List the photos that are most worth labelling."""
    paths = [suggestion.path for suggestion in kcotton.suggest(**options)]
    if as_json:
        click.echo(json.dumps([{"path": path} for path in paths], indent=1))
    else:
        click.echo(replace_control_characters("\n".join(paths)))


@click.command()
@click.argument("run")
@click.argument("photos", metavar="[PHOTO_OR_DIR...]", nargs=-1)
@click.option(
    "--labels",
    metavar="TABLE",
    help="The CSV file to keep. Default: RUN/labels.csv, or checked.csv beside --sample.",
)
@click.option("--sample", metavar="TABLE", help="A survey's sample.csv, to label in its order.")
@click.option("--masks", metavar="DIR", help="Outline leaves and lesions, and save the masks here.")
@add_server_options
def review(**options: Any) -> None:
    """Label photos or outline lesions, on a page in your browser."""
    kcotton.review(**options)


@click.command()
@click.argument("run")
@data_option
@out_option
@map_option
@click.option(
    "--decline", multiple=True, metavar="PHOTO_OR_DIR", help='Photos that must get "not sure".'
)
@click.option(
    "--originals",
    multiple=True,
    metavar="SRC",
    help="The run's photos, if they have moved and it has no photos.zip.",
)
@set_option
@click.option(
    "--until",
    default="evaluate",
    show_default=True,
    type=click.Choice(LAST_STAGES),
    help="Stop after this stage.",
)
@json_option
def teach(as_json: bool, **options: Any) -> None:
    """Add photos, corrections and new classes to a trained run."""
    print_report(kcotton.teach(**options), as_json)
