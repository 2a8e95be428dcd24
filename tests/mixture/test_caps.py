"""`max_passes` in running mixes: through epochs, changes and resumes, and where it leaves too little."""

import itertools
import json
from collections import Counter

import pytest

import shardmix
from shardmix.mixture import replaying
from shardmix.report.epoch import report
from shardmix.report.tracing import step_samples
from tests.mixture.test_progress import Run, as_version_2
from tests.support.data import flat, write_subset
from tests.support.resume import check_resume, loaders
from tests.support.rows import write_rows

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


def capped(subsets, **caps):
    return {name: subsets[name] | {"max_passes": caps.get(name)} for name in ("big", "one")}


def reweight(run, weights):
    for loader in run.ranks:
        loader.reweight(weights)


@pytest.mark.parametrize(
    ("settings", "samples"),
    [
        ({"stop": "never", "draws": "even"}, 102),
        ({"stop": "total"}, 102),
        ({"stop": {"steps": 7}, "repeats": 3}, 3 * 102),
        ({"stop": "down"}, 102),
        ({"stop": "up_down", "schedule": [{"step": 9, "ramp": 4, "weights": {"one": 9}}]}, 102),
        ({"stop": "all_exhausted"}, 102),
        ({"stop": "once"}, 102),
        ({"stop": "once", "shuffle": False}, 102),
        ({"stop": "total", "batching": "per_subset"}, 82 + 16),
        ({"stop": "total", "batching": "per_subset", "drop_last": True}, 80 + 16),
        ({"stop": "total", "batching": "per_subset", "sync_ranks": True, "group_size": 4}, 82),
        ({"stop": "once", "batching": "per_subset", "sync_ranks": True}, 82 + 16),
    ],
    ids=str,
)
def test_a_cap_holds_over_the_whole_run(subsets, settings, samples):
    run = Run(capped(subsets, one=2.5), **settings)
    run.train(12)
    run.resume(1)
    run.train(12)
    run.resume(2)
    run.train(70)
    assert run.counts["one"] == samples


@pytest.mark.parametrize("stop", [{"steps": 12}, "all_exhausted"], ids=str)
def test_a_capped_run_resumes_at_every_step(subsets, stop):
    caps = {"big": {"weight": 1, "max_passes": 0.2}, "one": {"weight": 3}, "tiny": {"weight": 1, "max_passes": 4}}
    check_resume({name: subsets[name] | caps[name] for name in caps}, batch_size=16, stop=stop)


@pytest.mark.parametrize("keeps_list", [False, True])
def test_a_cap_holds_through_changes_and_adapt_can_raise_it(subsets, monkeypatch, keeps_list):
    monkeypatch.setattr(replaying, "_PART_BYTES", 10**6 * keeps_list)
    run = Run(capped(subsets, big=0.5), stop="never")
    keys = []

    def train(steps):
        twins = loaders(run.subsets, len(run.ranks), state=run.ranks[0].state_dict(), **run.settings)
        keys.extend(key for twin in twins for key in flat(itertools.islice(twin, steps)) if "big" in key)
        run.train(steps)

    train(5)
    reweight(run, {"one": 1})
    train(20)
    reweight(run, {"big": 90})
    train(5)
    assert run.counts["big"] == 150
    assert ("history" in json.loads(run.ranks[0].state_dict()["era"])) == keeps_list
    with pytest.raises(shardmix.StateError, match=r"max_passes of subset 'big' was 0.5 and is now 1.0.*adapt=True"):
        loaders(capped(subsets, big=1), 1, state=run.ranks[0].state_dict(), **run.settings)
    run.resume(3, capped(subsets, big=1), adapt=True, batch_size=5)
    train(30)
    assert len(keys) == len(set(keys)) == 300


def test_a_subset_that_leaves_and_comes_back_keeps_its_count(subsets):
    run = Run(capped(subsets, one=1), stop="never")
    run.train(4)
    run.resume(2, {"big": subsets["big"]}, adapt=True)
    run.train(4)
    run.resume(2, capped(subsets, one=1), adapt=True)
    run.train(30)
    assert run.counts["one"] == 41


