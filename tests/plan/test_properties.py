"""Seeded random mixes, checked against a model that walks the stream draw by draw."""

import math
import random

import numpy as np
import pytest

from shardmix.errors import ConfigError
from shardmix.plan import draw_table
from shardmix.plan.randomness import derive, permute
from tests.support.plans import Planned, assert_fair

STOPS = ["down", "up_down", "all_exhausted", "once", "total", {"steps": 37}]


def random_mix(seed, **fixed):
    rng = random.Random(seed)
    count = rng.randint(1, 5)
    shards = [
        rng.choice([[3], [rng.randint(4, 60)], [rng.randint(1, 250) for _ in range(rng.randint(2, 9))], [700]])
        for _ in range(count)
    ]
    settings = {
        "batch_size": rng.choice([1, 3, 8, 32]),
        "lanes": rng.choice([1, 2, 3, 8, 16]),
        "window": rng.choice([None, 7, 60, 2000]),
        "draws": rng.choice(["random", "even"]),
        "batching": rng.choice(["mixed", "per_subset"]),
        "shuffle": rng.random() < 0.85,
        "sequential": rng.random() < 0.3,
        "seed": seed,
    } | fixed
    if settings["batching"] == "per_subset":
        settings["batch_sizes"] = [rng.choice([None, 2, 5]) for _ in range(count)]
    return shards, [rng.randint(1, 6) for _ in range(count)], settings


def naive_covered(ratios):
    def logit(y):
        return math.log(y / (1 - y))

    met = 0
    for j in range(len(ratios) + 1):
        line = logit(0.8) + (logit(0.05) - logit(0.8)) * (j / len(ratios) - 0.25) / 0.5
        met += sum(r > 1 / (1 + math.exp(-line)) - 0.005 for r in ratios) >= j
    return max(ratios) >= 1 and met / (len(ratios) + 1) >= 0.75


def naive_epoch(picks, draws_per_pass, stop):
    """The picks of an epoch's batches, from an endless list of batches of picks."""
    taken, epoch = [0] * len(draws_per_pass), []
    for batch in picks:
        for nth, subset in enumerate(batch):
            if stop == "down" and taken[subset] == draws_per_pass[subset]:
                return epoch + [batch[:nth]] * (nth > 0)
            taken[subset] += 1
        epoch.append(batch)
        ratios = [t / n for t, n in zip(taken, draws_per_pass)]
        ends = {
            "up_down": naive_covered(ratios),
            "all_exhausted": min(ratios) >= 1,
            "total": sum(taken) >= sum(draws_per_pass),
        }
        if ends.get(stop):
            return epoch
    raise AssertionError("the model did not stop")


def picks_of(batches, settings):
    return [[row[0] for row in (batch[:1] if settings["batching"] == "per_subset" else batch)] for batch in batches]


@pytest.mark.parametrize("stop", STOPS, ids=str)
@pytest.mark.parametrize("seed", range(25))
def test_fair_at_every_draw_and_the_same_for_any_split_of_the_work(seed, stop):
    shards, weights, settings = random_mix(seed)
    planned = Planned(shards, weights, stop=stop, **settings)
    first, second = planned.epoch(0), planned.epoch(1)
    assert len(first) == len(second)
    for stream in [first + second] if planned.spec.stop.continuous else [first, second]:
        assert_fair(stream, planned.sizes)
    for stride in (2, 3):
        assert planned.batches(range(1, len(first), stride)) == first[1::stride]
    if settings["batching"] == "per_subset":
        assert all(len({row[0] for row in batch}) == 1 for batch in first)


@pytest.mark.parametrize("stop", ["down", "up_down", "all_exhausted", "total"])
@pytest.mark.parametrize("seed", range(25))
def test_stops_where_the_model_does(seed, stop):
    shards, weights, settings = random_mix(seed)
    planned = Planned(shards, weights, stop=stop, **settings)
    found = picks_of(planned.epoch(), settings)
    endless = Planned(shards, weights, stop="never", **settings).batches(range(len(found) + 2))
    sizes = settings.get("batch_sizes")
    draws_per_pass = [
        math.ceil(sum(s) / (sizes[i] or settings["batch_size"])) if sizes else sum(s) for i, s in enumerate(shards)
    ]
    assert found == naive_epoch(picks_of(endless, settings), draws_per_pass, stop)
    assert picks_of(Planned(shards, weights, stop=stop, **settings | {"lanes": 5}).epoch(), settings) == found


