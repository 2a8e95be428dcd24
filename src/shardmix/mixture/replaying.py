"""Keeps the list of a stream's changes while that is worth it, and replays a saved one.

What the passes have left takes about two bytes for each subset and lane, which is megabytes in a
large job. The plans that led there take a few bytes for each subset, but a resume must replay them.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardmix.mixture.mixture import Mixture, rules_of
from shardmix.plan.epochs import Epochs, Position
from shardmix.plan.history import ReplacedPlan
from shardmix.plan.passes import Change, History, Pass
from shardmix.plan.plan import Layout, Plan
from shardmix.plan.shuffle import ShuffleSizes
from shardmix.plan.spec import FEW_CAPS, PlanSpec, SubsetSpec
from shardmix.plan.tally import Tally

# A resume may replay for a millisecond for every so many bytes that this saves, up to a limit.
BYTES_FOR_A_MILLISECOND = 50
LONGEST_REPLAY_MS = 20_000

# All ranks must save the same state. So sizes and times are these estimates, and never measured.
_PART_BYTES = 70
_INTERVAL_BYTES = 2
_PLAN_BYTES = 150
_SHARE_BYTES = 10  # with the subset's other entries
_CAP_BYTES = 15
_PLAN_MS = 25
_SUBSET_MS = 0.3
_INTERVAL_MS = 1e-4
_MOVED_INTERVAL_MS = 8e-4  # in a part whose lanes have begun to take over each other's tails


def history_after(
    earlier: PlanSpec,
    layout: Layout,
    position: Position,
    later: PlanSpec,
    passes: Mapping[str, Pass],
) -> History | None:
    """Return the history of a new change, or None if its passes are better saved as they are.

    Args:
        earlier: The plan that the change replaces.
        layout: Its layout.
        position: The position at which it is replaced.
        later: The plan that takes over.
        passes: What is carried into that.
    """
    change = position.change
    before = History({}, ())
    if change:
        before = change.history or History(change.passes, ())
    # Each cap adds a period in which the lanes' draws are counted, until caps share their periods.
    periods = 1 + min(FEW_CAPS, int(np.isfinite(earlier.max_passes).sum()))
    replay_ms = periods * _replay_ms(passes.values(), layout.lanes)
    plan = _described(earlier, layout, position, later, replay_ms)
    history = History(before.first_passes, (*before.plans, plan))

    bytes_saved = _bytes_of_passes(passes.values()) - _bytes_of_history(history)
    allowed_ms = min(LONGEST_REPLAY_MS, bytes_saved / BYTES_FOR_A_MILLISECOND)
    return history if sum(plan.replay_ms for plan in history.plans) <= allowed_ms else None


def _described(
    spec: PlanSpec, layout: Layout, position: Position, later: PlanSpec, replay_ms: int
) -> ReplacedPlan:
    numbers = {name: number for number, name in enumerate(later.names)}
    windows, blocks, runs = map(list, zip(*(layout.sizes[name] for name in spec.names)))
    passes = position.given.passes_of(spec).tolist()
    unit = spec.stage_unit
    return ReplacedPlan(
        changed_at=position.change.batch if position.change else None,
        replaced_at=position.next,
        batches_before=position.batches_before,
        batch_size=spec.rules.batch_size,
        lanes=layout.lanes,
        group_size=layout.group_size,
        replay_ms=replay_ms,
        successors=[numbers.get(name) for name in spec.names],
        removed_sizes=[subset.size for subset in spec.subsets if subset.name not in numbers],
        items_per_draw=spec.items_per_draw.tolist(),
        sequential=[layout.is_sequential(subset) for subset in spec.subsets],
        sizes=(windows, blocks, runs),
        shares=spec.first_shares.tolist(),
        stages=[(step, ramp, shares.tolist()) for step, ramp, shares in spec.stages],
        caps=tuple(
            (number, subset.max_passes, passes[number])
            for number, subset in enumerate(spec.subsets)
            if subset.max_passes
        ),
        amount=None if unit == "step" else (unit, position.given.total(unit)),
    )


def _replay_ms(passes: Collection[Pass], lanes: int) -> int:
    """Estimate how long it takes to replay a plan that has left these passes."""
    milliseconds = _PLAN_MS + _SUBSET_MS * len(passes)
    for count in _interval_counts(passes):
        milliseconds += count * (_INTERVAL_MS if count == lanes else _MOVED_INTERVAL_MS)
    return round(milliseconds)


def _interval_counts(passes: Iterable[Pass]) -> list[int]:
    return [len(part.left) for unfinished in passes for part in unfinished.parts]


def _bytes_of_passes(passes: Iterable[Pass]) -> int:
    return sum(_PART_BYTES + _INTERVAL_BYTES * count for count in _interval_counts(passes))


def _bytes_of_history(history: History) -> int:
    shares = sum(len(plan.shares) * (1 + len(plan.stages)) for plan in history.plans)
    caps = sum(len(plan.caps) for plan in history.plans)
    of_plans = _PLAN_BYTES * len(history.plans) + _SHARE_BYTES * shares + _CAP_BYTES * caps
    return of_plans + _bytes_of_passes(history.first_passes.values())


def subsets_of_plans(
    plans: Sequence[ReplacedPlan], present: Sequence[SubsetSpec]
) -> list[Sequence[SubsetSpec]]:
    """Return the subsets of each replaced plan, followed by the `present` ones.

    A subset that was removed gets a stand-in, which only keeps the draws the same.
    """
    newest_first = [present]
    row_length = present[0].row_length
    for age, plan in enumerate(reversed(plans)):
        removed_sizes = iter(plan.removed_sizes)
        caps = {number: max_passes for number, max_passes, _ in plan.caps}
        subsets = []
        for number, successor in enumerate(plan.successors):
            if successor is None:
                counts = np.array([next(removed_sizes)])
                subset = SubsetSpec(f"\0{age} {number}", counts, row_length=row_length)
            else:
                subset = newest_first[-1][successor]
            batch_size = plan.items_per_draw[number]
            subsets.append(replace(subset, batch_size=batch_size, max_passes=caps.get(number)))
        newest_first.append(subsets)
    return newest_first[::-1]


def replayed(
    history: History,
    subsets: Sequence[Sequence[SubsetSpec]],
    mixture: Mixture,
    position: Position,
    version: int,
) -> Mapping[str, Pass]:
    """Return the passes that the plans of a history have left.

    Args:
        history: The plans, and the passes that the first began with.
        subsets: What `subsets_of_plans` says about them.
        mixture: Gives the settings that no change can alter.
        position: Any position of the stream.
        version: The version of the run's order.
    """
    passes = history.first_passes
    for plan, its_subsets, later_subsets in zip(history.plans, subsets, subsets[1:]):
        epochs, layout = _rebuilt(plan, its_subsets, mixture, version)
        change = None if plan.changed_at is None else Change(plan.changed_at, passes)
        given = _given_before(plan, its_subsets)
        in_plan = replace(position, batches_before=plan.batches_before, change=change, given=given)
        unfinished = Plan(epochs, layout, in_plan, range(0)).passes_at(plan.replaced_at)
        passes = {subset.name: unfinished.get(subset.name, Pass()) for subset in later_subsets}
    return passes


def _given_before(plan: ReplacedPlan, subsets: Sequence[SubsetSpec]) -> Tally:
    """Return a tally that has all that a plan's caps and schedule went by, and nothing else."""
    given = {subsets[number].name: (0, 0, passes) for number, _, passes in plan.caps}
    if plan.amount:
        _, total = plan.amount
        given["\0all"] = (total, total, 0)  # a schedule reads only the sum of one column
    return Tally.of(given)


def _rebuilt(
    plan: ReplacedPlan, subsets: Sequence[SubsetSpec], mixture: Mixture, version: int
) -> tuple[Epochs, Layout]:
    settings = mixture.settings.model_copy(update={"batch_size": plan.batch_size})
    stages = [(step, ramp, np.array(shares)) for step, ramp, shares in plan.stages]
    unit, _ = plan.amount or ("step", 0)
    rules = rules_of(settings, mixture.overrides)
    spec = PlanSpec(rules, subsets, np.array(plan.shares), stages, unit)
    sizes = dict(zip(spec.names, map(ShuffleSizes, *plan.sizes)))
    sequential = dict(zip(spec.names, plan.sequential))
    layout = Layout(plan.lanes, plan.group_size, sizes, version, sequential)
    return Epochs(spec, plan.group_size), layout
