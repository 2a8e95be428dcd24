"""The cases that are recorded through the public API alone: streams from small tars, and the map-style samplers.

A recorded case never changes, nor does its data or the way it is looked at. Add a new case instead.
"""

import json
import random
import shutil
from dataclasses import dataclass, field

import numpy as np
import torch

import shardmix
from tests.formats import internals
from tests.formats.records import digest
from tests.support.data import write_subset

# The first shard stays above 256 samples under each selection, since sequential substitutes come from its first 256.
COUNTS = {"a": [900, 70, 0, 130, 100], "b": [200, 130], "c": [5]}
LOST = "a-003.tar"
COLUMNS = ("__key__", "__subset__", "__substituted__", "__pad__", "drawn", "drawn for batch")


def fields(key, number):
    """One sample in 13 has a txt that cannot be decoded."""
    size = {"height": 100, "width": 40 + number * 37 % 190}
    text = b"\xff\xfe" if number % 13 == 4 else key.encode()
    return {"cls": str(number % 3).encode(), "json": json.dumps(size).encode(), "txt": text}


def write_tars(folder):
    for name, counts in COUNTS.items():
        write_subset(folder, name, counts, fields)
    return folder


def draws():
    return [int(torch.randint(2**20, ())), int(np.random.randint(2**20)), random.getrandbits(20)]


def augment(sample):
    return sample | {"drawn": " ".join(map(str, draws()))}


def augment_batch(batch):
    return batch | {"drawn for batch": draws()}


def delivered(loader):
    """Describe the rest of the loader's epoch by reading it."""
    epoch = loader.epoch
    batches = [{name: np.asarray(batch[name]).tolist() for name in COLUMNS if name in batch} for batch in loader]
    found = {"epoch": epoch, "steps": len(batches), "first": batches[0]["__key__"][:3], "hash": digest(batches)}
    if "drawn" in batches[0]:
        found["drawn"] = batches[0]["drawn"][0]
    flagged = [
        key
        for batch in batches
        for key, flag in zip(batch["__key__"], batch.get("__substituted__") or batch.get("__pad__", ()))
        if flag
    ]
    if flagged:
        found |= {"flagged": len(flagged), "first flagged": flagged[:3]}
    return found


@dataclass(frozen=True)
class Stream:
    """A mix that is read for two epochs. With `saved_from`, it starts from a state of those subsets."""

    subsets: dict
    settings: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)  # of the loader
    saved_from: dict | None = None
    saved_after: int = 7  # steps of the second epoch
    set_weights: dict = field(default_factory=dict)  # called before the second of the two epochs
    loses_a_shard: bool = False

    def mixer(self, folder, subsets):
        subsets = {name: {"shards": f"{folder}/{name}-*.tar", **own} for name, own in subsets.items()}
        return shardmix.Mixer(subsets, 16, **self.settings)

    def save(self, tars):
        if self.saved_from is None:
            return None
        loader = shardmix.Loader(self.mixer(tars, self.saved_from), **self.options)
        loader.set_epoch(1)
        for _ in zip(range(self.saved_after), loader):
            pass
        return loader.state_dict()

    def outcome(self, tars, scratch, state):
        shutil.copytree(tars, scratch, dirs_exist_ok=True)
        mixer = self.mixer(scratch, self.subsets)
        loader = shardmix.Loader(mixer, **self.options)
        if self.loses_a_shard:
            (scratch / LOST).unlink()
        if state:
            has_new_weights = self.saved_from != self.subsets
            loader.load_state_dict(internals.after_new_weights(loader, state) if has_new_weights else state)
        first = delivered(loader)
        if self.set_weights:
            mixer.set_weights(self.set_weights)
        return [first, delivered(loader)]


def subsets(access="seek", **of_a):
    own = {"a": {"weight": 5, **of_a}, "b": {"weight": 2}, "c": {"weight": "2%"}}
    return {name: settings | {"access": access} for name, settings in own.items()}


USUAL = subsets()
REWEIGHTED = {"a": {"weight": 1, "access": "seek"}, "b": {"weight": 3, "access": "sequential"}}
BY_CLASS = subsets(split_by="cls", split_weights={"0": "50%"})
# In order 2, the values of local shards did not share their reads.
BY_ASPECT = subsets(split_by="aspect", aspect={"size_from": ["json.height", "json.width"]}, share_reads=False)