def test_added_shards_join_the_last_pass_and_a_lower_cap_acts_at_once(tmp_path, subsets):
    write_subset(tmp_path, "a", [40, 40])
    one_shard = {"a": {"shards": str(tmp_path / "a-000.tar"), "max_passes": 2, "weight": 6}, "big": subsets["big"]}
    run = Run(one_shard, stop="never")
    run.train(7)
    two_shards = one_shard | {"a": one_shard["a"] | {"shards": str(tmp_path / "a-00{0,1}.tar")}}
    run.resume(2, two_shards, adapt=True)
    run.train(30)
    assert run.counts["a"] == 40 + 80
    run.resume(2, two_shards | {"a": two_shards["a"] | {"max_passes": 0.5}}, adapt=True)
    run.train(5)
    assert run.counts["a"] == 40 + 80


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    def row(key, number):
        return {"id": key, "n": 1 + number * 7 % 20, "lang": "de" if number % 3 else "en"}

    folder = tmp_path_factory.mktemp("documents")
    return {name: {"shards": write_rows(folder, name, [90], "parquet", row), "key": "id"} for name in "ab"}


def keys_in(loader):
    entries = (entry for batch in loader for entry in batch)
    return Counter(sample["__key__"] for entry in entries for sample in (entry if isinstance(entry, list) else [entry]))


@pytest.mark.parametrize(
    ("settings", "subset"),
    [
        ({"batch_size": 2, "pack": {"length": 32, "by": "n"}}, {}),
        ({"batching": "by_length", "length": "n", "batch_budget": 40}, {}),
        ({"batch_size": 4}, {"split_by": "lang"}),
        ({"batch_size": 4, "batching": "per_subset"}, {"split_by": "lang"}),
    ],
    ids=["packed", "buckets", "split", "shared reads"],
)
def test_rows_buckets_and_splits_give_each_sample_as_often_as_the_cap(documents, settings, subset):
    subsets = {"a": documents["a"] | subset | {"max_passes": 2}, "b": documents["b"]}
    [loader] = loaders(subsets, 1, stop={"steps": 300}, collate=list, **settings)
    assert [count for key, count in keys_in(loader).items() if key.startswith("a")] == [2] * 90


def test_a_cap_holds_when_the_values_of_a_split_cease_to_share_their_reads(documents):
    subsets = {"a": documents["a"] | {"split_by": "lang", "max_passes": 1}, "b": documents["b"]}
    [loader] = loaders(subsets, 1, batch_size=4, batching="per_subset", stop={"steps": 80}, collate=list)
    assert sum(key.startswith("a") for key in keys_in(loader)) == 90 and "a" in loader.progress()
    loader.dataset.set_weights({"a": 5})
    assert not any(key.startswith("a") for key in keys_in(loader))
    assert loader.progress()["a/en"]["passes"] == 1


@pytest.mark.parametrize(
    ("stop", "needed"),
    [
        ("never", "never asks for more"),
        ({"steps": 22}, "it takes 22"),
        ("all_exhausted", "all_exhausted asks for more"),
    ],
)
def test_a_run_that_its_caps_cannot_fill_is_refused_when_it_is_built(subsets, stop, needed):
    with pytest.raises(shardmix.ConfigError, match=f"'big', 'one' leaves data for 21 more steps of epoch 0.*{needed}"):
        loaders(capped(subsets, big=1, one=1), 2, batch_size=8, stop=stop)


@pytest.mark.parametrize(
    ("stop", "samples"), [({"steps": 10}, 320), ("down", 336), ("once", 341), ("total", 352)], ids=str
)
def test_a_later_epoch_is_refused_on_all_ranks_but_the_run_can_end_and_be_saved(subsets, stop, samples):
    run = Run(capped(subsets, big=1.1 if stop == "total" else 1, one=1), stop=stop)
    epochs = 2 if stop == {"steps": 10} else 1
    start, steps = run.ranks[0]._current(), epochs * len(run.ranks[0])
    run.train(steps)
    assert run.counts.total() == samples
    if stop != "once":
        reweight(run, {"one": 2})
    run.resume(2)
    for loader in run.ranks:
        assert loader.epoch == epochs
        for go_on in (lambda loader: next(iter(loader)), lambda loader: loader.skip(1)):
            with pytest.raises(shardmix.ConfigError, match=f"max_passes .* end the run before epoch {epochs}"):
                go_on(loader)
    with pytest.raises(shardmix.ConfigError, match="max_passes"):
        step_samples(start, start.mixture, 2, steps)
    run.resume(2, capped(subsets, one=1), adapt=True)
    run.train(5)


