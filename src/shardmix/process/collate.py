"""The last step: joins samples into a batch, without changing a value."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from shardmix.errors import DataError
from shardmix.util.text import first_few, printable

Sample: TypeAlias = dict[
    str, Any
]  # by the fields' names in the batch, with __key__, __url__ and __subset__

_NUMBERS = (bool, int, float, np.bool_, np.number)


class PictureRows:
    """The arrays of a batch's pictures. Each picture is written straight into its row, so collation copies nothing."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._arrays: dict[str, NDArray[Any]] = {}
        self._given: dict[str, list[Any]] = {}  # the view of each row that its sample got
        self.stills: dict[
            str, int
        ] = {}  # the fields whose first axis is not time, each with its number of axes

    def put(self, name: str, row: int, pixels: NDArray[Any]) -> torch.Tensor:
        """Copy a picture into its row, or else into memory of its own if it is unlike the field's first."""
        if name not in self._arrays:
            self._arrays[name] = np.empty((self._count, *pixels.shape), pixels.dtype)
            self._given[name] = [None] * self._count
            self.stills |= {name: pixels.ndim} if pixels.ndim < 4 else {}
        place = self._arrays[name][row]
        if (place.shape, place.dtype) != (pixels.shape, pixels.dtype):
            return torch.from_numpy(pixels.copy())
        np.copyto(place, pixels)
        tensor = self._given[name][row] = torch.from_numpy(place)
        return tensor

    def put_numbers(self, name: str, row: int, numbers: Sequence[int]) -> NDArray[np.int64]:
        """Write a few integers into their row. That is several times quicker than stacking them."""
        if name not in self._arrays:
            self._arrays[name] = np.empty((self._count, len(numbers)), np.int64)
            self._given[name] = [None] * self._count
        place = self._given[name][row] = self._arrays[name][row]
        place[:] = numbers
        return place

    def collate(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """As `collate`. A field whose values are all still in their rows is there already."""
        columns = columns_of(samples)
        ready = {
            name
            for name in self._arrays.keys() & columns.keys()
            if self._untouched(name, columns[name])
        }
        return {
            name: torch.from_numpy(self._arrays[name]) if name in ready else _joined(name, columns)
            for name in columns
        }

    def _untouched(self, name: str, values: list[Any]) -> bool:
        given, shape = self._given[name], self._arrays[name].shape[1:]
        if (
            len(values) != len(given)
            or not all(map(operator.is_, values, given))
            or type(None) in map(type, given)
        ):
            return False
        if isinstance(
            given[0], np.ndarray
        ):  # unlike a tensor, it has no methods that change its layout in place
            return True
        return all(value.shape == shape and value.is_contiguous() for value in values)


def collate(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The default collation: from a list of samples to a batch. Call it in a `collate` function of your own.

    Arrays and numbers become tensors. Everything else stays a list, as does a field that some samples lack.
    """
    return collate_columns(columns_of(samples))


def columns_of(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return the values of each field, with None where a sample lacks it."""
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: [sample.get(name) for sample in samples] for name in names}


def collate_columns(columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    """The same for values that are listed by field."""
    return {name: _joined(name, columns) for name in columns}


def _joined(name: str, columns: Mapping[str, list[Any]]) -> Any:
    values = columns[name]
    if name == "__scale__":
        return values[0]
    if isinstance(values[0], bytes | str):  # the most common, and so the first
        return values
    if all(isinstance(value, _NUMBERS) for value in values):
        return _numbers(values)
    if not all(map(is_array, values)):
        return values
    if len({tuple(value.shape) for value in values}) > 1:
        found = _examples(columns, [str(list(value.shape)) for value in values])
        cure = _cure(values, len(set(columns.get("__subset__", ()))) > 1)
        raise DataError(
            f"the field {printable(name)!r} cannot be stacked, because its shapes differ: {found}. {cure}"
        )
    tensors = list(map(_tensor, values))
    dtype = _common_dtype(tensors)
    if dtype is None:
        found = _examples(columns, [str(tensor.dtype).removeprefix("torch.") for tensor in tensors])
        raise DataError(
            f"the field {printable(name)!r} cannot be stacked, because no one type holds all its values: {found}. "
            "Convert it in a transform"
        )
    return torch.stack([tensor.to(dtype) for tensor in tensors]).contiguous()


def _numbers(values: list[Any]) -> Any:
    """A tensor, or else the list if no type of tensor holds each of the numbers exactly."""
    array = np.array(values)
    if not is_array(array):
        return values
    if array.dtype.kind in "fc":
        integers = [row for row, value in enumerate(values) if isinstance(value, int | np.integer)]
        if len(integers) == len(values) or any(
            int(array[row].real) != int(values[row]) for row in integers
        ):
            return values
    return _tensor(array)


def is_array(value: Any) -> bool:
    """Whether a value is a tensor, or an array of a type that tensors have."""
    return isinstance(value, torch.Tensor) or (
        isinstance(value, np.ndarray)
        and value.dtype.kind in "biufc"
        and value.dtype.char not in "gG"
    )


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    dtype = f"={value.dtype.kind}{value.itemsize}"  # torch needs a writable copy, native-endian and of a plain type
    return torch.from_numpy(np.array(value, dtype).view(dtype))


def _common_dtype(tensors: list[torch.Tensor]) -> torch.dtype | None:
    """The type that torch promotes them to, or else a wider one, if that changes no value."""
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in tensors))
    if len(dtypes) == 1:
        return dtypes[0]
    try:
        candidates = [functools.reduce(torch.promote_types, dtypes)]
    except RuntimeError:  # torch promotes no unsigned type of over 8 bits
        candidates = []
    if any(dtype.is_complex for dtype in dtypes):
        candidates.append(torch.complex128)
    else:
        candidates.append(
            torch.float64 if any(dtype.is_floating_point for dtype in dtypes) else torch.int64
        )
    # Promotion widens floats without loss, so only integers can change. Python compares those with floats exactly.
    integers = [
        tensor for tensor in tensors if not (tensor.is_floating_point() or tensor.is_complex())
    ]
    return next(
        (
            dtype
            for dtype in candidates
            if all(tensor.to(dtype).tolist() == tensor.tolist() for tensor in integers)
        ),
        None,
    )


