"""Tells which fields a catalog's first sample has, from its index if that knows."""

import contextlib
from typing import Any

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.outlines import Outline
from shardmix.catalog.shard_start import glance_at_fields
from shardmix.errors import DataError, StorageError, errors_at
from shardmix.storage.base import NotFound, changed
from shardmix.storage.storage import Storage


def outline_of(catalog: Catalog, shard: int, storage: Storage) -> Outline | None:
    """Return a shard's outline, if it has one in a shared index."""
    return catalog.outlines.find(storage, catalog.origin(shard), catalog.rows[shard])


def refuse_stale_outline(catalog: Catalog, storage: Storage) -> None:
    """Raise `DataError` if the first shard has an outline, and another size than it had then."""
    shard = catalog.first_shard
    indexed_size = int(catalog.rows["size"][shard])
    with contextlib.suppress(StorageError, NotFound), errors_at(catalog.describe_shard(shard)):
        if outline_of(catalog, shard, storage) is None:
            return
        size = storage.stat(catalog.url(shard)).size
        if min(size, indexed_size) >= 0 and size != indexed_size:
            raise changed(f"{indexed_size} bytes then, {size} now")


def first_fields(catalog: Catalog, storage: Storage) -> dict[str, Any] | None:
    """Return the first sample's fields, whose values may be empty.

    A corrupt shard gives None, since reading reports the corruption.
    """
    shard = catalog.first_shard
    outline = outline_of(catalog, shard, storage)
    samples = glance_at_fields(catalog.format, storage, catalog.url(shard), outline)
    with contextlib.suppress(DataError), contextlib.closing(samples):
        return next(samples, {})
    return None
