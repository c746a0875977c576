"""Proposes the label map of a photo, and learns from the masks that the user has saved."""

import contextlib
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPClassifier

from kcotton.active_learning.leaf_features import (
    blur,
    compute_leaf_features,
    compute_lesion_features,
    estimate_leaf,
    has_plain_background,
    resize_like,
    resize_to_area,
    snap_to_edges,
)
from kcotton.active_learning.leaf_tokens import (
    TokenReader,
    compute_token_features,
    load_token_reader,
)
from kcotton.active_learning.mask_selection import MaskSelector, SeverityEstimate
from kcotton.annotations.label_maps import (
    BACKGROUND,
    IGNORE,
    LEAF,
    LESION,
    convert_lesion_mask,
    has_outline,
)
from kcotton.datasets.dataset import Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.features.image_cache import OVERVIEW, ImageCache
from kcotton.image.decoding import Preprocessor
from kcotton.utils.errors import KcottonError
from kcotton.utils.progress import log_info, log_warning

_DETAIL = Preprocessor(512)
# Image areas in pixels: of a proposal, of the leaf classifier's input, and of a severity estimate.
_PROPOSAL_AREA, _LEAF_AREA, _THUMBNAIL_AREA = 448**2, 96**2, 144**2
_SAMPLES_PER_MASK, _MAX_TRAINING_MASKS = 3000, 60
_STEP_COUNT, _BATCH_SIZE = 600, 256
_BACKGROUND_SAMPLE_SIZE = 15
# How far a contour may move to an edge, in pixels at `_LEAF_AREA`. Tokens are coarser than pixels.
_PIXEL_MARGIN, _TOKEN_MARGIN = 1.5, 5.0


class _Samples(NamedTuple):
    """Training pixels or tokens, with their targets."""

    features: np.ndarray
    targets: np.ndarray


class _TrainingMask(NamedTuple):
    label_map: np.ndarray
    leaf_samples: _Samples | None
    lesion_samples: _Samples


