"""Knowledge distillation: a small student learns from a teacher, and is saved in its place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import ops

from kcotton.backbones.branch import MAP
from kcotton.features.extract import View
from kcotton.layers.core import Tensor
from kcotton.models.head import Tap, compute_member_logits
from kcotton.recipe.schema import Recipe
from kcotton.training import student_detectors
from kcotton.training.batches import Batch
from kcotton.training.cutmix import apply_cutmix, warp_batch
from kcotton.training.objectives import Loss, Objective, create_member_loss
from kcotton.training.sampler import Sampler
from kcotton.training.trained_model import TrainedModel
from kcotton.training.trainer import FitPlan, Trainer

# Views that the teacher's map is standardised on. Each gives a sample at every position.
_STATISTICS_VIEW_COUNT = 64
# Targets have this many cells along each side of a student's cell, so that they can be warped.
_TARGET_UPSAMPLING = 2


class Distillation(Objective):
    """The label and the teacher's probabilities in equal parts, and the teacher's feature map.

    Soft targets are from Hinton et al. 2015, arXiv:1503.02531. Matching a map through a learned
    projection is the "hint" of FitNets, Romero et al. 2015, arXiv:1412.6550. A further output
    prepares the student for the detectors; see `student_detectors`.

    Args:
        recipe: Gives the hint's weight, and how batches may be augmented.
        sampler: Gives the classes and the task.
        student: The student's branch.
        teacher_width: The most channels that the teacher's map may have.
    """

    needs_cached_views = True

    def __init__(
        self, recipe: Recipe, sampler: Sampler, student: keras.Model, teacher_width: int
    ) -> None:
        self.class_of = list(range(sampler.task.logit_count))
        self._task, self._healthy_classes = sampler.task, sampler.healthy
        self._augmentation = recipe.augment
        self._student_map = Tap(student.name, MAP)
        self._grid_size = student.get_layer(MAP).output.shape[1] * _TARGET_UPSAMPLING
        self._detector_projection = keras.layers.Dense(
            student_detectors.OUTPUT_WIDTH, kernel_initializer="zeros"
        )
        self._projection = None
        self.losses = [
            create_member_loss(self._task),
            Loss(student_detectors.compute_detector_loss),
        ]
        if recipe.distil.hint:
            self._projection = keras.layers.Dense(teacher_width, kernel_initializer="zeros")
            self.losses.append(Loss(compute_hint_loss, recipe.distil.hint))

    def set_teacher(
        self, teacher: TrainedModel, training_views: list[View], validation_views: list[View]
    ) -> None:
        """Compute the soft targets and the map statistics of `teacher`."""
        views = [*training_views, *validation_views]
        self._teacher = teacher
        self._soft_targets = dict(
            zip(views, self._task.compute_probabilities(teacher.predict(views)[0]), strict=True)
        )
        sample = self._read_teacher_maps(
            training_views[:: 1 + len(training_views) // _STATISTICS_VIEW_COUNT]
        )
        deviation = sample.std(axis=(0, 1, 2))
        self._map_mean = sample.mean(axis=(0, 1, 2))
        # The floor prevents amplifying the noise of a nearly constant channel.
        self._map_deviation = deviation + 0.1 * deviation.mean() + 1e-6

    def build_outputs(self, head: keras.Model, taps: Mapping[Tap, Tensor]) -> list[Tensor]:
        outputs = [
            compute_member_logits(head, taps),
            self._detector_projection(taps[self._student_map]),
        ]
        if self._projection:
            outputs.append(self._projection(taps[self._student_map]))
        return outputs

    def compute_targets(self, views: Sequence[View], labels: np.ndarray) -> list[np.ndarray]:
        soft_targets = np.array([self._soft_targets[view] for view in views])
        targets = [
            (soft_targets + self._task.encode_targets(labels, len(self.class_of))) / 2,
            student_detectors.create_unknown_masks(len(views), self._grid_size),
        ]
        if self._projection:
            targets.append(self._compute_hints(views, self._projection.units))
        return targets

    def _compute_hints(self, views: Sequence[View], width: int) -> np.ndarray:
        """Return the teacher's maps of `views`, standardised and resized to the targets' grid."""
        maps = _resize_maps(self._read_teacher_maps(views), self._grid_size)
        maps -= self._map_mean
        maps /= self._map_deviation
        # With `model.keep`, the teacher's first branch may be narrower than its widest.
        return np.pad(maps, [(0, 0), (0, 0), (0, 0), (0, width - maps.shape[-1])])

    def augment_batch(self, batch: Batch, seed: list[int]) -> Batch:
        photos, targets = batch.inputs[0], batch.targets
        is_augmented = self._augmentation.views != 1
        if is_augmented:
            photos, targets = warp_batch(photos, targets, self._augmentation, [*seed, 1])
        # The label has half the weight of a target, so its class is the most probable one.
        labels = self._task.predict_labels(targets[0])
        is_healthy = self._task.is_healthy(labels, self._healthy_classes)
        photos, targets = student_detectors.insert_synthetic_views(
            photos, targets, is_healthy, [*seed, 2], len(self._task.schema.grades)
        )
        if is_augmented:
            photos, targets = apply_cutmix(photos, targets, self._augmentation, [*seed, 3])
        return Batch([photos], targets)

    def _read_teacher_maps(self, views: Sequence[View]) -> np.ndarray:
        encoder = self._teacher.encoder
        return encoder.read_taps([Tap(encoder.branches[0].name, MAP)], views)[0]


def compute_hint_loss(teacher_maps: Tensor, student_maps: Tensor) -> Tensor:
    """Return the mean squared error between two `[batch, rows, columns, channels]` maps.

    `teacher_maps` is first averaged to the student's grid. Cells that are NaN have no loss.
    """
    _, size, _, width = student_maps.shape
    blocks = ops.reshape(teacher_maps, (-1, *(size, _TARGET_UPSAMPLING) * 2, width))
    targets = ops.mean(blocks, axis=(2, 4))
    targets = ops.where(ops.isnan(targets), ops.stop_gradient(student_maps), targets)
    return ops.mean(ops.square(targets - student_maps), axis=(1, 2, 3))


def _resize_maps(maps: np.ndarray, size: int) -> np.ndarray:
    """Resize `maps` to `size` by `size` cells, by area averaging."""
    count, old_size, _, channels = maps.shape
    # `overlap[i, j]` is the weight of input row `j` in output row `i`.
    upsampling = np.eye(old_size, dtype="float32").repeat(size, axis=0)
    overlap = upsampling.reshape(size, old_size, old_size).mean(axis=1)
    rows = overlap @ maps.reshape(count, old_size, -1)
    return np.asarray(overlap @ rows.reshape(count, size, old_size, channels))


@dataclass(frozen=True)
class Distiller:
    """Trains a teacher and then its student on the same rows. It has `Trainer`'s interface."""

    teacher: Trainer
    student: Trainer
    objective: Distillation
    sampler: Sampler

    def cache_features(self, views: Sequence[View]) -> None:
        self.teacher.cache_features(views)
        self.student.cache_features(views)

    def fit(self, plan: FitPlan) -> TrainedModel:
        teacher = self.teacher.fit(
            replace(
                plan,
                name=f"the teacher of {plan.name}",
                checkpoint=plan.checkpoint.with_suffix(".teacher.npz"),
            )
        )
        self.objective.set_teacher(
            teacher,
            self.sampler.get_all_views(plan.train),
            self.sampler.get_plain_views(plan.validation),
        )
        return replace(self.student.fit(plan), teacher=teacher)
