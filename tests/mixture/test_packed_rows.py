"""The exchange of documents among packed rows: new rows in each pass, and still each piece once."""

import itertools
import json
import os
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmix
from shardmix.mixture.items import expanding, packed_rows
from shardmix.plan import best_fit, packing
from shardmix.storage.storage import Storage
from tests.support.resume import loaders
from tests.support.tokens import pieces_in

SEEDS = range(*map(int, os.environ.get("SHARDMIX_TEST_SEEDS", "0:4").split(":")))
LENGTH = 24

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


def write_documents(path, first, count, seed=0):
    """Each token says which document it is from, and where it stands there. Returns the documents by key."""
    lengths = np.random.default_rng([seed, first]).lognormal(1.7, 0.9, count).astype(int).clip(0, 99)
    lengths[0] = 5
    documents = {f"d{n}": list(range(100 * n, 100 * n + length)) for n, length in enumerate(lengths.tolist(), first)}
    if path.suffix == ".parquet":
        table = pa.table({"id": list(documents), "input_ids": list(documents.values())})
        pq.write_table(table, path, row_group_size=50)
    else:
        path.write_text("".join(json.dumps({"id": key, "input_ids": ids}) + "\n" for key, ids in documents.items()))
    return documents


def rows_in(batches, subset="a"):
    """The rows of a subset that are not padding, each as a list of (key, ids)."""
    rows = []
    for batch in batches:
        pieces = pieces_in(batch)
        for row, (name, keys) in enumerate(zip(batch["__subset__"], batch["__key__"])):
            if "__pad__" not in batch or not batch["__pad__"][row]:
                found = list(itertools.islice(pieces, len(keys)))
                rows += [found] * (name == subset)
    return rows


def rebuilt(rows):
    documents = {}
    for key, ids in sorted(itertools.chain(*rows)):
        documents.setdefault(key, []).extend(ids)
    return documents


def kept_of(documents, too_long="split"):
    longest = LENGTH if too_long == "truncate" else None
    fitting = {key: ids for key, ids in documents.items() if too_long != "drop" or len(ids) <= LENGTH}
    return {key: ids[:longest] for key, ids in fitting.items() if ids}


def pairs_in(rows):
    return {pair for row in rows for pair in itertools.combinations(sorted(key for key, _ in row), 2)}


def read(ranks, steps):
    return [batch for step in itertools.islice(zip(*ranks), steps) for batch in step]


def row_count(loader):
    return loader.dataset.core.mixture.subsets[0].size


@pytest.mark.parametrize("seed", SEEDS)
def test_each_pass_rebuilds_every_document_through_changes_and_resumes(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(packed_rows, "_POOL_DOCUMENTS", rng.choice([300, 2**17]))
    monkeypatch.setattr(expanding, "_POOL_BYTES", rng.choice([4000, 2**26]))
    ending, too_long = rng.choice(["parquet", "jsonl"]), rng.choice(["split", "truncate", "drop"])
    counts = [rng.choice([100, 900]), rng.choice([120, 700]), rng.choice([1, 200])]
    documents = {}
    for shard, count in enumerate(counts):
        documents |= write_documents(tmp_path / f"{shard}.{ending}", len(documents), count, seed)
    write_documents(tmp_path / "b.parquet", 0, 40)
    settings = {
        "batch_size": 16,
        "stop": rng.choice(["never", {"steps": 120}]),
        "seed": seed,
        "pack": {"length": LENGTH, "too_long": too_long},
    }
    settings |= {"shuffle_window": rng.choice([300, 2000]), "batching": rng.choice(["mixed", "per_subset"])}
    access = {"access": rng.choice(["seek", "sequential"])} if ending == "jsonl" else {}

    def start(first_shard, world, state=None, adapt=False):
        subsets = {
            "a": {"shards": f"{tmp_path}/{{{first_shard}..2}}.{ending}", "key": "id", "weight": 4, **access},
            "b": {"shards": f"{tmp_path}/b.parquet", "key": "id", "weight": 1},
        }
        ranks = loaders(subsets, world, drop_last=False, **settings)
        for loader in ranks if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)), adapt=adapt)
        return ranks

    # The shard that is added comes first, so that all other documents get new numbers.
    ranks = start(1, rng.randint(1, 2))
    steps = row_count(ranks[0]) // 150
    batches = read(ranks, steps)
    for loader in ranks:
        loader.reweight({"a": 9})
    batches += read(ranks, steps)
    ranks = start(1, rng.randint(1, 2), ranks[0].state_dict())
    batches += read(ranks, steps)
    ranks = start(0, rng.randint(1, 3), ranks[0].state_dict(), adapt=True)
    batches += read(ranks, steps + 1)
    ranks = start(0, 1, ranks[0].state_dict())

    size, rows = row_count(ranks[0]), rows_in(batches)
    for batch in ranks[0]:
        rows += rows_in([batch])
        if len(rows) >= 2 * size:
            break
    assert rebuilt(rows[:size]) == rebuilt(rows[size : 2 * size]) == kept_of(documents, too_long)


