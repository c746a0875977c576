"""`photos.zip`: a run's sample table and a copy of each photo. It is also a valid `--data` source.

Run directories are shared, so the archive holds no photo metadata, positions or absolute paths.
"""

import contextlib
import io
import json
import zipfile
from itertools import batched, chain
from pathlib import Path, PureWindowsPath

from PIL import Image
from pydantic import Field

from kcotton.datasets.dataset import Assignment, Dataset, Design, Origin, Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.image.decoding import DRAFT_SIDE, UnreadablePhotoError, read_bytes, read_photo
from kcotton.image.metadata import PNG_SIGNATURE, strip_metadata
from kcotton.recipe.paths import shorten_absolute_path
from kcotton.recipe.schema import Split
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import read_json, write_atomically
from kcotton.utils.parallel import map_in_threads
from kcotton.utils.records import Record
from kcotton.utils.version import FORMAT

MANIFEST = "kcotton-photos.json"
# A file up to this size keeps its pixels. Without metadata, it keeps its cached features too.
_MAX_LOSSLESS_BYTES = 200_000
# The limit for one that must be re-encoded, as a PNG, to apply its orientation or ICC profile.
_MAX_PNG_PIXELS = 640 * 640
_BATCH_SIZE = 8


class _StoredAssignment(Record):
    duplicate_id: str
    scene_id: str
    split: str
    fold: int


class _Row(Record):
    member: str
    path: str
    label: str
    plant: str | None
    """`Photo.group`, under its name in format 2."""
    split: str | None
    source: str
    local: bool
    original_digest: str
    original_file: str | None = None
    """Only format 2 has it."""
    design: dict[str, str] = Field(default_factory=dict)
    assignment: _StoredAssignment | None = None


class _Manifest(Record):
    format: int = 2
    synthetic: bool
    split_settings: Split | None = None
    class_mappings: dict[str, str] = Field(default_factory=dict)
    label_schema: LabelSchema = LabelSchema()
    photos: list[_Row]
    declined: list[_Row]


def write_photo_archive(file: Path, dataset: Dataset, min_side: int) -> None:
    """Store a scanned dataset. A large photo is downscaled to no less than `min_side`."""
    unique_photos = {photo.origin.digest: photo for photo in (*dataset.photos, *dataset.declined)}

    def encode_batch(photos: tuple[Photo, ...]) -> list[bytes]:
        return [_encode_copy(photo, min_side) for photo in photos]

    # Most photos are only copied, which takes less time than scheduling a task for each.
    batches = batched(unique_photos.values(), _BATCH_SIZE, strict=False)
    copies = chain.from_iterable(map_in_threads(encode_batch, batches))
    with write_atomically(file) as temporary_file, zipfile.ZipFile(temporary_file, "w") as archive:
        members = {}
        for digest, data in zip(unique_photos, copies, strict=True):
            members[digest] = digest + (".png" if data.startswith(PNG_SIGNATURE) else ".jpg")
            archive.writestr(members[digest], data)
        assignments = (photo.assignment for photo in dataset.photos if photo.assignment)
        manifest = _Manifest(
            format=FORMAT,
            synthetic=dataset.synthetic,
            split_settings=next((assignment.settings for assignment in assignments), None),
            class_mappings=dataset.class_mappings,
            label_schema=dataset.schema,
            photos=[_create_row(photo, members, photo.path) for photo in dataset.photos],
            declined=[
                _create_row(photo, members, shorten_absolute_path(photo.path))
                for photo in dataset.declined
            ],
        )
        archive.writestr(MANIFEST, json.dumps(manifest.model_dump()), zipfile.ZIP_DEFLATED)


def read_photo_archive(directory: Path) -> Dataset:
    """Return the sample table of an archive that has been extracted to `directory`."""
    try:
        manifest = _Manifest.model_validate(read_json(directory / MANIFEST))
    except ValueError as error:
        raise KcottonError(f"The run's {MANIFEST} is damaged: {error!s:.300}") from None
    if manifest.format > FORMAT:
        raise KcottonError("This photos.zip was made by a newer kcotton. Upgrade to open it.")

    def create_photo(row: _Row) -> Photo:
        assignment = None
        if row.assignment and manifest.split_settings:
            assignment = Assignment(**dict(row.assignment), settings=manifest.split_settings)
        # Masks are matched by the original's name, so its placeholder path ends in `row.path`.
        original_file = row.original_file or join_relative_path(directory / MANIFEST, row.path)
        return Photo(
            path=row.path,
            file=directory / Path(row.member).name,
            label=row.label,
            group=row.plant,
            split=row.split,
            source=row.source,
            local=row.local,
            stored_from=Origin(Path(original_file), row.original_digest),
            design=Design(*map(row.design.get, Design._fields)),
            assignment=assignment,
        )

    return Dataset(
        list(map(create_photo, manifest.photos)),
        declined=list(map(create_photo, manifest.declined)),
        synthetic=manifest.synthetic,
        class_mappings=manifest.class_mappings,
        schema=manifest.label_schema,
    )


def join_relative_path(directory: Path, path: str) -> Path:
    """Join a sample's `path` to `directory`, ignoring any anchor and `..` components."""
    parsed = PureWindowsPath(path)
    return directory.joinpath(*(part for part in parsed.parts if part not in (parsed.anchor, "..")))


def _create_row(photo: Photo, members: dict[str, str], path: str) -> _Row:
    return _Row(
        member=members[photo.origin.digest],
        path=path,
        label=photo.label,
        plant=photo.group,
        split=photo.split,
        source=photo.source,
        local=photo.local,
        original_digest=photo.origin.digest,
        design={name: value for name, value in photo.design._asdict().items() if value},
        assignment=photo.assignment and _StoredAssignment(**photo.assignment._asdict()),
    )


def _encode_copy(photo: Photo, min_side: int) -> bytes:
    """Return the upright sRGB photo as a file with no metadata."""
    data, min_side = read_bytes(photo.file), max(min_side, DRAFT_SIDE)
    stripped_data = strip_metadata(data)
    is_lossless = len(stripped_data or data) <= _MAX_LOSSLESS_BYTES or photo.stored_from is not None
    if is_lossless and stripped_data == data:
        return data
    image = read_photo(data, min_side)
    # A new image has none of the `info` that Pillow would write back.
    image = Image.frombytes("RGB", image.size, image.tobytes())
    if is_lossless and stripped_data:
        with contextlib.suppress(UnreadablePhotoError):
            stripped_image = read_photo(stripped_data, min_side)
            if (stripped_image.size, stripped_image.tobytes()) == (image.size, image.tobytes()):
                return stripped_data
    buffer = io.BytesIO()
    if is_lossless and image.width * image.height <= _MAX_PNG_PIXELS:
        image.save(buffer, "PNG")
    else:
        scale = min(1, min_side / min(image.size))
        size = (round(image.width * scale), round(image.height * scale))
        image.resize(size, Image.Resampling.LANCZOS).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()
