"""Masks that annotation tools save as shapes: LabelMe, COCO and YOLO."""

import base64
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from kcotton.image.decoding import MAX_PIXELS, decode_image
from kcotton.utils.files import read_json

type Size = tuple[int, int]
"""Width and height."""
# LabelMe's own conversion to masks draws lines and points at these sizes.
_LINE_WIDTH, _POINT_RADIUS = 10, 5
_UNNAMED = "unnamed"


@dataclass(frozen=True)
class Shape:
    label: str
    draw: Callable[[Size], Image.Image]
    """Rasterizes the shape as a 1-bit image of the given size."""
    is_box: bool = False
    number: int | None = None
    """Its class number in a YOLO file."""


@dataclass(frozen=True)
class Drawing:
    """The shapes on one photo."""

    shapes: list[Shape]
    size: Size | None
    """The size of the annotated photo, which YOLO does not record."""


def read_labelme(file: Path) -> Drawing:
    document = read_json(file)
    size = (document["imageWidth"], document["imageHeight"])
    shapes = [
        Shape(
            str(shape.get("label") or _UNNAMED),
            partial(_draw_labelme_shape, shape, size),
            is_box=shape.get("shape_type") == "rectangle",
        )
        for shape in document["shapes"]
    ]
    return Drawing(shapes, size)


def _draw_labelme_shape(shape: dict[str, Any], annotated_size: Size, size: Size) -> Image.Image:
    scale = size[0] / annotated_size[0]
    points = np.array(shape["points"], float) * scale
    kind = shape.get("shape_type") or "polygon"
    mask = Image.new("1", size)
    draw = ImageDraw.Draw(mask)
    if kind in ("polygon", "oriented_rectangle"):
        draw.polygon(points.ravel().tolist(), 1)
    elif kind == "rectangle":
        draw.rectangle([*points.min(axis=0), *points.max(axis=0)], 1)
    elif kind == "circle":
        draw.circle(points[0].tolist(), float(np.linalg.norm(points[1] - points[0])), 1)
    elif kind in ("line", "linestrip"):
        draw.line(points.ravel().tolist(), 1, max(1, round(_LINE_WIDTH * scale)))
    elif kind in ("point", "points"):
        for point in points:
            draw.circle(point.tolist(), _POINT_RADIUS * scale, 1)
    elif kind == "mask":
        # A bitmap that fills the box between two corners.
        patch = Image.fromarray(
            np.asarray(decode_image(base64.b64decode(shape["mask"])).convert("L")) > 0
        )
        scaled = patch.resize(
            (max(1, round(patch.width * scale)), max(1, round(patch.height * scale)))
        )
        left, top = points.min(axis=0).astype(int).tolist()
        mask.paste(scaled, (left, top))
    else:
        raise ValueError(f"unsupported LabelMe shape_type {kind!r}")
    return mask


def read_coco(document: dict[str, Any]) -> dict[str, Drawing]:
    """Return the drawing of each photo in a COCO document, by its `file_name`."""
    names = {category["id"]: category["name"] for category in document.get("categories", ())}
    annotations = defaultdict(list)
    for annotation in document["annotations"]:
        annotations[annotation["image_id"]].append(annotation)
    drawings = {}
    for image in document["images"]:
        size = (image["width"], image["height"])
        shapes = [
            Shape(
                str(
                    names.get(
                        annotation.get("category_id"), annotation.get("category_id", _UNNAMED)
                    )
                ),
                partial(_draw_coco_shape, annotation, size),
                is_box=not annotation.get("segmentation"),
            )
            for annotation in annotations[image["id"]]
        ]
        drawings[image["file_name"].replace("\\", "/")] = Drawing(shapes, size)
    return drawings


def _draw_coco_shape(annotation: dict[str, Any], annotated_size: Size, size: Size) -> Image.Image:
    segmentation = annotation.get("segmentation")
    if isinstance(segmentation, dict):
        return _decode_run_length_mask(segmentation).resize(size)
    if not segmentation:
        left, top, width, height = annotation["bbox"]
        segmentation = [_get_box_corners(left, top, left + width, top + height)]
    elif not isinstance(segmentation[0], list) or all(len(vertex) == 2 for vertex in segmentation):
        # One polygon, as a flat list or a list of vertices, where COCO specifies a list of them.
        segmentation = [segmentation]
    return _draw_polygons(
        [np.reshape(polygon, (-1, 2)) / annotated_size for polygon in segmentation], size
    )


def _decode_run_length_mask(encoded: dict[str, Any]) -> Image.Image:
    from pycocotools import mask

    height, width = encoded["size"]
    if height * width > MAX_PIXELS:
        raise ValueError(f"its size, {width}x{height}, is over {MAX_PIXELS // 10**6} megapixels")
    if isinstance(encoded["counts"], list):
        encoded = mask.frPyObjects(encoded, height, width)
    return Image.fromarray(np.ascontiguousarray(mask.decode(encoded) > 0))


def read_yolo(file: Path, names: Mapping[int, str]) -> Drawing:
    """Parse a YOLO label `file`, with class `names` by number.

    Each line is a class number followed by a polygon or box in normalized coordinates.
    """
    shapes = []
    for line in filter(str.strip, file.read_text("utf-8-sig").splitlines()):
        number, *values = map(float, line.split())
        # Drop a prediction's trailing confidence value.
        values = values[: len(values) // 2 * 2]
        if is_box := len(values) == 4:
            x, y, width, height = values
            values = _get_box_corners(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        points = np.reshape(values, (-1, 2))
        if points.max(initial=0) > 1.5:
            raise ValueError(f"YOLO's coordinates must run from 0 to 1, got {points.max():g}")
        name = names.get(int(number), str(int(number)))
        shapes.append(Shape(name, partial(_draw_polygons, [points]), is_box, int(number)))
    return Drawing(shapes, None)


def _get_box_corners(left: float, top: float, right: float, bottom: float) -> list[float]:
    return [left, top, right, top, right, bottom, left, bottom]


def _draw_polygons(polygons: list[np.ndarray], size: Size) -> Image.Image:
    """Rasterize polygons whose coordinates run from 0 to 1, measured from a pixel's corner."""
    # Pillow fills every pixel that an edge touches, so supersample to limit the dilation.
    supersampled_size = np.array(size) * 2
    mask = Image.new("L", tuple(supersampled_size.tolist()))
    for points in polygons:
        ImageDraw.Draw(mask).polygon((points * supersampled_size).ravel().tolist(), 255)
    return Image.fromarray(np.asarray(mask.reduce(2)) > 128)
