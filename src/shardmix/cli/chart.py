"""Draws a plan: shares, coverage and the weights over time."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmix.errors import ConfigError
from shardmix.report.render import percent, shares_of_batches, unit_of
from shardmix.util.extras import require_extra
from shardmix.util.text import describe_error, printable
from shardmix.util.urls import redact_url

MOST_BARS, MOST_BANDS = 24, 9
_BLUE, _GREY, _DARK = "#5b7f95", "#c9ced4", "#2f4858"  # the hues are kept for the subsets


def draw(plan: Mapping[str, Any], path: str) -> None:
    require_extra("plot", "--plot", "matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    rows = sorted(plan["subsets"], key=lambda row: -row["planned_share"])[:MOST_BARS]
    height = 1.5 + 0.36 * len(rows)
    figure = Figure(figsize=(11, height + 3.2), layout="constrained")
    axes = figure.subplot_mosaic(
        [["shares", "coverage"], ["schedule", "schedule"]], height_ratios=[height, 2.8]
    )
    part = (
        f", the {len(rows)} largest of {len(plan['subsets']):,} subsets"
        if len(rows) < len(plan["subsets"])
        else ""
    )
    span = f"Epoch {plan['epoch']}:" if plan["steps_per_rank"] else "The first"
    if plan["steps_done"]:
        span = f"The rest of epoch {plan['epoch']}:" if plan["steps_per_rank"] else "The next"
    steps, samples = plan["steps_described"], plan["samples_per_epoch"]
    figure.suptitle(f"{span} {steps:,} steps per rank, {samples:,} {unit_of(plan)}{part}")
    y = np.arange(len(rows))

    shares = axes["shares"]
    for shift, key, colour in ((-0.19, "asked", _GREY), (0.19, "planned", _BLUE)):
        values = [row[f"{key}_share"] for row in rows]
        shares.bar_label(
            shares.barh(y + shift, values, 0.38, color=colour, label=key),
            list(map(percent, values)),
            padding=3,
            fontsize=8,
        )
    shares.set_title(
        "Share of " + ("batches" if shares_of_batches(plan) else unit_of(plan)), loc="left"
    )
    shares.legend(
        frameon=False,
        ncols=2,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        borderaxespad=0,
        fontsize=9,
    )
    shares.margins(x=0.15)

    coverage = axes["coverage"]
    colours = [_DARK if row["repeats"] > 1.05 else _BLUE for row in rows]
    labels = [
        f"all, {row['repeats']:,.1f} times" if row["repeats"] > 1.05 else percent(row["coverage"])
        for row in rows
    ]
    coverage.bar_label(
        coverage.barh(y, [row["coverage"] for row in rows], 0.6, color=colours),
        labels,
        padding=3,
        fontsize=8,
    )
    coverage.set_title("Coverage: the part of each subset that is seen", loc="left")
    coverage.set(xlim=(0, 1.3), xticks=np.linspace(0, 1, 5))
    for bars in (shares, coverage):
        bars.set_yticks(y, [_label(row["name"]) for row in rows])
        bars.set_ylim(len(rows) - 0.4, -0.6)
        bars.xaxis.set_major_formatter(PercentFormatter(1))

    _schedule(axes["schedule"], plan)
    axes["schedule"].yaxis.set_major_formatter(PercentFormatter(1))
    for panel in axes.values():
        panel.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, dpi=110, format=os.path.splitext(path)[1][1:] or "png")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"--plot: cannot write {redact_url(path)}: {describe_error(error)}"
        ) from None


def _label(name: str) -> str:
    return printable(name, 30).replace("$", r"\$")  # matplotlib would read $...$ as a formula


def _schedule(axes: Any, plan: Mapping[str, Any]) -> None:
    stairs = plan["schedule"] or [
        {"step": 0, "shares": [row["asked_share"] for row in plan["subsets"]]}
    ]
    steps = [stair["step"] for stair in stairs]
    steps.append(max(round(steps[-1] * 1.2) + 1, plan["steps_described"]))
    shares = np.array([stair["shares"] for stair in [*stairs, stairs[-1]]]).T
    order = np.argsort(-shares.max(axis=1), kind="stable")
    order[:MOST_BANDS].sort()  # by name, which gives a subset the hue that it has in a preview
    bands, names = (
        list(shares[order[:MOST_BANDS]]),
        [_label(plan["subsets"][i]["name"]) for i in order[:MOST_BANDS]],
    )
    if len(order) > MOST_BANDS:
        bands.append(shares[order[MOST_BANDS:]].sum(axis=0))
        names.append(f"{len(order) - MOST_BANDS:,} others")
    areas = axes.stackplot(steps, bands, step="post", alpha=0.85)
    if len(order) > MOST_BANDS:
        areas[-1].set_color(_GREY)
    if plan["schedule"] and plan["steps_per_rank"] and not plan["epoch"] and not plan["steps_done"]:
        axes.axvline(plan["steps_per_rank"], color="white", linestyle="--", linewidth=1)
        axes.text(plan["steps_per_rank"], 0.03, " end of epoch 0", color="white", fontsize=8)
    axes.set_title("Weight schedule" if plan["schedule"] else "Weights (no schedule)", loc="left")
    axes.set(xlabel="training step", xlim=(0, steps[-1]), ylim=(0, 1))
    axes.legend(
        areas[::-1],
        names[::-1],
        frameon=False,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        fontsize=9,
    )
