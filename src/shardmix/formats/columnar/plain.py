"""Rewrites Arrow arrays in plain types: without dictionaries, views and run-end encoding.

pyarrow cannot take rows from some of those, and a row that is taken from the others keeps the
memory of all rows alive. Its casts do not do this job: several are missing, and that of a list view
gives wrong values.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmix.util.arrays import starts_of


def is_encoded(data_type: pa.DataType) -> bool:
    """Tell whether a type only stores the values of its `value_type` in less space."""
    return bool(pa.types.is_dictionary(data_type) or pa.types.is_run_end_encoded(data_type))


def is_list_view(data_type: pa.DataType) -> bool:
    """Tell whether a type has lists that may overlap, and lie in any order."""
    return bool(pa.types.is_list_view(data_type) or pa.types.is_large_list_view(data_type))


def plain_type(data_type: pa.DataType) -> pa.DataType:
    """Return the plain type for the same values. It has no nested extension types either."""
    if isinstance(data_type, pa.BaseExtensionType):
        storage = plain_type(data_type.storage_type)
        is_plain = storage == data_type.storage_type and not pa.types.is_nested(storage)
        return data_type if is_plain else storage
    if is_encoded(data_type):
        return plain_type(data_type.value_type)
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    if pa.types.is_binary_view(data_type):
        return pa.large_binary()
    if pa.types.is_struct(data_type):
        return pa.struct(list(map(_plain_field, data_type)))
    if pa.types.is_map(data_type):
        keys = _plain_field(data_type.key_field)
        return pa.map_(keys, _plain_field(data_type.item_field), data_type.keys_sorted)
    if pa.types.is_list(data_type):
        return pa.list_(_plain_field(data_type.value_field))
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(_plain_field(data_type.value_field), data_type.list_size)
    if pa.types.is_large_list(data_type) or is_list_view(data_type):
        return pa.large_list(_plain_field(data_type.value_field))
    return data_type


def _plain_field(field: pa.Field) -> pa.Field:
    return field.with_type(plain_type(field.type))


def to_plain(array: pa.Array, plain: pa.DataType) -> pa.Array:
    """Return an array's values in `plain`, which is the `plain_type` of its own type."""
    if array.type == plain:
        return array
    if isinstance(array, pa.ExtensionArray):
        return to_plain(array.storage, plain)
    if pa.types.is_dictionary(array.type):
        return to_plain(array.dictionary, plain).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        return _expand_runs(array, plain)
    if pa.types.is_struct(plain):
        children = [to_plain(array.field(n), field.type) for n, field in enumerate(plain)]
        return pa.Array.from_buffers(plain, len(array), [_validity(array)], children=children)
    if pa.types.is_nested(plain):
        return _plain_lists(array, plain)
    return array.cast(plain)


def _expand_runs(array: pa.Array, plain: pa.DataType) -> pa.Array:
    first_run = array.find_physical_offset()
    values = array.values.slice(first_run, array.find_physical_length())
    rows = np.arange(array.offset, array.offset + len(array))
    runs = as_numpy(array.run_ends).searchsorted(rows, "right")
    return to_plain(values, plain).take(as_indexes(runs - first_run))


def _plain_lists(array: pa.Array, plain: pa.DataType) -> pa.Array:
    """Rebuild lists of any kind, or maps, from only the items that they have."""
    buffers = [_validity(array)]
    if not len(array):  # which need not have offsets
        return pa.nulls(0, plain)
    if pa.types.is_fixed_size_list(plain):
        items = array.values.slice(array.offset * plain.list_size, len(array) * plain.list_size)
    elif is_list_view(array.type):
        items = array.flatten()
        lengths = as_numpy(array.sizes) * as_numpy(array.is_valid().cast(pa.int8()))
        buffers.append(pa.py_buffer(starts_of(lengths)))
    else:
        offsets = as_numpy(array.offsets)
        items = array.values[int(offsets[0]) : int(offsets[-1])]
        buffers.append(pa.py_buffer(offsets - offsets[0]))
    children = [to_plain(items, plain.field(0).type)]
    return pa.Array.from_buffers(plain, len(array), buffers, children=children)


def _validity(array: pa.Array) -> pa.Buffer | None:
    """Return the validity bitmap of an array, beginning at its first row even if it is a slice."""
    return array.is_valid().buffers()[1] if array.null_count else None


def as_numpy(integers: pa.Array) -> NDArray[Any]:
    """View integers as a numpy array. pyarrow's own way to do that imports all of pandas."""
    dtype = np.dtype(str(integers.type))
    data = integers.buffers()[1] or b""
    return np.frombuffer(data, dtype, len(integers), integers.offset * dtype.itemsize)


def as_indexes(positions: NDArray[Any]) -> pa.Array:
    """Make an Arrow array of positions. pyarrow's own way to do that imports all of pandas."""
    buffer = pa.py_buffer(np.ascontiguousarray(positions, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(positions), [None, buffer])
