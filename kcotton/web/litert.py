"""Fetches LiteRT.js, which runs a TFLite file in a browser, and keeps it in the cache."""

import base64
import hashlib
import os
import shutil
import subprocess
import sysconfig
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import write_atomically
from kcotton.utils.progress import log_info

VERSION = "2.5.3"
# Each package's SHA-512, as npm publishes it.
_PACKAGES = {
    "core": "PlGmbMOq9WitX7FO0jhbdJw9GthatsyuCQXjTt/wJZo0FLaw48q4tz8IwqgqCIkviYGr9OFDL1kCnN4nzWoy"
    "JQ==",
    "wasm-utils": "4fJiw6tBQnIs+0jH/OQ16nYOiSl8/+zZnn5h2ul8aTKHi05sVqZW580Tmk78pC2kT39A9OYBVdFawte"
    "Z/sI1kQ==",
}
# The build that the most browsers can run.
_BUILD = "wasm/litert_wasm_compat_internal"
_MODULE, _LOADER, _WASM = "dist/index.js", f"{_BUILD}.js", f"{_BUILD}.wasm"
_TIMEOUT_SECONDS = 600


class Runtime(NamedTuple):
    modules: dict[str, bytes]
    """By the names that they are imported under."""
    loader: bytes
    wasm: bytes


def fetch_runtime(cache: Path) -> Runtime:
    directory = cache / "kcotton-runtime"
    members = {name: _read_members(_fetch_archive(name, directory)) for name in _PACKAGES}
    return Runtime(
        {f"@litertjs/{name}": files[_MODULE] for name, files in members.items()},
        loader=members["core"][_LOADER],
        wasm=members["core"][_WASM],
    )


def _fetch_archive(name: str, directory: Path) -> Path:
    file = directory / f"litertjs-{name}-{VERSION}.tgz"
    if file.is_file() and _compute_sha512(file) == _PACKAGES[name]:
        return file
    package = f"@litertjs/{name}@{VERSION}"
    log_info(f"Fetching {package}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        _run_npm_pack(package, temporary_directory)
        downloaded_file = Path(temporary_directory, file.name)
        if not downloaded_file.is_file() or _compute_sha512(downloaded_file) != _PACKAGES[name]:
            raise KcottonError(f"The SHA-512 of {package} differs from the published one.")
        with write_atomically(file) as temporary_file:
            shutil.copyfile(downloaded_file, temporary_file)
    return file


def _run_npm_pack(package: str, directory: str) -> None:
    # The `app` extra installs npm in the scripts directory, which may not be on PATH.
    path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    advice = f"To skip the web page, use {format_setting('export.formats', 'tflite')}."
    npm = shutil.which("npm", path=path)
    if not npm:
        raise KcottonError(
            "The web export needs npm, to fetch LiteRT.js once. In kcotton's directory, run: "
            f'pip install ".[app]". {advice}'
        )
    try:
        subprocess.run(
            [npm, "pack", "--ignore-scripts", package],
            cwd=directory,
            env=os.environ | {"PATH": path},
            capture_output=True,
            check=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.SubprocessError as error:
        stderr = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        raise KcottonError(
            f"npm could not fetch {package}. Check the connection. {advice}\n{stderr[:300]}"
        ) from None


def _compute_sha512(file: Path) -> str:
    return base64.b64encode(hashlib.sha512(file.read_bytes()).digest()).decode()


def _read_members(archive: Path) -> dict[str, bytes]:
    """Return the runtime files in `archive` by name.

    The archive is read in one pass, since seeking would decompress it again.
    """
    members = {}
    with tarfile.open(archive, "r|gz") as package:
        for member in package:
            name = member.name.removeprefix("package/")
            if name in (_MODULE, _LOADER, _WASM) and (stream := package.extractfile(member)):
                members[name] = stream.read()
    return members
