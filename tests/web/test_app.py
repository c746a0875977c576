import base64
import io
import json
import mimetypes
import re
import signal
import socket
import subprocess
import sys
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from helpers import KCOTTON, get_probabilities
from page_helpers import serve_in_thread
from PIL import Image

import kcotton
from kcotton.utils import native_logs
from kcotton.web import guard
from kcotton.web.server import build_app
from kcotton.web.service import InferenceService

PASSWORD = ("anyone", "sésame".encode())
PARTIAL_UPLOAD = (
    b"POST /api/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n"
    b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n"
)


@pytest.fixture(scope="module")
def address(exported):
    with serve_in_thread(build_app(exported, None), password="sésame") as address:
        yield address


@pytest.fixture
def lite_app(exported):
    return build_app(exported / "export/model.tflite", None)


def post_photos(address, *photos, **fields):
    files = [("photos", ("leaf", data)) for data in photos]
    return requests.post(f"{address}/api/predict", fields, files=files, auth=PASSWORD, timeout=60)


def test_concurrent_clients_get_matching_predictions_or_errors(address, exported, sample):
    files = sorted(sample.glob("images/*/0[01].png"))
    expected = get_probabilities(kcotton.predict(exported, files))
    bodies = [file.read_bytes() for file in files] + [b"not a photo"]
    with ThreadPoolExecutor(8) as pool:
        replies = list(
            pool.map(
                lambda n: post_photos(address, bodies[n % 9], method="gradcam").json()["photos"][0],
                range(45),
            )
        )
    for number, reply in enumerate(replies):
        if number % 9 == 8:
            assert reply["reason"] == "cannot be read: not a photo in a known format"
        else:
            np.testing.assert_allclose(
                list(reply["probabilities"].values()), expected[number % 9], atol=1e-3
            )


def test_heic_orientation_is_applied(address, sample):
    exif = Image.Exif()
    exif[274] = 6
    Image.open(sample / "images/synthetic_healthy/00.png").resize((300, 200)).save(
        heic := io.BytesIO(), "HEIF", exif=exif.tobytes()
    )
    picture = post_photos(address, heic.getvalue(), method="detail").json()["photos"][0]["heatmap"]
    assert Image.open(io.BytesIO(base64.b64decode(picture.partition(",")[2]))).size == (200, 300)


def test_guard_rejects_invalid_requests(address):
    assert requests.get(address, auth=("a", "wrong")).status_code == 401
    assert requests.post(f"{address}/api/predict").status_code == 401
    assert requests.get(f"{address}/static/%2e%2e/page.py", auth=PASSWORD).status_code == 404
    assert (
        requests.get(address, auth=PASSWORD, headers={"Host": "other.invalid"}).status_code == 400
    )
    assert post_photos(address, bytes(41 * 10**6)).status_code == 413
    assert "between 1 and 8" in post_photos(address, *[b"x"] * 9).text
    assert "Too many files" in post_photos(address, *[b"x"] * 50).text
    assert "Did you mean 'gradcam'" in post_photos(address, b"x", method="gradcom").text


def test_tflite_file_is_served_without_heatmaps(exported):
    service = InferenceService(exported / "export/model.tflite")
    photo = io.BytesIO((exported / "export/test_photo.png").read_bytes())
    finding = service.predict_photos([("a", photo)], "none")[0]
    example = json.loads((exported / "export/checks.json").read_text("utf-8"))["files"][
        "model.tflite"
    ]["example"]
    assert service.methods == ["none"]
    assert np.argmax(list(finding.prediction.probabilities.values())) == np.argmax(example[:-1])


def test_page_keeps_each_photo_with_its_prediction(address, sample, phone):
    expect = pytest.importorskip("playwright.sync_api").expect
    blight, healthy = (
        sample / f"images/synthetic_{name}/00.png" for name in ("bacterial_blight", "healthy")
    )
    requested = []
    phone.on("request", lambda request: requested.append(request.url))
    login = base64.b64encode(b"me:" + PASSWORD[1]).decode()
    phone.set_extra_http_headers({"Authorization": f"Basic {login}"})
    phone.goto(address)
    expect(phone.locator("#status")).to_contain_text("Ready")
    phone.locator("#files").set_input_files([healthy, blight])
    expect(phone.locator("article")).to_have_count(2)
    expect(phone.locator("#verdict h2")).to_have_text("Synthetic bacterial blight")
    assert phone.locator("article").first.locator(".similar img").count() == 4

    phone.route("**/api/predict", lambda route: route.abort(), times=2)
    phone.locator("#method").select_option("detail")
    expect(phone.locator("#problem")).to_contain_text("Leaf 2 got no answer")
    assert phone.locator(".scale").count() == 1

    held = []
    phone.route("**/api/predict", lambda route: held.append(route), times=1)
    with phone.expect_request("**/api/predict"):
        phone.locator("#files").set_input_files(blight)
    phone.get_by_text("Next plant").click()
    phone.locator("#files").set_input_files(healthy)
    held[0].continue_()
    expect(phone.locator("#count")).to_contain_text("2")
    expect(phone.locator("article")).to_have_count(1)
    phone.locator("#plants button").last.click()
    assert phone.locator("article").count() == 3
    assert phone.evaluate("document.documentElement.scrollWidth") <= 390
    assert all(url.startswith((address, "blob:", "data:")) for url in requested)


