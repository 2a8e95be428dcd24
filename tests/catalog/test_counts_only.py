"""Large data with nothing but counts beside it, as img2dataset leaves it. "Large" is above limits.auto_index_bytes."""

import itertools
import json
import os

import pytest

import shardmix
from tests.support.data import all_keys, flat, index, keys_of, warnings_of, write_counts, write_subset

SHARDS, COUNT = 40, 12
PATTERN = "/a-{000..039}.tar"
pytestmark = pytest.mark.filterwarnings("ignore:.*counts but no index")


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_subset(tmp_path, "a", [COUNT] * SHARDS)
    write_counts(tmp_path, COUNT)


@pytest.fixture(params=["local", "remote"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("server").url


def mixer(root, access=None, **settings):
    settings = {"stop": "down", "shuffle_window": 24, "limits": {"auto_index_bytes": 100_000}} | settings
    return shardmix.Mixer({"a": shardmix.Subset(root + PATTERN, access=access)}, 8, **settings)


def access_of(mix):
    return mix.plan()["subsets"][0]["access"]


def test_it_is_read_from_the_start_and_no_shard_is_indexed(root, cache):
    mix = mixer(root)
    assert access_of(mix) == "sequential"
    assert sorted(flat(mix)) == all_keys("a", SHARDS * COUNT)
    assert os.listdir(cache) == []


def test_a_build_looks_at_the_first_header_only(server):
    assert len(mixer(server.url)) == SHARDS * COUNT // 8
    assert {request.path for request in server.requests if request.is_for_shard} == {"/a-000.tar"}
    assert server.bytes_sent(".tar") <= 1024


def test_a_rank_starts_without_the_shards_of_other_ranks(root, tmp_path):
    def rank():
        return mixer(root, rank=3, world_size=8)

    batches = list(rank())
    used = {url.rpartition("/")[2] for batch in batches for url in batch["__url__"]} | {"a-000.tar"}
    assert len(used) < 10
    for path in tmp_path.glob("*.tar"):
        if path.name not in used:
            path.write_bytes(b"no tar")
    assert keys_of(rank()) == keys_of(batches)


def test_a_whole_job_warns_once_with_the_command(root):
    def job():
        loader = shardmix.Loader(mixer(root), num_workers=2)
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        assert len(list(loader)) + 1 == len(list(loader))

    [message] = warnings_of(job)
    assert f"shardmix index '{root}{PATTERN}'" in message
    assert message in mixer(root).plan()["warnings"]


def test_several_subsets_share_one_warning(root):
    subsets = {name: f"{root}/a-{{0{tens}0..0{tens}9}}.tar" for tens, name in enumerate("xyz")}
    [message] = warnings_of(lambda: shardmix.Mixer(subsets, stop="total", limits={"auto_index_bytes": 100_000}))
    assert "'x', 'y', 'z'" in message
    assert "shardmix index CONFIG" in message


def test_other_ranks_and_a_chosen_access_give_no_warning(root):
    assert warnings_of(lambda: list(mixer(root, rank=1, world_size=2))) == []
    assert warnings_of(lambda: list(mixer(root, "sequential"))) == []


def test_choosing_seek_warns_of_the_walks_and_works(root):
    found = []
    [message] = warnings_of(lambda: found.extend(flat(mixer(root, "seek"))))
    assert "must first walk each shard" in message
    assert sorted(found) == all_keys("a", SHARDS * COUNT)


def test_small_local_data_has_the_order_of_a_remote_copy_but_is_indexed_on_the_way(tmp_path, cache):
    assert warnings_of(lambda: list(mixer(str(tmp_path), limits={}))) == []
    assert access_of(mixer(str(tmp_path), limits={})) == "sequential"
    assert os.listdir(cache)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_goes_on_with_the_same_batches_after_the_data_was_indexed(root, tmp_path, workers):
    loader = shardmix.Loader(mixer(root, lanes=2))
    start = keys_of(itertools.islice(loader, 7))
    state = json.dumps(loader.state_dict())
    rest, next_epoch = keys_of(loader), keys_of(loader)

    index(tmp_path)
    assert warnings_of(lambda: mixer(root)) == []
    assert access_of(mixer(root)) == "seek"
    assert keys_of(mixer(root, lanes=2)) != start + rest

    resumed = shardmix.Loader(mixer(root, lanes=2), num_workers=workers)
    resumed.load_state_dict(json.loads(state))
    assert keys_of(resumed) == rest
    again = shardmix.Loader(mixer(root, lanes=2))
    again.load_state_dict(resumed.state_dict())
    assert keys_of(again) == next_epoch


def test_a_state_of_indexed_data_goes_on_where_the_index_is_missing(root, tmp_path):
    index(tmp_path)
    loader = shardmix.Loader(mixer(root))
    list(itertools.islice(loader, 7))
    state, rest = loader.state_dict(), keys_of(loader)
    (tmp_path / "_shardmix/index.json").unlink()
    resumed = shardmix.Loader(mixer(root))
    with pytest.warns(shardmix.ShardmixWarning, match="must first walk each shard.*shardmix index"):
        resumed.load_state_dict(state)
    assert keys_of(resumed) == rest
