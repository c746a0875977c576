"""The review's HTTP API, on photos that need no model."""

import errno
import itertools
import random
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient
from helpers import read_rows
from PIL import Image

from kcotton.active_learning.label_table import LabelTable
from kcotton.active_learning.session import ReviewSession
from kcotton.datasets.dataset import Design, Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.utils.files import compute_file_digest
from kcotton.web.review import build_review_app


class ReviewClient:
    """Calls a server that `restart` replaces, which discards all in-memory state."""

    def __init__(self, directory, photos, schema=None, is_sample=False):
        self.table, self.photos = directory / "labels.csv", photos
        self._schema, self._is_sample = schema, is_sample
        self._request_ids = map(str, itertools.count())
        self.restart()

    def restart(self):
        table, classes = LabelTable(self.table, self._schema), ["fussarium_wilt", "rust"]
        sample, groups = self.photos if self._is_sample else (), [[item] for item in self.photos]
        session = ReviewSession(classes, None, [], table, sample, groups)
        self.http = TestClient(build_review_app(session))

    def get(self, route, **parameters):
        return self.http.get(f"/api/{route}", params=parameters).json()

    def get_state(self, device="a", **parameters):
        return self.get("state", device=device, **parameters)

    def post(self, route, device, **body):
        body = {"device": device, "request_id": next(self._request_ids)} | body
        return self.http.post(f"/api/{route}", json=body)

    def decide(self, label, card=None, device="a", **body):
        card = card or self.get_state(device)["cards"][0]
        body |= {"id": card["id"], "version": card["version"], "label": label}
        return self.post("decide", device, **body)

    def undo(self, device="a"):
        return self.post("undo", device, decision_id=self.get_state(device)["last_decision"]["id"])

    def rename(self, old_name, new_name, merge=False):
        return self.post("classes/rename", "a", old_name=old_name, new_name=new_name, merge=merge)

    def read_labels(self):
        rows = read_rows(self.table) if self.table.exists() else []
        labels = {row["digest"]: row.get("label", row.get("labels")) for row in rows}
        assert len(labels) == len(rows)
        return labels

    def get_key_indices(self):
        return {entry["name"]: entry["key_index"] for entry in self.get_state()["classes"]}


@pytest.fixture
def photos(tmp_path):
    files = [tmp_path / f"{index}.png" for index in range(60)]
    for index, file in enumerate(files):
        Image.new("L", (8, 8), index).save(file)
    return [Photo(file.name, file, "", digest=compute_file_digest(file)[:32]) for file in files]


@pytest.fixture
def client(tmp_path, photos):
    return ReviewClient(tmp_path, photos)


@pytest.mark.parametrize(
    ("seed", "step_count"), [(0, 60), pytest.param(1, 500, marks=pytest.mark.slow)]
)
def test_random_actions_match_the_model(client, seed, step_count):
    rng = random.Random(seed)
    # The model is a stack of (request id, label) for each photo, and each device's requests.
    stacks = {photo.digest: [] for photo in client.photos}
    requests, seen_cards = {"a": [], "b": []}, []
    actions = ["label"] * 3 + ["skip", "undo", "undo", "edit", "stale", "kill", "sort"]

    def get_top(photo_id):
        return stacks[photo_id][-1] if stacks[photo_id] else (None, None)

    for step in range(step_count):
        device, action = rng.choice("ab"), rng.choice(actions)
        state = client.get_state(device)
        undoable = [(key, photo) for key, photo in requests[device] if get_top(photo)[0] == key]
        last = state["last_decision"]
        assert ([(last["id"], last["card"]["id"])] if last else []) == undoable[-1:]
        cards = state["cards"][:1]
        if action == "edit":
            cards = client.get("gallery", status=rng.choice(["labeled", "skipped"]))["cards"]
        candidates = [(card, get_top(card["id"])) for card in cards]
        seen_cards += candidates[:1]
        candidates = seen_cards if action == "stale" else candidates
        if action == "undo" and last:
            for _ in range(2):
                assert client.post("undo", device, decision_id=last["id"]).status_code == 200
            stacks[last["card"]["id"]].pop()
        elif action == "kill":
            client.restart()
        elif action == "sort" and client.table.exists():
            header, *lines = client.table.read_text().splitlines()
            client.table.write_text("\n".join([header, *rng.sample(lines, len(lines))]))
        elif action in ("label", "skip", "edit", "stale") and candidates:
            (card, seen_top), request_id = rng.choice(candidates), f"step-{step}"
            label = None if action == "skip" else rng.choice(["rust", "3", "mites"])
            is_current = get_top(card["id"]) == seen_top
            for _ in range(rng.choice([1, 2])):
                response = client.decide(label, card, device, request_id=request_id)
                assert response.status_code == (200 if is_current else 409)
            if is_current:
                stacks[card["id"]].append((request_id, label or ""))
                requests[device].append((request_id, card["id"]))
        assert client.read_labels() == {key: stack[-1][1] for key, stack in stacks.items() if stack}
        if step % 10 == 0:
            first, second = (
                {card["id"] for card in client.get_state(name)["cards"]} for name in "ab"
            )
            assert first.isdisjoint(second)


