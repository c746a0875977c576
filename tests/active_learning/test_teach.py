"""`teach` and `suggest`, on a run whose own photos are gone."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import read_rows
from PIL import Image, ImageOps

import kcotton
from kcotton import KcottonError
from kcotton.active_learning.label_table import LabelTable
from kcotton.api.labelling import open_review
from kcotton.datasets.dataset import Dataset, Photo
from kcotton.datasets.photo_archive import write_photo_archive
from kcotton.datasets.review_history import LabelRow
from kcotton.datasets.synthetic import draw_leaf
from kcotton.model_selection.split_table import SplitTable
from kcotton.pipeline.context import RunContext
from kcotton.recipe.loader import apply_settings
from kcotton.recipe.schema import Recipe
from kcotton.storage.run_directory import RunDirectory
from kcotton.training.local_weights import compute_local_weights
from kcotton.training.sampler import Sampler
from kcotton.utils.environment import read_environment
from kcotton.utils.report import Report

pytestmark = pytest.mark.usefixtures("fast_runs")

HEALTHY_MAPPING = {"Fresh": "synthetic_healthy"}


def draw_station_leaves(directory, indices):
    """Another station's leaves: its healthy ones are paler, and it has a purple condition."""
    for index in indices:
        pixels = draw_leaf("healthy", np.random.default_rng([9, index]))[0]
        name = ("Fresh", "purpling")[index % 2]
        (directory / name).mkdir(parents=True, exist_ok=True)
        changed = pixels[..., [1, 2, 1]] if name == "purpling" else pixels // 2 + 110
        # The tests' backbone was trained to ignore colour, so the condition is chequered too.
        if name == "purpling":
            squares = np.random.default_rng(index).random((16, 16)) < 0.4
            changed[squares.repeat(16, 0).repeat(16, 1)] //= 3
        Image.fromarray(np.ascontiguousarray(changed)).save(directory / name / f"{index}.png")
    return directory


def draw_soil(directory, indices):
    directory.mkdir(parents=True)
    for index in indices:
        pixels = draw_leaf("healthy", np.random.default_rng([8, index]))[0]
        Image.fromarray(pixels[:40, :40]).resize((256, 256)).save(directory / f"{index}.png")
    return directory


def get_modification_times(directory):
    return {file: file.stat().st_mtime_ns for file in directory.rglob("*")}


@pytest.fixture
def prepare_lesson(monkeypatch):
    """`kcotton.teach` up to training: it returns the context that the stages would get."""

    def stop_before_stages(context, _until):
        raise InterruptedError(context)

    def capture_context(*arguments, **options):
        with pytest.raises(InterruptedError) as interruption:
            kcotton.teach(*arguments, **options)
        return interruption.value.args[0]

    monkeypatch.setattr("kcotton.pipeline.teach.run_stages", stop_before_stages)
    monkeypatch.setattr("kcotton.pipeline.teach._compute_baseline", lambda *_: None)
    return capture_context


@pytest.fixture(scope="module")
def taught(trained, sample, made_once):
    """The run, taught local photos, a correction, and photos to decline."""
    output = made_once("teaching", lambda root: teach_first_lesson(trained, sample, root)) / "new"
    return Report.from_record(RunDirectory(output).read_evaluation(), "", output)


def teach_first_lesson(trained, sample, root):
    old = shutil.copytree(trained, root / "old")
    recipe = old / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace(str(sample), str(root / "gone")))
    row = json.loads((old / "audit.json").read_text())["images"][0]
    corrected = LabelRow("gone/00.png", "synthetic_curl_virus", "", "today", row["digest"])
    LabelTable(root / "labels.csv").write([corrected])
    before = get_modification_times(old)
    kcotton.teach(
        old,
        [draw_station_leaves(root / "station", range(16)), root / "labels.csv"],
        root / "new",
        mapping=HEALTHY_MAPPING,
        decline=draw_soil(root / "soil", range(5)),
    )
    assert get_modification_times(old) == before
    for directory in ("old", "station", "soil"):
        shutil.rmtree(root / directory)


