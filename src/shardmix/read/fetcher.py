"""What the two fetchers have in common: their contract, and their ways to the buffer."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from shardmix.formats.tables import SampleBlock
from shardmix.read.buffer import ReadBuffer
from shardmix.read.fields import FieldPicker
from shardmix.util.arrays import Ints
from shardmix.util.threads import Job, ThreadPool

AT_ONCE = 0  # the chunk number of a substitute, which is due before all planned chunks

Lookup = TypeVar("Lookup")


class Turn(NamedTuple):
    """The numbers of the chunk that is to be fetched, and of the last chunk in the lookahead."""

    due_chunk: int
    last_chunk: int

    @property
    def is_urgent(self) -> bool:
        """Whether the consumer itself is fetching. Waiting for it to make room would never end."""
        return self.due_chunk == AT_ONCE


class Fetcher(Protocol[Lookup]):
    """Brings wanted samples into the `ReadBuffer`. It holds none itself, and one thread calls it.

    A sample that cannot be read is no exception here. Its error goes into the buffer in its place.
    """

    def look_up(self, ids: Ints) -> Lookup:
        """Start finding out about some newly wanted samples, without waiting. The ids rise."""

    def finish_lookup(self, lookup: Lookup) -> None:
        """Wait for a lookup, and tell the buffer what its samples will take."""

    def fetch(self, due_ids: Ints, turn: Turn, lookups: Sequence[Lookup]) -> None:
        """Read or request the due samples, and take along their neighbours in the lookahead.

        Args:
            due_ids: The missing samples of the due chunk, in rising order.
            turn: Which chunks are due and in the lookahead.
            lookups: Those of all chunks in the lookahead, the due one included.
        """

    def close(self) -> None: ...


def put_picked(buffer: ReadBuffer, block: SampleBlock, picker: FieldPicker) -> None:
    """Put samples into the buffer under the columns by which batches know their fields."""
    for positions, table in block.table.split_by_fields():
        buffer.put(SampleBlock(block.ids[positions], table), picker.columns(table.fields))


def submit_or_abort(
    pool: ThreadPool, buffer: ReadBuffer, work: Callable[..., None], *args: Any
) -> Job[None]:
    """Run work that nobody waits for. If it raises, so does the consumer's wait for samples."""

    def guarded() -> None:
        try:
            work(*args)
        except BaseException as error:
            buffer.abort(error)

    return pool.submit(guarded)


class Quota:
    """Limits the memory of work that ends by itself. Work above the limit runs alone."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._used = 0
        self._is_closed = False
        self._changed = threading.Condition()

    def acquire(self, nbytes: int) -> None:
        with self._changed:
            while self._used and self._used + nbytes > self.limit and not self._is_closed:
                self._changed.wait()
            self._used += nbytes

    def release(self, nbytes: int) -> None:
        with self._changed:
            self._used -= nbytes
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
