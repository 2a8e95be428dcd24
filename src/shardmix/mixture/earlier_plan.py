"""Rebuilds the plan that a state was saved under, from the state and a mix that may have changed since.

Only that plan can tell which samples the unfinished passes have left.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.opening import names_digest
from shardmix.config.model import checked
from shardmix.config.values import Count
from shardmix.errors import ConfigError, StateError
from shardmix.mixture import fingerprints
from shardmix.mixture.arrangements import Arrangement
from shardmix.mixture.fingerprints import UNKNOWN, Row
from shardmix.mixture.mixture import Mixture, rules_of
from shardmix.mixture.saving import SavedRun, damaged
from shardmix.mixture.subsets import MixedSubset
from shardmix.plan.epochs import Epochs
from shardmix.plan.plan import Layout
from shardmix.plan.spec import PlanSpec, Rules, SubsetSpec, draws_in_pass
from shardmix.plan.weights import missing_weights, probabilities, rounded_shares, staircase
from shardmix.util import urls
from shardmix.util.arrays import Floats, Ints, starts_of
from shardmix.util.text import printable

# Version 1 has only digests of a subset's own batch size and of its share. Values up to these are tried against them.
_LARGEST_BATCH = 4096
_LARGEST_DENOMINATOR = 1000
_SAVE_AGAIN = "Load it once with the config that it was saved with, and save it again. That state can be adapted"

_Stages = Sequence[tuple[int, int, Floats]]


class EarlierData(NamedTuple):
    """What a subset of the present mix was when the state was saved."""

    shards: Ints  # those that it had, by their places in its present counts
    sequential: bool
    items_per_draw: int
    has_grown: bool
    keeps_access: (
        bool  # whether it goes on with that access, although a new run would take the other
    )


def earlier_data(
    mixture: Mixture, saved: SavedRun, rows: Mapping[str, Row]
) -> dict[str, EarlierData]:
    """Recognises the saved subsets in the present ones, which may have more shards but no other difference."""
    families: dict[Catalog, list[MixedSubset]] = {}
    for subset in mixture.subsets:
        if subset.name in rows:
            families.setdefault(subset.catalog, []).append(subset)
    found: dict[str, EarlierData] = {}
    for catalog, family in families.items():
        if not family[0].items.can_add_shards:
            found |= {
                own.name: _same_buckets(mixture, saved, own, rows[own.name]) for own in family
            }
            continue
        counts = np.sum([subset.items.counts_in_catalog() for subset in family], axis=0)
        samples = sum(rows[subset.name].samples for subset in family)
        for shards in _old_shards(catalog, rows[family[0].name], counts, samples):
            matches = {
                own.name: _match(mixture, saved, own, rows[own.name], shards) for own in family
            }
            if all(matches.values()):
                found |= {name: match for name, match in matches.items() if match}
                break
        else:
            raise StateError(
                f"subset {printable(catalog.name)!r} cannot keep its pass, because the {samples:,} samples that it had "
                "are not all there as they were. Shards can be added before, after or in one place among the old ones, "
                "so list new ones last. For any other change, such as of where or the tokenizer, rename the subset, "
                "which then starts a new pass, or pass new_weights=True in place of adapt"
                + _arrangement(mixture, family[0]).raw_lengths_cure()
            )
    return found


def _arrangement(mixture: Mixture, subset: MixedSubset) -> Arrangement:
    return Arrangement(mixture, subset, subset.sequential, items_per_draw=1)


def _same_buckets(mixture: Mixture, saved: SavedRun, subset: MixedSubset, row: Row) -> EarlierData:
    """A pass over buckets is a pass over their batches, so it cannot go on once those are others."""
    catalog = subset.catalog
    match = _match(mixture, saved, subset, row, np.arange(len(catalog.rows)))
    if match and fingerprints.same_shards(
        row, fingerprints.content_digest(catalog), catalog.names_digest or UNKNOWN
    ):
        return match
    raise StateError(
        f"subset {printable(subset.name)!r} cannot keep its pass, because one pass goes over all its buckets, and "
        "their samples or batch sizes have changed. Rename the subset, which then starts a new pass, or list added "
        f"shards as another subset{_arrangement(mixture, subset).raw_lengths_cure()}"
    )


def _old_shards(catalog: Catalog, row: Row, counts: Ints, samples: int) -> Iterator[Ints]:
    """The choices of shards that have so many samples and the row's digests, the likeliest first."""
    every, total = np.arange(len(counts)), int(counts.sum())
    content = fingerprints.content_digest(catalog)
    if samples == total and fingerprints.same_shards(row, content, catalog.names_digest or UNKNOWN):
        yield every
    names = (
        [urls.name_of(catalog.url(shard)) for shard in every.tolist()]
        if catalog.names_digest
        else []
    )
    kept = (every[first:stop] for first, stop in _runs_of(counts, samples))
    around = (
        np.delete(every, slice(first, stop)) for first, stop in _runs_of(counts, total - samples)
    )
    # Many choices are tried, and a short digest could match by chance. So both have to.
    for shards in itertools.chain(kept, around):
        content = fingerprints.content_digest(catalog, shards)
        if len(shards) == len(every) or not fingerprints.same_shards(row, content, UNKNOWN):
            continue
        if (
            row.names == UNKNOWN
            or not names
            or row.names == names_digest(map(names.__getitem__, shards.tolist()))
        ):
            yield shards


def _runs_of(counts: Ints, samples: int) -> Iterator[tuple[int, int]]:
    """The first and the stop of every run of shards that holds so many samples."""
    starts = starts_of(counts)
    lows, highs = (
        starts.searchsorted(starts + samples, side).tolist() for side in ("left", "right")
    )
    for first, (low, high) in enumerate(zip(lows, highs)):
        yield from ((first, stop) for stop in range(max(low, first + 1), high))


