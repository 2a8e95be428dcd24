"""Reads local shards on demand, with one `pread` per field and no buffer."""

import bisect
import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.errors import ShardmixError
from shardmix.formats.base import CHECK, OFFSET, SIZE, OffsetFormat
from shardmix.read.locating import Locator, Lookup, MemberTable, put_values
from shardmix.read.open_files import OpenFiles
from shardmix.read.reader import Fetched, RawBatch, SampleRequest
from shardmix.read.shards import ShardTable
from shardmix.storage import local
from shardmix.util.arrays import Ints, runs
from shardmix.util.threads import ThreadPool

_ADVISED_GAP = (
    2**17
)  # a chunk takes scattered samples of a block, and later chunks will want those between them
_ADVISED_PIECE = 2**21  # the kernel reads no more than a few megabytes for one call
_ADVISED_BYTES = 2**29
_READ_TOGETHER = 2**20  # bytes, which stay in the processor's cache


class _Read(NamedTuple):
    """The members of some batches, which have been read."""

    batches: range
    first: int  # the number of the first member
    values: list[Any]
    faulty: bool  # whether errors may stand among them


class LocalReader:
    """A `Reader` for local shards that can be entered in the middle. Only `take` touches the open files."""

    def __init__(self, shards: ShardTable, offsets_bytes: int) -> None:
        self._shards, self._files = shards, OpenFiles(shards)
        # Loading pages is quicker without a thread. But indexing a shard takes long, and its progress must be shown.
        self._pool = ThreadPool(
            int(any(catalog.unindexed_bytes for catalog in shards.catalogs)), "shardmix-index"
        )
        self._locator = Locator(shards, offsets_bytes, self._pool)
        formats = {
            catalog.format
            for catalog in shards.catalogs
            if isinstance(catalog.format, OffsetFormat)
        }
        self._lookups: dict[SampleRequest, Lookup] = {}  # until their last batch is taken
        self._places: list[
            list[int]
        ] = []  # the shard, size and offset of each member of the present request
        self._read = _Read(range(0), 0, [], False)
        self._format = formats.pop() if len(formats) == 1 else None

    def locate(self, request: SampleRequest) -> SampleRequest:
        """A look-up starts only when its request is the next to be read."""
        return request

    def held_bytes(self, located: SampleRequest) -> int:
        return 0

    def prefetch(self, view: Sequence[SampleRequest]) -> None:
        self._lookups[view[0]] = self._locator.start(view[0])

    def take(self, located: SampleRequest, batch: int, raw: RawBatch) -> None:
        last = batch == len(located.bounds) - 2
        lookup = self._lookups.pop(located) if last else self._lookups[located]
        members = lookup.members
        if batch == 0:
            self._files.summaries = members.summaries
            shard = located.shard[members.sample]
            self._places = [
                shard.tolist(),
                members.table[:, SIZE].tolist(),
                members.table[:, OFFSET].tolist(),
            ]
            self._advise(shard, members.table)
        if batch == 0 or batch == self._read.batches.stop:
            self._read = self._read_from(members, batch)
        _, first, values, faulty = self._read
        lookup.put_keys(batch, raw)
        for column, start, stop in members.spans[batch]:
            put_values(
                self._shards,
                raw,
                column,
                members.rows[start:stop],
                values[start - first : stop - first],
                faulty,
            )
        if batch + 1 == self._read.batches.stop:
            values.clear()  # so that the next batch can have this one's memory

    def _read_from(self, members: MemberTable, batch: int) -> _Read:
        """A batch, and those after it if they are small. They then share one look at whether their shards changed."""
        stop = max(
            batch + 1, bisect.bisect_right(members.costs, members.costs[batch] + _READ_TOGETHER) - 1
        )
        first, last = members.bounds[batch], members.bounds[stop]
        if (quick := self._read_quickly(members, first, last)) is not None:
            return _Read(range(batch, stop), first, quick, False)
        values = [
            self._read_carefully(self._places[0][i], members.table[i : i + 1])
            for i in range(first, last)
        ]
        return _Read(range(batch, stop), first, values, True)

    def _read_quickly(self, members: MemberTable, first: int, last: int) -> list[bytes] | None:
        """Some members, unless anything about them is in doubt.

        The shards are looked at after the reads, so that one which is overwritten meanwhile gives no wrong bytes.
        """
        shards, sizes, offsets = (column[first:last] for column in self._places)
        descriptor = self._files.__getitem__
        try:
            values = list(map(os.pread, map(descriptor, shards), sizes, offsets))
            if sum(map(len, values)) != sum(sizes):
                return None
            if self._files.trusted(set(shards)):
                return values
            if self._format is None:
                return None
            table, lead = members.table[first:last], self._format.lead_bytes
            starts = np.maximum(table[:, OFFSET] - lead, 0).tolist()
            leads = map(os.pread, map(descriptor, shards), itertools.repeat(lead), starts)
            return (
                values
                if self._format.checks_of(values, leads) == table[:, CHECK].tolist()
                else None
            )
        except (OSError, ShardmixError):
            return None

    def _read_carefully(self, shard: int, member: Ints) -> bytes | ShardmixError:
        shard_format = self._shards[shard].offset_format
        offset, size = int(member[0, OFFSET]), int(member[0, SIZE])
        start = at = max(0, offset - shard_format.lead_bytes)
        parts = []
        try:
            with local.os_errors():  # one call gives under 2 GiB
                while at < offset + size and (
                    part := os.pread(self._files[shard], offset + size - at, at)
                ):
                    parts.append(part)
                    at += len(part)
        except ShardmixError as error:
            return error
        return shard_format.unpack(memoryview(b"".join(parts)), start, member)[0]

    def _advise(self, shard: Ints, table: Ints) -> None:
        """If the members are not in the page cache, tell the kernel of them, so that it reads long runs ahead of us."""
        offset, size = table[:, OFFSET], table[:, SIZE]
        probes = slice(None, None, len(offset) // 4 + 1)
        if not hasattr(os, "posix_fadvise") or all(
            map(self._cached, shard[probes].tolist(), offset[probes].tolist())
        ):
            return
        order = np.lexsort((offset, shard))
        shard, start, end = shard[order], offset[order], (offset + size)[order]
        first, lengths = runs(
            shard, np.cumsum(np.concatenate([[0], start[1:] - end[:-1] > _ADVISED_GAP]))
        )
        soonest = np.minimum.reduceat(order, first)
        stretches = np.stack([shard[first], start[first], end[first + lengths - 1]], axis=1)[
            np.argsort(soonest)
        ]
        stretches = stretches[np.cumsum(stretches[:, 2] - stretches[:, 1]) <= _ADVISED_BYTES]
        with contextlib.suppress(OSError, ShardmixError):  # reading reports these
            for own, begin, stop in stretches.tolist():
                for piece in range(begin, stop, _ADVISED_PIECE):
                    os.posix_fadvise(
                        self._files[own],
                        piece,
                        min(stop - piece, _ADVISED_PIECE),
                        os.POSIX_FADV_WILLNEED,
                    )

    def _cached(self, shard: int, offset: int) -> bool:
        try:
            os.preadv(self._files[shard], [bytearray(1)], offset, os.RWF_NOWAIT)
        except (OSError, AttributeError, ShardmixError):  # also where the filesystem cannot tell
            return False
        return True

    def give_up(self, undelivered: Sequence[SampleRequest]) -> Iterator[Fetched]:
        self._lookups.clear()
        return iter(())

    def close(self) -> None:
        self._pool.shutdown()
        self._lookups.clear()
        self._locator.close()
        self._files.close()
