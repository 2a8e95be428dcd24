"""The inputs of a plan: its rules, the subsets as counts, their shares over time, and the sizes of the shuffle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmix.errors import ConfigError
from shardmix.plan.draw_table import SMALLEST_SHARE
from shardmix.plan.scales import Scale
from shardmix.plan.stop import StopRule
from shardmix.plan.weights import staircase
from shardmix.util.arrays import Floats, Ints, IntsLike, ceil_div

if TYPE_CHECKING:
    from shardmix.plan.buckets import BucketedBatches

WINDOW_BYTES = 256 * 2**20
LARGEST_WINDOW = 2**30
# A subset below these sizes wraps so often that cutting each pass into slices costs more than it saves.
SMALL_SUBSET = 256
SMALL_SLICE = 32


@dataclass(frozen=True)
class Rules:
    """The settings that decide an order. None has a default here, so that a changed default cannot change a state."""

    seed: int
    batch_size: int
    per_subset: bool
    stop: StopRule
    even_draws: bool
    drop_last: bool
    shuffle: bool
    sync_ranks: bool
    repeats: int
    truncate_repeats: bool
    scales: (
        Callable[[int], tuple[Scale, ...]] | None
    )  # from an epoch to the scales that its steps draw from


@dataclass(frozen=True, eq=False)
class SubsetSpec:
    """One subset, as the plan sees it.

    What the plan calls a sample may be a packed row, or one of the subset's `batches`. It then holds several.
    """

    name: str
    counts: Ints  # samples in each shard
    batch_size: int | None = None
    sequential: bool = False
    sample_bytes: int = 0  # 0 for data without shards, where every sample is as near as any other
    least_block: int = (
        1  # a shorter stretch of neighbouring samples costs much more to read than it holds
    )
    most_blocks: int | None = None  # in a window, where it takes work to start on each
    least_window: int = 1
    holds: float = 1  # stored samples in each of the plan's, on average. `sample_bytes` are those of a stored one
    reach: int = (
        0  # over how many of the plan's samples the stored ones of a single row or batch are spread
    )
    paused_scans: bool = (
        False  # whether its row groups are decoded in order, so that it too passes samples early
    )
    batches: "BucketedBatches | None" = None

    @cached_property
    def size(self) -> int:
        return int(self.counts.sum())


def is_sliced(size: int, holds: float, window: int, sequential: bool, lanes: int) -> bool:
    """Whether so many shuffled samples are cut into a slice for each lane, or else go by the count of all draws.

    A row or a batch `holds` many stored samples, so a few for each lane may already be too much to shuffle whole.
    """
    if holds > 1 and size > max(window, 4 * lanes):
        return True
    return size >= max(SMALL_SUBSET, 0 if sequential else SMALL_SLICE * lanes)


def draws_in_pass(size: IntsLike, samples_per_draw: IntsLike, drop_last: bool) -> Any:
    """How many draws it takes to go once through `size` samples."""
    return size // samples_per_draw if drop_last else ceil_div(size, samples_per_draw)


class PlanSpec:
    """All that a plan is computed from, but for the position and the layout.

    Subsets come in the order of their names, and each array has an entry for each. `stages` are (step, ramp, shares).
    """

    def __init__(
        self,
        rules: Rules,
        subsets: Sequence[SubsetSpec],
        shares: Floats,
        stages: Sequence[tuple[int, int, Floats]] = (),
    ) -> None:
        self.rules, self.subsets, self.stop = rules, subsets, rules.stop
        self.names = [subset.name for subset in subsets]
        self.sizes = np.array([subset.size for subset in subsets], np.int64)
        # One draw is one sample of a mixed batch, or one whole batch of a subset.
        self.draws_per_batch = 1 if rules.per_subset else rules.batch_size
        self.samples_per_draw = np.array(
            [
                (subset.batch_size or rules.batch_size) if rules.per_subset else 1
                for subset in subsets
            ]
        )
        self.holds = np.array([subset.holds for subset in subsets])
        self.stored_per_draw = self.samples_per_draw * self.holds
        self.draws_per_pass = np.array(
            [
                draws_in_pass(*pair, rules.drop_last)
                for pair in zip(self.sizes, self.samples_per_draw)
            ]
        )
        for name, size, samples_per_draw, draws_per_pass in zip(
            self.names, self.sizes, self.samples_per_draw, self.draws_per_pass
        ):
            if not size:
                raise ConfigError(
                    f"subset {name!r} has no samples but a positive weight. Give it data or weight 0"
                )
            if not draws_per_pass:
                raise ConfigError(
                    f"subset {name!r} has {size} samples, under its batch size of {samples_per_draw}, so "
                    "drop_last drops them all. Lower its batch_size or turn drop_last off"
                )
        if self.stop.each_once:
            shares = self.draws_per_pass / self.draws_per_pass.sum()
        self.first_shares, self.stages = shares, stages
        self.schedule = staircase(shares, stages)
        self.largest_shares = np.max(
            [shares for _, shares in self.schedule], axis=0
        )  # 0 for a subset that is paused
        self.smallest_share = 1.0
        for target in [] if self.stop.each_once else [shares, *(stage[2] for stage in stages)]:
            tiniest = int(np.where(target > 0, target, 2).argmin())
            self.smallest_share = min(self.smallest_share, float(target[tiniest]))
            if target[tiniest] < SMALLEST_SHARE:
                raise ConfigError(
                    f"subset {self.names[tiniest]!r} has a share of {target[tiniest]:.2g}, and the smallest "
                    f"supported is {SMALLEST_SHARE:g}. Raise its weight, or join it with another subset"
                )

    @property
    def draw_unit(self) -> str:
        """What is drawn, and so what the shares are shares of."""
        return "batches" if self.rules.per_subset else "samples"

    def stored(self, samples: Ints) -> Ints:
        """About how many stored samples there are in so many of the plan's, by subset."""
        return (samples * self.holds).round().astype(np.int64)

    def shuffle_sizes(self, window: int | None, lanes: int) -> dict[str, tuple[int, int]]:
        """Each subset's (window, block) in samples, given the window of all subsets together.

        Blocks are as long as they can be, for long reads, while a window and a lane's slice still hold hundreds.
        """
        shares = self.largest_shares * self.samples_per_draw * self.holds
        shares = shares / shares.sum()
        if window is None:
            window = int(
                WINDOW_BYTES
                / max(1.0, float(shares @ [subset.sample_bytes for subset in self.subsets]))
            )
        window = min(window, LARGEST_WINDOW)
        sizes = {}
        for subset, share in zip(self.subsets, shares):
            own = max(subset.least_window, round(window * float(share) / subset.holds))
            block = (
                own // 128
                if self.rules.per_subset
                else min(int(window / subset.holds) // 256, own // 4)
            )
            block = max(block, own // subset.most_blocks if subset.most_blocks else 1)
            block = max(
                min(block, subset.size // (200 * lanes)), min(subset.least_block, subset.size)
            )
            sizes[subset.name] = (own, block)
        return sizes
