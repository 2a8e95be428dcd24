"""The plan of an epoch as text for a terminal, and as HTML for a notebook."""

import html
import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from shardmix.util.text import first_few, printable

MOST_ROWS = 50


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table as plain text. The first column is aligned left, and the others right."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [
        Column(title, justify="right" if number else "left") for number, title in enumerate(header)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    Console(
        file=text, width=1000, color_system=None, force_jupyter=False, markup=False, emoji=False
    ).print(table)
    return text.getvalue().rstrip("\n")


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 or not share else f"{100 * share:.2g}%"


def unit_of(report: Mapping[str, Any]) -> str:
    """What the batches of a plan or a run are made of."""
    return "rows" if report["packed"] else "samples"


def shares_of_batches(report: Mapping[str, Any]) -> bool:
    """Whether its weights and shares count batches, and not samples or rows."""
    return report["batching"] != "mixed"


class PlanReport(dict[str, Any]):
    """Plain JSON data that prints as a table. docs/cli.md lists the keys."""

    def _table(self) -> tuple[list[str], list[list[str]]]:
        columns: dict[str, tuple[str, Any]] = {
            "name": ("subset", lambda name: printable(name, 40)),
            "size": ("size", "{:,}".format),
            "asked_share": ("asked", percent),
            "planned_share": ("planned", percent),
            "sample_share": ("of samples", percent),
            "samples_per_epoch": ("per epoch", "{:,}".format),
            "coverage": ("coverage", percent),
            "repeats": ("repeats", "{:,.2f}x".format),
            "runs_out_first": ("out first", "{:.0%}".format),
        }
        if not shares_of_batches(self):
            del columns["sample_share"]
        return self._of_columns(columns)

    def _tables(self) -> list[tuple[list[str], list[list[str]]]]:
        if "length" not in self["subsets"][0]:
            return [self._table()]
        columns: dict[str, tuple[str, Any]] = {
            "name": ("subset", lambda name: printable(name, 40)),
            "documents": ("documents" if self["packed"] else "samples", "{:,}".format),
            "length": ("length", "{:,.0f}".format),
            "length_per_epoch": ("per epoch", "{:,.0f}".format),
            "length_share": ("share", percent),
            "fill": ("fill", percent),
            "padding": ("padding", percent),
            **(
                {key: (key, "{:,}".format) for key in ("split", "truncated")}
                if self["packed"]
                else {}
            ),
            **(
                {}
                if self["packed"]
                else {"buckets": ("buckets", lambda buckets: str(len(buckets)))}
            ),
            "dropped": ("dropped", "{:,}".format),
        }
        return [self._table(), self._of_columns(columns)]

    def _of_columns(self, columns: dict[str, tuple[str, Any]]) -> tuple[list[str], list[list[str]]]:
        rows = [
            [show(row[key]) for key, (_, show) in columns.items()]
            for row in self["subsets"][:MOST_ROWS]
        ]
        return [title for title, _ in columns.values()], rows

    def _lines(self) -> list[str]:
        lines = []
        if (hidden := len(self["subsets"]) - MOST_ROWS) > 0:
            lines.append(f"{hidden:,} more subsets are in the data, which --json prints.")
        unit = unit_of(self)
        steps, samples = (
            f"{self['steps_described']:,} steps per rank",
            f"{self['samples_per_epoch']:,} {unit}",
        )
        if self["steps_per_rank"] is None:
            which = "next" if self["steps_done"] else "first"
            lines.append(
                f"The stream never stops. The table is for its {which} {steps}: {samples}."
            )
        elif self["steps_done"]:
            lines.append(
                f"The rest of epoch {self['epoch']} has {steps} and {samples} (stop: {self['stop']})."
            )
        else:
            lines.append(f"Epoch {self['epoch']} has {steps} and {samples} (stop: {self['stop']}).")
        if self["packed"]:
            lines.append(
                "The first table counts packed rows, and the second their documents and lengths."
            )
        if shares_of_batches(self):
            lines.append("Asked and planned are shares of the batches.")
        if self["stop"] == "once":
            lines.append("Under stop: once every sample comes once, whatever was asked.")
        if self["schedule"]:
            lines.append(
                f"Asked is the share at the start. Weights change until step {self['schedule'][-1]['step']:,}."
            )
        if self["scales"]:
            lines.append(
                "Scales: "
                + ", ".join(
                    "{height}x{width} (batch {batch_size})".format(**s) for s in self["scales"]
                )
            )
        lines += self._kinds()
        lines.append(
            f"Ranks: {self['world_size']}, workers per rank: {self['workers']}, lanes: {self['lanes']}."
        )
        memory = max(1, round(self["memory_bytes"] / 2**20))
        lines.append(
            f"Buffers: about {memory:,} MiB per process. Read overhead: about {self['read_overhead']:.2f}x."
        )
        if self["bytes_fetched"]:
            total, index = (self[key] / 2**20 for key in ("bytes_fetched", "index_bytes_fetched"))
            requests = f"{self['requests']:,} requests"
            lines.append(
                f"Each rank fetches about {total:,.1f} MiB in {requests}, {index:,.1f} MiB of it index."
            )
        return lines

    def _kinds(self) -> list[str]:
        """Return a line for each group of subsets whose first samples have settled the same kinds."""
        groups: dict[str, list[str]] = {}
        for row in self["subsets"][:MOST_ROWS]:
            if kinds := [f"{name}: {kind}" for name, kind in row["kinds"].items()]:
                groups.setdefault(first_few(kinds, 10), []).append(row["name"])
        return [f"Kinds in {first_few(names, 3)}: {{{kinds}}}." for kinds, names in groups.items()]

    def __repr__(self) -> str:
        warnings = [
            textwrap.fill(f"Warning: {warning}", 100, subsequent_indent="  ")
            for warning in self["warnings"]
        ]
        return "\n\n".join(
            [*(text_table(*table) for table in self._tables()), "\n".join(self._lines()), *warnings]
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        lines = [
            *map(html.escape, self._lines()),
            *(f"<b>Warning:</b> {html.escape(w)}" for w in self["warnings"]),
        ]
        return (
            f"{''.join(_html_table(*table) for table in self._tables())}<p>{'<br>'.join(lines)}</p>"
        )


def _html_table(header: list[str], rows: list[list[str]]) -> str:
    cells = [("th", header), *(("td", row) for row in rows)]
    lines = ("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for tag, row in cells)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
