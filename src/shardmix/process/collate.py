"""The last step: joins samples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardmix.errors import DataError
from shardmix.process.decoding import Sample
from shardmix.util.text import first_few, printable

_NUMBERS = (bool, int, float, np.bool_, np.number)


def collate(samples: Sequence[Sample]) -> dict[str, Any]:
    """The batch of some samples. A field is None in those that lack it."""
    names = dict.fromkeys(name for sample in samples for name in sample)
    return collate_columns({name: [sample.get(name) for sample in samples] for name in names})


def collate_columns(columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Arrays and numbers become tensors. Everything else, and any field with gaps, stays a list."""
    return {name: values[0] if name == "__scale__" else _stacked(name, columns) for name, values in columns.items()}


def _stacked(name: str, columns: Mapping[str, list[Any]]) -> Any:
    values = columns[name]
    if isinstance(values[0], bytes | str):  # the most common, and so the first
        return values
    if all(isinstance(value, _NUMBERS) for value in values):
        array = np.array(values)
        return values if array.dtype == object else torch.from_numpy(array)
    if not all(map(_is_array, values)):
        return values
    if len({tuple(value.shape) for value in values}) > 1:
        keys = dict(zip(zip((tuple(value.shape) for value in values), columns["__subset__"]), columns["__key__"]))
        found = first_few(f"{list(shape)} in subset {own!r} (sample {key!r})" for (shape, own), key in keys.items())
        raise DataError(
            f"the field {printable(name)!r} cannot be stacked, because its shapes differ: {found}. Set resize, or "
            "batching: per_subset, or pass collate"
        )
    # The copy makes an array writable and native-endian, as torch needs it.
    return torch.stack(
        [torch.from_numpy(np.array(v, v.dtype.newbyteorder("="))) if isinstance(v, np.ndarray) else v for v in values]
    ).contiguous()


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")
