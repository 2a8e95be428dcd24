"""Counts how well the stream is mixed, as the places that its samples come from.

A place is a stretch of neighbouring samples that the shuffle keeps together: a block, or the part
of a window that a sequential subset reads from one shard. If similar samples are stored together, a
batch is only as varied as it has places. Lanes share no data, so one lane is counted and stands for
all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmix.mixture.stream_state import StreamState
from shardmix.plan.plan import Batches, Plan
from shardmix.plan.shuffle import STRANDS, window_of
from shardmix.read.shards import Access, ShardTable, sample_ids
from shardmix.util.arrays import Bools, Floats, Ints, ceil_div, find_runs, ranges, runs, starts_of
from shardmix.util.text import first_few

_COUNTED_STEPS = 8
_SEARCHED_ITEMS = 2**15  # of the lane's next ones, among which each subset's window is looked for
_PROBES_PER_PLACE = 12  # random items of a window, which then miss no place but a sliver
_FEWEST_PROBES = 48
_MOST_PROBES = 2**16
_SLACK = 1.5  # Blocks differ in length, and a selection's samples lie at uneven distances.
_NEARLY_ALL = 0.75  # With this part of a subset in the lanes' windows, it is as good as shuffled.
# Mixing is poor with fewer places than this, unless they still give only two samples each.
_ENOUGH_PLACES = 64


@dataclass(frozen=True)
class Mixing:
    """The figures of a plan. The arrays have an entry for each subset.

    Attributes:
        batch_samples: The stored samples in a global batch, on average.
        batch_places: The places that those come from.
        window_places: The places in one lane's window, or 0 for a subset that was not met.
        is_window_full: Whether `shuffle_window` bounds that window, and not the lane's slice.
        step_lanes: How many lanes a global batch comes from.
        step_samples: The samples that a subset has in a global batch which draws from it.
    """

    batch_samples: int
    batch_places: int
    window_places: Ints
    is_window_full: Bools
    step_lanes: int
    step_samples: Floats

    @property
    def poor_subsets(self) -> Ints:
        """The subsets whose part of a global batch can come from only a few places."""
        places = self.window_places * self.step_lanes
        enough = np.minimum(_ENOUGH_PLACES, self.step_samples / 2)
        return np.flatnonzero((places > 0) & (places < enough))


class _Windows(NamedTuple):
    """One shuffle window of each subset that was met."""

    places: Ints
    place_items: Ints  # how long a place is, or 1 if the subset is as good as perfectly shuffled
    is_full: Bools


def count_places(
    state: StreamState, shards: ShardTable, plan: Plan, world: int, steps: int
) -> Mixing | None:
    """Count the places of the next `steps`. Return None if there are none, or no shuffle.

    The `plan` is that of the process which reads the next batch.
    """
    spec = state.mixture.spec
    if not spec.rules.shuffle or not steps:
        return None
    lanes = state.layout.lanes
    repeats = spec.rules.repeats  # Only the first of a batch's copies is counted.
    first = state.position.next
    numbers = range(first, first + steps * world, lanes * repeats)
    distinct_batches = ceil_div(world, repeats)
    step_lanes = min(lanes, distinct_batches)
    lane_batches = ceil_div(distinct_batches, lanes)  # in one step

    batch_items = spec.draws_per_batch * int(spec.items_per_draw.max())
    searched = numbers[: ceil_div(_SEARCHED_ITEMS, batch_items)]
    windows = _windows(shards, plan.batches(searched, with_placement=True))
    counted = numbers[: _COUNTED_STEPS * lane_batches]
    samples, places = _in_batches(shards, plan, counted, lane_batches, windows.place_items)

    step_samples = spec.stored_per_draw * spec.draws_per_batch * distinct_batches
    if not spec.rules.per_subset:
        step_samples = step_samples * spec.largest_shares
    elif not spec.rules.sync_ranks:
        step_samples = step_samples * np.maximum(spec.largest_shares, 1 / distinct_batches)
    return Mixing(
        batch_samples=round(samples * distinct_batches),
        batch_places=round(places * distinct_batches),
        window_places=windows.places,
        is_window_full=windows.is_full,
        step_lanes=step_lanes,
        step_samples=step_samples,
    )


def _windows(shards: ShardTable, batches: Batches) -> _Windows:
    """Count the places in the window of each subset's first item in some batches."""
    placement = batches.placement
    assert placement is not None
    met, first_rows = np.unique(batches.subset, return_index=True)
    position = placement.position.select(first_rows)
    orders = [placement.shuffle.orders[number] for number in position.order.tolist()]
    window, block, size, is_sequential, is_sliced = np.array(
        [(o.sizes.window, o.sizes.block, o.size, o.sequential, o.sliced) for o in orders], np.int64
    ).T
    window = np.where(is_sliced, window, position.length)  # any other pass is shuffled whole
    start, length = window_of(position.place, position.length, window)
    is_perfect = (is_sliced == 0) | (length * shards.layout.lanes >= _NEARLY_ALL * size)
    place_items = np.where(is_sequential, length, block)

    # A window's items come in random order, so evenly spaced ones are a random sample of it. That
    # takes the parts of a first window, which may be split for a quick start, for one.
    shard_counts = np.array([len(order.counts) for order in orders])
    expected = np.where(is_sequential, STRANDS + length * shard_counts // size, length // block)
    probes = np.clip(_PROBES_PER_PLACE * expected, _FEWEST_PROBES, _MOST_PROBES)
    probes = np.where(is_perfect, 0, np.minimum(probes, length))
    row = np.repeat(np.arange(len(met)), probes)
    counts = np.where(is_perfect, length, 0)
    if len(row):
        place = start[row] + ranges(0, probes) * length[row] // probes[row]
        items = placement.shuffle.items_at(position.select(row)._replace(place=place))
        ids = _item_ids(shards, met[row], items)
        counts += np.bincount(row[_first_of_each_place(ids, place_items[row])], None, len(met))

    places, lengths = np.zeros((2, len(shards.subsets)), np.int64)
    windows = _Windows(places, lengths, np.zeros(len(places), bool))
    windows.is_full[met] = position.length > window
    windows.places[met] = counts
    windows.place_items[met] = np.where(is_perfect, 1, place_items)
    return windows


def _item_ids(shards: ShardTable, subset: Ints, items: Ints) -> Ints:
    """Return numbers that are close only for the items of one shard of one subset."""
    counts = np.concatenate([each.counts for each in shards.subsets])
    subset_starts = starts_of(shards.mixture.spec.sizes)
    return sample_ids(*find_runs(starts_of(counts), subset_starts[subset] + items))


def _in_batches(
    shards: ShardTable, plan: Plan, numbers: range, together: int, place_items: Ints
) -> tuple[float, float]:
    """Return the samples and the places for each batch, if so many batches are taken `together`."""
    batches = shards.open_expander().expand(plan.batches(numbers))
    ids = sample_ids(*shards.locate(batches))
    stored_per_sample = (shards.spread / shards.entries)[: len(place_items)]
    stored_per_item = shards.mixture.spec.samples_per_item * stored_per_sample
    place_samples = np.where(place_items > 1, place_items * stored_per_item, 0)[batches.subset]
    step = np.repeat(np.arange(len(numbers)) // together, np.diff(batches.bounds))
    places = 0
    for first, count in zip(*runs(step)):
        rows = slice(first, first + count)
        places += len(_first_of_each_place(ids[rows], place_samples[rows]))
    return len(ids) / len(numbers), places / len(numbers)


def _first_of_each_place(ids: Ints, place_lengths: Ints | Floats) -> Ints:
    """Cover some ids with the fewest stretches, and return the position of each one's lowest id."""
    order = np.argsort(ids, kind="stable")
    reach = np.minimum(_SLACK * place_lengths[order], 2**31).astype(np.int64)
    following = ids[order].searchsorted(ids[order] + reach, "right").tolist()
    firsts = []
    row = 0
    while row < len(following):
        firsts.append(row)
        row = following[row]
    return order[firsts]


def about_mixing(shards: ShardTable, mixing: Mixing) -> Iterator[str]:
    """Say which subsets are poorly mixed, with the cure."""
    by_cure: dict[str, list[int]] = {}
    for subset in mixing.poor_subsets.tolist():
        cure = _cause_and_cure(shards, subset, mixing.is_window_full[subset])
        by_cure.setdefault(cure, []).append(subset)
    for cure, subsets in by_cure.items():
        names = first_few(repr(shards.subsets[subset].name) for subset in subsets)
        worst = min(subsets, key=lambda subset: mixing.window_places[subset])
        places = int(mixing.window_places[worst]) * mixing.step_lanes
        yield (
            f"A global batch takes its samples of {names} from as few as {places:,} "
            f"{'place' if places == 1 else 'places'} in the data, which matters if similar samples "
            f"are stored together. {cure}."
        )


def _cause_and_cure(shards: ShardTable, number: int, is_window_full: bool) -> str:
    subset = shards.subsets[number]
    catalog = subset.catalog
    larger_window = "raise shuffle_window and buffer_bytes"
    if not is_window_full:  # it holds all that the lane reads of the subset in this epoch
        larger_window = "choose a stop rule whose epoch takes more of the subset"
    if shards.layout.is_sequential(subset):
        if catalog.seekable:
            return "The shards are read from their start. Run `shardmix index` and use access: seek"
        return (
            "The shards can be read only from their start. Store them uncompressed and run "
            f"`shardmix index`, write smaller shards, or {larger_window}"
        )
    if catalog.read_joins:
        return "A join keeps long stretches together. Store its fields in the subset's own shards"
    if shards.access[number] == Access.SECTIONS:
        return f"Row groups are kept together. Write smaller row groups, or {larger_window}"
    return f"The shuffle window is short. To lengthen it, {larger_window}"
