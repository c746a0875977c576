"""The commands that follow a first run, from its warm cache."""

import tempfile
from pathlib import Path
from shutil import copy, copytree

from benchmarks.bench import Bench, print_row, time_command
from benchmarks.teaching import get_label

TAUGHT_PHOTO_COUNT = 100


def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir=bench.work) as directory:
        work = Path(directory)
        options = ["--data", bench.data / "cotton4", "--out"]
        best, concat, cache = work / "best", work / "concat", work / "cache"
        time_command("run", "best", *options, best, "--until=evaluate", cache=cache)
        time_command("run", "concat", *options, concat, "--until=evaluate", cache=cache)
        photos = write_unseen_photos(bench, work / "station")
        commands = {
            "warm concat": ["run", "concat", *options, work / "warm", "--until=evaluate"],
            "concat's explain and export": ["run", "concat", *options, concat],
            "teach of best": ["teach", copytree(best, work / "taught"), "--data", photos],
            "web export of best": ["export", best, "--format=web", "--precision=int8"],
        }
        for description, arguments in commands.items():
            print_row(description, time_command(*arguments, cache=cache)[0], "s")


def write_unseen_photos(bench: Bench, output_directory: Path) -> Path:
    """Copy some cotton-lab photos into one directory for each label."""
    for file in bench.list_photos("cotton-lab", TAUGHT_PHOTO_COUNT):
        (output_directory / get_label(file)).mkdir(parents=True, exist_ok=True)
        copy(file, output_directory / get_label(file))
    return output_directory
