"""Examines some tars as a mix is built, to refuse merged samples and skipped links before training.

Shards that were indexed on first use have all been checked by then, and `shardmix index` lists none
that fails. This is for the others: indexes of earlier releases, and shards that have only counts.
Reading checks each of them too.
"""

import contextlib
import itertools

import numpy as np

from shardmix.catalog.catalog import SUBSETS_AT_ONCE, Catalog
from shardmix.catalog.first_fields import outline_of
from shardmix.catalog.indexing.indexes import open_index
from shardmix.catalog.shard_start import glance_at_fields
from shardmix.errors import DataError, errors_at
from shardmix.mixture.mixture import Mixture
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.threads import in_order

_LOCAL_SHARDS = 128  # whose indexes are examined in the whole mix, but at least one of each subset
_REMOTE_SUBSETS = 8  # whose first shard is examined, since each costs a request on every rank
_SCANNED_SAMPLES = 4  # of the first shard, if it has no offsets


def refuse_merged_samples(mixture: Mixture) -> None:
    """Raise `ConfigError` for a subset or join whose indexes or first samples show a merge."""
    monitor = Monitor()
    sources = [source for catalog in mixture.catalogs for source in catalog.with_joins]
    tars = [source for source in sources if source.merge_check]
    local = [tar for tar in tars if not tar.remote]
    # Building a mix reads no remote shard that it need not, and runs no command just for this.
    remote = [tar for tar in tars if tar.remote and _has_offsets(tar, tar.first_shard)]

    def examine(catalog: Catalog) -> None:
        storage = Storage(catalog.storage_options, mixture.settings, monitor)
        most_shards = 1 if catalog.remote else max(1, _LOCAL_SHARDS // len(local))
        for shard in _evenly_spaced(catalog, most_shards):
            # Corruption is left for reading to report.
            with errors_at(catalog.describe_shard(shard)), contextlib.suppress(DataError):
                _examine_shard(catalog, shard, storage)

    for catalog in local:
        examine(catalog)
    list(in_order(examine, remote[:_REMOTE_SUBSETS], SUBSETS_AT_ONCE))
    mixture.opener.traffic.update(monitor.take())


def _has_offsets(catalog: Catalog, shard: int) -> bool:
    return catalog.seekable and catalog.origin(shard).offsets in ("index", "cache")


def _evenly_spaced(catalog: Catalog, most: int) -> list[int]:
    """Return up to `most` shards with samples, from the first to the last."""
    filled = np.flatnonzero(catalog.rows["count"] > 0)
    return filled[np.linspace(0, len(filled) - 1, min(most, len(filled)), dtype=np.int64)].tolist()


def _examine_shard(catalog: Catalog, shard: int, storage: Storage) -> None:
    if _has_offsets(catalog, shard):
        open_index(catalog, shard, storage)  # which checks it
        return
    if shard != catalog.first_shard:  # passing a few samples may mean unpacking hours of video
        return
    assert catalog.merge_check is not None
    url = catalog.url(shard)
    outline = outline_of(catalog, shard, storage)
    with contextlib.closing(glance_at_fields(catalog.format, storage, url, outline)) as samples:
        for fields in itertools.islice(samples, _SCANNED_SAMPLES):
            catalog.merge_check.check_sample(storage, url, tuple(fields))
