"""Plans made from sizes alone, with no shards behind them."""

import numpy as np

from shardmix.config.model import checked
from shardmix.config.order import OrderSettings
from shardmix.mixture.plan_rules import plan_rules
from shardmix.plan.epochs import Epochs
from shardmix.plan.plan import Layout, Plan
from shardmix.plan.shuffle import ShuffleSizes
from shardmix.plan.spec import PlanSpec, SubsetSpec


class Planned:
    """`shards` has an entry per subset: its size, or the list of its shards' sizes."""

    def __init__(self, shards, weights, *, lanes=1, group=1, window=None, stages=(), batch_sizes=None,
                 sequential=False, caps=None, **rules):  # fmt: skip
        subsets = [
            SubsetSpec(
                f"s{i}",
                np.atleast_1d(counts),
                batch_sizes and batch_sizes[i],
                sequential,
                1000,
                max_passes=caps and caps[i],
            )
            for i, counts in enumerate(shards)
        ]
        stages = [(step, ramp, np.divide(w, sum(w))) for step, ramp, w in stages]
        self.spec = PlanSpec(
            plan_rules(checked(OrderSettings, rules)), subsets, np.divide(weights, sum(weights)), stages
        )
        self.epochs = Epochs(self.spec, group)
        window = window or 2**18
        self.layout = Layout(lanes, group, dict.fromkeys(self.spec.names, ShuffleSizes(window, max(1, window // 8))))
        self.sizes = self.spec.sizes.tolist()

    def arrays(self, epoch=0, world=1):
        """A whole epoch of the global stream."""
        position = self.epochs.seek_epoch(epoch, world)
        numbers = range(position.start, position.start + self.epochs.steps_left(position, world) * world)
        return Plan(self.epochs, self.layout, position, numbers).batches(numbers)

    def epoch(self, epoch=0, world=1):
        return listed(self.arrays(epoch, world))

    def batches(self, numbers, epoch=0):
        """Some batches, as the process that reads only these would plan them."""
        plan = Plan(self.epochs, self.layout, self.epochs.seek_epoch(epoch, 1), numbers)
        return [batch for chunk in plan.chunks(300, 1) for batch in listed(chunk)]


def listed(batches):
    """Each batch as a list of (subset, sample, pad)."""
    rows = list(zip(batches.subset.tolist(), batches.sample.tolist(), batches.pad.tolist()))
    return [rows[a:b] for a, b in zip(batches.bounds, batches.bounds[1:])]


def assert_fair(batches, sizes):
    """At every draw, no sample has been used k+1 times while another of its subset has been used under k times."""
    unused = [set() for _ in sizes]
    for number, batch in enumerate(batches):
        for subset, sample, *_ in batch:
            unused[subset] = unused[subset] or set(range(sizes[subset]))
            assert sample in unused[subset], f"batch {number} repeats sample {sample} of subset {subset} too early"
            unused[subset].remove(sample)
