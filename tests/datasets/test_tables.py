"""Tables of labels as people, spreadsheets and annotation tools save them."""

import hashlib

import openpyxl
import pytest
from helpers import create_files, list_samples, open_data

from kcotton import KcottonError

CLEAN = [("001.jpg", "brûlure", None, None), ("002.JPG", "saine", None, None)]


@pytest.fixture
def table(tmp_path):
    create_files(tmp_path, "x/001.jpg", "x/002.JPG")
    return tmp_path / "t.csv"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "path,label\nx/001.jpg,brûlure\nx/002.JPG,saine\n",
        "Path;Label\r\nx\\001.jpg;brûlure\r\n\r\nx\\002.JPG; saine \r\n;\r\n",
        'Survey 2026\n\nclass\tnotes\tfilename\nbrûlure\t"a\nb"\tx/001.jpg\nsaine\t\tx/002.JPG',
        "sep=;\nFile name;Class\nC:\\Essai\\x\\001.JPG;brûlure\nC:\\Essai\\x\\002.jpg;saine",
        "image_id,labels\r1.0,brûlure\r2,saine\r",
        "filename, brûlure, saine, Unlabeled\n001.jpg, 1, 0, 0\n002.JPG, 0, 1, 0\n3.jpg, 0, 0, 1",
        'id,choice,image\n2,"[""brûlure""]",/data/upload/1/0a1b2c3d-001.jpg\n1,saine,/?d=x%2F002.JPG',
    ],
)
def test_table_variants_give_same_samples(table, text, encoding):
    table.write_bytes(text.encode(encoding))
    settings = {} if encoding.startswith("utf") else {"encoding": encoding}
    assert list_samples(table, **settings) == list_samples(table.parent, **settings) == CLEAN


def test_workbooks_and_json_lines_are_read(table):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the survey"])
    sheet = book.create_sheet("leaves")
    for row in (
        ["Survey"],
        [],
        [None, "Photo", "Disease"],
        [None, 1, "brûlure"],
        [None, 2, "saine"],
    ):
        sheet.append(row)
    book.save(table.with_suffix(".xlsx"))
    lines = '{"file_name": "x/001.jpg", "label": "brûlure"}\n{"label": "saine", "file_name": "002"}'
    table.with_suffix(".jsonl").write_text(lines, encoding="utf-8")
    assert (
        list_samples(table.with_suffix(".xlsx"))
        == list_samples(table.with_suffix(".jsonl"))
        == CLEAN
    )


def test_code_page_is_never_guessed(table):
    table.write_text("path,label\n1,楞付锤敬楞付锤敬\n2,ÉÉÉ", encoding="utf-8")
    assert open_data(table).classes == ["ÉÉÉ", "楞付锤敬楞付锤敬"]
    for encoding, label in (("cp1251", "ожог"), ("cp1250", "zgorzel łodyg"), ("cp1252", "brûlure")):
        table.write_text(f"path,label\n1,{label}", encoding=encoding)
        with pytest.raises(KcottonError, match=r"line 2.*CSV UTF-8.*data.encoding"):
            list_samples(table)
        assert open_data(table, encoding=encoding).classes == [label]


def test_merged_cell_applies_to_each_row(table):
    book = openpyxl.Workbook()
    for row in (["plot", "path", "label"], ["north", 1, "a"], [None, 2, "b"]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(table.with_suffix(".xlsx"))
    assert [plant for _, _, plant, _ in list_samples(table.with_suffix(".xlsx"))] == [
        "north",
        "north",
    ]


def test_settings_select_columns_and_encoding(table):
    table.write_bytes("nr,stress,rust,severity\n1,здоровый,0,0\n2,ожог,1,3".encode("cp1251"))
    with pytest.raises(KcottonError, match=r"'nr', 'stress', 'rust', 'severity'.*data.path_column"):
        list_samples(table, encoding="cp1251")
    dataset = open_data(table, path_column="nr", label_column="stress", encoding="cp1251")
    assert dataset.classes == ["здоровый", "ожог"]


def test_group_and_split_headings_are_recognized(table):
    table.write_text("path,label,plant_id,set\nx/001.jpg,a,7,Training\nx/002.JPG,b,NA,test")
    assert list_samples(table) == [("001.jpg", "a", "7", "train"), ("002.JPG", "b", None, "test")]


def test_per_split_tables_resolve_local_photos(tmp_path):
    create_files(tmp_path, "train_images/1.jpg", "test_images/1.jpg")
    (tmp_path / "train.csv").write_text("id,label\n1,a")
    (tmp_path / "test.csv").write_text("id,label\n1,b")
    (tmp_path / "sample_submission.csv").write_text("id,label\n1,c")
    samples = {photo.path: (photo.label, photo.split) for photo in open_data(tmp_path).photos}
    assert samples == {"train_images/1.jpg": ("a", "train"), "test_images/1.jpg": ("b", "test")}


def test_table_is_reconciled_with_class_directories(tmp_path):
    create_files(tmp_path, "a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg")

    def read_labels(*cells):
        rows = [f"{number}.jpg,{cell}" for number, cell in enumerate(cells, 1)]
        (tmp_path / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))
        return "".join(label for _, label, _, _ in list_samples(tmp_path))

    assert read_labels(*"xyxy") == "xyxy"
    assert read_labels(*"0011") == read_labels("a") == "aabb"
    with pytest.raises(KcottonError, match="do not agree"):
        read_labels(*"abbb")


