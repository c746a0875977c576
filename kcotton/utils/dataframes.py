"""Stores a pandas DataFrame as a CSV file, so that one reader serves DataFrames and tables."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from kcotton.utils.cache import ARCHIVES, lease_entry
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd

_TABLE_NAME = "dataframe.csv"
_BASE_DIRECTORY_FILE = ".base-directory"


def store_dataframe(frame: "pd.DataFrame", cache: Path) -> Path:
    """Write `frame` into the cache, and return a path that depends only on its content.

    The working directory is part of the content, since relative paths in `frame` start there.
    """
    if frame.empty:
        raise KcottonError(f"`data` must have a row for each photo. Received: shape={frame.shape}")
    # A named index is a column, as after `set_index("path")`.
    has_named_index = all(name and name not in frame.columns for name in frame.index.names)
    # `convert_dtypes` restores integers that a missing value has turned into floats.
    content = frame.convert_dtypes().to_csv(index=has_named_index, lineterminator="\n").encode()
    base_directory = os.fsencode(Path.cwd())
    digest = hashlib.sha256(base_directory + b"\0" + content).hexdigest()[:24]
    entry = cache.absolute() / ARCHIVES / f"dataframe-{digest}"
    lease_entry(cache, entry)
    for name, data in ((_BASE_DIRECTORY_FILE, base_directory), (_TABLE_NAME, content)):
        if not (entry / name).is_file():
            with write_atomically(entry / name) as temporary_file:
                temporary_file.write_bytes(data)
    return entry / _TABLE_NAME


def get_base_directory(table: Path) -> Path:
    """Return the directory that the relative paths in `table` start from."""
    marker = table.with_name(_BASE_DIRECTORY_FILE)
    if table.name == _TABLE_NAME and marker.is_file():
        return Path(os.fsdecode(marker.read_bytes()))
    return table.parent
