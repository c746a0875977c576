import errno
import os
from pathlib import Path

import pytest

from kcotton import KcottonError
from kcotton.utils.files import write_atomically, write_text


def read_tree(root):
    files = (file for file in root.rglob("*") if file.is_file())
    return {file.relative_to(root).as_posix(): file.read_text() for file in files}


def write_directory(path, text):
    with write_atomically(path) as scratch:
        scratch.mkdir()
        (scratch / "wording.csv").write_text(text)


def fail_renames(monkeypatch, should_fail, error):
    replace = Path.replace

    def replace_or_fail(source, target):
        if should_fail(source, target):
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)


def test_locked_file_is_reported_and_unchanged(tmp_path, monkeypatch):
    write_text(tmp_path / "labels.csv", "old")
    fail_renames(monkeypatch, lambda *_: True, PermissionError(errno.EACCES, "Access is denied"))
    with pytest.raises(KcottonError, match=r"labels\.csv.*open in another program"):
        write_text(tmp_path / "labels.csv", "new")
    assert read_tree(tmp_path) == {"labels.csv": "old"}


@pytest.mark.parametrize("locked_prefix", ["export", ".partial"])
def test_locked_directory_is_reported_and_unchanged(tmp_path, monkeypatch, locked_prefix):
    write_directory(tmp_path / "export", "old")
    error = PermissionError(errno.EACCES, "Access is denied")
    fail_renames(monkeypatch, lambda source, _: source.name.startswith(locked_prefix), error)
    with pytest.raises(KcottonError, match="open in another program"):
        write_directory(tmp_path / "export", "new")
    assert read_tree(tmp_path) == {"export/wording.csv": "old"}


def test_directory_is_restored_after_kill_between_renames(tmp_path, monkeypatch):
    write_directory(tmp_path / "export", "old")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        fail_renames(patch, lambda _, target: target.name == "export", SystemExit())
        write_directory(tmp_path / "export", "new")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "export"):
        raise KeyboardInterrupt
    assert read_tree(tmp_path) == {"export/wording.csv": "old"}
    write_directory(tmp_path / "export", "new")
    assert read_tree(tmp_path) == {"export/wording.csv": "new"}


def test_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    write_text(tmp_path / "labels.csv", "old")
    # Mocked, because permission bits do not bind the root user.
    monkeypatch.setattr(os, "access", lambda path, _: path.suffix != ".csv")
    with pytest.raises(KcottonError, match=r"labels\.csv is read-only"):
        write_text(tmp_path / "labels.csv", "new")
    assert read_tree(tmp_path) == {"labels.csv": "old"}


def test_error_on_another_file_is_not_attributed_to_target(tmp_path):
    with (
        pytest.raises(PermissionError, match=r"photo\.jpg"),
        write_atomically(tmp_path / "photos.zip"),
    ):
        raise PermissionError(errno.EACCES, "Permission denied", "photo.jpg")
