"""The labelling page, and the table that it keeps."""

import errno
import re
import shutil
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from helpers import read_rows
from PIL import Image, ImageOps

import kcotton
from kcotton import KcottonError
from kcotton.active_learning.label_table import LabelTable
from kcotton.active_learning.pool import SuspectLabel
from kcotton.active_learning.session import ReviewSession
from kcotton.api.labelling import open_review
from kcotton.datasets.dataset import Photo
from kcotton.datasets.synthetic import generate_sample_dataset
from kcotton.utils.environment import read_environment
from kcotton.utils.files import compute_file_digest
from kcotton.web.review import build_review_app

pytestmark = pytest.mark.usefixtures("no_xla")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Twelve leaves that the run has not seen."""
    directory = tmp_path_factory.mktemp("pool")
    generate_sample_dataset(directory, per_class=13)
    for file in directory.glob("images/*/0?.png"):
        file.unlink()
    return directory / "images"


def test_two_sessions_share_one_table(trained, pool, tmp_path):
    table, before = tmp_path / "labels.csv", sorted(pool.rglob("*"))
    first, second = (open_review(trained, [str(pool)], table, read_environment()) for _ in range(2))
    for index in range(11):
        session = (first, second)[index % 2]
        card = session.get_state().cards[0]
        session.record_decision(
            card.id, None if index == 0 else card.files[0].split("/")[-2].upper()
        )
    state = first.get_state()
    class_counts = [entry.count for entry in state.classes]
    assert (state.remaining["new"], sum(class_counts), len(class_counts)) == (1, 10, 4)
    assert state.recent_correct == sum(row["guess"] == row["label"] for row in read_rows(table)) > 4

    assert second.get_state(second.undo("", state.last_decision.id)).cards[0].id == card.id
    assert len(read_rows(table)) == 10
    assert sorted(pool.rglob("*")) == before
    with pytest.raises(KcottonError, match="cannot be a class"):
        first.record_decision(card.id, "not sure")


def test_decision_corrects_all_copies(leaves, tmp_path):
    original = leaves / "synthetic_healthy/00.png"
    ImageOps.mirror(Image.open(original)).save(leaves / "synthetic_curl_virus/twin.png")
    audit = kcotton.audit(leaves)
    files = [
        Photo(row["path"], leaves / row["path"], row["label"], digest=row["digest"])
        for row in audit["images"]
        if row["conflict"]
    ]
    table = LabelTable(tmp_path / "labels.csv")
    session = ReviewSession(list(audit["classes"]), None, [SuspectLabel(files, None, None)], table)
    (card,) = session.get_state().cards
    assert card.labels == ["synthetic_curl_virus", "synthetic_healthy"]
    session.record_decision(card.id, "synthetic_healthy")

    shutil.copy(table.file, leaves / "labels.csv")
    inside = kcotton.audit(leaves)
    (leaves / "labels.csv").unlink()
    for result in (inside, kcotton.audit([leaves, table.file])):
        assert (result["files"], result["conflicts"]) == (41, [])
        assert result["classes"]["synthetic_healthy"]["files"] == 11


def test_table_with_other_columns_is_not_overwritten(tmp_path):
    (tmp_path / "mine.csv").write_text("path,label,notes\n1.jpg,a,keep me")
    with pytest.raises(KcottonError, match="would lose"):
        LabelTable(tmp_path / "mine.csv").check_usable()


@pytest.mark.parametrize("locked_method", ["replace", "read_bytes"])
def test_locked_table_raises_and_is_unchanged(locked_method, leaves, tmp_path, monkeypatch):
    files = sorted(leaves.rglob("*.png"))[:2]
    photos = [Photo(file.name, file, "", digest=compute_file_digest(file)[:32]) for file in files]
    table = LabelTable(tmp_path / "labels.csv")
    client = TestClient(build_review_app(ReviewSession(["a"], None, [], table, photos)))
    body = {"device": "a", "version": "", "label": "a"}
    first, second = (body | {"id": photo.digest, "request_id": photo.path} for photo in photos)
    undo = {"device": "a", "decision_id": first["request_id"]}
    client.post("/api/decide", json=first)
    before = table.file.read_bytes()

    def raise_permission_error(*_):
        raise PermissionError(errno.EACCES, "Permission denied", str(table.file))

    with monkeypatch.context() as patch:
        patch.setattr(Path, locked_method, raise_permission_error)
        for reply in (client.post("/api/decide", json=second), client.post("/api/undo", json=undo)):
            assert reply.status_code == 400
            assert re.search(r"labels\.csv.*Excel", reply.json()["detail"])
    assert table.file.read_bytes() == before
    assert client.get("/api/state?device=a").json()["cards"][0]["id"] == second["id"]
    assert client.post("/api/decide", json=second).json()["classes"][0]["count"] == 2


def test_read_only_run_requires_external_label_table(own_run, pool, tmp_path, monkeypatch):
    # Permission bits do not restrict root, so the operating system's answer is mocked.
    monkeypatch.setattr("os.access", lambda path, *_, **__: not Path(path).is_relative_to(own_run))
    before = {file: file.stat().st_mtime_ns for file in own_run.rglob("*")}
    with pytest.raises(KcottonError, match=r"read-only.*`labels=`"):
        open_review(own_run, [str(pool)], None, read_environment())
    session = open_review(own_run, [str(pool)], tmp_path / "labels.csv", read_environment())
    session.record_decision(session.get_state().cards[0].id, "mites")
    assert [row["label"] for row in read_rows(tmp_path / "labels.csv")] == ["mites"]
    assert {file: file.stat().st_mtime_ns for file in own_run.rglob("*")} == before


def test_review_of_an_audit_corrects_its_counts(leaves, pool, tmp_path):
    original = leaves / "synthetic_healthy/00.png"
    ImageOps.mirror(Image.open(original)).save(leaves / "synthetic_curl_virus/twin.png")
    directory = tmp_path / "audit"
    kcotton.audit(leaves, directory)
    session = open_review(directory, [str(pool)], None, read_environment())
    state = session.get_state("doubts")
    assert state.remaining == {"new": 12, "doubts": 1, "skipped": 0}
    session.record_decision(state.cards[0].id, "synthetic_healthy")
    session.rename_class("synthetic_curl_virus", "curl", can_merge=False)

    result = kcotton.audit([leaves, directory / "labels.csv"], directory)
    assert [Path(path).name for path in result["corrected"]] == ["twin.png"]
    counts = {name: item["files"] for name, item in result["classes"].items()}
    assert (len(counts), counts["curl"], counts["synthetic_healthy"]) == (4, 10, 11)
    assert "your review corrected" in (directory / "report.html").read_text()
    assert open_review(directory, [], None, read_environment()).get_state().labeled_count == 1