def _match(
    mixture: Mixture, saved: SavedRun, subset: MixedSubset, row: Row, shards: Ints
) -> EarlierData | None:
    """What the subset was, if its samples in these shards are the row's."""
    arrangement = _arrangement(mixture, subset).within(shards)
    shards = subset.items.plan_shards(shards)
    has_grown = len(shards) < len(subset.counts)
    batch_sizes = [row.batch_size or _batch_size(saved)] if mixture.settings.per_subset else [1]
    if mixture.settings.per_subset and saved.keys.version == 1:
        batch_sizes += [subset.batch_size or 1, *range(1, _LARGEST_BATCH + 1)]
    for per_draw, sequential in itertools.product(
        batch_sizes, (subset.sequential, not subset.sequential)
    ):
        if replace(arrangement, sequential=sequential, items_per_draw=per_draw).matches(
            row.arrangement
        ):
            other = sequential != subset.sequential
            keeps_access = other and fingerprints.can_keep_access(
                mixture, subset.catalog, sequential
            )
            return EarlierData(shards, sequential, per_draw, has_grown, keeps_access)
    return None


def _batch_size(saved: SavedRun) -> int:
    try:
        size: int = checked(Count, saved.keys.settings.get("batch_size"), "batch_size")
    except ConfigError as error:
        raise damaged(error) from None
    return size


def earlier_plan(
    mixture: Mixture, saved: SavedRun, rows: Mapping[str, Row], data: Mapping[str, EarlierData]
) -> tuple[Epochs, Layout]:
    """The saved run's epochs and layout. A subset that has left the mix is there only to keep the draws the same."""
    if not rows:
        raise damaged("it has no subsets")
    rules = rules_of(
        mixture.settings.model_copy(update={"batch_size": _batch_size(saved)}), mixture.overrides
    )
    present, subsets = {subset.name: subset for subset in mixture.subsets}, []
    for name, row in rows.items():
        if own := data.get(name):
            counts, sample_bytes = present[name].counts[own.shards], present[name].sample_bytes
            subsets.append(
                SubsetSpec(
                    name,
                    counts,
                    own.items_per_draw,
                    own.sequential,
                    sample_bytes,
                    samples_per_item=present[name].samples_per_item,
                    make_filler=present[name].make_filler,
                )
            )
        elif saved.keys.version == 1 and (rules.per_subset or re.search("~[0-9a-f]{6}$", name)):
            raise StateError(
                f"the state has version 1, which says too little of {printable(name)!r}. {_SAVE_AGAIN}"
            )
        else:
            subsets.append(SubsetSpec(name, np.array([row.samples]), row.batch_size))
    if saved.keys.version == 1:
        first, stages = _shares_of_version_1(
            mixture, rules, subsets, [row.shares for row in rows.values()]
        )
    else:
        first, *later = np.array([row.shares for row in rows.values()]).T
        stages = [(step, ramp, target) for (step, ramp), target in zip(saved.era.stages, later)]
        if not np.allclose([shares.sum() for shares in (first, *later)], 1, 1e-6):
            raise damaged(
                "it lacks some of its subsets, or has others. torch.distributed.checkpoint does that to a state that "
                "is loaded for another mix, and docs/recipes.md shows how to avoid it"
            )
    layout = Layout(
        saved.keys.lanes,
        saved.keys.group,
        {name: (row.window, row.block) for name, row in rows.items()},
    )
    return Epochs(PlanSpec(rules, subsets, first, stages), saved.keys.group), layout


def _shares_of_version_1(
    mixture: Mixture, rules: Rules, subsets: list[SubsetSpec], digests: Sequence[object]
) -> tuple[Floats, _Stages]:
    """The first shares and the stages that have these digests: the mix's own, those by size, or simple fractions."""
    guesses: list[tuple[Floats, _Stages]] = []
    if rules.stop.each_once:  # which has no use for them
        return np.ones(len(subsets)), ()
    if mixture.spec.names == [subset.name for subset in subsets]:
        guesses.append((mixture.spec.first_shares, mixture.spec.stages))
    sizes = {own.name: own.size for own in subsets}
    batches = {
        own.name: draws_in_pass(own.size, own.batch_size or 1, rules.drop_last) for own in subsets
    }
    for amounts, temperature in ((sizes, mixture.settings.temperature), (batches, 1)):
        shares = probabilities(dict.fromkeys(sizes), missing_weights(amounts, temperature))
        guesses.append((rounded_shares([shares[name] for name in sizes]), ()))
    for first, stages in itertools.chain(guesses, _simple_fractions(digests)):
        schedule = staircase(first, stages)
        if all(
            digest == fingerprints.shares_digest(schedule, number)
            for number, digest in enumerate(digests)
        ):
            return first, stages
    raise StateError(
        f"the state has version 1, which does not say what its weights were. {_SAVE_AGAIN}"
    )


def _simple_fractions(digests: Sequence[object]) -> Iterator[tuple[Floats, _Stages]]:
    """Constant shares with a common denominator that have these digests, and add up to 1."""
    for whole in range(len(digests), _LARGEST_DENOMINATOR + 1):
        fractions = rounded_shares(np.arange(whole + 1) / whole)
        known: dict[object, int] = {
            fingerprints.shares_digest([(0, fractions)], part): part for part in range(whole + 1)
        }
        parts = [known.get(digest, 0) for digest in digests]
        if all(parts) and sum(parts) == whole:
            yield fractions[parts], ()
