"""How a saved state records the latest change: by the passes that it carried, or by its history.

Whatever no run can have saved raises a ValueError here.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from shardmix.config.model import Model, checked
from shardmix.mixture import replaying
from shardmix.mixture.mixture import Mixture
from shardmix.plan import intervals
from shardmix.plan.epochs import Position
from shardmix.plan.history import ReplacedPlan
from shardmix.plan.passes import Change, History, Part, Pass
from shardmix.plan.shuffle import ShuffleSizes
from shardmix.plan.spec import SubsetSpec
from shardmix.util.arrays import Ints, find_runs
from shardmix.util.compact import pack_columns, pack_json, unpack_columns, unpack_json
from shardmix.util.text import printable

MOST_BATCHES = 2**51
MOST_LANES = 2**24
LARGEST_BATCH = 2**20  # as in the settings
_LARGEST_NUMBER = 2**40 - 1
_LONGEST_PLAIN_LIST = 16  # longer ones are packed

Batch = Annotated[int, Field(gt=-MOST_BATCHES, lt=MOST_BATCHES)]
Number = Annotated[int, Field(ge=0, le=_LARGEST_NUMBER)]
_Positive = Annotated[int, Field(ge=1, le=_LARGEST_NUMBER)]
_SavedIntervals = tuple[list[Number], list[_Positive], list[Number]] | str
_SavedPart = tuple[
    list[tuple[Number, _Positive]],  # shards
    Annotated[int, Field(ge=0, lt=2**64)],  # key
    _Positive,  # window
    _Positive | tuple[_Positive, _Positive],  # block, with its run if it has one
    bool,  # sequential
    list[Number] | str,  # the lengths between its edges
    _SavedIntervals,  # the three columns of `left`
]


class _SavedHistory(Model):
    """The plans that led to the latest change."""

    plans: str  # packed JSON
    checksums: str  # a packed column, with one for the pass that each subset has after them


class SavedChange(Model):
    """The keys of a state's `era` that describe its latest change."""

    changed_at: Annotated[Batch, Field(ge=0)] | None = None
    history: _SavedHistory | None = None
    # The passes at that batch, or else at the start of the history, in the order of their subsets.
    passes: list[tuple[Number, list[_SavedPart]]] = []
    # Those of the passes in buckets, which have one part, by subset.
    clocks: dict[str, list[Batch] | str] = {}
    unused: list[Number] = []  # the passes that are those of `after`, by their places in `passes`


def save_change(change: Change) -> dict[str, Any]:
    """Return those keys of `SavedChange` that are in use."""
    saved: dict[str, Any] = {"changed_at": change.batch}
    passes = change.passes
    if change.history:
        passes = change.history.first_passes
        checksums = np.array(list(map(_checksum, change.passes.values())))
        plans = pack_json([plan if plan.amount else plan[:-1] for plan in change.history.plans])
        saved["history"] = {"plans": plans, "checksums": pack_columns(checksums)}
    if passes:
        saved["passes"] = [_saved_pass(unfinished) for unfinished in passes.values()]
    clocks = {
        name: _saved_list(np.array(unfinished.parts[0].clock))
        for name, unfinished in passes.items()
        if unfinished.parts and unfinished.parts[0].clock
    }
    unused = [place for place, unfinished in enumerate(passes.values()) if unfinished.of_unused]
    optional = {"clocks": clocks, "unused": unused}
    return saved | {key: value for key, value in optional.items() if value}


def _checksum(unfinished: Pass) -> int:
    """Return a checksum of what a pass has left, by which a replay that went astray is noticed."""
    checksum = unfinished.number % 2**32
    for part in unfinished.parts:
        for numbers in (np.array([part.key >> 1, *part.sizes]), part.edges, part.left):
            checksum = zlib.crc32(np.ascontiguousarray(numbers, "<i8").data, checksum)
    return checksum


def _saved_pass(unfinished: Pass) -> tuple[int, list[_SavedPart]]:
    return unfinished.number, [_saved_part(part) for part in unfinished.parts]


