import os
import subprocess
import sys

import pytest

from kcotton import KcottonError
from kcotton.utils.cache import ARCHIVES, ARRAYS, evict_entries, lease_entry, remove_entries
from kcotton.utils.environment import read_environment

LEASE_AND_WAIT = """
import sys
from pathlib import Path
from kcotton.utils.cache import lease_entry
lease_entry(Path(sys.argv[1]), Path(sys.argv[2]))
print("leased", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def entries(cache):
    """Three entries of 1,000 bytes, least recently used first."""
    paths = [cache / ARRAYS / "b.sqlite", cache / ARCHIVES / "2-c", cache / ARRAYS / "a.sqlite"]
    for index, path in enumerate(paths):
        file = path if path.suffix else path / "1.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(1000))
        os.utime(path, (10**9 + index, 10**9 + index))
    return paths


def list_existing(paths):
    return [path for path in paths if path.exists()]


def start_lease_holder(cache, entry):
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", LEASE_AND_WAIT, cache, entry],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert process.stdout.readline().strip() == b"leased"
    return process


@pytest.mark.parametrize(("size_limit", "evicted_count"), [(3000, 0), (2999, 1), (1000, 2), (0, 3)])
def test_eviction_removes_least_recently_used_first(cache, entries, size_limit, evicted_count):
    (cache / "notes.txt").write_bytes(bytes(5000))
    evict_entries(cache, size_limit)
    assert list_existing(entries) == entries[evicted_count:]
    assert (cache / "notes.txt").exists()


def test_first_lease_enforces_limit_from_environment(cache, entries, monkeypatch, capsys):
    monkeypatch.setenv("KCOTTON_CACHE_LIMIT_GB", "0")
    lease_entry(cache, entries[1])
    assert list_existing(entries) == [entries[1]]
    assert "KCOTTON_CACHE_LIMIT_GB" in capsys.readouterr().err


def test_lease_of_another_process_holds_until_it_is_killed(cache, entries):
    with start_lease_holder(cache, entries[0]) as process:
        evict_entries(cache, 0)
        assert remove_entries(cache, entries[:1]) == []
        assert list_existing(entries) == entries[:1]
        process.kill()
    evict_entries(cache, 0)
    assert list_existing(entries) == []


def test_exit_enforces_limit_and_keeps_most_recently_used(cache, entries, monkeypatch):
    monkeypatch.setenv("KCOTTON_CACHE_LIMIT_GB", "3.5e-6")
    with start_lease_holder(cache, entries[1]):
        (entries[1] / "2.jpg").write_bytes(bytes(2000))
    assert list_existing(entries) == [entries[1]]


@pytest.mark.parametrize("value", ["20GB", "-1", "nan", "inf"])
def test_invalid_limit_is_refused(monkeypatch, value):
    monkeypatch.setenv("KCOTTON_CACHE_LIMIT_GB", value)
    with pytest.raises(KcottonError, match="KCOTTON_CACHE_LIMIT_GB must be a number"):
        read_environment()
