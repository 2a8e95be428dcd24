"""From a key to the stored samples that have it, and what that reads."""

import pytest

import shardmix
from shardmix.catalog.selecting import key_search, prepared
from shardmix.catalog.selecting.key_search import find_key
from shardmix.storage.storage import Storage
from tests.support.data import index, tar_bytes, write_subset
from tests.support.rows import write_file, write_rows


def finder_of(shards, **subset):
    mixture = shardmix.Mixer({"s": shardmix.Subset(shards, **subset)}).core.mixture
    storage = Storage({}, mixture.settings)
    return lambda key, shards=None: find_key(mixture.catalogs[0], key, storage, shards).tolist()


def write_tars(folder, keys_by_name):
    for name, keys in keys_by_name.items():
        (folder / name).write_bytes(tar_bytes([(f"{key}.txt", b"text") for key in keys]))


def test_a_numbered_key_is_found_without_reading(tmp_path, server):
    write_rows(tmp_path, "a", [30, 0, 40], "parquet")
    find = finder_of(f"{server.url}/a-{{000..002}}.parquet")
    server.log.clear()
    assert [find(f"a-002.parquet:{row}") for row in (0, 39, 40, "07", "-1", "9" * 40)] == [[30], [69], [], [], [], []]
    assert find("a-003.parquet:0") == find("7") == find("a-002.parquet:1", [0]) == []
    assert not server.log


def test_an_index_answers_for_its_shards(tmp_path, server):
    index(write_subset(tmp_path, "a", [30, 0, 40]))
    find = finder_of(f"{server.url}/a-{{000..002}}.tar", where={"__key__": {"not_in": ["a_00035"]}})
    server.log.clear()
    assert [find("a_00003"), find("a_00035"), find("a_00070"), find("")] == [[3], [35], [], []]
    assert server.log and not server.shard_log()


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_every_sample_with_a_key_is_found(tmp_path, kind):
    write_file(tmp_path / f"0.{kind}", [{"id": key} for key in (5, 7, 5)])
    write_file(tmp_path / f"1.{kind}", [{"id": key} for key in (6, 5)])
    find = finder_of(tmp_path / f"*.{kind}", key="id")
    assert [find("5"), find("6"), find("5", [1])] == [[0, 2, 4], [3], [4]]


def test_keys_with_one_hash_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(key_search, "xxh32_intdigest", len)
    assert finder_of(write_subset(tmp_path, "a", [5, 5]))("a_00007") == [7]


def test_the_keys_of_a_large_subset_are_gathered_once(tmp_path, server, monkeypatch):
    monkeypatch.setattr(prepared, "LARGE", 10)
    index(write_subset(tmp_path, "a", [10] * 6))
    assert finder_of(f"{server.url}/a-{{000..005}}.tar")("a_00003") == [3]
    find = finder_of(f"{server.url}/a-{{000..005}}.tar")
    server.log.clear()
    assert find("a_00042") == [42]
    assert len({path for path, *_ in server.log if path.endswith("offsets")}) == 1


def test_a_key_that_names_a_shard_is_also_found_in_another(tmp_path, server):
    keys = {f"{shard:03}.tar": [f"{shard:03}{row}" for row in range(4)] for shard in range(9)}
    keys["008.tar"][1] = "0062"
    write_tars(tmp_path, keys)
    find = finder_of(f"{server.url}/{{000..008}}.tar", samples_per_shard=4)
    server.log.clear()
    assert find("0062", [6]) == [26]
    assert len({path for path, *_ in server.shard_log()}) == 1
    assert find("0062") == [26, 33]


def test_keys_that_restart_in_each_shard_do_not_name_the_first(tmp_path):
    write_tars(tmp_path, {f"{shard}.tar": ["00", "01"] for shard in range(3)})
    assert finder_of(tmp_path / "*.tar", samples_per_shard=2)("01") == [1, 3, 5]
