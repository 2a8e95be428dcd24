"""The thread that fills the buffer ahead of delivery."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue

from shardmix.read.budget import Budget
from shardmix.read.buffer import ReadBuffer
from shardmix.read.chunks import Chunk
from shardmix.read.fetcher import AT_ONCE
from shardmix.read.lookahead_size import LookaheadSize
from shardmix.read.routing import Router
from shardmix.read.trial import Trial
from shardmix.util.threads import ThreadPool

_PATIENCE_SECONDS = 1.0
# The chunks that may wait for delivery. The buffer bounds their samples, but not the local ones.
_MOST_READY = 24


class PrefetchThread:
    """Keeps a lookahead of the next chunks, has the first requested, and hands that one over.

    It goes no further than one chunk until `start_reading_ahead` is called, so that nothing
    competes with the first batch.

    Args:
        pool: Has the one thread, which serves plan after plan. A new thread would get another of
            glibc's arenas, whose pages are fresh at first, and are kept when the thread has ended.
        chunks: The plan's chunks. Making one may wait for storage.
        router: Fetches them.
        buffer: Takes their samples.
        budget: Says how long the lookahead is.
        is_hurried: Whether a chunk is fetched with a short lookahead rather than keep the consumer
            waiting for a full one. That costs some smaller requests.
        ready_lookaheads: As many samples as so many lookaheads have may wait for delivery.
        trial: If the plan follows a change. While it lasts, each delivery lets only one more chunk
            be ready.
    """

    def __init__(
        self,
        pool: ThreadPool,
        chunks: Iterator[Chunk],
        router: Router,
        buffer: ReadBuffer,
        budget: Budget,
        is_hurried: bool,
        ready_lookaheads: int,
        trial: Trial | None,
    ) -> None:
        self._chunks = chunks
        self._router = router
        self._buffer = buffer
        self._budget = budget
        self._is_hurried = is_hurried
        self._lookahead: deque[Chunk] = deque()
        self._size = LookaheadSize()
        self._chunk_numbers = itertools.count(AT_ONCE + 1)
        self._ready: SimpleQueue[Chunk | BaseException | None] = SimpleQueue()
        # One for each chunk that may be made ready. A semaphore would not do: Ctrl-C can strike
        # while the consumer holds its lock, and `stop` would then wait for that lock for ever.
        self._permits: SimpleQueue[bool] = SimpleQueue()
        self._permit(1)
        ready_chunks = ready_lookaheads * budget.lookahead_samples // budget.chunk_samples
        self._withheld_permits = min(ready_chunks, _MOST_READY)
        self._trial = trial
        self._trial_fetch = threading.Lock()  # is held while the trial fetches
        self._is_reading_ahead = False
        self._is_stopping = False
        self._job = pool.submit(self._run)

    def _run(self) -> None:
        patience = 0 if self._is_hurried else math.inf
        try:
            while self._permits.get() and self._fetch_next_chunk(patience):
                self._buffer.count_requested_chunks(1)
                self._size.drop_first()
                self._ready.put(self._lookahead.popleft())
                patience = max(patience, _PATIENCE_SECONDS)
            self._ready.put(None)
        except BaseException as error:
            self._ready.put(error)

    def _fetch_next_chunk(self, patience: float) -> bool:
        """Request the samples of the next chunk, and tell whether it is then to be handed over."""
        if self._is_stopping or not (self._lookahead or self._add_chunk()):
            return False
        with self._trial_fetch:
            if self._is_stopping:  # what a trial looks up would then be thrown away
                return False
            trial = self._trial
            is_fetched = trial and trial.try_to_fetch(self._lookahead)
        if not is_fetched:
            self._fill_lookahead(patience)
            if not self._is_stopping:
                self._router.fetch(self._lookahead)
        return not self._is_stopping

    def _fill_lookahead(self, patience: float) -> None:
        """Add chunks until it is full, or the consumer has waited for `patience` seconds."""
        deadline = time.monotonic() + patience
        size = self._size
        while not self._is_stopping and not self._budget.fills_lookahead(size.samples, size.nbytes):
            if time.monotonic() >= deadline and self._ready.empty():
                break
            if self._add_chunk() is None:
                break

    def _add_chunk(self) -> Chunk | None:
        """Put the plan's next chunk into the lookahead, if there is one."""
        chunk = next(self._chunks, None)
        if chunk is None:
            return None
        chunk.number = next(self._chunk_numbers)
        slots = chunk.slots()
        self._buffer.schedule(slots, chunk.number)
        self._lookahead.append(chunk)
        shared = slots if self._budget.entries > 1 else slots[:0]
        self._size.append(chunk.samples, chunk.nbytes, shared, self._buffer.expected_sizes(shared))
        return chunk

    def next_chunk(self) -> Chunk | None:
        """Wait for the next chunk whose samples are all requested. None follows the last."""
        chunk = self._ready.get()
        if isinstance(chunk, BaseException):
            raise chunk
        return chunk

    def chunk_delivered(self) -> None:
        self._buffer.count_requested_chunks(-1)
        if self._trial:
            self._trial.chunks_left -= 1
            if not self._trial.chunks_left:
                self._trial = None
        self._permit(1)
        self._read_further_ahead()

    def start_reading_ahead(self) -> None:
        if not self._is_reading_ahead:
            self._is_reading_ahead = True
            self._read_further_ahead()

    def _read_further_ahead(self) -> None:
        """Let one more chunk be ready while the plan is on trial, and after that all."""
        if self._withheld_permits:
            permits = 1 if self._trial else self._withheld_permits
            self._withheld_permits -= permits
            self._permit(permits)

    def _permit(self, chunks: int) -> None:
        for _ in range(chunks):
            self._permits.put(True)

    def stop(self, waits: bool) -> None:
        """End the work. Unless this `waits`, the thread may still hang in storage afterwards."""
        self._is_stopping = True
        # The next plan will want what a trial is fetching, and would only look it up again.
        if waits and self._trial_fetch.acquire(timeout=_PATIENCE_SECONDS):
            self._trial_fetch.release()
        self._buffer.interrupt()
        self._permit(1)
        self._ready.put(None)
        if waits:
            self._job.result()
