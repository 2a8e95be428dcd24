"""From weights to probabilities, and from stages to the probabilities at each step."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from shardmix.errors import ConfigError
from shardmix.util.arrays import Floats
from shardmix.util.text import first_few

Weight = float | str | None
STAIRS = 16  # a ramp is this many constant stretches


def is_zero(weight: Weight) -> bool:
    return weight is not None and float(str(weight).rstrip("%")) == 0


def missing_weights(sizes: Mapping[str, int], temperature: float | None) -> dict[str, float]:
    """The weight that each subset has when none is given."""
    try:
        return {
            name: float(size) ** (1 / temperature) if temperature else 1.0
            for name, size in sizes.items()
        }
    except OverflowError:
        raise ConfigError(
            f"temperature {temperature} is too small: size^(1/temperature) overflows"
        ) from None


def probabilities(
    weights: Mapping[str, Weight], defaults: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Percentages are fixed shares, and plain numbers split the rest in proportion."""
    fixed = {name: float(w[:-1]) / 100 for name, w in weights.items() if isinstance(w, str)}
    free = {
        name: (defaults or {}).get(name, 1.0) if w is None else w
        for name, w in weights.items()
        if not isinstance(w, str)
    }
    taken, largest = math.fsum(fixed.values()), max(free.values(), default=0)
    listed = first_few(f"{name} {share * 100:g}%" for name, share in fixed.items() if share)
    full = math.isclose(taken, 1, abs_tol=1e-9)
    if not taken and not largest:
        raise ConfigError("all weights are zero, so there is nothing to draw from")
    if taken > 1 and not full:
        raise ConfigError(
            f"percentage weights add up to {taken * 100:g}%, which is above 100% ({listed})"
        )
    if full and largest:
        starved = first_few(name for name, w in free.items() if w)
        raise ConfigError(
            f"percentage weights add up to 100% ({listed}), which leaves nothing for {starved}"
        )
    if not full and not largest:
        raise ConfigError(
            f"percentage weights add up to {taken * 100:g}% ({listed}), and no subset takes the rest"
        )
    total = math.fsum(w / largest for w in free.values()) if largest else 0
    shares = fixed | {name: w and (1 - taken) * (w / largest) / total for name, w in free.items()}
    return {name: shares[name] for name in sorted(shares)}


def rounded_shares(shares: Sequence[float] | Floats) -> Floats:
    """Round to nine digits, so that a last-bit difference between machines cannot change a draw."""
    return np.array([float(f"{share:.9g}") for share in shares])


def staircase(first: Floats, stages: Sequence[tuple[int, int, Floats]]) -> list[tuple[int, Floats]]:
    """The (step, probabilities) from which each constant stretch runs, given (step, ramp, probabilities) stages.

    `adapt` may have moved stages that are past to steps below 0. They then count from step 1, after `first`.
    """
    schedule = {0: first}
    earliest = int(any(step < 0 for step, _, _ in stages))
    for step, ramp, target in stages:
        count = min(ramp, STAIRS)
        for stair in range(count):
            begin, end = ramp * stair // count, ramp * (stair + 1) // count
            schedule[max(earliest, step + begin)] = first + (target - first) * (begin + end) / (
                2 * ramp
            )
        schedule[max(earliest, step + ramp)] = first = target
    return sorted(schedule.items(), key=lambda stair: stair[0])
