"""Counts a process's range requests, by putting the start of its plan through the real merging.

No shard is read. All samples of a catalog are taken to be alike, and one page of its index tells
what they are like.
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
from shardmix.formats.base import OFFSET, SIZE, Extents, ReadRange
from shardmix.formats.packed_pages import PAGE
from shardmix.formats.tables import BytesTable
from shardmix.plan.plan import Plan
from shardmix.read import merging
from shardmix.read.budget import Budget
from shardmix.read.index_pages import file_cache_bytes, picked_members
from shardmix.read.index_records import RecordCache, shards_with_records
from shardmix.read.shards import Access, ShardTable, index_of, sample_ids, shard_of
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Floats, Ints, runs
from shardmix.util.threads import ThreadPool, in_order

_LOOKAHEADS = 4  # that are gone through. The first two are not typical, as little is cached yet
_LOOKED_AT = 32  # catalogs whose index is looked into. The others are taken to be like the largest
_HEADER = -1  # as the number of a page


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
        return Traffic(*map(sum, zip(astuple(self), astuple(other))))


class _Typical(NamedTuple):
    """What reading a catalog's samples is like. The defaults are for an index without pages.

    Attributes:
        header_bytes: What opening a shard's index fetches.
        header_requests: Its requests.
        entry_bytes: A page's bytes for each of its samples, or 0 if it comes with the header.
        held: What a sample takes in the buffer, as a part of its stored bytes.
        picked: The same for its picked members alone.
        edge_bytes: What is stored before a sample's first member and after its last.
        lead_bytes: What is fetched before a member. It is not counted in `edge_bytes`.
        requests: A sample's requests if `fields` cuts samples apart, and otherwise 0.
        fetched: The part of its stored bytes that those requests fetch.
    """

    header_bytes: float = 0
    header_requests: float = 0
    entry_bytes: float = 0
    held: float = 1
    picked: float = 1
    edge_bytes: float = 0
    lead_bytes: float = 0
    requests: float = 0
    fetched: float = 1


def _typical(shards: ShardTable, catalog_number: int) -> _Typical:
    catalog = shards.catalogs[catalog_number]
    shard = shards[shards.first_shard_of(catalog_number) + catalog.first_shard]
    if catalog.origin(shard.number).offsets is None:  # opening the index would download the shard
        return _Typical()
    storage = Storage(catalog.storage_options, shards.settings)  # with counters of its own
    fetched: dict[tuple[int, int], bytes] = {}

    def recorded(read: ReadRange) -> ReadRange:
        def read_once(start: int, end: int) -> bytes:
            if (start, end) not in fetched:
                fetched[start, end] = read(start, end)
            return fetched[start, end]

        return read_once

    with contextlib.suppress(ShardmixError):  # reading reports it
        index = open_index(catalog, shard.number, storage, recorded).offsets
        header = storage.monitor.take()
        header_reads = len(fetched)
        extents = index.locate(0, min(shard.samples, index.summary.samples, PAGE))
        page_bytes = sum(map(len, list(fetched.values())[header_reads:]))
        members = picked_members(extents, index.fields, shard.picker)[1].reshape(-1, 4)
        lead_bytes = shard.offset_format.lead_bytes
        return _of_members(extents, members, lead_bytes, bool(shard.picker.choices))._replace(
            header_bytes=header.get("bytes_fetched", 0),
            header_requests=header.get("requests", 0),
            entry_bytes=page_bytes / len(extents.keys),
        )
    return _Typical()


def _of_members(extents: Extents, members: Ints, lead_bytes: int, picks_fields: bool) -> _Typical:
    """Describe the samples of a page, given the `members` that are picked of them."""
    samples = len(extents.keys)
    stored = int(np.ptp(extents.members[:, OFFSET]) + extents.members[-1, SIZE]) + lead_bytes
    picked = int(members[:, SIZE].sum())
    typical = _Typical(
        held=(picked + samples * BytesTable.overhead(len(members) / samples)) / stored,
        picked=picked / stored,
        edge_bytes=_edge_bytes(extents, lead_bytes),
        lead_bytes=lead_bytes,
    )
    if not picks_fields or stored - picked <= merging.FIELD_GAP * samples:
        return typical
    one_run = np.zeros(len(members), np.int64)
    requests = merging.requests_for(members, one_run, one_run + merging.FIELD_GAP, stored)
    fetched = int((requests.end - requests.start + lead_bytes).sum())
    return typical._replace(requests=len(requests.start) / samples, fetched=fetched / stored)


def _edge_bytes(extents: Extents, lead_bytes: int) -> float:
    first_members = extents.widths.cumsum()[:-1]
    last, following = extents.members[first_members - 1], extents.members[first_members]
    gaps = following[:, OFFSET] - lead_bytes - last[:, OFFSET] - last[:, SIZE]
    return max(0.0, float(np.median(gaps))) if len(gaps) else 0.0


@dataclass
class _Counts:
    shard_bytes: float = 0
    index_bytes: float = 0
    requests: float = 0
    spared_bytes: float = 0  # of the samples, which need not be fetched
    samples: float = 0

    def as_array(self) -> Floats:
        return np.array(astuple(self))


class _DryRun:
    """Stands in for the buffer and a `RangeFetcher`, and counts in place of fetching."""

    def __init__(self, shards: ShardTable, budget: Budget, typical: list[_Typical]) -> None:
        self.counts = _Counts()
        self._shards = shards
        self._budget = budget
        self._typical = typical
        self._by_catalog = _Typical._make(np.array(typical).T)  # with an array in each attribute
        self._sample_bytes = shards.most_by_catalog(shards.sample_bytes)
        self._edge_bytes = np.add(self._by_catalog.edge_bytes, self._by_catalog.lead_bytes).astype(
            np.int64
        )
        self._gaps = merging.allowed_gaps(shards, self._sample_bytes * self._by_catalog.picked)
        self._pages = LRUCache[tuple[int, int], float](file_cache_bytes(budget.index_bytes), float)
        no_requests = ThreadPool(1)
        no_requests.shutdown()  # so it cancels all that it is given
        self._records = RecordCache(shards, budget.index_bytes, no_requests)
        self._has_records = shards_with_records(shards)
        self._lookahead: deque[tuple[Ints, float]] = deque()  # each chunk's ids and bytes
        self._chunk_samples: deque[int] = deque()
        self._missing = np.empty(0, np.int64)

    @property
    def is_full(self) -> bool:
        nbytes = sum(nbytes for _, nbytes in self._lookahead)
        return self._budget.fills_lookahead(sum(self._chunk_samples), nbytes)

    def __len__(self) -> int:
        return len(self._lookahead)

    def add_chunk(self, source: Ints, ids: Ints) -> None:
        shards = self._shards
        held = np.take(self._by_catalog.held, shards.catalog_of[source])
        nbytes = float(held * shards.is_buffered[source] @ shards.sample_bytes[source])
        ids = ids[shards.access[source] == Access.RANGES]
        self.counts.samples += len(ids)
        # The buffer has each sample once, however many chunks of the lookahead want it.
        known = np.concatenate([ids[:0], *(earlier for earlier, _ in self._lookahead)])
        new_ids = np.setdiff1d(ids, known)
        self._missing = np.concatenate([self._missing, new_ids])
        self._count_records(ids[np.isin(ids, new_ids) & self._has_records[shard_of(ids)]])
        self._lookahead.append((ids, nbytes))
        self._chunk_samples.append(len(source))

    def _count_records(self, ids: Ints) -> None:
        """Count the requests for the index records of some samples, given in planned order."""
        lookups = [ids]
        if not self._records.requests:  # a reader starts with a few small chunks
            lookups = np.split(ids, [len(ids) // 64, len(ids) // 8])
        self.counts.requests -= self._records.requests
        self.counts.index_bytes -= self._records.requested_bytes
        for lookup in lookups:
            self._records.look_up(np.sort(lookup))
        self.counts.requests += self._records.requests
        self.counts.index_bytes += self._records.requested_bytes

    def fetch_first_chunk(self) -> None:
        self._chunk_samples.popleft()
        is_due = np.isin(self._missing, self._lookahead.popleft()[0])
        if not is_due.any():
            return
        catalog = self._shards.catalog_numbers(shard_of(self._missing))
        size = self._sample_bytes[catalog]
        start = index_of(self._missing) * size
        end = start + size - self._edge_bytes[catalog]
        spans = merging.SampleSpans(self._missing, start, end, self._gaps[catalog])
        chosen, run = merging.due_with_neighbours(spans, is_due, self._budget.longest_range)
        first, lengths = runs(run)
        first_ids = self._missing[chosen[first]].tolist()
        last_ids = self._missing[chosen[first + lengths - 1]].tolist()
        for arguments in zip(
            catalog[chosen[first]].tolist(), first_ids, last_ids, lengths.tolist()
        ):
            self._count_run(*arguments)
        self._missing = np.delete(self._missing, chosen)

    def _count_run(self, catalog: int, first_id: int, last_id: int, samples: int) -> None:
        typical = self._typical[catalog]
        if typical.requests:
            size = samples * self._sample_bytes[catalog]
            spared = size * (1 - typical.fetched)
            self.counts.requests += samples * typical.requests
        else:
            size = (last_id + 1 - first_id) * self._sample_bytes[catalog]
            spared = min(size, typical.edge_bytes)
            self.counts.requests += 1
        self.counts.shard_bytes += size - spared
        self.counts.spared_bytes += spared

        shard = shard_of(first_id)
        if self._has_records[shard]:
            return
        self._load((shard, _HEADER), typical.header_bytes, typical.header_requests)
        for page in range(index_of(first_id) // PAGE, index_of(last_id) // PAGE + 1):
            entries = min(PAGE, self._shards[shard].samples - page * PAGE)
            self._load((shard, page), typical.entry_bytes * entries, 1)

    def _load(self, page: tuple[int, int], size: float, requests: float) -> None:
        if size and not self._pages.get(page):
            self._pages[page] = min(size, self._pages.maxsize)
            self.counts.index_bytes += size
            self.counts.requests += requests


def dry_run(
    shards: ShardTable, plan: Plan, budget: Budget, samples: float
) -> tuple[Traffic, float]:
    """Return the traffic for so many `samples` of `Access.RANGES`, and the bytes that it spares."""
    if not samples:
        return Traffic(), 0
    run = _DryRun(shards, budget, _typical_by_catalog(shards))
    warm = run.counts.as_array()  # the counts once the caches are warm
    lookaheads = 0.0
    for batches in map(shards.open_expander().expand, plan.chunks(budget.chunk_samples)):
        run.add_chunk(batches.subset, sample_ids(*shards.locate(batches)))
        while len(run) and run.is_full:
            lookaheads += 1 / len(run)
            run.fetch_first_chunk()
        if lookaheads <= 1:
            warm = run.counts.as_array()
        elif lookaheads >= _LOOKAHEADS - 1 and run.counts.samples > warm[-1]:
            # The rest of the epoch is taken to be like what has come since then.
            counts = run.counts.as_array()
            counts += (counts - warm) / (counts - warm)[-1] * max(0, samples - counts[-1])
            return Traffic(*counts[:3].tolist()), float(counts[3])
        elif lookaheads >= _LOOKAHEADS:
            break
    while len(run):
        run.fetch_first_chunk()
    counts = run.counts.as_array() * max(1, samples / max(1, run.counts.samples))
    return Traffic(*counts[:3].tolist()), float(counts[3])


def _typical_by_catalog(shards: ShardTable) -> list[_Typical]:
    subsets = slice(len(shards.subsets))
    windows = (shards.window * (shards.access == Access.RANGES))[subsets]
    weights = np.bincount(shards.catalog_of[subsets], windows, len(shards.catalogs))
    largest = [number for number in np.argsort(-weights)[:_LOOKED_AT].tolist() if weights[number]]
    found = in_order(lambda number: _typical(shards, number), largest, SUBSETS_AT_ONCE)
    typical = dict(zip(largest, found))
    return [
        typical.get(number, typical[largest[0]]) if weight else _Typical()
        for number, weight in enumerate(weights.tolist())
    ]
