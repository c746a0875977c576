"""A saved model that reads its branches' features from the cache, which training shares."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kcotton.datasets.dataset import Photo
from kcotton.features.extract import BranchFeatures, View, cast_to_float32
from kcotton.features.image_cache import ImageCache, parse_photo_rows
from kcotton.inference.gallery import compute_embeddings
from kcotton.models.classifier import Classifier, get_vector_taps
from kcotton.models.head import Tap, apply_head, get_head_taps
from kcotton.tasks.scores import Scores
from kcotton.utils import backend
from kcotton.utils.environment import read_environment

_BATCH_SIZE = 64


def compute_model_embeddings(
    keras_file: Path, photos: Any, cache: Path | None = None
) -> np.ndarray:
    """Return the embeddings of shape `(photos, features)` that a saved model compares photos by.

    Args:
        keras_file: A run's `model.keras`.
        photos: A sequence of paths, file contents, PIL images or RGB arrays.
        cache: The cache directory, if not the environment's.

    Raises:
        KcottonError: If a photo is unreadable. The message names it.
    """
    images = ImageCache(cache or read_environment().cache)
    views = [View(photo) for photo in images.scan_inputs(parse_photo_rows(photos))]
    classifier = Classifier.load(keras_file)
    taps = get_vector_taps(classifier.branches)
    extractors = _prepare_extractors(classifier, taps, views, images)
    return compute_embeddings([extractors[tap.branch].get(tap.name, views) for tap in taps])


def compute_scores_and_embeddings(
    classifier: Classifier, photos: Sequence[Photo], images: ImageCache
) -> tuple[Scores, np.ndarray]:
    """Return the model's scores and an embedding for each scanned photo.

    Each photo goes through the branches once, however often it is suggested, reviewed or taught.
    """
    vectors = get_vector_taps(classifier.branches)
    taps = list(dict.fromkeys([*get_head_taps(classifier.head), *vectors]))
    views = [View(photo) for photo in photos]
    extractors = _prepare_extractors(classifier, taps, views, images)

    scores, embeddings = [], []
    for batch in batched(views, _BATCH_SIZE):
        values = {tap: cast_to_float32(extractors[tap.branch].get(tap.name, batch)) for tap in taps}
        with backend.disable_gradients():
            output = classifier.compute_scores(values, apply_head(classifier.head, values))
        scores.append(keras.ops.convert_to_numpy(output))
        embeddings.append(compute_embeddings([values[tap] for tap in vectors]))
    return Scores(np.concatenate(scores), task=classifier.task), np.concatenate(embeddings)


def _prepare_extractors(
    classifier: Classifier, taps: Sequence[Tap], views: Sequence[View], images: ImageCache
) -> dict[str, BranchFeatures]:
    """Return an extractor per branch name, with `taps` cached for all `views`."""
    extractors = {}
    for branch in classifier.branches:
        names = [tap.name for tap in taps if tap.branch == branch.name]
        extractor = BranchFeatures(branch, names, images, enhance=classifier.preprocessor.enhance)
        extractor.cache_features(views)
        extractors[branch.name] = extractor
    return extractors
