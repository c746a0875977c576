"""What all Python calls share: process isolation, logging, argument syntax and DataFrames."""

import io
import json
import logging
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import TINY, read_rows, run_command, run_python

import kcotton
from kcotton.utils import progress
from kcotton.utils.arguments import format_argument, use_command_line_syntax

pytestmark = pytest.mark.usefixtures("fast_runs")


@pytest.mark.slow
def test_calls_do_not_change_process_state(sample, tmp_path):
    script = Path(__file__).with_name("process_state.py").read_text()
    photo, settings = (
        sample / "images/synthetic_healthy/00.png",
        TINY | {"split.folds": 2, "train.epochs": 1, "explain.steps": 0},
    )
    assert run_python(script, sample, tmp_path / "run", photo, json.dumps(settings)) == {}


def test_backend_is_passed_to_keras_without_changing_the_environment():
    pytest.importorskip("jax")
    code = """
import json, os
from kcotton.utils import backend

before, seen = dict(os.environ), []
backend._import_frameworks = lambda: seen.append(os.environ["KERAS_BACKEND"])
backend.select_backend("jax")
backend.import_keras()
print(json.dumps([seen, os.environ == before]))
"""
    assert run_python(code, KERAS_BACKEND="tensorflow") == [["jax"], True]


def test_logger_level_silences_messages_and_progress_bars(monkeypatch, caplog):
    output = io.StringIO()
    monkeypatch.setattr(progress, "console", progress.Console(file=output, force_terminal=True))

    def report_progress():
        progress.log_info("100% started")
        progress.log_warning("skipped")
        with progress.show_progress("decoding", 2) as advance:
            advance(2)

    with caplog.at_level(logging.ERROR, "kcotton"):
        report_progress()
    assert output.getvalue() == ""
    report_progress()
    for expected in ("started", "Warning: skipped", "decoding"):
        assert expected in output.getvalue()


def test_message_is_printed_once_if_the_user_configures_logging(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    logging.basicConfig(stream=sys.stderr, format="%(name)s: %(message)s")
    progress.log_info("started")
    assert capsys.readouterr().err == "kcotton: started\n"


def test_errors_name_the_callers_arguments(leaves):
    # The user's own text looks like an option, and must stay as it is.
    output_directory = leaves / "--out"
    with pytest.raises(kcotton.KcottonError, match=r"--out is inside .* with `out=`\.$"):
        kcotton.audit(leaves, output_directory)
    result = run_command("audit", leaves, f"--out={output_directory}", check=False)
    assert result.stderr.endswith("Choose another with --out.\n")


@pytest.mark.parametrize(
    ("name", "value", "python", "option"),
    [
        ("rescore", True, "rescore=True", "--rescore"),
        ("backend", "jax", 'backend="jax"', "--backend jax"),
        ("settings", {"a.b": True}, 'settings={"a.b": True}', "--set a.b=true"),
        ("mapping", {"a b": "ñ"}, 'mapping={"a b": "ñ"}', '--map "a b=ñ"'),
        ("mapping", {"$(a)": '"'}, r'mapping={"$(a)": "\""}', "--map '$(a)=\"'"),
    ],
)
def test_format_argument_quotes_values(name, value, python, option):
    assert format_argument(name, value) == python
    with use_command_line_syntax():
        assert format_argument(name, value) == option


@pytest.fixture
def frame(leaves, monkeypatch):
    """The photos of `leaves`, by paths relative to the working directory."""
    monkeypatch.chdir(leaves.parent)
    files = sorted(Path("leaves").glob("*/*.png"))
    return pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})


def test_dataframe_is_read_like_a_table(frame):
    frame["plant"] = [index // 2 for index in range(len(frame))]
    frame.to_csv("dataframe.csv", index=False)
    expected = kcotton.audit("dataframe.csv")["images"]
    assert len(expected) == 40
    assert kcotton.audit(frame.set_index("path"))["images"] == expected
    with pytest.raises(kcotton.KcottonError, match="must have a row"):
        kcotton.audit(frame[:0])


def test_run_on_dataframe_is_resumable_and_self_contained(frame, cache, capsys):
    frame = frame[frame["label"] < "synthetic_d"]
    settings = TINY | {"split.folds": 2, "train.epochs": 1, "augment.views": 1}
    for data in (frame, frame.copy()):
        report = kcotton.run("concat", data, settings=settings, until="train")
    assert "train: already done" in capsys.readouterr().err
    assert report.folder == Path("runs/concat-dataframe")
    expected = sorted(path.as_posix() for path in frame["path"])
    assert [row["path"] for row in read_rows(report.folder / "split.csv")] == expected
    for directory in ("leaves", *cache.glob("*/dataframe-*")):
        shutil.rmtree(directory)
    assert kcotton.audit(report.folder / "photos.zip", settings={"split.folds": 2})["files"] == 20


def test_evaluate_and_survey_accept_a_dataframe(frame, exported):
    model = shutil.copy(exported / "export/model.tflite", ".")
    assert (
        kcotton.evaluate(model, frame)["per_class"]
        == kcotton.evaluate(model, "leaves")["per_class"]
    )
    report = kcotton.survey(model, frame.rename(columns={"label": "plot"}))
    assert set(report["plots"]) == set(frame["label"])
    assert all(
        (report.folder / row["path"]).is_file() for row in read_rows(report.folder / "sample.csv")
    )
