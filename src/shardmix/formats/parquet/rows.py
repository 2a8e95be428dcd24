"""Decoded rows in Arrow's form, and how they become what users get."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmix.errors import DataError
from shardmix.formats.parquet.conversions import Conversion, Tensor, conversion_of
from shardmix.util.arrays import Ints, starts_of
from shardmix.util.nesting import inside
from shardmix.util.text import describe_error, printable

_FAULTS = (
    pa.ArrowException,
    ValueError,
    OverflowError,
    KeyError,
    TypeError,
)  # such as text that is not UTF-8

_FRAGMENTATION = 1.15  # how much more than its arrays Arrow's allocator holds


class Conversions(NamedTuple):
    """What is done to one column's values as they become Python's."""

    plain_type: pa.DataType  # in which they are held until then
    usual: Conversion | None
    compact: Conversion | None  # for `Rows.values` with `compact`

    @classmethod
    def of(cls, field: pa.Field) -> "Conversions":
        return cls(
            _plain_type(field.type), conversion_of(field), conversion_of(field, as_lists=True)
        )


class ArrowRows:
    """`Rows` whose types let some be taken apart from the others: with no dictionaries, views or tensor types."""

    def __init__(
        self, columns: dict[str, pa.Array], count: int, conversions: Mapping[str, Conversions]
    ) -> None:
        self._columns, self._count, self._conversions = columns, count, conversions

    @classmethod
    def of(cls, batch: pa.RecordBatch, conversions: Mapping[str, Conversions]) -> "ArrowRows":
        """Take the columns that `conversions` lists."""
        columns = {field: batch.column(field) for field in conversions}
        for field, column in columns.items():
            if (kind := conversions[field].plain_type) != column.type:
                columns[field] = column.cast(kind)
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

    def split_by_fields(self) -> Iterator[tuple[Ints, "ArrowRows"]]:
        yield np.arange(self._count), self

    @property
    def nbytes(self) -> int:
        return int(self.held_bytes * _FRAGMENTATION)

    @property
    def held_bytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

    def __len__(self) -> int:
        return self._count

    def take(self, places: Ints, following: Sequence["ArrowRows"] = ()) -> "ArrowRows":
        # From a buffer, since pyarrow imports all of pandas to convert an array of numpy's.
        buffer = pa.py_buffer(np.ascontiguousarray(places, np.int64))
        indexes, columns = pa.Array.from_buffers(pa.int64(), len(places), [None, buffer]), {}
        for field, column in self._columns.items():
            whole = (
                pa.concat_arrays([column, *(own._columns[field] for own in following)])
                if following
                else column
            )
            columns[field] = (
                _take_integer_lists(whole, indexes)
                if _has_integer_lists(whole)
                else whole.take(indexes)
            )
        if following:  # Arrow's allocator would keep what such large copies leave behind, and that doubles the memory
            del whole
            pa.default_memory_pool().release_unused()
        return ArrowRows(columns, len(places), self._conversions)

    def values(self, field: str, places: slice = slice(None), compact: bool = False) -> list[Any]:
        column, conversions = self._columns[field][places], self._conversions[field]
        if compact and _has_integer_lists(column):
            return _views_of_lists(column)
        return _to_python(column, field, conversions.compact if compact else conversions.usual)

    def keys(self, places: slice = slice(None)) -> None:
        return None

    def numbers_or_codes(self, path: Sequence[str]) -> tuple[Any, Ints | None]:
        return _numbers_or_codes(self._columns[path[0]], path)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType) and pa.types.is_nested(kind.storage_type):
        return _plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return kind.value_type
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain_type(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        make = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return make(kind.value_field.with_type(_plain_type(kind.value_type)))
    return kind


def _has_integer_lists(column: pa.Array) -> bool:
    """Whether it holds lists such as token ids, and no nulls."""
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    integers = is_list and pa.types.is_integer(column.type.value_type)
    return bool(integers and len(column) and not column.null_count and not column.values.null_count)


def _take_integer_lists(column: pa.Array, indexes: pa.Array) -> pa.Array:
    """Arrow copies lists entry by entry, but strings of bytes whole. So these are taken as strings of bytes."""
    values, offsets = _as_numpy(column.values), _as_numpy(column.offsets)
    lengths = np.diff(offsets)[_as_numpy(indexes)]
    if (starts := starts_of(lengths))[-1] > np.iinfo(offsets.dtype).max:
        return column.take(indexes)  # which says that they do not fit
    buffers = [None, pa.py_buffer(offsets.astype(np.int64) * values.itemsize), pa.py_buffer(values)]
    data = pa.Array.from_buffers(pa.large_binary(), len(column), buffers).take(indexes).buffers()[2]
    taken = pa.Array.from_buffers(column.type.value_type, int(starts[-1]), [None, data])
    own = pa.py_buffer(starts.astype(offsets.dtype))
    return pa.Array.from_buffers(column.type, len(indexes), [None, own], children=[taken])


def _views_of_lists(column: pa.Array) -> list[memoryview]:
    """Each list as a view of the column's memory."""
    numbers = _as_numpy(column.values).data
    return [
        numbers[start:stop]
        for start, stop in itertools.pairwise(_as_numpy(column.offsets).tolist())
    ]


