"""Applies a `Geometry` to pixels: with an antialiasing filter, or by nearest neighbour for maps."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardmix.plan.scales import Size
from shardmix.process.geometry.picture import Box, Geometry
from shardmix.util.arrays import Ints

Pixels = NDArray[np.uint8]

_MAX_EXTRA_PIXELS = 8  # of the result, that are computed only to align a crop


def resample_nearest(values: NDArray[Any], geometry: Geometry) -> NDArray[Any]:
    """Apply a geometry to stored values [..., H, W] by nearest neighbour, which blends none."""
    values = geometry.turn_upright(values)
    if not geometry.keeps_every_pixel:
        box = geometry.box
        height, width = geometry.size
        rows = _nearest_indices(box.top, box.height, height, values.shape[-2])
        columns = _nearest_indices(box.left, box.width, width, values.shape[-1])
        values = values[..., rows, :].take(columns, -1)
    return geometry.apply_flip(values)


def _nearest_indices(crop_start: float, crop_length: float, count: int, axis_length: int) -> Ints:
    """Return the source index under the centre of each of `count` result pixels, on one axis."""
    centres = crop_start + (np.arange(count) + 0.5) * crop_length / count
    return np.minimum(centres.astype(np.int64), axis_length - 1)


def resample_filtered(
    pixels: Pixels, geometry: Geometry, exact: bool, downscale: int = 1
) -> Pixels:
    """Apply a geometry to stored pixels [H, W, 3] with antialiasing, and return a view [3, H, W].

    Args:
        pixels: The picture, in its stored orientation.
        geometry: What to do to it, in pixels of the full picture.
        exact: True to get exactly Pillow's result, which is slower.
        downscale: The factor by which the decoder has already shrunk `pixels`.
    """
    if geometry.keeps_every_pixel:
        return geometry.apply_flip(geometry.turn_upright(pixels.transpose(2, 0, 1)))
    if exact:
        upright = geometry.turn_upright(pixels.transpose(2, 0, 1)).transpose(1, 2, 0)
        result = _resize_with_pillow(upright, geometry.box, geometry.size, geometry.bilinear)
        return geometry.apply_flip(result)
    box, size = geometry.in_stored_orientation()
    if downscale > 1:
        top, left, height, width = box
        box = Box(top / downscale, left / downscale, height / downscale, width / downscale)
    resized = _resize_with_torch(pixels, box, size, geometry.bilinear)
    if resized is None:
        resized = _resize_with_pillow(pixels, box, size, geometry.bilinear)
    return geometry.apply_flip(geometry.turn_upright(resized))


def _resize_with_pillow(pixels: Pixels, box: Box, size: Size, bilinear: bool) -> Pixels:
    """Resize a crop of pixels [H, W, 3], and return it as [3, H, W]."""
    right = min(box.left + box.width, pixels.shape[1])
    bottom = min(box.top + box.height, pixels.shape[0])
    kernel = Image.Resampling.BILINEAR if bilinear else Image.Resampling.BICUBIC
    height, width = size
    image = Image.fromarray(pixels)
    resized = image.resize((width, height), kernel, (box.left, box.top, right, bottom))
    return np.asarray(resized).transpose(2, 0, 1)


def _resize_with_torch(pixels: Pixels, box: Box, size: Size, bilinear: bool) -> Pixels | None:
    """Do what `_resize_with_pillow` does, several times faster.

    torch can crop only at whole pixels. Return None if the crop cannot be aligned with those.
    """
    import torch  # only here, so that `shardmix plan` can open pictures without it

    row_step = box.height / size[0]
    column_step = box.width / size[1]
    rows = _align_crop(box.top, size[0], row_step)
    columns = _align_crop(box.left, size[1], column_step)
    if not rows or not columns:
        return None
    source_rows, kept_rows = rows
    source_columns, kept_columns = columns
    # torch's fast kernel needs a batch whose channels are last in memory.
    crop = torch.from_numpy(pixels[source_rows, source_columns].copy())
    batch = crop.unsqueeze(0).permute(0, 3, 1, 2)
    nudge = 1 + 1e-9  # keeps torch from rounding the size down
    resized = torch.nn.functional.interpolate(
        batch,
        scale_factor=(nudge / row_step, nudge / column_step),
        mode="bilinear" if bilinear else "bicubic",
        antialias=True,
    )
    result = resized.numpy()[0, :, kept_rows, kept_columns]
    return result if result.shape[1:] == size else None


def _align_crop(start: float, length: int, step: float) -> tuple[slice, slice] | None:
    """Return, on one axis, the whole source pixels to resize and the part of the result to keep.

    A crop may start between two source pixels. Starting a few result pixels earlier, and dropping
    those afterwards, usually brings the start close to a whole one. Return None if it does not.

    Args:
        start: Where the crop starts, in source pixels.
        length: The number of pixels in the result.
        step: The number of source pixels for each pixel of the result.
    """
    for extra in range(min(_MAX_EXTRA_PIXELS, int(start / step)) + 1):
        first = start - extra * step
        if abs(first - round(first)) < 0.1 * min(step, 1):
            stop = math.ceil(start + (length + 2) * step) + 2  # with a margin for the filter
            return slice(round(first), stop), slice(extra, extra + length)
    return None
