"""Several labels and grades, from tables, directories, boxes and `photos.zip`."""

import json
from dataclasses import replace

import pytest
from helpers import create_files, open_data
from PIL import Image

from kcotton.datasets.label_schema import LabelSchema
from kcotton.datasets.photo_archive import write_photo_archive
from kcotton.datasets.sources import open_dataset
from kcotton.datasets.summary import check_counts, describe_dataset
from kcotton.recipe.loader import parse_settings
from kcotton.recipe.schema import Data, Split
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_digest

MULTI_LABEL_TEXTS = ["miner; rust", "rust", "healthy"]
ORDER = ["healthy", "mild", "severe"]
GRADED_LABELS = LabelSchema(kind="multi_label", grades=("0", "1", "2"))


@pytest.fixture
def write_table(tmp_path):
    create_files(tmp_path, "1.jpg", "2.jpg", "3.jpg")

    def write(text, name="labels.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def list_texts(dataset):
    return [photo.label for photo in sorted(dataset.photos, key=lambda photo: photo.file.name)]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("path,rust,miner\n1,1,1\n2,1,0\n3,0,0", {}),
        ("path,rust,miner,healthy\n1,x,X,\n2,yes,,\n3,,,1.0", {}),
        ("id,n,rust,miner\n1,7,1,1\n2,8,1,0\n3,9,0,0", {"label_column": ["miner", "rust"]}),
        ("path,label\n1,rust  miner\n2,rust\n3,healthy", {"label_separator": " "}),
        ('path,label\n1,"rust, miner"\n2,rust\n3,healthy', {"label_separator": " "}),
        ("path,label\n1, rust ; miner;\n2,Rust;rust\n3,healthy;NA", {"label_separator": "; "}),
        ("path,label\n1,\"['rust', 'miner']\"\n2,['rust']\n3,[]", {}),
        (
            "path,label\n1,roya|miner\n2,roya|leaf\n3,leaf",
            {"label_separator": "|", "aliases": {"roya": "rust", "leaf": "healthy"}},
        ),
    ],
)
def test_multi_label_table_variants_give_same_labels(write_table, text, settings):
    dataset = open_data(write_table(text), **settings)
    assert list_texts(dataset) == MULTI_LABEL_TEXTS
    assert (dataset.schema.kind, dataset.classes) == ("multi_label", ["miner", "rust"])


def test_one_hot_table_stays_single_label(write_table):
    dataset = open_data(write_table("path,rust,miner\n1,1,0\n2,0,1\n3,0,0"))
    assert dataset.schema.is_plain
    assert list_texts(dataset) == ["rust", "miner", "healthy"]


def test_rows_with_unknown_labels_are_skipped(write_table):
    dataset = open_data(write_table("path,a,b\n1,1,1\n2,1,NA\n3,,"), label_column=["a", "b"])
    assert (list_texts(dataset), sorted(dataset.skipped)) == (["a; b"], ["2", "3"])


@pytest.mark.parametrize(
    ("cells", "order", "expected_grades"),
    [
        (("10", " 2.0", "Grade 02"), [], ["10", "2", "2"]),
        (("SEVERE", "mild", "NA"), ORDER, ["severe", "mild"]),
        (("-", "+", ""), ["-", "+"], ["-", "+"]),
        (("2.50", "0", "5%"), [], ["2.5", "0", "5"]),
    ],
)
def test_grade_spellings_are_normalized(write_table, cells, order, expected_grades):
    table = write_table("path,score\n1,{}\n2,{}\n3,{}".format(*cells))
    dataset = open_data(table, grade_column="score", grade_order=order)
    assert list_texts(dataset) == [f"grade {grade}" for grade in expected_grades]
    assert dataset.schema == LabelSchema(
        kind="grade_only", grades=order or sorted(set(expected_grades), key=float)
    )


def test_grade_beside_labels_is_optional(write_table):
    table = write_table("path,label,severity\n1,rust;miner,2\n2,rust,\n3,,0")
    dataset = open_data(table, label_separator=";", grade_column="severity")
    assert list_texts(dataset) == ["miner; rust; grade 2", "rust", "healthy; grade 0"]
    assert "1 photo has no grade" in describe_dataset(dataset)
    grades_only = open_data(table, label_column="none", grade_column="severity")
    assert list_texts(grades_only) == ["grade 2", "grade 0"]


def test_class_directories_become_grades(tmp_path):
    create_files(tmp_path, "Healthy/1.jpg", "Severe/2.jpg", "mites/3.jpg")
    dataset = open_data(tmp_path, grade_order=ORDER)
    assert list_texts(dataset) == ["grade healthy", "grade severe"]
    summary = describe_dataset(dataset)
    assert "'mites' is not one of the ordered grades" in summary
    assert "No photo has grade mild" in summary


