"""The contract of all readers: what they are asked for, and what they fill in."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from shardmix.errors import ShardmixError
from shardmix.plan import packing
from shardmix.plan.scales import Scale
from shardmix.read.fields import Column
from shardmix.util.arrays import Bools, Ints, Objects

OVERHEAD = 300  # bytes that Python and numpy spend on one held value
NULL = (
    object()
)  # a row's stored null in a `RawBatch`, where None means that the sample has no such field

_MUTABLE = frozenset((list, dict, np.ndarray))


def has_marker(values: list[Any], marker: object) -> bool:
    """Tell whether None or `NULL` is among a column's values. ``in`` is quicker, but fails on a tensor's array."""
    try:
        if values and type(values[0]) is not np.ndarray:
            return marker in values
    except ValueError:  # a later value is an array
        pass
    return type(marker) in map(type, values)


@dataclass(frozen=True, eq=False)
class SampleRequest:
    """The samples that one reader serves in a few batches, in the order of their delivery."""

    subset: Ints  # by its number in the mixture
    shard: Ints  # in the numbering of `ShardTable`
    index: Ints  # within the shard
    row: Ints  # within the batch
    bounds: Ints  # batch i has the samples bounds[i] to bounds[i + 1]


def sample_ids(shard: Ints, index: Ints) -> Ints:
    """One number for each sample, whichever plan wants it. They rise in stored order."""
    return shard << 32 | index


class Fetched(NamedTuple):
    """Whole samples that were read for a plan which has since been changed. Each array has an entry for each."""

    ids: Ints
    sizes: Ints  # the bytes that they hold
    keys: Objects
    columns: dict[Column, Objects]  # with None where a sample has no such value

    def only(self, rows: Ints | Bools) -> "Fetched":
        columns = {column: values[rows] for column, values in self.columns.items()}
        return Fetched(self.ids[rows], self.sizes[rows], self.keys[rows], columns)

    def unchangeable(self) -> "Fetched":
        """Drop the samples that hold lists, dicts or arrays, which a transform may have changed."""
        kept = np.ones(len(self.ids), bool)
        for column, values in self.columns.items():
            if column.of_row and not _MUTABLE.isdisjoint(map(type, values)):
                kept &= [type(value) not in _MUTABLE for value in values]
        return self if kept.all() else self.only(kept)


@dataclass
class RawBatch:
    """One batch as it is stored. A row in `failures` has no usable values."""

    number: int
    scale: Scale | None
    subset: Ints
    shard: Ints
    index: Ints
    sample: Ints  # its number in its subset
    pad: Bools
    keys: list[Any]
    urls: list[str]
    names: list[str]  # of the subsets
    columns: dict[Column, list[Any]] = field(default_factory=dict)
    failures: dict[int, ShardmixError] = field(default_factory=dict)
    pieces: Ints | None = None  # as in `Batches`
    partners: list[Any] = field(
        default_factory=list
    )  # what each `JoinReader` has read for it, until that is merged
    token_ids: Callable[[], list[Any]] | None = (
        None  # waits for them, if its documents are being tokenized already
    )

    @functools.cached_property
    def row_bounds(self) -> list[int]:
        """Where each packed row starts among its samples, and then the end."""
        assert self.pieces is not None
        rows = self.pieces[:, packing.ROW]
        return rows.searchsorted(np.arange(rows[-1] + 2)).tolist()

    def column(self, column: Column) -> list[Any]:
        return self.columns.get(column) or self.columns.setdefault(column, [None] * len(self.keys))

    def put_keys(self, rows: Sequence[int], keys: list[Any]) -> None:
        """Set the keys of some rows. Those for all rows must be in their order."""
        if len(keys) == len(self.keys):
            self.keys = keys
            return
        for row, key in zip(rows, keys):
            self.keys[row] = key

    def put(self, column: Column, rows: Sequence[int], values: list[Any]) -> None:
        """Set a column in some rows. Values for all rows must be in their order."""
        if len(values) == len(self.keys):
            self.columns[column] = values
            return
        target = self.column(column)
        for row, value in zip(rows, values):
            target[row] = value

    def put_best(
        self, column: Column, rows: list[int], values: list[Any], choices: list[str]
    ) -> None:
        """Set a column in some rows. Where they have its name from another field, the earlier of the `choices` wins.

        A null loses to any value.
        """
        ranks = {choice.lower(): rank for rank, choice in enumerate(choices)}
        rivals = [
            rival
            for rival in self.columns
            if rival.name == column.name and rival != column and len(choices) > 1
        ]
        for rival in rivals:
            others, is_better = (
                self.columns[rival],
                ranks.get(rival.field.lower(), 0) < ranks[column.field.lower()],
            )
            for place, row in enumerate(rows):
                if others[row] is None or values[place] is None:
                    continue
                if values[place] is NULL or (is_better and others[row] is not NULL):
                    values[place] = None
                else:
                    others[row] = None
        self.put(column, rows, values)


L = TypeVar("L")  # a request, with what its reader has found out about it


class Reader(Protocol[L]):
    """Gets samples from one kind of shard.

    Each request goes through `locate`, `prefetch` and `take`, in the order of delivery. The first two may run well
    ahead, in a thread of their own. Damage is not raised, but is put into the failures of the batch that it befalls.
    """

    def locate(self, request: SampleRequest) -> L:
        """Start finding out where the samples lie, without waiting. The result may be dropped unused."""

    def held_bytes(self, located: L) -> int:
        """The bytes that a request's samples hold once they are fetched. Asking may wait for storage."""

    def prefetch(self, view: Sequence[L]) -> None:
        """Fetch what the first request still lacks, and take along what is near it and is wanted by the later ones."""

    def take(self, located: L, batch: int, raw: RawBatch) -> None:
        """Put the keys and values of one of the request's batches into `raw`, and give their memory back."""

    def give_up(self, undelivered: Sequence[L]) -> Iterator[Fetched]:
        """Forget all requests, and hand over the samples that were fetched for these. No other method is running."""

    def close(self) -> None: ...
