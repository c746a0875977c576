"""Resolves the role of each directory level. An ambiguous layout is an error."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kcotton.datasets import directory_names as names
from kcotton.datasets.boilerplate import Directories
from kcotton.datasets.dataset import normalize_name
from kcotton.recipe.schema import Data
from kcotton.utils.arguments import format_setting
from kcotton.utils.errors import KcottonError
from kcotton.utils.terminal import format_truncated_list


@dataclass(frozen=True)
class Layout:
    """A value of `data.layout`, such as `class/plot`. Deeper directories are ignored."""

    pattern: str

    def get_label(self, directories: Directories) -> str:
        return " ".join(self._get_names("class", directories))

    def get_plot(self, directories: Directories) -> str | None:
        return "/".join(self._get_names("plot", directories)) or None

    def _get_names(self, role: str, directories: Directories) -> list[str]:
        levels = zip(self.pattern.split("/"), directories, strict=False)
        return [name for level, name in levels if level == role]


def choose_layout(photos: Sequence[Directories], settings: Data, source: str) -> Layout:
    """Return the layout set in `settings`, or infer it from the directories in `photos`."""
    if settings.layout:
        return Layout(settings.layout)
    if settings.subfolders == "ignore":
        return Layout("class")
    subdirectories: dict[str, set[str]] = defaultdict(set)
    for directories in set(photos):
        subdirectories[normalize_name(directories[0])].update(directories[1:2])
    second_level_names = set().union(*subdirectories.values())
    if (
        second_level_names
        and all(map(names.is_plot_name, subdirectories))
        and not any(map(names.is_numbered_name, second_level_names))
    ):
        return Layout("plot/class")
    sibling_names = [
        name for children in subdirectories.values() if len(children) > 1 for name in children
    ]
    if all(map(names.is_numbered_name, sibling_names)):
        return Layout("class/plot")
    raise KcottonError(_describe_layouts(set(photos), source))


def _describe_layouts(photos: set[Directories], source: str) -> str:
    third_level = {directories[2] for directories in photos if len(directories) > 2}
    plot_suffix = "/plot" if third_level and all(map(names.is_numbered_name, third_level)) else ""
    lines = [f"The directories of {source} can be read in more than one way. Add one of these:"]
    for pattern in (
        "class/plot",
        "plot/class",
        f"ignore/class{plot_suffix}",
        f"class/class{plot_suffix}",
        "class",
    ):
        layout = Layout(pattern)
        interpretation = f"classes {_format_values(map(layout.get_label, photos))}"
        if "plot" in pattern:
            interpretation += f"; plots {_format_values(map(layout.get_plot, photos))}"
        lines += [f"  {format_setting('data.layout', pattern)}", f"      {interpretation}"]
    return "\n".join(lines)


def _format_values(values: Iterable[str | None]) -> str:
    return format_truncated_list(sorted(set(filter(None, values))))
