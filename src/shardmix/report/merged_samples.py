"""Looks into some tars when a mix is built, so that merged samples and skipped links are refused before training.

Shards that were indexed on first use have all been checked by then, and `shardmix index` lists none that fails. This
is for the others: indexes of earlier versions, and shards that have only counts. Reading checks each of them too.
"""

import contextlib
import itertools

import numpy as np

from shardmix.catalog.catalog import SUBSETS_AT_ONCE, Catalog
from shardmix.catalog.indexing.indexes import open_index
from shardmix.errors import DataError, errors_at
from shardmix.mixture.mixture import Mixture
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.threads import in_order

_LOCAL_SHARDS = (
    128  # whose indexes are looked into in the whole mix, but at least one of each subset
)
_REMOTE_SUBSETS = 8  # whose first shard is looked into, since each costs a request on every rank
_SCANNED_SAMPLES = 4  # of the first shard, if it has no offsets


def refuse_merged_samples(mixture: Mixture) -> None:
    """Raise `ConfigError` for a subset or join whose indexes or first samples show merged samples."""
    monitor = Monitor()
    tars = [
        source
        for catalog in mixture.catalogs
        for source in catalog.with_joins
        if source.merge_check
    ]
    local = [catalog for catalog in tars if not catalog.remote]
    # Building a mix reads no remote shard that it need not, and runs no command just for this.
    remote = [
        catalog for catalog in tars if catalog.remote and _has_offsets(catalog, catalog.first_shard)
    ]

    def look(catalog: Catalog) -> None:
        storage = Storage(catalog.storage_options, mixture.settings, monitor)
        for shard in _spread(catalog, 1 if catalog.remote else max(1, _LOCAL_SHARDS // len(local))):
            with (
                errors_at(catalog.describe_shard(shard)),
                contextlib.suppress(DataError),
            ):  # reading reports it
                _look_into(catalog, shard, storage)

    for catalog in local:
        look(catalog)
    list(in_order(look, remote[:_REMOTE_SUBSETS], SUBSETS_AT_ONCE))
    mixture.opener.traffic.update(monitor.take())


def _has_offsets(catalog: Catalog, shard: int) -> bool:
    return catalog.seekable and catalog.origin(shard).offsets in ("index", "cache")


def _spread(catalog: Catalog, most: int) -> list[int]:
    """Return up to `most` shards with samples, from the first to the last."""
    filled = np.flatnonzero(catalog.rows["count"] > 0)
    return filled[np.linspace(0, len(filled) - 1, min(most, len(filled)), dtype=np.int64)].tolist()


def _look_into(catalog: Catalog, shard: int, storage: Storage) -> None:
    if _has_offsets(catalog, shard):
        open_index(catalog, shard, storage)  # which checks it
        return
    if shard != catalog.first_shard:  # passing a few samples may mean unpacking hours of video
        return
    assert catalog.merge_check is not None
    url = catalog.url(shard)
    with contextlib.closing(catalog.format.glance(storage, url)) as samples:
        for _, fields in itertools.islice(samples, _SCANNED_SAMPLES):
            catalog.merge_check.check_sample(storage, url, tuple(fields))
