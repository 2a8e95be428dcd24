"""Opens one shard's index from the shared index, another tool's sidecar, or the user's cache."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from shardmix.catalog import shared_index
from shardmix.catalog.catalog import Catalog
from shardmix.catalog.finding import sidecars
from shardmix.catalog.indexing import index_cache
from shardmix.catalog.merge_check import refuse_lost_samples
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
    """Open a shard's index, which is made now if only its count was known.

    Args:
        cached: Wraps the reads of a remote index whose header has to be read.
    """
    index, held_bytes = _find_index(catalog, shard, storage, cached)
    summary = index.summary
    row = catalog.rows[shard]
    if row["mark"] and int(summary.mark, 16) != row["mark"]:
        raise DataError(summary.damage) if summary.damage else changed("other keys or sizes")
    if summary.compression:
        raise ConfigError(
            f"it is {summary.compression} data, which cannot be entered. Set access: sequential"
        )
    refuse_lost_samples(storage, catalog.url(shard), index, catalog.merge_check)

    fault = None
    if summary.damage:
        fault = DataError(summary.damage)
    elif summary.samples != row["count"]:
        fault = catalog.wrong_count(shard, summary.samples)
    return OpenIndex(index, held_bytes, fault)


def _find_index(
    catalog: Catalog, shard: int, storage: Storage, cached: Callable[[ReadRange], ReadRange]
) -> tuple[Offsets, int]:
    """Return the index that the shard's origin has, and the memory that it takes."""
    url = catalog.url(shard)
    row = catalog.rows[shard]
    origin = catalog.origin(shard)
    file = shared_index.offsets_url(origin, int(row["part"]))
    # A folder's rows are read one by one, so a remote index would double the requests.
    if file and (urls.is_local(file) or not catalog.folder):
        read: ReadRange = functools.partial(_read_index, storage, file)
        # Reading a local shard takes the stamp in the header. Others need only what is listed.
        if row["layout"] >= 0 and not urls.is_local(url):
            listed = replace(catalog.summary(shard), layout=origin.layouts[row["layout"]])
            return Offsets(read, listed.samples, storage.limits, listed), 0
        if not urls.is_local(file):
            read = cached(read)
        return Offsets(read, int(row["count"]), storage.limits), 0
    if origin.offsets == "sidecar":
        data = sidecars.index_from(storage, catalog.format, origin.place, url)
        if data:
            return Offsets(in_memory(data), 0, storage.limits), len(data)
    index = index_cache.index_of(storage, catalog.format, url, storage.stat(url), up_to_damage=True)
    assert index is not None
    return index, 0


def _read_index(storage: Storage, file: str, start: int, end: int) -> bytes:
    try:
        return storage.read_range(file, start, end, cached=False)
    except ShardmixError as error:  # the name is made only now, as this runs for every page
        raise type(error)(f"{urls.redact_url(file)}: {error}") from None
