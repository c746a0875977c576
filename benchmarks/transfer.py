"""CottonLeafNet split by file, as in its paper, and then scored on the other datasets."""

import yaml

from benchmarks.bench import Bench, print_row, time_command
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.files import remove_path, write_text

BY_IMAGE = ("--set=split.by=image", "--set=split.folds=0")
# What each set calls the two classes that they share.
HEALTHY_AND_BLIGHT = {
    "cotton4": ("healthy", "bacterial_blight"),
    "cotton6": ("Healthy leaf", "Bacterial Blight"),
    "cotton-field": ("Fresh_Leaf", "Leaf_Spot_Bacterial_Blight"),
}


def run(bench: Bench) -> None:
    for name in ("cotton4", "cotton6"):
        outside = {
            other: {
                "source": str(bench.data / other),
                "map": dict(zip(classes, HEALTHY_AND_BLIGHT[name], strict=True)),
            }
            for other, classes in HEALTHY_AND_BLIGHT.items()
            if other != name
        }
        recipe = {"extends": "cottonleafnet", "evaluate": {"outside": outside}}
        write_text(file := bench.work / "transfer.yaml", yaml.safe_dump(recipe))
        remove_path(out := bench.work / f"transfer-{name}")
        data = bench.data / name
        time_command("run", file, "--data", data, "--out", out, "--until=evaluate", *BY_IMAGE)
        evaluation = RunDirectory(out).read_evaluation()
        print_row(f"{name}: its own test files", 100 * evaluation.test.accuracy, "%")
        for other, figures in evaluation.outside.items():
            copies = figures.copies_of_training_photos
            print_row(f"  {figures.images} files of {other}", 100 * figures.accuracy, "%")
            print_row(
                f"    with {copies} copies of its own", 100 * figures.accuracy_with_copies, "%"
            )
