"""Divides a subset's samples into those for training and those that are held out.

A sample's side depends only on its shard's name and count and its place there, or on its value of
`holdout.by`. Users rely on that across runs and releases, so `held_by_runs`, `held_by_value` and
all that they use must never change. tests/catalog/test_holdout.py has a record of their results.
"""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardmix.catalog.catalog import Catalog
from shardmix.catalog.selecting import prepared
from shardmix.catalog.selecting.measuring import measure_shards, unreadable_problem
from shardmix.catalog.selecting.sample_set import Runs, SampleSet
from shardmix.catalog.selecting.selection import Division, Selection, about_fields, about_lacking
from shardmix.catalog.selecting.values import SAMPLE_KEY, Measure, Values, value_of
from shardmix.catalog.selecting.where.conditions import FAILS, LACKS, MEETS
from shardmix.config.holdout import Holdout
from shardmix.config.settings import Settings
from shardmix.config.subset import SubsetSettings
from shardmix.config.values import label
from shardmix.errors import ConfigError, warn
from shardmix.plan.randomness import derive, uniform
from shardmix.plan.weights import is_zero
from shardmix.storage.storage import Storage
from shardmix.util import urls
from shardmix.util.arrays import Floats, Hashes, Ints, ceil_div, ranges
from shardmix.util.text import printable

_HASH_SEED = 0x686F6C646F7574  # so that the sides differ from any split by a plain xxh3
# More runs would make a small hold-out more even, but each costs the row group that it lies in.
_RUNS_IN_A_SHARD = 256
_LONGEST_RUN = 1024  # samples
_GOLDEN_SECTION_IN_MILLIONTHS = 618_034
_ENDING = re.compile(r"(\.[A-Za-z][A-Za-z0-9]*)?(\.(gz|zst|zstd|xz|bz2))?$")
# A plain decimal number: its sign, and its whole part and its decimals without their extra zeros.
_NUMBER = re.compile(r"(-?)0*([0-9]+)(?:\.([0-9]*?)0*)?")


def divide(
    catalog: Catalog, selection: Selection, settings: Settings, is_listed: bool, storage: Storage
) -> Selection:
    """Narrow a selection to the side that the settings ask for, and record both sides in it.

    Args:
        catalog: The subset's shards.
        selection: Its samples on both sides.
        settings: The mix's settings.
        is_listed: Whether a list of `update_indices` has made the selection. It need not have any
            samples of the other side.
        storage: Has the subset's options.
    """
    holdout = settings.holdout_of(catalog.name)
    if holdout is None and settings.is_held_out:
        raise ConfigError(f"{catalog.description} has no holdout, so give it weight 0 here")
    if not settings.has_holdout or not catalog.starts[-1]:
        return selection
    if holdout is None:
        division = Division(catalog, selection.by_value, Runs.joined([]), {})
        return replace(selection, division=division)

    if holdout.by:
        subset = settings.subsets[catalog.name]
        held, lacking, damaged = _gather_sides(catalog, subset, holdout, storage)
        selection = _without_lacking(catalog, selection, lacking, holdout.by, storage)
        selection = replace(selection, damaged=selection.damaged | damaged)
    else:
        held = held_by_runs(_shard_names(catalog), catalog.starts, holdout.fraction)

    undivided = selection.by_value
    take_side = SampleSet.within if settings.is_held_out else SampleSet.without
    side = {value: take_side(samples, held, catalog) for value, samples in undivided.items()}
    held_counts = {value: samples.size for value, samples in side.items()}
    if not settings.is_held_out:
        held_counts = {value: undivided[value].size - size for value, size in held_counts.items()}
    division = Division(catalog, undivided, held, held_counts)
    selection = replace(selection.with_values(side), division=division)
    if not is_listed:
        _refuse_empty_side(catalog, division, holdout, settings.subsets[catalog.name])
    elif not selection.by_value:
        other_side = "for training" if settings.is_held_out else "held out"
        raise ConfigError(
            f"update_indices: all the listed samples of {catalog.description} are {other_side}. "
            "List others too"
        )
    return selection


