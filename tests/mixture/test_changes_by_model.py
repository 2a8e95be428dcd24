"""Random runs with every kind of change, held against a naive model of passes."""

import itertools
import json
import math
import random
from collections import Counter

import pytest

import shardmix
from shardmix.mixture import replaying
from tests.support.data import keys_of, write_subset

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")

SHARDS = {"big": [150, 90, 0, 170, 300, 60, 280], "mid": [130, 140, 20], "small": [23, 9], "tiny": [2, 1]}
STOPS = ["never", "total", {"steps": 40}, "down", "up_down", "all_exhausted"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("growing")
    for name, counts in SHARDS.items():
        write_subset(folder, name, counts)
    return folder


class Passes:
    """The model: a set of the samples that each subset has not given in its pass, refilled when it is empty."""

    def __init__(self):
        self.samples, self.unused, self.fresh = {}, {}, set()

    def set_data(self, samples):
        for name, own in samples.items():
            if name in self.samples and name not in self.fresh:
                self.unused[name] |= own - self.samples[name]
            else:
                self.unused[name] = set(own)
                self.fresh.add(name)
        self.samples = samples

    def start_epoch(self):
        self.unused, self.fresh = {name: set(own) for name, own in self.samples.items()}, set(self.samples)

    def draw(self, key, may_refill):
        name = key.split("_")[0]
        if not self.unused[name]:
            assert may_refill, f"{key} comes again"
            self.unused[name] = set(self.samples[name])
        assert key in self.unused[name], f"{key} comes again before {len(self.unused[name])} others have come"
        self.unused[name].remove(key)
        self.fresh.discard(name)


class Job:
    """All ranks of a job, stepped together. Each batch and state goes through the checks."""

    def __init__(self, folder, rng, stop, caps=()):
        self.folder, self.rng, self.model = folder, rng, Passes()
        self.caps, self.delivered = dict(caps), Counter()
        self.settings = {
            "stop": stop,
            "seed": rng.randrange(1000),
            "batching": rng.choice(["mixed", "mixed", "per_subset"]),
            "draws": rng.choice(["random", "even"]),
            "shuffle": rng.random() < 0.85,
        }
        self.per_subset = self.settings["batching"] == "per_subset"
        self.settings["sync_ranks"] = self.per_subset and rng.random() < 0.3
        self.access = rng.choice(["seek", "sequential"])
        # A sequential reader would fill the default window with hundreds of passes over these few samples.
        self.settings["shuffle_window"] = rng.choice([16, 100, None if self.access == "seek" else 400])
        self.continuous = stop not in ("down", "up_down", "all_exhausted", "once")
        self.shards = {"big": range(3, 5), "mid": range(2), "small": range(1), "tiny": range(1)}
        if stop == "down":
            del self.shards["tiny"], self.shards["small"]
        self.epoch, self.done = 0, 0  # `done` is None once the epoch's steps have changed their size
        self.choose_config()
        self.start()

    def choose_config(self):
        rng = self.rng
        self.world, self.settings["batch_size"] = rng.choice([1, 2, 3]), rng.choice([3, 8, 13])
        self.settings["lanes"] = rng.choice([None, 1, 4, 6])
        self.subsets = {
            name: {
                "shards": [str(self.folder / f"{name}-{shard:03}.tar") for shard in shards],
                "weight": rng.choice([1, 2, 3.5]),
                "access": self.access,
                "max_passes": self.caps.get(name),
                **({"batch_size": 5} if self.per_subset and rng.random() < 0.3 else {}),
            }
            for name, shards in self.shards.items()
        }
        starts = {name: [0, *itertools.accumulate(counts)] for name, counts in SHARDS.items()}
        numbers = {name: range(starts[name][own.start], starts[name][own.stop]) for name, own in self.shards.items()}
        self.data = {name: {f"{name}_{number:05}" for number in own} for name, own in numbers.items()}

    def loaders(self, state, **options):
        mixes = [
            shardmix.Mixer(self.subsets, rank=rank, world_size=self.world, **self.settings)
            for rank in range(self.world)
        ]
        loaders = list(map(shardmix.Loader, mixes))
        for loader in loaders if state else ():
            loader.load_state_dict(state, **options)
        return loaders

    def start(self, state=None, **options):
        self.model.set_data(self.data)
        self.ranks, self.iterators = self.loaders(state, **options), None

    def state(self):
        [text] = {json.dumps(loader.state_dict(), sort_keys=True) for loader in self.ranks}
        return json.loads(text)

    def record(self, epoch, batches):
        if epoch != self.epoch:
            self.epoch, self.done = epoch, 0
            if not self.continuous:
                self.model.start_epoch()
        self.done = None if self.done is None else self.done + 1
        for batch in batches:
            for key, pad in zip(keys_of([batch])[0], batch.get("__pad__", itertools.repeat(False))):
                if not pad:
                    self.model.draw(key, may_refill=self.settings["stop"] not in ("down", "once"))
                    self.delivered[key.split("_")[0]] += 1

    def check_progress(self):
        progress = self.ranks[-1].progress()
        assert Counter({name: given["samples"] for name, given in progress.items()}) == self.delivered
        assert all(given["passes"] <= self.caps.get(name, math.inf) for name, given in progress.items())

    def train(self, steps):
        while steps:
            epoch = self.ranks[0].epoch
            length = None if self.settings["stop"] == "never" else len(self.ranks[0])
            self.iterators = self.iterators or zip(*self.ranks, strict=True)
            if (batches := next(self.iterators, None)) is None:
                self.iterators = None
                continue
            self.record(epoch, batches)
            if length and self.done:
                assert (self.done == length) == (self.ranks[0].epoch > epoch)
            steps -= 1

    def reweight(self):
        names = self.rng.sample(sorted(self.subsets), self.rng.randint(1, len(self.subsets)))
        weights = {name: self.rng.choice([0, 0.7, 1, 4]) for name in names} | {"big": self.rng.choice([1, 2])}
        for loader in self.ranks:
            loader.reweight(weights)

    def skip(self):
        """The model is told what was skipped by a twin that reads it."""
        twins, steps = self.loaders(self.state()), self.rng.randint(1, 25)
        epochs = [itertools.chain.from_iterable(itertools.repeat(twin)) for twin in twins]
        for _ in range(steps):
            self.record(twins[0].epoch, list(map(next, epochs)))
        for loader in self.ranks:
            loader.skip(steps)
        assert self.state() == json.loads(json.dumps(twins[0].state_dict()))

    def resume(self):
        state = self.state()
        expected = [next(iter(loader))["__key__"] for loader in self.ranks]
        assert [next(iter(loader))["__key__"] for loader in self.loaders(state)] == expected
        self.start(state)
        assert self.state() == state

    def adapt(self):
        state, name = self.state(), self.rng.choice(["big", "big", "mid", "small"])
        if state["epoch"] != self.epoch:
            self.record(state["epoch"], [])
        if name not in self.shards:
            self.shards |= {} if self.settings["stop"] == "down" else {name: range(1)}
        elif name != "big" and len(self.shards) > 2 and self.rng.random() < 0.3:
            del self.shards[name]
        else:
            own, more = self.shards[name], self.rng.choice([(0, 1), (1, 0), (2, 2)])
            self.shards[name] = range(max(0, own.start - more[0]), min(len(SHARDS[name]), own.stop + more[1]))
        self.choose_config()
        self.start(state, adapt=True)
        self.done = None


@pytest.mark.parametrize("seed", range(24))
def test_any_changes_keep_every_pass_and_all_ranks_together(folder, seed, monkeypatch):
    if seed >= 12:  # as on thousands of lanes, states then have a list of their changes
        monkeypatch.setattr(replaying, "_PART_BYTES", 10**6)
    rng = random.Random(seed)
    caps = {"mid": 0.75, "small": 2, "tiny": 7.5} if seed // len(STOPS) % 2 else {}
    job = Job(folder, rng, STOPS[seed % len(STOPS)], caps)
    for _ in range(14):
        job.train(rng.choice([0, 1, 3, 10, 30]))
        rng.choice([job.reweight, job.reweight, job.reweight, job.skip, job.resume, job.adapt])()
        job.check_progress()
    job.train(60)
    job.check_progress()


@pytest.mark.parametrize("seed", range(6))
def test_an_evaluation_that_is_adapted_gives_every_sample_once(folder, seed):
    rng = random.Random(seed)
    job = Job(folder, rng, "once")
    while job.ranks[0].epoch == 0:
        job.train(1)
        if job.ranks[0].epoch == 0 and rng.random() < 0.15:
            job.adapt()
    assert not any(job.model.unused[name] for name in job.subsets)


@pytest.mark.parametrize("batching", ["mixed", "per_subset"])
def test_shares_follow_the_weights_however_often_they_change(subsets, batching):
    loader = shardmix.Loader(shardmix.Mixer(subsets, 10 if batching == "mixed" else 1, batching=batching, stop="never"))
    counts, weights = [Counter(), Counter()], [{"big": "70%", "one": 1}, {"big": "20%", "one": 1}]
    every, steps = (3, 240) if batching == "mixed" else (30, 2400)
    batches = iter(loader)
    for step in range(steps):
        if step % every == 0:
            loader.reweight(weights[step // every % 2])
        counts[step // every % 2].update(next(batches)["__subset__"])
    for own, big in zip(counts, (0.7, 0.2)):
        shares = {name: count / own.total() for name, count in own.items()}
        assert shares == pytest.approx({"big": big, "one": 0.95 - big, "tiny": 0.05}, abs=0.04)
