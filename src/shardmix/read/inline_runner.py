"""Moves cursors in the fetcher's own thread, for formats that gain nothing by more threads."""

import functools
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.tables import SampleBlock
from shardmix.read.fetcher import Turn, put_picked
from shardmix.read.scan import Scan
from shardmix.read.scan_runner import Move, ScanRunner
from shardmix.read.scan_shards import ScanShard
from shardmix.storage.base import Monitor
from shardmix.storage.remote_source import Prefetcher, ReadAhead
from shardmix.util.progress import Progress
from shardmix.util.threads import ThreadPool, in_order

_FIRST_TITLE = "Reading the shards of the first shuffle window"


class InlineRunner(ScanRunner):
    """A move waits for room block by block, while other threads fetch its next bytes."""

    finishes_sections = False  # that would hold up the due chunk

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        request_pool = ThreadPool(self._shards.settings.network.concurrency, "shardmix-fetch")
        self.pools = [request_pool]
        self._prefetcher = Prefetcher(request_pool, self._budget.read_ahead_requests)
        self._moves: list[Move] = []
        self._has_run = False
        self._shown = threading.local()  # has the `progress` of the moves in that thread

    def adapt(self, options: ScanOptions) -> ScanOptions:
        return replace(
            options,
            # Such a cursor keeps no block while it is paused, and fewer blocks cost less to sort.
            block_bytes=max(options.block_bytes, self._budget.chunk_bytes // 2),
            read_ahead=ReadAhead(self._prefetcher),
            # It holds no reference to the runner, which a paused cursor would then keep alive.
            on_progress=functools.partial(_on_progress, self._shards.monitor, self._shown),
        )

    def add(self, move: Move, turn: Turn) -> None:
        self._moves.append(move)

    def finish_turn(self, turn: Turn) -> None:
        moves, self._moves = self._moves, []
        title = None if self._has_run or turn.is_urgent else _FIRST_TITLE
        self._has_run = True
        with Progress(title, len(moves)) as progress:
            self._shown.progress = progress
            for group in self._groups_that_fit(moves):
                self._prepare_side_by_side(group, title)
                for move in group:
                    self._run(move, turn)
                    progress.advance(1)

    def _groups_that_fit(self, moves: list[Move]) -> Iterator[list[Move]]:
        """Cut moves into groups whose cursors may be open together."""
        most_open = self._paused.most_open
        group: list[Move] = []
        nbytes = 0
        for move in moves:
            if group and (nbytes > self._budget.cursor_bytes or len(group) >= most_open):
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

    def _run(self, move: Move, turn: Turn) -> None:
        def put_what_fits(shard: ScanShard, block: SampleBlock) -> bool:
            if not turn.is_urgent and not self._buffer.wait_for_room(block.table.nbytes):
                due = self._buffer.due_if_missing(block.ids)
                block = block.take(np.flatnonzero(due <= turn.due_chunk))
            put_picked(self._buffer, block, shard.picker)
            return not self._buffer.is_interrupted

        scan = move.scan
        if not self._buffer.is_interrupted:
            wanted = self.wanted(scan.shard, scan.position, move.stop, turn)
            self._advance(scan, move.stop, wanted, put_what_fits)
            scan.position = scan.cursor.position
        self._pause_or_close(scan)


def _on_progress(monitor: Monitor, shown: threading.local) -> None:
    monitor.raise_if_stopped()
    if progress := getattr(shown, "progress", None):
        progress.advance(0)
