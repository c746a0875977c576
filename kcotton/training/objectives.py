"""Training objectives: a model's outputs in training, their targets, and their losses."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kcotton.features.extract import View
from kcotton.layers.core import Tensor
from kcotton.models.head import Tap, compute_member_logits
from kcotton.tasks.task import Task
from kcotton.training.batches import Batch

type PerExample = Callable[[Tensor, Tensor], Tensor]
"""From a batch's targets and outputs to one number for each example."""


class Loss(NamedTuple):
    function: PerExample
    weight: float = 1.0
    accuracy: PerExample | None = None


class Objective(abc.ABC):
    """`build_outputs`, `compute_targets` and `losses` give lists that match one to one."""

    losses: list[Loss]
    class_of: list[int]
    """The class of each of the logits that the head must have."""
    needs_cached_views = False
    """Whether it has targets only for the views that were prepared."""

    @abc.abstractmethod
    def build_outputs(self, head: keras.Model, taps: Mapping[Tap, Tensor]) -> list[Tensor]:
        """Return the tensors that the losses are computed on."""

    @abc.abstractmethod
    def compute_targets(self, views: Sequence[View], labels: np.ndarray) -> list[np.ndarray]:
        """Return the target of each output for `views`, whose classes are `labels`."""

    def get_output_indices(self, views: Sequence[View], labels: np.ndarray) -> np.ndarray:
        """Return `labels`, with the index of a subclass for each view that has one."""
        return labels

    def augment_batch(self, batch: Batch, seed: list[int]) -> Batch:
        """Transform a batch during fine-tuning. By default it is unchanged."""
        return batch


class Classification(Objective):
    """The task's loss with label smoothing (Szegedy et al. 2016, arXiv:1512.00567).

    A disease can look quite different in a public set and in the user's field. Where a class has
    photos of both, the local ones are learnt as a subclass of their own, whose probability is then
    added to the class's. That preserves the accuracy on the public set. Only a plain schema has
    subclasses.
    """

    def __init__(
        self, labels: np.ndarray, is_local: np.ndarray, smoothing: float, task: Task
    ) -> None:
        class_count, shared_classes = task.logit_count, np.zeros(0, int)
        if task.schema.is_plain:
            class_count = labels.max() + 1
            shared_classes = np.intersect1d(labels[is_local], labels[~is_local])
        self.class_of = [*range(class_count), *shared_classes.tolist()]
        self._local_output = np.arange(class_count)
        self._local_output[shared_classes] = class_count + np.arange(len(shared_classes))
        self._task, self._smoothing = task, smoothing
        self.losses = [create_member_loss(task)]

    def get_output_indices(self, views: Sequence[View], labels: np.ndarray) -> np.ndarray:
        if not self._task.schema.is_plain:
            return labels
        return np.where([view.photo.local for view in views], self._local_output[labels], labels)

    def build_outputs(self, head: keras.Model, taps: Mapping[Tap, Tensor]) -> list[Tensor]:
        return [compute_member_logits(head, taps)]

    def compute_targets(self, views: Sequence[View], labels: np.ndarray) -> list[np.ndarray]:
        indices = self.get_output_indices(views, labels)
        return [self._task.encode_targets(indices, len(self.class_of), self._smoothing)]


def create_member_loss(task: Task) -> Loss:
    """Return the task's loss and accuracy, averaged over a head's members.

    Targets are `[batch, classes]`, and logits `[batch, members, classes]`.
    """

    def compute_member_loss(targets: Tensor, logits: Tensor) -> Tensor:
        return ops.mean(task.compute_loss(targets[:, None], logits), axis=1)

    def compute_member_accuracy(targets: Tensor, logits: Tensor) -> Tensor:
        return ops.mean(task.compute_accuracy(targets[:, None], logits), axis=1)

    return Loss(compute_member_loss, accuracy=compute_member_accuracy)
