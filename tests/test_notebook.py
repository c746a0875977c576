"""The Colab notebooks, and the cell with which both install kcotton."""

import html
import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest
from helpers import TINY, TOY_BACKBONE

from kcotton import Report
from kcotton.datasets.synthetic import generate_sample_dataset

ROOT = Path(__file__).parents[1]
INSTALLED_VERSIONS = "keras==3.13.2\nnumpy==2.1.3\n"


def read_first_code_cell(name):
    cells = json.loads((ROOT / f"notebooks/{name}.ipynb").read_text("utf-8"))["cells"]
    return "".join(next(cell for cell in cells if cell["cell_type"] == "code")["source"])


def create_checkout(directory):
    (directory / "kcotton").mkdir(parents=True)
    (directory / "kcotton/__init__.py").touch()
    return directory


def create_archive(path):
    """Write a zip of a checkout, with the second top-level directory that macOS adds."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("project/kcotton/__init__.py", "")
        archive.writestr("__MACOSX/._project", "")
    return path


@pytest.fixture
def run_install_cell(tmp_path, monkeypatch):
    """Runs the cell in an empty directory with a mock pip, and returns the URL that it installs."""
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")

    def run_cell(source="", upload=None):
        urls = []

        def run_pip(command, **options):
            if "install" in command:
                assert command[command.index("--constraint") + 1].read_text() == INSTALLED_VERSIONS
                urls.append(command[-1].removeprefix("kcotton[app] @ "))
                if urls[-1].startswith("file:"):
                    assert Path(url2pathname(urlparse(urls[-1]).path)).exists()
            return subprocess.CompletedProcess(command, 0, INSTALLED_VERSIONS, "")

        cell = read_first_code_cell("quickstart").replace('SOURCE = ""', f"SOURCE = {source!r}")
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", run_pip)
            patch.setattr(metadata, "distributions", lambda name: iter(()))
            if upload:
                colab = SimpleNamespace(files=SimpleNamespace(upload=upload))
                patch.setitem(sys.modules, "google.colab", colab)
            exec(cell, {})
        (url,) = urls
        return url

    return run_cell


def test_notebooks_have_same_install_cell():
    assert read_first_code_cell("students") == read_first_code_cell("quickstart")


@pytest.mark.parametrize("prefix", ["", "git+"])
def test_install_cell_accepts_git_address(run_install_cell, prefix):
    address = "https://git.invalid/kcotton.git"
    assert run_install_cell(prefix + address) == f"git+{address}"


def test_install_cell_finds_wheel(run_install_cell):
    (wheel := Path("kcotton-1.0-py3-none-any.whl").absolute()).touch()
    assert run_install_cell() == wheel.as_uri()


def test_install_cell_finds_source_archive(run_install_cell):
    create_archive("kcotton (1).zip")
    assert run_install_cell().endswith("/project")


@pytest.mark.parametrize("relative_path", ["..", "kcotton"])
def test_install_cell_finds_checkout(run_install_cell, relative_path):
    checkout = create_checkout(Path(relative_path).resolve())
    assert run_install_cell() == checkout.as_uri()


def test_install_cell_requests_upload_on_colab(run_install_cell, capsys):
    assert run_install_cell(upload=lambda: {create_archive("code.zip"): b""}).endswith("/project")
    assert "Upload a zip" in capsys.readouterr().out


@pytest.mark.parametrize("upload", [None, dict], ids=["outside-colab", "cancelled-upload"])
def test_install_cell_reports_missing_source(run_install_cell, upload):
    with pytest.raises(FileNotFoundError, match=r"not found\. Upload a zip .* set SOURCE"):
        run_install_cell(upload=upload)


def test_install_cell_rejects_unrelated_archive(run_install_cell):
    with zipfile.ZipFile("leaves.zip", "w") as archive:
        archive.writestr("healthy/0.jpg", "")
    with pytest.raises(FileNotFoundError, match=r"leaves\.zip does not contain kcotton"):
        run_install_cell("leaves.zip")


def test_displayed_report_resolves_fragment_links_inside_iframe(tmp_path):
    shutil.copy(ROOT / "kcotton/reporting/templates/page.html", tmp_path / "report.html")
    assert html.escape('<base href="about:srcdoc">') in Report({}, tmp_path)._repr_html_()


@pytest.mark.skipif(not os.environ.get("KCOTTON_TEST_COLAB"), reason="runs in tox -e colab")
def test_installation_keeps_colab_versions():
    pins = dict(
        line.split("==") for line in (ROOT / "requirements/colab.txt").read_text().splitlines()[1:]
    )
    assert {name: metadata.version(name) for name in pins} == pins


def execute_notebook(name, directory, **parameters):
    """Run a notebook in `directory`, and return each code cell's MIME bundles by cell ID."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    cell = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(directory))
    outputs = {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}
    # A cell's value is a raw `repr` unless it has an HTML form.
    for cell_id, cell_outputs in outputs.items():
        results = [output for output in cell_outputs if output.output_type == "execute_result"]
        assert all("text/html" in result.data for result in results), cell_id
    return {key: [output.get("data", {}) for output in value] for key, value in outputs.items()}


def list_cells_with_output(bundles, mime_type, prefix=""):
    return [
        cell_id
        for cell_id, cell_bundles in bundles.items()
        if any(mime_type in data and data[mime_type].startswith(prefix) for data in cell_bundles)
    ]


@pytest.mark.slow
@pytest.mark.notebook
def test_quickstart_displays_reports_and_exports_page(sample, tmp_path):
    # `suggest` skips training photos, and only the eleventh leaf of each class is new.
    generate_sample_dataset(tmp_path / "field", per_class=11)
    bundles = execute_notebook(
        "quickstart",
        tmp_path,
        DATA=shutil.make_archive(tmp_path / "leaves", "zip", sample / "images"),
        # The toy CNN changes its answers in int8, which the export rejects.
        SETTINGS=TINY | {"split.folds": 0, "export.precision": "float16"},
        MY_PHOTOS=str(tmp_path / "field/images"),
        MY_PLOTS=str(sample / "images"),
    )
    report_cells = list_cells_with_output(bundles, "text/html", "<iframe")
    assert report_cells == ["audit", "train", "explain", "survey"]
    assert list_cells_with_output(bundles, "image/png") == ["teach", "diagnose"]
    assert (tmp_path / "kcotton-work/survey/incidence.csv").is_file()
    with zipfile.ZipFile(tmp_path / "exported-model.zip") as export:
        assert export.getinfo("model.tflite").file_size > 10**5
        assert export.getinfo("web/index.html").file_size > 10**6


@pytest.mark.slow
@pytest.mark.notebook
def test_student_notebook_displays_photos_losses_and_heatmaps(sample, tmp_path):
    second_backbone = shutil.copytree(TOY_BACKBONE, tmp_path / "second_resnet")
    bundles = execute_notebook(
        "students",
        tmp_path,
        DATA=str(sample / "images"),
        BACKBONES=[TOY_BACKBONE, str(second_backbone)],
        IMAGE_SIZE=64,
    )
    assert list_cells_with_output(bundles, "image/png") == ["photos", "accuracy", "cams"]
