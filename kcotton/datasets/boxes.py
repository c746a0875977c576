"""Reads each photo's labels from the boxes of a Pascal VOC, COCO or YOLO export."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

import yaml

from kcotton.datasets.dataset import SPLITS, Dataset, Photo, normalize_name
from kcotton.datasets.directory_names import find_split_name
from kcotton.datasets.healthy import get_healthy_classes
from kcotton.datasets.label_schema import Annotation, LabelSchema, format_checked_annotation
from kcotton.datasets.listing import Listing
from kcotton.datasets.tables.locate import PhotoFinder
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import read_json

MAX_BYTES = 500_000_000
VOC_PHOTO_DIRECTORY = "jpegimages"
_YOLO_NAME_FILES = frozenset({"classes.txt", "labels.txt", "_darknet.labels"})


class _Boxes(NamedTuple):
    """The names of one photo's boxes."""

    format: str
    path: str
    """Of the annotation file."""
    photo_names: tuple[str, ...]
    """What the photo may be called, in order of preference."""
    labels: set[str]


def read_boxes(listing: Listing) -> Dataset | None:
    """Label each photo with the names of its boxes. Return None if no photo has a box."""
    finder = PhotoFinder(lambda: listing.photos)
    listed_splits = _read_voc_splits(listing.others)
    labels_by_path: dict[str, set[str]] = defaultdict(set)
    splits, skipped, formats, used_paths = {}, {}, set(), set()
    for boxes in _list_boxes(listing):
        split = _find_path_split(boxes.path, include_name=boxes.format == "COCO")
        directories = PurePosixPath(boxes.path).parent.parts
        hints = [*directories, VOC_PHOTO_DIRECTORY, "images"]
        file = listing.others[boxes.path]
        matches = (finder.find_photo(name, file, split, hints) for name in boxes.photo_names)
        if match := next(filter(None, matches), None):
            path = match[0]
            labels_by_path[path] |= boxes.labels
            splits[path] = listed_splits.get(match[1].stem) or _find_path_split(path) or split
            formats.add(boxes.format)
            used_paths.add(boxes.path)
        else:
            skipped[boxes.photo_names[-1]] = "annotated, but no such photo was found"
    names = sorted(set().union(*labels_by_path.values()))
    if not names:
        return None
    for path in used_paths:
        del listing.others[path]
    skipped |= {path: "no annotation" for path in listing.photos if path not in labels_by_path}

    is_multi_label = any(
        len(set(map(normalize_name, labels))) > 1 for labels in labels_by_path.values()
    )
    schema = LabelSchema(kind="multi_label" if is_multi_label else "single_label")
    healthy_name = next(iter(get_healthy_classes(names)), schema.healthy_name)
    photos = []
    for path, labels in sorted(labels_by_path.items()):
        distinct_labels = {normalize_name(label): label for label in sorted(labels)}
        annotation = Annotation(tuple(distinct_labels.values()) or (healthy_name,))
        text = format_checked_annotation(schema, annotation)
        photos.append(Photo(path, listing.photos[path], text, split=splits[path]))
    notes = [
        f"Each photo of {listing.name} is labelled with the names of its "
        f"{' and '.join(sorted(formats))} boxes."
    ]
    if empty_count := sum(not labels for labels in labels_by_path.values()):
        notes.append(f"Photos whose annotation has no box are {healthy_name!r}: {empty_count}.")
    return Dataset(photos, skipped, notes=notes, schema=schema)


def _list_boxes(listing: Listing) -> Iterator[_Boxes]:
    stems = {PurePosixPath(path).stem for path in listing.photos}
    yolo_names = _read_yolo_names(listing.others)
    for path, file in listing.others.items():
        suffix = file.suffix.lower()
        if suffix == ".xml":
            with _translate_parse_errors(path, file):
                yield from _read_voc(path, file)
        elif suffix == ".json":
            with _translate_parse_errors(path, file):
                yield from _read_coco(path, file)
        elif suffix == ".txt" and PurePosixPath(path).stem in stems:
            with _translate_parse_errors(path, file):
                yield from _read_yolo(path, file, yolo_names)


