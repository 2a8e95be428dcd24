"""The inputs of a plan: its rules, the subsets as counts, and their shares over time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardmix.errors import ConfigError
from shardmix.plan.cut_blocks import Cuts
from shardmix.plan.draw_table import SMALLEST_SHARE
from shardmix.plan.scales import Scale
from shardmix.plan.shuffle import GROUP_SHARDS, Order, ShuffleSizes
from shardmix.plan.stop import StopRule
from shardmix.plan.weights import staircase
from shardmix.util.arrays import Floats, Ints, IntsLike, ceil_div, starts_of
from shardmix.util.bitmap import RankedBitmap

# Below these sizes a subset starts a new pass so often that slicing costs more than it saves.
SMALL_SUBSET = 256
SMALL_SLICE = 32
# Blocks that are cut are permuted among the shards of so many windows, which bounds their tables.
# Where each shard has a footer to read, a window meets fewer shards, but one for every few blocks.
GROUP_WINDOWS = 1024
SCANNED_GROUP_WINDOWS = 64
BLOCKS_FOR_EACH_FOOTER = 12
# A scan delivers nothing until it has read a window. One of up to so many samples is split at a
# slice's start, since the weaker shuffle is then over within a few hundred steps.
LARGEST_SPLIT_WINDOW = 2**14
FEW_CAPS = 16  # up to so many subsets with `max_passes` get a period each. See caps.py


@dataclass(frozen=True)
class Rules:
    """The settings that decide an order.

    None has a default here, so that a changed default cannot change the batches of a saved state.
    """

    seed: int
    batch_size: int
    per_subset: bool  # whether a draw takes a whole batch from one subset, and not one item
    stop: StopRule
    even_draws: bool
    draws_by_rank: bool  # whether each rank draws from as few subsets as it can, under `once`
    drop_last: bool
    shuffle: bool
    sync_ranks: bool  # whether all ranks of a step draw the same subset
    repeats: int  # how many copies of each batch follow one another
    truncate_repeats: bool
    scales: Callable[[int], tuple[Scale, ...]] | None  # gives the scales of an epoch


def without_clock(is_sliced: bool, ranks: int) -> int:
    """The `SubsetSpec.places_per_step` of items that synced ranks need not agree on."""
    return 0


@dataclass(frozen=True, eq=False)
class SubsetSpec:
    """One subset, as the plan sees it: shards with counts of items.

    Attributes:
        name: The subset's name, which also seeds its shuffle.
        counts: The number of items in each shard.
        batch_size: The items in each of its batches under `per_subset`, if not the mix's.
        sequential: Whether its shards must be read from their start.
        sample_bytes: The mean size of a stored sample. It is 0 for data without shards, where
            every sample is as near as any other.
        samples_per_item: How many stored samples an item stands for, on average.
        item_span: Over how many neighbouring items the samples of one item are spread. It is
            0 if the items are samples.
        always_scanned: Whether it is decoded in stored order even if it is not `sequential`.
        block_lengths: Given some shards and a `ShuffleSizes.run`, it returns the items in each of
            their blocks, shard after shard. None if blocks are cut anywhere.
        places_per_step: Given whether a pass is sliced and how many ranks are synced, it returns
            `Order.places_per_step`.
        samples_in_pass: The samples that a whole pass delivers, or None if the items are samples.
        row_length: The length of a packed row, or 0 if the items are no rows.
        unused: The items of its first pass, if an earlier run has used some of its samples. They
            are never more than its own, and may be none.
        kept: If these are such items and are samples, their numbers among the whole subset's.
        max_passes: The most passes that it may give in the whole run, if there is a limit.
    """

    name: str
    counts: Ints
    batch_size: int | None = None
    sequential: bool = False
    sample_bytes: int = 0
    samples_per_item: float = 1
    item_span: int = 0
    always_scanned: bool = False
    block_lengths: Callable[[Ints, int], Ints] | None = None
    places_per_step: Callable[[bool, int], int] = without_clock
    samples_in_pass: float | None = None
    row_length: int = 0
    unused: "SubsetSpec | None" = None
    kept: RankedBitmap | None = None
    max_passes: float | None = None

    @cached_property
    def size(self) -> int:
        """The number of its items."""
        return int(self.counts.sum())

    def order(
        self,
        sizes: ShuffleSizes,
        version: int,
        sequential: bool,
        sliced: bool,
        places_per_step: int,
        shards: Ints | None = None,
    ) -> Order:
        """Return how the subset is shuffled, or only some of its `shards`."""
        counts = self.counts if shards is None else self.counts[shards]
        cuts = None
        if sizes.run and sliced and not sequential:
            cuts = self._cuts(sizes, counts, shards)
        has_few_samples = not self.item_span and sizes.window <= LARGEST_SPLIT_WINDOW
        has_all_shards = len(counts) >= len(self.counts)
        return Order(
            counts=counts,
            size=self.size if shards is None else int(counts.sum()),
            sizes=sizes,
            sequential=sequential,
            sliced=sliced,
            version=version,
            cuts=cuts,
            starts_small=version >= 3 and sequential and has_few_samples,
            places_per_step=places_per_step,
            shard_starts=None if has_all_shards else starts_of(self.counts)[shards],
            kept=self.kept,
        )

    def _cuts(self, sizes: ShuffleSizes, counts: Ints, shards: Ints | None) -> Cuts | None:
        block_lengths = self.block_lengths
        if block_lengths is None:
            return None

        def lengths_of(chosen: Ints) -> Ints:
            return block_lengths(chosen if shards is None else shards[chosen], sizes.run)

        shard_size = ceil_div(int(counts.sum()), len(counts))
        if self.always_scanned:
            by_windows = ceil_div(SCANNED_GROUP_WINDOWS * sizes.window, shard_size)
            group_shards = max(by_windows, sizes.window // sizes.block // BLOCKS_FOR_EACH_FOOTER)
        else:
            group_shards = ceil_div(GROUP_WINDOWS * sizes.window, shard_size)
        return Cuts(lengths_of, min(group_shards, GROUP_SHARDS))


def is_sliced(
    size: int, samples_per_item: float, window: int, sequential: bool, lanes: int
) -> bool:
    """Return whether a pass of `size` items is cut into a slice for each lane.

    If not, it is shuffled whole. Where an item stands for many samples, even a few items for each
    lane may be too much for that.
    """
    if samples_per_item > 1 and size > max(window, 4 * lanes):
        return True
    return size >= max(SMALL_SUBSET, 0 if sequential else SMALL_SLICE * lanes)


def draws_in_pass(size: IntsLike, items_per_draw: IntsLike, drop_last: bool) -> Any:
    """Return how many draws it takes to go once through `size` items."""
    return size // items_per_draw if drop_last else ceil_div(size, items_per_draw)


class PlanSpec:
    """All that a plan is computed from, but for the position and the layout.

    Each of its arrays has an entry for each subset.

    Args:
        rules: The settings that decide the order.
        subsets: The subsets, sorted by name.
        shares: The probability of drawing each subset at the start.
        stages: Later changes of the shares, each as (start, length of the ramp, new shares).
        stage_unit: What those count: "step", or else "tokens" or "samples", which need batches of
            one size.
    """

    def __init__(
        self,
        rules: Rules,
        subsets: Sequence[SubsetSpec],
        shares: Floats,
        stages: Sequence[tuple[int, int, Floats]] = (),
        stage_unit: str = "step",
    ) -> None:
        self.rules = rules
        self.stop = rules.stop
        self.subsets = subsets
        self.names = [subset.name for subset in subsets]
        self.sizes = np.array([subset.size for subset in subsets], np.int64)
        self.samples_in_pass = np.array(
            [subset.samples_in_pass or subset.size for subset in subsets]
        )
        self.row_lengths = np.array([subset.row_length for subset in subsets])
        self.max_passes = np.array([subset.max_passes or np.inf for subset in subsets])
        self.has_caps = bool(np.isfinite(self.max_passes).any())
        self._refuse_many_caps_with_scales()

        # One draw is one whole batch of a subset, or one item of a mixed batch.
        if rules.per_subset:
            self.draws_per_batch = 1
            items_per_draw = [subset.batch_size or rules.batch_size for subset in subsets]
        else:
            self.draws_per_batch = rules.batch_size
            items_per_draw = [1] * len(subsets)
        self.items_per_draw = np.array(items_per_draw)
        self.samples_per_item = np.array([subset.samples_per_item for subset in subsets])
        self.stored_per_draw = self.items_per_draw * self.samples_per_item
        self.draws_per_pass = draws_in_pass(self.sizes, self.items_per_draw, rules.drop_last)
        self._refuse_empty_subsets()

        if self.stop.each_once:
            shares = self.draws_per_pass / self.draws_per_pass.sum()
        self.first_shares = shares
        self.stages = stages
        self.stage_unit = stage_unit if stages else "step"
        self.schedule = staircase(shares, stages)
        # A subset that is paused has a largest share of 0.
        self.largest_shares = np.max([shares for _, shares in self.schedule], axis=0)
        self.smallest_share = 1.0
        if not self.stop.each_once:
            targets = [shares, *(target for _, _, target in stages)]
            self.smallest_share = min(1.0, *map(self._smallest_share_in, targets))

    def _refuse_many_caps_with_scales(self) -> None:
        """Many caps share their periods, which needs batches of one size."""
        capped = np.count_nonzero(np.isfinite(self.max_passes))
        if capped > FEW_CAPS and self.rules.scales and not self.stop.each_once:
            raise ConfigError(
                f"max_passes caps {capped} subsets, and with scales it can cap {FEW_CAPS} at most. "
                "Each value of a split_by is a subset. Cap fewer, or use resize in place of scales"
            )

    def _refuse_empty_subsets(self) -> None:
        for subset in np.flatnonzero(self.draws_per_pass == 0):
            name = self.names[subset]
            size = self.sizes[subset]
            if not size:
                raise ConfigError(
                    f"subset {name!r} has no samples but a positive weight. Give it data or "
                    "weight 0"
                )
            raise ConfigError(
                f"subset {name!r} has {size} samples, under its batch size of "
                f"{self.items_per_draw[subset]}, so drop_last drops them all. Lower its "
                "batch_size or turn drop_last off"
            )

    def _smallest_share_in(self, shares: Floats) -> float:
        """Return the smallest share above 0, and refuse one that a draw table cannot hold."""
        subset = int(np.where(shares > 0, shares, np.inf).argmin())
        if shares[subset] < SMALLEST_SHARE:
            raise ConfigError(
                f"subset {self.names[subset]!r} has a share of {shares[subset]:.2g}, and the "
                f"smallest supported is {SMALLEST_SHARE:g}. Raise its weight, or join it with "
                "another subset"
            )
        return float(shares[subset])

    @property
    def draw_unit(self) -> str:
        """What is drawn, and so what the shares are shares of."""
        return "batches" if self.rules.per_subset else "samples"

    def amount_in_item(self, unit: str) -> int:
        """Return the "tokens" or "samples" in an item. A mix that counts those has no others."""
        return int(self.row_lengths.max()) if unit == "tokens" else 1

    def amount_in_batch(self, unit: str) -> int:
        """Return the "tokens" or "samples" in the largest batch, if there are no scales."""
        return self.draws_per_batch * int(self.items_per_draw.max()) * self.amount_in_item(unit)

    def stored(self, items: Ints) -> Ints:
        """Return about how many stored samples there are in so many items of each subset."""
        return (items * self.samples_per_item).round().astype(np.int64)
