"""The per-user cache may be damaged, full or absent. That costs time, and changes no sample."""

import errno
import os

import pytest

import shardmix
from shardmix.catalog.selecting import prepared
from shardmix.storage import local
from tests.support.data import flat, warnings_of
from tests.support.rows import write_rows


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds a mix of 40 packed subsets, each of which has a cached result, and gives its keys."""
    monkeypatch.setattr(prepared, "LARGE", 10)
    shards = write_rows(tmp_path, "a", [150, 90], "jsonl", lambda key, n: {"id": key, "n": 1 + n % 7, "part": n % 40})
    subset = shardmix.Subset(shards, key="id", split_by="part", where={"n": {"min": 2}})
    return lambda: flat(shardmix.Mixer({"a": subset}, pack={"length": 16, "by": "n"}, stop="once"))


def results_in(cache):
    return {path: path.stat().st_ino for path in cache.glob("prepared-*/*/*.array")}


def test_all_results_of_one_mix_stay_in_the_cache(build, cache, monkeypatch):
    monkeypatch.setattr(prepared, "_KEPT_BYTES", 0)
    old = cache / "prepared-v1/00/old.array"
    old.parent.mkdir(parents=True)
    old.write_bytes(b"of another mix")
    os.utime(old, (0, 0))
    keys, results = build(), results_in(cache)
    assert len(results) == 41 and old not in results
    monkeypatch.delattr(prepared, "_encode")
    assert build() == keys and results_in(cache) == results


@pytest.mark.parametrize("place", [-1, 45], ids=["array", "header"])
def test_a_damaged_entry_is_made_again(build, cache, place):
    keys = build()
    for path in cache.rglob("*.*"):
        data = bytearray(path.read_bytes())
        data[place] ^= 1
        path.write_bytes(data)
    assert build() == keys


@pytest.mark.parametrize("fault", ["full", "no folder"])
def test_a_cache_that_cannot_be_written_costs_only_time(build, tmp_path, monkeypatch, fault):
    def refuse(path, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    keys, again = build(), []
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHARDMIX_CACHE", str(tmp_path / ("empty" if fault == "full" else "file")))
    if fault == "full":
        monkeypatch.setattr(local, "write_atomically", refuse)
    [warning] = warnings_of(lambda: again.extend(build()))
    assert again == keys and "SHARDMIX_CACHE" in warning
