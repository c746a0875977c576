"""Creates the task for a label schema."""

from collections.abc import Mapping, Sequence
from typing import Any

from kcotton.datasets.label_schema import LabelSchema
from kcotton.tasks.graded import GradedTask
from kcotton.tasks.multi_label import MultiLabelTask
from kcotton.tasks.ordinal import OrdinalTask
from kcotton.tasks.single_label import SingleLabelTask
from kcotton.tasks.task import Task


def create_task(
    schema: LabelSchema, classes: Sequence[str], thresholds: Sequence[float] = ()
) -> Task:
    """Return the task for `schema`. Multi-label `thresholds` default to 0.5."""
    if schema.kind == "grade_only":
        return OrdinalTask(schema)
    task_class = MultiLabelTask if schema.kind == "multi_label" else SingleLabelTask
    class_task = task_class(schema.model_copy(update={"grades": ()}), classes, thresholds)
    return GradedTask(schema, class_task) if schema.grades else class_task


def load_task(config: Mapping[str, Any] | None, classes: Sequence[str] = ()) -> Task:
    """Return the task with this `config` or, if there is none, the plain one for `classes`."""
    if not config:
        return SingleLabelTask(classes=classes)
    schema = LabelSchema.model_validate(config["schema"])
    return create_task(schema, config["classes"], config["thresholds"])