STEPS = {"stop": {"steps": 40}, "seed": 11, "lanes": 3, "shuffle_window": 300}
TOLERANT = {"on_error": "substitute", "decode": ["txt"], "seed": 3}
AUGMENTED = {"transform": augment, "seed": 5}
SECOND_OF_THREE = {"rank": 1, "world_size": 3}
RAMP = {"schedule": [{"step": 30, "ramp": 40, "weights": {"a": 9}}]}


def substitutes(access):
    cases = {
        "undecodable": Stream(subsets(access), TOLERANT),
        "a lost shard": Stream(subsets(access), {"on_error": "substitute", "stop": "total"}, loses_a_shard=True),
        "both, per subset, on a rank": Stream(
            subsets(access), TOLERANT | SECOND_OF_THREE | {"batching": "per_subset"}, loses_a_shard=True
        ),
        "once": Stream(subsets(access), TOLERANT | SECOND_OF_THREE | {"stop": "once"}, loses_a_shard=True),
        "where": Stream(subsets(access, where={"cls": [0, 2]}), TOLERANT, loses_a_shard=True),
        "split_by": Stream(subsets(access, split_by="cls"), TOLERANT, loses_a_shard=True),
        "new weights": Stream(subsets(access, weight=1), TOLERANT, saved_from=subsets(access)),
    }
    return {f"substitutes, {access}, {name}": case for name, case in cases.items()}


STREAMS = {
    "new weights": Stream(REWEIGHTED, saved_from=USUAL),
    "new weights, steps": Stream(REWEIGHTED, STEPS, saved_from=USUAL),
    "new weights, down": Stream(REWEIGHTED, {"stop": "down"}, saved_from=USUAL),
    "new weights, per subset": Stream(REWEIGHTED, {"batching": "per_subset"} | SECOND_OF_THREE, saved_from=USUAL),
    "new weights, schedule": Stream(REWEIGHTED, STEPS | RAMP, saved_from=USUAL),
    "new weights, between epochs": Stream(REWEIGHTED, STEPS, saved_from=USUAL, saved_after=0),
    "new weights, one subset more": Stream(USUAL, STEPS, saved_from=REWEIGHTED),
    "set_weights": Stream(USUAL, set_weights={"b": "60%"}),
    "set_weights, steps": Stream(subsets("sequential"), STEPS, set_weights={"a": 1, "c": 0}),
    "set_weights, in place of a schedule": Stream(USUAL, STEPS | RAMP, set_weights={"b": 7}),
    "set_weights, of a value": Stream(BY_CLASS, set_weights={"a/1": 4}),
    "aspect buckets": Stream(BY_ASPECT, {"batching": "per_subset"}),
    **substitutes("seek"),
    **substitutes("sequential"),
    "augmentation": Stream(USUAL, AUGMENTED),
    "augmentation, resumed": Stream(USUAL, AUGMENTED | STEPS, saved_from=USUAL, set_weights={"a": 1}),
    "augmentation, new weights": Stream(REWEIGHTED, AUGMENTED, saved_from=USUAL),
    "augmentation, repeats, on a rank": Stream(USUAL, AUGMENTED | SECOND_OF_THREE | {"repeats": 2}),
    "augmentation, substitutes": Stream(USUAL, TOLERANT | AUGMENTED),
    "augmentation, workers": Stream(USUAL, AUGMENTED, {"num_workers": 2, "collate_fn": augment_batch}),
}

ON_A_RANK = {"seed": 9, "rank": 37, "world_size": 64}
SAMPLERS = {
    "stratified": lambda: shardmix.StratifiedSubsetsBatchSampler(64, np.arange(100_000) ** 2 % 11, **ON_A_RANK),
    "mixed": lambda: shardmix.MixedBatchSampler([2_000_000, 300_000, 70], [256, 64, 8], **ON_A_RANK),
    "sharded": lambda: shardmix.ShardedSampler(
        1_000_000, 64, repeats=2, node_sharding=True, ranks_per_node=8, **ON_A_RANK
    ),
    "sharded, scales": lambda: shardmix.ShardedSampler(
        1_000_000, 64, scales={"base": 224, "min": 160, "max": 320}, **ON_A_RANK
    ),
}


def sampled(sampler):
    """Describe the first epoch of a batch sampler, and a later one."""
    found = []
    for epoch in (0, 3):
        sampler.set_epoch(epoch)
        batches = json.loads(json.dumps(list(sampler)))
        found.append({"epoch": epoch, "steps": len(batches), "first": batches[0][:3], "hash": digest(batches)})
    return found
