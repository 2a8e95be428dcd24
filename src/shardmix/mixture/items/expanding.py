"""Replaces planned items by the samples to read."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.lengths import Lengths
from shardmix.mixture.items.base import FillerTools, Items
from shardmix.plan.plan import Batches, Placement
from shardmix.plan.pools import Contents, Filler, Pool
from shardmix.plan.shuffle import Order, PassPosition, Shuffle
from shardmix.util.arrays import Ints, places_by_value, ranges, starts_of
from shardmix.util.caches import sized_lru

_STORED_BYTES = 2**26  # of the items that fillers keep as they are stored
_POOL_BYTES = 2**26  # of filled pools. Those that are being read get half of it
_SAMPLE_BYTES, _ITEM_BYTES = 10, 8  # about what each takes in compact `Contents`
_OBJECT_BYTES = 600  # of a cached value's Python objects
_ITEMS_AT_ONCE = 2**10  # of pools that are filled together


class _Stretch(NamedTuple):
    """The part of a filled pool that is cached."""

    first: int  # the offset of its first item in the pool
    contents: Contents

    def has(self, offsets: Ints) -> bool:
        stop = self.first + self.contents.item_count
        return bool(self.first <= offsets.min() and offsets.max() < stop)


class Expander:
    """Expands the batches of one stream, from one thread. All subsets share its caches.

    Args:
        all_items: The items of each subset.
        open_lengths: Opens the lengths of a catalog's samples.
    """

    def __init__(
        self, all_items: Sequence[Items], open_lengths: Callable[[Catalog], Lengths | None]
    ) -> None:
        @functools.cache
        def lengths_of(catalog: Catalog, edition: str) -> Lengths:
            lengths = open_lengths(catalog)
            assert lengths is not None
            return lengths.with_source(lengths.source.in_edition(edition))

        self._items = all_items
        self._tools = FillerTools(lengths_of, sized_lru(_STORED_BYTES, _memory_of))
        self._fillers: dict[Items, Filler | None] = {}
        self._stretches: LRUCache[Pool, _Stretch]
        self._stretches = sized_lru(_POOL_BYTES, lambda stretch: _memory_of(stretch.contents))
        self._shuffle: Shuffle | None = None  # of the plan that those pools are from
        self._cached_share = 1.0  # of each pool

    def expand(self, batches: Batches) -> Batches:
        """Return the same batches, with a row for each sample that has to be read.

        Their `pieces` have the fillers' columns, and then the entry that a sample has in its batch.
        """
        placement = batches.placement
        if placement is None:
            return batches
        if placement.shuffle is not self._shuffle:
            self._start_plan(placement)

        parts = []
        for order, entries in places_by_value(placement.position.order):
            subset = int(batches.subset[entries[0]])
            shuffle = placement.shuffle
            filler = self._filler_of(self._items[subset].of_order(shuffle.orders[order]))
            items = batches.sample[entries]
            if filler is None:
                parts.append((entries, Contents.of_whole_samples(np.ones_like(items), items)))
            elif shuffle.enabled and filler.exchanges(shuffle.orders[order]):
                position = placement.position.select(entries)
                parts += self._from_pools(filler, shuffle, position, entries)
            else:
                parts.append((entries, filler.as_stored(items)))

        contents = Contents.merged(parts)
        counts = contents.counts
        entry_in_batch = ranges(0, np.diff(batches.bounds))
        return replace(
            batches,
            bounds=contents.starts[batches.bounds],
            subset=batches.subset.repeat(counts),
            sample=contents.samples,
            pad=batches.pad.repeat(counts),
            pieces=np.column_stack([contents.pieces, entry_in_batch.repeat(counts)]),
            placement=None,
        )

    def can_replace(self, subset: int, sample: int, piece: Ints) -> bool:
        """Return whether a sample may be the substitute in a row of `Batches.pieces`."""
        return self._items[subset].can_replace(sample, piece, self._tools)

    def filler_of(self, subset: int, order: Order) -> Filler | None:
        """Return what fills a subset's items in an order, or None if those are samples."""
        return self._filler_of(self._items[subset].of_order(order))

    def _filler_of(self, items: Items) -> Filler | None:
        if items not in self._fillers:
            self._fillers[items] = items.open_filler(self._tools)
        return self._fillers[items]

    def _start_plan(self, placement: Placement) -> None:
        """Forget another plan's pools, and work out how much of each new one can be cached.

        A process that reads many lanes takes turns among all their pools. If those did not fit,
        each would be evicted before its next turn. So it keeps only the next items of each.
        """
        self._shuffle = placement.shuffle
        self._stretches.clear()
        in_use = 0.0
        for subset, order in zip(self._items, placement.shuffle.orders):
            filler = self._filler_of(subset.of_order(order))
            if filler is None:
                continue
            items = order.size
            if order.sliced:
                items = min(items, filler.largest_pool(order) * placement.lane_count)
            samples_per_item = subset.shape.samples_per_item
            in_use += items * (_ITEM_BYTES + samples_per_item * _SAMPLE_BYTES)
        self._cached_share = min(1.0, _POOL_BYTES / 2 / in_use)

    def _from_pools(
        self, filler: Filler, shuffle: Shuffle, position: PassPosition, entries: Ints
    ) -> Iterator[tuple[Ints, Contents]]:
        """Yield the contents of some entries of one order, as parts for `Contents.merged`."""
        places = filler.find_pools(shuffle, position)
        missing = {}
        for pool, members in places.by_pool().items():
            stretch = self._stretches.get(pool)
            if stretch and stretch.has(offsets := places.offset[members]):
                yield entries[members], stretch.contents.select(offsets - stretch.first)
            else:
                missing[pool] = members

        latest_pass = int(position.key[-1])  # the pools of earlier ones are finished
        for pools in _few_at_a_time(list(missing)):
            filled = filler.fill(shuffle, pools)
            pool_starts = starts_of([pool.size for pool in pools])[:-1]
            members = [member for pool in pools for member in missing[pool]]
            starts = pool_starts.repeat([len(missing[pool]) for pool in pools])
            yield entries[members], filled.select(starts + places.offset[members])
            for pool, start in zip(pools, pool_starts.tolist()):
                if pool.key == latest_pass:
                    kept = self._offsets_to_keep(pool, places.offset[missing[pool]])
                    contents = filled.select(start + kept).compact()
                    self._stretches[pool] = _Stretch(int(kept[0]), contents)

    def _offsets_to_keep(self, pool: Pool, wanted: Ints) -> Ints:
        """Return the part of a pool to cache: all of it, or what follows the items just wanted."""
        count = math.ceil(self._cached_share * pool.size)
        first = min(int(wanted.max()), pool.size - count)
        return np.arange(first, first + count)


def _few_at_a_time(pools: list[Pool]) -> Iterator[list[Pool]]:
    """Yield a large pool alone, and small ones together, since a small subset has many passes."""
    at_once = max(1, _ITEMS_AT_ONCE // max((pool.size for pool in pools), default=1))
    for first in range(0, len(pools), at_once):
        yield pools[first : first + at_once]


def _memory_of(contents: Contents) -> int:
    return contents.nbytes + _OBJECT_BYTES
