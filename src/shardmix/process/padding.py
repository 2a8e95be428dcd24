"""The setting `pad`: brings the arrays of a batch's samples to one length."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardmix.config.lengths import LABELS
from shardmix.errors import ConfigError
from shardmix.process.collate import Sample, columns_of, is_array
from shardmix.util.text import printable

# These go by their names, so that a field has the same type in every batch.
_PER_TOKEN = re.compile(r"(^|[._])(ids|labels|masks?)(\.json)?$")
_LABELS = re.compile(
    r"(^|[._])labels(\.json|\.npy)?$"
)  # such as chosen_labels, or those of a tar or a join


def pad(
    samples: list[Sample],
    fills: Mapping[str, float],
    stills: Mapping[str, int],
    length_field: str | None = None,
) -> None:
    """Bring each field's arrays to one first length, and add its true lengths as NAME_lengths.

    `fills` has the value that a field is padded with, which is otherwise zero. `stills` are pictures, whose first axis
    is no length, unless a transform has given them other axes. Lists of numbers count as arrays if they are ids, labels
    or masks, have a fill, or are in the `length_field`, by which the samples were put into one batch.
    """
    for name, values in columns_of(samples).items():
        if name.startswith("__"):
            continue
        if name == length_field or name in fills or _PER_TOKEN.search(name):
            values = _lists_to_arrays(values)
        present = [value for value in values if value is not None]
        if not present or not all(is_array(value) and value.ndim for value in present):
            continue
        if stills.get(name) == present[0].ndim:
            continue
        fill = fills.get(name, fills.get(LABELS, 0) if _LABELS.search(name) else 0)
        longest = max(map(len, present))
        for sample, value in zip(samples, values):
            if f"{name}_lengths" in sample:
                raise ConfigError(
                    f"pad adds the field {printable(name)}_lengths, which the samples have. Rename theirs"
                )
            sample[f"{name}_lengths"] = 0 if value is None else len(value)
            if value is not None:
                sample[name] = _padded(_able_to_hold(value, fill), longest, fill)


def _able_to_hold(array: Any, fill: float) -> Any:
    """Widen an array whose type cannot hold the fill. As uint16, a label of -100 would be the token 65436."""
    if fill in (0, 1):
        return array
    is_tensor = isinstance(array, torch.Tensor)
    holds_fractions = (
        (array.is_floating_point() or array.is_complex()) if is_tensor else array.dtype.kind in "fc"
    )
    if holds_fractions:
        return array
    if not float(fill).is_integer():
        return array.double() if is_tensor else array.astype(np.float64)
    if array.dtype != (torch.bool if is_tensor else np.bool_):
        limits = torch.iinfo(array.dtype) if is_tensor else np.iinfo(array.dtype)
        if limits.min <= fill <= limits.max:
            return array
    return array.long() if is_tensor else array.astype(np.int64)


def _padded(array: Any, length: int, fill: float) -> Any:
    if len(array) == length:
        return array
    shape = (length, *array.shape[1:])
    padded = (
        array.new_full(shape, fill)
        if isinstance(array, torch.Tensor)
        else np.full(shape, fill, array.dtype)
    )
    padded[: len(array)] = array
    return padded


def _lists_to_arrays(values: list[Any]) -> list[Any]:
    """Turn a field's lists into arrays of one type, if they hold only numbers."""
    lists = [value for value in values if isinstance(value, list)]
    kinds = set().union(*(map(type, entries) for entries in lists))
    if not lists or not kinds <= {bool, int, float}:
        return values
    dtype = np.float64 if float in kinds else np.bool_ if kinds == {bool} else np.int64
    try:
        return [np.array(value, dtype) if isinstance(value, list) else value for value in values]
    except OverflowError:  # such as ids that are hashes of 64 bits
        return values
