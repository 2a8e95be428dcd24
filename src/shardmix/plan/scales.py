"""The table of resolutions and batch sizes for multi-scale training."""

from typing import NamedTuple

import numpy as np

from shardmix.config.rules import Scales


class Scale(NamedTuple):
    height: int
    width: int
    batch_size: int


def round_side(side: float, multiple: int = 32) -> int:
    """The nearest multiple, or the next one up if rounding lost over 10%."""
    rounded = max(multiple, int(side / multiple + 0.5) * multiple)
    return rounded + multiple if rounded < 0.9 * side else rounded


def scale_table(scales: Scales, batch_size: int, epoch: int) -> tuple[Scale, ...]:
    """The scales of an epoch, each with the batch size that keeps the pixels per batch about constant."""
    sides = []
    for base, low, high in zip(scales.base, *scales.bounds(epoch)):
        sides.append(sorted(round_side(side) for side in [*np.linspace(low, high, scales.count), base]))
    pixels = scales.base[0] * scales.base[1] * batch_size
    return tuple(Scale(h, w, max(1, pixels // (h * w))) for h, w in sorted(set(zip(*sides))))
