"""Whether `best`'s heatmaps point at the lesions that the coffee leaves' authors outlined."""

import kcotton
from benchmarks.bench import Bench
from kcotton.reporting.text import format_method_table
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.files import remove_path

SETTINGS = {
    "split": {"test": 0.3, "folds": 0},
    "explain": {"methods": ["detail", "gradcam"], "photos": 64, "steps": 4},
}


def run(bench: Bench) -> None:
    remove_path(out := bench.work / "lesions")
    kcotton.run("best", bench.data / "coffee", out, settings=SETTINGS, until="explain")
    explanations = RunDirectory(out).read_explanations()
    outlined = sum(photo.mask == "scored" for photo in explanations.photos)
    print(f"{outlined} of {len(explanations.photos)} leaves have lesions.")
    print(format_method_table(explanations))
