"""Turns settings into the plan's own rules, since the plan knows no config."""

import functools

from shardmix.config.order import OrderSettings
from shardmix.config.rules import Scales
from shardmix.plan.scales import Scale, scale_table
from shardmix.plan.spec import Rules
from shardmix.plan.stop import Coverage, StopRule


def plan_rules(settings: OrderSettings) -> Rules:
    """Return the rules that some settings stand for, with every default filled in."""
    coverage = Coverage(**dict(settings.stop.up_down))
    stop = StopRule(settings.stop.rule, settings.stop.steps, settings.stop.amount, coverage)
    scales = None
    if settings.scales:
        scales = functools.partial(
            scales_of_epoch, settings.scales, settings.batch_size, stop.each_once
        )
    return Rules(
        seed=settings.seed,
        batch_size=settings.batch_size,
        per_subset=settings.per_subset,
        stop=stop,
        even_draws=settings.draws == "even",
        draws_by_rank=settings.draws == "by_rank",
        drop_last=settings.drop_last,
        shuffle=settings.shuffle,
        sync_ranks=settings.ranks_share_draws,
        repeats=settings.repeats,
        truncate_repeats=settings.truncate_repeats,
        scales=scales,
    )


def scales_of_epoch(
    scales: Scales, batch_size: int, evaluation: bool, epoch: int
) -> tuple[Scale, ...]:
    """Return the scales that an epoch's steps draw from. An evaluation has only the base size."""
    if evaluation:
        return (Scale(*scales.base, batch_size),)
    smallest, largest = scales.bounds(epoch)
    return scale_table(scales.base, smallest, largest, scales.count, batch_size)
