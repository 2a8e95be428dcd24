"""Joins samples into a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardmix.errors import DataError
from shardmix.util.text import first_few, printable

Sample = dict[str, Any]
_NUMBERS = (bool, int, float, np.bool_, np.number)


def collate(samples: Sequence[Sample]) -> dict[str, Any]:
    """Arrays and numbers become tensors. Everything else, and any field with gaps, is a list."""
    batch: dict[str, Any] = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values = [sample.get(name) for sample in samples]
        batch[name] = values[0] if name == "__scale__" else _stacked(name, values, samples)
    return batch


def _stacked(name: str, values: list[Any], samples: Sequence[Sample]) -> Any:
    if all(isinstance(value, _NUMBERS) for value in values):
        array = np.array(values)
        return values if array.dtype == object else torch.from_numpy(array)
    if not all(map(_is_array, values)):
        return values
    shapes = {(tuple(value.shape), sample.get("__subset__")): sample for value, sample in zip(values, samples)}
    if len({shape for shape, _ in shapes}) > 1:
        found = first_few(f"{list(shape)} in subset {subset!r} (sample {sample.get('__key__')!r})"
                     for (shape, subset), sample in shapes.items())  # fmt: skip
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
