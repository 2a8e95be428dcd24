"""Works out which stored samples a run's unfinished passes have used. It reads no sample."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting.sample_set import Runs
from shardmix.mixture import used_file
from shardmix.mixture.items.expanding import Expander
from shardmix.mixture.items.stretch_rows import StretchRows
from shardmix.mixture.items.used_samples import UsedSamples, shards_of
from shardmix.mixture.items.used_tokens import UsedTokens, token_shards_of
from shardmix.mixture.mark import Mark
from shardmix.mixture.stream_state import StreamState
from shardmix.plan import intervals, packing
from shardmix.plan.carried import CarriedPasses
from shardmix.plan.passes import Part, Pass
from shardmix.plan.pools import Contents, Filler, Pool
from shardmix.plan.shuffle import PassPosition, Shuffle
from shardmix.storage.storage import Storage
from shardmix.util.arrays import Ints, ceil_div, counted_to, find_runs
from shardmix.util.bitmap import Bitmap

_ITEMS_AT_ONCE = 2**17
_SAMPLES_AT_ONCE = 2**20


def save_used(state: StreamState, world: int, path: str, mark: Mark | None = None) -> None:
    """Write the file from which another run can go on.

    Args:
        state: The position of the next batch.
        world: The number of ranks.
        path: A path or a URL.
        mark: The run's place in its history file, if it keeps one.
    """
    url = used_file.address_of(path)
    mixture = state.mixture
    position = state.position
    passes = state.plan(range(0)).passes_at(position.next)
    by_catalog = defaultdict(list)
    for number, subset in enumerate(mixture.subsets):
        by_catalog[subset.catalog].append((number, passes[subset.name]))

    # The subsets that this run does not draw from stay as the earlier run has left them.
    earlier = mixture.opener.after
    sections = dict(earlier.subsets) if earlier else {}
    tokens_left_out = dict(mixture.opener.earlier_use.tokens_left_out)
    for catalog, its_passes in by_catalog.items():
        collect = _used_tokens_in if catalog.stretch_tokens else _used_in
        used, tokens_left_out[catalog.name] = collect(state, catalog, its_passes)
        sections[catalog.name] = used_file.Sections.of(used)

    steps_in_epoch = ceil_div(position.next - position.start, world)
    steps_in_epoch += state.epochs.steps_of_earlier_run(position.epoch)
    steps_in_epoch = min(steps_in_epoch, state.step)  # a resume on fewer ranks has smaller steps
    if state.has_ended:
        steps_in_epoch = 0
    given = {name: tuple(amounts) for name, amounts in state.given().by_name().items()}
    unfinished = (earlier.run.unfinished if earlier else {}) | _used_parts(state)
    run = used_file.RunSoFar(
        step=state.step,
        steps_in_epoch=steps_in_epoch,
        given=given,
        unfinished=unfinished,
        tokens_left_out={name: tokens for name, tokens in tokens_left_out.items() if tokens},
        mark=mark,
    )
    Storage({}, mixture.settings).write(url, used_file.encode(run, sections))


def _used_parts(state: StreamState) -> dict[str, float]:
    """Return how much of its latest pass each subset has used. One that has just ended counts."""
    spec = state.mixture.spec
    used = state.epochs.used_in_stream(state.position)
    in_latest_pass = np.where(used > 0, (used - 1) % spec.sizes + 1, 0)
    return dict(zip(spec.names, (in_latest_pass / spec.sizes).tolist()))


def _used_in(
    state: StreamState, catalog: Catalog, passes: Sequence[tuple[int, Pass]]
) -> tuple[UsedSamples, int]:
    """Return what is used of a catalog, and how many tokens of that were not delivered.

    Args:
        state: The position.
        catalog: The shards.
        passes: The number and the pass of each subset that has them.
    """
    mixture = state.mixture
    after = mixture.opener.after
    settings = mixture.settings.subsets[catalog.name]
    goes_on = [_goes_on_from_earlier_run(state, unfinished) for _, unfinished in passes]
    earlier = None
    # A split may have values that this run does not draw, and whose passes are still unfinished.
    if after and (any(goes_on) or settings.split_by):
        earlier = mixture.opener.earlier_use.samples_in(catalog, mixture.opener.settings)
    used = earlier or UsedSamples(shards_of(catalog), settings.expand)
    tokens_left_out = 0
    if after and any(goes_on):
        tokens_left_out = mixture.opener.earlier_use.tokens_left_out.get(catalog.name, 0)

    # First find what each subset has used under its own numbers, which tell entries apart.
    by_items = {}
    for (number, unfinished), is_same_pass in zip(passes, goes_on):
        items = mixture.subsets[number].items
        numbers = by_items[items] = Bitmap(items.selected.size)
        if earlier and is_same_pass:
            for samples in counted_to(numbers.size):
                numbers.add_flagged(int(samples[0]), earlier.contains(items, samples))
        for contents in _delivered_in_pass(state, number, unfinished):
            if items.splits_documents:
                tokens_left_out += _tokens_begun(contents, numbers)
                tokens_left_out -= int(contents.pieces[:, packing.LENGTH].sum())
            numbers.add(contents.samples)
    used.replace(by_items)
    return used, tokens_left_out


def _used_tokens_in(
    state: StreamState, catalog: Catalog, passes: Sequence[tuple[int, Pass]]
) -> tuple[UsedTokens, int]:
    """Do as `_used_in` for a catalog of stretches. Just the delivered tokens count as used."""
    opener = state.mixture.opener
    [(number, unfinished)] = passes
    rows = state.mixture.subsets[number].items
    assert isinstance(rows, StretchRows)
    earlier = None
    tokens_left_out = 0
    if opener.after and _goes_on_from_earlier_run(state, unfinished):
        earlier = opener.earlier_use.tokens_in(catalog, opener.settings)
        tokens_left_out = opener.earlier_use.tokens_left_out.get(catalog.name, 0)
    earlier = earlier or UsedTokens(token_shards_of(catalog), Runs.joined([]))
    delivered = map(rows.tokens_of, _delivered_in_pass(state, number, unfinished))
    return UsedTokens(earlier.shards, earlier.runs.plus(*delivered)), tokens_left_out


def _tokens_begun(rows: Contents, used: Bitmap) -> int:
    """Return the whole length of the documents that some rows are the first to have a piece of."""
    lengths = rows.pieces[:, packing.DOCUMENT_LENGTH]
    is_split = rows.pieces[:, packing.LENGTH] < lengths
    documents, first_pieces = np.unique(rows.samples[is_split], return_index=True)
    is_new = ~used.contains(documents)
    return int(lengths[~is_split].sum() + lengths[is_split][first_pieces[is_new]].sum())


def _goes_on_from_earlier_run(state: StreamState, unfinished: Pass) -> bool:
    """Return whether a pass, or else the one that has just ended, is the one that `after` gave."""
    if unfinished.of_unused:
        return True
    passes_begun = unfinished.number + bool(unfinished.parts)
    return passes_begun <= 1 and state.epochs.is_first_stream(state.position)


def _delivered_in_pass(state: StreamState, number: int, unfinished: Pass) -> Iterator[Contents]:
    """Yield the items that a subset's pass has delivered.

    A pass that has just ended counts, so that `stop: once` does not deliver it again.
    """
    subset = state.mixture.subsets[number]
    if not unfinished.number and not unfinished.parts:
        return
    if not unfinished.parts and not subset.items.expands_by_reading:
        yield from map(_as_items, counted_to(subset.selected.size))
        return

    storage = Storage(subset.catalog.storage_options, state.mixture.settings)
    opener = state.mixture.opener
    expander = Expander([subset.items], lambda catalog: opener.lengths_of(catalog, storage))
    for part in unfinished.parts:
        yield from _delivered_in_part(state, number, part, expander, state.mixture.settings.shuffle)
    if finished := unfinished.finished_part(subset):
        yield from _delivered_in_part(state, number, finished, expander, is_shuffled=False)


def _delivered_in_part(
    state: StreamState, number: int, part: Part, expander: Expander, is_shuffled: bool
) -> Iterator[Contents]:
    """Yield the items at those positions of a part that are no longer left."""
    spec = state.mixture.spec
    subset = spec.subsets[number]
    # This knows the part's segments. It needs no lane to take anything.
    no_items = one_lane = np.zeros(1, np.int64)
    carried = CarriedPasses(
        spec, {number: [part]}, {number: no_items}, one_lane, state.layout.version
    )
    [order_number] = carried.parts_of(number)
    shuffle = Shuffle(carried.orders, is_shuffled)
    [order] = carried.orders
    delivered = intervals.complement(part.left, order.size)
    offsets = intervals.offsets(delivered)
    at_once = min(_ITEMS_AT_ONCE, math.ceil(_SAMPLES_AT_ONCE / subset.samples_per_item))

    def positions() -> Iterator[PassPosition]:
        for nth in counted_to(int(offsets[-1]), at_once):
            interval, within = find_runs(offsets, nth)
            zeros = np.zeros_like(nth)
            position = carried.position_at(zeros + order_number, delivered[interval, 0] + within)
            yield position._replace(order=zeros)

    filler = expander.filler_of(0, order)
    if filler is None:
        return (_as_items(shuffle.items_at(position)) for position in positions())
    if is_shuffled and filler.exchanges(order):
        return _from_pools(filler, shuffle, positions())
    # A filler's searches are much quicker for rising items.
    return (filler.as_stored(np.sort(shuffle.items_at(position))) for position in positions())


def _as_items(samples: Ints) -> Contents:
    return Contents.of_whole_samples(np.ones_like(samples), samples)


def _from_pools(
    filler: Filler, shuffle: Shuffle, positions: Iterable[PassPosition]
) -> Iterator[Contents]:
    """Yield the items at some positions, once those of each pool have exchanged their samples."""

    def offsets_by_pool() -> Iterator[tuple[Pool, Ints]]:
        for position in positions:
            places = filler.find_pools(shuffle, position)
            for pool, members in places.by_pool().items():
                yield pool, places.offset[members]

    # A large pool comes many times in a row, and is filled only once.
    joined = (
        (pool, np.concatenate([offsets for _, offsets in parts]))
        for pool, parts in itertools.groupby(offsets_by_pool(), key=lambda part: part[0])
    )
    wanted, ahead = itertools.tee(joined)
    filled = filler.fill_each(shuffle, (pool for pool, _ in ahead))
    for (_, offsets), contents in zip(wanted, filled):
        yield contents.select(offsets)
