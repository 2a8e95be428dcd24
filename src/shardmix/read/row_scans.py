"""Decodes a stretch of a shard's rows, and copies out those that requests want. It runs in a `RowReader`'s pool."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardmix.errors import DataError, ShardmixError
from shardmix.formats.base import FETCHED_AT_ONCE, RowFormat, Rows, RowShard
from shardmix.read.fields import Column
from shardmix.read.merging import SELECTION_GAP
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints

_PAGE_ROWS = 1024  # a page of Parquet is read whole, and writers put up to so many values into one, however large
_PAGE_COPIES = 3  # as it is stored, unpacked, and as a dictionary


class Part(NamedTuple):
    """Decoded samples of one request."""

    columns: tuple[Column, ...]
    places: Ints  # in the request
    rows: Rows


@dataclass(eq=False)
class Decoded:
    """What the scans have brought for one request."""

    parts: list[Part] = field(default_factory=list)
    failures: dict[int, ShardmixError] = field(default_factory=dict)  # by place

    def fail(self, places: Ints, error: ShardmixError) -> None:
        self.failures.update(dict.fromkeys(places.tolist(), error))

    def arrange(self) -> None:
        """Join the parts of each layout into one, in the order of delivery."""
        alike: defaultdict[Any, list[Part]] = defaultdict(list)
        while self.parts:
            part = self.parts.pop()
            alike[part.columns, part.rows.layout].append(part)
        for key in list(alike):
            part, *following = alike.pop(key)
            places = np.concatenate([own.places for own in (part, *following)])
            order = np.argsort(places)
            self.parts.append(
                Part(
                    part.columns,
                    places[order],
                    part.rows.take(order, [own.rows for own in following]),
                )
            )


class Want(NamedTuple):
    """Samples that one request wants of one shard, in stored order."""

    decoded: Decoded
    places: Ints
    indexes: Ints

    def between(self, first: int, stop: int) -> "Want":
        own = slice(*self.indexes.searchsorted([first, stop]).tolist())
        return Want(self.decoded, self.places[own], self.indexes[own])

    def outside(self, first: int, stop: int) -> "Want":
        own = (self.indexes < first) | (self.indexes >= stop)
        return Want(self.decoded, self.places[own], self.indexes[own])


class OpenShard:
    """A shard of a `ShardTable`, with what its footer says about the picked columns."""

    def __init__(self, shards: ShardTable, number: int) -> None:
        self.shards, self.number = shards, number
        shard = shards[number]
        self.catalog = catalog = shard.catalog
        assert isinstance(catalog.format, RowFormat)
        self.file: RowShard = catalog.format.open(
            shard.storage, shard.url, catalog.summary(shard.number)
        )
        self.columns = shard.picker.columns(self.file.fields)
        self.fields = list(dict.fromkeys(column.field for column in self.columns))
        self.row_bytes = self.file.row_bytes(self.fields)[1] * (
            catalog.groups.growth if catalog.groups else 1
        )
        # Small groups are decoded together with their neighbours, as one section.
        self.sections = self.file.group_starts[:-1] // (
            catalog.groups.least_samples if catalog.groups else 1
        )
        if self.file.summary.samples != shard.samples:
            shards.tolerate_whole(number, self.wrong_count(self.file.summary.samples))

    def working_bytes(self, groups: range, piece_rows: int, page_bytes: int | None) -> int:
        """About the memory that a scan of some groups takes, where pages have `page_bytes` if that is known yet."""
        if self.catalog.groups is None:
            return int(2 * piece_rows * self.row_bytes)
        size = int(
            self.row_bytes
            * (self.file.group_starts[groups.stop] - self.file.group_starts[groups.start])
        )
        if size <= FETCHED_AT_ONCE:
            return size
        page_bytes = int(_PAGE_ROWS * self.row_bytes) if page_bytes is None else page_bytes
        return FETCHED_AT_ONCE + _PAGE_COPIES * min(size, page_bytes)

    def wrong_count(self, found: int) -> DataError:
        shard = self.shards[self.number]
        return shard.catalog.wrong_count(shard.number, found)


class RowScan:
    """A pass through some row groups, which can be paused. It holds the rows that it has last decoded."""

    def __init__(self, shard: OpenShard, groups: range, piece_rows: int) -> None:
        self.shard, self._groups, self._piece_rows = shard, groups, piece_rows
        self._pieces: Iterator[Rows] | None = None
        self._first = self._stop = int(
            shard.file.group_starts[groups.start]
        )  # of the present piece
        self._end = int(shard.file.group_starts[groups.stop])
        self._rows: Rows | None = None
        self._error: ShardmixError | None = None  # which ended it
        self.decoded = np.zeros(
            2
        )  # the bytes that some of its rows took, and those that were expected of them

    def open(self) -> None:
        """Fetch what can be fetched before decoding begins."""
        shard = self.shard
        # A join's columns are small beside the samples that they go with, and requests are not.
        gap = SELECTION_GAP if shard.shards[shard.number].catalog.join else 0
        try:
            self._pieces = self._pieces or shard.file.read(
                self._groups, shard.fields, self._piece_rows, gap
            )
        except ShardmixError as error:
            self._error = shard.shards.with_shard_name(shard.number, error)

    def serve(self, wants: list[Want]) -> None:
        """Go on to the last of some samples that it has not passed. Damage befalls those that are behind it."""
        shard, shards = self.shard, self.shard.shards
        last = max(int(want.indexes[-1]) for want in wants)
        while self._error is None:
            if self._rows:
                self._copy_out(self._rows, wants)
            if last < self._stop:
                return
            try:
                self._advance()
            except ShardmixError as error:
                self._error = shards.with_shard_name(shard.number, error)
        for want in wants:
            want.decoded.fail(want.between(self._first, self._end).places, self._error)

    def _copy_out(self, rows: Rows, wants: list[Want]) -> None:
        for want in wants:
            if len((here := want.between(self._first, self._stop)).places):
                want.decoded.parts.append(
                    Part(self.shard.columns, here.places, rows.take(here.indexes - self._first))
                )

    def _advance(self) -> None:
        self._first, self._rows = self._stop, None  # the piece is freed before the next is decoded
        self.shard.shards.monitor.raise_if_stopped()
        rows = next(self._pieces or iter(()), None)
        if rows is None:
            raise self.shard.wrong_count(self._stop)
        if not self.decoded.any():
            self.decoded += rows.nbytes, self.shard.row_bytes * len(rows)
        if self._stop + len(rows) >= self._end:
            self._check_end(self._stop + len(rows))
        self._rows, self._stop = rows, self._stop + len(rows)

    def _check_end(self, count: int) -> None:
        """Read past the last sample, which shows further samples, a bad checksum or a command's failure."""
        try:
            if (count := count + sum(map(len, self._pieces or ()))) > self._end:
                raise self.shard.wrong_count(count)
        except DataError as fault:
            self.shard.shards.tolerate_whole(self.shard.number, fault)
