"""The samples of any batches of a stream, computed directly from their numbers."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.plan import intervals
from shardmix.plan.buckets import Dealer, Spot
from shardmix.plan.carried import CarriedPasses
from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.passes import Change, Part, Pass
from shardmix.plan.randomness import derive, key_of
from shardmix.plan.scales import Scale
from shardmix.plan.shuffle import STRANDS, Shuffle, Stretch, whole_pass
from shardmix.plan.slices import Slices
from shardmix.plan.spec import SubsetSpec, is_sliced
from shardmix.plan.stop import End
from shardmix.util.arrays import (
    Bools,
    Hashes,
    Ints,
    ceil_div,
    ranges,
    runs,
    split,
    stable_order,
    starts_of,
)

LONG_RUN = 4096  # samples of one pass, from which a call for each pass beats one call with a key for each sample


@dataclass(frozen=True)
class Layout:
    """The lanes and shuffle sizes that the first start resolved. A resume keeps them, whatever machines it runs on."""

    lanes: int
    group_size: int  # the ranks that a step is planned for
    sizes: Mapping[str, tuple[int, int]]  # each subset's shuffle window and block
    sequential: Mapping[str, bool] = field(
        default_factory=dict
    )  # for subsets that keep the access of a saved state

    def is_sequential(self, own: SubsetSpec) -> bool:
        return self.sequential.get(own.name, own.sequential)


@dataclass(frozen=True)
class Batches:
    """Some batches of the global stream. Batch i has the rows bounds[i] to bounds[i + 1]."""

    numbers: Ints
    bounds: Ints
    scales: list[Scale | None]
    subset: Ints
    sample: Ints  # the sample's number among its subset's, which are in stored order
    pad: Bools
    pieces: Ints | None = (
        None  # once packed rows are replaced by their documents: a table as `packing.packed` makes
    )

    def split(self, most: int) -> Iterator["Batches"]:
        """In parts of up to `most` batches."""
        for start in range(0, len(self.numbers), most):
            stop = min(start + most, len(self.numbers))
            rows = slice(self.bounds[start], self.bounds[stop])
            own = (
                self.numbers[start:stop],
                self.bounds[start : stop + 1] - rows.start,
                self.scales[start:stop],
            )
            pieces = None if self.pieces is None else self.pieces[rows]
            yield Batches(*own, self.subset[rows], self.sample[rows], self.pad[rows], pieces)

    def with_samples_for(self, rows: Ints, samples: list[Ints]) -> "Batches":
        """The same batches, with several samples in place of each of some rows."""
        counts = np.ones_like(self.sample)
        counts[rows] = list(map(len, samples))
        subset, sample, pad = (
            self.subset.repeat(counts),
            self.sample.repeat(counts),
            self.pad.repeat(counts),
        )
        starts = starts_of(counts)
        for start, own in zip(starts[rows].tolist(), samples):
            sample[start : start + len(own)] = own
        return replace(self, bounds=starts[self.bounds], subset=subset, sample=sample, pad=pad)


class _Places(NamedTuple):
    """Where samples fall in their subsets' passes. Each array has an entry for each sample."""

    subset: Ints
    passes: Ints
    draw: Ints  # the number of its draw in the pass, among those of all lanes
    lane: Ints
    lane_draw: Ints  # the number of its draw among the lane's in all passes. Only that of a sliced subset counts
    within: Ints  # its place in its draw

    def only(self, rows: Ints | Bools) -> "_Places":
        return _Places._make(column[rows] for column in self)


def _unsorted(values: NDArray[Any], order: Ints) -> NDArray[Any]:
    result = np.empty_like(values)
    result[order] = values
    return result


