from collections import Counter

import pytest

import shardmix
from shardmix.plan.scales import round_side, scale_table
from tests.mixture.test_resume import noisy
from tests.support.data import image_bytes, keys_of, write_subset
from tests.support.plans import Planned, assert_fair, listed
from tests.support.resume import check_resume, global_epoch, loaders, steps


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("settings", [{"stop": "up_down"}, {"stop": "total", "batching": "per_subset"}], ids=str)
def test_repeats_are_neighbours_each_augmented_differently(subsets, settings, truncate):
    settings = settings | {"batch_size": 30}
    once = keys_of(shardmix.Mixer(subsets, **settings))
    epoch, _ = check_resume(subsets, repeats=3, truncate_repeats=truncate, transform=noisy, **settings)
    assert len(epoch) == len(once) * (1 if truncate else 3)
    assert keys_of(epoch) == [keys for keys in keys_of(epoch[::3]) for _ in range(3)][: len(epoch)]
    assert len({str(batch["noise"]) for batch in epoch}) == len(epoch)


@pytest.mark.parametrize("lanes", [1, 4])
def test_copies_count_as_one_use_and_steps_stay_steps(lanes):
    planned = Planned([[300, 200], 7], [3, 1], batch_size=8, repeats=2, stop={"steps": 101}, lanes=lanes, window=40)
    stream = planned.epoch(0, world=3) + planned.epoch(1, world=3)
    assert len(stream) == 606
    assert stream[::2] == stream[1::2]
    assert_fair(stream[::2], planned.sizes)


def test_the_scale_table():
    table = scale_table((224, 224), (160, 160), (320, 320), 5, 128)
    assert table == ((160, 160, 250), (192, 192, 174), (224, 224, 128), (256, 256, 98), (288, 288, 77), (320, 320, 62))
    wide = scale_table((64, 128), (32, 64), (96, 512), 2, 1)
    assert wide == ((32, 64, 4), (64, 128, 1), (96, 512, 1))
    assert [round_side(side) for side in (10, 35, 40, 70, 72, 200)] == [32, 32, 64, 64, 96, 192]


@pytest.mark.parametrize("draws", ["random", "even"])
@pytest.mark.parametrize(("lanes", "group"), [(1, 1), (8, 4), (6, 4), (3, 2)])
def test_scales_are_fair_uniform_and_shared_by_a_step(lanes, group, draws):
    scales = {"base": 64, "min": 32, "max": 96, "count": 3}
    planned = Planned([[900, 500], 300, 5], [5, 4, 1], batch_size=9, scales=scales, lanes=lanes, group=group,
                      window=100, draws=draws, stop={"steps": 900})  # fmt: skip
    batches = planned.arrays(world=group)
    assert_fair(listed(batches), planned.sizes)
    assert [len(batch) for batch in listed(batches)] == [scale.batch_size for scale in batches.scales]
    assert all(batches.scales[::group] == batches.scales[rank::group] for rank in range(group))
    counts = Counter(batches.scales[::group])
    assert set(counts) == {(32, 32, 36), (64, 64, 9), (96, 96, 4)}
    assert list(counts.values()) == pytest.approx([300] * 3, abs=45)


def measure(sample):
    return {"seen": [*sample["__scale__"], *sample["png"].shape[1:]]}


@pytest.fixture
def pictures(tmp_path):
    return {"a": write_subset(tmp_path, "a", [40, 30], lambda *_: {"png": image_bytes(9, 7)})}


@pytest.mark.parametrize("stop", ["up_down", {"steps": 12}], ids=str)
def test_images_arrive_at_the_steps_scale_and_bounds_grow(pictures, stop):
    scales = {"base": 64, "min": 64, "max": 96, "count": 2, "updates": [{"epoch": 1, "min": 128, "max": 128}]}
    epochs = check_resume(pictures, batch_size=5, scales=scales, transform=measure, stop=stop)
    for epoch, allowed in zip(epochs, [{(64, 5), (96, 2)}, {(64, 5), (128, 1)}]):
        assert {(batch["__scale__"][0], len(batch["seen"])) for batch in epoch} <= allowed
        assert all(row == [*batch["__scale__"]] * 2 for batch in epoch for row in batch["seen"])


def test_update_scales_is_saved_and_evaluation_uses_the_base(pictures):
    settings = {
        "batch_size": 8,
        "scales": {"base": 32, "min": 32, "max": 32},
        "transform": measure,
        "stop": {"steps": 20},
    }
    ranks = loaders(pictures, 2, **settings)
    for loader in ranks:
        next(iter(loader))
        loader.dataset.update_scales(max_size=64)
    resumed = loaders(pictures, 2, state=ranks[0].state_dict(), **settings)
    assert {batch["__scale__"] for batch in global_epoch(resumed)} == {(32, 32)}
    later = [{batch["__scale__"] for batch in step} for step, _ in steps(resumed)]
    assert set(map(frozenset, later)) == {frozenset([(32, 32)]), frozenset([(64, 64)])}
    with pytest.raises(shardmix.StateError, match="world size that divides"):
        loaders(pictures, 3, state=ranks[0].state_dict(), **settings)
    evaluation = shardmix.Mixer(pictures, 7, scales={"base": [40, 50], "min": 32, "max": 96}, stop="once")
    assert {tuple(batch["png"].shape) for batch in evaluation} == {(7, 3, 40, 50)}
