"""`lesson.json`: what `teach` changed in a run, which decides whether it may be overwritten."""

from kcotton.storage.run_directory import PHOTOS, RunDirectory
from kcotton.utils.arguments import format_argument
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import read_json, write_record
from kcotton.utils.plurals import format_count
from kcotton.utils.records import Record

_FILE_NAME = "lesson.json"


class Lesson(Record):
    parent_model: str
    """The digest of the `model.keras` that was taught."""
    changes: dict[str, str]
    """The new label of each added, corrected or declined file, by digest."""


def write_lesson(output: RunDirectory, lesson: Lesson) -> None:
    write_record(output / _FILE_NAME, lesson)


def check_overwrite(output: RunDirectory, parent: RunDirectory, lesson: Lesson) -> None:
    """Raise unless `output` is new, or holds a lesson that `lesson` repeats or extends."""
    if not output.state.stages and not output.state.variants:
        return
    previous = _read_lesson(output)
    if previous is None or previous.parent_model != lesson.parent_model:
        raise KcottonError(
            f"{output.path} holds a run with no record of being taught from the model in "
            f"{parent.path}, and teaching would replace it. "
            f"Choose another {format_argument('out')}."
        )
    missing_digests = previous.changes.keys() - lesson.changes.keys()
    if missing_digests and output.is_stage_finished("train"):
        raise KcottonError(
            f"{output.path} was taught {format_count(len(missing_digests), 'file')} "
            "that this command lacks, "
            f"and would lose them. To keep both lessons, teach {output.path} instead of "
            f"{parent.path}. To keep them apart, choose another {format_argument('out')}."
        )


def _read_lesson(output: RunDirectory) -> Lesson | None:
    if output.state.variants or not (output / _FILE_NAME).is_file():
        return None
    # The file is stale if `kcotton run` has since trained other data into the directory.
    if not any(source.endswith(PHOTOS) for source in output.read_recipe().data.sources):
        return None
    try:
        return Lesson.model_validate(read_json(output / _FILE_NAME))
    except ValueError as error:
        raise KcottonError(f"{output / _FILE_NAME} is damaged: {error!s:.300}") from None
