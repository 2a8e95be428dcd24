"""Holds decoded rows in Arrow's form, and turns them into what users get."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmix.errors import DataError
from shardmix.formats.columnar.conversions import Conversion, Tensor, conversion_of
from shardmix.formats.columnar.plain import as_indexes, as_numpy, plain_type, to_plain
from shardmix.formats.tables import ALL
from shardmix.util.arrays import Ints, starts_of
from shardmix.util.nesting import inside
from shardmix.util.text import describe_error, printable

# What a value that Python cannot hold raises, such as text that is not UTF-8.
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, OverflowError, KeyError, TypeError)

_FRAGMENTATION = 1.15  # how much more than its arrays Arrow's allocator holds


class Conversions(NamedTuple):
    """What is done to one column's values as they become Python's."""

    plain_type: pa.DataType  # in which they are held until then
    usual: Conversion | None
    compact: Conversion | None  # for `values` with `compact`

    @classmethod
    def of(cls, field: pa.Field) -> "Conversions":
        compact = conversion_of(field, as_lists=True)
        return cls(plain_type(field.type), conversion_of(field), compact)


class ArrowTable:
    """A `SampleTable` of Arrow arrays, which have plain types."""

    def __init__(
        self, columns: dict[str, pa.Array], count: int, conversions: Mapping[str, Conversions]
    ) -> None:
        self._columns = columns
        self._count = count
        self._conversions = conversions

    @classmethod
    def of(cls, batch: pa.RecordBatch, conversions: Mapping[str, Conversions]) -> "ArrowTable":
        """Take the columns that `conversions` lists."""
        columns = {
            field: to_plain(batch.column(field), conversions[field].plain_type)
            for field in conversions
        }
        return cls(columns, len(batch), conversions)

    @property
    def layout(self) -> Hashable:
        return tuple(
            (field, column.type, self._conversions[field].usual)
            for field, column in self._columns.items()
        )

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self._columns)

    def split_by_fields(self) -> Iterator[tuple[Ints, "ArrowTable"]]:
        yield np.arange(self._count), self

    @property
    def nbytes(self) -> int:
        return int(self.array_bytes * _FRAGMENTATION)

    @property
    def array_bytes(self) -> int:
        """Return the size of the arrays, without what the allocator adds."""
        return sum(column.nbytes for column in self._columns.values())

    def bytes_by_field(self) -> dict[str, int]:
        """Return each field's part of `array_bytes`."""
        return {field: column.nbytes for field, column in self._columns.items()}

    def __len__(self) -> int:
        return self._count

    def take(self, positions: Ints, following: Sequence["ArrowTable"] = ()) -> "ArrowTable":
        indexes = as_indexes(positions)
        columns = {field: _take(self._column(field, following), indexes) for field in self._columns}
        # Arrow's allocator would keep what the concatenations leave behind, and double the memory.
        if following:
            pa.default_memory_pool().release_unused()
        return ArrowTable(columns, len(positions), self._conversions)

    def concatenated(self, following: Sequence["ArrowTable"]) -> "ArrowTable":
        columns = {field: self._column(field, following) for field in self._columns}
        return ArrowTable(columns, self._count + sum(map(len, following)), self._conversions)

    def _column(self, field: str, following: Sequence["ArrowTable"]) -> pa.Array:
        """Return a column, continued by that of the `following` tables."""
        if not following:
            return self._columns[field]
        later_columns = [other._columns[field] for other in following]  # noqa: SLF001
        return pa.concat_arrays([self._columns[field], *later_columns])

    def values(self, field: str, positions: slice = ALL, compact: bool = False) -> list[Any]:
        column = self._columns[field][positions]
        conversions = self._conversions[field]
        if compact and _has_integer_lists(column):
            return _views_of_lists(column)
        return _to_python(column, field, conversions.compact if compact else conversions.usual)

    def keys(self, positions: slice = ALL) -> None:
        return None

    def numbers_or_codes(self, path: Sequence[str]) -> tuple[Any, Ints | None]:
        return _numbers_or_codes(self._columns[path[0]], path)


def _has_integer_lists(column: pa.Array) -> bool:
    """Tell whether a column holds lists such as token ids, and no nulls."""
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if not (is_list and pa.types.is_integer(column.type.value_type) and len(column)):
        return False
    return not column.null_count and not column.values.null_count


