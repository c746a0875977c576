"""The commands and their options. Each calls the Python function of the same name.

`predict` uses the predictor directly instead, so that it can print each prediction at once.
"""

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import kcotton
from kcotton.cli import surveying, teaching
from kcotton.cli.options import (
    add_server_options,
    data_option,
    json_option,
    map_option,
    out_option,
    print_report,
    set_option,
    wording_option,
)
from kcotton.recipe import catalog
from kcotton.utils.arguments import use_command_line_syntax
from kcotton.utils.backend import BACKENDS
from kcotton.utils.environment import DEBUG, read_environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.process import configure_process
from kcotton.utils.progress import disable_propagation
from kcotton.utils.report import Report
from kcotton.utils.terminal import format_table, replace_control_characters
from kcotton.utils.version import __version__


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            with use_command_line_syntax(), disable_propagation():
                return super().invoke(context)
        except BrokenPipeError:
            raise
        except (KcottonError, OSError, MemoryError) as error:
            if DEBUG:
                raise
            raise click.ClickException(
                replace_control_characters(str(error)) or "There is not enough memory."
            ) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """From leaf photos to an honestly evaluated, explained, phone-ready disease classifier.

    \b
    Train on a folder with a subfolder for each class, then diagnose new photos:
      kcotton run recipes/best.yaml --data leaves --out runs/mine
      kcotton predict runs/mine new-photos

    kcotton COMMAND --help lists a command's options.
    """
    configure_process()
    # On Windows, redirected stdout defaults to a code page that cannot encode all names.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


for _command in (teaching.suggest, teaching.review, teaching.teach, surveying.survey):
    main.add_command(_command)


@main.command()
@click.argument("recipe")
@data_option
@out_option
@click.option("--backend", type=click.Choice(BACKENDS), help="Default: tensorflow.")
@set_option
@click.option("--until", type=click.Choice(catalog.STAGES), help="Stop after this stage.")
@json_option
def run(as_json: bool, **options: Any) -> None:
    """Train a model, and write its report.

    RECIPE says which model: recipes/best.yaml is the most accurate, and `kcotton recipes` lists
    the others. Without --data, it trains on drawn sample leaves.
    """
    print_report(kcotton.run(**options), as_json)


@main.command()
@click.argument("data", metavar="SRC...", nargs=-1, required=True)
@out_option
@set_option
@json_option
def audit(as_json: bool, **options: Any) -> None:
    """Find copies, label conflicts, leaks and shortcuts in a dataset."""
    print_report(kcotton.audit(**options), as_json)


@main.command()
@click.argument("model")
@click.argument("photos", metavar="PHOTO_OR_DIR...", nargs=-1, required=True)
@click.option("--combine", is_flag=True, help="The photos show one plant: give one diagnosis.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option(
    "--masks-out",
    type=click.Path(file_okay=False, path_type=Path),
    help="With a severity model, write each photo's mask into this folder.",
)
@json_option
def predict(
    model: str,
    photos: tuple[str, ...],
    combine: bool,
    as_csv: bool,
    masks_out: Path | None,
    as_json: bool,
) -> None:
    """Diagnose photos. MODEL is a run folder, a .keras file or a .tflite file."""
    from kcotton.cli import predictions as printing
    from kcotton.datasets.inputs import parse_photo_inputs
    from kcotton.inference.plant import combine_predictions
    from kcotton.inference.prediction import Prediction
    from kcotton.inference.predictor import open_predictor

    if as_csv and as_json:
        raise click.UsageError("Choose --csv or --json.")
    inputs, predictor = parse_photo_inputs(photos), open_predictor(model)
    has_readable_photo = False

    def generate_predictions() -> Iterator[Prediction]:
        nonlocal has_readable_photo
        results = predictor.predict(inputs, masks_out)
        if combine:
            results = iter([combine_predictions(results, predictor.healthy)])
        for result in results:
            has_readable_photo |= result.is_readable
            yield result

    if as_json:
        printing.print_json(generate_predictions(), predictor)
    elif as_csv:
        printing.print_csv(generate_predictions(), predictor, [photo.name for photo in inputs])
    else:
        printing.print_text(generate_predictions())
    if not has_readable_photo:
        raise KcottonError("No photo could be read.")


