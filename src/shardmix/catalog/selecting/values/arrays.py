"""Holds one value for many samples, so that work is done once for all that share a value."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.config.values import number
from shardmix.errors import DataError, ShardmixError
from shardmix.util.arrays import Floats, Ints, objects

LONGEST_TEXT = 1000  # characters. A longer text is content, and not a label
_EXACT_INTEGERS = 2**53  # floats hold all integers below this


@dataclass(frozen=True)
class Unusable:
    """Stands for a field that gives no value, where it must not pass for an absent field."""

    error: str | None = None  # what is wrong with the field, if it is corrupt


@dataclass(frozen=True)
class Values:
    """One value for each of some samples, as numbers, as objects, or dictionary-encoded.

    A sample that lacks the value has None, or NaN among numbers.
    """

    entries: Floats | list[Any]
    codes: Ints | None = None  # each sample's position in `entries`, or None if that is its own

    @classmethod
    def encode(cls, values: list[Any]) -> "Values":
        """Store hashable values as numbers if that loses nothing, and else dictionary-encoded."""
        if set(map(type, values)) <= {int, float, type(None)}:
            with contextlib.suppress(OverflowError):  # from an integer that no float is near
                numbers = np.array(values, float)
                large = np.flatnonzero(np.abs(numbers) >= _EXACT_INTEGERS).tolist()
                if not any(type(values[position]) is int for position in large):
                    return cls(numbers)
        positions: dict[tuple[type, Any], int] = {}  # by type too, since True == 1
        codes = [positions.setdefault((type(value), value), len(positions)) for value in values]
        return cls([value for _, value in positions], np.array(codes))

    @classmethod
    def missing(cls, count: int) -> "Values":
        """Return the values of samples that all lack one."""
        return cls(np.full(count, np.nan))

    def __len__(self) -> int:
        return len(self.entries if self.codes is None else self.codes)

    def all_missing(self) -> bool:
        if isinstance(self.entries, np.ndarray):
            return bool(np.isnan(self.entries).all())
        return all(entry is None for entry in self.entries)

    def has_errors(self) -> bool:
        """Tell whether any sample has an error in place of its value."""
        if isinstance(self.entries, np.ndarray):
            return False
        return any(issubclass(kind, ShardmixError) for kind in set(map(type, self.entries)))

    def with_default(self, default: Any) -> "Values":
        """Give a value to the samples that lack one."""
        if default is None:
            return self
        if self.all_missing():  # as nearly always
            return Values([default], np.zeros(len(self), np.int64))
        return Values.encode([default if value is None else value for value in self.to_list()])

    def to_list(self) -> list[Any]:
        if isinstance(self.entries, list) and self.codes is None:
            return self.entries
        return self.map_distinct(objects).tolist()

    def numbers(self) -> Floats:
        """Return each sample's value as a number, or NaN if it is not one."""
        if isinstance(self.entries, np.ndarray):
            return self.entries
        return self.map_distinct(lambda entries: np.array(list(map(_as_number, entries)), float))

    def map_distinct(self, function: Callable[[list[Any]], NDArray[Any]]) -> NDArray[Any]:
        """Apply a function to the list of distinct values, and return each sample's result."""
        if not isinstance(self.entries, np.ndarray):
            results = function(self.entries)
            return results if self.codes is None else results[self.codes]
        numbers, codes = np.unique(self.entries, return_inverse=True)
        if numbers.dtype == np.float32:  # so that 0.7 stays 0.7, and is not 0.699999988
            numbers = numbers.astype(str).astype(float)
        return function([None if value != value else value for value in numbers.tolist()])[codes]


def scalar_or_none(value: Any) -> Any:
    """Return a value as selections see it: a number, a boolean or a short text, or else None."""
    if value is None or isinstance(value, dict | list | tuple | bytes | np.ndarray | DataError):
        return None
    if value != value:  # NaN
        return None
    if not isinstance(value, int | float | str | Decimal):  # such as a date
        value = str(value)
    return None if isinstance(value, str) and len(value) > LONGEST_TEXT else value


def _as_number(value: Any) -> float:
    try:
        return float(value if type(value) is Decimal else number(value))
    except (ValueError, OverflowError):
        return np.nan
