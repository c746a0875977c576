"""The labelling page in Chromium: the time from a key press to the next photo, with 2,000 photos.

The photos are real. Their embeddings are synthetic, so that no backbone runs.
"""

import multiprocessing
import shutil
import socket
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.bench import Bench, print_row
from kcotton.active_learning.label_table import LabelTable
from kcotton.active_learning.pool import Pool
from kcotton.active_learning.session import ReviewSession
from kcotton.datasets.dataset import Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.datasets.review_history import LabelRow
from kcotton.inference.gallery import Gallery
from kcotton.tasks.scores import Scores
from kcotton.utils.files import compute_file_digest
from kcotton.utils.process import configure_process
from kcotton.web.hosting import Address, create_server
from kcotton.web.review import MAX_REQUEST_BYTES, build_review_app

PHOTO_COUNT = 2000
TRAINING_PHOTO_COUNT = 1000
EMBEDDING_SIZE = 1024
DECISION_COUNT = 40
CLASSES = ["bacterial_blight", "curl_virus", "fussarium_wilt", "healthy"]
# The viewport's width and height, and the number of photos that are already labelled.
CASES = ((1280, 800, 0), (360, 640, 0), (360, 640, 1500))

# Resolves to the seconds from a key press until the frame with the next photo has been painted.
_MEASURE_DECISION = """async (key) => {
  const waitForFrame = () => new Promise(requestAnimationFrame);
  const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
  while (document.getElementById("screen").ariaBusy === "true") await sleep(10);
  await sleep(200);
  const viewer = document.getElementById("viewer");
  const [previousId, startTime] = [viewer.dataset.id, performance.now()];
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  do {
    await waitForFrame();
    const problem = document.querySelector(".problem:not(:empty)");
    if (problem) throw new Error(problem.textContent);
  } while (viewer.dataset.id === previousId);
  await sleep(0);
  return (performance.now() - startTime) / 1000;
}"""


def run(bench: Bench) -> None:
    photos = list_distinct_photos(bench.data)
    for width, height, labeled_count in CASES:
        with tempfile.TemporaryDirectory(dir=bench.work) as directory:
            table = LabelTable(Path(directory) / "labels.csv")
            table.write(
                [
                    LabelRow(str(photo.file), CLASSES[index % len(CLASSES)], "", "", photo.digest)
                    for index, photo in enumerate(photos[:labeled_count])
                ]
            )
            latencies = _measure_latencies(photos, table.file, width, height)
        description = f"{len(photos)} photos, {labeled_count} labelled, {width} px"
        print_row(f"review, {description}: the next photo, median", np.median(latencies), "s")
        print_row("  95th percentile", np.percentile(latencies, 95), "s")
        print_row("  the longest", max(latencies), "s")


def list_distinct_photos(data: Path) -> list[Photo]:
    photos: dict[str, Photo] = {}
    for name in ("cotton4", "cotton-lab", "cotton6", "beans"):
        for file in sorted((data / name).rglob("*.jpg")):
            digest = compute_file_digest(file)[:32]
            photos[digest] = Photo(str(file.relative_to(data)), file, "", digest=digest)
            if len(photos) == PHOTO_COUNT:
                return list(photos.values())
    raise SystemExit(f"{data} must have {PHOTO_COUNT} distinct photos. Found {len(photos)}.")


def create_pool(photos: list[Photo]) -> Pool:
    """Return a pool whose embeddings are one Gaussian cluster for each class."""
    generator, rows = np.random.default_rng(0), np.arange(len(photos))
    targets = np.arange(len(photos) + TRAINING_PHOTO_COUNT) % len(CLASSES)
    centroids = 0.2 * generator.normal(size=(len(CLASSES), EMBEDDING_SIZE))
    noise = generator.normal(size=(len(targets), EMBEDDING_SIZE))
    embeddings = (centroids[targets] + noise).astype("float32")
    probabilities = generator.dirichlet(np.ones(len(CLASSES)), len(photos))
    scores = SimpleNamespace(
        task=SimpleNamespace(schema=LabelSchema(), classes=CLASSES),
        predicted_texts=[CLASSES[index] for index in probabilities.argmax(axis=1)],
        probabilities=probabilities,
        grade_probabilities=None,
    )
    training_labels = [CLASSES[index] for index in targets[len(photos) :]]
    gallery = Gallery(training_labels, embeddings[len(photos) :], [])
    return Pool(photos, embeddings[rows], cast(Scores, scores), rows, rows, rows < 0, gallery)


def _serve_session(photos: list[Photo], table_file: Path, connection: Connection) -> None:
    configure_process()
    app = build_review_app(ReviewSession(CLASSES, create_pool(photos), [], LabelTable(table_file)))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = Address(*listener.getsockname())
        connection.send(address.port)
        create_server(app, address, MAX_REQUEST_BYTES, is_loopback=True).run([listener])


def _measure_latencies(
    photos: list[Photo], table_file: Path, width: int, height: int
) -> list[float]:
    """Return the seconds for each of `DECISION_COUNT` decisions, made about 0.5 s apart."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    server = multiprocessing.get_context("spawn").Process(
        target=_serve_session, args=(photos, table_file, sender)
    )
    server.start()
    sender.close()
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": width, "height": height})
            page.goto(f"http://127.0.0.1:{receiver.recv()}")
            keys = [str(1 + index % len(CLASSES)) for index in range(DECISION_COUNT)]
            return [page.evaluate(_MEASURE_DECISION, key) for key in keys]
    finally:
        server.terminate()
        server.join()
