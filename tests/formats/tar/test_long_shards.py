"""Indexing a shard of very many samples takes little memory, and still compares each key with all before it."""

import itertools
import tarfile
import tracemalloc

import pytest

import shardmix
from shardmix.formats.tar import seen_keys
from tests.support.data import cli_json, index

MANY = 70_000  # more keys than are remembered as they are


def write_empty_files(path, names):
    """tarfile takes too long for so many, so its header for a file without a name is filled in."""
    blank = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
    checksum = int(blank[148:154], 8)
    with path.open("wb") as file:
        for name in map(str.encode, names):
            file.write(name + blank[len(name) : 148] + b"%06o" % (checksum + sum(name)) + blank[154:])
        file.write(bytes(1024))
    return path


def texts(numbers):
    return (f"{number:08}.txt" for number in numbers)


def test_the_memory_of_indexing_grows_by_a_few_bytes_for_each_sample(tmp_path, monkeypatch):
    """Tracing is slow, so the shards are short here and their keys are packed sooner."""
    monkeypatch.setattr(seen_keys, "_RECENT", 1024)

    def peak(count):
        path = write_empty_files(tmp_path / f"{count}.tar", texts(range(count)))
        tracemalloc.start()
        try:
            index(path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    index(write_empty_files(tmp_path / "first.tar", texts(range(3))))  # so that imports are not counted
    assert peak(6 * 4096) - peak(2 * 4096) < 40 * 4 * 4096  # a set of the keys alone takes 100 bytes for each


def test_samples_are_found_all_over_a_long_shard(tmp_path):
    path = write_empty_files(tmp_path / "a.tar", texts(range(MANY)))
    mix = shardmix.Mixer({"a": path}, 1, stop="down", shuffle=False, rank=999, world_size=1000)
    assert [batch["__key__"][0] for batch in mix] == [f"{number:08}" for number in range(999, MANY, 1000)]


@pytest.mark.parametrize("key", [0, MANY - 2], ids=["early", "recent"])
def test_a_file_far_from_the_rest_of_its_sample_is_found(tmp_path, key):
    path = write_empty_files(tmp_path / "a.tar", itertools.chain(texts(range(MANY)), [f"{key:08}.cls"]))
    with pytest.raises(shardmix.DataError, match=f"not sorted: the files of sample '{key:08}'"):
        index(path)


def test_repeated_keys_are_counted_and_falling_ones_are_not_taken_for_them(tmp_path):
    path = write_empty_files(tmp_path / "a.tar", texts([*reversed(range(MANY)), MANY - 1, MANY // 2, 5]))
    [finding] = cli_json("check", path)["findings"]
    assert (finding["samples"], finding["notes"]) == (MANY + 3, {"repeated keys": 3})
