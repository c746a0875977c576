"""The studies `fusions` and `backbones` on cotton4, in five folds by group."""

from benchmarks.bench import Bench, format_accuracy, time_command
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.files import remove_path


def run(bench: Bench) -> None:
    for study in ("fusions", "backbones"):
        remove_path(out := bench.work / study)
        time_command("run", study, "--data", bench.data / "cotton4", "--out", out)
        for variant in RunDirectory(out).state.variants:
            metrics = RunDirectory(out / variant).read_evaluation().cv
            print(
                f"| {variant} | {format_accuracy(metrics)} | {100 * metrics.accuracy:.1f} |",
                flush=True,
            )
