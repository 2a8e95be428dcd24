"""The results as Markdown."""

from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.compare import figures
from benchmarks.compare.contenders import BASELINE
from benchmarks.compare.figures import Cell


def markdown(results: dict[str, Any]) -> str:
    settings, rows, names = results["settings"], results["rows"], results["contenders"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    streams = [row for row in rows if row["name"] != "index"]
    parts = [
        f"Medians of {settings['rounds']} rounds of {settings['seconds']:g} s at scale {settings['scale']:g}. "
        f"{results['machine']}. {versions}.",
        _table("Samples/s (± half the range)", rows, names, _rate, ratios=True),
        _table("CPU µs per sample, all processes", rows, names, _cpu),
        _table("Peak memory in MiB, all processes", rows, names, _memory),
        _table("First batch in ms", streams, names, _first_batch) if streams else "",
        "\n".join(f"- {failure}" for failure in figures.failures(results)),
    ]
    return "\n\n".join(filter(None, parts))


def _rate(cell: Cell) -> str:
    rates = figures.rates(cell)
    spread = f" ±{(max(rates) - min(rates)) / 2 / median(rates):.0%}" if len(rates) > 1 else ""
    return f"{median(rates):,.0f}{spread}"


def _cpu(cell: Cell) -> str:
    return f"{figures.middle(cell, lambda run: run['cpu'] / run['samples']) * 1e6:,.1f}"


def _memory(cell: Cell) -> str:
    return f"{figures.middle(cell, lambda run: run['memory']) / 2**20:,.0f}"


def _first_batch(cell: Cell) -> str:
    return f"{figures.middle(cell, lambda run: run['first_batch']) * 1e3:,.0f}"


def _ratios(cells: dict[str, Cell]) -> list[str]:
    peer = figures.fastest_peer(cells)
    to_fastest, to_baseline = figures.ratio(cells, peer), figures.ratio(cells, BASELINE)
    return [f"{to_fastest:.2f}x ({peer})" if to_fastest else "", f"{to_baseline:.2f}x" if to_baseline else ""]


def _table(
    title: str, rows: list[dict[str, Any]], names: list[str], show: Callable[[Cell], str], ratios: bool = False
) -> str:
    head = [title, *map(figures.label, names), *(["To the fastest peer", f"To {BASELINE}"] if ratios else [])]
    lines = [head, ["---", *["---:"] * (len(head) - 1)]]
    for row in rows:
        cells = [row["cells"].get(name) for name in names]
        shown = ["" if cell is None else "**failed**" if "error" in cell else show(cell) for cell in cells]
        lines.append([row["title"], *shown, *(_ratios(row["cells"]) if ratios else [])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
