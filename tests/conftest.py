"""Shared fixtures. Runs use a toy backbone at a small size, so that they take seconds."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import TINY
from toy_tasks import SCHEMA_SETTINGS, generate_toy_tasks

import kcotton
from kcotton.datasets.synthetic import generate_sample_dataset
from kcotton.utils import backend, tensorflow_process
from kcotton.utils.process import configure_process


def pytest_collection(session):
    """Keras must start before test modules import it. pytest-xdist's controller imports none."""
    configure_process()
    if not session.config.pluginmanager.has_plugin("dsession"):
        backend.import_keras()


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """One directory for all of pytest-xdist's workers on this backend."""
    base = tmp_path_factory.getbasetemp()
    directory = (
        base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    ) / backend.get_backend()
    directory.mkdir(exist_ok=True)
    return directory


@pytest.fixture(scope="session")
def made_once(shared_directory):
    """A function that returns the directory `name`, which the first caller fills with `make`."""

    def get_directory(name, make):
        with FileLock(shared_directory / f"{name}.lock"):
            if not (shared_directory / f"{name}.done").exists():
                make(shared_directory / name)
                (shared_directory / f"{name}.done").touch()
        return shared_directory / name

    return get_directory


@pytest.fixture(scope="session", autouse=True)
def session_cache(shared_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KCOTTON_CACHE", str(shared_directory / "cache"))
        yield


@pytest.fixture(scope="session", autouse=True)
def in_process_converter():
    """Exports convert in this process: starting TensorFlow again takes longer than converting.

    The tests of `TensorFlowChild` itself import it before this patch, and subprocesses use it too.
    """
    with pytest.MonkeyPatch.context() as patch:
        for module in ("kcotton.utils.tensorflow_process", "kcotton.pipeline.run"):
            patch.setattr(
                f"{module}.TensorFlowChild", lambda: contextlib.nullcontext(tensorflow_process)
            )
        yield


@pytest.fixture
def no_xla(monkeypatch):
    """Disables XLA on TensorFlow, where it takes longer to compile a toy model than to run it."""
    if backend.get_backend() == "tensorflow":
        for module in ("kcotton.models.runner", "kcotton.training.loop"):
            monkeypatch.setattr(f"{module}.should_jit_compile", lambda _: False)


@pytest.fixture
def fast_runs(no_xla, monkeypatch):
    """Skips XLA on TensorFlow and the charts' files, which are half of a toy run's time.

    Shared runs, subprocesses and the tests of reports still use both.
    """
    monkeypatch.setattr("kcotton.reporting.plots.Chart.save", lambda *_: None)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("KCOTTON_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def real_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("KCOTTON_TEST_DATA", default))
    if not (directory / "cotton4").is_dir():
        pytest.skip(f"no real photos in {directory}; set KCOTTON_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def sample(made_once):
    """`images/` and `masks/` of 40 drawn leaves."""
    return made_once("sample", lambda directory: generate_sample_dataset(directory, per_class=10))


@pytest.fixture(scope="session")
def stored():
    """What release 0.2.0 wrote. These files are never regenerated."""
    return Path(__file__).parent / "stored" / "format-1"


@pytest.fixture
def leaves(sample, tmp_path):
    """A copy of the sample's class directories that a test may change."""
    return Path(shutil.copytree(sample / "images", tmp_path / "leaves"))


@pytest.fixture(scope="session")
def trained(sample, made_once):
    """A run directory, through evaluation. Tests must not change it."""
    return made_once(
        "trained", lambda out: kcotton.run("concat", sample, out, settings=TINY, until="evaluate")
    )


@pytest.fixture
def own_run(trained, tmp_path):
    """A copy of that run which a test may change."""
    return Path(shutil.copytree(trained, tmp_path / "run"))


@pytest.fixture(scope="session")
def exported(trained, made_once):
    return made_once("exported", lambda out: kcotton.export(shutil.copytree(trained, out)))


@pytest.fixture(scope="session")
def toy_tasks(made_once):
    """Drawn leaves with labels and grades: `images/`, `new/`, and a table for each schema."""
    return made_once("toy_tasks", generate_toy_tasks)


@pytest.fixture(scope="session")
def trained_tasks(toy_tasks, made_once):
    """A function from a key of `SCHEMA_SETTINGS` to its run, which tests must not change."""

    def get_run(schema_name):
        table, settings = toy_tasks / f"{schema_name}.csv", TINY | SCHEMA_SETTINGS[schema_name]
        return made_once(
            f"trained_{schema_name}",
            lambda out: kcotton.run("concat", table, out, settings=settings, until="evaluate"),
        )

    return get_run


@pytest.fixture(scope="session")
def exported_tasks(trained_tasks, made_once):
    """A function from a key of `SCHEMA_SETTINGS` to an exported copy of its run."""

    def get_run(schema_name):
        run = trained_tasks(schema_name)
        return made_once(
            f"exported_{schema_name}", lambda out: kcotton.export(shutil.copytree(run, out))
        )

    return get_run


@pytest.fixture
def phone():
    """A page in Chromium, as wide as a phone. A script error fails the test."""
    sync_api = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors = browser.new_page(viewport={"width": 390, "height": 800}), []
        sync_api.expect.set_options(timeout=60_000)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert errors == []
