"""What the Python calls return."""

import html
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kcotton.utils.errors import KcottonError

if TYPE_CHECKING:
    import pandas as pd

    from kcotton.utils.records import Record

# The key of each kind of report's main list, and what to call the names in it.
_TABLES = {"runs": None, "methods": None, "per_class": "class", "images": None, "files": "file"}
_DESIGN_KEYS = ("site", "block", "plot", "date", "treatment")


class Report(dict[str, Any]):
    """The figures that `--json` prints, as a dict. In a notebook it shows its page or summary.

    Attributes:
        folder: Where the files were written, if any were.
        text: The summary that the command prints.

    Example:
        >>> report = kcotton.run("quick", data="leaves")
        >>> report["cv"]["photo_accuracy"], report.folder
    """

    def __init__(self, values: dict[str, Any], folder: Path | None = None, text: str = "") -> None:
        super().__init__(values)
        self.folder, self.text = folder, text

    @classmethod
    def from_record(cls, record: "Record", text: str, folder: Path | None = None) -> "Report":
        return cls(json.loads(json.dumps(record.model_dump())), folder, text)

    def to_pandas(self) -> "pd.DataFrame":
        """The report's main table: a row for each class, run, method, photo, file or plot's class.

        Example:
            >>> kcotton.evaluate("runs/mine", "other").to_pandas()["recall"]
        """
        import pandas as pd

        if "plots" in self:
            return pd.DataFrame(
                {
                    **{key: plot[key] for key in _DESIGN_KEYS if plot.get(key) is not None},
                    "class": label,
                    **incidence,
                    **{
                        "disease_index" + suffix: plot["disease_index"][key]
                        for key, suffix in (("value", ""), ("low", "_low"), ("high", "_high"))
                        if "disease_index" in plot
                    },
                }
                for plot in self["plots"].values()
                # A model that only grades has no classes.
                for label, incidence in (
                    plot["incidence"] or {"any disease": plot.get("any_disease", {})}
                ).items()
            )
        values = self[self["headline"]] if "headline" in self else self
        for key, index_name in _TABLES.items():
            rows = values.get(key)
            if isinstance(rows, list):
                return pd.DataFrame(rows)
            if isinstance(rows, dict):
                return pd.DataFrame.from_dict(rows, orient="index").rename_axis(index_name)
        raise KcottonError("This report holds no table.")

    def _repr_html_(self) -> str:
        page = self.folder / "report.html" if self.folder else None
        if not page or not page.is_file():
            return f"<pre>{html.escape(self.text)}</pre>"
        # A `srcdoc` page inherits the notebook's base URL, so "#section" would load the notebook.
        source = page.read_text(encoding="utf-8").replace(
            "<head>", '<head><base href="about:srcdoc">', 1
        )
        style = "width:100%;height:720px;border:0"
        return f'<iframe sandbox srcdoc="{html.escape(source)}" style="{style}"></iframe>'