@contextlib.contextmanager
def _translate_parse_errors(path: str, file: Path) -> Iterator[None]:
    if file.stat().st_size > MAX_BYTES:
        raise KcottonError(f"{path} is over {MAX_BYTES // 10**6} MB.")
    try:
        yield
    except KcottonError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        RecursionError,
        ElementTree.ParseError,
        yaml.YAMLError,
    ) as error:
        raise KcottonError(f"Cannot read the annotations in {path}: {error!r:.200}.") from None


def _read_voc(path: str, file: Path) -> Iterator[_Boxes]:
    root = ElementTree.parse(file).getroot()
    if root.tag != "annotation":
        return
    labels = {(box.findtext("name") or "").strip() for box in root.iterfind("object")}
    if "" in labels:
        raise KcottonError(f"{path} has an <object> with no <name>.")
    # `filename` is stale if the pair of files was renamed.
    names = (PurePosixPath(path).stem, (root.findtext("filename") or "").strip())
    yield _Boxes("VOC", path, tuple(filter(None, names)), labels)


def _read_coco(path: str, file: Path) -> Iterator[_Boxes]:
    document = read_json(file)
    if not isinstance(document, dict) or not {"images", "annotations", "categories"} <= {*document}:
        return
    names = {category["id"]: str(category["name"]).strip() for category in document["categories"]}
    labels = defaultdict(set)
    for annotation in document["annotations"]:
        labels[annotation["image_id"]].add(names[annotation["category_id"]])
    for image in document["images"]:
        yield _Boxes("COCO", path, (str(image["file_name"]),), labels[image["id"]])


def _read_yolo(
    path: str, file: Path, names_by_directory: Mapping[PurePosixPath, dict[int, str]]
) -> Iterator[_Boxes]:
    rows = [line.split() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    if rows and (len(rows[0]) < 5 or not rows[0][0][0].isdecimal()):
        return
    numbers = {int(float(row[0])) for row in rows}
    directories = [*PurePosixPath(path).parents, *names_by_directory]
    names = next(filter(None, map(names_by_directory.get, directories)), {})
    if unnamed_numbers := numbers - names.keys():
        raise KcottonError(
            f"{path} has a box of class {min(unnamed_numbers)}, which has no name. Put the "
            "export's data.yaml, or a classes.txt with one name a line, in the data's directory."
        )
    yield _Boxes("YOLO", path, (PurePosixPath(path).stem,), {names[number] for number in numbers})


def _read_yolo_names(files: Mapping[str, Path]) -> dict[PurePosixPath, dict[int, str]]:
    """Return the name of each class number, by the directory of the file that lists them."""
    names_by_directory = {}
    for path, file in files.items():
        is_yaml = file.suffix.lower() in (".yaml", ".yml")
        if not (is_yaml or file.suffix == ".names" or file.name.lower() in _YOLO_NAME_FILES):
            continue
        with _translate_parse_errors(path, file):
            text = file.read_text("utf-8-sig")
            # BaseLoader keeps a name such as `no` or `01` as text.
            document = yaml.load(text, yaml.BaseLoader) if is_yaml else {"names": text.splitlines()}
            names = document.get("names") if isinstance(document, dict) else None
            if isinstance(names, list | dict):
                items = names.items() if isinstance(names, dict) else enumerate(names)
                names_by_directory[PurePosixPath(path).parent] = {
                    int(number): str.strip(name) for number, name in items if str.strip(name)
                }
    return names_by_directory


def _read_voc_splits(files: Mapping[str, Path]) -> dict[str, str]:
    """Return the split of each photo that `ImageSets/Main/` lists, by its stem."""
    splits: dict[str, str] = {}
    for split in SPLITS:
        for path, file in files.items():
            if path.lower().endswith(f"imagesets/main/{split}.txt"):
                with _translate_parse_errors(path, file):
                    stems = map(str.strip, file.read_text("utf-8-sig").splitlines())
                splits |= dict.fromkeys(stems, split)
    return splits


def _find_path_split(path: str, include_name: bool = False) -> str | None:
    names = path.split("/")[: None if include_name else -1]
    return next(filter(None, map(find_split_name, reversed(names))), None)
