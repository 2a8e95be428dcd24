"""How `buffer_bytes` is divided, and the counter that makes readers keep to their part of it."""

import threading
from dataclasses import dataclass, replace

from shardmix.errors import StorageError
from shardmix.read.shards import ShardTable

CHUNK_SAMPLES = 2**14  # planned and located together: enough that numpy's work outweighs Python's
_SMALLEST_CHUNK = 2**22
_LONGEST_STRETCH = 8


@dataclass(frozen=True)
class Budget:
    """One process's limits, in bytes unless their names say samples. The first four hold for each `ShardTable`."""

    offsets: int  # of shards that are entered in the middle
    pieces: int  # of remote sequential shards, fetched but not yet taken apart
    in_flight: int  # ranges that are being fetched, or are not yet cut into samples
    decoding: int  # rows that are being decoded, and the scans that are paused among them
    held: int  # samples that are fetched or on their way
    chunk: int  # the fetched samples of the batches that are handled together
    view: int  # those of the chunks that a request may take along
    chunk_samples: int
    view_samples: (
        int  # enough to see the shuffle windows of the process's lanes whole, if `view` allows
    )

    @classmethod
    def of(cls, shards: ShardTable, lanes: int, buffer_bytes: int) -> "Budget":
        """For a process that reads `lanes`. Local shards that can be entered are read on demand, and take none."""
        tables = shards.with_joins
        if not any(own.buffered.any() for own in tables):
            return cls(buffer_bytes // 2 // len(tables), 0, 0, 0, 0, 0, 0, CHUNK_SAMPLES, 0)
        needs = [
            (
                ~(own.sequential | own.grouped),
                own.sequential & own.remote & ~own.by_rows,
                own.ranged,
                own.by_rows,
            )
            for own in tables
        ]
        users = [sum(bool(subsets.any()) for subsets in of_tables) for of_tables in zip(*needs)]
        side, held = buffer_bytes // 4 // max(1, sum(users)), buffer_bytes * 3 // 4
        seeks, streams, ranges, groups = map(bool, users)
        window_samples = int(shards.window.sum())
        window = sum(int(own.window * own.buffered @ own.sample_bytes) for own in tables)
        chunk = max(1, min(max(window * lanes // 8, _SMALLEST_CHUNK), held // 12))
        chunk_samples = max(1, min(CHUNK_SAMPLES, chunk * window_samples // window))
        return cls(
            offsets=side * seeks,
            pieces=side * streams,
            in_flight=side * ranges,
            decoding=side * groups,
            held=max(1, held),
            chunk=chunk,
            view=held * 7 // 8 - chunk,
            chunk_samples=chunk_samples,
            # A window may start anywhere in a chunk, and those of rare subsets last longer by chance.
            view_samples=window_samples * lanes * 9 // 8 + chunk_samples,
        )

    def with_longer_view(self, times: float) -> "Budget":
        """For windows that last longer. They hold no more, since a scan keeps only what it passes."""
        times = min(times, _LONGEST_STRETCH)
        return replace(
            self, view=int(self.view * times), view_samples=int(self.view_samples * times)
        )


class Buffer:
    """Room for `limit` bytes.

    Waiting only helps while something is `pending`: a chunk that is being delivered, or a request that will give back
    what it took. Otherwise the consumer is waiting for the very reader that wants room.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._held = self._pending = 0
        self._closed = False
        self.interrupted = False  # then nobody waits for room, and readers stop as soon as they can
        self._change = threading.Condition()

    def reserve(self, size: int, needed: bool = True, pending: int = 0) -> bool:
        """Take room, after waiting for it as long as that can help. What is not `needed` may be refused."""
        with self._change:
            while (
                self._held + size > self.limit
                and self._pending
                and not (self._closed or self.interrupted)
            ):
                self._change.wait()
            if self._closed:
                raise StorageError("reading was stopped")
            if self._held + size > self.limit and not (needed or self.interrupted):
                return False
            self._held += size
            self._pending += pending
            return True

    def release(self, size: int, pending: int = 0) -> None:
        with self._change:
            self._held -= size
            self._pending -= pending
            self._change.notify_all()

    def add_pending(self) -> None:
        with self._change:
            self._pending += 1

    def interrupt(self) -> None:
        with self._change:
            self.interrupted = True
            self._change.notify_all()

    def start_anew(self, held: int) -> None:
        """End an interruption, with so many bytes held and nothing pending."""
        with self._change:
            self._held, self._pending, self.interrupted = held, 0, False

    def close(self) -> None:
        with self._change:
            self._closed = True
            self._change.notify_all()
