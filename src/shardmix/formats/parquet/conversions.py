"""The values that users get in another form than pyarrow's: embedded files as bytes, and tensors with their shape.

Conversions are frozen, so rows of two files that are converted alike have equal ones, and can be held together.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmix.errors import DataError
from shardmix.util.text import printable

Conversion: TypeAlias = Callable[[Any], Any]  # of a value that is not None, as pyarrow gives it

_VARYING_TENSOR = "arrow.variable_shape_tensor"


def conversion_of(field: pa.Field, as_lists: bool = False) -> Conversion | None:
    """Return what converts a column's values, or None if they stay. With `as_lists`, tensors become nested lists."""
    kind, (extension, description) = field.type, _extension_of(field)
    if isinstance(kind, pa.FixedShapeTensorType):
        dtype = None if as_lists else _numpy_type(kind.value_type)
        return Tensor(tuple(kind.shape), tuple(kind.permutation or ()), dtype)
    kind = getattr(kind, "storage_type", kind)
    if extension == _VARYING_TENSOR:
        return _VaryingTensor(tuple(json.loads(description or "{}").get("permutation") or ()))
    if extension.startswith("datasets.features.features.Array"):
        shape = json.loads(description)[0]
        return None if as_lists or None in shape else Tensor(tuple(shape), (), _numpy_type(kind))
    if pa.types.is_struct(kind) and {child.name for child in kind} == {"bytes", "path"}:
        return _file_bytes
    if pa.types.is_struct(kind):
        if (
            len({child.name for child in kind}) < kind.num_fields
        ):  # pyarrow would give only the last
            raise DataError(f"its struct {printable(field.name)!r} has two fields of one name")
        children = [(child.name, conversion_of(child, as_lists)) for child in kind]
        converted = tuple((name, convert) for name, convert in children if convert)
        return _InStruct(converted) if converted else None
    if _is_list(kind) and (convert := conversion_of(kind.value_field, as_lists)):
        return _InList(convert)
    if pa.types.is_map(kind) and (convert := conversion_of(kind.item_field, as_lists)):
        return _InMap(convert)
    return None


def stand_in_for(field: pa.Field) -> Any:
    """Return ``b""`` if a column holds bytes at any depth, ``[[]]`` if tensors or lists of lists, and else None."""
    kind = getattr(field.type, "storage_type", field.type)
    if (
        isinstance(field.type, pa.FixedShapeTensorType)
        or _extension_of(field)[0] == _VARYING_TENSOR
    ):
        return [[]]
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if "binary" in str(kind) and not pa.types.is_nested(kind):
        return b""
    children = [stand_in_for(kind.field(number)) for number in range(kind.num_fields)]
    if b"" in children:
        return b""
    return [[]] if any(children) or (_is_list(kind) and _is_list(kind.value_type)) else None


def _extension_of(field: pa.Field) -> tuple[str, bytes]:
    """Return an extension type's name and description. They are metadata unless its library was imported."""
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    if isinstance(
        field.type, pa.BaseExtensionType
    ):  # pyarrow shows the description of these only as text
        permutation = str(field.type).partition("permutation=")[2].partition("]")[0]
        return field.type.extension_name, f'{{"permutation": {permutation or "["}]}}'.encode()
    metadata = field.metadata or {}
    return metadata.get(b"ARROW:extension:name", b"").decode(), metadata.get(
        b"ARROW:extension:metadata", b""
    )


def _is_list(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def _numpy_type(kind: pa.DataType) -> np.dtype[Any] | None:
    """Return the type of the numbers in some nested lists, or None if they hold something else."""
    while _is_list(kind):
        kind = kind.value_type
    if pa.types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    return np.dtype(str(kind)) if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else None


def _file_bytes(file: dict[str, Any]) -> Any:
    """Unwrap the ``{bytes, path}`` of Hugging Face's datasets. A file that is not embedded keeps its path."""
    return file if file["bytes"] is None else file["bytes"]


@dataclass(frozen=True)
class Tensor:
    """Makes an array of a tensor's stored values. Without a `dtype`, or with a null in it, it becomes nested lists."""

    shape: tuple[int, ...]  # as it is stored
    permutation: tuple[int, ...]  # from the stored axes to the tensor's. Empty if they are the same
    dtype: np.dtype[Any] | None

    def __call__(self, stored: list[Any]) -> Any:
        values = self._shaped(np.array(stored, object))
        return (
            values.tolist()
            if self.dtype is None or None in values.ravel().tolist()
            else values.astype(self.dtype, "C")
        )

    def of_column(self, column: pa.Array) -> list[NDArray[Any]] | None:
        """Convert a whole column without making Python's numbers. Return None if it is not plain enough for that."""
        numbers = column
        while _is_list(numbers.type) and not numbers.null_count:
            numbers = numbers.flatten()
        is_whole = not numbers.null_count and len(numbers) == len(column) * math.prod(self.shape)
        if self.dtype is None or self.dtype.kind == "b" or not is_whole or not len(numbers):
            return None
        stored = np.frombuffer(
            numbers.buffers()[1], self.dtype, len(numbers), numbers.offset * self.dtype.itemsize
        )
        return [self._shaped(row).copy() for row in stored.reshape(len(column), -1)]

    def _shaped(self, values: NDArray[Any]) -> NDArray[Any]:
        values = values.reshape(self.shape)
        return values.transpose(self.permutation) if self.permutation else values


@dataclass(frozen=True)
class _VaryingTensor:
    """Makes nested lists of a tensor that brings its own shape. Arrays of several shapes would not collate."""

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
