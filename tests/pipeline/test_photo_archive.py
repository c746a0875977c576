"""`photos.zip` holds the whole sample table, and no metadata or absolute paths."""

import io
import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from helpers import open_data
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

import kcotton
from kcotton.datasets.dataset import Dataset, Design, Photo, Position
from kcotton.datasets.photo_archive import MANIFEST, write_photo_archive
from kcotton.image.decoding import read_photo
from kcotton.pipeline.context import RunContext
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.environment import read_environment

SECRET = b"Ana-SN4711"


def create_image(seed=0, size=(96, 64)):
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), "uint8")
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def encode(image, file_format, **options):
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def create_exif(orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = SECRET.decode(), orientation
    return exif


def store_photo(data, directory):
    (directory / "photo").write_bytes(data)
    dataset = Dataset([Photo("photo", directory / "photo", "a", digest="0a")])
    write_photo_archive(directory / "photos.zip", dataset, 224)
    with zipfile.ZipFile(directory / "photos.zip") as archive:
        return archive.read(json.loads(archive.read(MANIFEST))["photos"][0]["member"])


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_small_photo_loses_metadata_and_keeps_pixels(file_format, orientation, tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", SECRET.decode())
    options = {"comment": SECRET, "xmp": b"<x>" + SECRET + b"</x>", "pnginfo": text}
    data = encode(create_image(), file_format, exif=create_exif(orientation).tobytes(), **options)
    if file_format in ("JPEG", "PNG"):
        data += SECRET
    stored = store_photo(data, tmp_path)
    assert SECRET in data
    assert SECRET not in stored
    assert not Image.open(io.BytesIO(stored)).getexif()
    np.testing.assert_array_equal(read_photo(stored), read_photo(data))
    assert store_photo(stored, tmp_path) == stored


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg_is_stripped_without_reencoding(mode, options, tmp_path):
    image = create_image().convert(mode)
    data = encode(image, "JPEG", exif=create_exif(), comment=b"\xff\xd9" + SECRET, **options)
    assert store_photo(data, tmp_path) == encode(image, "JPEG", **options)


def test_icc_profile_is_applied_and_removed(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    profile = profile.replace(b"rXYZ", b"tXYZ").replace(b"gXYZ", b"rXYZ").replace(b"tXYZ", b"gXYZ")
    data = encode(create_image(), "JPEG", icc_profile=profile)
    stored = Image.open(io.BytesIO(store_photo(data, tmp_path)))
    assert "icc_profile" not in stored.info
    np.testing.assert_array_equal(stored, read_photo(data))
    assert not np.array_equal(stored, Image.open(io.BytesIO(data)))


def test_large_photo_is_reduced_upright_and_has_no_metadata(tmp_path):
    image = Image.effect_noise((1200, 600), 60).convert("RGB")
    stored = store_photo(encode(image, "JPEG", exif=create_exif(6), comment=SECRET), tmp_path)
    assert SECRET not in stored
    assert Image.open(io.BytesIO(stored)).size == (336, 672)


def test_archive_keeps_design_columns_and_mappings_but_no_location(tmp_path):
    create_image().save(file := tmp_path / "a.jpg")
    design = Design("north", "1", "7", "3", "2026-07-10", "control")
    photo = Photo("a.jpg", file, "a", "7", digest="0a", design=design, position=Position(12.345, 6))
    declined = [replace(photo, path=str(file))]
    dataset = Dataset([photo], declined=declined, class_mappings={"Fresh": "a"})
    write_photo_archive(tmp_path / "photos.zip", dataset, 224)
    manifest = zipfile.ZipFile(tmp_path / "photos.zip").read(MANIFEST).decode()
    assert tmp_path.name not in manifest
    assert "12.345" not in manifest
    reopened = open_data(tmp_path / "photos.zip")
    assert (reopened.photos[0].design, reopened.photos[0].group) == (design, "7")
    assert reopened.class_mappings == {"Fresh": "a"}


@pytest.fixture(scope="module")
def bursts(tmp_path_factory):
    """Ten pairs of unrelated images, each joined only by its EXIF times."""
    directory = tmp_path_factory.mktemp("bursts")
    for index in range(20):
        exif, burst = create_exif(), index // 2
        exif[ExifTags.Base.Model] = "A"
        time = f"2026:05:01 10:{burst:02}:0{index % 2}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
        (directory / "ab"[burst % 2]).mkdir(exist_ok=True)
        create_image(index).save(directory / "ab"[burst % 2] / f"{index}.jpg", exif=exif)
    return directory


def audit_and_archive(source, run_directory, settings):
    audit, run = kcotton.audit(source, run_directory, settings), RunDirectory(run_directory)
    RunContext.from_recipe(run.read_recipe(), run, read_environment()).save_photo_archive()
    return audit, run / "photos.zip"


def count_split_bursts(audit):
    rows = [row for row in audit["images"] if row["path"].endswith(".jpg")]
    keys = {(int(row["path"].split("/")[-1][:-4]) // 2, row["side"], row["fold"]) for row in rows}
    return len(keys) - 10


def test_archive_reproduces_groups_split_and_folds(bursts, tmp_path):
    audit, archive = audit_and_archive(bursts, tmp_path / "run", {"split.seed": 7})
    assert len({row["unit"] for row in audit["images"]}) == 10
    assert kcotton.audit(archive)["images"] == audit["images"]

    reseeded = kcotton.audit(archive, settings={"split.seed": 8})
    assert reseeded["images"] != audit["images"]
    assert count_split_bursts(reseeded) == 0


def test_archive_keeps_its_split_when_photos_are_added(bursts, tmp_path):
    audit, archive = audit_and_archive(bursts, tmp_path / "run", {})
    (tmp_path / "new/a").mkdir(parents=True)
    create_image(99).save(tmp_path / "new/a/new.png")
    shutil.copy(bursts / "a/0.jpg", tmp_path / "new/a")
    merged = kcotton.audit([archive, tmp_path / "new"])
    assert merged["distinct_photos"] == 21
    assignments = {(row["digest"], row["side"], row["fold"]) for row in merged["images"]}
    assert assignments > {(row["digest"], row["side"], row["fold"]) for row in audit["images"]}
    assert len(assignments) == 21


def test_archive_of_a_split_by_image_keeps_bursts(bursts, tmp_path):
    audit, archive = audit_and_archive(bursts, tmp_path / "run", {"split.by": "image"})
    assert count_split_bursts(audit) > 0
    assert count_split_bursts(kcotton.audit(archive)) == 0


def test_trained_run_stores_its_split_and_no_absolute_paths(trained, sample):
    audit = json.loads((trained / "audit.json").read_text())
    with zipfile.ZipFile(trained / "photos.zip") as archive:
        manifest = archive.read(MANIFEST)
    stored = {row["path"]: row["assignment"]["fold"] for row in json.loads(manifest)["photos"]}
    assert stored == {row["path"]: row["fold"] for row in audit["images"]}
    names = ("audit.json", "metrics.json", "report.html", "paper/methods.md", "split.csv")
    for content in (manifest, *((trained / name).read_bytes() for name in names)):
        assert sample.parent.as_posix().encode() not in content


def test_reopened_run_locates_the_original_files(trained, sample):
    run = RunDirectory(trained)
    photos = RunContext.from_stored_run(
        run.read_recipe(), run, read_environment(), []
    ).dataset.photos
    assert [photo.origin.file for photo in photos] == [sample / photo.path for photo in photos]
