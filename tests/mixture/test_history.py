"""`history`, `steps_of` and `shardmix plan --history`, against the batches that were delivered.

To try more random runs, set SHARDMIX_TEST_SEEDS, as in 0:300.
"""

import itertools
import json
import math
import os
import random
import shutil
from collections import Counter

import pytest
from PIL import Image

import shardmix
from shardmix.cli.plan import command
from shardmix.mixture.run_history import recorder
from shardmix.plan import tracing
from shardmix.util.compact import unpack_json
from tests.support.data import ROOT, write_config
from tests.support.rows import write_file, write_rows
from tests.support.tokens import END, document

SEEDS = range(*map(int, os.environ.get("SHARDMIX_TEST_SEEDS", "0:5").split(":")))
SHARDS = {"a": [150, 120, 90, 60], "b": [170, 130, 50], "c": [9, 4, 6]}
BATCHINGS = [
    {"batch_size": 24},
    {"batch_size": 16, "batching": "per_subset"},
    {"batching": "by_length", "length": "tokens", "batch_budget": 300, "buckets": 3, "too_long": "drop"},
    {"batch_size": 8, "pack": {"length": 24, "field": "input_ids", "end_token": END}},
    {"batch_size": 12, "repeats": 3},
]

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


def row(key, number):
    return document(key, number) | {"cls": number % 2, "parts": 1 + number % 3}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The shards of each subset."""
    folder = tmp_path_factory.mktemp("history")
    for name, counts in SHARDS.items():
        write_rows(folder / name, name, counts, "jsonl", row)
    return {name: sorted(map(str, (folder / name).iterdir())) for name in SHARDS}


def keys_in(batch):
    """The subset of the config and the key of each sample, or of each piece of a packed row."""
    keys = batch["__key__"]
    return [(key[0], key) for key in (itertools.chain(*keys) if isinstance(keys[0], list) else keys)]


class Job:
    """A training loop on some ranks, which notes what each step had."""

    def __init__(self, folder, files, world=2, **settings):
        self.folder, self.history = folder, folder / "run/history.jsonl"
        self.subsets = {name: {"shards": shards, "key": "id"} for name, shards in files.items()}
        self.settings = {"batch_size": 8, "stop": "total", "decode": False} | settings
        self.world, self.seen = world, []

    def start(self, state=None, adapt=False):
        self.ranks = []
        for rank in range(self.world):
            mix = shardmix.Mixer(self.subsets, rank=rank, world_size=self.world, **self.settings)
            self.ranks.append(shardmix.Loader(mix, history=self.history))
            if state:
                self.ranks[-1].load_state_dict(json.loads(state), adapt=adapt)
        return self

    def train(self, steps):
        epochs = (zip(*self.ranks, strict=True) for _ in itertools.count())
        for batches in itertools.islice(itertools.chain.from_iterable(epochs), steps):
            self.seen.append([key for batch in batches for key in keys_in(batch)])
        return self

    def call(self, method, argument):
        for loader in self.ranks:
            getattr(loader, method)(argument)
        if method == "skip":
            self.seen += [[]] * argument

    def state(self):
        [state] = {json.dumps(loader.state_dict()) for loader in self.ranks}
        return state

    def go_on_after(self):
        self.settings["after"] = str(self.folder / f"{len(self.seen)}.used")
        self.ranks[0].save_used(self.settings["after"])

    def steps_of(self, key):
        return [step for step, keys in enumerate(self.seen) if (key[0], key) in keys]

    def plan(self, capsys, **options):
        config = write_config(self.folder / "mix.json", subsets=self.subsets, **self.settings)
        capsys.readouterr()
        command(config, history=str(self.history), as_json=True, **options)
        return json.loads(capsys.readouterr().out)

    def check(self, keys):
        for key in keys:
            assert self.ranks[-1].steps_of(key[0], key) == self.steps_of(key), key


def some_keys(name, stop, step):
    return [f"{name}_{number:05}" for number in range(0, stop, step)]


class RandomJob(Job):
    def __init__(self, folder, files, rng, batching):
        stop = rng.choice(["total", "never", {"steps": 9}, "up_down", "all_exhausted", "once"])
        if stop == "once" and "repeats" in batching:
            stop = "down"
        settings = batching | {"stop": stop, "seed": rng.randrange(99), "shuffle": rng.random() < 0.9}
        super().__init__(folder, files, rng.choice([1, 2]), shuffle_window=rng.choice([40, 400]), **settings)
        self.rng, self.files, self.checkpoints = rng, files, []
        self.has_items = "pack" in batching or "length" in batching
        for name, subset in self.subsets.items():
            subset["weight"] = 1 if name == "c" else 20
            if not self.has_items and name != "c":
                subset |= rng.choice([{}, {}, {"expand": "parts"}, {"split_by": "cls"}, {"where": {"cls": 1}}])
        self.subsets["a"] |= {"shards": files["a"][:3], "access": rng.choice(["seek", "seek", "seek", "sequential"])}
        if stop != "once" and rng.random() < 0.4:
            self.subsets["c"]["max_passes"] = 2.5
        self.settings["drop_last"] = rng.random() < 0.2 and "batching" not in batching

    def reweight(self):
        if self.settings["stop"] not in ("once", "down"):
            self.call("reweight", {"a": self.rng.choice([0, 10, 30]), "b": self.rng.choice([10, 30])})

    def skip(self):
        self.call("skip", self.rng.choice([1, 14]))

    def set_epoch(self):
        self.call("set_epoch", self.rng.choice([0, self.ranks[0].epoch, self.ranks[0].epoch + 2]))

    def checkpoint(self):
        self.checkpoints.append(json.dumps([self.state(), self.world, self.subsets, self.settings, self.seen]))

    def come_back(self):
        """Any checkpoint may be loaded, also one of steps that another resume has taken back."""
        state, self.world, self.subsets, self.settings, seen = json.loads(self.rng.choice(self.checkpoints))
        self.seen = [list(map(tuple, keys)) for keys in seen]
        with self.history.open("ab") as file:
            file.write(self.history.read_bytes().splitlines()[-1][: self.rng.randrange(1, 90)])
        if "length" not in self.settings:  # whose ranks share their draws
            self.world = self.rng.choice([1, 2, 3])
        self.start(state)

    def adapt(self):
        state = self.state()
        self.world = self.rng.choice([1, 2, 3])
        if "length" not in self.settings and "split_by" not in self.subsets["a"]:
            if "after" not in self.settings:
                self.subsets["a"]["shards"] = self.files["a"]
            if "batching" not in self.settings:
                self.settings["batch_size"] += 1
        self.start(state, adapt=True)

    def after(self):
        self.go_on_after()
        self.world = self.rng.choice([1, 2])
        self.settings["seed"] += 1
        self.subsets["b"]["where"] = {"id": {"not_in": some_keys("b", 300, self.rng.choice([3, 7]))}}
        if "pack" in self.settings:
            self.settings["pack"] = self.settings["pack"] | {"length": self.rng.choice([16, 32])}
        else:
            self.subsets["a"]["shards"] = self.files["a"][1:3]
        self.start()


@pytest.mark.parametrize("seed", SEEDS)
def test_any_run_is_traced_as_it_was_delivered(seed, files, tmp_path, capsys):
    rng = random.Random(seed)
    job = RandomJob(tmp_path, files, rng, BATCHINGS[seed % len(BATCHINGS)])
    job.start().train(2).checkpoint()
    events = [job.reweight] * 3 + [job.skip, job.set_epoch, job.checkpoint, job.come_back, job.adapt, job.after]
    for event in rng.sample(events, len(events)):
        event()
        job.train(rng.choice([1, 3, 11]))
    job.state()

    keys = [f"a_{rng.randrange(150, 360):05}" for _ in range(4)] + [f"b_{rng.randrange(350):05}" for _ in range(3)]
    job.check([*keys, "b_00000", "c_00003"])
    found = job.plan(capsys, key=keys[0])
    assert (found["steps"], found["steps_so_far"]) == ({"a": job.steps_of(keys[0])}, len(job.seen))
    for step in rng.sample(range(len(job.seen)), 3):
        samples = job.plan(capsys, step=step)["samples"]
        # The keys of a shard that was removed are not known, but its samples' places are.
        keys = [sample["key"] or f"a_{sample['index']:05}" for sample in samples]
        assert keys == [key for _, key in job.seen[step]]


def test_values_that_shared_their_reads_are_traced_after_another_selection(files, tmp_path, capsys):
    job = Job(tmp_path, {"b": files["b"]}, world=1, batching="per_subset", drop_last=True)
    job.subsets["b"]["split_by"] = "cls"
    job.start().train(20).go_on_after()
    assert job.ranks[0].progress().keys() == {"b"}
    job.start().train(30).go_on_after()
    job.subsets["b"] = {"shards": files["b"], "key": "id", "where": {"cls": 0}}
    job.start().train(5).check(some_keys("b", 350, 45))
    samples = job.plan(capsys, step=25)["samples"]
    assert [(sample["subset"], sample["key"]) for sample in samples] == [
        (f"b/{int(key[2:]) % 2}", key) for _, key in job.seen[25]
    ]


def test_scales_and_a_schedule_are_in_the_history(files, tmp_path):
    scales = {"base": 32, "min": 16, "max": 48, "updates": [{"epoch": 1, "min": 24}]}
    schedule = [{"step": 4, "ramp": 6, "weights": {"a": 5}}]
    job = Job(tmp_path, files, world=1, stop={"steps": 5}, scales=scales, schedule=schedule).start().train(10)
    job.ranks[0].dataset.update_scales(max_size=32)
    job.start(job.train(7).state()).check(some_keys("c", 19, 6))


def test_without_a_history_a_loader_answers_for_its_own_steps(files, tmp_path):
    job = Job(tmp_path, files)
    job.history = None
    job.start().train(30).call("reweight", {"a": 3})
    job.train(30).call("skip", 5)
    job.train(5).check(["a_00007", "c_00001"])
    assert "mark" not in job.state()
    job.start(job.state()).train(10)
    with pytest.raises(shardmix.StateError, match=r"steps 0 to 69 cannot be traced.*history=FILE.*since=70"):
        job.check(["c_00001"])
    later = [step for step in job.steps_of("c_00001") if step >= 70]
    assert later and job.ranks[0].steps_of("c", "c_00001", since=70) == later


@pytest.mark.parametrize("stop", ["total", "all_exhausted"])
def test_a_new_epoch_begins_no_span(stop, files, tmp_path):
    job = Job(tmp_path, {"c": files["c"]}, world=1, stop=stop).start()
    for epoch in range(4):
        job.call("set_epoch", epoch)
        job.train(3)
    assert job.history.read_text().count('"kind":"span"') == 1
    job.start(job.state()).check(["c_00004"])


def test_many_changes_in_one_pass_are_not_each_planned(files, tmp_path, monkeypatch):
    job = Job(tmp_path, {"a": files["a"], "c": files["c"]}, world=1, batch_size=4).start()
    for change in range(24):
        job.train(1).call("reweight", {"a": 2 + change % 2})
    job.start(job.train(1).state())
    plans, plan = Counter(), tracing.Plan
    monkeypatch.setattr(tracing, "Plan", lambda *arguments: plans.update([key]) or plan(*arguments))
    for key in [min(keys)[1] for keys in job.seen[::6] if min(keys)[0] == "a"] + ["a_00001"]:
        job.check([key])
    assert plans and max(plans.values()) <= 5


def test_update_indices_and_a_removed_subset_are_in_the_history(files, tmp_path, capsys):
    job = Job(tmp_path, files, world=1, batch_size=64, stop={"steps": 3}).start().train(3)
    job.ranks[0].dataset.update_indices("a", some_keys("a", 420, 9))
    job.train(3).ranks[0].dataset.update_indices("a", None)
    state = job.train(3).state()
    del job.subsets["b"]
    job.start(state, adapt=True).train(2).check(some_keys("a", 420, 45))
    samples = job.plan(capsys, step=4)["samples"]
    assert [sample["key"] for sample in samples] == [None if name == "b" else key for name, key in job.seen[4]]


@pytest.mark.parametrize("change", ["a shard is removed", "the lengths differ"])
def test_rows_that_cannot_be_packed_again_are_refused_and_the_earlier_config_tells(change, files, tmp_path, capsys):
    job = Job(tmp_path, files, world=1, **BATCHINGS[3]).start().train(40)
    earlier = json.dumps([job.subsets, job.settings])
    job.go_on_after()
    if change == "a shard is removed":
        job.subsets["a"]["shards"] = files["a"][1:]
    else:
        job.settings["pack"] = job.settings["pack"] | {"end_token": None}
    job.start().train(50).state()
    key = next(key for _, key in job.seen[5] + job.seen[6] + job.seen[7] if "a_00150" <= key < "b")
    with pytest.raises(shardmix.StateError, match=r"steps 0 to 39 cannot be traced: subset 'a'.*since=40"):
        job.check([key])
    assert job.ranks[0].steps_of("a", key, since=40) == [step for step in job.steps_of(key) if step >= 40]
    with pytest.raises(shardmix.StateError, match="config of that time"):
        job.plan(capsys, key=key)
    with pytest.raises(shardmix.StateError):
        command(str(tmp_path / "mix.json"), history=str(job.history), key=key)
    assert capsys.readouterr().out.endswith(", and perhaps some of 0 to 39\n")

    job.subsets, job.settings = json.loads(earlier)
    if change == "a shard is removed":
        assert job.plan(capsys, key=key)["steps"] == {"a": job.steps_of(key)}
        return
    with pytest.raises(shardmix.StateError, match="steps 40 to 89 cannot be traced"):
        job.plan(capsys, key=key)
    assert json.loads(capsys.readouterr().out)["steps"] == {"a": [step for step in job.steps_of(key) if step < 40]}


def test_a_key_in_new_shards_may_have_been_in_those_that_are_gone(files, tmp_path):
    job = Job(tmp_path, files, world=1).start().train(3)
    job.go_on_after()
    job.subsets["c"]["shards"] = [*files["c"][1:], write_file(tmp_path / "new.jsonl", [row("c_00001", 1)])]
    job.start().train(3).check(["c_00010"])
    with pytest.raises(shardmix.StateError, match="steps 0 to 2 cannot be traced: subset 'c' had shards that are gone"):
        job.check(["c_00001"])


def test_the_command_shows_the_run_and_the_steps_to_come(files, tmp_path, capsys):
    job = Job(tmp_path, files).start().train(20)
    job.call("reweight", {"a": 0})
    job.call("skip", 4)
    job.train(20).state()
    before, _, changed, latest = job.plan(capsys, plot=str(tmp_path / "run.png"))["series"]
    assert (changed["first_step"], changed["follows_skip"], latest["follows_skip"]) == (24, True, False)
    counts = Counter(name for keys in job.seen[:10] for name, _ in keys)
    assert before["shares"] == {name: pytest.approx(counts[name] / 160) for name in "abc"}
    assert latest["first_step"] + latest["steps"] == 44 and latest["shares"]["a"] == 0
    assert latest["passes"] == {name: given["passes"] for name, given in job.ranks[0].progress().items()}
    assert len(Image.open(tmp_path / "run.png").convert("RGB").getcolors(2**24)) > 10

    coming = job.plan(capsys, step=70)
    assert [sample["key"] for sample in coming["samples"]] == [key for _, key in job.train(27).seen[70]]
    assert (coming["steps_so_far"], job.plan(capsys, step=21)["samples"]) == (44, [])

    config = str(tmp_path / "mix.json")
    for options, text in [
        ({}, "71 steps so far"),
        ({"step": 21}, "Step 21 was skipped"),
        ({"step": 3}, job.seen[3][0][1]),
        ({"key": "c_00002"}, f"c: {' '.join(map(str, job.steps_of('c_00002')))}"),
    ]:
        command(config, history=str(job.history), **options)
        assert text in capsys.readouterr().out


def test_a_fresh_start_takes_all_steps_back_and_a_load_alone_takes_none(files, tmp_path, capsys):
    job = Job(tmp_path, files).start().train(3)
    early = job.state()
    late = job.train(6).state()
    written = job.history.read_bytes()
    job.start(early).state()
    assert job.history.read_bytes() == written
    job.settings["seed"] = 1
    job.start().train(2).state()
    assert job.history.read_bytes().startswith(written) and job.plan(capsys)["steps_so_far"] == 2
    (tmp_path / "state.json").write_text(late)
    found = job.plan(capsys, step=8, state=str(tmp_path / "state.json"))
    assert [sample["key"] for sample in found["samples"]] == [key for _, key in job.seen[8]]


def test_a_loader_that_only_turns_a_state_into_used_samples_keeps_the_past(files, tmp_path):
    job = Job(tmp_path, {"c": files["c"]}, world=1).start().train(4)
    history, job.history = job.history, None
    job.start(job.state()).go_on_after()
    job.history = history
    job.start().train(2).check(some_keys("c", 19, 9))


def test_checkpoints_at_neighbouring_steps_are_noted_but_not_one_at_every_step(files, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(recorder, "_SECONDS_BETWEEN_NOTES", math.inf)
    job = Job(tmp_path, {"c": files["c"]}, world=1, stop="never").start()
    batches = iter(job.ranks[0])  # it never ends, as in a job that is killed
    for step in range(1, 16):
        next(batches)
        assert job.state() == job.state()
        if step == 2:
            assert job.plan(capsys)["steps_so_far"] == 2
    assert job.history.read_text().count('"kind":"reached"') == 10


def test_branches_that_differ_only_in_their_passes_are_told_apart(files, tmp_path):
    job = Job(tmp_path, {"a": files["a"], "b": files["b"]}, world=1, lanes=4).start().train(5)
    fork, ends = job.state(), []
    for detour in ([], [1]):
        job.seen, state = job.seen[:5], fork
        for lanes in [*detour, 3]:
            job.settings["lanes"] = lanes
            state = job.start(state, adapt=True).state()
        ends.append((job.train(30).state(), job.seen))
    assert ends[0][1] != ends[1][1]
    state, job.seen = ends[0]
    moved = {key for steps in zip(ends[0][1], ends[1][1]) for _, key in set(steps[0]) - set(steps[1])}
    job.start(state).check(sorted(moved)[:3])


def test_mistakes_are_refused(files, tmp_path, capsys):
    job = Job(tmp_path, files, world=1).start().train(2)
    job.call("skip", 1)
    job.start(job.train(2).state())
    [loader] = job.ranks
    with pytest.raises(shardmix.ConfigError, match="no subset 'd'"):
        loader.steps_of("d", "a_00001")
    with pytest.raises(shardmix.ConfigError, match="subset 'a' has no sample with the key 'b_00001'"):
        loader.steps_of("a", "b_00001")
    with pytest.raises(shardmix.ConfigError, match="--world-size cannot go with --history"):
        job.plan(capsys, world_size=2)
    with pytest.raises(shardmix.ConfigError, match="--key needs --history"):
        command("mix.json", key="a_00001")
    with pytest.raises(shardmix.ConfigError, match="must be a local or a mounted file"):
        shardmix.Loader(loader.dataset, history="s3://bucket/history.jsonl")

    whole = job.history.read_bytes()
    job.history.write_bytes(whole.replace(b'"world":1', b'"world":2', 1))
    with pytest.raises(shardmix.StateError, match=r"steps 0 to 1 cannot be traced: history .* lacks them"):
        loader.steps_of("a", "a_00001")
    job.history.write_bytes(whole + b'{"format":"shardmix-history","version":2,"more":1}\n')
    with pytest.raises(shardmix.StateError, match="format version 2, which needs a newer shardmix"):
        loader.steps_of("a", "a_00001")
    job.history.write_bytes(b'{"text": "my data"}\n')
    with pytest.raises(shardmix.StateError, match="this file is no history"):
        job.train(1)
    assert job.history.read_bytes() == b'{"text": "my data"}\n'


def test_it_holds_no_secrets(files, tmp_path, server):
    shutil.copy(files["a"][0], tmp_path / "a.jsonl")
    subset = {"shards": f"{server.url}/a.jsonl?token=hush", "storage_options": {"headers": {"X-Key": "hush"}}}
    loader = shardmix.Loader(shardmix.Mixer({"a": subset}), history=tmp_path / "history.jsonl")
    next(iter(loader))
    lines = list(map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines()))
    shards = json.dumps(unpack_json(lines[0]["shards"]))
    assert "a.jsonl" in shards and "hush" not in shards + json.dumps(lines)


def test_a_history_of_version_1_is_read(tmp_path, capsys):
    folder = ROOT / "tests/formats"
    subset = {"shards": str(folder / "rows-v1/more-001.jsonl")}
    config = write_config(tmp_path / "mix.json", subsets={"more": subset}, pack={"length": 999, "by": "n"})
    for key, steps in json.loads((folder / "history-v1.steps.json").read_text()).items():
        command(config, history=str(folder / "history-v1.jsonl"), key=key, as_json=True)
        assert json.loads(capsys.readouterr().out)["steps"] == {"more": steps}
