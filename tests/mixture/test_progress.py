"""`Loader.progress` against a count of what all ranks really deliver."""

import itertools
import json
from collections import Counter

import pytest

import shardmix
from shardmix.util.compact import pack_json
from tests.support.data import write_subset
from tests.support.resume import loaders
from tests.support.rows import write_rows

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")

SIZES = {"big": 300, "one": 41, "tiny": 3}


class Run:
    """The loaders of all ranks, and the samples that they have delivered by subset."""

    def __init__(self, subsets, world=2, **settings):
        self.subsets, self.settings, self.counts = subsets, {"batch_size": 8, **settings}, Counter()
        self.ranks = loaders(subsets, world, **self.settings)

    def train(self, steps):
        epochs = (zip(*self.ranks, strict=True) for _ in itertools.count())
        for batches in itertools.islice(itertools.chain.from_iterable(epochs), steps):
            for batch in batches:
                pads = batch.get("__pad__", itertools.repeat(False))
                self.counts.update(name for name, pad in zip(batch["__subset__"], pads) if not pad)
            self.check()

    def check(self):
        first, *others = (loader.progress() for loader in self.ranks)
        assert all(other == first for other in others)
        assert Counter({name: given["samples"] for name, given in first.items()}) == self.counts
        return first

    def resume(self, world, subsets=None, adapt=False, **settings):
        state = json.loads(json.dumps(self.ranks[0].state_dict()))
        self.subsets, self.settings = subsets or self.subsets, self.settings | settings
        self.ranks = loaders(self.subsets, world, **self.settings)
        for loader in self.ranks:
            loader.load_state_dict(state, adapt=adapt)
        assert adapt or self.ranks[0].state_dict() == state
        return self.check()


@pytest.mark.parametrize(
    "settings",
    [
        {"stop": "never"},
        {"stop": "total", "batching": "per_subset", "sync_ranks": True, "group_size": 6},
        {"stop": {"steps": 7}, "repeats": 3},
        {"stop": "down"},
        {"stop": "up_down", "schedule": [{"step": 9, "ramp": 4, "weights": {"one": 9}}]},
        {"stop": "all_exhausted"},
        {"stop": "down", "repeats": 2, "truncate_repeats": True},
        {"stop": "once"},
        {"stop": "once", "drop_last": True},
        {"stop": "once", "batching": "per_subset", "sync_ranks": True, "group_size": 6},
    ],
    ids=str,
)
def test_samples_and_passes_count_on_through_epochs_and_resumes(subsets, settings):
    run = Run({name: subsets[name] for name in ("big", "one")}, **settings)
    run.train(30)
    run.resume(3)
    run.train(20)
    progress = run.resume(1)
    if "repeats" not in settings:
        assert progress == {
            name: {"samples": count, "tokens": None, "passes": count / SIZES[name]}
            for name, count in run.counts.items()
        }


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("stop", ["never", "up_down"])
def test_the_count_goes_on_through_every_change(subsets, stop, drop_last):
    both = {name: subsets[name] for name in ("big", "one")}
    run = Run(both, stop=stop, batching="per_subset", drop_last=drop_last)
    run.train(25)
    for loader in run.ranks:
        loader.reweight({"one": 9})
    run.train(9)
    run.resume(3, adapt=True, batch_size=5)
    run.train(9)
    before = run.check()["one"]
    assert run.resume(1, {"big": subsets["big"]}, adapt=True)["one"] == before
    run.train(9)
    assert run.resume(1)["one"] == run.resume(2, both, adapt=True)["one"] == before
    run.train(20)
    progress = run.resume(2)
    if not drop_last:
        assert progress["one"]["passes"] == run.counts["one"] / 41


@pytest.mark.parametrize("stop", [{"steps": 9}, "up_down"], ids=str)
def test_skipped_steps_and_epochs_count_as_if_they_were_read(subsets, stop):
    run = Run(subsets, 1, stop=stop)
    [skipping], [seeking] = (loaders(subsets, 1, **run.settings) for _ in range(2))
    steps = 3 * len(skipping)
    run.train(steps)
    skipping.skip(steps)
    seeking.set_epoch(3)
    assert skipping.progress() == seeking.progress() == run.check()
    seeking.set_epoch(0)
    assert seeking.progress() == {name: {"samples": 0, "tokens": None, "passes": 0} for name in subsets}


def test_passes_are_those_of_the_samples_that_a_subset_had_at_the_time(subsets):
    run = Run({"one": subsets["one"]}, 1, stop="once")
    run.train(6)
    run.ranks[0].dataset.update_indices("one", range(16))
    run.train(3)
    assert run.check()["one"] == {"samples": 41 + 24, "tokens": None, "passes": 2.5}
    run.ranks[0].dataset.update_indices("one", None)
    run.train(1 + 6)
    assert run.resume(1)["one"]["passes"] == 4


