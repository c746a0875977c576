"""A frozen branch's taps for any view of any photo, read from the cache where possible."""

from collections.abc import Sequence
from functools import cached_property
from itertools import batched
from typing import NamedTuple
from weakref import WeakKeyDictionary

import cv2
import keras
import numpy as np

from kcotton.backbones.branch import PHOTO, slice_branch
from kcotton.datasets.dataset import Photo
from kcotton.features.branch_cache import compute_tap_digests, is_transformer, resolve_branch
from kcotton.features.image_cache import ImageCache
from kcotton.features.store import FeatureStore
from kcotton.image.augmentation import augment_image
from kcotton.image.decoding import Preprocessor
from kcotton.image.synthesis import SYNTHESIS_VERSION, Synthesis, synthesize_image
from kcotton.models import bfloat16
from kcotton.models.runner import Runner
from kcotton.recipe.schema import Augment
from kcotton.utils import distributed
from kcotton.utils.environment import Cluster
from kcotton.utils.files import compute_fingerprint
from kcotton.utils.parallel import map_in_threads
from kcotton.utils.progress import show_progress

# Compiling takes seconds, and `teach` reads the same taps for the old model and for the new one.
_RUNNERS: WeakKeyDictionary[keras.Model, dict[tuple[str, ...], Runner]] = WeakKeyDictionary()
_MAX_FLOAT16 = 65000


class View(NamedTuple):
    """A photo, or one of its augmented or synthetic versions."""

    photo: Photo
    number: int = 0
    """0 is the unaugmented photo."""
    synthesis: Synthesis | None = None
    """What is rendered from the photo after its augmentation."""

    @property
    def seed(self) -> list[int]:
        """The augmentation seed. It uses the original's digest, so an archived copy shares it."""
        return [int(self.photo.origin.digest[:15], 16), self.number]


class BranchFeatures:
    """Reads some taps of one branch, and computes those that the cache lacks.

    Each tap has a store, named by the tap's digest, the enhancement and the precision. Its keys
    identify a photo's pixels and the augmentation.
    """

    def __init__(
        self,
        branch: keras.Model,
        taps: Sequence[str],
        images: ImageCache,
        augmentation: Augment = Augment(),
        enhance: bool = False,
    ) -> None:
        self._branch, self._images, self._augmentation = branch, images, augmentation
        self._preprocessor = Preprocessor(branch.input_shape[1], enhance)
        # Defaults are not validated, so `25` would differ from the `25.0` of a stored recipe.
        settings = Augment.model_validate(dict(augmentation)).model_dump(exclude={"views"})
        self._augmentation_digest = compute_fingerprint("edits-2", settings)[:10]
        uses_bfloat16 = is_transformer(branch) and bfloat16.is_bfloat16_faster()
        self._digests = compute_tap_digests(branch, sorted(set(taps) - {PHOTO}))
        self._stores = {}
        for tap, digest in self._digests.items():
            description = f"{branch.name} {tap} at {self._preprocessor.size} px"
            if enhance:
                description += ", enhanced"
            if uses_bfloat16:
                description += ", in bfloat16"
            name = compute_fingerprint("features-4", digest, enhance, uses_bfloat16)
            self._stores[tap] = FeatureStore(images.cache, name, description)

    @cached_property
    def _runner(self) -> Runner:
        """The compiled model of the requested taps, built on the first cache miss."""
        runners = _RUNNERS.setdefault(self._branch, {})
        key = tuple(self._digests.values())
        if key not in runners:
            model = slice_branch(resolve_branch(self._branch), list(self._digests))
            runners[key] = Runner(model, bfloat16_branches=[model])
        return runners[key]

    def cache_features(self, views: Sequence[View], cluster: Cluster = Cluster()) -> None:
        """Compute and cache the missing features of `views`, once per distinct cache key."""
        views_by_key = {self._get_key(view): view for view in views}
        if self._preprocessor.enhance:
            self._images.enhance_photos([view.photo for view in views], self._preprocessor)
        if cluster.size > 1:
            shard = sorted(views_by_key.items())[cluster.rank :: cluster.size]
            self._compute_missing(dict(shard))
            distributed.synchronize_processes()
        self._compute_missing(views_by_key)

    def get(self, tap: str, views: Sequence[View]) -> np.ndarray:
        """Return one tap for each view: photos in uint8, maps in float16, vectors in float32."""
        if tap == PHOTO:
            return np.stack([self._render_view(view) for view in views])
        values = [self._stores[tap].get(self._get_key(view)) for view in views]
        for index, (view, value) in enumerate(zip(views, values, strict=True)):
            if value is None:
                values[index] = self._compute_batch([view], [self._render_view(view)])[tap][0]
        return np.array(values)

    def _compute_missing(self, views_by_key: dict[str, View]) -> None:
        missing_keys = set().union(
            *(store.find_missing_keys(views_by_key) for store in self._stores.values())
        )
        views = [view for key, view in views_by_key.items() if key in missing_keys]
        if not views:
            return
        batch_size = self._runner.batch
        view_batches = batched(views, batch_size)
        pixel_batches = batched(
            map_in_threads(self._render_view, views, 2 * batch_size), batch_size
        )
        with show_progress(f"Features of {self._branch.name}", len(views)) as advance:
            for view_batch, pixel_batch in zip(view_batches, pixel_batches, strict=True):
                self._compute_batch(view_batch, pixel_batch)
                advance(len(view_batch))

    def _compute_batch(
        self, views: Sequence[View], pixels: Sequence[np.ndarray]
    ) -> dict[str, np.ndarray]:
        taps = dict(zip(self._stores, self._runner(np.stack(pixels)), strict=True))
        for tap, values in taps.items():
            # Maps are a hundred times the size of vectors, so they are stored in half precision.
            if values.ndim > 2:
                taps[tap] = values = values.clip(-_MAX_FLOAT16, _MAX_FLOAT16).astype("float16")
            self._stores[tap].put(dict(zip(map(self._get_key, views), values, strict=True)))
        return taps

    def _get_key(self, view: View) -> str:
        key = self._images.get_pixel_key(view.photo)
        if not view.number and not view.synthesis:
            return key
        # The original's digest seeds the augmentation and the synthesis.
        if key != view.photo.origin.digest:
            key += f":{view.photo.origin.digest}"
        if view.number:
            key += f":{self._augmentation_digest}:{view.number}"
        return f"{key}:{view.synthesis}-{SYNTHESIS_VERSION}" if view.synthesis else key

    def _render_view(self, view: View) -> np.ndarray:
        pixels = self._images.get(view.photo, self._preprocessor)
        if view.number:
            pixels = augment_image(pixels, self._augmentation, view.seed)
        return synthesize_image(pixels, view.synthesis, view.seed) if view.synthesis else pixels


def cast_to_float32(values: np.ndarray) -> np.ndarray:
    """Convert float16 with OpenCV, which is several times faster than NumPy."""
    if values.dtype != "float16":
        return values
    return cv2.add(values.reshape(len(values), -1), 0, dtype=cv2.CV_32F).reshape(values.shape)
