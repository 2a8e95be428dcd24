"""Random combinations of features, checked against a model that knows only the stored records.

The model has no order of its own. It says which samples may come, with which values, how often, and in which company.
It uses the public API alone. To try more combinations, set SHARDMIX_TEST_SEEDS, as in 0:500.
"""

import itertools
import json
import math
import os
import random
import re
from collections import Counter
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import shardmix
from tests.support.data import index, tar_bytes
from tests.support.rows import PACKERS

SEEDS = range(*map(int, os.environ.get("SHARDMIX_TEST_SEEDS", "0:24").split(":")))
BUDGET = 48  # of a packed row, and of a batch by length
LONGEST = 12  # of a sample
STEPS = 12  # under stop: {steps: N}
BATCHINGS = {
    "mixed": {"batch_size": 6},
    "per_subset": {"batch_size": 6, "batching": "per_subset"},
    "by_length": {"batching": "by_length", "length": "n", "batch_budget": BUDGET, "buckets": 3},
    "packed": {"batch_size": 2, "pack": {"length": BUDGET, "by": "n"}},
}

pytestmark = pytest.mark.filterwarnings("ignore::shardmix.ShardmixWarning")


@dataclass(frozen=True)
class Record:
    key: str
    length: int
    is_damaged: bool
    has_partner: bool

    @property
    def text(self):
        return f"text of {self.key}"


def write_shard(path, records):
    """A damaged record has a text that is not UTF-8 or, as a line, is no JSON."""
    texts = [b"\xff" if record.is_damaged else record.text.encode() for record in records]
    if path.suffix in (".parquet", ".arrow", ".feather"):
        columns = {"id": [record.key for record in records], "n": [record.length for record in records], "txt": texts}
        table = pa.table(columns)
        if path.suffix == ".parquet":
            return pq.write_table(table, path, row_group_size=16)
        if path.suffix == ".feather":
            return feather.write_feather(table, path, chunksize=16)
        with pa.ipc.new_stream(path, table.schema) as writer:
            return writer.write_table(table, max_chunksize=16)
    if ".tar" in path.name:
        members = [
            member
            for record, text in zip(records, texts)
            for member in (
                (f"{record.key}.cls", b"%d" % record.length),
                (f"{record.key}.json", json.dumps({"id": record.key}).encode()),
                (f"{record.key}.txt", text),
            )
        ]
        data = tar_bytes(members)
    else:
        rows = [json.dumps({"id": record.key, "n": record.length, "txt": record.text}) for record in records]
        data = "".join(f"{row[:-1] if record.is_damaged else row}\n" for row, record in zip(rows, records)).encode()
    path.write_bytes(PACKERS.get(path.suffix[1:], bytes)(data))


def length_in(sample):
    return int(sample["n"])


def random_subset(rng, name, folder, url, has_damage):
    """Write a subset, and return its settings and the records that it selects."""
    ending = rng.choice(["tar", "tar", "tar.gz", "parquet", "parquet", "jsonl", "jsonl.zst", "arrow", "feather"])
    is_tar, missing = ending.startswith("tar"), rng.choice([None, None, "error", "drop", "keep"])
    can_be_damaged = has_damage and not (missing and "jsonl" in ending)  # a broken line has no key to be joined by
    numbers, shards = itertools.count(), []
    for _ in range(rng.randint(1, 4)):
        shard = []
        for number in itertools.islice(numbers, rng.choice([9, 40, 130])):
            lacks_partner = missing in ("drop", "keep") and number % 7 == 3
            is_damaged = can_be_damaged and number % 31 == 5
            length = LONGEST if is_damaged else rng.randint(1, LONGEST)  # so that any substitute fits its place
            shard.append(Record(f"{name}{number:04}", length, is_damaged, not lacks_partner))
        shards.append(shard)
    (folder / name).mkdir()
    for number, shard in enumerate(shards):
        write_shard(folder / name / f"{number}.{ending}", shard)
    if not can_be_damaged and rng.random() < 0.5:
        index(folder / name)

    root, length = rng.choice([folder, url]), "cls" if is_tar else "n"
    settings = {"shards": f"{root}/{name}/{{0..{len(shards) - 1}}}.{ending}", "weight": rng.randint(1, 3), "where": {}}
    settings["fields"] = {"txt": "txt", "n": length}
    if not is_tar:
        settings["key"] = "id"
    elif len(shards) > 2:
        settings["key"] = "json.id"
    if ending in ("tar", "jsonl"):
        settings["access"] = rng.choice(["seek", "sequential"])
    selected = list(itertools.chain(*shards))
    if missing:
        partners = [{"id": record.key, "of": record.key} for record in selected if record.has_partner]
        pq.write_table(pa.Table.from_pylist(partners[:: rng.choice([1, -1])]), folder / f"{name}-partners.parquet")
        settings["join"] = {"meta": {"shards": f"{root}/{name}-partners.parquet", "key": "id", "missing": missing}}
        settings["fields"]["partner"] = "meta.of?"
        selected = [record for record in selected if record.has_partner or missing == "keep"]
    if len(shards) % 2:  # the function gives the lengths too, as it has the name of their field
        settings["values"], length = {"n": length_in}, "n"
    if rng.random() < 0.4:
        settings["where"][length] = {"min": 3}
        selected = [record for record in selected if record.length >= 3]
    if rng.random() < 0.3:
        blocked = [record.key for record in shards[0][:3]]
        settings["where"]["__key__"] = {"not_in": [*blocked, "gone"]}
        selected = [record for record in selected if record.key not in blocked]
    return settings, selected


