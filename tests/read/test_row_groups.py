"""The requests and the footers that reading Parquet takes."""

import gc
import itertools
import weakref
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from shardmix.config.storage import StorageConfig
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.registry import FORMATS
from shardmix.read.scan_shards import ScanShard
from shardmix.storage.storage import Storage
from tests.read.test_limits import linked, random_row
from tests.support.data import all_keys, flat
from tests.support.rows import write_rows
from tests.support.server import Server

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path).running() as running:
        yield running


def served_copies(server, path, count):
    return [name.replace(str(path.parent), server.url) for name in linked(path, count)]


def test_each_of_many_subsets_gets_its_footer_and_its_row_group_in_one_request(tmp_path, server):
    """There are too many for a cursor to stay paused in each."""
    write_rows(tmp_path, "a", [600], "parquet", random_row, group=600)
    urls = served_copies(server, tmp_path / "a-000.parquet", 40)
    subsets = {f"s{number}": {"shards": url, "key": "id"} for number, url in enumerate(urls)}
    mix = shardmix.Mixer(subsets, 500, stop="once", buffer_bytes="128MiB")
    server.forget()
    assert Counter(flat(mix)) == dict.fromkeys(all_keys("a", 600), 40)
    assert list(Counter(path for path, _, _ in server.log).values()) == [2] * 40


def test_small_row_groups_that_are_due_together_share_a_request(tmp_path, server):
    write_rows(tmp_path, "a", [3000], "parquet", random_row, group=300)
    mix = shardmix.Mixer({"a": {"shards": f"{server.url}/a-000.parquet", "key": "id"}}, 500, stop="once")
    server.forget()
    assert sorted(flat(mix)) == all_keys("a", 3000)
    assert len([length for _, _, length in server.log if length > 200_000]) == 1


def test_only_a_few_large_footers_are_open_at_once(tmp_path, server, monkeypatch):
    """Each takes 8 MB once it is parsed."""
    table = pa.table({f"c{number}": range(200) for number in range(40)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1, write_statistics=False)
    urls = served_copies(server, tmp_path / "a.parquet", 24)
    mix = shardmix.Mixer({"a": urls}, 200, fields=["c0"], buffer_bytes="32MiB")
    open_shards, counts, open_shard = weakref.WeakSet(), [], ScanShard.__init__

    def counted_open(shard, *arguments):
        open_shards.add(shard)
        counts.append(len(open_shards))
        open_shard(shard, *arguments)

    monkeypatch.setattr(ScanShard, "__init__", counted_open)
    assert len(flat(itertools.islice(mix, 1))) == 200
    assert len(counts) > 20
    assert max(counts) <= 12


def test_a_footer_is_freed_without_the_garbage_collector(tmp_path):
    """The collector seldom looks at objects that have been in a cache for a while."""
    write_rows(tmp_path, "a", [100], "parquet", random_row)

    def footers():
        return sum(type(found) is pq.FileMetaData for found in gc.get_objects())

    gc.disable()
    try:
        before = footers()
        shard = FORMATS["parquet"].open(Storage({}, StorageConfig()), str(tmp_path / "a-000.parquet"))
        assert sum(len(block.ids) for block in shard.cursor(ScanOptions()).read_until()) == 100
        assert footers() == before + 1
        del shard
        assert footers() == before
    finally:
        gc.enable()