def test_numbered_classes_get_a_hint(tmp_path):
    create_files(tmp_path, "1/1.jpg", "2/2.jpg", "10/3.jpg")
    assert "['1', '2', '10']" in describe_dataset(open_data(tmp_path))


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("path,label\n1,rust\n2,miner\n3,rust miner", {}, "data.label_separator"),
        ("path,label\n1,a; b|c\n2,c", {"label_separator": "|"}, "must not contain '; '"),
        ("path,label\n1,leaf spot\n2,rust", {"label_separator": " "}, "'leaf' and 'spot'"),
        ("path,a,b\n1,1,3", {"label_column": ["a", "b"]}, "line 2: 'b' is '3'"),
        ("path,g\n1,mild\n2,3", {"grade_column": "g"}, "'mild' are not numbers.*grade_order"),
        ("path,g\n1,-99\n2,3", {"grade_column": "g"}, "'-99' are not numbers"),
        ("path,g\n1,dead", {"grade_column": "g", "grade_order": ORDER}, "'dead' is not in"),
        ("path,label\n1,sever\n2,mild", {"grade_order": ORDER}, "'sever' is not in"),
        ("path,label\n1,rust", {"grade_order": ORDER}, "not among the grades"),
        ("path,label\n1,1", {"grade_order": ["1", "1.0"]}, "different grades"),
        ("path,label,grade\n1,a,1", {"grade_column": "grad"}, "no column 'grad'"),
        ("path,label,grade\n1,a,", {"grade_column": "grade"}, "No photo has a grade"),
        ("path,a,b\n1,1,1", {"grade_order": ORDER}, "data.grade_column"),
    ],
)
def test_ambiguous_annotations_are_rejected(write_table, text, settings, message):
    with pytest.raises(KcottonError, match=message):
        open_data(write_table(text), **settings)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("path,a,b\n1,1,1\n2,1,0\n3,1,0", {}, "Every photo has the label 'a'"),
        ("path,a,b\n1,1,1\n2,1,0\n3,0,0", {}, "Class 'a' has 2 distinct"),
        ("path,grade\n1,1\n2,1", {"grade_column": "grade"}, "at least two grades"),
    ],
)
def test_untrainable_counts_are_rejected(write_table, text, settings, message):
    with pytest.raises(KcottonError, match=message):
        check_counts(open_data(write_table(text), **settings), Split())


@pytest.mark.parametrize("separator", [" ", ",", "|", "&", ";"])
def test_separator_setting_is_literal(separator):
    key = "data.label_separator"
    assert parse_settings([f"{key}={separator}"]) == {key: separator}
    assert parse_settings([f"{key}='{separator}'"]) == {key: separator}


def test_sources_merge_into_one_schema(tmp_path, write_table):
    create_files(tmp_path, "more/Rust/4.jpg", "more/healthy/5.jpg")
    table = write_table("path,rust,miner,grade\n1,1,1,2\n2,0,0,0")
    dataset = open_data(table, tmp_path / "more", grade_column="grade")
    assert list_texts(dataset) == ["miner; rust; grade 2", "healthy; grade 0", "rust", "healthy"]
    with pytest.raises(KcottonError, match="only grades, but labels are needed"):
        open_data(table, write_table("path,grade\n3,1", "grades.csv"), grade_column="grade")


def test_review_table_ignores_column_settings(tmp_path, write_table):
    digest = compute_file_digest(tmp_path / "2.jpg")
    table = write_table("id,rust,miner,severity\n1,1,0,2\n2,0,0,0")
    review = write_table(
        f"path,labels,grade,guess,decided,digest\n2.jpg,miner; rust,1,,now,{digest}", "review.csv"
    )
    dataset = open_data(table, review, label_column=["rust", "miner"], grade_column="severity")
    assert dataset.schema == GRADED_LABELS
    assert dataset.corrections == {digest: "miner; rust; grade 1"}


