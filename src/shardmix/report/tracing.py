"""Traces a training step back to its shards and keys, without reading the stream."""

from typing import Any

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE, Catalog
from shardmix.catalog.indexing.indexes import open_index
from shardmix.catalog.selecting import values
from shardmix.errors import DataError
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.packing import LENGTH, ROW, START
from shardmix.read.packed_rows import RowContents
from shardmix.read.shards import ShardTable
from shardmix.storage.base import Monitor
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, places_by_value
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url


def step_samples(
    state: StreamState, latest: Mixture, world: int, step: int
) -> list[dict[str, Any]]:
    """The samples of one step on every rank. Steps count from `state`, and later epochs have the `latest` mixture.

    Keys come from the offsets. Sequential shards have none, so their names are gathered as a selection's are.
    """
    state = state.skipped(step, latest, world).at_next_batch(latest, world)
    mixture, first = state.mixture, state.position.next
    numbers = range(first, first + world)
    batches = state.plan(numbers).batches(numbers)
    shards = ShardTable(mixture, state.layout, Monitor())
    batches = RowContents(shards).documents(batches) if mixture.settings.pack else batches
    (shard, index), names = shards.locate(batches), shards.names_in(batches)
    ranks = np.repeat(np.arange(world), np.diff(batches.bounds))
    rows = [
        {
            "epoch": state.position.epoch,
            "rank": int(ranks[row]),
            "subset": names[row],
            "shard": redact_url(shards.url(int(shard[row]))),
            "index": int(index[row]),
            "pad": bool(batches.pad[row]),
        }
        for row in range(len(shard))
    ]
    if batches.pieces is not None:
        for sample, (row, start, length) in zip(
            rows, batches.pieces[:, [ROW, START, LENGTH]].tolist()
        ):
            sample |= {"row": row} | (
                {"start": start, "stop": start + length} if mixture.settings.token_pack else {}
            )
    config = mixture.settings.model_copy(
        update={"on_error": "substitute"}
    )  # damage may be what is looked for

    def add_keys(visit: tuple[int, Ints]) -> None:
        number, places = visit
        own = shards[number]
        keys = _keys(
            own.catalog,
            own.number,
            Storage(own.catalog.storage_options, config),
            index[places].tolist(),
        )
        for row, key in zip(places.tolist(), keys):
            rows[row]["key"] = key

    list(in_order(add_keys, list(places_by_value(shard)), SHARDS_AT_ONCE, "Looking up keys"))
    return rows


def _keys(catalog: Catalog, shard: int, storage: Storage, indexes: list[int]) -> list[str | None]:
    """None where the shard cannot be read: its address and the sample's index still say where to look."""
    try:
        if catalog.origin(shard).offsets and catalog.seekable and not catalog.format.has_rows:
            opened = open_index(catalog, shard, storage).offsets
            keys = [
                opened.locate(index, index + 1).keys[0]
                for index in indexes
                if index < opened.summary.samples
            ]
            if len(keys) == len(indexes) and all(keys):
                return keys
        found = values.keys_of(catalog, shard, storage)
        return [found[index] for index in indexes]
    except (DataError, IndexError):
        return [None] * len(indexes)
