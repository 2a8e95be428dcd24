"""20 million texts of about 1 KB in each format, as hard links to one indexed shard."""

import io
import json
import os
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import documents, linked_index
from benchmarks.shuffle.score import SHARD_SAMPLES, SHARDS

GROUP_ROWS = 1000
ROW_TOKENS = 2048


def _texts() -> list[str]:
    """Return the texts of a shard. Each starts with its number there."""
    rng = np.random.default_rng(0)
    texts = documents.texts(rng, rng.integers(100, 200, SHARD_SAMPLES))
    return [f"{row} {text}" for row, text in enumerate(texts)]


def _write_tar(path: Path) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for row, text in enumerate(_texts()):
            member = tarfile.TarInfo(f"{row:09d}.text")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


def _write_parquet(path: Path) -> None:
    pq.write_table(pa.table({"text": _texts()}), path, row_group_size=GROUP_ROWS)


def _write_lines(path: Path) -> None:
    with pa.output_stream(str(path), compression="zstd") as file:
        file.write("".join(json.dumps({"text": text}) + "\n" for text in _texts()).encode())


def _write_tokens(path: Path) -> None:
    """Write documents of about 250 token ids, whose lengths have a long tail as real ones do."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(5.2, 0.8, SHARD_SAMPLES), 8, ROW_TOKENS).astype(np.int32)
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    tokens = rng.integers(1, 50_000, offsets[-1], np.int32)
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})
    pq.write_table(table, path, row_group_size=GROUP_ROWS)


@dataclass(frozen=True)
class Corpus:
    """The texts in one format.

    Attributes:
        settings: What the mix needs beside the defaults.
    """

    name: str
    title: str
    ending: str
    write_shard: Callable[[Path], None]
    settings: dict[str, Any] = field(default_factory=dict)

    def folder(self, data: Path) -> Path:
        """Return the folder of the shards, which is written on first use."""
        target = data / "shuffle" / self.name
        if not target.exists():
            draft = target.with_name(f".{self.name}.{os.getpid()}")
            draft.mkdir(parents=True)
            first, *others = (draft / f"{number:05d}.{self.ending}" for number in range(SHARDS))
            self.write_shard(first)
            for shard in others:
                os.link(first, shard)
            draft.replace(target)
        linked_index.write(target, **self.settings)
        return target


CORPORA = {
    corpus.name: corpus
    for corpus in (
        Corpus("tar", "tar", "tar", _write_tar),
        Corpus("parquet", "Parquet", "parquet", _write_parquet),
        Corpus("zstd", "zstd JSON Lines", "jsonl.zst", _write_lines),
        Corpus("packed", "Packed rows", "parquet", _write_tokens, {"pack": ROW_TOKENS}),
    )
}
