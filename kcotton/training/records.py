"""What training returns, beside the model itself."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kcotton.tasks.factory import load_task
from kcotton.tasks.scores import Scores
from kcotton.tasks.task import Task
from kcotton.utils.records import Record

Part = Literal["cv", "test", "val"]
"""A set of held-out predictions: from cross-validation, or for the test or validation photos."""
PARTS: tuple[Part, ...] = ("cv", "test", "val")


class Epoch(Record):
    loss: float
    accuracy: float | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None
    fine_tuning: bool = False


class MeasuredLeaf(Record):
    """One outlined photo, as measured by a model that did not train on its group."""

    path: str
    true: float
    measured: float | None
    """None if no leaf was found."""
    lesion_overlap: int
    lesion_union: int
    leaf_iou: float


class SeverityTraining(Record):
    masks: int
    """How many the saved model learnt from."""
    leaves: list[MeasuredLeaf]
    short_of_masks: list[str] = []
    """The diseases of which it saw too few masks to know their lesions."""


class Training(Record):
    """`training.json`."""

    classes: list[str]
    branches: list[str]
    backend: str
    device: str | None = None
    weights: dict[str, str] = {}
    """Where each backbone's pretrained weights came from, with their revision."""
    trained_on: list[str] = ["train"]
    """The splits that the saved model learnt from."""
    views_per_photo: int | None = None
    """The resolved `augment.views`. Formats 1 and 2 have it only in the recipe."""
    detectors: list[str] = []
    """The detectors that can make the model abstain. Empty in formats 1 and 2."""
    history: list[Epoch]
    """The saved model's learning curves."""
    severity: SeverityTraining | None = None
    task_config: dict[str, Any] | None = None
    """The result of `Task.get_config`. Formats 1 and 2 have none."""

    @property
    def task(self) -> Task:
        return load_task(self.task_config, self.classes)


@dataclass(frozen=True)
class HeldOutScores:
    """Each photo's scores, from a model that did not train on it."""

    paths: np.ndarray
    scores: Scores
    teacher_logits: np.ndarray | None = None
