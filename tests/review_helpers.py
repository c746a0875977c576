"""Serves the labelling page from a process that can be killed, and operates it in a browser."""

import multiprocessing
import socket
from types import SimpleNamespace

import numpy as np
from PIL import Image

from kcotton.active_learning.label_table import LabelTable
from kcotton.active_learning.pool import Pool
from kcotton.active_learning.session import ReviewSession
from kcotton.datasets.dataset import Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.inference.gallery import Gallery
from kcotton.utils.files import compute_file_digest
from kcotton.web.hosting import Address, create_server
from kcotton.web.review import MAX_REQUEST_BYTES, build_review_app

CLASSES = ["blight", "fussarium_wilt", "healthy"]


def write_photos(directory, count):
    photos = []
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 8, 8, 3))):
        image = Image.fromarray(pixels.astype("uint8")).resize((64, 64))
        image.save(file := directory / f"{index}.png")
        photos.append(Photo(file.name, file, "", digest=compute_file_digest(file)[:32]))
    return photos


def create_session(photos, table_file):
    """Return a session whose pool has random embeddings, so that no model is loaded."""
    generator, rows = np.random.default_rng(0), np.arange(len(photos))
    probabilities = generator.dirichlet(np.ones(len(CLASSES)), len(photos))
    scores = SimpleNamespace(
        task=SimpleNamespace(schema=LabelSchema(), classes=CLASSES),
        predicted_texts=[CLASSES[index] for index in probabilities.argmax(axis=1)],
        probabilities=probabilities,
        grade_probabilities=None,
    )
    gallery = Gallery(CLASSES, generator.normal(size=(len(CLASSES), 4)), [])
    embeddings = generator.normal(size=(len(photos), 4))
    pool = Pool(photos, embeddings, scores, rows, rows, rows < 0, gallery)
    return ReviewSession(CLASSES, pool, [], LabelTable(table_file))


def _serve_session(photos, table_file, port, connection):
    app = build_review_app(create_session(photos, table_file))
    with socket.create_server(("127.0.0.1", port)) as listener:
        address = Address(*listener.getsockname())
        connection.send(address.port)
        create_server(app, address, MAX_REQUEST_BYTES, is_loopback=True).run([listener])


class ServerProcess:
    """A review server that restarts on the same port."""

    def __init__(self, photos, table_file):
        self._arguments, self.port = (photos, table_file), 0
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__])

    def start(self):
        receiver, sender = self._context.Pipe(duplex=False)
        with receiver:
            with sender:
                arguments = (*self._arguments, self.port, sender)
                self._process = self._context.Process(target=_serve_session, args=arguments)
                self._process.start()
            self.port = receiver.recv()

    def kill(self):
        self._process.kill()
        self._process.join()


def wait_until_ready(page):
    """Wait until the page has finished its action and accepts the next."""
    page.evaluate(
        """async () => {
          while (document.querySelector("[aria-busy=true]")) {
            await new Promise((resolve) => setTimeout(resolve, 10));
          }
        }"""
    )


def open_page(page, url):
    page.goto(url)
    wait_until_ready(page)


def click_button(page, selector):
    page.click(selector)
    wait_until_ready(page)


def press_key(page, key):
    page.keyboard.press(key)
    wait_until_ready(page)


def get_photo_id(page):
    return page.get_attribute("#viewer", "data-id")