def _take(column: pa.Array, indexes: pa.Array) -> pa.Array:
    if _has_integer_lists(column):
        return _take_integer_lists(column, indexes)
    return column.take(indexes)


def _take_integer_lists(column: pa.Array, indexes: pa.Array) -> pa.Array:
    """Take lists as if they were byte strings, which Arrow copies whole and not entry by entry."""
    values = as_numpy(column.values)
    offsets = as_numpy(column.offsets)
    starts = starts_of(np.diff(offsets)[as_numpy(indexes)])
    if starts[-1] > np.iinfo(offsets.dtype).max:
        return column.take(indexes)  # which raises an error that says they do not fit
    byte_offsets = offsets.astype(np.int64) * values.itemsize
    buffers = [None, pa.py_buffer(byte_offsets), pa.py_buffer(values)]
    strings = pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
    data = strings.take(indexes).buffers()[2]
    taken = pa.Array.from_buffers(column.type.value_type, int(starts[-1]), [None, data])
    new_offsets = pa.py_buffer(starts.astype(offsets.dtype))
    return pa.Array.from_buffers(column.type, len(indexes), [None, new_offsets], children=[taken])


def _views_of_lists(column: pa.Array) -> list[memoryview]:
    """Return each list as a view of the column's memory."""
    numbers = as_numpy(column.values).data
    offsets = as_numpy(column.offsets).tolist()
    return [numbers[start:stop] for start, stop in itertools.pairwise(offsets)]


def _to_python(column: pa.Array, name: str, convert: Conversion | None = None) -> list[Any]:
    """Return a column's values, with a `DataError` in place of each that cannot be read."""
    try:
        if isinstance(convert, Tensor) and (arrays := convert.of_column(column)):
            return arrays
        values = column.to_pylist()
        if convert is None:
            return values
        return [None if value is None else convert(value) for value in values]
    except _CONVERSION_ERRORS:
        return [_convert_one(scalar, name, convert) for scalar in column]


def _convert_one(scalar: pa.Scalar, name: str, convert: Conversion | None) -> Any:
    try:
        value = _with_any_time(scalar)
        return convert(value) if convert and value is not None else value
    except _CONVERSION_ERRORS as error:
        return DataError(f"the column {printable(name)!r} cannot be read ({describe_error(error)})")


def _with_any_time(scalar: pa.Scalar) -> Any:
    """Convert a value, with numpy's time for one after the year 9999 or below a microsecond."""
    try:
        return scalar.as_py()
    except _CONVERSION_ERRORS:
        if isinstance(scalar, pa.TimestampScalar):
            return np.datetime64(scalar.value, scalar.type.unit)
        if isinstance(scalar, pa.StructScalar):
            return {name: _with_any_time(child) for name, child in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            return list(map(_with_any_time, scalar.values))
        raise


def _numbers_or_codes(column: pa.Array, path: Sequence[str]) -> tuple[Any, Ints | None]:
    """Implement `ShardFormat.numbers_or_codes`. `column` is that of the first name in `path`."""
    for depth, name in enumerate(path[1:], 1):
        if not pa.types.is_struct(column.type):  # a map, or a text that may be JSON
            values = [inside(value, path[depth:]) for value in _to_python(column, path[0])]
            return values, np.arange(len(column))
        child = column.type.get_field_index(name)
        column = column.flatten()[child] if child >= 0 else pa.nulls(len(column))
    data_type = column.type
    is_float32 = pa.types.is_float32(data_type)
    if is_float32 or pa.types.is_float64(data_type) or pa.types.is_integer(data_type):
        numbers = column.to_numpy(zero_copy_only=False).astype(np.float32 if is_float32 else float)
        if pa.types.is_floating(data_type) or not (np.abs(numbers) >= 2**53).any():
            return numbers, None
    if pa.types.is_nested(data_type) or pa.types.is_null(data_type):
        return np.full(len(column), np.nan), None
    try:
        coded = column.dictionary_encode(null_encoding="encode")
    except pa.ArrowNotImplementedError:
        return _to_python(column, path[0]), np.arange(len(column))
    return _to_python(coded.dictionary, path[0]), coded.indices.to_numpy()
