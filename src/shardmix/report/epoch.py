"""Works out what an epoch will hold and cost, from the plan alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmix.catalog.selecting.selection import about_lacking
from shardmix.mixture.items.base import Entry, ReportRow
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import StreamState
from shardmix.plan.randomness import frozen_rng
from shardmix.report import advice
from shardmix.report.caps import CapReached, caps_reached
from shardmix.report.cost import CostModel, RestOfEpoch, rest_of_epoch
from shardmix.report.file_cost import file_cost
from shardmix.report.mixing import Mixing, about_mixing, count_places
from shardmix.report.render import PlanReport
from shardmix.util.arrays import Floats, Ints, ceil_div
from shardmix.util.text import first_few

_TRIALS = 4000  # of the simulation of which subset runs out first
_MAX_SIMULATED_WAITS = 2 * 10**6
_MANY_REPEATS = 10
_LOW_COVERAGE = {"down": 0.25, "up_down": 0.1}  # by stop rule


def report(state: StreamState, world: int, workers: int) -> PlanReport:
    """Describe the plan from `state` to the end of its epoch, for so many ranks and workers."""
    mixture = state.mixture
    position = state.position
    spec = mixture.spec
    state.refuse_if_ended()
    state.check_caps(world)
    rest = rest_of_epoch(state, world)

    processes_per_rank = max(1, workers)
    end = position.next + rest.steps * world
    model = CostModel(state, range(position.next, end, world * processes_per_rank))
    stored_samples = spec.stored(rest.samples * mixture.settings.repeats)
    cost = model.cost(stored_samples)
    files = file_cost(model.shards, stored_samples)
    mixing = count_places(state, model.shards, model.plan, world, rest.steps)
    caps = caps_reached(state, world)
    rows = _subset_rows(state, rest, mixing, _present_shares(state, caps))

    warnings = mixture.warnings()
    if position.next == position.start:
        warnings += _about_coverage(mixture, rows)
    warnings += _about_data(mixture)
    if not position.epoch:
        warnings += _about_begun_documents(mixture)
    warnings += advice.about_counts_only(mixture, state.layout)
    warnings += advice.about_cost(model, stored_samples, cost)
    warnings += files.advice
    if mixing:
        warnings += about_mixing(model.shards, mixing)

    return PlanReport(
        batching=mixture.settings.batching,
        stop=spec.stop.name,
        epoch=position.epoch,
        world_size=world,
        workers=workers,
        lanes=state.layout.lanes,
        steps_per_rank=None if spec.stop.endless else rest.steps,
        steps_described=rest.steps,
        steps_done=ceil_div(position.next - position.start, world),
        samples_per_epoch=sum(row["samples_per_epoch"] for row in rows),
        held_out=sum(mixture.held_out.values()),
        packed=mixture.entry is not Entry.SAMPLE,
        batch_samples=mixing.batch_samples if mixing else None,
        batch_places=mixing.batch_places if mixing else None,
        window_places=int(mixing.window_places.sum()) if mixing else None,
        memory_bytes=cost.memory + files.held_bytes(model.budget.file_bytes, mixture.settings),
        read_overhead=cost.overhead,
        bytes_fetched=round(
            cost.fetched.total_bytes * processes_per_rank + files.fetched_bytes / world
        ),
        index_bytes_fetched=round(cost.fetched.index_bytes * processes_per_rank),
        requests=round(cost.fetched.requests * processes_per_rank + files.requests / world),
        files_read=round(files.files / world),
        file_bytes=round(files.nbytes / world),
        subsets=rows,
        run=None if spec.stop.endless else state.advanced(rest.steps * world).progress(),
        schedule=_described_schedule(state),
        caps=_described_caps(mixture, caps),
        scales=[scale._asdict() for scale in state.epochs.epoch_draws(position).scales],
        lacking_values={name: counts for name, counts in mixture.lacking.items() if counts},
        warnings=warnings,
    )


def _described_schedule(state: StreamState) -> list[dict[str, Any]]:
    """Return an entry for each period of constant shares, with its start in both units."""
    spec = state.mixture.spec
    if len(spec.schedule) == 1:
        return []
    return [
        {spec.stage_unit: time}
        | {"step": state.step_at(time), "shares": _shares_by_row(state.mixture, shares)}
        for time, shares in spec.schedule
    ]


def _described_caps(mixture: Mixture, caps: list[CapReached]) -> list[dict[str, Any]]:
    """Return an entry for each step in which some subsets reach their `max_passes`."""
    return [
        {
            "step": step,
            "subsets": [
                value.name for number in numbers for value in mixture.subsets[number].shown
            ],
            "shares": _shares_by_row(mixture, shares),
        }
        for step, numbers, shares in caps
    ]


def _subset_rows(
    state: StreamState, rest: RestOfEpoch, mixing: Mixing | None, shares: Floats
) -> list[ReportRow]:
    """Return a row for each subset that the user knows, sorted by name."""
    mixture = state.mixture
    spec = mixture.spec
    has_started = state.position.next > state.position.start
    draws_left = rest.left_in_pass if has_started else spec.draws_per_pass
    items = rest.samples * mixture.settings.repeats
    # These count the plan's items, until `Items.describe` restates them.
    columns = {
        "asked_share": mixture.asked if spec.stop.each_once else shares,
        "planned_share": rest.draws / rest.draws.sum(),
        "samples_per_epoch": items,
        "coverage": np.minimum(1, rest.samples / spec.sizes),
        "repeats": items / spec.sizes,
        "runs_out_first": _chance_to_run_out_first(draws_left, shares),
    }
    figures_by_subset = zip(*(column.tolist() for column in columns.values()))

    window_places = mixing.window_places.tolist() if mixing else [0] * len(mixture.subsets)

    rows = []
    for subset, figures, places in zip(mixture.subsets, figures_by_subset, window_places):
        inferred = mixture.opener.inferred_kinds.get(subset.catalog.name, {})
        row = {
            "name": subset.name,
            "size": subset.size,
            "shards": len(subset.selected.counts),
            "access": "sequential" if state.layout.is_sequential(subset) else "seek",
            **dict(zip(columns, figures)),
            "max_passes": subset.max_passes,
            "window_places": places or None,
            "kinds": {name: str(field.kind) for name, field in inferred.items()},
        }
        for value, value_row in zip(subset.shown, subset.items.describe(row)):
            held_out = mixture.held_out.get(value.name, 0)
            rows.append(value_row | {"name": value.name, "held_out": held_out})
    _add_shares(rows, "sample_share", "samples_per_epoch")
    if "length_per_epoch" in rows[0]:
        _add_shares(rows, "length_share", "length_per_epoch")
    return sorted(rows, key=lambda row: row["name"])


def _present_shares(state: StreamState, caps: list[CapReached]) -> Floats:
    """Return the probability of drawing each subset at the state's position."""
    if not state.position.next:
        return state.epochs.epoch_draws(state.position).shares
    # A schedule may have moved on since the stream's start, which may be epochs ago.
    shares = state.scheduled_shares(state.step)
    ended = [number for step, numbers, _ in caps if (step or 0) < state.step for number in numbers]
    others = shares * np.isin(np.arange(len(shares)), ended, invert=True)
    return others / others.sum() if ended and others.any() else shares


