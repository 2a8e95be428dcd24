"""Applies a `Geometry` to pixels: with an antialiasing filter, or by nearest neighbour for maps."""

import platform
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardmix.plan.scales import Size
from shardmix.process.geometry.fast_resize import resize_crop
from shardmix.process.geometry.picture import Box, Geometry, Pixels
from shardmix.util.arrays import Ints

# Whether a decoder that has the choice should give each pixel an unused fourth byte. That is faster
# to decode and resize on x86. Elsewhere torch may have no vectorized kernel for it.
PREFERS_RGBX = platform.machine().lower() in ("x86_64", "amd64")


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
    """Apply a geometry to stored pixels with antialiasing, and return a view [3, H, W].

    Args:
        pixels: The picture in its stored orientation, as [H, W, 3]. With an unused fourth byte in
            each pixel, it is [H, W, 4].
        geometry: What to do to it, in pixels of the full picture.
        exact: True to get exactly Pillow's result, which is slower.
        downscale: The factor by which the decoder has already shrunk `pixels`.
    """
    if geometry.keeps_every_pixel:
        return geometry.apply_flip(geometry.turn_upright(pixels.transpose(2, 0, 1)[:3]))
    if exact:
        upright = geometry.turn_upright(pixels.transpose(2, 0, 1)).transpose(1, 2, 0)
        result = _resize_with_pillow(upright, geometry.box, geometry.size, geometry.bilinear)
        return geometry.apply_flip(result)
    box, size = geometry.in_stored_orientation()
    box = box.downscaled(downscale)
    resized = resize_crop(pixels, box, size, geometry.bilinear)
    if resized is None:
        resized = _resize_with_pillow(pixels, box, size, geometry.bilinear)
    return geometry.apply_flip(geometry.turn_upright(resized))


def _resize_with_pillow(pixels: Pixels, box: Box, size: Size, bilinear: bool) -> Pixels:
    """Resize a crop of pixels [H, W, 3 or 4], and return it as [3, H, W]."""
    right = min(box.left + box.width, pixels.shape[1])
    bottom = min(box.top + box.height, pixels.shape[0])
    kernel = Image.Resampling.BILINEAR if bilinear else Image.Resampling.BICUBIC
    height, width = size
    if pixels.shape[2] == 4:  # which `fromarray` would take for alpha
        image = Image.frombytes("RGB", pixels.shape[1::-1], pixels.tobytes(), "raw", "RGBX")
    else:
        image = Image.fromarray(pixels)
    resized = image.resize((width, height), kernel, (box.left, box.top, right, bottom))
    return np.asarray(resized).transpose(2, 0, 1)
