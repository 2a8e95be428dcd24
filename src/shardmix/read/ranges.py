"""Fetches samples of remote, indexed shards by concurrent range requests."""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardmix.errors import ShardmixError
from shardmix.formats.base import FIELD, OFFSET, SIZE
from shardmix.formats.tables import BytesTable, SampleBlock
from shardmix.read import merging
from shardmix.read.budget import Budget
from shardmix.read.buffer import ReadBuffer
from shardmix.read.fetcher import Quota, Turn, put_picked, submit_or_abort
from shardmix.read.locating import IndexLookup, Located, Locator
from shardmix.read.merging import SampleSpans
from shardmix.read.shards import Shard, ShardTable, sample_ids, shard_of
from shardmix.util.allocator import room_for
from shardmix.util.arrays import (
    Ints,
    Objects,
    ceil_div,
    objects,
    places_by_value,
    ranges,
    runs,
    starts_of,
)
from shardmix.util.threads import ThreadPool


class _Samples(NamedTuple):
    """Samples that are located. The arrays have an entry for each."""

    located: Located
    sizes: Ints  # the stored bytes of its members
    spans: SampleSpans

    @property
    def nbytes(self) -> Ints:
        return self.sizes + BytesTable.overhead(self.located.widths)

    def take(self, positions: Ints) -> "_Samples":
        located = self.located.take(positions)
        return _Samples(located, self.sizes[positions], self.spans.take(positions))

    @classmethod
    def concatenate(cls, parts: Sequence["_Samples"]) -> "_Samples":
        located, sizes, spans = map(list, zip(*parts))
        return cls(
            Located.concatenate(located), np.concatenate(sizes), SampleSpans.concatenate(spans)
        )


@dataclass(eq=False)
class RangeLookup:
    """Where the newly wanted samples of a chunk lie. `finish_lookup` sets the `samples`."""

    pending: IndexLookup | None
    samples: _Samples = field(init=False)

    def positions_in(self, shards: Ints) -> Ints:
        """Return the positions of those `samples` that are in any of some shards."""
        ids = self.samples.spans.ids
        first = ids.searchsorted(sample_ids(shards, 0))
        return ranges(first, ids.searchsorted(sample_ids(shards + 1, 0)) - first)


class _Download:
    """Some samples whose requests are under way. They go into the buffer together."""

    def __init__(self, samples: _Samples, member_order: Ints, requests: int) -> None:
        self.samples = samples
        self.member_order = member_order
        self.values: list[bytes | ShardmixError | None] = [None] * len(member_order)
        self.open_requests = requests


class _Request(NamedTuple):
    download: _Download
    shard: Shard
    start: int
    length: int
    members: Ints
    first_value: int  # the position of its first member in the download's values


