"""Samples held column by column, in the form in which a cursor has read them."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from shardmix.util.arrays import Ints, Objects, objects

ALL = slice(None)
_NONE = objects([None])
_OBJECT_BYTES = 64  # about what Python spends on a key or a value, beside its content


class Columns(Protocol):
    """Some samples, whose values can be read one field at a time."""

    @property
    def fields(self) -> tuple[str, ...]: ...

    def __len__(self) -> int: ...

    def values(self, field: str, positions: slice = ALL, compact: bool = False) -> list[Any]:
        """Return a field as Python values, with a `DataError` for each that cannot be read.

        With `compact`, a list of integers may be a memoryview, and a tensor is nested lists.
        """

    def keys(self, positions: slice = ALL) -> list[Any] | None:
        """Return the keys, or None if the format stores none. JSON Lines gives line numbers."""


class SampleTable(Columns, Protocol):
    """Some samples, kept in a compact form until their values are asked for. It never changes."""

    @property
    def layout(self) -> Hashable:
        """Return a value that is equal for tables which can be concatenated."""

    @property
    def nbytes(self) -> int: ...

    def take(self, positions: Ints, following: Sequence[Self] = ()) -> Self:
        """Copy some samples, given by their positions in this table and the `following` ones."""

    def concatenated(self, following: Sequence[Self]) -> Self:
        """Copy all samples of this table and of the `following` ones, which have its layout."""

    def split_by_fields(self) -> Iterator[tuple[Ints, Self]]:
        """Yield tables whose samples have all of their fields, each with its positions here."""


class SampleBlock(NamedTuple):
    """Some samples with their ids. A cursor's ids are the samples' rising indexes in the shard."""

    ids: Ints
    table: SampleTable

    def take(self, positions: Ints) -> "SampleBlock":
        return SampleBlock(self.ids[positions], self.table.take(positions))


class ParsedSamples:
    """`Columns` over samples that are mappings already, and that all have these fields."""

    def __init__(self, fields: Sequence[str], samples: Sequence[Mapping[str, Any]]) -> None:
        self.fields = tuple(fields)
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def values(self, field: str, positions: slice = ALL, compact: bool = False) -> list[Any]:
        return [sample[field] for sample in self._samples[positions]]

    def keys(self, positions: slice = ALL) -> None:
        return None


class BytesTable:
    """A `SampleTable` of stored bytes: the files of a tar, or lines that are not parsed yet.

    Args:
        keys: Each sample's key.
        columns: Each field's bytes, with None where a sample lacks the field.
        sizes: The length of each sample's fields together.
        sample_fields: Each sample's fields, as a tuple in stored order. By default they are in the
            order of `columns`.
    """

    def __init__(
        self,
        keys: NDArray[Any],
        columns: dict[str, Objects],
        sizes: Ints,
        sample_fields: Objects | None = None,
    ) -> None:
        self._keys = keys
        self._columns = columns
        self._sizes = sizes
        self._sample_fields = sample_fields

    @classmethod
    def of_samples(
        cls, keys: list[str], samples: list[Mapping[str, bytes]], sizes: list[int]
    ) -> "BytesTable":
        """Turn samples, each of which maps its fields to their bytes, into columns."""
        layouts = {layout: layout for layout in map(tuple, samples)}
        fields = dict.fromkeys(field for layout in layouts for field in layout)
        columns = {field: objects([sample.get(field) for sample in samples]) for field in fields}
        sample_fields = None
        if len(layouts) > 1:  # equal tuples are kept only once
            sample_fields = objects([layouts[tuple(sample)] for sample in samples])
        return cls(objects(keys), columns, np.array(sizes, np.int64), sample_fields)

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self._columns)

    @property
    def layout(self) -> Hashable:
        return self.fields, self._keys.dtype

    @property
    def nbytes(self) -> int:
        return int(self._sizes.sum()) + len(self) * self.overhead(len(self._columns))

    @staticmethod
    def overhead(fields: Any) -> Any:
        """Return the memory that a sample of so many fields takes beside their bytes."""
        return _OBJECT_BYTES * (2 + fields)  # two for the key and the entries in arrays

    def __len__(self) -> int:
        return len(self._keys)

    def take(self, positions: Ints, following: Sequence["BytesTable"] = ()) -> "BytesTable":
        if following:
            return self.concatenated(following).take(positions)
        sample_fields = None if self._sample_fields is None else self._sample_fields[positions]
        return self._subtable(positions, self.fields, sample_fields)

    def concatenated(self, following: Sequence["BytesTable"]) -> "BytesTable":
        tables = [self, *following]
        columns = {
            field: np.concatenate([other._columns[field] for other in tables])  # noqa: SLF001
            for field in self._columns
        }
        keys = np.concatenate([other._keys for other in tables])  # noqa: SLF001
        sizes = np.concatenate([other._sizes for other in tables])  # noqa: SLF001
        if all(other._sample_fields is None for other in tables):  # noqa: SLF001
            return BytesTable(keys, columns, sizes)
        sample_fields = [other._fields_of_each() for other in tables]  # noqa: SLF001
        return BytesTable(keys, columns, sizes, np.concatenate(sample_fields))

    def _fields_of_each(self) -> Objects:
        if self._sample_fields is not None:
            return self._sample_fields
        if not self._has_gaps():
            return objects([self.fields] * len(self))
        rows = zip(*(np.not_equal(column, _NONE).tolist() for column in self._columns.values()))
        return objects([tuple(itertools.compress(self._columns, row)) for row in rows])

    def _has_gaps(self) -> bool:
        return any(None in column.tolist() for column in self._columns.values())

    def _subtable(
        self, positions: Ints, fields: Sequence[str], sample_fields: Objects | None = None
    ) -> "BytesTable":
        columns = {field: self._columns[field][positions] for field in fields}
        return BytesTable(self._keys[positions], columns, self._sizes[positions], sample_fields)

    def split_by_fields(self) -> Iterator[tuple[Ints, "BytesTable"]]:
        if self._sample_fields is None and not self._has_gaps():
            yield np.arange(len(self)), self
            return
        groups: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for position, fields in enumerate(self._fields_of_each().tolist()):
            groups[fields].append(position)
        for fields, members in groups.items():
            positions = np.array(members)
            yield positions, self._subtable(positions, fields)

    def values(self, field: str, positions: slice = ALL, compact: bool = False) -> list[Any]:
        return self._columns[field][positions].tolist()

    def keys(self, positions: slice = ALL) -> list[Any]:
        return self._keys[positions].tolist()
