"""Traces a training step back to its shards and keys, without reading the stream."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from shardmix.catalog.catalog import SHARDS_AT_ONCE, Catalog
from shardmix.catalog.indexing.indexes import open_index
from shardmix.catalog.selecting import token_views
from shardmix.catalog.selecting.sample_set import Runs
from shardmix.catalog.selecting.values import keys_of
from shardmix.errors import DataError
from shardmix.mixture.items.expanding import Expander
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.run_history.spans import PastData, Stream
from shardmix.mixture.stream_state import StreamState
from shardmix.mixture.subsets import MixedSubset
from shardmix.plan.plan import Plan
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, places_by_value
from shardmix.util.threads import in_order
from shardmix.util.urls import redact_url

_Place = tuple[dict[str, Any], Catalog, int]  # a described sample, with its catalog and its shard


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
    state.refuse_if_ended()
    state.check_caps(world)
    stream = Stream(state.epochs, state.layout, state.position)
    return samples_in_step(stream, world, PastData(state.mixture, None))


def samples_in_step(stream: Stream, world: int, data: PastData) -> list[dict[str, Any]]:
    """Return the same for the step at a position, in a plan that need not be the present mix's."""
    epochs, layout, position = stream
    subsets = cast(Sequence[MixedSubset], epochs.spec.subsets)
    numbers = range(position.next, position.next + world)
    expander = Expander([subset.items for subset in subsets], data.lengths_of)
    batches = expander.expand(Plan(epochs, layout, position, numbers).batches(numbers))

    shards = np.empty_like(batches.sample)
    indexes = np.empty_like(batches.sample)
    for number, rows in places_by_value(batches.subset):
        stored = subsets[number].selected.stored(batches.sample[rows])
        shards[rows], indexes[rows] = subsets[number].catalog.locate(stored)
    row_subsets = [subsets[number] for number in batches.subset.tolist()]
    keys = _look_up_keys(data, [subset.catalog for subset in row_subsets], shards, indexes)
    ranks = np.repeat(np.arange(world), np.diff(batches.bounds))
    samples = [
        {
            "epoch": position.epoch,
            "rank": int(ranks[row]),
            "subset": subset.shown_as(int(batches.sample[row])).name,
            "shard": redact_url(subset.catalog.url(int(shards[row]))),
            "index": int(indexes[row]),
            "pad": bool(batches.pad[row]),
            **subset.items.describe_piece(batches.pieces[row]),
            "key": keys.get(row),
        }
        for row, subset in enumerate(row_subsets)
    ]
    places = zip(samples, (subset.catalog for subset in row_subsets), shards.tolist())
    return list(_with_documents(data, places))


def _with_documents(data: PastData, places: Iterable[_Place]) -> Iterator[dict[str, Any]]:
    """Yield some samples, with the documents of stretches of tokens in place of those."""

    def row_of(place: _Place) -> tuple[Catalog, int, int, int | None]:
        sample, catalog, shard = place
        return catalog, shard, sample["rank"], sample.get("row")

    for (catalog, shard, _, _), in_row in itertools.groupby(places, row_of):
        parts = [sample for sample, _, _ in in_row]
        if not catalog.stretch_tokens:
            yield from parts
            continue
        bounds = np.array([[part["start"], part["stop"]] for part in parts])
        offsets = np.array([part["index"] for part in parts]) * catalog.stretch_tokens
        tokens = Runs.of(offsets + bounds[:, 0], offsets + bounds[:, 1])
        yield from (parts[0] | piece for piece in _pieces_in(data, catalog, shard, tokens))


def _pieces_in(data: PastData, catalog: Catalog, shard: int, tokens: Runs) -> list[dict[str, Any]]:
    """Describe the pieces in some of a file's tokens, or else the tokens, if it cannot be read."""
    ranges = list(zip(tokens.firsts.tolist(), tokens.stops.tolist()))
    present = data.present_like(catalog)
    shard = int(data.present_shards(catalog)[shard])
    if present and shard >= 0:
        index = token_views.documents_of(present, shard, data.storage_of(present))
        with contextlib.suppress(DataError), index as documents:
            prefix = present.key_prefix(shard)
            return [
                {"index": number, "start": start, "stop": stop, "key": f"{prefix}{number}"}
                for bounds in ranges
                for number, start, stop in token_views.pieces_in(documents, *bounds)
            ]
    return [{"index": None, "start": start, "stop": stop} for start, stop in ranges]


def _look_up_keys(
    data: PastData, catalogs: list[Catalog], shards: Ints, indexes: Ints
) -> dict[int, str | None]:
    """Return the keys of some samples by their rows, unless the present mix lacks their shards."""
    rows_by_shard = defaultdict(list)
    present = {catalog: data.present_like(catalog) for catalog in dict.fromkeys(catalogs)}
    present_shards = {catalog: data.present_shards(catalog) for catalog in present}
    for row, (catalog, shard) in enumerate(zip(catalogs, shards.tolist())):
        present_catalog = present[catalog]
        present_shard = int(present_shards[catalog][shard])
        if present_catalog and present_shard >= 0 and not catalog.stretch_tokens:
            rows_by_shard[present_catalog, present_shard].append(row)
    # A corrupt sample may be just what the user is looking for.
    tolerant = data.mixture.settings.model_copy(update={"on_error": "substitute"})

    def look_up(catalog_and_shard: tuple[Catalog, int]) -> dict[int, str | None]:
        catalog, shard = catalog_and_shard
        rows = rows_by_shard[catalog_and_shard]
        storage = Storage(catalog.storage_options, tolerant)
        return dict(zip(rows, _keys_in_shard(catalog, shard, storage, indexes[rows].tolist())))

    by_shard = in_order(look_up, list(rows_by_shard), SHARDS_AT_ONCE, "Looking up keys")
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
