"""Looks up where planned samples lie, a page of offsets at a time."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from shardmix.arrays import Ints, ranges, runs, starts_of
from shardmix.errors import DataError, ShardmixError
from shardmix.formats.tar.offsets import FIELD, PAGE, SIZE, WHOLE, Offsets, Page
from shardmix.formats.tar.samples import parse_sample
from shardmix.read.chunk import Chunk, Raw, Shards
from shardmix.read.picking import Column, Picker
from shardmix.shards.parallel import in_order

UNPARSED = Column(WHOLE, WHOLE)
OVERHEAD = 200  # bytes that Python and numpy spend on one held member


class _Page(NamedTuple):
    url: str
    keys: NDArray[np.object_]
    members: Ints  # by sample and member, if all samples have equally many
    first: Ints | None  # otherwise, where each sample's members start
    beyond: ShardmixError | None  # the failure of a sample that the shard turns out not to have


@dataclass
class Members:
    """A chunk's members, ordered by batch, column and row, so that each column of a batch is one slice."""

    shard: Ints
    table: Ints  # with column numbers in the place of fields
    rows: list[int]  # within the batch
    spans: list[list[tuple[Column, int, int]]]  # for each batch, its columns' slices

    @property
    def cost(self) -> int:
        return int(self.table[:, SIZE].sum()) + OVERHEAD * len(self.table)


