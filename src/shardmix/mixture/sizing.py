"""Chooses each subset's shuffle window and block: long blocks for long reads, many for the shuffle.

A state holds the sizes that its run has, so these rules apply when a run starts or is changed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardmix.catalog.catalog import Catalog
from shardmix.mixture.subsets import MixedSubset
from shardmix.plan.shuffle import ShuffleSizes
from shardmix.plan.spec import PlanSpec
from shardmix.util.arrays import ceil_div

WINDOW_BYTES = 256 * 2**20  # of the shuffle windows of all subsets together, unless one is set
LARGEST_WINDOW = 2**30
_ENTRY_BYTES = 128  # that a reader spends on knowing where one entry of a sample goes

# The shuffle is judged on the global batch, so many lanes need fewer blocks each. Even if each rank
# has 8 lanes, of which a step reads one, that step then mixes 256 blocks.
BLOCKS_OF_ALL_LANES = 2048
FEWEST_BLOCKS_OF_A_LANE = 32  # so that one rank's batch is mixed too, as batch norm needs
MOST_BLOCKS_OF_A_LANE = 200
# Lanes that fill their windows get shorter blocks than they need, up to this many in all.
BLOCKS_OF_ALL_FULL_WINDOWS = 2**14
# A rare subset adds little to a batch, and so needs few blocks in a lane's window.
RARE_BLOCKS_OF_ALL_LANES = 32

# A block holds at least so many shards of a join that is read from the start.
MIN_BLOCK_SHARDS = 4
MAX_JOINED_BLOCKS = 16  # in a window, since the keys of two shards are matched for each block


class _Mix(NamedTuple):
    """What the sizes of all subsets go by."""

    window: int  # the stored samples in the windows of all subsets together
    is_window_set: bool  # by the user
    lanes: int
    per_subset: bool
    draws_by_rank: bool


def shuffle_sizes(
    spec: PlanSpec, subsets: Sequence[MixedSubset], window: int | None, lanes: int, version: int
) -> dict[str, ShuffleSizes]:
    """Return the sizes of each subset.

    Args:
        spec: The mix.
        subsets: Its subsets.
        window: The stored samples in the windows of all subsets together, or None for as many as
            fill `WINDOW_BYTES`.
        lanes: The number of lanes.
        version: The version of the run's order.
    """
    shares = spec.largest_shares * spec.items_per_draw * spec.samples_per_item
    shares = shares / shares.sum()
    mean_bytes = float(shares @ list(map(_bytes_in_window, subsets)))
    total_window = window or int(WINDOW_BYTES / max(1.0, mean_bytes))
    total_window = min(total_window, LARGEST_WINDOW)
    mix = _Mix(total_window, bool(window), lanes, spec.rules.per_subset, spec.rules.draws_by_rank)
    choose = _sizes_of_version_2 if version == 2 else _sizes
    return {
        subset.name: choose(subset, share, mix) for subset, share in zip(subsets, shares.tolist())
    }


def _bytes_in_window(subset: MixedSubset) -> float:
    """Return what one of a subset's samples, or one entry under `expand`, adds to a window.

    A sample's entries share its bytes. But they keep it in the buffer until the window is nearly
    over, when the next window must be there too. So each leaves room for another.
    """
    shared = 2 * subset.sample_bytes / subset.selected.entries_per_sample
    return min(subset.sample_bytes, shared + _ENTRY_BYTES)


def _sizes(subset: MixedSubset, share: float, mix: _Mix) -> ShuffleSizes:
    """Choose the sizes from the data alone, and never from where it lies."""
    catalog = subset.catalog
    total_items = mix.window / subset.samples_per_item
    window = round(total_items * share)
    if not mix.is_window_set:
        # A reader holds the rest of the row group that a window ends in, which is half of one on
        # average, and keeps books on the next group. With hundreds of subsets that adds up, so the
        # window leaves room for it.
        window = max(window - _items_in(subset, catalog.small_unit_samples * 3 // 4), window // 4)
    window = max(window, subset.items.min_window(catalog.needs_long_reads))

    blocks = _clip(BLOCKS_OF_ALL_LANES // mix.lanes, FEWEST_BLOCKS_OF_A_LANE, MOST_BLOCKS_OF_A_LANE)
    if mix.per_subset:  # a batch then has only this subset's blocks
        blocks = min(blocks, 128)
        longest_block = total_items / 128
    else:
        blocks = max(math.ceil(blocks * share), _clip(RARE_BLOCKS_OF_ALL_LANES // mix.lanes, 2, 4))
        # By default that is 1 MiB, and grows to 4 MiB as the lanes become many.
        longest_block = total_items / _clip(BLOCKS_OF_ALL_FULL_WINDOWS // mix.lanes, 64, 256)

    # A lane's slice may be shorter than a window, and is cut into windows of equal size.
    drawing_lanes = math.ceil(mix.lanes * share) if mix.draws_by_rank else mix.lanes
    slice_length = ceil_div(subset.size, max(1, drawing_lanes))
    actual_window = slice_length // ceil_div(slice_length, window)
    block = min(longest_block, actual_window / blocks)
    if catalog.folder:  # neighbours are of one class, and are no cheaper to read together
        block = 1
    if catalog.read_joins:
        block = max(block, actual_window / MAX_JOINED_BLOCKS)
    scanned_joins = [join for join in catalog.read_joins if join.catalog.sequential]
    if not all(join.is_scattered for join in scanned_joins):
        block = max(block, _items_in(subset, _shards_of_a_joined_block(catalog)))
    return subset.items.with_blocks_near(window, min(block, subset.size))


def _sizes_of_version_2(subset: MixedSubset, share: float, mix: _Mix) -> ShuffleSizes:
    """Choose the sizes for a run that began with a state of version 1 or 2. They must not change.

    Each subset gives each lane 200 blocks, which are cut anywhere, and are longer for data that is
    read ahead.
    """
    catalog = subset.catalog
    items = subset.items
    window = round(mix.window * share / subset.samples_per_item)
    window = max(items.min_window(catalog.is_buffered), window)
    block = window // 128
    if not mix.per_subset:
        block = min(int(mix.window / subset.samples_per_item) // 256, window // 4)
    block = max(block, window // MAX_JOINED_BLOCKS if catalog.read_joins else 1)
    block = min(block, subset.size // (200 * mix.lanes))

    min_samples = max(1, catalog.decode_unit.uncut_block)
    scanned_joins = [join for join in catalog.read_joins if join.catalog.is_read_from_start]
    if not all(join.is_scattered for join in scanned_joins):
        min_samples = max(min_samples, _shards_of_a_joined_block(catalog))
    min_block = max(items.min_uncut_block(catalog.is_buffered), _items_in(subset, min_samples))
    return ShuffleSizes(window, max(block, min(min_block, subset.size)))


def _shards_of_a_joined_block(catalog: Catalog) -> int:
    """Return the stored samples in `MIN_BLOCK_SHARDS` shards."""
    return MIN_BLOCK_SHARDS * int(catalog.starts[-1]) // len(catalog.rows)


def _items_in(subset: MixedSubset, stored_samples: int) -> int:
    return int(stored_samples * subset.items.items_per_stored_sample)


def _clip(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