def _saved_part(part: Part) -> _SavedPart:
    window, block, run = part.sizes
    return (
        part.shards.tolist(),
        part.key,
        window,
        (block, run) if run else block,
        part.sequential,
        _saved_list(np.diff(part.edges, prepend=0)),
        _saved_intervals(part.left, part.edges),
    )


def _saved_list(numbers: Ints) -> list[int] | str:
    return pack_columns(numbers) if len(numbers) > _LONGEST_PLAIN_LIST else numbers.tolist()


def _saved_intervals(left: Ints, edges: Ints) -> _SavedIntervals:
    """Pack a long table as distances from the edges before its starts and stops.

    Most lanes have the rest of one segment, so only one of the five columns varies.
    """
    if len(left) <= _LONGEST_PLAIN_LIST:
        columns: _SavedIntervals = left.T.tolist()
        return columns
    start, length, lane = left.T
    marks = np.append(0, edges)
    start_mark, start_distance = find_runs(marks, start)
    stop_mark, stop_distance = find_runs(marks, start + length)
    return pack_columns(
        np.diff(start_mark, prepend=0),
        start_distance,
        stop_mark - start_mark,
        stop_distance,
        np.diff(lane, prepend=0),
    )


def restore_change(
    saved: SavedChange,
    subsets: Sequence[SubsetSpec],
    known: Collection[str],
    mixture: Mixture,
    position: Position,
    version: int,
) -> Change | None:
    """Return the latest change of a saved run. This replays its history, if that was saved.

    Args:
        saved: What the state says.
        subsets: The saved run's subsets.
        known: The names of those that are not just stand-ins.
        mixture: Gives the settings that no change can alter.
        position: The saved position.
        version: The version of the run's order.
    """
    if saved.changed_at is None:
        return None
    if saved.history is None:
        return Change(saved.changed_at, _passes(saved, subsets, known))

    plans = _plans(saved.history, len(subsets))
    subsets_by_plan = replaying.subsets_of_plans(plans, subsets)
    first_passes = {}
    if plans[0].changed_at is not None:
        first_passes = _passes(saved, subsets_by_plan[0], known)
    history = History(first_passes, plans)
    passes = replaying.replayed(history, subsets_by_plan, mixture, position, version)
    _compare_checksums(passes, known, saved.history)
    return Change(saved.changed_at, passes, history)


def _passes(
    saved: SavedChange, subsets: Sequence[SubsetSpec], known: Collection[str]
) -> dict[str, Pass]:
    if len(saved.passes) != len(subsets):
        raise ValueError(f"it has {len(saved.passes)} passes for {len(subsets)} subsets")
    passes = {}
    unused = set(saved.unused)
    for place, (subset, (number, parts)) in enumerate(zip(subsets, saved.passes)):
        clock = _numbers(saved.clocks.get(subset.name, []))
        unfinished = Pass(
            number, tuple(_part(part, clock.tolist(), place in unused) for part in parts)
        )
        if subset.name not in known:
            unfinished = unfinished.without_shards()
        if not unfinished.fits(subset):
            name = printable(subset.name)
            raise ValueError(f"the unfinished pass of subset {name!r} does not fit it")
        passes[subset.name] = unfinished
    return passes


def _part(saved: _SavedPart, clock: list[int], of_unused: bool) -> Part:
    shards, key, window, block, sequential, saved_lengths, saved_intervals = saved
    lengths = _numbers(saved_lengths)
    if not _are_within(lengths, 0, _LARGEST_NUMBER):
        raise ValueError("the edges of a pass are out of order")
    if clock and (clock[0] < 1 or len(clock) <= max(1, len(lengths))):
        raise ValueError("the clock of a pass is incomplete")
    edges = np.cumsum(lengths)
    return Part(
        np.array(shards, np.int64),
        key,
        ShuffleSizes(window, block) if isinstance(block, int) else ShuffleSizes(window, *block),
        sequential,
        edges,
        _intervals(saved_intervals, edges),
        tuple(clock),
        of_unused,
    )


def _numbers(saved: list[int] | str) -> Ints:
    return unpack_columns(saved, 1)[0] if isinstance(saved, str) else np.array(saved, np.int64)


