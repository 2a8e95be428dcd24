"""The cases of real size whose plans are recorded. They need only manifests, so no sample is written or read.

A recorded case never changes, nor does its data or the way it is looked at. Add a new case instead.
"""

import gzip
import json
import os
from dataclasses import dataclass, field, replace

import shardmix
from tests.formats import internals
from tests.formats.records import digest
from tests.support.data import members_of, tar_bytes

FARTHEST_STEP = 10**7  # that is looked at, since an epoch may have no end


def uneven(shards, usual):
    """Counts of shards that are within a tenth of the usual one."""
    return [usual - usual // 10 + shard * 7919 % (usual // 5 + 1) for shard in range(shards)]


# The count of each shard, and the bytes of a sample if the manifest tells them.
DATASETS = {
    "web": (uneven(4000, 5000), 100_000),
    "art": (uneven(1500, 2000), 350_000),
    "text": (uneven(700, 9000), 1100),
    "rare": (uneven(60, 1500), 40_000),
    "few": (uneven(9, 1000), 40_000),
    "billions": (uneven(300, 10_000_000), 600),
    "thin": (uneven(3000, 40), 2000),
    "packed": (uneven(500, 2_000_000), 90),
    "unsized": (uneven(1200, 4000), None),
    "plain": (uneven(1100, 3000), None),
    "gzipped": (uneven(1000, 2000), None),
    **{f"exactly-{size}": ([size // 2, size - size // 2], 50_000) for size in (3, 255, 256, 2047, 2048)},
    **{f"part-{number}": (uneven(5 + number, 300 + 170 * number), 20_000) for number in range(40)},
}


def write_manifests(folder):
    """Write a wids manifest for each dataset, and the two first shards whose size stands in for a missing one."""
    for name, (counts, sample_bytes) in DATASETS.items():
        suffix = ".tar.gz" if name in ("packed", "gzipped") else ".tar"
        shards = [{"url": f"{number:05}{suffix}", "nsamples": count} for number, count in enumerate(counts)]
        if sample_bytes:
            shards = [shard | {"filesize": shard["nsamples"] * sample_bytes} for shard in shards]
        (folder / name).mkdir(parents=True)
        (folder / name / "shardindex.json").write_text(json.dumps({"shardlist": shards}))
    start = tar_bytes(members_of("first", range(4)))
    for path, data in {"plain/00000.tar": start, "gzipped/00000.tar.gz": gzip.compress(start)}.items():
        (folder / path).write_bytes(data)
        os.truncate(folder / path, 9_000_000)
    return folder


def seek(dataset, weight=None, **settings):
    return {"shards": dataset, "weight": weight, "access": "seek", **settings}


def sequential(dataset, weight=None, **settings):
    return {"shards": dataset, "weight": weight, "access": "sequential", **settings}


@dataclass(frozen=True)
class Job:
    """A mix on some machines, and the epochs of it that are recorded."""

    subsets: dict
    settings: dict
    world: int = 8
    workers: int = 4
    epochs: tuple = (0,)
    set_weights: dict = field(default_factory=dict)

    def loader(self, folder):
        subsets = {
            name: own | {"shards": folder / own["shards"] / "shardindex.json"} for name, own in self.subsets.items()
        }
        mixer = shardmix.Mixer(subsets, rank=0, world_size=self.world, **self.settings)
        if self.set_weights:
            mixer.set_weights(self.set_weights)
        return shardmix.Loader(mixer, num_workers=self.workers)

    def outcome(self, folder):
        loader, found = self.loader(folder), []
        for epoch in self.epochs:
            loader.set_epoch(epoch)
            found.append(self.rest_of_epoch(loader))
        return found

    def rest_of_epoch(self, loader):
        """Describe what is left of an epoch by three readers, each at the start, the end and all along the way."""
        world, workers = self.world, max(1, self.workers)
        first, middle, last = (internals.numbers_left(loader, rank, world) for rank in (0, world // 3, world - 1))
        batches = []
        for numbers in (first[::workers], middle, last[workers - 1 :: workers]):
            seen = numbers[:FARTHEST_STEP]
            stretches = [seen[:3], seen[:: len(seen) // 12 + 1], seen[-3:]]
            batches += internals.planned(loader, numbers, stretches)
        steps = None if self.settings.get("stop") == "never" else len(first)
        opening = [f"{subset} {sample}" for subset, sample in zip(batches[0]["subsets"], batches[0]["samples"])]
        return {"epoch": loader.epoch, "steps": steps, "first": opening[:3], "hash": digest(batches)}


@dataclass(frozen=True)
class Resume:
    """A job that is saved after some steps of an epoch, and goes on with the `changes` to its fields."""

    job: Job
    epoch: int
    steps: int
    changes: dict = field(default_factory=dict)
    new_weights: bool = False

    def save(self, folder):
        loader = self.job.loader(folder)
        loader.set_epoch(self.epoch)
        state = loader.state_dict()
        state["next"] += self.steps * self.job.world  # all that delivering them would change
        assert state["next"] < state["end"]
        return state

    def outcome(self, folder, state):
        job = replace(self.job, **self.changes)
        loader = job.loader(folder)
        loader.load_state_dict(internals.after_new_weights(loader, state) if self.new_weights else state)
        rest = job.rest_of_epoch(loader)
        loader.set_epoch(loader.epoch + 1)
        return [rest, job.rest_of_epoch(loader)]


USUAL = {
    "web": seek("web", 6),
    "art": seek("art", "25%"),
    "text": seek("text", 2),
    "rare": seek("rare", "1%"),
    "tiny": seek("exactly-3", "0.1%"),
}
STREAMED = {name: own | {"access": "sequential"} for name, own in USUAL.items()}
UNWEIGHTED = {"web": seek("web"), "art": sequential("art"), "text": seek("text"), "tiny": seek("exactly-3")}
LARGE = {"web": seek("web", 5), "art": sequential("art", 1), "text": seek("text", 2)}
OWN_BATCHES = {"web": seek("web"), "art": sequential("art", batch_size=96), "text": seek("text", batch_size=500)}
MIDDLING = {"rare": seek("rare", 3), "few": sequential("few", 1)}
THRESHOLDS = {  # for 64 lanes
    **{f"seek {size}": seek(f"exactly-{size}") for size in (3, 2047, 2048)},
    **{f"sequential {size}": sequential(f"exactly-{size}") for size in (255, 256)},
}
PARTS = {f"part {number}": seek(f"part-{number}", 1 + number * 7 % 11) for number in range(40)}

B64 = {"batch_size": 64}
PER_SUBSET = {"batch_size": 256, "batching": "per_subset"}
CURVE = {"points": [[0.3, 0.9], [0.8, 0.4]], "margin": 0.02, "required_ratio": 0.9}
SCALES = {"base": 224, "min": 140, "max": 330}
SCHEDULE = [
    {"step": 2000, "weights": {"art": "50%"}},
    {"step": 3000, "ramp": 9001, "weights": {"web": 1, "text": 4}},
    {"step": 90_000, "ramp": 5, "weights": {"rare": 0}},
]

PLANS = {
    "defaults": Job(USUAL, B64, epochs=(0, 3)),
    "defaults, one process": Job(USUAL, {}, world=1, workers=0),
    "8,192 lanes": Job(USUAL, B64 | {"seed": 7}, world=1024, workers=8),
    "lanes that the machines do not divide": Job(USUAL, B64 | {"lanes": 1000, "shuffle_window": 50_000}, world=24),
    "sequential, 8,192 lanes": Job(STREAMED, B64 | {"stop": "total"}, world=1024, workers=8, epochs=(2,)),
    "sequential, strands of shards": Job({"web": sequential("web")}, PER_SUBSET, world=40),
    "sequential, strands of windows": Job({"thin": sequential("thin")}, B64 | {"shuffle_window": 700}),
    "sequential, all strands": Job({"thin": sequential("thin")}, PER_SUBSET | {"shuffle_window": 700}, world=1),
    "in stored order": Job(USUAL, B64 | {"shuffle": False}),
    "even": Job(USUAL, B64 | {"draws": "even"}, world=64),
    # Stop rules
    "down": Job(LARGE, B64 | {"stop": "down"}, world=1, epochs=(2,)),
    "up_down, 40 subsets": Job(PARTS, {"batch_size": 16}, world=1, epochs=(1,)),
    "up_down, induced sizes": Job(
        {"billions": seek("billions", 1), "web": seek("web", 2)},
        {"batch_size": 8, "stop": {"up_down": {"min_induced_ratio": 1}}},
        world=1,
    ),
    "up_down, own curve": Job(PARTS, PER_SUBSET | {"stop": {"up_down": CURVE}}, world=1),
    "all_exhausted": Job(USUAL, B64 | {"stop": "all_exhausted"}, world=256),
    "total, drop_last": Job(USUAL, B64 | {"stop": "total", "drop_last": True}, world=1, epochs=(0, 40)),
    "once, one table": Job({"art": seek("art"), "rare": seek("rare")}, B64 | {"stop": "once"}, 1, 0),
    "once, two cycles": Job({"some": seek("unsized"), "few": seek("few")}, B64 | {"stop": "once"}, 1, 0),
    "once in stored order": Job(UNWEIGHTED, B64 | {"stop": "once", "shuffle": False}, world=48),
    # Batches of one subset
    "per subset": Job(OWN_BATCHES, PER_SUBSET),
    "per subset, even, drop_last": Job(OWN_BATCHES, PER_SUBSET | {"draws": "even", "drop_last": True}, epochs=(1,)),
    "per subset, down": Job(LARGE, PER_SUBSET | {"stop": "down"}, world=1, epochs=(1,)),
    "per subset, up_down": Job(USUAL, PER_SUBSET | {"stop": "up_down"}, world=100, epochs=(1,)),
    "per subset, once, synced": Job(OWN_BATCHES, PER_SUBSET | {"stop": "once", "sync_ranks": True}, world=16),
    "per subset, synced in groups": Job(
        OWN_BATCHES, PER_SUBSET | {"sync_ranks": True, "group_size": 32, "lanes": 100}, epochs=(1,)
    ),
    "per subset, long blocks": Job({"billions": seek("billions")}, PER_SUBSET),
    # Weights
    "temperature": Job(UNWEIGHTED | {"tiny": seek("exactly-255")}, B64 | {"temperature": 2.5}),
    "a tiny share": Job(LARGE | {"few": seek("few", "0.004%")}, B64),
    # In the next two, rounding to eight or to ten digits instead of nine would move one pick of the table.
    "a share that is rounded": Job({"art": seek("art", "30.00020846%"), "web": seek("web")}, B64),
    "a set weight that is rounded": Job(
        {"art": seek("art"), "web": seek("web")}, B64, set_weights={"art": 1.040820561}
    ),
    "schedule, fresh passes": Job(
        MIDDLING, B64 | {"schedule": [{"step": 20, "ramp": 70, "weights": {"few": 2}}]}, epochs=(1,)
    ),
    "schedule, a long stair": Job(
        MIDDLING, B64 | {"schedule": [{"step": 900, "weights": {"few": 2}}], "stop": {"steps": 1000}}
    ),
    "schedule, a tiny share": Job(
        LARGE | {"few": seek("few", "0.02%")}, B64 | {"schedule": SCHEDULE[:1], "stop": "total"}
    ),
    "schedule, synced, repeats": Job(
        USUAL, PER_SUBSET | {"schedule": SCHEDULE[:2], "sync_ranks": True, "repeats": 2}, world=64
    ),
    # Repeats and scales
    "repeats": Job(USUAL, B64 | {"repeats": 3}, world=64),
    "scales, even, many sizes": Job(
        MIDDLING, B64 | {"scales": {"base": 96, "min": [10, 100], "max": [250, 900], "count": 100}, "draws": "even"}
    ),
    "scales, sides that just round up or down": Job(
        {"few": seek("few")}, {"batch_size": 8, "scales": {"base": 64, "min": [106, 399], "max": [107, 400]}}
    ),
    "scales, 2,048 ranks": Job(LARGE, {"batch_size": 128, "scales": SCALES}, world=2048, workers=0),
    # Sizes on both sides of each threshold
    "small subsets beside a large one": Job(THRESHOLDS | {"web": seek("web", 8)}, B64 | {"stop": "total"}, world=16),
    "subsets that are just sliced": Job(THRESHOLDS, B64 | {"stop": {"steps": 100}}, world=16),
    "small subsets alone": Job(
        {"a": seek("exactly-255"), "b": seek("exactly-2047")}, B64 | {"stop": "never"}, world=16, epochs=(0, 2)
    ),
    "the smallest table": Job({"a": seek("exactly-256"), "b": seek("exactly-2048")}, {"batch_size": 4}, 1, 2),
    "a table by size": Job(MIDDLING, B64),
    "a table of few rows": Job(MIDDLING, {"batch_size": 8192, "stop": "total"}, world=1, workers=0, epochs=(20,)),
    "blocks by slice": Job({"text": seek("text")}, B64, world=16),
    "blocks by window": Job({"billions": seek("billions", 99), "text": seek("text", 1)}, B64, 2),
    "the largest window": Job({"billions": seek("billions")}, B64 | {"shuffle_window": 2**40}, 1, 0),
    "the largest group": Job({"billions": seek("billions")}, B64 | {"shuffle_window": 100}),
    # The size of a sample, which decides the default window
    "no sizes": Job({"unsized": seek("unsized")}, PER_SUBSET),
    "the size of a plain shard": Job({"plain": seek("plain")}, PER_SUBSET, world=1),
    "the size of a compressed shard": Job({"gzipped": sequential("gzipped")}, PER_SUBSET, world=1),
    "samples under a tar block": Job({"packed": sequential("packed")}, PER_SUBSET | {"stop": "never"}, 1, 0),
}

REWEIGHTED = {"subsets": LARGE | {"few": seek("few", "3%")}}
SCHEDULED = B64 | {"schedule": SCHEDULE, "stop": {"steps": 50_000}}
RESCALED = B64 | {"scales": SCALES | {"updates": [{"epoch": 2, "max": [384, 448]}]}, "stop": "total"}

RESUMES = {
    "8,192 lanes, on fewer machines": Resume(PLANS["8,192 lanes"], 1, 11, {"world": 96, "workers": 3}),
    "sequential, on more machines": Resume(Job(STREAMED, B64), 2, 1777, {"world": 64}),
    "down, drop_last": Resume(Job(LARGE, B64 | {"stop": "down", "drop_last": True}, 96), 5, 1000, {"world": 7}),
    "once": Resume(Job(UNWEIGHTED, B64 | {"stop": "once"}, 48), 0, 9000, {"world": 5}),
    "never": Resume(Job(USUAL, B64 | {"stop": "never"}, 32), 0, 3_000_001),
    "per subset, synced": Resume(Job(USUAL, PER_SUBSET | {"sync_ranks": True}, 1024, 8), 3, 50, {"world": 256}),
    "in a ramp": Resume(Job(USUAL, SCHEDULED), 0, 6543, {"workers": 2}),
    "truncate_repeats": Resume(Job(LARGE, B64 | {"repeats": 3, "truncate_repeats": True}, 16), 1, 1001, {"world": 10}),
    "before the scales change": Resume(Job(USUAL, RESCALED), 1, 4321, {"world": 4}),
    "after set_weights": Resume(Job(OWN_BATCHES, PER_SUBSET, set_weights={"art": "60%"}), 1, 999, {"set_weights": {}}),
    "new weights": Resume(PLANS["defaults"], 1, 2000, REWEIGHTED, new_weights=True),
    "new weights, steps": Resume(
        Job(USUAL, B64 | {"stop": {"steps": 5000}}, 128), 500, 1234, REWEIGHTED | {"world": 32}, new_weights=True
    ),
}

PLANS_OF_ORDER_3 = {
    name: PLANS[name]
    for name in (
        "defaults",
        "defaults, one process",
        "8,192 lanes",
        "sequential, all strands",
        "up_down, 40 subsets",
        "per subset",
        "blocks by slice",
        "blocks by window",
    )
}
PLANS_OF_ORDER_3["a stop and a ramp in samples"] = Job(
    LARGE | {"few": seek("few", "0.02%")},
    B64 | {"stop": {"samples": "30M"}, "schedule": [{"samples": "9M", "ramp": "12.5M", "weights": {"text": 9}}]},
    world=24,
)