def test_teach_adds_class_and_keeps_existing_classes(taught, trained, tmp_path):
    teaching = taught["teaching"]
    assert (teaching["added"], teaching["corrected"]) == (16, 1)
    assert teaching["new_classes"] == ["purpling"]
    new, old = teaching["new_photos"], teaching["old_photos"]
    assert (new["distinct_photos"], old["distinct_photos"]) == (16, 40)
    assert new["before"]["mean_recall"] <= 0.5 < 0.85 < new["after"]["mean_recall"]
    assert new["p_value"] < 0.05
    assert old["after"]["photo_accuracy"] > 0.6
    assert {name: item["images"] for name, item in taught["sources"].items()} == {
        "sample": 40,
        "station": 16,
    }
    unseen = kcotton.predict(
        taught.folder, draw_station_leaves(tmp_path, range(20, 28)) / "purpling"
    )
    assert {max(item.probabilities, key=item.probabilities.get) for item in unseen} == {"purpling"}

    before, after = (read_rows(run / "split.csv") for run in (trained, taught.folder))
    splits = {row["path"]: (row["label"], row["split"]) for row in after}
    assert splits[before[0]["path"]] == ("synthetic_curl_virus", before[0]["split"])
    assert all(splits[row["path"]] == (row["label"], row["split"]) for row in before[1:])


@pytest.mark.parametrize("until", ["evaluate", pytest.param("export", marks=pytest.mark.slow)])
def test_taught_run_can_be_taught_again_with_stored_mapping(until, taught, tmp_path, capsys):
    more = draw_station_leaves(tmp_path / "more", range(30, 34))
    with pytest.raises(KcottonError, match="apart from it"):
        kcotton.teach(taught.folder, more, taught.folder)
    settings = {"export.formats": "tflite", "explain.methods": "gradcam", "explain.steps": 0}
    again = kcotton.teach(taught.folder, more, tmp_path / "again", settings=settings, until=until)
    assert "'synthetic_healthy', from the run's mapping" in capsys.readouterr().err
    assert again["classes"] == taught["classes"]
    assert RunDirectory(again.folder).read_class_mappings() == {"Fresh": "synthetic_healthy"}
    assert set(again["sources"]) == {"sample", "station", "more"}
    assert (again.folder / "explain/scores.json").is_file() == (until == "export")
    # The model, or its exported file, still declines the first lesson's declined photos.
    soil = kcotton.predict(again.folder, draw_soil(tmp_path / "soil", range(10, 16)))
    assert {item.reason for item in soil} == {"it is unlike the training photos"}


def test_output_is_resumed_or_extended_but_never_replaced(
    taught, trained, own_run, tmp_path, capsys, request
):
    output = shutil.copytree(taught.folder, tmp_path / "run-taught")
    station = draw_station_leaves(tmp_path / "station", range(16))
    sources = [station, taught.folder.parent / "labels.csv"]
    options = {"mapping": HEALTHY_MAPPING, "decline": draw_soil(tmp_path / "soil", range(5))}
    model_time = (output / "model.keras").stat().st_mtime_ns
    assert kcotton.teach(own_run, sources, **options)["teaching"] == taught["teaching"]
    assert "train: already done" in capsys.readouterr().err
    assert (output / "model.keras").stat().st_mtime_ns == model_time

    before = get_modification_times(output), get_modification_times(trained)
    with pytest.raises(KcottonError, match="taught 6 files that this command lacks"):
        kcotton.teach(own_run, station, mapping=HEALTHY_MAPPING)
    with pytest.raises(KcottonError, match="no record of being taught"):
        kcotton.teach(own_run, sources, trained, **options)
    more = draw_station_leaves(tmp_path / "more", [40])
    with pytest.raises(KcottonError, match="no record of being taught"):
        kcotton.teach(taught.folder, more, output)
    assert (get_modification_times(output), get_modification_times(trained)) == before

    context = request.getfixturevalue("prepare_lesson")(own_run, [*sources, more], **options)
    assert len(context.dataset.photos) == 57


