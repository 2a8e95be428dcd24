"""Turns a plan into raw batches, sending each sample to the reader for its kind of shard."""

import contextlib
from collections.abc import Generator, Iterator

import numpy as np

from shardmix.arrays import Ints
from shardmix.mix.blend import Blend
from shardmix.mix.budget import Budget
from shardmix.plan.plan import Batches, Layout, Plan
from shardmix.read.ahead import ahead
from shardmix.read.chunk import Chunk, Raw, Shards
from shardmix.read.heap import keep_freed_memory
from shardmix.read.local import LocalReader
from shardmix.read.ranges import RangeReader
from shardmix.read.sequential import SequentialReader
from shardmix.storage import urls
from shardmix.storage.base import Monitor

CHUNK_SAMPLES = 2**14  # enough that numpy's work outweighs Python's
CHUNK_BYTES = 2**28  # of local samples, which are not held. The kernel is told of a chunk at a time
FIRST_CHUNK_SAMPLES = 2**8
_LOCAL, _RANGES, _SEQUENTIAL = range(3)


class Reader:
    def __init__(self, blend: Blend, monitor: Monitor, lanes: int = 1, buffer_bytes: int | None = None) -> None:
        self.shards = shards = Shards(blend, monitor)
        self._blend, self._lanes = blend, lanes
        catalogs = [part.catalog for part in blend.parts]
        self._kinds = np.array([_SEQUENTIAL if c.sequential else _RANGES if c.remote else _LOCAL for c in catalogs])
        self._budget = budget = Budget.of(buffer_bytes or blend.settings.buffer_bytes, bool(self._kinds.any()))
        self._local = LocalReader(shards, budget.offsets)
        self._fetchers: dict[int, RangeReader | SequentialReader] = {}
        if _RANGES in self._kinds:
            self._fetchers[_RANGES] = RangeReader(shards, budget.offsets, budget.in_flight)
        if streams := int((self._kinds == _SEQUENTIAL).sum()):
            self._fetchers[_SEQUENTIAL] = SequentialReader(shards, budget.samples, streams * lanes)

    def stream(self, plan: Plan, layout: Layout) -> Generator[Raw, None, None]:
        if not self._fetchers:
            keep_freed_memory()
            sample_bytes = self._blend.recipe.stairs[0][1] @ [part.catalog.sample_bytes for part in self._blend.parts]
            samples = max(CHUNK_SAMPLES, min(64 * len(self._blend.parts), 4 * CHUNK_SAMPLES))  # each subset costs a bit
            for batches in plan.chunks(min(samples, int(CHUNK_BYTES / sample_bytes)), FIRST_CHUNK_SAMPLES):
                yield from self._deliver(self.shards.chunk(batches))
            return
        windows = np.array([layout.sizes[part.name][0] for part in self._blend.parts])
        sizes = np.array([part.catalog.sample_bytes for part in self._blend.parts]) * (self._kinds > 0)
        window, budget = int(windows @ sizes), self._budget.samples
        largest, reach = self._budget.view(window * self._lanes)
        samples = min(CHUNK_SAMPLES, largest * int(windows.sum()) // window)
        chunks = (chunk for batches in plan.chunks(samples) for chunk in self._admitted(batches, 2 * largest))
        crowded = getattr(self._fetchers.get(_SEQUENTIAL), "crowded", lambda: False)
        stopped = self.shards.monitor.stopped
        with contextlib.closing(ahead(chunks, self._request, crowded, reach, budget, stopped)) as ready:
            for chunk in ready:
                yield from self._deliver(chunk)

    def fetch(self, batches: Batches) -> list[Raw]:
        """Read a few samples at once, with nothing else in view."""
        [chunk] = self._admitted(batches, 2**62)
        self._request(chunk)
        return list(self._deliver(chunk))

    def _kinds_of(self, chunk: Chunk) -> Ints:
        kinds = self._kinds[chunk.batches.subset]
        for shard in np.unique(chunk.shard[kinds == _RANGES]).tolist():  # a remote subset may list local shards too
            dataset, number = self.shards.find(shard)
            if urls.is_local(dataset.catalog.url(number)):
                kinds[chunk.shard == shard] = _LOCAL
        return kinds

    def _admitted(self, batches: Batches, largest: int) -> Iterator[Chunk]:
        """Bring batches into view, in halves if their samples turn out larger than was expected."""
        chunk = self.shards.chunk(batches)
        kinds = self._kinds_of(chunk)
        chunk.notes[_LOCAL] = np.flatnonzero(kinds == _LOCAL)
        for kind, fetcher in self._fetchers.items():
            fetcher.prepare(chunk, np.flatnonzero(kinds == kind))
        if chunk.cost > largest and len(batches.numbers) > 1:
            for half in batches.halves():
                yield from self._admitted(half, largest)
            return
        for fetcher in self._fetchers.values():
            fetcher.admit(chunk)
        yield chunk

    def _request(self, chunk: Chunk) -> None:
        for fetcher in self._fetchers.values():
            fetcher.request(chunk)

    def _deliver(self, chunk: Chunk) -> Iterator[Raw]:
        readers: list[LocalReader | RangeReader | SequentialReader] = list(self._fetchers.values())
        local_rows = chunk.notes.get(_LOCAL, np.arange(len(chunk.shard)))
        if len(local_rows):  # located only now, so that one thread alone touches the open files
            self._local.prepare(chunk, local_rows)
            readers.append(self._local)
        batches, bounds = chunk.batches, chunk.batches.bounds.tolist()
        keys, addresses, names = chunk.keys.tolist(), chunk.urls.tolist(), self.shards.names[batches.subset].tolist()
        for batch, (number, start, stop) in enumerate(zip(batches.numbers.tolist(), bounds, bounds[1:])):
            rows = slice(start, stop)
            places = batches.subset[rows], chunk.shard[rows], batches.pad[rows]
            raw = Raw(number, batches.scales[batch], *places, keys[rows], addresses[rows], names[rows])
            if chunk.failures:
                raw.failures = {row - start: chunk.failures[row] for row in range(start, stop) if row in chunk.failures}
            for reader in readers:
                reader.fill(chunk, batch, raw)
            yield raw

    def close(self) -> None:
        self.shards.monitor.stopped.set()
        for reader in (self._local, *self._fetchers.values()):
            reader.close()
