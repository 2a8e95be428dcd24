"""Turns a chunk whose samples have been read into its batches."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardmix.errors import DataError, ShardmixError
from shardmix.read.buffer import ReadBuffer, Taken
from shardmix.read.chunks import NO_SLOT, Chunk, SampleList
from shardmix.read.joined_rows import can_join, joined_rows
from shardmix.read.joining import Joiner
from shardmix.read.local import LocalReader
from shardmix.read.parsing import Parser
from shardmix.read.raw_batch import JoinedRows, RawBatch, RawSamples, with_nulls
from shardmix.read.shards import ShardTable


class Buffered(NamedTuple):
    """What the buffer had for a `SampleList`, by the samples' positions in the list."""

    tables: list[Taken]
    errors: dict[int, ShardmixError]

    @classmethod
    def take(cls, buffer: ReadBuffer, samples: SampleList) -> "Buffered":
        """Wait for those samples of a list that come through the buffer."""
        buffered = np.flatnonzero(samples.slots != NO_SLOT)
        if not len(buffered):
            return cls([], {})
        tables, errors = buffer.take(samples.slots[buffered])
        return cls(
            [taken._replace(positions=buffered[taken.positions]) for taken in tables],
            {int(buffered[position]): error for position, error in errors.items()},
        )


class Delivery:
    """Fills each batch from the buffer and the local disk, parses it, and merges its partners."""

    def __init__(self, shards: ShardTable, joiners: list[Joiner]) -> None:
        self._shards = shards
        self._joiners = joiners
        sources = [np.arange(len(shards.subsets)), *(joiner.sources for joiner in joiners)]
        self._parsers = [Parser(shards, of_list) for of_list in sources]
        self._url = functools.lru_cache(2**12)(shards.url)
        # Token ids need not become Python's lists, unless the user's code sees them.
        self._compact_fields: set[str] = set()
        if not shards.mixture.changes_samples:
            self._compact_fields.update(*(subset.items.token_fields for subset in shards.subsets))

    def batches(
        self, chunk: Chunk, buffered: list[Buffered], local: LocalReader | None
    ) -> Iterator[RawBatch]:
        """Yield a chunk's batches, given what the buffer had for each of its lists."""
        streams = []
        for number, (samples, from_buffer) in enumerate(zip(chunk.lists, buffered)):
            stream = self._empty_partners(samples) if number else self._empty_batches(chunk)
            if from_buffer.tables or from_buffer.errors:
                stream = self._fill(samples, from_buffer, stream)
            if local and samples.local_lookup:
                stream = local.fill(samples, stream)
            streams.append(stream)

        for batch in range(len(chunk)):
            raw = next(streams[0])
            assert isinstance(raw, RawBatch)
            self._parsers[0].finish(raw)
            for number, joiner in enumerate(self._joiners, 1):
                partners = next(streams[number])
                self._parsers[number].finish(partners)
                joiner.merge(raw, partners, chunk.lists[number], batch)
            yield raw

    def planned_batches(
        self, chunk: Chunk, buffered: list[Buffered], local: LocalReader | None
    ) -> Iterator[RawBatch]:
        """Do the same for a chunk of the plan, whose batches may come as `JoinedRows`."""
        tables = buffered[0].tables
        if not (tables and can_join(chunk, tables[0], self._shards)):
            return self.batches(chunk, buffered, local)
        joined = joined_rows(chunk, tables[0], self._shards)
        return map(_with_joined_rows, self._empty_batches(chunk), joined)

    def _empty_batches(self, chunk: Chunk) -> Iterator[RawBatch]:
        batches = chunk.batches
        samples = chunk.lists[0]
        urls = list(map(self._url, samples.shard.tolist()))
        names = self._shards.names_in(batches)
        entries = self._shards.entries_in(batches)
        bounds = itertools.pairwise(batches.bounds.tolist())
        for number, scale, (start, stop) in zip(batches.numbers.tolist(), batches.scales, bounds):
            rows = slice(start, stop)
            yield RawBatch(
                samples.source[rows],
                samples.shard[rows],
                samples.index[rows],
                [None] * (stop - start),
                number=number,
                scale=scale,
                sample=batches.sample[rows],
                pad=batches.pad[rows],
                urls=urls[rows],
                names=names[rows],
                entries=None if entries is None else entries[rows],
                pieces=batches.pieces[rows],
            )

    def _empty_partners(self, samples: SampleList) -> Iterator[RawSamples]:
        for start, stop in itertools.pairwise(samples.bounds.tolist()):
            rows = slice(start, stop)
            keys = [None] * (stop - start)
            yield RawSamples(samples.source[rows], samples.shard[rows], samples.index[rows], keys)

    def _fill(
        self, samples: SampleList, buffered: Buffered, batches: Iterator[RawSamples]
    ) -> Iterator[RawSamples]:
        """Add the buffer's samples to each batch of a list, as they pass."""
        row_of = samples.rows
        parts = [
            (
                taken,
                taken.positions.searchsorted(samples.bounds).tolist(),
                row_of[taken.positions].tolist(),
            )
            for taken in buffered.tables
        ]
        bounds = samples.bounds.tolist()
        for batch, raw in enumerate(batches):
            for taken, table_bounds, rows in parts:
                positions = slice(table_bounds[batch], table_bounds[batch + 1])
                if positions.start < positions.stop:
                    self._copy(taken, positions, raw, rows[positions])
            if buffered.errors:
                for row, position in enumerate(range(bounds[batch], bounds[batch + 1])):
                    if position in buffered.errors:
                        raw.failures[row] = buffered.errors[position]
            yield raw

    def _copy(self, taken: Taken, positions: slice, raw: RawSamples, rows: list[int]) -> None:
        """Copy the samples at some positions of a table into some rows of a batch."""
        if keys := taken.table.keys(positions):
            raw.put_keys(rows, keys)
        for column in taken.columns:
            values = taken.table.values(
                column.field, positions, column.name in self._compact_fields
            )
            if not column.of_row:
                raw.put(column, rows, values)
                continue
            raw.put(column, rows, with_nulls(values))
            if DataError in map(type, values):
                raw.note_errors(column, rows, self._shards)


def _with_joined_rows(raw: RawBatch, joined: JoinedRows) -> RawBatch:
    raw.joined = joined
    return raw