@pytest.mark.parametrize("world", [1, 3, 4])
@pytest.mark.parametrize("seed", range(15))
def test_once_gives_each_sample_once_and_marks_the_rest(seed, world):
    shards, weights, settings = random_mix(seed)
    planned = Planned(shards, weights, stop="once", **settings)
    epoch = planned.epoch(world=world)
    real = sorted((subset, sample) for batch in epoch for subset, sample, pad in batch if not pad)
    assert real == [(subset, sample) for subset, size in enumerate(planned.sizes) for sample in range(size)]
    assert len(epoch) % world == 0
    assert sum(all(row[2] for row in batch) for batch in epoch) < world


@pytest.mark.parametrize("large_table", [500, 2**21])
@pytest.mark.parametrize("world", [3, 8])
@pytest.mark.parametrize("seed", range(8))
def test_draws_by_rank_give_each_sample_once_and_each_rank_few_subsets(monkeypatch, seed, world, large_table):
    monkeypatch.setattr(draw_table, "LARGE_TABLE", large_table)
    shards, weights, settings = random_mix(seed, draws="by_rank", shuffle=True)
    planned = Planned(shards, weights, stop="once", group=8, **settings)
    epoch = planned.epoch(world=world)
    real = sorted((subset, sample) for batch in epoch for subset, sample, pad in batch if not pad)
    assert real == [(subset, sample) for subset, size in enumerate(planned.sizes) for sample in range(size)]
    assert planned.batches(range(1, len(epoch), 3)) == epoch[1::3]
    if world == 8 and large_table > 500:
        pairs = {(number % 8, row[0]) for number, batch in enumerate(epoch) for row in batch if not row[2]}
        assert len(pairs) < 8 + len(shards)


def test_once_is_exact_over_several_cycles_of_the_table(monkeypatch):
    monkeypatch.setattr(draw_table, "LARGE_TABLE", 500)
    planned = Planned([[900, 1200, 31], 3, [2500]], [1, 1, 1], stop="once", batch_size=7, lanes=4)
    epoch = planned.epoch()
    assert_fair(epoch, planned.sizes)
    assert sum(map(len, epoch)) == sum(planned.sizes)
    assert not any(row[2] for batch in epoch for row in batch)


@pytest.mark.parametrize("lanes", [4, 101, 202])
def test_fair_when_lanes_divide_the_table_or_the_table_wraps(monkeypatch, lanes):
    monkeypatch.setattr(draw_table, "table_size", lambda *_: 300)  # 101 rows
    planned = Planned([[4000, 3000], [7000]], [3, 1], batch_size=3, lanes=lanes, stop="all_exhausted")
    assert_fair(planned.epoch(), planned.sizes)


def test_drop_last_drops_a_short_batch_and_nothing_else():
    kept, dropped = (
        Planned([100, 300], [1, 2], batch_size=16, stop="down", drop_last=d).epoch() for d in (False, True)
    )
    assert len(kept[-1]) < 16
    assert [len(batch) for batch in dropped] == [16] * (len(kept) - 1)
    epoch = Planned([[200, 110]], [1], batching="per_subset", batch_size=16, drop_last=True, lanes=3).epoch()
    assert len({row[1] for batch in epoch for row in batch}) == len(epoch) * 16 == 304
    with pytest.raises(ConfigError, match="'s0' has 5 samples"):
        Planned([5], [1], batching="per_subset", batch_size=16, drop_last=True)


