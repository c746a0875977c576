"""Reads the masks of a source as label maps, all with one encoding."""

import contextlib
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from kcotton.annotations.checks import MaskProfile, MaskValue
from kcotton.annotations.class_tables import ClassTable, list_parent_tables, read_class_tables
from kcotton.annotations.encoding import MaskEncoding, resolve_encoding
from kcotton.annotations.label_maps import CLASS_NAMES, LESION, compose_label_map
from kcotton.annotations.matching import is_auxiliary, list_photo_stems, match_masks
from kcotton.annotations.polygons import Drawing, Size, read_coco, read_labelme, read_yolo
from kcotton.annotations.rasters import compute_shares, read_raster, snap_codes
from kcotton.annotations.saved_masks import decode_saved_mask, list_saved_masks, match_saved_masks
from kcotton.datasets.discovery import list_files
from kcotton.image.decoding import SUFFIXES, UnreadablePhotoError
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_stamp, read_json
from kcotton.utils.parallel import map_in_threads
from kcotton.utils.terminal import format_truncated_list

MAX_JSON_BYTES = 500_000_000
_THUMBNAIL_SIDE = 96
# Fewer masks than this may not show every value, so the source's other masks are consulted too.
_MIN_PROFILES = 40
_PARSE_ERRORS = (
    UnreadablePhotoError,
    ValueError,
    LookupError,
    TypeError,
    ArithmeticError,
    RecursionError,
)


@dataclass(frozen=True, eq=False)
class Mask:
    file: Path
    path: Path
    """Relative to the source. For a COCO file, it ends in the image's `file_name`."""
    drawing: Drawing | None = None
    """Its part of a COCO file, which holds the masks of many photos."""
    yolo_names: Mapping[int, str] = field(default_factory=dict)
    encoding: MaskEncoding | None = None
    is_from_review: bool = False
    """Whether `kcotton review` saved it, in which case it needs no `encoding`."""

    @property
    def name(self) -> str:
        """The last two path components, so that reports expose no absolute path."""
        return "/".join(self.path.parts[-2:])

    @property
    def is_raster(self) -> bool:
        return self.file.suffix.lower() in SUFFIXES

    def read(self, size: Size) -> np.ndarray:
        """Return a boolean lesion mask at `size`, which must have the photo's aspect ratio."""
        return np.asarray(self.read_label_map(size) == LESION)

    def read_label_map(self, size: Size) -> np.ndarray:
        if self.is_from_review:
            with _translate_parse_errors(self.file):
                label_map = decode_saved_mask(self.file)
            self._check_aspect_ratio(label_map.shape[::-1], size)
            return _resize_nearest(label_map, size)
        assert self.encoding, "`encoding` is None; create masks with `load_masks`"
        with _translate_parse_errors(self.file):
            if not self.is_raster:
                drawing = self.read_drawing()
                self._check_aspect_ratio(drawing.size or size, size)
                classes = self.encoding.classes["shape"]
                layers = (
                    (classes[shape.label], np.asarray(shape.draw(size))) for shape in drawing.shapes
                )
                return compose_label_map(layers, size[::-1])
            raster = read_raster(self.file)
            self._check_aspect_ratio(raster.codes.shape[::-1], size)
            classes = self.encoding.classes[raster.kind]
            codes = np.array(list(compute_shares(raster.codes)))
            values = snap_codes(codes, map(int, classes)) if raster.is_blended else codes
            lookup = np.array([classes[value] for value in values.tolist()], "uint8")
            labels = lookup[np.searchsorted(codes, raster.codes)]
            layers = ((label, labels == label) for label in CLASS_NAMES)
            return _resize_nearest(compose_label_map(layers, labels.shape), size)

    def read_drawing(self) -> Drawing:
        if self.file.suffix.lower() == ".txt":
            return read_yolo(self.file, self.yolo_names)
        return self.drawing or read_labelme(self.file)

    def _check_aspect_ratio(self, mask_size: Sequence[int], photo_size: Size) -> None:
        width, height = mask_size
        if abs(np.log(width / height * photo_size[1] / photo_size[0])) > 0.05:
            raise KcottonError(
                f"The mask {self.file} is {width}x{height}, another shape than its upright photo. "
                "Export the masks without resizing or cropping."
            )


