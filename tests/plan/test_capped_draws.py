"""`max_passes` in plans that are made from sizes alone."""

import random

import numpy as np
import pytest

from shardmix.plan import caps
from shardmix.plan.draws import NEVER
from shardmix.plan.plan import Plan
from tests.support.plans import Planned, assert_fair


def subsets_drawn(batches, count):
    return np.bincount([subset for batch in batches for subset, _, pad in batch if not pad], minlength=count)


def test_the_draws_are_the_uncapped_ones_until_a_cap_and_then_go_by_the_other_weights():
    settings = {"shards": [5000, 5000, 300], "weights": [3, 1, 4], "batch_size": 16, "stop": {"steps": 600}}
    capped = Planned(**settings, caps=[None, None, 2.5])
    [_, _, last] = capped.epochs.last_batches(capped.epochs.first(1))
    batches, uncapped = capped.epoch(), Planned(**settings).epoch()
    assert [draw[0] for batch in batches[:last] for draw in batch] == [
        draw[0] for batch in uncapped[:last] for draw in batch
    ]
    assert subsets_drawn(batches[:last], 3)[2] < subsets_drawn(batches[: last + 1], 3)[2] == 750
    later = subsets_drawn(batches[last + 1 :], 3)
    assert later / later.sum() == pytest.approx([0.75, 0.25, 0], abs=0.02) and not later[2]


@pytest.mark.parametrize("seed", range(16))
def test_every_cap_is_met_exactly_with_fair_passes_on_any_lane(seed, monkeypatch):
    monkeypatch.setattr(caps, "CAP_STAIR_TABLE", 8)  # so that stairs repeat their tables
    monkeypatch.setattr(caps, "CAP_STAIR_PICKS_OF_A_SUBSET", 2)
    rng = random.Random(seed)
    count = rng.choice([3, 30])
    sizes = [2000, *(rng.choice([5, 60, 400]) for _ in range(count))]
    max_passes = [None, *(rng.choice([0.25, 1, 1.5]) for _ in range(count))]
    weights = [count / 6, *(rng.uniform(1, 3) for _ in range(count))]
    stages = [(40, 30, [weights[0], *weights[:0:-1]])] * (seed % 2)
    planned = Planned(
        sizes, weights, caps=max_passes, stages=stages, lanes=3, window=50, batch_size=7,
        draws=rng.choice(["random", "even"]), stop={"steps": 1500},
    )  # fmt: skip
    batches = planned.epoch()
    assert {len(batch) for batch in batches} == {7}
    assert subsets_drawn(batches, count + 1)[1:].tolist() == [int(a * b) for a, b in zip(sizes[1:], max_passes[1:])]
    assert_fair(batches, sizes)
    assert planned.batches(range(301, 1500, 3)) == batches[301::3]


def test_even_draws_stay_even_in_a_stair():
    weights = [20, *np.linspace(1, 1.5, 20)]
    planned = Planned([9000] + [900] * 20, weights, caps=[None] + [1] * 20, batch_size=64, draws="even", stop="never")
    counts = np.array([subsets_drawn([batch], 21) for batch in planned.batches(range(700))])
    assert counts[:, 1:].sum(axis=0).tolist() == [900] * 20 and counts[:, 1:].max() == 3


def test_a_cap_keeps_one_scale_for_all_ranks_of_a_step():
    scales = {"base": 64, "min": 32, "max": 96}
    planned = Planned([900, 50], [1, 1], caps=[None, 3], group=3, batch_size=4, scales=scales, stop={"steps": 60})
    arrays = planned.arrays(world=3)
    assert np.diff(arrays.bounds).tolist() == [scale.batch_size for scale in arrays.scales]
    assert arrays.scales[::3] == arrays.scales[1::3] == arrays.scales[2::3]
    assert np.count_nonzero(arrays.subset) == 150


def test_hundreds_of_caps_over_billions_of_samples_share_a_few_small_tables():
    rng = np.random.default_rng(0)
    sizes, weights = rng.integers(10**6, 10**8, 301), rng.uniform(1, 2, 301)
    weights[0] = weights.sum()
    planned = Planned(sizes, weights, caps=[None] + [4] * 300, lanes=64, batch_size=64, stop="never")
    position = planned.epochs.first(1)
    draws = planned.epochs.epoch_draws(position).draws
    assert draws.count(np.arange(1, 301), NEVER).tolist() == (4 * sizes[1:]).tolist()
    assert len(draws._periods) < 100 and sum(period.table.totals.sum() for period in draws._periods) < 2**24

    # Each cap comes at most a quarter later than its weight has it, when those before it have gone.
    order = 1 + np.argsort(sizes[1:] / weights[1:])
    ideal = [np.minimum(np.append(np.inf, 4 * sizes[1:]), weights * 4 * sizes[i] / weights[i]).sum() for i in order]
    ratios = planned.epochs.last_batches(position)[order] * 64 / ideal
    assert ratios.min() > 0.95 and ratios.max() < 1.27
    numbers = range(int(ideal[200]) // 64, NEVER, 64)
    assert set(Plan(planned.epochs, planned.layout, position, numbers).batches(numbers[:50]).subset) <= {
        0,
        *order[150:],
    }
