"""Finds the label of each sample of a map-style dataset, and numbers the distinct labels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils import data

from shardmix.config.values import label
from shardmix.errors import ConfigError
from shardmix.samplers.base import size_of
from shardmix.util.arrays import Ints

_ARGUMENT = "subset_name_by_sample_idx"


class EncodedLabels(NamedTuple):
    """Labels as integer codes, as from `pandas.factorize`."""

    distinct: list[Any]  # in the order of their first appearance
    codes: Ints  # for each sample, the position of its label in `distinct`
    indices: Ints  # for each sample, its index in the dataset


def encode_labels(labels: Any) -> EncodedLabels:
    """Encode a list, array or tensor of labels, or a mapping from dataset indices to labels.

    Labels that are the same as text, such as ``2024`` and ``"2024"``, get the same code.
    """
    if isinstance(labels, str) or not size_of(labels, _ARGUMENT) or not hasattr(labels, "__iter__"):
        raise ConfigError(f"{_ARGUMENT} must name a subset for each sample")
    try:
        return _encode(labels)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(
            f"{_ARGUMENT} must hold one text or number for each integer index"
        ) from None


def _encode(labels: Any) -> EncodedLabels:
    if isinstance(labels, Mapping):
        indices = np.fromiter(labels.keys(), np.int64)
        values = labels.values()
    else:
        indices = np.arange(len(labels))
        values = labels.tolist() if hasattr(labels, "tolist") else labels

    # First number the values by hash, which is fast. Equal labels may still get different numbers,
    # as tensors do, so then merge those with the same text.
    numbers: dict[Any, int] = {}
    number_of_sample = np.array([numbers.setdefault(value, len(numbers)) for value in values])
    distinct = {label(value): _to_python(value) for value in numbers}
    code_of_text = {text: code for code, text in enumerate(distinct)}
    code_of_number = np.array([code_of_text[label(value)] for value in numbers])
    return EncodedLabels(list(distinct.values()), code_of_number[number_of_sample], indices)


def _to_python(scalar: Any) -> Any:
    return scalar.item() if hasattr(scalar, "item") else scalar


def targets_of(dataset: Any) -> Any:
    """Return ``dataset.targets``, also through torch's `Subset` and `ConcatDataset`."""
    if isinstance(dataset, data.Subset):
        all_targets = targets_of(dataset.dataset)
        return [all_targets[index] for index in dataset.indices]
    if isinstance(dataset, data.ConcatDataset):
        return [target for part in dataset.datasets for target in targets_of(part)]
    if size_of(getattr(dataset, "targets", ()), "dataset.targets") != len(dataset):
        raise ConfigError("class balance needs dataset.targets, with one label for each sample")
    return dataset.targets
