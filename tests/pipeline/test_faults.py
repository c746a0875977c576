"""Fault injection: each fault must produce a clear error, and lose no finished work."""

import http.server
import json
import os
import struct
import subprocess
import sys
import threading
import time
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import (
    KCOTTON,
    TINY,
    create_files,
    format_set_options,
    read_rows,
    run_command,
    run_in_subprocess,
)

import kcotton
from kcotton.recipe.catalog import STAGES

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")


def run_with_resource_limit(kind, value, *arguments):
    """Return the standard error of a command that fails under a resource limit."""
    import resource

    result = subprocess.run(
        [*KCOTTON, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"},
        preexec_fn=lambda: resource.setrlimit(getattr(resource, kind), (value, value)),
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    return result.stderr


def assert_same_predictions(run_directory, reference):
    actual, expected = (
        np.array([list(row.values()) for row in read_rows(run / "predictions.csv")])
        for run in (run_directory, reference)
    )
    assert np.array_equal(actual[:, :4], expected[:, :4])
    # Threads add in any order, which moves the last digit.
    np.testing.assert_allclose(
        actual[:, 4:].astype(float), expected[:, 4:].astype(float), atol=1e-4
    )


def get_run_arguments(sample, out):
    return [
        "run",
        "concat",
        f"--data={sample}",
        f"--out={out}",
        "--until=evaluate",
        *format_set_options(TINY),
    ]


@pytest.mark.parametrize(
    ("until", "kill_points"),
    [
        pytest.param("evaluate", [".work/*/fold0.npz"], id="between-folds"),
        pytest.param(
            "export",
            ["recipe.yaml", ".work/*/fold0.npz", "model.keras", ".partial-*/001-*", "explain"],
            id="every-stage",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_killed_run_resumes_to_same_predictions(until, kill_points, sample, trained, tmp_path):
    """The process is killed as soon as a file matches each pattern of `kill_points` in turn."""
    out = tmp_path / "run"
    settings = TINY | {"explain.methods": ["gradcam"], "export.formats": ["tflite"]}
    arguments = ["run", "concat", f"--data={sample}", f"--out={out}", f"--until={until}"]
    arguments += format_set_options(settings)
    for pattern in kill_points:
        with subprocess.Popen([*KCOTTON, *arguments], stderr=subprocess.DEVNULL) as process:
            while not any(out.glob(pattern)):
                assert process.poll() is None
                time.sleep(0.02)
            process.kill()
    result = run_in_subprocess(*arguments, "--json")
    assert set(json.loads(result.stdout)["seconds"]) == set(STAGES[: STAGES.index(until) + 1])
    assert_same_predictions(out, trained)
    assert not list(out.glob(".partial-*"))
    # Nothing but kcotton's own lines reaches the terminal.
    assert all(
        line.startswith(("Found", "Masks", "audit", "train", "evaluate", "explain", "export", "  "))
        for line in result.stderr.splitlines()
    )


@linux_only
def test_full_disk_keeps_finished_folds(sample, trained, tmp_path):
    out = tmp_path / "run"
    assert f"Cannot write {out / 'model.keras'}" in run_with_resource_limit(
        "RLIMIT_FSIZE", 5 * 10**5, *get_run_arguments(sample, out)
    )
    assert len(list(out.glob(".work/*/fold?.npz"))) == 3
    assert not list(out.glob(".partial-*"))
    kcotton.run("concat", sample, out, settings=TINY, until="evaluate")
    assert_same_predictions(out, trained)


@pytest.mark.slow
def test_concurrent_runs_share_cache_and_do_not_modify_data(sample, trained, cache, tmp_path):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in (sample, *sample.rglob("*"))}

    before = get_modification_times()
    with ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(
                lambda name: run_in_subprocess(*get_run_arguments(sample, tmp_path / name)), "ab"
            )
        )
    assert not any("Warning" in result.stderr for result in results)
    for name in "ab":
        assert_same_predictions(tmp_path / name, trained)
    assert get_modification_times() == before


class TruncatingHubHandler(http.server.BaseHTTPRequestHandler):
    """A model hub whose connection drops part of the way through each file."""

    def do_HEAD(self):
        self.send_headers(10_000)

    def do_GET(self):
        if "/resolve/" in self.path:
            self.send_headers(10_000)
            self.wfile.write(bytes(100) * ("Range" not in self.headers))
            return
        file = {"type": "file", "path": "model.safetensors", "size": 10_000, "oid": "b" * 40}
        model = {"id": "m", "sha": "a" * 40, "siblings": [{"rfilename": file["path"]}]}
        body = json.dumps([file] if "/tree/" in self.path else model).encode()
        self.send_headers(len(body))
        self.wfile.write(body)

    def send_headers(self, size):
        self.server.paths.append((self.command, self.path))
        self.send_response(200)
        for name, value in (("Content-Length", size), ("ETag", "e"), ("X-Repo-Commit", "a" * 40)):
            self.send_header(name, str(value))
        self.end_headers()


@pytest.mark.slow
def test_truncated_download_is_not_cached(sample, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), TruncatingHubHandler) as hub:
        hub.paths = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        result = run_command(
            *get_run_arguments(sample, tmp_path / "run"),
            "--set=model.backbones=resnet18",
            check=False,
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}",
            HF_HUB_CACHE=tmp_path / "hub",
            HF_HUB_DISABLE_IMPLICIT_TOKEN=1,
        )
        hub.shutdown()
    assert any(verb == "GET" and "/resolve/" in path for verb, path in hub.paths)
    assert "Could not load the pretrained weights of resnet18" in result.stderr
    assert not list(tmp_path.glob("hub/**/model.safetensors"))
    assert (tmp_path / "run/split.csv").is_file()


@linux_only
def test_oversized_inputs_are_rejected_within_memory_limit(tmp_path):
    def encode_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", 40_000, 40_000, 8, 2, 0, 0, 0)
    oversized_png = (
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(header)
        + encode_chunk(b"IDAT" + zlib.compress(bytes(10**6)))
    )
    for file in create_files(
        tmp_path / "data", *(f"{c}/{n}.png" for c in "ab" for n in "123")
    ).glob("*/*"):
        file.write_bytes(oversized_png)
    with zipfile.ZipFile(tmp_path / "vast.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("leaf/a.png", bytes(11 * 10**7))
    (tmp_path / "deep.yaml").write_text("model: " + "[" * 40_000)
    for verb, name, message in (
        ("audit", "data", "over 120 megapixels"),
        ("audit", "vast.zip", "would unpack to"),
        ("run", "deep.yaml", "nests deeper"),
    ):
        assert message in run_with_resource_limit("RLIMIT_AS", 15 * 10**8, verb, tmp_path / name)
