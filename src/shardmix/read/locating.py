"""Looks up where requested samples lie, for the readers that enter shards in the middle."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.errors import ShardmixError
from shardmix.formats.base import FIELD, SIZE, Summary
from shardmix.formats.offsets import PAGE
from shardmix.read.excerpts import Excerpt, Excerpts
from shardmix.read.fields import UNPARSED, Column
from shardmix.read.reader import OVERHEAD, RawBatch, SampleRequest, sample_ids
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, runs, starts_of
from shardmix.util.progress import Progress
from shardmix.util.threads import Job, ThreadPool, wait_with_progress


@dataclass
class MemberTable:
    """A request's members, ordered by batch, column and row, so that each column of a batch is one slice."""

    sample: Ints  # within the request
    table: Ints  # with a column's number as the FIELD, which is 0 for a whole sample
    rows: list[int]  # within the batch
    bounds: list[int]  # batch i has the members bounds[i] to bounds[i + 1]
    spans: list[list[tuple[Column, int, int]]]  # for each batch, its columns' slices
    keys: list[str]  # for each of the request's samples
    failures: dict[int, dict[int, ShardmixError]]  # by batch and row
    summaries: dict[int, Summary]  # by shard
    costs: list[
        int
    ]  # the bytes that the batches before each batch hold once they are fetched, and then all


class Lookup:
    """A request whose excerpts are being loaded. Its samples that share a page of an index are one visit to it."""

    def __init__(
        self,
        request: SampleRequest,
        order: Ints,
        visits: Ints,
        excerpts: list[Job[Excerpt]],
        excerpt_bytes: int,
        slow: bool,
    ) -> None:
        self.request = request
        self.excerpt_bytes = (
            excerpt_bytes  # that were loaded for it, until its members are gathered
        )
        self.first_ticket: int | None = None  # of its members, once a `RangeReader` has it in view
        self._order, self._visits, self._excerpts = order, visits, excerpts
        self._title = "Indexing shards that have only counts" if slow else None
        self._members: MemberTable | None = None

    @property
    def members(self) -> MemberTable:
        """Waits for the excerpts. A `cached_property` would hold a lock meanwhile that all instances share."""
        self._members = self._members or self._gather()
        return self._members

    def _gather(self) -> MemberTable:
        with Progress(self._title, len(self._excerpts)) as progress:
            excerpts = [wait_with_progress(excerpt, progress) for excerpt in self._excerpts]
        request, order, edges = self.request, self._order, self._visits.tolist()
        self._excerpts, self.excerpt_bytes = [], 0
        lengths = np.diff(self._visits)
        within = request.index[order] - np.repeat(
            [excerpt.first or 0 for excerpt in excerpts], lengths
        ).astype(np.int64)
        widths, keys = np.zeros(len(order), np.int64), np.empty(len(order), object)
        tables: list[NDArray[np.integer]] = [np.empty((0, 4), np.int64)]
        failed: dict[int, ShardmixError] = {}
        for excerpt, start, stop in zip(excerpts, edges, edges[1:]):
            own = np.arange(stop - start) if excerpt.first is None else within[start:stop]
            if excerpt.beyond is not None:
                own = own[own < len(excerpt.keys)]
                failed.update(
                    dict.fromkeys(order[start + len(own) : stop].tolist(), excerpt.beyond)
                )
                stop = start + len(own)
            keys[start:stop] = excerpt.keys[own]
            members, widths[start:stop] = excerpt.members_of(own)
            tables.append(members.reshape(-1, 4))
        table = np.concatenate(tables, dtype=np.int64)
        columns = _number_columns(table, excerpts, [len(own) for own in tables[1:]])
        in_order = np.empty_like(keys)
        in_order[order] = keys
        shards = request.shard[order[self._visits[:-1]]].tolist()
        summaries = {
            shard: excerpt.summary for shard, excerpt in zip(shards, excerpts) if excerpt.summary
        }
        return _by_column(
            request, np.repeat(order, widths), table, columns, in_order.tolist(), failed, summaries
        )

    def put_keys(self, batch: int, raw: RawBatch) -> None:
        """Put a batch's keys into `raw`, and the failures of the samples that could not be located."""
        members, (start, stop) = self.members, self.request.bounds[batch : batch + 2].tolist()
        raw.put_keys(self.request.row[start:stop].tolist(), members.keys[start:stop])
        if batch in members.failures:
            raw.failures.update(members.failures[batch])


def _number_columns(table: Ints, excerpts: list[Excerpt], lengths: list[int]) -> list[Column]:
    """Each excerpt numbers its columns in its own way. Give the table one numbering, and return that."""
    numbers = {UNPARSED: 0}
    places: dict[tuple[Column, ...], int] = {}
    lookup: list[int] = []
    for columns in dict.fromkeys(excerpt.columns for excerpt in excerpts):
        places[columns] = len(lookup)
        lookup += [numbers.setdefault(column, len(numbers)) for column in columns]
    if lookup:
        place = np.repeat([places[excerpt.columns] for excerpt in excerpts], lengths)
        table[:, FIELD] = np.array(lookup)[place + table[:, FIELD]]
    return list(numbers)