def test_an_epoch_of_no_steps_names_the_constraining_subset():
    with pytest.raises(ConfigError, match=r"no steps.*'s1'"):
        Planned([500, 3], [1, 1], batch_size=32, stop="down").epoch(world=2)


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize("stop", [{"steps": 9}, "down"], ids=str)
def test_a_partly_used_pass_favours_no_sample(stop, sequential):
    planned = Planned([[10, 200, 15, 175] * 4, 45], [1, 1], batch_size=10, stop=stop, lanes=3, window=30,
                      sequential=sequential)  # fmt: skip
    uses = np.zeros(1600)
    position = planned.epochs.first(1)
    for generation in range(1500):
        planned.epochs.seek_epoch = lambda *_, generation=generation: position.__class__(
            **vars(position) | {"generation": generation}
        )
        batches = planned.arrays()
        np.add.at(uses, batches.sample[batches.subset == 0], 1)
    uses = uses.reshape(4, 400).sum(axis=0) / uses.mean() / 4
    for part in (uses[:10], uses[10:30], uses[190:210], uses[210:225], uses[380:]):
        assert part.mean() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("batching", ["mixed", "per_subset"])
@pytest.mark.parametrize("draws", ["random", "even"])
@pytest.mark.parametrize("workers", [2, 3, 8, 64])
def test_shares_hold_for_each_worker(workers, draws, batching):
    planned = Planned([900, 900, 900], [2, 1, 1], batch_size=4, draws=draws, batching=batching, lanes=workers)
    for worker in (0, workers - 1):
        batches = planned.batches(range(worker, 1500 * workers, workers))
        subsets = [row[0] for batch in batches for row in batch]
        assert np.bincount(subsets) / len(subsets) == pytest.approx([0.5, 0.25, 0.25], abs=0.05)


def counts_per_batch(draws):
    epoch = Planned([9000] * 3, [0.61, 0.38, 0.01], batch_size=32, draws=draws, stop={"steps": 4000}).arrays()
    return np.stack([(epoch.subset.reshape(-1, 32) == i).sum(axis=1) for i in range(3)], axis=1)


def test_even_draws_are_within_one_of_their_expectation_in_every_batch():
    counts, expected = counts_per_batch("even"), np.array([0.61, 0.38, 0.01]) * 32
    assert (abs(counts - expected) < 1).all()
    assert counts.mean(axis=0) == pytest.approx(expected, abs=0.03)


def test_random_draws_vary_per_batch_like_independent_ones():
    p = np.array([0.61, 0.38, 0.01])
    assert counts_per_batch("random").var(axis=0) == pytest.approx(32 * p * (1 - p), rel=0.1)


def test_a_tiny_share_is_within_one_percent_of_itself_or_refused():
    planned = Planned([10, 10], [1, 2e-5], batch_size=64, stop="never")
    draws = planned.epochs.epoch_draws(planned.epochs.first(1)).draws
    assert draws.count(1, 10**9) / (64 * 10**9) == pytest.approx(2e-5, rel=0.01)
    with pytest.raises(ConfigError, match=r"'s1'.*smallest supported"):
        Planned([10, 10], [1, 1e-7])


def test_unshuffled_subsets_come_in_stored_order():
    epoch = Planned([[300, 200], 40], [3, 1], batch_size=8, shuffle=False, lanes=4, stop="all_exhausted").arrays()
    for subset, size in enumerate([500, 40]):
        samples = epoch.sample[epoch.subset == subset]
        assert samples.tolist() == [i % size for i in range(len(samples))]


def test_each_pass_and_epoch_has_a_new_order():
    planned = Planned([[300, 200], 40], [1, 1], batch_size=10, stop="all_exhausted")
    first, second = planned.arrays(0), planned.arrays(1)
    small = first.sample[first.subset == 1]
    assert (small[:40] == small[40:80]).mean() < 0.2
    assert (first.sample == second.sample).mean() < 0.1


def test_small_permutations_are_close_to_uniform():
    keys = np.repeat(derive(np.array([1], np.uint64), np.arange(20000)), 7)
    found = permute(np.tile(np.arange(7), 20000), np.full(len(keys), 7), keys).reshape(-1, 7)
    assert (np.sort(found) == np.arange(7)).all()
    pairs = np.bincount(found[:, 0] * 7 + found[:, 1], minlength=49)
    assert pairs[pairs > 0] / (20000 / 42) == pytest.approx(np.ones(42), abs=0.25)
