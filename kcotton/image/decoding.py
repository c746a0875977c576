"""Decodes any photo file into the upright RGB image that a viewer displays.

Pillow's warnings are suppressed in each call. They concern malformed EXIF data, which is handled
here, and image sizes that `MAX_PIXELS` allows.
"""

import contextlib
import io
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from kcotton.image.color import convert_to_8_bit, convert_to_srgb
from kcotton.utils.errors import KcottonError
from kcotton.utils.warning_filters import suppress_warnings

pillow_heif.register_heif_opener()

PhotoData = Path | bytes | Image.Image
"""A file, its content, or an image that is already decoded."""

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 500_000_000
_JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"}
SUFFIXES = {
    *_JPEG_SUFFIXES,
    ".png",
    ".webp",
    ".tif",
    ".tiff",
    ".gif",
    ".bmp",
    ".heic",
    ".heif",
    ".avif",
}
_RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw"}
_RAW_ADVICE = "a camera's RAW file, of which only the preview can be read; export it as JPEG"
# Thumbnail files, which cameras and galleries store beside the photos.
_THUMBNAIL_SUFFIXES = {".thm", ".thumb"}
_REDUCED_RESOLUTION = 1
_STRIP_PIXELS = 2_000_000
# Pillow would otherwise try every format it has, and some of those start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIF")
# Every model size up to this decodes a JPEG the same way, so one decoding serves them all.
DRAFT_SIDE = 336
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadablePhotoError(KcottonError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Preprocessor:
    """Converts an image to the square pixel array that a model takes."""

    size: int
    enhance: bool = False

    def apply(self, image: Image.Image) -> np.ndarray:
        # Resize without cropping, to keep lesions at the edge.
        if not self.enhance:
            return np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR))
        return _enhance_image(np.asarray(image), self.size)

    def read(self, photo: PhotoData) -> np.ndarray:
        return self.apply(read_photo(photo, self.size))


def _enhance_image(pixels: np.ndarray, size: int) -> np.ndarray:
    """Apply CottonLeafNet's enhancement: area resize, CLAHE on luminance, then non-local means.

    The parameters are from Haque et al., doi:10.1038/s41598-025-34713-w.
    """
    import cv2

    resized_pixels = cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA)
    yuv = cv2.cvtColor(resized_pixels, cv2.COLOR_RGB2YUV)
    yuv[..., 0] = cv2.createCLAHE(clipLimit=2.0, tileGridSize=(8, 8)).apply(yuv[..., 0])
    # The denoiser assumes BGR when it moves to Lab.
    denoised = cv2.fastNlMeansDenoisingColored(
        cv2.cvtColor(yuv, cv2.COLOR_YUV2BGR), None, 10, 10, 7, 21
    )
    return cv2.cvtColor(denoised, cv2.COLOR_BGR2RGB)


def read_bytes(file: Path) -> bytes:
    if file.suffix.lower() in _RAW_SUFFIXES:
        raise UnreadablePhotoError(_RAW_ADVICE)
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise UnreadablePhotoError(f"the file is over {MAX_FILE_BYTES // 10**6} MB")
        return file.read_bytes()
    except OSError as error:
        raise UnreadablePhotoError(error.strerror or str(error)) from None


@suppress_warnings()
def read_photo(photo: PhotoData, min_side: int | None = None) -> Image.Image:
    """Return the upright sRGB image. A JPEG may be downscaled while decoding, to `min_side`."""
    image = photo if isinstance(photo, Image.Image) else decode_image(photo, min_side)
    return apply_orientation(_convert_to_srgb_in_strips(image), image)


def _convert_to_srgb_in_strips(image: Image.Image) -> Image.Image:
    """Convert `image` to sRGB. Flattening transparency makes three copies, so it uses strips."""
    # The scale of 16-bit values depends on the whole image's maximum.
    if not image.has_transparency_data or image.mode.startswith(("I", "F")):
        return convert_to_srgb(image)
    converted, strip_height = Image.new("RGB", image.size), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        converted.paste(convert_to_srgb(strip), (0, top))
    return converted


def downscale_image(image: Image.Image, max_side: int) -> Image.Image:
    """Downscale `image` so that neither dimension exceeds `max_side`.

    Unlike `Image.thumbnail`, this never rounds a dimension to 0 pixels.
    """
    scale = min(1, max_side / max(image.size))
    width, height = (max(1, round(length * scale)) for length in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)


