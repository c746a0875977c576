"""The offline page in Chromium at a phone's width, from a file, with no network.

For any run that has a web export: python -m benchmarks.web DATA RUN
"""

import csv
import io
import shutil
import sys
import zipfile
from itertools import batched
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright

import kcotton
from benchmarks.bench import Bench, print_row
from kcotton.datasets.discovery import find_photos

# Records when the status line last became idle, when a photo was chosen, and the longest task.
_INSTRUMENTATION = """
window.longestTask = 0;
new PerformanceObserver((list) => {
    longestTask = Math.max(longestTask, ...list.getEntries().map((entry) => entry.duration));
}).observe({ type: "longtask" });
addEventListener("change", () => { window.startTime = performance.now(); }, true);
addEventListener("DOMContentLoaded", () => {
    const status = document.getElementById("status");
    new MutationObserver(() => {
        window.idleTime = status.textContent.includes("…") ? undefined : performance.now();
    }).observe(status, { childList: true });
});
"""
_START_COUNT = 3


def run(bench: Bench) -> None:
    measure_page(bench, bench.get_trained_run("field"))


def measure_page(bench: Bench, run_directory: Path, photos_per_set: int = 100) -> None:
    page_file = run_directory / "export/web/index.html"
    large = find_photos([bench.data / "phone-originals"])
    small = [
        file for name in ("cotton4", "cotton6") for file in bench.list_photos(name, photos_per_set)
    ]
    print_row("the file", page_file.stat().st_size / 1e6, "MB")
    with sync_playwright() as playwright:
        start_times, urls = [], []
        for start_index in range(_START_COUNT):
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 390, "height": 800}, offline=True)
            page.add_init_script(_INSTRUMENTATION)
            page.goto(page_file.as_uri())
            start_times.append(wait_until_idle(page))
            if start_index < _START_COUNT - 1:
                browser.close()
        print_row("ready, median of cold starts", np.median(start_times), "s")
        page.on("request", lambda request: urls.append(request.url))
        page.evaluate("longestTask = 0")
        answer_times = [add_plant(page, [file]) for file in large]
        print_row("a photo of 9 to 12 megapixels, median", np.median(answer_times), "s")
        print_row("the longest main-thread task over 50 ms", page.evaluate("longestTask"), "ms")
        for batch in batched(small, 10):
            add_plant(page, list(batch))
        with page.expect_download() as download:
            page.locator("#download").click()
        with zipfile.ZipFile(download.value.path()) as log:
            rows = list(csv.DictReader(io.StringIO(log.read("log.csv").decode("utf-8-sig"))))
    expected = [item.label or "not_sure" for item in kcotton.predict(run_directory, large + small)]
    matches = np.array([row["answer"] for row in rows]) == expected
    large_count = len(large)
    print_row(
        f"of {large_count} large photos, answered as by predict", matches[:large_count].sum(), ""
    )
    print_row(f"of {len(small)} others", matches[large_count:].sum(), "")
    print_row("requests", sum(url.startswith("http") for url in urls), "")


def add_plant(page: Page, files: list[Path]) -> float:
    """Photograph one plant, and return the seconds until its answer."""
    page.locator("#files").set_input_files(files)
    seconds = wait_until_idle(page) - page.evaluate("startTime") / 1000
    page.locator("#next").click()
    return seconds


def wait_until_idle(page: Page) -> float:
    """Return the seconds from navigation until the status line became idle."""
    idle_time = page.wait_for_function("() => window.idleTime", polling=100, timeout=120_000)
    return idle_time.json_value() / 1000


if __name__ == "__main__":
    data_directory, model_directory = (Path(argument).absolute() for argument in sys.argv[1:])
    measure_page(Bench(data_directory, model_directory.parent), model_directory)