@dataclass(frozen=True)
class MaskSet:
    by_photo: dict[Path, Mask]
    encoding: MaskEncoding
    notes: list[str]
    """The encoding, and what was not used."""


def load_masks(
    source: Path,
    photos: Sequence[Path],
    mask_classes: Mapping[str, str] | None = None,
    healthy_photos: Collection[Path] = (),
    lesions_only: bool = False,
) -> MaskSet:
    """Match the masks in a directory, or in one COCO file, to `photos`, and resolve their encoding.

    With `lesions_only`, the caller needs no outline of the leaf.
    """
    files = [source] if source.is_file() else list(list_files(source))
    root = source.parent if source.is_file() else source
    references = list_saved_masks(files)
    saved_files = match_saved_masks(references, photos)
    files = [file for file in files if file not in references]
    stems = {photo.stem for photo in photos}
    table_files = [file for file in files if file.stem not in stems]
    tables = read_class_tables(table_files) or read_class_tables(list_parent_tables(source))
    masks = _list_masks(root, files, tables, {photo.resolve() for photo in photos})
    matches = match_masks([mask.path for mask in masks], photos)
    by_photo = {photo: masks[index] for photo, index in matches.items()}

    def profile_photo_mask(photo: Path) -> MaskProfile:
        return _profile_mask(by_photo[photo], photo in healthy_photos)

    profiles = list(map_in_threads(profile_photo_mask, by_photo))
    box_count = sum(profile.has_boxes for profile in profiles)
    matched_masks = set(by_photo.values())
    unmatched_masks = [mask for mask in masks if mask not in matched_masks]
    profiles += _profile_similar_masks(unmatched_masks, profiles)
    encoding = resolve_encoding(profiles, tables, mask_classes or {}, lesions_only)

    notes = list(encoding.notes)
    if box_count and not lesions_only:
        notes.append(f"Boxes, which overstate an area, are in {box_count} of the masks.")
    if unmatched_masks:
        names = format_truncated_list([mask.name for mask in unmatched_masks], 3)
        notes.append(f"Not used, since no photo has their name: {names}.")
    resolved_masks = {photo: replace(mask, encoding=encoding) for photo, mask in by_photo.items()}
    if saved_files:
        replaced_count = len(saved_files.keys() & by_photo.keys())
        notes.append(
            f"Saved by `kcotton review`: {len(saved_files):,}"
            + (f", of which {replaced_count} replace other masks." if replaced_count else ".")
        )
    if unused_files := sorted(references.keys() - set(saved_files.values())):
        names = format_truncated_list([file.name for file in unused_files], 3)
        notes.append(f"Not used, since their photo is absent, edited or has a newer mask: {names}.")
    resolved_masks |= {
        photo: Mask(file, file.relative_to(root), is_from_review=True)
        for photo, file in saved_files.items()
    }
    return MaskSet(resolved_masks, encoding, notes)


def compute_mask_source_digest(source: Path) -> str:
    """Return a digest that changes when a mask or class table of `source` changes."""
    tables = read_class_tables(list_parent_tables(source))
    return compute_file_stamp([source, *(table.file for table in tables)])


def _list_masks(
    root: Path, files: list[Path], tables: list[ClassTable], photos: set[Path]
) -> list[Mask]:
    table_files = {table.file for table in tables}
    paths = {file: file.relative_to(root) for file in files if file not in table_files}
    paths = {file: path for file, path in paths.items() if not is_auxiliary(path)}
    masks = []
    for file, path in paths.items():
        if file.suffix.lower() == ".txt":
            masks.append(Mask(file, path, yolo_names=_find_yolo_names(file, tables)))
        elif file.suffix.lower() == ".json" and (drawings := _read_coco_file(file)) is not None:
            masks += [Mask(file, path.parent / name, item) for name, item in drawings.items()]
        elif file.suffix.lower() == ".json":
            masks.append(Mask(file, path))
    rasters = [
        Mask(file, path)
        for file, path in paths.items()
        if file.suffix.lower() in SUFFIXES and file.resolve() not in photos
    ]
    # Annotation tools keep a copy of each photo beside its mask.
    photo_stems = list_photo_stems([item.path for item in masks], [item.path for item in rasters])
    return masks + [mask for mask in rasters if mask.path.stem not in photo_stems]


