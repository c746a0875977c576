"""A scikit-learn transformer from photos to a pretrained backbone's features."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from kcotton.features.image_cache import ImageCache, parse_photo_rows
from kcotton.recipe.loader import apply_settings
from kcotton.recipe.schema import Recipe
from kcotton.utils import backend
from kcotton.utils.environment import read_environment
from kcotton.utils.errors import KcottonError

if TYPE_CHECKING:
    import keras

    from kcotton.features.branch_cache import BranchSpec


class FeatureExtractor(TransformerMixin, BaseEstimator):
    """Transform photos into the features of a frozen, pretrained backbone.

    It learns nothing, so it cannot leak between folds. It shares the feature cache with training,
    so each photo passes through the backbone once.

    Args:
        backbone: A catalog name, a preset URL or a preset directory, as in `model.backbones`.
        image_size: The height and width, in pixels, to which photos are resized.
        taps: The backbone's outputs to concatenate. `"pooled"` is the mean of its last feature
            map, and `"middle1"` to `"middle3"` are means of earlier blocks. A transformer also has
            `"class_token"` and `"spread"`.
        weights: A local copy of the backbone's weights, to use instead of the published ones.

    Returns:
        A transformer whose `transform` returns a float32 array of shape `(photos, features)`.

    Example:
        >>> pipeline = make_pipeline(kcotton.FeatureExtractor("dinov2_small"), LogisticRegression())
        >>> groups = kcotton.find_groups(paths)
        >>> cross_val_score(pipeline, paths, labels, groups=groups, cv=GroupKFold())
    """

    def __init__(
        self,
        backbone: str | os.PathLike[str] = "dinov2_small",
        *,
        image_size: int = 224,
        taps: str | Sequence[str] = "pooled",
        weights: str | os.PathLike[str] | None = None,
    ) -> None:
        self.backbone = backbone
        self.image_size = image_size
        self.taps = taps
        self.weights = weights

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Validate the parameters and return `self`. `X` and `y` are ignored."""
        self._open_branch()
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return one row of features per photo.

        Args:
            X: A sequence of paths, PIL images or RGB arrays; an array of shape
                `(photos, height, width, 3)`; or a table with one column of paths.

        Raises:
            KcottonError: If a photo is unreadable. The message names it.
        """
        inputs = parse_photo_rows(X)
        branch, taps = self._open_branch()
        from kcotton.features.extract import BranchFeatures, View

        images = ImageCache(read_environment().cache)
        views = [View(photo) for photo in images.scan_inputs(inputs)]
        features = BranchFeatures(branch, taps, images)
        features.cache_features(views)
        return np.hstack([features.get(tap, views) for tap in taps])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the column names, such as `dinov2_small_pooled_0`."""
        branch, taps = self._open_branch()
        names = [
            f"{branch.name}_{tap}_{index}"
            for tap in taps
            for index in range(branch.get_layer(tap).output.shape[-1])
        ]
        return np.array(names, dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit, tags.input_tags.string = False, True
        return tags

    def _open_branch(self) -> tuple["keras.Model", list[str]]:
        """Return the branch and the validated names of `taps`."""
        if not isinstance(self.backbone, str | os.PathLike):
            raise KcottonError(
                f"`backbone` must be one name or path. Received: backbone={self.backbone!r}"
            )
        # A recipe's validation suggests a correction for a misspelled name.
        settings = {"model.backbones": [os.fspath(self.backbone)], "model.size": self.image_size}
        model = apply_settings(Recipe(), settings).model
        backend.import_keras()
        from kcotton.backbones.branch import list_vector_taps
        from kcotton.features.branch_cache import BranchSpec

        weights = os.fspath(self.weights) if self.weights else None
        spec = BranchSpec(model.backbones[0], model.size, weights)
        branch = _open_shared_branch(spec, spec.compute_key(), read_environment().cache)
        taps = [self.taps] if isinstance(self.taps, str) else list(self.taps)
        available_taps = list_vector_taps(branch)
        if not taps or not set(taps) <= set(available_taps):
            raise KcottonError(
                f"`taps` must name one or more of {available_taps}. Received: taps={self.taps!r}"
            )
        return branch, taps


# Cross-validation clones the transformer for each fold, and the clones share one compiled branch.
@functools.lru_cache(maxsize=2)
def _open_shared_branch(spec: "BranchSpec", key: str | None, cache: Path) -> "keras.Model":
    """Open the branch of `spec`. `key` invalidates the LRU entry when local weights change."""
    from kcotton.features.branch_cache import open_branch

    return open_branch(spec, cache)
