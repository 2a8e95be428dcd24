"""Tokens per second from Megatron files, in batches of 8 rows of 2,048, locally and over HTTPS.

Both fits run beside a bare loop, Megatron's GPTDataset, litdata's token loader and Grain's packer. The peers read the
same server as S3 over TLS. Then it times the first batch of 10 trillion tokens.
It takes under 3 minutes, once the peers are installed.
"""

import argparse
import json
import os
import subprocess
import tempfile
from statistics import median
from typing import Any, NamedTuple

from benchmarks import markdown, nginx
from benchmarks.compare.contenders import CONTENDERS, SUBJECT, Contender
from benchmarks.compare.environments import python_for
from benchmarks.compare.launch import OFFLINE
from benchmarks.measuring import DATA, FOLDER, ROOT
from benchmarks.tokens import data, loaders, start

MEGATRON = Contender("megatron", "megatron-core", ("boto3",), ("megatron-core==0.16.1",))
LOCAL, HTTPS = PLACES = "local", "https"
START = "start"


class Row(NamedTuple):
    title: str
    contender: Contender
    call: dict[str, Any]  # a function of loaders.py, and its keywords
    over_https: dict[str, Any] | None = None  # the keywords that differ there, if it can read from a server


OURS, LITDATA = CONTENDERS[SUBJECT], CONTENDERS["litdata"]
ROWS = {
    "cut": Row("shardmix, fit: cut", OURS, {"function": "ours", "fit": "cut"}, {}),
    "holdout": Row("The same with a holdout of 1%", OURS, {"function": "ours", "fit": "cut", "holdout": "1%"}),
    "bare": Row("A bare loop, the same four tensors", OURS, {"function": "bare_loop"}),
    "litdata": Row("litdata, the same four tensors", LITDATA, {"function": "litdata", "marks": True}, {}),
    "litdata-ids": Row("litdata, ids alone", LITDATA, {"function": "litdata", "marks": False}, {}),
    "megatron": Row("Megatron, documents not marked", MEGATRON, {"function": "megatron"}, {"workers": 2}),
    "best": Row("shardmix, fit: best", OURS, {"function": "ours", "fit": "best"}, {}),
    "grain": Row("Grain, from memory", CONTENDERS["grain"], {"function": "grain"}),
}
# Each is our row, the row that it is held against, and the least ratio.
TARGETS = [
    ("cut", "megatron", 1),
    ("cut", "litdata", 1),
    ("cut", "litdata-ids", 1),
    ("cut", "bare", 0.5),
    ("best", "grain", 3),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, START], default=[*ROWS, START], help="run only these")
    parser.add_argument("--places", nargs="+", choices=PLACES, default=PLACES, help="read only from these")
    parser.add_argument("--length", type=int, default=2048, help="of a row (default: 2048)")
    parser.add_argument("--rounds", type=int, default=1, help="how often the rows take turns (default: 1)")
    parser.add_argument("--seconds", type=float, default=3, help="that each is timed for (default: 3)")
    parser.add_argument("--workers", type=int, help="of every loader, in place of the number that is best on 2 cores")


def main(arguments: argparse.Namespace) -> None:
    data.write()
    os.environ[loaders.LENGTH_VARIABLE] = str(arguments.length)
    rows = {name: row for name, row in ROWS.items() if name in arguments.rows}
    if "litdata" in rows and not (data.CHUNKS / "index.json").exists():
        _run(rows["litdata"].contender, {"function": "write_litdata_chunks"})
    speeds: dict[tuple[str, str], list[float]] = {}
    with nginx.serving(DATA) as server:
        calls = _calls(rows, server.url, arguments)
        for _ in range(arguments.rounds):
            for (name, place), call in calls.items():
                speeds.setdefault((name, place), []).append(float(_run(rows[name].contender, call).split()[-1]))
        if speeds:
            print(speed_tables(speeds), end="\n\n", flush=True)
        if START in arguments.rows:
            print(start.table(server))


def speed_tables(speeds: dict[tuple[str, str], list[float]]) -> str:
    """The speeds by row and place, and then the ratios that have a target."""

    def cell(runs: list[float] | None) -> str:
        if not runs:
            return ""
        spread = f" ±{(max(runs) - min(runs)) / 2 / median(runs):.0%}" if len(runs) > 1 else ""
        return f"{median(runs) / 1e6:,.1f}{spread}"

    names = dict.fromkeys(name for name, _ in speeds)
    lines = [[ROWS[name].title, *(cell(speeds.get((name, place))) for place in PLACES)] for name in names]
    ratios = []
    for ours, other, least in TARGETS:
        for place in PLACES:
            if (ours, place) in speeds and (other, place) in speeds:
                ratio = median(speeds[ours, place]) / median(speeds[other, place])
                ratios.append(
                    [f"{ours} to {other}, {place}", f"{ratio:.2f}", f"{least:g}", markdown.verdict(ratio >= least)]
                )
    tables = [markdown.table(["Million tokens/s", "Local", "HTTPS"], lines)]
    if ratios:
        tables.append(markdown.table(["", "Ratio", "Target", "Met"], ratios))
    return "\n\n".join(tables)


def _calls(rows: dict[str, Row], url: str, arguments: argparse.Namespace) -> dict[tuple[str, str], dict[str, Any]]:
    """The call for each row and place."""
    calls = {}
    for name, row in rows.items():
        call = row.call | {"seconds": arguments.seconds, "url": None}
        has_workers = row.over_https is not None
        workers = {"workers": arguments.workers} if has_workers and arguments.workers is not None else {}
        if LOCAL in arguments.places:
            calls[name, LOCAL] = call | workers
        if HTTPS in arguments.places and row.over_https is not None:
            calls[name, HTTPS] = call | row.over_https | workers | {"url": url}
    return calls


def _run(contender: Contender, call: dict[str, Any]) -> str:
    command = [python_for(contender, FOLDER / "envs").program, "-W", "ignore", "-m", loaders.__name__, json.dumps(call)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with tempfile.TemporaryDirectory() as scratch:
        environment |= OFFLINE | nginx.CLIENT_ENVIRONMENT | {"TMPDIR": scratch}
        return subprocess.check_output(command, text=True, cwd=ROOT, env=environment)
