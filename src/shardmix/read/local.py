"""Reads local shards on demand, with one `pread` per field and no buffer."""

import contextlib
import os
import resource
from typing import Any

import numpy as np

from shardmix.arrays import Ints, runs
from shardmix.errors import DataError, ShardmixError
from shardmix.formats.tar import walk as tar
from shardmix.formats.tar.offsets import OFFSET, SIZE, WHOLE, Offsets, Page
from shardmix.read.chunk import Chunk, Raw, Shards
from shardmix.read.locating import Locator, Members, place
from shardmix.storage import local
from shardmix.storage.base import Stat, changed

_ADVISED_GAP = 2**17  # a chunk takes scattered samples of a block, and later chunks will want those between them
_ADVISED_PIECE = 2**21  # the kernel reads no more than a few megabytes for one call
_ADVISED_BYTES = 2**29


def descriptor_allowance() -> int:
    """How many shards one reader may hold open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if limit == resource.RLIM_INFINITY else max(4, min(1024, limit // 3))


class _Files(dict[int, int]):
    """Descriptors by shard. A missing one is opened, in place of the oldest if need be."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self._most = shards, descriptor_allowance()
        self.stats: dict[int, Stat] = {}  # what the offsets were checked against

    def __missing__(self, shard: int) -> int:
        if len(self) >= self._most:
            self.drop(next(iter(self)))
        dataset, number = self._shards.find(shard)
        with local.os_errors():
            self[shard] = os.open(dataset.catalog.url(number), os.O_RDONLY)
        self.verify(shard)
        return self[shard]

    def verify(self, shard: int) -> None:
        now = local.stat(self[shard])
        if self.stats.get(shard, now) != now:
            self.drop(shard)
            raise DataError("it was replaced while it was being read")

    def drop(self, shard: int) -> None:
        os.close(self.pop(shard))


class LocalReader:
    def __init__(self, shards: Shards, budget: int) -> None:
        self._shards, self._files = shards, _Files(shards)
        self._locator = Locator(shards, budget, self._inspect)

    def _inspect(self, shard: int, offsets: Offsets, page: Page) -> None:
        """Notice a replaced shard: by its size and, unless it is the very file that was indexed, by its headers."""
        descriptor, summary = self._files[shard], offsets.summary
        stat = self._files.stats.setdefault(shard, local.stat(descriptor))
        if summary.size not in (-1, stat.size):
            raise changed(f"{summary.size} bytes then, {stat.size} now")
        if stat.stamp == summary.stamp:
            return
        # Another tool's offsets have no checksum of their own, so each of them is checked.
        some = np.unique(np.linspace(0, len(page.members) - 1, 16).astype(int)) if summary.size >= 0 else slice(None)
        for field, offset, size, check in page.members[some].tolist():
            if offsets.fields[field] != WHOLE and offset < stat.size:
                with local.os_errors():
                    tar.check_header(os.pread(descriptor, tar.BLOCK, offset - tar.BLOCK), size, check)

    def prepare(self, chunk: Chunk, rows: Ints) -> None:
        members = self._locator.locate(chunk, rows)
        for shard in self._files.keys() & set(np.unique(members.shard).tolist()):
            try:
                self._files.verify(shard)
            except ShardmixError:  # it is closed now, and reading it fails with the same error
                continue
        table = members.table
        self._advise(members)
        chunk.notes[self] = members, members.shard.tolist(), table[:, SIZE].tolist(), table[:, OFFSET].tolist()

    def _advise(self, members: Members) -> None:
        """If the members are not in the page cache, tell the kernel of them, so that it reads long runs ahead of us."""
        offset, size = members.table[:, OFFSET], members.table[:, SIZE]
        probes = slice(None, None, len(offset) // 4 + 1)
        if not hasattr(os, "posix_fadvise") or all(
            map(self._cached, members.shard[probes].tolist(), offset[probes].tolist())
        ):
            return
        order = np.lexsort((offset, members.shard))
        shard, start, end = members.shard[order], offset[order], (offset + size)[order]
        first, lengths = runs(shard, np.cumsum(np.concatenate([[0], start[1:] - end[:-1] > _ADVISED_GAP])))
        soonest = np.minimum.reduceat(order, first)
        stretches = np.stack([shard[first], start[first], end[first + lengths - 1]], axis=1)[np.argsort(soonest)]
        stretches = stretches[np.cumsum(stretches[:, 2] - stretches[:, 1]) <= _ADVISED_BYTES]
        with contextlib.suppress(OSError, ShardmixError):  # reading reports these
            for own, begin, stop in stretches.tolist():
                for piece in range(begin, stop, _ADVISED_PIECE):
                    os.posix_fadvise(self._files[own], piece, min(stop - piece, _ADVISED_PIECE), os.POSIX_FADV_WILLNEED)

    def _cached(self, shard: int, offset: int) -> bool:
        try:
            os.preadv(self._files[shard], [bytearray(1)], offset, os.RWF_NOWAIT)
        except (OSError, AttributeError, ShardmixError):  # also where the filesystem cannot tell
            return False
        return True

    def fill(self, chunk: Chunk, batch: int, raw: Raw) -> None:
        members, shards, sizes, offsets = chunk.notes[self]
        for column, start, stop in members.spans[batch]:
            shard, size, offset = shards[start:stop], sizes[start:stop], offsets[start:stop]
            try:
                values: list[Any] = list(map(os.pread, map(self._files.__getitem__, shard), size, offset))
                faulty = sum(map(len, values)) != sum(size)
            except (OSError, ShardmixError):
                faulty = True
            if faulty:
                values = list(map(self._read_carefully, shard, size, offset))
            place(self._shards, raw, column, members.rows[start:stop], values, faulty)

    def _read_carefully(self, shard: int, size: int, offset: int) -> bytes | ShardmixError:
        parts = []
        try:
            with local.os_errors():
                while size and (part := os.pread(self._files[shard], size, offset)):  # one call gives under 2 GiB
                    parts.append(part)
                    size, offset = size - len(part), offset + len(part)
        except ShardmixError as error:
            return error
        return DataError(f"it is cut off at byte {offset}. Copy or download it again") if size else b"".join(parts)

    def close(self) -> None:
        self._locator.clear()
        for shard in list(self._files):
            self._files.drop(shard)
