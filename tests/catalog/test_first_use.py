"""Finding local shards, and indexing them on first use."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

import shardmix
from shardmix.formats.tar.format import Tar
from tests.support.data import all_keys, everything, flat, write_subset


def test_every_way_to_name_shards(tmp_path, monkeypatch):
    braces = write_subset(tmp_path / "my data", "a", [3, 4])
    (tmp_path / "my data" / "notes.txt").write_text("not a shard")
    (tmp_path / "my data" / "._a-000.tar").write_text("macOS")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    files = ["my data/a-000.tar", tmp_path / "my data/a-001.tar"]
    joined = "my data/a-000.tar::my data/a-001.tar"
    for shards in (
        braces,
        f"file://{braces}",
        "my data/*.tar",
        "my data/*",
        "my data",
        "~/my data/",
        ".",
        files,
        joined,
    ):
        assert everything(shards) == all_keys("a", 7), shards


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ("b-*.tar", r"b-\*\.tar matches nothing"),
        ("a-{000..002}.tar", r"a-002\.tar: there is no such file"),
        ("a-{000..001.tar", "braces"),
        (["a-000.tar", "a-*.tar"], "listed twice"),
        ("empty", "holds no shards"),
        ("none-000.tar", "no samples but a positive weight"),
    ],
)
def test_mistakes_show_when_the_mix_is_built(tmp_path, monkeypatch, shards, message):
    write_subset(tmp_path, "a", [3, 4])
    write_subset(tmp_path, "none", [0])
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(shardmix.ShardmixError, match=f"subset 's'.*{message}"):
        shardmix.Mixer({"s": shards})


def test_a_subset_without_weight_is_never_opened(subsets):
    mix = shardmix.Mixer({"one": subsets["one"], "gone": shardmix.Subset("/nowhere/*.tar", weight=0)}, 8)
    assert {key[:3] for key in flat(mix)} == {"one"}


def test_the_index_is_reused_kept_away_from_the_data_and_renewed(tmp_path, monkeypatch, cache):
    shards = write_subset(tmp_path, "a", [1500, 4])
    assert everything(shards) == all_keys("a", 1504)
    assert sorted(os.listdir(tmp_path)) == ["a-000.tar", "a-001.tar"]
    with monkeypatch.context() as patch:
        patch.setattr(Tar, "indexer", None)
        assert everything(shards) == all_keys("a", 1504)
    for file in cache.rglob("*.offsets"):
        file.write_bytes(file.read_bytes()[:-9])
    assert everything(shards) == all_keys("a", 1504)
    for file in cache.rglob("*.offsets"):
        file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    assert everything(shards) == all_keys("a", 1504)
    write_subset(tmp_path, "a", [2, 3])
    assert everything(shards) == all_keys("a", 5)


def test_a_shard_that_changes_under_a_running_mix_is_an_error(tmp_path):
    mix = shardmix.Mixer({"s": write_subset(tmp_path, "a", [600])}, 8, stop="down")
    batches = iter(mix)
    next(batches)
    write_subset(tmp_path, "a", [600], lambda key, _: {"cls": b"1", "txt": b"other"})
    for source in (batches, mix):
        with pytest.raises(shardmix.DataError, match=r"a-000\.tar.*(replaced|changed)"):
            list(source)


def count_builds(shards):
    built, real = [], Tar.indexer
    Tar.indexer = lambda self, storage, url, stat: built.append(url) or real(self, storage, url, stat)
    return everything(shards), built


def test_processes_that_start_together_index_each_shard_once(tmp_path):
    shards = write_subset(tmp_path, "a", [150] * 12)
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        results = list(pool.map(count_builds, [shards] * 4))
    assert all(keys == all_keys("a", 1800) for keys, _ in results)
    assert sum(len(built) for _, built in results) == 12


def test_a_folder_that_exists_is_meant_literally(tmp_path):
    braces = write_subset(tmp_path / "x{a,b} [1]" / "data", "a", [3, 4])
    assert everything(braces) == everything(tmp_path / "x{a,b} [1]" / "d*" / "*.tar") == all_keys("a", 7)
