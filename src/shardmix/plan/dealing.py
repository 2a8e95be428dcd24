"""Fills draw tables: evenly spaced u values, put through the cumulative intervals and shuffled."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.arrays import Floats, Ints, ceil_div, ranges, starts_of
from shardmix.plan.chance import frozen_rng
from shardmix.plan.table import Table

SMALLEST_SHARE = 5e-6  # 100 picks in a table of 20 million
SMALL_TABLE, LARGE_TABLE = 2**16, 2**21
EVEN_SPAN = 64  # with one pick per batch, even draws are spread over this many batches


def next_prime(floor: int) -> int:
    return next(n for n in count(max(floor, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def table_size(units: int, smallest_share: float) -> int:
    """Picks enough to look independent over an epoch, and to hold the smallest share within 1% of itself."""
    return max(min(max(8 * units, SMALL_TABLE), LARGE_TABLE), math.ceil(100 / smallest_share))


def _picks(u: Floats, shares: Floats) -> NDArray[Any]:
    """Subset i for c[i-1] <= u < c[i]."""
    last = np.flatnonzero(shares)[-1]
    edges = np.cumsum(shares[:last]) / shares.sum()
    return np.searchsorted(edges, u, side="right").astype(np.min_scalar_type(len(shares)))


def _shuffled(counts: Ints, rng: np.random.RandomState) -> NDArray[Any]:
    picks = np.repeat(np.arange(len(counts)), counts)
    rng.shuffle(picks)  # fastest on 8-byte items
    return picks.astype(np.min_scalar_type(len(counts)))


def _random(shares: Floats, size: int, rng: np.random.RandomState) -> NDArray[Any]:
    """The picks of u = (j + phase) / size, counted per interval without making the u values."""
    cumulative = np.cumsum(shares)
    below = np.ceil(cumulative / cumulative[-1] * size - rng.random_sample()).astype(np.int64)
    return _shuffled(np.diff(below, prepend=0), rng)


def _even(shares: Floats, widths: Ints, rng: np.random.RandomState) -> NDArray[Any]:
    """Each row gets u = (j + phase) / width, and the rows' phases are evenly spaced too."""
    starts = starts_of(widths)
    picks = np.empty(starts[-1], np.min_scalar_type(len(shares)))
    for width in np.unique(widths).tolist():
        rows = np.flatnonzero(widths == width)
        phases = (rng.permutation(len(rows)) + rng.random_sample()) / len(rows)
        block = _picks((np.arange(width) + phases[:, None]) / width, shares)
        order = np.argsort(rng.randint(0, 2**16, block.shape, np.uint16), axis=1, kind="stable")
        picks[ranges(starts[rows], widths[rows])] = np.take_along_axis(block, order, axis=1).ravel()
    return picks


def scale_draws(steps: int, scales: int, rng: np.random.RandomState) -> Ints:
    """A scale for each step, with all scales equally often."""
    return (rng.permutation(steps) + rng.randint(scales)) % scales if scales > 1 else np.zeros(steps, np.int64)


def weighted_table(
    shares: Floats, widths: Sequence[int], *, size: int, even: bool, group: int, batches: int | None, key: int
) -> Table:
    """A table of about `size` picks, or just enough for `batches` if that is less.

    With several `widths` each step draws one uniformly, and `group` rows in a row make a step. The number of steps
    is prime, so that no lane or rank falls into step with the table.
    """
    rng = frozen_rng(key)
    span = EVEN_SPAN if even and max(widths) == 1 else 1
    group = group if len(widths) > 1 else 1
    per_step = sum(widths) * span * group / len(widths)
    steps = next_prime(max(math.ceil(size / per_step), min(101, 2**24 // int(per_step)), len(widths)))
    if batches is not None:
        steps = min(steps, ceil_div(batches, group * span))
    scales = np.repeat(scale_draws(steps, len(widths), rng), group * span)
    rows = np.asarray(widths)[scales]
    picks = _even(shares, rows[::span] * span, rng) if even else _random(shares, int(rows.sum()), rng)
    return Table(picks, rows, len(shares), scales)


def exact_tables(units: Ints, width: int, key: int) -> list[tuple[Table, int]]:
    """Tables, each with the batches it lasts, whose first sum(units) picks hold subset i exactly units[i] times.

    The last table goes on for ever, and its later picks are padding.
    """
    rng = frozen_rng(key)
    tables = []
    cycles = int(units.sum()) // LARGE_TABLE
    if cycles > 1:
        each = units // cycles
        picks = _shuffled(each, rng)[: int(each.sum()) // width * width]
        tables.append((Table(picks, np.full(len(picks) // width, width), len(units)), len(picks) // width * cycles))
        units = units - cycles * tables[0][0].totals
    rest = _shuffled(units, rng)
    if len(rest):
        rows = ceil_div(len(rest), width)
        tables.append((Table(np.resize(rest, rows * width), np.full(rows, width), len(units)), rows))
    return tables
