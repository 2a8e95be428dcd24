import itertools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import shardmix
from tests.support.data import flat, keys_of, write_subset
from tests.support.resume import check_resume, global_epoch, loaders, plain, steps

STOPS = ["down", "up_down", "all_exhausted", "once", "total", {"steps": 11}]
pytestmark = pytest.mark.filterwarnings("ignore:stop. down")


def take(loader, count):
    return list(itertools.islice(loader, count))


@pytest.fixture
def pair(subsets):
    return {name: subsets[name] for name in ("big", "one")}


@pytest.mark.parametrize("batching", ["mixed", "per_subset"])
@pytest.mark.parametrize("stop", STOPS, ids=str)
def test_every_stop_rule(subsets, pair, stop, batching):
    check_resume(
        pair if stop == "down" else subsets,
        batch_size=13 if stop == "down" else 23,
        stop=stop,
        batching=batching,
        shuffle_window=60,
    )


@pytest.mark.parametrize(
    "settings",
    [{"shuffle": False, "stop": "total"}, {"draws": "even", "drop_last": True, "stop": "down"}, {"lanes": 5}],
    ids=str,
)
def test_other_modes(pair, settings):
    check_resume(pair, batch_size=9, **settings)


@pytest.mark.parametrize("stop", ["total", "once", "up_down"])
def test_sync_ranks(subsets, stop):
    settings = {"batch_size": 13, "batching": "per_subset", "sync_ranks": True, "stop": stop}
    epoch, _ = check_resume(subsets, **settings)
    assert all(len({batch["__subset__"][0] for batch in epoch[i : i + 6]}) == 1 for i in range(0, len(epoch), 6))
    assert len({batch["__subset__"][0] for batch in epoch}) > 1


def test_sync_ranks_needs_a_world_that_divides_its_group(subsets):
    settings = {"batch_size": 4, "batching": "per_subset", "sync_ranks": True}
    states = [state for _, state in itertools.islice(steps(loaders(subsets, 2, group_size=4, **settings)), 2)]
    with pytest.raises(shardmix.StateError, match="groups of 4 ranks"):
        loaders(subsets, 3, state=states[1], **settings)
    with pytest.raises(shardmix.StateError, match="inside a step of 4 ranks"):
        loaders(subsets, 4, state=states[0], **settings)
    assert all(
        len({b["__subset__"][0] for b in step}) == 1 for step, _ in steps(loaders(subsets, 4, 0, states[1], **settings))
    )


def test_the_lanes_of_the_first_start_are_kept(subsets):
    found = list(steps(loaders(subsets, 2, 2, batch_size=4, stop="total")))
    rest = [batch for batches, _ in found[5:] for batch in batches]
    assert found[4][1]["lanes"] == 4
    assert global_epoch(loaders(subsets, 1, 3, found[4][1], batch_size=4, stop="total")) == rest


def test_a_continuous_stream_loses_nothing_when_the_world_changes(subsets):
    settings = {"batch_size": 7, "lanes": 2}
    expected = [plain(batch) for batch in take(shardmix.Mixer(subsets, stop="never", **settings), 200)]
    found, state = [], None
    for world in (3, 2, 4, 1):
        ranks = loaders(subsets, world, state=state, stop="total", **settings)
        for batches, state in [*steps(ranks), *itertools.islice(steps(ranks), 1)]:  # noqa: B007
            found += batches
    assert found[:200] == expected


def noisy(sample):
    return sample | {"noise": torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()])}


def test_random_transforms_repeat_and_differ(subsets):
    epochs = check_resume(subsets, batch_size=13, transform=noisy)
    noise = [value for epoch in epochs for batch in epoch for row in batch["noise"] for value in row]
    assert len(set(noise)) > 0.999 * len(noise)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_callers_generators_are_left_alone(subsets, workers):
    def draws(between):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        between()
        return noisy({})["noise"].tolist()

    def load():
        assert list(shardmix.Loader(shardmix.Mixer(subsets, 8, transform=noisy), num_workers=workers))

    assert draws(load) == draws(lambda: None)


def test_epochs_follow_each_other_and_set_epoch_goes_to_a_start(subsets):
    [loader] = loaders(subsets, 1, batch_size=8, stop="all_exhausted")
    first, second = keys_of(loader), keys_of(take(loader, 3))
    assert loader.epoch == 1
    second += keys_of(loader)
    assert loader.epoch == 2
    assert second != first
    for epoch, expected in [(1, second), (0, first)]:
        loader.set_epoch(epoch)
        take(loader, 2)
        loader.set_epoch(epoch)
        assert keys_of(loader) == expected
    loader.dataset.set_epoch(1)
    assert keys_of(loader) == second


