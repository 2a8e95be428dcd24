"""The last step: stacks samples into a batch, without changing any value."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from shardmix.config.decoding import RAGGED_KINDS
from shardmix.errors import DataError
from shardmix.util.text import first_few, printable

# A sample's values by their names in the batch, including __key__, __url__ and __subset__.
Sample: TypeAlias = dict[str, Any]
# Returns an uninitialized array of a shape and a dtype, as `np.empty` does.
Allocator: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]

_NUMBER_TYPES = (bool, int, float, np.bool_, np.number)
# An axis that is at most this long is probably the channels.
_MAX_PICTURE_CHANNELS = 4
_MAX_AUDIO_CHANNELS = 8


class PictureRows:
    """Preallocated arrays for a batch of `count` samples, one for each field of pictures.

    Each picture is decoded straight into its row, so collation has nothing left to copy.

    Attributes:
        picture_axes: The fields of pictures, each with its number of axes.
        label_kinds: The fields of boxes, points and intrinsics, each with the name of its kind.
    """

    def __init__(self, count: int, allocate: Allocator = np.empty) -> None:
        self._count = count
        self._allocate = allocate
        self._arrays: dict[str, NDArray[Any]] = {}
        self._row_views: dict[str, list[Any]] = {}  # what each sample was given, by field
        self.picture_axes: dict[str, int] = {}
        self.label_kinds: dict[str, str] = {}

    def put(self, name: str, row: int, pixels: NDArray[Any]) -> torch.Tensor:
        """Copy a picture into its row, and return a tensor that views the row.

        A picture with another shape or type than the field's first gets separate memory instead.
        """
        if name not in self._arrays:
            self._arrays[name] = self._allocate((self._count, *pixels.shape), pixels.dtype)
            self._row_views[name] = [None] * self._count
            self.picture_axes[name] = pixels.ndim
        target = self._arrays[name][row]
        if target.shape != pixels.shape or target.dtype != pixels.dtype:
            return torch.from_numpy(pixels.copy())
        target[...] = pixels
        tensor = torch.from_numpy(target)
        self._row_views[name][row] = tensor
        return tensor

    def note_fields_of(self, other: "PictureRows") -> None:
        """Learn the fields of a substitute, which may be the batch's only sample with pictures."""
        self.picture_axes |= other.picture_axes
        self.label_kinds |= other.label_kinds

    def adopt(self, name: str, array: NDArray[Any]) -> list[NDArray[Any]]:
        """Keep a finished array as a field of the batch, and return a view of each row."""
        self._arrays[name] = array
        self._row_views[name] = list(array)
        return self._row_views[name]

    def collate(self, samples: Sequence[Sample], is_padded: bool = False) -> dict[str, Any]:
        """Do what `collate` does, but reuse each array whose rows the samples still hold.

        Unless they are padded, boxes and points stay a list, also where their numbers are equal.
        So a field has the same type in every batch.
        """
        columns = columns_of(samples)
        batch: dict[str, Any] = {}
        for name, values in columns.items():
            if name in self._arrays and self._are_unchanged_rows(name, values):
                batch[name] = torch.from_numpy(self._arrays[name])
            elif self.label_kinds.get(name) in RAGGED_KINDS and not is_padded:
                batch[name] = values
            else:
                batch[name] = _collate_field(name, columns)
        return batch

    def _are_unchanged_rows(self, name: str, values: list[Any]) -> bool:
        """Tell whether a field's values are the very views that were handed out for its rows."""
        views = self._row_views[name]
        if len(values) != len(views) or not all(map(operator.is_, values, views)):
            return False
        if type(None) in map(type, views):  # a row was never written
            return False
        if isinstance(views[0], np.ndarray):
            return True
        # A transform may have changed a tensor's layout in place, with a method like `transpose_`.
        shape = self._arrays[name].shape[1:]
        return all(value.shape == shape and value.is_contiguous() for value in values)