def test_newer_label_takes_precedence_for_reencoded_copies(
    taught, prepare_lesson, sample, tmp_path, capsys
):
    soil = draw_soil(tmp_path / "new/soil", range(5))
    (tmp_path / "declined").mkdir()
    Image.open(sample / "images/synthetic_healthy/01.png").save(tmp_path / "declined/a.jpg")
    dataset = prepare_lesson(
        taught.folder, soil.parent, tmp_path / "out", decline=tmp_path / "declined"
    ).dataset
    assert [photo.label for photo in dataset.photos].count("soil") == 5
    assert [photo.file.name for photo in dataset.declined] == ["a.jpg"]
    assert not any(photo.path.endswith("synthetic_healthy/01.png") for photo in dataset.photos)
    printed = capsys.readouterr().err
    assert "Gave a class to 5 previously declined files" in printed
    assert "Now declining 1 training file of synthetic_healthy" in printed


@pytest.mark.parametrize(("scope", "group_count"), [("shared", 2), ("source", 4)])
def test_equal_plot_names_follow_group_scope(
    scope, group_count, trained, prepare_lesson, tmp_path, monkeypatch, capsys
):
    reopen = RunContext.from_stored_run

    def reopen_with_plots(*arguments):
        context = reopen(*arguments)
        photos = enumerate(context.dataset.photos)
        context.dataset.photos = [replace(p, group=f"plot{1 + i % 2}") for i, p in photos]
        return context

    monkeypatch.setattr(RunContext, "from_stored_run", reopen_with_plots)
    draw_station_leaves(tmp_path, [1, 3])
    table = tmp_path / "station.csv"
    table.write_text("path,label,plot\npurpling/1.png,mites,Plot1\npurpling/3.png,mites,plot2")
    context = prepare_lesson(trained, table, tmp_path / "out", settings={"data.group_scope": scope})
    assert len({photo.group for photo in context.dataset.photos}) == group_count
    expected = "plot1, plot2. If they are different" if scope == "shared" else "its own plants"
    assert expected in capsys.readouterr().err


def test_ineffective_setting_is_refused(trained, tmp_path):
    station = draw_station_leaves(tmp_path / "station", [1])
    with pytest.raises(KcottonError, match=r"finetune\.epochs"):
        kcotton.teach(trained, station, tmp_path / "out", settings={"finetune.epochs": 3})
    assert not (tmp_path / "out").exists()


def test_mapping_key_must_be_in_the_data(trained, prepare_lesson, tmp_path):
    station = draw_station_leaves(tmp_path / "station", [1])
    for key in ("purplin", "synthetic_healthy"):
        with pytest.raises(KcottonError, match=f"The data has no class '{key}'"):
            prepare_lesson(trained, station, tmp_path / "out", {key: "purpling"})


def test_label_follows_digest_when_path_is_reused(trained, prepare_lesson, tmp_path):
    staging = draw_station_leaves(tmp_path / "staging", range(1, 12, 2)) / "purpling"
    inbox, table = tmp_path / "field/inbox", tmp_path / "field/labels.csv"
    inbox.mkdir(parents=True)

    def fill_inbox():
        for index, file in enumerate(sorted(staging.iterdir())[:3]):
            file.rename(inbox / f"IMG_{index}.png")
        return open_review(trained, [str(inbox)], table, read_environment())

    session = fill_inbox()
    expected = {}
    for label in ("mites", "mites", None):
        card = session.get_state().cards[0]
        session.record_decision(card.id, label)
        expected |= {card.id: label} if label else {}
    shutil.copytree(inbox, tmp_path / "field/done")
    next_session = fill_inbox()

    def get_taught_labels():
        photos = prepare_lesson(trained, table, tmp_path / "out").dataset.photos
        return {photo.digest: photo.label for photo in photos if photo.local}

    with pytest.raises(KcottonError, match="moved or replaced"):
        session.find_file(card.id)
    assert len(kcotton.suggest(trained, inbox, 3, table)) == 3
    assert kcotton.suggest(trained, tmp_path / "field/done", 3, table) == []
    assert get_taught_labels() == expected

    assert next_session.get_state().remaining["new"] == 3
    while cards := next_session.get_state("new").cards:
        next_session.record_decision(cards[0].id, "thrips")
        expected[cards[0].id] = "thrips"
    assert len(expected) == 5
    assert get_taught_labels() == expected


