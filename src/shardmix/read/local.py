"""Reads indexed shards on a local disk, with one `pread` for each field as its batch is delivered.

The kernel does the reading ahead, so these samples need no buffer. Mapping the shards would be
faster for tiny samples, but a truncated file or a network filesystem's fault would then kill the
process.
"""

import bisect
import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmix.errors import ShardmixError
from shardmix.formats.base import CHECK, FIELD, OFFSET, SIZE
from shardmix.formats.tables import BytesTable
from shardmix.read.chunks import NO_SLOT, SampleList
from shardmix.read.fields import Column
from shardmix.read.locating import Locator
from shardmix.read.open_files import OpenFiles
from shardmix.read.raw_batch import RawSamples
from shardmix.read.shards import ShardTable
from shardmix.storage import local
from shardmix.util.arrays import Ints, runs, starts_of
from shardmix.util.threads import ThreadPool

# A chunk takes scattered samples of a block, and later chunks will want those between them.
_ADVISED_GAP = 2**17
_ADVISED_PIECE = 2**21  # The kernel reads no more than a few megabytes for one call.
_ADVISED_BYTES = 2**29
_READ_TOGETHER = 2**20  # bytes, which stay in the processor's cache


class _Members:
    """A list's local members by batch, column and row, so that a batch's column is one slice.

    Attributes:
        summaries: What the indexes say about the shards.
        table: A row for each member.
        shard: Each member's shard.
        rows: Its sample's row in its batch.
        bounds: Batch i has the members from bounds[i] up to bounds[i + 1].
        bytes_before: The memory of all batches before each, and then of all.
        slices: For each batch, each column with the start and the stop of its members.
        keys: For each batch, the rows of its local samples and their keys.
        failures: By batch and row, why samples could not be located.
    """

    def __init__(self, samples: SampleList) -> None:
        assert samples.local_lookup is not None
        in_stored_order, lookup = samples.local_lookup
        located, errors = lookup.result()
        self.summaries = lookup.summaries
        positions = np.flatnonzero(samples.slots == NO_SLOT)
        batches = len(samples.bounds) - 1
        batch_of = np.repeat(np.arange(batches), np.diff(samples.bounds))
        row_of = samples.rows

        self.failures: dict[int, dict[int, ShardmixError]] = {}
        for failed, error in errors:
            for position in in_stored_order[failed].tolist():
                self.failures.setdefault(int(batch_of[position]), {})[int(row_of[position])] = error

        all_keys = np.empty(len(batch_of), object)
        all_keys[in_stored_order] = located.keys
        rows, keys = row_of[positions].tolist(), all_keys[positions].tolist()
        key_bounds = itertools.pairwise(positions.searchsorted(samples.bounds).tolist())
        self.keys = [(rows[start:stop], keys[start:stop]) for start, stop in key_bounds]

        sample = np.repeat(in_stored_order, located.widths)
        slice_number = batch_of[sample] * len(located.columns) + located.members[:, FIELD]
        order = np.argsort(slice_number * len(batch_of) + sample)
        sample = sample[order]
        self.table = located.members.take(order, 0)
        self.shard = samples.shard[sample]
        self.rows: list[int] = row_of[sample].tolist()
        self.slices = _slices(slice_number[order], located.columns, batches)
        self.bounds: list[int] = starts_of(np.bincount(batch_of[sample], None, batches)).tolist()
        nbytes = self.table[:, SIZE] + BytesTable.overhead(1)
        self.bytes_before: list[int] = starts_of(nbytes)[self.bounds].tolist()
        # Lists are quicker than arrays to hand to `map`.
        self.pread_arguments: list[list[int]] = [
            self.shard.tolist(),
            self.table[:, SIZE].tolist(),
            self.table[:, OFFSET].tolist(),
        ]


def _slices(
    slice_number: Ints, columns: list[Column], batches: int
) -> list[list[tuple[Column, int, int]]]:
    slices: list[list[tuple[Column, int, int]]] = [[] for _ in range(batches)]
    first, lengths = runs(slice_number)
    for number, start, length in zip(
        slice_number[first].tolist(), first.tolist(), lengths.tolist()
    ):
        batch, column = divmod(number, len(columns))
        slices[batch].append((columns[column], start, start + length))
    return slices


