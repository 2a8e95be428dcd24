"""Answers questions about the steps that a run has taken, from its history."""

import bisect
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import token_views
from shardmix.catalog.selecting.key_search import find_key
from shardmix.catalog.selecting.sample_set import Runs
from shardmix.errors import ConfigError, StateError
from shardmix.mixture.items.base import Items
from shardmix.mixture.items.expanding import Expander
from shardmix.mixture.items.stretch_rows import StretchRows
from shardmix.mixture.mark import Mark
from shardmix.mixture.mixture import Mixture, configured_name
from shardmix.mixture.run_history.file import HistoryFile
from shardmix.mixture.run_history.numbering import Numbering
from shardmix.mixture.run_history.spans import PastData, RecordedSpan, Span, Stream
from shardmix.mixture.subsets import MixedSubset
from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.passes import Part
from shardmix.plan.pools import Filler
from shardmix.plan.shuffle import Order
from shardmix.plan.tracing import Tracer
from shardmix.report.tracing import samples_in_step
from shardmix.util.arrays import Ints, ceil_div
from shardmix.util.text import printable, suggest

_POINTS_IN_SERIES = 300
_FEWEST_STEPS_IN_POINT = 10  # fewer would show only the noise of the draws
_EARLIER_CONFIG = "`shardmix plan --history --key` can trace it with the config of that time"


class Untraced(NamedTuple):
    """Some steps of which nothing can be said, and why."""

    steps: range
    reason: str

    def __str__(self) -> str:
        last = self.steps.stop - 1
        return f"steps {self.steps.start:,} to {last:,} cannot be traced: {self.reason}"


class Trace(NamedTuple):
    """The rising steps that had a sample. More may be among those that are `untraced`."""

    steps: list[int]
    untraced: list[Untraced]


class _Taken(NamedTuple):
    """A span, and the steps of it that are in the run's past."""

    span: Span
    steps: range


