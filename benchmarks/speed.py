"""Cold runs through evaluation, beside frozen PyTorch features with scikit-learn.

For one pair of a dataset and a recipe: python -m benchmarks.speed DATA/beans best
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks.bench import Bench, measure_seconds, time_command
from kcotton.model_selection.split_table import compute_inverse_frequency_weights
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils import backend
from kcotton.utils.process import configure_process

_MATRIX_SIZE = 3072


def run(bench: Bench) -> None:
    # A process for each pair, so that no idle TensorFlow holds memory while the next is timed.
    for dataset in ("beans", "cotton4"):
        for recipe in ("best", "concat"):
            subprocess.run(
                [sys.executable, "-m", __name__, bench.data / dataset, recipe], check=True
            )


@click.command()
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("recipe", type=click.Choice(["best", "concat"]))
@click.option("--set", "settings", multiple=True, help="A recipe override, as for kcotton run.")
def main(photos: Path, recipe: str, settings: tuple[str, ...]) -> None:
    """Time kcotton and the peer as whole processes, one after the other, on PHOTOS."""
    configure_process()
    with tempfile.TemporaryDirectory() as directory:
        run_directory = RunDirectory(Path(directory, "run"))
        options = ["--data", photos, "--out", run_directory.path, "--until=evaluate"]
        options += [f"--set={setting}" for setting in settings]
        seconds, memory_gb = time_command("run", recipe, *options, cache=Path(directory, "cache"))
        held_out = run_directory.read_held_out()["cv"]
        peer_seconds, peer_labels = run_peer(photos, run_directory, Path(directory))
        weights = compute_inverse_frequency_weights(held_out.copies)
        error, peer_error = (
            np.average(is_wrong, weights=weights)
            for is_wrong in (~held_out.correct, peer_labels != held_out.labels)
        )
        stages = ", ".join(
            f"{name} {stage.seconds:.0f} s" for name, stage in run_directory.state.stages.items()
        )
        print(
            f"{recipe} on {photos.name}, "
            f"{run_directory.read_training().views_per_photo} view(s) per photo\n"
            f"  kcotton: {seconds:.0f} s ({stages}; {memory_gb:.1f} GB), error {error:.1%}\n"
            f"  peer: {peer_seconds:.0f} s, error {peer_error:.1%}\n"
            f"  ratios: time {seconds / peer_seconds:.2f}, error {error / peer_error:.2f}",
            flush=True,
        )
        print_throughput(run_directory)


def run_peer(photos: Path, run_directory: RunDirectory, work: Path) -> tuple[float, np.ndarray]:
    """Return the peer's seconds and held-out labels. It is given the folds, so it has no audit."""
    held_out = run_directory.read_held_out()["cv"]
    folds_file, labels_file = work / "folds.npz", work / "labels.npy"
    np.savez(folds_file, paths=held_out.paths, labels=held_out.labels, folds=held_out.folds)
    arguments = [photos, folds_file, labels_file, *run_directory.read_training().branches]
    start_time = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.linear_probe", *arguments],
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise SystemExit(f"The peer failed:\n{result.stderr}")
    return time.perf_counter() - start_time, np.load(labels_file)


def print_throughput(run_directory: RunDirectory) -> None:
    """Print the backbones' GFLOP/s, as a fraction of that of a float32 matrix multiplication."""
    matrix = np.ones((_MATRIX_SIZE, _MATRIX_SIZE), "float32")
    peak = 2 * _MATRIX_SIZE**3 / measure_seconds(lambda: matrix @ matrix) / 1e9
    backend.import_keras()
    from kcotton.models.bfloat16 import is_bfloat16_faster
    from kcotton.models.runner import Runner

    seconds_per_photo = 0.0
    for branch in run_directory.load_classifier().branches:
        runner = Runner(branch, bfloat16_branches=[branch])
        pixels = np.full((runner.batch, *branch.input_shape[1:]), 128, "float32")
        seconds_per_photo += measure_seconds(partial(runner, pixels)) / runner.batch
    throughput = 2 * run_directory.read_evaluation().cost.multiply_adds / seconds_per_photo / 1e9
    print(
        f"  backbones: {1000 * seconds_per_photo:.0f} ms per view, {throughput:.0f} GFLOP/s, "
        f"{throughput / peak:.0%} of the peak of {peak:.0f}, "
        f"{'with' if is_bfloat16_faster() else 'without'} bfloat16"
    )


if __name__ == "__main__":
    main()
