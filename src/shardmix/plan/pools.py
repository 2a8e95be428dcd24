"""Pools: items of a pass that exchange their samples, so that others meet in every pass.

An item such as a packed row or a bucket's batch is first made of neighbouring samples. That decides
only which samples a pool has. A `Filler` then deals them to the pool's items anew.

A pool depends on `PassPosition`s alone, and a pass keeps those through a change of the mix. So
each sample still comes once in a pass, whichever lanes read the parts of its pool.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.plan.randomness import derive
from shardmix.plan.shuffle import Order, PassPosition, Shuffle
from shardmix.util.arrays import Hashes, Ints, ranges, starts_of


class Contents(NamedTuple):
    """The samples of some items, laid end to end.

    Attributes:
        starts: Each item's first sample, followed by the total.
        samples: Their numbers in their subset.
        pieces: A row for each sample. Its columns, if it has any, say which piece of it is meant.
    """

    starts: Ints
    samples: NDArray[Any]
    pieces: NDArray[Any]

    @classmethod
    def of_whole_samples(cls, counts: Ints, samples: Ints) -> "Contents":
        """Return items that have so many of the samples each."""
        return cls(starts_of(counts), samples, np.empty((len(samples), 0), np.int64))

    @classmethod
    def joined(cls, parts: Sequence["Contents"]) -> "Contents":
        """Return the items of some parts, one part after the other."""
        return cls(
            starts=starts_of(np.concatenate([part.counts for part in parts])),
            samples=np.concatenate([part.samples for part in parts], dtype=np.int64),
            pieces=np.concatenate([part.pieces for part in parts], dtype=np.int64),
        )

    @classmethod
    def merged(cls, parts: Sequence[tuple[Ints, "Contents"]]) -> "Contents":
        """Put the items of some parts in order. Each part comes with the places of its items."""
        places, contents = zip(*parts)
        return cls.joined(contents).select(np.argsort(np.concatenate(places)))

    @property
    def counts(self) -> Ints:
        """The number of samples in each item."""
        return self.starts[1:] - self.starts[:-1]

    @property
    def item_count(self) -> int:
        return len(self.starts) - 1

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.samples.nbytes + self.pieces.nbytes

    def select(self, items: Ints) -> "Contents":
        """Return some of the items."""
        first = self.starts[items]
        counts = self.starts[items + 1] - first
        rows = ranges(first, counts)
        return Contents(starts_of(counts), self.samples[rows], self.pieces.take(rows, axis=0))

    def compact(self) -> "Contents":
        """Return the same numbers in narrow types, for a cache. `joined` widens them again."""
        return Contents(self.starts, _narrowed(self.samples), _narrowed(self.pieces))


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.min_scalar_type(values.max(initial=0)))


class Pool(NamedTuple):
    """A run of places in a segment of a pass: the `PassPosition` of the first, and their number."""

    order: int
    key: int
    start: int
    length: int
    place: int
    clock: int
    size: int


def positions_in(pools: Sequence[Pool]) -> PassPosition:
    """Return the positions of all places of some pools."""
    order, key, start, length, place, clock, size = zip(*pools)
    sizes = np.array(size)
    return PassPosition(
        order=np.repeat(order, sizes),
        key=np.array(key, np.uint64).repeat(sizes),
        start=np.repeat(start, sizes),
        length=np.repeat(length, sizes),
        place=ranges(np.array(place), sizes),
        clock=ranges(np.array(clock), sizes),
    )


def random_keys(pools: Sequence[Pool]) -> Hashes:
    """Return for each pool a key that no other has."""
    pass_keys = np.array([pool.key for pool in pools], np.uint64)
    return derive(pass_keys, np.array([pool.start + pool.place for pool in pools]))


class PoolPlaces(NamedTuple):
    """Where some items are in their pools. Each array has an entry for each item."""

    position: PassPosition
    offset: Ints  # from the pool's first place
    size: Ints  # of the pool

    def by_pool(self) -> dict[Pool, list[int]]:
        """Return the items of each pool, by their indices in the arrays."""
        position = self.position
        first = position._replace(
            place=position.place - self.offset, clock=position.clock - self.offset
        )
        columns = [column.tolist() for column in (*first, self.size)]
        members = defaultdict(list)
        for index, fields in enumerate(zip(*columns)):
            members[fields].append(index)
        return {Pool(*fields): indices for fields, indices in members.items()}


def whole_windows(shuffle: Shuffle, position: PassPosition) -> PoolPlaces:
    """Take each shuffle window of one order for a pool. A pass that is not sliced is one window."""
    if not shuffle.orders[position.order[0]].sliced:
        return PoolPlaces(position, position.place, position.length)
    start, size = shuffle.windows_at(position)
    return PoolPlaces(position, position.place - start, size)


class Filler(ABC):
    """Says which samples one subset's items have, where that depends on their place in a pass.

    The defaults here take each shuffle window for a pool.
    """

    @abstractmethod
    def as_stored(self, items: Ints) -> Contents:
        """Return the samples that some items have before any exchange."""

    @abstractmethod
    def fill(self, shuffle: Shuffle, pools: Sequence[Pool]) -> Contents:
        """Return the samples of each place of some pools, which are all of one order."""

    @abstractmethod
    def items_with(self, samples: Ints, order: Order, key: int) -> Ints:
        """Return the items that bring some samples into their pools, in the pass with this key."""

    def fill_each(self, shuffle: Shuffle, pools: Iterable[Pool]) -> Iterator[Contents]:
        """Yield the `fill` of each of very many pools. It may take them far ahead."""
        return (self.fill(shuffle, [pool]) for pool in pools)

    def delivered_at(self, order: Order, in_pools: PassPosition) -> PassPosition:
        """Undo `find_pools`: return the positions that have some of the `positions_in` pools."""
        return in_pools

    def exchanges(self, order: Order) -> bool:
        """Return whether the items exchange their samples in a shuffled pass of this order."""
        return True

    def largest_pool(self, order: Order) -> int:
        """Return the most items that a pool of this order has."""
        return order.sizes.window if order.sliced else order.size

    def find_pools(self, shuffle: Shuffle, position: PassPosition) -> PoolPlaces:
        """Return the pool of each position. They are all of one order."""
        return whole_windows(shuffle, position)
