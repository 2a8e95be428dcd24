"""One batch as it is stored, which is what reading hands to processing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.errors import ShardmixError
from shardmix.plan.scales import Scale
from shardmix.read.fields import Column
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Bools, Ints

# A stored null. In a batch's columns, None means that the sample has no such field.
NULL = object()


def has_marker(values: list[Any], marker: object) -> bool:
    """Tell whether None or `NULL` is among a column's values."""
    try:
        # This is the quick way, but it fails on a tensor's array, and is slow on a view.
        if values and type(values[0]) not in (np.ndarray, memoryview):
            return marker in values
    except ValueError:  # a later value is an array
        pass
    return type(marker) in map(type, values)


def with_nulls(values: list[Any]) -> list[Any]:
    """Return stored values with `NULL` in place of None, as a batch holds them."""
    if not has_marker(values, None):
        return values
    return [NULL if value is None else value for value in values]


@dataclass
class RawSamples:
    """Some samples' stored values, column by column. Each array and list has an entry for each.

    Attributes:
        source: The sample's source in the `ShardTable`.
        shard: Its shard there.
        index: Its index in the shard.
        keys: Its key.
        columns: Its value of each field.
        failures: Why some samples could not be read, by row. Their values are not usable.
    """

    source: Ints
    shard: Ints
    index: Ints
    keys: list[Any]
    columns: dict[Column, list[Any]] = field(default_factory=dict)
    failures: dict[int, ShardmixError] = field(default_factory=dict)

    def put_keys(self, rows: Sequence[int], keys: list[Any]) -> None:
        """Set the keys of some rows, which must rise."""
        if len(keys) == len(self.keys):
            self.keys = keys
            return
        for row, key in zip(rows, keys):
            self.keys[row] = key

    def put(self, column: Column, rows: Sequence[int], values: list[Any]) -> None:
        """Set a column in some rows, which must rise."""
        if len(values) == len(self.keys):
            self.columns[column] = values
            return
        if column not in self.columns:
            self.columns[column] = [None] * len(self.keys)
        target = self.columns[column]
        for row, value in zip(rows, values):
            target[row] = value

    def note_errors(self, column: Column, rows: list[int], shards: ShardTable) -> None:
        """Add the errors that stand in some rows of a column to the failures."""
        values = self.columns[column]
        for row in rows:
            if isinstance(values[row], ShardmixError):
                error = shards.with_shard_name(int(self.shard[row]), values[row])
                self.failures.setdefault(row, error)

    def put_best(
        self, column: Column, rows: list[int], values: list[Any], choices: list[str]
    ) -> None:
        """Set a column in rows that may have its name from another field already.

        The field that comes earlier among the `choices` wins, but a null loses to any value.
        """
        ranks = {choice.lower(): rank for rank, choice in enumerate(choices)}
        rivals = [rival for rival in self.columns if rival.name == column.name and rival != column]
        if len(choices) > 1:
            for rival in rivals:
                rival_is_better = ranks.get(rival.field.lower(), 0) < ranks[column.field.lower()]
                _keep_the_better(rows, values, self.columns[rival], rival_is_better)
        self.put(column, rows, values)


def _keep_the_better(
    rows: list[int], values: list[Any], rival_values: list[Any], rival_is_better: bool
) -> None:
    """Where a row has both a value and a rival's, set the loser to None."""
    for position, row in enumerate(rows):
        if rival_values[row] is None or values[position] is None:
            continue
        if values[position] is NULL or (rival_is_better and rival_values[row] is not NULL):
            values[position] = None
        else:
            rival_values[row] = None


class Division(NamedTuple):
    """How a packed batch's ids, which lie end to end, are divided into pieces and rows."""

    lengths: Ints  # of the pieces
    origins: dict[str, list[Any]]  # the fields that say where each comes from, such as __key__
    bounds: list[int]  # each row's first piece, followed by the end
    numbers: Ints | None = None  # of the pieces in their rows, if those are at hand
    first_tokens: Ints | None = None  # in their files, if any is from a stretch. Others have -1


class JoinedRows(NamedTuple):
    """The tokens of a packed batch end to end, without padding."""

    ids: NDArray[Any]
    labels: NDArray[Any] | None  # unless the ids are their own labels
    pieces: Division


@dataclass(kw_only=True)
class RawBatch(RawSamples):
    """A batch's samples with their stored values, and what the plan says about them.

    Attributes:
        number: The batch's number in the global stream.
        scale: The size that its pictures get, if the batches have several.
        sample: Each sample's number in its subset.
        pad: Whether it only fills the batch up.
        urls: Its shard's address.
        names: Its subset's name, as the user knows it.
        entries: Its entry under `expand`. It is None if no subset of the mix has that setting.
        pieces: As in `Batches`.
        joined: Its rows of tokens, if reading has joined them. It then has no keys and no columns.
    """

    number: int
    scale: Scale | None
    sample: Ints
    pad: Bools
    urls: list[str]
    names: list[str]
    entries: list[int] | None
    pieces: Ints
    joined: JoinedRows | None = None

    @property
    def subset(self) -> Ints:
        """Each sample's subset, whose number is also that of its source."""
        return self.source
