"""Fetches the loose files that the rows of the next batches name.

Rows are small and files are large, so a row is read as any other, and only a planned row's files
are fetched. They never enter the `ReadBuffer`, since one file's request takes no other along.
"""

import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardmix.errors import ShardmixError, StorageError
from shardmix.read.fields import Column
from shardmix.read.raw_batch import NULL, RawBatch, RawSamples
from shardmix.read.shards import ShardTable
from shardmix.storage.loose_files import FileFolder, NamedFiles, open_folders
from shardmix.util.text import printable
from shardmix.util.threads import Job, ThreadPool

ROWS_FOR_EACH_REQUEST = 4  # are looked ahead, for each request that may be in flight
_ROWS_SHARE = 1 / 4  # of the budget, which the batches of the lookahead may take
_FILLED_SHARE = 3 / 4  # Requests aim for this part of the room, as sizes are known only later.
_OVERHEAD_BYTES = 2**10  # of a file's bookkeeping
_AVERAGED_FILES = 256  # The mean size follows about so many of the latest files.
# A disk is slow once its reads have taken so long beyond a few times their processor time.
_TOLERATED_WAIT_SECONDS = 0.05
_TOLERATED_SLOWNESS = 3


class FileLinker:
    """Puts `NamedFiles` in place of the names in rows that have just been parsed."""

    def __init__(self, shards: ShardTable) -> None:
        self._shards = shards
        self._folders = [
            open_folders(catalog.file_folders, storage)
            for catalog, storage in zip(shards.catalogs, shards.storages)
        ]
        self._fields: set[str] = set().union(*self._folders)

    def link(self, raw: RawSamples) -> None:
        catalogs = self._shards.catalog_of[raw.source].tolist()
        for column in [column for column in raw.columns if column.field in self._fields]:
            values = raw.columns[column]
            for row, catalog in enumerate(catalogs):
                folder = self._folders[catalog].get(column.field)
                has_value = values[row] is not None and values[row] is not NULL
                if folder and has_value and row not in raw.failures:
                    values[row] = NamedFiles(folder, values[row])


class _NoRoom(StorageError):
    """Ends the request for a file that is larger than the room which is left."""


class _Fetch:
    """One file that is wanted, on its way or in memory. Rows that name it share this."""

    __slots__ = ("folder", "is_dropped", "is_due", "job", "name", "nbytes", "users")

    def __init__(self, folder: FileFolder, name: str) -> None:
        self.folder = folder
        self.name = name
        self.users = 0
        self.is_due = False
        self.is_dropped = False
        self.job: Job[bytes | ShardmixError] | None = None
        self.nbytes = 0  # that it counts against the room

    @property
    def is_due_or_past(self) -> bool:
        """Whether it is too late to start it ahead."""
        return self.job is not None or not self.users


class _Cell(NamedTuple):
    """Where a batch waits for some files. Without `fetches`, they are read when they are due."""

    column: Column
    row: int
    files: NamedFiles
    fetches: list[_Fetch] | None


