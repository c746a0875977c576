"""`compare`, which ranks evaluated runs."""

from pathlib import Path

from kcotton.api.arguments import PathLike, PathLikes, check_optional_path, check_strings
from kcotton.pipeline.study import compare_directories
from kcotton.reporting import text
from kcotton.reporting.report import check_comparison_file, write_study_report
from kcotton.storage.run_directory import RunDirectory
from kcotton.utils.errors import KcottonError
from kcotton.utils.report import Report


def compare(runs: PathLikes, out: PathLike | None = None) -> Report:
    """Rank runs, with intervals, paired tests and costs.

    Args:
        runs: Run directories, or the directories of studies.
        out: An HTML file to write the comparison to.

    Returns:
        `best`, the `metric` that ranks them, and `runs` from best to worst.

    Example:
        >>> kcotton.compare(["runs/mine", "runs/tuned"]).to_pandas()
    """
    report_file = check_optional_path(out, "out")
    if report_file:
        check_comparison_file(report_file)
    paths = []
    for path in check_strings(runs, "runs"):
        variants = RunDirectory.open(path).state.variants
        paths += [Path(path, name) for name in variants] if variants else [Path(path)]
    if not paths:
        raise KcottonError("`runs` must contain at least one run directory.")
    names = [path.resolve().name for path in paths]
    directories = {}
    for name, run_path in zip(names, paths, strict=True):
        display_name = name if names.count(name) == 1 else str(run_path)
        directories[display_name] = RunDirectory.open(run_path, needs="evaluate")
    comparison = compare_directories(directories)
    if report_file:
        write_study_report(report_file, comparison)
    summary = f"{text.format_comparison(comparison)}\n{text.format_comparison_verdict(comparison)}"
    return Report.from_record(comparison, summary)
