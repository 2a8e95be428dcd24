"""Parquet as a `ShardFormat`. pyarrow is an extra and is slow to import, so it is imported with the first file."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardmix.errors import ConfigError, DataError
from shardmix.formats import suffixes
from shardmix.formats.base import (
    UNKNOWN,
    ColumnFormat,
    RowShard,
    Sample,
    Summary,
    Visit,
    row_key_prefix,
)
from shardmix.formats.offsets import Writer
from shardmix.formats.tables import Columns
from shardmix.storage.base import NotFound, Stat
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Ints
from shardmix.util.extras import require_extra

if TYPE_CHECKING:
    from shardmix.formats.parquet.shard import ParquetShard

_VISITED_BYTES = 2**22  # are decoded at a time
_LEAST_ROW_BYTES = 2**12  # a footer counts a value that repeats only once


class Parquet(ColumnFormat):
    """A file's footer is its index, so ours has only the summary. The mark is a hash of the footer."""

    name = "parquet"
    suffixes = suffixes.PARQUET

    def open(self, storage: Storage, url: str, known: Summary = UNKNOWN) -> "ParquetShard":
        if urls.is_pipe(url):
            raise ConfigError(
                "Parquet is read from its end, so it cannot come from a command. Give its address"
            )
        require_extra("parquet", "Parquet", "pyarrow.parquet")
        from shardmix.formats.parquet.shard import ParquetShard

        return ParquetShard(storage, url, known)

    def glance(self, storage: Storage, url: str) -> Generator[Sample, None, None]:
        shard = self.open(storage, url)
        if shard.summary.samples:
            yield f"{row_key_prefix(url)}0", shard.stand_ins()

    def build_index(
        self,
        storage: Storage,
        url: str,
        stat: Stat,
        visit: Visit | None = None,
        values: bool = False,
    ) -> tuple[Summary, bytes]:
        summary = Summary(0)
        try:
            shard = self.open(storage, url, Summary(-1, stat.size))
            summary = shard.summary
            if visit:
                self._visit_rows(shard, row_key_prefix(url), visit)
        except NotFound:
            raise
        except DataError as error:
            summary = replace(summary, damage=str(error))
        summary = replace(summary, size=stat.size, stamp=stat.stamp)
        return summary, Writer().file(summary)

    def _visit_rows(self, shard: RowShard, prefix: str, visit: Visit) -> None:
        piece_rows = max(
            1, int(_VISITED_BYTES / max(_LEAST_ROW_BYTES, shard.row_bytes(shard.fields)[1]))
        )
        for group, number in enumerate(shard.group_starts[:-1].tolist()):
            for rows in shard.read(range(group, group + 1), shard.fields, piece_rows):
                for row in zip(*map(rows.values, shard.fields)):
                    damage = next((value for value in row if isinstance(value, DataError)), None)
                    visit(f"{prefix}{number}", damage or dict(zip(shard.fields, row)))
                    number += 1

    def numbers_or_codes(self, table: Columns, path: Sequence[str]) -> tuple[Any, Ints | None]:
        from shardmix.formats.parquet.rows import ArrowRows

        assert isinstance(table, ArrowRows)
        return table.numbers_or_codes(path)


PARQUET = Parquet()
