"""Works out how much more a first pass under `after` reads, since used samples lie in its way."""

import numpy as np

from shardmix.mixture.items.base import Items
from shardmix.mixture.stream_state import StreamState
from shardmix.read.merging import SELECTION_GAP
from shardmix.read.shards import Access, ShardTable
from shardmix.util.arrays import Floats, Ints, ceil_div, find_runs, starts_of

_MEASURED_UNITS = 2**12


def read_factors(state: StreamState, shards: ShardTable, samples: Ints) -> Floats:
    """Return, for each subset, what is read for each sample over what a whole pass reads for one.

    Args:
        state: The position.
        shards: The mix.
        samples: How many samples of each subset follow. Only those of a first pass cost more.
    """
    factors = np.ones(len(shards.subsets))
    change = state.position.change
    if change is None or not state.mixture.opener.after:
        return factors
    left_of_pass = 1 - state.epochs.used_in_stream(state.position) / state.mixture.spec.sizes
    for number, subset in enumerate(shards.subsets):
        carried = change.passes.get(subset.name)
        if carried and carried.of_unused and left_of_pass[number] > 0:
            share = min(1, left_of_pass[number] * subset.selected.size / max(1, samples[number]))
            factors[number] += share * (_thinning(subset.items, _unit_of(shards, number)) - 1)
    return factors


def _unit_of(shards: ShardTable, subset: int) -> int:
    """Return how many neighbouring samples are read together if any of them is wanted."""
    catalog = shards.subsets[subset].catalog
    access = shards.access[subset]
    if access == Access.LOCAL:
        return 1
    if access == Access.RANGES:
        return max(1, int(SELECTION_GAP / max(1, catalog.sample_bytes)))
    if access == Access.SECTIONS:
        return max(1, catalog.decode_unit.step or catalog.decode_unit.samples)
    return int(catalog.rows["count"].max())


def _thinning(items: Items, unit: int) -> float:
    """Return the samples for each unused one, in those units that have any unused one."""
    assert items.unused
    if items.unused.kept is None:  # used tokens lie in long runs, which are not read
        return 1.0
    catalog = items.catalog
    unit_starts = starts_of(ceil_div(catalog.rows["count"], unit))
    unit_count = int(unit_starts[-1])
    measured = min(unit_count, _MEASURED_UNITS)
    shard, nth = find_runs(unit_starts, np.arange(measured) * unit_count // measured)
    starts = catalog.starts[shard] + nth * unit
    stops = np.minimum(starts + unit, catalog.starts[shard + 1])

    kept = items.unused.kept
    selected = np.zeros(measured, np.int64)
    unused = np.zeros(measured, np.int64)
    for first, stop in zip(items.numbers_from(starts), items.numbers_from(stops)):
        selected += stop - first
        unused += kept.count_below(stop) - kept.count_below(first)
    return float(selected[unused > 0].sum() / unused.sum()) if unused.any() else 1.0