def test_added_shards_lengthen_the_pass_that_is_under_way(tmp_path):
    write_subset(tmp_path, "a", [40, 40])
    run = Run({"a": str(tmp_path / "a-000.tar")}, 1, batch_size=10, stop="never")
    run.train(6)
    assert run.resume(1, {"a": str(tmp_path / "a-00{0,1}.tar")}, adapt=True)["a"]["passes"] == 1.25
    run.train(6)
    assert run.resume(1)["a"] == {"samples": 120, "tokens": None, "passes": 2}


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")

    def row(key, number):
        return {"input_ids": [1] * (1 + number * 7 % 20), "n": 1 + number * 7 % 20}

    return {name: write_rows(folder, name, [count], "parquet", row) for name, count in (("a", 90), ("b", 50))}


def test_tokens_are_rows_times_their_length_without_the_rows_that_pad(documents):
    [loader, _, _] = loaders(documents, 3, batch_size=4, pack=32, stop="once")
    rows = {subset["name"]: subset["size"] for subset in loader.dataset.plan()["subsets"]}
    assert sum(rows.values()) % 12
    loader.skip(1)
    assert sum(given["tokens"] for given in loader.progress().values()) == 3 * 4 * 32
    loader.skip(2 * len(loader) - 1)
    assert loader.progress() == {
        "a": {"samples": 180, "tokens": 2 * 32 * rows["a"], "passes": 2},
        "b": {"samples": 100, "tokens": 2 * 32 * rows["b"], "passes": 2},
    }


@pytest.mark.parametrize(
    "settings", [{"batch_size": 2, "pack": 32}, {"batching": "by_length", "length": "n", "batch_budget": 40}], ids=str
)
def test_rows_and_buckets_count_their_samples_also_when_they_are_removed(documents, settings):
    [loader] = loaders(documents, 1, stop="once", **settings)
    loader.skip(len(loader))
    assert {name: given["samples"] for name, given in loader.progress().items()} == {"a": 90, "b": 50}
    loader.skip(7)
    [adapted] = loaders({"a": documents["a"]}, 1, stop="once", **settings)
    adapted.load_state_dict(loader.state_dict(), adapt=True)
    assert adapted.progress() == loader.progress()


def as_version_2(state):
    """What the last release saved of a run with this position. It kept no count."""
    era = json.loads(state["era"]) if isinstance(state["era"], str) else {"generation": state["era"]}
    return state | {"version": 2, "era": json.dumps({key: era[key] for key in era.keys() - {"given"}})}


def test_an_older_state_gives_the_count_where_it_implies_it(subsets):
    run = Run(subsets, stop={"steps": 9})
    for weight in (9, 1):
        run.train(12)
        state = run.ranks[0].state_dict()
        assert "given" not in str(state["era"])
        assert loaders(subsets, 1, state=as_version_2(state), **run.settings)[0].progress() == run.check()
        for loader in run.ranks:
            loader.reweight({"one": weight})


@pytest.mark.parametrize("cause", ["fresh passes", "a subset that came back"])
def test_an_older_state_gives_no_number_where_it_does_not(subsets, cause):
    run = Run(subsets, stop="up_down" if cause == "fresh passes" else "never")
    run.train(20)
    if cause == "a subset that came back":
        run.resume(2, {"big": subsets["big"]}, adapt=True)
        run.resume(2, subsets, adapt=True)
    [loader] = loaders(subsets, 1, state=as_version_2(run.ranks[0].state_dict()), **run.settings)
    loader.reweight({"one": 1})
    loader.skip(50)
    [again] = loaders(subsets, 1, state=loader.state_dict(), **run.settings)
    assert again.progress() == {name: {"samples": None, "tokens": None, "passes": None} for name in subsets}


def test_the_count_of_many_subsets_keeps_a_state_small(subsets):
    many = {f"{'long name ' * 9}{number}": subsets["one"]["shards"] for number in range(200)}
    [loader] = loaders(many, 1, batch_size=512)
    loader.set_epoch(300)
    assert len(json.dumps(loader.state_dict())) < 1000 + 100 * 200


@pytest.mark.parametrize(
    "given", ["?", pack_json([[1], {}]), pack_json([[1, -1, 1], {}]), pack_json([[1, 1, [1, 1]], {}]), pack_json(3)]
)
def test_a_corrupt_count_is_refused(subsets, given):
    [loader] = loaders(subsets, 1)
    with pytest.raises(shardmix.StateError, match="corrupt"):
        loader.load_state_dict(loader.state_dict() | {"era": json.dumps({"given": given})})