def collate(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Turn a list of samples into a batch. This is the default, which your `collate` can call.

    Arrays and numbers become tensors. Everything else stays a list, as does a field that some
    samples lack.
    """
    return collate_columns(columns_of(samples))


def collate_row(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Collate the samples of a packed row. Arrays of different shapes become a list of tensors."""
    columns = columns_of(samples)
    row: dict[str, Any] = {}
    for name, values in columns.items():
        is_ragged = all(map(is_array, values)) and len({value.shape for value in values}) > 1
        row[name] = list(map(_to_tensor, values)) if is_ragged else _collate_field(name, columns)
    return row


def columns_of(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return the values of each field, with None where a sample lacks it."""
    names = dict.fromkeys(itertools.chain.from_iterable(samples))
    return {name: [sample.get(name) for sample in samples] for name in names}


def collate_columns(columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Do what `collate` does, for values that are already listed by field."""
    return {name: _collate_field(name, columns) for name in columns}


def is_array(value: Any) -> bool:
    """Tell whether a value is a tensor, or a NumPy array of a type that tensors can have."""
    if isinstance(value, np.ndarray):
        # "g" and "G" are the long doubles, which torch lacks.
        return value.dtype.kind in "biufc" and value.dtype.char not in "gG"
    return isinstance(value, torch.Tensor)


def _collate_field(name: str, columns: Mapping[str, list[Any]]) -> Any:
    values = columns[name]
    if name == "__scale__":  # it is the same for the whole batch
        return values[0]
    if isinstance(values[0], bytes | str):  # the most common case, and so the first
        return values
    if all(isinstance(value, _NUMBER_TYPES) for value in values):
        return _collate_numbers(values)
    if all(map(is_array, values)):
        return _stack_arrays(name, columns)
    return values


def _collate_numbers(values: list[Any]) -> Any:
    """Return numbers as a tensor, or as the same list if no dtype holds all of them exactly."""
    array = np.array(values)
    if not is_array(array):
        return values
    if array.dtype.kind in "fc":
        integers = [row for row, value in enumerate(values) if isinstance(value, int | np.integer)]
        if len(integers) == len(values):  # NumPy makes floats of int64 beside uint64
            return values
        if any(int(array[row].real) != int(values[row]) for row in integers):
            return values
    return _to_tensor(array)


def _stack_arrays(name: str, columns: Mapping[str, list[Any]]) -> torch.Tensor:
    """Stack a field's arrays. The other `columns` serve to name samples in an error."""
    values = columns[name]
    if len({tuple(value.shape) for value in values}) > 1:
        examples = _name_examples(columns, [str(list(value.shape)) for value in values])
        mixes_subsets = len(set(columns.get("__subset__", ()))) > 1
        raise DataError(
            f"the field {printable(name)!r} cannot be stacked, because its shapes differ: "
            f"{examples}. {_advice_on_shapes(values, mixes_subsets)}"
        )
    tensors = list(map(_to_tensor, values))
    dtype = _lossless_common_dtype(tensors)
    if dtype is None:
        dtype_names = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        raise DataError(
            f"the field {printable(name)!r} cannot be stacked, because no one type holds all its "
            f"values: {_name_examples(columns, dtype_names)}. Convert it in a transform"
        )
    return torch.stack([tensor.to(dtype) for tensor in tensors]).contiguous()


def _to_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    # torch needs a writable copy, in native byte order and with the plain name of its type.
    dtype = f"={value.dtype.kind}{value.itemsize}"
    return torch.from_numpy(np.array(value, dtype).view(dtype))


def _lossless_common_dtype(tensors: list[torch.Tensor]) -> torch.dtype | None:
    """Return a dtype that changes no value: torch's promotion, or else a wider one, or None."""
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in tensors))
    if len(dtypes) == 1:
        return dtypes[0]
    try:
        candidates = [functools.reduce(torch.promote_types, dtypes)]
    except RuntimeError:  # torch promotes no unsigned type of over 8 bits
        candidates = []
    if any(dtype.is_complex for dtype in dtypes):
        candidates.append(torch.complex128)
    elif any(dtype.is_floating_point for dtype in dtypes):
        candidates.append(torch.float64)
    else:
        candidates.append(torch.int64)
    # Floats are widened without loss, so only integers can change. Python compares them exactly.
    integers = [each for each in tensors if not (each.is_floating_point() or each.is_complex())]
    for dtype in candidates:
        if all(tensor.to(dtype).tolist() == tensor.tolist() for tensor in integers):
            return dtype
    return None


def _name_examples(columns: Mapping[str, list[Any]], descriptions: list[str]) -> str:
    """List the distinct shapes or types in `descriptions`, each with a sample that has it."""
    if "__subset__" not in columns or "__key__" not in columns:
        return first_few(dict.fromkeys(descriptions))
    example_keys = {}
    for description, subset, key in zip(descriptions, columns["__subset__"], columns["__key__"]):
        example_keys[description, subset] = key
    return first_few(
        f"{description} in subset {subset!r} (sample {key!r})"
        for (description, subset), key in example_keys.items()
    )


def _advice_on_shapes(values: list[Any], mixes_subsets: bool) -> str:
    """Guess what arrays of different shapes are, and say which setting makes them stackable."""
    first = values[0]
    ndim = first.ndim
    if any(value.ndim != ndim for value in values):
        return "Give them the same axes in a transform, or pass collate"
    differing = {axis for axis in range(ndim) if len({value.shape[axis] for value in values}) > 1}

    is_tensor = isinstance(first, torch.Tensor)  # as all decoded pictures are
    is_mask = is_tensor and ndim == 2 and first.dtype == torch.int64
    is_image_or_video = is_tensor and ndim in (3, 4)
    if is_mask or (is_image_or_video and differing & {ndim - 2, ndim - 1}):
        advice = "Set resize, or pass collate"
        if mixes_subsets:
            advice = "Set resize, or batching: per_subset, or pass collate"
        only_swapped = len({tuple(sorted(value.shape)) for value in values}) == 1
        if only_swapped:
            return f"An EXIF orientation may have swapped the sides of a picture. {advice}"
        return advice
    if is_tensor and ndim == 3 and max(map(len, values)) <= _MAX_PICTURE_CHANNELS:
        return (
            "If these are channels, give them one number in a transform. "
            "If they are lengths, set pad: true"
        )
    if differing == {0}:
        return "Set pad: true, or pass collate"
    if ndim == 2 and max(value.shape[1] for value in values) <= _MAX_AUDIO_CHANNELS:
        return (
            "If these are channels of audio, decode it as mono. "
            "Otherwise give them one width in a transform"
        )
    if ndim == 2 and differing == {1}:
        return "If the last axis is time, make it the first and set pad: true"
    return (
        "If it is a picture, give it the kind depth or mask and set resize. "
        "Otherwise use a transform, or pass collate"
    )
