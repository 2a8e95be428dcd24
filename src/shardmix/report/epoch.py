"""What an epoch will hold and cost, worked out from the plan alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmix.catalog.selecting.selection import about_lacking
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.randomness import frozen_rng
from shardmix.report import advice
from shardmix.report.cost import CostModel, rest_of_epoch
from shardmix.report.render import PlanReport
from shardmix.report.shown import add_shares, as_shown, shown_shares
from shardmix.util.arrays import Floats, Ints, ceil_div
from shardmix.util.text import first_few

_TRIALS = 4000


def report(state: StreamState, world: int, workers: int) -> PlanReport:
    """The plan from `state` to the end of its epoch, for so many ranks and workers."""
    mixture, position = state.mixture, state.position
    spec, settings = mixture.spec, mixture.settings
    epoch_draws = state.epochs.epoch_draws(position)
    steps, draws, planned, left_in_pass = rest_of_epoch(state, world)
    started = position.next > position.start
    samples = planned * settings.repeats
    shares = epoch_draws.shares
    if (
        position.next
    ):  # a schedule may have moved on since the stream's start, which may be epochs ago
        shares = next(stage for step, stage in reversed(spec.schedule) if step <= state.step)
    asked = mixture.asked if spec.stop.each_once else shares
    columns = {
        "name": spec.names,
        "size": spec.sizes,
        "shards": [
            int(np.count_nonzero(subset.selected.counts))
            if subset.batches
            else len(subset.selected.counts)
            for subset in mixture.subsets
        ],
        "access": [
            "sequential" if state.layout.is_sequential(subset) else "seek"
            for subset in spec.subsets
        ],
        "asked_share": asked,
        "planned_share": draws / draws.sum(),
        "samples_per_epoch": samples,
        "coverage": np.minimum(1, planned / spec.sizes),
        "repeats": samples / spec.sizes,
        "runs_out_first": _chance_to_run_out_first(
            left_in_pass if started else spec.draws_per_pass, shares
        ),
    }
    rows = [
        dict(zip(columns, row))
        for row in zip(*(np.asarray(column).tolist() for column in columns.values()))
    ]
    for row, subset in zip(rows, mixture.subsets):
        inferred = mixture.opener.inferred_kinds.get(subset.catalog.name, {})
        row["kinds"] = {name: str(field.kind) for name, field in inferred.items()}
    rows = [shown for row, subset in zip(rows, mixture.subsets) for shown in as_shown(row, subset)]
    add_shares(rows)
    rows.sort(key=lambda row: row["name"])
    stored = spec.stored(samples)
    per_rank = max(1, workers)
    model = CostModel(state, range(position.next, position.next + steps * world, world * per_rank))
    cost = model.cost(stored)
    notes = [
        *advice.about_counts_only(mixture, state.layout),
        *advice.about_cost(model, stored, cost),
    ]
    return PlanReport(
        batching=settings.batching,
        stop=spec.stop.name,
        epoch=position.epoch,
        world_size=world,
        workers=workers,
        lanes=state.layout.lanes,
        steps_per_rank=None if spec.stop.endless else steps,
        steps_described=steps,
        steps_done=ceil_div(position.next - position.start, world),
        samples_per_epoch=sum(row["samples_per_epoch"] for row in rows),
        packed=bool(settings.pack),
        memory_bytes=cost.memory,
        read_overhead=cost.overhead,
        bytes_fetched=round(cost.fetched.total_bytes * per_rank),
        index_bytes_fetched=round(cost.fetched.index_bytes * per_rank),
        requests=round(cost.fetched.requests * per_rank),
        subsets=rows,
        schedule=[
            {"step": step, "shares": shown_shares(mixture, shares)}
            for step, shares in spec.schedule
        ]
        if len(spec.schedule) > 1
        else [],
        scales=[scale._asdict() for scale in epoch_draws.scales],
        lacking_values={name: counts for name, counts in mixture.lacking.items() if counts},
        warnings=[
            *mixture.warnings(),
            *([] if started else _about_coverage(mixture, rows)),
            *_about_data(mixture),
            *notes,
        ],
    )


def _chance_to_run_out_first(draws_per_pass: Ints, shares: Floats) -> Floats:
    """Simulated. With draws arriving at random times, subset i runs out after a Gamma(n[i] + 1) / p[i] wait."""
    with np.errstate(divide="ignore"):
        mean, spread = (draws_per_pass + 1) / shares, np.sqrt(draws_per_pass + 1) / shares
    able = np.flatnonzero(shares > 0)
    near = able[(mean[able] - 6 * spread[able]) <= (mean[able] + 6 * spread[able]).min()]
    trials = min(_TRIALS, 4 * 10**6 // len(near))
    waits = (
        frozen_rng(0).standard_gamma(draws_per_pass[near] + 1.0, (trials, len(near))) / shares[near]
    )
    return np.bincount(near[waits.argmin(axis=1)], minlength=len(draws_per_pass)) / trials


def _about_coverage(mixture: Mixture, rows: list[dict[str, Any]]) -> Iterator[str]:
    settings = mixture.settings
    if repeated := [
        f"{row['name']!r} ({row['repeats']:,.0f} times)" for row in rows if row["repeats"] >= 10
    ]:
        yield f"An epoch repeats {first_few(repeated)}. If that is too often, lower the weight or shorten the epoch."
    little = {"down": 0.25, "up_down": 0.1}.get(settings.stop.rule, 0)
    drawn = [row for row in rows if row["asked_share"]]
    if unseen := [
        f"{row['name']!r} ({row['coverage']:.1%})" for row in drawn if row["coverage"] < little
    ]:
        first = max(rows, key=lambda row: row["runs_out_first"])["name"]
        yield (
            f"An epoch sees little of {first_few(unseen)}, because {first!r} runs out early. Lower that subset's "
            "weight, or use stop: total, whose passes go on in the next epoch."
        )


def _about_data(mixture: Mixture) -> Iterator[str]:
    for catalog in mixture.catalogs:
        for path, count in mixture.lacking[catalog.name].items():
            yield f"{about_lacking(catalog, path, count)}."
    for catalog in (side for first in mixture.catalogs for side in first.with_joins):
        for shard, damage in catalog.damaged.items():
            yield f"{catalog.describe_shard(shard)}: {damage}."
