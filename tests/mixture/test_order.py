"""The order of new runs: where its blocks are cut, how long they are, and what it must not depend on."""

import collections
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from tests.formats import internals
from tests.support.data import index, text_of, write_counts, write_linked, write_subset
from tests.support.rows import write_rows
from tests.support.server import Server

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")

GROUP = 100  # wide rows, which are enough bytes to be a block of their own
COUNTS = [1250, 0, 700, 1000, 333, 1100]


def tar_fields(key, number):
    return {"cls": str(number % 3).encode(), "json": json.dumps({"n": 1 + number * 7 % 23}).encode()}


def wide_row(key, number):
    return {"id": key, "n": number, "kept": number % 3 > 0, "text": key * 400}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("order")
    index(write_subset(folder / "indexed", "a", [300] * 4, tar_fields))
    write_subset(folder / "counted", "a", [300] * 4, tar_fields)
    write_counts(folder / "counted", 300)
    write_rows(folder / "rows", "a", COUNTS, "parquet", wide_row, group=GROUP)
    return folder


def planned(loader, world=1):
    """The numbers of the samples in each global batch of the epoch, without reading them."""
    numbers = internals.numbers_left(loader, 0, world)
    numbers = range(numbers.start, numbers.start + len(numbers) * world)
    return [batch["samples"] for batch in internals.planned(loader, numbers, [numbers])]


