"""The setting `pad`: brings the arrays of a batch's samples to one length."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardmix.errors import ConfigError
from shardmix.process.collate import Sample, columns_of, is_array
from shardmix.util.text import printable


def pad(
    samples: list[Sample], fills: Mapping[str, float], stills: Mapping[str, int], length_field: str | None = None
) -> None:
    """Bring each field's arrays to one first length, and add its true lengths as NAME_lengths.

    `fills` has the value that a field is padded with, which is otherwise zero. `stills` are pictures, whose first axis
    is no length, unless a transform has given them other axes. Lists of numbers count as arrays in the `length_field`
    alone, by which the samples were put into one batch.
    """
    if length_field:
        _lists_to_arrays(samples, length_field)
    for name, values in columns_of(samples).items():
        present = [value for value in values if value is not None]
        if name.startswith("__") or not present or not all(is_array(value) and value.ndim for value in present):
            continue
        lengths = [0 if value is None else len(value) for value in values]
        if stills.get(name) == present[0].ndim:
            continue
        longest = max(lengths)
        for sample, value, length in zip(samples, values, lengths):
            if f"{name}_lengths" in sample:
                raise ConfigError(
                    f"pad adds the field {printable(name)}_lengths, which the samples have. Rename theirs"
                )
            sample[f"{name}_lengths"] = length
            if value is not None and length < longest:
                sample[name] = _padded(value, longest, fills.get(name, 0))


def _padded(array: Any, length: int, fill: float) -> Any:
    shape = (length, *array.shape[1:])
    padded = array.new_full(shape, fill) if isinstance(array, torch.Tensor) else np.full(shape, fill, array.dtype)
    padded[: len(array)] = array
    return padded


def _lists_to_arrays(samples: list[Sample], name: str) -> None:
    lists = [sample.get(name) for sample in samples]
    if not all(isinstance(values, list) for values in lists):
        return
    kinds = set().union(*(map(type, values or ()) for values in lists))
    if kinds <= {int, float}:
        for sample in samples:
            sample[name] = np.array(sample[name], np.float64 if float in kinds else np.int64)
