"""What `max_passes` costs: in streaming small samples, and in planning hundreds of caps as one of many lanes."""

import itertools
import json
import random
import statistics
import time
from pathlib import Path
from typing import Any

import shardmix
from benchmarks import data, markdown
from benchmarks.measuring import DATA, FOLDER, MIB, apart, private_memory, timed
from shardmix.config import files
from shardmix.mixture.mixture import Mixture
from shardmix.mixture.stream_state import NewRun

BATCH, STEPS, ROUNDS = 64, 1500, 5
PLANNED_SUBSETS, PLANNED_STEPS = 300, 10**5


def speed(subsets: dict[str, Any]) -> float:
    """Samples per second of CPU time, on one of two lanes, from the first batch on."""
    mix = shardmix.Mixer(subsets, BATCH, stop="never", rank=1, world_size=2)
    batches = iter(shardmix.Loader(mix))
    next(batches)
    started = time.process_time()
    for _ in itertools.islice(batches, STEPS):
        pass
    return STEPS * BATCH / (time.process_time() - started)


def streaming(copies: int) -> list[str]:
    """The small samples as so many subsets. All but one reach their caps, evenly spread over the measured steps."""
    shards = next(iter(data.small(DATA).values()))
    [row] = shardmix.Mixer({"all": shards}).plan()["subsets"]
    uncapped = {f"{number}": {"shards": shards} for number in range(copies)}
    capped = dict(uncapped)
    for number in range(1, copies):
        samples = 2 * STEPS * BATCH * number / copies**2
        capped[f"{number}"] = {"shards": shards, "max_passes": samples / row["size"]}
    rounds = [[apart(speed, subsets) for subsets in (uncapped, capped)] for _ in range(ROUNDS)]
    plain, with_caps = map(statistics.median, zip(*rounds))
    ratio = with_caps / plain
    return [f"{copies - 1}", f"{plain:,.0f}", f"{with_caps:,.0f}", f"{ratio:.0%}", markdown.verdict(ratio >= 0.9)]


def write_config(max_passes: int | None) -> Path:
    """One large subset with half of the weight, and many of 1 to 20 million samples with this cap."""
    folder, rng = FOLDER / "manifests-caps", random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    subsets = {}
    for number in range(PLANNED_SUBSETS + 1):
        count = rng.randint(10**5, 2 * 10**6) if number else 10**8
        listed = [{"url": f"{number}/{shard}.tar", "nsamples": count, "filesize": count * 5000} for shard in range(10)]
        (folder / f"{number}.json").write_text(json.dumps({"shardlist": listed}))
        settings = {"weight": rng.uniform(1, 2), "max_passes": max_passes} if number else {"weight": "50%"}
        subsets[f"{number}"] = {"shards": f"{number}.json", **settings}
    (folder / "mix.json").write_text(json.dumps({"batch_size": BATCH, "stop": "never", "subsets": subsets}))
    return folder / "mix.json"


def planning(max_passes: int | None, lanes: int) -> list[str]:
    """The last lane's first chunk and later ones, 10 billion samples into the run, when most caps are reached."""
    mixture = Mixture.open(files.load(write_config(max_passes)))
    memory = private_memory()
    build, state = timed(lambda: NewRun(mixture).state(lanes))
    first = 10**10 // BATCH // lanes * lanes + lanes - 1
    chunks = state.plan(range(first, first + PLANNED_STEPS * lanes, lanes)).chunks(2**14)
    seek, _ = timed(lambda: next(chunks))
    seconds, samples = timed(lambda: sum(len(chunk.sample) for chunk in itertools.islice(chunks, 20)))
    figures = [f"{build:.2f} s", f"{seek:.2f} s", f"{seconds / samples * 1e6:.1f} µs"]
    caps = PLANNED_SUBSETS if max_passes else 0
    return [f"{caps}", f"{lanes:,}", *figures, f"{(private_memory() - memory) / MIB:.0f} MiB"]


def main() -> None:
    head = ["Caps", "Samples/s without", "With", "Ratio", "90% kept"]
    print(markdown.table(head, [streaming(copies) for copies in (2, 40)]), end="\n\n", flush=True)
    lines = [apart(planning, max_passes, lanes) for lanes in (256, 8192) for max_passes in (None, 2)]
    print(markdown.table(["Caps", "Lanes", "Draw tables", "First chunk", "Per sample", "Memory"], lines))
