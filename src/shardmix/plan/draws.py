"""The endless sequence of subset picks, and the three questions that the rest of the plan asks of it."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardmix.plan.draw_table import DrawTable
from shardmix.util.arrays import Ints, IntsLike, ceil_div, ranges, runs, starts_of

NEVER = 2**50  # the batch of a draw that does not come


class Draws(Protocol):
    """The endless sequence of picks, batch by batch. Each method is a look-up, and none replays the sequence."""

    def take(self, batches: Ints) -> tuple[Ints, NDArray[Any], Ints]:
        """For batches in rising order: their widths, their picks joined, and the number of each one's scale."""

    def count(
        self,
        subset: IntsLike,
        batch: IntsLike,
        within: IntsLike = 0,
        lane: IntsLike = 0,
        lanes: int = 1,
    ) -> Ints:
        """Picks of `subset` before pick `within` of `batch`, in one lane of `lanes`."""

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """The batch, and the pick within it, of each subset's `draw`-th draw."""


class Timeline:
    """Tables that follow each other, one per stretch of constant weights. The last has no end."""

    def __init__(self, starts: Sequence[int], tables: Sequence[DrawTable]) -> None:
        self._stretches = list(zip(starts, [*starts[1:], NEVER], tables))
        self._starts = np.asarray(starts)
        subsets = np.arange(len(tables[0].totals))
        whole = [
            table.count(subsets, end - start, 0, 0, 1) for start, end, table in self._stretches[:-1]
        ]
        self._before = np.cumsum([np.zeros_like(subsets), *whole], axis=0)

    def take(self, batches: Ints) -> tuple[Ints, NDArray[Any], Ints]:
        stretch = np.searchsorted(self._starts, batches, side="right") - 1
        parts = []
        for first, length in zip(*runs(stretch)):
            start, _, table = self._stretches[stretch[first]]
            local = batches[first : first + length] - start
            scales = (
                np.zeros_like(local) if table.scales is None else table.scales[local % table.rows]
            )
            parts.append((*table.take(local), scales))
        widths, picks, scales = map(np.concatenate, zip(*parts))
        return widths, picks, scales

    def count(
        self,
        subset: IntsLike,
        batch: IntsLike,
        within: IntsLike = 0,
        lane: IntsLike = 0,
        lanes: int = 1,
    ) -> Ints:
        if len(self._stretches) == 1:
            return self._stretches[0][2].count(subset, batch, within, lane, lanes)
        total: Any = 0
        for start, end, table in self._stretches:
            if start <= np.max(batch):
                inside = (batch >= start) & (batch < end)
                local = np.clip(batch, start, end) - start
                total = total + table.count(
                    subset, local, within * inside, (lane - start) % lanes, lanes
                )
        return total

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        stretch = (self._before[:, subset] <= draw).sum(axis=0) - 1
        batch, within = np.full(len(subset), NEVER), np.zeros(len(subset), np.int64)
        for number in np.unique(stretch):
            start, _, table = self._stretches[number]
            found = (stretch == number) & (table.totals[subset] > 0)
            local, within[found] = table.when(
                subset[found], draw[found] - self._before[number, subset[found]]
            )
            batch[found] = start + local
        return batch, within


class Joined:
    """The subsets one after another, for `once` without shuffling. It has one lane."""

    def __init__(self, draws_per_pass: Ints, width: int) -> None:
        self._units, self._starts, self._width = draws_per_pass, starts_of(draws_per_pass), width

    def take(self, batches: Ints) -> tuple[Ints, NDArray[Any], Ints]:
        widths = np.full(len(batches), self._width)
        positions = ranges(batches * self._width, widths) % self._starts[-1]
        return (
            widths,
            np.searchsorted(self._starts, positions, side="right") - 1,
            np.zeros_like(widths),
        )

    def count(
        self,
        subset: IntsLike,
        batch: IntsLike,
        within: IntsLike = 0,
        lane: IntsLike = 0,
        lanes: int = 1,
    ) -> Ints:
        cycles, position = np.divmod(batch * self._width + within, self._starts[-1])
        return cycles * self._units[subset] + np.clip(
            position - self._starts[subset], 0, self._units[subset]
        )

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        cycles, nth = np.divmod(draw, np.maximum(self._units[subset], 1))
        return np.divmod(cycles * self._starts[-1] + self._starts[subset] + nth, self._width)


class Synced:
    """The draws of `sync_ranks`: each pick of `steps` goes to `group_size` batches in a row.

    The lanes must be one, or a multiple of `group_size`.
    """

    def __init__(self, steps: Draws, group_size: int) -> None:
        self._steps, self._group_size = steps, group_size

    def take(self, batches: Ints) -> tuple[Ints, NDArray[Any], Ints]:
        return self._steps.take(batches // self._group_size)

    def count(
        self,
        subset: IntsLike,
        batch: IntsLike,
        within: IntsLike = 0,
        lane: IntsLike = 0,
        lanes: int = 1,
    ) -> Ints:
        group_size = self._group_size
        if lanes > 1:
            return self._steps.count(
                subset,
                ceil_div(batch - lane % group_size, group_size),
                0,
                lane // group_size,
                lanes // group_size,
            )
        step, member = np.divmod(batch, group_size)
        before = self._steps.count(subset, step)
        return before * group_size + (self._steps.count(subset, step + 1) - before) * member

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        step, within = self._steps.when(subset, draw // self._group_size)
        return np.minimum(
            step, NEVER // self._group_size
        ) * self._group_size + draw % self._group_size, within


class Continued:
    """The draws after a change. They start at the batch `origin`, by which each subset counts as `drawn` so often.

    Counts within one of several lanes start from 0, since only their differences are used.
    """

    def __init__(self, draws: Draws, origin: int, drawn: Ints) -> None:
        self._draws, self._origin, self._drawn = draws, origin, drawn

    def take(self, batches: Ints) -> tuple[Ints, NDArray[Any], Ints]:
        return self._draws.take(batches - self._origin)

    def count(
        self,
        subset: IntsLike,
        batch: IntsLike,
        within: IntsLike = 0,
        lane: IntsLike = 0,
        lanes: int = 1,
    ) -> Ints:
        batch, lane = np.maximum(batch - self._origin, 0), (lane - self._origin) % lanes
        since = self._draws.count(subset, batch, within, lane, lanes)
        return since + self._drawn[subset] if lanes == 1 else since

    def when(self, subset: Ints, draw: Ints) -> tuple[Ints, Ints]:
        """A draw from before the change is placed at the origin."""
        since = draw - self._drawn[subset]
        batch, within = self._draws.when(subset, np.maximum(since, 0))
        return self._origin + batch * (since >= 0), within * (since >= 0)
