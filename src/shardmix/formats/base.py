"""The contract between a file format and the rest of shardmix, which knows no file's layout.

A `ShardFormat` opens a shard, and an `OpenShard` gives cursors. Indexing, checking, gathering
values and scanning all go through those cursors.

In an `OffsetFormat` (tar and JSON Lines), each sample also has bytes of its own. An index lists
them, so a reader can fetch single samples without a cursor. The bytes of one field of one sample
are called a member.
"""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.formats.column_sizes import ColumnSizes
from shardmix.formats.cursor import END, ScanOptions, ShardCursor
from shardmix.formats.tables import Columns, SampleBlock, SampleTable
from shardmix.storage import local
from shardmix.storage.base import NotFound, Stat
from shardmix.storage.storage import Storage, digest
from shardmix.util import urls
from shardmix.util.arrays import Ints, Objects, runs

# The columns of a table of members. Each format decides what its CHECK is.
FIELD, OFFSET, SIZE, CHECK = range(4)

# Stands in place of a field's name for a whole sample, which `OffsetFormat.parse` takes apart.
WHOLE = "/"

# The field that tells a stretch of tokens which documents it has. It is in no finished batch.
DOCUMENTS = "__documents__"

# The note of a `Summary` whose corruption may have cost nothing but the repeated files.
REPEATED = "repeated files, skipped"

# The fields that shardmix itself adds to a batch.
RESERVED = (
    *("__key__", "__url__", "__subset__", "__pad__", "__substituted__", "__scale__"),
    *("__crop__", "__original_size__", "__flipped__", "__entry__", "__clip__"),
)

REQUESTS_OF_A_READ = 8  # the most that one cursor has in flight
INDEX_VERSION = 2
# How the name of a shard's index ends, by version. So each lies beside the earlier one, which
# running jobs and earlier releases may still read.
INDEX_SUFFIXES = {1: "offsets", 2: "v2.offsets"}
INDEX_SUFFIX = INDEX_SUFFIXES[INDEX_VERSION]
_CACHE_FOLDER = "index-v1"  # it has the files of all versions
# A record takes under 64 KiB. A reader makes room for many before it has seen any.
_MOST_KEY_BYTES = 2**13
_MOST_MEMBERS = 2**11
_DEFAULT_LIMITS = Limits()
_NO_SAMPLES = np.empty(0, np.int64)
_NO_FIELDS = ScanOptions(pick=lambda stored: (), keys_only=True)

Sample: TypeAlias = tuple[str, dict[str, Any]]  # the key, and the value of each field
ReadRange: TypeAlias = Callable[[int, int], bytes]  # from a start and an end to a file's bytes


def row_key_prefix(url: str) -> str:
    """Return what stands before a row's number in messages.

    The row's key may have folders too: see `Catalog.key_prefix`.
    """
    name = urls.redact_url(url).rpartition(" ")[2] if urls.is_pipe(url) else urls.name_of(url)
    return f"{name}:"


def in_memory(data: bytes) -> ReadRange:
    """Let some bytes stand in for a file that is read by ranges."""
    return lambda start, end: data[start:end]


def is_list_of_integers(value: Any) -> bool:
    """Tell whether a field's value, or its placeholder, starts as a list of token ids does."""
    return isinstance(value, list) and bool(value) and type(value[0]) is int


class Extents(NamedTuple):
    """Where some samples lie in their shards."""

    keys: Objects
    widths: Ints  # each sample's number of members
    members: Ints  # a row for each, with its field as a position in the index's list of fields


class RecordLayout(NamedTuple):
    """All that it takes to find and unpack the records of an index (see record_pages.py)."""

    fields: tuple[str, ...]
    key_bytes: int
    members: int  # that a record has room for
    number_bytes: int  # of an offset or a size

    @property
    def is_too_large(self) -> bool:
        return self.key_bytes > _MOST_KEY_BYTES or self.members > _MOST_MEMBERS

    @classmethod
    def from_json(cls, stored: Any) -> "RecordLayout":
        """Return the layout that was stored as a list, or raise ValueError or TypeError."""
        fields, *sizes = stored
        layout = cls(tuple(fields), *sizes)
        has_names = all(type(name) is str for name in fields)
        has_sizes = all(type(size) is int and size > 0 for size in sizes)
        if not (has_names and has_sizes and layout.number_bytes in (4, 8)) or layout.is_too_large:
            raise ValueError("a layout of records is malformed")
        return layout


@dataclass(frozen=True)
class Summary:
    """What is known about a shard as a whole. An index stores it under these names."""

    samples: int
    size: int = -1  # of the file
    stamp: str = ""  # see `Stat`
    length: int = -1  # of the data, after decompression
    compression: str | None = None
    mark: str = "0" * 16  # a fingerprint of the keys and sizes, which copies of the shard share
    damage: str | None = None  # why only the first `samples` can be read
    notes: dict[str, int] = field(default_factory=dict)  # how often each oddity occurs

    group_rows: int = -1
    """The rows of each row group but a shorter last one. 0 if they vary, and -1 if not known."""

    layout: RecordLayout | None = None
    """That of its index's records, if it has any. Only a summary that is read from one has it."""

    index_url: str = ""
    """Where a shared index has the shard's entry, if it does. This alone is not stored."""


