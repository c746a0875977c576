"""The base of every typed record that a stage returns and the run directory stores as JSON."""

from typing import Any

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

Interval = tuple[float, float]
"""The two ends of a 95% interval."""


class Record(BaseModel):
    """An immutable record whose fields are the keys of its JSON.

    A field that defaults to None is optional, and is left out of the JSON unless it was given.
    """

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    @model_serializer(mode="wrap")
    def _omit_unset_fields(self, serialize: SerializerFunctionWrapHandler) -> Any:
        values = serialize(self)
        for name, field in type(self).model_fields.items():
            if field.default is None and name not in self.model_fields_set:
                values.pop(name, None)
        return values


class Skipped(Record):
    """A file that was left out, and why."""

    path: str
    reason: str
