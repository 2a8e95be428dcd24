"""Turns a plan into raw batches, which the readers fill ahead of need."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardmix.plan.plan import Batches, Plan
from shardmix.read.budget import CHUNK_SAMPLES, Budget, Buffer
from shardmix.read.joining import JoinReader
from shardmix.read.packed_rows import RowContents
from shardmix.read.parsing import Parser
from shardmix.read.prefetch import Chunk, PrefetchThread
from shardmix.read.reader import Fetched, RawBatch, Reader, SampleRequest, sample_ids
from shardmix.read.routing import Router
from shardmix.read.shards import ShardTable
from shardmix.read.stock import Stock, samples_of
from shardmix.util.allocator import keep_freed_memory
from shardmix.util.arrays import ceil_div, ranges
from shardmix.util.threads import made_ahead, never_on_helper_threads

LOCAL_CHUNK_BYTES = (
    2**28
)  # of local samples, which are not held. The kernel is told of a chunk at a time
FIRST_LOCAL_CHUNK_SAMPLES = 2**8
_MOST_LOCATED_AHEAD = 16  # chunks


class BatchReader:
    """Turns a plan into `RawBatch`es, within `buffer_bytes`. `lanes` is how many lanes this process reads."""

    def __init__(self, shards: ShardTable, lanes: int, buffer_bytes: int) -> None:
        self._shards = shards
        self._budget = budget = Budget.of(shards, lanes, buffer_bytes)
        self._buffer = Buffer(budget.held)
        self._stock, self._delivered = Stock(budget, self._buffer), 0
        self._next_plan: Plan | None = None
        self._router, self._parser = Router(shards, budget, self._buffer, lanes), Parser(shards)
        self._joins = [
            JoinReader(shards, number, budget, self._buffer, lanes)
            for number in range(len(shards.joins))
        ]
        self._readers: list[Reader[Any]] = [*self._router.readers, *self._joins]
        self.rows = RowContents(shards) if shards.settings.pack else None

    def stream(self, plan: Plan, lead: int = 0) -> Generator[RawBatch, None, None]:
        """The batches of a plan. The last `lead` are kept, for a changed plan that wants their samples again."""
        keep_freed_memory()
        self._next_plan = plan
        while own := self._next_plan:
            self._next_plan = None
            yield from self._ahead_of_need(own, lead) if self._budget.held else self._on_demand(own)

    def change_plan(self, plan: Plan) -> None:
        """Have `stream` go on with another plan for the same subsets, from its next batch."""
        self._next_plan = plan

    def _on_demand(self, plan: Plan) -> Generator[RawBatch, None, None]:
        """Local shards alone need no buffer, and the kernel does the reading ahead."""
        shards = self._shards
        sample_bytes = shards.mixture.spec.schedule[0][1] @ shards.sample_bytes
        samples = max(
            CHUNK_SAMPLES, min(64 * len(shards.subsets), 4 * CHUNK_SAMPLES)
        )  # each subset costs a bit
        for batches in plan.chunks(
            min(samples, int(LOCAL_CHUNK_BYTES / sample_bytes)), FIRST_LOCAL_CHUNK_SAMPLES
        ):
            for raw in self.fetch(batches):
                yield raw
                if self._next_plan:
                    self._give_up([], [])
                    return

    def _ahead_of_need(self, plan: Plan, lead: int) -> Generator[RawBatch, None, None]:
        budget, sample_bytes = (
            self._budget.with_longer_view(plan.window_stretch()),
            self._shards.sample_bytes,
        )
        changed = self._delivered > 0  # then the first batches are in stock, and need no haste
        first_samples = budget.chunk_samples if changed else 1
        planned = plan.chunks(
            budget.chunk_samples, first_samples, CHUNK_SAMPLES // budget.chunk_samples
        )
        located = made_ahead(map(self._locate, planned), self._located_ahead())
        chunks = (half for chunk in located for half in self._halved(chunk))
        # Scans and row groups pass a whole window on their way to the first batch, and must know what to keep of it.
        hurried = not (
            changed or any((own.sequential | own.grouped).any() for own in self._shards.with_joins)
        )
        thread = PrefetchThread(
            chunks, self._prefetch, self._buffer, budget, self._shards.monitor.stopped, hurried
        )
        latest: deque[Fetched] = deque(maxlen=lead)
        with contextlib.ExitStack() as stack:
            stack.callback(thread.close)
            for chunk in thread:
                for start, raw in zip(chunk.batches.bounds.tolist(), self._deliver(chunk)):
                    thread.start_reading_ahead()
                    self._delivered += len(raw.keys)
                    if lead:
                        latest.append(
                            samples_of(chunk.ids[start : start + len(raw.keys)], raw, sample_bytes)
                        )
                    yield self._finished(raw)
                    if self._next_plan:
                        self._give_up([chunk, *thread.give_up()], latest)
                        stack.pop_all()
                        return

    def _give_up(self, undelivered: Sequence[Chunk], latest: Iterable[Fetched]) -> None:
        """Drop the present plan, and put all samples that were read for it into stock."""
        samples = list(latest)
        for reader in self._readers:
            samples += reader.give_up([chunk.located[reader] for chunk in undelivered])
        self._buffer.start_anew(self._stock.refill(samples, self._delivered))

    def _located_ahead(self) -> int:
        """Offsets are asked for about a window before they come into view, which hides the wait for them."""
        budget = self._budget
        window = min(
            ceil_div(budget.view, budget.chunk), ceil_div(budget.view_samples, budget.chunk_samples)
        )
        return (
            min(window, _MOST_LOCATED_AHEAD)
            if any(own.ranged.any() for own in self._shards.with_joins)
            else 0
        )

    def fetch(self, batches: Batches) -> Iterator[RawBatch]:
        """Read some batches now, with nothing else in view."""
        chunk = self._locate(batches)
        self._prefetch([chunk])
        return map(self._finished, self._deliver(chunk))

    def _locate(self, batches: Batches) -> Chunk:
        if self.rows and batches.pieces is None:
            batches = self.rows.documents(batches)
        shard, index = self._shards.locate(batches)
        request = SampleRequest(
            batches.subset, shard, index, ranges(0, np.diff(batches.bounds)), batches.bounds
        )
        ids = sample_ids(shard, index)
        in_stock = self._stock.find(ids)
        located = self._router.locate(request, in_stock.places if in_stock else None)
        located |= {join: join.locate(request) for join in self._joins}
        return Chunk(batches, shard, index, ids, located, in_stock)

    def _halved(self, chunk: Chunk) -> Iterator[Chunk]:
        """The chunk, or parts of it if its samples have turned out much larger than was expected."""
        if chunk.held_bytes <= 2 * self._budget.chunk or len(chunk.batches.numbers) == 1:
            yield chunk
            return
        if chunk.in_stock:
            self._stock.release(chunk.in_stock, delivered=False)
        for half in chunk.batches.split(ceil_div(len(chunk.batches.numbers), 2)):
            yield from self._halved(self._locate(half))

    def _prefetch(self, view: Sequence[Chunk]) -> None:
        for reader in self._readers:
            reader.prefetch([chunk.located[reader] for chunk in view])

    def _deliver(self, chunk: Chunk) -> Iterator[RawBatch]:
        batches, bounds = chunk.batches, chunk.batches.bounds.tolist()
        addresses, names = (
            list(map(self._router.url, chunk.shard.tolist())),
            self._shards.names_in(batches),
        )
        for batch, (number, start, stop) in enumerate(
            zip(batches.numbers.tolist(), bounds, bounds[1:])
        ):
            rows = slice(start, stop)
            raw = RawBatch(
                number=number,
                scale=batches.scales[batch],
                subset=batches.subset[rows],
                shard=chunk.shard[rows],
                index=chunk.index[rows],
                sample=batches.sample[rows],
                pieces=None if batches.pieces is None else batches.pieces[rows],
                pad=batches.pad[rows],
                keys=[None] * (stop - start),
                urls=addresses[rows],
                names=names[rows],
            )
            for reader, located in chunk.located.items():
                reader.take(located, batch, raw)
            if chunk.in_stock:
                self._stock.take(chunk.in_stock, start, raw)
            yield raw
        if chunk.in_stock:
            self._stock.release(chunk.in_stock, delivered=True)

    def _finished(self, raw: RawBatch) -> RawBatch:
        self._parser.finish(raw)
        for join, partners in zip(self._joins, raw.partners):
            join.merge(raw, partners)
        return raw

    @never_on_helper_threads
    def close(self) -> None:
        self._shards.monitor.stopped.set()
        self._buffer.close()
        self._stock.close()
        for reader in self._readers:
            reader.close()
