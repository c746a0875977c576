"""The state behind the outlining page: which photo is next, and which have masks."""

import functools
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Literal, NamedTuple

import cv2
import numpy as np
from PIL import Image

from kcotton.active_learning.mask_proposals import MaskAssistant
from kcotton.active_learning.mask_store import MaskStore
from kcotton.annotations.label_maps import (
    BACKGROUND,
    LEAF,
    LESION,
    compute_severity,
    decode_label_map,
    has_outline,
)
from kcotton.datasets.dataset import Photo
from kcotton.image.decoding import downscale_image, read_photo
from kcotton.utils.errors import KcottonError
from kcotton.utils.progress import log_warning
from kcotton.utils.records import Record

MAX_MASK_SIDE = 1280
_MAX_IMAGE_SIDE = 2000
# The session keeps every mask in memory at this size, for the assistant.
TRAINING_MASK_SIDE = 512
# A proposal waits this long for the refit on the last mask, and then uses an earlier fit.
_REFIT_TIMEOUT_SECONDS = 0.4


class MaskTask(NamedTuple):
    """A photo with the label map that its editing starts from."""

    photo: Photo
    label_map: np.ndarray
    origin: Literal["proposal", "saved", "imported"]
    revision: str = ""
    """The saved mask's, or "" if there is none."""


class MaskEntry(Record):
    id: str
    name: str
    label: str
    severity: float | None
    """None if the mask does not outline the leaf."""


class MaskProgress(Record):
    photo_counts: dict[str, int]
    """By label, which is "" for photos with none."""
    masks: list[MaskEntry]
    skipped: list[MaskEntry]


