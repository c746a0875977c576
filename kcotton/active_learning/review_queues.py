"""Orders the photos of a review, and leases them so that devices get different ones."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from kcotton.active_learning.pool import Pool
from kcotton.active_learning.review_records import Queue
from kcotton.active_learning.selection import predict_pool, select_informative_rows

BATCH_SIZE = 10
# The current photo, and those that the page prefetches.
_LEASE_SIZE = 3
# The next batch is selected in the background once this few photos of the last one are undecided.
_REFIT_THRESHOLD = 5
# When no other photo is left, a device that is idle for this long loses its current one.
_LEASE_TIMEOUT_SECONDS = 60


class Guess(NamedTuple):
    text: str | None = None
    confidence: float | None = None


class Leases:
    """The ids of each device's next photos in each queue. They are held only in memory."""

    def __init__(self) -> None:
        self._photo_ids: dict[tuple[str, Queue], list[str]] = defaultdict(list)
        self._renewal_times: dict[tuple[str, Queue], float] = {}

    def renew(
        self, device: str, queue: Queue, pending_ids: Collection[str], candidates: Iterable[str]
    ) -> list[str]:
        """Drop the leases that are not in `pending_ids`, and fill up from `candidates`."""
        key, now = (device, queue), time.monotonic()
        self._renewal_times[key] = now
        own_ids = self._photo_ids[key]
        leases = {other: ids for other, ids in self._photo_ids.items() if other[1] == queue}
        for ids in leases.values():
            ids[:] = [photo_id for photo_id in ids if photo_id in pending_ids]
        leased_ids = {photo_id for ids in leases.values() for photo_id in ids}
        for photo_id in candidates:
            if len(own_ids) >= _LEASE_SIZE:
                break
            if photo_id not in leased_ids:
                own_ids.append(photo_id)
        for other, ids in leases.items():
            is_expired = now - self._renewal_times.get(other, now) > _LEASE_TIMEOUT_SECONDS
            if not own_ids and len(ids) > (0 if is_expired else 1):
                own_ids.append(ids.pop())
        return own_ids[:_LEASE_SIZE]

    def list_photo_ids(self, queue: Queue) -> list[str]:
        return [
            photo_id
            for (_, name), ids in self._photo_ids.items()
            if name == queue
            for photo_id in ids
        ]

    def release(self, photo_id: str) -> None:
        for ids in self._photo_ids.values():
            if photo_id in ids:
                ids.remove(photo_id)

    def prepend(self, device: str, queue: Queue, photo_id: str) -> None:
        self.release(photo_id)
        self._photo_ids[device, queue].insert(0, photo_id)


class BatchSelector:
    """Selects a pool's most informative photos, a batch at a time, in a background thread."""

    def __init__(self, pool: Pool, id_by_row: list[str]) -> None:
        self._pool, self._id_by_row = pool, id_by_row
        self._executor = ThreadPoolExecutor(1)
        self._future: Future[dict[str, Guess]] | None = None
        self._selected_ids: list[str] = []
        self.guesses: dict[str, Guess] = {}

    def list_candidates(
        self,
        pending_ids: Collection[str],
        leased_ids: Collection[str],
        get_labels: Callable[[], Mapping[str, str]],
        renames: Mapping[str, str],
        must_wait: bool,
    ) -> list[str]:
        """Return the selected photos that are in `pending_ids`, and start a refit if few are left.

        Args:
            pending_ids: The undecided photos.
            leased_ids: The photos that devices hold.
            get_labels: Returns the canonical text of each decided photo by id, or "" if skipped.
            renames: The class renames, by normalized former name.
            must_wait: Whether to block until a running selection ends.
        """
        if self._future and self._future.done():
            self._collect_batch(self._future)
        self._selected_ids = [item for item in self._selected_ids if item in pending_ids]
        queued_ids = {*self._selected_ids, *leased_ids}
        is_short = len(queued_ids) <= _REFIT_THRESHOLD or queued_ids.issubset(leased_ids)
        if not self._future and is_short and len(queued_ids) < len(pending_ids):
            labels = dict.fromkeys(queued_ids, "") | dict(get_labels())
            self._future = self._executor.submit(self._select_batch, labels, renames)
        if self._future and must_wait:
            self._collect_batch(self._future)
        return [item for item in self._selected_ids if item in pending_ids]

    def _collect_batch(self, future: Future[dict[str, Guess]]) -> None:
        self._future = None
        guesses = future.result()
        self._selected_ids = list(dict.fromkeys([*self._selected_ids, *guesses]))
        self.guesses |= guesses

    def _select_batch(
        self, labels_by_id: Mapping[str, str], renames: Mapping[str, str]
    ) -> dict[str, Guess]:
        labels = {
            photo.digest: labels_by_id[photo_id]
            for photo, photo_id in zip(self._pool.photos, self._id_by_row, strict=True)
            if photo_id in labels_by_id
        }
        predictions = predict_pool(self._pool, labels, renames)
        return {
            self._id_by_row[row]: Guess(predictions.texts[row], predictions.get_confidence(row))
            for row in select_informative_rows(self._pool, predictions, labels, BATCH_SIZE)
        }
