"""The app's HTTP API: one client's wait, then eight at once."""

import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import requests

import kcotton
from benchmarks.bench import KCOTTON, Bench, measure_seconds, print_row


def run(bench: Bench) -> None:
    for name in ("tiny", "concat"):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with subprocess.Popen(
            [*KCOTTON, "serve", bench.get_trained_run(name), f"--port={port}"]
        ) as server:
            try:
                _measure_server(bench, name, f"http://127.0.0.1:{port}", server)
            finally:
                server.terminate()


def _measure_server(bench: Bench, name: str, address: str, server: subprocess.Popen) -> None:
    model, files = bench.get_trained_run(name), bench.list_photos("cotton6", 9)
    bodies = [*(file.read_bytes() for file in files), b"not a photo"]

    def post_photo(body: bytes) -> dict:
        reply = requests.post(
            f"{address}/api/predict", {"method": "gradcam"}, files={"photos": body}
        )
        return reply.json()["photos"][0]

    def send_request(number: int) -> dict:
        return post_photo(bodies[number % 10])

    while server.poll() is None:
        try:
            send_request(0)
            break
        except requests.ConnectionError:
            time.sleep(0.5)
    print_row(
        f"app, {name}: upload to diagnosis and heatmap",
        measure_seconds(lambda: send_request(0), 9),
        "s",
    )
    large = bench.write_large_photo().read_bytes()
    print_row(
        f"app, {name}: the same for 12 megapixels",
        measure_seconds(lambda: post_photo(large), 9),
        "s",
    )
    expected = [prediction.label for prediction in kcotton.predict(model, files)] + [None]
    memory = psutil.Process(server.pid).memory_info
    # The first round also pays for the server's threads.
    for round_number in (1, 2):
        before = memory().rss
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(send_request, range(200)))
        correct_count = sum(reply["label"] == expected[n % 10] for n, reply in enumerate(replies))
        description = (
            f"app, {name}: 8 clients, round {round_number}, "
            f"{correct_count} of 200 right; memory grew"
        )
        print_row(description, (memory().rss - before) / 1e6, "MB")
