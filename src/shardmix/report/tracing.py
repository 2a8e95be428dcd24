"""Traces a training step back to its shards and keys, without reading the stream."""

from typing import Any

import numpy as np

from shardmix.catalog import values
from shardmix.catalog.catalog import Catalog
from shardmix.errors import DataError
from shardmix.mixture.cursor import Mix, Run
from shardmix.storage.store import Storage
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url


def step_samples(mix: Mix, run: Run, world: int, step: int) -> list[dict[str, Any]]:
    """The samples of one step on every rank. Steps count from 0, and go on into later epochs.

    Keys come from the offsets. Sequential shards have none, so their names are gathered as a selection's are.
    """
    within = step
    while within >= (steps := mix.steps_left(run, world)):
        within -= steps
        run = mix.settled(run.moved(steps * world), world)
    blend = mix.blend(run.edits)
    numbers = range(run.position.next + within * world, run.position.next + (within + 1) * world)
    batches = mix.plan(run, numbers).batches(numbers)
    ranks = np.repeat(np.arange(world), np.diff(batches.bounds)).tolist()
    rows: list[dict[str, Any]] = []
    by_shard: dict[tuple[Catalog, int], list[dict[str, Any]]] = {}
    for rank, subset, sample, pad in zip(ranks, batches.subset.tolist(), batches.sample.tolist(), batches.pad.tolist()):
        part = blend.parts[subset]
        sample = sample if part.group.samples is None else int(part.group.samples[sample])
        shard = int(part.catalog.starts.searchsorted(sample, "right")) - 1
        place = {"shard": redact_url(part.catalog.url(shard)), "index": sample - int(part.catalog.starts[shard])}
        rows.append({"epoch": run.position.epoch, "rank": rank, "subset": part.name, **place, "pad": pad})
        by_shard.setdefault((part.catalog, shard), []).append(rows[-1])

    def name(job: tuple[Catalog, int]) -> None:
        keys = _keys(*job, Storage(job[0].options, mix.settings), [row["index"] for row in by_shard[job]])
        for row, key in zip(by_shard[job], keys):
            row["key"] = key

    list(in_order(name, list(by_shard), 16, "Looking up keys"))
    return rows


def _keys(catalog: Catalog, shard: int, storage: Storage, indexes: list[int]) -> list[str | None]:
    """None where the shard cannot be read: its address and the sample's index still say where to look."""
    try:
        if catalog.origin(shard).offsets and catalog.seekable:
            opened = catalog.open_index(shard, storage).offsets
            keys = [opened.locate(index, index + 1).keys[0] for index in indexes if index < opened.summary.samples]
            if len(keys) == len(indexes) and all(keys):
                return keys
        found = values.of_shard(catalog, shard, storage, [values.KEY], tolerant=True).columns[values.KEY]
        return [found[index] for index in indexes]
    except (DataError, IndexError):
        return [None] * len(indexes)
