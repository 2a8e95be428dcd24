"""`adapt=True`: what it keeps, what it refuses, and the states that it is given."""

import itertools
import json
from collections import Counter

import pytest
import torch.distributed.checkpoint as dcp

import shardmix
from examples.reweighting import read_entry
from tests.formats.test_released_formats import STATES, going_on, loader_for, write_data
from tests.support.data import all_keys, flat, write_subset

pytestmark = pytest.mark.filterwarnings("ignore:stop. down", "ignore:torch.distributed is disabled")
VERSION_1 = [case for case in STATES if case["state"]["version"] == 1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    write_data(folder)
    return folder


def loader(subsets, batch_size=10, state=None, **settings):
    own = shardmix.Loader(shardmix.Mixer(subsets, batch_size, **settings))
    if state:
        own.load_state_dict(state, adapt=True)
    return own


def after(own, steps):
    return flat(itertools.islice(own, steps)), json.loads(json.dumps(own.state_dict()))


@pytest.mark.parametrize("selection", [{}, {"where": {"cls": [0, 1]}}, {"split_by": "cls"}], ids=str)
def test_added_shards_come_within_the_pass(selection, tmp_path):
    write_subset(tmp_path, "a", [300] * 6)
    subsets = {"a": {"shards": f"{tmp_path}/a-{{001..003}}.tar", **selection}}
    before, state = after(loader(subsets, stop="never", lanes=2), 30)
    subsets["a"]["shards"] = f"{tmp_path}/a-*.tar"
    later, _ = after(loader(subsets, 25, state, stop="never", lanes=3), 100)
    drawn = [key for key in before + later if int(key[2:]) % 3 == 0 or "split_by" not in selection]
    expected = [key for key in all_keys("a", 1800) if key in set(drawn)]
    assert len(expected) == {"where": 1200, "split_by": 600}.get(next(iter(selection), ""), 1800)
    assert sorted(drawn[: len(expected)]) == expected
    assert any(key >= "a_01200" for key in later[:25])


@pytest.mark.parametrize(("stop", "steps_left"), [({"steps": 20}, 4), ("total", 8)], ids=str)
def test_an_epoch_that_is_a_length_keeps_its_samples(subsets, stop, steps_left):
    _, state = after(loader(subsets, stop=stop), 4)
    resumed = loader(subsets, 20, state, stop=stop, rank=0, world_size=2)
    assert len(list(resumed)) == steps_left
    assert len(resumed) == len(loader(subsets, 20, stop=stop, rank=0, world_size=2))


def test_lanes_are_cut_anew_unless_they_are_pinned(subsets):
    _, state = after(loader(subsets, rank=0, world_size=8), 1)
    assert loader(subsets, 10, state).state_dict()["lanes"] == 1
    assert loader(subsets, 10, state, lanes=8).state_dict()["lanes"] == 8


def test_it_changes_nothing_where_nothing_differs(subsets):
    first = loader(subsets)
    _, state = after(first, 3)
    assert flat(loader(subsets, 10, state)) == flat(first)


@pytest.mark.parametrize(
    ("change", "settings", "is_cure"),
    [
        ({}, {"batch_size": 7}, True),
        ({}, {"lanes": 5}, True),
        ({"weight": 1}, {}, True),
        ({"where": {"cls": 1}}, {}, False),
        ({}, {"seed": 1, "batch_size": 7}, False),
        ({}, {"stop": "total"}, False),
    ],
    ids=str,
)
def test_a_refusal_points_to_adapt_only_where_that_is_the_cure(subsets, change, settings, is_cure):
    _, state = after(loader(subsets), 3)
    other = loader(subsets | {"big": subsets["big"] | change}, **settings)
    with pytest.raises(shardmix.StateError) as refusal:
        other.load_state_dict(state)
    assert ("adapt=True" in str(refusal.value)) == is_cure
    if is_cure:
        other.load_state_dict(state, adapt=True)
    else:
        with pytest.raises(shardmix.StateError, match=r"cannot be adapted|subset 'big' cannot keep its pass"):
            other.load_state_dict(state, adapt=True)


@pytest.mark.parametrize("case", VERSION_1, ids=lambda case: case["name"])
def test_a_state_of_version_1_is_adapted_with_its_passes(case, folder):
    settings = {key: value for key, value in case["settings"].items() if key not in ("rank", "world_size")}
    unchanged = loader_for(case | {"settings": settings}, folder)
    adapted = loader_for(case | {"settings": settings | {"batch_size": 24, "lanes": 5}}, folder)
    unchanged.load_state_dict(case["state"])
    twin = loader_for(case | {"settings": settings | {"batch_size": 24, "lanes": 5}}, folder)
    twin.load_state_dict(unchanged.state_dict(), adapt=True)  # by way of version 2, which the model tests hold fair
    adapted.load_state_dict(case["state"], adapt=True)
    assert flat(adapted) == flat(twin)


def test_a_state_of_version_1_is_adapted_to_other_weights(folder):
    [case] = [case for case in VERSION_1 if case["name"] == "lanes and a window"]
    state, mix = case["state"], loader_for(case, folder)
    before = flat(itertools.islice(itertools.chain(mix, mix), state["next"]))
    adapted = loader_for(case | {"subsets": {"a": {"weight": 1}, "b": {"weight": 1}}}, folder)
    adapted.load_state_dict(state, adapt=True)
    drawn = [key for key in before + flat(itertools.chain(adapted, adapted, adapted)) if key.startswith("a")]
    assert set(Counter(drawn[: 2 * 1910]).values()) == {2}


@pytest.mark.parametrize("case", STATES, ids=lambda case: case["name"])
def test_a_released_state_comes_through_a_distributed_checkpoint(case, folder, tmp_path):
    dcp.save({"data": case["state"]}, checkpoint_id=tmp_path, no_dist=True)
    assert read_entry(tmp_path, "data") == case["state"]
    if case["state"].get("edits"):  # it has keys that a fresh state lacks
        return
    resumed = loader_for(case, folder)
    dcp.load({"data": resumed}, checkpoint_id=tmp_path, no_dist=True)
    assert going_on(resumed) == case["expected"]


def test_long_names_with_the_same_key_stay_apart(subsets):
    named = {"imagenet21k_winter/n00000758": subsets["big"], "imagenet21k_winter/n00006998": subsets["one"]}
    first, second = loader(named), loader(named)
    after(first, 3)
    first.reweight({"imagenet21k_winter/n00000758": 1})
    second.load_state_dict(after(first, 1)[1])
    assert flat(second) == flat(first)


def test_saved_weights_stay_with_their_subset(subsets):
    first = loader({name: subsets[name] for name in ("one", "tiny")}, stop="total")
    after(first, 1)
    first.dataset.set_weights({"one": "20%", "tiny": 1})
    second = loader(subsets | {"big": subsets["big"] | {"weight": 0}}, stop="total")
    second.load_state_dict(first.state_dict())
    assert flat(itertools.chain(second, second)) == flat(itertools.chain(first, first))


@pytest.mark.parametrize(
    "damage",
    [
        lambda era: era["passes"].pop(),
        lambda era: era["passes"][0][1][0][6][1].__setitem__(0, 10**6),
        lambda era: era["passes"][0][1][0][6][2].pop(),
        lambda era: era["passes"][0][1][0].__setitem__(0, [[3, 9]]),
        lambda era: era["passes"][0][1][0].__setitem__(0, []),
        lambda era: era["passes"][0][1][0].__setitem__(6, [[], [], []]),
        lambda era: era.update(changed_at=10**6),
    ],
)
@pytest.mark.parametrize("adapt", [False, True])
def test_a_damaged_change_is_refused(subsets, damage, adapt):
    first = loader(subsets, lanes=2)
    after(first, 3)
    first.reweight({"big": 1})
    state = first.state_dict()
    damage(era := json.loads(state["era"]))
    with pytest.raises(shardmix.StateError, match="the state is corrupt"):
        loader(subsets, lanes=2).load_state_dict(state | {"era": json.dumps(era)}, adapt=adapt)


def test_values_that_are_in_some_shards_only_keep_their_passes_when_shards_are_added(tmp_path):
    def by_shard(key, number):
        return {"cls": b"a" if number < 300 or number % 2 else b"b"}

    def loader(shards):
        subset = {"shards": f"{tmp_path}/s-{{000..00{shards - 1}}}.tar", "split_by": "cls"}
        return shardmix.Loader(shardmix.Mixer({"s": subset}, 10, stop="never"))

    write_subset(tmp_path, "s", [300, 600, 600], by_shard)
    before = loader(2)
    seen = flat(batch for _, batch in zip(range(20), before))
    after = loader(3)
    after.load_state_dict(before.state_dict(), adapt=True)
    seen += flat(batch for _, batch in zip(range(90), after))
    assert len(set(seen)) == 1100
    assert max(seen) > "s_00900"
