"""Turns weights into probabilities, and a schedule's stages into the probabilities at each step."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from shardmix.errors import ConfigError
from shardmix.util.arrays import Floats
from shardmix.util.text import first_few

Weight = float | str | None  # a number, a percentage such as "10%", or None if none was given
STAIRS = 16  # a ramp is approximated by this many periods of constant shares


def is_zero(weight: Weight) -> bool:
    """Return whether a weight is 0 or "0%"."""
    return weight is not None and float(str(weight).rstrip("%")) == 0


def missing_weights(sizes: Mapping[str, int], temperature: float | None) -> dict[str, float]:
    """Return the weight that each subset has if none is given: 1, or size^(1/temperature)."""
    if not temperature:
        return dict.fromkeys(sizes, 1.0)
    try:
        return {name: float(size) ** (1 / temperature) for name, size in sizes.items()}
    except OverflowError:
        raise ConfigError(
            f"temperature {temperature} is too small: size^(1/temperature) overflows"
        ) from None


def probabilities(
    weights: Mapping[str, Weight], defaults: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Return each subset's probability, in the order of their names.

    Args:
        weights: Percentages are fixed shares, and plain numbers divide the rest in proportion.
        defaults: The numbers that stand in for weights of None. Without one, that is 1.
    """
    fixed: dict[str, float] = {}
    relative: dict[str, float] = {}
    for name, weight in weights.items():
        if isinstance(weight, str):
            fixed[name] = float(weight[:-1]) / 100
        elif weight is None:
            relative[name] = (defaults or {}).get(name, 1.0)
        else:
            relative[name] = weight
    _check_percentages(fixed, relative)

    rest = 1 - math.fsum(fixed.values())
    # Dividing by the largest weight first keeps the sum from overflowing.
    largest = max(relative.values(), default=0)
    total = math.fsum(weight / largest for weight in relative.values()) if largest else 0
    shares = dict(fixed)
    for name, weight in relative.items():
        shares[name] = rest * (weight / largest) / total if weight else weight
    return {name: shares[name] for name in sorted(shares)}


def _check_percentages(fixed: Mapping[str, float], relative: Mapping[str, float]) -> None:
    """Refuse fixed shares that leave too little, or too much, for the relative weights."""
    taken = math.fsum(fixed.values())
    takes_all = math.isclose(taken, 1, abs_tol=1e-9)
    sharing_the_rest = [name for name, weight in relative.items() if weight]
    listed = first_few(f"{name} {share * 100:g}%" for name, share in fixed.items() if share)
    if not taken and not sharing_the_rest:
        raise ConfigError("all weights are zero, so there is nothing to draw from")
    if taken > 1 and not takes_all:
        raise ConfigError(
            f"percentage weights add up to {taken * 100:g}%, which is above 100% ({listed})"
        )
    if takes_all and sharing_the_rest:
        raise ConfigError(
            f"percentage weights add up to 100% ({listed}), which leaves nothing for "
            f"{first_few(sharing_the_rest)}"
        )
    if not takes_all and not sharing_the_rest:
        raise ConfigError(
            f"percentage weights add up to {taken * 100:g}% ({listed}), and no subset takes the "
            "rest"
        )


def rounded_shares(shares: Sequence[float] | Floats) -> Floats:
    """Round to nine digits, so that a last-bit difference between machines changes no draw."""
    return np.array([float(f"{share:.9g}") for share in shares])


def staircase(first: Floats, stages: Sequence[tuple[int, int, Floats]]) -> list[tuple[int, Floats]]:
    """Return a piecewise constant schedule, as a list of (first step, probabilities).

    Args:
        first: The probabilities at step 0. Tokens or samples may stand in place of all steps.
        stages: Each is (first step, steps of the ramp, new probabilities). `adapt` may have moved
            past stages to steps below 0. They then count from step 1, after `first`.
    """
    schedule = {0: first}
    earliest = 1 if any(step < 0 for step, _, _ in stages) else 0
    previous = first
    for step, ramp, target in stages:
        stair_count = min(ramp, STAIRS)
        for stair in range(stair_count):
            begin = ramp * stair // stair_count
            end = ramp * (stair + 1) // stair_count
            at_midpoint = previous + (target - previous) * (begin + end) / (2 * ramp)
            schedule[max(earliest, step + begin)] = at_midpoint
        schedule[max(earliest, step + ramp)] = target
        previous = target
    return sorted(schedule.items(), key=lambda stair: stair[0])
