"""Crops and resizes pixels of 8 bits with torch's antialiased kernel.

That is several times faster than Pillow's, and has the same filters. Pixels are [H, W, 3], or
[H, W, 4] with an unused fourth byte.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardmix.plan.scales import Size
from shardmix.process.geometry.picture import Box, Pixels

_MAX_EXTRA_PIXELS = 8  # of the result, that are computed only to align a crop


class _AxisResize(NamedTuple):
    """What the kernel does on one axis."""

    start: int  # the source pixel at which the result starts
    stop: int  # the filter reads no source pixel from here on. It may lie beyond the picture
    scale: float  # pixels of the result for each source pixel
    kept: slice  # the crop's part of the result. What comes before it is dropped


def resize_crop(pixels: Pixels, box: Box, size: Size, bilinear: bool) -> Pixels | None:
    """Resize a crop of `pixels`, and return it as a view [3, H, W].

    torch can crop only at whole pixels. Return None if the crop cannot be aligned with those.
    """
    rows = _align_crop(box.top, box.height, size[0], bilinear)
    columns = _align_crop(box.left, box.width, size[1], bilinear)
    if rows is None or columns is None:
        return None
    batch = _as_batch(pixels, rows, columns)
    _, _, source_height, source_width = batch.shape
    result_size = (_result_length(rows, source_height), _result_length(columns, source_width))
    resized = _kernel(bilinear)(batch, result_size, rows.scale, columns.scale)
    return resized[0, :3, rows.kept, columns.kept]


def filter_stop(start: float, length: float, result_length: int, bilinear: bool) -> int:
    """Return, on one axis, the first source pixel after a crop that its filter does not read."""
    step = length / result_length
    radius = (1 if bilinear else 2) * max(step, 1)
    last_centre = start + length - step / 2
    return math.ceil(last_centre + radius)


def _align_crop(
    start: float, length: float, result_length: int, bilinear: bool
) -> _AxisResize | None:
    """Plan the resize of one axis, on which the crop has `length` source pixels from `start`.

    A crop may start between two source pixels. Starting a few result pixels earlier, and dropping
    those afterwards, usually brings the start close to a whole one. Return None if it does not.
    """
    step = length / result_length
    stop = filter_stop(start, length, result_length, bilinear)
    if start % 1 == 0:
        return _AxisResize(int(start), stop, 1 / step, slice(0, result_length))
    for extra in range(min(_MAX_EXTRA_PIXELS, int(start / step)) + 1):
        first = start - extra * step
        if abs(first - round(first)) < 0.1 * min(step, 1):
            return _AxisResize(round(first), stop, 1 / step, slice(extra, extra + result_length))
    return None


def _as_batch(pixels: Pixels, rows: _AxisResize, columns: _AxisResize) -> Pixels:
    """Return a batch [1, C, H, W] that starts at a crop's corner, in the layout of the fast kernel.

    That needs contiguous, writable pixels whose channels are last in memory. Most crops still need
    no copy: their rows are taken at the picture's full width, so that each runs on into the start
    of the next. The filter stops before that part, unless the crop is at the right edge.
    """
    height, width, channels = pixels.shape
    is_inside = rows.stop < height and columns.stop <= width
    if pixels.flags.carray and (is_inside or columns.start == 0):
        offset = (rows.start * width + columns.start) * channels
        height = min(rows.stop, height) - rows.start
    else:
        pixels = pixels[rows.start : rows.stop, columns.start : columns.stop].copy()
        offset = 0
        height, width, _ = pixels.shape
    strides = (height * width * channels, 1, width * channels, channels)
    return np.ndarray((1, channels, height, width), np.uint8, pixels, offset, strides)


def _result_length(axis: _AxisResize, source_length: int) -> int:
    """Return how many pixels to ask torch for. It would skip an axis that keeps its length."""
    wanted = axis.kept.stop
    return wanted + 1 if wanted == source_length and axis.scale != 1 else wanted


@functools.cache
def _kernel(bilinear: bool) -> Callable[[Pixels, Size, float, float], Pixels]:
    """Return a function of a batch, the result's size, and the scales of rows and columns."""
    # These are imported only here, so that `shardmix plan` can open pictures without torch.
    import torch

    from shardmix.process import torch_internals

    operator = torch_internals.antialiased_resize(bilinear)

    def resize(batch: Pixels, size: Size, row_scale: float, column_scale: float) -> Pixels:
        return operator(torch.from_numpy(batch), size, False, row_scale, column_scale).numpy()

    return resize
