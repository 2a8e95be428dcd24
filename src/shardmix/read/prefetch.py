"""A thread that works ahead of delivery."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from shardmix.plan.plan import Batches
from shardmix.read.budget import Budget, Buffer
from shardmix.read.reader import Reader
from shardmix.read.stock import Found
from shardmix.util.arrays import Ints
from shardmix.util.threads import join_briefly, never_on_helper_threads

_PATIENCE_SECONDS = 1.0
_MOST_READY = 24  # chunks. Their samples are bounded by the buffer, but local ones take none of it
_READY_VIEWS = 3  # the same in views, where chunks are long
_PLANNED_BYTES = 64  # of the arrays that say where one sample is


@dataclass
class Chunk:
    """A few batches, which are planned and located together."""

    batches: Batches
    shard: Ints
    index: Ints
    ids: Ints
    located: dict[Reader[Any], Any]  # what each reader's `locate` has made of its share
    in_stock: Found | None  # the samples that are no reader's share

    @property
    def samples(self) -> int:
        return len(self.shard)

    @property
    def held_bytes(self) -> int:
        fetched = sum(reader.held_bytes(own) for reader, own in self.located.items())
        return (
            _PLANNED_BYTES * self.samples
            + fetched
            + (self.in_stock.held_bytes if self.in_stock else 0)
        )


class PrefetchThread:
    """Locates and fetches chunks ahead of delivery: it calls `prefetch` for each, with later ones in view.

    The thread goes no further than the first chunk until `start_reading_ahead` is called, so that nothing competes with
    the first batch. A `hurried` one also has no others in view for that chunk, and widens its view over several
    turns where looking samples up is slow. That costs some smaller requests.
    """

    def __init__(
        self,
        chunks: Iterator[Chunk],
        prefetch: Callable[[Sequence[Chunk]], None],
        buffer: Buffer,
        budget: Budget,
        stopped: threading.Event,
        hurried: bool,
    ) -> None:
        self._chunks, self._prefetch, self._buffer = chunks, prefetch, buffer
        self._budget, self._stopped, self._hurried = budget, stopped, hurried
        self._ready: SimpleQueue[Chunk | BaseException | None] = SimpleQueue()
        self._view: deque[Chunk] = deque()
        self._turns = threading.Semaphore(1)  # one for each chunk that may be made ready
        self._reading_ahead = self._closed = False
        self._thread = threading.Thread(target=self._run, name="shardmix-ahead", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        view = self._view
        patience = 0 if self._hurried else math.inf
        try:
            while self._turns.acquire() and not self._closed:
                self._fill(view, patience)
                if not view:
                    break
                self._prefetch(view)
                self._buffer.add_pending()
                self._ready.put(view.popleft())
                patience = _PATIENCE_SECONDS if self._hurried else math.inf
            self._ready.put(None)
        except BaseException as error:
            self._ready.put(error)

    def _fill(self, view: deque[Chunk], patience: float) -> None:
        """Bring chunks into view until it is full, or delivery has waited for `patience` seconds."""
        deadline = time.monotonic() + patience
        while not (view and self._is_full(view)) and (chunk := next(self._chunks, None)):
            view.append(chunk)
            if time.monotonic() >= deadline and self._ready.empty():
                break

    def _is_full(self, view: Sequence[Chunk]) -> bool:
        samples, held = (
            sum(chunk.samples for chunk in view),
            sum(chunk.held_bytes for chunk in view),
        )
        return samples >= self._budget.view_samples or held >= self._budget.view or self._closed

    def __iter__(self) -> Iterator[Chunk]:
        while (chunk := self._ready.get()) is not None:
            if isinstance(chunk, BaseException):
                raise chunk
            yield chunk
            self._buffer.release(0, pending=1)
            self._turns.release()

    def start_reading_ahead(self) -> None:
        if not self._reading_ahead:
            self._reading_ahead = True
            self._turns.release(
                min(
                    _MOST_READY,
                    _READY_VIEWS * self._budget.view_samples // self._budget.chunk_samples,
                )
            )

    def give_up(self) -> list[Chunk]:
        """End the thread and leave the readers usable. Returns the chunks that it has not handed over."""
        self._closed = True
        self._buffer.interrupt()
        self._turns.release()
        self._thread.join()
        chunks = []
        while (chunk := self._ready.get()) is not None:
            if isinstance(chunk, BaseException):
                raise chunk
            chunks.append(chunk)
        return [*chunks, *self._view]

    @never_on_helper_threads
    def close(self) -> None:
        self._closed = True
        self._stopped.set()
        self._buffer.close()
        self._turns.release()
        join_briefly([self._thread])
