"""The order of a pass, and the reshuffling of a lane's slice. Every step is arithmetic on positions.

A pass lays the shards end to end in a new order, permutes blocks of neighbouring samples within groups of shards,
and rotates the result by a uniform offset. The rotation is what keeps a partly used pass unbiased: everything
that a lane does before it depends on positions alone, so each position is equally likely to be any sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from shardmix.plan.randomness import derive, permute, uniform
from shardmix.plan.spec import SubsetSpec
from shardmix.util.arrays import (
    Bools,
    Hashes,
    Ints,
    IntsLike,
    ceil_div,
    quotient,
    runs,
    split,
    starts_of,
)

GROUP_SHARDS = 256  # blocks are permuted among about this many shards
STRANDS = 8  # places that a lane reads a sequential subset from at once

_ROTATION, _SHARDS, _BLOCKS, _WINDOWS = range(4)


def whole_pass(position: Ints, size: Ints, keys: Hashes) -> Ints:
    """A perfect shuffle, for subsets that are small or have no shards."""
    return _rotate(permute(position, size, keys), size, keys)


def _rotate(position: Ints, size: Ints, keys: Hashes) -> Ints:
    position = position + uniform(derive(keys, _ROTATION), size)
    return position - size * (position >= size)


def window_of(place: IntsLike, length: IntsLike, window: IntsLike) -> tuple[Ints, Ints]:
    """The start and the size of the window that a place lies in, in a stretch of some `length`."""
    windows = quotient(length + window - 1, window)
    window = quotient(length + windows - 1, windows)  # equal windows, so that the last is no sliver
    start = quotient(place, window) * window
    return start, np.minimum(window, length - start)


class Stretch(NamedTuple):
    """Places in stretches of a pass that are shuffled by themselves: a lane's slice, or one side of its cut."""

    start: Ints  # in the pass
    length: Ints
    place: Ints  # from the start


class Shuffle:
    """Maps places in a lane's slice to samples. The arguments of its methods have one entry per sample.

    `sizes` has each subset's window and block.
    """

    def __init__(
        self, subsets: Sequence[SubsetSpec], sizes: Sequence[tuple[int, int]], sequential: Bools
    ) -> None:
        self._subsets, self._sizes = subsets, np.array([own.size for own in subsets])
        self._window, self._block = np.array(sizes).T
        shard = ceil_div(self._sizes, np.array([len(own.counts) for own in subsets]))
        # A group of one block leaves the shards whole.
        self._group = np.where(
            sequential, 1, np.minimum(ceil_div(GROUP_SHARDS * shard, self._block), 2**30)
        )
        # Each strand starts in the middle of a shard and skips to there, so it has to be several shards long.
        self._strand = np.where(sequential, np.maximum(self._window, 4 * shard), self._sizes + 1)
        self._lines: LRUCache[tuple[int, int], tuple[Ints, Ints]] = LRUCache(len(subsets) + 8)

    def samples(self, subset: Ints, keys: Hashes, stretch: Stretch) -> Ints:
        """By their numbers in stored order. Each key stands for one pass of its subset."""
        return self._in_pass(subset, keys, self._in_stretch(subset, keys, stretch))

    def _in_stretch(self, subset: Ints, keys: Hashes, stretch: Stretch) -> Ints:
        """The position in the pass of the sample that a lane takes at a place."""
        offset, length, place = stretch
        start, size = window_of(place, length, self._window[subset])
        keys = derive(derive(keys, _WINDOWS), offset + start)
        place = start + permute(place - start, size, keys)
        strands = np.clip(quotient(length, self._strand[subset]), 1, STRANDS)
        if strands.max() > 1:
            along, strand = split(place, strands)
            each, longer = split(length, strands)
            place = strand * each + np.minimum(strand, longer) + along
        return offset + place

    def _in_pass(self, subset: Ints, keys: Hashes, position: Ints) -> Ints:
        """The sample, by its number in stored order, at a position of the pass that its key stands for."""
        size, block, group = self._sizes[subset], self._block[subset], self._group[subset]
        number, within = split(_rotate(position, size, keys), block)
        blocks = quotient(size, block)  # a shorter last block stays in place
        groups = np.maximum(1, quotient(blocks, group))
        first = np.minimum(quotient(number, group), groups - 1) * group
        members = np.where(first + 2 * group > blocks, blocks - first, group)
        moves = number < blocks
        shuffled = first + permute(
            (number - first) * moves, np.maximum(members, 1), derive(derive(keys, _BLOCKS), first)
        )
        sample = np.where(moves, shuffled, number) * block + within
        for start, length in zip(*(part.tolist() for part in runs(keys, subset))):
            ends, shift = self._line(int(subset[start]), keys[start : start + 1])
            part = sample[start : start + length]
            part += shift[ends.searchsorted(part, "right")]
        return sample

    def _line(self, subset: int, key: Hashes) -> tuple[Ints, Ints]:
        """Where each shard ends when laid out for this pass, and how far that is from where it is stored."""
        name = (subset, int(key[0]))
        line = self._lines.get(name)
        if line is None:
            counts = self._subsets[subset].counts
            order = np.argsort(derive(derive(key, _SHARDS), np.arange(len(counts))))
            starts = starts_of(counts[order])
            line = self._lines[name] = (starts[1:], starts_of(counts)[order] - starts[:-1])
        return line
