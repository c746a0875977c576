"""How many photos of each plot a survey's sample needs, and the progress towards that."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kcotton.active_learning.review_records import PlotProgress
from kcotton.datasets.dataset import Photo

_TARGET_SHARE = 0.25
_MIN_TARGET_PLANTS = 10


class PlotTarget(NamedTuple):
    name: str
    digests: set[str]
    target_digests: set[str]
    """All the photos of the plot's first plants."""

    def compute_progress(self, labeled_digests: Collection[str]) -> PlotProgress:
        """Count the labelled photos. Those beyond the target count only once it has no gap."""
        is_complete = self.target_digests.issubset(labeled_digests)
        counted_digests = self.digests if is_complete else self.target_digests
        return PlotProgress(
            name=self.name,
            labeled_count=len(counted_digests.intersection(labeled_digests)),
            target_count=len(self.target_digests),
            photo_count=len(self.digests),
        )


def format_plot_name(photo: Photo) -> str:
    design = photo.design
    return ", ".join(filter(None, (design.site, design.block, design.plot, design.date)))


def compute_plot_targets(sample: Sequence[Photo]) -> list[PlotTarget]:
    """Return the target of each plot and date. `sample` is in the survey's random order."""
    plots: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for photo in sample:
        plots[format_plot_name(photo)][photo.design.plant or photo.digest].add(photo.digest)
    targets = []
    for name, digests_by_plant in sorted(plots.items()):
        plants = list(digests_by_plant.values())
        plant_count = max(_MIN_TARGET_PLANTS, math.ceil(_TARGET_SHARE * len(plants)))
        targets.append(
            PlotTarget(
                name or "All photos", set().union(*plants), set().union(*plants[:plant_count])
            )
        )
    return targets
