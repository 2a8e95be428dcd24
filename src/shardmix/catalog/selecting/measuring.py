"""Applies a `Measure` to all samples of a catalog, whether its values are theirs or a join's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmix.catalog.catalog import Catalog, Join
from shardmix.catalog.selecting import joins
from shardmix.catalog.selecting.shard_loop import each_shard
from shardmix.catalog.selecting.values import Measure, Measured, Values, measure_shard
from shardmix.catalog.selecting.where.conditions import LACKS
from shardmix.storage.storage import Storage


def measure_shards(
    catalog: Catalog, join_name: str | None, measure: Measure, storage: Storage, title: str
) -> Iterator[Measured]:
    """Yield the results of one shard after the other.

    Args:
        catalog: The subset's shards and joins.
        join_name: The join that has the measure's values, or None for the subset itself. A sample
            without a partner there gets `LACKS`.
        measure: Has one value.
        storage: Has the subset's options.
        title: Is shown with the progress.
    """
    join = next((join for join in catalog.joins if join.name == join_name), None)
    of_join = measure_join(join, [measure], storage) if join else []

    def of_shard(shard: int) -> Measured:
        if not catalog.rows["count"][shard]:
            return Measured([_no_results(measure)], unreadable=0)
        if join is None:
            return measure_shard(catalog, shard, storage, [measure])
        partners = joins.partners_in(catalog, join, shard, storage)
        return Measured([of_join[0][partners]], unreadable=0)

    return each_shard(catalog, of_shard, title)


def measure_samples(
    catalog: Catalog, join_name: str | None, measure: Measure, storage: Storage, title: str
) -> NDArray[Any]:
    """Return the results of `measure_shards` as one array, by stored number."""
    results = np.empty(catalog.starts[-1], _no_results(measure).dtype)
    for shard, measured in enumerate(measure_shards(catalog, join_name, measure, storage, title)):
        [results[catalog.starts[shard] : catalog.starts[shard + 1]]] = measured.results
    return results


def _no_results(measure: Measure) -> NDArray[Any]:
    """Return an empty array of the type that a measure gives."""
    return measure.reduce(Values([]))


def measure_join(join: Join, measures: list[Measure], storage: Storage) -> list[NDArray[Any]]:
    """Return each of some measures for all samples of a join.

    Each array ends with one more entry, `LACKS`, which the partner number -1 selects.
    """
    if not measures:
        return []
    other = join.catalog
    storage = storage.with_options(other.storage_options)

    def measure(shard: int) -> list[NDArray[Any]] | None:
        if not other.rows["count"][shard]:
            return None
        return measure_shard(other, shard, storage, measures).results

    by_shard = filter(None, each_shard(other, measure, f"Selecting from {other.description}"))
    no_partner = [np.array([LACKS], np.int8)] * len(measures)
    return [np.concatenate(parts) for parts in zip(*by_shard, no_partner)]


def unreadable_problem(count: int) -> str:
    """Say what is wrong with a shard of which so many samples lie behind corruption."""
    return f"its last {count:,} samples cannot be read"
