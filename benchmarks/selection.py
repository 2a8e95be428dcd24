"""Selects from 100 million rows of Parquet by a score and by a list of 20 million uids, as DataComp's filters do.

It builds the mix twice, each time in a new process, and then starts workers.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil

from benchmarks import markdown
from benchmarks.measuring import DATA

FILES, ROWS, LISTED = 100, 1_000_000, 20_000_000
FOLDER = DATA / "selection"


def write() -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if (FOLDER / "uids.npy").exists():
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    rng, listed = np.random.default_rng(0), []
    for number in range(FILES):
        raw = rng.bytes(16 * ROWS)
        digits = pa.Array.from_buffers(pa.binary(32), ROWS, [None, pa.py_buffer(raw.hex().encode())])
        table = pa.table({"uid": digits.cast(pa.string()), "score": rng.random(ROWS, np.float32)})
        pq.write_table(table, FOLDER / f"{number:03}.parquet", row_group_size=10_000, use_dictionary=False)
        listed.append(np.frombuffer(raw, ">u8,>u8")[:: FILES * ROWS // LISTED].astype("u8,u8"))
    np.save(FOLDER / "uids.npy", np.concatenate(listed))


def build() -> dict[str, float]:
    import shardmix
    from shardmix import Mixer

    process, start = psutil.Process(), time.perf_counter()
    before = process.memory_info().rss
    where = {"score": {"min": 0.25}, "uid": {"in_file": FOLDER / "uids.npy"}}
    mix = Mixer({"pool": {"shards": FOLDER, "where": where}}, 64, stop="once", shuffle_window=10_000)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    batches = iter(shardmix.Loader(mix, num_workers=2))
    next(batches)
    worker = max(child.memory_full_info().uss for child in process.children())
    return {"selected": mix.plan()["subsets"][0]["size"], "seconds": seconds, "peak": peak, "worker": worker}


def main() -> None:
    command, lines = [sys.executable, "-m", __spec__.name], []
    subprocess.check_output([*command, "write"])  # a process's peak of memory is handed down to those it starts
    with tempfile.TemporaryDirectory() as cache:
        for title in ("The first process", "The next"):
            environment = os.environ | {"SHARDMIX_CACHE": cache}
            found = json.loads(subprocess.check_output([*command, "build"], env=environment))
            memory = [f"{found[name] / 2**20:,.0f} MiB" for name in ("peak", "worker")]
            lines.append([title, f"{found['selected']:,}", f"{found['seconds']:.1f} s", *memory])
    print(markdown.table(["", "Selected", "Building the mix", "Peak growth of memory", "A worker's own memory"], lines))


if __name__ == "__main__":  # a step that `main` runs in a process of its own
    print(json.dumps({"write": write, "build": build}[sys.argv[1]]()))