def _intervals(saved: _SavedIntervals, edges: Ints) -> Ints:
    columns = unpack_columns(saved, 5) if isinstance(saved, str) else list(map(np.array, saved))
    if len(set(map(len, columns))) > 1 or not len(columns[0]):
        raise ValueError("the intervals of a pass are incomplete")
    if not isinstance(saved, str):
        return intervals.table(*columns)

    mark_steps, start_distance, marks_spanned, stop_distance, lane_steps = columns
    marks = np.append(0, edges)
    start_mark = np.cumsum(mark_steps)
    start = marks.take(start_mark, mode="clip") + start_distance
    length = marks.take(start_mark + marks_spanned, mode="clip") + stop_distance - start
    lane = np.cumsum(lane_steps)
    if not _are_within(np.concatenate([start, length - 1, lane]), 0, _LARGEST_NUMBER):
        raise ValueError("the intervals of a pass lie outside it")
    return intervals.table(start, length, lane)


def _plans(saved: _SavedHistory, present_subsets: int) -> tuple[ReplacedPlan, ...]:
    listed = unpack_json(saved.plans)
    plans: tuple[ReplacedPlan, ...] = checked(tuple[ReplacedPlan, ...], listed, "history")
    if not plans or any(plan.changed_at is None for plan in plans[1:]):
        raise ValueError("its list of changes is incomplete")
    later_subsets = [*(len(plan.successors) for plan in plans[1:]), present_subsets]
    if not all(map(_is_possible, plans, later_subsets)):
        raise ValueError("its list of changes has a plan that no run can have had")
    return plans


def _is_possible(plan: ReplacedPlan, later_subsets: int) -> bool:
    all_shares = [plan.shares, *(shares for _, _, shares in plan.stages)]
    by_subset: list[Sequence[Any]] = [plan.items_per_draw, plan.sequential, *plan.sizes]
    windows, blocks, runs = plan.sizes
    unit, amount = plan.amount or ("samples", 0)
    kept = [successor for successor in plan.successors if successor is not None]
    return (
        all(len(values) == len(plan.successors) for values in [*by_subset, *all_shares])
        and all(abs(sum(shares) - 1) < 1e-5 and min(shares) >= 0 for shares in all_shares)
        and _are_within([abs(step) for step, _, _ in plan.stages], 0, MOST_BATCHES)
        and _are_within([ramp for _, ramp, _ in plan.stages], 0, MOST_BATCHES)
        and unit in ("tokens", "samples")
        and 0 <= amount < MOST_BATCHES
        and len(plan.removed_sizes) == len(plan.successors) - len(kept)
        and _are_within(kept, 0, later_subsets - 1)
        and _are_within([number for number, _, _ in plan.caps], 0, len(plan.successors) - 1)
        and all(cap > 0 and 0 <= passes < MOST_BATCHES for _, cap, passes in plan.caps)
        and _are_within([*plan.removed_sizes, *windows, *blocks], 1, _LARGEST_NUMBER)
        and _are_within(runs, 0, _LARGEST_NUMBER)
        and _are_within([plan.batch_size, *plan.items_per_draw], 1, LARGEST_BATCH)
        and _are_within([plan.lanes, plan.group_size], 1, MOST_LANES)
        and 0 <= (plan.changed_at or 0) <= plan.replaced_at < MOST_BATCHES
        and 0 <= plan.batches_before + (plan.changed_at or 0) < MOST_BATCHES
    )


def _are_within(numbers: Ints | list[int], least: int, most: int) -> bool:
    return not len(numbers) or bool(least <= np.min(numbers) and np.max(numbers) <= most)


def _compare_checksums(
    passes: Mapping[str, Pass], known: Collection[str], saved: _SavedHistory
) -> None:
    [checksums] = unpack_columns(saved.checksums, 1)
    if len(checksums) != len(passes):
        raise ValueError(f"it has {len(checksums)} checksums for {len(passes)} subsets")
    for (name, unfinished), checksum in zip(passes.items(), checksums.tolist()):
        if name in known and _checksum(unfinished) != checksum:
            raise ValueError(
                f"its list of changes does not lead to the pass that subset {printable(name)!r} had"
            )
