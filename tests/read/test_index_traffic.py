"""What an index costs to read, and what is fetched before the first batch."""

import json
import re
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardmix
from tests.support.data import flat, index, keys_of, padded, write_linked, write_subset
from tests.support.server import Server

SHARDS, COUNT = 300, 3000  # more shards than a window touches
PATTERN = f"/a-{{000..{SHARDS - 1}}}.tar"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    write_linked(folder, "a", SHARDS, COUNT, padded(4000))
    return folder


@pytest.fixture
def many(folder):
    with Server(folder).running() as running:
        yield running


def mixer(root, **settings):
    return shardmix.Mixer({"a": f"{root}{PATTERN}"}, 32, stop="down", rank=7, world_size=64, **settings)


def test_building_a_mix_reads_one_index_file_and_nothing_for_each_shard(many):
    assert len(mixer(many.url)) == SHARDS * COUNT // (32 * 64)
    assert [path for path, *_ in many.log] == ["/_shardmix/index.json"]
    assert len(many.requests) < 20


@pytest.mark.parametrize(
    "settings", [{}, {"buffer_bytes": "48MiB", "shuffle_window": 3000}], ids=["defaults", "several small windows"]
)
def test_only_the_needed_pages_of_offsets_are_fetched_and_each_once(many, folder, settings):
    remote = mixer(many.url, **settings)
    reads_of_the_build = len(many.log)
    assert keys_of(remote) == keys_of(mixer(folder, **settings))
    reads = Counter((path, start) for path, start, _ in many.log[reads_of_the_build:] if path.endswith(".offsets"))
    files = {path for path, _ in reads}
    assert len(files) > 100
    assert max(reads.values()) == 1
    assert many.bytes_sent(".offsets") < 0.85 * sum((folder / path[1:]).stat().st_size for path in files)
    assert many.bytes_sent(".offsets") + many.bytes_sent("index.json") < 0.05 * many.bytes_sent(".tar")


@pytest.mark.timeout(60)
def test_the_first_batch_comes_though_the_server_holds_back_all_that_it_does_not_need(many, folder):
    """With two requests at a time, any reading ahead that came before it would block it for ever."""
    first = next(iter(mixer(folder)))
    with tarfile.open(folder / "a-000.tar") as archive:
        places = {member.name.partition(".")[0]: member.offset_data for member in archive}
    needed = [(url.rpartition("/")[2], places[key]) for url, key in zip(first["__url__"], first["__key__"])]
    listed = json.loads((folder / "_shardmix/index.json").read_text())["shards"]
    shard_of = {f"{part}.v2.offsets": name for part, name in zip(listed["part"], listed["name"])}

    def is_needed(request):
        name, (start, last) = request.path.rpartition("/")[2], map(int, re.findall(r"\d+", request.headers["range"]))
        return any(shard_of.get(name) == shard or (name == shard and start <= at <= last) for shard, at in needed)

    batches = iter(mixer(many.url, network={"concurrency": 2, "timeout": 3600}))
    many.holds = lambda request: not is_needed(request)
    assert flat([next(batches)]) == first["__key__"]
    many.wait_until_held()  # reading ahead starts without another call


@pytest.mark.parametrize("named", ["shard", "glob", "index"])
def test_a_hundred_subsets_in_one_folder_fetch_its_index_once(many, named):
    subsets = {
        f"s{number}": shardmix.Subset(
            f"{many.url}/a-{number:03}{'*' if named == 'glob' else ''}.tar",
            index=f"{many.url}/_shardmix" if named == "index" else None,
        )
        for number in range(100)
    }
    assert len(shardmix.Mixer(subsets, 100, stop="total")) == COUNT
    asked = Counter(request.path for request in many.requests)
    assert asked["/_shardmix/index.json"] == max(asked.values()) == 1
    assert len(asked) < 20


def test_subsets_are_opened_side_by_side(server, tmp_path):
    for name in "abcd":
        index(write_subset(tmp_path / name, name, [5]))
    server.holds = lambda request: request.path.endswith("/_shardmix/index.json")
    subsets = {name: f"{server.url}/{name}/{name}-000.tar" for name in "abcd"}
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(shardmix.Mixer, subsets, 5, stop="total", network={"timeout": 3600})
        try:
            for name in subsets:
                server.wait_until_held(f"/{name}/")
        finally:
            server.release()
    assert len(building.result()) == 4
