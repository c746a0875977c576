"""Packs the page, the runtime and a TFLite file into a directory whose `index.html` works alone."""

import base64
import gzip
import importlib.metadata
import json
import re
from pathlib import Path

from PIL import Image, ImageDraw

from kcotton.inference.predictor import LitePredictor
from kcotton.utils.files import compute_file_digest, compute_fingerprint, write_text
from kcotton.utils.parallel import map_in_threads
from kcotton.web import litert
from kcotton.web.page import STATIC, Bundle, render_page
from kcotton.web.wording import Wording

# Decompression keeps several copies of the model in memory, which is limited on low-end phones.
MAX_MODEL_MB = 50
# Short text nodes let the browser render while it parses, and limit the decoder's memory.
_CHUNK_BYTES = 2**20
_IMPORT_SPECIFIER = re.compile(r'(?:(?<=from ")|(?<=import\("))(?:\./|@litertjs/)[\w.-]+')
_GREEN = "#14632f"


def write_bundle(
    output_directory: Path,
    model: Path,
    runtime: litert.Runtime,
    wording: Wording,
    synthetic: bool,
) -> None:
    predictor = LitePredictor(model)
    files = {"model": model.read_bytes(), "loader": runtime.loader, "wasm": runtime.wasm}
    bundle = Bundle(
        styles=_read_static_file("style.css") + _read_static_file("diagnosis.css"),
        script_url=_encode_module("./diagnosis.js", runtime),
        worker_source=_inline_imports(_read_static_file("worker.js"), runtime),
        files=dict(zip(files, map_in_threads(_compress_to_base64, files.values()), strict=True)),
        outputs=predictor.metadata.outputs,
        license_text=_read_license(),
        model_digest=compute_file_digest(model)[:16],
    )
    page = render_page(wording, predictor, synthetic, bundle=bundle)
    write_text(output_directory / "index.html", page)
    write_text(output_directory / "LICENSE-LiteRT.txt", bundle.license_text)
    wording.save(output_directory / "wording.csv")
    _write_pwa_files(output_directory, wording, version=compute_fingerprint(page))


def _write_pwa_files(output_directory: Path, wording: Wording, version: str) -> None:
    """Write the icons, manifest and service worker, which make the page installable offline."""
    icons = []
    for size in (192, 512):
        _draw_icon(size).save(output_directory / f"icon-{size}.png")
        icons.append({"src": f"icon-{size}.png", "sizes": f"{size}x{size}", "type": "image/png"})
    manifest = {
        "name": wording.text["title"],
        "start_url": "./index.html",
        "display": "standalone",
        "theme_color": _GREEN,
        "background_color": "#ffffff",
        "icons": icons,
    }
    write_text(output_directory / "manifest.json", json.dumps(manifest, indent=1))
    # A browser fetches the new page when this file's bytes change.
    write_text(
        output_directory / "service-worker.js",
        f"// Version {version}\n{_read_static_file('service-worker.js')}",
    )


def _draw_icon(size: int) -> Image.Image:
    """Return the app icon, a white leaf on green, as a square of `size` pixels."""
    icon = Image.new("RGB", (1024, 1024), _GREEN)
    draw = ImageDraw.Draw(icon)
    draw.rounded_rectangle((250, 250, 774, 774), 260, "white", corners=(True, False, True, False))
    draw.line((250, 774, 640, 384), _GREEN, 28)
    return icon.resize((size, size), Image.Resampling.LANCZOS)


def _read_license() -> str:
    # LiteRT.js's packages name their licence without its text, and kcotton's is the same one.
    license_text = importlib.metadata.distribution("kcotton").read_text("licenses/LICENSE")
    return f"LiteRT.js {litert.VERSION} is by Google LLC, under this licence.\n\n{license_text}"


def _read_static_file(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def _inline_imports(source: str, runtime: litert.Runtime) -> str:
    """Replace each import specifier in `source` with a data URL, since workers lack import maps."""
    return _IMPORT_SPECIFIER.sub(lambda match: _encode_module(match[0], runtime), source)


def _encode_module(specifier: str, runtime: litert.Runtime) -> str:
    """Return the data URL of a module. Equal URLs resolve to one instance of it."""
    is_runtime = specifier in runtime.modules
    source = runtime.modules[specifier].decode() if is_runtime else _read_static_file(specifier)
    script = f"{_inline_imports(source, runtime)}\n//# sourceURL={specifier}"
    return f"data:text/javascript;base64,{_encode_base64(script.encode())}"


def _compress_to_base64(data: bytes) -> list[str]:
    compressed = gzip.compress(data, 6, mtime=0)
    return [
        _encode_base64(compressed[start : start + _CHUNK_BYTES])
        for start in range(0, len(compressed), _CHUNK_BYTES)
    ]


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
