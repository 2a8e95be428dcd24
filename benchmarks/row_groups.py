"""The memory that reading takes where Parquet files have large row groups or pages.

It reads each kind for some seconds, in a process of its own and at default settings.
"""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import documents, markdown
from benchmarks.measuring import DATA, MIB, apart, memory_growth
from shardmix import Loader, Mixer

FILES, SECONDS = 20, 8
_SMALL_PAGES = {"use_dictionary": False, "write_batch_size": 10}
KINDS: dict[str, tuple[str, dict[str, Any]]] = {  # with the keywords of pyarrow's writer
    "images-100": ("100 images of 100 KB", {"row_group_size": 100}),
    "images-1000": ("1,000 such images, in pages of 1 MB", {"row_group_size": 1000, **_SMALL_PAGES}),
    "images-page": ("1,000 such images, in one page", {"row_group_size": 1000}),
    "text": ("500,000 texts of 2.7 KB", {"row_group_size": 500_000}),
}


def write(name: str) -> Path:
    folder = DATA / "row-groups" / name
    if not (folder / f"{FILES - 1}.parquet").exists():
        folder.mkdir(parents=True, exist_ok=True)
        if name == "text":
            table = pa.concat_tables([pq.read_table(documents.original(DATA, "parquet"))] * 20)
        else:
            rng = np.random.default_rng(0)
            table = pa.table({"image": [rng.bytes(100_000) for _ in range(5000)]})
        pq.write_table(table, folder / "0.parquet", **KINDS[name][1])
        for number in range(1, FILES):
            os.link(folder / "0.parquet", folder / f"{number}.parquet")
    return folder


def growth(folder: Path) -> int:
    with memory_growth() as peak:
        end = time.perf_counter() + SECONDS
        for _ in Loader(Mixer({"data": folder}, 64, stop="never")):
            if time.perf_counter() > end:
                break
        return peak()


def main() -> None:
    lines = [[title, f"{apart(growth, apart(write, name)) / MIB:,.0f} MiB"] for name, (title, _) in KINDS.items()]
    print(markdown.table(["A row group", "Peak growth of private memory"], lines))
