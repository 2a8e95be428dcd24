"""The contract between a file format and the rest of shardmix, which knows no file's layout.

There are two kinds. In an `OffsetFormat`, each sample has bytes of its own: an index says which bytes hold each field
of each sample, a reader fetches them, and the format unpacks the values. A `RowFormat` decodes many neighbouring rows
at a time. Tar is of the first kind, and Parquet of the second. JSON Lines is of both, and a compressed file only of the
second.
"""

import abc
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.cursor import END, ScanOptions, ShardCursor
from shardmix.formats.tables import Columns, SampleTable
from shardmix.storage.base import Stat
from shardmix.storage.remote_source import ReadAhead
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints

FIELD, OFFSET, SIZE, CHECK = range(
    4
)  # the columns of a table of members. CHECK is the format's own
WHOLE = "/"  # in place of a field: a whole sample, which `OffsetFormat.parse` takes apart
REPEATED = (
    "repeated files, skipped"  # the note of a `Summary` whose damage may have cost only those
)
REQUESTS_OF_A_READ = 8  # that one `RowShard.read` makes at once
FETCHED_AT_ONCE = 2**24  # bytes. Larger row groups are fetched as they are decoded
RESERVED = (  # a batch's own fields
    *("__key__", "__url__", "__subset__", "__pad__", "__substituted__", "__scale__"),
    *("__crop__", "__original_size__", "__flipped__"),
)

Sample: TypeAlias = tuple[str, dict[str, Any]]  # the key, and the value of each field
ReadRange: TypeAlias = Callable[[int, int], bytes]  # from a start and an end to a file's bytes
Visit: TypeAlias = Callable[
    [str, dict[str, Any] | DataError], None
]  # is shown a sample's key, and values or damage


def row_key_prefix(url: str) -> str:
    """Name a file's rows in messages, before their numbers. Their keys may have more: see `Catalog.key_prefix`."""
    return f"{urls.redact_url(url).rpartition(' ')[2] if urls.is_pipe(url) else urls.name_of(url)}:"


def in_memory(data: bytes) -> ReadRange:
    """Bytes in place of a file that is read by ranges."""
    return lambda start, end: data[start:end]


@dataclass(frozen=True)
class Summary:
    """What indexing learnt about a shard as a whole."""

    samples: int
    size: int = -1  # of the file
    stamp: str = ""
    length: int = -1  # of the data, after decompression
    compression: str | None = None
    mark: str = "0" * 16  # a hash of the keys and sizes, which a copy of the shard shares
    damage: str | None = None  # what is wrong with the shard. Only its `samples` can be read
    notes: dict[str, int] = field(default_factory=dict)


UNKNOWN = Summary(-1)


class Sidecar(NamedTuple):
    """A file that another tool leaves beside each shard. Its functions raise ValueError for a damaged one."""

    suffix: str  # follows the shard's `stem`
    count: Callable[[bytes], int]  # from the file to the shard's number of samples
    # From the file and the shard's size to an offsets file, or to None if that would not cover the shard.
    to_index: Callable[[bytes, int, Limits], bytes | None] | None = None


class OpenShard(Protocol):
    """A shard whose footer has been read, if it has one. Several threads may use it at once."""

    summary: Summary

    fields: tuple[str, ...]
    """The fields that all of its samples have. It is empty where each sample has its own."""

    entry_points: Ints
    """The indexes at which a cursor can start, and then the number of samples."""

    nbytes: int
    """The memory that it takes while it is open."""

    def row_bytes(self, fields: Sequence[str]) -> tuple[float, float]:
        """Estimate what these fields of one sample take in the file, and after decompression."""

    def cursor(self, options: ScanOptions, start: int = 0, stop: int = END) -> ShardCursor:
        """Return a cursor from the last entry point up to `start` to the first from `stop` on."""