@pytest.mark.parametrize("new_name", ["ok", "Synthetic Healthy"])
def test_renames_apply_to_the_photos_of_the_run(trained, prepare_lesson, tmp_path, new_name):
    photos, table = draw_station_leaves(tmp_path / "new", range(2)), tmp_path / "labels.csv"
    session = open_review(trained, [str(photos)], table, read_environment())
    first, second, _, _ = (entry.name for entry in session.get_state().classes)
    session.rename_class("synthetic_healthy", new_name, can_merge=False)
    session.rename_class(first, second, can_merge=True)
    expected = sorted(entry.name for entry in session.get_state().classes)
    for added_count in range(2):
        context = prepare_lesson(trained, table, tmp_path / f"out-{added_count}")
        assert context.dataset.classes == expected
        assert sum(photo.local for photo in context.dataset.photos) == added_count
        assert context.recipe.not_sure.healthy == [new_name]
        assert context.class_mappings[first] == second
        session.record_decision(session.get_state().cards[0].id, new_name)


def test_suggest_returns_diverse_unseen_photos_without_copies(trained, sample, tmp_path):
    pool = draw_station_leaves(tmp_path / "pool", range(12))
    ImageOps.mirror(Image.open(pool / "Fresh/0.png")).save(pool / "Fresh/mirrored.png")
    shutil.copy(sample / "images/synthetic_healthy/00.png", pool / "known.png")
    first = kcotton.suggest(trained, pool / "Fresh", 20)
    assert len(first) == 6
    pair = kcotton.suggest(trained, [pool / "Fresh", pool / "purpling"], 2)
    assert {item.path.split("/")[-2] for item in pair} == {"Fresh", "purpling"}

    (tmp_path / "t.csv").write_text("path,label\npool/Fresh/mirrored.png,a\npool/purpling/1.png,")
    rest = kcotton.suggest(trained, pool, 20, tmp_path / "t.csv").to_pandas()["path"]
    assert {int(path.split("/")[-1][:-4]) for path in rest} == set(range(2, 12))


def test_local_weights_are_larger_and_class_balanced():
    labels = np.array([0] * 24 + [0] * 4 + [1] * 2)
    weights = compute_local_weights(labels, np.arange(30) >= 24)
    assert weights.tolist() == [1] * 24 + [1.5] * 4 + [3] * 2


def test_class_weights_and_local_weights_both_apply():
    labels, indices = np.array(["a"] * 20 + ["b"] * 8 + ["a", "b"]), np.arange(30)
    photos = [Photo(str(i), Path(), label, local=i >= 28) for i, label in enumerate(labels)]
    table = SplitTable(photos, labels, *[indices] * 5)
    sampler = Sampler(table, apply_settings(Recipe(), {"train.class_weights": True}))
    weights = sampler.compute_loss_weights(indices)
    assert weights[labels == "a"].sum() == pytest.approx(weights[labels == "b"].sum())
    assert weights[28:] / weights[[0, 20]] == pytest.approx([3, 3])


def test_photo_archive_downscales_and_strips_position(tmp_path):
    exif = Image.Exif()
    exif.get_ifd(0x8825)[2] = (12.0, 30.0, 0.0)
    # Noise makes the file larger than the 200 kB up to which pixels are stored unchanged.
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1000, 2000, 3), "uint8")).save(
        tmp_path / "a.jpg", exif=exif
    )
    dataset = Dataset([Photo("a.jpg", tmp_path / "a.jpg", "a", digest="0a")])
    write_photo_archive(tmp_path / "photos.zip", dataset, 224)
    shutil.unpack_archive(tmp_path / "photos.zip", tmp_path / "out")
    copy = Image.open(tmp_path / "out/0a.jpg")
    assert (copy.size, dict(copy.getexif())) == ((672, 336), {})