class Plan:
    """Turns the numbers of global batches into (subset, sample) pairs. It is pure, and keeps nothing to replay.

    It serves the batches `numbers` of the stream that `position` lies in. One process reads one such range.
    """

    def __init__(self, epochs: Epochs, layout: Layout, position: Position, numbers: range) -> None:
        spec, rules = epochs.spec, epochs.rules
        self.numbers = numbers
        self._spec, self._rules, self._lanes = spec, rules, layout.lanes
        self._epoch_draws = epochs.epoch_draws(position)
        self._once = spec.stop.each_once
        stream = (rules.seed, position.generation, -1 if spec.stop.continuous else position.epoch)
        self._keys = np.array([key_of(*stream, name) for name in spec.names], np.uint64)
        self._sizes = [layout.sizes[name] for name in spec.names]
        self._sequential = np.array(list(map(layout.is_sequential, spec.subsets)))
        self._sliced = np.array(
            [
                rules.shuffle
                and own.sample_bytes > 0
                and is_sliced(own.size, own.holds, window, sequential, layout.lanes)
                for own, sequential, (window, _) in zip(spec.subsets, self._sequential, self._sizes)
            ]
        )
        cycle = layout.lanes * rules.repeats
        period = np.arange(cycle // math.gcd(numbers.step, cycle))
        self.owned = np.unique(
            (numbers.start + period * numbers.step) // rules.repeats % layout.lanes
        )
        end = self._epoch_draws.end
        if rules.truncate_repeats and rules.repeats > 1:
            end = End(ceil_div(end.batches, rules.repeats))
        cut = None if spec.stop.continuous else end
        self._slices = Slices(spec, self._epoch_draws.draws, layout.lanes, self.owned, cut)
        self._shuffle = Shuffle(spec.subsets, self._sizes, self._sequential)
        self._dealers = {
            number: Dealer(own, own.batches, 2 * len(self.owned) + 2)
            for number, own in enumerate(spec.subsets)
            if own.batches
        }
        self._ranks_in_step = layout.group_size if rules.sync_ranks else 0  # that share their draws
        self._drawn, self._carried_pass = np.zeros_like(spec.sizes), np.full_like(spec.sizes, -1)
        self._change = position.change
        self._carried: CarriedPasses | None = None
        if position.change:
            self._carry_over(position.change)

    def _carry_over(self, change: Change) -> None:
        """Deal what is left of the unfinished passes to the lanes, by their draws up to the end of each."""
        spec = self._spec
        self._drawn, self._carried_pass, left = change.progress(spec)
        self._carried_size = change.apparent_sizes(spec)
        self._by_lane = self._sliced & (self._lanes > 1)
        carried = np.flatnonzero(self._carried_pass >= 0)
        wanted = {subset: left[subset : subset + 1] for subset in carried.tolist()}
        if len(by_lane := carried[self._by_lane[carried]]):
            passes, sizes = self._carried_pass[by_lane], self._carried_size[by_lane]
            wanted.update(
                zip(by_lane.tolist(), self._slices.lengths(by_lane, passes, sizes, self._lanes)[1])
            )
        if wanted:
            parts = {subset: change.passes[spec.names[subset]].parts for subset in wanted}
            self._carried = CarriedPasses(spec, parts, wanted)

    def window_stretch(self) -> float:
        """How many windows a scan has to have in view. A carried pass keeps its own window, which may last longer."""
        drawn = self._sequential & (self._spec.largest_shares > 0)
        parts = self._change.passes if self._change else {}
        stretches = (
            part.window / self._sizes[subset][0]
            for subset in np.flatnonzero(drawn).tolist()
            for part in parts.get(self._spec.names[subset], Pass()).parts
        )
        # A scan passes the first samples of a row or a batch before it is due, and must have it in view by then.
        reaching = (
            2 + own.reach * (STRANDS if sequential else 1) / window
            for own, sequential, (window, _) in zip(
                self._spec.subsets, self._sequential, self._sizes
            )
            if own.reach and (sequential or own.paused_scans)
        )
        return max([1.0, *stretches, *reaching])

    def chunks(
        self, most_samples: int, first_samples: int | None = None, at_once: int = 1
    ) -> Iterator[Batches]:
        """All batches, several at a time. The chunks start small and grow, so that the first comes quickly.

        Up to `at_once` chunks are planned by one call, whose cost hardly depends on its size while that is small.
        """
        per_batch = int(self._spec.draws_per_batch * self._spec.stored_per_draw.max())
        most = max(1, most_samples // per_batch)
        left, samples = self.numbers, first_samples or most_samples
        while left:
            count = (
                max(1, samples // per_batch)
                if samples < most_samples
                else samples // most_samples * most
            )
            yield from self.batches(left[:count]).split(most)
            left, samples = left[count:], min(8 * samples, most_samples * at_once)

    def batches(self, numbers: range) -> Batches:
        """Any stretch of `self.numbers`."""
        spec, epoch_draws = self._spec, self._epoch_draws
        emitted = np.arange(numbers.start, numbers.stop, numbers.step)
        planned = emitted // self._rules.repeats  # the copies of a batch share its draws
        widths, picks, batch_of_draw, scales = self._draws_of(planned)

        # The work is done with the draws sorted by subset, and `order` puts them back.
        order = stable_order(picks)
        sorted_picks, batch_of_draw = picks.take(order), batch_of_draw.take(order)
        subset = sorted_picks.astype(np.int64)
        before, lane_draw = self._earlier_draws(sorted_picks, batch_of_draw, planned)
        passes, draw = split(before, spec.draws_per_pass[subset])
        pad = (passes > 0) if self._once else np.zeros(len(subset), bool)
        if self._once and not epoch_draws.end.extra:
            pad |= planned[batch_of_draw] >= epoch_draws.end.batches
        lane = (planned % self._lanes).take(batch_of_draw)
        places = _Places(
            subset, passes, draw, lane, lane_draw, within=np.broadcast_to(0, subset.shape)
        )

        if self._rules.per_subset:  # each draw becomes a batch of samples
            samples_per_draw, sizes = spec.samples_per_draw[subset], spec.sizes[subset]
            if self._carried:
                sizes = np.where(self._is_carried(places), self._carried_size[subset], sizes)
            taken = np.minimum(samples_per_draw, sizes - draw * samples_per_draw)
            widths, pad = _unsorted(taken, order), np.repeat(pad, taken)
            order = ranges(starts_of(widths)[order], taken)
            places = _Places._make(np.repeat(column, taken) for column in places)._replace(
                within=ranges(0, taken)
            )

        sample = _unsorted(
            self._samples_after_change(places) if self._carried else self._samples(places), order
        )
        subset = (
            _unsorted(places.subset, order) if self._rules.per_subset else picks.astype(np.int64)
        )
        pad = _unsorted(pad, order) if self._once else pad
        chosen = [
            epoch_draws.scales[scale] if epoch_draws.scales else None for scale in scales.tolist()
        ]
        batches = Batches(emitted, starts_of(widths), chosen, subset, sample, pad)
        if not self._dealers:
            return batches
        in_buckets = np.isin(places.subset, list(self._dealers))
        rows = order[in_buckets]
        return batches.with_samples_for(rows, self._dealt(places.only(in_buckets), sample[rows]))

    def _dealt(self, places: _Places, batch: Ints) -> list[Ints]:
        """The samples of draws of subsets in buckets. Without a shuffle, each is the `batch` itself."""
        dealers = [self._dealers[subset] for subset in places.subset.tolist()]
        if not self._rules.shuffle:
            return [dealer.batches.samples_in(own) for dealer, own in zip(dealers, batch.tolist())]
        carried = self._is_carried(places)
        sliced = ~carried & self._sliced[places.subset]
        kinds = (
            (carried, self._carried_spots),
            (sliced, self._sliced_spots),
            (~carried & ~sliced, self._unsliced_spots),
        )
        spots: dict[int, Spot] = {}
        for rows, find in kinds:
            if rows.any():
                spots.update(zip(np.flatnonzero(rows).tolist(), find(places.only(rows))))
        return [dealer.samples_at(spots[row]) for row, dealer in enumerate(dealers)]

    def _carried_spots(self, places: _Places) -> Iterable[Spot]:
        assert self._carried is not None
        return self._carried.spots(places.subset, *self._carried_places(places))

    def _sliced_spots(self, places: _Places) -> Iterator[Spot]:
        stretch, stride = self._stretch(places), min(1, self._ranks_in_step)
        columns = places.subset, self._pass_keys(places), places.lane_draw, *stretch
        for subset, key, draw, start, length, place in zip(
            *(column.tolist() for column in columns)
        ):
            (window, block), sequential = self._sizes[subset], bool(self._sequential[subset])
            yield Spot(
                key,
                window,
                block,
                sequential,
                start,
                length,
                (draw - place) * stride,
                stride,
                place,
            )

    def _unsliced_spots(self, places: _Places) -> Iterator[Spot]:
        columns = places.subset, self._pass_keys(places), places.passes, places.draw
        for subset, key, number, draw in zip(*(column.tolist() for column in columns)):
            yield Spot.unsliced(
                key,
                int(self._spec.sizes[subset]),
                self._phase(subset, number),
                self._ranks_in_step,
                draw,
            )

    def _pass_keys(self, places: _Places) -> Hashes:
        return derive(self._keys[places.subset], places.passes)

    def _stretch(self, places: _Places) -> Stretch:
        return self._slices.stretch(
            places.subset, places.passes, places.lane, places.lane_draw, places.within
        )

    def _is_carried(self, places: _Places) -> Bools:
        return places.passes == self._carried_pass[places.subset]

    def _phase(self, subset: int, number: int) -> int:
        """How far into a step a pass starts that is not sliced."""
        drawn = number * self._spec.draws_per_pass[subset] - self._drawn[subset]
        return int(drawn % self._ranks_in_step) if self._ranks_in_step else 0

    def _carried_places(self, places: _Places) -> tuple[Ints, Ints]:
        """For samples of carried passes: the lane whose share each is of, and its number among that lane's."""
        subset, by_lane = places.subset, self._by_lane[places.subset]
        draw = np.where(
            by_lane,
            places.lane_draw,
            places.draw - self._drawn[subset] % self._spec.draws_per_pass[subset],
        )
        return places.lane * by_lane, draw * self._spec.samples_per_draw[subset] + places.within

    def _draws_of(self, planned: Ints) -> tuple[Ints, NDArray[Any], NDArray[Any], Ints]:
        """Each batch's number of draws, each draw's subset and its batch among these, and each batch's scale."""
        end = self._epoch_draws.end
        widths, picks, scales = self._epoch_draws.draws.take(planned)
        batch_of_draw: NDArray[Any] = np.repeat(np.arange(len(planned), dtype=np.int32), widths)
        if end.extra and (short := planned == end.batches).any():
            keep = ~short[batch_of_draw] | (ranges(0, widths) < end.extra)
            picks, batch_of_draw = picks[keep], batch_of_draw[keep]
            widths = np.where(short, end.extra, widths)
        return widths, picks, batch_of_draw, scales

    def _earlier_draws(
        self, picks: NDArray[Any], batch_of_draw: NDArray[Any], planned: Ints
    ) -> tuple[Ints, Ints]:
        """How often each draw's subset was drawn before it: in all lanes, and in its own if that matters.

        The draws are sorted by subset, so a batch's draws of one subset form a run, and one count serves the whole run.
        """
        draws = self._epoch_draws.draws
        first, lengths = runs(picks, batch_of_draw)
        subset, batch = picks[first].astype(np.int64), planned[batch_of_draw[first]]
        in_all = ranges(draws.count(subset, batch), lengths)
        if not self._sliced.any():
            return in_all, in_all
        return in_all, ranges(
            draws.count(subset, batch, 0, batch % self._lanes, self._lanes), lengths
        )

    def _samples_after_change(self, places: _Places) -> Ints:
        """`_samples`, where some may belong to a pass that was carried over."""
        assert self._carried is not None
        sample, carried = np.empty_like(places.subset), self._is_carried(places)
        if not carried.all():
            sample[~carried] = self._samples(places.only(~carried))
        if carried.any():
            own = places.only(carried)
            sample[carried] = self._carried.samples(own.subset, *self._carried_places(own))
        return sample

    def _samples(self, places: _Places) -> Ints:
        """The samples at some places: by the lane's own count of draws within its slice, or by the global count."""
        sliced = self._sliced[places.subset]
        if not sliced.any():
            return self._unsliced_samples(places)
        if sliced.all():
            return self._shuffle.samples(
                places.subset, self._pass_keys(places), self._stretch(places)
            )
        sample = np.empty_like(places.subset)
        for rows in (np.flatnonzero(sliced), np.flatnonzero(~sliced)):
            sample[rows] = self._samples(places.only(rows))
        return sample

    def _unsliced_samples(self, places: _Places) -> Ints:
        spec, subset = self._spec, places.subset
        sample = places.draw * spec.samples_per_draw[subset] + places.within
        if not self._rules.shuffle:
            return sample
        spans = runs(subset, places.passes)
        if len(spans[0]) * LONG_RUN > len(sample):
            return whole_pass(sample, spec.sizes[subset], self._pass_keys(places))
        for first, length in zip(*spans):
            own, span = subset[first : first + 1], slice(first, first + length)
            sample[span] = whole_pass(
                sample[span], spec.sizes[own], derive(self._keys[own], places.passes[first])
            )
        return sample

    def passes_at(self, batch: int) -> dict[str, Pass]:
        """Each subset's pass, as it stands before a global batch. The plan must own all lanes."""
        spec, draws, lanes = self._spec, self._epoch_draws.draws, np.arange(self._lanes)
        planned, everyone = ceil_div(batch, self._rules.repeats), np.arange(len(spec.names))
        drawn = draws.count(everyone, planned)
        if self._once:  # the rest is padding
            drawn = np.minimum(drawn, spec.draws_per_pass)
        numbers, in_pass = np.divmod(drawn, spec.draws_per_pass)
        keys, passes = derive(self._keys, numbers).tolist(), {}
        sliced = np.flatnonzero(self._sliced)
        in_lanes = dict(
            zip(sliced.tolist(), draws.count(sliced[:, None], planned, 0, lanes, self._lanes))
        )
        for subset, (own, number) in enumerate(zip(spec.subsets, numbers.tolist())):
            per_draw, shards = int(spec.samples_per_draw[subset]), np.array([[0, len(own.counts)]])
            parts: tuple[Part, ...]
            if self._carried and number == self._carried_pass[subset]:
                used = (
                    in_lanes[subset]
                    if self._by_lane[subset]
                    else (drawn - self._drawn)[subset : subset + 1]
                )
                parts = self._carried.parts_after(subset, used * per_draw)
            elif not in_pass[subset]:
                parts = ()
            elif self._sliced[subset]:
                order = keys[subset], *self._sizes[subset], bool(self._sequential[subset])
                parts = (
                    Part(shards, *order, *self._rest_of_slices(subset, number, in_lanes[subset])),
                )
            else:
                clock = (
                    (self._ranks_in_step, self._phase(subset, number))
                    if own.batches and self._ranks_in_step
                    else ()
                )
                parts = (
                    replace(
                        Part.unsliced(
                            shards, keys[subset], int(in_pass[subset]) * per_draw, own.size
                        ),
                        clock=clock,
                    ),
                )
            passes[own.name] = Pass(number, parts)
        return passes

    def _rest_of_slices(
        self, subset: int, number: int, in_lanes: Ints
    ) -> tuple[Ints, Ints, tuple[int, ...]]:
        """The edges of a pass's slices, the intervals that are left after so many draws in each lane, and its clock."""
        lanes, size = np.arange(self._lanes), self._spec.sizes[subset]
        before, offset, length, cut = self._slices.find(
            np.full_like(lanes, subset), np.full_like(lanes, number), lanes
        )
        start = offset + (in_lanes - before) * self._spec.samples_per_draw[subset]
        edges = np.unique(np.concatenate([offset, offset + cut, offset + length, [size]]))
        end = np.append(
            offset[1:], size
        )  # the last lane gets what no slice holds, such as the rest under drop_last
        clock: tuple[int, ...] = ()
        if self._spec.subsets[subset].batches and self._ranks_in_step:
            lane = offset.searchsorted(edges, "right") - 1
            clock = 1, *(before[lane] + edges - offset[lane]).tolist()
        return edges, intervals.table(start, end - start, lanes), clock
