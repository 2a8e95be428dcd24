"""Opens the index of one shard, wherever it is: the shared index, another tool's sidecar, or the user's cache."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.finding import sidecars
from shardmix.catalog.indexing import index_cache, shared_index
from shardmix.catalog.indexing.merge_check import refuse_lost_samples
from shardmix.errors import ConfigError, DataError, ShardmixError
from shardmix.formats.base import ReadRange, in_memory
from shardmix.formats.offsets import Offsets
from shardmix.storage.base import changed
from shardmix.storage.storage import Storage
from shardmix.util import urls


class OpenIndex(NamedTuple):
    """A shard's index, ready to locate samples."""

    offsets: Offsets
    held_bytes: int  # of memory, if the index is no file that can be read in parts
    fault: DataError | None  # why it has other samples than the catalog counts


def open_index(
    catalog: Catalog,
    shard: int,
    storage: Storage,
    cached: Callable[[ReadRange], ReadRange] = functools.cache,
) -> OpenIndex:
    """A shard's index, which is made now if only its count was known. `cached` wraps the reads of a remote one."""
    url, row, origin = catalog.url(shard), catalog.rows[shard], catalog.origin(shard)
    index, held, count = None, 0, int(row["count"])
    if origin.offsets == "index":
        file = shared_index.part_file(origin.place, int(row["part"]), "offsets")
        read: ReadRange = functools.partial(_read_index, storage, file)
        index = Offsets(read if urls.is_local(file) else cached(read), count, storage.limits)
    elif origin.offsets == "sidecar" and (
        data := sidecars.index_from(storage, catalog.format, origin.place, url)
    ):
        index, held = Offsets(in_memory(data), 0, storage.limits), len(data)
    index = index or index_cache.index_of(
        storage, catalog.format, url, storage.stat(url), up_to_damage=True
    )
    assert index is not None
    summary = index.summary
    if row["mark"] and int(summary.mark, 16) != row["mark"]:
        raise DataError(summary.damage) if summary.damage else changed("other keys or sizes")
    if summary.compression:
        raise ConfigError(
            f"it is {summary.compression} data, which cannot be entered. Set access: sequential"
        )
    refuse_lost_samples(storage, url, index, catalog.merge_check)
    if summary.damage:
        return OpenIndex(index, held, DataError(summary.damage))
    return OpenIndex(
        index,
        held,
        None if summary.samples == count else catalog.wrong_count(shard, summary.samples),
    )


def _read_index(storage: Storage, file: str, start: int, end: int) -> bytes:
    try:
        return storage.read_range(file, start, end, cached=False)
    except ShardmixError as error:  # the name is made only now, as this runs for every page
        raise type(error)(f"{urls.redact_url(file)}: {error}") from None
