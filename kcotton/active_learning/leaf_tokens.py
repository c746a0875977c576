"""Locates the leaf in a cluttered photo by DINOv2's patch tokens, which separate objects."""

from collections.abc import Callable

import numpy as np

from kcotton.active_learning.leaf_features import compute_radius, get_border
from kcotton.datasets.dataset import Photo
from kcotton.features.image_cache import ImageCache
from kcotton.image.decoding import Preprocessor
from kcotton.utils.backend import import_keras

_BACKBONE, _PREPROCESSOR = "dinov2_small", Preprocessor(224)
_RIDGE_PENALTY, _ITERATION_COUNT = 20, 3

type TokenReader = Callable[[Photo], np.ndarray]
"""Returns a photo's tokens, as `[rows, columns, width]` unit vectors."""


def load_token_reader(images: ImageCache) -> TokenReader:
    """Load and compile the backbone, which takes seconds and may download its weights."""
    import_keras()
    from kcotton.backbones.branch import MAP, slice_branch
    from kcotton.features.branch_cache import BranchSpec, open_branch, resolve_branch
    from kcotton.models.runner import Runner

    branch = open_branch(BranchSpec(_BACKBONE, _PREPROCESSOR.size, blend=True), images.cache)
    # `BranchFeatures` would pad each photo to a batch of 8.
    runner = Runner(slice_branch(resolve_branch(branch), [MAP]), batch=1)
    runner(np.zeros((1, _PREPROCESSOR.size, _PREPROCESSOR.size, 3)))

    def read_tokens(photo: Photo) -> np.ndarray:
        tokens = runner(images.get(photo, _PREPROCESSOR)[None])[0][0]
        return np.asarray(tokens / np.linalg.norm(tokens, axis=2, keepdims=True))

    return read_tokens


def compute_token_features(tokens: np.ndarray) -> np.ndarray:
    """Return `[rows, columns, features]`. Feature 0 scores the central object, from 0 to 1."""
    radius = compute_radius(tokens.shape)
    vectors = tokens.reshape(radius.size, -1) - tokens.mean((0, 1))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
    kernel = vectors @ vectors.T
    smoother = np.linalg.solve(kernel + _RIDGE_PENALTY * np.eye(radius.size), kernel)
    # Starting from a disk, ridge regression repeatedly gives similar tokens similar scores.
    scores = np.clip(0.5 + 4 * (0.65 - radius), 0, 1)
    for _ in range(_ITERATION_COUNT):
        scores = (smoother @ (scores.ravel() - scores.mean())).reshape(radius.shape)
        high, low = scores[radius < 0.35].mean(), np.median(scores[get_border(radius.shape)])
        scores = np.clip(0.5 + (2 * scores - high - low) / max(high - low, 1e-6), 0, 1)
    return np.dstack([scores, radius, 2 * tokens]).astype("float32")
