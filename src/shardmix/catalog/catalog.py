"""A subset's shards with their counts: all that planning and reading need to know up front."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog import shared_index
from shardmix.catalog.listing import Origin, first_with_samples
from shardmix.catalog.merge_check import MergeCheck
from shardmix.catalog.outlines import OutlineFiles
from shardmix.catalog.row_paths import FileNames, Partitions
from shardmix.catalog.value_functions import ValueFunction
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat, Summary
from shardmix.storage.file_sizes import FileSizes
from shardmix.util import urls
from shardmix.util.arrays import Ints, find_runs
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

SUBSETS_AT_ONCE = 16  # are opened in parallel
SHARDS_AT_ONCE = 16  # are asked in parallel for something small, such as their keys

# A join is judged by the partners of so many samples. Those within so many places are near.
_COMPARED_SAMPLES = 2**16
_NEAR = 64
_LARGE_SAMPLE_BYTES = 2**17  # such a sample is worth a request of its own
_UNITS_IN_UNCUT_BLOCK = 12
SMALL_UNIT_BYTES = 2**22  # a reader that has no room to pause in a unit this small takes all of it


def describe_source(subset: str, join: str | None) -> str:
    """Return how messages name a subset, or one of its joins."""
    description = f"subset {printable(subset)!r}"
    return f"{description}, join {printable(join)!r}" if join else description


class DecodeUnit(NamedTuple):
    """The neighbouring samples that must be decoded together, such as Parquet's row groups.

    The first shard stands for all.

    Args:
        samples: How many a unit usually has. It is 0 if any sample can be decoded by itself, so
            that all that is wasted by the unit comes out as 0.
        least_samples: Smaller groups are decoded with their neighbours, up to so many samples.
        file_bytes: What the picked fields of one of its samples take in the file.
        growth: How many times larger those are once decoded than the file's metadata says. It
            counts a value that repeats only once.
        step: A unit starts after every so many samples of a shard. It is 0 if units are irregular.
    """

    samples: int
    least_samples: int
    file_bytes: float
    growth: int
    step: int = 0

    @property
    def uncut_block(self) -> int:
        """The samples in the shortest block that may end inside a unit, and waste its rest."""
        return _UNITS_IN_UNCUT_BLOCK * self.samples

    @property
    def block_step(self) -> int:
        """A block should end after a multiple of so many samples of a shard. If 0, anywhere."""
        return self.step or self.uncut_block


SINGLE_SAMPLES = DecodeUnit(samples=0, least_samples=1, file_bytes=0.0, growth=1)


@dataclass(frozen=True, eq=False)
class Catalog:
    """The shards of one subset of the config, and how many samples each has. It does no I/O.

    Only arrays grow with the number of shards, so that workers can share them instead of copying.
    """

    name: str  # of the subset
    join: str | None  # the name of the subset's join, if these are its shards
    storage_options: Mapping[str, Any]
    url_bytes: NDArray[np.uint8]  # the addresses, concatenated
    url_starts: Ints
    rows: NDArray[Any]  # a record for each shard, of the type `listing.ROW`
    starts: Ints  # each shard's first sample in stored order, and then the total
    origins: list[Origin]
    excluded: Mapping[int, set[str]]  # the keys that a manifest bars, by shard
    damaged: Mapping[int, str]  # the fault of each shard that was indexed only up to it
    format: ShardFormat
    key: (
        str | None
    )  # the column that gives a row its key, or the value that gives a tar's sample one
    sequential: bool  # the access of a new run. A saved state may bring the other
    # Whether it is small, local and has only counts. It is then indexed as it is read, although it
    # has the `sequential` order of a remote copy.
    is_indexed_on_the_way: bool
    seekable: bool  # whether the shards can be entered in the middle, once they have offsets
    unindexed_bytes: int  # about how much of the data has counts, but still needs offsets
    remote: bool  # whether any shard is remote
    local: bool  # whether any shard is local
    piped: bool  # whether any shard is a command's output
    sample_bytes: int  # once decoded. Fields that reading can skip count only if they are picked
    decode_unit: DecodeUnit
    names_digest: str
    outlines: OutlineFiles
    joins: tuple["Join", ...] = ()
    # For tars. It remembers what it has seen, so that each shard is examined once.
    merge_check: MergeCheck | None = None
    functions: Mapping[str, ValueFunction] = field(default_factory=dict)  # the setting `values`
    # If not 0, the shards are token files, and a sample is a stretch of so many tokens.
    stretch_tokens: int = 0
    # The columns that name loose files, each with the folder that those lie below.
    file_folders: Mapping[str, str] = field(default_factory=dict)
    # What was seen of those files by the values that this process has gathered or loaded.
    file_sizes: FileSizes = field(default_factory=FileSizes)
    # Under `format: folder`, its address. The shards then list its files, in the user's cache.
    folder: str | None = None

    @property
    def description(self) -> str:
        """How messages name these shards."""
        return describe_source(self.name, self.join)

    @property
    def small_unit_samples(self) -> int:
        """The samples in a unit of decoding, or 0 if there is none, or it is not small."""
        samples = self.decode_unit.samples
        return samples if samples * self.sample_bytes <= SMALL_UNIT_BYTES else 0

    @property
    def is_always_scanned(self) -> bool:
        """Whether no index could give the bytes of a single sample, so that only cursors can."""
        return not self.format.needs_offsets

    @property
    def is_scanned(self) -> bool:
        """Whether a remote copy would be read by cursors. The order may go by this."""
        return self.sequential or self.is_always_scanned

    @property
    def is_read_from_start(self) -> bool:
        return self.sequential and not self.is_indexed_on_the_way

    @property
    def needs_long_reads(self) -> bool:
        """Whether samples would be cheap only beside their neighbours, if they were remote."""
        return self.is_scanned or self.sample_bytes < _LARGE_SAMPLE_BYTES

    @property
    def is_buffered(self) -> bool:
        """Whether samples are read ahead, and so are cheap only beside their neighbours."""
        return self.remote or self.is_read_from_start or self.is_always_scanned

    @property
    def read_joins(self) -> list["Join"]:
        """The joins whose fields are read, and that do not just serve the selection."""
        return [join for join in self.joins if join.is_read]

    @property
    def with_joins(self) -> list["Catalog"]:
        """This catalog, and then those of its joins."""
        return [self, *(join.catalog for join in self.joins)]

    @property
    def first_shard(self) -> int:
        """The first shard that has samples, which stands for all where only one is examined."""
        return first_with_samples(self.rows)

    @property
    def has_numbered_keys(self) -> bool:
        """Whether the samples have no stored key, and go by their file and their number in it."""
        return not self.format.stores_keys and not self.key

    @functools.cached_property
    def partitions(self) -> Partitions:
        """The columns that the names of its folders give."""
        return Partitions.of(self.addresses() if self.format.follows_hive_layout else [])

    @functools.cached_property
    def _file_names(self) -> FileNames:
        return FileNames.of(self.addresses())

    def key_prefix(self, shard: int) -> str:
        """Return what stands before the number in a numbered key. No two shards have the same."""
        return self._file_names.key_prefix(shard, self.url(shard))

    def addresses(self) -> list[str]:
        return [self.url(shard) for shard in range(len(self.rows))]

    def url(self, shard: int) -> str:
        encoded = self.url_bytes[self.url_starts[shard] : self.url_starts[shard + 1]]
        return encoded.tobytes().decode("utf-8", "surrogateescape")

    def is_local(self, shard: int) -> bool:
        return urls.is_local(self.url(shard))

    def locate(self, samples: Ints) -> tuple[Ints, Ints]:
        """Return each sample's shard and its index there, given its number in stored order."""
        return find_runs(self.starts, samples)

    def describe_shard(self, shard: int) -> str:
        """Return how messages name a shard."""
        if self.folder:
            return self.description
        return f"{self.description}, shard {redact_url(self.url(shard))}"

    def summary(self, shard: int) -> Summary:
        """Return what is known of a shard. Where its length is not, that is an estimate."""
        row = self.rows[["count", "size", "length", "mark", "part"]][shard]
        count, size, length, fingerprint, part = row.tolist()
        return Summary(
            count,
            size,
            length=length if length >= 0 else count * self.sample_bytes,
            mark=f"{fingerprint:016x}",
            index_url=shared_index.offsets_url(self.origin(shard), part),
        )

    def origin(self, shard: int) -> Origin:
        return self.origins[self.rows["origin"][shard]]

    def wrong_count(self, shard: int, found: object) -> DataError:
        """Return the error for a shard that has turned out to hold `found` samples."""
        origin = self.origin(shard)
        if origin.offsets is None:
            source = origin.place
        else:
            source = "its sidecar" if origin.offsets == "sidecar" else "the index"
        return DataError(
            f"it holds {found} samples, but {source} says {self.rows['count'][shard]}. Correct the "
            "count, or run `shardmix index`"
        )


@dataclass(frozen=True, eq=False)
class Join:
    """Other shards with more fields of a catalog's samples, and how each one's partner is found.

    Args:
        missing: The setting of that name.
        partner_shards: The shard that has each shard's partners, if the shards correspond.
        partners: Each sample's partner or -1, unless they are looked up on demand.
        is_read: False if the join serves only the selection.
    """

    name: str
    catalog: Catalog
    missing: str
    partner_shards: Ints | None
    partners: NDArray[np.signedinteger] | None
    is_read: bool = True

    @functools.cached_property
    def is_scattered(self) -> bool:
        """Whether neighbouring samples mostly have their partners far apart."""
        if self.partners is None or self.partner_shards is not None:
            return False
        found = self.partners[:_COMPARED_SAMPLES]
        steps = np.abs(np.diff(found[found >= 0]))
        return bool(len(steps)) and float(np.median(steps)) > _NEAR
