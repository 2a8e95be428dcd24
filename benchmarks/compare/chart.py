"""The results as bars: one panel for each row, since the rows differ a thousandfold."""

import math
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.compare import figures
from benchmarks.compare.contenders import BASELINE, CEILING, SUBJECT

COLOURS = {SUBJECT: "#1f6fd0", BASELINE: "#a5c6ee", CEILING: "#e2e2e2"}
PEER_COLOUR = "#9aa3ad"


def draw(results: dict[str, Any], path: Path) -> None:
    rows = results["rows"]
    slots = max(len(row["cells"]) for row in rows)
    columns = min(2 if len(rows) <= 8 else 3, len(rows))
    lines = math.ceil(len(rows) / columns)
    figure = Figure((5.5 * columns, 0.6 + lines * (0.5 + 0.24 * slots)), layout="constrained")
    for number, row in enumerate(rows, 1):
        _panel(figure.add_subplot(lines, columns, number), row, slots)
    rounds = results["settings"]["rounds"]
    figure.suptitle(f"Samples per second: median and range of {rounds} rounds\n{results['machine']}", fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _panel(axes: Axes, row: dict[str, Any], slots: int) -> None:
    rates = {name: figures.rates(cell) for name, cell in row["cells"].items()}
    order = sorted(rates, key=lambda name: (name == CEILING, -median(rates[name] or [0])))
    for place, name in enumerate(order):
        values = rates[name] or [0]
        axes.barh(place, median(values), 0.75, color=COLOURS.get(name, PEER_COLOUR))
        axes.hlines(place, min(values), max(values), "#333333", linewidth=0.8)
        text = f"{median(values):,.0f}" if rates[name] else "failed"
        axes.annotate(text, (max(values), place), (4, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_title(row["title"], loc="left", fontsize=10, fontweight="bold")
    axes.set_yticks(range(len(order)), [figures.label(name) for name in order], fontsize=9)
    axes.set(xticks=[], ylim=(slots - 0.5, -0.5), xlim=(0, 1.2 * max(max(values or [1]) for values in rates.values())))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