def test_hung_request_times_out_and_pending_photos_survive_reload(lite_app, sample, phone):
    expect = pytest.importorskip("playwright.sync_api").expect
    phone.clock.install()
    with serve_in_thread(lite_app) as url:
        phone.goto(url)
        phone.route("**/api/predict", lambda route: None, times=1)
        with phone.expect_request("**/api/predict"):
            phone.locator("#files").set_input_files(sorted(sample.glob("images/*/00.png"))[:2])
        expect(phone.locator("#pending .row")).to_have_count(2)
        phone.clock.fast_forward(40_000)
        expect(phone.locator("#pending")).to_contain_text("00.png got no answer")
        expect(phone.locator("article")).to_have_count(1)
        expect(phone.locator("#retry")).to_be_in_viewport()
        with phone.expect_download() as download:
            phone.locator("#download").click()
        assert len(zipfile.ZipFile(download.value.path()).namelist()) == 3
        phone.reload()
        expect(phone.locator("article")).to_have_count(2)
        expect(phone.locator("#pending .row")).to_have_count(0)


def test_allowed_host_is_accepted(lite_app):
    with serve_in_thread(lite_app, password="sésame", allowed_hosts=["leaves.invalid"]) as url:
        page = requests.get(url, auth=PASSWORD, headers={"Host": "leaves.invalid"})
        assert page.status_code == 200
        # Only relative addresses work under a proxy's own scheme and path.
        assert not re.search('(src|href)="(/|http)', page.text)
        refused = requests.get(url, auth=PASSWORD, headers={"Host": "other.invalid"})
        assert refused.status_code == 400


@pytest.mark.parametrize("options", [{"is_loopback": False}, {"allowed_hosts": ["leaves.invalid"]}])
def test_reachable_server_generates_password(lite_app, capsys, options):
    with serve_in_thread(lite_app, **options) as url:
        (password,) = re.findall(r"Password: (\w{12}) ", capsys.readouterr().err)
        assert requests.get(url).status_code == 401
        assert requests.get(url, auth=("anyone", password)).status_code == 200


def test_media_types_ignore_windows_registry(exported):
    mimetypes.add_type("text/plain", ".js")
    mimetypes.add_type("text/plain", ".css")
    with serve_in_thread(build_app(exported / "export/model.tflite", None)) as url:
        for name, expected in (("review.js", "text/javascript"), ("style.css", "text/css")):
            assert requests.get(f"{url}/static/{name}").headers["Content-Type"].startswith(expected)


def test_stalled_upload_times_out_and_frees_its_slot(lite_app, monkeypatch):
    monkeypatch.setattr(guard, "MAX_CONCURRENT_UPLOADS", 1)
    monkeypatch.setattr(guard, "UPLOAD_IDLE_TIMEOUT_SECONDS", 0.5)
    with serve_in_thread(lite_app) as url:
        port = int(url.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port), timeout=20) as client:
            client.sendall(PARTIAL_UPLOAD)
            assert post_photos(url, b"x").status_code == 200
            assert client.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
def test_signal_stops_server_during_upload(exported, signal_name):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(
        [*KCOTTON, "serve", exported / "export/model.tflite", f"--port={port}"],
        stderr=subprocess.PIPE,
        encoding="utf-8",
    ) as server:
        try:
            assert any(line.startswith("Serving on") for line in server.stderr)
            with socket.create_connection(("127.0.0.1", port)) as client:
                client.sendall(PARTIAL_UPLOAD)
                assert requests.get(f"http://127.0.0.1:{port}", timeout=60).status_code == 200
                server.send_signal(getattr(signal, signal_name))
                server.wait(timeout=20)
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()


def test_concurrent_uploads_are_not_held_in_memory(lite_app, tmp_path):
    part = b'--b\r\nContent-Disposition: form-data; name="photos"; filename="a"\r\n\r\n'
    body = tmp_path / "body"
    body.write_bytes((part + bytes(4 * 10**6) + b"\r\n") * 8 + b"--b--\r\n")

    def upload_photos(url):
        headers = {"Content-Type": "multipart/form-data; boundary=b"}
        with body.open("rb") as stream:
            return requests.post(f"{url}/api/predict", stream, headers=headers).json()["photos"]

    with serve_in_thread(lite_app) as url, ThreadPoolExecutor(4) as pool:
        tracemalloc.start()
        try:
            replies = list(pool.map(upload_photos, [url] * 4))
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert [len(reply) for reply in replies] == [8] * 4
    assert peak_bytes < body.stat().st_size


def test_scorecam_compiles_after_logging_is_reconfigured(address, exported):
    # absl's handler closes its stream when a library calls logging.config.dictConfig.
    native_logs._get_stderr_duplicate().close()
    reply = post_photos(
        address, (exported / "export/test_photo.png").read_bytes(), method="scorecam"
    )
    assert reply.json()["photos"][0]["heatmap"].startswith("data:image/jpeg")


@pytest.mark.parametrize("size", [(1, 20000), (20000, 1), (1, 1)])
def test_extreme_aspect_ratio_is_accepted(address, size):
    Image.new("RGB", size, "green").save(png := io.BytesIO(), "PNG")
    reply = post_photos(address, png.getvalue(), method="gradcam", pictures="true")
    assert reply.status_code == 200
    assert sum(reply.json()["photos"][0]["probabilities"].values()) == pytest.approx(1, abs=1e-3)
