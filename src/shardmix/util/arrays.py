"""Small array helpers for runs and ranges."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Bools: TypeAlias = NDArray[np.bool_]
Objects: TypeAlias = NDArray[np.object_]
Hashes: TypeAlias = NDArray[np.uint64]
IntsLike: TypeAlias = Any  # an int, or an integer array that broadcasts against the other arguments


def starts_of(lengths: IntsLike) -> Ints:
    """Where each of the runs starts when they are laid end to end, followed by the total."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def find_runs(starts: Ints, places: IntsLike) -> tuple[Ints, Ints]:
    """Given the `starts_of` some runs: the run that each place lies in, and how far into it."""
    found: IntsLike = starts.searchsorted(places, "right") - 1
    return found, places - starts[found]


def places_by_value(values: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct value, with the places where it stands."""
    order = stable_order(values)
    first, lengths = runs(values[order])
    for value, start, stop in zip(
        values[order[first]].tolist(), first.tolist(), (first + lengths).tolist()
    ):
        yield value, order[start:stop]


def ranges(first: IntsLike, lengths: Ints) -> Ints:
    """``arange(first[i], first[i] + lengths[i])`` for every i, joined."""
    starts = starts_of(lengths)
    return np.arange(starts[-1]) + np.repeat(first - starts[:-1], lengths)


def runs(*columns: NDArray[Any]) -> tuple[Ints, Ints]:
    """The start and length of each run of rows that agree in all columns."""
    size = len(columns[0])
    new = np.zeros(size + 1, bool)
    new[0] = new[size] = True
    for column in columns:
        new[1:size] |= column[1:] != column[:-1]
    edges = np.flatnonzero(new)
    return edges[:-1], np.diff(edges)


def quotient(a: IntsLike, b: IntsLike) -> Ints:
    """``a // b`` for 0 <= a < 2**52. Exact there, and several times faster than 64-bit integer division."""
    return np.asarray(a / b).astype(np.int64)


def split(a: IntsLike, b: IntsLike) -> tuple[Ints, Ints]:
    """``divmod``, by way of `quotient`."""
    whole = quotient(a, b)
    return whole, a - whole * b


def ceil_div(a: IntsLike, b: IntsLike) -> Any:
    return -(-a // b)


def stable_order(values: NDArray[Any]) -> Ints:
    """A stable argsort of values that are not negative. Narrow ones get numpy's much faster radix sort."""
    return np.argsort(
        values.astype(np.min_scalar_type(values.max(initial=0)), copy=False), kind="stable"
    )


def objects(values: Sequence[Any]) -> Objects:
    """One entry for each value, also where the values are lists or arrays themselves."""
    return np.fromiter(values, object, len(values))
