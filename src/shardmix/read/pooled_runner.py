"""Moves cursors in pools of threads, for formats that decode without the GIL."""

import threading
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from shardmix.formats.base import REQUESTS_OF_A_READ
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.tables import SampleBlock
from shardmix.read.buffer import ReadBuffer
from shardmix.read.fetcher import Quota, Turn, put_picked, submit_or_abort
from shardmix.read.scan_runner import Move, ScanRunner
from shardmix.read.scan_shards import ScanShard
from shardmix.read.shards import Access, ShardTable, sample_ids
from shardmix.util.arrays import Ints
from shardmix.util.threads import Job, ThreadPool

_DECODING_THREADS = 2
_REMOTE_SEQUENTIAL_THREADS = 4
_GROUP_BYTES = 2**23  # of the samples and the footers of the moves that start together
_SMALL_BLOCK_BYTES = 2**21  # for a larger block, merging would cost more than it saves


class _Waiting(NamedTuple):
    """A move that has not started."""

    move: Move
    wanted: Ints
    sample_bytes: int


class _BlockMerger:
    """Collects the small blocks of so many `moves`, and puts them into the buffer together.

    The buffer cuts each table into a slab for each chunk. Row groups would make many tiny slabs,
    each of which costs as much as a large one. Any thread may use this.
    """

    def __init__(self, shards: ShardTable, buffer: ReadBuffer, moves: int) -> None:
        self._shards = shards
        self._buffer = buffer
        self._open_moves = moves
        self._blocks: dict[tuple[int, Hashable], list[SampleBlock]] = defaultdict(list)
        self._nbytes = 0
        self._lock = threading.Lock()

    def put(self, shard: ScanShard, block: SampleBlock) -> bool:
        nbytes = block.table.nbytes
        if nbytes > _SMALL_BLOCK_BYTES:
            put_picked(self._buffer, block, shard.picker)
            return True
        with self._lock:
            self._blocks[self._shards.alike[shard.catalog_number], block.table.layout].append(block)
            self._nbytes += nbytes
            is_full = self._nbytes >= _GROUP_BYTES
        if is_full:
            self._flush()
        return True

    def end_move(self) -> None:
        with self._lock:
            self._open_moves -= 1
            is_last = not self._open_moves
        if is_last:
            self._flush()

    def _flush(self) -> None:
        with self._lock:
            blocks, self._blocks = self._blocks, defaultdict(list)
            self._nbytes = 0
        for catalog, layout in list(blocks):
            merged = _merged(blocks.pop((catalog, layout)))
            put_picked(self._buffer, merged, self._shards.pickers[catalog])


def _merged(blocks: list[SampleBlock]) -> SampleBlock:
    if len(blocks) == 1:
        return blocks[0]
    first, *following = [block.table for block in blocks]
    return SampleBlock(
        np.concatenate([block.ids for block in blocks]), first.concatenated(following)
    )


class PooledRunner(ScanRunner):
    """Moves start in groups, once room is set aside for all their samples. They end unaided."""

    finishes_sections = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        scan_threads, decoding_threads = _thread_counts(self._shards)
        self._scan_pool = ThreadPool(scan_threads, "shardmix-fetch")
        self._decoding_pool = ThreadPool(decoding_threads, "shardmix-decode")
        self.pools = [self._scan_pool, self._decoding_pool]
        self._running = Quota(self._budget.cursor_bytes)
        self._group: list[_Waiting] = []
        self._group_bytes = 0

    def adapt(self, options: ScanOptions) -> ScanOptions:
        return options

    def add(self, move: Move, turn: Turn) -> None:
        shard = move.scan.shard
        wanted = self.wanted(shard, move.scan.position, move.stop, turn)
        sample_bytes = self._open_shards.sample_bytes(shard)
        self._group.append(_Waiting(move, wanted, sample_bytes))
        self._group_bytes += len(wanted) * sample_bytes + shard.file.nbytes
        if self._group_bytes >= min(_GROUP_BYTES, self._budget.chunk_bytes):
            self._start_group(turn)

    def finish_turn(self, turn: Turn) -> None:
        if self._group:
            self._start_group(turn)

    def _start_group(self, turn: Turn) -> None:
        group, self._group = self._group, []
        self._group_bytes = 0
        ids = np.concatenate([sample_ids(move.scan.shard.number, at) for move, at, _ in group])
        counts = [len(waiting.wanted) for waiting in group]
        nbytes = np.repeat([waiting.sample_bytes for waiting in group], counts)
        if not turn.is_urgent:
            excess = max(self._excess(waiting.move.scan.cursor.nbytes) for waiting in group)
            self._buffer.wait_for_room(int(nbytes.sum()) + excess)
        if self._buffer.is_interrupted:
            for waiting in group:
                self._pause_or_close(waiting.move.scan)
            return
        self._buffer.expect(ids, nbytes)
        self._buffer.request(ids)
        merger = _BlockMerger(self._shards, self._buffer, len(group))
        for move, wanted, _ in group:
            self._start(move, wanted, merger)

    def _excess(self, working_bytes: int) -> int:
        """A cursor in huge pages takes more than is meant for all, so samples must make room."""
        return max(0, working_bytes - self._budget.cursor_bytes)

    def _start(self, move: Move, wanted: Ints, merger: _BlockMerger) -> None:
        scan = move.scan
        working_bytes = scan.cursor.nbytes + scan.shard.file.nbytes
        excess = self._excess(working_bytes)
        self._running.limit = self._budget.cursor_bytes - self._paused.nbytes
        self._running.acquire(working_bytes)
        self._buffer.charge(excess)

        def decode() -> None:
            self._advance(scan, move.stop, wanted, merger.put)
            merger.end_move()

        def work(earlier: Job[None] | None) -> None:
            try:
                if earlier:
                    earlier.result()
                scan.prepare()
                if move.is_long:
                    decode()
                else:
                    self._decoding_pool.submit(decode).result()
            finally:
                self._running.release(working_bytes)
                self._buffer.charge(-excess)

        scan.job = submit_or_abort(self._scan_pool, self._buffer, work, scan.job)
        scan.position = move.stop
        if scan.position < scan.stop:
            self._paused.add(scan)

    def close(self) -> None:
        self._running.close()
        super().close()


def _thread_counts(shards: ShardTable) -> tuple[int, int]:
    """Return how many threads run scans, and how many decode for them if they do not themselves."""
    threads = max(1, shards.settings.network.concurrency // REQUESTS_OF_A_READ)
    if (shards.remote & (shards.access == Access.SECTIONS)).any():
        # Memory that a thread has freed serves only that thread. So what many fetch, few decode.
        return threads, _DECODING_THREADS
    if (shards.remote & shards.is_scanned).any():
        return min(threads, _REMOTE_SEQUENTIAL_THREADS), 0
    return _DECODING_THREADS, 0
