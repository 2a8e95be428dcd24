"""A subset's shards with all their counts: everything that planning and reading need to know up front."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.listing import Origin
from shardmix.errors import DataError
from shardmix.formats.base import ShardFormat
from shardmix.util import urls
from shardmix.util.arrays import Ints, find_runs
from shardmix.util.text import printable
from shardmix.util.urls import redact_url

SUBSETS_AT_ONCE = 16  # are opened in parallel


@dataclass(frozen=True, eq=False)
class Catalog:
    """The shards of one subset of the config, and how many samples each has. It is frozen, and does no I/O.

    Only arrays grow with the number of shards, so that workers can share them instead of copying.
    """

    name: str
    storage_options: Mapping[str, Any]
    url_bytes: NDArray[np.uint8]  # the addresses, joined
    url_starts: Ints
    rows: NDArray[Any]  # a record for each shard, of the type `listing.ROW`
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
    piped: bool  # the same, for shards that are a command's output
    sample_bytes: int
    names_digest: str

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