def _find_yolo_names(file: Path, tables: list[ClassTable]) -> dict[int, str]:
    """Return the names in the nearest table at or above the file's directory."""
    ancestor_tables = [
        candidate
        for candidate in tables
        if file.absolute().is_relative_to(candidate.file.absolute().parent)
    ]
    if not ancestor_tables:
        return {}
    table = max(
        ancestor_tables,
        key=lambda candidate: (len(candidate.file.absolute().parts), candidate.is_list),
    )
    return {number: name for number, name in table.names.items() if isinstance(number, int)}


def _read_coco_file(file: Path) -> dict[str, Drawing] | None:
    """Return the drawings in `file` by image name, or None if it is not in COCO format."""
    if file.stat().st_size > MAX_JSON_BYTES:
        raise KcottonError(f"{file} is over {MAX_JSON_BYTES // 10**6} MB.")
    with _translate_parse_errors(file):
        document = read_json(file)
        return read_coco(document) if "annotations" in document else None


def _profile_mask(mask: Mask, is_healthy: bool = False) -> MaskProfile:
    with _translate_parse_errors(mask.file):
        if mask.is_raster:
            raster = read_raster(mask.file)
            size = _get_thumbnail_size(raster.codes.shape[::-1])
            codes, indices = np.unique_inverse(_resize_nearest(raster.codes, size))
            return MaskProfile(
                mask.name,
                raster.kind,
                dict(raster.shares.items()),
                codes.tolist(),
                indices.astype("uint16"),
                is_healthy,
                raster.is_blended,
            )
        drawing = mask.read_drawing()
        size = _get_thumbnail_size(drawing.size or (1, 1))
        layers: dict[MaskValue, np.ndarray] = {}
        for shape in drawing.shapes:
            layers[shape.label] = np.asarray(shape.draw(size)) | layers.get(shape.label, False)
    return MaskProfile(
        mask.name,
        "shape",
        {label: float(layer.mean()) for label, layer in layers.items()},
        list(layers),
        np.array(list(layers.values()), bool).reshape(-1, *size[::-1]),
        is_healthy,
        aliases={
            shape.label: str(shape.number) for shape in drawing.shapes if shape.number is not None
        },
        has_boxes=any(shape.is_box for shape in drawing.shapes),
    )


def _profile_similar_masks(unmatched: list[Mask], matched: list[MaskProfile]) -> list[MaskProfile]:
    """Profile a sample of the `unmatched` rasters that have the same kind as one in `matched`."""
    kinds = {profile.kind for profile in matched} - {"shape", "binary"}
    if not kinds or len(matched) >= _MIN_PROFILES:
        return []
    rasters, profiles = [mask for mask in unmatched if mask.is_raster], []
    for mask in rasters[:: len(rasters) // _MIN_PROFILES + 1]:
        with contextlib.suppress(KcottonError):
            profiles.append(_profile_mask(mask))
    return [profile for profile in profiles if profile.kind in kinds and not profile.is_blended]


def _get_thumbnail_size(size: Sequence[int]) -> Size:
    width, height = (max(1, round(_THUMBNAIL_SIDE * length / max(size))) for length in size)
    return width, height


def _resize_nearest(pixels: np.ndarray, size: Size) -> np.ndarray:
    rows, columns = (
        ((np.arange(target_length) + 0.5) * source_length / target_length).astype(int)
        for source_length, target_length in zip(pixels.shape, size[::-1], strict=True)
    )
    return np.asarray(pixels[rows][:, columns])


@contextlib.contextmanager
def _translate_parse_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except _PARSE_ERRORS as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise KcottonError(f"Cannot read the mask {file}: {reason:.200}") from None


def create_synthetic_mask(name: str, size: Size) -> np.ndarray:
    """Return the fusion paper's mask at `size`: a central ellipse and 3 to 8 random discs.

    It is seeded by `name`, and is independent of the image content.
    """
    rng, length = np.random.default_rng(zlib.crc32(name.encode(errors="replace"))), 224
    mask = Image.new("1", (length, length))
    draw = ImageDraw.Draw(mask)
    draw.ellipse([length / 2 - length / 3, length / 4, length / 2 + length / 3, length * 3 / 4], 1)
    for _ in range(rng.integers(3, 9)):
        draw.circle(rng.uniform(0, length, 2).tolist(), rng.uniform(10, 30), 1)
    return np.asarray(mask.resize(size, Image.Resampling.NEAREST))
