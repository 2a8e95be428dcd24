"""Turns a row's runs into the figures that the table and the chart show."""

from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.compare.contenders import CEILING, PEERS, SUBJECT

Cell = dict[str, Any]


def rates(cell: Cell) -> list[float]:
    """Samples per second in each round. A contender that failed in any round has none."""
    return [] if "error" in cell else [run["samples"] / run["seconds"] for run in cell["runs"]]


def middle(cell: Cell, figure: Callable[[dict[str, float]], float]) -> float:
    return median(map(figure, cell["runs"]))


def is_steady(cell: Cell) -> bool:
    """False if a run was cut short by the time limit, so that its speed is only a lower bound."""
    return all(run.get("steady", True) for run in cell["runs"])


def index_share(run: dict[str, float]) -> float:
    return run["index_bytes"] / run["shard_bytes"]


def requests_per_sample(run: dict[str, float]) -> float:
    return run["timed_requests"] / run["samples"]


def overhead(run: dict[str, float]) -> float:
    """The bytes fetched for each one delivered."""
    return run["timed_bytes"] / run["delivered_bytes"]


def fastest_peer(cells: dict[str, Cell]) -> str | None:
    peers = [name for name, cell in cells.items() if name in PEERS and rates(cell)]
    return max(peers, key=lambda name: median(rates(cells[name])), default=None)


def ratio(cells: dict[str, Cell], peer: str | None) -> float | None:
    if peer is None or peer not in cells or not rates(cells[peer]) or not rates(cells[SUBJECT]):
        return None
    return median(rates(cells[SUBJECT])) / median(rates(cells[peer]))


def failures(results: dict[str, Any]) -> list[str]:
    return [
        f"{name} failed in {row['name']}: {cell['error']}"
        for row in results["rows"]
        for name, cell in row["cells"].items()
        if "error" in cell
    ]


def label(name: str) -> str:
    return "bare loop" if name == CEILING else name