class FileFetcher:
    """Replaces the `NamedFiles` in batches with their bytes, and holds at most `budget` ahead.

    Remote files are requested some batches ahead, by many threads. Local ones are read as their
    batch is delivered, which is quickest from the page cache. If that turns out to wait, as on a
    cold disk or a network filesystem, they are fetched ahead too.

    A file's size is known only from its reply. So requests are started by the mean size so far. One
    that then does not fit is dropped, and made again when its batch is due.

    Attributes:
        batches_ahead: How many batches it has taken, and not yet handed on.
    """

    def __init__(self, shards: ShardTable, budget: int) -> None:
        concurrency = shards.settings.network.concurrency
        self.batches_ahead = 0
        self._shards = shards
        self._pool = ThreadPool(concurrency, "shardmix-files")
        self._rows_ahead = ROWS_FOR_EACH_REQUEST * concurrency
        self._row_bytes_ahead = budget * _ROWS_SHARE
        self._room = budget - self._row_bytes_ahead
        self._wanted: dict[tuple[FileFolder, str], _Fetch] = {}
        self._unstarted: deque[_Fetch] = deque()
        # Files that no batch wants now, the oldest first. A changed plan or another entry may.
        self._spares: dict[tuple[FileFolder, str], _Fetch] = {}
        self._started = 0  # of the wanted ones and the spares
        self._waited_for_disk = 0.0
        self._lock = threading.Lock()  # guards the following, and each fetch's `nbytes`
        self._held_bytes = 0
        self._mean_bytes = 0.0
        self._sized = 0

    def attached(
        self, batches: Iterator[RawBatch], count: int, is_replaced: Callable[[], bool]
    ) -> Iterator[RawBatch]:
        """Yield a plan's batches with their files, until the plan is replaced.

        Args:
            batches: The plan's batches. Asking for one after a change ends them.
            count: Their number. Looking beyond it would end them before a change can.
            is_replaced: Tells whether there is a new plan.
        """
        upcoming = itertools.islice(batches, count)
        lookahead: deque[tuple[RawBatch, list[_Cell]]] = deque()
        self.batches_ahead = rows = row_bytes = 0
        fault: ShardmixError | None = None
        while not is_replaced():
            while not fault and (
                not lookahead or self._looks_further(len(lookahead), rows, row_bytes)
            ):
                try:
                    raw = next(upcoming, None)
                except ShardmixError as error:  # the batches before it are still delivered
                    fault = error
                    break
                if raw is None:
                    break
                lookahead.append((raw, self._want(raw)))
                self.batches_ahead += 1
                rows += len(raw.keys)
                row_bytes += self._bytes_of(raw)
            if not lookahead:
                break
            raw, cells = lookahead.popleft()
            rows -= len(raw.keys)
            row_bytes -= self._bytes_of(raw)
            self._fill(raw, cells)
            self.batches_ahead = len(lookahead)
            yield raw
        if fault:
            raise fault
        self._unstarted.clear()
        for _, cells in lookahead:
            self._release(cells, keeps=True)
        next(batches, None)

    def attach_now(self, raw: RawBatch) -> None:
        """Read the files of a batch that no plan has, such as a substitute, in this thread."""
        for column, row, files in _named_files_in(raw):
            self._put(raw, column, row, files, [_read(files.folder, name) for name in files.names])

    def _looks_further(self, batches: int, rows: int, row_bytes: int) -> bool:
        if not self._sized:  # local files need no lookahead, and the first ones no competition
            return False
        is_short = batches < 3 or rows < self._rows_ahead
        return batches < 2 or (is_short and row_bytes < self._row_bytes_ahead)

    def _bytes_of(self, raw: RawBatch) -> int:
        return int(self._shards.sample_bytes[raw.source].sum())

    def _want(self, raw: RawBatch) -> list[_Cell]:
        has_slow_disk = self._waited_for_disk > _TOLERATED_WAIT_SECONDS
        cells = []
        for column, row, files in _named_files_in(raw):
            fetches = None
            if files.folder.is_remote or has_slow_disk:
                fetches = [self._fetch_of(files.folder, name) for name in files.names]
            cells.append(_Cell(column, row, files, fetches))
        return cells

    def _fetch_of(self, folder: FileFolder, name: str) -> _Fetch:
        key = (folder, name)
        fetch = self._wanted.get(key) or self._spares.pop(key, None)
        if fetch is None:
            fetch = _Fetch(folder, name)
            self._unstarted.append(fetch)
        self._wanted[key] = fetch
        fetch.users += 1
        return fetch

    def _fill(self, raw: RawBatch, cells: list[_Cell]) -> None:
        """Wait for a batch's files, while those of the next batches are requested."""
        for fetch in _fetches_in(cells):
            fetch.is_due = True
            if fetch.job is None:
                self._start(fetch)
            elif fetch.job.done() and isinstance(fetch.job.result(), _NoRoom):
                fetch.job = self._pool.submit(self._run, fetch)
        self._start_ahead()
        self._read_from_disk(raw, [cell for cell in cells if cell.fetches is None])
        for column, row, files, fetches in cells:
            if fetches is not None:
                self._put(raw, column, row, files, list(map(self._result_of, fetches)))
        self._release(cells, keeps=self._shards.reports_entries)
        self._start_ahead()  # into the room that they leave, while this batch is decoded

    def _start_ahead(self) -> None:
        """Request the next files as far as there is room, which the spares give up."""
        if not self._sized:
            return
        room = self._room * _FILLED_SHARE
        while True:
            is_full = max(self._held_bytes, self._started * self._mean_bytes) > room
            if is_full and self._spares:
                self._drop(self._spares.pop(next(iter(self._spares))))
            elif self._unstarted and self._unstarted[0].is_due_or_past:
                self._unstarted.popleft()
            elif self._unstarted and not is_full:
                self._start(self._unstarted.popleft())
            else:
                return

    def _start(self, fetch: _Fetch) -> None:
        self._started += 1
        fetch.job = self._pool.submit(self._run, fetch)

    def _run(self, fetch: _Fetch) -> bytes | ShardmixError:
        return _read(fetch.folder, fetch.name, functools.partial(self._make_room, fetch))

    def _make_room(self, fetch: _Fetch, size: int) -> None:
        """Count a file whose size has become known, or give it up. The due ones always fit."""
        with self._lock:
            self._sized += 1
            deviation = size + _OVERHEAD_BYTES - self._mean_bytes
            self._mean_bytes += deviation / min(self._sized, _AVERAGED_FILES)
            held_bytes = self._held_bytes - fetch.nbytes + size
            if fetch.is_dropped or (held_bytes > self._room and not fetch.is_due):
                raise _NoRoom("there is no room for it yet")
            self._held_bytes = held_bytes
            fetch.nbytes = size

    def _result_of(self, fetch: _Fetch) -> bytes | ShardmixError:
        assert fetch.job is not None
        if isinstance(fetch.job.result(), _NoRoom):  # just before it became due
            fetch.job = self._pool.submit(self._run, fetch)
        return fetch.job.result()

    def _read_from_disk(self, raw: RawBatch, cells: list[_Cell]) -> None:
        """Read local files in this thread, and note how long that has waited."""
        started, computed_before = time.perf_counter(), time.thread_time()
        for column, row, files, _ in cells:
            self._put(raw, column, row, files, [_read(files.folder, name) for name in files.names])
        if self._waited_for_disk <= _TOLERATED_WAIT_SECONDS:
            computed = time.thread_time() - computed_before
            waited = time.perf_counter() - started - _TOLERATED_SLOWNESS * computed
            self._waited_for_disk = max(0, self._waited_for_disk + waited)

    def _put(
        self,
        raw: RawBatch,
        column: Column,
        row: int,
        files: NamedFiles,
        contents: list[bytes | ShardmixError],
    ) -> None:
        """Put a row's files into its batch, in the column for their extension, or fail the row."""
        value = files.filled(contents)
        raw.columns[column][row] = None
        if isinstance(value, ShardmixError):
            place = f"{self._shards[int(raw.shard[row])].description}, sample"
            error = type(value)(f"{place} {printable(raw.keys[row])!r}: {value}")
            raw.failures.setdefault(row, error)
        else:
            decoded_as = column._replace(extension=files.extension)
            raw.put(decoded_as, [row], [NULL if value is None else value])

    def _release(self, cells: list[_Cell], keeps: bool) -> None:
        """Let go of some cells' files. With `keeps`, those that were started become spares."""
        for fetch in _fetches_in(cells):
            fetch.users -= 1
            if fetch.users:
                continue
            key = (fetch.folder, fetch.name)
            del self._wanted[key]
            fetch.is_due = False
            if fetch.job and keeps:
                self._spares[key] = fetch
            elif fetch.job:
                self._drop(fetch)

    def _drop(self, fetch: _Fetch) -> None:
        self._started -= 1
        with self._lock:
            self._held_bytes -= fetch.nbytes
            fetch.nbytes = 0
            fetch.is_dropped = True
        fetch.job = None  # the fetch may stay in a queue, and must not keep the bytes there

    def close(self) -> None:
        self._pool.shutdown()
        self._wanted.clear()
        self._unstarted.clear()
        self._spares.clear()


def _named_files_in(raw: RawBatch) -> list[tuple[Column, int, NamedFiles]]:
    """Return the column and the row of all that a batch still lacks."""
    found = []
    for column, values in raw.columns.items():
        if column.of_row and NamedFiles in map(type, values):
            rows = [row for row, value in enumerate(values) if type(value) is NamedFiles]
            found += [(column, row, values[row]) for row in rows]
    return found


def _fetches_in(cells: list[_Cell]) -> Iterator[_Fetch]:
    return itertools.chain.from_iterable(cell.fetches or () for cell in cells)


def _read(
    folder: FileFolder, name: str, on_size: Callable[[int], None] | None = None
) -> bytes | ShardmixError:
    """Return a file's bytes, or the error that takes its sample's place."""
    try:
        return folder.read(name, on_size)
    except ShardmixError as error:
        return error.with_traceback(None)