def test_undo_does_not_revert_another_device(client):
    card = client.decide("rust").json()["last_decision"]["card"]
    decision_id = client.get_state()["last_decision"]["id"]
    assert client.decide(None, card, "b").status_code == 400
    last = client.decide("mites", card, "b").json()["last_decision"]
    assert (last["text"], last["replaced_text"]) == ("mites", "rust")
    assert client.post("undo", "a", decision_id=decision_id).status_code == 409
    assert client.decide("3", card).json()["card"]["decision"]["text"] == "mites"
    assert client.read_labels() == {card["id"]: "mites"}


def test_retry_after_a_kill_between_the_writes_is_applied(client):
    client.decide("rust")
    table, card = client.table.read_bytes(), client.get_state()["cards"][0]
    client.decide("mites", card, request_id="retried")
    client.table.write_bytes(table)
    with client.table.with_suffix(".history.jsonl").open("a") as history:
        history.write('{"kind": "deci')
    client.restart()
    assert client.get_state()["last_decision"]["text"] == "rust"
    client.decide("mites", card, request_id="retried")
    assert list(client.read_labels().values()) == ["rust", "mites"]


def test_skipped_photos_can_be_revisited(client):
    skipped_ids = [client.decide(None).json()["last_decision"]["card"]["id"] for _ in range(2)]
    cards = client.get_state(queue="skipped")["cards"]
    assert [card["id"] for card in cards] == skipped_ids
    cards = client.decide(None, cards[0], queue="skipped").json()["cards"]
    assert [card["id"] for card in cards] == skipped_ids[::-1]
    assert client.decide("rust", cards[0]).json()["remaining"]["skipped"] == 1


def test_rename_and_merge_keep_keys_and_can_be_undone(client):
    for label in ("zinc", "3", "fussarium_wilt", "rust"):
        client.decide(label)
    labels, key_indices = client.read_labels(), client.get_key_indices()
    assert key_indices == {"fussarium_wilt": 0, "rust": 1, "zinc": 2, "3": 3}
    assert client.get("classes/check", name="Fusarium wilt")["similar"] == "fussarium_wilt"
    client.rename("fussarium_wilt", "Fusarium wilt")
    assert "exists" in client.rename("zinc", "RUST").json()["detail"]
    client.rename("zinc", "RUST", merge=True)
    client.restart()
    assert client.get_key_indices() == {"Fusarium wilt": 0, "rust": 1, "3": 3}
    assert list(client.read_labels().values()) == ["rust", "3", "Fusarium wilt", "rust"]
    assert "former name" in client.rename("3", "zinc").json()["detail"]

    page = client.get("gallery", class_name="rust", offset=1, limit=1)
    assert (page["total_count"], page["cards"][0]["files"]) == (2, ["0.png"])
    client.decide("3", page["cards"][0], "b")
    for device in "aab":
        client.undo(device)
    assert (client.read_labels(), client.get_key_indices()) == (labels, key_indices)


def test_merging_diseases_changes_each_label_of_a_photo(tmp_path, photos):
    client = ReviewClient(tmp_path, photos, LabelSchema(kind="multi_label", grades=("0", "1")))
    for label in ("rust; dust", "dust", "mites; rust"):
        client.decide(label, grade="1")
    client.rename("dust", "healthy", merge=True)
    client.rename("mites", "rust", merge=True)
    assert list(client.read_labels().values()) == ["rust", "healthy", "rust"]
    assert client.rename("healthy", "clean").status_code == 400


def test_table_without_history_can_be_edited(tmp_path, photos):
    client = ReviewClient(tmp_path, photos[:2])
    client.table.write_text(
        "path,label,guess,decided,digest\n0.png,Rust,,,\n"
        f"5.png,mites,rust,2026-07-10T09:00:00.000001+00:00,{photos[5].digest}\n"
    )
    state = client.get_state()
    assert (state["last_decision"], state["remaining"]["new"]) == (None, 1)
    for card in client.get("gallery")["cards"]:
        assert client.http.get(f"/api/photo/{card['id']}?thumbnail=true").status_code == 200
        client.decide("3", card)
    assert client.read_labels() == {photos[0].digest: "3", photos[5].digest: "3"}


def test_errors_name_the_cause(client, monkeypatch):
    card = client.get_state()["cards"][0]
    client.photos[0].file.unlink()
    assert "0.png was moved" in client.get(f"photo/{card['id']}")["detail"]
    client.decide("rust")

    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("pathlib.Path.replace", raise_io_error)
    for response in (client.decide("mites"), client.rename("rust", "roya")):
        assert "Input/output error" in response.json()["detail"]
    assert list(client.get_key_indices()) == ["fussarium_wilt", "rust"]


def test_sample_has_a_target_for_each_plot(tmp_path, photos):
    designs = [Design(plot="north")] * 48 + [Design(plot="south", plant="1")] * 12
    photos = [replace(photo, design=design) for photo, design in zip(photos, designs, strict=True)]
    client = ReviewClient(tmp_path, photos, is_sample=True)
    for _ in range(13):
        state = client.decide("rust").json()
    assert state["plots"] == [
        {"name": "north", "labeled_count": 12, "target_count": 12, "photo_count": 48},
        {"name": "south", "labeled_count": 1, "target_count": 12, "photo_count": 12},
    ]
