"""Converts between a Keras model's one scores vector and the outputs of its exported files.

A file for one class per photo has the vector itself, as `scores`. Any other has `probabilities` if
there are classes, `grade_probabilities` if there are grades, and `not_sure`. Those probabilities
are not scaled by `1 - not_sure`. web/static/scores.js reads the same outputs.
"""

from collections.abc import Mapping

import numpy as np

from kcotton.tasks.scores import Scores
from kcotton.tasks.task import Task, Tensor


def list_score_outputs(task: Task) -> list[str]:
    """Return the names of the outputs that hold `task`'s scores, in the file's order."""
    if task.schema.is_plain:
        return ["scores"]
    entries = {"probabilities": task.classes, "grade_probabilities": task.schema.grades}
    return [*(name for name in entries if entries[name]), "not_sure"]


def split_scores(scores: Tensor, task: Task) -> dict[str, Tensor]:
    """Return the outputs by name, from the `[batch, scores]` tensor or array `scores`."""
    if task.schema.is_plain:
        return {"scores": scores}
    not_sure, class_count = scores[:, -1:], len(task.classes)
    probabilities = scores[:, :-1] / (1 - not_sure)
    outputs = {
        "probabilities": probabilities[:, :class_count],
        "grade_probabilities": probabilities[:, class_count:],
        "not_sure": not_sure,
    }
    return {name: outputs[name] for name in list_score_outputs(task)}


def join_outputs(outputs: Mapping[str, np.ndarray], task: Task) -> Scores:
    """Return the `Scores` for a file's `outputs`. This inverts `split_scores`."""
    *probabilities, last_output = (outputs[name] for name in list_score_outputs(task))
    values = np.hstack([*(part * (1 - last_output) for part in probabilities), last_output])
    return Scores(values, outputs.get("severity"), outputs.get("regions"), task=task)
