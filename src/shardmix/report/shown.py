"""The plan's figures in the user's terms, where it draws batches of buckets or packed rows in place of samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmix.mixture.mixture import Mixture
from shardmix.mixture.subsets import MixedSubset
from shardmix.util.arrays import Floats


def as_shown(row: dict[str, Any], subset: MixedSubset) -> Iterator[dict[str, Any]]:
    """A subset's row of the report, or one for each value of a split that shares its reads."""
    batches = subset.batches
    if totals := subset.selected.totals:
        row = {
            **row,
            "documents": totals.samples,
            "length": totals.length,
            "length_per_epoch": totals.delivered * row["repeats"],
            "fill": totals.fill,
            "padding": totals.padding,
            "dropped": totals.dropped,
            **totals.details,
        }
    if batches is None:
        yield row
    elif len(subset.shown) == 1:
        yield _of_samples(row, int(batches.starts[-1]), int(batches.delivered.sum()))
    else:
        sizes, delivered = np.diff(batches.starts).tolist(), batches.delivered.tolist()
        for value, part, size, in_pass in zip(subset.shown, _parts(subset), sizes, delivered):
            shares = {
                key: row[key] * part for key in ("asked_share", "planned_share", "runs_out_first")
            }
            yield _of_samples(row, size, in_pass) | shares | {"name": value.name}


def _of_samples(row: dict[str, Any], size: int, in_pass: int) -> dict[str, Any]:
    """A row that counts batches, as one of `size` samples. Under drop_last a pass gives only some of those."""
    parts = {key: row[key] * in_pass / size for key in ("coverage", "repeats")}
    return row | parts | {"size": size, "samples_per_epoch": round(in_pass * row["repeats"])}


def add_shares(rows: list[dict[str, Any]]) -> None:
    """Each subset's share of the epoch's samples, and of their lengths."""
    for share, amount in (
        ("sample_share", "samples_per_epoch"),
        ("length_share", "length_per_epoch"),
    ):
        total = sum(row.get(amount, 0) for row in rows)
        for row in rows if amount in rows[0] else ():
            row[share] = row[amount] / (total or 1)


def shown_shares(mixture: Mixture, shares: Floats) -> list[float]:
    """The shares of the plan's subsets as those of the report's rows."""
    pairs = zip(mixture.subsets, shares.tolist())
    by_name = {
        value.name: share * part
        for own, share in pairs
        for value, part in zip(own.shown, _parts(own))
    }
    return [by_name[name] for name in sorted(by_name)]


def _parts(subset: MixedSubset) -> list[float]:
    """How a subset's draws divide among the values that it is shown as."""
    if subset.batches is None or len(subset.shown) == 1:
        return [1.0]
    return (subset.batches.batch_counts / subset.size).tolist()
