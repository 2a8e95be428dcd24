"""The contract between a file format and the rest of shardmix, which knows no file's layout.

A shard is read in one of two ways. A scan goes through it from its start. Where it can be entered in the middle, its
`ShardIndex` says which bytes hold each field of each sample, a reader fetches them, and the format unpacks the values.
"""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.storage.base import Stat
from shardmix.storage.remote_source import ReadAhead
from shardmix.storage.storage import PIECE_BYTES, Storage
from shardmix.util.arrays import Ints

FIELD, OFFSET, SIZE, CHECK = range(4)  # the columns of a table of members. CHECK is the format's own
WHOLE = "/"  # in place of a field: a whole sample, which `ShardFormat.parse` takes apart
REPEATED = "repeated files, skipped"  # the note of a `Summary` whose damage may have cost only those

Sample: TypeAlias = tuple[str, dict[str, bytes]]  # the key, and the value of each field
ReadRange: TypeAlias = Callable[[int, int], bytes]  # from a start and an end to a file's bytes
Visit: TypeAlias = Callable[[str, dict[str, bytes]], None]  # is shown a sample's key and values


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


class Extents(NamedTuple):
    """Where some neighbouring samples lie in their shard. A member is one field of one sample."""

    keys: NDArray[np.object_]
    widths: Ints  # each sample's number of members
    members: Ints  # a row for each, with its field as a number in `ShardIndex.fields`


class ShardIndex(Protocol):
    """The index of one shard. It holds little itself, and reads the rest as it is asked."""

    summary: Summary
    fields: list[str]
    file_size: int

    def locate(self, first: int, stop: int) -> Extents:
        """The samples from `first` up to `stop`, which are in one page."""

    def is_whole(self) -> bool:
        """Whether the index's file is complete and undamaged. This reads all of it."""


class Sidecar(NamedTuple):
    """A file that another tool leaves beside each shard. Its functions raise ValueError for a damaged one."""

    suffix: str  # follows the shard's `stem`
    count: Callable[[bytes], int]  # from the file to the shard's number of samples
    # From the file and the shard's size to an index for `open_index`, or to None if that would not cover the shard.
    to_index: Callable[[bytes, int, Limits], bytes | None] | None = None


class ShardFormat(Protocol):
    """One way of storing samples in a file."""

    suffixes: tuple[str, ...]
    """The endings by which its shards are told from other files, in lower case."""

    sidecars: tuple[Sidecar, ...]
    """Other tools' indexes of its shards, the most trusted first."""

    losses: Mapping[str, str]
    """The notes of a `Summary` which mean that data was left out, each with its cure."""

    index_version: int
    """The version of the indexes that it builds."""

    page_samples: int
    """The natural unit of its index: so many neighbouring samples are looked up at the price of one."""

    lead_bytes: int
    """The bytes before a member that `unpack` needs, to tell that the shard is still the one that was indexed."""

    def stem(self, url: str) -> str | None:
        """A shard's address without its ending, or None if it has no ending that sidecars replace."""

    def scan(
        self,
        storage: Storage,
        url: str,
        *,
        size: int = -1,
        values: bool = True,
        piece: int = PIECE_BYTES,
        ahead: ReadAhead | None = None,
    ) -> Generator[Sample, None, None]:
        """A shard's samples from its start, with empty values unless `values`. The rest is `Storage.open`'s."""

    def build_index(
        self, storage: Storage, url: str, stat: Stat, visit: Visit | None = None, values: bool = False
    ) -> tuple[Summary, bytes]:
        """Count and index a shard, as a file for `open_index`. Damage ends the index, and stands in its summary.

        `visit` is shown each sample on the way, with empty values unless `values`.
        """

    def open_index(self, read: ReadRange, samples: int, limits: Limits) -> ShardIndex:
        """The index in the file that `read` reads, of a shard that should hold `samples`."""

    def unpack(self, data: memoryview, start: int, members: Ints) -> list[bytes | DataError]:
        """The value of each member, or why there is none, from a shard's `data` that begins at byte `start`.

        Here a member's FIELD is 0 if it is `WHOLE`, and any other number if not.
        """

    def leads_match(self, leads: list[bytes], checks: list[int]) -> bool:
        """A quick test that members' bytes are their values as they stand. If it fails, `unpack` decides."""

    def parse(self, data: bytes, limits: Limits) -> Sample:
        """Take apart a member whose field is `WHOLE`."""
