"""Describes a plan that a change has replaced, so that what it has used can be worked out again."""

from typing import NamedTuple


class ReplacedPlan(NamedTuple):
    """What may differ between the plans of one stream. Its fields are saved, in this order.

    The lists have an entry for each of its subsets, which it knows only through the next plan's.

    Attributes:
        changed_at: The batch of the change that began it, or None if it began with the stream.
        replaced_at: The first batch that it did not deliver.
        batches_before: As in its `Position`.
        batch_size: The mix's.
        lanes: As in its `Layout`.
        group_size: As in its `Layout`.
        replay_ms: About how long it takes to work out what it has used.
        successors: Each subset's number in the next plan, or None if it was removed.
        removed_sizes: The items of each subset that was removed. This list has no others.
        items_per_draw: As in its `PlanSpec`.
        sequential: Whether each subset's access was sequential.
        sizes: The three columns of the subsets' `ShuffleSizes`.
        shares: The first shares.
        stages: As in its `PlanSpec`.
        caps: For each subset with `max_passes`: its number, that cap, and the passes that it had
            given when the plan began.
        amount: If its stages are in tokens or samples: that unit, and how many the run had given
            when the plan began. It is saved only then.
    """

    changed_at: int | None
    replaced_at: int
    batches_before: int
    batch_size: int
    lanes: int
    group_size: int
    replay_ms: int
    successors: list[int | None]
    removed_sizes: list[int]
    items_per_draw: list[int]
    sequential: list[bool]
    sizes: tuple[list[int], list[int], list[int]]
    shares: list[float]
    stages: list[tuple[int, int, list[float]]]
    caps: tuple[tuple[int, float, float], ...] = ()
    amount: tuple[str, int] | None = None
