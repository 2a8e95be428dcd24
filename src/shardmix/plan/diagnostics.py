"""Estimates which subset will end an epoch under `stop: down`, and warns if that is early."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmix.util.arrays import Floats, Ints
from shardmix.util.text import first_few


def constraining_factors(draws_per_pass: Ints, shares: Floats, draws: int) -> Floats:
    """Return each subset's chance to run out: P(Binomial(draws, share) > draws_per_pass)."""
    from scipy.special import betainc  # slow to import, and only `down` and reports need it

    tail = betainc(draws_per_pass + 1, np.maximum(draws - draws_per_pass, 1), np.minimum(shares, 1))
    return np.where(draws_per_pass < draws, tail, 0.0)


@dataclass(frozen=True)
class Diagnostics:
    """What to expect of an epoch under `down`. A factor is a subset's chance to have run out."""

    expected_epoch_size: float
    most_constraining: str
    factors_at_batch: dict[str, float]  # after the first batch
    factors_at_expected: dict[str, float]  # after `expected_epoch_size` draws
    warnings: list[str]


def diagnose(
    names: Sequence[str], draws_per_pass: Ints, shares: Floats, width: int, unit: str = "samples"
) -> Diagnostics:
    """Say what to expect of an epoch under `down`.

    Args:
        names: The name of each subset.
        draws_per_pass: The draws after which each subset runs out.
        shares: The probability of drawing each subset.
        width: The number of draws in a batch.
        unit: What the warnings call the draws.
    """
    names = [name for name, share in zip(names, shares) if share]
    draws_per_pass = draws_per_pass[shares > 0]
    shares = shares[shares > 0]
    epoch_sizes = draws_per_pass / shares  # at which each subset is expected to run out
    expected = float(epoch_sizes.min())
    tightest = names[int(epoch_sizes.argmin())]
    at_batch = constraining_factors(draws_per_pass, shares, width)
    at_end = constraining_factors(draws_per_pass, shares, math.floor(expected * (1 + 1e-8)))

    cure = f"Lower the weight of {tightest!r}, or use stop: up_down."
    warnings = []
    if expected < width:
        warnings.append(
            f"{tightest!r} ends the epoch after about {expected:.1f} samples, under one batch. "
            f"{cure}"
        )
    risks = [f"{name!r} ({factor:.0%})" for name, factor in zip(names, at_batch) if factor > 0.05]
    if risks:
        warnings.append(
            f"The first batch of {width} may already exhaust {first_few(risks)}. {cure}"
        )
    few_run_out = (at_end > 0.05).mean() < 0.2
    most_are_under_half_used = (epoch_sizes > 2 * expected).mean() > 0.7
    if len(names) > 1 and (few_run_out or most_are_under_half_used):
        least_used = np.argsort(-epoch_sizes, kind="stable")[:-1]
        used = first_few(f"{names[i]!r} {expected / epoch_sizes[i]:.1%}" for i in least_used)
        warnings.append(
            f"{tightest!r} ends the epoch after about {expected:,.0f} {unit}, when other subsets "
            f"have given only part of their data: {used}. {cure}"
        )
    return Diagnostics(
        expected_epoch_size=expected,
        most_constraining=tightest,
        factors_at_batch=dict(zip(names, at_batch.tolist())),
        factors_at_expected=dict(zip(names, at_end.tolist())),
        warnings=warnings,
    )