def _examples(columns: Mapping[str, list[Any]], traits: list[str]) -> str:
    """Each trait that a field's values have, with a sample that has it."""
    if "__subset__" not in columns or "__key__" not in columns:
        return first_few(dict.fromkeys(traits))
    keys = dict(zip(zip(traits, columns["__subset__"]), columns["__key__"]))
    return first_few(
        f"{trait} in subset {subset!r} (sample {key!r})" for (trait, subset), key in keys.items()
    )


def _cure(values: list[Any], mixes_subsets: bool) -> str:
    ranks = {value.ndim for value in values}
    if len(ranks) > 1:
        return "Give them the same axes in a transform, or pass collate"
    differing = {
        axis for axis in range(ranks.pop()) if len({value.shape[axis] for value in values}) > 1
    }
    first, is_tensor = values[0], isinstance(values[0], torch.Tensor)
    is_mask = is_tensor and first.ndim == 2 and first.dtype == torch.int64
    if is_mask or (
        is_tensor and first.ndim in (3, 4) and differing & {first.ndim - 2, first.ndim - 1}
    ):
        is_turned = len({tuple(sorted(value.shape)) for value in values}) == 1
        cause = "An EXIF orientation may have swapped the sides of a picture. " if is_turned else ""
        return f"{cause}Set resize, {'or batching: per_subset, ' if mixes_subsets else ''}or pass collate"
    if is_tensor and first.ndim == 3 and max(map(len, values)) <= 4:
        return "If these are channels, give them one number in a transform. If they are lengths, set pad: true"
    if differing == {0}:
        return "Set pad: true, or pass collate"
    if first.ndim == 2 and max(value.shape[1] for value in values) <= 8:
        return "If these are channels of audio, decode it as mono. Otherwise give them one width in a transform"
    if first.ndim == 2 and differing == {1}:
        return "If the last axis is time, make it the first and set pad: true"
    return "If it is a picture, give it the kind depth or mask and set resize. Otherwise use a transform, or pass collate"
