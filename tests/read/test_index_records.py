"""The records of an index of version 2: what finding samples in them costs, and what becomes of bad ones."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import pytest

import shardmix
from shardmix.catalog import shared_index
from shardmix.config.storage import Limits
from shardmix.formats.base import Summary, in_memory
from shardmix.formats.offsets import IndexWriter, Offsets
from shardmix.formats.record_pages import PAGE_RECORDS
from shardmix.formats.tar.format import Tar
from shardmix.read import index_records
from shardmix.storage import local
from tests.formats.test_released_formats import write_data
from tests.support.data import (
    all_keys,
    everything,
    flat,
    index,
    link,
    members_of,
    tar_bytes,
    usual_fields,
    write_linked,
    write_subset,
)
from tests.support.server import Server

VERSION_1 = Path(__file__).parents[1] / "formats/index-v1"


def index_requests(server):
    return [length for path, _, length in server.log if path.endswith(".offsets")]


def test_a_block_costs_one_small_request_to_its_index(tmp_path):
    write_linked(tmp_path, "a", 60, 2000)
    with Server(tmp_path).running() as server:
        subsets = {f"s{n}": f"{server.url}/a-{{{20 * n:03}..{20 * n + 19:03}}}.tar" for n in range(3)}
        keys = flat(shardmix.Mixer(subsets, 50, stop="total", rank=5, world_size=64))
    assert len(keys) > 1800
    assert 0 < len(index_requests(server)) <= len(server.shard_log())
    assert sum(index_requests(server)) < 3 * 36 * len(keys)  # a record has 36 bytes


def test_samples_of_any_shape_come_from_one_mix_of_indexes(tmp_path, server):
    """Records with gaps and long keys, a shard that records do not suit, and one of version 1."""
    write_data(tmp_path)
    shutil.copytree(VERSION_1, tmp_path / "_shardmix")

    def uneven(key, number):
        return usual_fields(key, number) | {f"x{n}": b"x" for n in range(number % 3)}

    def outsized(key, number):
        return usual_fields(key, number) | {f"x{n}": b"x" for n in range(200 * (number == 5))}

    index(write_subset(tmp_path, "dé" * 20, [50], uneven), write_subset(tmp_path, "e", [300], outsized))
    listed = json.loads((tmp_path / "_shardmix/index.json").read_text())["shards"]
    assert list(zip(listed["version"], listed["layout"]))[-3:] == [(1, -1), (2, 0), (2, -1)]
    for root in (tmp_path, server.url):
        samples = list(shardmix.Mixer({"s": f"{root}/_shardmix/index.json"}, 32, stop="once").samples())
        fields = {sample["__key__"]: sum(sample[name] == b"x" for name in sample) for sample in samples}
        assert len(fields) == len(samples) == 1910 + 330 + 5 + 50 + 300
        assert [fields[key] for key in all_keys("dé" * 20, 50)] == [number % 3 for number in range(50)]
        assert fields["e_00005"] == 200
        assert all(sample["txt"] == f"text of {sample['__key__']}".encode() for sample in samples)


def test_offsets_beyond_32_bits():
    writer = IndexWriter()
    members = [("bin", 512 + number * 2**33, 2**32 + number, 7) for number in range(20)]
    for number, member in enumerate(members):
        writer.add(f"key{number}", [member])
    opened = Offsets(in_memory(writer.file(Summary(20, mark=writer.fingerprint()))), 0, Limits(member_bytes=2**33))
    assert opened.summary.layout.number_bytes == 8
    assert opened.locate(3, 20).members.tolist() == [[0, *member[1:]] for member in members[3:]]


def test_no_record_is_huge(tmp_path):
    writer = IndexWriter()
    writer.add("key", [(f"f{number}", 1024 * number, 1, 7) for number in range(3000)])
    opened = Offsets(in_memory(writer.file(Summary(1, mark=writer.fingerprint()))))
    assert opened.summary.layout is None
    assert len(opened.locate(0, 1).members) == 3000

    index(write_subset(tmp_path, "a", [4]))
    path = tmp_path / "_shardmix/index.json"
    [(name, entry)] = shared_index.entries(json.loads(path.read_text())).items()
    path.write_bytes(shared_index.encode({name: entry._replace(layout=entry.layout._replace(members=2**25))}))
    with pytest.raises(shardmix.DataError, match="layout of records is malformed"):
        shardmix.Mixer({"a": str(path)}, 4)


def test_records_that_do_not_fit_the_cache_still_give_the_same_batches(tmp_path, server, monkeypatch):
    index(write_subset(tmp_path, "a", [250] * 3))
    mix = shardmix.Mixer({"a": f"{server.url}/a-{{000..002}}.tar"}, 32, stop="once", buffer_bytes="200KiB")
    expected = flat(mix)
    sizes = []
    evict = index_records.RecordCache._evict

    def evict_to_little(cache, in_use):
        cache._limit = 4000
        evict(cache, in_use)
        sizes.append(cache._nbytes)

    monkeypatch.setattr(index_records.RecordCache, "_evict", evict_to_little)
    assert flat(mix) == expected
    assert len(sizes) > 3 and max(sizes) <= 4000


@pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_corrupt_page_costs_just_its_own_samples(tmp_path, server, is_remote):
    index(write_subset(tmp_path, "a", [200]))
    [path] = tmp_path.rglob("*.offsets")
    path.write_bytes(path.read_bytes().replace(b"a_00040", b"a_00041"))
    shard = f"{server.url if is_remote else tmp_path}/a-000.tar"
    with pytest.raises(shardmix.DataError, match=r"a-000\.tar: its index is corrupt"):
        everything(shard)
    keys = everything(shard, {"on_error": "substitute"})
    replaced = [number for number, key in enumerate(all_keys("a", 200)) if keys[number] != key]
    assert replaced == list(range(2 * PAGE_RECORDS, 3 * PAGE_RECORDS))


@pytest.mark.parametrize("fields", [{"cls": b"1", "txt": b"other"}, {"new": b"1", "txt": b"text of a_00000"}])
def test_an_index_that_is_written_again_for_a_changed_shard_is_noticed(tmp_path, server, fields):
    index(write_subset(tmp_path, "a", [40]))
    mix = shardmix.Mixer({"a": f"{server.url}/a-000.tar"}, 8, stop="once")
    index(write_subset(tmp_path, "a", [40], lambda key, number: fields))
    with pytest.raises(shardmix.DataError, match=r"a-000\.tar.*changed since it was indexed"):
        list(mix)


def test_links_that_indexing_has_skipped_are_refused_by_a_mix_that_does_not_accept_them(tmp_path, server):
    write_subset(tmp_path, "a", [4, 4])
    members = [*members_of("a", range(4, 8)), link("a_00007.jpg", "elsewhere", b"2")]
    (tmp_path / "a-001.tar").write_bytes(tar_bytes(members))
    config = {"subsets": {"a": "a-*.tar"}, "limits": {"skip_links": True}}
    (tmp_path / "mix.json").write_text(json.dumps(config))
    index(tmp_path / "mix.json")
    with pytest.raises(shardmix.ConfigError, match=r"a-001\.tar.*symbolic links"):
        everything(f"{server.url}/a-{{000..001}}.tar")


def as_version_1(path, shard):
    """Gives the released index file of a shard that shard's date, as if it had been made here."""
    data = path.read_bytes()
    [length] = struct.unpack_from("<I", data, 12)
    header = json.dumps(json.loads(data[20 : 20 + length]) | {"stamp": local.stat(str(shard)).stamp}).encode()
    return data[:12] + struct.pack("<II", len(header), zlib.crc32(header)) + header + data[20 + length :]