def test_naming_the_epoch_that_a_state_finished_replays_nothing(subsets):
    [loader] = loaders(subsets, 1, batch_size=8)
    list(loader)
    [resumed] = loaders(subsets, 1, state=loader.state_dict(), batch_size=8)
    resumed.set_epoch(0)
    assert list(resumed) == []
    resumed.set_epoch(1)
    assert keys_of(resumed) == keys_of(loader)


def test_a_state_survives_moving_the_data(subsets, tmp_path):
    [loader] = loaders({"big": subsets["big"]}, 1, batch_size=8)
    take(loader, 3)
    shutil.copytree(Path(subsets["big"]["shards"]).parent, tmp_path / "moved", copy_function=shutil.copy)
    [moved] = loaders({"big": tmp_path / "moved/big-*"}, 1, state=loader.state_dict(), batch_size=8, buffer_bytes="1MB")
    assert flat(moved) == flat(loader)


def test_other_data_or_settings_are_refused_by_name(subsets, tmp_path):
    state = loaders(subsets, 1, batch_size=8)[0].state_dict()

    def other(name, counts):
        return {"one": {"shards": write_subset(tmp_path / f"{name}{counts}", name, counts), "weight": 3}}

    for changed, settings, message in [
        ({}, {"batch_size": 4}, "batch_size was 8 and is now 4"),
        ({}, {"seed": 3, "stop": "total"}, "seed was 0 and is now 3; stop was up_down"),
        ({}, {"lanes": 2}, "lanes was 1"),
        ({"one": subsets["one"] | {"weight": 4}}, {}, "weights differ.*'one' had 31.6667% .*adapt=True"),
        ({"one": subsets["one"] | {"weight": 0}}, {}, "subsets that the mix lacks: one"),
        ({"one": subsets["one"] | {"access": "sequential"}}, {}, "'one' had the access seek and now has sequential"),
        (other("one", [40]), {}, "'one' had 41 samples and now has 40"),
        (other("one", [40, 1]), {}, "'one' has other shard counts"),
        (other("two", [41]), {}, "'one' has other shards"),
    ]:
        with pytest.raises(shardmix.StateError, match=message):
            loaders(subsets | changed, 1, state=state, **{"batch_size": 8} | settings)


@pytest.mark.parametrize(
    "change", [{"version": 99}, {"format": None}, {"next": -4}, {"lanes": 0}, {"subsets": {"big": "?"}}]
)
def test_a_damaged_or_newer_state_is_refused(subsets, change):
    [loader] = loaders(subsets, 1)
    with pytest.raises(shardmix.StateError):
        loader.load_state_dict(loader.state_dict() | change)


def test_the_state_stays_small_with_many_long_names_and_new_weights(subsets):
    many = {f"{'long name ' * 9}{number}": subsets["tiny"]["shards"] for number in range(200)}
    [loader] = loaders(many, 1, batch_size=8)
    loader.dataset.set_weights({name: 1 / (3 + i) for i, name in enumerate(many)})
    take(loader, 1)
    loader.dataset.set_weights({name: 1 / (7 + i) for i, name in enumerate(many)})
    assert len(json.dumps(loader.state_dict())) < 1000 + 100 * 200
    assert keys_of(take(loaders(many, 1, state=loader.state_dict(), batch_size=8)[0], 2)) == keys_of(take(loader, 2))


def test_naming_the_epoch_after_iter_keeps_the_position_moving(subsets):
    [loader] = loaders(subsets, 1, batch_size=8, stop="all_exhausted")
    for done in (2, 4):
        batches = iter(loader)
        loader.set_epoch(0)
        take(batches, 2)
        assert loader.state_dict()["next"] == done
        loader.load_state_dict(loader.state_dict())


def test_loaders_of_one_mix_do_not_move_each_other(subsets):
    mix = shardmix.Mixer(subsets, 8)
    assert keys_of(shardmix.Loader(mix)) == keys_of(shardmix.Loader(mix)) == keys_of(mix)


def test_under_never_the_next_epoch_goes_on_where_the_last_was_left(subsets):
    [loader] = loaders(subsets, 1, batch_size=8, stop="never")
    found = [batch for epoch in range(3) for batch in loader.set_epoch(epoch) or take(loader, 4)]
    assert keys_of(found) == keys_of(take(loader.dataset, 12))
