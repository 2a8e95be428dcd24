"""Counts the range requests of a process, by putting the start of its plan through the reader's own merging.

No shard is read. All samples of a subset are taken to be alike, and one page of its index tells what they are like.
"""

import contextlib
from collections import deque
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from shardmix.catalog.catalog import SUBSETS_AT_ONCE
from shardmix.catalog.indexing.indexes import open_index
from shardmix.errors import ShardmixError
from shardmix.formats.base import CHECK, FIELD, OFFSET, SIZE, OffsetFormat, ReadRange
from shardmix.formats.offsets import PAGE, Extents
from shardmix.plan.plan import Plan
from shardmix.read.budget import Budget
from shardmix.read.excerpts import chosen_members, file_cache_bytes
from shardmix.read.merging import FIELD_GAP, SELECTION_GAP, RangeMerger, longest_request
from shardmix.read.reader import OVERHEAD
from shardmix.read.shards import ShardTable
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Bools, Ints
from shardmix.util.threads import in_order

_SUBSET, _PAGE = FIELD, CHECK  # what these columns of a table of members hold here
_VIEWS = 3  # that are gone through. The first is not typical, as nothing is cached yet
_LOOKED_AT = 32  # subsets whose index is looked into. The others are taken to be like the largest


@dataclass(frozen=True)
class Traffic:
    """What is fetched from remote storage."""

    shard_bytes: float = 0
    index_bytes: float = 0
    requests: float = 0

    @property
    def total_bytes(self) -> float:
        return self.shard_bytes + self.index_bytes

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(own + theirs for own, theirs in zip(astuple(self), astuple(other))))


class _Typical(NamedTuple):
    """What reading a subset's samples is like. The defaults are for an index that is not in pages."""

    opening_bytes: float = 0  # of index, for each shard
    opening_requests: float = 0
    entry_bytes: float = 0  # of a page, for each sample in it. 0 if the pages come with the opening
    held: float = 1  # what a sample takes in the buffer, as a part of its stored bytes
    edge_bytes: float = (
        0  # stored before a sample's first member and after its last, which a request leaves out
    )
    # If `fields` cuts samples into ranges of their own: how many, and what part of a sample's bytes they are.
    ranges: float = 0
    picked: float = 1


def _typical(shards: ShardTable, catalog_number: int) -> _Typical:
    catalog, picker = shards.catalogs[catalog_number], shards.pickers[catalog_number]
    storage = Storage(catalog.storage_options, shards.settings)  # with counters of its own
    shard, fetched = catalog.first_shard, dict[tuple[int, int], bytes]()
    count, origin = int(catalog.rows["count"][shard]), catalog.origin(shard).offsets
    lead_bytes = catalog.format.lead_bytes if isinstance(catalog.format, OffsetFormat) else 0

    def recorded(read: ReadRange) -> ReadRange:
        return lambda start, end: (
            fetched.get((start, end)) or fetched.setdefault((start, end), read(start, end))
        )

    with contextlib.suppress(ShardmixError):  # reading reports it
        if origin is None:  # opening would download the shard
            return _Typical()
        index = open_index(catalog, shard, storage, recorded).offsets
        opening, before = storage.monitor.take(), len(fetched)
        extents = index.locate(0, min(count, index.summary.samples, PAGE))
        page_bytes = sum(map(len, list(fetched.values())[before:]))
        stored = int(np.ptp(extents.members[:, OFFSET]) + extents.members[-1, SIZE]) + lead_bytes
        members, samples = (
            chosen_members(extents, index.fields, picker)[1].reshape(-1, 4),
            len(extents.keys),
        )
        held = int((members[:, SIZE] + OVERHEAD).sum()) / stored
        typical = _Typical(
            opening.get("bytes_fetched", 0), opening.get("requests", 0), page_bytes / samples, held
        )
        typical = typical._replace(edge_bytes=_edge_bytes(extents, lead_bytes))
        if not picker.choices or stored - members[:, SIZE].sum() <= FIELD_GAP * samples:
            return typical
        merger = RangeMerger(stored)
        merger.add(members, np.zeros(len(members), np.int64), np.full(len(members), FIELD_GAP))
        found = merger.take(len(members))
        picked = sum(own.end - own.start + lead_bytes for own in found) / stored
        return typical._replace(ranges=len(found) / samples, picked=picked)
    return _Typical()


def _edge_bytes(extents: Extents, lead_bytes: int) -> float:
    following = extents.widths.cumsum()[:-1]
    last, first = extents.members[following - 1], extents.members[following]
    gaps = first[:, OFFSET] - lead_bytes - last[:, OFFSET] - last[:, SIZE]
    return max(0.0, float(np.median(gaps))) if len(gaps) else 0.0