def _add_shares(rows: list[ReportRow], share_column: str, amount_column: str) -> None:
    """Add a column with each row's share of the total of another column."""
    total = sum(row[amount_column] for row in rows)
    for row in rows:
        row[share_column] = row[amount_column] / (total or 1)


def _shares_by_row(mixture: Mixture, shares: Floats) -> list[float]:
    """Turn the shares of the plan's subsets into those of the report's rows."""
    by_name = {}
    for subset, share in zip(mixture.subsets, shares.tolist()):
        for value, value_share in zip(subset.shown, subset.items.value_shares()):
            by_name[value.name] = share * value_share
    return [by_name[name] for name in sorted(by_name)]


def _chance_to_run_out_first(draws_left: Ints, shares: Floats) -> Floats:
    """Estimate each subset's chance to be the first that runs out, by Monte Carlo simulation.

    If draws arrive as a Poisson process, a subset runs out after a wait that is distributed as
    Gamma(draws_left + 1) / share.
    """
    drawn = np.flatnonzero(shares > 0)
    mean = (draws_left[drawn] + 1) / shares[drawn]
    deviation = np.sqrt(draws_left[drawn] + 1) / shares[drawn]
    # Only the subsets within six standard deviations of the first have a chance.
    rivals = drawn[mean - 6 * deviation <= (mean + 6 * deviation).min()]
    trials = min(_TRIALS, _MAX_SIMULATED_WAITS // len(rivals))
    gammas = frozen_rng(0).standard_gamma(draws_left[rivals] + 1.0, (trials, len(rivals)))
    first = rivals[(gammas / shares[rivals]).argmin(axis=1)]
    return np.bincount(first, minlength=len(draws_left)) / trials


def _about_coverage(mixture: Mixture, rows: list[ReportRow]) -> Iterator[str]:
    """Yield warnings about subsets that an epoch repeats often, or sees little of."""
    repeated = [row for row in rows if row["repeats"] >= _MANY_REPEATS]
    if repeated:
        listed = first_few(f"{row['name']!r} ({row['repeats']:,.0f} times)" for row in repeated)
        yield (
            f"An epoch repeats {listed}. If that is too often, lower the weight or shorten the "
            "epoch."
        )
    low_coverage = _LOW_COVERAGE.get(mixture.settings.stop.rule, 0)
    uncapped = [row for row in rows if row["asked_share"] and (row["max_passes"] or 1) >= 1]
    little_seen = [row for row in uncapped if row["coverage"] < low_coverage]
    if little_seen:
        listed = first_few(f"{row['name']!r} ({row['coverage']:.1%})" for row in little_seen)
        first = max(rows, key=lambda row: row["runs_out_first"])["name"]
        yield (
            f"An epoch sees little of {listed}, because {first!r} runs out early. Lower that "
            "subset's weight, or use stop: total, whose passes go on in the next epoch."
        )


def _about_data(mixture: Mixture) -> Iterator[str]:
    """Yield warnings about samples that lack a value, and about corrupt shards."""
    for catalog in mixture.catalogs:
        for path, count in mixture.lacking[catalog.name].items():
            yield f"{about_lacking(catalog, path, count)}."
    for subset_catalog in mixture.catalogs:
        for catalog in subset_catalog.with_joins:
            for shard, error in catalog.damaged.items():
                yield f"{catalog.describe_shard(shard)}: {error}."


def _about_begun_documents(mixture: Mixture) -> Iterator[str]:
    """Say how many tokens `after` leaves out because other pieces of their documents were used."""
    by_name = mixture.opener.earlier_use.tokens_left_out
    names = [catalog.name for catalog in mixture.catalogs if catalog.name in by_name]
    if names:
        names.sort(key=by_name.__getitem__, reverse=True)
        listed = first_few(f"{name!r} ({by_name[name]:,})" for name in names)
        yield (
            f"The first pass leaves out {sum(by_name[name] for name in names):,} tokens that the "
            f"earlier run did not deliver, of {listed}. A document of which a piece was delivered "
            "counts as used."
        )