class Past:
    """The steps that have led to a mark. Those that a resume has taken back are not among them.

    Args:
        mixture: The present mix. Its settings may be others than those of any span.
        mark: Where the run stands.
        file: The history, if there is one. It must have been scanned.
        kept: The spans that are in memory, by their ids.
        since: The first step that is asked about.

    Attributes:
        so_far: All the steps up to the mark. Like all that are passed or returned, they go by the
            spans' `Numbering`.
    """

    def __init__(
        self,
        mixture: Mixture,
        mark: Mark,
        file: HistoryFile | None,
        kept: Mapping[str, Span],
        since: int = 0,
    ) -> None:
        self._data = PastData(mixture, file)
        self._end = mark.step
        self._taken: list[_Taken] = []
        reason = "the run went on from a state or a file of used samples that had no history"
        numbering = Numbering()  # of the earliest span that was found
        while mark.span is not None:
            if mark.span in kept:
                span = kept[mark.span]
            elif file and file.has("span", mark.span):
                span = RecordedSpan(file, mark.span, self._data)
                if not span.follows.delivered_until <= span.follows.step < mark.delivered_until:
                    raise file.corrupt("its steps are out of order")
            else:
                reason = f"{file.description} lacks them" if file else reason
                break
            numbering = span.numbering
            first = max(numbering.first_step_of(since), span.follows.step)
            if first >= mark.delivered_until:
                break
            self._taken.append(_Taken(span, range(first, mark.delivered_until)))
            mark = span.follows
        latest = self._taken[0].span.numbering if self._taken else numbering
        self.so_far = range(latest.first, latest.number_of(self._end - 1) + 1)
        self._taken.reverse()
        if file is None:
            reason = "this Loader does not know them. Pass it history=FILE from the start of a run"
        last_unknown = numbering.number_of(mark.delivered_until - 1)
        unknown = range(max(since, numbering.first), last_unknown + 1)
        self._untraced = [Untraced(unknown, reason)] if unknown else []

    def stored_with_key(self, subset: str, key: str) -> tuple[Catalog, Ints]:
        """Return a subset's present shards, and those of their samples that have a key."""
        settings = self._data.mixture.settings
        name = configured_name(settings, subset)
        catalog = self._data.present_catalog(name) if name else None
        if catalog is None:
            hint = suggest(subset, settings.subsets)
            raise ConfigError(f"no subset {printable(subset)!r}. {hint}")
        storage = self._data.storage_of(catalog)
        catalog = token_views.view_for_key(catalog, key, storage)
        return catalog, find_key(catalog, key, storage)

    def steps_of(self, subset: str, key: str) -> Trace:
        """Return the steps in which any rank had a sample with this key."""
        catalog, stored = self.stored_with_key(subset, key)
        if not len(stored):
            raise ConfigError(
                f"{catalog.description} has no sample with the key {printable(key)!r}. If its "
                f"shard was removed: {_EARLIER_CONFIG}"
            )
        search = _Search(self._data, catalog, stored)
        steps: set[int] = set()
        untraced = list(self._untraced)
        for chain in _chains(self._taken):
            while chain:
                taken, *chain = chain[search.idle_spans(chain) :]
                numbering = taken.span.numbering
                try:
                    steps.update(map(numbering.number_of, search.steps_in(taken)))
                except StateError as error:
                    unknown = Untraced(numbering.numbers_of(taken.steps), str(error))
                    untraced = _with_untraced(untraced, unknown)
        return Trace(sorted(steps), untraced)

    def samples_in(self, step: int) -> list[dict[str, Any]]:
        """Return the `samples_in_step` of a step, which has none if it was skipped.

        A step that has yet to come has those that it will have, if nothing is changed.
        """
        if self._untraced and step in self._untraced[0].steps:
            raise StateError(str(self._untraced[0]))
        if step < self.so_far.start:
            raise ConfigError(f"the steps of this run count from {self.so_far.start}")
        spans = self._taken
        if step >= self.so_far.stop:
            if not spans:
                raise StateError("the history has none of this run's steps")
            spans = [_Taken(spans[-1].span, range(self._end, sys.maxsize))]
        samples = []
        for span, steps in spans:
            first, stop = map(span.numbering.first_step_of, (step, step + 1))
            for part in range(max(first, steps.start), min(stop, steps.stop)):
                samples += self._samples_at(span, part)
        return samples

    def _samples_at(self, span: Span, step: int) -> list[dict[str, Any]]:
        """Return the samples of one step, as a `Mark` counts them."""
        stream = span.start(None)
        [(position, _)] = span.epochs_in(stream, range(step, step + 1))
        if step >= self._end:
            stream.epochs.check_caps(position, span.world)
        return samples_in_step(stream._replace(position=position), span.world, self._data)

    def series(self) -> list[dict[str, Any]]:
        """Return some evenly spaced stretches of the steps, with each subset's figures in them.

        Those are its `shares` of the samples or rows, and its `passes` in the run at their end.
        """
        stride = ceil_div(sum(len(taken.steps) for taken in self._taken), _POINTS_IN_SERIES)
        stride = max(stride, _FEWEST_STEPS_IN_POINT)
        points = []
        due = 0  # thousands of spans or epochs may be shorter than the stride, and are passed over
        for span, steps in self._taken:
            is_last = steps == self._taken[-1].steps
            if steps.stop <= due and not is_last and len(self._taken) > _POINTS_IN_SERIES:
                continue
            stream = span.start(())
            for position, in_stream in _streams(span, stream, steps):
                is_at_edge = in_stream.start == steps.start or in_stream.stop == steps.stop
                if in_stream.stop <= due and not is_at_edge:
                    continue
                for done in range(0, len(in_stream), stride):
                    moved = replace(position, next=position.next + done * span.world)
                    stretch = in_stream[done : done + stride]
                    point = _point(stream.epochs, moved, span, stretch)
                    follows_skip = span.follows.delivered_until < span.follows.step == stretch.start
                    points.append(point | {"follows_skip": follows_skip})
                    due = stretch.start + stride
        return points


