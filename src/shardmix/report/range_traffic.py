"""Counts the requests of a `RangeFetcher`, with its own merging and its own cache of records.

No shard is read. All samples of a catalog are taken to be alike, and one page of its index tells
what they are like.
"""

import contextlib
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from shardmix.catalog.indexing.indexes import open_index
from shardmix.errors import ShardmixError
from shardmix.formats.base import OFFSET, SIZE, Extents, ReadRange
from shardmix.formats.packed_pages import PAGE
from shardmix.formats.tables import BytesTable
from shardmix.read import merging
from shardmix.read.budget import Budget
from shardmix.read.index_pages import file_cache_bytes, picked_members
from shardmix.read.index_records import RecordCache, shards_with_records
from shardmix.read.shards import ShardTable, index_of, shard_of
from shardmix.report.dry_run import Traffic
from shardmix.report.examples import by_example
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Bools, Floats, Ints, runs
from shardmix.util.threads import ThreadPool

_HEADER = -1  # as the number of a page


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


class RangeCounter:
    """The `FetchCounter` for some sources of `Access.RANGES`."""

    def __init__(self, shards: ShardTable, budget: Budget, is_counted: Bools) -> None:
        self._shards = shards
        self._budget = budget
        self._typical = by_example(shards, is_counted, _typical, _Typical())
        self._by_catalog = _Typical._make(np.array(self._typical).T)  # with arrays as attributes
        self._sample_bytes = shards.most_by_catalog(shards.sample_bytes)
        around = np.add(self._by_catalog.edge_bytes, self._by_catalog.lead_bytes)
        self._member_span = self._sample_bytes - around.astype(np.int64)
        self._gaps = merging.allowed_gaps(shards, self._sample_bytes * self._by_catalog.picked)
        self._pages = LRUCache[tuple[int, int], float](file_cache_bytes(budget.index_bytes), float)
        no_requests = ThreadPool(1)
        no_requests.shutdown()  # so it cancels all that it is given
        self._records = RecordCache(shards, budget.index_bytes, no_requests)
        self._has_records = shards_with_records(shards)

    @property
    def held_bytes(self) -> Floats:
        """What a sample of each source takes in the buffer."""
        shards = self._shards
        held = np.take(self._by_catalog.held, shards.catalog_of)
        return held * shards.is_buffered * shards.sample_bytes

    def fetch(self, missing: Ints, is_due: Bools, new_ids: Ints) -> tuple[Ints, Traffic]:
        index = self._look_up(new_ids[self._has_records[shard_of(new_ids)]])
        if not is_due.any():
            return missing[:0], index
        first, lengths = runs(shard_of(missing))
        catalog = self._shards.catalog_numbers(shard_of(missing[first])).repeat(lengths)
        start = index_of(missing) * self._sample_bytes[catalog]
        end = start + self._member_span[catalog]
        spans = merging.SampleSpans(missing, start, end, self._gaps[catalog])
        fetched, run = merging.due_with_neighbours(spans, is_due, self._budget.longest_range)
        first, lengths = runs(run)
        first_ids = missing[fetched[first]]
        last_ids = missing[fetched[first + lengths - 1]]
        index += self._load_pages(first_ids, last_ids)
        return fetched, index + self._request(first_ids, last_ids, lengths)

    def _look_up(self, ids: Ints) -> Traffic:
        """Count the requests for the index records of some samples in stored order."""
        records = self._records
        earlier_requests, earlier_bytes = records.requests, records.requested_bytes
        records.look_up(ids)
        size = records.requested_bytes - earlier_bytes
        return Traffic(index_bytes=size, requests=records.requests - earlier_requests)

    def _request(self, first_ids: Ints, last_ids: Ints, samples: Ints) -> Traffic:
        """Count the requests for some runs of neighbours, each with so many wanted `samples`."""
        catalog = self._shards.catalog_numbers(shard_of(first_ids))
        requests_each = np.take(self._by_catalog.requests, catalog)
        is_cut_apart = requests_each > 0
        passed = np.where(is_cut_apart, samples, last_ids + 1 - first_ids)
        passed_bytes = passed * self._sample_bytes[catalog]
        size = np.where(
            is_cut_apart,
            passed_bytes * np.take(self._by_catalog.fetched, catalog),
            np.maximum(0, passed_bytes - np.take(self._by_catalog.edge_bytes, catalog)),
        )
        requests = np.where(is_cut_apart, samples * requests_each, 1)
        return Traffic(float(size.sum()), 0, float(requests.sum()), float(passed_bytes.sum()))

    def _load_pages(self, first_ids: Ints, last_ids: Ints) -> Traffic:
        """Count what some runs of neighbours take from indexes that have no records."""
        has_pages = ~self._has_records[shard_of(first_ids)]
        size = requests = 0.0
        for first_id, last_id in zip(first_ids[has_pages].tolist(), last_ids[has_pages].tolist()):
            shard = shard_of(first_id)
            typical = self._typical[self._shards.catalog_number(shard)]
            loads = [(_HEADER, typical.header_bytes, typical.header_requests)]
            for page in range(index_of(first_id) // PAGE, index_of(last_id) // PAGE + 1):
                entries = min(PAGE, self._shards[shard].samples - page * PAGE)
                loads.append((page, typical.entry_bytes * entries, 1))
            for page, page_bytes, page_requests in loads:
                if page_bytes and not self._pages.get((shard, page)):
                    self._pages[shard, page] = min(page_bytes, self._pages.maxsize)
                    size += page_bytes
                    requests += page_requests
        return Traffic(index_bytes=size, requests=requests)
