"""Rebuilds the plan that a state was saved under, from the state and a mix that has changed since.

Only that plan can tell which samples the unfinished passes have left.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.opening import names_digest
from shardmix.errors import StateError
from shardmix.mixture import fingerprints
from shardmix.mixture.arrangements import Arrangement
from shardmix.mixture.differences import sample_difference
from shardmix.mixture.fingerprints import Row
from shardmix.mixture.mixture import Mixture, rules_of
from shardmix.mixture.saving import SavedRun, corrupt_state
from shardmix.mixture.subsets import MixedSubset
from shardmix.plan.epochs import Epochs
from shardmix.plan.plan import Layout
from shardmix.plan.spec import PlanSpec, Rules, SubsetSpec, draws_in_pass
from shardmix.plan.weights import missing_weights, probabilities, rounded_shares, staircase
from shardmix.util import urls
from shardmix.util.arrays import Floats, Ints, starts_of
from shardmix.util.text import printable

# Version 1 has only hashes of a subset's batch size and of its share. Values up to these are tried
# against them.
_LARGEST_BATCH = 4096
_LARGEST_DENOMINATOR = 1000
_SAVE_AGAIN = (
    "Load it once with the config that it was saved with, and save it again. That state can be "
    "adapted"
)
RESTORE_FOLDER = (
    "Its folder has other files than the run had. Undo that change and run `shardmix index`, after "
    "which new files do no harm. Or rename the subset and pass adapt=True, to start a new pass"
)
GO_ON_AFTER = (
    "To go on without repeats after any change, write the used samples with the earlier config, by "
    "Loader.save_used or `shardmix used`. Give this mix that file as after, and load no state"
)

_Stages = Sequence[tuple[int, int, Floats]]


class EarlierData(NamedTuple):
    """What a subset of the present mix was when the state was saved.

    Attributes:
        shards: The shards that it had, as indices into its present counts.
        sequential: Whether its access was sequential.
        items_per_draw: The items that one draw took from it.
        has_grown: Whether it has more shards now.
        keeps_access: Whether it goes on with that access, whichever a new run would take.
    """

    shards: Ints
    sequential: bool
    items_per_draw: int
    has_grown: bool
    keeps_access: bool


def earlier_data(
    mixture: Mixture, saved: SavedRun, rows: Mapping[str, Row]
) -> dict[str, EarlierData]:
    """Recognise the saved subsets in the present ones, or raise a StateError.

    A subset may have more shards than it had, but no other samples in the old ones.
    """
    by_catalog: dict[Catalog, list[MixedSubset]] = {}
    for subset in mixture.subsets:
        if subset.name in rows:
            by_catalog.setdefault(subset.catalog, []).append(subset)
    found: dict[str, EarlierData] = {}
    for subsets in by_catalog.values():
        found |= _recognise(mixture, saved, subsets, rows)
    return found


def _recognise(
    mixture: Mixture, saved: SavedRun, subsets: list[MixedSubset], rows: Mapping[str, Row]
) -> dict[str, EarlierData]:
    """Find the shards in which all these subsets of one catalog have their saved samples."""
    for shards in _candidate_shards(subsets, rows):
        found = {}
        for subset in subsets:
            match = _match(mixture, saved, subset, rows[subset.name], shards)
            if match is None:
                break
            found[subset.name] = match
        else:
            return found
    raise _cannot_keep_pass(mixture, saved, subsets, rows)


def _cannot_keep_pass(
    mixture: Mixture, saved: SavedRun, subsets: list[MixedSubset], rows: Mapping[str, Row]
) -> StateError:
    """Return the error that says why the subsets of one catalog were not recognised."""
    first = subsets[0]
    catalog = first.catalog
    if fingerprints.has_same_shards(rows[first.name], catalog):
        all_shards = np.arange(len(catalog.rows))
        for subset in subsets:
            row = rows[subset.name]
            if _match(mixture, saved, subset, row, all_shards) is None:
                cause = sample_difference(row, _arrangement(mixture, subset))
                return StateError(
                    f"subset {printable(subset.name)!r} cannot keep its pass, because it {cause}. "
                    f"{GO_ON_AFTER}"
                )
    if catalog.folder:
        return StateError(f"{catalog.description} cannot keep its pass. {RESTORE_FOLDER}")
    if any(subset.unused for subset in subsets):
        cause = "it has other shards, and its first pass is of the samples that were left before"
    elif first.items.can_add_shards:
        cause = (
            "the samples that it had are not all among its present shards. Shards can be added "
            "before, after or in one place among the old ones, so list new ones last"
        )
    else:
        cause = (
            "it has other shards, and one pass goes over the batches of all its buckets. List "
            "added shards as another subset"
        )
    return StateError(
        f"subset {printable(catalog.name)!r} cannot keep its pass, because {cause}. {GO_ON_AFTER}"
        + _arrangement(mixture, first).raw_lengths_cure()
    )


def _arrangement(mixture: Mixture, subset: MixedSubset) -> Arrangement:
    return Arrangement(mixture, subset, subset.sequential, items_per_draw=1)


def _candidate_shards(subsets: list[MixedSubset], rows: Mapping[str, Row]) -> Iterator[Ints]:
    """Yield the choices of a catalog's shards that fit some saved rows, the likeliest first.

    The candidates are all shards, a run of them, or all but a run.
    """
    catalog = subsets[0].catalog
    row = rows[subsets[0].name]
    all_shards = np.arange(len(catalog.rows))
    if not subsets[0].items.can_add_shards:
        if all(fingerprints.has_same_shards(rows[subset.name], catalog) for subset in subsets):
            yield all_shards
        return
    counts = np.sum([subset.items.counts_in_catalog() for subset in subsets], axis=0)
    saved_items = sum(rows[subset.name].samples for subset in subsets)
    added_items = int(counts.sum()) - saved_items
    if not added_items and fingerprints.has_same_shards(row, catalog):
        yield all_shards

    names = []
    if catalog.names_digest and row.names != fingerprints.UNKNOWN:
        names = [urls.name_of(catalog.url(shard)) for shard in all_shards.tolist()]
    runs = (all_shards[first:stop] for first, stop in _runs_of(counts, saved_items))
    around_runs = (np.delete(all_shards, slice(*run)) for run in _runs_of(counts, added_items))
    for shards in itertools.chain(runs, around_runs):
        if len(shards) == len(all_shards):
            continue
        # Many choices are tried, and one short hash could match by chance. So both have to.
        if not fingerprints.may_be_equal(row.content, fingerprints.content_digest(catalog, shards)):
            continue
        if not names or row.names == names_digest(names[shard] for shard in shards.tolist()):
            yield shards


def _runs_of(counts: Ints, samples: int) -> Iterator[tuple[int, int]]:
    """Yield the first shard and the stop of every run of shards that holds so many samples."""
    starts = starts_of(counts)
    first_stops = starts.searchsorted(starts + samples, "left").tolist()
    past_stops = starts.searchsorted(starts + samples, "right").tolist()  # shards may be empty
    for first, (first_stop, past_stop) in enumerate(zip(first_stops, past_stops)):
        for stop in range(max(first_stop, first + 1), past_stop):
            yield first, stop


def _match(
    mixture: Mixture, saved: SavedRun, subset: MixedSubset, row: Row, shards: Ints
) -> EarlierData | None:
    """Return what a subset was, if its samples in these shards are those of a saved row."""
    arrangement = _arrangement(mixture, subset).within(shards)
    batch_sizes = [1]
    if mixture.settings.per_subset:
        batch_sizes = [row.batch_size or saved.batch_size]
        if saved.keys.version == 1:
            batch_sizes += [subset.batch_size or 1, *range(1, _LARGEST_BATCH + 1)]
    accesses = subset.sequential, not subset.sequential
    for per_draw, sequential in itertools.product(batch_sizes, accesses):
        candidate = replace(arrangement, sequential=sequential, items_per_draw=per_draw)
        if candidate.matches(row.arrangement):
            old_shards = subset.items.plan_shards(shards)
            has_grown = len(old_shards) < len(subset.counts)
            keeps_access = fingerprints.can_keep_access(mixture, subset.catalog, sequential)
            return EarlierData(old_shards, sequential, per_draw, has_grown, keeps_access)
    return None


def earlier_plan(
    mixture: Mixture, saved: SavedRun, rows: Mapping[str, Row], data: Mapping[str, EarlierData]
) -> tuple[Epochs, Layout]:
    """Return the saved run's epochs and layout.

    Args:
        mixture: The present mixture.
        saved: The state.
        rows: Its subsets.
        data: What `earlier_data` has found of those that are still in the mix.
    """
    if not rows:
        raise corrupt_state("it has no subsets")
    settings = mixture.settings.model_copy(update={"batch_size": saved.batch_size})
    rules = rules_of(settings, mixture.overrides)
    present = {subset.name: subset for subset in mixture.subsets}
    subsets = [
        _earlier_spec(present[name], data[name], row)
        if name in data
        else stand_in(name, row, saved, mixture)
        for name, row in rows.items()
    ]
    if saved.keys.version == 1:
        digests = [row.shares for row in rows.values()]
        first, stages = _shares_of_version_1(mixture, rules, subsets, digests)
    else:
        first, stages = saved_shares(saved, rows)
    sizes = {name: row.sizes for name, row in rows.items()}
    layout = Layout(saved.keys.lanes, saved.keys.group, sizes, saved.order_version)
    spec = PlanSpec(rules, subsets, first, stages, saved.era.stage_unit)
    return Epochs(spec, saved.keys.group), layout


def _earlier_spec(subset: MixedSubset, earlier: EarlierData, row: Row) -> SubsetSpec:
    samples_in_pass = subset.samples_in_pass
    if samples_in_pass and earlier.has_grown:  # states before version 3 do not have this number
        samples_in_pass = row.samples_in_pass or samples_in_pass * row.samples / subset.size
    return SubsetSpec(
        subset.name,
        subset.counts[earlier.shards],
        earlier.items_per_draw,
        earlier.sequential,
        subset.sample_bytes,
        samples_per_item=subset.samples_per_item,
        places_per_step=subset.places_per_step,
        unused=subset.unused,
        samples_in_pass=samples_in_pass,
        row_length=subset.row_length,
        max_passes=row.max_passes,
    )


def stand_in(name: str, row: Row, saved: SavedRun, mixture: Mixture) -> SubsetSpec:
    """Return a stand-in for a subset that has left the mix. It keeps the draws and the tally."""
    settings = mixture.settings
    is_shortened = re.search("~[0-9a-f]{6}$", name)
    if saved.keys.version == 1 and (settings.per_subset or is_shortened):
        raise StateError(
            f"the state has version 1, which says too little of {printable(name)!r}. {_SAVE_AGAIN}"
        )
    # Before version 3, a state does not say how many samples its rows or its batches hold.
    row_length = mixture.subsets[0].row_length
    may_have_buckets = settings.batching == "by_length" or row.batch_size == 1
    is_unknown = saved.keys.version < 3 and (row_length or may_have_buckets)
    return SubsetSpec(
        name,
        np.array([row.samples]),
        row.batch_size,
        samples_in_pass=math.nan if is_unknown else row.samples_in_pass,
        row_length=row_length,
        max_passes=row.max_passes,
    )


def saved_shares(saved: SavedRun, rows: Mapping[str, Row]) -> tuple[Floats, _Stages]:
    """Return the first shares and the stages of a state of version 2 or later."""
    first, *later = np.array([row.shares for row in rows.values()]).T
    if not np.allclose([shares.sum() for shares in (first, *later)], 1, 1e-6):
        raise corrupt_state(
            "its subsets' shares do not add up to 1. torch.distributed.checkpoint drops subsets "
            "from a state that is loaded for another mix, and docs/recipes.md shows how to avoid it"
        )
    return first, [(step, ramp, target) for (step, ramp), target in zip(saved.era.stages, later)]


def _shares_of_version_1(
    mixture: Mixture, rules: Rules, subsets: list[SubsetSpec], digests: list[Any]
) -> tuple[Floats, _Stages]:
    """Guess the first shares and the stages that have these hashes.

    The guesses are the present mix's, shares by size, and simple fractions.
    """
    if rules.stop.each_once:  # which has no use for shares
        return np.ones(len(subsets)), ()
    guesses: list[tuple[Floats, _Stages]] = []
    if mixture.spec.names == [subset.name for subset in subsets]:
        guesses.append((mixture.spec.first_shares, mixture.spec.stages))
    sizes = {subset.name: subset.size for subset in subsets}
    batches = {
        subset.name: draws_in_pass(subset.size, subset.batch_size or 1, rules.drop_last)
        for subset in subsets
    }
    for amounts, temperature in ((sizes, mixture.settings.temperature), (batches, 1)):
        shares = probabilities(dict.fromkeys(sizes), missing_weights(amounts, temperature))
        guesses.append((rounded_shares([shares[name] for name in sizes]), ()))
    for first, stages in itertools.chain(guesses, _simple_fractions(digests)):
        schedule = staircase(first, stages)
        guessed = [fingerprints.shares_digest(schedule, number) for number in range(len(digests))]
        if guessed == digests:
            return first, stages
    raise StateError(
        f"the state has version 1, which does not say what its weights were. {_SAVE_AGAIN}"
    )


def _simple_fractions(digests: list[Any]) -> Iterator[tuple[Floats, _Stages]]:
    """Yield constant shares with a common denominator that have these hashes, and add up to 1."""
    for denominator in range(len(digests), _LARGEST_DENOMINATOR + 1):
        fractions = rounded_shares(np.arange(denominator + 1) / denominator)
        by_digest = {
            fingerprints.shares_digest([(0, fractions)], numerator): numerator
            for numerator in range(denominator + 1)
        }
        numerators = [by_digest.get(digest, 0) for digest in digests]
        if all(numerators) and sum(numerators) == denominator:
            yield fractions[numerators], ()
