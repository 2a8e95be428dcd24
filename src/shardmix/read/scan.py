"""One cursor's way through a section of a shard, and the cursors that are paused on theirs."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.cursor import END, ScanOptions
from shardmix.formats.tables import SampleBlock
from shardmix.read.budget import Budget
from shardmix.read.open_files import descriptor_allowance
from shardmix.read.scan_shards import ScanShard
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, find_runs
from shardmix.util.threads import Job

_MOST_OPEN_SCANS = 2**14
_DESCRIPTORS_OF_A_COMMAND = 3
_NONE = np.empty(0, np.int64)


class Scan:
    """The shortest cursor that has the samples from `first` to `last`.

    Attributes:
        start: The index at which the cursor starts.
        stop: The index at which it ends.
        entries: How many entry points it passes, the first included.
        position: Where it will be once its `job` is done.
        job: The latest work on it that was given to another thread.
        error: What ended it early. `error_index` is the first sample that this concerns.
    """

    def __init__(self, shard: ScanShard, first: int, last: int, options: ScanOptions) -> None:
        entry_points = shard.file.entry_points
        first_entry, last_entry = find_runs(entry_points, np.array([first, last]))[0].tolist()
        self.shard = shard
        self.options = options
        self.start, self.stop = shard.file.span_for(first, last)
        self.position = self.start
        self.entries = last_entry + 1 - first_entry
        self.cursor = shard.file.cursor(options, self.start, self.stop)
        self.job: Job[None] | None = None
        self.error: ShardmixError | None = None
        self.error_index = self.start

    def prepare(self) -> None:
        """Wait for the first bytes."""
        if self.error is None:
            try:
                self.cursor.prepare()
            except ShardmixError as error:
                self._fail(error, self.cursor.position)

    def read_until(self, stop: int, wanted: Ints, shards: ShardTable) -> Iterator[SampleBlock]:
        """Yield the wanted samples up to `stop`. An error ends them, and is kept in `error`."""
        if self.error is not None:
            return
        is_checked = False
        try:
            for block in self.cursor.read_until(stop, wanted):
                if self.cursor.position == self.stop:
                    is_checked = True
                    if not self._ends_well(shards, int(block.ids[-1])):
                        block = block.take(np.arange(len(block.ids) - 1))
                yield block
                if is_checked:
                    return
            if self.cursor.position < stop:
                raise self.shard.wrong_count(self.cursor.position)
            if self.cursor.position == self.stop:
                self._ends_well(shards, self.stop - 1)
        except ShardmixError as error:
            self._fail(error, self.cursor.position)

    def _ends_well(self, shards: ShardTable, last_index: int) -> bool:
        """Read past the last sample, to notice more samples, a bad checksum or a failed command.

        If the run must stop for that, the sample `last_index` carries the error to the user.
        """
        try:
            try:
                list(self.cursor.read_until(END, _NONE))
                if self.cursor.position > self.stop:
                    raise self.shard.wrong_count(self.cursor.position)
            except DataError as fault:
                shards.tolerate_whole(self.shard.number, fault)
        except ShardmixError as error:
            self._fail(error, last_index)
            return False
        self.cursor.close()
        return True

    def _fail(self, error: ShardmixError, index: int) -> None:
        self.error = error.with_traceback(None)
        self.error_index = index
        self.cursor.close()

    def close(self) -> None:
        """Close the cursor. If it is still running, it is closed as its job lets go of it."""
        if self.job is None or self.job.done():
            self.cursor.close()


class PausedScans:
    """The scans that wait in the middle of their sections for the next shuffle window.

    Within each catalog, the least recently used are closed first. If memory is short, they are
    taken from the catalog that holds the most.
    """

    def __init__(self, shards: ShardTable, budget: Budget) -> None:
        self.nbytes = 0
        self.most_open = _MOST_OPEN_SCANS
        if any(catalog.piped for catalog in shards.catalogs):
            self.most_open = descriptor_allowance() // _DESCRIPTORS_OF_A_COMMAND
        self._byte_limit = budget.paused_cursor_bytes
        self._most_by_catalog = budget.most_paused.tolist()
        self._count = 0
        self._by_shard: dict[int, list[Scan]] = {}
        self._by_catalog: defaultdict[int, dict[Scan, int]] = defaultdict(dict)  # with their bytes
        self._catalog_bytes = np.zeros(len(self._most_by_catalog), np.int64)

    def in_shard(self, shard: int) -> list[Scan]:
        return self._by_shard.get(shard, [])

    def add(self, scan: Scan) -> None:
        catalog = scan.shard.catalog_number
        nbytes = scan.cursor.nbytes + scan.shard.file.nbytes
        self._by_shard.setdefault(scan.shard.number, []).append(scan)
        self._by_catalog[catalog][scan] = nbytes
        self._account(catalog, nbytes, 1)
        if len(self._by_catalog[catalog]) > self._most_by_catalog[catalog]:
            self._close_oldest(catalog)
        while self._count > 1 and (self.nbytes > self._byte_limit or self._count > self.most_open):
            self._close_oldest(int(self._catalog_bytes.argmax()))

    def remove(self, scan: Scan) -> None:
        shard, catalog = scan.shard.number, scan.shard.catalog_number
        self._by_shard[shard].remove(scan)
        if not self._by_shard[shard]:
            del self._by_shard[shard]
        self._account(catalog, -self._by_catalog[catalog].pop(scan), -1)

    def _account(self, catalog: int, nbytes: int, count: int) -> None:
        self._catalog_bytes[catalog] += nbytes
        self.nbytes += nbytes
        self._count += count

    def _close_oldest(self, catalog: int) -> None:
        scan = next(iter(self._by_catalog[catalog]))
        self.remove(scan)
        scan.close()

    def close(self) -> None:
        for scans in list(self._by_shard.values()):
            for scan in scans:
                scan.close()
        self._by_shard = {}
        self._by_catalog = defaultdict(dict)
