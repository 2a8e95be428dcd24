"""Fetches samples by moving cursors through shards, where no index says which bytes to read.

When a sample is due, the nearest cursor before it moves up to it, and takes along every sample of
the lookahead that it passes. In a long section the cursor is then paused for the next shuffle
window. A sample that all cursors have passed, because it was not yet in the lookahead or there was
no room for it, is reached by a new cursor.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE
from shardmix.errors import ShardmixError
from shardmix.formats.cursor import ScanOptions
from shardmix.read.budget import Budget
from shardmix.read.buffer import ReadBuffer
from shardmix.read.fetcher import AT_ONCE, Turn
from shardmix.read.inline_runner import InlineRunner
from shardmix.read.merging import column_gap
from shardmix.read.pooled_runner import PooledRunner
from shardmix.read.scan import PausedScans, Scan
from shardmix.read.scan_runner import Move, ScanRunner
from shardmix.read.scan_shards import ScanShard, ScanShards
from shardmix.read.shards import Access, ShardTable, index_of, sample_ids, shard_of
from shardmix.util.arrays import Ints, places_by_value, runs
from shardmix.util.threads import Job, ThreadPool, in_order

_FOOTER_THREADS = 2
_BRIDGED_BYTES = 2**16  # of unwanted stretches, which cost less than another search in the index
_SPARSE_SHARE = 1 / 4  # of a catalog's samples, below which a selection is sparse
_NEAR_REST = 1 / 4  # of a move's length
_KEPT_FOR_SUBSTITUTES = 1 / 8  # of the buffer


class ScanLookup(NamedTuple):
    """Newly wanted samples, whose sizes are being estimated."""

    ids: Ints
    shards: Ints
    counts: Ints  # of the samples in each shard
    jobs: list[Job[None]]


class ScanFetcher:
    """The `Fetcher` for `Access.SEQUENTIAL` and `Access.SECTIONS`.

    It decides which cursor moves how far, and leaves the moving to the format's `ScanRunner`.
    """

    def __init__(self, shards: ShardTable, buffer: ReadBuffer, budget: Budget) -> None:
        self._shards = shards
        self._buffer = buffer
        self._budget = budget
        self._open_shards = ScanShards(shards, budget.footer_bytes)
        self._paused = PausedScans(shards, budget)
        self._pooled = PooledRunner(shards, buffer, budget, self._open_shards, self._paused)
        self._inline = InlineRunner(shards, buffer, budget, self._open_shards, self._paused)
        self._opening_width = _opening_threads(shards)
        self._opening_pool = ThreadPool(self._opening_width, "shardmix-index")
        # A thread that is inside pyarrow when the interpreter ends takes the process down.
        pools = [self._opening_pool, *self._pooled.pools, *self._inline.pools]
        self._stop_threads = weakref.finalize(self, _stop, shards, pools)
        self._selected_share = np.bincount(shards.catalog_of, 1 / shards.spread)  # by catalog
        self._kept_sections: deque[Ints] = deque()  # as slots in the buffer

    def look_up(self, ids: Ints) -> ScanLookup:
        first, counts = runs(shard_of(ids))
        numbers = shard_of(ids[first])
        jobs = self._open_shards.start_estimates(numbers, self._opening_pool)
        return ScanLookup(ids, numbers, counts, jobs)

    def finish_lookup(self, lookup: ScanLookup) -> None:
        for job in lookup.jobs:
            job.result()
        sample_bytes = self._open_shards.estimates(lookup.shards)
        self._buffer.expect(lookup.ids, np.repeat(sample_bytes, lookup.counts))

    def fetch(self, due_ids: Ints, turn: Turn, lookups: Sequence[ScanLookup]) -> None:
        for move in self._moves(due_ids, turn):
            self._runner_of(move.scan.shard).add(move, turn)
        self._pooled.finish_turn(turn)
        self._inline.finish_turn(turn)

    def _runner_of(self, shard: ScanShard) -> ScanRunner:
        return self._pooled if self._shards.scans_in_pool[shard.catalog_number] else self._inline

    def _moves(self, due_ids: Ints, turn: Turn) -> Iterator[Move]:
        """Yield the moves that reach the due samples. Shards are opened as their turn comes."""
        due = {
            number: due_ids[positions] for number, positions in places_by_value(shard_of(due_ids))
        }
        # Paused scans go first, so that those which are paused in this turn do not displace them.
        numbers = sorted(due, key=lambda number: not self._paused.in_shard(number))
        # `in_order` holds twice its width of results, each of which may be a large footer.
        width = max(1, min(self._opening_width, self._open_shards.count_that_fit(numbers[0]) // 2))
        opened = in_order(self._open, numbers, width, pool=self._opening_pool)
        for number, shard in zip(numbers, opened):
            if isinstance(shard, ShardmixError):
                self._buffer.fail(due[number], shard)
                continue
            indexes = self._without_unreadable(shard, index_of(due[number]))
            catalog = shard.catalog_number
            for start, stop in self._spans_with(shard, indexes):
                sample_bytes = self._open_shards.sample_bytes(shard)
                if shard.catalog.stretch_tokens:
                    yield from self._moves_by_run(shard, start, stop, turn)
                elif self._budget.is_long_section(
                    self._shards, catalog, stop - start, sample_bytes
                ):
                    inside = indexes[slice(*indexes.searchsorted([start, stop]))]
                    yield from self._long_moves(shard, start, stop, inside, turn)
                else:
                    yield from self._short_move(shard, start, stop, turn)

    def _open(self, number: int) -> ScanShard | ShardmixError:
        paused = self._paused.in_shard(number)[:1]
        return paused[0].shard if paused else self._open_shards.open(number)

    def _without_unreadable(self, shard: ScanShard, indexes: Ints) -> Ints:
        """Fail the samples that are known to be corrupt or absent, and return the others."""
        unreadable = self._runner_of(shard).corrupt_ranges(shard.number)
        if indexes[-1] >= shard.samples:
            error = self._shards.with_shard_name(shard.number, shard.wrong_count(shard.samples))
            unreadable.append((range(shard.samples, int(indexes[-1]) + 1), error))
        for samples, error in unreadable:
            is_inside = (indexes >= samples.start) & (indexes < samples.stop)
            self._buffer.fail(sample_ids(shard.number, indexes[is_inside]), error)
            indexes = indexes[~is_inside]
        return indexes

    def _spans_with(self, shard: ScanShard, indexes: Ints) -> list[tuple[int, int]]:
        """Return the sections that have some indexes. Short neighbours are joined, to save work."""
        most_samples = self._budget.joined_samples(self._open_shards.sample_bytes(shard))
        spans: list[tuple[int, int]] = []
        for start, stop in shard.sections_with(indexes):
            if spans and spans[-1][1] == start and stop - spans[-1][0] <= most_samples:
                start = spans.pop()[0]
            spans.append((start, stop))
        return spans

    def _short_move(self, shard: ScanShard, start: int, stop: int, turn: Turn) -> Iterator[Move]:
        """Yield a move that reads all of a span that is wanted, unless nothing is."""
        if turn.is_urgent:
            self._keep_for_substitutes(shard, start, stop)
        wanted = self._runner_of(shard).wanted(shard, start, stop, turn)
        if len(wanted):
            scan = self._new_scan(shard, int(wanted[0]), int(wanted[-1]), is_long=False)
            yield Move(scan, scan.stop, is_long=False)

    def _moves_by_run(self, shard: ScanShard, start: int, stop: int, turn: Turn) -> Iterator[Move]:
        """Yield a move for each run of wanted samples in a span, where any can be read alone."""
        wanted = self._runner_of(shard).wanted(shard, start, stop, turn)
        gap_bytes = (np.diff(wanted) - 1) * shard.sample_bytes
        for run in filter(len, np.split(wanted, np.flatnonzero(gap_bytes > _BRIDGED_BYTES) + 1)):
            scan = self._new_scan(shard, int(run[0]), int(run[-1]), is_long=False)
            yield Move(scan, scan.stop, is_long=False)

    def _long_moves(
        self, shard: ScanShard, start: int, stop: int, due: Ints, turn: Turn
    ) -> Iterator[Move]:
        """Send each due sample of a section to the nearest scan before it, or to a new one."""
        paused = [
            scan
            for scan in self._paused.in_shard(shard.number)
            if start <= scan.position < stop and scan.error is None
        ]
        paused.sort(key=lambda scan: scan.position)
        nearest = np.searchsorted([scan.position for scan in paused], due, "right")
        moves = []
        for number, positions in places_by_value(nearest):
            if number:
                scan = paused[number - 1]
                self._paused.remove(scan)
            else:
                wanted = self._runner_of(shard).wanted(shard, start, int(due[0]) + 1, turn)
                scan = self._new_scan(
                    shard, int(wanted.min(initial=due[0])), stop - 1, is_long=True
                )
            moves.append(Move(scan, int(due[positions[-1]]) + 1, is_long=True))
        if self._is_worth_finishing(shard, moves[-1].stop, stop, turn):
            moves[-1] = moves[-1]._replace(stop=stop)
        elif self._selected_share[shard.catalog_number] < _SPARSE_SHARE:
            moves[-1] = self._with_near_rest(moves[-1], stop, turn)
        yield from moves

    def _with_near_rest(self, move: Move, section_stop: int, turn: Turn) -> Move:
        """Go on to the section's last wanted sample, if that adds little to the move.

        A window of a sparse selection lies in more shards than can keep a paused cursor. Each would
        be read from its start again, for a few more samples.
        """
        shard = move.scan.shard
        rest = self._runner_of(shard).wanted(shard, move.stop, section_stop, turn)
        if len(rest) and rest[-1] - move.stop < (move.stop - move.scan.position) * _NEAR_REST:
            return move._replace(stop=int(rest[-1]) + 1)
        return move

    def _is_worth_finishing(self, shard: ScanShard, start: int, stop: int, turn: Turn) -> bool:
        """Tell whether the lookahead has about all the rest of a section."""
        if not self._runner_of(shard).finishes_sections:
            return False
        wanted = len(self._runner_of(shard).wanted(shard, start, stop, turn))
        selected_share = self._selected_share[shard.catalog_number]
        if selected_share == 1:
            return wanted == stop - start
        # Of a selection only the average is known, so this leaves some room for chance.
        return bool(wanted >= 3 / 4 * (stop - start) * selected_share - 4)

    def _new_scan(self, shard: ScanShard, first: int, last: int, is_long: bool) -> Scan:
        options = ScanOptions(
            pick=shard.pick,
            block_bytes=self._budget.whole_section_bytes,
            sample_bytes=self._open_shards.sample_bytes(shard),
            gap_bytes=column_gap(shard.catalog),
            on_progress=self._shards.monitor.raise_if_stopped,
        )
        if is_long:  # it may be paused, and then holds a block and a request
            access = self._shards.catalog_access[shard.catalog_number]
            request_bytes = self._budget.scan_request(access)
            block_bytes = self._budget.block_bytes
            options = replace(options, block_bytes=block_bytes, request_bytes=request_bytes)
        return Scan(shard, first, last, self._runner_of(shard).adapt(options))

    def _keep_for_substitutes(self, shard: ScanShard, start: int, stop: int) -> None:
        """Want a whole section that is decoded for one substitute, since more may come from it."""
        limit = self._budget.buffered_bytes * _KEPT_FOR_SUBSTITUTES
        sample_bytes = self._open_shards.sample_bytes(shard)
        if (stop - start) * sample_bytes > limit:
            return
        slots, new_ids = self._buffer.want(sample_ids(shard.number, np.arange(start, stop)))
        self._buffer.expect(new_ids, np.full(len(new_ids), sample_bytes))
        self._buffer.schedule(slots, AT_ONCE)
        self._kept_sections.append(slots)
        kept_bytes = sum(map(self._buffer.expected_bytes, self._kept_sections))
        while kept_bytes > limit and len(self._kept_sections) > 1:
            oldest = self._kept_sections.popleft()
            kept_bytes -= self._buffer.expected_bytes(oldest)
            self._buffer.release(oldest)

    def close(self) -> None:
        self._pooled.close()
        self._inline.close()
        self._paused.close()
        self._opening_pool.shutdown()
        self._stop_threads.detach()
        self._open_shards.clear()


def _opening_threads(shards: ShardTable) -> int:
    """Return how many threads open shards. Without a footer or a network, none are needed."""
    if (shards.is_scanned & shards.remote).any():
        return min(SHARDS_AT_ONCE, shards.settings.network.concurrency)
    return _FOOTER_THREADS if Access.SECTIONS in shards.access else 0


def _stop(shards: ShardTable, pools: list[ThreadPool]) -> None:
    shards.monitor.stopped.set()
    for pool in pools:
        pool.shutdown()
