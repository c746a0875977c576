"""Writes the manual's reference pages from the code. Run it after changing what they describe."""

import inspect
import json
from operator import attrgetter
from pathlib import Path

import click

import kcotton
from kcotton.cli.commands import main
from kcotton.evaluation.records import Comparison, Evaluation, OutsideMetrics
from kcotton.exporting.records import ExportChecks
from kcotton.inference.prediction import Prediction
from kcotton.model_selection.records import Audit
from kcotton.recipe.loader import list_builtin_recipes, list_recipe_keys
from kcotton.recipe.schema import Section
from kcotton.surveying.trial_records import AnalyzedSurvey
from kcotton.xai.records import Explanations

DOCS = Path(__file__).parents[1] / "docs"
FILES = {
    "audit.json": Audit,
    "metrics.json": Evaluation,
    "evaluate --json": OutsideMetrics,
    "comparison.json": Comparison,
    "scores.json": Explanations,
    "checks.json": ExportChecks,
    "survey.json": AnalyzedSurvey,
}
LIBRARY_SECTIONS = {
    "Models": ["create_model", "create_backbone", "adapt_model", "register_fusion"],
    "Heatmaps": ["compute_cam", "score_heatmaps"],
    "Features and groups": ["FeatureExtractor", "find_groups", "Model.embed"],
}
LIBRARY_NAMES = [name for names in LIBRARY_SECTIONS.values() for name in names]


def render_recipes():
    start = (DOCS / "recipes.md").read_text("utf-8").partition("## Reference")[0]
    lines = [start + "## Reference\n", "| recipe | what it does |", "| --- | --- |"]
    for name, file in list_builtin_recipes().items():
        lines.append(f"| `{name}` | {file.read_text().splitlines()[1][2:]} |")
    lines += ["", "| key | default | meaning |", "| --- | --- | --- |"]
    for key, field in list_recipe_keys().items():
        if not isinstance(field.default, Section):
            default = field.get_default(call_default_factory=True, validated_data={})
            default_text = json.dumps(default).replace('"', "")
            lines.append(f"| `{key}` | `{default_text}` | {field.description} |")
    return "\n".join(lines) + "\n"


def render_reference():
    intro = "This page is generated from the code. The recipe keys are under [Recipes](recipes.md)."
    return (
        "\n\n".join(
            ["# Reference", intro, *render_commands(), *render_python_calls(), *render_schemas()]
        )
        + "\n"
    )


def render_commands():
    yield "## Commands"
    for name, command in sorted(main.commands.items()):
        arguments = [
            parameter for parameter in command.params if isinstance(parameter, click.Argument)
        ]
        usage = " ".join(
            [name, *(parameter.metavar or parameter.name.upper() for parameter in arguments)]
        )
        yield f"### `kcotton {usage}`\n\n{command.help}"
        yield "\n".join(
            render_option(parameter) for parameter in command.params if parameter not in arguments
        )


def render_option(option):
    usage = " ".join(filter(None, [option.opts[0], option.metavar]))
    choices = ", ".join(getattr(option.type, "choices", ()))
    return " ".join(filter(None, [f"- `{usage}`", option.help, choices and f"One of: {choices}."]))


def render_python_calls():
    yield "## Python"
    yield "The layers and other parts for Keras users have [their own page](keras-reference.md)."
    names = [name for name in kcotton.__all__ if name not in (*LIBRARY_NAMES, "layers")]
    public = [getattr(kcotton, name) for name in names if name != "__version__"]
    for member in (*public, kcotton.Model.predict, kcotton.Model.heatmap, Prediction):
        title = member.__qualname__
        if inspect.isfunction(member):
            parameters = [name for name in inspect.signature(member).parameters if name != "self"]
            title += f"({', '.join(parameters)})"
        yield f"### `{title}`\n\n```text\n{inspect.getdoc(member)}\n```"


def render_keras_reference():
    intro = (
        "This page is generated from the docstrings. [The guide](keras.md) shows the parts in use, "
        "and the commands and their Python calls are in the [reference](reference.md)."
    )
    sections = ["# Keras reference", intro, "## Layers"]
    sections += [
        render_member(f"kcotton.layers.{name}", getattr(kcotton.layers, name))
        for name in kcotton.layers.__all__
    ]
    for heading, names in LIBRARY_SECTIONS.items():
        sections.append(f"## {heading}")
        sections += [render_member(f"kcotton.{name}", attrgetter(name)(kcotton)) for name in names]
    return "\n\n".join(sections) + "\n"


def render_member(name, member):
    """Return a heading, the signature with its defaults, and the docstring."""
    function = member.__init__ if inspect.isclass(member) else member
    is_inherited = not function.__module__.startswith("kcotton")
    signature = inspect.signature((lambda **kwargs: None) if is_inherited else function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    usage = f"{name.rpartition('.')[2]}{inspect.Signature(parameters).format(max_width=80)}"
    return f"### `{name}`\n\n```text\n{usage}\n\n{inspect.cleandoc(member.__doc__)}\n```"


def render_schemas():
    yield "## JSON"
    yield "\n".join(f"- `{file}` holds one `{record.__name__}`." for file, record in FILES.items())
    schemas_by_name = {}
    for record in FILES.values():
        schema = record.model_json_schema()
        schemas_by_name |= {record.__name__: schema} | schema.get("$defs", {})
    for name, schema in schemas_by_name.items():
        rows = [
            f"| `{key}` | {format_field_type(field)} | "
            f"{' '.join(field.get('description', '').split())} |"
            for key, field in schema["properties"].items()
        ]
        yield f"### `{name}`\n\n{schema.get('description', '')}".rstrip()
        yield "\n".join(["| key | type | notes |", "| --- | --- | --- |", *rows])


def format_field_type(field):
    if "$ref" in field:
        return field["$ref"].rpartition("/")[2]
    if "anyOf" in field:
        return " or ".join(map(format_field_type, field["anyOf"]))
    if "enum" in field:
        return " or ".join(f"`{value}`" for value in field["enum"])
    if "prefixItems" in field:
        return "interval"
    if "items" in field:
        return f"list of {format_field_type(field['items'])}"
    if "additionalProperties" in field:
        return f"{format_field_type(field['additionalProperties'])} by name"
    return field["type"]


GENERATED = {
    DOCS / "recipes.md": render_recipes,
    DOCS / "reference.md": render_reference,
    DOCS / "keras-reference.md": render_keras_reference,
}

if __name__ == "__main__":
    for page, render_page in GENERATED.items():
        page.write_text(render_page(), "utf-8")