class MaskAssistant:
    """Selects the photos worth outlining, and proposes their label maps.

    Two small pixel classifiers, for the leaf and for its lesions, learn from the saved masks.
    Until they have examples, GrabCut and a hue threshold replace them. If most
    photos have a cluttered background, the constructor loads DINOv2, whose tokens locate the leaf.
    All methods are thread-safe.

    Args:
        photos: The candidates, with `digest` and `aspect` from `ImageCache.scan_dataset`. A
            `label` may be empty.
        images: The cache that decodes them.
        schema: How to parse their labels. By default each is one class.
        healthy_classes: The classes without disease. By default they are found by name.
        seed: Selects the candidates that are compared.
    """

    def __init__(
        self,
        photos: Sequence[Photo],
        images: ImageCache,
        schema: LabelSchema | None = None,
        healthy_classes: Collection[str] | None = None,
        seed: int = 0,
    ) -> None:
        self._photos = {photo.digest: photo for photo in photos}
        self._images = images
        self._selector = MaskSelector(
            photos, images, self._estimate_severity, schema, healthy_classes, seed
        )
        self._training_masks: dict[str, _TrainingMask] = {}
        self._initial_leaves: dict[str, np.ndarray] = {}
        self._leaf_model: Ridge | MLPClassifier | None = None
        self._lesion_classifier: MLPClassifier | None = None
        self._update_lock = threading.Lock()
        self._read_tokens = self._load_token_reader()

    def select_next(
        self, masks: Mapping[str, np.ndarray], excluded: Collection[str] = ()
    ) -> Photo | None:
        """Return the next photo to outline, given the saved `masks` and `excluded` digests."""
        return self._selector.select_next(masks, excluded)

    def propose(self, photo: Photo) -> np.ndarray:
        """Return a label map with the photo's aspect ratio and about 200,000 pixels."""
        pixels = self._read_pixels(photo, _DETAIL, _PROPOSAL_AREA)
        leaf = self._predict_leaf(photo, pixels)
        lesions = blur(self._predict_lesions(pixels, leaf), 1) > 0.5
        return convert_lesion_mask(lesions & leaf, leaf)

    def update(self, masks: Mapping[str, np.ndarray]) -> None:
        """Refit on `masks`: all saved label maps, of any size, by digest. Others are forgotten."""
        with self._update_lock:
            digests = [digest for digest in masks if digest in self._photos]
            self._training_masks = {
                digest: self._sample_mask(self._photos[digest], masks[digest])
                for digest in sorted(digests[-_MAX_TRAINING_MASKS:])
            }
            training_masks = self._training_masks.values()
            fit_leaf_model = _fit_regressor if self._read_tokens else _fit_classifier
            self._leaf_model = fit_leaf_model(
                [mask.leaf_samples for mask in training_masks if mask.leaf_samples]
            )
            self._lesion_classifier = _fit_classifier(
                [mask.lesion_samples for mask in training_masks]
            )

    def _load_token_reader(self) -> TokenReader | None:
        """Return None if most backgrounds are plain, or if the backbone cannot be loaded."""
        is_plain = []
        for digest in sorted(self._photos)[:_BACKGROUND_SAMPLE_SIZE]:
            with contextlib.suppress(KcottonError):  # The file was modified after the scan.
                pixels = self._images.get(self._photos[digest], OVERVIEW)
                is_plain.append(has_plain_background(pixels))
        if 2 * sum(is_plain) >= len(is_plain):
            return None
        log_info("Most photos have no plain background, so DINOv2 will help to find the leaf.")
        try:
            return load_token_reader(self._images)
        except KcottonError as error:
            log_warning(f"Leaves will be found by their colour alone. {error}")
            return None

    def _read_pixels(self, photo: Photo, preprocessor: Preprocessor, area: int) -> np.ndarray:
        return resize_to_area(self._images.get(photo, preprocessor), area, photo.aspect)

    def _get_initial_leaf(self, photo: Photo) -> np.ndarray:
        if photo.digest not in self._initial_leaves:
            pixels = self._read_pixels(photo, OVERVIEW, _LEAF_AREA)
            self._initial_leaves[photo.digest] = estimate_leaf(pixels)
        return self._initial_leaves[photo.digest]

    def _compute_leaf_features(self, photo: Photo) -> np.ndarray:
        pixels = self._read_pixels(photo, _DETAIL, _PROPOSAL_AREA // 2)
        return compute_leaf_features(pixels, self._get_initial_leaf(photo))

    def _predict_leaf(self, photo: Photo, pixels: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the leaf, at the size of `pixels`."""
        scores = initial_leaf = self._get_initial_leaf(photo)
        margin = _PIXEL_MARGIN
        model = self._leaf_model
        if self._read_tokens and (model is not None or not has_plain_background(pixels)):
            features = compute_token_features(self._read_tokens(photo))
            scores = features[..., 0] if model is None else _predict_scores(model, features)
            scores, margin = resize_like(scores, initial_leaf), _TOKEN_MARGIN
        elif model is not None:
            scores = blur(_predict_scores(model, self._compute_leaf_features(photo)), 1)
        is_empty = (scores > 0.5).mean() < 0.02
        return snap_to_edges(pixels, initial_leaf if is_empty else scores > 0.5, margin)

    def _predict_lesions(self, pixels: np.ndarray, leaf: np.ndarray) -> np.ndarray:
        """Return each pixel's probability of being a lesion, which is 0 outside `leaf`."""
        features = compute_lesion_features(pixels, leaf)
        probabilities = features[..., 0] * leaf
        if (classifier := self._lesion_classifier) is not None and leaf.any():
            # The first masks show only some diseases, so the hue prior keeps part of the weight.
            weight = 1 - 0.45 / max(1, len(self._training_masks))
            learned = _predict_scores(classifier, features[leaf])
            probabilities[leaf] += weight * (learned - probabilities[leaf])
        return np.asarray(probabilities)

    def _estimate_severity(self, photo: Photo) -> SeverityEstimate:
        pixels = self._read_pixels(photo, OVERVIEW, _THUMBNAIL_AREA)
        leaf = snap_to_edges(pixels, self._get_initial_leaf(photo), _PIXEL_MARGIN)
        probabilities = self._predict_lesions(pixels, leaf)[leaf]
        leaf_area = max(1, len(probabilities))
        return SeverityEstimate(
            severity=float((probabilities > 0.5).sum() / leaf_area),
            uncertainty=float(np.minimum(probabilities, 1 - probabilities).sum() / leaf_area),
        )

    def _sample_leaf(self, photo: Photo, label_map: np.ndarray) -> _Samples:
        if self._read_tokens:
            features = compute_token_features(self._read_tokens(photo))
            in_leaf = np.isin(label_map, (LEAF, LESION)).astype("float32")
            shares = cv2.resize(in_leaf, features.shape[1::-1], interpolation=cv2.INTER_AREA)
            return _Samples(features.reshape(shares.size, -1), shares.ravel())
        features = self._compute_leaf_features(photo)
        labels = _resize_labels(label_map, features)
        return _sample_pixels(features, labels != BACKGROUND, labels != IGNORE)

    def _sample_mask(self, photo: Photo, label_map: np.ndarray) -> _TrainingMask:
        cached = self._training_masks.get(photo.digest)
        if cached and np.array_equal(cached.label_map, label_map):
            return cached
        leaf_samples = self._sample_leaf(photo, label_map) if has_outline(label_map) else None
        pixels = self._read_pixels(photo, _DETAIL, _PROPOSAL_AREA // 2)
        labels = _resize_labels(label_map, pixels)
        leaf = np.isin(labels, (LEAF, LESION))
        if not has_outline(label_map):
            leaf |= snap_to_edges(pixels, self._get_initial_leaf(photo), _PIXEL_MARGIN)
        features = compute_lesion_features(pixels, leaf)
        lesion_samples = _sample_pixels(features, labels == LESION, leaf)
        return _TrainingMask(label_map.copy(), leaf_samples, lesion_samples)


def _resize_labels(label_map: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return cv2.resize(label_map, reference.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def _sample_pixels(features: np.ndarray, targets: np.ndarray, is_known: np.ndarray) -> _Samples:
    indices = np.random.default_rng(0).permutation(np.flatnonzero(is_known))[:_SAMPLES_PER_MASK]
    return _Samples(features.reshape(targets.size, -1)[indices], targets.ravel()[indices])


def _predict_scores(model: Ridge | MLPClassifier, features: np.ndarray) -> np.ndarray:
    rows = features.reshape(-1, features.shape[-1])
    scores = model.predict(rows) if isinstance(model, Ridge) else model.predict_proba(rows)[:, 1]
    return np.asarray(scores).reshape(features.shape[:-1])


def _fit_regressor(samples: Sequence[_Samples]) -> Ridge | None:
    if not samples:
        return None
    return Ridge(alpha=4).fit(*map(np.concatenate, zip(*samples, strict=True)))


def _fit_classifier(samples: Sequence[_Samples]) -> MLPClassifier | None:
    """Fit for `_STEP_COUNT` steps, or return None if `samples` lack either class."""
    if not samples:
        return None
    features, targets = map(np.concatenate, zip(*samples, strict=True))
    if min(targets.sum(), (~targets).sum()) < 10:
        return None
    indices = np.random.default_rng(0).integers(len(targets), size=_STEP_COUNT * _BATCH_SIZE)
    classifier = MLPClassifier(
        (32,),
        alpha=0.05,
        batch_size=_BATCH_SIZE,
        learning_rate_init=0.005,
        shuffle=False,
        random_state=0,
    )
    return classifier.partial_fit(features[indices], targets[indices], classes=[False, True])
