"""Decoded rows in Arrow's form, and how they become what users get."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmix.errors import DataError
from shardmix.util.arrays import Ints, starts_of
from shardmix.util.text import describe_error, printable

_FAULTS = (pa.ArrowException, ValueError, OverflowError, KeyError)  # such as text that is not UTF-8


class ArrowRows:
    """`Rows` whose types let some be taken apart from the others: with no dictionaries and no views."""

    def __init__(self, columns: dict[str, pa.Array], count: int) -> None:
        self._columns, self._count = columns, count

    @classmethod
    def of(cls, batch: pa.RecordBatch, fields: Sequence[str]) -> "ArrowRows":
        columns = {field: batch.column(field) for field in fields}
        for field, column in columns.items():
            if (kind := _plain_type(column.type)) != column.type:
                columns[field] = column.cast(kind)
        return cls(columns, len(batch))

    @property
    def layout(self) -> Hashable:
        return tuple((field, column.type) for field, column in self._columns.items())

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
            whole = pa.concat_arrays([column, *(own._columns[field] for own in following)]) if following else column
            columns[field] = _take_integer_lists(whole, indexes) if _has_integer_lists(whole) else whole.take(indexes)
        if following:  # Arrow's allocator would keep what such large copies leave behind, and that doubles the memory
            del whole
            pa.default_memory_pool().release_unused()
        return ArrowRows(columns, len(places))

    def values(self, field: str, places: slice = slice(None), compact: bool = False) -> list[Any]:
        column = self._columns[field][places]
        return _views_of_lists(column) if compact and _has_integer_lists(column) else _to_python(column, field)

    def keys(self, places: slice = slice(None)) -> None:
        return None

    def numbers_or_codes(self, path: Sequence[str]) -> tuple[Any, Ints | None]:
        return _numbers_or_codes(self._columns[path[0]], path)


@functools.lru_cache(2**10)
def _plain_type(kind: pa.DataType) -> pa.DataType:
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
    return [numbers[start:stop] for start, stop in itertools.pairwise(_as_numpy(column.offsets).tolist())]


def _as_numpy(integers: pa.Array) -> NDArray[Any]:
    """pyarrow's own way imports all of pandas."""
    kind = np.dtype(str(integers.type))
    return np.frombuffer(integers.buffers()[1] or b"", kind, len(integers), integers.offset * kind.itemsize)


def _to_python(column: pa.Array, name: str) -> list[Any]:
    """As pyarrow gives them, but for the files of Hugging Face's datasets, which become their bytes."""
    try:
        values = column.to_pylist()
    except _FAULTS:
        values = [_carefully(scalar, name) for scalar in column]
    unwrap = _unwrapper(column.type)
    return [value if isinstance(value, DataError) else unwrap(value) for value in values] if unwrap else values


def _carefully(scalar: pa.Scalar, name: str) -> Any:
    try:
        return _with_any_time(scalar)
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


@functools.lru_cache(2**10)
def _unwrapper(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """A function that replaces each ``{bytes, path}`` in a value of this type, or None if there can be none."""
    if pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}:
        return lambda file: file if file is None or file["bytes"] is None else file["bytes"]
    if pa.types.is_struct(kind):
        inner = {field.name: unwrap for field in kind if (unwrap := _unwrapper(field.type))}
        return (lambda row: row and row | {name: own(row[name]) for name, own in inner.items()}) if inner else None
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    each = _unwrapper(kind.value_type) if is_list else None
    return (lambda items: items and list(map(each, items))) if each else None


def _numbers_or_codes(column: pa.Array, path: Sequence[str]) -> tuple[Any, Ints | None]:
    """As `ColumnFormat.numbers_or_codes` says. `column` is that of the first name in `path`."""
    for name in path[1:]:
        place = column.type.get_field_index(name) if pa.types.is_struct(column.type) else -1
        column = column.flatten()[place] if place >= 0 else pa.nulls(len(column))
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_float32(kind) or pa.types.is_float64(kind):
        numbers = column.to_numpy(zero_copy_only=False).astype(np.float32 if pa.types.is_float32(kind) else float)
        if pa.types.is_floating(kind) or not (np.abs(numbers) >= 2**53).any():
            return numbers, None
    if pa.types.is_nested(kind) or pa.types.is_null(kind):
        return np.full(len(column), np.nan), None
    try:
        coded = column.dictionary_encode(null_encoding="encode")
    except pa.ArrowNotImplementedError:
        return _to_python(column, path[0]), np.arange(len(column))
    return _to_python(coded.dictionary, path[0]), coded.indices.to_numpy()
