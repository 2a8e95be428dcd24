"""The setting `pad`: pads the arrays in a batch's samples to one length."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardmix.config.lengths import LABELS
from shardmix.errors import ConfigError
from shardmix.process.collate import Sample, columns_of, is_array
from shardmix.util.text import printable

# Fields are recognised by name and not by value, so that each has the same type in every batch.
# A prefix or an extension is allowed, as in chosen_labels or in the fields of a tar or a join.
_PER_TOKEN_NAME = re.compile(r"(^|[._])(ids|labels|masks?)(\.json)?$")
_LABELS_NAME = re.compile(r"(^|[._])labels(\.json|\.npy)?$")


def pad(
    samples: list[Sample],
    fills: Mapping[str, float],
    stills: Mapping[str, int],
    length_field: str | None = None,
) -> None:
    """Pad the first axis of each field's arrays in place, and add the lengths as NAME_lengths.

    Lists of numbers count as arrays if they are ids, labels or masks, if they have a fill, or if
    they are in the `length_field`.

    Args:
        samples: The samples of one batch.
        fills: The value to pad each field with. The default is zero.
        stills: The fields that are still pictures, each with its number of axes. Their first axis
            is not a length, so they are left alone unless a transform has changed that number.
        length_field: The field by whose length these samples were batched together.
    """
    for name, values in columns_of(samples).items():
        if name.startswith("__"):
            continue
        if name == length_field or name in fills or _PER_TOKEN_NAME.search(name):
            values = _lists_to_arrays(values)
        present = [value for value in values if value is not None]
        if not present or not all(is_array(value) and value.ndim for value in present):
            continue
        if stills.get(name) == present[0].ndim:
            continue
        default_fill = fills.get(LABELS, 0) if _LABELS_NAME.search(name) else 0
        fill = fills.get(name, default_fill)
        longest = max(map(len, present))
        lengths_name = f"{name}_lengths"
        for sample, value in zip(samples, values):
            if lengths_name in sample:
                raise ConfigError(
                    f"pad adds the field {printable(name)}_lengths, which the samples already "
                    "have. Rename theirs"
                )
            sample[lengths_name] = 0 if value is None else len(value)
            if value is not None:
                sample[name] = _pad_to(_widen_for_fill(value, fill), longest, fill)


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


def _pad_to(array: Any, length: int, fill: float) -> Any:
    """Return an array or a tensor with `fill` appended along its first axis, up to `length`."""
    if len(array) == length:
        return array
    shape = (length, *array.shape[1:])
    is_tensor = isinstance(array, torch.Tensor)
    padded = array.new_full(shape, fill) if is_tensor else np.full(shape, fill, array.dtype)
    padded[: len(array)] = array
    return padded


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
