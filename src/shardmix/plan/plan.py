"""Computes the samples of any batches of a stream directly from the batches' numbers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.plan.draws import Picks
from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.passes import Pass
from shardmix.plan.positions import DrawnItems, PassLocator
from shardmix.plan.randomness import derive
from shardmix.plan.scales import Scale
from shardmix.plan.shuffle import ORDER_VERSION, STRANDS, Order, PassPosition, Shuffle, ShuffleSizes
from shardmix.plan.spec import Rules, SubsetSpec, is_sliced
from shardmix.util.arrays import (
    Bools,
    Ints,
    ceil_div,
    ranges,
    runs,
    sorted_distinct,
    split,
    stable_order,
    starts_of,
)


@dataclass(frozen=True)
class Layout:
    """The lanes and shuffle sizes of a run. A resume keeps them, whatever machines it runs on."""

    lanes: int
    group_size: int  # the number of ranks that a step is planned for
    sizes: Mapping[str, ShuffleSizes]  # by subset
    version: int = ORDER_VERSION  # of the order
    # For the subsets that keep the access of a saved state: whether that is sequential.
    sequential: Mapping[str, bool] = field(default_factory=dict)

    def is_sequential(self, subset: SubsetSpec) -> bool:
        """Return whether the subset's shards are read from their start in this run."""
        return self.sequential.get(subset.name, subset.sequential)


class Placement(NamedTuple):
    """Where the items of some batches fall in their passes, which decides their samples."""

    shuffle: Shuffle
    lane_count: int  # how many lanes the process reads
    position: PassPosition

    def select(self, rows: slice) -> "Placement":
        return self._replace(position=self.position.select(rows))


@dataclass(frozen=True)
class Batches:
    """Some batches of the global stream, as flat arrays with a row for each sample."""

    numbers: Ints  # by batch: its number in the global stream
    bounds: Ints  # batch i has the rows from bounds[i] up to bounds[i + 1]
    scales: list[Scale | None]  # by batch
    subset: Ints
    # The sample's number in its subset. For an item that the reader has yet to expand, such as a
    # packed row, it is the item's number.
    sample: Ints
    pad: Bools  # whether the sample only fills up the last step
    # Which piece of each sample goes where, in columns that such an expansion adds. Until then the
    # table has none.
    pieces: Ints
    placement: Placement | None = None  # is set while there are such items

    def split(self, max_batches: int) -> Iterator["Batches"]:
        """Yield the same batches, up to `max_batches` at a time."""
        for start in range(0, len(self.numbers), max_batches):
            stop = min(start + max_batches, len(self.numbers))
            rows = slice(self.bounds[start], self.bounds[stop])
            yield Batches(
                numbers=self.numbers[start:stop],
                bounds=self.bounds[start : stop + 1] - rows.start,
                scales=self.scales[start:stop],
                subset=self.subset[rows],
                sample=self.sample[rows],
                pad=self.pad[rows],
                pieces=self.pieces[rows],
                placement=self.placement and self.placement.select(rows),
            )


class _Drawn(NamedTuple):
    """The items of some batches. They are sorted by subset, which makes each later step fast."""

    items: DrawnItems
    rows: Ints  # where each item stands in the batches
    subset_by_row: Ints
    is_padding: Bools | None  # by item, or None if the stop rule never pads
    widths: Ints  # by batch: its number of items


class _Located(NamedTuple):
    """Some batches, with the position of each of their items."""

    numbers: Ints
    scale_numbers: Ints
    drawn: _Drawn
    position: PassPosition


def _unsort(values: NDArray[Any], rows: Ints) -> NDArray[Any]:
    """Return the array that has `values[i]` at `rows[i]`."""
    result = np.empty_like(values)
    result[rows] = values
    return result


