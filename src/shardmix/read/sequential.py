"""Reads shards that cannot be entered in the middle.

A cursor moves forward through its shard to the samples that are due, and keeps those it passes that are already in
view. A sample that it passed too early, because memory was short, is reached by another cursor from the start.
"""

import contextlib
import itertools
import threading
from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np

from shardmix.arrays import Ints
from shardmix.errors import DataError, ShardmixError, StorageError
from shardmix.formats.tar.samples import Shard
from shardmix.read.chunk import Chunk, Raw, Shards, groups
from shardmix.read.local import descriptor_allowance
from shardmix.read.locating import OVERHEAD
from shardmix.read.picking import Column
from shardmix.shards.parallel import in_order
from shardmix.storage import urls

# Tens of thousands of samples are held. As tuples of plain values they give the garbage collector nothing to walk.
_Held: TypeAlias = tuple[Any, ...]  # the key, the bytes that it takes, the number of its layout, and its values
_THREADS = 8
_REMEMBERED_KEYS = 500  # per cursor, to notice a shard that is not sorted


class _Cursor:
    def __init__(self, shard: Shard) -> None:
        self.samples, self.at = shard.samples(remember=_REMEMBERED_KEYS), 0


class SequentialReader:
    """`streams` is how many subsets times lanes are read, and `budget` caps the samples held before they are due."""

    def __init__(self, shards: Shards, budget: int, streams: int) -> None:
        self._shards, self._budget = shards, budget
        self._ahead = max(2**16, min(4 * 2**20, budget // (16 * (streams + _THREADS))))
        piped = any(urls.is_pipe(dataset.catalog.url(0)) for dataset in shards.datasets)
        self._most_idle, self._most = streams + 2, descriptor_allowance() // 3 if piped else 4096
        self._sample_bytes = np.zeros(len(shards.datasets), np.int64)  # the most that has been expected or seen
        self._tickets = 0
        self._wanted: defaultdict[int, dict[int, tuple[int, ...]]] = defaultdict(dict)  # tickets by shard and index
        self._cursors: dict[int, list[_Cursor]] = {}  # the least recently used shard first
        self._broken: dict[int, tuple[int, ShardmixError]] = {}
        self._arrived: dict[int, _Held | ShardmixError] = {}
        self._layouts: list[list[Column]] = []
        self._layout_numbers: dict[tuple[Column, ...], int] = {}
        self._held, self._lock = 0, threading.Lock()

    def prepare(self, chunk: Chunk, rows: Ints) -> None:
        chunk.notes[self] = rows
        datasets = self._shards.dataset_of[chunk.batches.subset[rows]]
        for row in np.flatnonzero(self._sample_bytes[datasets] == 0).tolist():
            if not self._sample_bytes[datasets[row]]:
                self._sample_bytes[datasets[row]] = self._expected(int(chunk.shard[rows[row]]))
        chunk.cost += int(self._sample_bytes[datasets].sum()) + OVERHEAD * len(rows)

    def _expected(self, shard: int) -> int:
        """A sample's bytes. Where the catalog had to guess, a shard's first samples tell better."""
        (catalog, storage, _), number = self._shards.find(shard)
        url, seen = catalog.url(number), [0]
        if (catalog.rows["mark"][number] == 0 and not urls.unsigned(url).endswith(".tar")) or urls.is_pipe(url):
            with (
                contextlib.suppress(ShardmixError),
                contextlib.closing(Shard(storage, url, ahead=2**16).samples(False)) as own,
            ):
                seen = [sum(file[4] for file in files.values()) for _, files in itertools.islice(own, 4)] or seen
        return max(catalog.sample_bytes, sum(seen) // len(seen))

    def crowded(self) -> bool:
        """Whether samples have turned out larger than expected, and fill the budget."""
        return self._held > self._budget

    def admit(self, chunk: Chunk) -> None:
        rows, first = chunk.notes[self], self._tickets
        self._tickets += len(rows)
        by_shard = {}
        for shard, own in groups(chunk.shard[rows]):
            indexes = by_shard[shard] = chunk.index[rows[own]].tolist()
            wanted = self._wanted[shard]
            for index, ticket in zip(indexes, (own + first).tolist()):
                wanted[index] = (*wanted[index], ticket) if index in wanted else (ticket,)
            dataset, number = self._shards.find(shard)
            chunk.urls[rows[own]] = dataset.catalog.url(number)
        bounds = chunk.batches.bounds
        edges = np.searchsorted(rows, bounds)
        chunk.notes[self] = (rows - np.repeat(bounds[:-1], np.diff(edges))).tolist(), edges.tolist(), first, by_shard

    def request(self, chunk: Chunk) -> None:
        rows, _, first, by_shard = chunk.notes[self]
        due, jobs = first + len(rows), []
        for shard, indexes in by_shard.items():
            wanted = self._wanted[shard]
            if needed := sorted({index for index in indexes if index in wanted and wanted[index][0] < due}):
                self._cursors[shard] = self._cursors.pop(shard, [])
                jobs.append((shard, needed, due))
        waits = any(self._shards.find(job[0])[0].catalog.remote for job in jobs)
        for start in range(0, len(jobs), self._most):
            some = jobs[start : start + self._most]
            for _ in in_order(self._serve, some, _THREADS) if waits else map(self._serve, some):
                pass
            self._release()
        for shard in by_shard:
            if not self._wanted[shard]:
                del self._wanted[shard]

    def _release(self) -> None:
        self._cursors = {shard: cursors for shard, cursors in self._cursors.items() if cursors}
        idle = [shard for shard in self._cursors if not self._wanted.get(shard)]
        for shard in {*idle[: -self._most_idle], *list(self._cursors)[: -self._most]}:
            for cursor in self._cursors.pop(shard):
                cursor.samples.close()

    def _serve(self, job: tuple[int, list[int], int]) -> None:
        shard, needed, due = job
        dataset, number = self._shards.find(shard)
        cursors, wanted = self._cursors.setdefault(shard, []), self._wanted[shard]
        for target in needed:
            while target in wanted:
                since, error = self._broken.get(shard, (target + 1, None))
                if error and target >= since:
                    self._arrived.update(dict.fromkeys(wanted.pop(target), error))
                    continue
                cursor = max((own for own in cursors if own.at <= target), key=lambda own: own.at, default=None)
                if cursor is None:
                    size = int(dataset.catalog.rows["size"][number])
                    cursor = _Cursor(Shard(dataset.storage, dataset.catalog.url(number), size, self._ahead))
                else:
                    cursors.remove(cursor)
                try:
                    # Go on to the last sample that is due, unless another cursor is nearer to it.
                    stop = min((own.at for own in cursors if own.at > target), default=needed[-1] + 1)
                    if self._advance(shard, cursor, max(index for index in needed if index < stop), due):
                        cursors.append(cursor)
                except ShardmixError as fault:
                    cursor.samples.close()
                    self._broken[shard] = cursor.at, self._shards.placed(shard, fault)
        for cursor in cursors[: -self._most_idle]:
            cursors.remove(cursor)
            cursor.samples.close()

    def _advance(self, shard: int, cursor: _Cursor, target: int, due: int) -> bool:
        """Read up to and including `target`. False if that was the end of the shard."""
        (catalog, _, picker), number = self._shards.find(shard)
        wanted, arrived, stopped = self._wanted[shard], self._arrived, self._shards.monitor.stopped.is_set
        last, taken, kept = int(catalog.rows["count"][number]) - 1, 0, 0
        fields, layout, picked = tuple[str, ...](), 0, list[str]()
        try:
            for key, files in cursor.samples:
                if cursor.at == last:
                    self._check_end(shard, cursor)
                tickets = wanted.get(cursor.at)
                if tickets and (self._held + taken < self._budget or tickets[0] < due):
                    if tuple(files) != fields:
                        fields = tuple(files)
                        layout, picked = self._layout(picker.columns(fields))
                    values = [files[field][6] for field in picked]
                    size = OVERHEAD * (1 + len(values)) + sum(map(len, values))
                    for ticket in wanted.pop(cursor.at):
                        arrived[ticket] = key, size, layout, *values
                        taken, kept = taken + size, kept + 1
                cursor.at += 1
                if cursor.at > target:
                    return target < last
                if stopped():
                    raise StorageError("reading was stopped")
            raise catalog.wrong_count(number, cursor.at)
        finally:
            with self._lock:
                self._held += taken
                own = self._shards.number_of(shard)
                self._sample_bytes[own] = max(self._sample_bytes[own], taken // max(kept, 8))

    def _layout(self, columns: list[Column]) -> tuple[int, list[str]]:
        with self._lock:
            number = self._layout_numbers.setdefault(tuple(columns), len(self._layouts))
            if number == len(self._layouts):
                self._layouts.append(columns)
        return number, [column.field for column in columns]

    def _check_end(self, shard: int, cursor: _Cursor) -> None:
        """Read past the last sample, which shows further samples, a bad checksum or a command's failure."""
        (catalog, *_), number = self._shards.find(shard)
        try:
            if extra := sum(1 for _ in cursor.samples):
                raise catalog.wrong_count(number, cursor.at + 1 + extra)
        except DataError as fault:
            if not self._shards.tolerant:
                raise
            if number not in catalog.damaged:
                self._shards.monitor.damaged(catalog.place(number), self._shards.placed(shard, fault))

    def fill(self, chunk: Chunk, batch: int, raw: Raw) -> None:
        rows, edges, first, _ = chunk.notes[self]
        start, stop = edges[batch], edges[batch + 1]
        by_layout: defaultdict[int, dict[int, _Held]] = defaultdict(dict)
        for row, held in zip(rows[start:stop], map(self._arrived.pop, range(first + start, first + stop))):
            if isinstance(held, tuple):
                raw.keys[row] = held[0]
                by_layout[held[2]][row] = held
            else:
                raw.failures[row] = held
        for layout, samples in by_layout.items():
            _, sizes, _, *columns = zip(*samples.values())
            for column, values in zip(self._layouts[layout], columns):
                raw.put(column, list(samples), list(values))
            with self._lock:
                self._held -= sum(sizes)

    def close(self) -> None:
        for cursors in self._cursors.values():
            for cursor in cursors:
                cursor.samples.close()
        self._cursors.clear()
        self._arrived.clear()
