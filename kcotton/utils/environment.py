"""The environment variables that configure a command.

Each command reads them once at startup, and passes the values as arguments.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from kcotton.utils.errors import KcottonError

_ADDRESSES = "KERAS_DISTRIBUTION_JOB_ADDRESSES"
_COUNT = "KERAS_DISTRIBUTION_NUM_PROCESSES"
_RANK = "KERAS_DISTRIBUTION_PROCESS_ID"
_DEFAULT_CACHE_LIMIT_GB, _DEFAULT_SCRATCH_LIMIT_GB = 20, 4

# Read on import, since it decides whether the frameworks may log as they load.
DEBUG = bool(os.environ.get("KCOTTON_DEBUG"))


@dataclass(frozen=True)
class Cluster:
    """The processes that share a run. By default there is only this one."""

    rank: int = 0
    size: int = 1
    coordinator: str = ""
    """`host:port` of process 0."""


@dataclass(frozen=True)
class Environment:
    cache: Path
    """The directory for features, unpacked archives and the synthetic sample."""
    cluster: Cluster


def read_environment() -> Environment:
    # Validated here, so that a typo stops the command before any slow work.
    read_cache_limit()
    read_scratch_limit()
    cache = os.environ.get("KCOTTON_CACHE") or platformdirs.user_cache_path("kcotton")
    return Environment(Path(cache).expanduser(), _read_cluster())


def read_cache_limit() -> int:
    """Return the maximum size, in bytes, of cached features and unpacked archives."""
    return _read_size("KCOTTON_CACHE_LIMIT_GB", _DEFAULT_CACHE_LIMIT_GB)


def read_scratch_limit() -> int:
    """Return the maximum size, in bytes, of the decoded photos in the temporary directory."""
    return _read_size("KCOTTON_SCRATCH_LIMIT_GB", _DEFAULT_SCRATCH_LIMIT_GB)


def _read_size(variable: str, default_gigabytes: float) -> int:
    value = os.environ.get(variable) or default_gigabytes
    try:
        byte_count = float(value) * 10**9
    except ValueError:
        byte_count = math.nan
    if not 0 <= byte_count < math.inf:
        raise KcottonError(
            f"{variable} must be a number of gigabytes, such as 20 or 0.5. Received: {value!r}"
        )
    return int(byte_count)


def _read_cluster() -> Cluster:
    if _ADDRESSES not in os.environ:
        return Cluster()
    try:
        rank, size = int(os.environ[_RANK]), int(os.environ[_COUNT])
    except (KeyError, ValueError):
        raise KcottonError(f"With {_ADDRESSES}, set {_COUNT} and {_RANK} to numbers.") from None
    return Cluster(rank, size, coordinator=os.environ[_ADDRESSES].split(",")[0])