def test_table_name_does_not_override_split_directories(tmp_path):
    create_files(tmp_path, "train/a/1.jpg", "train/b/2.jpg", "test/a/3.jpg")
    (tmp_path / "train.csv").write_text("path,label\n1,a\n2,b\n3,a")
    assert [split for *_, split in list_samples(tmp_path)] == ["train", "train", "test"]


def test_missing_photo_does_not_resolve_to_other_directory(tmp_path):
    create_files(tmp_path, "p1/1.jpg", "p2/2.jpg", "p3/2.jpg")
    (tmp_path / "t.csv").write_text("path,label\np2/1.jpg,a\np2/2.jpg,b")
    assert list(open_data(tmp_path / "t.csv").skipped) == ["p2/1.jpg"]
    (tmp_path / "t.csv").write_text("path,label\n2.jpg,a")
    with pytest.raises(KcottonError, match=r"could be p2/2.jpg or p3/2.jpg"):
        list_samples(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "needs a row of headings"),
        ("path,label\n1.jpg,a\n1.jpg,b", "line 3"),
        ("path,label\n1.jpg,spot, severe", "do not match the headings"),
        ('path,label\n1.jpg,"spot\n2.jpg,b', "unclosed quote"),
        ("path,label,split\n1.jpg,a,holdout", "holdout"),
        ("path,label,plot,plot_id\n1,a,1,7\n2,a,1,8", "data.group_column"),
        ("path,label\n8.jpg,a", "None of the photos"),
        ("path,label\n1,rust\n2,rust;mite", "several classes"),
        ("path,label\n1,rust\n2,leaf spot\n3,leaf spot rust", "several classes"),
    ],
)
def test_ambiguous_table_is_rejected(table, text, message):
    create_files(table.parent, "x/003.jpg")
    table.write_text(text)
    with pytest.raises(KcottonError, match=message):
        list_samples(table)


def test_group_is_keyed_by_every_design_column(table):
    table.write_text(
        "path,label,site,block,plot,plant,date,lat,lon\n"
        "1,a,east,1,2,3,2026-07-10,0.5,32\n2,b,east,2,2,3,2026-07-17,n/a,"
    )
    first, second = open_data(table).photos
    assert (first.group, second.group) == ("east/1/2/3", "east/2/2/3")
    assert first.design == ("east", "1", "2", "3", "2026-07-10", None)
    assert (first.position, second.position) == ((0.5, 32), None)
    assert {photo.group for photo in open_data(table, group_column="plot").photos} == {"2"}


def test_training_continues_without_ambiguous_dates(table):
    table.write_text("path,label,date\n1,a,01/02/2026")
    dataset = open_data(table)
    assert dataset.photos[0].design.date is None
    assert "could be 2026-02-01 or 2026-01-02" in dataset.notes[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path,rust,mite\n1,1,0\n2,0,0", ["healthy", "rust"]),
        ("path,rust,mite\n1,x,\n2,,", ["rust"]),
        ("path,rust,healthy\n1,1,0\n2,0,0", ["rust"]),
    ],
)
def test_all_zero_rows_are_healthy_without_a_healthy_column(table, text, expected):
    table.write_text(text)
    dataset = open_data(table)
    assert dataset.classes == expected
    assert len(dataset.photos) + len(dataset.skipped) == 2


@pytest.mark.parametrize("destination", ["done/001.jpg", "x/renamed.jpg", None])
def test_review_label_follows_the_digest(table, destination):
    digest = hashlib.sha256(b"reviewed").hexdigest()
    table.write_text(f"path,label,guess,decided,digest\nx/001.jpg,rust,,2026,{digest}")
    if destination:
        (create_files(table.parent, destination) / destination).write_bytes(b"reviewed")
    dataset = open_data(table)
    expected = [(destination, digest)] if destination else []
    assert [(photo.path, photo.digest) for photo in dataset.photos] == expected
    assert list(dataset.skipped) == ([] if destination else ["x/001.jpg"])
    assert dataset.corrections == {digest: "rust"}


def test_review_label_follows_a_photo_moved_outside_the_tables_directory(tmp_path):
    create_files(tmp_path, "inbox/1.jpg", "done/1.jpg", "run/report.html")
    (tmp_path / "inbox/1.jpg").write_bytes(b"new photo")
    row = f"{tmp_path / 'inbox/1.jpg'},rust,,2026,{hashlib.sha256(b'x').hexdigest()}"
    table = tmp_path / "run/labels.csv"
    table.write_text(f"path,label,guess,decided,digest\n{row}", encoding="utf-8")
    (photo,) = open_data(table).photos
    assert (photo.path, photo.file) == ("done/1.jpg", tmp_path / "done/1.jpg")


def test_absolute_cells_give_relative_paths(tmp_path):
    create_files(tmp_path, "here/1.jpg", "there/a/2.jpg", "there/b/3.jpg")
    paths = ("here/1.jpg", "there/a/2.jpg", "there/b/3.jpg", "there/b/4.jpg")
    rows = [f"{tmp_path / path},a" for path in paths]
    (tmp_path / "here/t.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    dataset = open_data(tmp_path / "here/t.csv")
    assert [photo.path for photo in dataset.photos] == ["1.jpg", *paths[1:3]]
    assert list(dataset.skipped) == ["b/4.jpg"]
