"""What the parts share: runs, timing and the table's rows."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
from PIL import Image

from kcotton.evaluation.records import Metrics
from kcotton.features.image_cache import ImageCache
from kcotton.model_selection.split_table import SplitTable
from kcotton.pipeline.context import RunContext
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.environment import read_environment
from kcotton.utils.usage import measure_median_ms

KCOTTON = [sys.executable, "-m", "kcotton"]


@dataclass
class Bench:
    data: Path
    work: Path

    def get_trained_run(self, recipe: str, until: str = "export", data: str = "cotton4") -> Path:
        """The recipe's run, made from a cold cache if it is not there yet."""
        out = self.work / (recipe if data == "cotton4" else f"{recipe}-{data}")
        if not (out / ("export" if until == "export" else "metrics.json")).exists():
            self.run_cold(recipe, "--data", self.data / data, "--out", out, "--until", until)
        return out

    def run_cold(self, *arguments: object) -> float:
        """The seconds that `kcotton run` takes with an empty cache."""
        with tempfile.TemporaryDirectory(dir=self.work) as cache:
            return time_command("run", *arguments, cache=Path(cache))[0]

    def read_split(self, run: Path) -> tuple[SplitTable, ImageCache]:
        directory = RunDirectory(run)
        context = RunContext.from_recipe(directory.read_recipe(), directory, read_environment())
        return SplitTable.from_audit(context.dataset, directory.read_audit()), context.images

    def list_photos(self, name: str, count: int) -> list[Path]:
        files = sorted((self.data / name).rglob("*.jpg"))
        return files[:: max(1, len(files) // count)][:count]

    def write_large_photo(self) -> Path:
        file = self.work / "12mp.jpg"
        Image.open(self.list_photos("cotton4", 1)[0]).resize((4000, 3000)).save(file, quality=95)
        return file


def time_command(*arguments: object, cache: Path | None = None) -> tuple[float, float]:
    """Run kcotton, and return its seconds and its peak memory in GB."""
    start_time, peak = time.perf_counter(), 0
    environment = os.environ | ({"KCOTTON_CACHE": str(cache)} if cache else {})
    with psutil.Popen(
        [*KCOTTON, *map(str, arguments)], stdout=subprocess.DEVNULL, env=environment
    ) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"kcotton {arguments[0]} failed")
    return time.perf_counter() - start_time, peak / 1e9


def measure_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The median, after one call that compiles and warms up."""
    work()
    return measure_median_ms(work, repeats) / 1000


def format_accuracy(figures: Metrics) -> str:
    """Each distinct photo counted once, with the 95% interval."""
    low, high = figures.intervals["photo_accuracy"]
    return f"{100 * figures.photo_accuracy:.1f} ({100 * low:.1f}-{100 * high:.1f})"


def print_row(
    description: str, value: float, unit: str, peer: str = "", peer_value: float | None = None
) -> None:
    peer_cells = (
        "| |"
        if peer_value is None
        else f"{peer} {peer_value:.4g} {unit} | {peer_value / value:.1f}x |"
    )
    print(f"| {description} | {value:.4g} {unit} | {peer_cells}", flush=True)
