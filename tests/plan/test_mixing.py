"""The rules of the plan, as they arrive through real shards and workers."""

from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

import shardmix
from tests.support.data import flat, keys_of, write_subset
from tests.support.plans import assert_fair

STOPS = ["down", "up_down", "all_exhausted", "once", "total", {"steps": 30}]
SIZES = {"big": 300, "one": 41, "tiny": 3}

pytestmark = pytest.mark.filterwarnings("ignore:stop. down")


def as_numbers(batches):
    return [[(list(SIZES).index(key[:-6]), int(key[-5:])) for key in batch] for batch in batches]


@pytest.mark.parametrize("batching", ["mixed", "per_subset"])
@pytest.mark.parametrize("stop", STOPS, ids=str)
def test_length_fairness_and_mix_hold_with_any_workers(subsets, stop, batching):
    mix = shardmix.Mixer(subsets, 4, stop=stop, batching=batching, shuffle_window=50)
    alone = keys_of(mix)
    for loader in (shardmix.Loader(mix, num_workers=4), DataLoader(mix, batch_size=None, num_workers=2)):
        mix.set_epoch(0)
        assert len(loader) == len(mix) == len(alone)
        batches = keys_of(loader)
        assert_fair(as_numbers(batches), list(SIZES.values()))
        assert [[key[:-6] for key in batch] for batch in batches] == [[key[:-6] for key in batch] for batch in alone]


@pytest.mark.quick
def test_shares_hold_for_each_worker(subsets):
    mix = shardmix.Mixer(subsets, 40, stop={"steps": 90}, draws="even")
    for batch in shardmix.Loader(mix, num_workers=3):
        counts = Counter(batch["__subset__"])
        assert (counts["big"] in (25, 26), counts["one"] in (12, 13), counts["tiny"]) == (True, True, 2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"batching": "per_subset"}, [30, 5, 1]), ({"temperature": 2}, np.sqrt([300, 41, 3])), ({}, [1, 1, 1])],
)
def test_missing_weights(subsets, settings, expected):
    mix = shardmix.Mixer({name: subset["shards"] for name, subset in subsets.items()}, 10, **settings)
    assert [row["asked_share"] for row in mix.plan()["subsets"]] == pytest.approx(np.divide(expected, sum(expected)))


@pytest.mark.quick
def test_samples_are_those_of_the_batches(subsets):
    mix = shardmix.Mixer(subsets, 8, lanes=2)
    assert [sample["__key__"] for sample in mix.samples()] == flat(mix)
    assert sorted(flat(DataLoader(mix.samples(), batch_size=5, num_workers=2))) == sorted(flat(mix))


def test_never_has_no_length_and_goes_on(subsets):
    loader = shardmix.Loader(shardmix.Mixer(subsets, 64, stop="never"), num_workers=2)
    for sized in (loader, loader.dataset):
        with pytest.raises(TypeError):
            len(sized)
    assert_fair(as_numbers(keys_of(batch for _, batch in zip(range(50), loader))), list(SIZES.values()))


def test_down_warns_once_with_names_and_figures(subsets):
    with pytest.warns(shardmix.ShardmixWarning, match=r"'tiny' ends the epoch after about 60.0 samples") as caught:
        list(shardmix.Loader(shardmix.Mixer(subsets, 100, stop="down"), num_workers=2))
    assert sum(issubclass(warning.category, shardmix.ShardmixWarning) for warning in caught) == 1


def test_shards_of_one_class_each_are_well_mixed(tmp_path):
    shards = write_subset(tmp_path, "a", [300] * 100, lambda _, number: {"bin": bytes(1000)})
    mix = shardmix.Mixer({"a": shards}, 64, drop_last=True, stop="down")
    for workers in (0, 4):
        classes = [len(set(batch["__url__"])) for batch in shardmix.Loader(mix, num_workers=workers)]
        assert np.mean(classes) >= 42


@pytest.mark.parametrize(
    "option",
    [{"batch_size": 4}, {"shuffle": True}, {"sampler": [0]}, {"drop_last": True}, {"in_order": False}, {"workers": 2}],
)
def test_loader_refuses_options_by_name(subsets, option):
    with pytest.raises(shardmix.ConfigError, match=next(iter(option))):
        shardmix.Loader(shardmix.Mixer(subsets), **option)
