"""Every form of a `SampleSet` answers as a plain list of stored numbers does."""

import hashlib
from types import SimpleNamespace

import numpy as np
import pytest

from shardmix.catalog.selecting.sample_set import AllSamples, ListedSamples, Runs, SampleSetTable
from shardmix.util.arrays import starts_of

COUNTS = [40, 0, 1, 150, 64]  # 255 samples are the most that 8 bits can count


def catalog_of(counts):
    """Return as much of a catalog as a set of samples looks at."""
    return SimpleNamespace(rows=np.array(counts, [("count", "i8")]), starts=starts_of(counts))


def narrowed(catalog, listed, removed, kept):
    """Return the listed samples, or all, less those of one mask, and only those of another."""
    base = AllSamples(catalog.rows["count"])
    if listed is not None:
        base = ListedSamples.of(np.flatnonzero(listed).astype(np.uint8), catalog)
    return base.without(Runs.where(removed), catalog).within(Runs.where(kept), catalog)


@pytest.mark.parametrize("listed_share", [None, 0.6, 0.05])
@pytest.mark.parametrize("removed_share", [0, 0.1, 0.8, 1])
def test_runs_of_a_set_are_its_samples_in_them(listed_share, removed_share):
    catalog = catalog_of(COUNTS)
    chances = np.random.default_rng(0).random((3, sum(COUNTS)))
    listed = listed_share and chances[0] < listed_share
    removed, kept = chances[1] < removed_share, chances[2] < 0.9
    samples = narrowed(catalog, listed, removed, kept)

    expected = np.flatnonzero(~removed & kept & (True if listed is None else listed))
    assert samples.as_array(catalog).tolist() == expected.tolist()
    assert samples.lowest(3).tolist() == expected[:3].tolist()
    bounds = np.arange(sum(COUNTS) + 1)
    assert samples.count_below(bounds).tolist() == expected.searchsorted(bounds).tolist()
    by_shard = [part.tolist() for part in np.split(expected, expected.searchsorted(catalog.starts[1:-1]))]
    assert [samples.of_shard(catalog, shard).tolist() for shard in range(len(COUNTS))] == by_shard
    assert samples.counts.tolist() == [len(part) for part in by_shard if part]

    shards = np.array([0, 1, 4])
    stays = np.isin(np.arange(len(COUNTS)), shards).repeat(COUNTS)
    fewer = catalog_of([COUNTS[shard] for shard in shards])
    earlier = narrowed(fewer, None if listed is None else listed[stays], removed[stays], kept[stays])
    assert samples.in_shards(catalog, shards).digest == earlier.digest != samples.digest


def test_a_table_of_sets_answers_as_each_set_does():
    catalog = catalog_of([30_000, 5])
    whole = AllSamples(catalog.rows["count"])
    listed = ListedSamples.of(np.arange(1, 30_005, 3, dtype=np.uint16), catalog)
    few, many = (Runs.where(np.arange(30_005) % period == 0) for period in (1000, 2))
    sets = [whole.without(few, catalog), whole, listed.within(few, catalog), listed, whole.within(many, catalog)]
    numbers = np.arange(len(sets)).repeat([samples.size for samples in sets])
    samples = np.concatenate([np.arange(samples.size) for samples in sets])
    expected = np.concatenate([samples.as_array(catalog) for samples in sets])
    assert SampleSetTable(sets).stored(numbers[::-1], samples[::-1]).tolist() == expected[::-1].tolist()


def test_the_digests_that_states_hold_stay():
    def digest(*numbers):
        return hashlib.blake2b(np.array(numbers, "<i8").tobytes(), digest_size=3).hexdigest()

    catalog = catalog_of([4, 6])
    whole = AllSamples(catalog.rows["count"])
    assert whole.digest == digest(4, 6)
    assert ListedSamples.of(np.array([1, 7], np.uint8), catalog).digest == digest(1, 7)
    runs = Runs.of(np.array([2, 3]), np.array([3, 5]))
    assert whole.without(runs, catalog).digest == digest(4, 6, -1, 0, 5, 0, 2, 7)
