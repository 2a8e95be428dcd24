"""Tells which fields a catalog's first sample has, from its index if that knows."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.outlines import Outline
from shardmix.catalog.shard_start import first_of, glance_at_fields
from shardmix.errors import StorageError, errors_at
from shardmix.storage.base import NotFound, check_size
from shardmix.storage.storage import Storage


def outline_of(catalog: Catalog, shard: int, storage: Storage) -> Outline | None:
    """Return a shard's outline, if it has one in a shared index."""
    return catalog.outlines.find(storage, catalog.origin(shard), catalog.rows[shard])


def refuse_stale_outline(catalog: Catalog, storage: Storage) -> None:
    """Raise `DataError` if the first shard has an outline, and another size than it had then."""
    shard = catalog.first_shard
    indexed_size = int(catalog.rows["size"][shard])
    with contextlib.suppress(StorageError, NotFound), errors_at(catalog.describe_shard(shard)):
        if outline_of(catalog, shard, storage) is not None:
            check_size(indexed_size, storage.stat(catalog.url(shard)).size)


def first_fields(catalog: Catalog, storage: Storage) -> dict[str, Any] | None:
    """Return the first sample's fields, whose values may be empty, or None if it is corrupt."""
    shard = catalog.first_shard
    outline = outline_of(catalog, shard, storage)
    return first_of(glance_at_fields(catalog.format, storage, catalog.url(shard), outline))


def first_fields_of_sides(
    catalog: Catalog, storage: Storage
) -> Callable[[str | None], dict[str, Any]]:
    """Return a function from a join's name, or None for the subset itself, to `first_fields`."""
    sides = {side.join: side for side in catalog.with_joins}

    @functools.cache
    def of_side(join: str | None) -> dict[str, Any]:
        side = sides[join]
        if not side.starts[-1]:
            return {}
        with errors_at(side.describe_shard(side.first_shard)):
            return first_fields(side, storage.with_options(side.storage_options)) or {}

    return of_side
