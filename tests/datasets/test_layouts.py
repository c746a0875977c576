"""Folders as people really have them."""

import re
import shutil

import pytest
from helpers import create_files, list_samples, open_data

import kcotton
from kcotton import KcottonError


def create_class_directories(root, *directories):
    """Create `a/` and `b/` in each directory, each with a uniquely named photo."""
    paths = [
        f"{directory}/{name}/{name}{n}.jpg"
        for n, directory in enumerate(directories)
        for name in "ab"
    ]
    return create_files(root, *paths)


@pytest.mark.parametrize(
    "directories",
    [
        ("train_data", "val_data", "test_data"),
        ("Training Set", "ValidationSet", "testset"),
        ("cotton_train/cotton_train", "cotton_val/cotton_val", "cotton_test/cotton_test"),
        ("train2017/images", "val2017/images", "test2017/images"),
        ("set/1-treino", "set/2-validação", "set/3-teste"),
    ],
)
def test_split_directory_synonyms_are_recognized(tmp_path, directories):
    samples = {
        (name, label, split)
        for name, label, _, split in list_samples(create_class_directories(tmp_path, *directories))
    }
    splits = enumerate(("train", "val", "test"))
    assert samples == {(f"{c}{n}.jpg", c, split) for n, split in splits for c in "ab"}


@pytest.mark.parametrize(
    "directories",
    [("Original Dataset", "Augmented Dataset"), ("train", "extra"), (".", "from Ana")],
)
def test_subset_directories_are_not_classes(tmp_path, directories):
    samples = list_samples(create_class_directories(tmp_path, *directories))
    assert [(label, plant) for _, label, plant, _ in samples] == [("a", None)] * 2 + [
        ("b", None)
    ] * 2


@pytest.mark.parametrize("stray", ["test_images", "test/unknown", "pred", "unlabelled"])
def test_unlabeled_directories_are_skipped(tmp_path, stray):
    dataset = open_data(
        create_files(create_class_directories(tmp_path, "train_images"), f"{stray}/9.jpg")
    )
    assert (dataset.classes, list(dataset.skipped)) == (["a", "b"], [f"{stray}/9.jpg"])


def test_nested_duplicate_tree_is_skipped(tmp_path):
    create_files(tmp_path, *(f"{top}/{name}/1.jpg" for top in ("Set", "set2/Set") for name in "ab"))
    (tmp_path / "set2/Set").rename(tmp_path / "Set/set")
    assert list_samples(tmp_path) == [("1.jpg", "a", None, None), ("1.jpg", "b", None, None)]


def test_ambiguous_layout_error_lists_valid_settings(tmp_path):
    with pytest.raises(KcottonError, match="more than one way") as raised:
        list_samples(create_class_directories(tmp_path, "Bean", "Pea"))
    patterns = re.findall(r'settings={"data.layout": "(\S+)"}', str(raised.value))
    samples_by_pattern = {
        pattern: list_samples(tmp_path, layout=pattern)[0][1:3] for pattern in patterns
    }
    assert samples_by_pattern == {
        "class/plot": ("Bean", "a"),
        "plot/class": ("a", "Bean"),
        "ignore/class": ("a", None),
        "class/class": ("Bean a", None),
        "class": ("Bean", None),
    }


def test_plot_directory_names_need_no_setting(tmp_path):
    assert list_samples(create_class_directories(tmp_path, "Plot 1", "Plot 2"))[0] == (
        "a0.jpg",
        "a",
        "Plot 1",
        None,
    )


def test_class_named_test_suggests_valid_layout(tmp_path):
    create_files(tmp_path, "control/1.jpg", "rust/2.jpg", "test/3.jpg")
    assert '"data.layout": "class"' in open_data(tmp_path).skipped["test/3.jpg"]
    assert open_data(tmp_path, layout="class").classes == ["control", "rust", "test"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["a/1", "a/2", "a/3"], "at least two classes"),
        (["a/1", "a/2", "a/3", "b/1"], "'b' has 1 distinct"),
        (["a/p1/1", "a/p2/2", "a/p3/3", "b/p1/1", "b/p1/2", "b/p1/3"], "'b' comes from only 1"),
        ([f"{d}/{n}" for d in ("train/a", "test/a", "test/b") for n in "123"], "'b' has no photos"),
    ],
)
def test_untrainable_dataset_is_rejected_before_decoding(tmp_path, paths, message, capsys):
    with pytest.raises(KcottonError, match=message):
        kcotton.audit(create_files(tmp_path, *(f"{path}.jpg" for path in paths)))
    assert f"Found {len(paths)} photos" in capsys.readouterr().err


def test_damaged_photo_is_listed_before_sidecar_files(leaves, capsys):
    create_files(
        leaves / "synthetic_healthy", *(f"{n}.{kind}" for n in range(9) for kind in ("xmp", "MOV"))
    )
    create_files(leaves / "synthetic_healthy", "zz.jpg")
    assert kcotton.audit(leaves)["skipped"][0]["path"] == "synthetic_healthy/zz.jpg"
    assert "skipped synthetic_healthy/zz.jpg" in capsys.readouterr().err


@pytest.mark.parametrize(
    "directories",
    [
        ("leaves-20260528T090000Z-001/leaves", "leaves-20260528T090000Z-002/leaves"),
        ("takeout-20260528T090000Z-001/Takeout/Google Fotos", "Takeout 2/Google Photos"),
    ],
)
def test_download_parts_are_not_classes(tmp_path, directories):
    create_class_directories(tmp_path / "download", *directories)
    for part in list((tmp_path / "download").iterdir()):
        shutil.make_archive(tmp_path / "zips" / part.name, "zip", part)
    expected = [(f"{name}{n}.jpg", name, None, None) for name in "ab" for n in range(2)]
    assert list_samples(tmp_path / "download") == list_samples(tmp_path / "zips") == expected


@pytest.mark.parametrize("extra", ["Photos from 2026", "Fotos de 2025", "Trash"])
def test_takeout_non_albums_are_skipped(tmp_path, extra):
    path = f"Takeout/Google Photos/{extra}/a0.jpg"
    dataset = open_data(
        create_files(create_class_directories(tmp_path, "Takeout/Google Photos"), path)
    )
    assert (dataset.classes, list(dataset.skipped)) == (["a", "b"], [path])


def test_camera_directories_are_not_plots(tmp_path):
    dataset = open_data(
        create_files(tmp_path, "a/DCIM/100CANON/1.jpg", "a/101CANON/2.jpg", "b/3.jpg")
    )
    assert [(photo.label, photo.group) for photo in dataset.photos] == [(n, None) for n in "aab"]
    assert dataset.notes[0].endswith("data.layout=class.")
