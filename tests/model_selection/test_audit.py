import shutil
from collections import defaultdict

import numpy as np
import pytest
from helpers import open_data, read_rows
from PIL import ExifTags, Image, ImageEnhance, ImageOps

import kcotton
from kcotton.evaluation.outside import evaluate_outside
from kcotton.features.image_cache import ImageCache
from kcotton.inference.predictor import open_predictor
from kcotton.model_selection.near_duplicates import find_near_duplicates
from kcotton.model_selection.shortcuts import compute_border_score
from kcotton.model_selection.split import assign_folds, assign_splits
from kcotton.model_selection.split_table import compute_inverse_frequency_weights
from kcotton.recipe.schema import Split

EDITS = {
    "mirror": ImageOps.mirror,
    "flip": ImageOps.flip,
    "turn": lambda image: image.rotate(37, Image.Resampling.BILINEAR),
    "crop": lambda image: image.crop((40, 60, 200, 220)).resize((300, 300)),
    "colour": lambda image: ImageEnhance.Brightness(ImageEnhance.Color(image).enhance(0.3)).enhance(
        1.4
    ),
}
LEAF = "synthetic_healthy/00.png"


def index_by_path(audit, key="group"):
    return {row["path"]: row[key] for row in audit["images"]}


def test_edited_copies_are_grouped_with_original(leaves):
    for name, edit in EDITS.items():
        edit(Image.open(leaves / LEAF)).save(leaves / f"synthetic_healthy/{name}.jpg", quality=60)
    audit = kcotton.audit(leaves)
    groups = index_by_path(audit)
    assert {groups[f"synthetic_healthy/{name}.jpg"] for name in EDITS} == {groups[LEAF]}
    assert audit["groups"] == 40


def create_texture(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), "uint8")
    return Image.fromarray(coarse).resize((256, 256), Image.Resampling.BICUBIC)


def test_watermarked_test_duplicate_is_dropped_from_training(tmp_path):
    watermarked = create_texture(0)
    watermarked.paste(create_texture(99).crop((0, 0, 110, 110)), (70, 70))
    photos = {"test/a/0.png": create_texture(0), "train/a/stamped.png": watermarked}
    photos |= {f"train/{'ab'[n % 2]}/{n}.png": create_texture(n) for n in range(1, 7)}
    for name, photo in photos.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        photo.save(tmp_path / name)
    audit = kcotton.audit(tmp_path)
    assert audit["leaks"] == audit["dropped"] == ["train/a/stamped.png"]


def count_groups(directory, cache):
    """Return the number of distinct photos and of scenes in `directory`."""
    images = ImageCache(cache)
    result = find_near_duplicates(images.scan_dataset(open_data(directory)).photos, images)
    return len(set(result.copies)), len(set(result.scenes))


def save_composite(leaf, background_seed, file, angle=0, corner=(70, 70), **options):
    photo = create_texture(background_seed)
    rotated = leaf.convert("RGBA").rotate(angle, Image.Resampling.BICUBIC, expand=True)
    photo.paste(rotated, corner, rotated)
    file.parent.mkdir(parents=True, exist_ok=True)
    photo.save(file, **options)


@pytest.mark.parametrize(
    ("count", "leaf_size", "corner", "scenes"),
    [(3, 110, (70, 70), 1), (12, 110, (70, 70), 12), (12, 72, (30, 40), 12)],
)
def test_leaves_on_shared_background_are_distinct(
    count, leaf_size, corner, scenes, tmp_path, cache
):
    for number in range(count):
        leaf = create_texture(number).crop((0, 0, leaf_size, leaf_size))
        save_composite(leaf, 99, tmp_path / f"d/a/{number}.png", corner=corner)
    assert count_groups(tmp_path / "d", cache) == (count, scenes)


@pytest.mark.parametrize("contrast", [1, 0.1])
def test_burst_of_moving_leaf_is_one_scene(contrast, tmp_path, cache):
    rng = np.random.default_rng(0)
    for number in range(2):
        leaf = ImageEnhance.Contrast(create_texture(number).crop((0, 0, 80, 80))).enhance(contrast)
        for shot in range(14):
            angle, corner = rng.uniform(-8, 8), tuple(rng.integers(70, 90, 2))
            save_composite(leaf, 50 + number, tmp_path / f"d/a/{number}-{shot}.png", angle, corner)
    distinct, scenes = count_groups(tmp_path / "d", cache)
    assert (distinct > 14, scenes) == (True, 2)


def test_consecutive_shots_of_one_camera_are_grouped(tmp_path, cache):
    shots = [("A", "10:00:00"), ("A", "10:00:02"), ("B", "10:00:03"), ("A", "10:01:00")]
    for number, (camera, time) in enumerate(shots):
        exif = Image.Exif()
        exif[ExifTags.Base.Model], exif[ExifTags.Base.DateTime] = camera, "2026:09:09 09:09:09"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2026:05:01 {time}"
        save_composite(create_texture(number), number, tmp_path / f"d/a/{number}.jpg", exif=exif)
    assert count_groups(tmp_path / "d", cache) == (4, 3)


def test_largest_group_is_assigned_to_training():
    plots = np.repeat(np.arange(3), [4, 40, 4])
    unset, weights = np.full(48, ""), np.ones(48)
    for seed in range(5):
        splits, _ = assign_splits(
            plots * 0, plots, weights, plots < 0, plots < 0, unset, unset, Split(seed=seed)
        )
        assert sorted(set(splits[plots != 1])) == ["test", "val"]
        assert set(splits[plots == 1]) == {"train"}


