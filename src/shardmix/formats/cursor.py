"""The one way to go through a shard's samples, whatever its format."""

import abc
import contextlib
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardmix.formats.tables import SampleBlock, SampleTable
from shardmix.storage.remote_source import ReadAhead
from shardmix.storage.storage import PIECE_BYTES
from shardmix.util.arrays import Ints

END = sys.maxsize  # as a `stop`: wherever the samples end
REQUESTS_OF_A_FETCH = 4  # A cursor in a row group fetches so many times `request_bytes` at once.
BRIDGED_SHARE = 1 / 16  # A request reads through a gap of up to this part of the bytes after it.
USUAL_PAGE_BYTES = 2**20  # A page of a row group is read whole. Writers aim for this size.
PAGE_COPIES = 3  # A cursor holds a page as it is stored, decompressed, and as a dictionary.


def _all_fields(stored: tuple[str, ...]) -> Sequence[str]:
    return stored


def _do_nothing() -> None:
    pass


@dataclass(frozen=True)
class ScanOptions:
    """What a cursor reads, and in how large steps. A format ignores what does not apply to it."""

    pick: Callable[[tuple[str, ...]], Sequence[str]] = _all_fields
    """Maps the fields that a sample has to those that are read."""

    keys_only: bool = False
    """Lets the format skip the fields' bytes. Their values may then be empty."""

    checks_all_keys: bool = False
    """Remembers every key to notice an unsorted shard, as indexing does, and not only the first."""

    lazy: bool = False
    """Fetches and decodes as little as possible at a time, for a look at the first samples."""

    block_bytes: int = 2**22
    """About how much is decoded at a time."""

    sample_bytes: float = 0
    """What a decoded sample is expected to take, where the caller knows better than the file."""

    request_bytes: int = PIECE_BYTES
    """How much of a remote file is fetched at a time."""

    gap_bytes: int = 0
    """How many unwanted bytes a request may read through, in order to save another request."""

    read_ahead: ReadAhead | None = None
    """Lets the next requests start while the present one is taken apart."""

    on_progress: Callable[[], None] = _do_nothing
    """Is called often, also while unwanted samples are passed. It may raise to end the scan."""


class ShardCursor(abc.ABC):
    """Moves forward through a shard, and can be paused anywhere. Making one reads nothing.

    One thread at a time may use it. After it has raised, it can only be closed.
    """

    position: int
    """The index of the next sample."""

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """Estimate the memory that the cursor takes while it runs or is paused."""

    def prepare(self) -> None:  # noqa: B027
        """Wait for the first bytes. Many cursors can do this at once, and leave decoding to few."""

    @abc.abstractmethod
    def read_until(self, stop: int = END, wanted: Ints | None = None) -> Iterator[SampleBlock]:
        """Advance to the index `stop`, and yield the wanted samples on the way.

        If the samples end before `stop`, so does the cursor, and `position` says where. Before it
        raises, as it does `DataError` for corruption, it yields those wanted up to `position`.

        Args:
            stop: The index of the first sample that is left for later.
            wanted: Distinct, rising indexes from `position` on. None stands for all.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Release the file and the buffers."""


class TableCursor(ShardCursor):
    """A cursor for formats that decode many samples at a time, wanted or not.

    Args:
        start: The index of the first sample.
        decode: Starts the reading, and returns the samples as consecutive tables.
        nbytes: Estimates the memory that `decode` and one of its tables take.
    """

    def __init__(
        self,
        start: int,
        decode: Callable[[], Iterator[SampleTable]],
        nbytes: Callable[[], int],
        options: ScanOptions,
    ) -> None:
        self.position = start
        self._decode = decode
        self._nbytes = nbytes
        self._options = options
        self._tables: Iterator[SampleTable] | None = None
        self._table: SampleTable | None = None
        self._table_start = start
        self._table_stop = start

    @property
    def nbytes(self) -> int:
        return self._nbytes()

    def prepare(self) -> None:
        if self._tables is None:
            self._tables = self._decode()

    def read_until(self, stop: int = END, wanted: Ints | None = None) -> Iterator[SampleBlock]:
        self.prepare()
        while self.position < stop and self._has_more():
            start = self.position
            self.position = min(stop, self._table_stop)
            if wanted is None:
                indexes = np.arange(start, self.position)
            else:
                first, last = wanted.searchsorted([start, self.position]).tolist()
                indexes = wanted[first:last]
            if len(indexes):
                yield self._block(indexes)

    def _has_more(self) -> bool:
        """Decode the next table if the present one is used up, and tell whether there was one."""
        assert self._tables is not None
        while self.position == self._table_stop:
            self._table = None  # so that the next one can have its memory
            self._options.on_progress()
            self._table = next(self._tables, None)
            if self._table is None:
                return False
            self._table_start = self._table_stop
            self._table_stop += len(self._table)
        return True

    def _block(self, indexes: Ints) -> SampleBlock:
        assert self._table is not None
        if len(indexes) == len(self._table):
            return SampleBlock(indexes, self._table)
        return SampleBlock(indexes, self._table.take(indexes - self._table_start))

    def close(self) -> None:
        self._table = None
        if isinstance(self._tables, Generator):
            close_unless_running(self._tables)
        self._tables = iter(())


def close_unless_running(generator: Generator[object, None, None]) -> None:
    """Close a generator. One that hangs in storage on another thread is left to the collector."""
    with contextlib.suppress(ValueError):
        generator.close()
