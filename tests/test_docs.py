"""Runs the manual's examples, and keeps its reference pages in step with the code."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import requests
from helpers import TINY, read_rows, run_command
from page_helpers import serve_in_thread
from reference_pages import GENERATED

import kcotton

pytestmark = pytest.mark.usefixtures("fast_runs")

ROOT = Path(__file__).parents[1]
# In this order, each page finds the runs that it refers to.
PAGES = [
    "docs/photos.md",
    "docs/runs.md",
    "docs/recipes.md",
    "docs/teaching.md",
    "docs/surveys.md",
    "docs/models.md",
    "docs/explanations.md",
    "docs/deployment.md",
    "docs/keras.md",
]
SMALL_SETTINGS = TINY | {
    "split.folds": 2,
    "train.epochs": 3,
    "explain.methods": "gradcam",
    "export.formats": "tflite",
}


def read_code_blocks(page):
    """Return the language and the text of each shell or Python example on `page`."""
    return re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def find_commands(text):
    """Return the arguments, as one string, of each line in `text` that runs kcotton."""
    return re.findall(r"(?:^|bin/)kcotton ([^\n]*)", text, re.M)


@pytest.mark.parametrize("page", GENERATED)
def test_generated_reference_is_up_to_date(page):
    assert page.read_text("utf-8") == GENERATED[page](), "run: python tests/reference_pages.py"


@pytest.mark.parametrize(
    "page", ["README.md", *sorted(f"docs/{p.name}" for p in (ROOT / "docs").glob("*.md"))]
)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", (ROOT / page).read_text(encoding="utf-8"))
    assert [path for path in targets if not (ROOT / page).parent.joinpath(path).exists()] == []


@pytest.mark.parametrize(
    "pages",
    [
        pytest.param(PAGES, id="guides"),
        pytest.param([*PAGES, "README.md"], id="guides-and-readme", marks=pytest.mark.slow),
    ],
)
def test_manual_examples_run(pages, sample, tmp_path, monkeypatch):
    for class_name, directory in (
        ("healthy", "leaves/healthy"),
        ("bacterial_blight", "leaves/blight"),
        ("healthy", "other/Fresh"),
        ("healthy", "new-photos"),
        ("healthy", "plots/north"),
    ):
        shutil.copytree(sample / f"images/synthetic_{class_name}", tmp_path / directory)
    monkeypatch.chdir(tmp_path)
    run = kcotton.run

    def run_small(recipe, *arguments, settings=None, **options):
        small = dict(SMALL_SETTINGS)
        if "finetune.blocks" in (settings or {}):
            small["finetune.epochs"] = 1
        # The later stages are the same for every run, so only one of them does those.
        if options.get("out") != "runs/mine":
            options["until"] = "evaluate"
        return run(recipe, *arguments, settings=small | (settings or {}), **options)

    monkeypatch.setattr("kcotton.run", run_small)
    command_count = 0
    for page in pages:
        namespace = {}
        for language, block in read_code_blocks(page):
            if language == "python":
                exec(block, namespace)
            for command in find_commands(block) if language == "sh" else ():
                run_command(*shlex.split(command, comments=True))
                command_count += 1
    assert command_count >= (15 if "README.md" in pages else 12)


def test_help_recommends_the_readme_commands():
    help_lines = map(str.strip, run_command("--help").stdout.splitlines())
    commands = find_commands(read_code_blocks("README.md")[1][1])
    assert len(commands) == 2
    assert {f"kcotton {command}" for command in commands} <= set(help_lines)


@pytest.mark.parametrize("page", sorted(path.name for path in (ROOT / "docs").glob("*.md")))
def test_commands_parse_identically_in_powershell(page):
    """Quotes, operators and variables differ between shells, except for plain double quotes."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    for block in re.findall(r"```(?:sh|text)\n(.*?)```", text, re.S):
        for command in find_commands(block):
            unquoted = re.sub(r'"[^"$`\\]*"', "", command.partition(" #")[0])
            assert re.fullmatch(r"[\w ./:=+>-]*", unquoted), command


def label_served_photos(build_app, *_):
    """Replace `host_app`: label each photo by its file name, through the review page's API."""
    with serve_in_thread(build_app()) as url:
        request = {"device": "test", "queue": "new"}
        state = requests.get(f"{url}/api/state", request, timeout=60).json()
        while state["cards"]:
            card = state["cards"][0]
            label = re.search(r"synthetic_[a-z_]+", card["files"][0])[0]
            decision = {"id": card["id"], "version": card["version"], "request_id": card["id"]}
            response = requests.post(
                f"{url}/api/decide", json=request | decision | {"label": label}, timeout=60
            )
            response.raise_for_status()
            state = response.json()


@pytest.mark.parametrize(
    "is_complete",
    [pytest.param(False, id="short"), pytest.param(True, id="complete", marks=pytest.mark.slow)],
)
def test_tutorial_runs(is_complete, sample, tmp_path, monkeypatch):
    """The short variant stops at evaluation, and omits the two commands that need an export."""
    for file in sample.glob("images/*/*.png"):
        index, class_name = int(file.stem), file.parent.name
        directory = {6: "my-photos", 7: "my-photos", 8: "plots/north", 9: "plots/south"}.get(
            index, f"kaggle/{class_name}"
        )
        (tmp_path / directory).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / directory / f"{class_name}-{file.name}")
    shutil.make_archive(tmp_path / "plots", "zip", tmp_path / "plots")
    settings = SMALL_SETTINGS | {"augment.views": 1}
    if not is_complete:
        settings["stages"] = ["audit", "train", "evaluate"]
    run = kcotton.run
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kcotton.run", lambda **options: run(**options | {"settings": settings}))
    monkeypatch.setattr("kagglehub.dataset_download", lambda _: tmp_path / "kaggle")
    monkeypatch.setattr("kcotton.web.hosting.host_app", label_served_photos)

    commands = find_commands("".join(block for _, block in read_code_blocks("docs/tutorial.md")))
    outputs = {
        command: run_command(*shlex.split(command)).stdout
        for command in commands
        if is_complete or "export" not in command
    }

    assert len(outputs) == (9 if is_complete else 7)
    assert any("Did it help?" in output for output in outputs.values())
    assert Path("runs/cotton/report.html").is_file()
    assert Path("runs/local/export/web/index.html").is_file() == is_complete
    assert len(read_rows(Path("labels.csv"))) == 8
    plots = read_rows(Path("survey/plots.csv"))
    assert {row["plot"]: row["checked"] for row in plots[:2]} == {"north": "4", "south": "4"}
