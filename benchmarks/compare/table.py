"""The results as Markdown."""

from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks import markdown
from benchmarks.compare import figures, targets
from benchmarks.compare.contenders import BASELINE, WEBDATASET
from benchmarks.compare.figures import Cell

_UNSTEADY = "†"
_UNSTEADY_NOTE = (
    f"{_UNSTEADY} Too slow to reach a steady state in time, so timed from the start. The speed is a lower bound."
)


def report(results: dict[str, Any]) -> str:
    settings = results["settings"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    cells = [cell for row in results["rows"] for cell in row["cells"].values()]
    parts = [
        f"Medians of {settings['rounds']} rounds of at least {settings['seconds']:g} s, with the small rows at scale "
        f"{settings['scale']:g}. {results['machine']}. {versions}.",
        _table(results, "Samples/s (± half the range)", "samples", _rate, ratios=True),
        "" if all(map(figures.is_steady, cells)) else _UNSTEADY_NOTE,
        _table(results, "CPU µs per sample, all processes", "cpu", _cpu),
        _table(results, "Peak memory in MiB, all processes", "memory", _memory),
        _table(results, "First batch in ms", "first_batch", _first_batch),
        _table(results, "Bytes served per delivered byte, while timed", "requests", _overhead),
        _table(results, "Index bytes to shard bytes", "requests", _index_share),
        _table(results, "Requests a sample, while timed", "timed_requests", _requests),
        _table(results, "Mean request for shards in KiB", "requests", _request_size),
        _targets(results),
        "\n".join(f"- {failure}" for failure in figures.failures(results)),
    ]
    return "\n\n".join(filter(None, parts))


def _rate(cell: Cell) -> str:
    rates = figures.rates(cell)
    spread = f" ±{(max(rates) - min(rates)) / 2 / median(rates):.0%}" if len(rates) > 1 else ""
    return f"{median(rates):,.0f}{spread}{'' if figures.is_steady(cell) else _UNSTEADY}"


def _cpu(cell: Cell) -> str:
    return f"{figures.middle(cell, lambda run: run['cpu'] / run['samples']) * 1e6:,.1f}"


def _memory(cell: Cell) -> str:
    return f"{figures.middle(cell, lambda run: run['memory']) / 2**20:,.0f}"


def _first_batch(cell: Cell) -> str:
    return f"{figures.middle(cell, lambda run: run['first_batch']) * 1e3:,.0f}"


def _overhead(cell: Cell) -> str:
    return f"{figures.middle(cell, figures.overhead):.2f}"


def _index_share(cell: Cell) -> str:
    return f"{figures.middle(cell, figures.index_share):.1%}"


def _requests(cell: Cell) -> str:
    return f"{figures.middle(cell, figures.requests_per_sample):.3f}"


def _request_size(cell: Cell) -> str:
    return f"{figures.middle(cell, lambda run: run['shard_bytes'] / run['shard_requests']) / 1024:,.0f}"


def _ratios(cells: dict[str, Cell], others: list[str]) -> list[str]:
    peer = figures.fastest_peer(cells)
    to_fastest, *to_others = (figures.ratio(cells, name) for name in (peer, *others))
    return [f"{to_fastest:.2f}x ({peer})" if to_fastest else "", *(f"{r:.2f}x" if r else "" for r in to_others)]


def _table(results: dict[str, Any], title: str, key: str, show: Callable[[Cell], str], ratios: bool = False) -> str:
    """One figure of every cell, in the rows whose runs have the key."""
    rows = [row for row in results["rows"] if any(key in run for cell in row["cells"].values() for run in cell["runs"])]
    names = [name for name in results["contenders"] if any(name in row["cells"] for row in rows)]
    others = [name for name in (WEBDATASET, BASELINE) if name in names]
    ratio_titles = ["To the fastest peer", *(f"To {name}" for name in others)]
    lines = []
    for row in rows:
        cells = [row["cells"].get(name, {}) for name in names]
        shown = [_shown(cell, show) for cell in cells]
        lines.append([row["title"], *shown, *(_ratios(row["cells"], others) if ratios else [])])
    return markdown.table([title, *map(figures.label, names), *(ratio_titles if ratios else [])], lines)


def _shown(cell: Cell, show: Callable[[Cell], str]) -> str:
    if "error" in cell:
        return "**failed**"
    return show(cell) if cell.get("runs") else ""


def _targets(results: dict[str, Any]) -> str:
    lines = [
        [
            ratio.title,
            ratio.form.format(ratio.value) + ("" if ratio.steady else _UNSTEADY),
            f"{'at most' if ratio.at_most else 'at least'} {ratio.form.format(ratio.target)}",
            markdown.verdict(ratio.met),
        ]
        for ratio in targets.ratios(results)
    ]
    return markdown.table(["Ratio", "Measured", "Target", "Met"], lines)
