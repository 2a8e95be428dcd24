"""Measures the peak growth of private memory while ``shardmix index`` reads one shard of very many samples."""

import contextlib
import io
import tempfile
from pathlib import Path

from benchmarks import markdown
from benchmarks.measuring import DATA, MIB, memory_growth, timed
from benchmarks.real_size import LABELS
from benchmarks.remote.memory import WORKING_MIB
from benchmarks.remote.process import fresh
from shardmix.cli import index


def table() -> str:
    seconds, growth = fresh(_index, LABELS.original(DATA))
    met = markdown.verdict(growth / MIB <= WORKING_MIB)
    line = [f"One shard of {LABELS.samples:,} samples", f"{seconds:.1f}", f"{growth / MIB:,.0f} MiB", met]
    return markdown.table(["Indexing", "Seconds", "Peak growth", f"Within {WORKING_MIB} MiB"], [line])


def _index(shard: Path) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()), memory_growth() as growth:
        seconds, _ = timed(lambda: index.command([str(shard)], out=out, workers=1))  # one worker is this process
        return seconds, growth()