UNKNOWN = Summary(-1)


class Sidecar(NamedTuple):
    """A file that another tool leaves beside each shard.

    Args:
        suffix: What follows the shard's `ShardFormat.stem` in the file's name.
        count: Maps the file to the shard's number of samples.
        to_index: Maps the file and the shard's size to an index of ours, or to None if that would
            not cover the shard. Like `count`, it raises ValueError for a corrupt file.
    """

    suffix: str
    count: Callable[[bytes], int]
    to_index: Callable[[bytes, int, Limits], bytes | None] | None = None


class OpenShard(abc.ABC):
    """A shard whose footer has been read, if it has one. Several threads may use it at once.

    The defaults suit a shard without a footer, which a cursor can enter only at its start.
    """

    fields: tuple[str, ...] = ()
    """The fields that all of its samples have. It is empty where each sample has its own."""

    entry_points: Ints
    """The indexes at which a cursor can start, and then the number of samples."""

    nbytes: int = 2**10
    """The memory that it takes while it is open."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.entry_points = np.array([0, summary.samples])

    @abc.abstractmethod
    def cursor(self, options: ScanOptions, start: int = 0, stop: int = END) -> ShardCursor:
        """Return a cursor from the last entry point up to `start` to the first from `stop` on."""

    def span_for(self, first: int, last: int) -> tuple[int, int]:
        """Return the start and stop of the shortest cursor with the samples `first` to `last`."""
        entry_points = self.entry_points
        after_first, after_last = entry_points.searchsorted([first, last], "right").tolist()
        return int(entry_points[after_first - 1]), int(entry_points[after_last])

    def section_starts(self, least_samples: int) -> Ints:
        """Return entry points that are about so many samples apart or more, and then the end.

        A cursor for each of many short stretches would cost more than it saves.
        """
        first, _ = runs(self.entry_points[:-1] // least_samples)
        return np.append(self.entry_points[first], self.entry_points[-1])

    def lengths(self, start: int, stop: int) -> Ints:
        """Return the number of ids in each of a range of samples, if the format `lists_lengths`."""
        raise TypeError("the shard's lengths are known only from its samples")

    def row_bytes(self, fields: Sequence[str]) -> tuple[float, float]:
        """Estimate what these fields of one sample take in the file, and after decompression."""
        samples = max(1, self.summary.samples)
        return self.summary.size / samples, self.summary.length / samples

    def measure_growth(self, fields: Sequence[str]) -> int:
        """Return how many times more memory these fields take than `row_bytes` estimates."""
        return 1

    def column_sizes(self, most_bytes: int) -> ColumnSizes | None:
        """Return what `row_bytes` and `measure_growth` say, if it adds up field by field.

        It is None too if finding out would take more than `most_bytes` of memory.
        """
        return None

    def placeholders(self) -> dict[str, Any] | None:
        """Return a value for each field that shows its type, or None if there is no schema.

        The value is ``b""`` for a field that holds bytes at any depth, ``[[]]`` for one that holds
        tensors or lists of lists, ``[0]`` for a list of integers, and None for any other.
        """
        return None


class ShardIndexer(abc.ABC):
    """Builds a shard's index while its cursors go through the shard, which they do only once."""

    def __init__(self, storage: Storage, url: str, stat: Stat) -> None:
        self._storage = storage
        self._url = url
        self._stat = stat
        self._corruption: str | None = None

    def blocks(self, options: ScanOptions, wanted: Ints | None = None) -> Iterator[SampleBlock]:
        """Index all samples, and yield the wanted ones. Corruption ends this without an error."""
        try:
            for cursor in self._cursors(options):
                with contextlib.closing(cursor):
                    yield from cursor.read_until(END, wanted)
        except NotFound:
            raise
        except DataError as error:
            self._corruption = str(error)

    @abc.abstractmethod
    def _cursors(self, options: ScanOptions) -> Iterable[ShardCursor]:
        """Return cursors that together cover the shard, and that record what they pass."""

    @abc.abstractmethod
    def finish(self) -> tuple[Summary, bytes]:
        """Return the summary, which describes any corruption, and the index file."""


