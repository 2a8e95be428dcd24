"""Small numpy helpers, mostly for runs: stretches of an array that are laid end to end."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Bools: TypeAlias = NDArray[np.bool_]
Objects: TypeAlias = NDArray[np.object_]
Hashes: TypeAlias = NDArray[np.uint64]
IntsLike: TypeAlias = Any  # an int, or an integer array that broadcasts against the other arguments


def starts_of(lengths: IntsLike) -> Ints:
    """Return where each run starts, followed by the total length (an exclusive prefix sum).

    The lengths ``[2, 0, 3]`` give ``[0, 2, 2, 5]``.
    """
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def find_runs(starts: Ints, positions: IntsLike) -> tuple[Ints, Ints]:
    """Return the run that holds each position, and the position within that run, by binary search.

    `starts` comes from `starts_of`. Given ``[0, 2, 2, 5]``, position 3 is in run 2, at 1.
    """
    run: IntsLike = starts.searchsorted(positions, "right") - 1
    return run, positions - starts[run]


def places_by_value(values: Ints) -> Iterator[tuple[int, Ints]]:
    """Group by value: yield each distinct value, in ascending order, with its positions.

    ``[7, 3, 7]`` gives ``(3, [1])`` and ``(7, [0, 2])``. No value may be negative.
    """
    order = stable_order(values)
    starts, lengths = runs(values[order])
    distinct = values[order[starts]]
    stops = starts + lengths
    for value, start, stop in zip(distinct.tolist(), starts.tolist(), stops.tolist()):
        yield value, order[start:stop]


def ranges(first: IntsLike, lengths: Ints) -> Ints:
    """Concatenate ``arange(first[i], first[i] + lengths[i])`` for every i."""
    starts = starts_of(lengths)
    return np.arange(starts[-1]) + np.repeat(first - starts[:-1], lengths)


class Overlaps(NamedTuple):
    """The parts into which the edges of runs cut some ranges. No part is empty.

    Attributes:
        starts: Each range's first part, followed by the total.
        runs: The run of each part.
        offsets: Where it starts in that run.
        lengths: Its length.
    """

    starts: Ints
    runs: Ints
    offsets: Ints
    lengths: Ints


def overlaps(run_starts: Ints, starts: Ints, stops: Ints) -> Overlaps:
    """Cut some ranges, none of which is empty, at the edges of runs that lie end to end.

    Given the runs ``[0, 2, 2, 5]``, the range from 1 to 4 has one number in run 0, at 1, and two
    in run 2, at 0.
    """
    first_runs = run_starts.searchsorted(starts, "right") - 1
    counts = run_starts.searchsorted(stops, "left") - first_runs
    run = ranges(first_runs, counts)
    part_starts = np.maximum(run_starts[run], starts.repeat(counts))
    lengths = np.minimum(run_starts[run + 1], stops.repeat(counts)) - part_starts
    is_filled = lengths > 0
    return Overlaps(
        starts=starts_of(is_filled)[starts_of(counts)],
        runs=run[is_filled],
        offsets=(part_starts - run_starts[run])[is_filled],
        lengths=lengths[is_filled],
    )


def counted_to(stop: int, at_once: int = 2**17) -> Iterator[Ints]:
    """Yield the numbers from 0 up to `stop`, so many at a time."""
    for start in range(0, stop, at_once):
        yield np.arange(start, min(start + at_once, stop))


def runs(*columns: NDArray[Any]) -> tuple[Ints, Ints]:
    """Run-length encode: return the start and length of each run of rows equal in all columns.

    The one column ``[7, 7, 3]`` gives the starts ``[0, 2]`` and the lengths ``[2, 1]``.
    """
    size = len(columns[0])
    is_boundary = np.zeros(size + 1, bool)
    is_boundary[0] = is_boundary[size] = True
    for column in columns:
        is_boundary[1:size] |= column[1:] != column[:-1]
    boundaries = np.flatnonzero(is_boundary)
    return boundaries[:-1], np.diff(boundaries)


def sorted_distinct(values: Ints) -> Ints:
    """Return ``np.unique(values)``. This is many times faster where they are nearly sorted."""
    in_order = np.sort(values, kind="stable")
    return in_order[runs(in_order)[0]]


def quotient(a: IntsLike, b: IntsLike) -> Ints:
    """Return ``a // b``, for 0 <= a < 2**52.

    Float division is exact in that range, and several times faster than 64-bit integer division.
    """
    return np.asarray(a / b).astype(np.int64)


def split(a: IntsLike, b: IntsLike) -> tuple[Ints, Ints]:
    """Return ``divmod(a, b)``, with the speed and the limits of `quotient`."""
    whole = quotient(a, b)
    return whole, a - whole * b


def ceil_div(a: IntsLike, b: IntsLike) -> Any:
    """Return ``a / b`` rounded up, in integer arithmetic."""
    return -(-a // b)


def round_up(a: IntsLike, multiple: IntsLike) -> Any:
    """Return the least multiple of `multiple` that is not below `a`."""
    return a + -a % multiple


def stable_order(values: NDArray[Any]) -> Ints:
    """Return the stable argsort of integers that are not negative.

    They are cast to the narrowest type that holds them, since numpy has a much faster radix sort
    for narrow types.
    """
    narrowest = np.min_scalar_type(values.max(initial=0))
    return np.argsort(values.astype(narrowest, copy=False), kind="stable")


def objects(values: Sequence[Any]) -> Objects:
    """Return a 1-D object array of the values, even if they are lists or arrays themselves."""
    return np.fromiter(values, object, len(values))
