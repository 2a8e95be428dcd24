"""The stratified sampler beside a draw-by-draw loop, and split_by with 1,000 classes beside the unsplit mix."""

import bisect
import itertools
import random
import statistics
import tarfile
from collections.abc import Iterator

import numpy as np

import shardmix
from benchmarks.measuring import DATA, MIB, apart, memory_growth, timed

SIZES = {"s1": 45455, "s2": 90909, "s3": 136364, "s4": 181818, "s5": 227273, "s6": 136364, "s7": 181818}
WEIGHTS = {"s1": 5, "s2": 4, "s3": 3, "s4": 2, "s5": 1, "s6": 0, "s7": "25%"}
SHARES = [0.25, 0.2, 0.15, 0.1, 0.05, 0, 0.25]
BATCH, ROUNDS = 1000, 5


def draw_by_draw(names: np.ndarray, batches: int) -> Iterator[list[int]]:
    """The usual way: a uniform draw, a search of the intervals and a pop for each index."""
    members = [np.flatnonzero(names == name) for name in SIZES]
    edges, rng = list(itertools.accumulate(SHARES)), np.random.default_rng(0)
    left: list[list[int]] = [[] for _ in members]
    for _ in range(batches):
        batch = []
        for _ in range(BATCH):
            subset = min(bisect.bisect(edges, rng.random()), len(edges) - 1)
            left[subset] = left[subset] or rng.permutation(members[subset]).tolist()
            batch.append(left[subset].pop())
        yield batch


def samplers() -> None:
    names = np.random.default_rng(0).permutation(np.repeat(list(SIZES), list(SIZES.values())))
    stop = {"up_down": {"min_induced_ratio": 0.25}}
    building, sampler = timed(lambda: shardmix.StratifiedSubsetsBatchSampler(BATCH, names, WEIGHTS, stop=stop, seed=0))

    def speed(batches: Iterator[list[int]]) -> float:
        seconds, count = timed(lambda: sum(map(len, batches)))
        return count / seconds

    rounds = [(speed(iter(sampler)), speed(draw_by_draw(names, len(sampler)))) for _ in range(ROUNDS)]
    ours, loop = map(statistics.median, zip(*rounds))
    print(
        f"Stratified sampler: {ours:,.0f} indices/s (built in {building:.1f} s). Loop: {loop:,.0f}. {ours / loop:.1f}x"
    )


def classes() -> str:
    """A million samples of a 400-byte text and one of 1,000 labels, in 100 shards."""
    folder, rng = DATA / "classes", random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(100 if not (folder / "done").exists() else 0):
        with (folder / f"{shard:03}.tar").open("wb") as file:
            for sample in range(10_000):
                for field, data in (("cls", b"%d" % rng.randrange(1000)), ("txt", rng.randbytes(400))):
                    header = tarfile.TarInfo(f"{shard:03}{sample:04}.{field}")
                    header.size = len(data)
                    file.write(header.tobuf(tarfile.USTAR_FORMAT) + data.ljust(512, b"\0"))
            file.write(bytes(1024))
    (folder / "done").touch()
    return str(folder)


def epoch(folder: str, split_by: str | None) -> tuple[float, float]:
    with memory_growth() as growth:
        loader = shardmix.Loader(shardmix.Mixer({"a": shardmix.Subset(folder, split_by=split_by)}, 64, stop="total"))
        seconds, count = timed(lambda: sum(len(batch["txt"]) for batch in loader))
        return count / seconds, growth() / MIB


def main() -> None:
    samplers()
    folder = classes()
    next(iter(shardmix.Loader(shardmix.Mixer({"a": shardmix.Subset(folder, split_by="cls")}))))  # index and gather
    rounds = [[apart(epoch, folder, split_by) for split_by in (None, "cls")] for _ in range(3)]
    (whole, _), (split, peak) = (np.median(runs, axis=0) for runs in zip(*rounds))
    print(f"Unsplit: {whole:,.0f} samples/s. 1,000 classes: {split:,.0f} ({split / whole:.0%}), in {peak:.0f} MiB")