def _point(epochs: Epochs, position: Position, span: Span, steps: range) -> dict[str, Any]:
    """Return an entry of `Past.series`, for some steps from a position on."""
    spec = epochs.spec
    numbers = span.numbering.numbers_of(steps)
    stop = position.next + len(steps) * span.world
    count = epochs.epoch_draws(position).count
    draws = count(ceil_div(stop, spec.rules.repeats)) - count(position.next // spec.rules.repeats)
    entries = draws * spec.items_per_draw
    if spec.rules.per_subset and not spec.row_lengths.any():  # an item may be a bucket's batch
        entries = entries * spec.samples_in_pass / spec.sizes
    given = epochs.given_at(position, stop).plus(spec).by_name()
    return {
        "first_step": numbers.start,
        "steps": len(numbers),
        "world_size": span.world,
        "shares": dict(zip(spec.names, (entries / max(1, entries.sum())).tolist())),
        "passes": {name: amounts.passes for name, amounts in given.items()},
    }


def _with_untraced(untraced: list[Untraced], more: Untraced) -> list[Untraced]:
    """Add some later steps. They join the last ones if they have the same reason."""
    if untraced and untraced[-1].reason == more.reason:
        return [
            *untraced[:-1],
            more._replace(steps=range(untraced[-1].steps.start, more.steps.stop)),
        ]
    return [*untraced, more]


def _chains(taken: Sequence[_Taken]) -> Iterator[list[_Taken]]:
    """Group the spans in which the same subsets go on with their passes, as after a `reweight`."""
    chain: list[_Taken] = []
    for later in taken:
        if chain and not later.span.goes_on_from(chain[-1].span):
            yield chain
            chain = []
        chain.append(later)
    yield chain


class _Search:
    """Looks for some stored samples of a present catalog in one span after the other."""

    def __init__(self, data: PastData, catalog: Catalog, stored: Ints) -> None:
        self._data = data
        self._catalog = catalog
        self._shards, self._indexes = catalog.locate(stored)
        # Where the samples stand in the parts of carried passes, by their items and the part's key.
        self._offsets: dict[tuple[Hashable, int], Ints] = {}
        self._bounds_of = functools.cache(self._read_bounds)
        self._expander_of = functools.cache(lambda items: Expander([items], data.lengths_of))

    def _holders(self, stream: Stream) -> Iterator[tuple[int, MixedSubset, Ints]]:
        """Yield each subset of a plan that has any of the samples, and their numbers in it."""
        for number, subset in enumerate(stream.epochs.spec.subsets):
            if isinstance(subset, MixedSubset) and subset.catalog.name == self._catalog.name:
                samples = self._numbers_in(subset.items)
                if len(samples):
                    yield number, subset, samples

    def _numbers_in(self, items: Items) -> Ints:
        if isinstance(items, StretchRows):
            return items.stretches_with(self._tokens_in(items.catalog))
        rows, shards = self._shards_in(items.catalog)
        stored = items.catalog.starts[shards] + self._indexes[rows]
        return np.array(list(itertools.chain(*map(items.numbers_of, stored.tolist()))), np.int64)

    def _filler_for(self, items: Items) -> Callable[[Order], Filler | None]:
        if isinstance(items, StretchRows):
            return functools.partial(items.filler_for, self._tokens_in(items.catalog))
        return functools.partial(self._expander_of(items).filler_of, 0)

    def _tokens_in(self, stretches: Catalog) -> Runs:
        """Return the tokens of the samples, which are documents, in a span's catalog."""
        rows, shards = self._shards_in(stretches)
        bounds = np.array([self._bounds_of(row) for row in rows.tolist()], np.int64).reshape(-1, 2)
        starts = token_views.token_starts_of(stretches)[shards]
        return Runs.united(starts + bounds[:, 0], starts + bounds[:, 1])

    def _read_bounds(self, row: int) -> Ints:
        """Return where one of the samples starts and ends among its file's tokens."""
        shard, index = int(self._shards[row]), int(self._indexes[row])
        storage = self._data.storage_of(self._catalog)
        with token_views.documents_of(self._catalog, shard, storage) as documents:
            return documents.bounds(index, index + 1)

    def _shards_in(self, catalog: Catalog) -> tuple[Ints, Ints]:
        """Return which of the samples a span's catalog has, and in which of its own shards."""
        present_shards = self._data.present_shards(catalog)
        row, shard = np.nonzero(self._shards[:, None] == present_shards)
        if len(row) < len(self._shards) and (present_shards < 0).any():
            raise StateError(
                f"{catalog.description} had shards that are gone or have changed, and the key's "
                f"shard is new, so it may have been in those. {_EARLIER_CONFIG}"
            )
        return row, shard

    def steps_in(self, taken: _Taken) -> list[int]:
        """Return those of a span's steps that had any of the samples."""
        span, steps = taken
        stream = span.start([self._catalog.name])
        found: set[int] = set()
        for number, subset, samples in self._holders(stream):
            filler_of = self._filler_for(subset.items)
            for position, in_stream in _streams(span, stream, steps):
                tracer = Tracer(stream.epochs, stream.layout, position, number, samples, filler_of)
                stop = position.next + len(in_stream) * span.world
                batches = tracer.batches_in(range(position.next, stop))
                found.update((in_stream.start + (batches - position.next) // span.world).tolist())
                for key, offsets in tracer.carried_offsets.items():
                    self._offsets[subset.items, key] = offsets
        return sorted(found)

    def idle_spans(self, chain: Sequence[_Taken]) -> int:
        """Return how many spans at the start of a chain surely had none of the samples.

        A pass only ever has less left. So if it has the same of the samples left at two changes,
        nothing between those had any, and an exponential search passes over thousands of them.
        """
        if len(chain) == 1 or (at_start := self._left_at(chain[0].span)) is None:
            return 0

        def differs(number: int) -> bool:
            return self._left_at(chain[number].span) != at_start

        reach = 1
        while reach < len(chain) and not differs(reach):
            reach *= 2
        numbers = range(min(reach, len(chain)))
        return bisect.bisect_left(numbers, True, reach // 2 + 1, key=differs) - 1

    def _left_at(self, span: Span) -> object:
        """Return what the passes have left of the samples as a span begins, if that is at hand."""
        try:
            stream = span.start([self._catalog.name])
            holders = [subset for _, subset, _ in self._holders(stream)]
        except StateError:
            return None
        position = stream.position
        if not position.change or position.change.batch != position.next:
            return None
        if stream.epochs.stop.each_once:  # no pass counts its padding
            return None
        epoch = None if stream.epochs.stop.continuous else position.epoch
        left: list[object] = [position.generation, epoch]
        for subset in holders:
            unfinished = position.change.passes[subset.name]
            left += [unfinished.number, *(self._left_in(subset, part) for part in unfinished.parts)]
        return left

    def _left_in(self, subset: MixedSubset, part: Part) -> tuple[int, int]:
        """Count a part's places with the samples that are left, or all if those are not known."""
        offsets = self._offsets.get((subset.items, part.key))
        if offsets is None:
            return part.key, part.items_left
        start, length, _ = part.left.T
        distance = offsets[:, None] - start
        return part.key, int(np.count_nonzero((distance >= 0) & (distance < length)))


def _streams(span: Span, start: Stream, steps: range) -> Iterator[tuple[Position, range]]:
    """Do as `Span.epochs_in`, but join the epochs through which the passes go on."""

    def stream_of(entry: tuple[Position, range]) -> tuple[int, int, int]:
        position, _ = entry
        epoch = 0 if start.epochs.stop.continuous else position.epoch
        return position.generation, position.batches_before, epoch

    for _, group in itertools.groupby(span.epochs_in(start, steps), stream_of):
        (position, first), *later = group
        yield position, range(first.start, later[-1][1].stop if later else first.stop)
