"""The inputs of a plan: the subsets as counts, their shares over time, and the resolved sizes of the shuffle."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmix.config.settings import Rules
from shardmix.errors import ConfigError
from shardmix.plan.draw_table import SMALLEST_SHARE
from shardmix.plan.weights import staircase
from shardmix.util.arrays import Floats, Ints, ceil_div

WINDOW_BYTES = 256 * 2**20
LARGEST_WINDOW = 2**30


@dataclass(frozen=True, eq=False)
class Pool:
    """One subset, as the plan sees it."""

    name: str
    counts: Ints  # samples in each shard
    batch_size: int | None = None
    sequential: bool = False
    sample_bytes: int = 0  # 0 for data without shards, where every sample is as near as any other

    @cached_property
    def size(self) -> int:
        return int(self.counts.sum())


def draws_per_pass(size: int, per_draw: int, drop_last: bool) -> int:
    return size // per_draw if drop_last else ceil_div(size, per_draw)


class Recipe:
    """Subsets in the order of their names, with `stages` as (step, ramp, shares)."""

    def __init__(
        self, rules: Rules, pools: Sequence[Pool], shares: Floats, stages: Sequence[tuple[int, int, Floats]] = ()
    ) -> None:
        self.rules, self.pools, self.stop = rules, pools, rules.stop
        self.names = [pool.name for pool in pools]
        self.sizes = np.array([pool.size for pool in pools], np.int64)
        # One draw is one sample of a mixed batch, or one whole batch of a subset.
        self.width = 1 if rules.per_subset else rules.batch_size
        self.per_draw = np.array([(pool.batch_size or rules.batch_size) if rules.per_subset else 1 for pool in pools])
        self.units = np.array([draws_per_pass(*pair, rules.drop_last) for pair in zip(self.sizes, self.per_draw)])
        for name, size, per_draw, units in zip(self.names, self.sizes, self.per_draw, self.units):
            if not size:
                raise ConfigError(f"subset {name!r} has no samples but a positive weight. Give it data or weight 0")
            if not units:
                raise ConfigError(
                    f"subset {name!r} has {size} samples, under its batch size of {per_draw}, so drop_last drops "
                    "them all. Lower its batch_size or turn drop_last off"
                )
        if self.stop.rule == "once":
            shares = self.units / self.units.sum()
        self.stairs = staircase(shares, stages)
        self.smallest_share = 1.0
        for target in [] if self.stop.rule == "once" else [shares, *(stage[2] for stage in stages)]:
            tiniest = int(np.where(target > 0, target, 2).argmin())
            self.smallest_share = min(self.smallest_share, float(target[tiniest]))
            if target[tiniest] < SMALLEST_SHARE:
                raise ConfigError(
                    f"subset {self.names[tiniest]!r} has a share of {target[tiniest]:.2g}, and the smallest "
                    f"supported is {SMALLEST_SHARE:g}. Raise its weight, or join it with another subset"
                )

    def shuffle_sizes(self, window: int | None, lanes: int) -> dict[str, tuple[int, int]]:
        """Each subset's (window, block) in samples, given the window of all subsets together.

        Blocks are as long as they can be, for long reads, while a window and a lane's slice still hold hundreds.
        """
        shares = np.max([shares for _, shares in self.stairs], axis=0) * self.per_draw
        shares = shares / shares.sum()
        if window is None:
            window = int(WINDOW_BYTES / max(1.0, float(shares @ [pool.sample_bytes for pool in self.pools])))
        window = min(window, LARGEST_WINDOW)
        sizes = {}
        for pool, share in zip(self.pools, shares):
            own = max(1, round(window * float(share)))
            block = own // 128 if self.rules.per_subset else min(window // 256, own // 4)
            sizes[pool.name] = (own, max(1, min(block, pool.size // (200 * lanes))))
        return sizes
