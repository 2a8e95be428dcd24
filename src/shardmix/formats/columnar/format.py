"""The `ShardFormat` of files that store groups of rows column by column, through pyarrow."""

import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from shardmix.errors import ConfigError
from shardmix.formats.base import UNKNOWN, ShardFormat, ShardIndexer, Summary
from shardmix.formats.cursor import ScanOptions, ShardCursor
from shardmix.formats.offsets import encode_index
from shardmix.formats.tables import Columns
from shardmix.storage.base import Stat
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints
from shardmix.util.extras import require_extra

if TYPE_CHECKING:
    from shardmix.formats.columnar.shard import ColumnarShard
    from shardmix.formats.columnar.table import ArrowTable


class ColumnarFormat(ShardFormat):
    """A format whose files say themselves where their rows lie, so our index has no offsets.

    Args:
        name: What the setting `format` calls it.
        suffixes: How the names of its shards end.
        shard_class: Its `ColumnarShard`, as ``module:class``. That is imported with the first
            file, since pyarrow is an extra and is slow to import.
    """

    reads_fields_separately = True
    fingerprint_covers_order = False  # it is a hash of the file's metadata

    def __init__(self, name: str, suffixes: tuple[str, ...], shard_class: str) -> None:
        self.name = name
        self.suffixes = suffixes
        self._shard_class = shard_class

    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> "ColumnarShard":
        title = self.name.capitalize()
        if urls.is_pipe(url):
            raise ConfigError(
                f"{title} is read by ranges, so it cannot come from a command. Give its address"
            )
        require_extra("parquet", title, "pyarrow.parquet")
        return pkgutil.resolve_name(self._shard_class)(self, storage, url, known)

    def indexer(self, storage: Storage, url: str, stat: Stat) -> ShardIndexer:
        return _MetadataIndexer(self, storage, url, stat)

    def numbers_or_codes(self, table: Columns, path: Sequence[str]) -> tuple[Any, Ints | None]:
        return cast("ArrowTable", table).numbers_or_codes(path)


class _MetadataIndexer(ShardIndexer):
    """Takes all from opening the shard, and reads rows only for a caller who wants to see them."""

    def __init__(
        self, shard_format: ColumnarFormat, storage: Storage, url: str, stat: Stat
    ) -> None:
        super().__init__(storage, url, stat)
        self._format = shard_format
        self._shard: ColumnarShard | None = None

    def _cursors(self, options: ScanOptions) -> Iterator[ShardCursor]:
        known = Summary(-1, self._stat.size, self._stat.stamp)
        self._shard = self._format.open(self._storage, self._url, known)
        if options.pick(self._shard.fields):
            # With a cursor for each group, an error names the one that is corrupt.
            for start in dict.fromkeys(self._shard.entry_points[:-1].tolist()):
                yield self._shard.cursor(options, start, start + 1)

    def finish(self) -> tuple[Summary, bytes]:
        summary = Summary(0)
        if self._shard:
            summary = replace(self._shard.summary, group_rows=_group_rows(self._shard.entry_points))
        corruption = self._corruption or summary.damage
        summary = replace(summary, size=self._stat.size, stamp=self._stat.stamp, damage=corruption)
        return summary, encode_index(summary, self._shard.index_pages() if self._shard else [])


def _group_rows(entry_points: Ints) -> int:
    """Return what `Summary.group_rows` says."""
    rows = np.diff(entry_points).tolist()
    is_regular = rows and len(set(rows[:-1])) <= 1 and rows[-1] <= rows[0]
    return rows[0] if is_regular else 0
