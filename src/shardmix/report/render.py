"""Shows the plan of an epoch as text for a terminal, and as HTML for a notebook."""

import html
import io
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardmix.util.text import first_few, printable

MAX_TABLE_ROWS = 50


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table as plain text. The first column is aligned left, and the others right."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(header[0]), *(Column(title, justify="right") for title in header[1:])]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    plain_console = Console(
        file=text, width=1000, color_system=None, force_jupyter=False, markup=False, emoji=False
    )
    plain_console.print(table)
    return text.getvalue().rstrip("\n")


def percent(share: float) -> str:
    """Format a share as a percentage. A tiny one keeps two digits, and so never shows as 0."""
    if share and share < 0.001:
        return f"{100 * share:.2g}%"
    return f"{share:.1%}"


def subset_label(name: str) -> str:
    """Return a subset's name, made fit for a table."""
    return printable(name, 40)


def unit_of(report: Mapping[str, Any]) -> str:
    """Return what the batches of a plan or a run consist of: "samples", or packed "rows"."""
    return "rows" if report["packed"] else "samples"


def shares_count_batches(report: Mapping[str, Any]) -> bool:
    """Return whether the shares of a plan or a run count batches, and not samples or rows."""
    return report["batching"] != "mixed"


def hidden_subsets_note(report: Mapping[str, Any]) -> str | None:
    """Return a line about the subsets that a table has no room for, if there are any."""
    hidden = len(report["subsets"]) - MAX_TABLE_ROWS
    return f"{hidden:,} more subsets are not shown. --json prints all." if hidden > 0 else None


class _Column(NamedTuple):
    """One column of a table that has a row for each subset."""

    key: str  # in a subset's entry of the report
    title: str
    format: Callable[[Any], str] = "{:,}".format

    def cell_of(self, subset: Mapping[str, Any]) -> str:
        """Return a subset's cell. A figure that is not known is a dash."""
        return "-" if subset[self.key] is None else self.format(subset[self.key])


