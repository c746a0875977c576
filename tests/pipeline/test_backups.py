"""No command deletes or overwrites a user's file without a backup."""

import errno
import os

import filelock
import pytest
from helpers import TINY

import kcotton
from kcotton.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("no_xla")


def write_note(file):
    file.parent.mkdir(exist_ok=True)
    file.write_text("mine")


def test_audit_backs_up_a_run_whose_model_is_missing(own_run, sample):
    names = ["paper/notes.txt", "export/notes.txt", "explain/notes.txt"]
    for name in names:
        write_note(own_run / name)
    metrics = (own_run / "metrics.json").read_bytes()
    (own_run / "model.keras").unlink()
    kcotton.audit(sample, own_run, {"split.seed": 1})
    assert (own_run / "earlier/1/metrics.json").read_bytes() == metrics
    assert [(own_run / "earlier/1" / name).read_text() for name in names] == ["mine"] * 3


def test_first_explain_stage_backs_up_the_users_directory(own_run, sample):
    write_note(own_run / "explain/notes.txt")
    settings = TINY | {"explain.methods": ["gradcam"], "explain.steps": 0}
    kcotton.run("concat", sample, own_run, settings=settings, until="explain")
    assert (own_run / "earlier/1/explain/notes.txt").read_text() == "mine"


def test_edited_report_file_is_backed_up_once(own_run):
    run = RunDirectory(own_run)
    write_note(run / "paper/methods.md")
    for _ in range(2):
        with run.replace_report():
            (run / "paper/methods.md").write_text("generated")
    assert [file.read_text() for file in own_run.glob("earlier/*/paper/methods.md")] == ["mine"]


def test_changed_study_backs_up_its_recipe(sample, tmp_path):
    for name in ("first", "first", "second"):
        kcotton.run("concat", sample, tmp_path, settings={"variants": {name: {}}}, until="audit")
    (backup,) = tmp_path.glob("earlier/*")
    assert list(RunDirectory(backup).read_recipe().variants) == ["first"]
    with pytest.raises(kcotton.KcottonError, match="cannot be named 'paper'"):
        kcotton.run("concat", sample, tmp_path, settings={"variants": {"paper": {}}})


@pytest.mark.parametrize("cause", ["permissions", "mount"])
def test_export_of_a_read_only_run_names_the_cause(cause, own_run, monkeypatch):
    def raise_read_only(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    # chmod does not restrict root, which CI containers use.
    if cause == "permissions":
        monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    else:
        monkeypatch.setattr(filelock.FileLock, "acquire", raise_read_only)
    with pytest.raises(kcotton.KcottonError, match=r"Cannot write .*ead-only"):
        kcotton.export(own_run)
