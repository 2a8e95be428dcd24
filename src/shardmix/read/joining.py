"""Reads each sample's partner in the shards of a join, and adds its fields to the sample's."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE, Join
from shardmix.catalog.selecting import joins
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.read.budget import Budget, Buffer
from shardmix.read.parsing import Parser
from shardmix.read.reader import Fetched, RawBatch, Reader, SampleRequest
from shardmix.read.routing import Router
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Ints, places_by_value, ranges
from shardmix.util.caches import SharedCache
from shardmix.util.text import printable
from shardmix.util.threads import in_order

_MATCHED_BYTES = 2**25  # of the partners that were looked up, which are kept by the shard


class JoinRequest(NamedTuple):
    """The partners of a request's samples."""

    partners: SampleRequest  # in the join's own table, as batches of their own
    rows: Ints  # of the samples that they go with
    located: dict[Reader[Any], Any]
    unmatched: dict[
        int, dict[int, ShardmixError | None]
    ]  # by batch and row, with any error that kept it from matching


class Partners(NamedTuple):
    """What a join has for one batch."""

    rows: list[int]
    batch: RawBatch
    unmatched: dict[int, ShardmixError | None]


class JoinReader:
    """A `Reader` that is asked for all samples of `shards`, and reads their partners in each subset's join `number`."""

    def __init__(
        self, shards: ShardTable, number: int, budget: Budget, buffer: Buffer, lanes: int
    ) -> None:
        self._shards, self._number, self._theirs = shards, number, shards.joins[number]
        self._router, self._parser = (
            Router(self._theirs, budget, buffer, lanes),
            Parser(self._theirs),
        )
        self._their_subset = np.full(len(shards.subsets), -1)
        self._their_subset[self._theirs.owners] = np.arange(len(self._theirs.owners))
        sides = zip(self._theirs.owners.tolist(), self._theirs.subsets)
        self._by_number = [
            joins.goes_by_number(shards.subsets[owner].catalog, side.catalog)
            for owner, side in sides
        ]
        self._compares_keys = not all(self._by_number)
        self._remote = bool(shards.remote[self._theirs.owners].any() or self._theirs.remote.any())
        self._matched: SharedCache[Ints | ShardmixError] = SharedCache(
            _MATCHED_BYTES, lambda own: getattr(own, "nbytes", 1)
        )

    def _join_of(self, shard: int) -> Join:
        return self._shards[shard].catalog.read_joins[self._number]

    def locate(self, request: SampleRequest) -> JoinRequest:
        """This waits for the keys of shards that it meets for the first time."""
        joined = np.flatnonzero(self._their_subset[request.subset] >= 0)
        visits = [(shard, joined[own]) for shard, own in places_by_value(request.shard[joined])]
        shards = [shard for shard, _ in visits]
        found = (
            in_order(self._partners, shards, SHARDS_AT_ONCE)
            if self._remote
            else map(self._partners, shards)
        )
        partners, unmatched = (
            np.full(len(request.shard), -1),
            dict[int, dict[int, ShardmixError | None]](),
        )
        for (_, places), own in zip(visits, found, strict=True):
            error = own if isinstance(own, ShardmixError) else None
            partners[places] = -1 if isinstance(own, ShardmixError) else own[request.index[places]]
            for place in places[partners[places] < 0].tolist():
                batch = int(request.bounds.searchsorted(place, "right")) - 1
                unmatched.setdefault(batch, {})[int(request.row[place])] = error
        matched = np.flatnonzero(partners >= 0)
        subset, bounds = (
            self._their_subset[request.subset[matched]],
            matched.searchsorted(request.bounds),
        )
        shard, index = self._theirs.locate_stored(subset, partners[matched])
        theirs = SampleRequest(subset, shard, index, ranges(0, np.diff(bounds)), bounds)
        return JoinRequest(theirs, request.row[matched], self._router.locate(theirs), unmatched)

    def _partners(self, number: int) -> Ints | ShardmixError:
        shard, join = self._shards[number], self._join_of(number)

        def match() -> Ints | ShardmixError:
            try:
                return joins.partners_in(shard.catalog, join, shard.number, shard.storage)
            except ShardmixError as error:
                return error.with_traceback(None)

        return self._matched.get(number, match) if join.partners is None else match()

    def held_bytes(self, located: JoinRequest) -> int:
        return sum(reader.held_bytes(own) for reader, own in located.located.items())

    def prefetch(self, view: Sequence[JoinRequest]) -> None:
        for reader in self._router.readers:
            reader.prefetch([own.located[reader] for own in view])

    def take(self, located: JoinRequest, batch: int, raw: RawBatch) -> None:
        request = located.partners
        own = slice(*request.bounds[batch : batch + 2].tolist())
        subset, shard, count = request.subset[own], request.shard[own], own.stop - own.start
        addresses = list(map(self._router.url, shard.tolist()))
        theirs = RawBatch(
            raw.number,
            None,
            subset,
            shard,
            request.index[own],
            raw.sample[:0],
            raw.pad[:0],
            [None] * count,
            addresses,
            [],
        )
        for reader, share in located.located.items():
            reader.take(share, batch, theirs)
        self._parser.finish(theirs)
        raw.partners.append(
            Partners(located.rows[own].tolist(), theirs, located.unmatched.get(batch, {}))
        )

    def merge(self, raw: RawBatch, partners: Partners) -> None:
        """Add what `take` has read to a batch whose own samples have their keys by now."""
        rows, theirs, unmatched = partners
        for place, error in theirs.failures.items():
            raw.failures.setdefault(rows[place], error)
        if self._compares_keys and [raw.keys[row] for row in rows] != theirs.keys:
            self._report_wrong_partners(raw, rows, theirs)
        for row, fault in unmatched.items():
            self._report_unmatched(raw, row, fault)
        catalogs = self._theirs.catalog_of[theirs.subset]
        for catalog, places in places_by_value(catalogs):
            picker, own_rows = (
                self._theirs.pickers[catalog],
                [rows[place] for place in places.tolist()],
            )
            for column, values in theirs.columns.items():
                own = (
                    values
                    if len(places) == len(rows)
                    else [values[place] for place in places.tolist()]
                )
                merged = column._replace(field=picker.prefix + column.field)
                if any(value is not None for value in own):
                    raw.put_best(merged, own_rows, own, picker.choices.get(column.name, []))

    def _report_wrong_partners(self, raw: RawBatch, rows: list[int], theirs: RawBatch) -> None:
        """Fail the rows whose partners have other keys. That is no damage, so no substitute hides it."""
        for row, key, subset in zip(rows, theirs.keys, theirs.subset.tolist()):
            if key != raw.keys[row] and not self._by_number[subset]:
                self._fail(raw, row, joins.wrong_partner(key), ConfigError)

    def _report_unmatched(self, raw: RawBatch, row: int, fault: ShardmixError | None) -> None:
        join = self._join_of(int(raw.shard[row]))
        if fault:
            raw.failures.setdefault(row, fault)
        elif join.missing != "keep":
            self._fail(raw, row, joins.no_partner(join))

    def _fail(
        self, raw: RawBatch, row: int, problem: str, kind: type[ShardmixError] = DataError
    ) -> None:
        place = (
            f"{self._shards[int(raw.shard[row])].description}, sample {printable(raw.keys[row])!r}"
        )
        raw.failures.setdefault(row, kind(f"{place}: {problem}"))

    def give_up(self, undelivered: Sequence[JoinRequest]) -> Iterator[Fetched]:
        """Partners are not kept, and the next plan reads them again."""
        for reader in self._router.readers:
            list(reader.give_up([own.located[reader] for own in undelivered]))
        return iter(())

    def close(self) -> None:
        for reader in self._router.readers:
            reader.close()
        self._matched.clear()
