"""`teach`, which retrains a run with additional photos."""

from collections.abc import Mapping

from kcotton.api.arguments import (
    PathLike,
    PathLikes,
    Sources,
    check_dict,
    check_optional_path,
    check_path,
    check_sources,
    check_strings,
)
from kcotton.utils.environment import read_environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.report import Report

LAST_STAGES = ("evaluate", "explain", "export")


def teach(
    run: PathLike,
    data: Sources = (),
    out: PathLike | None = None,
    mapping: Mapping[str, str] | None = None,
    decline: PathLikes = (),
    originals: PathLikes = (),
    settings: Mapping[str, object] | None = None,
    until: str = "evaluate",
) -> Report:
    """Add photos, corrections and new classes to a trained run, and keep its old classes.

    Args:
        run: A trained run's directory. It is left as it is.
        data: Labelled photos, such as a DataFrame or the table that `review` keeps.
        out: The new run's directory. By default it is `<run>-taught`. If it contains a run, this
            call must repeat or extend the call that created it.
        mapping: The model's class for each of the data's that is named otherwise. The new
            run remembers it.
        decline: Photos that the model must answer with "not sure".
        originals: The run's own photos, if they have moved and it has no `photos.zip`.
        settings: Recipe keys. `data.` keys say how to read the new data.
        until: The last stage to do: `evaluate`, `explain` or `export`.

    Returns:
        The new run's metrics. `teaching` compares it with the old one.

    Example:
        >>> kcotton.teach("runs/mine", "labels.csv", "runs/local")["teaching"]["new_photos"]
    """
    from kcotton.pipeline.teach import teach as teach_run

    if until not in LAST_STAGES:
        raise KcottonError(f"`until` must be one of {', '.join(LAST_STAGES)}, not {until!r}.")
    run_directory = check_path(run, "run")
    default_output = run_directory.resolve().with_name(f"{run_directory.resolve().name}-taught")
    return teach_run(
        run_directory,
        check_optional_path(out, "out") or default_output,
        check_sources(data, "data"),
        check_dict(mapping, "mapping"),
        check_strings(decline, "decline"),
        check_strings(originals, "originals"),
        check_dict(settings, "settings"),
        until,
        read_environment(),
    )
