"""Turns a plan into raw batches, whose samples are fetched ahead of need."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator

import numpy as np

from shardmix.plan.plan import Batches, Plan
from shardmix.read.budget import CHUNK_SAMPLES, Budget
from shardmix.read.buffer import ReadBuffer
from shardmix.read.chunks import Chunk, SampleList
from shardmix.read.delivery import Buffered, Delivery
from shardmix.read.fetcher import AT_ONCE
from shardmix.read.joining import Joiner
from shardmix.read.named_files import FileFetcher
from shardmix.read.prefetch import PrefetchThread
from shardmix.read.raw_batch import RawBatch
from shardmix.read.routing import Router
from shardmix.read.shards import Access, ShardTable
from shardmix.read.trial import Trial
from shardmix.util.allocator import keep_freed_memory, return_freed_memory
from shardmix.util.arrays import Ints, ceil_div, ranges
from shardmix.util.threads import ThreadPool, made_ahead, never_on_helper_threads

LOCAL_CHUNK_BYTES = 2**28  # of local samples. They are not held, but the kernel is told of them
FIRST_LOCAL_CHUNK_SAMPLES = 2**8
_MOST_LOOKED_UP_AHEAD = 16  # chunks
_READY_LOOKAHEADS = 3  # that may wait for delivery, to hide slow storage and decoding
PLANNED_BYTES = 64  # of the arrays that say where one sample is


class BatchReader:
    """Reads the batches of one process, which serves so many `lanes`, within `buffer_bytes`.

    Each chunk of the plan takes these steps:

    1. Its samples and their partners are listed, and the buffer is told that they are wanted.
    2. The fetchers look up where the newly wanted ones lie, and how large they are.
    3. It enters the lookahead, from where reads for earlier chunks may take its samples along.
    4. It becomes due, and whatever it still lacks is fetched.
    5. Its samples are taken from the buffer, delivered as batches, and released.

    A `PrefetchThread` does the first four, unless all shards are read straight from a local disk.
    Where rows name loose files, a `FileFetcher` then looks a few batches ahead, and adds those.
    """

    def __init__(self, shards: ShardTable, lanes: int, buffer_bytes: int) -> None:
        self._shards = shards
        self._budget = Budget.of(shards, lanes, buffer_bytes)
        self._buffer = ReadBuffer(self._budget.buffered_bytes)
        self._router = Router(shards, self._buffer, self._budget)
        self._joiners = [Joiner(shards, number) for number in range(len(shards.join_sources))]
        self._delivery = Delivery(shards, self._joiners)
        has_files = shards.names_files.any()
        self._files = FileFetcher(shards, self._budget.file_bytes) if has_files else None
        self._prefetch: PrefetchThread | None = None
        self._prefetch_pool = ThreadPool(1, "shardmix-ahead")
        self._taking_pool = ThreadPool(1, "shardmix-take")
        # Substitutes have cursors of their own, so that they do not move those of the stream.
        self._substitute_router: Router | None = None
        self._next_plan: Plan | None = None
        self._has_changed_plan = False
        # What was delivered since the latest change. Changes often come at regular intervals, so
        # this tells how long the next plan will last.
        self._batches_of_plan = self._samples_of_plan = 0
        self._expander = shards.open_expander()
        # Each subset costs a call of the plan some time, so the calls for many subsets are longer.
        self._planned_at_once = CHUNK_SAMPLES * min(1 + len(shards.subsets) // 64, 4)

    def stream(self, plan: Plan, kept_batches: int = 0) -> Generator[RawBatch, None, None]:
        """Yield the batches of a plan, and of any that `change_plan` puts in its place.

        Args:
            plan: The first plan.
            kept_batches: How many of the latest batches a changed plan may want again. Their
                samples stay in the buffer.
        """
        keep_freed_memory()
        self._next_plan = plan
        while self._next_plan:
            plan, self._next_plan = self._next_plan, None
            if self._shards.is_buffered.any():
                batches = self._stream_through_buffer(plan, kept_batches)
            else:
                batches = self._stream_from_disk(plan)
            if self._files:
                count = len(plan.numbers)
                batches = self._files.attached(batches, count, lambda: bool(self._next_plan))
            yield from batches

    def change_plan(self, plan: Plan) -> None:
        """Have `stream` go on with another plan for the same subsets, from its next batch."""
        self._next_plan = plan
        self._has_changed_plan = True

    def read_now(self, batches: Batches, stored: Ints | None = None) -> list[RawBatch]:
        """Read some batches that the plan does not have. Call it from the consumer's thread.

        Args:
            batches: What to read.
            stored: The samples' numbers in their catalogs, if they need not be selected ones.
        """
        if self._substitute_router is None:
            self._substitute_router = Router(
                self._shards, self._buffer, self._budget.for_substitutes()
            )
        router = self._substitute_router
        chunk = Chunk(batches, self._lists_of(batches, stored), [], number=AT_ONCE)
        for samples in chunk.lists:
            router.want(samples)
        # Unlike a planned chunk, it cannot leave a sample to the chunk that wanted it first.
        chunk.lookups = router.look_up(self._buffer.missing_among(chunk.slots()))
        router.finish_lookups(chunk)
        self._buffer.schedule(chunk.slots(), AT_ONCE)
        router.fetch([chunk])
        raw_batches = list(self._delivery.batches(chunk, self._take(chunk), router.local))
        self._buffer.release(chunk.slots())
        if self._files:
            for raw in raw_batches:
                self._files.attach_now(raw)
        return raw_batches

    def _stream_from_disk(self, plan: Plan) -> Iterator[RawBatch]:
        shards = self._shards
        subsets = len(shards.subsets)
        sample_bytes = shards.mixture.spec.schedule[0][1] @ shards.sample_bytes[:subsets]
        samples = max(1, min(self._planned_at_once, int(LOCAL_CHUNK_BYTES / sample_bytes)))
        for batches in plan.chunks(samples, FIRST_LOCAL_CHUNK_SAMPLES):
            chunk = self._want(batches)
            self._router.fetch([chunk])
            for raw in self._delivery.batches(chunk, self._take(chunk), self._router.local):
                yield raw
                if self._next_plan:
                    return

    def _stream_through_buffer(self, plan: Plan, kept_batches: int) -> Iterator[RawBatch]:
        prefetch = self._prefetch = self._start_prefetching(plan)
        self._batches_of_plan = self._samples_of_plan = 0

        def take_next() -> tuple[Chunk, list[Buffered]] | None:
            chunk = prefetch.next_chunk()
            return (chunk, self._take(chunk)) if chunk else None

        has_copies = int(self._shards.settings.repeats > 1)
        # The copy of a repeated batch may be in a chunk that a plan on trial has yet to want.
        count = max(kept_batches, has_copies)
        files = self._files
        kept = _KeptBatches(self._buffer, lambda: count + (files.batches_ahead if files else 0))
        # Putting a chunk's samples in order takes a copy, which runs beside the previous chunk.
        taking = self._taking_pool.submit(take_next)
        while taken := taking.result():
            taking = self._taking_pool.submit(take_next)
            chunk = taken[0]
            delivered = self._delivery.planned_batches(*taken, self._router.local)
            for done, raw in enumerate(delivered, 1):
                prefetch.start_reading_ahead()
                self._batches_of_plan += 1
                self._samples_of_plan += len(raw.sample)
                yield raw
                if self._next_plan:
                    prefetch.stop(waits=True)
                    taking.result()
                    kept.release_all_but_the_latest(chunk, done)
                    kept.forget()
                    self._forget_plan()
                    return
            del taken, delivered
            kept.release_all_but_the_latest(chunk, len(chunk))
            if chunk.number == self._budget.lookahead_chunks:
                self._buffer.expire_spares()
            prefetch.chunk_delivered()

    def _start_prefetching(self, plan: Plan) -> PrefetchThread:
        budget = self._budget.with_longer_lookahead(plan.lookahead_windows())
        # After a change the first batches are in the buffer, so they need no haste.
        is_hurried = self._shards.can_hurry and not self._has_changed_plan
        first_samples = budget.chunk_samples if self._has_changed_plan else 1
        chunks_at_once = self._planned_at_once // budget.chunk_samples
        # Little is planned beyond the place where the next change is expected.
        lasted = self._batches_of_plan
        first_batches = (lasted, ceil_div(lasted, 4)) if lasted else ()
        planned = plan.chunks(budget.chunk_samples, first_samples, chunks_at_once, first_batches)
        # Index pages are asked for about a window before they are needed, which hides the wait.
        looked_up_ahead = 0
        if Access.RANGES in self._shards.access:
            looked_up_ahead = min(self._budget.lookahead_chunks, _MOST_LOOKED_UP_AHEAD)
        trial = None
        was_brief = 0 < self._samples_of_plan < budget.lookahead_chunks * budget.chunk_samples
        if was_brief and not self._shards.buffers_entries:
            trial = Trial(plan, self._shards, self._router, self._buffer, budget, self._want)
        wanted = map(self._want, planned)
        on_trial = itertools.islice(wanted, trial.chunks_left if trial else 0)
        chunks = self._measured(itertools.chain(on_trial, made_ahead(wanted, looked_up_ahead)))
        ready = 1 if self._buffers_only_local_joins() else _READY_LOOKAHEADS
        pool, router = self._prefetch_pool, self._router
        return PrefetchThread(pool, chunks, router, self._buffer, budget, is_hurried, ready, trial)

    def _buffers_only_local_joins(self) -> bool:
        """To work far ahead would then hide no wait, and only take the GIL from the consumer."""
        shards = self._shards
        return not (shards.remote.any() or shards.is_buffered[: len(shards.subsets)].any())

    def _want(self, batches: Batches) -> Chunk:
        """Tell the buffer what some batches need, and start looking up the new samples."""
        batches = self._expander.expand(batches)
        lists = self._lists_of(batches)
        new_ids = np.concatenate([self._router.want(samples) for samples in lists])
        return Chunk(batches, lists, self._router.look_up(np.sort(new_ids, kind="stable")))

    def _lists_of(self, batches: Batches, stored: Ints | None = None) -> list[SampleList]:
        if stored is None:
            shard, index = self._shards.locate(batches)
        else:
            shard, index = self._shards.locate_stored(batches.subset, stored)
        rows = ranges(0, np.diff(batches.bounds))
        samples = SampleList(batches.bounds, batches.subset, shard, index, rows)
        partners = [joiner.partners_of(samples, batches.numbers) for joiner in self._joiners]
        return [samples, *partners]

    def _measured(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            self._router.finish_lookups(chunk)
            yield from self._halved_if_large(chunk)

    def _halved_if_large(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yield a chunk with its size, or its parts if its samples are larger than was expected."""
        chunk.nbytes = self._buffer.expected_bytes(chunk.slots()) + PLANNED_BYTES * chunk.samples
        if chunk.nbytes <= 2 * self._budget.chunk_bytes or len(chunk) == 1:
            yield chunk
            return
        for half in chunk.halves():
            yield from self._halved_if_large(half)

    def _take(self, chunk: Chunk) -> list[Buffered]:
        return [Buffered.take(self._buffer, samples) for samples in chunk.lists]

    def _forget_plan(self) -> None:
        if self._substitute_router:
            self._substitute_router.close()
            self._substitute_router = None
        self._buffer.reset()

    @never_on_helper_threads
    def close(self) -> None:
        self._shards.monitor.stopped.set()
        self._buffer.close()
        if self._prefetch:
            self._prefetch.stop(waits=False)
        self._prefetch_pool.shutdown()
        self._taking_pool.shutdown()
        self._router.close()
        if self._files:
            self._files.close()
        if self._substitute_router:
            self._substitute_router.close()
        for joiner in self._joiners:
            joiner.close()
        if self._shards.is_buffered.any():
            return_freed_memory()


class _KeptBatches:
    """Keeps the samples of the latest `count()` batches, which a changed plan may want again.

    They are batches in hand, and so are not counted against the buffer's room.
    """

    def __init__(self, buffer: ReadBuffer, count: Callable[[], int]) -> None:
        self._buffer = buffer
        self._count = count
        self._kept: deque[tuple[Ints, int]] = deque()  # each batch's slots and bytes

    def release_all_but_the_latest(self, delivered: Chunk, batches: int) -> None:
        """Count the first `batches` of a chunk as delivered."""
        count = self._count()
        first_kept = max(0, batches - count)
        released = [delivered.slots(0, first_kept)]
        for batch in range(first_kept, batches):
            slots = delivered.slots(batch, batch + 1)
            self._kept.append((slots, self._buffer.expected_bytes(slots)))
            self._buffer.charge(-self._kept[-1][1])
        while len(self._kept) > count:
            slots, nbytes = self._kept.popleft()
            self._buffer.charge(nbytes)
            released.append(slots)
        self._buffer.release(np.concatenate(released))

    def forget(self) -> None:
        """Count the samples against the buffer's room again, before its references are reset."""
        self._buffer.charge(sum(nbytes for _, nbytes in self._kept))
