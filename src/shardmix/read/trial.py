"""Fetches for a plan that has just taken the place of another, with little work ahead.

Such a plan finds most of its samples in the buffer, and the next change wastes all that was planned
and located for its later chunks. So unless the plan before it has lasted for a whole lookahead, it
is on trial until it has. It then looks ahead only when a due chunk lacks samples, and only through
the windows that they are in.
"""

from collections.abc import Callable, Sequence

import numpy as np

from shardmix.plan.plan import Batches, Plan
from shardmix.read.budget import Budget
from shardmix.read.buffer import ReadBuffer
from shardmix.read.chunks import Chunk
from shardmix.read.routing import Router
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Bools, Ints, ceil_div

_STRAY_SHARE = 1 / 256  # of a chunk. So many more requests hardly count beside a window's
_CHUNKS_AT_ONCE = 2  # that are forecast together. Their samples share slabs of the buffer


class Trial:
    """Fetches a due chunk without a full lookahead, where that costs no more bytes.

    A forecast is the rest of the shuffle windows of the subsets that lack samples. It is wanted
    only while the due chunk is fetched, so that the requests take its samples along.

    Args:
        plan: The new plan.
        shards: The mix's shards.
        router: Fetches samples.
        buffer: Takes them.
        budget: Says how long the lookahead is.
        want: Tells the buffer what some batches need, and starts looking that up.

    Attributes:
        chunks_left: How many chunks must still be delivered until the trial is over.
    """

    def __init__(
        self,
        plan: Plan,
        shards: ShardTable,
        router: Router,
        buffer: ReadBuffer,
        budget: Budget,
        want: Callable[[Batches], Chunk],
    ) -> None:
        self.chunks_left = budget.lookahead_chunks
        self._plan = plan
        self._shards = shards
        self._router = router
        self._buffer = buffer
        self._budget = budget
        self._want = want

    def try_to_fetch(self, lookahead: Sequence[Chunk]) -> bool:
        """Fetch the first chunk of a short lookahead, or return False if it needs a full one."""
        due = lookahead[0]
        missing = self._buffer.missing_among(due.slots())
        if not len(missing):
            return self._fetch_if_room(lookahead, [])
        if self._shards.is_scanned.any():  # a cursor cannot go back for what it has passed
            return False
        if len(missing) <= _STRAY_SHARE * self._budget.chunk_samples:
            return self._fetch_if_room(lookahead, [])
        if len(lookahead) > 1:  # it was filled a short while ago
            return False

        forecast = self._forecast(due, self._subsets_of(due, missing))
        is_fetched = self._fetch_if_room(lookahead, forecast)
        for chunk in forecast:
            self._buffer.withdraw(chunk.slots())
        return is_fetched

    def _subsets_of(self, chunk: Chunk, ids: Ints) -> Bools:
        """Flag the subsets that need some samples of a chunk, as their own or as partners."""
        flags = np.zeros(len(self._shards.subsets), bool)
        for samples in chunk.lists:
            flags[self._shards.subset_of[samples.source[np.isin(samples.ids, ids)]]] = True
        return flags

    def _forecast(self, due: Chunk, subsets: Bools) -> list[Chunk]:
        budget = self._budget
        first, last = due.batches.numbers[[0, -1]].tolist()
        planned = self._plan.rest_of_windows(
            range(first, last + 1, self._plan.numbers.step),
            subsets,
            samples=budget.lookahead_chunks * budget.chunk_samples,
            pieces=ceil_div(budget.lookahead_chunks, _CHUNKS_AT_ONCE),
        )
        forecast = list(map(self._want, planned))
        for number, chunk in enumerate(forecast, due.number + 1):
            self._router.finish_lookups(chunk)
            chunk.number = number
            self._buffer.schedule(chunk.slots(), number)
        return forecast

    def _fetch_if_room(self, lookahead: Sequence[Chunk], forecast: list[Chunk]) -> bool:
        """Only a full lookahead tells which spares are not wanted, and so may make room."""
        slots = np.concatenate([chunk.slots() for chunk in (lookahead[0], *forecast)])
        if not self._buffer.has_room_for(slots):
            return False
        self._router.fetch([*lookahead, *forecast])
        return True