@pytest.mark.parametrize(
    ("text", "run_settings", "expected_text"),
    [
        ("path,label,grade\n1,rust;miner,2.0", {}, "miner; rust; grade 2"),
        ("path,label\n1,Fresh leaf", {}, "healthy"),
        ("path,label\n1,OK", {"aliases": {"ok": "healthy", "absent": "1"}}, "healthy"),
        ("path,label\n1,rust miner", {"label_separator": " "}, "miner; rust"),
        (
            "path,n,a,b,s\n1,5,1,0,1",
            {"label_column": ["a", "b"], "grade_column": "s"},
            "a; grade 1",
        ),
    ],
)
def test_outside_table_takes_run_schema(tmp_path, write_table, text, run_settings, expected_text):
    settings = Data(sources=[str(write_table(text))])
    dataset = open_dataset(
        settings, tmp_path / "cache", schema=GRADED_LABELS, run_settings=Data(**run_settings)
    )
    assert (dataset.schema, list_texts(dataset)) == (GRADED_LABELS, [expected_text])


@pytest.mark.parametrize("label_column", ["label", "none"])
def test_photo_archive_round_trips_schema(tmp_path, write_table, label_column):
    table = write_table("path,label,g\n1,fresh_spot|rust,severe\n2,ok,healthy")
    settings = Data(
        sources=[str(table)],
        label_column=label_column,
        label_separator="|" if label_column == "label" else None,
        grade_column="g",
        grade_order=ORDER,
    )
    dataset = open_dataset(settings, tmp_path / "cache", healthy=["ok"])
    for photo in dataset.photos:
        Image.new("RGB", (8, 8)).save(photo.file)
    dataset.photos = [replace(photo, digest=photo.file.stem) for photo in dataset.photos]
    write_photo_archive(tmp_path / "photos.zip", dataset, 8)
    stored = open_data(tmp_path / "photos.zip")
    assert (stored.schema, list_texts(stored)) == (dataset.schema, list_texts(dataset))
    assert stored.classes == (["fresh_spot", "rust"] if label_column == "label" else [])


BOX_NAMES = ["miner", "rust", "healthy"]
BOXES = {"1": ("train", [1, 0, 1]), "2": ("train", [1, 2]), "3": ("val", [])}


def write_voc_export(root):
    for stem, (split, numbers) in BOXES.items():
        create_files(root, f"JPEGImages/{stem}.jpg", f"SegmentationClass/{stem}.png")
        objects = "".join(f"<object><name>{BOX_NAMES[n]}</name></object>" for n in numbers)
        write_file(root / f"Annotations/{stem}.xml", f"<annotation>{objects}</annotation>")
        stems = [name for name in BOXES if BOXES[name][0] == split]
        write_file(root / f"ImageSets/Main/{split}.txt", "\n".join(stems))


def write_coco_export(root):
    for split in ("train", "val"):
        stems = [stem for stem in BOXES if BOXES[stem][0] == split]
        create_files(root, *(f"images/{stem}.jpg" for stem in stems))
        document = {
            "categories": [{"id": n, "name": name} for n, name in enumerate(BOX_NAMES)],
            "images": [{"id": stem, "file_name": f"{stem}.jpg"} for stem in stems],
            "annotations": [
                {"image_id": stem, "category_id": n} for stem in stems for n in BOXES[stem][1]
            ],
        }
        write_file(root / f"annotations/instances_{split}2017.json", json.dumps(document))


def write_yolo_export(root):
    write_file(root / "data.yaml", f"names: {BOX_NAMES}")
    for stem, (split, numbers) in BOXES.items():
        create_files(root, f"{split}/images/{stem}.jpg")
        lines = "".join(f"{number} 0.5 0.5 0.1 0.1\n" for number in numbers)
        write_file(root / f"{split}/labels/{stem}.txt", lines)


def write_file(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.mark.parametrize("write_export", [write_voc_export, write_coco_export, write_yolo_export])
def test_boxes_give_labels_and_splits(tmp_path, write_export):
    write_export(tmp_path)
    dataset = open_data(tmp_path)
    assert list_texts(dataset) == MULTI_LABEL_TEXTS
    assert [photo.split for photo in dataset.photos] == ["train", "train", "val"]
    assert dataset.masks is None


def test_class_directories_take_precedence_over_boxes(tmp_path):
    create_files(tmp_path, "images/a/1.jpg", "images/b/2.jpg")
    write_file(tmp_path / "labels/a/1.txt", "0 0.5 0.5 0.1 0.1")
    dataset = open_data(tmp_path)
    assert (list_texts(dataset), dataset.masks) == (["a", "b"], tmp_path / "labels")


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("data.yaml", "names: [miner]", "class 1, which has no name"),
        ("train/1.xml", "<annotation><object>", "Cannot read the annotations in train/1.xml"),
    ],
)
def test_damaged_export_is_rejected(tmp_path, path, text, message):
    write_yolo_export(tmp_path)
    write_file(tmp_path / path, text)
    with pytest.raises(KcottonError, match=message):
        open_data(tmp_path)
