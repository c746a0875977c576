"""A survey's design columns, from tables, form exports and directories."""

import json
import zipfile

import openpyxl
import pytest
from helpers import create_files

from kcotton import KcottonError
from kcotton.datasets.dataset import Design
from kcotton.datasets.sources import open_survey_samples


@pytest.fixture
def source(tmp_path):
    return create_files(tmp_path / "survey", "media/a.jpg", "media/b.jpg")


def open_samples(source, **columns):
    return open_survey_samples(source, source.parent / ".cache", columns)


def open_csv(source, text, **columns):
    (source / "submissions.csv").write_text(text, encoding="utf-8")
    return open_samples(source, **columns)


def get_designs(dataset):
    return {photo.file.stem: photo.design for photo in dataset.photos}


def write_zip(file, members):
    file.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file


def test_every_design_column_is_read_and_unused_ones_are_named(source):
    dataset = open_csv(
        source,
        "Site:,Namulonge\nSite,Rep,Plot No.,Plant,Date,Treatment,Photo,notes\n"
        "North,1,2,3,2026-07-10,spray,a.jpg,wet\nnorth,2,2,NA,,,b.jpg,\nnorth,2,3,1,,,,absent",
    )
    assert get_designs(dataset) == {
        "a": Design("north", "1", "2", "3", "2026-07-10", "spray"),
        "b": Design("north", "2", "2"),
    }
    assert dataset.photos[0].other_columns == {"notes": "wet"}
    assert "line 5" in dataset.notes[0]
    assert "block: 'Rep'" in dataset.notes[1]
    assert "not used: 'notes'" in dataset.notes[1]


def test_unknown_plot_heading_needs_an_option(source):
    text = "Bed,Bild\n7,a.jpg\n8,b.jpg"
    with pytest.raises(KcottonError, match=r"(?s)'Bed'.*columns=.*plot.*HEADING"):
        open_csv(source, text)
    assert get_designs(open_csv(source, text, plot="bed"))["b"] == Design(plot="8")
    assert get_designs(open_csv(source, text, plot="none"))["b"] == Design(plot="survey")
    with pytest.raises(KcottonError, match="Did you mean 'Bed'"):
        open_csv(source, text, plot="Beds")
    with pytest.raises(KcottonError, match="Did you mean 'plot'"):
        open_csv(source, text, plots="Bed")


def test_two_plot_columns_must_agree(source):
    assert open_csv(source, "path,plot_id,plot\na,X1,1\nb,X2,2").photos[0].design.plot == "1"
    with pytest.raises(KcottonError, match=r'columns={"plot": "HEADING"}'):
        open_csv(source, "path,plot_id,plot\na,X1,1\nb,X2,1")


@pytest.mark.parametrize(
    "cells",
    [
        ("2026-07-10T23:30:00.000+03:00", "2026/7/17 08:00"),
        ("10/07/2026", "17/07/2026"),
        ("7/10/26", "7/17/26 1:00 PM"),
        ("10.07.2026", "2026-07-17"),
        ("10-Jul-26", "Friday, July 17th, 2026"),
        ("46213", "20260717"),
    ],
)
def test_date_formats_are_parsed(source, cells):
    dataset = open_csv(source, 'path,plot,date\na,1,"{}"\nb,1,"{}"'.format(*cells))
    assert [photo.design.date for photo in dataset.photos] == ["2026-07-10", "2026-07-17"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("01/02/2026", "01/03/2026"), "line 2: '01/02/2026' could be 2026-02-01 or 2026-01-02"),
        (("13/02/2026", "02/14/2026"), "mixes day/month"),
        (("2026-02-01", "2026-02-30"), "line 3: '2026-02-30' is not a date"),
    ],
)
def test_ambiguous_or_invalid_date_is_refused(source, cells, message):
    with pytest.raises(KcottonError, match=message):
        open_csv(source, "path,plot,date\na,1,{}\nb,1,{}".format(*cells))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("-1,5;30,25", (-1.5, 30.25)),
        ("1°30'S;30.25° W", (-1.5, -30.25)),
        ("n/a;30.25", None),
        ("-;#N/A", None),
        ("0;0", None),
    ],
)
def test_position_formats_are_parsed(source, cells, expected):
    assert open_csv(source, f"path;plot;lat;lon\na;1;{cells}").photos[0].position == expected


def test_out_of_range_latitude_is_refused(source):
    with pytest.raises(KcottonError, match="line 2: '132' is not a latitude"):
        open_csv(source, "path,plot,lat,lon\na,1,132,0.5")


def test_odk_export_joins_a_repeat_group_to_its_submission(tmp_path):
    members = {
        "form.csv": "SubmissionDate,where-plot,gps-Latitude,gps-Longitude,KEY\nx,7,0.5,32.6,uuid:1",
        "form-plants.csv": "plant,leaf_photo_1,leaf_photo_2,PARENT_KEY,KEY\n"
        "1,a.jpg,b.jpg,uuid:1,uuid:1/plants[1]\n2,c.jpg,,uuid:1,uuid:1/plants[2]",
        **{f"media/{name}.jpg": name for name in "abcd"},
    }
    dataset = open_samples(write_zip(tmp_path / "form.zip", members))
    assert get_designs(dataset) == {
        name: Design(plot="7", plant=plant) for name, plant in zip("abc", "112", strict=True)
    }
    assert {photo.position for photo in dataset.photos} == {(0.5, 32.6)}
    assert dataset.skipped["media/d.jpg"] == "not listed in any table"