class Locator:
    """`inspect` is given each new page, to check it against its shard."""

    def __init__(
        self, shards: Shards, budget: int, inspect: Callable[[int, Offsets, Page], None] | None = None
    ) -> None:
        self._shards, self._inspect = shards, inspect
        self._columns: dict[Column, int] = {UNPARSED: 0}
        budget = max(budget, 2**21)
        self._files: LRUCache[int, Offsets | ShardmixError] = LRUCache(
            budget // 4, lambda found: min(budget // 4, 1000 + len(getattr(found, "data", "")))
        )
        self._pages: LRUCache[tuple[int, int], _Page] = LRUCache(
            budget - budget // 4, lambda page: min(budget // 2, 1000 + page.members.nbytes + 80 * len(page.keys))
        )

    def locate(self, chunk: Chunk, rows: Ints, concurrency: int = 1) -> Members:
        """Fill in the keys and addresses of some of a chunk's rows, and list their members."""
        rows = rows[np.argsort(chunk.shard[rows] << 32 | chunk.index[rows])]
        shard = chunk.shard[rows]
        number, within = chunk.index[rows] // PAGE, chunk.index[rows] % PAGE
        first, lengths = runs(shard, number)
        names = list(zip(shard[first].tolist(), number[first].tolist()))
        pages = self._get(names, concurrency)

        widths = np.zeros(len(rows), np.int64)
        keys = np.empty(len(rows), object)
        tables = [np.empty((0, 4), np.int64)]
        for page, start, stop in zip(pages, first.tolist(), (first + lengths).tolist()):
            own = within[start:stop]
            if page.beyond is not None:
                own = own[own < len(page.keys)]
                chunk.failures.update(dict.fromkeys(rows[start + len(own) : stop].tolist(), page.beyond))
                stop = start + len(own)
            keys[start:stop] = page.keys[own]
            if page.first is None:
                widths[start:stop] = page.members.shape[1]
                tables.append(page.members.take(own, 0).reshape(-1, 4))
            else:
                widths[start:stop] = page.first[own + 1] - page.first[own]
                tables.append(page.members[ranges(page.first[own], widths[start:stop])])
        chunk.keys[rows] = keys
        chunk.urls[rows] = np.array([page.url for page in pages], object).repeat(lengths)
        return self._by_column(chunk, np.repeat(rows, widths), np.concatenate(tables))

    def _by_column(self, chunk: Chunk, row: Ints, table: Ints) -> Members:
        bounds = chunk.batches.bounds
        batch = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))[row]
        span = batch * len(self._columns) + table[:, FIELD]
        order = np.argsort(span * bounds[-1] + row)
        row, batch, table = row[order], batch[order], table.take(order, 0)
        first, lengths = runs(span[order])
        columns = list(self._columns)
        spans: list[list[tuple[Column, int, int]]] = [[] for _ in bounds[1:]]
        for number, column, start, length in zip(
            *(a.tolist() for a in (batch[first], table[first, FIELD], first, lengths))
        ):
            spans[number].append((columns[column], start, start + length))
        return Members(chunk.shard[row], table, (row - bounds[batch]).tolist(), spans)

    def _get(self, names: list[tuple[int, int]], concurrency: int) -> list[_Page]:
        pages = {name: page for name in names if (page := self._pages.get(name))}
        missing = {
            shard: list(own)
            for shard, own in itertools.groupby((name for name in names if name not in pages), lambda name: name[0])
        }
        at_hand = {shard: self._files.get(shard) for shard in missing}

        def load(shard: int) -> Offsets | ShardmixError:
            return at_hand[shard] or self._load(shard)

        waits = concurrency > 1 and None in at_hand.values()
        for shard, found in zip(missing, in_order(load, missing, concurrency) if waits else map(load, missing)):
            self._files[shard] = found
            for name in missing[shard]:
                pages[name] = self._pages[name] = self._page(*name, found)
        return [pages[name] for name in names]

    def _load(self, shard: int) -> Offsets | ShardmixError:
        dataset, number = self._shards.find(shard)
        try:
            found = dataset.catalog.offsets(number, dataset.storage)
        except ShardmixError as error:
            return error
        fault = self._fault(shard, found)
        if fault is not None and not self._shards.tolerant:
            return fault
        if fault is not None and number not in dataset.catalog.damaged:
            self._shards.monitor.damaged(dataset.catalog.place(number), self._shards.placed(shard, fault))
        return found

    def _fault(self, shard: int, found: Offsets) -> DataError | None:
        (catalog, *_), number = self._shards.find(shard)
        if found.summary.damage:
            return DataError(found.summary.damage)
        samples = found.summary.samples
        return None if samples == catalog.rows["count"][number] else catalog.wrong_count(number, samples)

    def _page(self, shard: int, number: int, found: Offsets | ShardmixError) -> _Page:
        dataset, own = self._shards.find(shard)
        url = dataset.catalog.url(own)
        fault = found if isinstance(found, ShardmixError) else self._fault(shard, found)
        if isinstance(found, Offsets) and number * PAGE < found.summary.samples:
            try:
                page = found.page(number, dataset.storage.limits)
                if self._inspect:
                    self._inspect(shard, found, page)
            except ShardmixError as error:
                fault = error
            else:
                widths, members = self._picked(page, found.fields, dataset.picker)
                beyond = fault and self._shards.placed(shard, fault)
                if (widths == widths[0]).all():
                    return _Page(url, page.keys, members.reshape(len(widths), widths[0], 4), None, beyond)
                return _Page(url, page.keys, members, starts_of(widths), beyond)
        assert fault is not None
        return _Page(url, np.empty(0, object), np.empty((0, 0, 4), np.int64), None, self._shards.placed(shard, fault))

    def _picked(self, page: Page, fields: list[str], picker: Picker) -> tuple[Ints, Ints]:
        """Each sample's number of wanted members, and those members with their column numbers."""
        samples, field = len(page.keys), page.members[:, FIELD]
        if not picker.choices:
            present = np.unique(field)
            lookup = np.zeros(len(fields), np.int64)
            lookup[present] = [self._number(Column(fields[f], fields[f])) for f in present.tolist()]
            page.members[:, FIELD] = lookup[field]
            return np.diff(page.first), page.members
        owner = np.repeat(np.arange(samples), np.diff(page.first))
        chosen, columns = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for name, choices in [*picker.choices.items(), (WHOLE, [WHOLE])]:
            served = np.zeros(samples, bool)
            for choice in filter(fields.__contains__, choices):
                found = np.flatnonzero((field == fields.index(choice)) & ~served[owner])
                served[owner[found]] = True
                chosen.append(found)
                columns.append(np.full(len(found), self._number(Column(name, choice))))
        taken = np.concatenate(chosen)
        order = np.argsort(taken, kind="stable")
        members = page.members[taken[order]]
        members[:, FIELD] = np.concatenate(columns)[order]
        return np.bincount(owner[taken], minlength=samples), members

    def clear(self) -> None:
        """Give the pages back now. A reader and its locator refer to each other, and the collector is in no hurry."""
        self._pages.clear()
        self._files.clear()

    def _number(self, column: Column) -> int:
        return self._columns.setdefault(column, len(self._columns))


def place(shards: Shards, raw: Raw, column: Column, rows: list[int], values: list[Any], faulty: bool) -> None:
    """Put a column's values into a batch. With `faulty`, errors may stand among them."""
    for row, value in zip(rows, values) if faulty or column is UNPARSED else ():
        shard = int(raw.shard[row])
        try:
            if isinstance(value, ShardmixError):
                raise value
            if column is UNPARSED:
                raw.keys[row], files = parse_sample(value, shards.settings.limits)
                for own in shards.find(shard)[0].picker.columns(tuple(files)):
                    raw.column(own)[row] = files[own.field][6]
        except ShardmixError as error:
            raw.failures.setdefault(row, shards.placed(shard, error))
    if column is not UNPARSED:
        raw.put(column, rows, values)
