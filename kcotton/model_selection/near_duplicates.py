"""Groups duplicates and shots of one leaf: keypoints propose pairs, and alignment verifies them."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet

from kcotton.datasets.dataset import Photo
from kcotton.features.image_cache import OVERVIEW, ImageCache
from kcotton.features.store import FeatureStore
from kcotton.model_selection.candidates import KeypointIndex
from kcotton.model_selection.components import Pair, find_components, link_equal_keys
from kcotton.model_selection.matching import Match, Signature, compute_signature, match_images
from kcotton.utils.files import compute_fingerprint
from kcotton.utils.parallel import limit_blas_threads, map_in_threads
from kcotton.utils.progress import show_progress

# Matching time is proportional to the number of rounds and of pairs in each.
_ROUND_COUNT, _PAIRS_PER_ROUND, _MIN_VOTES = 4, 3, 1.0
# A background shared by more leaves is a backdrop, and is no evidence that two are related.
_MAX_SCENE_LEAVES = 6
# The maximum gap and length of a burst. A longer series is a time-lapse or a stuck clock.
_MAX_BURST_GAP_SECONDS, _MAX_BURST_LENGTH = 3, 60


class NearDuplicates(NamedTuple):
    """Group ids for each photo. They depend on file content, and not on paths."""

    copies: np.ndarray
    """Shared by the edited copies of one photo."""
    scenes: np.ndarray
    """Copies, joined further with what is, or may be, another shot of the same leaf."""


def find_near_duplicates(photos: Sequence[Photo], images: ImageCache) -> NearDuplicates:
    """Return the duplicate and scene ids of `photos`. The result is cached by digest."""
    unique_photos = sorted(
        {photo.digest: photo for photo in photos}.values(), key=lambda photo: photo.digest
    )
    store = FeatureStore(images.cache, "copies-4", "groups of copies")
    key = compute_fingerprint([photo.digest for photo in unique_photos])

    def compute_photo_signature(photo: Photo) -> Signature:
        return compute_signature(lambda: images.get(photo, OVERVIEW), photo.aspect)

    if (groups := store.get(key)) is None:
        signatures = []
        with show_progress("Describing photos", len(unique_photos)) as advance:
            for signature in map_in_threads(compute_photo_signature, unique_photos):
                signatures.append(signature)
                advance(1)
        with limit_blas_threads():
            groups = np.stack(_group_signatures(signatures, _find_burst_pairs(unique_photos)))
        store.put({key: groups})
    index_by_digest = {photo.digest: index for index, photo in enumerate(unique_photos)}
    return NearDuplicates(*groups[:, [index_by_digest[photo.digest] for photo in photos]])


def extend_near_duplicates(
    photos: Sequence[Photo], known_groups: Mapping[str, tuple[int, int]], images: ImageCache
) -> NearDuplicates:
    """Return the duplicate and scene ids of `photos`, reusing `known_groups` (ids by path).

    Only one representative of each known duplicate group is searched, with all the new photos.
    """
    if not known_groups:
        return find_near_duplicates(photos, images)
    known_indices = [index for index, photo in enumerate(photos) if photo.path in known_groups]
    representatives = {
        known_groups[photos[index].path][0]: index for index in reversed(known_indices)
    }
    new_indices = [index for index, photo in enumerate(photos) if photo.path not in known_groups]
    searched_indices = [*representatives.values(), *new_indices]
    duplicates = find_near_duplicates([photos[index] for index in searched_indices], images)

    def merge_level(level: int) -> np.ndarray:
        known_ids = [known_groups[photos[index].path][level] for index in known_indices]
        links = link_equal_keys(known_indices, known_ids)
        # Only groups that contain a new photo are merged, so the known groups are otherwise
        # unchanged.
        has_new_photo = np.isin(duplicates[level], duplicates[level][len(representatives) :])
        links += link_equal_keys(
            np.array(searched_indices)[has_new_photo].tolist(),
            duplicates[level][has_new_photo].tolist(),
        )
        return find_components(len(photos), links)

    return NearDuplicates(merge_level(0), merge_level(1))


def _group_signatures(signatures: list[Signature], bursts: list[Pair]) -> NearDuplicates:
    photo_count, keypoints = len(signatures), KeypointIndex(signatures)
    copies, leaves = DisjointSet(range(photo_count)), DisjointSet(range(photo_count))
    background_pairs: list[Pair] = []
    lock = threading.Lock()

    def match_pairs(pairs: list[Pair]) -> None:
        for first, second in pairs:
            with lock:
                if copies.connected(first, second):
                    continue
            match = match_images(signatures[first], signatures[second])
            with lock:
                if match == Match.COPY:
                    copies.merge(first, second)
                if match >= Match.LEAF:
                    leaves.merge(first, second)
                if match == Match.BACKGROUND:
                    background_pairs.append((first, second))

    visited_pairs: set[Pair] = set()
    with show_progress("Finding copies", photo_count * _ROUND_COUNT) as advance:
        for round_index in range(_ROUND_COUNT):
            # Each round excludes the groups found so far, which would take all of a photo's
            # votes. The last rounds also exclude shots of one leaf, to merge the parts of a burst.
            excluded_groups = copies if round_index < _ROUND_COUNT / 2 else leaves
            votes = keypoints.compute_votes(_get_component_ids(excluded_groups), seed=round_index)
            for _ in map_in_threads(
                match_pairs,
                (
                    _select_candidate_pairs(votes, first, visited_pairs)
                    for first in range(photo_count)
                ),
            ):
                advance(1)
    for pair in bursts:
        leaves.merge(*pair)
    return NearDuplicates(
        _get_component_ids(copies), _merge_scenes(_get_component_ids(leaves), background_pairs)
    )


def _find_burst_pairs(photos: list[Photo]) -> list[Pair]:
    """Return the consecutive pairs that one camera took within `_MAX_BURST_GAP_SECONDS`."""
    sorted_shots = sorted((photo.shot, index) for index, photo in enumerate(photos) if photo.shot)
    pairs = [
        (first_index, second_index)
        for (first_shot, first_index), (second_shot, second_index) in itertools.pairwise(
            sorted_shots
        )
        if first_shot.camera == second_shot.camera
        and second_shot.time - first_shot.time <= _MAX_BURST_GAP_SECONDS
    ]
    return _filter_links_by_component_size(len(photos), pairs, _MAX_BURST_LENGTH)


def _merge_scenes(leaves: np.ndarray, background_pairs: list[Pair]) -> np.ndarray:
    """Merge the `leaves` groups linked by `background_pairs`, up to `_MAX_SCENE_LEAVES` groups."""
    group_count = leaves.max() + 1
    links = [(leaves[first], leaves[second]) for first, second in background_pairs]
    return find_components(
        group_count, _filter_links_by_component_size(group_count, links, _MAX_SCENE_LEAVES)
    )[leaves]


def _filter_links_by_component_size(
    node_count: int, links: list[Pair], max_size: int
) -> list[Pair]:
    component_ids = find_components(node_count, links)
    sizes = np.bincount(component_ids)
    return [
        (source, target) for source, target in links if sizes[component_ids[source]] <= max_size
    ]


def merge_named_groups(photos: Sequence[Photo], groups: np.ndarray) -> np.ndarray:
    """Merge `groups` wherever their photos share a plant or plot that the user named."""
    grouped_indices = [index for index, photo in enumerate(photos) if photo.group]
    links = link_equal_keys(
        groups[grouped_indices].tolist(), [photos[index].group for index in grouped_indices]
    )
    return find_components(groups.max() + 1, links)[groups]


def _get_component_ids(disjoint_set: DisjointSet) -> np.ndarray:
    return find_components(len(disjoint_set), [(item, disjoint_set[item]) for item in disjoint_set])


def _select_candidate_pairs(
    votes: sparse.csr_array, photo_index: int, visited_pairs: set[Pair]
) -> list[Pair]:
    """Return the unvisited pairs with the most votes, and add them to `visited_pairs`."""
    row = slice(*votes.indptr[photo_index : photo_index + 2])
    weights, neighbors = votes.data[row], votes.indices[row]
    top_indices = np.argsort(-weights, kind="stable")[: min((weights >= _MIN_VOTES).sum(), 64)]
    pairs = [
        (min(photo_index, neighbor), max(photo_index, neighbor))
        for neighbor in neighbors[top_indices].tolist()
    ]
    new_pairs = [pair for pair in pairs if pair not in visited_pairs][:_PAIRS_PER_ROUND]
    visited_pairs.update(new_pairs)
    return new_pairs
