"""What the disk cache costs while it fills, and what it saves afterwards."""

import pytest

import shardmix
from tests.support.data import keys_of, padded, write_linked


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_linked(tmp_path, "a", 24, 200, padded(8000))


def loader_of(server, access, **settings):
    subset = shardmix.Subset(server.url + "/a-{000..023}.tar", access=access)
    return shardmix.Loader(shardmix.Mixer({"a": subset}, 20, stop="down", **settings))


def epoch(server, loader):
    """The batches' keys, and the bytes of shards that were fetched for them."""
    server.forget()
    return keys_of(loader), server.bytes_sent(".tar")


@pytest.mark.parametrize("access", ["seek", "sequential"])
@pytest.mark.parametrize(
    "settings", [{"rank": 3, "world_size": 8}, {"shuffle_window": 1000}], ids=["one rank of 8", "several windows"]
)
def test_a_cold_cache_fetches_about_as_much_as_none_and_a_warm_one_next_to_nothing(server, access, settings):
    expected, uncached = epoch(server, loader_of(server, access, **settings))
    settings = settings | {"cache": {"max_bytes": "1GB"}}

    keys, cold = epoch(server, loader_of(server, access, **settings))
    assert keys == expected
    assert cold < 1.15 * uncached

    loader = loader_of(server, access, **settings)
    keys, warm = epoch(server, loader)
    assert keys == expected
    assert warm < 0.01 * uncached
    assert loader.stats()["bytes_from_cache"] > 0.9 * uncached


@pytest.mark.parametrize("access", ["seek", "sequential"])
def test_the_next_epoch_is_served_from_it_though_its_reads_start_elsewhere(server, access):
    loader = loader_of(server, access, cache={"max_bytes": "1GB"})
    (first, cold), (second, warm) = epoch(server, loader), epoch(server, loader)
    assert first != second
    assert warm < 0.01 * cold
