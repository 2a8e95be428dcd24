"""The same shards from HTTP and S3."""

import gzip
import itertools
import json
import os

import pytest

import shardmix
from tests.support.data import all_keys, everything, index, keys_of, write_subset
from tests.support.resume import check_resume

SETTINGS = {"batch_size": 16, "lanes": 2, "shuffle_window": 300, "stop": "all_exhausted"}


def written(folder):
    """Two subsets' patterns, relative to the folder."""
    patterns = write_subset(folder / "my données", "a", [250, 0, 180]), write_subset(folder, "b", [30])
    return {name: pattern.removeprefix(str(folder)) for name, pattern in zip("ab", patterns)}


def mixer(root, patterns, options=None, access=None, **settings):
    subsets = {n: shardmix.Subset(f"{root}{p}", storage_options=options, access=access) for n, p in patterns.items()}
    return shardmix.Mixer(subsets, **SETTINGS | {"stop": "total"} | settings)


@pytest.mark.parametrize("access", [None, "sequential"])
def test_remote_copies_give_the_same_batches_and_share_states(store, tmp_path, access, cache):
    patterns = written(tmp_path)
    index(*(f"{tmp_path}{pattern}" for pattern in patterns.values()))
    store.publish()
    local = shardmix.Loader(mixer(tmp_path, patterns, access=access))
    expected = keys_of(mixer(tmp_path, patterns, access=access))
    remote = mixer(store.url, patterns, store.options, access)
    assert keys_of(remote) == expected

    forked = shardmix.Loader(remote, num_workers=2, multiprocessing_context="fork")  # the parent has used the client
    list(itertools.islice(local, 5))
    forked.load_state_dict(local.state_dict())
    assert keys_of(itertools.islice(forked, 9)) == expected[5:14]
    local.load_state_dict(forked.state_dict())
    assert keys_of(local) == expected[14:]
    assert os.listdir(cache) == []
    assert "testing" not in json.dumps(forked.state_dict())


def test_small_data_without_counts_is_indexed_on_first_use(store, tmp_path):
    patterns = written(tmp_path)
    (tmp_path / "b-000.tar").write_bytes(gzip.compress((tmp_path / "b-000.tar").read_bytes()))
    store.publish()
    assert keys_of(mixer(store.url, patterns, store.options)) == keys_of(mixer(tmp_path, patterns))


def test_large_data_without_counts_needs_the_command_or_a_count(store, tmp_path):
    write_subset(tmp_path, "a", [20, 20])
    store.publish()
    shards, small = store.url + "/a-{000..001}.tar", {"limits": {"auto_index_bytes": 1000}}
    with pytest.raises(shardmix.ConfigError, match=r"shardmix index '.*/a-\{000..001\}\.tar'.*samples_per_shard"):
        everything(shards, small, storage_options=store.options)
    assert everything(shards, small, storage_options=store.options, samples_per_shard=20) == all_keys("a", 40)


def test_a_missing_shard_is_named(store, tmp_path):
    write_subset(tmp_path, "a", [2])
    store.publish()
    with pytest.raises(shardmix.DataError, match=r"a-001\.tar: not found \(HTTP 404"):
        everything(store.url + "/a-{000..001}.tar", storage_options=store.options)


@pytest.mark.parametrize("counts", [[21], [20]], ids=["other size", "same size"])
def test_a_replaced_shard_is_noticed(store, tmp_path, counts):
    index(write_subset(tmp_path, "a", [20]))
    write_subset(tmp_path, "b", counts)
    (tmp_path / "b-000.tar").replace(tmp_path / "a-000.tar")
    store.publish()
    for root, options in [(store.url, store.options), (tmp_path, None)]:
        with pytest.raises(shardmix.DataError, match=r"a-000\.tar: it has changed since it was indexed"):
            everything(f"{root}/a-000.tar", storage_options=options)


def test_buckets_are_listed_and_indexed_in_place(bucket, tmp_path, cache):
    write_subset(tmp_path / "d", "a", [5, 6])
    bucket.publish()
    index(bucket.url + "/d/*.tar", options=bucket.options)
    for shards in ("/d/*.tar", "/d/", "/d/a-00?.tar", "/d/_shardmix/index.json"):
        assert everything(bucket.url + shards, storage_options=bucket.options) == all_keys("a", 11)
    assert os.listdir(cache) == []
    with pytest.raises(shardmix.ConfigError, match="matches nothing"):
        everything(bucket.url + "/d/b*.tar", storage_options=bucket.options)


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_resume_at_every_step(server, tmp_path, access):
    subsets = {name: {"shards": server.url + pattern, "access": access} for name, pattern in written(tmp_path).items()}
    check_resume(subsets, batch_size=50, shuffle_window=100, stop="total")
