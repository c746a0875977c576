import errno
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import read_rows, run_command
from PIL import ExifTags, Image, ImageOps

import kcotton
from kcotton.api.labelling import open_review
from kcotton.image.decoding import Preprocessor
from kcotton.inference.predictor import Predictor
from kcotton.surveying import copies
from kcotton.surveying.tables import write_rows
from kcotton.tasks.scores import UNFAMILIAR, Scores
from kcotton.utils.environment import read_environment

STORED_RUN = Path(__file__).parents[1] / "stored/format-2/whole/run"
COLORS = {"blight": (200, 60, 60), "healthy": (60, 200, 60), "other": (60, 60, 200)}


class ColorPredictor(Predictor):
    """Classifies by the dominant channel. Blue is out of distribution, and most like blight."""

    def __init__(self):
        self.classes, self.healthy = ["blight", "healthy"], ["healthy"]
        self.preprocessor, self.measures_severity = Preprocessor(16), False

    def score(self, pixels):
        outputs = np.array([[0.9, 0.1, 0], [0.1, 0.9, 0], [0.09, 0.01, UNFAMILIAR]])
        return Scores(outputs[pixels.mean(axis=(1, 2)).argmax(axis=1)])


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A fake model, with the search for edited copies disabled for speed."""
    monkeypatch.setattr("kcotton.api.survey.open_predictor", lambda _: ColorPredictor())
    monkeypatch.setattr(copies, "BATCH_SIZE", 1)
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(b"fake")
    return "model.tflite"


def write_photo(path, label, **options):
    random = np.random.default_rng(list(str(path).encode()))
    pixels = COLORS[label] + random.integers(-50, 50, (16, 16, 3))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype("uint8")).save(path, **options)
    return str(path)


def write_plot(name, **counts):
    for label, count in counts.items():
        for index in range(count):
            write_photo(f"plots/{name}/{label}{index}.png", label)


def label_sample(indices):
    """Type the true labels into those rows of `sample.csv`."""
    sample = read_rows(Path("out/sample.csv"))
    for index in indices:
        sample[index]["label"] = Path(sample[index]["path"]).stem.rstrip("0123456789")
    write_rows(Path("out/sample.csv"), sample)
    return sample


def write_phone_zip(name, log_rows):
    defaults = {"path": "", "label": "", "group": "", "plot": "north", "time": "2026-07-10T08:00"}
    defaults |= {"answer": "healthy", "confidence": 0.9, "severity": ""}
    write_rows(Path("log.csv"), [defaults | row for row in log_rows])
    Path(name).parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(name, "w") as archive:
        archive.write("log.csv")
        for row in log_rows:
            archive.write(row["path"])


def get_blight(summary):
    return summary["incidence"]["blight"]["value"]


def read_outputs():
    return {file.name: file.read_bytes() for file in Path("out").iterdir()}


def test_directories_give_plots_plants_and_positions(model):
    write_plot("north", healthy=2)
    write_plot("north/plant1", healthy=1, blight=1)
    write_plot("o'south & co", blight=1)
    shutil.copy("plots/north/healthy0.png", "plots/north/copy.png")
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "S", 2: (1.0, 30.0, 0.0), 3: "E", 4: (30.0, 15.0, 0.0)}
    write_photo("plots/north/sky.jpg", "other", exif=exif)
    Path("plots/north/broken.jpg").write_text("no photo")
    result = json.loads(run_command("survey", model, "plots", "--json").stdout)
    north = result["plots"]["north"]
    assert [north[key] for key in ("photos", "plants", "declined")] == [6, 4, 1]
    blight = north["incidence"]["blight"]
    assert [blight[key] for key in ("value", "least", "most")] == [1 / 3, 1 / 4, 2 / 4]
    assert blight["low"] < 0.1 < 0.7 < blight["high"]
    assert result["overall"]["plants"] == 5
    assert [file["path"] for file in result["skipped"]] == ["north/broken.jpg"]
    plants = read_rows(Path("surveys/plots/plants.csv"))
    assert {(row["latitude"], row["longitude"]) for row in plants} == {("", ""), ("-1.5", "30.25")}
    page = Path("surveys/plots/report.html").read_text(encoding="utf-8")
    assert "the model&#39;s alone" in page
    assert "o&#39;south &amp; co" in page


def test_edited_copies_count_once(model, real_data, monkeypatch):
    monkeypatch.setattr(copies, "BATCH_SIZE", 100)
    files = sorted(real_data.glob("coffee/images/*/*.jpg"))[::20][:6]
    Path("plots/north").mkdir(parents=True)
    for index, file in enumerate(files):
        shutil.copy(file, f"plots/north/{index}.jpg")
    rotated = Image.open(files[0]).resize((400, 200)).transpose(Image.Transpose.ROTATE_90)
    rotated.save("plots/north/rotated.jpg", quality=50)
    ImageOps.mirror(Image.open(files[1])).save("plots/north/mirrored.jpg")
    assert kcotton.survey(model, "plots")["overall"]["plants"] == len(files)


def test_units_are_keyed_by_every_design_column(model):
    table = [
        {
            "path": write_photo(f"photos/{block}{day}{plant}.png", label),
            "Rep of trial": block,
            "plot": 1,
            "plant": plant,
            "date": f"2026-07-{day}",
            "pedigree": f"V{block}",
            "latitude": "n/a",
            "longitude": 32.6,
        }
        for block in (1, 2)
        for day in (10, 17)
        for plant in range(4)
        for label in ["blight" if plant == block and day == 17 else "healthy"]
    ]
    write_rows(Path("trial.csv"), table)
    done = run_command("survey", model, "trial.csv", "--column=block=Rep of trial", "--json")
    result = json.loads(done.stdout)
    assert {name: get_blight(plot) for name, plot in result["plots"].items()} == {
        f"block {block}, plot 1, 2026-07-{day}": share
        for block in (1, 2)
        for day, share in ((10, 0), (17, 0.25))
    }
    plot = result["plots"]["block 2, plot 1, 2026-07-17"]
    assert (plot["block"], plot["plot"], plot["date"]) == ("2", "1", "2026-07-17")
    assert [get_blight(summary) for summary in result["dates"].values()] == [0, 0.25]
    for name in ("plots", "incidence", "plants", "photos"):
        pairs = {
            (row["block"], row["pedigree"]) for row in read_rows(Path(f"surveys/trial/{name}.csv"))
        }
        assert pairs - {("", "")} == {("1", "V1"), ("2", "V2")}
    assert "ROLE=HEADING" in run_command("survey", model, "x", "--column=plot", check=False).stderr

    assert Path("surveys/trial/audpc.csv").is_file()
    write_plot("north", healthy=2)
    kcotton.survey(model, "plots", out="surveys/trial")
    assert not Path("surveys/trial/audpc.csv").exists()


def test_review_of_the_sample_corrects_incidence(model):
    write_plot("north", healthy=3, blight=1)
    kcotton.survey(model, "plots", out="out")
    run = shutil.copytree(STORED_RUN, Path("run"))
    session = open_review(run, [], Path("checked.csv"), read_environment(), Path("out/sample.csv"))
    shown = []
    while cards := session.get_state().cards:
        assert cards[0].guess is None
        shown += cards[0].files
        session.record_decision(cards[0].id, "reddening" if "healthy0" in shown[-1] else "Fresh")
    expected = [Path(row["path"]).name for row in read_rows(Path("out/sample.csv"))]
    assert [Path(path).name for path in shown] == expected
    with pytest.raises(kcotton.KcottonError, match="Is 'Fresh' the model's class"):
        kcotton.survey(model, "plots", "checked.csv", "out")
    result = kcotton.survey(model, "plots", "checked.csv", "out", {"Fresh": "healthy"})
    shares = result.to_pandas().query("plot == 'north'").set_index("class")["value"]
    assert shares.to_dict() == pytest.approx({"blight": 0, "healthy": 0.75, "reddening": 0.25})


def test_nonrandom_checked_samples_are_refused(model):
    write_plot("north", healthy=6, blight=6)
    kcotton.survey(model, "plots", out="out")
    sample = label_sample(range(6))
    outputs = read_outputs()
    tables = {
        r"line 3 \(missing.png\)": [sample[0], sample[1] | {"path": "missing.png"}],
        r"not a random sample.* line 3 \(north/.* line 4 ": [sample[0], sample[3]],
        r"hardest photos for line 2 ": [sample[0] | {"guess": "blight"}],
        r"another label than line 2 ": [sample[0], sample[0] | {"label": "rust"}],
        r"does not label every leaf": sample[6:],
    }
    for message, table in tables.items():
        write_rows(Path("checked.csv"), table)
        with pytest.raises(kcotton.KcottonError, match=message):
            kcotton.survey(model, "plots", "checked.csv", "out")
    assert read_outputs() == outputs
    # Sorting the sample cannot hide a gap.
    write_rows(Path("out/sample.csv"), sample[3:] + [row | {"label": ""} for row in sample[:3]])
    with pytest.raises(kcotton.KcottonError, match="skips 3 plant"):
        kcotton.survey(model, "plots", "out/sample.csv", "out")


@pytest.mark.parametrize("has_stored_order", [True, False])
def test_labelled_sample_is_extended_after_photos_move(model, has_stored_order):
    write_plot("north", healthy=4, blight=4)
    write_plot("west", healthy=2)
    kcotton.survey(model, "plots", out="out")
    sample = [row | {"comment": "mine"} for row in label_sample(range(5))]
    write_rows(Path("out/sample.csv"), sample)
    Path("out/notes.txt").write_text("mine")
    if not has_stored_order:
        Path("out/sample_order.json").unlink()
    write_plot("south", healthy=4)
    write_plot("north", healthy=6)
    shutil.rmtree("plots/west")
    Path("plots").rename("moved")
    kcotton.survey(model, "moved", out="out")

    extended = read_rows(Path("out/sample.csv"))
    assert len(extended) == 16
    assert sum(Path(row["path"]).is_file() for row in extended) == 14
    for plot in ("north", "west"):
        before, after = (
            [
                (row["plant"], row["label"])
                for row in table
                if row["plot"] == plot and row["comment"]
            ]
            for table in (sample, extended)
        )
        assert after == before
    assert Path("out/notes.txt").read_text() == "mine"
    write_rows(Path("checked.csv"), [row for row in sample if row["plot"] == "north"])
    expected = sum(bool(row["label"]) for row in sample if row["plot"] == "north")
    assert kcotton.survey(model, "moved", "checked.csv", "out")["overall"]["checked"] == expected


def test_outputs_are_unchanged_if_one_is_locked(model, monkeypatch):
    write_plot("north", healthy=2)
    kcotton.survey(model, "plots", out="out")
    outputs, replace = read_outputs(), Path.replace

    def replace_unless_locked(source, target):
        if Path(target) == Path("out/sample.csv"):
            raise PermissionError(errno.EACCES, "locked", str(target))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    write_plot("south", blight=2)
    with pytest.raises(kcotton.KcottonError, match=r"sample\.csv.*open in another program"):
        kcotton.survey(model, "plots", out="out")
    assert read_outputs() == outputs


def test_other_files_are_not_overwritten(model):
    write_plot("north", healthy=1)
    for output_directory, message in (("plots/out", "inside"), (".", "other files")):
        with pytest.raises(kcotton.KcottonError, match=message):
            kcotton.survey(model, "plots", out=output_directory)
    kcotton.survey(model, "plots", out="out")
    with pytest.raises(kcotton.KcottonError, match="would replace"):
        kcotton.survey(model, "plots", "out/photos.csv", "out")


def test_phone_log_gives_plots_plants_and_corrections(model):
    paths = [write_photo(f"photos/{index}.png", "healthy") for index in range(4)]
    log_rows = [
        {"path": paths[0], "group": "a", "plot": "=1"},
        {"path": paths[1], "group": "a", "plot": "=1", "label": "blight"},
        {"path": paths[2], "group": "b", "plot": ""},
        {"path": paths[3], "group": "c", "plot": "", "label": "?"},
    ]
    write_phone_zip("log.zip", log_rows)
    plots = kcotton.survey(model, "log.zip")["plots"]
    assert {
        name: (plot["plants"], plot["declined"], get_blight(plot)) for name, plot in plots.items()
    } == {"=1": (1, 0, 1), "(no plot)": (2, 1, 0)}


@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_later_phone_log_takes_precedence(model, names):
    first, second = (write_photo(f"photos/{index}.png", "healthy") for index in range(2))
    write_phone_zip(
        f"zips/{names[0]}.zip", [{"path": first, "group": "a", "label": "healthy", "plot": "typo"}]
    )
    day_two = [
        {"path": first, "group": "a", "label": "blight"},
        {"path": second, "group": "b", "time": "2026-07-11T08:00"},
    ]
    write_phone_zip(f"zips/{names[1]}.zip", day_two)
    plots = kcotton.survey(model, "zips")["plots"]
    assert {name: get_blight(plot) for name, plot in plots.items()} == {"north": 0.5}


@pytest.mark.parametrize(
    ("model_id", "changed_count", "rescore", "expected"),
    [
        ("", 1, False, 0.1),
        ("", 1, True, 0),
        ("", 5, False, 0),
        ("other", 1, False, 0),
        ("b5d54c39e66671c9", 5, False, 0.5),
    ],
)
def test_logged_answers_are_kept_for_the_same_model(
    model, model_id, changed_count, rescore, expected
):
    log_rows = [
        {
            "path": write_photo(f"photos/{index}.png", "healthy"),
            "group": f"plant{index}",
            "answer": "blight" if index < changed_count else "healthy",
            "model": model_id,
        }
        for index in range(10)
    ]
    write_phone_zip("log.zip", log_rows)
    assert get_blight(kcotton.survey(model, "log.zip", rescore=rescore)["overall"]) == expected


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"healthy": 4}, "No disease was found in the 4 plant"),
        ({"other": 8, "blight": 1}, "The model declined 8 of 9 plants"),
    ],
)
def test_summary_and_page_lead_with_the_main_finding(model, counts, expected):
    write_plot("north", **counts)
    assert kcotton.survey(model, "plots", out="out").text.startswith(expected)
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert page.index(expected) < page.index("95%")


def test_unfit_model_is_reported_first(model):
    run = shutil.copytree(STORED_RUN, Path("run"))
    metrics = json.loads((run / "metrics.json").read_text(encoding="utf-8"))
    (run / "metrics.json").write_text(json.dumps(metrics | {"synthetic": True}))
    write_plot("north", blight=1)
    for path in (run, run / "model.keras"):
        assert "Not fit to use" in kcotton.survey(path, "plots").text.splitlines()[0]


def test_summary_of_many_plots_is_short(model):
    for index in range(54):
        write_plot(f"plot{index}", healthy=1, blight=index % 2)
    result = kcotton.survey(model, "plots")
    assert len(result["plots"]) == 54
    assert len(result.text.splitlines()) < 25


def test_masks_beside_images_are_not_surveyed(model):
    write_photo("plots/north/images/1.png", "healthy")
    write_photo("plots/north/masks/1.png", "blight")
    assert kcotton.survey(model, "plots")["overall"]["photos"] == 1
