"""Samples and weights the photo views of each training epoch."""

from collections import defaultdict

import numpy as np

from kcotton.features.extract import View
from kcotton.image.synthesis import Synthesis
from kcotton.model_selection.split_table import SplitTable, compute_inverse_frequency_weights
from kcotton.recipe.schema import Recipe
from kcotton.tasks.factory import create_task
from kcotton.training.local_weights import compute_local_weights

# Each synthetic view costs one pass through the backbones, so their number is capped.
_MAX_SYNTHETIC_VIEWS: dict[Synthesis, int] = {"damage": 64, "mosaic": 16}
# With `augment.views=auto`: the views per photo, unless each class has this many distinct photos.
_AUTO_VIEW_COUNT, _MIN_UNAUGMENTED_CLASS_SIZE = 3, 64


class Sampler:
    """Gives each distinct photo the same number of views, however many files it has.

    A photo's files are its first views, and augmented views make up the rest.
    """

    def __init__(self, table: SplitTable, recipe: Recipe) -> None:
        self.task = create_task(table.schema, table.classes)
        """The task that `labels` belong to."""
        self.classes = table.classes
        self.labels = self.task.encode_labels(table.labels)
        self.declined_views = [View(photo) for photo in table.declined]
        self._photos = table.photos
        self.is_local = np.array([photo.local for photo in table.photos])
        self._balance_classes = recipe.train.class_weights
        rows = np.arange(len(self.labels))
        self._photo_ids = rows
        if recipe.train.weigh == "photo":
            # A photo with two labels counts once under each.
            texts, text_indices = np.unique(table.labels, return_inverse=True)
            self._photo_ids = table.copies * len(texts) + text_indices
        self.healthy = self.task.find_healthy_indices(recipe.not_sure.healthy)
        """The indices of the healthy classes."""
        self.is_healthy = self.task.is_healthy(self.labels, self.healthy)
        self._training_rows = table.get_rows("train", "val")
        self.views_per_photo = self._resolve_view_count(recipe, table)
        self.skips_augmentation = recipe.augment.views == "auto" and self.views_per_photo == 1
        """Whether `augment.views=auto` resolved to the unaugmented photos alone."""

    def _resolve_view_count(self, recipe: Recipe, table: SplitTable) -> int:
        """Return `augment.views`, with `auto` resolved from the size of the smallest class.

        Each view costs a pass through the backbones. All classes get the same count, since a head
        would otherwise learn the artifacts of augmentation as evidence for a class.
        """
        if recipe.augment.views != "auto":
            return recipe.augment.views
        if recipe.finetune.blocks or recipe.distil.student:
            return _AUTO_VIEW_COUNT
        rows = self._training_rows
        photo_strata = np.unique([self.get_strata(rows), table.copies[rows]], axis=1)[0]
        min_class_size = np.unique_counts(photo_strata).counts.min()
        return 1 if min_class_size >= _MIN_UNAUGMENTED_CLASS_SIZE else _AUTO_VIEW_COUNT

    def scale_batch_size(self, batch_size: int) -> int:
        """Return the batch size that keeps an epoch's step count when augmentation is skipped."""
        return -(-batch_size // _AUTO_VIEW_COUNT) if self.skips_augmentation else batch_size

    def get_strata(self, rows: np.ndarray) -> np.ndarray:
        """Return the index of the class or grade under which each of `rows` is balanced."""
        return self.task.get_strata(self.labels[rows])

    def get_plain_views(self, rows: np.ndarray) -> list[View]:
        return [View(self._photos[row]) for row in rows]

    def get_all_views(self, rows: np.ndarray) -> list[View]:
        """Return every view that an epoch over `rows` may sample."""
        return [
            View(self._photos[row], number)
            for options in self._list_views_by_photo(rows)
            for row, number in options
        ]

    def get_synthetic_views(self, rows: np.ndarray, synthesis: Synthesis) -> list[View]:
        """Return those of the dataset's synthetic views whose source photo is in `rows`.

        Their sources are views that training caches anyway. All folds share the same selection.
        """
        candidates = self._training_rows
        if synthesis == "damage" or self.is_healthy[candidates].any():
            candidates = candidates[self.is_healthy[candidates]]
        # Each photo is used once before any is used twice, and taught photos come first.
        ranked = sorted(
            (rank, not self.is_local[row], row, number)
            for options in self._list_views_by_photo(candidates)
            for rank, (row, number) in enumerate(options[: self.views_per_photo])
        )
        allowed_rows = set(rows.tolist())
        return [
            View(self._photos[row], number, synthesis)
            for *_, row, number in ranked[: _MAX_SYNTHETIC_VIEWS[synthesis]]
            if row in allowed_rows
        ]

    def sample_epoch(
        self, rows: np.ndarray, seed: list[int], resample: bool = False
    ) -> tuple[list[View], np.ndarray]:
        """Return shuffled views and their rows. `resample` samples new, uncached augmentations."""
        rng = np.random.default_rng(seed)
        sampled_views = []
        for photo_views in self._list_views_by_photo(rows):
            indices = rng.permutation(len(photo_views))[: self.views_per_photo]
            for draw_index, view_index in enumerate(indices):
                row, number = photo_views[view_index]
                if resample:
                    number = int(rng.integers(1, 2**31)) if draw_index else 0
                sampled_views.append((row, number))
        order = rng.permutation(np.array(sampled_views))
        return [View(self._photos[row], number) for row, number in order.tolist()], order[:, 0]

    def compute_loss_weights(self, rows: np.ndarray) -> np.ndarray:
        """Return the loss weight of each of `rows`.

        With `train.class_weights`, each class sums to 1, and its local photos keep their share.
        """
        strata = self.get_strata(rows)
        weights = compute_local_weights(strata, self.is_local[rows])
        if self._balance_classes:
            weights /= np.bincount(strata, weights)[strata]
        return weights

    def compute_photo_weights(self, rows: np.ndarray) -> np.ndarray:
        """Return a weight for each of `rows`, such that each distinct photo's sum to 1."""
        return compute_inverse_frequency_weights(self._photo_ids[rows])

    def _list_views_by_photo(self, rows: np.ndarray) -> list[list[tuple[int, int]]]:
        """Return the `(row, view number)` pairs of each distinct photo in `rows`."""
        rows_by_photo: dict[int, dict[str, int]] = defaultdict(dict)
        for row in rows.tolist():
            # Identical files are one view.
            rows_by_photo[self._photo_ids[row]].setdefault(self._photos[row].digest, row)
        views_by_photo = []
        for by_digest in rows_by_photo.values():
            file_rows = list(by_digest.values())
            view_count = max(len(file_rows), self.views_per_photo)
            views_by_photo.append(
                [
                    (file_rows[index % len(file_rows)], index // len(file_rows))
                    for index in range(view_count)
                ]
            )
        return views_by_photo