def held_by_runs(names: Sequence[str], starts: Ints, fraction: float) -> Runs:
    """Return the stored numbers that a hold-out without `by` takes.

    Each shard is cut into runs of equal length, and gives up its share of them, which its hash
    rounds up or down. It takes them in a fixed order, so a larger fraction contains a smaller one.
    That order starts at a random run, and goes round the shard in steps of its golden section,
    which spreads any number of runs evenly. Every sample has the chance `fraction`.

    Args:
        names: The `shard_name` of each shard.
        starts: Each shard's first sample, followed by the total.
        fraction: The share to take.
    """
    counts = np.diff(starts)
    run_counts = _run_counts(counts)
    hashes = _hashes([f"{name}\0{count}" for name, count in zip(names, counts.tolist())])
    taken_counts = np.ceil(fraction * run_counts - _share_of_range(hashes)).astype(np.int64)
    first_runs = uniform(derive(hashes, 0), run_counts)
    strides = np.array(list(map(_stride, run_counts.tolist())), np.int64)

    shard = np.arange(len(counts)).repeat(taken_counts)
    run = (first_runs[shard] + ranges(0, taken_counts) * strides[shard]) % run_counts[shard]
    firsts = starts[shard] + run * counts[shard] // run_counts[shard]
    stops = starts[shard] + (run + 1) * counts[shard] // run_counts[shard]
    return Runs.of(np.sort(firsts), np.sort(stops))


def _run_counts(counts: Ints) -> Ints:
    """Return the number of runs in shards that have so many samples."""
    return np.maximum(np.minimum(counts, _RUNS_IN_A_SHARD), ceil_div(counts, _LONGEST_RUN))


@functools.lru_cache(2**12)
def _stride(run_count: int) -> int:
    """Return the first step from the golden section on that reaches each of so many runs."""
    stride = run_count * _GOLDEN_SECTION_IN_MILLIONTHS // 10**6
    while math.gcd(stride, run_count) != 1:
        stride += 1
    return stride


def shard_name(url: str) -> str | None:
    """Return what stays of a shard's address when it is moved, signed, unpacked or converted.

    That is its file's name without the ending. A command that shows no file's name has none.
    """
    if urls.is_pipe(url):
        name = urls.shard_in_command(url)
    else:
        name = urls.name_of(url.partition("::")[0] if urls.in_archive(url) else url)
    return None if name is None else _ENDING.sub("", name, count=1)


def _shard_names(catalog: Catalog) -> list[str]:
    names = []
    for shard, url in enumerate(catalog.addresses()):
        name = shard_name(url)
        if name is None:
            raise ConfigError(
                f"{catalog.describe_shard(shard)}: holdout goes by each shard's name, and this "
                "command shows none, such as a.tar. Name the file in it, or set holdout.by"
            )
        names.append(name)
    return names


def held_by_value(values: list[Any], fraction: float) -> NDArray[np.int8]:
    """Return `MEETS` for each value that is held out, `FAILS` for another, and `LACKS` for None."""
    texts = ["" if value is None else _text_of(value) for value in values]
    sides = np.where(_share_of_range(_hashes(texts)) < fraction, MEETS, FAILS).astype(np.int8)
    sides[[value is None for value in values]] = LACKS
    return sides


def _text_of(value: Any) -> str:
    """Write a value so that formats agree on it: 7, 7.0, "7" and "007" are all "7"."""
    text = f"{value:f}" if isinstance(value, Decimal) else label(value)
    match = _NUMBER.fullmatch(text)
    if match is None:
        return text
    sign, whole, decimals = match.groups()
    return f"{sign}{whole}.{decimals}" if decimals else f"{sign}{whole}"


def _hashes(texts: list[str]) -> Hashes:
    encoded = (text.encode("utf-8", "surrogatepass") for text in texts)
    hashes = (xxh3_64_intdigest(data, _HASH_SEED) for data in encoded)
    return np.fromiter(hashes, np.uint64, len(texts))


def _share_of_range(hashes: Hashes) -> Floats:
    """Turn hashes into numbers from 0 to below 1."""
    return (hashes >> np.uint64(11)).astype(np.float64) * 2.0**-53


