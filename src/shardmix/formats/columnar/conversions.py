"""Converts what users get in another form than pyarrow's: embedded files, and tensors.

Conversions are frozen, so those of two files compare equal if they convert alike. Rows of such
files can be held in one table.
"""

import contextlib
import json
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmix.errors import DataError
from shardmix.formats.columnar.plain import is_encoded, is_list_view
from shardmix.util.text import printable

Conversion: TypeAlias = Callable[[Any], Any]  # of a value that is not None, as pyarrow gives it

_VARYING_TENSOR = "arrow.variable_shape_tensor"


def conversion_of(field: pa.Field, as_lists: bool = False) -> Conversion | None:
    """Return what converts a column's values, or None if they stay as they are.

    With `as_lists`, tensors become nested lists, and not arrays.
    """
    if is_encoded(field.type):
        return conversion_of(field.with_type(field.type.value_type), as_lists)
    if isinstance(field.type, pa.FixedShapeTensorType):
        dtype = None if as_lists else _numpy_type(field.type.value_type)
        return Tensor(tuple(field.type.shape), tuple(field.type.permutation or ()), dtype)
    data_type = getattr(field.type, "storage_type", field.type)
    extension, description = _extension_of(field)
    if extension == _VARYING_TENSOR:
        with _description_errors(field):
            return _VaryingTensor(tuple(json.loads(description or "{}").get("permutation") or ()))
    if extension.startswith("datasets.features.features.Array"):
        with _description_errors(field):
            sizes = json.loads(description)[0]
            if as_lists or None in sizes:
                return None
            shape = tuple(map(operator.index, sizes))
        return Tensor(shape, (), _numpy_type(data_type))
    if pa.types.is_struct(data_type):
        return _conversion_of_struct(field.name, data_type, as_lists)
    if _is_list(data_type) and (convert := conversion_of(data_type.value_field, as_lists)):
        return _InList(convert)
    if pa.types.is_map(data_type) and (convert := conversion_of(data_type.item_field, as_lists)):
        return _InMap(convert)
    return None


@contextlib.contextmanager
def _description_errors(field: pa.Field) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise DataError(
            f"the tensor column {printable(field.name)!r} has a corrupt description in the schema. "
            "Write the file again, or leave the column out of fields"
        ) from None


def _conversion_of_struct(name: str, struct: pa.StructType, as_lists: bool) -> Conversion | None:
    names = {child.name for child in struct}
    if names == {"bytes", "path"}:
        return _file_bytes
    if len(names) < struct.num_fields:  # pyarrow would give only the last
        raise DataError(f"its struct {printable(name)!r} has two fields of one name")
    children = [(child.name, conversion_of(child, as_lists)) for child in struct]
    converted = tuple((child, convert) for child, convert in children if convert)
    return _InStruct(converted) if converted else None


def placeholder_for(field: pa.Field) -> Any:
    """Return the value that shows a column's type, as `OpenShard.placeholders` describes."""
    if is_encoded(field.type):
        return placeholder_for(field.with_type(field.type.value_type))
    is_varying_tensor = _extension_of(field)[0] == _VARYING_TENSOR
    if is_varying_tensor or isinstance(field.type, pa.FixedShapeTensorType):
        return [[]]
    data_type = getattr(field.type, "storage_type", field.type)
    if "binary" in str(data_type) and not pa.types.is_nested(data_type):
        return b""
    children = [placeholder_for(data_type.field(n)) for n in range(data_type.num_fields)]
    if b"" in children:
        return b""
    if _is_list(data_type) and pa.types.is_integer(data_type.value_type):
        return [0]
    is_list_of_lists = _is_list(data_type) and _is_list(data_type.value_type)
    return [[]] if is_list_of_lists or [[]] in children else None


def _extension_of(field: pa.Field) -> tuple[str, bytes]:
    """Return the name and the description of a column's extension type, or empty ones."""
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    if isinstance(field.type, pa.BaseExtensionType):
        # pyarrow shows the description of its own types only as text.
        permutation = str(field.type).partition("permutation=")[2].partition("]")[0]
        return field.type.extension_name, f'{{"permutation": {permutation or "["}]}}'.encode()
    # A type whose library has not been imported stays in the metadata.
    metadata = field.metadata or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return name, metadata.get(b"ARROW:extension:metadata", b"")


def _is_list(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(data_type)
        or pa.types.is_large_list(data_type)
        or pa.types.is_fixed_size_list(data_type)
        or is_list_view(data_type)
    )


def _numpy_type(data_type: pa.DataType) -> np.dtype[Any] | None:
    """Return the type of the numbers in some nested lists, or None if they hold something else."""
    while _is_list(data_type):
        data_type = data_type.value_type
    if pa.types.is_floating(data_type):
        return np.dtype(f"float{data_type.bit_width}")
    if pa.types.is_integer(data_type) or pa.types.is_boolean(data_type):
        return np.dtype(str(data_type))
    return None


def _file_bytes(file: dict[str, Any]) -> Any:
    """Unwrap the ``{bytes, path}`` of Hugging Face's datasets, if the file is embedded."""
    return file if file["bytes"] is None else file["bytes"]


@dataclass(frozen=True)
class Tensor:
    """Makes an array of a tensor's values, or nested lists if it has a null or no `dtype`."""

    shape: tuple[int, ...]  # as it is stored
    permutation: tuple[int, ...]  # from the stored axes to the tensor's. Empty if they are the same
    dtype: np.dtype[Any] | None

    def __call__(self, stored: list[Any]) -> Any:
        values = self._shaped(np.array(stored, object))
        if self.dtype is None or None in values.ravel().tolist():
            return values.tolist()
        return values.astype(self.dtype, "C")

    def of_column(self, column: pa.Array) -> list[NDArray[Any]] | None:
        """Convert a whole column without making Python's numbers, or return None if it cannot."""
        numbers = column
        while _is_list(numbers.type) and not numbers.null_count:
            numbers = numbers.flatten()
        is_whole = not numbers.null_count and len(numbers) == len(column) * math.prod(self.shape)
        if self.dtype is None or self.dtype.kind == "b" or not is_whole or not len(numbers):
            return None
        offset = numbers.offset * self.dtype.itemsize
        stored = np.frombuffer(numbers.buffers()[1], self.dtype, len(numbers), offset)
        return [self._shaped(row).copy() for row in stored.reshape(len(column), -1)]

    def _shaped(self, values: NDArray[Any]) -> NDArray[Any]:
        values = values.reshape(self.shape)
        return values.transpose(self.permutation) if self.permutation else values


@dataclass(frozen=True)
class _VaryingTensor:
    """Makes nested lists of a tensor with a shape of its own, since arrays would not collate."""

    permutation: tuple[int, ...]

    def __call__(self, stored: dict[str, Any]) -> Any:
        return Tensor(tuple(stored["shape"]), self.permutation, None)(stored["data"])


@dataclass(frozen=True)
class _InStruct:
    children: tuple[tuple[str, Conversion], ...]

    def __call__(self, struct: dict[str, Any]) -> dict[str, Any]:
        return struct | {
            name: convert(struct[name])
            for name, convert in self.children
            if struct[name] is not None
        }


@dataclass(frozen=True)
class _InList:
    convert: Conversion

    def __call__(self, items: list[Any]) -> list[Any]:
        return [None if item is None else self.convert(item) for item in items]


@dataclass(frozen=True)
class _InMap:
    convert: Conversion

    def __call__(self, entries: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        return [(key, None if item is None else self.convert(item)) for key, item in entries]
