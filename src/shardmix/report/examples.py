"""Looks into the catalogs that are read the most, and lets them stand for the others."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from shardmix.catalog.catalog import SUBSETS_AT_ONCE
from shardmix.read.shards import ShardTable
from shardmix.util.arrays import Bools
from shardmix.util.threads import in_order

T = TypeVar("T")

_LOOKED_AT = 32  # catalogs. The others are taken to be like the one with the largest window.


def by_example(
    shards: ShardTable, is_counted: Bools, look_into: Callable[[ShardTable, int], T], default: T
) -> list[T]:
    """Return for each catalog what `look_into` finds, or `default` if no counted source has it."""
    weights = np.bincount(shards.catalog_of, shards.window * is_counted, len(shards.catalogs))
    largest = [number for number in np.argsort(-weights)[:_LOOKED_AT].tolist() if weights[number]]
    results = in_order(lambda number: look_into(shards, number), largest, SUBSETS_AT_ONCE)
    found = dict(zip(largest, results))
    return [
        found.get(number, found[largest[0]]) if weight else default
        for number, weight in enumerate(weights.tolist())
    ]