@main.command()
@click.argument("model")
@click.argument("data", metavar="SRC")
@map_option
@set_option
@json_option
def evaluate(as_json: bool, **options: Any) -> None:
    """Score a model on labelled photos."""
    print_report(kcotton.evaluate(**options), as_json)


@main.command()
@click.argument("run")
@click.argument("photos", metavar="PHOTO_OR_DIR...", nargs=-1, required=True)
@click.option(
    "--method",
    "methods",
    multiple=True,
    metavar="M",
    help=f"{', '.join(catalog.METHODS)}. Default: all.",
)
@click.option(
    "--masks", metavar="DIR", help="Lesion masks to score against: images, LabelMe, COCO or YOLO."
)
@click.option("--class", "target", help="Explain this class instead of the predicted one.")
@out_option
@set_option
@json_option
def explain(as_json: bool, **options: Any) -> None:
    """Draw and score heatmaps of where the model looks."""
    print_report(kcotton.explain(**options), as_json)


@main.command()
@click.argument("run")
@click.option(
    "--format",
    "formats",
    multiple=True,
    type=click.Choice(catalog.FORMATS),
    help="web is the page for phones. Default: the recipe's.",
)
@click.option(
    "--precision", type=click.Choice(["float32", "float16", "int8"]), help="Of the TFLite file."
)
@click.option("--data", multiple=True, metavar="SRC", help="The run's photos, if they have moved.")
@wording_option
@set_option
@json_option
def export(as_json: bool, **options: Any) -> None:
    """Write a page for phones, a TFLite file or a SavedModel."""
    print_report(kcotton.export(**options), as_json)


@main.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", type=click.Path(dir_okay=False), help="Also write this HTML file.")
@json_option
def compare(as_json: bool, **options: Any) -> None:
    """Rank runs, with intervals, paired tests and costs."""
    print_report(kcotton.compare(**options), as_json)


@main.command()
@click.argument("model")
@wording_option
@add_server_options
def serve(model: str, wording: str | None, **address: Any) -> None:
    """Serve the diagnosis page and its HTTP API."""
    from kcotton.web import server
    from kcotton.web.hosting import Address

    server.serve(Path(model), Path(wording) if wording else None, Address(**address))


@main.command()
@click.argument("name", required=False)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Copy the recipe to this new file.",
)
@json_option
def recipes(name: str | None, out: Path | None, as_json: bool) -> None:
    """List the recipes that come with kcotton, or print or copy one."""
    from kcotton.recipe.loader import find_recipe, list_builtin_recipes

    if not name:
        # A recipe's first line is its command, and its second is its description.
        descriptions = {
            key: file.read_text("utf-8").splitlines()[1].lstrip("# ")
            for key, file in list_builtin_recipes().items()
        }
        print_report(
            Report(
                descriptions,
                text=format_table(["recipe", "what it does"], list(descriptions.items())),
            ),
            as_json,
        )
        return
    source = find_recipe(name).read_text("utf-8")
    if out:
        with out.open("x", encoding="utf-8") as file:
            file.write(source)
    message = f"Copied to {out}" if out else source.rstrip()
    print_report(Report({"name": name, "text": source}, text=message), as_json)


@main.command()
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@click.argument("matching", default="")
@json_option
def cache(action: str, matching: str, as_json: bool) -> None:
    """List or clear the cache. MATCHING picks entries by their description."""
    from kcotton.features import store

    directory = read_environment().cache
    entries = (
        store.clear_entries(directory, matching)
        if action == "clear"
        else store.list_entries(directory, matching)
    )
    entry_table = format_table(
        ["entry", "MB"], [(entry.about, f"{entry.bytes / 1e6:.1f}") for entry in entries]
    )
    preposition = "removed from" if action == "clear" else "in"
    total_line = f"{sum(entry.bytes for entry in entries) / 1e6:.1f} MB {preposition} {directory}"
    rows = [
        {"path": str(entry.path), "about": entry.about, "bytes": entry.bytes} for entry in entries
    ]
    print_report(Report({"entries": rows}, text=f"{entry_table}\n{total_line}"), as_json)
