"""Real Parquet and JSON Lines files for tests."""

import bz2
import gzip
import json
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardmix
from shardmix.formats.compression import zstd

PACKERS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "bz2": bz2.compress}
KINDS = ("parquet", "jsonl", "jsonl.zst")


def usual_row(key, number):
    return {"id": key, "body": f"body of {key}", "cls": number % 3, "score": number / 100}


def lines_of(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def write_file(path, rows, group=16, **options):
    """Parquet or JSON Lines, as the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table = pa.Table.from_pylist(rows) if rows else pa.Table.from_pylist([usual_row("", 0)]).slice(0, 0)
        pq.write_table(table, path, row_group_size=group, **options)
    else:
        path.write_bytes(PACKERS.get(path.suffix[1:], bytes)(lines_of(rows)))
    return str(path)


def write_rows(folder, name, counts, kind, row=usual_row, **options):
    """As `write_subset`, with the ending `kind`. The keys are in the column id."""
    for shard, start in enumerate(np.cumsum([0, *counts[:-1]]).tolist()):
        rows = [row(f"{name}_{number:05}", number) for number in range(start, start + counts[shard])]
        write_file(folder / f"{name}-{shard:03}.{kind}", rows, **options)
    return str(folder / f"{name}-{{000..{len(counts) - 1:03}}}.{kind}")


def samples_of(shards, mix=(), **subset):
    """A subset's samples in stored order, without the fields that every sample has."""
    found = shardmix.Mixer({"s": shardmix.Subset(shards, **subset)}, 16, stop="once", shuffle=False, **dict(mix))
    return [{k: v for k, v in own.items() if k not in ("__url__", "__subset__", "__pad__")} for own in found.samples()]


def rows_in(shards, mix=(), **subset):
    return [{name: own[name] for name in own if name != "__key__"} for own in samples_of(shards, mix, **subset)]
