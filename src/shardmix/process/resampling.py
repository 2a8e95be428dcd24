"""Brings stored pixels into a `Geometry`: by an antialiasing filter for colours, or by the nearest pixel for labels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardmix.plan.scales import Size
from shardmix.process.geometry import Box, Geometry
from shardmix.util.arrays import Ints

Pixels = NDArray[np.uint8]


def nearest(values: NDArray[Any], geometry: Geometry) -> NDArray[Any]:
    """Stored values, whose last two axes are rows and columns, in a geometry. No new value arises."""
    values, box, (height, width) = geometry.turned(values), geometry.box, geometry.size
    if not geometry.keeps_every_pixel:
        rows = _nearest_places(box.top, box.height, height, values.shape[-2])
        columns = _nearest_places(box.left, box.width, width, values.shape[-1])
        values = values[..., rows, :].take(columns, -1)
    return geometry.mirrored(values)


def _nearest_places(start: float, length: float, count: int, stored: int) -> Ints:
    return np.minimum(
        (start + (np.arange(count) + 0.5) * length / count).astype(np.int64), stored - 1
    )


def filtered(pixels: Pixels, geometry: Geometry, exact: bool, reduced: int = 1) -> Pixels:
    """Stored pixels [H, W, 3] in a geometry, as a view [3, H, W]. They may have been decoded `reduced` times smaller.

    With `exact`, the result is Pillow's.
    """
    if geometry.keeps_every_pixel:
        return geometry.mirrored(geometry.turned(pixels.transpose(2, 0, 1)))
    if exact:
        upright = geometry.turned(pixels.transpose(2, 0, 1)).transpose(1, 2, 0)
        return geometry.mirrored(
            _by_pillow(upright, geometry.box, geometry.size, geometry.bilinear)
        )
    box, size = geometry.as_stored()
    box = Box(box.top / reduced, box.left / reduced, box.height / reduced, box.width / reduced)
    scaled = _by_torch(pixels, box, size, geometry.bilinear)
    if scaled is None:
        scaled = _by_pillow(pixels, box, size, geometry.bilinear)
    return geometry.mirrored(geometry.turned(scaled))


def _by_pillow(pixels: Pixels, box: Box, size: Size, bilinear: bool) -> Pixels:
    corners = (
        box.left,
        box.top,
        min(box.left + box.width, pixels.shape[1]),
        min(box.top + box.height, pixels.shape[0]),
    )
    kernel = Image.Resampling.BILINEAR if bilinear else Image.Resampling.BICUBIC
    return np.asarray(
        Image.fromarray(pixels).resize((size[1], size[0]), kernel, corners)
    ).transpose(2, 0, 1)


def _by_torch(pixels: Pixels, box: Box, size: Size, bilinear: bool) -> Pixels | None:
    """Several times faster than Pillow. None where the box starts too far between pixels for it."""
    import torch  # only here, so that `shardmix plan` can open pictures without it

    down, across = (
        box.height / size[0],
        box.width / size[1],
    )  # stored pixels for each one of the result
    rows, columns = _aligned(box.top, size[0], down), _aligned(box.left, size[1], across)
    if not rows or not columns:
        return None
    # The quick kernel is for a batch whose channels are last in memory.
    source = torch.from_numpy(pixels[rows[0], columns[0]].copy()).unsqueeze(0).permute(0, 3, 1, 2)
    factors = (
        (1 + 1e-9) / down,
        (1 + 1e-9) / across,
    )  # the nudge keeps the size from being rounded down
    mode = "bilinear" if bilinear else "bicubic"
    scaled = torch.nn.functional.interpolate(
        source, scale_factor=factors, mode=mode, antialias=True
    )
    result = scaled.numpy()[0, :, rows[1], columns[1]]
    return result if result.shape[1:] == size else None


def _aligned(start: float, size: int, step: float) -> tuple[slice, slice] | None:
    """Whole source pixels to scale and the part of the result to keep, for a crop that starts between pixels.

    Scaling a few more pixels than are kept usually brings the start close to a whole one. None where it does not.
    """
    for extra in range(min(8, int(start / step)) + 1):
        first = start - extra * step
        if abs(first - round(first)) < 0.1 * min(step, 1):
            return slice(round(first), math.ceil(start + (size + 2) * step) + 2), slice(
                extra, extra + size
            )
    return None
