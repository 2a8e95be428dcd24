"""A subset's shards with all their counts: everything that planning and reading need to know up front."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog import index_cache, shared_index
from shardmix.catalog.listing import Origin
from shardmix.catalog.sidecars import SIDECARS
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.formats.base import ReadRange, ShardFormat, ShardIndex
from shardmix.storage.base import changed
from shardmix.storage.store import Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

SUBSETS_AT_ONCE = 16  # are opened in parallel


class OpenIndex(NamedTuple):
    """A shard's index, ready to locate samples."""

    offsets: ShardIndex
    held_bytes: int  # of memory, if the index is no file that can be read in parts
    fault: DataError | None  # why it has other samples than the catalog counts


@dataclass(frozen=True, eq=False)
class Catalog:
    """Only arrays grow with the number of shards, so that workers can share them instead of copying."""

    name: str
    options: Mapping[str, Any]
    text: NDArray[np.uint8]  # the addresses, joined
    text_starts: Ints
    rows: NDArray[Any]
    starts: Ints  # each shard's first sample in stored order, and then the total
    origins: list[Origin]
    excluded: Mapping[int, set[str]]
    damaged: Mapping[int, str]  # shards that were indexed only up to some damage
    format: ShardFormat
    sequential: bool  # the access of a new run. A saved state may bring the other
    seekable: bool  # whether the shards can be entered in the middle, once they have offsets
    unindexed_bytes: int  # about how much of the data has counts only
    remote: bool  # whether any shard is
    local: bool  # the same
    sample_bytes: int
    names_digest: str

    def url(self, shard: int) -> str:
        return (
            self.text[self.text_starts[shard] : self.text_starts[shard + 1]]
            .tobytes()
            .decode("utf-8", "surrogateescape")
        )

    def place(self, shard: int) -> str:
        return f"subset {printable(self.name)!r}, shard {redact_url(self.url(shard))}"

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

    def open_index(
        self, shard: int, storage: Storage, cached: Callable[[ReadRange], ReadRange] = functools.cache
    ) -> OpenIndex:
        """A shard's index, which is made now if only its count was known. `cached` wraps the reads of a remote one."""
        url, row, origin = self.url(shard), self.rows[shard], self.origin(shard)
        index, held, count = None, 0, int(row["count"])
        if origin.offsets == "index":
            file = shared_index.part_file(origin.place, int(row["part"]), "offsets")
            read: ReadRange = functools.partial(_read_index, storage, file)
            index = self.format.open_index(read if urls.is_local(file) else cached(read), count, storage.limits)
        elif origin.offsets == "sidecar":
            index, held = SIDECARS[origin.place].index_of(storage, url)
        index = index or index_cache.index_of(storage, url, storage.stat(url), tolerant=True)
        assert index is not None
        summary = index.summary
        if row["mark"] and int(summary.mark, 16) != row["mark"]:
            raise DataError(summary.damage) if summary.damage else changed("other keys or sizes")
        if summary.compression:
            raise ConfigError(f"it is {summary.compression} data, which cannot be entered. Set access: sequential")
        if summary.damage:
            return OpenIndex(index, held, DataError(summary.damage))
        return OpenIndex(index, held, None if summary.samples == count else self.wrong_count(shard, summary.samples))


def _read_index(storage: Storage, file: str, start: int, end: int) -> bytes:
    try:
        return storage.read_range(file, start, end, cached=False)
    except ShardmixError as error:  # the name is made only now, as this runs for every page
        raise type(error)(f"{redact_url(file)}: {error}") from None