class ShardFormat(abc.ABC):
    """One way of storing samples in a file."""

    name: str
    """What the setting `format` calls it."""

    suffixes: tuple[str, ...]
    """The endings by which its shards are told from other files, in lower case."""

    has_rows: bool = False
    """Whether a sample is a row of Python values. Otherwise it is some files, with a key of their own."""

    sidecars: tuple[Sidecar, ...] = ()
    """Other tools' indexes of its shards, the most trusted first."""

    stores_keys: bool = False
    """Whether each sample has a key of its own. Otherwise a column or its number identifies it."""

    fields_are_files: bool = False
    """Whether a field is a file's bytes under a lower-case extension, and not a Python value."""

    reads_fields_separately: bool = False
    """Whether reading a few fields skips the bytes of the others, and so costs little."""

    fingerprint_covers_order: bool = True
    """Whether a shard's `Summary.mark` is sure to change when its samples are reordered."""

    decodes_in_parallel: bool = True
    """Whether several threads go through its shards faster than one."""

    @abc.abstractmethod
    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> OpenShard:
        """Read a shard's footer, and compare it with what is `known`.

        A format without a footer reads nothing, and goes by what is known.
        """

    def group_by_fields(
        self, table: SampleTable, options: ScanOptions, limits: Limits
    ) -> Iterator[tuple[Ints, Columns | DataError]]:
        """Parse a cursor's table, and group its samples by which of the picked fields they have.

        Each group comes with its positions in the table. A sample that cannot be parsed is a group
        of its own, and is given as its error.
        """
        return table.split_by_fields()

    def numbers_or_codes(
        self, table: Columns, path: Sequence[str]
    ) -> tuple[Any, Ints | None] | None:
        """Return a column without making an object for each sample, or None if that saves nothing.

        The result is either floats with NaN for null and then None, or the distinct values and
        each sample's position among them. `path` is the column's name and any keys inside it.
        """
        return None

    def stem(self, url: str) -> str | None:
        """A shard's address without its ending, or None if it has no ending that sidecars replace."""
        return None

    @abc.abstractmethod
    def glance(self, storage: Storage, url: str) -> Generator[Sample, None, None]:
        """A shard's first samples at a small cost, to see what fields they have.

        The values may be empty. Those of a `ColumnFormat` stand for their types: ``b""`` for a column that holds
        bytes at any depth, ``[[]]`` for one that holds tensors or lists of lists, and None for any other.
        """

    @abc.abstractmethod
    def build_index(
        self,
        storage: Storage,
        url: str,
        stat: Stat,
        visit: Visit | None = None,
        values: bool = False,
    ) -> tuple[Summary, bytes]:
        """Count and index a shard, as an offsets file. Damage ends the index, and stands in its summary.

        `visit` is shown each sample on the way. The values may be empty unless `values`.
        """


class OffsetFormat(ShardFormat):
    """A format in which each sample has bytes of its own."""

    lead_bytes: int = 0
    """The bytes before a member that `unpack` needs, to tell that the shard is still the one that was indexed."""

    @abc.abstractmethod
    def scan(
        self,
        storage: Storage,
        url: str,
        *,
        size: int = -1,
        piece: int = PIECE_BYTES,
        ahead: ReadAhead | None = None,
    ) -> Generator[Sample, None, None]:
        """A shard's samples from its start, with their members' bytes. The arguments are those of `Storage.open`."""

    @abc.abstractmethod
    def unpack(self, data: memoryview, start: int, members: Ints) -> list[bytes | DataError]:
        """The value of each member, or why there is none, from a shard's `data` that begins at byte `start`.

        Here a member's FIELD is 0 if it is `WHOLE`, and any other number if not.
        """

    @abc.abstractmethod
    def checks_of(self, values: list[bytes], leads: Iterable[bytes]) -> list[int]:
        """The CHECK of some members as they are now. If it is not what the index says, `unpack` decides."""

    @abc.abstractmethod
    def parse(
        self, keys: list[Any], wholes: list[bytes], limits: Limits
    ) -> list[dict[str, Any] | DataError]:
        """Take apart members whose field is `WHOLE`. `keys` are what the index calls them, and may be corrected."""


class Rows(Protocol):
    """Some decoded rows of a `RowFormat`, in a compact form until their values are asked for."""

    @property
    def layout(self) -> Hashable:
        """The same for rows that can be joined."""

    @property
    def held_bytes(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def take(self, places: Ints, following: Sequence[Self] = ()) -> Self:
        """A copy of some rows, by their places among these and the `following`."""

    def values(self, field: str, places: slice = slice(None), compact: bool = False) -> list[Any]:
        """A field as Python values, with a `DataError` in place of each that cannot be one.

        With `compact`, a list of integers may be a memoryview, and a tensor is nested lists.
        """

    def keys(self, places: slice = slice(None)) -> list[Any] | None:
        """What `OffsetFormat.parse` needs, if the one field is `WHOLE`."""


class RowShard(OpenShard, Protocol):
    """An open shard of a `RowFormat`. Several threads may read it at once."""

    summary: Summary
    fields: tuple[str, ...]
    group_starts: Ints  # the first row of each group that can be read without those before it, and then the end
    held_bytes: int  # of memory, for as long as it is open
    page_bytes: int  # the most above `FETCHED_AT_ONCE` that decoding has needed at once, so far

    def row_bytes(self, fields: Sequence[str]) -> tuple[float, float]:
        """About what these fields of one row take in the file, and after decompression."""

    def read(
        self,
        groups: range,
        fields: Sequence[str],
        piece_rows: int,
        gap: int = 0,
        by_pages: bool = False,
    ) -> Iterator[Rows]:
        """Some fields of neighbouring row groups, in pieces. A request may read through `gap` unwanted bytes.

        Small groups are fetched by this call, and are decoded as the pieces are asked for. With `by_pages`, only
        what is decoded is fetched, which suits a look at the first rows.
        """


class RowFormat(ShardFormat):
    """A format whose samples are rows, which are decoded many at a time."""

    has_rows = True

    @abc.abstractmethod
    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> RowShard:
        """Read a shard's footer, and compare it with what is `known`. A format without one just goes by that."""


class ColumnFormat(RowFormat):
    """A format that stores groups of rows column by column, and lists them in a footer. It needs no offsets."""

    reads_fields_separately = True
    fingerprint_covers_order = False
