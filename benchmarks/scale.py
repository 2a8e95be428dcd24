"""Planning at web scale, from manifests alone, as one of 1,024 ranks x 8 workers."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.measuring import FOLDER, MIB, apart, timed
from shardmix.config import files
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import NewRun

WORLD, WORKERS = 1024, 8
CASES = [(10**6, 100), (10**5, 100), (10**6, 5000)]  # shards and subsets, for 10^10 samples


def write_manifests(shards: int, subsets: int) -> Path:
    folder, rng = FOLDER / f"manifests-{shards}-{subsets}", random.Random(0)
    if not (folder / "mix.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        each, config = 10**10 // shards, {}
        for subset in range(subsets):
            counts = [each + rng.randint(-each // 10, each // 10) for _ in range(shards // subsets)]
            listed = [
                {"url": f"set{subset:04}/shard-{i:06}.tar", "nsamples": n, "filesize": n * 100_000}
                for i, n in enumerate(counts)
            ]
            (folder / f"set{subset:04}.json").write_text(json.dumps({"shardlist": listed}))
            config[f"set{subset:04}"] = {"shards": f"set{subset:04}.json", "weight": rng.uniform(1, 10)}
        (folder / "mix.json").write_text(json.dumps({"batch_size": 64, "subsets": config}))
    return folder / "mix.json"


def plan_command(config: Path) -> tuple[float, int]:
    """Seconds and peak resident bytes of the whole `shardmix plan` process."""
    command = [sys.executable, "-m", "shardmix", "plan", config, f"--world-size={WORLD}", f"--workers={WORKERS}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    seconds, (_, status, usage) = timed(lambda: os.wait4(process.pid, 0))
    if status:
        sys.exit("shardmix plan failed")
    return seconds, usage.ru_maxrss * 1024


def in_worker(config: Path) -> tuple[float, float, int]:
    """The slowest of three seeks, the seconds per planned sample, and the memory that a forked worker adds."""
    state = NewRun(Mixture.open(files.load(config))).state(WORLD, WORKERS)
    state.build_draw_tables()
    numbers = state.batch_numbers(WORLD - 1, WORLD)[WORKERS - 1 :: WORKERS]  # the last lane has the most before it
    reader, writer = os.pipe()
    if not os.fork():
        seeks = []
        for part in (0, 0.5, 0.9):
            rest = numbers[int(part * len(numbers)) :]
            seeks.append(timed(lambda rest=rest: state.plan(rest).batches(rest[:1]))[0])
        chunks = state.plan(numbers).chunks(2**14)
        next(chunks)
        seconds, samples = timed(lambda: sum(len(chunk.sample) for chunk in chunks))
        os.write(writer, json.dumps([max(seeks), seconds / samples, psutil.Process().memory_full_info().uss]).encode())
        os._exit(0)
    os.close(writer)
    os.wait()
    return tuple(json.loads(os.read(reader, 1000)))


def main() -> None:
    print("| Shards | Subsets | Load and plan | Peak memory | Seek | Per sample | A worker's own memory |")
    print("|---|---|---|---|---|---|---|")
    for shards, subsets in CASES:
        config = apart(write_manifests, shards, subsets)
        seconds, peak = plan_command(config)
        seek, per_sample, own = apart(in_worker, config)
        figures = (
            f"{seconds:.1f} s | {peak / 1e6:.0f} MB | {seek:.2f} s | {per_sample * 1e6:.1f} µs | {own / MIB:.0f} MiB"
        )
        print(f"| {shards:,} | {subsets:,} | {figures} |", flush=True)