def _by_column(
    request: SampleRequest,
    sample: Ints,
    table: Ints,
    columns: list[Column],
    keys: list[str],
    failed: dict[int, ShardmixError],
    summaries: dict[int, Summary],
) -> MemberTable:
    batches = len(request.bounds) - 1
    batch_of = np.repeat(np.arange(batches), np.diff(request.bounds))
    span = batch_of[sample] * len(columns) + table[:, FIELD]
    order = np.argsort(span * len(batch_of) + sample)
    sample, span, table = sample[order], span[order], table.take(order, 0)
    first, lengths = runs(span)
    spans: list[list[tuple[Column, int, int]]] = [[] for _ in range(batches)]
    for number, start, length in zip(span[first].tolist(), first.tolist(), lengths.tolist()):
        spans[number // len(columns)].append(
            (columns[number % len(columns)], start, start + length)
        )
    failures: defaultdict[int, dict[int, ShardmixError]] = defaultdict(dict)
    for number, error in failed.items():
        failures[int(batch_of[number])][int(request.row[number])] = error
    bounds = starts_of(np.bincount(batch_of[sample], minlength=batches)).tolist()
    costs = starts_of(table[:, SIZE] + OVERHEAD)[bounds].tolist()
    return MemberTable(
        sample, table, request.row[sample].tolist(), bounds, spans, keys, failures, summaries, costs
    )


class _Visit(NamedTuple):
    """The samples of a request that share a page of a shard's index."""

    shard: int
    page_start: int
    page_stop: int
    first: int  # the lowest of their indexes in the shard
    stop: int  # past the highest
    margin: int  # the neighbours on either side that later chunks may want


class Locator:
    """Finds the byte ranges of samples in their shards' indexes, which it reads in `pool` and keeps within `budget`."""

    def __init__(self, shards: ShardTable, budget: int, pool: ThreadPool) -> None:
        self._excerpts = Excerpts(shards, budget, pool)
        self._ungathered: list[Lookup] = []
        self._unindexed = np.array(
            [subset.catalog.unindexed_bytes > 0 for subset in shards.subsets]
        )
        # How far apart the samples of one of the shuffle's blocks are stored.
        stretch = np.ceil(shards.block * shards.spread).astype(np.int64)
        self._stretch = stretch if shards.settings.shuffle else np.full(len(stretch), PAGE)

    def start(self, request: SampleRequest) -> Lookup:
        """Start loading the excerpts that a request needs, the most urgent first."""
        order = np.argsort(sample_ids(request.shard, request.index))
        index = request.index[order]
        visits, first, lengths = self._visits(request.subset[order], request.shard[order], index)
        soonest = np.minimum.reduceat(order, first) if len(first) else first
        excerpts: list[Any] = [None] * len(visits)
        # Look-ups hold on to their excerpts until they are gathered, even to those that the cache has dropped.
        self._ungathered = [lookup for lookup in self._ungathered if lookup.excerpt_bytes]
        limit, held = self._excerpts.limit, 0
        room = min(limit, 2 * limit - sum(lookup.excerpt_bytes for lookup in self._ungathered))
        for number in np.argsort(soonest).tolist():
            visit = visits[number]
            page, wanted = range(visit.page_start, visit.page_stop), range(visit.first, visit.stop)
            excerpts[number] = self._excerpts.find(visit.shard, page, wanted)
            if excerpts[number] is None:
                samples = self._excerpts.worth_loading(visit.shard, page, wanted, visit.margin)
                if held + self._excerpts.size_of(samples) <= room:
                    held += self._excerpts.size_of(samples)
                    excerpts[number] = self._excerpts.load(visit.shard, page, samples)
                else:
                    excerpts[number] = self._excerpts.load_only(
                        visit.shard, index[first[number] :][: lengths[number]]
                    )
        slow = bool(self._unindexed[request.subset].any())
        lookup = Lookup(request, order, starts_of(lengths), excerpts, held, slow)
        self._ungathered.append(lookup)
        return lookup

    def _visits(self, subset: Ints, shard: Ints, index: Ints) -> tuple[list[_Visit], Ints, Ints]:
        """The visits of samples that are in stored order, with each one's first sample and number of samples."""
        page_start = index - index % PAGE
        first, lengths = runs(shard, page_start)
        low, high, subset = index[first], index[first + lengths - 1] + 1, subset[first]
        # Later chunks want the rest of the shuffle's block, which may lie on either side of what this one wants.
        margin = np.maximum(self._stretch[subset] - (high - low), self._stretch[subset] // 8)
        columns = shard[first], page_start[first], page_start[first] + PAGE, low, high, margin
        return list(map(_Visit._make, np.column_stack(columns).tolist())), first, lengths

    def forget_lookups(self) -> None:
        """For when none of those that were started will be gathered."""
        self._ungathered.clear()

    def close(self) -> None:
        self.forget_lookups()
        self._excerpts.clear()


def put_values(
    shards: ShardTable,
    raw: RawBatch,
    column: Column,
    rows: list[int],
    values: list[Any],
    faulty: bool,
) -> None:
    """Put a column's values into a batch. With `faulty`, errors may stand among them."""
    for row, value in zip(rows, values) if faulty else ():
        if isinstance(value, ShardmixError):
            raw.failures.setdefault(row, shards.with_shard_name(int(raw.shard[row]), value))
    raw.put(column, rows, values)
