"""Streams a mix for a while, and reports what was delivered and where the time went."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

from shardmix.report.render import MOST_ROWS, percent, shares_of_batches, text_table, unit_of
from shardmix.torch.loader import Loader
from shardmix.torch.mixer import Mixer
from shardmix.util.progress import Progress
from shardmix.util.text import printable

_STAGES = {
    "storage": "seconds_reading",
    "decoding": "seconds_decoding",
    "hand-over": "seconds_handing_over",
}
_CURES = {
    "storage": "More workers or fewer fields would help, and for remote data an index or a cache.",
    "decoding": "More workers would help, or less work per sample.",
    "hand-over": "More workers will not help. Fewer bytes per batch would: resize, or pick fields.",
}


def timed_run(
    mixer: Mixer,
    workers: int,
    steps: int | None = None,
    epoch: int = 0,
    seconds: float | None = None,
    watch: Callable[[Any], None] | None = None,
) -> dict[str, Any]:
    """`steps` may reach into later epochs. Without it the trial is one epoch, or lasts until it is interrupted."""
    mixer.set_epoch(epoch)
    loader = Loader(mixer, num_workers=workers)
    plan = mixer.plan(workers=workers)
    steps = steps or plan["steps_per_rank"]
    batches = (batch for _ in itertools.count() for batch in loader)
    started, first = time.perf_counter(), 0.0

    def speed() -> str:
        return (
            f"{loader.stats()['samples'] / (time.perf_counter() - started):,.0f} {unit_of(plan)}/s"
        )

    try:
        with Progress("Streaming batches", steps, speed) as progress:
            for batch in itertools.islice(batches, steps):
                first = first or time.perf_counter() - started
                if watch:
                    watch(batch)
                progress.advance(1)
                if seconds and time.perf_counter() - started > seconds:
                    break
    except KeyboardInterrupt:
        pass
    elapsed = time.perf_counter() - started
    batches.close()
    return _result(plan, loader.stats(), elapsed, first)


def limit_of(spent: Mapping[str, float], workers: int, elapsed: float) -> str:
    """The stage that takes most time. Workers that are mostly idle are waiting for the main process."""
    idle = workers * elapsed > 2 * sum(spent.values())
    return "hand-over" if idle else max(spent, key=spent.__getitem__)


def _result(
    plan: Mapping[str, Any], stats: Mapping[str, float], elapsed: float, first: float
) -> dict[str, Any]:
    unit = "batches" if shares_of_batches(plan) else "samples"
    subsets = [
        {
            "name": row["name"],
            "asked_share": row["asked_share"],
            "delivered_share": stats[f"{unit}/{row['name']}"] / max(1, stats[unit]),
            "samples": stats[f"samples/{row['name']}"],
        }
        for row in plan["subsets"]
    ]
    spent = {stage: stats[key] for stage, key in _STAGES.items()}
    return {
        "batching": plan["batching"],
        "packed": plan["packed"],
        "workers": plan["workers"],
        "batches": stats["batches"],
        "samples": stats["samples"],
        "seconds": elapsed,
        "seconds_to_first_batch": first,
        "samples_per_second": stats["samples"] / elapsed,
        "seconds_spent": spent,
        "limit": limit_of(spent, plan["workers"], elapsed - first),
        "subsets": subsets,
        "stats": dict(stats),
    }


def shares_text(result: Mapping[str, Any]) -> str:
    rows = [
        [
            printable(row["name"], 40),
            percent(row["asked_share"]),
            percent(row["delivered_share"]),
            f"{row['samples']:,}",
        ]
        for row in result["subsets"][:MOST_ROWS]
    ]
    lines = [text_table(["subset", "asked", "delivered", unit_of(result)], rows)]
    if len(rows) < len(result["subsets"]):
        lines.append(
            f"{len(result['subsets']) - len(rows):,} more subsets are in the data, which --json prints."
        )
    if shares_of_batches(result):
        lines.append("Asked and delivered are shares of the batches.")
    return "\n".join(lines)


def speed_text(result: Mapping[str, Any]) -> str:
    spent, stats, unit = result["seconds_spent"], result["stats"], unit_of(result)
    shares = ", ".join(
        f"{stage} {seconds / (sum(spent.values()) or 1):.0%}" for stage, seconds in spent.items()
    )
    lines = [
        f"{result['samples']:,} {unit} in {result['batches']:,} batches took {result['seconds']:.1f} s: "
        f"{result['samples_per_second']:,.0f} {unit}/s, with the first batch after "
        f"{result['seconds_to_first_batch']:.2f} s.",
        f"Time: {shares}. The limit is {result['limit']}. {_CURES[result['limit']]}",
    ]
    if result["seconds"] < 1:
        lines.append("A run this short is mostly start-up. Pass more --steps for figures to go by.")
    if stats["requests"]:
        lines.append(
            f"Fetched {stats['bytes_fetched'] / 2**20:,.1f} MiB in {stats['requests']:,} requests, with "
            f"{stats['retries']:,} retries."
        )
    if stats["damaged_shards"]:
        lines.append(
            f"Substituted {stats['substitutions']:,} samples. Damaged shards: {stats['damaged_shards']:,}."
        )
    return "\n".join(lines)
