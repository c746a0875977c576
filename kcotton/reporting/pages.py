"""Renders the report templates, and collects the charts and tables that they create."""

import importlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from PIL import Image

from kcotton.image.decoding import downscale_image, read_photo
from kcotton.image.overlay import encode_jpeg_data_url
from kcotton.recipe.paths import shorten_absolute_path
from kcotton.reporting import heatmap_advice, tables, text
from kcotton.utils.errors import KcottonError
from kcotton.utils.plurals import format_count
from kcotton.utils.terminal import (
    format_number,
    format_p_value,
    format_percent,
    format_percent_range,
    format_truncated_list,
)

if TYPE_CHECKING:
    from kcotton.reporting.plots import Chart

type Artifacts = dict[str, Chart | tables.Table]
"""Charts and tables, by the stem of their files."""
# Maximum side lengths, in pixels. A large JPEG is about 40 kB.
LARGE_SIDE, SMALL_SIDE = 640, 320


class _LazyPlots:
    """Defers the slow import of matplotlib until a template draws a chart."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("kcotton.reporting.plots"), name)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("kcotton.reporting"),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    extensions=["jinja2.ext.do"],
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_templates.filters |= {
    "pct": format_percent,
    "num": format_number,
    "counted": format_count,
    "pct_range": format_percent_range,
    "num_range": text.format_range,
    "describe_classes": text.describe_classes,
    "truncated_list": format_truncated_list,
    "p_value": format_p_value,
    "short_path": shorten_absolute_path,
}
_templates.globals |= {"plots": _LazyPlots(), "tables": tables, "heatmap_advice": heatmap_advice}


def render_template(template: str, **values: Any) -> tuple[str, Artifacts]:
    artifacts: Artifacts = {}
    photo_ids = (f"photo-{number}" for number in itertools.count(1))
    values |= {"artifacts": artifacts, "create_photo_id": lambda: next(photo_ids)}
    return _templates.get_template(template).render(values), artifacts


def read_thumbnail(file: Path, max_side: int) -> Image.Image:
    """Return the upright, downscaled photo, or a gray square if it is no longer readable."""
    try:
        image = read_photo(file, max_side // 2)
    except KcottonError:
        return Image.new("RGB", (max_side, max_side), "grey")
    return downscale_image(image, max_side)


def encode_thumbnail(file: Path, max_side: int = LARGE_SIDE) -> str:
    return encode_jpeg_data_url(read_thumbnail(file, max_side))
