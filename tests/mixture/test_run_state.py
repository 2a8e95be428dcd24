"""Each Loader has its own place and its own weights, and all follow the calls on their Mixer."""

import copy
import itertools
import pickle

import pytest

import shardmix
from tests.support.data import flat, keys_of, write_subset

pytestmark = pytest.mark.quick


@pytest.fixture
def new_mix(tmp_path):
    shards = {name: write_subset(tmp_path, name, [100]) for name in "abc"}

    def make(**weights):
        subsets = {name: shardmix.Subset(shards[name], weights.get(name)) for name in "abc"}
        return shardmix.Mixer(subsets, 10, stop={"steps": 10}, draws="even")

    return make


def counts(batches):
    """The samples of each subset among an epoch's 100."""
    keys = flat(batches)
    return [sum(key.startswith(name) for key in keys) for name in "abc"]


def state_with(mix, weights):
    mix.set_weights(weights)
    return shardmix.Loader(mix).state_dict()


def test_loading_a_state_leaves_the_mixer_and_its_other_loaders_alone(new_mix):
    mix = new_mix(a=2, b=1, c=2)
    earlier, restored = shardmix.Loader(mix), shardmix.Loader(mix)
    restored.load_state_dict(state_with(new_mix(a=2, b=1, c=2), {"b": 6}))
    assert counts(restored) == counts(restored) == [20, 60, 20]
    assert counts(earlier) == counts(shardmix.Loader(mix)) == counts(mix) == [40, 20, 40]


def test_loading_an_older_state_takes_no_change_away_from_another_loader(new_mix):
    mix = new_mix(a=2, b=1, c=2)
    one, other = shardmix.Loader(mix), shardmix.Loader(mix)
    state = other.state_dict()
    mix.set_weights({"b": 6})
    other.load_state_dict(state)
    assert (counts(one), counts(other)) == ([20, 60, 20], [40, 20, 40])


def test_a_later_change_adds_to_the_weights_that_were_restored(new_mix):
    mix = new_mix()
    mix.set_weights({"c": 2})
    loader = shardmix.Loader(mix)
    loader.load_state_dict(state_with(new_mix(), {"a": 7, "c": 0}))
    mix.set_weights({"c": 2})  # which is no change to the Mixer itself
    assert counts(loader) == [70, 10, 20]


def test_a_change_need_only_fit_the_weights_that_were_restored(new_mix):
    mix = new_mix(a="80%")
    loader = shardmix.Loader(mix)
    loader.load_state_dict(state_with(new_mix(a="80%"), {"a": "20%"}))
    mix.set_weights({"b": "50%"})
    assert counts(loader) == [20, 50, 30]


def test_a_change_that_one_loader_refuses_reaches_none(new_mix):
    mix = new_mix(a=2, b=1, c=2)
    fresh, restored = shardmix.Loader(mix), shardmix.Loader(mix)
    restored.load_state_dict(state_with(new_mix(a=2, b=1, c=2), {"a": "70%"}))
    with pytest.raises(shardmix.ConfigError, match="120%"):
        mix.set_weights({"b": "50%"})
    assert (counts(fresh), counts(restored)) == ([40, 20, 40], [70, 10, 20])


def test_a_list_that_can_be_read_only_once_reaches_every_loader(new_mix):
    mix = new_mix(b=0, c=0)
    fresh, restored = shardmix.Loader(mix), shardmix.Loader(mix)
    restored.load_state_dict(state_with(new_mix(b=0, c=0), {"a": 5}))
    mix.update_indices("a", iter([3, 4]))
    assert set(flat(fresh)) == set(flat(restored)) == {"a_00003", "a_00004"}


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_of_a_loader_has_its_own_place_and_follows_its_mixer(new_mix, copied):
    loader = shardmix.Loader(new_mix())
    list(itertools.islice(loader, 3))
    twin = copied(loader)
    assert keys_of(twin) == keys_of(loader)
    twin.dataset.set_weights({"a": 8})
    assert counts(twin) == [80, 10, 10]


def test_a_copy_of_a_mixer_has_its_own_epoch_and_weights(new_mix):
    mix = new_mix(a=2, b=1, c=2)
    before = keys_of(mix)
    twin = copy.copy(mix)
    twin.set_epoch(1)
    twin.set_weights({"b": 6})
    assert (keys_of(mix), counts(twin)) == (before, [20, 60, 20])


@pytest.mark.parametrize("taken", [0, 2])
def test_only_the_latest_iteration_delivers(new_mix, taken):
    loader = shardmix.Loader(new_mix())
    earlier = iter(loader)
    start = list(itertools.islice(earlier, taken))
    later = iter(loader)
    with pytest.raises(shardmix.StateError, match="iterated again"):
        next(earlier)
    assert keys_of([*start, *later]) == keys_of(loader.dataset)


@pytest.mark.parametrize("move", ["set_epoch", "load_state_dict"])
def test_a_running_iteration_finishes_its_epoch_without_moving_a_new_position(new_mix, move):
    loader, other = shardmix.Loader(new_mix()), shardmix.Loader(new_mix())
    other.set_epoch(3)
    batches = iter(loader)
    next(batches)
    loader.skip(2)
    getattr(loader, move)(3 if move == "set_epoch" else other.state_dict())
    assert keys_of(batches) == keys_of(loader.dataset)[3:]
    assert keys_of(loader) == keys_of(other)


def test_the_sampler_names_the_epoch_of_an_iteration_that_has_delivered_nothing(new_mix):
    loader, other = shardmix.Loader(new_mix()), shardmix.Loader(new_mix())
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    other.set_epoch(2)
    assert (keys_of(batches), loader.epoch) == (keys_of(other), 3)
