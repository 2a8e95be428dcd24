"""The contract between a file format and the rest of shardmix, which knows no file's layout.

A shard is read in one of two ways. A scan goes through it from its start. Where it can be entered in the middle, its
`ShardIndex` says which bytes hold each field of each sample, a reader fetches them, and the format unpacks the values.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmix.config.storage import Limits
from shardmix.errors import DataError
from shardmix.storage.base import Stat
from shardmix.storage.remote_source import ReadAhead
from shardmix.storage.store import PIECE_BYTES, Storage
from shardmix.util.arrays import Ints

FIELD, OFFSET, SIZE, CHECK = range(4)  # the columns of a table of members. CHECK is the format's own
WHOLE = "/"  # in place of a field: a whole sample, which `ShardFormat.parse` takes apart

Sample: TypeAlias = tuple[str, dict[str, bytes]]  # the key, and the value of each field
ReadRange: TypeAlias = Callable[[int, int], bytes]  # from a start and an end to a file's bytes


@dataclass(frozen=True)
class Summary:
    """What indexing learnt about a shard as a whole."""

    samples: int
    size: int = -1  # of the file
    stamp: str = ""
    length: int = -1  # of the data, after decompression
    compression: str | None = None
    mark: str = "0" * 16  # a hash of the keys and sizes, which a copy of the shard shares
    damage: str | None = None  # why the shard could not be read past its first `samples` samples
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

    def locate(self, first: int, stop: int) -> Extents:
        """The samples from `first` up to `stop`, which are in one block."""


class ShardFormat(Protocol):
    """One way of storing samples in a file."""

    block_samples: int
    """The natural block: so many neighbouring samples are looked up at the price of one."""

    lead_bytes: int
    """The bytes before a member that `unpack` needs, to tell that the shard is still the one that was indexed."""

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

    def build_index(self, storage: Storage, url: str, stat: Stat, tolerant: bool = False) -> bytes:
        """Count and index a shard, as a file for `open_index`. With `tolerant`, damage ends the index."""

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