@pytest.mark.parametrize("change", ["a shorter list", "a split", "joining later"])
def test_after_another_run_a_cap_ends_with_the_pass_however_much_of_that_is_left(documents, tmp_path, change):
    first = {"a": documents["a"] | {"max_passes": 2}, "b": documents["b"]}
    [loader] = loaders(first, 1, batch_size=8, stop={"steps": 30}, collate=list)
    counts = keys_in(loader)
    assert 1 < loader.progress()["a"]["passes"] < 2
    loader.save_used(tmp_path / "run.used")

    blocked = [key for key in counts if key.startswith("a") and counts[key] == 1][:20]
    changes = {
        "a shorter list": {"where": {"id": {"not_in": blocked}}},
        "a split": {"split_by": "lang"},
        "joining later": {"weight": 0},
    }
    second = first | {"a": first["a"] | changes[change]}
    [loader] = loaders(second, 1, batch_size=8, stop={"steps": 60}, collate=list, after=tmp_path / "run.used")
    if change == "joining later":
        loader.skip(1)
        loader.reweight({"a": 1})
    counts += keys_in(loader)
    left_out = blocked if change == "a shorter list" else []
    assert {count for key, count in counts.items() if key.startswith("a") and key not in left_out} == {2}


def test_the_held_out_mix_has_no_cap(subsets):
    held_out = shardmix.Loader(shardmix.Mixer(capped(subsets, big=0.5), 8, holdout=0.2).holdout())
    held_out.skip(2 * len(held_out))
    assert held_out.progress()["big"]["passes"] == 2


def test_weights_that_the_caps_cannot_fill_are_refused_and_change_nothing(subsets):
    run = Run(capped(subsets, one=1), stop={"steps": 30})
    run.train(2)
    state = run.ranks[0].state_dict()
    with pytest.raises(shardmix.ConfigError, match=r"max_passes of 'one' leaves data for [12] more steps"):
        run.ranks[0].reweight({"big": 0})
    assert run.ranks[0].state_dict() == state


def test_without_a_loader_a_cap_holds_over_the_epochs_unless_the_mix_is_changed(subsets):
    mix = shardmix.Mixer(capped(subsets, one=2.5), 8)
    counts = Counter(
        name for epoch in range(4) for batch in mix.set_epoch(epoch) or mix for name in batch["__subset__"]
    )
    assert counts["one"] == 102
    mix.set_weights({"one": 1})
    mix.set_epoch(4)
    with pytest.raises(shardmix.ConfigError, match=r"max_passes needs a shardmix\.Loader"):
        next(iter(mix))


def test_a_cap_is_refused_where_an_older_state_does_not_tell_the_passes(subsets):
    run = Run(capped(subsets), stop="up_down")
    run.train(20)
    [loader] = loaders(capped(subsets, one=9), 2, **run.settings)[:1]
    with pytest.raises(shardmix.StateError, match="max_passes cannot cap 'one'"):
        loader.load_state_dict(as_version_2(run.ranks[0].state_dict()), adapt=True)


@pytest.mark.parametrize("settings", [{"stop": "never", "repeats": 3}, {"stop": "up_down"}, {"stop": "once"}], ids=str)
def test_the_plan_says_in_which_step_each_cap_is_reached(subsets, settings):
    run = Run(subsets | {"one": subsets["one"] | {"max_passes": 2.5}}, **settings)
    plan = run.ranks[0].dataset.plan()
    [cap] = plan["caps"]
    assert cap["subsets"] == ["one"] and cap["shares"][1] == 0 and sum(cap["shares"]) == pytest.approx(1)
    assert f"one {cap['step']} big " in " ".join(repr(plan).split())
    run.train(cap["step"])
    assert run.counts["one"] < 102 * settings.get("repeats", 1)
    run.train(1)
    assert run.counts["one"] == 102 * settings.get("repeats", 1)
    if settings["stop"] != "once":
        later = report(run.ranks[0]._current(), 2, 0)
        assert [row["asked_share"] for row in later["subsets"]] == pytest.approx(cap["shares"])


@pytest.mark.parametrize("max_passes", [0, -1, "many", float("inf"), True])
def test_a_cap_must_be_a_positive_number(subsets, max_passes):
    with pytest.raises(shardmix.ConfigError, match="max_passes"):
        shardmix.Mixer(capped(subsets, one=max_passes))


def test_scales_go_with_few_caps_only(subsets):
    many = {f"{number}": subsets["one"] | {"max_passes": 9} for number in range(17)}
    with pytest.raises(shardmix.ConfigError, match="with scales it can cap 16 at most"):
        shardmix.Mixer(many, scales={"base": 64, "min": 32, "max": 96})
