"""The table of resolutions and batch sizes for multi-scale training."""

from typing import NamedTuple

import numpy as np

Size = tuple[int, int]  # height and width


class Scale(NamedTuple):
    """A resolution that a step may draw, with the batch size that goes with it."""

    height: int
    width: int
    batch_size: int

    @property
    def size(self) -> Size:
        return self.height, self.width


def round_side(side: float, multiple: int = 32) -> int:
    """The nearest multiple, or the next one up if rounding lost over 10%."""
    rounded = max(multiple, int(side / multiple + 0.5) * multiple)
    return rounded + multiple if rounded < 0.9 * side else rounded


def scale_table(
    base: Size, smallest: Size, largest: Size, count: int, batch_size: int
) -> tuple[Scale, ...]:
    """`count` sizes between the bounds and the base, with batch sizes that keep the pixels per batch about constant."""
    sides = []
    for base_side, low, high in zip(base, smallest, largest):
        sides.append(
            sorted(round_side(side) for side in [*np.linspace(low, high, count), base_side])
        )
    pixels = base[0] * base[1] * batch_size
    return tuple(Scale(h, w, max(1, pixels // (h * w))) for h, w in sorted(set(zip(*sides))))
