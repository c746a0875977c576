"""Kaggle datasets, fetched by kagglehub and pinned to the version that a run recorded."""

import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kcotton.utils.errors import KcottonError
from kcotton.utils.process import suppress_logger
from kcotton.utils.progress import log_info, log_warning

TIMEOUT_SECONDS = 30
# Overlapping patches of `Session.send` would be undone in the wrong order.
_DOWNLOAD_LOCK = threading.Lock()
_SOURCE = re.compile(
    r"(?:kaggle:/*|(?:https://)?(?:www\.)?kaggle\.com/datasets/)"
    r"(?P<name>[\w.-]+/[\w.-]+)(?:/versions/(?P<version>\d+))?(?:[/?#].*)?"
)


class KaggleDataset(NamedTuple):
    name: str
    """`owner/name`."""
    version: int | None


def parse_source(source: str) -> KaggleDataset | None:
    """Parse `kaggle:owner/name` or a dataset's URL. Return None for any other source."""
    if match := _SOURCE.fullmatch(source):
        return KaggleDataset(match["name"], int(match["version"]) if match["version"] else None)
    if source.startswith("kaggle:"):
        raise KcottonError(f"Write {source} as kaggle:owner/name.")
    return None


def download_dataset(
    dataset: KaggleDataset, recorded_versions: Mapping[str, int]
) -> tuple[Path, int | None]:
    """Return the dataset's directory and version. A cached version needs no network."""
    import kagglehub

    version = dataset.version or recorded_versions.get(dataset.name)
    handle = f"{dataset.name}/versions/{version}" if version else dataset.name
    log_info(f"Fetching kaggle:{handle}")
    try:
        # kagglehub logs to standard output, which is reserved for the result.
        with _DOWNLOAD_LOCK, _apply_default_timeout(), suppress_logger("kagglehub"):
            directory = Path(kagglehub.dataset_download(handle))
    # kagglehub has no common exception type.
    except Exception as error:
        cause, cached_version = _describe_error(error), _find_newest_cached_version(dataset.name)
        if version or not cached_version:
            raise KcottonError(f"Could not fetch kaggle:{handle}: {cause}") from error
        log_warning(
            f"using the cached version {cached_version} of kaggle:{handle}, because {cause}"
        )
        return download_dataset(KaggleDataset(dataset.name, cached_version), recorded_versions)
    # On Kaggle and Colab the directory may be a mount, whose name holds no version.
    if directory.parent.name == "versions":
        version = int(directory.name)
    return directory, version


@contextlib.contextmanager
def _apply_default_timeout() -> Iterator[None]:
    """Patch `Session.send` to default to `TIMEOUT_SECONDS` in the current thread.

    kagglesdk calls `Session.send` without a timeout, and has no parameter for one.
    """
    from unittest.mock import patch

    import requests

    send, thread_id = requests.Session.send, threading.get_ident()

    def send_with_timeout(session: requests.Session, request: Any, **options: Any) -> Any:
        if threading.get_ident() == thread_id:
            options["timeout"] = options.get("timeout") or TIMEOUT_SECONDS
        return send(session, request, **options)

    with patch.object(requests.Session, "send", send_with_timeout):
        yield


def _describe_error(error: Exception) -> str:
    import requests

    # requests reports a timeout in the middle of a response body as a ConnectionError.
    if isinstance(error, requests.Timeout) or "timed out" in str(error):
        return "the request timed out. Check the connection, and run the command again."
    if isinstance(error, requests.ConnectionError):
        return f"Kaggle cannot be reached ({error})."
    if isinstance(error, requests.HTTPError):
        return f"Kaggle refused the request: {' '.join(str(error).split())}"
    return f"the download failed: {error}"


def _find_newest_cached_version(name: str) -> int | None:
    from kagglehub.config import get_cache_folder

    markers = Path(get_cache_folder(), "datasets", name).glob("*.complete")
    return max((int(file.stem) for file in markers if file.stem.isdecimal()), default=None)
