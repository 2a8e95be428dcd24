"""What reading costs by the server's count, against what `plan`, `stats()` and the warnings say."""

import os
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from shardmix.catalog.indexer import write_joins
from shardmix.config.model import checked
from shardmix.config.settings import Settings
from tests.support.data import cli_json, flat, keys_of, padded, text_of, warnings_of, write_config, write_linked
from tests.support.server import Server

SHARDS, COUNT = 60, 1200
PATTERN = f"/a-{{000..{SHARDS - 1:03}}}.tar"
ONE_RANK = {"rank": 3, "world_size": 16}


def fields(key, number):
    """Nine classes with no pattern in their order."""
    return {"bin": bytes(2000), "cls": str(pow(7, number, 10007) % 9).encode(), "txt": text_of(key)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("costs")
    write_linked(folder, "a", SHARDS, COUNT, fields, values=["cls"])
    return folder


@pytest.fixture
def server(folder):
    with Server(folder).running() as running:
        yield running


def mixer(root, subset, **settings):
    return shardmix.Mixer({"a": {"shards": f"{root}{PATTERN}", **subset}}, 20, **{"stop": "total"} | settings)


def counted(server):
    return {
        "requests": len(server.requests),
        "bytes_fetched": server.bytes_sent(),
        "index_bytes_fetched": server.bytes_sent(".offsets"),
    }


SELECTIONS = {
    "where": ({"where": {"cls": [0, 1, 2]}}, {}),
    "split_by": ({"split_by": "cls", "share_reads": False}, {"batching": "per_subset"}),
}
CASES = {
    "seek": ({}, {}),
    "small window": ({}, {"shuffle_window": 2000}),
    "small buffer": ({}, {"buffer_bytes": "8MiB"}),
    "sequential": ({"access": "sequential"}, {}),
    # These make so few requests that those for the hurried first batches would dominate a short run.
    "shared reads": ({"split_by": "cls"}, {"batching": "per_subset", "rank": 1, "world_size": 2}),
    **SELECTIONS,
}


@pytest.mark.parametrize("case", SELECTIONS)
def test_a_sparse_selection_reads_through_its_gaps(server, folder, case):
    subset, settings = SELECTIONS[case]
    settings = settings | {"rank": 3, "world_size": 8}
    mix = mixer(server.url, subset, **settings)
    server.forget()
    keys = flat(mix)
    assert keys == flat(mixer(folder, subset, **settings))
    assert len(server.shard_log()) < len(keys) / 4


@pytest.mark.parametrize("case", CASES)
def test_the_plan_is_within_a_quarter_of_the_servers_count(server, case):
    subset, settings = CASES[case]
    mix = mixer(server.url, subset, **ONE_RANK | settings)
    plan = mix.plan()
    server.forget()
    assert len(keys_of(mix)) == plan["steps_per_rank"]
    found = counted(server)
    assert {name: plan[name] for name in found} == pytest.approx(found, rel=0.25)


def test_the_plan_command_counts_for_all_workers_of_a_rank(server, tmp_path):
    config = write_config(tmp_path / "mix.json", subsets={"a": server.url + PATTERN}, batch_size=20, stop="total")
    plan = cli_json("plan", config, "--world-size", 16, "--workers", 2)
    loader = shardmix.Loader(shardmix.Mixer.from_config(config, **ONE_RANK), num_workers=2)
    server.forget()
    assert len(keys_of(loader)) == plan["steps_per_rank"]
    found = counted(server)
    assert {name: plan[name] for name in found} == pytest.approx(found, rel=0.25)
    assert {name: loader.stats()[name] for name in found} == found


def test_a_plan_reads_no_shard_and_local_data_has_no_traffic(server, folder):
    assert mixer(server.url, {}).plan()["requests"] > 0
    assert not server.shard_log()
    plan = mixer(folder, {}).plan()
    assert plan["requests"] == plan["bytes_fetched"] == plan["index_bytes_fetched"] == 0


@pytest.mark.parametrize(
    ("subset", "settings"),
    [
        ({}, {}),
        ({"access": "sequential"}, {}),
        ({"where": {"cls": 4}}, {}),
        ({}, {"fields": ["txt"]}),
        ({}, {"cache": {"max_bytes": "1GB"}}),
    ],
    ids=["seek", "sequential", "where", "fields", "cache"],
)
def test_stats_equal_the_servers_count(server, subset, settings):
    loader = shardmix.Loader(mixer(server.url, subset, rank=3, world_size=128, **settings))
    setup = counted(server)
    server.forget()
    assert len(keys_of(loader)) == len(loader)
    expected = counted(server) | {f"setup_{name}": setup[name] for name in ("requests", "bytes_fetched")}
    assert {name: loader.stats()[name] for name in expected} == expected


@pytest.mark.quick
def test_stats_count_failed_requests_and_cut_replies(server):
    loader = shardmix.Loader(mixer(server.url, {}, rank=3, world_size=256, network={"backoff": 0.001, "retries": 30}))
    server.forget()
    server.fault_rate, server.faults = 0.2, ["503", "cut"]
    assert len(keys_of(loader)) == len(loader)
    expected = counted(server) | {"retries": len(server.injected)}
    assert {name: loader.stats()[name] for name in expected} == expected


class TestResumeOfEightRanks:
    @pytest.fixture(autouse=True)
    def shards(self, tmp_path):
        write_linked(tmp_path, "a", SHARDS, 50, padded(20_000))
        with Server(tmp_path).running() as self.server:
            yield

    def resumed(self, access, world, buffer_bytes):
        """Rank 0 of a job that goes on after the first step of 8 ranks, and its warnings."""

        def loader(**settings):
            settings |= {"rank": 0, "shuffle_window": 100}
            return shardmix.Loader(mixer(self.server.url, {"access": access}, **settings))

        saver, resumed = loader(world_size=8), loader(world_size=world, buffer_bytes=buffer_bytes)
        next(iter(saver))
        return resumed, warnings_of(lambda: resumed.load_state_dict(saver.state_dict()))

    def overhead(self, loader):
        """The bytes that the rest of the epoch fetches, for each stored byte that it delivers."""
        samples = len(flat(loader))
        return loader.stats()["bytes_fetched"] / (samples * (self.server.root / "a-000.tar").stat().st_size / 50)

    def test_one_rank_whose_buffer_cannot_hold_the_lanes_warns_with_the_figure(self):
        loader, [message] = self.resumed("sequential", 1, "8MiB")
        assert "8 lanes" in message
        figure = float(re.search(r"about ([\d.]+) times the bytes", message)[1])
        overhead = self.overhead(loader)
        assert overhead > 2
        assert overhead / 2 < figure < overhead * 2

    def test_the_buffer_that_the_warning_names_cures_it(self):
        _, [message] = self.resumed("sequential", 1, "8MiB")
        loader, messages = self.resumed("sequential", 1, re.search(r"raise buffer_bytes to (\d+MiB)", message)[1])
        assert messages == []
        assert self.overhead(loader) < 1.5

    @pytest.mark.parametrize(("access", "world"), [("sequential", 8), ("seek", 8), ("seek", 1)])
    def test_a_resume_that_costs_little_gives_no_warning(self, access, world):
        assert self.resumed(access, world, "8MiB")[1] == []


@pytest.fixture(scope="module")
def tables(folder):
    """Parquet files with a row for each sample of the tars, in row groups of 100."""
    keys = flat(shardmix.Mixer({"a": f"{folder}/a-000.tar"}, 100, shuffle=False))
    rng = np.random.default_rng(0)
    table = pa.table({"key": keys, "text": [rng.bytes(1500).hex() for _ in keys]})
    (folder / "rows").mkdir()
    pq.write_table(table, folder / "rows/a-000.parquet", row_group_size=100)
    for shard in range(1, SHARDS):
        os.link(folder / "rows/a-000.parquet", folder / f"rows/a-{shard:03}.parquet")
    join = {"meta": {"shards": f"{folder}/rows", "key": "key"}}
    cli_json("index", folder / "rows")
    write_joins(checked(Settings, {"subsets": {"a": {"shards": f"{folder}{PATTERN}", "join": join}}}), ["a"])


def divided(url, ending, count):
    each = SHARDS // count
    return {f"s{n}": f"{url}/a-{{{n * each:03}..{n * each + each - 1:03}}}.{ending}" for n in range(count)}


def joined(url):
    join = {"meta": {"shards": f"{url}/rows", "key": "key"}}
    return {"a": {"shards": url + PATTERN, "join": join, "fields": {"bin": "bin", "text": "meta.text"}}}


MIXES = {
    "Parquet": (lambda url: divided(f"{url}/rows", "parquet", 1), {}),
    "Parquet in many windows": (lambda url: divided(f"{url}/rows", "parquet", 1), {"shuffle_window": 400}),
    "many subsets of Parquet": (lambda url: divided(f"{url}/rows", "parquet", 30), {"shuffle_window": 2000}),
    "many subsets of tars": (lambda url: divided(url, "tar", 30), {"shuffle_window": 2000}),
    "a short slice": (lambda url: divided(url, "tar", 1), {"world_size": 256}),
    "a join": (joined, {}),
}


@pytest.mark.parametrize("case", MIXES)
def test_the_plan_is_within_a_quarter_for_tables_joins_and_many_subsets(tables, server, case):
    subsets_at, settings = MIXES[case]
    mix = shardmix.Mixer(subsets_at(server.url), 20, stop="total", **ONE_RANK | settings)
    plan = mix.plan()
    server.forget()
    assert len(keys_of(mix)) == plan["steps_per_rank"]
    assert plan["requests"] == pytest.approx(len(server.requests), rel=0.25)
    assert plan["bytes_fetched"] == pytest.approx(server.bytes_sent(), rel=0.25)


def test_the_plan_counts_the_footers_and_the_requests_of_long_row_groups(tmp_path):
    rng = np.random.default_rng(0)
    table = pa.table({"text": [rng.bytes(5000).hex() for _ in range(1000)]})
    pq.write_table(table, tmp_path / "a-0.parquet", row_group_size=500, compression="none")
    for shard in range(1, 8):
        os.link(tmp_path / "a-0.parquet", tmp_path / f"a-{shard}.parquet")
    cli_json("index", tmp_path)
    with Server(tmp_path).running() as server:
        mix = shardmix.Mixer({"a": server.url + "/a-{0..7}.parquet"}, 100, stop="total", shuffle_window=1000)
        plan = mix.plan()
        server.forget()
        assert len(keys_of(mix)) == 80
        assert plan["requests"] == pytest.approx(len(server.requests), rel=0.25)
        assert plan["bytes_fetched"] == pytest.approx(server.bytes_sent(), rel=0.25)
