"""Reads rows that name loose files of 110 KB, without decoding, from a disk, over HTTPS and from S3.

One process reads for a few seconds at each place. The delayed server holds each reply back for 50 ms, so 128
requests in flight allow 2,560 files a second. Requests include those that were made ahead when the reading stopped.
"""

import json
import os
import random
import time
from collections.abc import Iterable, Sized

import shardmix
from benchmarks import nginx
from benchmarks.measuring import DATA

ROWS = 100_000
FILE_BYTES = 110_000
FILES_IN_A_FOLDER = 1000
BATCH = 64
SECONDS = 2.5
ROOT = DATA / "named-files"


def name_of(number: int) -> str:
    return f"{number // FILES_IN_A_FOLDER}/{number}.jpg"


def write_data() -> None:
    """The files of a folder are hard links to one, so they take little room."""
    if (ROOT / "rows.jsonl").exists():
        return
    for first in range(0, ROWS, FILES_IN_A_FOLDER):
        original = ROOT / "images" / name_of(first)
        original.parent.mkdir(parents=True, exist_ok=True)
        original.write_bytes(random.randbytes(FILE_BYTES))
        for number in range(first + 1, first + FILES_IN_A_FOLDER):
            link = ROOT / "images" / name_of(number)
            link.unlink(missing_ok=True)
            link.hardlink_to(original)
    rows = (json.dumps({"image": name_of(number), "text": "word " * 40}) for number in range(ROWS))
    (ROOT / "rows.jsonl").write_text("\n".join(rows))


def measure(batches: Iterable[Sized]) -> tuple[int, str]:
    """Returns how many files came, and the cells for their rate and their processor time."""
    started, computed_before, files = time.perf_counter(), time.process_time(), 0
    for batch in batches:
        files += len(batch)
        if time.perf_counter() - started > SECONDS:
            break
    seconds, computed = time.perf_counter() - started, time.process_time() - computed_before
    return files, f"{files / seconds:,.0f} | {computed / files * 1e6:.0f}"


def bare_batches() -> Iterable[Sized]:
    paths = [f"{ROOT}/images/{name_of(number)}" for number in random.sample(range(ROWS), ROWS)]
    for start in range(0, ROWS, BATCH):
        batch = []
        for path in paths[start : start + BATCH]:
            with open(path, "rb", buffering=0) as file:
                batch.append(file.read())
        yield batch


def main() -> None:
    write_data()
    os.environ.update(nginx.CLIENT_ENVIRONMENT)
    print("| Files | Per second | CPU µs each | Requests each |\n|---|---|---|---|")
    print(f"| Local, by a bare loop | {measure(bare_batches())[1]} | |")
    with nginx.serving(DATA) as server:
        places = {
            "Local": (f"{ROOT}/images", {}),
            "HTTPS": (f"{server.url}/{ROOT.name}/images", {}),
            "HTTPS, 50 ms": (f"{server.delayed_url}/{ROOT.name}/images", {}),
            "S3, 50 ms": (f"s3://{ROOT.name}/images", nginx.s3_options(server.delayed_url)),
        }
        for place, (folder, options) in places.items():
            subset = shardmix.Subset(ROOT / "rows.jsonl", files={"image": folder}, storage_options=options)
            batches = (batch["image"] for batch in shardmix.Mixer({"rows": subset}, BATCH))
            first = next(batches)
            files, cells = measure(batches)
            batches.close()
            print(f"| {place} | {cells} | {server.traffic().requests / (files + len(first)):.2f} |", flush=True)