def row_group_of(samples, counts=COUNTS):
    starts = np.cumsum([0, *counts])
    shards = starts.searchsorted(samples, "right") - 1
    return list(zip(shards.tolist(), ((samples - starts[shards]) // GROUP).tolist()))


def rows_loader(folder, subset=(), last=5, **settings):
    subsets = {"a": {"shards": f"{folder}/rows/a-{{000..{last:03}}}.parquet", **dict(subset)}}
    return shardmix.Loader(shardmix.Mixer(subsets, **{"batch_size": 20, "stop": "total", **settings}))


PER_SUBSET = {"batching": "per_subset", "batch_size": 4}
PLACES = {
    "indexed": ("indexed", {}, {"batch_size": 8}),
    "counts only": ("counted", {}, {"batch_size": 8}),
    "a split": ("indexed", {"split_by": "cls"}, PER_SUBSET),
    "buckets": ("indexed", {}, {"batching": "by_length", "length": "json.n", "batch_budget": 60, "buckets": 4}),
    "packed": ("indexed", {}, {"pack": {"length": 60, "by": "json.n"}, "batch_size": 2}),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_local_copy_and_a_server_give_the_same_batches(name, folder):
    data, subset, settings = PLACES[name]

    def first_batches(place):
        subsets = {"a": {"shards": f"{place}/{data}/a-{{000..003}}.tar", **subset}}
        mix = shardmix.Mixer(subsets, stop="total", lanes=2, shuffle_window=200, **settings)
        return [batch["__key__"] for batch in itertools.islice(mix, 30)]

    with Server(folder).running() as server:
        assert first_batches(server.url) == first_batches(folder)


@pytest.mark.parametrize("subset", [{}, {"where": {"kept": True}}], ids=["whole", "selected"])
def test_a_window_of_parquet_has_whole_row_groups_from_many_places(subset, folder):
    stored = np.arange(sum(COUNTS))
    stored = stored[stored % 3 > 0] if subset else stored
    window_count = 4
    window = -(-len(stored) // window_count)
    samples = np.concatenate(planned(rows_loader(folder, subset, shuffle_window=window)))[: len(stored)]
    assert sorted(samples) == list(range(len(stored)))

    windows = [set(row_group_of(stored[samples[n * window :][:window]])) for n in range(window_count)]
    times_read = collections.Counter(itertools.chain(*windows))
    # Only the ends of a window cut a group.
    assert sum(times_read.values()) <= len(times_read) + window_count
    places = sum((shard, group - 1) not in groups for groups in windows for shard, group in groups)
    assert places > 0.6 * len(times_read)


def test_a_small_selection_that_lies_together_keeps_short_blocks(tmp_path):
    write_rows(tmp_path, "a", [2000], "parquet", wide_row, group=GROUP)
    for number in range(1, 200):
        (tmp_path / f"a-{number:03}.parquet").hardlink_to(tmp_path / "a-000.parquet")
    mix = shardmix.Mixer({"a": tmp_path}, 20, stop="total", shuffle_window=1000)
    mix.update_indices("a", range(2000))
    samples = np.concatenate(planned(shardmix.Loader(mix)))
    assert sorted(samples) == list(range(2000))
    groups = set(samples[:1000] // GROUP)
    assert sum(group - 1 not in groups for group in groups) > 3


@pytest.mark.parametrize("seed", range(3))
def test_a_pass_in_row_groups_gives_each_row_once_through_changes(seed, folder):
    def numbers(batches):
        return [int(n) for batch in batches for n in batch["n"]]

    settings = {"seed": seed, "shuffle_window": 150 * (seed + 1), "fields": ["n", "text"], "stop": "never"}
    loader = rows_loader(folder, last=3, lanes=3, **settings)
    seen = numbers(itertools.islice(loader, 31))
    grown = rows_loader(folder, lanes=5, **settings)
    grown.load_state_dict(json.loads(json.dumps(loader.state_dict())), adapt=True)
    seen += numbers(itertools.islice(grown, 17))
    resumed = rows_loader(folder, lanes=5, **settings)
    resumed.load_state_dict(json.loads(json.dumps(grown.state_dict())))
    rest = numbers(itertools.islice(resumed, 180))
    assert rest == numbers(itertools.islice(grown, 180))
    assert sorted([*seen, *rest][: sum(COUNTS)]) == list(range(sum(COUNTS)))


def test_a_state_keeps_its_blocks_when_other_fields_are_picked(folder):
    loader = rows_loader(folder, shuffle_window=1000)
    narrow = rows_loader(folder, shuffle_window=1000, fields=["n"])
    assert planned(narrow) != planned(loader)
    narrow.load_state_dict(loader.state_dict())
    assert planned(narrow) == planned(loader)


@pytest.mark.parametrize("files", [[np.arange(90, 150)], [[100] * 20, [130] * 24, [170] * 12]], ids=["one", "three"])
def test_row_groups_of_many_sizes_are_kept_together_in_longer_blocks(files, tmp_path):
    sizes = np.concatenate(files)
    edges = np.cumsum([0, *sizes])
    table = pa.Table.from_pylist([wide_row(f"a_{n:05}", n) for n in range(max(sizes))])
    for number, file_sizes in enumerate(files):
        with pq.ParquetWriter(tmp_path / f"{number}.parquet", table.schema) as writer:
            for size in file_sizes:
                writer.write_table(table.slice(0, size))
    mix = shardmix.Mixer({"a": tmp_path}, 20, stop="total", shuffle_window=int(edges[-1]) // 3 + 1)
    samples = np.concatenate(planned(shardmix.Loader(mix)))[: edges[-1]]
    groups_read = sum(len(set(edges.searchsorted(window, "right"))) for window in np.array_split(samples, 3))
    assert groups_read < 1.2 * len(sizes)


@pytest.mark.parametrize("subset_count", [1, 300])
def test_blocks_stay_long_with_many_lanes_and_subsets(subset_count, tmp_path):
    world = 256
    shards = [{"url": f"{n}.tar", "nsamples": 50_000, "filesize": 10**8} for n in range(4)]
    (tmp_path / "shardindex.json").write_text(json.dumps({"wids_version": 1, "shardlist": shards}))
    subset = {"shards": tmp_path / "shardindex.json", "access": "seek"}
    mix = shardmix.Mixer({f"s{n}": subset for n in range(subset_count)}, 64, rank=0, world_size=world, stop="total")
    loader = shardmix.Loader(mix)
    numbers = internals.numbers_left(loader, 0, world)
    drawn = {
        entry
        for batch in internals.planned(loader, numbers, [numbers])
        for entry in zip(batch["subsets"], batch["samples"])
    }
    places = sum((subset, sample - 1) not in drawn for subset, sample in drawn)
    assert 30 < places < len(drawn) / 20


def test_a_scan_starts_with_a_small_part_of_its_first_window(folder):
    subsets = {"a": f"{folder}/counted/a-{{000..003}}.tar"}
    batches = planned(shardmix.Loader(shardmix.Mixer(subsets, 10, stop="total", shuffle_window=240)))

    def stretches(samples):
        return sum(sample - 1 not in samples for sample in samples)

    assert sorted(itertools.chain(*batches)) == list(range(1200))
    assert stretches(set(itertools.chain(*batches[:3]))) <= 2  # the end of a shard may lie in it
    assert stretches(set(itertools.chain(*batches[24:27]))) > 15


def test_a_run_keeps_its_older_order_when_it_is_saved_again_and_changed(folder, monkeypatch):
    def loader():
        subsets = {"a": f"{folder}/rows/a-{{000..005}}.parquet", "b": f"{folder}/indexed/a-{{000..003}}.tar"}
        return shardmix.Loader(shardmix.Mixer(subsets, 20, stop="total", shuffle_window=1000))

    def going_on(loader):
        loader.reweight({"a": 3, "b": 1})
        rest = planned(loader)
        loader.set_epoch(1)
        return rest, planned(loader)

    with monkeypatch.context() as patch:
        internals.start_runs_in_order(patch, 2)
        old = loader()
        old.skip(7)
        state = old.state_dict()
        expected = going_on(old)
    new = loader()
    new.skip(7)
    assert going_on(new) != expected
    new = loader()
    new.load_state_dict(state)
    assert going_on(new) == expected


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_window_of_buckets_mixes_many_places_although_it_has_few_blocks(drop_last, tmp_path):
    def fields(key, number):
        return {"cls": str(number * number % 11 % 4).encode(), "txt": text_of(key), "bin": bytes(120_000)}

    count = 20 * 150
    write_linked(tmp_path, "a", 20, 150, fields, ["cls"])
    subsets = {"a": {"shards": f"{tmp_path}/a-*.tar", "split_by": "cls"}}
    settings = {"stop": "total", "shuffle_window": 650, "fields": ["cls"], "drop_last": drop_last}
    loader = shardmix.Loader(shardmix.Mixer(subsets, 16, batching="per_subset", **settings))

    def stored_numbers(batch):
        assert len(set(batch["cls"])) == 1
        return [int(url[-7:-4]) * 150 + int(key[2:]) for url, key in zip(batch["__url__"], batch["__key__"])]

    epochs = [list(map(stored_numbers, loader)) for _ in range(2)]
    for batches in epochs:
        samples = list(itertools.chain(*batches))
        assert len(set(samples)) == len(samples) >= count - 4 * 15 * drop_last
        window = set(itertools.chain(*batches[: -(-len(batches) // 5)]))
        runs = {sample // 4 for sample in window}
        assert len(runs) < len(window) / 2.5  # reads are still several samples long
        assert sum(run - 1 not in runs for run in runs) > 50
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("how", ["set_weights", "adapt"])
def test_a_subset_that_joins_a_run_of_the_older_order_gets_the_access_of_that_order(how, folder, monkeypatch):
    def next_epoch(**access):
        def mixer(weight):
            counted = {"shards": f"{folder}/counted/a-{{000..003}}.tar", "weight": weight, **access}
            subsets = {"a": {"shards": f"{folder}/indexed/a-{{000..003}}.tar", "weight": 1}, "b": counted}
            return shardmix.Mixer(subsets, 20, stop="total", shuffle_window=200)

        with monkeypatch.context() as patch:
            internals.start_runs_in_order(patch, 2)
            old = shardmix.Loader(mixer(0))
            old.skip(7)
            state = old.state_dict()
        mix = mixer(int(how == "adapt"))
        loader = shardmix.Loader(mix)
        loader.load_state_dict(state, adapt=how == "adapt")
        mix.set_weights({"a": 1, "b": 1})
        loader.set_epoch(1)
        loader.load_state_dict(loader.state_dict())
        return planned(loader)

    assert next_epoch() == next_epoch(access="seek") != next_epoch(access="sequential")
