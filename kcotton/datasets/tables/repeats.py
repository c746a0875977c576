"""Joins the rows of a form's repeat group to their submissions, as ODK and Kobo export them."""

from collections.abc import Iterator
from pathlib import Path

from kcotton.datasets.tables.sheets import Row, Sheet, read_sheets

# The child's foreign key and the parent's primary key: ODK Central's, then Kobo's.
_KEY_HEADINGS = {"PARENT_KEY": "KEY", "_parent_index": "_index"}


def read_joined_sheets(file: Path, encoding: str | None) -> Iterator[Sheet]:
    """Yield each sheet. A repeat group's rows gain the columns of their parent rows."""
    parent_sheets: list[Sheet] = []
    for sheet in read_sheets(file, encoding):
        headings = sheet.rows[0].cells if sheet.rows else []
        if "PARENT_KEY" in headings:
            # ODK Central writes `form.csv` and `form-repeat.csv`.
            parent_files = [
                parent_file
                for parent_file in sorted(file.parent.glob("*.csv"))
                if file.stem.startswith(f"{parent_file.stem}-")
            ]
            parent_sheets = [
                next(read_sheets(parent_file, encoding)) for parent_file in parent_files
            ]
        joined_sheet = sheet
        for parent in reversed(parent_sheets):
            joined_sheet = _join_parent_rows(joined_sheet, parent)
        parent_sheets.append(joined_sheet)
        yield joined_sheet


def _join_parent_rows(child: Sheet, parent: Sheet) -> Sheet:
    if not child.rows or not parent.rows:
        return child
    child_rows, parent_rows = _read_records(child), _read_records(parent)
    header, parent_headings = child.rows[0], parent.rows[0].cells
    for foreign_key, primary_key in _KEY_HEADINGS.items():
        if foreign_key not in header.cells or primary_key not in parent_headings:
            continue
        parents = {record.get(primary_key): record for record in parent_rows.values()}
        if not all(
            record.get(foreign_key) in parents
            and record.get("_parent_table_name", parent.name) == parent.name
            for record in child_rows.values()
        ):
            continue
        headings = list(dict.fromkeys((*header.cells, *parent_headings)))
        rows = [Row(header.line, headings)]
        for line, record in child_rows.items():
            merged = parents[record[foreign_key]] | record
            rows.append(Row(line, [merged.get(heading, "") for heading in headings]))
        return child._replace(rows=rows)
    return child


def _read_records(sheet: Sheet) -> dict[int, dict[str, str]]:
    """Return the cells of each row by heading, by line number."""
    headings = sheet.rows[0].cells
    return {line: dict(zip(headings, cells, strict=False)) for line, cells in sheet.rows[1:]}