@suppress_warnings()
def decode_image(file: Path | bytes, min_side: int | None = None) -> Image.Image:
    """Return the image in its stored mode, without applying the EXIF orientation."""
    data = file if isinstance(file, bytes) else read_bytes(file)
    if not data:
        raise UnreadablePhotoError("the file is empty")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.format == "TIFF":
            _seek_full_size_frame(image)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # Only a JPEG's draft is the photo itself, reduced. A HEIC's would be its thumbnail.
        if min_side and image.format in ("JPEG", "MPO"):
            image.draft(None, (max(min_side, DRAFT_SIDE),) * 2)
        image.load()
        return _rescale_bit_depth(image, data)
    except UnidentifiedImageError:
        raise UnreadablePhotoError("not a photo in a known format") from None
    except Image.DecompressionBombError:
        raise UnreadablePhotoError(f"over {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UnreadablePhotoError(f"damaged or cut off ({error})") from None


def _seek_full_size_frame(image: Image.Image) -> None:
    """Skip the preview frames at the start of a TIFF. Raise if it is a camera's RAW file."""
    for frame in ImageSequence.Iterator(image):
        tags = frame.getexif()
        if ExifTags.Base.DNGVersion in tags:
            break
        if not tags.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_RESOLUTION:
            return
    raise UnreadablePhotoError(_RAW_ADVICE)


def _rescale_bit_depth(image: Image.Image, data: bytes) -> Image.Image:
    """Rescale 16-bit color. Pillow keeps the high byte, which makes 12-bit photos nearly black."""
    if image.format not in ("TIFF", "PNG") or image.mode != "RGB":
        return image
    # A brighter pixel means that more than 14 bits are in use.
    if np.max(image.getextrema()) >= 64:
        return image
    import cv2

    pixels = cv2.imdecode(np.frombuffer(data, "uint8"), cv2.IMREAD_UNCHANGED)
    if (
        pixels is not None
        and pixels.dtype == "uint16"
        and pixels.shape == (image.height, image.width, 3)
    ):
        image.paste(convert_to_8_bit(pixels[..., ::-1]))
    return image


@suppress_warnings()
def apply_orientation(image: Image.Image, original: Image.Image) -> Image.Image:
    """Transpose `image` according to the EXIF orientation of `original`."""
    # ImageOps.exif_transpose rewrites the EXIF, and raises when another tag is broken.
    orientation = None
    with contextlib.suppress(Exception):
        orientation = original.getexif().get(ExifTags.Base.Orientation)
    return (
        image.transpose(_ORIENTATION_TRANSPOSES[orientation])
        if orientation in _ORIENTATION_TRANSPOSES
        else image
    )


@suppress_warnings()
def read_shot_metadata(data: bytes) -> tuple[str, float] | None:
    """Return the camera's name and the capture timestamp, or None if the EXIF data lacks either.

    Only `DateTimeOriginal` counts. `DateTime` is when a program last saved the file.
    """
    # Pillow raises many types for broken EXIF.
    with contextlib.suppress(Exception):
        exif = Image.open(io.BytesIO(data), formats=_FORMATS).getexif()
        timestamp_text = exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
        capture_time = datetime.strptime(timestamp_text.strip("\0 "), "%Y:%m:%d %H:%M:%S").replace(
            tzinfo=UTC
        )
        return (
            f"{exif.get(ExifTags.Base.Make)} {exif[ExifTags.Base.Model]}",
            capture_time.timestamp(),
        )
    return None


@suppress_warnings()
def read_position(data: bytes) -> tuple[float, float] | None:
    """Return the EXIF latitude and longitude, in decimal degrees."""
    with contextlib.suppress(Exception):
        gps = Image.open(io.BytesIO(data), formats=_FORMATS).getexif().get_ifd(ExifTags.IFD.GPSInfo)
        latitude, longitude = (
            float(np.dot(np.array(gps[tag], float), [1, 1 / 60, 1 / 3600]))
            for tag in (ExifTags.GPS.GPSLatitude, ExifTags.GPS.GPSLongitude)
        )
        # A device without a GPS fix writes 0 or the rational 0/0.
        if latitude + longitude > 0:
            is_south = gps.get(ExifTags.GPS.GPSLatitudeRef) == "S"
            is_west = gps.get(ExifTags.GPS.GPSLongitudeRef) == "W"
            return -latitude if is_south else latitude, -longitude if is_west else longitude
    return None


@suppress_warnings()
def is_photo(file: Path) -> bool:
    """Whether `file` is an image, by its suffix or, for an unknown suffix, by its content."""
    if file.suffix.lower() in SUFFIXES | _RAW_SUFFIXES:
        return True
    if file.suffix.lower() in _THUMBNAIL_SUFFIXES:
        return False
    try:
        with Image.open(file, formats=_FORMATS):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
