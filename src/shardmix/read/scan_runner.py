"""What the two ways of moving cursors have in common. The `ScanFetcher` decides on the moves."""

import abc
from collections.abc import Callable
from typing import NamedTuple

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.cursor import ScanOptions
from shardmix.formats.tables import SampleBlock
from shardmix.read.budget import Budget
from shardmix.read.buffer import ReadBuffer
from shardmix.read.fetcher import Turn
from shardmix.read.scan import PausedScans, Scan
from shardmix.read.scan_shards import ScanShard, ScanShards
from shardmix.read.shards import ShardTable, index_of, sample_ids
from shardmix.util.arrays import Ints, find_runs, places_by_value
from shardmix.util.threads import ThreadPool


class Move(NamedTuple):
    """A scan is to go on up to the index `stop`."""

    scan: Scan
    stop: int
    is_long: bool  # whether it fetches as it decodes, and not all at its start


class ScanRunner(abc.ABC):
    """Moves cursors, and puts what they read into the buffer. One thread calls it.

    In each turn it is given its moves one by one, and then `finish_turn` is called.
    """

    finishes_sections: bool
    """Whether a move may go past the due samples to the section's end, which frees its cursor."""

    pools: list[ThreadPool]

    def __init__(
        self,
        shards: ShardTable,
        buffer: ReadBuffer,
        budget: Budget,
        open_shards: ScanShards,
        paused: PausedScans,
    ) -> None:
        self._shards = shards
        self._buffer = buffer
        self._budget = budget
        self._open_shards = open_shards
        self._paused = paused
        self._corrupt: dict[int, list[tuple[range, ShardmixError]]] = {}  # by shard

    @abc.abstractmethod
    def adapt(self, options: ScanOptions) -> ScanOptions:
        """Return the options of a new cursor as this runner needs them."""

    @abc.abstractmethod
    def add(self, move: Move, turn: Turn) -> None:
        """Take a move, and perhaps start it."""

    @abc.abstractmethod
    def finish_turn(self, turn: Turn) -> None:
        """Start or finish all moves that were added, unless the buffer is interrupted."""

    def wanted(self, shard: ScanShard, start: int, stop: int, turn: Turn) -> Ints:
        """Return the indexes from `start` up to `stop` that the lookahead still lacks."""
        first_id, stop_id = sample_ids(shard.number, start), sample_ids(shard.number, stop)
        return index_of(self._buffer.missing_between(first_id, stop_id, turn.last_chunk))

    def corrupt_ranges(self, shard: int) -> list[tuple[range, ShardmixError]]:
        """Return the indexes of a shard that scans could not read, with the reasons."""
        return list(self._corrupt.get(shard, ()))

    def _advance(
        self, scan: Scan, stop: int, wanted: Ints, put: Callable[[ScanShard, SampleBlock], bool]
    ) -> None:
        """Move a scan, and put or fail each wanted sample. It stops if `put` returns False."""
        shard = scan.shard
        for block in scan.read_until(stop, wanted, self._shards):
            self._open_shards.learn(shard, block)
            if not put(shard, SampleBlock(sample_ids(shard.number, block.ids), block.table)):
                break
            del block  # before the next one is read
        if scan.error is None:
            return
        lost = wanted[wanted >= scan.error_index]
        if scan.entries > 1 and isinstance(scan.error, DataError):
            # A scan for each entry point finds out exactly which samples are corrupt.
            for _, positions in places_by_value(find_runs(shard.file.entry_points, lost)[0]):
                first, last = lost[positions[[0, -1]]].tolist()
                retry = Scan(shard, first, last, scan.options)
                self._advance(retry, last + 1, lost[positions], put)
                retry.close()
            return
        error = self._shards.with_shard_name(shard.number, scan.error)
        unread = range(scan.error_index, scan.stop)
        self._corrupt.setdefault(shard.number, []).append((unread, error))
        self._buffer.fail(sample_ids(shard.number, lost), error)

    def _pause_or_close(self, scan: Scan) -> None:
        if scan.start < scan.position < scan.stop and scan.error is None:
            self._paused.add(scan)
        else:
            scan.close()

    def close(self) -> None:
        for pool in self.pools:
            pool.shutdown()