class Job:
    """A random mix, and the model of its data."""

    def __init__(self, rng, folder, url):
        self.batching, self.has_damage = rng.choice(list(BATCHINGS)), rng.random() < 0.3
        self.stop = rng.choice(["once", "down", "up_down", "all_exhausted", "total", {"steps": STEPS}])
        self.subsets, self.records, self.history = {}, {}, folder / "history.jsonl"
        for name in "abc"[: rng.randint(1, 3)]:
            self.subsets[name], selected = random_subset(rng, name, folder, url, self.has_damage)
            self.records[name] = {record.key: record for record in selected if not record.is_damaged}
        self.settings = BATCHINGS[self.batching] | {"stop": self.stop, "seed": rng.randrange(100), "decode": ["txt"]}
        self.settings |= {"shuffle": rng.random() < 0.85, "shuffle_window": rng.choice([16, 200])}
        self.settings["on_error"] = "substitute" if self.has_damage else "raise"

    def hold_out(self, rng):
        """Give the larger subsets a hold-out. The model knows only that the sides make up the records."""
        for name, subset in self.subsets.items():
            if len(self.records[name]) >= 30:
                subset["holdout"] = {"fraction": 0.3, "by": rng.choice([None, "__key__"])}
        if not any("holdout" in subset for subset in self.subsets.values()):
            return
        mix = shardmix.Mixer(self.subsets, collate=list, **self.settings | {"stop": "total"})
        for name, key in [entry for batch in mix.holdout() for entry in self.keys_in(batch)]:
            del self.records[name][key]  # so none may come twice, nor in training

    def expand(self):
        """Give the samples of the smaller subsets as many entries as they are long. Each is a record of its own."""
        for name, subset in self.subsets.items():
            if len(self.records[name]) < 100:
                subset["expand"] = "n" if "values" in subset else subset["fields"]["n"]
                records = self.records[name].values()
                self.records[name] = {(each.key, entry): each for each in records for entry in range(each.length)}

    def cap(self, rng):
        """Cap all subsets but the first, which is left to fill the epoch."""
        for subset in list(self.subsets.values())[1:]:
            subset["max_passes"] = rng.choice([0.5, 1])

    def stop_at_amount(self):
        """Stop after some samples, or some rows' tokens, in place of an epoch whose passes go on."""
        if self.stop in ("total", {"steps": STEPS}) and self.batching != "by_length":
            self.stop = {"tokens": 45 * BUDGET} if self.batching == "packed" else {"samples": 155}
            self.settings["stop"] = self.stop

    def check_amount(self, loader, world):
        """A run that stops at an amount has ended, and its last step has reached that."""
        if isinstance(self.stop, str) or "steps" in self.stop:
            return
        [(unit, amount)] = self.stop.items()
        step = world * self.settings["batch_size"] * (BUDGET if unit == "tokens" else 1)
        assert amount <= sum(given[unit] for given in loader.progress().values()) < amount + step
        assert list(loader) == []

    def check_progress(self, loader, batches):
        """The loader knows what all ranks have had since the start, and no subset is beyond its cap."""
        counts = Counter(subset for batch in batches for subset, _ in batch)
        for name, given in loader.progress().items():
            assert given["passes"] <= self.subsets[name].get("max_passes", math.inf)
            if self.batching in ("mixed", "per_subset") and not self.has_damage:
                assert (given["samples"], given["passes"]) == (counts[name], counts[name] / len(self.records[name]))

    def id_of(self, sample):
        """Return what the model has a sample under: its key, with its entry if its subset expands."""
        if "expand" in self.subsets[sample["__subset__"]]:
            return sample["__key__"], sample["__entry__"]
        return sample["__key__"]

    def go_on_after(self, loader, path, rng):
        """Become a job with other batches, another seed and reversed shards, which gives the unused samples once."""
        loader.save_used(path)
        self.settings = {key: value for key, value in self.settings.items() if key not in BATCHINGS[self.batching]}
        self.batching, self.stop = rng.choice(list(BATCHINGS)), "once"
        self.settings |= BATCHINGS[self.batching] | {"stop": "once", "seed": rng.randrange(100), "after": path}
        for subset in self.subsets.values():
            subset["shards"] = re.sub(r"\{(\d)\.\.(\d)\}", r"{\2..\1}", subset["shards"])
            if "max_passes" in subset:
                subset["max_passes"] = 1

    def check_passes_end(self, earlier, later):
        """The `later` batches finish the pass that each subset was in, and start no other."""
        self.check_passes(earlier + later)
        before, in_all = (Counter(itertools.chain(*batches)) for batches in (earlier, earlier + later))
        for name, records in self.records.items():
            begun = max(1, *(before[name, key] for key in records))
            allowed = [{begun}, {begun + 1}] if self.has_damage else [{begun}]  # a damaged sample may begin a pass
            assert {in_all[name, key] for key in records} in allowed

    def loaders(self, world, state=None, adapt=False):
        found = []
        for rank in range(world):
            mix = shardmix.Mixer(self.subsets, rank=rank, world_size=world, collate=list, **self.settings)
            found.append(shardmix.Loader(mix, history=self.history))
            if state:
                found[-1].load_state_dict(json.loads(json.dumps(state)), adapt=adapt)
        return found

    def keys_in(self, batch):
        """Check a batch against the records. Return its samples' subsets and keys, without padding and substitutes."""
        rows = batch if self.batching == "packed" else [batch]
        for row in rows:
            lengths = [self.checked_record(sample).length for sample in row]
            if self.batching != "mixed":
                assert len({sample["__subset__"] for sample in row}) == 1
            if self.batching == "packed":
                assert sum(lengths) <= BUDGET
            if self.batching == "by_length":
                assert len(row) * max(lengths) <= BUDGET
        real = [
            sample for row in rows for sample in row if not (sample.get("__pad__") or sample.get("__substituted__"))
        ]
        return [(sample["__subset__"], self.id_of(sample)) for sample in real]

    def checked_record(self, sample):
        record = self.records[sample["__subset__"]][self.id_of(sample)]
        assert (sample["txt"], int(sample["n"])) == (record.text, record.length)
        if "join" in self.subsets[sample["__subset__"]]:
            assert sample["partner"] == (record.key if record.has_partner else None)
        return record

    def read(self, loaders, steps=None):
        """Return the global batches of some steps, or of the rest of epoch 0, which all ranks must end together."""
        # Under stop: down, less than a step may have been left of it.
        self.latest_steps = [] if loaders[0].epoch else list(itertools.islice(zip(*loaders, strict=True), steps))
        return [self.keys_in(batch) for step in self.latest_steps for batch in step]

    def check_history(self, loader, steps):
        """A sample is traced to the steps that had it, as padding too, but not as a substitute."""
        had = []
        for step in steps:
            rows = [entry if isinstance(entry, list) else [entry] for entry in itertools.chain(*step)]
            samples = itertools.chain(*rows)
            had.append({(each["__subset__"], each["__key__"]) for each in samples if not each.get("__substituted__")})
        for sample in sorted(had[-1])[:2] if self.latest_steps else ():
            assert loader.steps_of(*sample) == [step for step, samples in enumerate(had) if sample in samples]

    def check_passes(self, batches):
        """No sample comes again before all others of its subset have come, and the stop rule holds."""
        counts = {name: Counter(dict.fromkeys(records, 0)) for name, records in self.records.items()}
        for batch in batches:
            for subset, key in batch:
                counts[subset][key] += 1
            for of_subset in counts.values():
                assert max(of_subset.values()) - min(of_subset.values()) <= 1
        every_count = {count for of_subset in counts.values() for count in of_subset.values()}
        if self.stop in ("once", "down") and "after" not in self.settings:
            assert max(every_count) == 1
        for name, of_subset in counts.items():
            max_passes = self.subsets[name].get("max_passes")
            assert not max_passes or max(of_subset.values()) <= 1
            # Synced ranks take whole steps, which may leave a few batches of a cap unused.
            may_end_early = max_passes and (max_passes < 1 or (self.batching == "by_length" and self.stop != "once"))
            if self.stop in ("once", "all_exhausted") and not may_end_early:
                assert min(of_subset.values()) >= 1


