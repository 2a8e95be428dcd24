"""Opens the shards that are read by cursors, and estimates how large their samples are."""

import contextlib
from collections.abc import Sequence

import numpy as np

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.tables import SampleBlock
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, find_runs
from shardmix.util.caches import SharedCache

_SAMPLE_OVERHEAD = 64  # bytes of the buffer's bookkeeping
_REMEMBERED_SHARDS = 2**16
_PROBED_SAMPLES = 4
_PROBE_REQUEST = 2**16


class ScanShard:
    """An open shard, cut into sections.

    A section is the most that one cursor goes through. It runs from one entry point to the next,
    or over several where those lie so close together that a cursor for each would not pay.
    """

    def __init__(self, shards: ShardTable, number: int) -> None:
        self.number = number
        self.catalog_number = shards.catalog_number(number)
        self._stored = shards[number]
        self.catalog = catalog = self._stored.catalog
        self.picker = self._stored.picker
        known = catalog.summary(self._stored.number)
        self.file = catalog.format.open(self._stored.storage, self._stored.url, known)
        # Only an index or a footer knows what a compressed shard unpacks to.
        self.has_guessed_size = (
            not catalog.seekable and catalog.rows["length"][self._stored.number] < 0
        )
        self.samples = self.file.summary.samples
        self.sample_bytes = max(1.0, self.file.row_bytes(self._picked(self.file.fields))[1])

        entry_points = self.file.entry_points[:-1]
        least_samples = catalog.decode_unit.least_samples
        first_entries = np.unique(entry_points // least_samples, return_index=True)[1]
        self.section_starts = np.append(entry_points[first_entries], self.samples)
        if self.samples != self._stored.samples:
            shards.tolerate_whole(number, self.wrong_count(self.samples))

    def sections_of(self, indexes: Ints) -> Ints:
        return find_runs(self.section_starts, indexes)[0]

    def pick(self, stored: tuple[str, ...]) -> Sequence[str]:
        """Return the fields to read of a sample that has the `stored` ones."""
        if merge_check := self.catalog.merge_check:
            merge_check.check_sample(self._stored.storage, self._stored.url, stored)
        return self._picked(stored)

    def _picked(self, stored: tuple[str, ...]) -> list[str]:
        return list(dict.fromkeys(column.field for column in self.picker.columns(stored)))

    def wrong_count(self, found: int) -> DataError:
        return self.catalog.wrong_count(self._stored.number, found)


class ScanShards:
    """Caches open shards within `footer_bytes`. Any thread may use it."""

    def __init__(self, shards: ShardTable, footer_bytes: int) -> None:
        self._shards = shards
        self._open: SharedCache[ScanShard | ShardmixError] = SharedCache(footer_bytes, _size_of)
        self._stated_bytes: SharedCache[float] = SharedCache(_REMEMBERED_SHARDS)
        # For each catalog: the memory that samples have taken, and what their files said of them.
        catalogs = shards.catalogs
        growth = np.array([catalog.decode_unit.growth for catalog in catalogs])
        self._stated_total = np.array([catalog.sample_bytes for catalog in catalogs], float)
        self._actual_total = self._stated_total * growth
        self._is_probed = np.zeros(len(catalogs), bool)

    def open(self, number: int) -> ScanShard | ShardmixError:
        def open_or_fail() -> ScanShard | ShardmixError:
            try:
                return ScanShard(self._shards, number)
            except ShardmixError as error:
                return self._shards.with_shard_name(number, error)

        return self._open.get(number, open_or_fail)

    def sample_bytes(self, number: int) -> int:
        """Estimate the memory of one of a shard's samples. The first call may wait for storage."""
        stated = self._stated_bytes.get(number, lambda: self._read_stated_bytes(number))
        catalog = self._shards.catalog_number(number)
        growth = self._actual_total[catalog] / self._stated_total[catalog]
        return int(stated * growth) + _SAMPLE_OVERHEAD

    def _read_stated_bytes(self, number: int) -> float:
        shard = self.open(number)
        if isinstance(shard, ShardmixError):
            return 0
        if shard.has_guessed_size and not self._is_probed[shard.catalog_number]:
            self._is_probed[shard.catalog_number] = True
            self._probe(shard)
        return shard.sample_bytes

    def _probe(self, shard: ScanShard) -> None:
        """Read a few samples of a shard whose unpacked size is only a guess."""
        options = ScanOptions(block_bytes=_PROBE_REQUEST, request_bytes=_PROBE_REQUEST)
        cursor = shard.file.cursor(options)
        with contextlib.suppress(ShardmixError), contextlib.closing(cursor):
            for block in cursor.read_until(_PROBED_SAMPLES):
                self.learn(shard, block)

    def learn(self, shard: ScanShard, block: SampleBlock) -> None:
        """Correct later estimates by the size of some samples that were read."""
        self._actual_total[shard.catalog_number] += block.table.nbytes
        self._stated_total[shard.catalog_number] += shard.sample_bytes * len(block.ids)

    def clear(self) -> None:
        self._open.clear()


def _size_of(shard: ScanShard | ShardmixError) -> int:
    return shard.file.nbytes if isinstance(shard, ScanShard) else 1