class ShardFormat(abc.ABC):
    """One way of storing samples in a file."""

    name: str
    """What the setting `format` calls it."""

    suffixes: tuple[str, ...]
    """The endings by which its shards are told from other files, in lower case."""

    sidecars: tuple[Sidecar, ...] = ()
    """Other tools' indexes of its shards, the most trusted first."""

    stores_keys: bool = False
    """Whether each sample has a key of its own. Otherwise a column or its number identifies it."""

    fields_are_files: bool = False
    """Whether a field is a file's bytes under a lower-case extension, and not a Python value."""

    follows_hive_layout: bool = True
    """Whether a folder such as ``lang=de`` gives a column, and a leading ``_`` may hide a file."""

    needs_offsets: bool = False
    """Whether counting a shard and entering it in the middle take a read of the whole shard.

    Otherwise the shard's own metadata says where its groups of samples are.
    """

    reads_fields_separately: bool = False
    """Whether reading a few fields skips the bytes of the others, and so costs little."""

    lists_lengths: bool = False
    """Whether `OpenShard.lengths` gives the lengths of `input_ids` without reading the samples.

    They are then never gathered, cached or indexed, and are loaded by ranges.
    """

    fingerprint_covers_order: bool = True
    """Whether a shard's `Summary.mark` is sure to change when its samples are reordered."""

    decodes_in_parallel: bool = True
    """Whether several threads go through its shards faster than one."""

    missing_field_hint: str = ""
    """A sentence to end the error about a field that the samples lack, if it has a usual cause."""

    @abc.abstractmethod
    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> OpenShard:
        """Read a shard's footer, and compare it with what is `known`.

        A format without a footer reads nothing, and goes by what is known.
        """

    @abc.abstractmethod
    def indexer(self, storage: Storage, url: str, stat: Stat) -> ShardIndexer:
        """Return an indexer for a caller that also wants to see the samples."""

    def stat(self, storage: Storage, url: str) -> Stat:
        """Return a shard's size, and a stamp that changes with any of the files that it takes."""
        return storage.stat(url)

    def counted_share(self, storage: Storage, url: str, stat: Stat) -> float:
        """Return about how much counting a shard reads, as a share of the shard's size."""
        return 1 if self.needs_offsets else 0

    def quick_summary(self, storage: Storage, url: str) -> Summary | None:
        """Return an intact local shard's summary, if that is quicker than keeping it in a cache."""
        return None

    def build_index(self, storage: Storage, url: str, stat: Stat) -> tuple[Summary, bytes]:
        """Count and index a shard. Corruption ends the index, and the summary describes it."""
        indexer = self.indexer(storage, url, stat)
        for _ in indexer.blocks(_NO_FIELDS, _NO_SAMPLES):
            pass
        return indexer.finish()

    def parse_samples(self, table: SampleTable, limits: Limits) -> list[dict[str, Any] | DataError]:
        """Return each sample of a cursor's table by field, or why it cannot be parsed."""
        samples: list[Any] = [None] * len(table)
        for positions, part in table.split_by_fields():
            columns = {name: part.values(name) for name in part.fields}
            for row, position in enumerate(positions.tolist()):
                samples[position] = {name: values[row] for name, values in columns.items()}
        return samples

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

    def as_offset_format(self) -> "OffsetFormat":
        """Return the format as one whose samples can be fetched singly. It must need offsets."""
        raise TypeError(f"{self.name} is read only through cursors")

    def stored_name(self, name: str) -> str:
        """Return the name under which samples have the field that a user calls `name`."""
        return name

    def stem(self, url: str) -> str | None:
        """Return a shard's address without the ending that sidecars replace, if it has one."""
        return None

    def cache_path(self, storage: Storage, url: str, suffix: str) -> str:
        """Return where the user's cache keeps one kind of file about a shard."""
        identity = storage.identity(url)
        parts = [identity, *self._cache_tags()]
        if storage.limits != _DEFAULT_LIMITS:  # what some limits refuse may be fine under others
            parts.append(digest(storage.limits))
        name = ".".join([*parts, suffix])
        return local.cache_folder(_CACHE_FOLDER, identity[:2], name)

    def _cache_tags(self) -> list[str]:
        """Keep the cache entries of formats apart, since one file may be tried as several."""
        return [self.name]


class OffsetFormat(ShardFormat):
    """A format in which each sample has bytes of its own, which an index lists."""

    needs_offsets = True

    lead_bytes: int = 0
    """How many bytes before a member `unpack` needs, to tell that the shard is unchanged."""

    def as_offset_format(self) -> "OffsetFormat":
        return self

    @abc.abstractmethod
    def unpack(self, data: memoryview, start: int, members: Ints) -> list[bytes | DataError]:
        """Return the value of each member, or why there is none.

        Args:
            data: A part of the shard that holds the members and their `lead_bytes`.
            start: Where in the shard `data` begins.
            members: A row for each. Here FIELD is 0 for `WHOLE`, and any other number if not.
        """

    @abc.abstractmethod
    def checks_of(self, values: list[bytes], leads: Iterable[bytes]) -> list[int]:
        """Compute the CHECK of some members. Where the index has another, `unpack` decides."""

    @abc.abstractmethod
    def parse(
        self, keys: list[Any], wholes: list[bytes], limits: Limits
    ) -> list[dict[str, Any] | DataError]:
        """Take apart members whose field is `WHOLE`, and correct the index's `keys` in place."""
