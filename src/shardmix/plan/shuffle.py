"""Maps positions in a pass to items, by a block shuffle followed by a window shuffle.

A pass lays the shards end to end in a new order, permutes blocks of neighbouring items within
groups of shards, and rotates the result by a uniform offset. Each lane then shuffles its slice of
that order, one window at a time.

The rotation keeps a partly used pass unbiased. What a lane does depends on positions alone, so each
position is equally likely to hold any item.

Blocks of one length are permuted here, by arithmetic. cut_blocks.py permutes the others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardmix.plan.cut_blocks import CutBlocks, Cuts
from shardmix.plan.randomness import Permutation, derive, permute, uniform, unpermute
from shardmix.plan.shard_lines import ShardLines
from shardmix.util.arrays import (
    Hashes,
    Ints,
    IntsLike,
    ceil_div,
    find_runs,
    places_by_value,
    quotient,
    runs,
    split,
    stable_order,
    starts_of,
)
from shardmix.util.bitmap import RankedBitmap

# The version of the order of new runs. It is that of the first state format that could hold it, and
# a run keeps the version that it began with. States of versions 1 and 2 have the order 2.
ORDER_VERSION = 3

GROUP_SHARDS = 256  # blocks are permuted among about this many shards
STRANDS = 8  # the most places of a sequential subset that one lane reads from in turn
LONG_RUN = 4096  # from this many items of one pass, a call for each pass beats a key for each item
MIN_WINDOWS_TO_START_SMALL = 4  # a shorter segment would lose too much of its shuffle

_ROTATION, _SHARDS, _BLOCKS, _WINDOWS = range(4)  # what a key is derived for


class ShuffleSizes(NamedTuple):
    """How much of a subset is shuffled together, and how much stays together.

    Attributes:
        window: The items in a shuffle window.
        block: The items in a block, or about as many if blocks differ.
        run: If not 0, the data is cut after every so many samples of a shard, in a way that the
            subset's `Items` define. Blocks are then cut there, and not after every `block` items.
    """

    window: int
    block: int
    run: int = 0


class Order(NamedTuple):
    """How the items of some shards are shuffled. Each pass applies this with another key.

    Every subset has one. So has every part of a pass that was carried over a change.
    """

    counts: Ints  # the items in each shard
    size: int  # their sum
    sizes: ShuffleSizes
    sequential: bool  # whether shards are read from their start, and so must stay whole
    sliced: bool  # False for a perfect shuffle, which has neither blocks nor windows
    version: int
    cuts: Cuts | None = None  # if the blocks are not all of one length
    starts_small: bool = False  # whether a segment's first window is split, for a quick start
    # How far one training step advances `PassPosition.clock`, or 0 if ranks need not agree.
    places_per_step: int = 0
    # If it has only some of its subset's shards: the number that each one's first item has there.
    shard_starts: Ints | None = None
    of_unused: bool = False  # whether its items are those of its subset's `SubsetSpec.unused`
    kept: RankedBitmap | None = None  # as in that `SubsetSpec`

    @property
    def renumbers(self) -> bool:
        """Whether `in_subset` changes any number."""
        return self.shard_starts is not None or self.kept is not None

    def in_subset(self, items: Ints) -> Ints:
        """Turn numbers among its items into numbers among those of its subset."""
        if self.kept is not None:
            return self.kept.at(items)
        if self.shard_starts is None:
            return items
        shard, index = find_runs(starts_of(self.counts), items)
        return self.shard_starts[shard] + index

    def among_its_items(self, items: Ints) -> Ints:
        """Undo `in_subset`. An item that lies in none of its shards gets -1."""
        if self.kept is not None:
            return np.where(self.kept.bitmap.contains(items), self.kept.count_below(items), -1)
        if self.shard_starts is None:
            return items
        index = items[:, None] - self.shard_starts
        is_inside = (index >= 0) & (index < self.counts)
        return np.where(is_inside, starts_of(self.counts)[:-1] + index, -1).max(axis=1)


class PassPosition(NamedTuple):
    """Where some draws fall in their passes. Each array has one entry for each item drawn.

    A segment is a range of a pass that is shuffled by itself: a lane's slice, one side of a slice
    that the epoch's end cuts, or the whole of a pass that is not sliced.
    """

    order: Ints  # an index into `Shuffle.orders`
    key: Hashes  # the seed of the pass
    start: Ints  # where the segment starts in the pass
    length: Ints  # the segment's length
    place: Ints  # the position within the segment
    clock: Ints  # lets all ranks choose the same bucket in a step. buckets.py says how

    def select(self, rows: Ints | slice) -> "PassPosition":
        """Return the positions of some of the items."""
        return PassPosition._make(column[rows] for column in self)

    def moved_to(self, place: Ints) -> "PassPosition":
        """Return other places of the same segments."""
        return self._replace(place=place, clock=self.clock + place - self.place)


def whole_pass(position: Ints, size: Ints, keys: Hashes) -> Ints:
    """Return the items at some positions of a perfect shuffle, for small or map-style data."""
    return _rotate(permute(position, size, keys), size, keys)


def place_in_whole_pass(items: Ints, size: Ints, keys: Hashes) -> Ints:
    """Return the positions at which `whole_pass` has some items."""
    return unpermute(_unrotate(items, size, keys), size, keys)


def _unrotate(position: Ints, size: Ints, keys: Hashes) -> Ints:
    return (position - uniform(derive(keys, _ROTATION), size)) % size


def _rotate(position: Ints, size: Ints, keys: Hashes) -> Ints:
    position = position + uniform(derive(keys, _ROTATION), size)
    return position - size * (position >= size)


def window_of(place: IntsLike, length: IntsLike, window: IntsLike) -> tuple[Ints, Ints]:
    """Return the start and the size of the window that holds a place of a segment.

    The windows of a segment are made about equal, so that the last is not tiny.

    Args:
        place: The position within the segment.
        length: The segment's length.
        window: The largest size of a window.
    """
    window_count = quotient(length + window - 1, window)
    window = quotient(length + window_count - 1, window_count)
    start = quotient(place, window) * window
    return start, np.minimum(window, length - start)


def _part_of_first_window(place: Ints, size: Ints) -> tuple[Ints, Ints]:
    """Split a window into 1/8, 1/8, 1/4 and 1/2. Return the start and size of a place's part."""
    start = np.zeros_like(place)
    stop = size
    for edge in (size // 2, size // 4, size // 8):
        stop = np.where(place < edge, edge, stop)
        start = np.where(place < edge, start, np.maximum(start, edge))
    return start, stop - start


def shortest_strand(window: IntsLike, shard_size: IntsLike) -> Ints:
    """A strand starts in the middle of a shard and skips to there, so it must be several long."""
    return np.maximum(window, 4 * shard_size)


class Shuffle:
    """Maps each `PassPosition` to an item, for many subsets and passes in one call.

    Args:
        orders: What `PassPosition.order` refers to.
        enabled: If False, every pass is in stored order.
    """

    def __init__(self, orders: Sequence[Order], enabled: bool) -> None:
        self.orders = orders
        self.enabled = enabled
        self._size = np.array([order.size for order in orders])
        self._window = np.array([order.sizes.window for order in orders])
        self._block = np.array([order.sizes.block for order in orders])
        self._sliced = np.array([order.sliced for order in orders])
        self._is_cut = np.array([order.cuts is not None for order in orders])
        self._shard_lines = ShardLines([order.counts for order in orders])
        self._cut_blocks = CutBlocks([order.cuts for order in orders], self._shard_lines)
        self._starts_small = np.array([order.starts_small for order in orders])
        self._has_parts = any(order.renumbers for order in orders)

        sequential = np.array([order.sequential for order in orders])
        shard_size = ceil_div(self._size, np.array([len(order.counts) for order in orders]))
        group_blocks = np.minimum(ceil_div(GROUP_SHARDS * shard_size, self._block), 2**30)
        # With one block to a group, no block moves, and the shards stay whole.
        self._group_blocks = np.where(sequential, 1, group_blocks)
        # Other orders than sequential ones have a single strand.
        min_strand = shortest_strand(self._window, shard_size)
        self._min_strand = np.where(sequential, min_strand, self._size + 1)

    def items_at(self, position: PassPosition) -> Ints:
        """Return the item at each position, by its number in its subset's stored order.

        This is fastest if the positions of one pass stand together.
        """
        if not self._has_parts:
            return self._items_in_order(position)
        # The parts of a pass take turns, so first bring the positions of each together.
        rows = stable_order(position.order)
        position = position.select(rows)
        items = np.empty_like(position.place)
        items[rows] = self._renumber_in_subset(position.order, self._items_in_order(position))
        return items

    def _renumber_in_subset(self, orders: Ints, items: Ints) -> Ints:
        """Turn numbers among the items of an order into numbers among those of its subset."""
        for number, rows in places_by_value(orders):
            items[rows] = self.orders[number].in_subset(items[rows])
        return items

    def _items_in_order(self, position: PassPosition) -> Ints:
        if not self.enabled:
            return position.start + position.place
        if not self._sliced.any():
            return _perfectly_shuffled(position)
        sliced = self._sliced[position.order]
        items = np.empty_like(position.place)
        for applies, shuffle in ((sliced, self._sliced_items), (~sliced, _perfectly_shuffled)):
            if applies.all():
                return shuffle(position)
            if applies.any():
                rows = np.flatnonzero(applies)
                items[rows] = shuffle(position.select(rows))
        return items

    def _sliced_items(self, position: PassPosition) -> Ints:
        order, keys = position.order, position.key
        in_pass = _rotate(self._shuffle_windows(position), self._size[order], keys)
        is_cut = self._is_cut[order]
        items = np.empty_like(in_pass)
        for applies, find in ((is_cut, self._in_cut_blocks), (~is_cut, self._in_equal_blocks)):
            if applies.all():
                return find(order, keys, in_pass)
            if applies.any():
                items[applies] = find(order[applies], keys[applies], in_pass[applies])
        return items

    def _in_cut_blocks(self, order: Ints, keys: Hashes, in_pass: Ints) -> Ints:
        return self._cut_blocks.items_at(order, derive(keys, _BLOCKS), in_pass)

    def _in_equal_blocks(self, order: Ints, keys: Hashes, in_pass: Ints) -> Ints:
        in_line = self._shuffle_blocks(order, keys, in_pass, permute)
        return self._shuffle_shards(order, keys, in_line)

    def windows_at(self, position: PassPosition) -> tuple[Ints, Ints]:
        """Return the start and the size of the window at each position of a sliced pass."""
        order, length = position.order, position.length
        window_start, window_size = window_of(position.place, length, self._window[order])
        if self._starts_small.any():
            is_long = length >= MIN_WINDOWS_TO_START_SMALL * window_size
            rows = np.flatnonzero(self._starts_small[order] & is_long & (window_start == 0))
            part = _part_of_first_window(position.place[rows], window_size[rows])
            window_start[rows], window_size[rows] = part
        return window_start, window_size

    def _shuffle_windows(self, position: PassPosition) -> Ints:
        """Permute the places of each window, and return them as positions in the pass."""
        place = self._within_windows(position, permute)

        # A sequential subset has no blocks to mix. Its segment is cut into a few strands, which
        # are interleaved.
        strand_count = self._strand_counts(position)
        if strand_count.max() > 1:
            in_strand, strand = split(place, strand_count)
            strand_length, longer_strands = split(position.length, strand_count)
            place = strand * strand_length + np.minimum(strand, longer_strands) + in_strand
        return position.start + place

    def _within_windows(self, position: PassPosition, move: Permutation) -> Ints:
        window_start, window_size = self.windows_at(position)
        keys = derive(derive(position.key, _WINDOWS), position.start + window_start)
        return window_start + move(position.place - window_start, window_size, keys)

    def _strand_counts(self, position: PassPosition) -> Ints:
        return np.clip(quotient(position.length, self._min_strand[position.order]), 1, STRANDS)

    def _shuffle_blocks(self, order: Ints, keys: Hashes, in_pass: Ints, move: Permutation) -> Ints:
        """Permute the blocks of each group, or undo that."""
        size = self._size[order]
        block_size = self._block[order]
        group_blocks = self._group_blocks[order]
        block, in_block = split(in_pass, block_size)
        full_blocks = quotient(size, block_size)
        is_full = block < full_blocks  # a shorter last block stays in place

        # The last group also takes the blocks that are too few for another.
        group_count = np.maximum(1, quotient(full_blocks, group_blocks))
        group_start = np.minimum(quotient(block, group_blocks), group_count - 1) * group_blocks
        is_last_group = group_start + 2 * group_blocks > full_blocks
        group_size = np.where(is_last_group, full_blocks - group_start, group_blocks)

        group_keys = derive(derive(keys, _BLOCKS), group_start)
        in_group = move((block - group_start) * is_full, np.maximum(group_size, 1), group_keys)
        return np.where(is_full, group_start + in_group, block) * block_size + in_block

    def _shuffle_shards(self, order: Ints, keys: Hashes, items: Ints) -> Ints:
        """Renumber items, in place, from their pass's order of shards to the stored order."""
        run_starts, run_lengths = runs(keys, order)
        for start, length in zip(run_starts.tolist(), run_lengths.tolist()):
            line = self._shard_lines.of(int(order[start]), int(keys[start]), _SHARDS)
            run = items[start : start + length]
            run += line.shifts_at(run)
        return items

    # These two go from items back to their positions, for tracing.py.

    def offsets_of(self, order: int, keys: Hashes, items: Ints) -> Ints:
        """Return where some items of one order stand in their passes before windows are shuffled.

        Args:
            order: The order.
            keys: The key of each item's pass.
            items: Their numbers among the order's items.
        """
        if not self.enabled:
            return items
        orders = np.full(len(items), order)
        size = self._size[orders]
        if not self._sliced[order]:
            return place_in_whole_pass(items, size, keys)
        if self._is_cut[order]:
            pairs = zip(derive(keys, _BLOCKS).tolist(), items.tolist())
            in_pass = np.array([self._cut_blocks.position_of(order, *pair) for pair in pairs])
        else:
            lines = (self._shard_lines.of(order, key, _SHARDS) for key in keys.tolist())
            in_line = np.array([line.position_of(item) for line, item in zip(lines, items)])
            in_pass = self._shuffle_blocks(orders, keys, in_line, unpermute)
        return _unrotate(in_pass, size, keys)

    def after_windows(self, position: PassPosition) -> PassPosition:
        """Return where the window shuffle moves some places, which are all of one order."""
        if not (self.enabled and self._sliced[position.order[0]]):
            return position
        strand_count = self._strand_counts(position)
        strand_length, longer_strands = split(position.length, strand_count)
        strands = np.arange(STRANDS)[:, None]
        strand_starts = strands * strand_length + np.minimum(strands, longer_strands)
        strand = (strand_starts <= position.place).sum(axis=0) - 1
        in_strand = position.place - strand_starts[strand, np.arange(len(strand))]
        interleaved = position.moved_to(in_strand * strand_count + strand)
        return position.moved_to(self._within_windows(interleaved, unpermute))


def _perfectly_shuffled(position: PassPosition) -> Ints:
    """Return the items at positions of passes that are not sliced, and so are one segment."""
    run_starts, run_lengths = runs(position.key, position.order)
    if len(run_starts) * LONG_RUN > len(position.place):
        return whole_pass(position.place, position.length, position.key)
    items = np.empty_like(position.place)
    for start, length in zip(run_starts.tolist(), run_lengths.tolist()):
        run = slice(start, start + length)
        first = slice(start, start + 1)
        items[run] = whole_pass(position.place[run], position.length[first], position.key[first])
    return items