@pytest.mark.parametrize("seed", SEEDS)
def test_any_combination_delivers_what_the_model_allows(seed, tmp_path, server, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")  # the ranks see the same local files, and so the same damage
    rng = random.Random(seed)
    job, world, other_world = Job(rng, tmp_path, server.url), *rng.sample([1, 2], 2)
    if seed % 3 == 1:
        job.hold_out(random.Random(seed))
    if seed % 5 < 2:
        job.expand()
    if seed % 2:
        job.cap(random.Random(seed))
    if seed % 4 < 2:
        job.stop_at_amount()
    try:
        loaders = job.loaders(world)
    except shardmix.ConfigError as error:
        assert job.stop == "down" and "an epoch has no steps" in str(error)
        job.stop = job.settings["stop"] = "total"
        loaders = job.loaders(world)

    length = len(loaders[0])
    whole_epoch = job.read(job.loaders(world))
    assert len(whole_epoch) == length * world and (job.stop != {"steps": STEPS} or length == STEPS)
    job.check_passes(whole_epoch)

    start = job.read(loaders, rng.randrange(length))
    assert start == whole_epoch[: len(start)]
    first_steps = job.latest_steps
    if job.stop not in ("once", "down") and rng.random() < 0.5:
        weights = {name: rng.randint(1, 5) for name in job.subsets}
        for loader in loaders:
            loader.reweight(weights)
    state = loaders[0].state_dict()
    assert all(loader.state_dict() == state for loader in loaders)
    if state["epoch"]:  # the new weights have ended the epoch
        return job.check_passes(start)
    rest = job.read(loaders)
    job.check_passes(start + rest)
    job.check_progress(loaders[-1], start + rest)
    job.check_amount(loaders[-1], world)

    # Another world size rounds the epoch's end to its own steps, and has the same batches up to there.
    resumed = job.read(job.loaders(other_world, state))
    shared = min(len(rest), len(resumed))
    assert resumed[:shared] == rest[:shared] and max(len(rest), len(resumed)) - shared <= (STEPS * (not start) or 1)

    adapted = job.loaders(other_world, state, adapt=True)
    job.check_passes(start + job.read(adapted))
    job.check_amount(adapted[0], other_world)
    job.check_history(adapted[0], first_steps + job.latest_steps)

    # Any change keeps the passes too, also twice in a row.
    was_packed = job.batching == "packed"
    job.go_on_after(job.loaders(world, state)[0], tmp_path / "first.used", rng)
    try:
        changed = job.loaders(other_world)
    except shardmix.ConfigError as error:  # all passes have just ended
        assert "after leaves 0 batches" in str(error)
        return job.check_passes_end(start, [])
    later = job.read(changed, len(changed[0]) // 2)
    if not was_packed or job.batching in ("packed", "by_length"):  # earlier rows are packed again from the lengths
        job.check_history(changed[0], first_steps + job.latest_steps)
    job.go_on_after(changed[0], tmp_path / "second.used", rng)
    job.check_passes_end(start, later + job.read(job.loaders(world)))