class RangeFetcher:
    """The `Fetcher` for `Access.RANGES`.

    Many threads make requests, and one cuts the answers into members. Each member gets bytes of
    its own, so that memory comes back as chunks are delivered. They all come from that one thread,
    because glibc keeps much of each thread's peak (see `room_for`).
    """

    def __init__(self, shards: ShardTable, buffer: ReadBuffer, budget: Budget) -> None:
        self._shards = shards
        self._buffer = buffer
        self._budget = budget
        concurrency = shards.settings.network.concurrency
        connections = threading.Semaphore(concurrency)
        self._request_pool = ThreadPool(concurrency, "shardmix-fetch", connections)
        # A window's index pages are asked for in one burst, long before they are needed. They
        # leave half of the connections to the samples.
        self._index_pool = ThreadPool(ceil_div(concurrency, 2), "shardmix-index", connections)
        self._unpack_pool = ThreadPool(1, "shardmix-unpack")
        self._in_flight = Quota(budget.in_flight_bytes)
        self._locator = Locator(shards, budget.index_bytes, self._index_pool)

    def look_up(self, ids: Ints) -> RangeLookup:
        return RangeLookup(self._locator.start(ids))

    def finish_lookup(self, lookup: RangeLookup) -> None:
        assert lookup.pending is not None
        located, errors = lookup.pending.result()
        lookup.pending = None
        sizes = located.sizes()
        self._buffer.expect(located.ids, sizes + BytesTable.overhead(located.widths))
        for positions, error in errors:
            self._buffer.fail(located.ids[positions], error)
        if not located.widths.all():  # these have none of the picked fields, or have failed
            is_empty = located.widths == 0
            self._put(located.take(np.flatnonzero(is_empty)), sizes[is_empty], objects([]))
            located, sizes = located.take(np.flatnonzero(~is_empty)), sizes[~is_empty]
        lookup.samples = _Samples(located, sizes, self._spans(located, sizes))

    def _spans(self, located: Located, sizes: Ints) -> SampleSpans:
        first_members = starts_of(located.widths)[:-1]
        offsets = located.members[:, OFFSET]
        start = np.minimum.reduceat(offsets, first_members)
        end = np.maximum.reduceat(offsets + located.members[:, SIZE], first_members)
        catalog = self._shards.catalog_numbers(shard_of(located.ids))
        catalogs = len(self._shards.catalogs)
        samples = np.maximum(1, np.bincount(catalog, minlength=catalogs))
        picked_bytes = np.bincount(catalog, sizes, catalogs) / samples
        gap = merging.allowed_gaps(self._shards, picked_bytes)[catalog]
        return SampleSpans(located.ids, start, end, gap)

    def fetch(self, due_ids: Ints, turn: Turn, lookups: Sequence[RangeLookup]) -> None:
        chosen, order, run = self._choose(due_ids, turn, lookups)
        nbytes = chosen.nbytes[order]
        for part in self._split(nbytes, run):
            if not turn.is_urgent:
                self._buffer.wait_for_room(int(nbytes[part].sum()))
            if self._buffer.is_interrupted:
                return
            samples = chosen.take(order[part])
            self._buffer.request(samples.located.ids)
            self._download(samples, run[part])

    def _choose(
        self, due_ids: Ints, turn: Turn, lookups: Sequence[RangeLookup]
    ) -> tuple[_Samples, Ints, Ints]:
        """Choose the samples to fetch now, by the spans in the shards that have due ones.

        Returns:
            The samples, their positions in stored order, and the run at each of those.
        """
        shards = shard_of(due_ids)
        due_shards = shards[runs(shards)[0]]
        near = [(lookup.samples, lookup.positions_in(due_shards)) for lookup in lookups]
        spans = SampleSpans.concatenate([samples.spans.take(at) for samples, at in near])
        due = self._buffer.due_if_missing(spans.ids)
        candidates = np.flatnonzero(due <= turn.last_chunk)
        is_due = due[candidates] <= turn.due_chunk
        longest = self._budget.longest_range
        positions, run = merging.due_with_neighbours(spans.take(candidates), is_due, longest)
        in_stored_order = candidates[positions]

        is_chosen = np.zeros(len(due), bool)
        is_chosen[in_stored_order] = True
        by_lookup = np.split(is_chosen, starts_of([len(at) for _, at in near])[1:-1])
        parts = [samples.take(at[is_taken]) for (samples, at), is_taken in zip(near, by_lookup)]
        return _Samples.concatenate(parts), starts_of(is_chosen)[in_stored_order], run

    def _split(self, nbytes: Ints, run: Ints) -> list[Ints]:
        """Cut the chosen samples into downloads of whole runs, which start as room comes free."""
        budget = self._budget
        first, lengths = runs(run)
        download_of_run = starts_of(nbytes)[first] // max(budget.longest_range, budget.chunk_bytes)
        return [part for _, part in places_by_value(np.repeat(download_of_run, lengths))]

    def _download(self, samples: _Samples, run: Ints) -> None:
        located = samples.located
        sample = np.repeat(np.arange(len(located.ids)), located.widths)
        gap = samples.spans.gap[sample]
        longest = self._budget.longest_range
        requests = merging.requests_for(located.members, run[sample], gap, longest)
        members = located.members.take(requests.order, 0)
        download = _Download(samples, requests.order, len(requests.start))
        shard_numbers = shard_of(located.ids)[sample[requests.order[requests.bounds[:-1]]]]
        for number, start, end, (first, stop) in zip(
            shard_numbers.tolist(),
            requests.start.tolist(),
            requests.end.tolist(),
            itertools.pairwise(requests.bounds.tolist()),
        ):
            shard = self._shards[number]
            start = max(0, start - shard.offset_format.lead_bytes)
            request = _Request(download, shard, start, end - start, members[first:stop], first)
            self._in_flight.acquire(request.length)
            room = room_for(request.length)
            submit_or_abort(self._request_pool, self._buffer, self._read, request, room)

    def _read(self, request: _Request, room: memoryview) -> None:
        shard = request.shard
        data: memoryview | ShardmixError
        try:
            data = shard.storage.read_into(shard.url, request.start, room, shard.size)
        except ShardmixError as error:
            data = error.with_traceback(None)
        except BaseException:
            self._in_flight.release(request.length)
            raise
        submit_or_abort(self._unpack_pool, self._buffer, self._unpack, request, data)

    def _unpack(self, request: _Request, data: memoryview | ShardmixError) -> None:
        values: Sequence[bytes | ShardmixError]
        try:
            if isinstance(data, ShardmixError):
                values = [data] * len(request.members)
            else:
                values = request.shard.offset_format.unpack(data, request.start, request.members)
        finally:
            self._in_flight.release(request.length)
        download = request.download
        download.values[request.first_value : request.first_value + len(values)] = values
        download.open_requests -= 1
        if not download.open_requests:
            by_member = np.empty(len(download.values), object)
            by_member[download.member_order] = objects(download.values)
            self._put(download.samples.located, download.samples.sizes, by_member)

    def _put(self, located: Located, sizes: Ints, values: Objects) -> None:
        """Put samples into the buffer, given the bytes or the error of each member."""
        sample = np.repeat(np.arange(len(located.ids)), located.widths)
        shard = shard_of(located.ids)
        is_whole = np.ones(len(located.ids), bool)
        if set(map(type, values.tolist())) - {bytes}:
            for position, value in zip(sample.tolist(), values):
                if isinstance(value, ShardmixError):
                    error = self._shards.with_shard_name(int(shard[position]), value)
                    self._buffer.fail(located.ids[position : position + 1], error)
                    is_whole[position] = False
        fields = {}
        for number, members in places_by_value(located.members[:, FIELD]):
            name = located.columns[number].field
            if name not in fields:
                fields[name] = np.empty(len(located.ids), object)
            fields[name][sample[members]] = values[members]
        block = SampleBlock(located.ids, BytesTable(located.keys, fields, sizes))
        alike = self._shards.alike[self._shards.catalog_numbers(shard)]
        whole = np.flatnonzero(is_whole)
        for catalog, positions in places_by_value(alike[whole]):
            part = block if len(positions) == len(alike) else block.take(whole[positions])
            put_picked(self._buffer, part, self._shards.pickers[catalog])

    def close(self) -> None:
        self._in_flight.close()
        for pool in (self._request_pool, self._index_pool, self._unpack_pool):
            pool.shutdown()
        self._locator.close()
