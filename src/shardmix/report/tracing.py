"""Traces a training step back to its shards and keys, without reading the stream."""

from typing import Any

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE, Catalog
from shardmix.catalog.indexing.indexes import open_index
from shardmix.catalog.selecting.values import keys_of
from shardmix.errors import DataError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import StreamState
from shardmix.read.shards import ShardTable
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, places_by_value
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url


def step_samples(
    state: StreamState, latest: Mixture, world: int, step: int
) -> list[dict[str, Any]]:
    """Return where each sample of one step comes from, on every rank.

    Args:
        state: The position from which steps are counted.
        latest: The mixture of later epochs.
        world: The number of ranks.
        step: The step to trace.
    """
    state = state.skipped(step, latest, world).at_next_batch(latest, world)
    numbers = range(state.position.next, state.position.next + world)
    shards = ShardTable(state.mixture, state.layout, Monitor())
    batches = shards.open_expander().expand(state.plan(numbers).batches(numbers))
    shard, index = shards.locate(batches)
    names = shards.names_in(batches)
    keys = _look_up_keys(shards, shard, index)
    ranks = np.repeat(np.arange(world), np.diff(batches.bounds))
    return [
        {
            "epoch": state.position.epoch,
            "rank": int(ranks[row]),
            "subset": names[row],
            "shard": redact_url(shards.url(int(shard[row]))),
            "index": int(index[row]),
            "pad": bool(batches.pad[row]),
            **shards.subsets[subset].items.describe_piece(batches.pieces[row]),
            "key": keys[row],
        }
        for row, subset in enumerate(batches.subset.tolist())
    ]


def _look_up_keys(shards: ShardTable, shard: Ints, index: Ints) -> dict[int, str | None]:
    """Return the key of each sample, by its place in the arrays."""
    # A corrupt sample may be just what the user is looking for.
    tolerant = shards.settings.model_copy(update={"on_error": "substitute"})

    def look_up(shard_and_rows: tuple[int, Ints]) -> dict[int, str | None]:
        number, rows = shard_and_rows
        found = shards[number]
        storage = Storage(found.catalog.storage_options, tolerant)
        keys = _keys_in_shard(found.catalog, found.number, storage, index[rows].tolist())
        return dict(zip(rows.tolist(), keys))

    by_shard = in_order(look_up, list(places_by_value(shard)), SHARDS_AT_ONCE, "Looking up keys")
    return {row: key for keys in by_shard for row, key in keys.items()}


def _keys_in_shard(
    catalog: Catalog, shard: int, storage: Storage, indexes: list[int]
) -> list[str | None]:
    """Return some samples' keys, from the shard's index or else as a selection would gather them.

    They are None if the shard cannot be read. Its address and the indexes still say where to look.
    """
    try:
        has_stored_keys = catalog.format.stores_keys and not catalog.key
        if catalog.origin(shard).offsets and catalog.seekable and has_stored_keys:
            shard_index = open_index(catalog, shard, storage).offsets
            if max(indexes) < shard_index.summary.samples:
                keys = [shard_index.locate(index, index + 1).keys[0] for index in indexes]
                if all(keys):
                    return keys
        all_keys = keys_of(catalog, shard, storage)
        return [all_keys[index] for index in indexes]
    except (DataError, IndexError):
        return [None] * len(indexes)
