"""`run.json`: a run directory's format, and the provenance of each finished stage."""

from kcotton.utils.records import Record
from kcotton.utils.version import FORMAT


class StageRecord(Record):
    key: str
    """A digest of the files that the stage read. Its settings are in `recipe.yaml`."""
    seconds: float
    peak_memory_mb: float
    software: dict[str, str] = {}
    """The versions of kcotton, Python and the libraries."""


class RunState(Record):
    format: int = FORMAT
    stages: dict[str, StageRecord] = {}
    variants: list[str] | None = None
    """In a study, the directories of its runs."""
    class_mappings: dict[str, str] = {}
    """The class of each label that `data.aliases` or `teach --map` renamed, in any lesson."""
    report_digests: dict[str, str] = {}
    """The digest of each generated report file, by which the user's edits are detected."""
