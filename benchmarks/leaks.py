"""Whether the audit keeps bursts together, and different leaves on one ground apart."""

import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import kcotton
from benchmarks.bench import Bench, print_row
from benchmarks.staged_leaves import BACKGROUNDS, stage_bench, stage_bursts

COVERS = (0.08, 0.2, 0.5)


def run(bench: Bench) -> None:
    # The rule was developed on other leaves and seeds.
    sources = {"coffee": bench.list_photos("coffee/images", 72)[1::2]}
    sources["cotton"] = bench.list_photos("cotton-lab", 48)[1::2]
    whole, apart = [], []
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
        for seed, cover in enumerate(COVERS, 100):
            for crop, leaves in sources.items():
                out = Path(scratch, f"{crop}-{cover}")
                stage_bursts(
                    leaves[:6], bench.list_photos("cotton-phone", 13)[1::2], cover, out, seed
                )
                whole += measure_burst_grouping(kcotton.audit(out)["images"])
            for number, kind in enumerate(BACKGROUNDS):
                out = Path(scratch, f"{kind}-{cover}")
                stage_bench(sources["coffee"], kind, cover, out, seed * 10 + number)
                alone = measure_leaf_separation(kcotton.audit(out)["images"])
                print_row(
                    f"{kind}, leaf covering {cover:.0%}: apart", 100 * sum(alone) / len(alone), "%"
                )
                apart += alone
    print_row(
        f"of {len(apart)} leaves on a shared ground, apart", 100 * sum(apart) / len(apart), "%"
    )
    print_row(f"of {len(whole)} bursts, in one fold", 100 * sum(whole) / len(whole), "%")


def measure_burst_grouping(images: list[dict]) -> list[bool]:
    units = defaultdict(set)
    for image in images:
        units[image["path"].partition("_")[0]].add(image["unit"])
    return [len(leaf_ids) == 1 for leaf_ids in units.values()]


def measure_leaf_separation(images: list[dict]) -> list[bool]:
    sizes = Counter(image["unit"] for image in images)
    return [sizes[image["unit"]] == 1 for image in images]