def _gather_sides(
    catalog: Catalog, subset: SubsetSettings, holdout: Holdout, storage: Storage
) -> tuple[Runs, Runs, dict[int, str]]:
    """Return the samples that `by` holds out, those that lack it, and the corrupt shards."""
    assert holdout.by is not None
    join_name, value = value_of(subset, holdout.by)
    [source] = (side for side in catalog.with_joins if side.join == join_name)
    if value == SAMPLE_KEY and source.has_numbered_keys:
        raise ConfigError(
            f"{catalog.description}: holdout.by cannot go by keys that only number the rows, since "
            "added shards may change them. Set key to a column, or leave by out"
        )

    def sides_of(values: Values) -> NDArray[Any]:
        return values.map_distinct(functools.partial(held_by_value, fraction=holdout.fraction))

    def gather() -> prepared.Result:
        title = f"Holding out from {catalog.description}"
        by_shard = measure_shards(catalog, join_name, Measure((value,), sides_of), storage, title)
        held_parts = []
        lacking_parts = []
        damaged = []
        for shard, ([sides], unreadable) in enumerate(by_shard):
            first = int(catalog.starts[shard])
            held_parts.append(Runs.where(sides == MEETS, first))
            lacking_parts.append(Runs.where(sides == LACKS, first))
            if unreadable:
                damaged.append((shard, unreadable_problem(unreadable)))
        held, lacking = Runs.joined(held_parts), Runs.joined(lacking_parts)
        facts = {"held": len(held.firsts), "damaged": damaged}
        return facts, np.concatenate([held.firsts, held.stops, lacking.firsts, lacking.stops])

    def cache_key() -> object:
        return "holdout", holdout.fraction, join_name, value.cache_key

    facts, bounds = prepared.once(catalog.with_joins, storage, cache_key, gather)
    held, lacking = (Runs.of(*np.split(part, 2)) for part in np.split(bounds, [2 * facts["held"]]))
    return held, lacking, dict(facts["damaged"])


def _without_lacking(
    catalog: Catalog, selection: Selection, lacking: Runs, path: str, storage: Storage
) -> Selection:
    """Refuse selected samples that have no side. Under `on_error: substitute`, leave them out."""
    if not lacking.size:
        return selection
    rest = {value: part.without(lacking, catalog) for value, part in selection.by_value.items()}
    total = _size_of(selection.by_value)
    count = total - _size_of(rest)
    if not count:
        return selection
    if count == total:
        raise ConfigError(
            f"{catalog.description}: none of its {total:,} samples has a usable value for "
            f"{printable(path)}, which holdout.by names{about_fields(catalog, storage)}. If it has "
            "no such value, give the subset a holdout of its own"
        )
    if not storage.config.tolerant:
        raise ConfigError(
            f"{catalog.description}: {count:,} of {total:,} samples have no usable value for "
            f"{printable(path)}, so holdout.by has no side for them. To leave them out of both, "
            f"set where: {{{printable(path)}: {{missing: drop}}}}"
        )
    warn(about_lacking(catalog, path, count, total))
    all_lacking = selection.lacking | {path: selection.lacking.get(path, 0) + count}
    return replace(selection.with_values(rest), lacking=all_lacking)


def _size_of(by_value: Mapping[str | None, SampleSet]) -> int:
    return sum(samples.size for samples in by_value.values())


def _refuse_empty_side(
    catalog: Catalog, division: Division, holdout: Holdout, subset: SubsetSettings
) -> None:
    """Refuse it in both mixes, so that a run does not find out at its first evaluation."""
    total = _size_of(division.undivided)
    held = sum(division.held_counts.values())
    problem = f"{catalog.description}: holdout {holdout.fraction:g}"
    if holdout.by:
        problem += f" by {printable(holdout.by)}"
    other_cures = "or set holdout: 0 on this subset"
    if holdout.by:
        other_cures = f"go by a value that varies more, {other_cures}"

    if held == total:
        raise ConfigError(
            f"{problem} leaves none of its {total:,} samples for training. Lower the fraction, "
            f"{other_cures}"
        )
    if not held:
        cure = "Raise the fraction"
        one_run = 1 / int(_run_counts(catalog.rows["count"]).max())
        if not holdout.by and holdout.fraction < one_run < 1:
            cure += f" to {math.ceil(1000 * one_run) / 1000:g} or more"
        raise ConfigError(f"{problem} takes none of its {total:,} samples. {cure}, {other_cures}")
    for value, weight in subset.split_weights.items():
        samples = division.undivided.get(value)
        if samples and samples.size == division.held_counts[value] and not is_zero(weight):
            raise ConfigError(
                f"{problem} leaves no sample of the value {printable(value)!r} for training, which "
                "has a weight. Give it weight 0, or lower the fraction"
            )
