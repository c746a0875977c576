"""The two phone recipes from a cold cache: `field`, and `tiny`'s student beside its teacher."""

from benchmarks.bench import Bench, print_row
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.files import remove_path


def run(bench: Bench) -> None:
    for recipe in ("field", "tiny"):
        remove_path(out := bench.work / recipe)
        elapsed_seconds = bench.run_cold(recipe, "--data", bench.data / "cotton4", "--out", out)
        print_row(f"{recipe} on cotton4, cold cache", elapsed_seconds / 60, "min")
        directory = RunDirectory(out)
        metrics, checks = directory.read_evaluation().main, directory.read_export_checks()
        print_row("  Keras on the files of unseen groups", 100 * metrics.accuracy, "%")
        if metrics.teacher_accuracy is not None:
            print_row("  its teacher on the same files", 100 * metrics.teacher_accuracy, "%")
        for name, file in checks.files.items():
            print_row(f"  {name}", file.size_mb, "MB")
            accuracy_change = file.accuracy - checks.keras_accuracy
            print_row("    its test accuracy less Keras's", 100 * accuracy_change, "points")
            print_row("    photos that get Keras's answer", 100 * file.same_answer, "%")
