"""Finds the edited copies among the photos of each plot and date.

The audit's search costs about 50 ms a photo. Keypoint votes at a low resolution cost 7 ms, so they
select the few photos that it has to verify.
"""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from kcotton.datasets.dataset import Dataset, Photo
from kcotton.features.image_cache import ImageCache
from kcotton.image.decoding import Preprocessor, UnreadablePhotoError, read_bytes, read_photo
from kcotton.model_selection.candidates import KeypointIndex
from kcotton.model_selection.matching import Signature, compute_signature
from kcotton.model_selection.near_duplicates import find_near_duplicates
from kcotton.utils.errors import KcottonError
from kcotton.utils.parallel import limit_blas_threads, map_in_threads
from kcotton.utils.progress import show_progress

# Searching each plot in batches keeps time linear, and bounds memory.
BATCH_SIZE = 2000
_PREVIEW = Preprocessor(112)
# Distinct photos usually get under 4 votes, and edited copies over 12.
_MIN_VOTES = 5
# The threshold for a photo with few keypoints, in votes per keypoint.
_MIN_VOTE_SHARE = 0.1


def find_copies(units: Sequence[Sequence[Photo]], cache: Path) -> list[dict[str, str]]:
    """For each of `units`, map the digest of each photo to the digest of its first copy."""
    results, candidate_batches = [], []
    photo_count = sum(map(len, units))
    with show_progress("Comparing photos", photo_count, shown=photo_count > 16) as advance:
        for photos in units:
            unique_photos = {photo.digest: photo for photo in photos}
            results.append({digest: digest for digest in unique_photos})
            for batch in batched(unique_photos.values(), BATCH_SIZE):
                if len(batch) > 1 and (candidates := _select_candidates(batch)):
                    candidate_batches.append((results[-1], candidates))
            advance(len(photos))
    for canonical_digests, candidates in candidate_batches:
        images = ImageCache(cache)
        candidates = images.scan_dataset(Dataset(candidates)).photos
        groups = find_near_duplicates(candidates, images).copies.tolist()
        first_digests: dict[int, str] = {}
        for photo, group in zip(candidates, groups, strict=True):
            canonical_digests[photo.digest] = first_digests.setdefault(group, photo.digest)
    return results


def _select_candidates(photos: Sequence[Photo]) -> list[Photo]:
    """Return the `photos` that share enough keypoints with another to be its copy."""
    with limit_blas_threads():
        signatures = list(map_in_threads(_compute_preview_signature, photos))
        keypoint_counts = np.array([len(signature.points) for signature in signatures])
        if not keypoint_counts.any():
            return []
        votes = KeypointIndex(signatures).compute_votes(np.arange(len(photos)), seed=0)
    thresholds = np.minimum(_MIN_VOTES, _MIN_VOTE_SHARE * keypoint_counts)
    is_candidate = votes.max(axis=1).toarray().ravel() >= thresholds
    # A photo with several copies splits its votes between them.
    is_candidate |= votes @ is_candidate >= thresholds
    # The best match of a candidate may have a higher threshold than the candidate itself.
    is_candidate[votes.argmax(axis=1)[is_candidate]] = True
    return [photos[index] for index in np.flatnonzero(is_candidate).tolist()]


def _compute_preview_signature(photo: Photo) -> Signature:
    try:
        image = read_photo(read_bytes(photo.file), _PREVIEW.size)
    except UnreadablePhotoError as error:
        raise KcottonError(f"Cannot read {photo.file}: {error.reason}.") from None
    pixels = _PREVIEW.apply(image)
    return compute_signature(lambda: pixels, image.width / image.height)