def _as_numpy(integers: pa.Array) -> NDArray[Any]:
    """pyarrow's own way imports all of pandas."""
    kind = np.dtype(str(integers.type))
    return np.frombuffer(
        integers.buffers()[1] or b"", kind, len(integers), integers.offset * kind.itemsize
    )


def _to_python(column: pa.Array, name: str, convert: Conversion | None = None) -> list[Any]:
    """Return a column's values, with a `DataError` in place of each that cannot be read."""
    try:
        if isinstance(convert, Tensor) and (arrays := convert.of_column(column)):
            return arrays
        values = column.to_pylist()
        return (
            [None if value is None else convert(value) for value in values] if convert else values
        )
    except _FAULTS:
        return [_carefully(scalar, name, convert) for scalar in column]


def _carefully(scalar: pa.Scalar, name: str, convert: Conversion | None) -> Any:
    try:
        value = _with_any_time(scalar)
        return convert(value) if convert and value is not None else value
    except _FAULTS as error:
        return DataError(f"the column {printable(name)!r} cannot be read ({describe_error(error)})")


def _with_any_time(scalar: pa.Scalar) -> Any:
    """Python's times end with the year 9999 and with microseconds. One that they cannot hold becomes numpy's."""
    try:
        return scalar.as_py()
    except _FAULTS:
        if isinstance(scalar, pa.TimestampScalar):
            return np.datetime64(scalar.value, scalar.type.unit)
        if isinstance(scalar, pa.StructScalar):
            return {name: _with_any_time(own) for name, own in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            return list(map(_with_any_time, scalar.values))
        raise


def _numbers_or_codes(column: pa.Array, path: Sequence[str]) -> tuple[Any, Ints | None]:
    """As `ColumnFormat.numbers_or_codes` says. `column` is that of the first name in `path`."""
    for depth, name in enumerate(path[1:], 1):
        if not pa.types.is_struct(column.type):  # a map, or a text that may be JSON
            return [
                inside(value, path[depth:]) for value in _to_python(column, path[0])
            ], np.arange(len(column))
        place = column.type.get_field_index(name)
        column = column.flatten()[place] if place >= 0 else pa.nulls(len(column))
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_float32(kind) or pa.types.is_float64(kind):
        numbers = column.to_numpy(zero_copy_only=False).astype(
            np.float32 if pa.types.is_float32(kind) else float
        )
        if pa.types.is_floating(kind) or not (np.abs(numbers) >= 2**53).any():
            return numbers, None
    if pa.types.is_nested(kind) or pa.types.is_null(kind):
        return np.full(len(column), np.nan), None
    try:
        coded = column.dictionary_encode(null_encoding="encode")
    except pa.ArrowNotImplementedError:
        return _to_python(column, path[0]), np.arange(len(column))
    return _to_python(coded.dictionary, path[0]), coded.indices.to_numpy()
