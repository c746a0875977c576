"""python -m benchmarks DATA [--work DIR] [--only PART]..."""

import importlib
import os
import platform
import subprocess
import sys
from pathlib import Path

import click

from benchmarks.bench import Bench
from kcotton.utils.parallel import get_worker_count
from kcotton.utils.process import configure_process

PARTS = (
    "speed",
    "training",
    "finetuning",
    "field",
    "accuracy",
    "papers",
    "models",
    "cottonleafnet",
    "transfer",
    "heatmaps",
    "lesions",
    "inference",
    "phone",
    "web",
    "app",
    "outside",
    "copies",
    "leaks",
    "labels",
    "tasks",
    "teaching",
    "severity",
    "proposals",
    "survey",
    "trial",
    "labelling",
    "review",
    "scale",
)


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--work", type=Path, default="runs/benchmarks", help="Keeps the runs that parts share."
)
@click.option("--only", multiple=True, type=click.Choice(PARTS))
def main(data: Path, work: Path, only: tuple[str, ...]) -> None:
    """DATA holds the datasets that docs/results.md lists."""
    if len(only) == 1:
        configure_process()
        work.mkdir(parents=True, exist_ok=True)
        importlib.import_module(f"benchmarks.{only[0]}").run(
            Bench(data.absolute(), work.absolute())
        )
        return
    print(
        f"{platform.machine()}, {get_worker_count()} of {os.cpu_count()} cores, "
        f"Python {platform.python_version()}"
    )
    # A process for each part, so that none inherits another's threads or memory.
    for part in only or PARTS:
        subprocess.run(
            [sys.executable, "-m", "benchmarks", data, "--work", work, "--only", part], check=True
        )


if __name__ == "__main__":
    main()
