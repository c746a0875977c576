import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import create_toy_branch, create_toy_photos, open_data
from PIL import ExifTags, Image

from kcotton.datasets.dataset import Dataset, Photo
from kcotton.features import store as feature_store
from kcotton.features.extract import BranchFeatures, View
from kcotton.features.image_cache import OVERVIEW, ImageCache
from kcotton.features.store import FeatureStore
from kcotton.image.metadata import strip_metadata
from kcotton.models.runner import Runner
from kcotton.recipe.schema import Augment

VALUES = np.arange(600, dtype="float32").reshape(2, 300)


def test_damaged_entry_is_a_cache_miss(cache):
    FeatureStore(cache, "s", "test").put({"a": VALUES, "b": VALUES})
    connection = sqlite3.connect(next(cache.rglob("*.sqlite")))
    with connection:
        connection.execute("UPDATE arrays SET data = zeroblob(2400) WHERE key = 'a'")
    connection.close()
    assert FeatureStore(cache, "s", "test").get("a") is None
    assert np.array_equal(FeatureStore(cache, "s", "test").get("b"), VALUES)


def test_damaged_file_is_rebuilt(cache):
    FeatureStore(cache, "s", "test").put({"a": VALUES})
    next(cache.rglob("*.sqlite")).write_bytes(b"garbage" * 999)
    store = FeatureStore(cache, "s", "test")
    assert store.find_missing_keys(["a"]) == {"a"}
    store.put({"a": VALUES})
    assert np.array_equal(FeatureStore(cache, "s", "test").get("a"), VALUES)


def test_full_disk_keeps_old_entries_and_continues_in_memory(cache, capsys):
    store = FeatureStore(cache, "s", "test")
    store.put({"a": VALUES})
    store._connect().execute("PRAGMA max_page_count = 1")
    store.put({"b": VALUES.repeat(99)})
    assert "full" in capsys.readouterr().err
    assert store.find_missing_keys("ab") == set()
    assert FeatureStore(cache, "s", "test").find_missing_keys("ab") == {"b"}


def test_writers_share_a_store(cache):
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: FeatureStore(cache, "s", "test").put({str(n): VALUES + n}), range(24)
            )
        )
    assert [FeatureStore(cache, "s", "test").get(str(n))[0, 0] for n in range(24)] == list(
        range(24)
    )


def test_clear_entries_keeps_foreign_files(cache):
    FeatureStore(cache, "s", "resnet").put({"a": VALUES})
    FeatureStore(cache, "t", "vit").put({"a": VALUES})
    (cache / "mine.txt").touch()
    assert [entry.about for entry in feature_store.clear_entries(cache, "VIT")] == ["vit"]
    assert [entry.about for entry in feature_store.clear_entries(cache)] == ["resnet"]
    assert (cache / "mine.txt").exists()


@pytest.mark.backends
def test_features_are_computed_once_for_each_content_weights_and_augmentation(
    cache, leaves, monkeypatch
):
    shutil.copy(leaves / "synthetic_healthy/00.png", leaves / "synthetic_healthy/same.png")
    images, passes, call = ImageCache(cache), [], Runner.__call__
    photos = images.scan_dataset(open_data(leaves)).photos
    monkeypatch.setattr(Runner, "__call__", lambda self, x: passes.append(len(x)) or call(self, x))

    def count_passes(seed, number=0, **augment):
        passes.clear()
        features = BranchFeatures(
            create_toy_branch("b", 4, 8, seed), ["pooled"], images, Augment(**augment)
        )
        views = [View(photo, number) for photo in photos]
        features.cache_features(views)
        assert features.get("pooled", views).shape == (41, 4)
        return sum(passes)

    assert [count_passes(0), count_passes(0), count_passes(0, rotation=5), count_passes(1)] == [
        40,
        0,
        0,
        40,
    ]
    assert [
        count_passes(0, 1),
        count_passes(0, 1, views=9, rotation=Augment().rotation),
        count_passes(0, 1, rotation=5),
    ] == [
        40,
        0,
        40,
    ]


def test_spool_stays_within_scratch_limit(cache, leaves, monkeypatch):
    dataset = open_data(leaves)
    unlimited = ImageCache(cache)
    monkeypatch.setenv("KCOTTON_SCRATCH_LIMIT_GB", "0.001")
    limited = ImageCache(cache)
    for photo in limited.scan_dataset(dataset).photos:
        assert np.array_equal(limited.get(photo, OVERVIEW), unlimited.get(photo, OVERVIEW))
    assert 0 < limited._spool.seek(0, 2) <= 10**6 < unlimited._spool.seek(0, 2)


def test_stored_copy_shares_its_original_key_only_if_pixels_are_identical(cache, tmp_path):
    image = Image.fromarray(create_toy_photos(1)[0].astype("uint8"))
    for name, tag, value in (("described", "ImageDescription", "a"), ("rotated", "Orientation", 6)):
        exif = Image.Exif()
        exif[ExifTags.Base[tag]] = value
        image.save(tmp_path / f"{name}.jpg", exif=exif)
    (tmp_path / "copy.jpg").write_bytes(strip_metadata((tmp_path / "rotated.jpg").read_bytes()))
    images = ImageCache(cache)
    photos = [Photo(file.name, file, "a") for file in sorted(tmp_path.glob("*.jpg"))]
    copy, described, rotated = images.scan_dataset(Dataset(photos)).photos
    keys = [
        images.get_pixel_key(replace(copy, stored_from=original.origin))
        for original in (described, rotated)
    ]
    assert keys == [described.digest, copy.digest]
