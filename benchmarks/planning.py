"""Times the whole `shardmix plan` command for 3,000 indexed subsets on 256 ranks, with an empty cache."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import markdown, nginx
from benchmarks.compare import baseline
from benchmarks.measuring import DATA, ROOT, timed
from benchmarks.real_size import FOLDERS, WORLD_SIZE, Folder

SUBSETS = 3000
TARGET = 0.25  # of the baseline's time
CASES = {
    "https-parquet": ("HTTPS, Parquet", FOLDERS["parquet-3000"]),
    "https-tar": ("HTTPS, text tars", FOLDERS["text-3000"]),
    "local-parquet": ("Local, Parquet", FOLDERS["parquet-3000"]),
    "local-tar": ("Local, text tars", FOLDERS["text-3000"]),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--baseline", metavar="REVISION", help="also time this revision, on an index of its own")


def main(options: argparse.Namespace) -> None:
    head = [f"{SUBSETS:,} subsets", "Seconds", "CPU seconds", "Requests", "MB fetched"]
    source = None
    if options.baseline:
        source = baseline.source_of(baseline.commit_of(options.baseline))
        head += [f"Seconds at {source.name}", *head[2:], "Part of that time", f"At most {TARGET:.0%}"]
    with nginx.serving(DATA) as server:
        lines = [_line(server, row, source) for row in options.rows]
    print(markdown.table(head, lines))


def _line(server: nginx.Server, row: str, source: Path | None) -> list[str]:
    title, folder = CASES[row]
    root = server.url if row.startswith("https") else DATA
    seconds, cells = _plan(server, root, folder)
    if source:
        earlier_seconds, earlier_cells = _plan(server, root, folder.indexed_by(source))
        part = seconds / earlier_seconds
        cells += [*earlier_cells, f"{part:.0%}", markdown.verdict(part <= TARGET)]
    return [title, *cells]


def _plan(server: nginx.Server, root: str | Path, folder: Folder) -> tuple[float, list[str]]:
    """Plans with the shardmix that has indexed the folder, and returns the seconds and the table's cells."""
    folder.write(DATA)
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "mix.json")
        config.write_text(json.dumps({"batch_size": 64, "subsets": folder.subsets(root, SUBSETS)}))
        places = {"SHARDMIX_CACHE": scratch, "PYTHONPATH": str(folder.source or ROOT / "src")}
        environment = os.environ | nginx.CLIENT_ENVIRONMENT | places
        command = [sys.executable, "-m", "shardmix", "plan", config, f"--world-size={WORLD_SIZE}"]
        server.traffic()
        cpu_before = _cpu_of_children()
        seconds, _ = timed(lambda: subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True))
    cpu = _cpu_of_children() - cpu_before
    traffic = server.traffic()
    return seconds, [f"{seconds:.1f}", f"{cpu:.1f}", f"{traffic.requests:,}", f"{traffic.total_bytes / 1e6:,.1f}"]


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