def test_kobo_export_resolves_equal_file_names_by_submission(tmp_path):
    source = create_files(
        tmp_path / "kobo", "ana/attachments/u1/my_leaf.jpg", "ana/attachments/u2/my_leaf.jpg"
    )
    book = openpyxl.Workbook()
    book.active.title = "form"
    book.active.append(
        ["today", "field/plot", "location", "_location_latitude", "_location_longitude", "_index"]
    )
    leaves = book.create_sheet("leaves")
    leaves.append(
        [
            "Take a photo",
            "Take a photo_URL",
            "_parent_table_name",
            "_parent_index",
            "_submission__uuid",
        ]
    )
    for number in (1, 2):
        book["form"].append(["2026-07-10", number, "0.5 32.6 1100 5", 0.5, 32.6, number])
        leaves.append(["my leaf.jpg", "https://example.org/a.jpg", "form", number, f"u{number}"])
    book.save(source / "form.xlsx")
    rows = [(p.file.parent.name, p.design, p.position) for p in open_samples(source).photos]
    assert rows == [(f"u{n}", Design(plot=n, date="2026-07-10"), (0.5, 32.6)) for n in "12"]


def test_field_book_export_in_both_formats_lists_each_photo_once(source):
    uri = "content://documents/document/primary%3AfieldBook%2Fplot_data%2Ftrial%2Fleaf%2Fa.jpg"
    (source / "trial_table.csv").write_text(f"plot_id,plot,height,leaf\nX1,1,30,{uri}")
    dataset = open_csv(
        source,
        "plot_id,plot,trait,value,timestamp,person,location,number\n"
        "X1,1,height,30,2026-07-09 11:52:45.379-05:00, ,,1\n"
        f"X1,1,leaf,{uri},2026-07-10 11:52:45.379-05:00, ,39.1;-96.6,1",
    )
    rows = [(photo.path, photo.design, photo.position) for photo in dataset.photos]
    assert rows == [("media/a.jpg", Design(plot="1", date="2026-07-10"), (39.1, -96.6))]
    assert list(dataset.skipped) == ["media/b.jpg"]


def test_each_phone_log_keeps_its_row(tmp_path):
    for day, label in (("day1", ""), ("day2", "rust")):
        log = f"path,label,group,plot,time,answer\nphotos/a.jpg,{label},p1,north,2026-07-10,healthy"
        write_zip(tmp_path / f"phones/{day}.zip", {"log.csv": log, "photos/a.jpg": "x"})
    photos = open_samples(tmp_path / "phones").photos
    assert {photo.design for photo in photos} == {Design(plot="north", plant="p1")}
    assert [(photo.path, photo.other_columns["label"]) for photo in photos] == [
        ("day1/photos/a.jpg", ""),
        ("day2/photos/a.jpg", "rust"),
    ]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("north/DCIM/100D3400", "south/DCIM/Camera", Design(plot="north")),
        ("north/north", "south/south", Design(plot="north")),
        ("plant 1", "plant 2", Design(plot="plots", plant="plant 1")),
        (".", "north", Design(plot="plots")),
        ("plot survey/plot 1", "plot survey/plot 2", Design(plot="plot 1")),
        ("1/1", "1/2", Design(plot="1", plant="1")),
        ("north/tree 1/images", "north/tree 2", Design(plot="north", plant="tree 1")),
        ("Block 1/Plot 1", "Block 2/Plot 1", Design(block="Block 1", plot="Plot 1")),
        ("east/plot 1/x", "west/plot 1/x", Design(site="east", plot="plot 1", plant="x")),
        ("2026-07-10/north", "2026-07-17/north", Design(plot="north", date="2026-07-10")),
    ],
)
def test_directory_levels_map_to_design_columns(tmp_path, first, second, expected):
    source = create_files(tmp_path / "plots", f"{first}/a.jpg", f"{second}/b.jpg")
    assert get_designs(open_samples(source))["a"] == expected


def test_table_without_plots_takes_them_from_directories(tmp_path):
    source = create_files(tmp_path / "plots", "north/a.jpg", "south/b.jpg")
    dataset = open_csv(source, "file,plant\na.jpg,1\nb.jpg,2")
    assert get_designs(dataset)["b"] == Design(plot="south", plant="2")


def test_zip_beside_directories_is_a_plot_unless_already_unpacked(tmp_path):
    source = create_files(tmp_path / "plots", "101/DCIM/a.jpg")
    write_zip(source / "102.zip", {"b.jpg": "b"})
    write_zip(source / "download.zip", {"101/DCIM/a.jpg": "x"})
    dataset = open_samples(source)
    assert get_designs(dataset) == {"a": Design(plot="101"), "b": Design(plot="102")}
    assert list(dataset.skipped) == ["download.zip"]


def test_google_drive_parts_are_one_download(tmp_path):
    for part, path in enumerate(("plots/north/a.jpg", "plots/south/b.jpg"), 1):
        write_zip(tmp_path / f"plots/plots-20260528T090000Z-1-00{part}.zip", {path: path})
    designs = get_designs(open_samples(tmp_path / "plots"))
    assert designs == {"a": Design(plot="north"), "b": Design(plot="south")}


def test_google_takeout_albums_are_plots_with_sidecar_positions(tmp_path):
    sidecar = json.dumps({"geoData": {"latitude": 0.5, "longitude": 32.6}})
    members = {
        "north/a.jpg": "a",
        "north/a.jpg.supplemental-metadata.json": sidecar,
        "Photos from 2026/a.jpg": "a",
    }
    members = {f"Takeout/Google Photos/{path}": content for path, content in members.items()}
    (photo,) = open_samples(write_zip(tmp_path / "takeout.zip", members)).photos
    assert (photo.design, photo.position) == (Design(plot="north"), (0.5, 32.6))
