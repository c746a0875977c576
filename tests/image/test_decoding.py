import io
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from helpers import create_files
from PIL import Image, ImageCms, ImageOps

from kcotton.datasets.discovery import find_photos
from kcotton.image.augmentation import augment_image
from kcotton.image.color import convert_to_srgb
from kcotton.image.decoding import Preprocessor, UnreadablePhotoError, downscale_image, read_photo
from kcotton.recipe.schema import Augment
from kcotton.utils.warning_filters import suppress_warnings

PIXELS = np.zeros((40, 60, 3), "uint8")
PIXELS[:20, :30], PIXELS[20:, 30:], PIXELS[:20, 30:] = (
    (200, 30, 30),
    (30, 30, 200),
    (90, 160, 90),
)


def encode_image(image, file_format, **options):
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def compute_mean_error(image, expected):
    return np.abs(np.asarray(image, float) - np.asarray(expected)).mean()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_orientation_is_applied_once(orientation, file_format):
    exif = Image.Exif()
    exif[274] = orientation
    image = Image.fromarray(PIXELS)
    expected = ImageOps.exif_transpose(
        Image.open(io.BytesIO(encode_image(image, "PNG", exif=exif)))
    )
    assert (
        compute_mean_error(
            read_photo(encode_image(image, file_format, exif=exif.tobytes())), expected
        )
        < 8
    )


@pytest.mark.parametrize(
    ("mode", "file_format"), [("CMYK", "JPEG"), ("P", "GIF"), ("RGB", "BMP"), ("RGBA", "PNG")]
)
def test_image_modes_decode_to_same_pixels(mode, file_format):
    image = Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert compute_mean_error(read_photo(encode_image(image, file_format)), PIXELS) < 6


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_not_clipped(file_format):
    gray = Image.fromarray(np.full((8, 8), 32768, "uint16"))
    assert read_photo(encode_image(gray, file_format)).getpixel((0, 0)) == (128, 128, 128)


def test_transparent_pixels_become_white():
    assert (
        read_photo(encode_image(Image.new("RGBA", (4, 4), (255, 0, 9, 0)), "PNG")).getpixel((0, 0))
        == (255,) * 3
    )


def test_unusual_real_photos_are_decoded(real_data):
    images = [read_photo(file) for file in (real_data / "odd-photos").iterdir()]
    assert [image.mode for image in images] == ["RGB"] * 9


def create_oversized_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0)
    small = encode_image(Image.new("RGB", (1, 1)), "PNG")
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"hello", "not a photo"),
        (encode_image(Image.effect_noise((99, 99), 50), "JPEG")[:1500], "cut off"),
        (create_oversized_png(), "megapixels"),
    ],
    ids=["empty", "text", "cut", "huge"],
)
def test_unreadable_file_error_gives_reason(data, reason):
    with pytest.raises(UnreadablePhotoError, match=reason):
        read_photo(data)


def test_corrupt_files_raise_only_unreadable_photo_error():
    rng, outcomes = np.random.default_rng(0), set()
    for file_format in ("JPEG", "PNG", "WEBP", "GIF", "BMP") * 30:
        data = bytearray(encode_image(Image.fromarray(PIXELS), file_format))
        data[rng.integers(min(len(data), 200))] = rng.integers(256)
        try:
            outcomes.add(read_photo(bytes(data)).mode)
        except UnreadablePhotoError:
            outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}


def test_wide_photo_is_not_cropped():
    wide = np.zeros((100, 300, 3), "uint8")
    wide[:, -10:] = 255
    assert Preprocessor(64).apply(Image.fromarray(wide))[:, -1].min() > 200


def test_enhancement_raises_contrast_and_keeps_hue():
    dim = np.linspace((70, 20, 20), (110, 50, 50), 448).round().astype("uint8")[None].repeat(448, 0)
    dim[::2] += 9
    plain, enhanced = (
        Preprocessor(224, enhance).apply(Image.fromarray(dim)).astype(int)
        for enhance in (False, True)
    )
    assert np.abs(enhanced - plain).mean() > 2
    assert (enhanced[..., 0] - enhanced[..., 2]).mean() == pytest.approx(55, abs=8)


