"""A subset's shards with all their counts: everything that planning and reading need to know up front."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.arrays import Ints
from shardmix.errors import ConfigError, DataError, plain, shown
from shardmix.formats.tar.offsets import Offsets
from shardmix.shards import private, shared
from shardmix.shards.listing import Origin
from shardmix.shards.sidecars import SIDECARS
from shardmix.storage.base import changed
from shardmix.storage.store import Storage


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
    sequential: bool
    remote: bool
    sample_bytes: int
    names_digest: str

    def url(self, shard: int) -> str:
        return (
            self.text[self.text_starts[shard] : self.text_starts[shard + 1]]
            .tobytes()
            .decode("utf-8", "surrogateescape")
        )

    def place(self, shard: int) -> str:
        return f"subset {plain(self.name)!r}, shard {shown(self.url(shard))}"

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

    def offsets(self, shard: int, storage: Storage) -> Offsets:
        """A shard's offsets, made now if only its count was known. They may end early, at damage."""
        url, row, origin = self.url(shard), self.rows[shard], self.origin(shard)
        found = None
        if origin.offsets == "index":
            found = Offsets(storage.read(shared.part_file(origin.place, int(row["part"]), "offsets")))
        elif origin.offsets == "sidecar":
            found = SIDECARS[origin.place].offsets(storage, url)
            if storage.stat(url).size - found.end(storage.limits) > storage.limits.padding_bytes + 512:
                found = None  # there is more in the shard, and only its headers can tell whether that is samples
        found = found or private.offsets_of(storage, url, storage.stat(url), tolerant=True)
        assert found is not None
        if row["mark"] and int(found.summary.mark, 16) != row["mark"]:
            raise DataError(found.summary.damage) if found.summary.damage else changed("other keys or sizes")
        if found.summary.compression:
            raise ConfigError(
                f"it is {found.summary.compression} data, which cannot be entered. Set access: sequential"
            )
        return found
