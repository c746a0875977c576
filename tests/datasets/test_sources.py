import http.server
import json
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
from helpers import create_files, list_samples, open_data
from kagglesdk import kaggle_env

import kcotton
from kcotton import KcottonError
from kcotton.datasets.healthy import get_format_1_healthy_classes
from kcotton.datasets.summary import describe_dataset

CLEAN = [("1.jpg", "blight", None, None), ("2.JPG", "healthy", None, None)]
JUNK = [
    "__MACOSX/blight/._1.jpg",
    "blight/._1.jpg",
    ".DS_Store",
    "healthy/Thumbs.db",
    ".ipynb_checkpoints/3.jpg",
]


@pytest.mark.parametrize("wrapper", ["", "export/", "a/b/"])
def test_wrappers_system_files_and_zips_give_same_samples(tmp_path, wrapper):
    root = create_files(
        tmp_path / "d",
        *(wrapper + p for p in ["blight/1.jpg", "healthy/2.JPG", *JUNK]),
        "cover.png",
    )
    assert list_samples(root) == CLEAN
    assert list_samples(shutil.make_archive(tmp_path / "z", "zip", root)) == CLEAN


def test_provided_splits_and_class_spellings_are_normalized(tmp_path):
    create_files(tmp_path, "Train/healthy/1.jpg", "valid/Healthy /2.jpg", "test/healthy/3.jpg")
    assert [(label, split) for _, label, _, split in list_samples(tmp_path)] == [
        ("healthy", "train"),
        ("healthy", "val"),
        ("healthy", "test"),
    ]


def test_subdirectories_are_groups_unless_wrappers(tmp_path):
    create_files(tmp_path, "a/p1/1.jpg", "a/p2/2.jpg", "b/images/3.jpg")
    assert [plant for _, _, plant, _ in list_samples(tmp_path)] == ["p1", "p2", None]
    assert {plant for _, _, plant, _ in list_samples(tmp_path, subfolders="ignore")} == {None}


def test_sources_are_merged_with_aliases(tmp_path):
    create_files(
        tmp_path, "one/ok/1.jpg", "one/Leaf Spot/2.jpg", "two/fine/3.jpg", "two/leaf_spot/4.jpg"
    )
    labels = [
        row[1] for row in list_samples(tmp_path / "one", tmp_path / "two", aliases={"Fine": "ok"})
    ]
    assert labels == ["ok", "leaf_spot", "ok", "leaf_spot"]
    with pytest.raises(KcottonError, match="Did you mean 'fine'"):
        list_samples(tmp_path / "two", aliases={"fina": "ok"})


def test_sources_are_subsampled_independently(tmp_path):
    create_files(
        tmp_path, *(f"public/a/{n}.jpg" for n in range(50)), "mine/a/x.jpg", "mine/a/y.jpg"
    )
    dataset = open_data(tmp_path / "public", tmp_path / "mine", per_class=5)
    assert Counter(photo.path[:4] for photo in dataset.photos) == {"publ": 5, "mine": 2}
    assert "Sampled 5 of a source's 50" in describe_dataset(dataset)


def test_flat_directory_error_describes_layout(tmp_path):
    with pytest.raises(KcottonError, match="directory of its own"):
        list_samples(create_files(tmp_path, "1.jpg"))


