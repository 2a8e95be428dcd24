"""The cost of a resume, and whether memory and open files stay flat over many epochs and many shards."""

import itertools
import resource
import statistics
from typing import Any

import psutil
import webdataset

import shardmix
from benchmarks import data
from benchmarks.measuring import DATA, MIB, apart, private_memory, timed


def first_batch(subsets: dict[str, str], workers: int, state: dict[str, Any] | None) -> float:
    def start() -> Any:
        loader = shardmix.Loader(shardmix.Mixer(subsets, 64, stop="all_exhausted"), num_workers=workers)
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        return next(batches), batches

    return timed(start)[0]


def late_state(subsets: dict[str, str], workers: int) -> dict[str, Any]:
    loader = shardmix.Loader(shardmix.Mixer(subsets, 64, stop="all_exhausted"), num_workers=workers)
    for _ in itertools.islice(loader, len(loader) * 9 // 10):
        pass
    return loader.state_dict()


def many_shards() -> dict[str, str]:
    folder = DATA / "many-shards"
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(0 if not (folder / "done").exists() else 10_000, 10_000):
        with (folder / f"{shard:05}.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
            for sample in range(4):
                writer.write({"__key__": f"{shard}_{sample}", "bin": bytes(1000)})
    (folder / "done").touch()
    return {"many": str(folder)}


def readings(subsets: dict[str, str], epochs: int) -> str:
    """Memory and the most open files, in the second epoch and in the last, under a limit of 256 descriptors."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    loader, found = shardmix.Loader(shardmix.Mixer(subsets, 64, stop="total")), []
    for _ in range(epochs):
        seen = [(private_memory(), psutil.Process().num_fds()) for _ in itertools.islice(loader, 0, None, 50)]
        found.append((max(memory for memory, _ in seen) / MIB, max(files for _, files in seen)))
    return ", ".join(f"{found[e - 1][0]:.0f} MiB and {found[e - 1][1]} files in epoch {e}" for e in (2, epochs))


def main() -> None:
    small = data.small(DATA)
    next(iter(shardmix.Loader(shardmix.Mixer(small))))  # index, and import what the first batch needs
    for workers in (0, 2):
        state = apart(late_state, small, workers)
        rounds = [[apart(first_batch, small, workers, start) for start in (None, state)] for _ in range(7)]
        fresh, resumed = map(statistics.median, zip(*rounds))
        print(f"First batch, {workers} workers: {fresh:.3f} s fresh, {resumed:.3f} s at 90%, {resumed / fresh:.2f}x")
    print("Small samples:", apart(readings, small, 20))
    print("10,000 shards:", apart(readings, many_shards(), 5))