def _lanes_of(numbers: range, lanes: int, repeats: int) -> Ints:
    """Return the sorted lanes that a range of global batches belongs to, were it endless."""
    cycle = lanes * repeats
    period = np.arange(cycle // math.gcd(numbers.step, cycle))
    return np.unique((numbers.start + period * numbers.step) // repeats % lanes)


def _order_of(subset: SubsetSpec, rules: Rules, layout: Layout) -> Order:
    """Return how a subset is shuffled under a layout."""
    sizes = layout.sizes[subset.name]
    sequential = layout.is_sequential(subset)
    # Under `draws_by_rank`, even a small subset is plenty for the few lanes that draw it.
    lanes = 1 if rules.draws_by_rank else layout.lanes
    sliced = (
        rules.shuffle
        and subset.sample_bytes > 0
        and is_sliced(subset.size, subset.samples_per_item, sizes.window, sequential, lanes)
    )
    places_per_step = subset.places_per_step(sliced, layout.group_size) if rules.sync_ranks else 0
    return subset.order(sizes, layout.version, sequential, sliced, places_per_step)


class Plan:
    """Turns the numbers of global batches into (subset, item) pairs.

    It is a pure function of its arguments, so batches can be asked for in any order.

    Args:
        epochs: The subsets, their draws, and the stop rule.
        layout: The lanes and the shuffle sizes.
        position: Any position of the stream that is planned.
        numbers: The global batches that one process reads, such as ``range(rank, end, world)``.

    Attributes:
        owned_lanes: The lanes that those batches belong to.
        locator: Finds where each draw falls in its pass.
        shuffle: Finds the item that is there.
    """

    def __init__(self, epochs: Epochs, layout: Layout, position: Position, numbers: range) -> None:
        spec = epochs.spec
        self.numbers = numbers
        self.owned_lanes = _lanes_of(numbers, layout.lanes, spec.rules.repeats)
        self._spec = spec
        self._lanes = layout.lanes
        self._change = position.change
        self._epoch_draws = epochs.epoch_draws(position)
        orders = [_order_of(subset, spec.rules, layout) for subset in spec.subsets]
        self.locator = PassLocator(epochs, position, orders, layout.lanes, self.owned_lanes)
        self.shuffle = Shuffle(self.locator.orders, spec.rules.shuffle)
        self._places_items = any(subset.item_span for subset in spec.subsets)

    def batches(self, numbers: range, with_placement: bool = False) -> Batches:
        """Return the batches of any slice of `self.numbers`.

        They have a `placement` if that is asked for, or if their items need one to be expanded.
        """
        return self._batches_of(self._locate(*self._draws_of(numbers)), with_placement)

    def entries_of(self, subset: int, numbers: Ints) -> tuple[Ints, PassPosition]:
        """Return the batch and the position of each item of one subset in some rising batches."""
        is_asked = np.arange(len(self._spec.names)) == subset
        numbers, draws = self._draws_in(numbers, is_asked)
        if not len(numbers):
            return numbers, PassPosition._make([numbers] * len(PassPosition._fields))
        located = self._locate(numbers, draws)
        return numbers.repeat(located.drawn.widths), located.position

    def rest_of_windows(
        self, begun: range, subsets: Bools, samples: int, pieces: int
    ) -> Iterator[Batches]:
        """Yield what some subsets have in the next batches, until their shuffle windows end.

        Batches that have nothing of these subsets are left out.

        Args:
            begun: A slice of `self.numbers`. It has the windows, and the next batches follow it.
            subsets: A flag for each subset. At least one of them is drawn in `begun`.
            samples: About how many samples of all subsets the next batches span at most.
            pieces: Into how many pieces that span is cut.
        """
        located = self._locate(*self._draws_of(begun, subsets))
        windows = sorted_distinct(self._window_keys(located.position))
        following = self.numbers[self.numbers.index(begun[-1]) + 1 :]
        length = ceil_div(samples, self._batch_samples * pieces)
        subsets = subsets.copy()
        for first in range(0, min(len(following), length * pieces), length):
            batch_numbers, draws = self._draws_of(following[first : first + length], subsets)
            if not len(batch_numbers):
                continue
            located = self._locate(batch_numbers, draws)
            subset = located.drawn.items.subset
            going_on = subset[np.isin(self._window_keys(located.position), windows)]
            if len(going_on):
                yield self._batches_of(located)
            subsets[subset] = False
            subsets[going_on] = True

    def _window_keys(self, position: PassPosition) -> Ints:
        """Return a number for the window at each position. A pass that is not sliced has one."""
        sliced = np.array([order.sliced for order in self.shuffle.orders])[position.order]
        window_start, _ = self.shuffle.windows_at(position)
        return derive(position.key, position.start + window_start * sliced).view(np.int64)

    @property
    def _batch_samples(self) -> int:
        """About how many stored samples the largest batch has."""
        return int(self._spec.draws_per_batch * self._spec.stored_per_draw.max())

    def _draws_of(self, numbers: range, subsets: Bools | None = None) -> tuple[Ints, Picks]:
        """Return the numbers and the draws of some batches, or only those with some `subsets`."""
        return self._draws_in(np.arange(numbers.start, numbers.stop, numbers.step), subsets)

    def _draws_in(self, batch_numbers: Ints, subsets: Bools | None) -> tuple[Ints, Picks]:
        # Under `repeats`, the copies of a batch share its draws.
        draws = self._epoch_draws.take(batch_numbers // self._spec.rules.repeats)
        if subsets is None:
            return batch_numbers, draws
        is_chosen = subsets[draws.subsets]
        widths = np.diff(starts_of(is_chosen)[starts_of(draws.widths)])
        kept = np.flatnonzero(widths)
        chosen = Picks(widths[kept], draws.subsets[is_chosen], draws.scales[kept])
        return batch_numbers[kept], chosen

    def _locate(self, batch_numbers: Ints, draws: Picks) -> _Located:
        """Find where the draws of some batches fall in their passes."""
        widths, picks, scale_numbers = draws
        drawn = self._count_draws(batch_numbers // self._spec.rules.repeats, widths, picks)
        if self._spec.rules.per_subset:
            drawn = self._expand_draws(drawn)
        return _Located(batch_numbers, scale_numbers, drawn, self.locator.locate(drawn.items))

    def _batches_of(self, located: _Located, with_placement: bool = False) -> Batches:
        batch_numbers, scale_numbers, drawn, position = located
        items = self.shuffle.items_at(position)

        pad = np.zeros(len(items), bool)
        if drawn.is_padding is not None:
            pad[drawn.rows] = drawn.is_padding
        scales = self._epoch_draws.scales
        placement = None
        if with_placement or self._places_items:
            in_batches = position.select(_unsort(np.arange(len(items)), drawn.rows))
            placement = Placement(self.shuffle, len(self.owned_lanes), in_batches)
        return Batches(
            numbers=batch_numbers,
            bounds=starts_of(drawn.widths),
            scales=[scales[number] if scales else None for number in scale_numbers.tolist()],
            subset=drawn.subset_by_row,
            sample=_unsort(items, drawn.rows),
            pad=pad,
            pieces=np.empty((len(items), 0), np.int64),
            placement=placement,
        )

    def _count_draws(self, numbers: Ints, widths: Ints, picks: NDArray[Any]) -> _Drawn:
        """Count how often each draw's subset was drawn before it, with one item for each draw.

        Args:
            numbers: The batches.
            widths: The number of draws in each batch.
            picks: The subset of each draw.
        """
        draws = self._epoch_draws.draws
        rows = stable_order(picks)
        sorted_picks = picks.take(rows)
        subset = sorted_picks.astype(np.int64)
        batch_index = np.repeat(np.arange(len(numbers), dtype=np.int32), widths).take(rows)

        # A batch's draws of one subset now form a run, and one look-up serves the whole run.
        first, lengths = runs(sorted_picks, batch_index)
        run_subset = subset[first]
        run_batch = numbers[batch_index[first]]
        earlier = ranges(draws.count(run_subset, run_batch), lengths)
        pass_number, nth = split(earlier, self._spec.draws_per_pass.take(subset))
        lane = earlier_in_lane = np.broadcast_to(0, subset.shape)
        if self.locator.has_slices:
            lane = (numbers % self._lanes).take(batch_index)
            counts = draws.count(run_subset, run_batch, 0, lane[first], self._lanes)
            earlier_in_lane = ranges(counts, lengths)

        is_padding = None
        if self._epoch_draws.padding_from is not None:
            is_padding = earlier >= self._epoch_draws.padding_from.take(subset)
            end = self._epoch_draws.end
            if not end.extra:
                is_padding |= numbers[batch_index] >= end.batches
        items = DrawnItems(subset, pass_number, nth, lane, earlier_in_lane)
        return _Drawn(items, rows, picks.astype(np.int64), is_padding, widths)

    def _expand_draws(self, drawn: _Drawn) -> _Drawn:
        """Replace each draw by a whole batch of items, as `batching: per_subset` asks."""
        subset, pass_number, nth_draw, lane, nth_draw_in_lane = drawn.items
        batch_size = self._spec.items_per_draw[subset]
        first_item = nth_draw * batch_size
        counts = np.minimum(batch_size, self.locator.pass_sizes(subset, pass_number) - first_item)
        items = DrawnItems(
            subset=subset.repeat(counts),
            pass_number=pass_number.repeat(counts),
            nth=ranges(first_item, counts),
            lane=lane.repeat(counts),
            nth_in_lane=ranges(nth_draw_in_lane * batch_size, counts),
        )
        widths = _unsort(counts, drawn.rows)
        return _Drawn(
            items=items,
            rows=ranges(starts_of(widths)[drawn.rows], counts),
            subset_by_row=drawn.subset_by_row.repeat(widths),
            is_padding=None if drawn.is_padding is None else drawn.is_padding.repeat(counts),
            widths=widths,
        )

    def chunks(
        self,
        max_samples: int,
        first_samples: int | None = None,
        at_once: int = 1,
        first_batches: Sequence[int] = (),
    ) -> Iterator[Batches]:
        """Yield all batches of `self.numbers`, several at a time.

        Args:
            max_samples: About how many samples a chunk may have. It has at least one batch.
            first_samples: The size of the first chunk, if that should come quickly. Later chunks
                grow to `max_samples`.
            at_once: How many chunks one call of `batches` may plan. The cost of a call hardly
                depends on its size while that is small.
            first_batches: The lengths of some chunks before all those. They count for as long as
                they are shorter than a whole chunk.
        """
        batch_samples = self._batch_samples
        chunk_batches = max(1, max_samples // batch_samples)
        remaining = self.numbers
        for count in first_batches:
            if count >= chunk_batches or not remaining:
                break
            yield self.batches(remaining[:count])
            remaining = remaining[count:]
        samples = first_samples or max_samples
        while remaining:
            whole_chunks = samples // max_samples
            count = whole_chunks * chunk_batches or max(1, samples // batch_samples)
            yield from self.batches(remaining[:count]).split(chunk_batches)
            remaining = remaining[count:]
            samples = min(8 * samples, max_samples * at_once)

    def lookahead_windows(self) -> float:
        """Return how many shuffle windows a scan must look ahead, to know which samples to keep."""
        spec = self._spec
        passes = self._change.passes if self._change else {}
        windows = [1.0]
        for subset, order, share in zip(spec.subsets, self.shuffle.orders, spec.largest_shares):
            window = order.sizes.window
            # A carried pass keeps its old window, which may last longer than the new one.
            if order.sequential and share > 0 and subset.name in passes:
                windows += [part.sizes.window / window for part in passes[subset.name].parts]
            # A scan comes to an item's first samples before the item is due.
            is_spread = subset.item_span * subset.samples_per_item > 1
            if is_spread and (order.sequential or subset.always_scanned):
                strands = STRANDS if order.sequential else 1
                windows.append(2 + subset.item_span * strands / window)
        return max(windows)

    def passes_at(self, batch: int) -> dict[str, Pass]:
        """Return each subset's pass as it stands before a global batch.

        The plan must own all lanes, as one for ``range(0)`` does.
        """
        return self.locator.passes_at(batch)
