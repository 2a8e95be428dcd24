"""Moves cursors as the `ScanFetcher` has decided, and puts what they read into the buffer."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE
from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import REQUESTS_OF_A_READ
from shardmix.formats.tables import SampleBlock
from shardmix.read.budget import Budget
from shardmix.read.buffer import ReadBuffer
from shardmix.read.fetcher import Quota, Turn, put_picked, submit_or_abort
from shardmix.read.open_files import descriptor_allowance
from shardmix.read.scan import PausedScans, Scan
from shardmix.read.scan_shards import ScanShard, ScanShards
from shardmix.read.shards import Access, ShardTable, index_of, sample_ids
from shardmix.storage.remote_source import Prefetcher, ReadAhead
from shardmix.util.arrays import Ints, find_runs, places_by_value
from shardmix.util.progress import Progress
from shardmix.util.threads import Job, ThreadPool, in_order

_DECODING_THREADS = 2
_REMOTE_SEQUENTIAL_THREADS = 4
_MOST_OPEN_SCANS = 2**14
_DESCRIPTORS_OF_A_COMMAND = 3
_FIRST_TITLE = "Reading the shards of the first shuffle window"


class Move(NamedTuple):
    """A scan is to go on up to the index `stop`."""

    scan: Scan
    stop: int
    is_long: bool  # whether it fetches as it decodes, and not all at its start


class ScanRunner:
    """Runs moves in pools of threads, or in the caller's for formats that gain nothing by more.

    A move in a pool sets room aside for all its samples before it starts. One in the caller's
    thread waits for room block by block, while other threads fetch its next bytes.
    """

    def __init__(
        self, shards: ShardTable, buffer: ReadBuffer, budget: Budget, open_shards: ScanShards
    ) -> None:
        self._shards = shards
        self._buffer = buffer
        self._budget = budget
        self._open_shards = open_shards
        self._most_open = _MOST_OPEN_SCANS
        if any(catalog.piped for catalog in shards.catalogs):
            self._most_open = descriptor_allowance() // _DESCRIPTORS_OF_A_COMMAND
        self.paused = PausedScans(budget, self._most_open)
        self._running = Quota(budget.cursor_bytes)

        scan_threads, decoding_threads = _thread_counts(shards)
        self._scan_pool = ThreadPool(scan_threads, "shardmix-fetch")
        self._decoding_pool = ThreadPool(decoding_threads, "shardmix-decode")
        request_pool = ThreadPool(shards.settings.network.concurrency, "shardmix-fetch")
        self.pools = [self._scan_pool, self._decoding_pool, request_pool]
        self._prefetcher = Prefetcher(request_pool, budget.read_ahead_requests)

        self._corrupt: dict[int, list[tuple[range, ShardmixError]]] = {}  # by shard
        self._has_run = False
        self._shown = threading.local()  # has the `progress` of the moves in that thread
        # It holds no reference to the runner, so a paused cursor does not keep the runner alive.
        self.on_progress = functools.partial(_on_progress, shards, self._shown)

    def wanted(self, shard: ScanShard, start: int, stop: int, turn: Turn) -> Ints:
        """Return the indexes from `start` up to `stop` that the lookahead still lacks."""
        first_id, stop_id = sample_ids(shard.number, start), sample_ids(shard.number, stop)
        return index_of(self._buffer.missing_between(first_id, stop_id, turn.last_chunk))

    def corrupt_ranges(self, shard: int) -> list[tuple[range, ShardmixError]]:
        """Return the indexes of a shard that scans could not read, with the reasons."""
        return list(self._corrupt.get(shard, ()))

    def new_read_ahead(self, shard: ScanShard) -> ReadAhead | None:
        is_parallel = shard.catalog.format.decodes_in_parallel
        return None if is_parallel else ReadAhead(self._prefetcher)

    def run(self, moves: Iterable[Move], turn: Turn) -> None:
        """Start or finish all moves, unless the buffer is interrupted."""
        here = []
        for move in moves:
            if not move.scan.shard.catalog.format.decodes_in_parallel:
                here.append(move)
            elif self._buffer.is_interrupted:
                self._pause_or_close(move.scan)
            else:
                self._start_in_pool(move, turn)
        title = None if self._has_run or turn.is_urgent else _FIRST_TITLE
        self._has_run = True
        with Progress(title, len(here)) as progress:
            self._shown.progress = progress
            for group in self._groups_that_fit(here):
                self._prepare_side_by_side(group, title)
                for move in group:
                    self._run_here(move, turn)
                    progress.advance(1)

    def _pause_or_close(self, scan: Scan) -> None:
        if scan.start < scan.position < scan.stop and scan.error is None:
            self.paused.add(scan)
        else:
            scan.close()

    # Moves in the pools.

    def _start_in_pool(self, move: Move, turn: Turn) -> None:
        scan = move.scan
        wanted = self.wanted(scan.shard, scan.position, move.stop, turn)
        working_bytes = scan.cursor.nbytes
        # A cursor in huge pages takes more than is meant for all, so the samples must make room.
        excess = max(0, working_bytes - self._budget.cursor_bytes)
        if not turn.is_urgent:
            sample_bytes = self._open_shards.sample_bytes(scan.shard.number)
            self._buffer.wait_for_room(len(wanted) * sample_bytes + excess)
        self._running.limit = self._budget.cursor_bytes - self.paused.nbytes
        self._running.acquire(working_bytes)
        self._buffer.charge(excess)
        self._buffer.request(sample_ids(scan.shard.number, wanted))

        def work(earlier: Job[None] | None) -> None:
            try:
                if earlier:
                    earlier.result()
                scan.prepare()
                if move.is_long:
                    self._advance(scan, move.stop, wanted, self._put)
                else:
                    arguments = scan, move.stop, wanted, self._put
                    self._decoding_pool.submit(self._advance, *arguments).result()
            finally:
                self._running.release(working_bytes)
                self._buffer.charge(-excess)

        scan.job = submit_or_abort(self._scan_pool, self._buffer, work, scan.job)
        scan.position = move.stop
        if scan.position < scan.stop:
            self.paused.add(scan)

    # Moves in the caller's thread.

    def _groups_that_fit(self, moves: list[Move]) -> Iterator[list[Move]]:
        """Cut moves into groups whose cursors may be open together."""
        group: list[Move] = []
        nbytes = 0
        for move in moves:
            if group and (nbytes > self._budget.cursor_bytes or len(group) >= self._most_open):
                yield group
                group, nbytes = [], 0
            group.append(move)
            nbytes += move.scan.cursor.nbytes
        yield group

    def _prepare_side_by_side(self, moves: list[Move], title: str | None) -> None:
        """Open remote shards and ask for their next bytes, so that the moves seldom wait."""
        remote = [move for move in moves if move.scan.shard.catalog.remote]
        if not remote or self._buffer.is_interrupted:
            return
        unopened = [move.scan for move in remote if move.scan.position == move.scan.start]
        list(in_order(Scan.prepare, unopened, SHARDS_AT_ONCE, title))
        read_aheads = []
        for scan, stop, _ in remote:
            assert scan.options.read_ahead is not None
            scan.options.read_ahead.until = stop / scan.stop
            read_aheads.append(scan.options.read_ahead)
        self._prefetcher.expect(read_aheads)

    def _run_here(self, move: Move, turn: Turn) -> None:
        def put_what_fits(scan: Scan, block: SampleBlock) -> bool:
            if not turn.is_urgent and not self._buffer.wait_for_room(block.table.nbytes):
                due = self._buffer.due_if_missing(sample_ids(scan.shard.number, block.ids))
                block = block.take(np.flatnonzero(due <= turn.due_chunk))
            self._put(scan, block)
            return not self._buffer.is_interrupted

        scan = move.scan
        if not self._buffer.is_interrupted:
            wanted = self.wanted(scan.shard, scan.position, move.stop, turn)
            self._advance(scan, move.stop, wanted, put_what_fits)
            scan.position = scan.cursor.position
        self._pause_or_close(scan)

    # Both.

    def _advance(
        self, scan: Scan, stop: int, wanted: Ints, put: Callable[[Scan, SampleBlock], bool]
    ) -> None:
        """Move a scan, and put or fail each wanted sample. It stops if `put` returns False."""
        for block in scan.read_until(stop, wanted, self._shards):
            if not put(scan, block):
                break
            del block  # before the next one is read
        if scan.error is None:
            return
        lost = wanted[wanted >= scan.error_index]
        if scan.entries > 1 and isinstance(scan.error, DataError):
            # A scan for each entry point finds out exactly which samples are corrupt.
            entries = find_runs(scan.shard.file.entry_points, lost)[0]
            for _, positions in places_by_value(entries):
                first, last = lost[positions[[0, -1]]].tolist()
                retry = Scan(scan.shard, first, last, scan.options)
                self._advance(retry, last + 1, lost[positions], put)
                retry.close()
            return
        number = scan.shard.number
        error = self._shards.with_shard_name(number, scan.error)
        self._corrupt.setdefault(number, []).append((range(scan.error_index, scan.stop), error))
        self._buffer.fail(sample_ids(number, lost), error)

    def _put(self, scan: Scan, block: SampleBlock) -> bool:
        self._open_shards.learn(scan.shard, block)
        block = SampleBlock(sample_ids(scan.shard.number, block.ids), block.table)
        put_picked(self._buffer, block, scan.shard.picker)
        return True

    def close(self) -> None:
        self._running.close()
        for pool in self.pools:
            pool.shutdown()
        self.paused.close()


def _on_progress(shards: ShardTable, shown: threading.local) -> None:
    shards.monitor.raise_if_stopped()
    if progress := getattr(shown, "progress", None):
        progress.advance(0)


def _thread_counts(shards: ShardTable) -> tuple[int, int]:
    """Return how many threads run scans, and how many decode for them if they do not themselves."""
    threads = max(1, shards.settings.network.concurrency // REQUESTS_OF_A_READ)
    if (shards.remote & (shards.access == Access.SECTIONS)).any():
        # Memory that a thread has freed serves only that thread. So what many fetch, few decode.
        return threads, _DECODING_THREADS
    if (shards.remote & shards.is_scanned).any():
        return min(threads, _REMOTE_SEQUENTIAL_THREADS), 0
    return _DECODING_THREADS, 0
