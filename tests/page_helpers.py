"""Serves the diagnosis page, and operates it in a browser."""

import contextlib
import socket
import threading
import zipfile

from helpers import read_rows

from kcotton.web.hosting import Address, create_server
from kcotton.web.server import MAX_REQUEST_BYTES


@contextlib.contextmanager
def serve_in_thread(app, is_loopback=True, **options):
    """Yield the server's URL. It listens on the loopback, whatever `is_loopback` claims."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = Address(*listener.getsockname(), **options)
        server = create_server(app, address, MAX_REQUEST_BYTES, is_loopback)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{address.port}"
        finally:
            server.should_exit = True
            thread.join()


def add_photos(page, *files, source="#files"):
    from playwright.sync_api import expect

    page.locator(source).set_input_files(files)
    expect(page.locator("#status")).not_to_contain_text("Looking")


def download_log(page, directory):
    with page.expect_download() as download:
        page.locator("#download").click()
    download.value.save_as(directory / "log.zip")
    with zipfile.ZipFile(directory / "log.zip") as archive:
        archive.extractall(directory / "log")
    return read_rows(directory / "log/log.csv")
