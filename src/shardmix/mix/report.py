"""What an epoch will hold and cost, worked out from the plan alone."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmix.arrays import Floats, Ints
from shardmix.errors import plain, some
from shardmix.formats.tar.offsets import PAGE
from shardmix.mix.blend import Blend
from shardmix.mix.budget import Budget
from shardmix.mix.mix import Mix, Run
from shardmix.mix.render import PlanReport
from shardmix.plan.chance import frozen_rng
from shardmix.plan.shuffle import STRANDS

NEVER_STEPS = 10_000  # the stretch that is described under stop: never
_TRIALS = 4000


def report(mix: Mix, run: Run, world: int, workers: int) -> PlanReport:
    blend, settings = mix.blend(run.edits), mix.settings
    recipe, position = blend.recipe, run.position
    course = mix.epochs(run.edits, run.layout.group).course(position)
    endless = settings.stop.rule == "never"
    steps = NEVER_STEPS if endless else mix.steps_left(run, world)

    everyone = np.arange(len(recipe.names))
    first, last = position.start // settings.repeats, -(-(position.start + steps * world) // settings.repeats)
    short = course.end.extra and last > course.end.batches
    ends = course.draws.count(everyone, *(course.end if short else (last,)))
    if settings.stop.rule == "once":
        ends = np.minimum(ends, recipe.units)
    starts = course.draws.count(everyone, first)

    def samples_in(draws: Ints) -> Ints:
        per_pass = np.minimum(recipe.sizes, recipe.units * recipe.per_draw)
        return draws // recipe.units * per_pass + draws % recipe.units * recipe.per_draw

    draws, planned = ends - starts, samples_in(ends) - samples_in(starts)
    samples = planned * settings.repeats
    asked = blend.asked if settings.stop.rule == "once" else course.shares
    columns = {
        "name": recipe.names,
        "size": recipe.sizes,
        "shards": [len(pool.counts) for pool in recipe.pools],
        "access": ["sequential" if pool.sequential else "seek" for pool in recipe.pools],
        "asked_share": asked,
        "planned_share": draws / draws.sum(),
        "sample_share": samples / samples.sum(),
        "samples_per_epoch": samples,
        "coverage": np.minimum(1, planned / recipe.sizes),
        "repeats": samples / recipe.sizes,
        "runs_out_first": _chance_to_run_out_first(recipe.units, course.shares),
    }
    rows = [dict(zip(columns, row)) for row in zip(*(np.asarray(column).tolist() for column in columns.values()))]
    lanes = len(mix.plan(run, range(0, 1, world * max(1, workers))).owned)
    sharing = lanes * world * max(1, workers) / run.layout.lanes
    memory, overhead, notes = _cost(blend, run, planned, lanes, sharing)
    return PlanReport(
        batching=settings.batching,
        stop=settings.stop.rule,
        epoch=position.epoch,
        world_size=world,
        workers=workers,
        lanes=run.layout.lanes,
        steps_per_rank=None if endless else steps,
        steps_described=steps,
        samples_per_epoch=int(samples.sum()),
        memory_bytes=memory,
        read_overhead=overhead,
        subsets=rows,
        schedule=[{"step": step, "shares": shares.tolist()} for step, shares in recipe.stairs]
        if len(recipe.stairs) > 1
        else [],
        scales=[scale._asdict() for scale in course.scales],
        lacking_values={name: counts for name, counts in blend.lacking.items() if counts},
        warnings=[*mix.warnings(), *_warnings(blend, rows), *notes],
    )


def _chance_to_run_out_first(units: Ints, shares: Floats) -> Floats:
    """Simulated. With draws arriving at random times, subset i runs out after a Gamma(n[i] + 1) / p[i] wait."""
    with np.errstate(divide="ignore"):
        mean, spread = (units + 1) / shares, np.sqrt(units + 1) / shares
    able = np.flatnonzero(shares > 0)
    near = able[(mean[able] - 6 * spread[able]) <= (mean[able] + 6 * spread[able]).min()]
    trials = min(_TRIALS, 4 * 10**6 // len(near))
    waits = frozen_rng(0).standard_gamma(units[near] + 1.0, (trials, len(near))) / shares[near]
    return np.bincount(near[waits.argmin(axis=1)], minlength=len(units)) / trials


def _cost(blend: Blend, run: Run, samples: Ints, lanes: int, sharing: float) -> tuple[int, float, list[str]]:
    """Estimates of one process's buffers, and of the bytes read per byte delivered, with warnings about both."""
    settings, parts = blend.settings, blend.parts
    sample_bytes = np.array([part.catalog.sample_bytes for part in parts])
    sequential = np.array([part.catalog.sequential for part in parts])
    fetched = sequential | np.array([part.catalog.remote for part in parts])
    window, block = np.array([run.layout.sizes[part.name] for part in parts]).T
    budget = Budget.of(settings.buffer_bytes, fetched.any())
    slices = np.maximum(1, np.minimum(samples, blend.recipe.sizes) / run.layout.lanes)
    held = np.minimum(window, slices)
    windows = int(held * fetched @ sample_bytes) * lanes
    pages = np.minimum(np.ceil(held / block) * lanes, np.ceil(blend.recipe.sizes / PAGE) + 1)[~sequential].sum()
    memory = min(budget.offsets, int(pages) * PAGE * 150) + min(budget.samples + budget.in_flight, 2 * windows)
    crowding = max(1.0, windows / max(1, budget.view(windows)[1]))

    # A sequential reader passes over what is not its own: to reach its slices, between a selection's samples, and
    # again for each part of a window that does not fit.
    stored = np.array([part.catalog.starts[-1] for part in parts])
    shard = stored / np.array([len(part.catalog.rows) for part in parts])
    strands = np.clip(slices // np.maximum(window, 4 * shard), 1, STRANDS)
    passing = stored / blend.recipe.sizes * max(sharing, 1) * (1 if settings.shuffle else run.layout.lanes)
    skipped = strands * shard / 2 / slices * settings.shuffle
    factors = np.where(sequential, (passing + skipped) * crowding, 1.0)
    overhead = float(np.average(factors, weights=samples * sample_bytes + 1e-9))

    notes = []
    if crowding > 1:
        need = math.ceil(2 * windows / 2**20)
        notes.append(
            f"The shuffle windows of one process take {windows / 2**20:,.0f} MiB, which buffer_bytes cannot hold, so "
            f"reads will be small or repeated. Raise buffer_bytes to {need}MiB, or lower shuffle_window."
        )
    if sharing > 1 and fetched.any() and settings.repeats == 1:
        notes.append(f"Processes share the {run.layout.lanes} lanes, so reads will be small or repeated. "
                     "Make lanes a multiple of ranks x workers.")  # fmt: skip
    if overhead > 1.5:
        notes.append(
            f"Sequential access reads about {overhead:.1f} bytes for each byte delivered. Use plain tars and run "
            "`shardmix index`, or use smaller shards or fewer lanes."
        )
    if scattered := {p.catalog.name for p, n in zip(parts, stored / blend.recipe.sizes) if p.catalog.remote and n > 2}:
        notes.append(f"Selections in {some(sorted(scattered))} are scattered over remote shards, so requests will be "
                     "small. Set cache, or copy the shards to a local disk.")  # fmt: skip
    return memory, round(overhead, 2), notes


def _warnings(blend: Blend, rows: list[dict[str, Any]]) -> Iterator[str]:
    settings = blend.settings
    if repeated := [f"{row['name']!r} ({row['repeats']:,.0f} times)" for row in rows if row["repeats"] >= 10]:
        yield f"An epoch repeats {some(repeated)}. If that is too often, lower the weight or shorten the epoch."
    little = {"down": 0.25, "up_down": 0.1}.get(settings.stop.rule, 0)
    drawn = [row for row in rows if row["asked_share"]]
    if unseen := [f"{row['name']!r} ({row['coverage']:.1%})" for row in drawn if row["coverage"] < little]:
        first = max(rows, key=lambda row: row["runs_out_first"])["name"]
        yield (
            f"An epoch sees little of {some(unseen)}, because {first!r} runs out early. Lower that subset's weight, or "
            "use stop: total, whose passes go on in the next epoch."
        )
    for name, counts in blend.lacking.items():
        for path, count in counts.items():
            yield f"{count:,} samples of {plain(name)!r} lack {path} and are left out. Check the name, or add it."
    for catalog in {part.catalog.name: part.catalog for part in blend.parts}.values():
        for shard, damage in catalog.damaged.items():
            yield f"{catalog.place(shard)}: {damage}."