class LocalReader:
    """Reads the samples of `Access.LOCAL`. One thread may call `look_up`, and another `fill`."""

    def __init__(self, shards: ShardTable, index_bytes: int) -> None:
        self._shards = shards
        self._files = OpenFiles(shards)
        # Loading pages is quicker without a thread. But indexing a shard takes long, and its
        # progress must be shown.
        has_unindexed = any(catalog.unindexed_bytes for catalog in shards.catalogs)
        self._pool = ThreadPool(int(has_unindexed), "shardmix-index")
        self._locator = Locator(shards, index_bytes, self._pool)
        formats = {catalog.format for catalog in shards.catalogs}
        indexed_formats = [found.as_offset_format() for found in formats if found.needs_offsets]
        self._only_format = indexed_formats[0] if len(indexed_formats) == 1 else None

    def look_up(self, samples: SampleList) -> None:
        """Start finding out where those samples of a list lie that have no slot in the buffer."""
        positions = np.flatnonzero(samples.slots == NO_SLOT)
        if len(positions):
            ids = samples.ids
            order = positions[np.argsort(ids[positions])]
            samples.local_lookup = order, self._locator.start(ids[order])

    def fill(self, samples: SampleList, batches: Iterator[RawSamples]) -> Iterator[RawSamples]:
        """Add a list's local samples to each of its batches, as they pass."""
        members = _Members(samples)
        self._files.summaries = members.summaries
        self._advise(members.shard, members.table)
        first_batch = 0
        while first_batch < len(members.slices):
            # Small batches are read together, and share one look at whether their shards changed.
            most_bytes = members.bytes_before[first_batch] + _READ_TOGETHER
            stop_batch = bisect.bisect_right(members.bytes_before, most_bytes) - 1
            stop_batch = max(stop_batch, first_batch + 1)
            first, stop = members.bounds[first_batch], members.bounds[stop_batch]
            self._files.summaries = members.summaries  # another list may have had a turn
            values, has_errors = self._read(members, first, stop)
            for batch, raw in zip(range(first_batch, stop_batch), batches):
                raw.put_keys(*members.keys[batch])
                raw.failures.update(members.failures.get(batch, ()))
                for column, start, end in members.slices[batch]:
                    rows = members.rows[start:end]
                    raw.put(column, rows, values[start - first : end - first])
                    if has_errors:
                        raw.note_errors(column, rows, self._shards)
                if batch + 1 == stop_batch:
                    values.clear()  # so that the next batches can have this memory
                yield raw
                del raw
            first_batch = stop_batch

    def _read(self, members: _Members, first: int, stop: int) -> tuple[list[Any], bool]:
        """Return the values of some members, and whether errors may stand among them."""
        if (values := self._read_quickly(members, first, stop)) is not None:
            return values, False
        return [self._read_carefully(members, member) for member in range(first, stop)], True

    def _read_quickly(self, members: _Members, first: int, stop: int) -> list[bytes] | None:
        """Return the bytes of some members, unless anything about them is in doubt.

        The shards are looked at after the reads, so one that is overwritten meanwhile is noticed.
        """
        shards, sizes, offsets = (column[first:stop] for column in members.pread_arguments)
        descriptor = self._files.__getitem__
        try:
            values = list(map(os.pread, map(descriptor, shards), sizes, offsets))
            if sum(map(len, values)) != sum(sizes):
                return None
            if self._files.are_trusted(set(shards)):
                return values
            if self._only_format is None:
                return None
            table = members.table[first:stop]
            lead_bytes = self._only_format.lead_bytes
            starts = np.maximum(table[:, OFFSET] - lead_bytes, 0).tolist()
            leads = map(os.pread, map(descriptor, shards), itertools.repeat(lead_bytes), starts)
            is_unchanged = self._only_format.checks_of(values, leads) == table[:, CHECK].tolist()
            return values if is_unchanged else None
        except (OSError, ShardmixError):
            return None

    def _read_carefully(self, members: _Members, member: int) -> bytes | ShardmixError:
        shard, size, offset = (column[member] for column in members.pread_arguments)
        shard_format = self._shards[shard].offset_format
        start = position = max(0, offset - shard_format.lead_bytes)
        parts = []
        try:
            with local.os_errors():
                while position < offset + size:  # one call gives under 2 GiB
                    part = os.pread(self._files[shard], offset + size - position, position)
                    if not part:
                        break
                    parts.append(part)
                    position += len(part)
        except ShardmixError as error:
            return error
        data = memoryview(b"".join(parts))
        return shard_format.unpack(data, start, members.table[member : member + 1])[0]

    def _advise(self, shard: Ints, table: Ints) -> None:
        """Tell the kernel of members that are not in the page cache, so that it reads ahead."""
        offset, size = table[:, OFFSET], table[:, SIZE]
        probes = slice(None, None, len(offset) // 4 + 1)
        is_cached = map(self._is_cached, shard[probes].tolist(), offset[probes].tolist())
        if not hasattr(os, "posix_fadvise") or all(is_cached):
            return
        with contextlib.suppress(OSError, ShardmixError):  # reading reports these
            for number, start, end in _stretches(shard, offset, offset + size).tolist():
                for piece in range(start, end, _ADVISED_PIECE):
                    length = min(end - piece, _ADVISED_PIECE)
                    os.posix_fadvise(self._files[number], piece, length, os.POSIX_FADV_WILLNEED)

    def _is_cached(self, shard: int, offset: int) -> bool:
        try:
            os.preadv(self._files[shard], [bytearray(1)], offset, os.RWF_NOWAIT)
        except (OSError, AttributeError, ShardmixError):  # also where the filesystem cannot tell
            return False
        return True

    def close(self) -> None:
        self._pool.shutdown()
        self._locator.close()
        self._files.close()


def _stretches(shard: Ints, start: Ints, end: Ints) -> Ints:
    """Join near members into rows of shard, start and end, with those needed soonest first."""
    order = np.lexsort((start, shard))
    shard = shard[order]
    start = start[order]
    end = end[order]
    after_gap = np.concatenate([[False], start[1:] - end[:-1] > _ADVISED_GAP])
    first, lengths = runs(shard, np.cumsum(after_gap))
    stretches = np.column_stack([shard[first], start[first], end[first + lengths - 1]])
    stretches = stretches[np.argsort(np.minimum.reduceat(order, first))]
    return stretches[np.cumsum(stretches[:, 2] - stretches[:, 1]) <= _ADVISED_BYTES]