class MaskSession:
    """All methods are thread-safe.

    Args:
        photos: The candidates, with distinct digests.
        assistant: Selects among `photos`, and proposes their label maps.
        store: Where masks are saved.
        masks: The label maps that exist already, from any tool, by digest.
    """

    def __init__(
        self,
        photos: Sequence[Photo],
        assistant: MaskAssistant,
        store: MaskStore,
        masks: Mapping[str, np.ndarray],
    ) -> None:
        self._photos = {photo.digest: photo for photo in photos}
        self._assistant, self._store = assistant, store
        self._masks = dict(masks)
        self._severities = {
            digest: compute_severity(label_map) if has_outline(label_map) else None
            for digest, label_map in masks.items()
        }
        self._skipped: dict[str, None] = {}
        self._lock = threading.RLock()
        self._executor = ThreadPoolExecutor(2, "kcotton-masks")
        self._read_image = functools.lru_cache(4)(_read_image)
        self._current: Photo | None = None
        self._prefetch: Future[Photo | None] | None = None
        self._prefetched_proposals: dict[str, np.ndarray] = {}
        self._refit: Future[None] | None = None
        self._refit_lock = threading.Lock()
        assistant.update(self._masks)

    def open_next_task(self) -> MaskTask | None:
        """Return the same photo until it is saved or skipped, or None if none is left."""
        with self._lock:
            while photo := self._select_photo():
                try:
                    task = self.open_task(photo.digest)
                except KcottonError as error:
                    log_warning(f"skipped {photo.path}: {error}")
                    self._skipped[photo.digest] = None
                    continue
                # The proposal stands in for this photo's mask in the next selection only.
                self._prefetch = self._prefetch or self._executor.submit(
                    self._prefetch_photo,
                    self._masks | {photo.digest: task.label_map},
                    set(self._skipped),
                )
                return task
        return None

    def open_task(self, digest: str) -> MaskTask:
        photo = self._get_photo(digest)
        size = _get_mask_size(self.get_image(digest))
        if stored := self._store.read(photo):
            return MaskTask(photo, _resize(stored.label_map, size), "saved", stored.revision)
        is_refitting = self._refit and wait([self._refit], _REFIT_TIMEOUT_SECONDS).not_done
        prefetched = self._prefetched_proposals.get(digest) if is_refitting else None
        labels = self._assistant.propose(photo) if prefetched is None else prefetched
        one_hot = np.eye(3, dtype="float32")[labels]
        proposal = decode_label_map(one_hot, size)
        if digest not in self._masks:
            return MaskTask(photo, proposal, "proposal")
        # The proposal's leaf fills the pixels that another tool's mask leaves undecided.
        imported = _resize(self._masks[digest], size)
        label_map = np.where(imported > LESION, np.minimum(proposal, LEAF), imported)
        return MaskTask(photo, label_map, "imported")

    def save_mask(self, digest: str, label_map: np.ndarray, base_revision: str) -> None:
        """Write `label_map`, and refit in the background. May raise `MaskConflictError`."""
        photo = self._get_photo(digest)
        if label_map.shape[::-1] != (size := _get_mask_size(self.get_image(digest))):
            raise KcottonError(f"The mask must have size {size}. Received: {label_map.shape[::-1]}")
        if (label_map == BACKGROUND).all():
            raise KcottonError("This mask shows no leaf. Paint the leaf, or skip the photo.")
        scale = min(1, TRAINING_MASK_SIDE / max(size))
        width, height = (max(1, round(length * scale)) for length in size)
        with self._lock:
            self._store.write(photo, label_map, base_revision)
            self._masks.pop(digest, None)
            self._masks[digest] = _resize(label_map, (width, height))
            self._severities[digest] = compute_severity(label_map)
            self._skipped.pop(digest, None)
            if self._refit:
                self._refit.cancel()
            self._refit = self._executor.submit(self._refit_assistant)

    def skip_photo(self, digest: str) -> None:
        self._get_photo(digest)
        with self._lock:
            if digest not in self._masks:
                self._skipped[digest] = None

    def get_progress(self) -> MaskProgress:
        def create_entry(digest: str) -> MaskEntry:
            photo = self._photos[digest]
            return MaskEntry(
                id=digest,
                name=format_photo_name(photo),
                label=photo.label,
                severity=self._severities.get(digest),
            )

        with self._lock:
            return MaskProgress(
                photo_counts=Counter(sorted(photo.label for photo in self._photos.values())),
                masks=list(map(create_entry, self._masks)),
                skipped=list(map(create_entry, self._skipped)),
            )

    def get_image(self, digest: str) -> Image.Image:
        """Return the upright photo, downscaled for the page."""
        return self._read_image(self._get_photo(digest))

    def _get_photo(self, digest: str) -> Photo:
        if digest not in self._photos:
            raise KcottonError(f"No photo has the id {digest!r:.80}.")
        return self._photos[digest]

    def _select_photo(self) -> Photo | None:
        def is_pending(photo: Photo | None) -> bool:
            return bool(photo and photo.digest not in self._masks.keys() | self._skipped.keys())

        if not is_pending(self._current):
            prefetch, self._prefetch = self._prefetch, None
            self._current = prefetch.result() if prefetch and not prefetch.exception() else None
        if not is_pending(self._current):
            self._current = self._assistant.select_next(self._masks, self._skipped)
        return self._current

    def _prefetch_photo(self, masks: Mapping[str, np.ndarray], excluded: set[str]) -> Photo | None:
        """Select a photo, decode it and propose its label map."""
        if photo := self._assistant.select_next(masks, excluded):
            self._read_image(photo)
            self._prefetched_proposals = {photo.digest: self._assistant.propose(photo)}
        return photo

    def _refit_assistant(self) -> None:
        # Copying under the lock keeps an older set of masks from being fitted last.
        with self._refit_lock:
            try:
                self._assistant.update(self._masks.copy())
            except KcottonError as error:
                log_warning(f"the proposals did not learn from the last mask. {error}")


def format_photo_name(photo: Photo) -> str:
    """Return the last two path components, with any undecodable bytes replaced."""
    return "/".join(photo.file.parts[-2:]).encode(errors="replace").decode()


def _read_image(photo: Photo) -> Image.Image:
    return downscale_image(read_photo(photo.file, _MAX_IMAGE_SIDE // 2), _MAX_IMAGE_SIDE)


def _get_mask_size(image: Image.Image) -> tuple[int, int]:
    scale = min(1, MAX_MASK_SIDE / max(image.size))
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))


def _resize(label_map: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(label_map, size, interpolation=cv2.INTER_NEAREST_EXACT)
