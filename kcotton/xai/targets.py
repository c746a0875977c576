"""What a heatmap can explain: each class of a model and then, if it has grades, the grade.

The grade's logit is the mean of the cumulative logits, so its heatmap marks what raises the grade.
"""

import numpy as np

from kcotton.tasks.scores import Scores
from kcotton.tasks.task import Task

GRADE_TARGET = "grade"


def list_target_names(task: Task) -> list[str]:
    return [*task.classes, GRADE_TARGET] if task.schema.grades else list(task.classes)


def create_target_matrix(task: Task) -> np.ndarray:
    """Return the `[logits, targets]` matrix that maps the head's logits to the targets' logits."""
    class_count = len(task.classes)
    matrix = np.eye(task.logit_count, len(list_target_names(task)), dtype="float32")
    if task.schema.grades:
        matrix[class_count:, class_count] = 1 / (task.logit_count - class_count)
    return matrix


def create_contrast(task: Task, target: int) -> np.ndarray:
    """Return weights over the targets: `target`, minus the mean of any softmax that it is in."""
    contrast = np.eye(len(list_target_names(task)), dtype="float32")[target]
    class_count = len(task.classes)
    if task.schema.kind == "single_label" and target < class_count:
        contrast[:class_count] -= 1 / class_count
    return contrast


def compute_target_scores(task: Task, probabilities: np.ndarray) -> np.ndarray:
    """Return each class's probability, then the expected grade scaled to the range 0 to 1."""
    if not task.schema.grades:
        return probabilities
    class_probabilities, grade_probabilities = np.split(probabilities, [len(task.classes)], axis=1)
    expected_grades = grade_probabilities @ np.linspace(0, 1, len(task.schema.grades))
    return np.column_stack([class_probabilities, expected_grades])


def select_targets(scores: Scores) -> list[int]:
    """Return the targets for a single row of `scores`: its labels, likeliest first, then the grade.

    A photo with no predicted label gets its likeliest one.
    """
    task = scores.task
    targets: list[int] = []
    if task.classes:
        order = np.argsort(-scores.probabilities[0], kind="stable")
        targets = order[scores.label_mask[0, order]].tolist() or [int(order[0])]
    return [*targets, len(task.classes)] if task.schema.grades else targets