class _Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class PlanReport(dict[str, Any]):
    """Plain JSON data that prints as a table. docs/cli.md lists the keys."""

    def __repr__(self) -> str:
        paragraphs = [text_table(table.header, table.rows) for table in _tables(self)]
        paragraphs.append("\n".join(_summary_lines(self)))
        for warning in self["warnings"]:
            paragraphs.append(textwrap.fill(f"Warning: {warning}", 100, subsequent_indent="  "))
        return "\n\n".join(paragraphs)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Keep IPython from printing the report as a plain dict."""
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        """Return what a notebook shows."""
        tables = "".join(map(_html_table, _tables(self)))
        lines = [html.escape(line) for line in _summary_lines(self)]
        lines += [f"<b>Warning:</b> {html.escape(warning)}" for warning in self["warnings"]]
        return f"{tables}<p>{'<br>'.join(lines)}</p>"


def _tables(plan: PlanReport) -> list[_Table]:
    """Return the table of shares, and those of lengths, of the run and of caps where they apply."""
    tables = [_table(plan, _share_columns(plan))]
    if "length" in plan["subsets"][0]:
        tables.append(_table(plan, _length_columns(plan)))
    if plan["run"] and (plan["packed"] or _is_whole_run(plan)):
        tables.append(_run_table(plan))
    if plan["caps"]:
        tables.append(_caps_table(plan))
    return tables


def _is_whole_run(plan: PlanReport) -> bool:
    return plan["stop"] in ("tokens", "samples")


def _run_table(plan: PlanReport) -> _Table:
    """Return what each subset will have given in the run by the end of the epoch, and their sum."""
    unit = "tokens" if plan["packed"] else "samples"
    total = sum(given[unit] or 0 for given in plan["run"].values())
    rows = []
    for name, given in list(plan["run"].items())[:MAX_TABLE_ROWS]:
        amount, passes = given[unit], given["passes"]
        if amount is None or passes is None:
            rows.append([subset_label(name), "unknown", "", ""])
            continue
        rows.append([subset_label(name), f"{amount:,}", percent(amount / total), f"{passes:,.3f}"])
    rows.append(["all subsets", f"{total:,}", "", ""])
    title = "in the whole run" if _is_whole_run(plan) else f"by the end of epoch {plan['epoch']}"
    return _Table([title, unit, "share", "passes"], rows)


def _caps_table(plan: PlanReport) -> _Table:
    names = [subset_label(subset["name"]) for subset in plan["subsets"]]
    rows = []
    for cap in plan["caps"][:MAX_TABLE_ROWS]:
        by_share = sorted(zip(cap["shares"], names), key=lambda entry: -entry[0])
        shares = first_few(f"{name} {percent(share)}" for share, name in by_share if share)
        step = "earlier" if cap["step"] is None else f"{cap['step']:,}"
        rows.append([first_few(cap["subsets"], 3), step, shares or "nothing is left"])
    return _Table(["reaches max_passes", "in step", "shares after it"], rows)


def _table(plan: PlanReport, columns: list[_Column]) -> _Table:
    rows = []
    for subset in plan["subsets"][:MAX_TABLE_ROWS]:
        rows.append([column.cell_of(subset) for column in columns])
    return _Table([column.title for column in columns], rows)


def _share_columns(plan: PlanReport) -> list[_Column]:
    columns = [
        _Column("name", "subset", subset_label),
        _Column("size", "size"),
        *([_Column("held_out", "held out")] if plan["held_out"] else []),
        _Column("asked_share", "asked", percent),
        _Column("planned_share", "planned", percent),
    ]
    if shares_count_batches(plan):
        columns.append(_Column("sample_share", "of samples", percent))
    columns += [
        _Column("samples_per_epoch", "per epoch"),
        _Column("coverage", "coverage", percent),
        _Column("repeats", "repeats", "{:,.2f}x".format),
        _Column("runs_out_first", "out first", "{:.0%}".format),
    ]
    return columns


def _length_columns(plan: PlanReport) -> list[_Column]:
    columns = [
        _Column("name", "subset", subset_label),
        _Column("documents", "documents" if plan["packed"] else "samples"),
        _Column("length", "length", "{:,.0f}".format),
        _Column("length_per_epoch", "per epoch", "{:,.0f}".format),
        _Column("length_share", "share", percent),
        _Column("fill", "fill", percent),
        _Column("padding", "padding", percent),
    ]
    if plan["packed"]:
        columns.append(_Column("split", "split"))
        columns.append(_Column("truncated", "truncated"))
    else:
        columns.append(_Column("buckets", "buckets", lambda buckets: str(len(buckets))))
    columns.append(_Column("dropped", "dropped"))
    if any(subset["no_target"] for subset in plan["subsets"]):
        columns.append(_Column("no_target", "no target"))
    return columns


def _html_table(table: _Table) -> str:
    rows = [_html_row("th", table.header)]
    rows += [_html_row("td", row) for row in table.rows]
    return f"<table>{''.join(rows)}</table>"


def _html_row(tag: str, cells: list[str]) -> str:
    tagged = [f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells]
    return f"<tr>{''.join(tagged)}</tr>"


def _summary_lines(plan: PlanReport) -> list[str]:
    """Return the lines that follow the tables."""
    lines = []
    if note := hidden_subsets_note(plan):
        lines.append(note)
    lines.append(_epoch_line(plan))
    lines += _notes_on_tables(plan)
    if plan["scales"]:
        scales = ["{height}x{width} (batch {batch_size})".format(**s) for s in plan["scales"]]
        lines.append(f"Scales: {', '.join(scales)}")
    lines += _kind_lines(plan)
    lines += _mixing_lines(plan)
    lines += _cost_lines(plan)
    return lines


def _epoch_line(plan: PlanReport) -> str:
    steps = f"{plan['steps_described']:,} steps per rank"
    samples = f"{plan['samples_per_epoch']:,} {unit_of(plan)}"
    if plan["steps_per_rank"] is None:
        which = "next" if plan["steps_done"] else "first"
        return f"The stream never stops. The table is for its {which} {steps}: {samples}."
    if _is_whole_run(plan):
        run = "The rest of the run" if plan["steps_done"] else "The run"
        return f"{run} has {steps} and {samples}, in one epoch (stop: {plan['stop']})."
    epoch = "The rest of epoch" if plan["steps_done"] else "Epoch"
    return f"{epoch} {plan['epoch']} has {steps} and {samples} (stop: {plan['stop']})."


def _notes_on_tables(plan: PlanReport) -> list[str]:
    notes = []
    if plan["packed"]:
        notes.append(
            "The first table counts packed rows, and the second their documents and lengths."
        )
    if plan["held_out"]:
        notes.append(f"{plan['held_out']:,} stored samples are held out of training.")
    if shares_count_batches(plan):
        notes.append("Asked and planned are shares of the batches.")
    if plan["stop"] == "once":
        notes.append("Under stop: once every sample comes once, whatever was asked.")
    if plan["schedule"]:
        last_change = plan["schedule"][-1]["step"]
        notes.append(f"Asked is the share at the start. Weights change until step {last_change:,}.")
    if (hidden := len(plan["caps"]) - MAX_TABLE_ROWS) > 0:
        notes.append(f"Caps are reached in {hidden:,} more steps. --json prints all.")
    reached = {name for cap in plan["caps"] for name in cap["subsets"]}
    capped = [subset["name"] for subset in plan["subsets"] if subset["max_passes"]]
    if unreached := [name for name in capped if name not in reached]:
        notes.append(f"No end by max_passes is in sight for {first_few(unreached)}.")
    return notes


def _kind_lines(plan: PlanReport) -> list[str]:
    """Return a line for each group of subsets whose fields were inferred to have the same kinds."""
    subsets_by_kinds: dict[str, list[str]] = {}
    for subset in plan["subsets"][:MAX_TABLE_ROWS]:
        kinds = [f"{field}: {kind}" for field, kind in subset["kinds"].items()]
        if kinds:
            subsets_by_kinds.setdefault(first_few(kinds, 10), []).append(subset["name"])
    return [
        f"Kinds in {first_few(names, 3)}: {{{text}}}." for text, names in subsets_by_kinds.items()
    ]


def _mixing_lines(plan: PlanReport) -> list[str]:
    if plan["batch_places"] is None:
        return []
    return [
        f"Mixing: the {plan['batch_samples']:,} samples of a global batch come from about "
        f"{plan['batch_places']:,} places in the data.",
        f"Each lane shuffles about {plan['window_places']:,} places together.",
    ]


def _cost_lines(plan: PlanReport) -> list[str]:
    buffer_mib = max(1, round(plan["memory_bytes"] / 2**20))
    lines = [
        f"Ranks: {plan['world_size']}, workers per rank: {plan['workers']}, "
        f"lanes: {plan['lanes']}.",
        f"Buffers: about {buffer_mib:,} MiB per process. "
        f"Read overhead: about {plan['read_overhead']:.2f}x.",
    ]
    if plan["files_read"]:
        lines.append(
            f"Each rank reads about {plan['files_read']:,} loose files of "
            f"{plan['file_bytes'] / plan['files_read'] / 2**10:,.0f} KiB each."
        )
    if plan["bytes_fetched"]:
        total_mib = plan["bytes_fetched"] / 2**20
        index_mib = plan["index_bytes_fetched"] / 2**20
        lines.append(
            f"Each rank fetches about {total_mib:,.1f} MiB in {plan['requests']:,} requests, "
            f"{index_mib:,.1f} MiB of it index."
        )
    return lines
