"""Selects the photos to outline, so that the masks cover each disease from mild to severe."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from kcotton.datasets.dataset import Photo
from kcotton.datasets.healthy import get_healthy_classes
from kcotton.datasets.label_schema import LabelSchema
from kcotton.features.image_cache import OVERVIEW, ImageCache
from kcotton.model_selection.matching import Match, Signature, compute_signature, match_images
from kcotton.utils.errors import KcottonError

# A stratum's successive masks aim at these quantiles of its estimated severity. Severe leaves are
# overrepresented, since they are rare and have the largest errors.
_TARGET_QUANTILES = (0.8, 0.4, 1.0, 0.65, 1.0, 0.15, 0.9)
# A stratum's pool grows with each of its masks, so that one call decodes few photos.
_POOL_GROWTH, _MAX_POOL_SIZE = 16, 80
# Of this many candidates nearest to the target quantile, the most uncertain is selected.
_SHORTLIST_SIZE = 3
# The number of healthy leaves to select for each diseased one.
_HEALTHY_WEIGHT = 0.1

type _Stratum = str | None
"""A disease, `""` for photos without a class, or None for healthy photos."""


class SeverityEstimate(NamedTuple):
    severity: float
    uncertainty: float
    """The expected share of the leaf's pixels that are misclassified."""


class MaskSelector:
    """Alternates between the diseases, and within each between quantiles of severity.

    Candidates are ranked by their grade, if any, and then by `estimate_severity`. For the other
    arguments, see `MaskAssistant`.
    """

    def __init__(
        self,
        photos: Sequence[Photo],
        images: ImageCache,
        estimate_severity: Callable[[Photo], SeverityEstimate],
        schema: LabelSchema | None = None,
        healthy_classes: Collection[str] | None = None,
        seed: int = 0,
    ) -> None:
        self._photos = {photo.digest: photo for photo in photos}
        schema = schema or LabelSchema()
        self._images, self._estimate_severity, self._schema = images, estimate_severity, schema
        if healthy_classes is None:
            classes = schema.list_classes(photo.label for photo in photos)
            healthy_classes = get_healthy_classes(classes)
        self._healthy_classes = healthy_classes
        self._signatures: dict[str, Signature | None] = {}
        self._copies: dict[str, str] = {}
        """The digest of a matching photo, for each candidate that was found to be a copy."""
        self._lock = threading.Lock()
        self._candidates: dict[_Stratum, list[Photo]] = defaultdict(list)
        for photo in self._interleave_by_grade(seed):
            for stratum in self._get_strata(photo):
                self._candidates[stratum].append(photo)

    def select_next(
        self, masks: Mapping[str, np.ndarray], excluded: Collection[str] = ()
    ) -> Photo | None:
        """Return a photo that neither is nor copies one of `masks` or `excluded`, or None."""
        used_digests = self._photos.keys() & {*masks, *excluded}
        mask_counts = Counter(
            stratum
            for digest in self._photos.keys() & masks.keys()
            for stratum in self._get_strata(self._photos[digest])
        )
        disease_count = len(self._candidates.keys() - {None})

        def get_priority(stratum: _Stratum) -> tuple[float, int]:
            interval = 1 / _HEALTHY_WEIGHT if stratum is None else disease_count
            return (mask_counts[stratum] + 1) * interval, -len(self._candidates[stratum])

        with self._lock:
            for stratum in sorted(self._candidates, key=get_priority):
                for photo in self._rank_candidates(stratum, mask_counts[stratum], used_digests):
                    if not self._is_copy(photo, used_digests):
                        return photo
        return None

    def _get_strata(self, photo: Photo) -> list[_Stratum]:
        if not photo.label or self._schema.kind == "grade_only":
            return [""]
        labels = self._schema.parse_annotation(photo.label).labels
        return [label for label in labels if label not in self._healthy_classes] or [None]

    def _get_grade_index(self, photo: Photo) -> int:
        grade = self._schema.parse_annotation(photo.label).grade
        return -1 if grade is None else self._schema.grades.index(grade)

    def _interleave_by_grade(self, seed: int) -> list[Photo]:
        """Shuffle the photos, so that even a small pool has each label's rare grades."""
        counts: Counter[str] = Counter()
        ranks = {}
        for digest in np.random.default_rng(seed).permutation(sorted(self._photos)).tolist():
            label = self._photos[digest].label
            ranks[digest] = counts[label]
            counts[label] += 1
        return [self._photos[digest] for digest in sorted(ranks, key=ranks.__getitem__)]

    def _rank_candidates(
        self, stratum: _Stratum, mask_count: int, used_digests: Collection[str]
    ) -> Iterator[Photo]:
        """Yield the unused photos of `stratum`, best first, evaluating one pool at a time."""
        candidates = (
            photo
            for photo in self._candidates[stratum]
            if photo.digest not in used_digests
            and self._copies.get(photo.digest) not in used_digests
        )
        pool_size = min(_MAX_POOL_SIZE, _POOL_GROWTH * (mask_count + 1))
        # The most useful healthy leaf is the one whose estimate contradicts its class most.
        quantile = 1 if stratum is None else _TARGET_QUANTILES[mask_count % len(_TARGET_QUANTILES)]
        while pool := list(islice(candidates, pool_size)):
            yield from self._rank_pool(pool, quantile)

    def _rank_pool(self, pool: list[Photo], quantile: float) -> list[Photo]:
        estimates = {}
        for photo in pool:
            try:
                estimates[photo.digest] = self._estimate_severity(photo)
            except KcottonError:  # The file was deleted or modified after the scan.
                continue
        by_severity = sorted(
            (photo for photo in pool if photo.digest in estimates),
            key=lambda photo: (self._get_grade_index(photo), estimates[photo.digest].severity),
        )
        distances = np.abs(np.arange(len(by_severity)) - quantile * (len(by_severity) - 1))
        ranked = [by_severity[index] for index in np.argsort(distances, kind="stable")]
        shortlist_size = 1 if quantile == 1 else _SHORTLIST_SIZE
        ranked[:shortlist_size] = sorted(
            ranked[:shortlist_size], key=lambda photo: -estimates[photo.digest].uncertainty
        )
        return ranked

    def _is_copy(self, photo: Photo, used_digests: Collection[str]) -> bool:
        """Whether `photo` shows the same leaf as one of `used_digests`, by the audit's matching."""
        for digest in sorted(used_digests):
            first, second = self._get_signature(photo.digest), self._get_signature(digest)
            if first and second and match_images(first, second) >= Match.LEAF:
                self._copies[photo.digest] = digest
                return True
        return False

    def _get_signature(self, digest: str) -> Signature | None:
        """Return the photo's keypoints, or None if its file was deleted or modified."""
        if digest not in self._signatures:
            photo = self._photos[digest]
            try:
                pixels = self._images.get(photo, OVERVIEW)
                self._signatures[digest] = compute_signature(lambda: pixels, photo.aspect)
            except KcottonError:
                self._signatures[digest] = None
        return self._signatures[digest]
