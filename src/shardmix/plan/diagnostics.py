"""How likely each subset is to end a `down` epoch, and the warnings that follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmix.util.arrays import Floats, Ints
from shardmix.util.text import first_few


def constraining_factors(draws_per_pass: Ints, shares: Floats, draws: int) -> Floats:
    """P(Binomial(draws, share) > size) for each subset."""
    from scipy.special import betainc  # slow to import, and only `down` and reports need it

    return np.where(
        draws_per_pass < draws,
        betainc(draws_per_pass + 1, np.maximum(draws - draws_per_pass, 1), np.minimum(shares, 1)),
        0.0,
    )


@dataclass(frozen=True)
class Diagnostics:
    """What to expect of an epoch under `down`. A factor is a subset's chance to have run out by then."""

    expected_epoch_size: float
    most_constraining: str
    factors_at_batch: dict[str, float]
    factors_at_expected: dict[str, float]
    warnings: list[str]


def diagnose(
    names: Sequence[str], draws_per_pass: Ints, shares: Floats, width: int, unit: str = "samples"
) -> Diagnostics:
    """Diagnose `down` for subsets of `draws_per_pass` draws each, and batches of `width` draws."""
    names = [name for name, share in zip(names, shares) if share]
    draws_per_pass, shares = draws_per_pass[shares > 0], shares[shares > 0]
    induced = draws_per_pass / shares
    expected, tightest = float(induced.min()), names[int(induced.argmin())]
    at_batch = constraining_factors(draws_per_pass, shares, width)
    at_end = constraining_factors(draws_per_pass, shares, math.floor(expected * (1 + 1e-8)))
    cure = f"Lower the weight of {tightest!r}, or use stop: up_down."
    warnings = []
    if expected < width:
        warnings.append(
            f"{tightest!r} ends the epoch after about {expected:.1f} samples, under one batch. {cure}"
        )
    if (at_batch > 0.05).any():
        risks = first_few(
            f"{name!r} ({factor:.0%})" for name, factor in zip(names, at_batch) if factor > 0.05
        )
        warnings.append(f"The first batch of {width} may already exhaust {risks}. {cure}")
    if len(names) > 1 and ((at_end > 0.05).mean() < 0.2 or (induced > 2 * expected).mean() > 0.7):
        used = first_few(
            f"{names[i]!r} {expected / induced[i]:.1%}"
            for i in np.argsort(-induced, kind="stable")[:-1]
        )
        warnings.append(
            f"{tightest!r} ends the epoch after about {expected:,.0f} {unit}, when other subsets have given only "
            f"part of their data: {used}. {cure}"
        )
    return Diagnostics(
        expected,
        tightest,
        dict(zip(names, at_batch.tolist())),
        dict(zip(names, at_end.tolist())),
        warnings,
    )
