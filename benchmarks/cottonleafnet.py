"""CottonLeafNet in five folds, and what each of its parts adds."""

import yaml

from benchmarks.bench import Bench, print_row, time_command
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.files import remove_path, write_text

STUDY = {
    "extends": "cottonleafnet",
    "stages": ["evaluate"],
    "split": {"folds": 5},
    "variants": {
        "whole": {},
        "untuned": {"finetune.blocks": 0},
        "without_attention": {"finetune.blocks": 0, "model.attention": False},
        "plain": {"finetune.blocks": 0, "model.attention": False, "model.enhance": False},
    },
}


def run(bench: Bench) -> None:
    write_text(recipe := bench.work / "parts.yaml", yaml.safe_dump(STUDY, sort_keys=False))
    remove_path(out := bench.work / "cottonleafnet")
    time_command("run", recipe, "--data", bench.data / "cotton4", "--out", out)
    for variant in STUDY["variants"]:
        figures = RunDirectory(out / variant).read_evaluation().cv
        print_row(f"{variant}: right, each photo once", 100 * figures.photo_accuracy, "%")
