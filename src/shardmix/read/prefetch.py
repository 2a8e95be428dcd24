"""The thread that fills the buffer ahead of delivery."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import NamedTuple

from shardmix.read.budget import Budget
from shardmix.read.buffer import ReadBuffer
from shardmix.read.chunks import Chunk
from shardmix.read.fetcher import AT_ONCE
from shardmix.read.routing import Router
from shardmix.util.threads import join_briefly

_PATIENCE_SECONDS = 1.0
# The chunks that may wait for delivery. The buffer bounds their samples, but not the local ones.
_MOST_READY = 24
_READY_LOOKAHEADS = 3  # the same as a multiple of the lookahead, where chunks are long


class Trial(NamedTuple):
    """The time after a change of plan, in which little work is done ahead.

    The new plan finds most of its samples in the buffer, and the next change would waste all work
    for later chunks. So the lookahead is filled only when the due chunk needs it, and each delivery
    lets one more chunk be ready.

    Attributes:
        chunks: How many chunks are delivered until the plan is expected to last.
        stray_samples: How many samples a due chunk may fetch without a lookahead.
    """

    chunks: int = 0
    stray_samples: int = 0


class PrefetchThread:
    """Keeps a lookahead of the next chunks, has the first requested, and hands that one over.

    It goes no further than one chunk until `start_reading_ahead` is called, so that nothing
    competes with the first batch.

    Args:
        chunks: The plan's chunks. Making one may wait for storage.
        router: Fetches them.
        buffer: Takes their samples.
        budget: Says how long the lookahead is.
        is_hurried: Whether a chunk is fetched with a short lookahead rather than keep the consumer
            waiting for a full one. That costs some smaller requests.
        trial: The plan's trial, which has no chunks unless it follows a change.
    """

    def __init__(
        self,
        chunks: Iterator[Chunk],
        router: Router,
        buffer: ReadBuffer,
        budget: Budget,
        is_hurried: bool,
        trial: Trial,
    ) -> None:
        self._chunks = chunks
        self._router = router
        self._buffer = buffer
        self._budget = budget
        self._is_hurried = is_hurried
        self._lookahead: deque[Chunk] = deque()
        self._chunk_numbers = itertools.count(AT_ONCE + 1)
        self._ready: SimpleQueue[Chunk | BaseException | None] = SimpleQueue()
        self._permits = threading.Semaphore(1)  # one for each chunk that may be made ready
        ready_chunks = _READY_LOOKAHEADS * budget.lookahead_samples // budget.chunk_samples
        self._withheld_permits = min(ready_chunks, _MOST_READY)
        self._trial_chunks_left = trial.chunks
        self._stray_samples = trial.stray_samples
        self._is_reading_ahead = False
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="shardmix-ahead", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        patience = 0 if self._is_hurried else math.inf
        try:
            while self._permits.acquire() and self._fill_lookahead(patience):
                self._router.fetch(self._lookahead)
                if self._is_stopping:
                    break
                self._buffer.count_requested_chunks(1)
                self._ready.put(self._lookahead.popleft())
                patience = max(patience, _PATIENCE_SECONDS)
            self._ready.put(None)
        except BaseException as error:
            self._ready.put(error)

    def _fill_lookahead(self, patience: float) -> bool:
        """Add chunks until it is full, or the consumer has waited for `patience` seconds.

        Returns whether there is a chunk to fetch.
        """
        deadline = time.monotonic() + patience
        samples = sum(chunk.samples for chunk in self._lookahead)
        nbytes = sum(chunk.nbytes for chunk in self._lookahead)
        while not self._is_stopping:
            if self._lookahead and self._budget.fills_lookahead(samples, nbytes):
                break
            if self._lookahead and not self._needs_lookahead(self._lookahead[0]):
                break
            chunk = next(self._chunks, None)
            if chunk is None:
                break
            chunk.number = next(self._chunk_numbers)
            self._buffer.schedule(chunk.slots(), chunk.number)
            self._lookahead.append(chunk)
            samples += chunk.samples
            nbytes += chunk.nbytes
            if time.monotonic() >= deadline and self._ready.empty():
                break
        return bool(self._lookahead) and not self._is_stopping

    def _needs_lookahead(self, due: Chunk) -> bool:
        if not self._trial_chunks_left:
            return True
        return len(self._buffer.missing_among(due.slots())) > self._stray_samples

    def next_chunk(self) -> Chunk | None:
        """Wait for the next chunk whose samples are all requested. None follows the last."""
        chunk = self._ready.get()
        if isinstance(chunk, BaseException):
            raise chunk
        return chunk

    def chunk_delivered(self) -> None:
        self._buffer.count_requested_chunks(-1)
        self._trial_chunks_left = max(0, self._trial_chunks_left - 1)
        self._permits.release()
        self._read_further_ahead()

    def start_reading_ahead(self) -> None:
        if not self._is_reading_ahead:
            self._is_reading_ahead = True
            self._read_further_ahead()

    def _read_further_ahead(self) -> None:
        """Let one more chunk be ready while the plan is on trial, and after that all."""
        if self._withheld_permits:
            permits = 1 if self._trial_chunks_left else self._withheld_permits
            self._withheld_permits -= permits
            self._permits.release(permits)

    def stop(self, waits: bool) -> None:
        """End the thread. Unless this `waits`, one that hangs in storage is left behind."""
        self._is_stopping = True
        self._buffer.interrupt()
        self._permits.release()
        self._ready.put(None)
        if waits:
            self._thread.join()
        else:
            join_briefly([self._thread])