@pytest.mark.parametrize(("count", "world"), [(300, 1), (300, 3), (2500, 2)], ids=["whole", "whole, 3 ranks", "sliced"])
def test_each_pass_has_new_rows_with_the_same_lengths(count, world, tmp_path):
    documents = write_documents(tmp_path / "a.parquet", 0, count)
    subsets = {"a": {"shards": str(tmp_path / "a.parquet"), "key": "id"}}

    def epochs(**settings):
        ranks = loaders(subsets, world, batch_size=32, stop="once", pack=LENGTH, **settings)
        return [rows_in(read(ranks, None)) for _ in range(2)]

    def lengths_in(rows):
        return Counter(tuple(len(ids) for _, ids in row) for row in rows)

    first, second = epochs()
    stored, stored_again = epochs(shuffle=False)
    assert rebuilt(first) == rebuilt(second) == kept_of(documents)
    assert lengths_in(first) == lengths_in(second) == lengths_in(stored)
    assert len(pairs_in(first) & pairs_in(second)) < len(pairs_in(first)) * 120 / count  # a pool has few of each length
    assert stored == stored_again


def test_a_row_has_documents_from_all_shards_of_its_window(tmp_path):
    for shard in range(20):
        write_documents(tmp_path / f"{shard}.parquet", 100 * shard, 100)
    mix = shardmix.Mixer({"a": {"shards": f"{tmp_path}/{{0..19}}.parquet", "key": "id"}}, 64, pack=LENGTH)
    pairs = pairs_in(rows_in(itertools.islice(mix, 4)))
    assert np.mean([int(one[1:]) // 100 == int(other[1:]) // 100 for one, other in pairs]) < 0.1  # 0.05 is perfect


def test_a_process_with_more_lanes_than_its_cache_holds_gets_the_same_rows(tmp_path, monkeypatch):
    def rows():
        mix = shardmix.Mixer(subsets, 16, lanes=8, stop="once", pack=LENGTH)
        expander = expanding.Expander([subset.items for subset in mix.core.mixture.subsets], lengths_of(mix))
        state = shardmix.Loader(mix)._current()
        chunks = map(expander.expand, state.plan(state.batch_numbers(0, 1)).chunks(1))
        return [chunk.sample.tolist() for chunk in chunks]

    def lengths_of(mix):
        return lambda catalog: mix.core.mixture.opener.lengths_of(catalog, Storage({}, mix.core.mixture.settings))

    def counted_exchange(rows, sizes, *others):
        fills.extend(sizes)
        return exchange(rows, sizes, *others)

    write_documents(tmp_path / "a.parquet", 0, 6000)
    subsets, fills, exchange = {"a": str(tmp_path / "a.parquet")}, [], packing.exchange
    expected = rows()
    monkeypatch.setattr(expanding, "_POOL_BYTES", 40_000)
    monkeypatch.setattr(packing, "exchange", counted_exchange)
    assert rows() == expected
    assert 2 * 8 < len(fills) < 6 * 8  # and not once for each of over 100 batches


@pytest.mark.parametrize("row_length", [1, 7, 48, 100_000])
def test_packing_is_best_fit_decreasing(row_length):
    rng = np.random.default_rng(row_length)
    for longest in (0, row_length // 8 + 1, row_length):
        lengths = rng.integers(0, longest + 1, 200)
        rows = []
        for document in sorted(np.flatnonzero(lengths), key=lambda document: -lengths[document]):
            fitting = [row for row in rows if lengths[[*row, document]].sum() <= row_length]
            if fitting:
                max(fitting, key=lambda row: lengths[row].sum()).append(document)
            else:
                rows.append([document])
        [packed] = packing.pack_groups([lengths], row_length, "split")
        found = [packed.samples[start:stop].tolist() for start, stop in itertools.pairwise(packed.starts)]
        assert found == sorted(map(sorted, rows))


@pytest.mark.parametrize("row_length", [2, 7, 15, 127, 4096, 2**24])
def test_groups_get_the_same_rows_side_by_side_as_alone(row_length):
    rng = np.random.default_rng(row_length)
    over_half = row_length // 2 + 1
    shapes = [(1, 1, 0), (1, 1, 3), (over_half, over_half, 64), (1, row_length, 300), (1, over_half, 200)]
    groups = [-np.sort(-rng.integers(least, most + 1, count)) for least, most, count in shapes]
    for some in (groups[:2], groups[2:3], groups):
        alone = [best_fit.one_group(sizes, row_length).tolist() for sizes in some]
        assert [rows.tolist() for rows in best_fit.side_by_side(some, row_length)] == alone
