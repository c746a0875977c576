"""kagglehub's real client, with every request redirected to a mock server on the loopback."""

import http.server
import threading

import pytest
import requests

from kcotton import KcottonError
from kcotton.datasets import kaggle

DATASET = kaggle.KaggleDataset("owner/leaves", None)


class MockKaggleHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.failure == "forbidden":
            self.send_error(403)
            return
        if self.server.failure == "stalled_body":
            self.send_response(200)
            self.send_header("Content-Length", "100")
            self.end_headers()
        self.server.finished.wait(20)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_kaggle(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockKaggleHandler)
    server.finished, send = threading.Event(), requests.adapters.HTTPAdapter.send

    def send_to_mock(adapter, request, **options):
        request.url = f"http://127.0.0.1:{server.server_port}/"
        return send(adapter, request, **options | {"proxies": {}})

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send_to_mock)
    monkeypatch.setattr(kaggle, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setenv("KAGGLEHUB_CACHE", str(tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.finished.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("failure", "cause"),
    [("stalled_headers", "timed out"), ("stalled_body", "timed out"), ("forbidden", "403")],
)
def test_failure_names_its_cause_and_uses_cached_version(
    mock_kaggle, tmp_path, capsys, failure, cause
):
    mock_kaggle.failure = failure
    with pytest.raises(KcottonError, match=cause):
        kaggle.download_dataset(DATASET, {})

    cached_directory = tmp_path / "datasets/owner/leaves/versions/3"
    cached_directory.mkdir(parents=True)
    (cached_directory.parents[1] / "3.complete").touch()
    assert kaggle.download_dataset(DATASET, {}) == (cached_directory, 3)
    message = capsys.readouterr().err
    assert cause in message
    assert "cannot be reached" not in message