class Kaggle(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        download = "download" in self.path.lower()
        latest = json.dumps({"currentVersionNumber": self.server.version}).encode()
        body = self.server.archive if download else latest
        self.send_response(200)
        self.send_header("Content-Type", "application/zip" if download else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST


def test_kaggle_version_is_pinned_and_cached(sample, tmp_path, monkeypatch, capsys):
    with http.server.HTTPServer(("127.0.0.1", 0), Kaggle) as server:
        archive = shutil.make_archive(tmp_path / "k", "zip", sample / "images")
        server.archive, server.version = Path(archive).read_bytes(), 1
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        # kagglehub's client has a fixed table of hosts, and no setting for another.
        monkeypatch.setitem(kaggle_env._env_to_endpoint, kaggle_env.get_env(), address)
        monkeypatch.setenv("KAGGLEHUB_CACHE", str(tmp_path / "hub"))
        assert list_samples("kaggle:owner/leaves") == list_samples(sample / "images")
        kcotton.audit("kaggle:owner/leaves", tmp_path / "run")
        server.version = 2
        assert open_data("kaggle:owner/leaves").kaggle_versions == {"owner/leaves": 2}
        server.shutdown()
    rerun = kcotton.audit("kaggle:owner/leaves", tmp_path / "run", {"split.seed": 1})
    assert rerun["kaggle_versions"] == {"owner/leaves": 1}
    pasted = kcotton.audit("https://www.kaggle.com/datasets/owner/leaves/data?select=a")
    assert pasted["kaggle_versions"] == {"owner/leaves": 2}
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("train", "test", "suffix"),
    [
        ("train", "test", ""),
        ("cotton_train", "cotton_test", ""),
        ("train/images", "test/images", ""),
        ("train", "test", "/labels.csv"),
        ("leaves", "test", ""),
    ],
)
def test_sources_named_as_splits_keep_them(tmp_path, train, test, suffix):
    for directory, name in ((train, "1.jpg"), (test, "2.jpg")):
        create_files(tmp_path / directory, f"a/{name}")
        if suffix:
            (tmp_path / (directory + suffix)).write_text(f"path,label\n{name},a")
    sources = [tmp_path / (directory + suffix) for directory in (train, test)]
    assert [split or "train" for *_, split in list_samples(*sources)] == ["train", "test"]


def test_split_inside_a_source_is_kept_only_beside_another(tmp_path):
    create_files(tmp_path, "one/train/a/1.jpg", "two/test/a/2.jpg", "more/a/3.jpg")
    (tmp_path / "train.csv").write_text("path,label\n1,a")
    (tmp_path / "held.csv").write_text("path,label,split\n2,a,test")

    def get_splits(*names):
        return [split for *_, split in list_samples(*(tmp_path / name for name in names))]

    assert get_splits("one", "two") == get_splits("train.csv", "held.csv") == ["train", "test"]
    assert get_splits("one") == get_splits("train.csv") == get_splits("held.csv") == [None]
    assert get_splits("train.csv", "more") == [None, None]


def test_equal_plant_names_are_one_group_across_sources(tmp_path):
    create_files(tmp_path, "1.jpg", "2.jpg", "3.jpg")
    (tmp_path / "may.csv").write_text("path,label,plant\n1,a,P 1")
    (tmp_path / "june.csv").write_text("path,label,plant_id\n2,a,p_1\n3,a,p_2")
    sources = tmp_path / "may.csv", tmp_path / "june.csv"
    dataset = open_data(*sources)
    assert [photo.group for photo in dataset.photos] == ["P 1", "P 1", "p_2"]
    assert (
        'P 1. If they are different ones, add settings={"data.group_scope": "source"}'
        in describe_dataset(dataset)
    )
    assert len({group for _, _, group, _ in list_samples(*sources, group_scope="source")}) == 3


def test_sources_are_compared_on_shared_design_columns(tmp_path):
    create_files(tmp_path, "1.jpg", "2.jpg", "3.jpg", "4.jpg")
    (tmp_path / "may.csv").write_text("path,label,plot,plant\n1,a,A,1\n2,a,A,2\n3,a,B,1")
    (tmp_path / "june.csv").write_text("path,label,plot\n4,a,A")
    groups = [group for _, _, group, _ in list_samples(tmp_path / "may.csv", tmp_path / "june.csv")]
    assert groups == ["A/1", "A/1", "B/1", "A/1"]


@pytest.mark.parametrize("name", ["no_disease", "Disease-free", "control", "uninfected", "Fresh"])
def test_summary_names_the_healthy_class(tmp_path, name):
    dataset = open_data(
        create_files(tmp_path, f"{name}/1.jpg", "no_rust/2.jpg", "not healthy/3.jpg")
    )
    assert f"Healthy class: {name} (" in describe_dataset(dataset)
    assert "Healthy class: no_rust (" in describe_dataset(dataset, ["no_rust"])
    assert get_format_1_healthy_classes(dataset.classes) == ([name] if name == "Fresh" else [])


def test_summary_states_that_no_class_is_healthy(tmp_path):
    summary = describe_dataset(open_data(create_files(tmp_path, "ok/1.jpg", "rust/2.jpg")))
    assert "no healthy class" in summary
    assert '"not_sure.healthy": "CLASS"' in summary


def test_column_setting_without_a_table_is_refused(tmp_path):
    with pytest.raises(KcottonError, match=r"data.group_column=plant would have no effect"):
        open_data(create_files(tmp_path, "a/1.jpg", "b/2.jpg"), group_column="plant")


def test_layout_setting_with_only_a_table_is_refused(leaves):
    table = leaves / "labels.csv"
    table.write_text("path,label\nsynthetic_healthy/00.png,healthy\n")
    with pytest.raises(KcottonError, match=r"data\.layout=class would have no effect"):
        open_data(table, layout="class")
    assert len(open_data(table, leaves, layout="class").photos) == 41
