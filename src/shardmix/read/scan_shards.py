"""Opens the shards that are read by cursors, and estimates how large their samples are."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.errors import DataError, ShardmixError
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.tables import SampleBlock
from shardmix.read.shards import Shard, ShardTable
from shardmix.util.arrays import Ints, IntsLike
from shardmix.util.caches import SharedCache
from shardmix.util.threads import Job, ThreadPool

SAMPLE_OVERHEAD = 64  # bytes of the buffer's bookkeeping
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
        self.has_guessed_size = not catalog.seekable and _listed_length(self._stored) < 0
        self.samples = self.file.summary.samples
        self.sample_bytes = max(1.0, self.file.row_bytes(self._picked(self.file.fields))[1])

        self.section_starts = self.file.section_starts(catalog.decode_unit.least_samples)
        if self.samples != self._stored.samples:
            shards.tolerate_whole(number, self.wrong_count(self.samples))

    def sections_with(self, indexes: Ints) -> Iterator[tuple[int, int]]:
        """Return the start and the stop of each section that has any of some rising indexes."""
        starts = self.section_starts
        sections = np.flatnonzero(np.diff(indexes.searchsorted(starts)))
        return zip(starts[sections].tolist(), starts[sections + 1].tolist())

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
    """Caches open shards within `footer_bytes`, and estimates what samples take in memory.

    An estimate is what the shard states, times what samples of its catalog have grown by. A shard
    that is not yet open goes by the length in its index, since the footers of a whole lookahead
    would not fit, and would have to be read twice. Any thread may use this.
    """

    def __init__(self, shards: ShardTable, footer_bytes: int) -> None:
        self._shards = shards
        self._open: SharedCache[ScanShard | ShardmixError] = SharedCache(footer_bytes, _size_of)
        self._footer_bytes = footer_bytes
        self._largest_footer = 0
        self._stated_bytes: dict[int, float] = {}  # of one sample, by shard
        # For each catalog: the memory that samples have taken, and what their files said of them.
        catalogs = shards.catalogs
        growth = np.array([catalog.decode_unit.growth for catalog in catalogs])
        self._stated_total = np.array([catalog.sample_bytes for catalog in catalogs], float)
        self._actual_total = self._stated_total * growth
        self._picked_share = list(map(_picked_share, catalogs))  # of a shard's length
        self._is_probed = np.zeros(len(catalogs), bool)

    def open(self, number: int) -> ScanShard | ShardmixError:
        return self._open.get(number, lambda: self._open_or_fail(number))

    def _open_or_fail(self, number: int) -> ScanShard | ShardmixError:
        try:
            shard = ScanShard(self._shards, number)
        except ShardmixError as error:
            return self._shards.with_shard_name(number, error)
        self._largest_footer = max(self._largest_footer, shard.file.nbytes)
        self._stated_bytes[number] = shard.sample_bytes
        if (length := shard.file.summary.length) > 0:
            self._picked_share[shard.catalog_number] = shard.sample_bytes * shard.samples / length
        return shard

    def count_that_fit(self, example: int) -> int:
        """Return how many open shards fit. If none was opened yet, the `example` is."""
        if not self._largest_footer:
            self.open(example)
        return self._footer_bytes // max(1, self._largest_footer)

    def start_estimates(self, numbers: Ints, pool: ThreadPool) -> list[Job[None]]:
        """Prepare `estimates` for some shards. Those of unknown length are opened in the pool."""
        if len(self._stated_bytes) > _REMEMBERED_SHARDS:
            self._stated_bytes = {}
        jobs = []
        for number in sorted(set(numbers.tolist()).difference(self._stated_bytes)):
            self._stated_bytes[number] = self._listed_bytes(number)
            if _listed_length(self._shards[number]) < 0:
                jobs.append(pool.submit(self._look_into, number))
        return jobs

    def estimates(self, numbers: Ints) -> Ints:
        """Return the memory of one sample of each of some shards."""
        known = self._stated_bytes
        stated = [known.get(number) or self._listed_bytes(number) for number in numbers.tolist()]
        return self._grown(np.array(stated), self._shards.catalog_numbers(numbers)).astype(np.int64)

    def sample_bytes(self, shard: ScanShard) -> int:
        """Return the same for a shard that is open."""
        return int(self._grown(shard.sample_bytes, shard.catalog_number))

    def _grown(self, stated: Any, catalog: IntsLike) -> Any:
        return stated * self._actual_total[catalog] / self._stated_total[catalog] + SAMPLE_OVERHEAD

    def _listed_bytes(self, number: int) -> float:
        shard = self._shards[number]
        length = _listed_length(shard)
        if length < 0:
            return shard.catalog.sample_bytes
        picked_share = self._picked_share[self._shards.catalog_number(number)]
        return length / max(1, shard.samples) * picked_share

    def _look_into(self, number: int) -> None:
        shard = self.open(number)
        if isinstance(shard, ShardmixError):
            return
        if shard.has_guessed_size and not self._is_probed[shard.catalog_number]:
            self._is_probed[shard.catalog_number] = True
            self._probe(shard)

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


def _listed_length(shard: Shard) -> int:
    """Return the length of a shard's unpacked data, or -1 if only its count is known."""
    return int(shard.catalog.rows["length"][shard.number])


def _picked_share(catalog: Catalog) -> float:
    """Estimate which part of a shard's length is read, as the catalog's first shard has it."""
    row = catalog.rows[catalog.first_shard]
    if not catalog.format.reads_fields_separately or row["length"] <= 0:
        return 1.0
    picked = catalog.sample_bytes / catalog.decode_unit.growth * row["count"]
    return min(1.0, float(picked / row["length"]))


def _size_of(shard: ScanShard | ShardmixError) -> int:
    return shard.file.nbytes if isinstance(shard, ScanShard) else 1
