"""Fits a head on cached features, then fine-tunes if the recipe requests it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import keras
import numpy as np

from kcotton.backbones.branch import MAP, PHOTO, get_tap_shapes
from kcotton.features.extract import View
from kcotton.model_selection.split_table import interleave_by_class
from kcotton.models.fusions import HeadConfig
from kcotton.models.head import (
    adapt_head,
    create_head,
    create_member_model,
    get_head_taps,
    set_output_biases,
)
from kcotton.recipe.schema import Finetune, Model, Phase, Recipe
from kcotton.training.batches import Batch, BatchDataset, unwrap_single
from kcotton.training.detectors import fit_detectors
from kcotton.training.encoder import Encoder, Graph, Tuning
from kcotton.training.ensemble_selection import has_collapsed, rank_members
from kcotton.training.fuse_batchnorm import fuse_batchnorm
from kcotton.training.hardware import copy_model, use_training_copy
from kcotton.training.loop import compile_model, fit_phase
from kcotton.training.objectives import Objective
from kcotton.training.records import Epoch
from kcotton.training.sampler import Sampler
from kcotton.training.schedule import get_training_state, set_training_state
from kcotton.training.trained_model import TrainedModel, compute_logits
from kcotton.utils.environment import Cluster
from kcotton.utils.parallel import limit_blas_threads
from kcotton.utils.progress import log_warning, show_progress

# Views that a head's standardisation is fitted on. A map gives one sample at each position.
_VECTOR_ADAPT_VIEW_COUNT, _MAP_ADAPT_VIEW_COUNT = 4096, 128
_COLLAPSE_CHECK_VIEW_COUNT = 64


@dataclass(frozen=True)
class FitPlan:
    """The data of one fit: a fold's, or the saved model's."""

    name: str
    train: np.ndarray
    validation: np.ndarray
    """Rows for early stopping, choosing members and the learning curves. It may be empty."""
    checkpoint: Path
    """Where fine-tuning keeps its last epoch."""


class Trainer:
    """Trains one kind of model on any rows of the data.

    Args:
        recipe: Gives the two phases, `train` and `finetune`, and the seed.
        settings: The model to build, which for a student is not `recipe.model`.
        encoder: Its pretrained branches.
        objective: Its outputs, targets and losses.
        sampler: The views and labels of the rows.
        tuning: Which blocks to fine-tune after the head is fitted, if any.
        cluster: The processes that share the work.
    """

    def __init__(
        self,
        recipe: Recipe,
        settings: Model,
        encoder: Encoder,
        objective: Objective,
        sampler: Sampler,
        tuning: Tuning | None = None,
        cluster: Cluster = Cluster(),
    ) -> None:
        self._recipe, self._settings = recipe, settings
        self._encoder, self._objective, self._sampler = encoder, objective, sampler
        self._tuning, self._cluster = tuning, cluster

        # Compiling takes longer than a head's training. So every fit trains this one head, from
        # the same initial state, and returns a copy.
        keras.utils.set_random_seed(recipe.split.seed)
        self._head = self._create_head(encoder)
        self._graph = encoder.build_graph(get_head_taps(self._head))
        self._model = self._build_training_model(self._graph, self._head)
        compile_model(self._model, objective.losses, recipe.train)
        self._initial_state = get_training_state(self._model)

    def cache_features(self, views: Sequence[View]) -> None:
        """Compute and cache the frozen features of `views`."""
        self._encoder.cache_features(views, self._cluster)

    def fit(self, plan: FitPlan) -> TrainedModel:
        """Train a new model on the plan's rows."""
        views, rows = self._sampler.sample_epoch(plan.train, [self._recipe.split.seed])
        encoder = self._encoder
        head, history = self._fit_head(plan, views, rows)
        if self._tuning:
            encoder, head, tuning_history = self._fine_tune_with_retry(
                plan, self._tuning, head, views, rows
            )
            history += tuning_history
        if self._settings.keep and self._settings.keep < len(encoder.branches):
            encoder, head = self._select_best_members(encoder, head, plan.validation)
        with limit_blas_threads():
            detectors = fit_detectors(
                encoder, head, self._sampler, plan.train, self._recipe.split.seed
            )
        return TrainedModel(encoder, head, detectors, history)

    def _create_head(self, encoder: Encoder) -> keras.Model:
        tap_shapes = {branch.name: get_tap_shapes(branch) for branch in encoder.branches}
        config = HeadConfig(
            **self._settings.head_arguments,
            binary_logit_count=self._sampler.task.binary_logit_count,
        )
        return create_head(tap_shapes, self._objective.class_of, config)

    def _fit_head(
        self, plan: FitPlan, views: list[View], rows: np.ndarray
    ) -> tuple[keras.Model, list[Epoch]]:
        set_training_state(self._model, self._initial_state)
        taps = get_head_taps(self._head)
        reads_maps = any(tap.name == MAP for tap in taps)
        sample = views[: _MAP_ADAPT_VIEW_COUNT if reads_maps else _VECTOR_ADAPT_VIEW_COUNT]
        adapt_head(self._head, self._encoder.read_taps(taps, sample))
        labels = self._objective.get_output_indices(views, self._sampler.labels[rows])
        task, weights = self._sampler.task, self._sampler.compute_loss_weights(rows)
        target_sums = weights @ task.encode_targets(labels, len(self._objective.class_of))
        set_output_biases(self._head, task.compute_prior_logits(target_sums, weights.sum()))
        history = self._run_phase(self._model, self._graph, plan, self._recipe.train)
        return copy_model(self._head), history

    def _fine_tune_with_retry(
        self, plan: FitPlan, tuning: Tuning, head: keras.Model, views: list[View], rows: np.ndarray
    ) -> tuple[Encoder, keras.Model, list[Epoch]]:
        """Fine-tune, and detect collapse: dead units that give every photo the same class.

        A collapsed fit is retried once at a quarter of the rate, and then the frozen model is kept.
        """
        indices = interleave_by_class(self._sampler.get_strata(rows))[:_COLLAPSE_CHECK_VIEW_COUNT]
        sample, labels = [views[index] for index in indices], self._sampler.labels[rows[indices]]
        frozen_logits = compute_logits(self._encoder, head, sample)
        phase = self._recipe.finetune
        for _ in range(2):
            encoder, tuned_head = self._encoder.create_trainable_copy(tuning), copy_model(head)
            history = self._fine_tune(plan, phase, encoder, tuned_head)
            logits = compute_logits(encoder, tuned_head, sample)
            if not has_collapsed(frozen_logits, logits, labels, self._sampler.task):
                return encoder, tuned_head, history
            log_warning(
                f"{plan.name} collapsed at finetune.rate={phase.rate:g}; its weights were restored"
            )
            phase = phase.model_copy(update={"rate": phase.rate / 4})
            plan = replace(plan, checkpoint=plan.checkpoint.with_suffix(".slower.npz"))
        return self._encoder, head, []

    def _fine_tune(
        self, plan: FitPlan, phase: Finetune, encoder: Encoder, head: keras.Model
    ) -> list[Epoch]:
        graph = encoder.build_graph(get_head_taps(head))
        model = self._build_training_model(graph, head)
        with use_training_copy(model, phase.mixed_precision) as model, fuse_batchnorm(model):
            compile_model(model, self._objective.losses, phase)
            history = self._run_phase(model, graph, plan, phase)
        return [epoch.model_copy(update={"fine_tuning": True}) for epoch in history]

    def _build_training_model(self, graph: Graph, head: keras.Model) -> keras.Model:
        outputs = self._objective.build_outputs(head, graph.taps)
        return keras.Model(unwrap_single(graph.inputs), unwrap_single(outputs))

    def _run_phase(
        self, model: keras.Model, graph: Graph, plan: FitPlan, phase: Phase
    ) -> list[Epoch]:
        sampler, objective = self._sampler, self._objective
        fine_tuning = isinstance(phase, Finetune)

        def build_dataset(
            views: list[View], rows: np.ndarray, weights: np.ndarray, seed: list[int] | None
        ) -> BatchDataset:
            def load_batch(indices: np.ndarray) -> Batch:
                batch_views = [views[view_index] for view_index in indices]
                labels = sampler.labels[rows[indices]]
                batch = Batch(
                    graph.feed(batch_views), objective.compute_targets(batch_views, labels)
                )
                if fine_tuning and seed:
                    return objective.augment_batch(batch, [*seed, indices[0]])
                return batch

            batch_size = sampler.scale_batch_size(phase.batch)
            return BatchDataset(load_batch, weights, batch_size, self._cluster)

        def get_epoch_dataset(epoch_index: int) -> BatchDataset:
            seed = [self._recipe.split.seed, epoch_index, fine_tuning]
            views, rows = sampler.sample_epoch(
                plan.train, seed, fine_tuning and self._can_resample_views
            )
            return build_dataset(views, rows, sampler.compute_loss_weights(rows), seed)

        validation, validation_rows = None, plan.validation
        if len(validation_rows):
            validation = build_dataset(
                sampler.get_plain_views(validation_rows),
                validation_rows,
                sampler.compute_photo_weights(validation_rows),
                None,
            )
        title = f"{'Fine-tuning' if fine_tuning else 'Training'} {plan.name}"
        # A head trains in seconds, so only fine-tuning is worth resuming.
        checkpoint = plan.checkpoint if fine_tuning else None
        with show_progress(title, phase.epochs) as advance, limit_blas_threads():
            return fit_phase(model, get_epoch_dataset, validation, phase, advance, checkpoint)

    @property
    def _can_resample_views(self) -> bool:
        """Whether fine-tuning reads nothing cached, and so may draw new views each epoch."""
        if not self._tuning or self._objective.needs_cached_views:
            return False
        return all(self._tuning.get_input_tap(branch) == PHOTO for branch in self._encoder.branches)

    def _select_best_members(
        self, encoder: Encoder, head: keras.Model, rows: np.ndarray
    ) -> tuple[Encoder, keras.Model]:
        """Return the `model.keep` members that are most accurate on `rows`; loss breaks ties."""
        logits = compute_logits(
            encoder, create_member_model(head), self._sampler.get_plain_views(rows)
        )
        ranking = rank_members(
            logits,
            self._sampler.labels[rows],
            self._sampler.compute_photo_weights(rows),
            self._sampler.task,
        )
        encoder = encoder.select_branches(sorted(ranking[: self._settings.keep]))
        pruned_head = self._create_head(encoder)
        for layer in pruned_head.layers:
            if layer.weights:
                layer.set_weights(head.get_layer(layer.name).get_weights())
        return encoder, pruned_head
