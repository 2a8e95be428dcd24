import itertools
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

import shardmix
from tests.support.data import flat, keys_of
from tests.support.plans import Planned, assert_fair
from tests.support.resume import check_resume, global_epoch, loaders


def share(batches, name="one"):
    counts = Counter(subset for batch in batches for subset in batch["__subset__"])
    return counts[name] / counts.total()


@pytest.fixture
def pair(subsets):
    return {"big": subsets["big"] | {"weight": 3}, "one": subsets["one"] | {"weight": 1}}


@pytest.mark.parametrize("stop", ["total", "all_exhausted", "down"])
def test_a_schedule_resumes_exactly(pair, stop):
    schedule = [{"step": 1, "weights": {"one": 0.5}}, {"step": 2, "ramp": 5, "weights": {"big": 9}}]
    check_resume(pair, batch_size=10, stop=stop, schedule=schedule)


@pytest.mark.parametrize("world", [1, 2])
def test_stages_count_training_steps_across_epochs(pair, world):
    schedule = [{"step": 15, "weights": {"one": 0}}, {"step": 20, "ramp": 8, "weights": {"big": 0, "one": 1}}]
    ranks = loaders(pair, world, batch_size=16, draws="even", stop={"steps": 10}, schedule=schedule)
    shares = [share([batch]) for _ in range(3) for batch in global_epoch(ranks)]
    expected = [0.25] * 15 + [0] * 5 + [(step + 0.5) / 8 for step in range(8)] + [1] * 2
    assert shares == np.repeat(expected, world).tolist()


@pytest.mark.parametrize("batching", ["mixed", "per_subset"])
@pytest.mark.parametrize("lanes", [1, 3, 8])
def test_passes_stay_fair_across_stages(lanes, batching):
    stages = [(7, 0, [1, 0, 1]), (30, 90, [1, 5, 2]), (200, 0, [0, 1, 1])]
    planned = Planned([[400, 300], 290, 5], [3, 2, 0], stages=stages, lanes=lanes, group=2, window=40, batch_size=6,
                      batching=batching, stop={"steps": 700})  # fmt: skip
    assert_fair(planned.epoch(), planned.sizes)


@pytest.mark.parametrize("stop", ["all_exhausted", "up_down", "down"])
def test_a_subset_that_loses_its_weight_holds_no_epoch_up(pair, stop):
    [loader] = loaders(pair, 1, batch_size=8, stop=stop, schedule=[{"step": 2, "weights": {"big": 0}}])
    assert 0 < len(loader) == len(list(loader)) <= 8
    assert share(loader) == 1


@pytest.mark.parametrize("stop", ["total", "all_exhausted"])
def test_set_weights_applies_from_the_next_epoch_and_is_saved(pair, stop):
    settings = {"batch_size": 8, "draws": "even", "stop": stop}
    [loader] = loaders(pair, 1, 2, **settings)
    list(itertools.islice(loader, 3))
    loader.dataset.set_weights({"one": "50%"})
    for expected, taken in [(0.25, 3), (0.5, 0), (0.5, 0)]:
        [resumed] = loaders(pair, 1, state=loader.state_dict(), **settings)
        length, batches = len(loader), list(loader)
        assert (share(batches), keys_of(resumed)) == (expected, keys_of(batches))
        assert len(batches) == length - taken
        if expected == 0.25:
            assert keys_of(resumed) == keys_of(loaders(pair, 1, state=loader.state_dict(), **settings)[0])


def test_set_weights_opens_a_subset_that_had_none_and_refuses_mistakes(pair):
    mix = shardmix.Mixer(pair | {"one": pair["one"] | {"weight": 0}}, 8, draws="even")
    loader = shardmix.Loader(mix, num_workers=1, persistent_workers=True)
    for weights, message in [
        ({"on": 1}, "Did you mean 'one'"),
        ({"big": 0}, "all weights are zero"),
        ({"big": -1}, "big"),
    ]:
        with pytest.raises(shardmix.ConfigError, match=message):
            mix.set_weights(weights)
    assert share(loader) == 0
    mix.set_weights({"one": 3})
    assert share(loader) == 0.5


def test_a_stage_comes_on_time_when_down_rounds_epochs(pair):
    schedule = [{"step": 30, "weights": {"one": 0}}]
    mix = shardmix.Mixer(pair, 16, stop="down", draws="even", schedule=schedule, rank=0, world_size=4)
    loader = shardmix.Loader(mix)
    assert [share([batch]) for _ in range(16) for batch in loader].index(0) == 30


@pytest.mark.parametrize("workers", [0, 1])
def test_new_weights_restart_passes_only_once_in_a_stock_loader(pair, workers):
    mix = shardmix.Mixer(pair, 8, stop={"steps": 9}, draws="even")
    loader = DataLoader(mix, batch_size=None, num_workers=workers)
    mix.set_epoch(1)
    mix.set_weights({"big": 3})
    keys = flat(loader)
    mix.set_epoch(2)
    assert len({*keys, *flat(loader)}) == 2 * 9 * 8


@pytest.mark.filterwarnings("ignore:stop. down")
def test_weights_that_leave_no_steps_are_refused_at_the_call(subsets):
    mix = shardmix.Mixer(subsets, 4, stop="down", rank=0, world_size=4)
    with pytest.raises(shardmix.ConfigError, match=r"no steps.*'tiny'"):
        mix.set_weights({"tiny": "99%"})
    assert len(mix) > 0
