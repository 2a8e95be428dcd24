"""Memory and bytes where the data is awkward for a buffer: many subsets, huge samples, corruption and changes."""

import itertools
import os
import platform
import random
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from shardmix.read import batches
from shardmix.read.buffer import ReadBuffer
from shardmix.storage.storage import Storage
from tests.support.data import all_keys, flat, index, padded, write_linked, write_subset
from tests.support.rows import write_rows
from tests.support.server import Server

MIB = 2**20
pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


def linked(path, count):
    names = [str(path.with_name(f"copy-{number:03}-{path.name}")) for number in range(count)]
    for name in names:
        os.link(path, name)
    return names


def random_row(key, number):
    return {"id": key, "text": random.Random(number).randbytes(500).hex()}


def most_held(mix, steps):
    """The most MiB that Python and Arrow have allocated between two batches."""
    arrow_before, most = pa.total_allocated_bytes(), 0
    tracemalloc.start()
    try:
        for _ in itertools.islice(mix, steps):
            most = max(most, tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - arrow_before)
    finally:
        tracemalloc.stop()
    return most / MIB


def test_cursors_paused_in_the_row_groups_of_many_subsets_keep_to_the_budget(tmp_path):
    write_rows(tmp_path, "a", [3000], "parquet", random_row, group=1500)
    subsets = {f"s{number}": path for number, path in enumerate(linked(tmp_path / "a-000.parquet", 80))}
    assert 4 < most_held(shardmix.Mixer(subsets, 64, buffer_bytes="16MiB"), 30) < 16 + 40


def test_rare_huge_samples_of_sequential_tars_keep_to_the_budget(tmp_path):
    write_subset(tmp_path, "huge", [3], padded(8 * MIB))
    write_subset(tmp_path, "tiny", [500], padded(100))
    subsets = {
        "huge": {"shards": linked(tmp_path / "huge-000.tar", 60), "samples_per_shard": 3, "weight": "2%"},
        "tiny": {"shards": linked(tmp_path / "tiny-000.tar", 8), "samples_per_shard": 500},
    }
    subsets = {name: subset | {"access": "sequential"} for name, subset in subsets.items()}
    assert 8 < most_held(shardmix.Mixer(subsets, 8, stop="total", buffer_bytes="64MiB"), 200) < 64 + 40 + 3 * 8


def corrupt_group(path, group):
    start = pq.ParquetFile(path).metadata.row_group(group).column(0).data_page_offset
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 16)


@pytest.mark.parametrize("rows_of_a_group", [20, 400])
def test_a_corrupt_row_group_costs_its_own_rows_and_few_bytes(tmp_path, rows_of_a_group):
    """Small groups are decoded together with their neighbours, which must not be lost with them."""
    write_rows(tmp_path, "a", [4000], "parquet", random_row, group=rows_of_a_group)
    path = tmp_path / "a-000.parquet"
    corrupt_group(path, 3)
    with Server(tmp_path).running() as server:
        subset = {"shards": f"{server.url}/{path.name}", "key": "id"}
        loader = shardmix.Loader(shardmix.Mixer({"a": subset}, 50, stop="down", on_error="substitute"))
        delivered = set(flat(loader))
    lost = [number for number in range(4000) if f"a_{number:05}" not in delivered]
    assert lost == list(range(3 * rows_of_a_group, 4 * rows_of_a_group))
    assert loader.stats()["bytes_fetched"] < 3 * path.stat().st_size


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "join"])
def test_reweights_fetch_nothing_again_that_was_read_ahead(tmp_path, kind):
    """Rows with lists and the partners of a join stay in the buffer as other samples do."""

    def row(key, number):
        return random_row(key, number) | {"ids": [number, number]}

    with Server(tmp_path).running() as server:
        subsets = {}
        for name in "ab":
            rows = write_rows(tmp_path, name, [1000] * 2, "parquet" if kind == "join" else kind, row, group=250)
            subsets[name] = {"shards": rows.replace(str(tmp_path), server.url), "key": "id"}
            if kind == "join":
                tars = write_subset(tmp_path, name, [1000] * 2)
                index(tars)
                subsets[name] = {"shards": tars, "join": {"meta": subsets[name]}}

        loader = shardmix.Loader(shardmix.Mixer(subsets, 20, stop="never", shuffle_window=1000))
        for step, batch in enumerate(itertools.islice(loader, 60)):
            for ids in batch["meta.ids" if kind == "join" else "ids"]:
                assert len(ids) == 2
                ids.clear()  # as a transform may, which must not reach a later batch
            if step % 5 == 4:
                loader.reweight({"a": 1 + step % 2 / 10, "b": 1})
    stored = sum(path.stat().st_size for path in tmp_path.glob("?-00?.*") if path.suffix != ".tar")
    assert stored / 4 < loader.stats()["bytes_fetched"] < 1.5 * stored


def test_an_unforeseen_error_of_the_requests_reaches_the_consumer(tmp_path, monkeypatch):
    """More is requested than may be in flight, so the fetcher waits for requests that have all failed."""
    write_linked(tmp_path, "a", 40, 100, padded(50_000))
    read_into = Storage.read_into

    def out_of_memory(storage, url, *arguments):
        if url.endswith(".tar"):
            raise MemoryError
        return read_into(storage, url, *arguments)

    with Server(tmp_path).running() as server:
        mix = shardmix.Mixer({"a": server.url + "/a-{000..039}.tar"}, 100, buffer_bytes="16MiB")
        monkeypatch.setattr(Storage, "read_into", out_of_memory)
        with pytest.raises(MemoryError):
            next(iter(mix))


def test_local_samples_may_be_larger_than_a_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "LOCAL_CHUNK_BYTES", 1000)
    shards = write_subset(tmp_path, "a", [6], padded(5000))
    assert sorted(flat(shardmix.Mixer({"a": shards}, 2, stop="down"))) == all_keys("a", 6)


def test_the_error_of_a_failed_request_is_never_offered_to_the_buffer_as_bytes(tmp_path, monkeypatch):
    """A change of plan may make the buffer forget the failure at any moment, and it would then take them."""
    index(write_subset(tmp_path, "a", [20] * 4))
    offered, put = set(), ReadBuffer.put

    def recording_put(buffer, block, columns):
        offered.update(type(value) for field in block.table.fields for value in block.table.values(field))
        put(buffer, block, columns)

    monkeypatch.setattr(ReadBuffer, "put", recording_put)
    with Server(tmp_path).running() as server:
        mix = shardmix.Mixer({"a": server.url + "/a-{000..003}.tar"}, 10, stop="down", on_error="substitute")
        (tmp_path / "a-002.tar").unlink()
        assert set(flat(mix)) == {key for key in all_keys("a", 80) if not 40 <= int(key[2:]) < 60}
    assert offered == {bytes}


EPOCHS = """
import re, sys, shardmix

def private_mib():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

loader = shardmix.Loader(shardmix.Mixer({"a": sys.argv[1]}, 16))
before = private_mib()
for epoch in range(3):
    assert sum(len(batch["bin"]) for batch in loader) == 3200
print(private_mib() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps freed memory")
def test_an_epoch_leaves_no_buffer_behind(tmp_path, server):
    write_linked(tmp_path, "a", 16, 200, padded(2**15))  # 100 MiB
    command = [sys.executable, "-c", EPOCHS, f"{server.url}/a-{{000..015}}.tar"]
    assert float(subprocess.run(command, capture_output=True, check=True).stdout) < 70
