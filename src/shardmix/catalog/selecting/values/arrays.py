"""Per-sample values in a form that scales: what is worked out for a value is worked out once for all that share it."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.config.values import label, number
from shardmix.util.arrays import Floats, Ints, objects

_EXACT = 2**53  # floats hold all integers below this


@dataclass(frozen=True)
class Values:
    """One value for each of some samples. A sample that lacks it has None, or NaN among numbers."""

    distinct: Floats | list[Any]
    codes: Ints | None = (
        None  # each sample's place in `distinct`. None if each has a place of its own
    )

    @classmethod
    def of(cls, values: list[Any]) -> "Values":
        kinds = set(map(type, values))
        if kinds <= {int, float, type(None)} and all(
            abs(value) < _EXACT for value in values if type(value) is int
        ):
            return cls(np.array(values, float))
        places: dict[tuple[type, Any], int] = {}  # by type too, since True == 1
        codes = [places.setdefault((type(value), value), len(places)) for value in values]
        return cls([value for _, value in places], np.array(codes))

    def __len__(self) -> int:
        return len(self.distinct if self.codes is None else self.codes)

    def with_default(self, default: Any) -> "Values":
        """Give a value to the samples that lack one."""
        if default is None:
            return self
        if (
            isinstance(self.distinct, np.ndarray) and np.isnan(self.distinct).all()
        ):  # as nearly always
            return Values([default], np.zeros(len(self), np.int64))
        return Values.of(
            [default if value is None else value for value in self.mapped(objects).tolist()]
        )

    def numbers(self) -> Floats:
        """Each sample's value as a number, or NaN if it is none."""
        if isinstance(self.distinct, np.ndarray):
            return self.distinct
        return self.mapped(lambda values: np.array(list(map(_as_number, values)), float))

    def mapped(self, compute: Callable[[list[Any]], NDArray[Any]]) -> NDArray[Any]:
        """For each sample, what `compute` makes of its value. That gets a list, and gives an entry for each."""
        distinct, codes = self.distinct, self.codes
        if isinstance(distinct, np.ndarray):
            numbers, codes = np.unique(distinct, return_inverse=True)
            if numbers.dtype == np.float32:  # as they were written, and not as 0.699999988
                numbers = numbers.astype(str).astype(float)
            distinct = [None if value != value else value for value in numbers.tolist()]
        return compute(distinct) if codes is None else compute(distinct)[codes]


def spellings(distinct: list[Any]) -> list[list[str]]:
    """Return the labels by which a condition may name some values: one list, or two if there are decimals.

    The decimal 1.50 is named by its stored text, and by the number 1.5.
    """
    kinds = set(map(type, distinct))
    stored = distinct if kinds == {str} else list(map(label, distinct))
    if Decimal not in kinds:
        return [stored]
    return [
        stored,
        [_shortest(value) if type(value) is Decimal else label(value) for value in distinct],
    ]


def _shortest(value: Decimal) -> str:
    """Spell a decimal as the number that equals it. One with more digits than a float holds keeps them."""
    if value == int(value):
        return str(int(value))
    return (
        label(float(value))
        if Decimal(repr(float(value))) == value
        else format(value, "f").rstrip("0")
    )


def _as_number(value: Any) -> float:
    try:
        return float(value if type(value) is Decimal else number(value))
    except (ValueError, OverflowError):
        return np.nan
