"""Streams a mix for a while, and reports what was delivered and where the time went."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

from shardmix.report.render import (
    MAX_TABLE_ROWS,
    hidden_subsets_note,
    percent,
    shares_count_batches,
    subset_label,
    text_table,
    unit_of,
)
from shardmix.torch.loader import Loader, epoch_after_epoch
from shardmix.torch.mixer import Mixer
from shardmix.util.progress import Progress

# The key in `Loader.stats` that has the time of each stage.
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
    on_batch: Callable[[Any], None] | None = None,
) -> dict[str, Any]:
    """Stream batches until a limit is reached or Ctrl-C is pressed, and return the measurements.

    Args:
        mixer: The mix to stream.
        workers: The number of DataLoader workers.
        steps: The number of batches, which may reach into later epochs. By default it is one epoch,
            and unlimited for a stream that never stops.
        epoch: The epoch to start with.
        seconds: A limit on the time.
        on_batch: Is called with each batch.
    """
    mixer.set_epoch(epoch)
    loader = Loader(mixer, num_workers=workers)
    plan = mixer.plan(workers=workers)
    steps = steps or plan["steps_per_rank"]
    batches = epoch_after_epoch(loader)
    seconds_to_first_batch = 0.0
    started = time.perf_counter()

    def elapsed() -> float:
        return time.perf_counter() - started

    def speed() -> str:
        return f"{loader.stats()['samples'] / elapsed():,.0f} {unit_of(plan)}/s"

    try:
        with Progress("Streaming batches", steps, speed) as progress:
            for batch in itertools.islice(batches, steps):
                if not seconds_to_first_batch:
                    seconds_to_first_batch = elapsed()
                if on_batch:
                    on_batch(batch)
                progress.advance(1)
                if seconds and elapsed() > seconds:
                    break
    except KeyboardInterrupt:
        pass
    total_seconds = elapsed()
    batches.close()
    return _result(plan, loader.stats(), total_seconds, seconds_to_first_batch)


def bottleneck(seconds_by_stage: Mapping[str, float], workers: int, elapsed: float) -> str:
    """Return the stage that limits the speed, which is usually the one that takes the most time.

    But workers that are idle more than half the time are waiting for the main process.
    """
    are_mostly_idle = workers * elapsed > 2 * sum(seconds_by_stage.values())
    if are_mostly_idle:
        return "hand-over"
    return max(seconds_by_stage, key=lambda stage: seconds_by_stage[stage])


def _result(
    plan: Mapping[str, Any],
    stats: Mapping[str, float],
    seconds: float,
    seconds_to_first_batch: float,
) -> dict[str, Any]:
    unit = "batches" if shares_count_batches(plan) else "samples"
    subsets = [
        {
            "name": subset["name"],
            "asked_share": subset["asked_share"],
            "delivered_share": stats[f"{unit}/{subset['name']}"] / max(1, stats[unit]),
            "samples": stats[f"samples/{subset['name']}"],
        }
        for subset in plan["subsets"]
    ]
    seconds_by_stage = {stage: stats[key] for stage, key in _STAGES.items()}
    return {
        "batching": plan["batching"],
        "packed": plan["packed"],
        "workers": plan["workers"],
        "batches": stats["batches"],
        "samples": stats["samples"],
        "seconds": seconds,
        "seconds_to_first_batch": seconds_to_first_batch,
        "samples_per_second": stats["samples"] / seconds,
        "seconds_spent": seconds_by_stage,
        "limit": bottleneck(seconds_by_stage, plan["workers"], seconds - seconds_to_first_batch),
        "subsets": subsets,
        "stats": dict(stats),
    }


def shares_text(result: Mapping[str, Any]) -> str:
    """Return the asked and the delivered shares of a `timed_run` as a table."""
    rows = [
        [
            subset_label(subset["name"]),
            percent(subset["asked_share"]),
            percent(subset["delivered_share"]),
            f"{subset['samples']:,}",
        ]
        for subset in result["subsets"][:MAX_TABLE_ROWS]
    ]
    lines = [text_table(["subset", "asked", "delivered", unit_of(result)], rows)]
    if note := hidden_subsets_note(result):
        lines.append(note)
    if shares_count_batches(result):
        lines.append("Asked and delivered are shares of the batches.")
    return "\n".join(lines)


def speed_text(result: Mapping[str, Any]) -> str:
    """Return the speed of a `timed_run`, where its time went, and what would make it faster."""
    unit = unit_of(result)
    stats = result["stats"]
    limit = result["limit"]
    total_spent = sum(result["seconds_spent"].values()) or 1
    time_shares = [
        f"{stage} {seconds / total_spent:.0%}" for stage, seconds in result["seconds_spent"].items()
    ]
    lines = [
        f"{result['samples']:,} {unit} in {result['batches']:,} batches took "
        f"{result['seconds']:.1f} s: {result['samples_per_second']:,.0f} {unit}/s, with the first "
        f"batch after {result['seconds_to_first_batch']:.2f} s.",
        f"Time: {', '.join(time_shares)}. The limit is {limit}. {_CURES[limit]}",
    ]
    if result["seconds"] < 1:
        lines.append("A run this short is mostly start-up. Pass more --steps for reliable figures.")
    if stats["requests"]:
        lines.append(
            f"Fetched {stats['bytes_fetched'] / 2**20:,.1f} MiB in {stats['requests']:,} requests, "
            f"with {stats['retries']:,} retries."
        )
    if stats["damaged_shards"]:
        lines.append(
            f"Substituted {stats['substitutions']:,} samples. "
            f"Corrupt shards: {stats['damaged_shards']:,}."
        )
    return "\n".join(lines)