def test_cotton4_subset_groups_match_the_reference(real_data):
    rows = read_rows(real_data / "cotton4-groups.csv")
    reference = {row["path"]: row["group"] for row in rows if int(row["group"]) % 16 == 0}
    groups = kcotton.find_groups([real_data / "cotton4" / path for path in reference])
    assert len(reference) > 3 * len(set(reference.values()))
    assert len(set(zip(groups, reference.values(), strict=True))) == len(set(reference.values()))
    assert len(set(groups)) == len(set(reference.values()))


def test_border_score_is_cached_by_content(tmp_path, monkeypatch):
    labels, groups = np.repeat(["a", "b"], 20), np.arange(40)
    borders = np.tile((labels == "a")[:, None] * 255.0, 24)
    score = compute_border_score(borders, labels, groups, tmp_path)
    assert (score.accuracy, score.chance, score.exceeds_baseline) == (1, 0.5, True)
    monkeypatch.setattr(
        "kcotton.model_selection.shortcuts._cross_validate", lambda *_: np.array([0.25])
    )
    assert compute_border_score(borders, labels, groups, tmp_path) == score
    assert compute_border_score(borders, labels[::-1], groups, tmp_path).accuracy == 0.25


@pytest.mark.slow
def test_cotton4_groups_never_span_folds(real_data):
    audit = kcotton.audit(real_data / "cotton4")
    folds, spans = index_by_path(audit, "fold"), defaultdict(list)
    for row in read_rows(real_data / "cotton4-groups.csv"):
        spans[row["group"]].append(folds[row["path"]])
    assert sum(
        len(group_folds) for group_folds in spans.values() if len(set(group_folds)) > 1
    ) <= 0.01 * len(folds)
    assert 200 <= audit["groups"] <= 260
    assert audit["conflicts"] == []
    assert audit["border"]["accuracy"] > audit["border"]["chance"] + 0.1


def test_conflicts_and_bad_files_are_reported(leaves):
    shutil.copy(leaves / LEAF, leaves / "synthetic_curl_virus/twin.png")
    (leaves / "synthetic_healthy/empty.jpg").touch()
    audit = kcotton.audit(leaves)
    assert [set(group_folds) for group_folds in audit["conflicts"]] == [
        {LEAF, "synthetic_curl_virus/twin.png"}
    ]
    assert index_by_path(audit, "split")[LEAF] == "train"
    assert audit["skipped"] == [
        {"path": "synthetic_healthy/empty.jpg", "reason": "the file is empty"}
    ]


def test_user_split_is_kept_except_for_leaks(leaves, tmp_path):
    shutil.copy(leaves / LEAF, leaves / "synthetic_healthy/10.png")
    lines = ["path,label,group,split"]
    for file in sorted(leaves.glob("*/*")):
        split = {"00": "test", "01": "val"}.get(file.stem, "train")
        plant = "p" if file.stem in ("02", "03") else ""
        lines.append(f"{file.parent.name}/{file.name},{file.parent.name},{plant},{split}")
    (leaves / "list.csv").write_text("\n".join(lines))
    audit = kcotton.audit(leaves / "list.csv", tmp_path / "out")
    assert audit["leaks"] == audit["dropped"] == ["synthetic_healthy/10.png"]
    kept = {row["path"]: row["split"] for row in read_rows(tmp_path / "out/split.csv")}
    assert kept == {
        line.split(",")[0]: line.split(",")[3] for line in lines[1:] if "10.png" not in line
    }
    assert audit["groups"] == 40 - 7


def test_split_is_independent_of_file_names(leaves):
    before = index_by_path(kcotton.audit(leaves), "split")
    for file in list(leaves.glob("*/*")):
        file.rename(file.with_stem(f"é{99 - int(file.stem)}"))
    after = index_by_path(kcotton.audit(leaves), "split")
    assert all(
        after[f"{path[:-6]}é{99 - int(path[-6:-4])}.png"] == split for path, split in before.items()
    )


@pytest.mark.parametrize("seed", range(20))
def test_splits_preserve_groups_and_contain_every_class(seed):
    rng = np.random.default_rng(seed)
    group_labels = np.repeat(np.arange(4), rng.integers(3, 60, 4))
    groups = np.repeat(np.arange(len(group_labels)), rng.integers(1, 30, len(group_labels)))
    labels, settings = group_labels[groups], Split(seed=seed)
    weights = compute_inverse_frequency_weights(groups)
    unset = np.full(len(groups), "")
    splits, unit_splits = assign_splits(
        labels, groups, weights, groups < 0, groups < 0, unset, unset, settings
    )
    folds = assign_folds(labels, groups, weights, unit_splits, np.full(len(groups), -1), settings)
    assert len(set(zip(groups, splits, folds, strict=True))) == len(group_labels)
    assert len(set(zip(labels, splits, strict=True))) == 12
    for label in range(4):
        assert np.ptp([len(set(groups[(labels == label) & (folds == k)])) for k in range(5)]) <= 1


def test_evaluate_excludes_watermarked_training_duplicate(stored, cache, tmp_path):
    watermarked = create_texture(0)
    watermarked.paste(create_texture(99).crop((0, 0, 110, 110)), (70, 70))
    for name, photo in {
        "ours/a/0": create_texture(0),
        "new/a/0": watermarked,
        "new/b/1": create_texture(1),
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        photo.save(tmp_path / f"{name}.png")
    images = ImageCache(cache)
    training, new = (images.scan_dataset(open_data(tmp_path / name)) for name in ("ours", "new"))
    predictor = open_predictor(stored / "model.tflite")
    result = evaluate_outside(
        predictor, new, images, {}, trained_on=training.photos, drop_copies=True
    )
    assert (result.copies_of_training_photos, list(result.per_class)) == (1, ["b"])
