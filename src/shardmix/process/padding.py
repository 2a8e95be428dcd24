"""The setting `pad`: pads the arrays in a batch's samples to one length or one size."""

import re
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch

from shardmix.config.lengths import LABELS
from shardmix.config.views import view_of
from shardmix.errors import ConfigError, DataError
from shardmix.process.collate import Sample, columns_of, is_array
from shardmix.util.text import printable

# Fields are recognised by name and not by value, so that each has the same type in every batch.
# A prefix or an extension is allowed, as in chosen_labels or in the fields of a tar or a join.
_PER_TOKEN_NAME = re.compile(r"(^|[._])(ids|labels|masks?)(\.json)?$")
_LABELS_NAME = re.compile(r"(^|[._])labels(\.json|\.npy)?$")
_VIDEO_AXES = 4
_MAX_CHANNELS = 4


def pad(
    samples: list[Sample],
    fills: Mapping[str, float],
    picture_axes: Mapping[str, int],
    length_field: str | None = None,
    label_kinds: Mapping[str, str] | None = None,
    views: Set[str] = frozenset(),
) -> None:
    """Pad the first axis of each field's arrays in place, and add the lengths as NAME_lengths.

    Lists of numbers count as arrays if they are ids, labels or masks, if they have a fill, or if
    they are in the `length_field`.

    Args:
        samples: The samples of one batch.
        fills: The value to pad each field with. The default is zero.
        picture_axes: The fields of pictures, each with its number of axes. Only a video's first
            axis is a length, so the others are left alone unless a transform has changed that
            number.
        length_field: The field by whose length these samples were batched together.
        label_kinds: The kind of each field of labels. A camera's matrix has no length.
        views: The names of the mix's views. Their fields have the crops first, so the next axis
            is padded.
    """
    for name, values in columns_of(samples).items():
        label_kind = (label_kinds or {}).get(name)
        if name.startswith("__") or label_kind == "intrinsics":
            continue
        axis = 1 if view_of(name) in views else 0
        if label_kind == "points":
            values = _with_shapes_for_no_points(values, axis)
        if name == length_field or name in fills or _PER_TOKEN_NAME.search(name):
            values = _lists_to_arrays(values)
        present = [value for value in values if value is not None]
        if not present or not all(is_array(value) and value.ndim > axis for value in present):
            continue
        if picture_axes.get(name) == present[0].ndim < _VIDEO_AXES + axis:
            continue
        fill = _fill_of(name, fills)
        longest = max(value.shape[axis] for value in present)
        for sample, value in zip(samples, values):
            _add_field(sample, f"{name}_lengths", 0 if value is None else value.shape[axis])
            if value is not None:
                shape = (*value.shape[:axis], longest, *value.shape[axis + 1 :])
                sample[name] = _pad_to(_widen_for_fill(value, fill), shape, fill)


def pad_pictures(
    samples: list[Sample], fills: Mapping[str, float], picture_axes: Mapping[str, int]
) -> None:
    """Pad pictures below and on the right in place, and add their sizes as NAME_sizes.

    `pad` explains the arguments.
    """
    for name in picture_axes:
        values = [sample.get(name) for sample in samples]
        present = [value for value in values if value is not None]
        if not present or not all(is_array(value) and value.ndim >= 2 for value in present):
            continue  # a transform has made something else of them
        _refuse_channels_last(name, present[0].shape)
        fill = _fill_of(name, fills)
        height = max(value.shape[-2] for value in present)
        width = max(value.shape[-1] for value in present)
        for sample, value in zip(samples, values):
            size = (0, 0) if value is None else value.shape[-2:]
            _add_field(sample, f"{name}_sizes", np.array(size, np.int64))
            if value is not None:
                shape = (*value.shape[:-2], height, width)
                sample[name] = _pad_to(_widen_for_fill(value, fill), shape, fill)


def refuse_unpadded_pictures(samples: list[Sample], picture_axes: Mapping[str, int]) -> None:
    """Raise if pictures that have kept their shapes cannot be stacked without `pad`."""
    for name in picture_axes:
        values: list[Any] = [sample.get(name) for sample in samples]
        if all(map(is_array, values)) and len({value.shape[-2:] for value in values}) > 1:
            raise DataError(
                f"the pictures in {printable(name)!r} differ in size, since resize: {{short}} "
                "keeps their shapes. To stack them, set pad: true, or pass collate"
            )


def _refuse_channels_last(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) >= 3 and shape[-1] <= _MAX_CHANNELS < shape[-3] and shape[-2] > _MAX_CHANNELS:
        raise ConfigError(
            f"pad takes the last two axes of {printable(name)!r} for its height and width, and it "
            f"has the shape {list(shape)}. Have the transform leave its channels first"
        )


def _fill_of(name: str, fills: Mapping[str, float]) -> float:
    default = fills.get(LABELS, 0) if _LABELS_NAME.search(name) else 0
    return fills.get(name, default)


def _add_field(sample: Sample, name: str, value: Any) -> None:
    if name in sample:
        raise ConfigError(
            f"pad adds the field {printable(name)}, which the samples already have. Rename theirs"
        )
    sample[name] = value


def _widen_for_fill(array: Any, fill: float) -> Any:
    """Convert an array or a tensor to a wider type if its type cannot hold the fill.

    As uint16, a label of -100 would become the token 65436.
    """
    if fill in (0, 1):
        return array
    is_tensor = isinstance(array, torch.Tensor)
    if is_tensor:
        holds_fractions = array.is_floating_point() or array.is_complex()
        is_bool = array.dtype == torch.bool
    else:
        holds_fractions = array.dtype.kind in "fc"
        is_bool = array.dtype.kind == "b"
    if holds_fractions:
        return array
    if not float(fill).is_integer():
        return array.double() if is_tensor else array.astype(np.float64)
    if not is_bool:
        limits = torch.iinfo(array.dtype) if is_tensor else np.iinfo(array.dtype)
        if limits.min <= fill <= limits.max:
            return array
    return array.long() if is_tensor else array.astype(np.int64)


def _pad_to(array: Any, shape: tuple[int, ...], fill: float) -> Any:
    """Return an array or a tensor with `fill` appended along its axes, up to `shape`."""
    if array.shape == shape:
        return array
    is_tensor = isinstance(array, torch.Tensor)
    padded = array.new_full(shape, fill) if is_tensor else np.full(shape, fill, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _with_shapes_for_no_points(values: list[Any], axis: int) -> list[Any]:
    """Give an empty array of points the others' axes, which an empty list in JSON does not show."""
    lengths = [each.shape[axis] if is_array(each) and each.ndim > axis else None for each in values]
    filled = [value for value, length in zip(values, lengths) if length]
    if not filled:
        return values
    empty = filled[0][:, :0] if axis else filled[0][:0]
    return [empty if length == 0 else value for value, length in zip(values, lengths)]


def _lists_to_arrays(values: list[Any]) -> list[Any]:
    """Convert a field's lists to arrays of one type, if they hold only numbers."""
    lists = [value for value in values if isinstance(value, list)]
    entry_types: set[type] = set()
    for entries in lists:
        entry_types.update(map(type, entries))
    if not lists or not entry_types <= {bool, int, float}:
        return values
    if float in entry_types:
        dtype = "float64"
    elif entry_types == {bool}:
        dtype = "bool"
    else:
        dtype = "int64"
    try:
        return [np.array(value, dtype) if isinstance(value, list) else value for value in values]
    except OverflowError:  # for example, ids that are unsigned hashes of 64 bits
        return values
