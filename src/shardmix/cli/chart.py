"""Draws the charts of ``shardmix plan --plot``: that of an epoch, and that of a run so far."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from shardmix.errors import ConfigError
from shardmix.report.render import percent, shares_count_batches, unit_of
from shardmix.util.extras import require_extra
from shardmix.util.text import describe_error, printable
from shardmix.util.urls import redact_url

_Plan: TypeAlias = Mapping[str, Any]  # a `PlanReport`
_Subsets: TypeAlias = Sequence[Mapping[str, Any]]  # some entries of its "subsets"

_MAX_BARS = 24  # subsets in the two bar charts
_MAX_BANDS = 9  # subsets that get a colour in the schedule
_NOTABLE_REPEATS = 1.05  # a subset that is seen more often than this is marked as repeated

# The bars are muted, so that bright colours only ever stand for subsets.
_BLUE = "#5b7f95"
_GREY = "#c9ced4"
_DARK = "#2f4858"


def draw(plan: _Plan, path: str) -> None:
    """Draw a plan's report, and save it in the format that the suffix of `path` names."""
    require_extra("plot", "--plot", "matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    largest_first = sorted(plan["subsets"], key=lambda subset: -subset["planned_share"])
    subsets = largest_first[:_MAX_BARS]
    bars_height = 1.5 + 0.36 * len(subsets)
    figure = Figure(figsize=(11, bars_height + 3.2), layout="constrained")
    figure.suptitle(_title(plan, len(subsets)))
    panels = figure.subplot_mosaic(
        [["shares", "coverage"], ["schedule", "schedule"]], height_ratios=[bars_height, 2.8]
    )

    _draw_shares(panels["shares"], plan, subsets)
    _draw_coverage(panels["coverage"], subsets)
    for axes in (panels["shares"], panels["coverage"]):
        axes.set_yticks(range(len(subsets)), [_label(subset["name"]) for subset in subsets])
        axes.set_ylim(len(subsets) - 0.4, -0.6)  # the first subset is at the top
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    _draw_schedule(panels["schedule"], plan)
    panels["schedule"].yaxis.set_major_formatter(PercentFormatter(1))
    _save(figure, path)


def draw_run(series: Sequence[Mapping[str, Any]], path: str) -> None:
    """Draw each subset's share and passes over the steps, given the `Past.series` of a run."""
    require_extra("plot", "--plot", "matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    names = sorted({name for point in series for name in point["passes"]})
    shares = np.array([[point["shares"].get(name, 0) for point in series] for name in names])
    passes = np.array([[point["passes"].get(name, 0) for point in series] for name in names], float)
    firsts = np.array([point["first_step"] for point in series])
    stops = firsts + [point["steps"] for point in series]

    figure = Figure(figsize=(11, 6.4), layout="constrained")
    figure.suptitle(f"Steps {firsts[0]:,} to {stops[-1] - 1:,}")
    top, bottom = figure.subplots(2, sharex=True)
    # Each stretch lasts until the next begins, unless the steps between them were skipped.
    edges = [*firsts, stops[-1]]
    for stop, point in zip(stops, series[1:]):
        if point["follows_skip"]:
            top.axvspan(
                stop, point["first_step"], facecolor="white", hatch="//", ec=_GREY, zorder=2
            )
    coloured = _draw_bands(top, edges, np.column_stack([shares, shares[:, -1]]), names)
    top.set_title("Share of the samples, or of the packed rows", loc="left")
    top.yaxis.set_major_formatter(PercentFormatter(1))
    bottom.plot(stops, np.delete(passes, coloured, axis=0).T, color=_GREY, linewidth=0.8)
    for colour, subset in enumerate(coloured):
        bottom.plot(stops, passes[subset], color=f"C{colour}")
    bottom.set_title("Passes", loc="left")
    bottom.set(xlabel="training step", xlim=(firsts[0], stops[-1]), ylim=(0, None))
    _save(figure, path)


def _save(figure: Any, path: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    file_format = os.path.splitext(path)[1].removeprefix(".") or "png"
    try:
        figure.savefig(path, dpi=110, format=file_format)
    except (OSError, ValueError) as error:
        cause = describe_error(error)
        raise ConfigError(f"--plot: cannot write {redact_url(path)}: {cause}") from None


def _title(plan: _Plan, subsets_shown: int) -> str:
    if not plan["steps_per_rank"]:  # the stream never stops
        span = "The next" if plan["steps_done"] else "The first"
    elif plan["steps_done"]:
        span = f"The rest of epoch {plan['epoch']}:"
    else:
        span = f"Epoch {plan['epoch']}:"
    title = (
        f"{span} {plan['steps_described']:,} steps per rank, "
        f"{plan['samples_per_epoch']:,} {unit_of(plan)}"
    )
    if subsets_shown < len(plan["subsets"]):
        title += f", the {subsets_shown} largest of {len(plan['subsets']):,} subsets"
    return title


def _label(name: str) -> str:
    # matplotlib would read $...$ as a formula.
    return printable(name, 30).replace("$", r"\$")


def _draw_shares(axes: Any, plan: _Plan, subsets: _Subsets) -> None:
    """Draw two bars for each subset: the share that was asked, and the one that is planned."""
    positions = np.arange(len(subsets))
    for label, shift, colour in (("asked", -0.19, _GREY), ("planned", 0.19, _BLUE)):
        shares = [subset[f"{label}_share"] for subset in subsets]
        bars = axes.barh(positions + shift, shares, height=0.38, color=colour, label=label)
        axes.bar_label(bars, list(map(percent, shares)), padding=3, fontsize=8)
    unit = "batches" if shares_count_batches(plan) else unit_of(plan)
    axes.set_title(f"Share of {unit}", loc="left")
    axes.legend(
        frameon=False,
        ncols=2,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        borderaxespad=0,
        fontsize=9,
    )
    axes.margins(x=0.15)


def _draw_coverage(axes: Any, subsets: _Subsets) -> None:
    colours = []
    labels = []
    for subset in subsets:
        if subset["repeats"] > _NOTABLE_REPEATS:
            colours.append(_DARK)
            labels.append(f"all, {subset['repeats']:,.1f} times")
        else:
            colours.append(_BLUE)
            labels.append(percent(subset["coverage"]))
    coverages = [subset["coverage"] for subset in subsets]
    bars = axes.barh(np.arange(len(subsets)), coverages, height=0.6, color=colours)
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_title("Coverage: the part of each subset that is seen", loc="left")
    axes.set(xlim=(0, 1.3), xticks=np.linspace(0, 1, 5))


def _draw_bands(axes: Any, steps: Sequence[int], shares: Any, names: Sequence[str]) -> list[int]:
    """Stack some shares, given as an array [subset, step]. Return the subsets that get a colour."""
    largest_first = np.argsort(-shares.max(axis=1), kind="stable")
    # The subsets are in the order of their names, which gives each the hue it has in a preview.
    coloured = np.sort(largest_first[:_MAX_BANDS])
    others = largest_first[_MAX_BANDS:]
    bands = list(shares[coloured])
    labels = [_label(names[number]) for number in coloured]
    if len(others):
        bands.append(shares[others].sum(axis=0))
        labels.append(f"{len(others):,} others")
    areas = axes.stackplot(steps, bands, step="post", alpha=0.85)
    if len(others):
        areas[-1].set_color(_GREY)
    axes.set(ylim=(0, 1))
    axes.legend(
        areas[::-1],  # the legend lists the bands from the top down
        labels[::-1],
        frameon=False,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        fontsize=9,
    )
    return coloured.tolist()


def _draw_schedule(axes: Any, plan: _Plan) -> None:
    """Draw the shares over the training steps as stacked bands."""
    steps, shares = _shares_over_time(plan)
    _draw_bands(axes, steps, shares, [subset["name"] for subset in plan["subsets"]])
    is_start_of_run = plan["epoch"] == 0 and not plan["steps_done"]
    epoch_end = plan["steps_per_rank"]
    if plan["schedule"] and is_start_of_run and epoch_end:
        axes.axvline(epoch_end, color="white", linestyle="--", linewidth=1)
        axes.text(epoch_end, 0.03, " end of epoch 0", color="white", fontsize=8)
    axes.set_title("Weight schedule" if plan["schedule"] else "Weights (no schedule)", loc="left")
    axes.set(xlabel="training step", xlim=(0, steps[-1]))


def _shares_over_time(plan: _Plan) -> tuple[list[int], Any]:
    """Return the steps at which the shares change, and the shares as an array [subset, step].

    The last shares are repeated at one more step, so that they can be seen.
    """
    if plan["schedule"]:
        steps = [stage["step"] for stage in plan["schedule"]]
        shares = [stage["shares"] for stage in plan["schedule"]]
    else:
        steps = [0]
        shares = [[subset["asked_share"] for subset in plan["subsets"]]]
    steps.append(max(round(steps[-1] * 1.2) + 1, plan["steps_described"]))
    shares.append(shares[-1])
    return steps, np.array(shares).T
