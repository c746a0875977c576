"""Fits one segmenter on cached maps, and predicts label maps with it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import cv2
import keras
import numpy as np
from keras import ops

from kcotton.annotations.label_maps import IGNORE, LESION, NOT_LESION
from kcotton.backbones.branch import add_scale_taps
from kcotton.features.branch_cache import resolve_branch
from kcotton.features.extract import BranchFeatures, View
from kcotton.image.augmentation import augment_image
from kcotton.layers.core import Tensor
from kcotton.model_selection.split_table import SplitTable
from kcotton.models.head import adapt_head, get_head_taps
from kcotton.models.runner import Runner
from kcotton.models.segmenter import build_segmenter
from kcotton.recipe.schema import Phase, Recipe
from kcotton.tasks.factory import create_task
from kcotton.training.batches import Batch, BatchDataset
from kcotton.training.encoder import Encoder, Resources
from kcotton.training.loop import compile_model, fit_phase
from kcotton.training.objectives import Loss
from kcotton.training.schedule import get_training_state, set_training_state
from kcotton.training.segmentation_cells import CellSample, sample_cells
from kcotton.utils.parallel import limit_blas_threads
from kcotton.utils.progress import show_progress

# Chosen on coffee leaves with 20 masks.
_PHASE = Phase(batch=4, rate=1e-2, decay=0.05)
_ADAPT_VIEW_COUNT = 16
# Healthy photos are negative examples without a mask. Their count, relative to `severity.views`.
_HEALTHY_FRACTION = 0.15
# Each step reads one of a view's chunks of cells.
_CELLS_PER_CHUNK, _CHUNK_COUNT = 512, 6
# A view's sample takes about 1.6 MB.
_MAX_CACHED_VIEWS = 400


def compute_segmentation_loss(targets: Tensor, logits: Tensor) -> Tensor:
    """Return cross-entropy plus lesion Dice loss (Milletari et al. 2016, arXiv:1606.04797).

    `logits` is `[batch, rows, columns, 3]`. `targets` has a fourth channel, for `NOT_LESION`.
    A pixel's targets sum to its weight, so an ignored pixel adds nothing to either term.
    """
    probabilities = ops.softmax(logits)
    predicted, true = probabilities[..., LESION], targets[..., LESION]
    allowed = ops.concatenate([probabilities, 1 - predicted[..., None]], axis=-1)
    cross_entropy = -ops.mean(ops.sum(targets * ops.log(allowed + 1e-6), axis=-1), axis=(1, 2))
    # Over the whole batch, since a healthy leaf alone has no lesion to overlap.
    weights = ops.sum(targets, axis=-1)
    dice = (2 * ops.sum(predicted * true) + 1) / (
        ops.sum(weights * predicted * predicted + true * true / (weights + 1e-6)) + 1
    )
    return cross_entropy + 1 - dice


class SegmenterTrainer:
    """One compiled segmenter. `true_maps` holds the square label map of each row to train on."""

    def __init__(
        self,
        recipe: Recipe,
        table: SplitTable,
        true_maps: Mapping[int, np.ndarray],
        branches: Sequence[keras.Model],
        resources: Resources,
    ) -> None:
        self._recipe, self._table, self._true_maps = recipe, table, true_maps
        self._views_per_photo = -(-recipe.severity.views // len(true_maps))
        self._healthy_rows = self._sample_healthy_rows()
        self._get_sample = lru_cache(_MAX_CACHED_VIEWS)(self._sample_view)
        self.branches = [add_scale_taps(resolve_branch(branch)) for branch in branches]
        keras.utils.set_random_seed(recipe.split.seed)
        self._models = build_segmenter(self.branches)
        self.segmenter = self._models.dense
        self._taps = get_head_taps(self.segmenter)

        enhance, extractors = recipe.model.enhance and not recipe.distil.student, {}
        for branch in self.branches:
            names = [tap.name for tap in self._taps if tap.branch == branch.name]
            extractors[branch.name] = BranchFeatures(
                branch, names, resources.images, recipe.augment, enhance
            )
        self._encoder = Encoder(self.branches, extractors)
        compile_model(self._models.sampled, [Loss(compute_segmentation_loss)], _PHASE)
        self._initial_state = get_training_state(self._models.sampled)
        self._runner = Runner(self.segmenter, batch=1)

    def fit(self, rows: np.ndarray, steps: int, name: str) -> None:
        """Train from the initial weights on the masks of `rows`."""
        view_keys = [
            (row, index) for row in rows.tolist() for index in range(self._views_per_photo)
        ]
        view_keys += [(row, 0) for row in self._healthy_rows.tolist()]
        self._encoder.cache_features([self._get_view(*view_key) for view_key in view_keys])
        set_training_state(self._models.sampled, self._initial_state)
        adapt_views = [self._get_view(row, 0) for row in rows[:_ADAPT_VIEW_COUNT]]
        adapt_head(self.segmenter, self._encoder.read_taps(self._taps, adapt_views))
        phase = _PHASE.model_copy(update={"epochs": max(1, steps * _PHASE.batch // len(view_keys))})

        def get_epoch_dataset(epoch_index: int) -> BatchDataset:
            rng = np.random.default_rng([self._recipe.split.seed, epoch_index])
            order = rng.permutation(view_keys)
            return BatchDataset(
                lambda indices: self._load_batch(order[indices].tolist(), epoch_index),
                np.ones(len(view_keys)),
                phase.batch,
            )

        with (
            show_progress(f"Learning the masks, {name}", phase.epochs) as advance,
            limit_blas_threads(),
        ):
            fit_phase(self._models.sampled, get_epoch_dataset, None, phase, advance)

    def predict_logits(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the `[rows, columns, 3]` logits of each of `rows`."""
        views = [self._get_view(row, 0) for row in rows]
        self._encoder.cache_features(views)
        for view in views:
            yield self._runner(*self._encoder.read_taps(self._taps, [view]))[0][0]

    def _sample_healthy_rows(self) -> np.ndarray:
        """Return healthy training rows that share no group with a masked row."""
        table, rows = self._table, self._table.get_rows("train")
        task = create_task(table.schema, table.classes)
        healthy = task.find_healthy_indices(self._recipe.not_sure.healthy)
        is_healthy = task.is_healthy(task.encode_labels(table.labels[rows]), healthy)
        masked_units = table.units[list(self._true_maps)]
        is_independent = ~np.isin(table.units[rows], masked_units) & ~table.conflicts[rows]
        count = round(_HEALTHY_FRACTION * self._recipe.severity.views)
        return table.sample_balanced_rows(rows[is_healthy & is_independent], count)

    def _get_view(self, row: int, view_index: int) -> View:
        return View(self._table.photos[row], view_index)

    def _load_batch(self, view_keys: list[list[int]], epoch_index: int) -> Batch:
        start = epoch_index % _CHUNK_COUNT * _CELLS_PER_CHUNK
        chunk, examples = slice(start, start + _CELLS_PER_CHUNK), []
        for view_key in view_keys:
            coarse_maps, cells = self._get_sample(*view_key)
            examples.append([*coarse_maps, *cells.get_chunk(chunk)])
        *inputs, targets = map(np.stack, zip(*examples, strict=True))
        return Batch(inputs, [targets])

    def _sample_view(self, row: int, view_index: int) -> tuple[list[np.ndarray], CellSample]:
        """Return the view's coarse maps, and a sample of its cells."""
        view = self._get_view(row, view_index)
        *maps, pixels = (values[0] for values in self._encoder.read_taps(self._taps, [view]))
        coarse_map_count = self._models.coarse_map_count
        return maps[:coarse_map_count], sample_cells(
            maps[coarse_map_count:],
            pixels,
            self._render_target(row, view),
            self._models.context_size,
            _CELLS_PER_CHUNK * _CHUNK_COUNT,
            np.random.default_rng(view.seed),
        )

    def _render_target(self, row: int, view: View) -> np.ndarray:
        """Return each label's fraction of each output, scaled to 0-255."""
        output_size = self.segmenter.output.shape[1:3]
        label_map = (
            self._true_maps[row] if row in self._true_maps else np.full(output_size, NOT_LESION)
        )
        fractions = (np.eye(IGNORE + 1, IGNORE, dtype="uint8") * 255).take(label_map, axis=0)
        if view.number:
            # The photo's border is a reflection, which is ignored: it is not the leaf in focus.
            fractions = augment_image(
                fractions,
                self._recipe.augment,
                view.seed,
                is_mask=True,
                border_mode=cv2.BORDER_CONSTANT,
            )
        return cv2.resize(fractions, output_size, interpolation=cv2.INTER_AREA)
