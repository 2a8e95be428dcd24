"""A subset's shards with all their counts: everything that planning and reading need to know up front."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.indexing.merge_check import MergeCheck
from shardmix.catalog.listing import Origin, first_with_samples
from shardmix.catalog.row_paths import FileNames, Partitions
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat, Summary
from shardmix.util import urls
from shardmix.util.arrays import Ints, find_runs
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

SUBSETS_AT_ONCE = 16  # are opened in parallel
SHARDS_AT_ONCE = (
    16  # are asked for something small in parallel, such as their keys or their first bytes
)
_COMPARED, _NEAR = 2**16, 64  # samples


def describe_source(subset: str, join: str | None) -> str:
    return f"subset {printable(subset)!r}" + (f", join {printable(join)!r}" if join else "")


class RowGroups(NamedTuple):
    """What the row groups of some shards are like, going by the first shard."""

    samples: int  # that are usually decoded together
    least_samples: (
        int  # smaller groups are decoded together with their neighbours, up to so many rows
    )
    file_bytes: float  # that the picked columns of a row take in the file
    growth: int  # how many times larger they are once decoded than their footer says, since values repeat


@dataclass(frozen=True, eq=False)
class Catalog:
    """The shards of one subset of the config, and how many samples each has. It is frozen, and does no I/O.

    Only arrays grow with the number of shards, so that workers can share them instead of copying.
    """

    name: str  # of the subset
    join: str | None  # the name of the subset's join, if these are its shards
    storage_options: Mapping[str, Any]
    url_bytes: NDArray[np.uint8]  # the addresses, joined
    url_starts: Ints
    rows: NDArray[Any]  # a record for each shard, of the type `listing.ROW`
    starts: Ints  # each shard's first sample in stored order, and then the total
    origins: list[Origin]
    excluded: Mapping[int, set[str]]
    damaged: Mapping[int, str]  # shards that were indexed only up to some damage
    format: ShardFormat
    key: str | None  # the column that gives a row its key
    sequential: bool  # the access of a new run. A saved state may bring the other
    seekable: bool  # whether the shards can be entered in the middle, once they have offsets
    unindexed_bytes: int  # about how much of the data has counts only
    remote: bool  # whether any shard is
    local: bool  # the same
    piped: bool  # the same, for shards that are a command's output
    sample_bytes: int  # of a `ColumnFormat`, only those of the picked columns count
    groups: RowGroups | None  # for a `ColumnFormat`
    names_digest: str
    joins: tuple["Join", ...] = ()
    merge_check: MergeCheck | None = (
        None  # for tars. It remembers what it has seen, so each shard is looked into once
    )

    @property
    def description(self) -> str:
        """How messages name these shards."""
        return describe_source(self.name, self.join)

    @property
    def is_buffered(self) -> bool:
        """Whether samples are read ahead into a buffer, and so are cheap only beside their neighbours."""
        return self.remote or self.sequential or self.groups is not None

    @property
    def read_joins(self) -> list["Join"]:
        return [join for join in self.joins if join.is_read]

    @property
    def with_joins(self) -> list["Catalog"]:
        return [self, *(join.catalog for join in self.joins)]

    @property
    def first_shard(self) -> int:
        """The first that has samples, which stands for all where one is looked into."""
        return first_with_samples(self.rows)

    @property
    def has_numbered_keys(self) -> bool:
        """Whether its samples are rows without a key column, which go by their file and their number in it."""
        return self.format.has_rows and not self.key

    @functools.cached_property
    def partitions(self) -> Partitions:
        """The columns that its folders' names give. Tars have none."""
        return Partitions.of(self.addresses() if self.format.has_rows else [])

    @functools.cached_property
    def _file_names(self) -> FileNames:
        return FileNames.of(self.addresses())

    def key_prefix(self, shard: int) -> str:
        """Return what stands before the number in a row's numbered key. No two shards have the same."""
        return self._file_names.key_prefix(shard, self.url(shard))

    def addresses(self) -> list[str]:
        return [self.url(shard) for shard in range(len(self.rows))]

    def url(self, shard: int) -> str:
        return (
            self.url_bytes[self.url_starts[shard] : self.url_starts[shard + 1]]
            .tobytes()
            .decode("utf-8", "surrogateescape")
        )

    def is_local(self, shard: int) -> bool:
        return urls.is_local(self.url(shard))

    def locate(self, samples: Ints) -> tuple[Ints, Ints]:
        """The shard of each sample, given by its number in stored order, and its index in that shard."""
        return find_runs(self.starts, samples)

    def describe_shard(self, shard: int) -> str:
        """How messages name a shard."""
        return f"{self.description}, shard {redact_url(self.url(shard))}"

    def summary(self, shard: int) -> Summary:
        """What is known of a shard. Where its length is not, that is an estimate."""
        count, size, length, mark = self.rows[["count", "size", "length", "mark"]][shard].tolist()
        return Summary(
            count,
            size,
            length=length if length >= 0 else count * self.sample_bytes,
            mark=f"{mark:016x}",
        )

    def origin(self, shard: int) -> Origin:
        return self.origins[self.rows["origin"][shard]]

    def wrong_count(self, shard: int, found: object) -> DataError:
        origin = self.origin(shard)
        source = {"index": "the index", "cache": "the index", "sidecar": "its sidecar"}.get(
            origin.offsets or "", origin.place
        )
        return DataError(
            f"it holds {found} samples, but {source} says {self.rows['count'][shard]}. Correct the count, or run "
            "`shardmix index`"
        )


@dataclass(frozen=True, eq=False)
class Join:
    """Other shards with more fields of a catalog's samples, and how a sample's partner is found among them."""

    name: str
    catalog: Catalog
    missing: str  # the setting
    partner_shards: (
        Ints | None
    )  # for each shard, the one that has its partners, if the shards correspond
    partners: (
        NDArray[np.signedinteger] | None
    )  # each sample's partner, or -1. None if they are looked up on demand
    is_read: bool = True  # or else it serves only the selection

    @functools.cached_property
    def is_scattered(self) -> bool:
        """Whether neighbouring samples mostly have their partners far apart."""
        if self.partners is None or self.partner_shards is not None:
            return False
        found = self.partners[:_COMPARED]
        steps = np.abs(np.diff(found[found >= 0]))
        return bool(len(steps)) and float(np.median(steps)) > _NEAR
