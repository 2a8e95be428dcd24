"""Each step of the plan is undone exactly, also with sizes that small data never gets by itself."""

from dataclasses import replace

import numpy as np
import pytest

import shardmix
from shardmix.mixture.items.expanding import Expander
from shardmix.plan.plan import Plan
from shardmix.plan.randomness import derive, permute, unpermute
from shardmix.plan.shuffle import ShuffleSizes
from shardmix.plan.tracing import Tracer
from shardmix.storage.storage import Storage
from tests.support.plans import Planned
from tests.support.rows import write_rows


def check(epochs, layout, position, numbers, expander=None, samples=12):
    batches = Plan(epochs, layout, position, range(0)).batches(numbers)
    batches = expander.expand(batches) if expander else batches
    batch_of = batches.numbers.repeat(np.diff(batches.bounds))
    for subset in range(len(epochs.spec.subsets)):
        is_drawn = batches.subset == subset
        for sample in np.linspace(0, batches.sample[is_drawn].max(), samples).astype(int):
            filler_of = (lambda order: expander.filler_of(0, order)) if expander else lambda order: None
            tracer = Tracer(epochs, layout, position, subset, np.array([sample]), filler_of)
            expected = np.unique(batch_of[is_drawn & (batches.sample == sample)])
            assert tracer.batches_in(numbers).tolist() == expected.tolist()


def test_a_permutation_is_undone():
    sizes = np.array([1, 2, 3, 17, 1000, 3_999_999_999]).repeat(50)
    keys = derive(np.array([7], np.uint64), np.arange(len(sizes)))
    index = np.arange(len(sizes)) * 999_331 % sizes
    assert (unpermute(permute(index, sizes, keys), sizes, keys) == index).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"sequential": True, "lanes": 2},  # in strands, and with a small first window
        {"lanes": 7, "stages": [(40, 30, [1, 5])]},
        {"lanes": 6, "group": 3, "batching": "per_subset", "sync_ranks": True, "drop_last": True},
        {"lanes": 4, "group": 2, "scales": {"base": 32, "min": 16, "max": 64}},
        {"lanes": 3, "stop": "down"},
        {"lanes": 3, "repeats": 2, "truncate_repeats": True, "stop": "up_down"},
    ],
    ids=str,
)
def test_samples_are_traced_in_many_shards(settings):
    planned = Planned([[7, 0, 12] * 300, 50], [20, 1], window=64, **{"batch_size": 33, "stop": "never"} | settings)
    position = planned.epochs.first(1)
    check(planned.epochs, planned.layout, position, range(5, min(position.end, 500)), samples=6)


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"batch_size": 16}, ShuffleSizes(20, 4, 4)),
        ({"batching": "by_length", "length": "n", "batch_budget": 40, "drop_last": True}, ShuffleSizes(30, 8, 7)),
        ({"batch_size": 4, "pack": {"length": 20, "by": "n"}}, ShuffleSizes(40, 9, 30)),
    ],
    ids=["cut blocks", "scattered buckets", "pools of rows"],
)
@pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")
def test_items_are_traced_in_groups_of_shards(settings, sizes, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmix.plan.spec.GROUP_SHARDS", 6)
    shards = write_rows(tmp_path, "a", [70, 45] * 10, "jsonl", lambda key, number: {"n": 1 + number * 7 % 11})
    mix = shardmix.Mixer({"a": shards}, stop="never", lanes=2, **settings)
    state = mix.core.epoch_start()
    mixture = state.mixture
    storage = Storage({}, mixture.settings)
    expander = Expander([mixture.subsets[0].items], lambda catalog: mixture.opener.lengths_of(catalog, storage))
    check(state.epochs, replace(state.layout, sizes={"a": sizes}), state.position, range(3, 400), expander)