def test_augmentation_depends_only_on_seed():
    square = PIXELS[:, :40]
    views = [augment_image(square, Augment(), [1, number]) for number in (1, 1, 2)]
    assert np.array_equal(views[0], views[1])
    assert not np.array_equal(views[0], views[2])
    disabled = Augment(flips="none", rotation=0, zoom=(1, 1), brightness=0, colour=0)
    assert np.array_equal(augment_image(square, disabled, [1, 1]), square)


def test_icc_profile_is_applied():
    """Under a profile whose red and blue are exchanged, stored red is shown as blue."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exchanged = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    exchanged = exchanged.replace("sRGB".encode("utf-16-be"), "Odd!".encode("utf-16-be"))
    image = Image.fromarray(PIXELS)
    assert (
        compute_mean_error(
            read_photo(encode_image(image, "PNG", icc_profile=exchanged)), PIXELS[..., ::-1]
        )
        < 1
    )
    for unused in (srgb, b"damaged"):
        assert (
            compute_mean_error(read_photo(encode_image(image, "PNG", icc_profile=unused)), PIXELS)
            == 0
        )


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_high_bit_depth_is_rescaled(suffix, bits):
    pixels = PIXELS[..., ::-1].astype("uint16") << (bits - 8)
    assert compute_mean_error(read_photo(cv2.imencode(suffix, pixels)[1].tobytes()), PIXELS) < 1


def test_embedded_preview_is_not_decoded():
    photo = Image.fromarray(PIXELS).resize((1200, 800))
    assert read_photo(encode_image(photo, "HEIF", thumbnails=[600]), 224).size == (1200, 800)
    preview = Image.fromarray(PIXELS)
    for tags in ({254: 1}, {50706: b"\1\4\0\0"}):
        with pytest.raises(UnreadablePhotoError, match="only the preview"):
            read_photo(encode_image(preview, "TIFF", tiffinfo=tags))


def test_masks_beside_images_are_photos_only_when_named(tmp_path):
    create_files(tmp_path, "Images/a/1.jpg", "Masks/a/1.png", "other/labels/2.jpg")
    assert [file.name for file in find_photos([tmp_path])] == ["1.jpg", "2.jpg"]
    assert [file.name for file in find_photos([tmp_path / "Masks"])] == ["1.png"]


@pytest.mark.parametrize(
    ("size", "expected"),
    [((1, 20000), (1, 600)), ((20000, 1), (600, 1)), ((1200, 900), (600, 450)), ((9, 5), (9, 5))],
)
def test_shrink_to_fit_keeps_at_least_one_pixel(size, expected):
    assert downscale_image(Image.new("RGB", size), 600).size == expected


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_flattened_identically_in_strips(mode, monkeypatch):
    monkeypatch.setattr("kcotton.image.decoding._STRIP_PIXELS", 70)
    pixels = np.random.default_rng(0).integers(0, 256, (11, 20, 4), "uint8")
    Image.fromarray(pixels).convert(mode).save(png := io.BytesIO(), "PNG")
    assert np.array_equal(read_photo(png.getvalue()), convert_to_srgb(Image.open(png)))


def test_pillow_warnings_are_suppressed_only_during_the_call(monkeypatch):
    data = encode_image(Image.new("RGB", (20, 20)), "PNG")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 300)
    with warnings.catch_warnings(action="error"):
        filters = list(warnings.filters)
        assert read_photo(data).size == (20, 20)
        assert warnings.filters == filters
        with suppress_warnings(), ThreadPoolExecutor(1) as executor:
            error = executor.submit(Image.open, io.BytesIO(data)).exception()
    assert isinstance(error, Image.DecompressionBombWarning)