def test_an_upgrade_walks_no_shard_and_running_jobs_go_on(tmp_path, server, monkeypatch, capsys):
    write_data(tmp_path)
    shutil.copytree(VERSION_1, tmp_path / "_shardmix")
    listed = json.loads((VERSION_1 / "index.json").read_text())["shards"]
    for name, part in zip(listed["name"], listed["part"]):
        path = tmp_path / f"_shardmix/shards/{part}.offsets"
        path.write_bytes(as_version_1(path, tmp_path / name))
    earlier = {path: path.read_bytes() for path in (tmp_path / "_shardmix/shards").iterdir()}

    def new_mix():
        return shardmix.Mixer({"a": f"{server.url}/a-*.tar"}, 32, stop="once")

    running = new_mix()
    expected = flat(new_mix())
    monkeypatch.setattr(Tar, "indexer", None)
    index(tmp_path, value=["cls"])
    assert "Upgraded the index of 17 shards" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in earlier} == earlier
    assert flat(running) == expected

    for path in tmp_path.glob("_shardmix/shards/????????????????.offsets"):
        path.unlink()
    assert flat(new_mix()) == expected


def test_the_cache_of_an_earlier_release_is_converted(tmp_path, monkeypatch, cache):
    shard = write_subset(tmp_path, "c", [5]).replace("{000..000}", "000")
    everything(shard)
    [entry] = cache.rglob("*.v2.offsets")
    entry.unlink()
    listed = json.loads((VERSION_1 / "index.json").read_text())["shards"]
    released = VERSION_1 / f"shards/{listed['part'][listed['name'].index('c-000.tar')]}.offsets"
    entry.with_name(entry.name.replace(".v2", "")).write_bytes(as_version_1(released, shard))
    monkeypatch.setattr(Tar, "indexer", None)
    assert everything(shard) == all_keys("c", 5)
    assert entry.exists()
