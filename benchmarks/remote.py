"""An epoch over HTTP on loopback: bytes and requests, the cost of latency, webdataset beside us, and peak memory."""

import contextlib
import itertools
import multiprocessing
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import braceexpand
import webdataset

import shardmix
from benchmarks import data
from benchmarks.measuring import DATA, MIB, apart, memory_growth, timed
from tests.support.server import Server

LATENCY, ROUNDS = 0.05, 3
WEIGHTS = (5, 3, 2)


@contextlib.contextmanager
def serving(latency: float) -> Iterator[str]:
    with Server(DATA) as server:
        server.latency = latency
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        yield server.url
        process.kill()


def moved(subsets: dict[str, str], url: str) -> list[str]:
    return [pattern.replace(str(DATA), url) for pattern in subsets.values()]


def ours(patterns: list[str]) -> dict[str, Any]:
    """One epoch in one process, timed from building the mix. Under `down` it ends within its shuffle windows."""

    def epoch() -> dict[str, float]:
        subsets = {str(i): shardmix.Subset(p, weight=w) for i, (p, w) in enumerate(zip(patterns, WEIGHTS))}
        loader = shardmix.Loader(shardmix.Mixer(subsets, 64, stop="down"))
        stored = 0
        for batch in loader:
            # Each member has a PAX header, its records and its own header, and is padded to 512 bytes.
            sizes = (len(value) for name, values in batch.items() if name[:2] != "__" for value in values)
            stored += sum(1536 + (size + 511) // 512 * 512 for size in sizes)
        return loader.stats() | {"stored": stored}

    seconds, stats = timed(epoch)
    return stats | {"speed": stats["samples"] / seconds}


def theirs(patterns: list[str], samples: int) -> float:
    sources = [
        webdataset.WebDataset(list(braceexpand.braceexpand(p)), shardshuffle=100).shuffle(1000) for p in patterns
    ]
    seconds, count = timed(lambda: sum(1 for _ in itertools.islice(webdataset.RandomMix(sources, WEIGHTS), samples)))
    return count / seconds


def peak(patterns: list[str], subsets: int, buffer_bytes: int, access: str, steps: int) -> float:
    with memory_growth() as growth:
        named = {str(i): shardmix.Subset(p, access=access) for i, p in zip(range(subsets), itertools.cycle(patterns))}
        for _ in shardmix.Mixer(named, 64, stop={"steps": steps}, buffer_bytes=buffer_bytes):
            pass
        return growth() / MIB


def main() -> None:
    workloads = {"small": (data.small(DATA), 20_000, 1500), "images": (data.images(DATA), 10_000, 150)}
    for subsets, *_ in workloads.values():
        subprocess.run([sys.executable, "-m", "shardmix", "index", *subsets.values()], check=True, capture_output=True)
    next(iter(shardmix.Loader(shardmix.Mixer(workloads["small"][0]))))  # imports what the first batch needs
    import aiohttp  # noqa: F401 (for the same reason)

    with serving(0) as near, serving(LATENCY) as far:
        print("| Samples | Bytes fetched | Mean request | Samples/s | With 50 ms | webdataset with 50 ms |")
        print("|---|---|---|---|---|---|")
        for name, (subsets, samples, _) in workloads.items():
            rounds = [[apart(ours, moved(subsets, url)) for url in (near, far)] for _ in range(ROUNDS)]
            quick, slow = (statistics.median(run["speed"] for run in runs) for runs in zip(*rounds))
            peer, run = apart(theirs, moved(subsets, far), samples), rounds[0][0]
            fetched = run["bytes_fetched"]
            cost = f"{fetched / run['stored']:.3f}x | {fetched / run['requests'] / 1024:,.0f} KiB"
            print(f"| {name} | {cost} | {quick:,.0f} | {slow:,.0f} ({slow / quick:.0%}) | {peer:,.0f} |", flush=True)
        print("\n| Samples | Access | buffer_bytes | Peak growth, 3 subsets | 300 subsets |\n|---|---|---|---|---|")
        for name, access, mib in [("small", "seek", 512), ("images", "seek", 512), ("images", "seek", 64),
                                  ("images", "sequential", 512)]:  # fmt: skip
            subsets, _, steps = workloads[name]
            peaks = [apart(peak, moved(subsets, near), count, mib * MIB, access, steps) for count in (3, 300)]
            print(f"| {name} | {access} | {mib} MiB | {peaks[0]:.0f} MiB | {peaks[1]:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