class _DryRun:
    """Stands in for a `RangeReader`, and counts in place of fetching.

    The counts are those of `Traffic`, then the stored bytes that are spared, then the samples that they are for.
    """

    def __init__(self, shards: ShardTable, budget: Budget, typical: list[_Typical]) -> None:
        self._shards, self._typical = shards, typical
        self._ranges, self._picked = np.array([(own.ranges, own.picked) for own in typical]).T
        self._merger = RangeMerger(longest_request(budget))
        self._pages = LRUCache[tuple[int, int], float](
            file_cache_bytes(budget.offsets), lambda size: size
        )
        self.counts = np.zeros(5)

    def bring_into_view(self, subset: Ints, shard: Ints, index: Ints) -> int:
        """Returns the number of tickets that have been given out."""
        size, cut = self._shards.sample_bytes[subset], self._ranges[subset] > 0
        picked = size[cut] @ self._picked[subset[cut]]
        self.counts += picked, 0, self._ranges[subset].sum(), size[cut].sum() - picked, cut.sum()
        members = np.column_stack([subset, index * size, size, index // PAGE])[~cut]
        gap = np.where(self._shards.has_gaps[subset], SELECTION_GAP, FIELD_GAP)
        self._merger.add(members, shard[~cut], gap[~cut])
        self._load_pages(subset[cut], shard[cut], (index // PAGE)[cut])
        return self._merger.tickets

    def request(self, due: int) -> None:
        for wanted in self._merger.take(due):
            subset = int(wanted.members[0, _SUBSET])
            first, last = wanted.members[[0, -1], _PAGE].tolist()
            size = wanted.end - wanted.start
            edges = min(size, self._typical[subset].edge_bytes)
            self.counts += size - edges, 0, 1, edges, len(wanted.members)
            for page in range(first, last + 1):
                self._load_page(subset, wanted.shard, page)

    def _load_pages(self, subset: Ints, shard: Ints, page: Ints) -> None:
        for place in dict.fromkeys(zip(subset.tolist(), shard.tolist(), page.tolist())):
            self._load_page(*place)

    def _load_page(self, subset: int, shard: int, page: int) -> None:
        typical = self._typical[subset]
        self._load((shard, -1), typical.opening_bytes, typical.opening_requests)
        entries = min(PAGE, self._shards[shard].samples - page * PAGE)
        self._load((shard, page), typical.entry_bytes * int(entries), 1)

    def _load(self, key: tuple[int, int], size: float, requests: float) -> None:
        if size and not self._pages.get(key):
            self._pages[key] = min(size, self._pages.maxsize)
            self.counts += 0, size, requests, 0, 0


def dry_run(
    shards: ShardTable, plan: Plan, budget: Budget, samples: float
) -> tuple[Traffic, float]:
    """The traffic for so many `samples` of remote shards that have offsets, and the stored bytes that it spares."""
    ranged = shards.ranged
    if not samples:
        return Traffic(), 0
    typical = _typical_by_subset(shards, ranged)
    run = _DryRun(shards, budget, typical)
    stored = shards.window * shards.sample_bytes * shards.buffered
    held = np.average(np.where(ranged, [own.held for own in typical], 1), weights=stored)
    in_view = min(
        budget.view_samples,
        int(budget.view / max(held, 1e-6)) * budget.chunk_samples // budget.chunk,
    )
    chunks_in_view = max(1, -(-in_view // budget.chunk_samples))
    dues: deque[int] = deque()
    at_first, complete = run.counts.copy(), True
    for number, batches in enumerate(plan.chunks(budget.chunk_samples)):
        if number == (_VIEWS + 1) * chunks_in_view:
            complete = False
            break
        own, (shard, index) = ranged[batches.subset], shards.locate(batches)
        dues.append(run.bring_into_view(batches.subset[own], shard[own], index[own]))
        if len(dues) == chunks_in_view:
            run.request(dues.popleft())
        if number < 2 * chunks_in_view:
            at_first = run.counts.copy()
    counts = run.counts
    if complete or not counts[-1]:
        run.request(dues[-1] if dues else 0)
    else:
        later = counts - at_first if counts[-1] > at_first[-1] else counts
        counts = counts + later / later[-1] * max(0, samples - counts[-1])
    return Traffic(*counts[:3].tolist()), float(counts[3])


def _typical_by_subset(shards: ShardTable, ranged: Bools) -> list[_Typical]:
    weights = np.bincount(shards.catalog_of, shards.window * ranged)
    largest = [number for number in np.argsort(-weights)[:_LOOKED_AT].tolist() if weights[number]]
    found = dict(
        zip(largest, in_order(lambda number: _typical(shards, number), largest, SUBSETS_AT_ONCE))
    )
    return [found.get(number, found[largest[0]]) for number in shards.catalog_of.tolist()]
