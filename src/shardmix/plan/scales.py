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
    """Round to the nearest multiple, or to the next one up if rounding would lose over 10%."""
    rounded = max(multiple, int(side / multiple + 0.5) * multiple)
    return rounded + multiple if rounded < 0.9 * side else rounded


def scale_table(
    base: Size, smallest: Size, largest: Size, count: int, batch_size: int
) -> tuple[Scale, ...]:
    """Return resolutions with batch sizes that keep the pixels in a batch about constant.

    Args:
        base: The resolution that has `batch_size`. It is one of the scales, after rounding.
        smallest: The lower bound.
        largest: The upper bound.
        count: How many evenly spaced resolutions to take between the bounds.
        batch_size: The batch size at `base`.
    """
    heights, widths = (
        sorted(map(round_side, [*np.linspace(low, high, count), base_side]))
        for base_side, low, high in zip(base, smallest, largest)
    )
    pixels = base[0] * base[1] * batch_size
    return tuple(
        Scale(height, width, max(1, pixels // (height * width)))
        for height, width in sorted(set(zip(heights, widths)))
    )
