"""A picture that is not yet decoded, and the geometry that it will be decoded into.

A picture is any field with rows and columns of pixels: a photo, a video, or a map such as a mask
or depth. Sizes are always (height, width).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.plan.scales import Size
from shardmix.util.images import JPEG_SIGNATURE

Pixels = NDArray[np.uint8]

# For each EXIF orientation, the steps that make the stored pixels upright, in this order: whether
# to swap the axes, whether to reverse the rows, and whether to reverse the columns.
_STEPS_TO_UPRIGHT = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_ASPECT_TOLERANCE = 0.02


class Box(NamedTuple):
    """A rectangle within a picture, in pixels."""

    top: float
    left: float
    height: float
    width: float

    def downscaled(self, factor: int) -> "Box":
        """Return the same region in a picture that is `factor` times smaller."""
        if factor == 1:
            return self
        top, left, height, width = self
        return Box(top / factor, left / factor, height / factor, width / factor)


class Geometry(NamedTuple):
    """What is done to one picture: it is turned upright, cropped, resized, and perhaps flipped."""

    orientation: int  # as EXIF numbers it. 1 means that the stored pixels are upright
    upright_size: Size  # of the whole picture
    box: Box  # the crop, within the upright picture
    size: Size  # of the result
    flipped: bool  # horizontally
    bilinear: bool  # or else bicubic. Maps take the nearest pixel either way
    oversampling: int = 1  # the least pixels of a shrunk JPEG for one of the result, on each axis

    @property
    def jpeg_downscale(self) -> int:
        """Return by how much a JPEG can be shrunk during decoding: 1, 2, 4 or 8."""
        height, width = self.size
        return downscale_factor(self.box, (height * self.oversampling, width * self.oversampling))

    @property
    def keeps_every_pixel(self) -> bool:
        """Tell whether the picture is neither cropped nor resized."""
        return (self.box.height, self.box.width) == self.size == self.upright_size

    def in_stored_orientation(self) -> tuple[Box, Size]:
        """Return the crop and the size of the result, as they lie before the picture is turned.

        Resizing first means that only the result has to be turned, and not the whole picture.
        """
        if self.orientation == 1:
            return self.box, self.size
        swap_axes, reverse_rows, reverse_columns = _STEPS_TO_UPRIGHT[self.orientation]
        top, left, height, width = self.box
        if reverse_rows:
            top = max(0, self.upright_size[0] - top - height)
        if reverse_columns:
            left = max(0, self.upright_size[1] - left - width)
        if swap_axes:
            return Box(left, top, width, height), (self.size[1], self.size[0])
        return Box(top, left, height, width), self.size

    def turn_upright(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Return an upright view of stored pixels [..., H, W]."""
        if self.orientation == 1:
            return pixels
        swap_axes, reverse_rows, reverse_columns = _STEPS_TO_UPRIGHT[self.orientation]
        if swap_axes:
            pixels = pixels.swapaxes(-2, -1)
        row_step = -1 if reverse_rows else 1
        column_step = -1 if reverse_columns else 1
        return pixels[..., ::row_step, ::column_step]

    def apply_flip(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Return a mirrored view of pixels [..., H, W] if the picture is flipped."""
        return pixels[..., ::-1] if self.flipped else pixels

    def reorient_vectors(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        """Turn and flip the directions of vectors [C, H, W] in place, and return the vectors.

        Their x points right, and their y points down.
        """
        swap_axes, reverse_rows, reverse_columns = _STEPS_TO_UPRIGHT[self.orientation]
        if swap_axes:
            vectors[[0, 1]] = vectors[[1, 0]]
        if reverse_columns != self.flipped:
            vectors[0] *= -1
        if reverse_rows:
            vectors[1] *= -1
        return vectors


# Returns a picture's pixels in each of several geometries, and reads its file only once for that.
ViewsDecoder = Callable[[Sequence[Geometry]], list[NDArray[Any]]]


def single_view(decode_views: ViewsDecoder) -> Callable[[Geometry], NDArray[Any]]:
    """Return the `decode` of a picture that has this `decode_views`."""
    return lambda geometry: decode_views([geometry])[0]


class Picture(NamedTuple):
    """A picture of which only the header has been read."""

    size: Size  # as its decoder gives it
    orientation: int | None  # the EXIF orientation in its file, if there is one
    decode: Callable[[Geometry], NDArray[Any]]  # returns the pixels [..., H, W] in a geometry
    comes_upright: bool = False  # whether its decoder applies the orientation by itself
    image_file: bytes | None = None  # None for an array or a video
    pixel_aspect: float = 1.0  # the width of a stored pixel over its height
    decode_views: ViewsDecoder | None = None  # None if `decode` may as well be called for each

    def decode_all(self, geometries: Sequence[Geometry]) -> list[NDArray[Any]]:
        """Return the pixels in each of several geometries."""
        if self.decode_views:
            return self.decode_views(geometries)
        return [self.decode(geometry) for geometry in geometries]

    @property
    def is_jpeg(self) -> bool:
        return self.image_file is not None and self.image_file.startswith(JPEG_SIGNATURE)

    @property
    def pending_orientation(self) -> int:
        """Return the orientation that is left for its geometry to apply."""
        if self.comes_upright or self.orientation is None:
            return 1
        return self.orientation


def downscale_factor(box: Box, size: Size) -> int:
    """Return by how much a JPEG can be shrunk during decoding: 1, 2, 4 or 8.

    That is the largest factor at which the crop `box` still has at least `size` pixels.
    """
    limit = min(box.height / size[0], box.width / size[1]) + 1e-9
    for factor in (8, 4, 2):
        if limit >= factor:
            return factor
    return 1


def common_downscale(geometries: Sequence[Geometry]) -> int:
    """Return by how much a JPEG can be shrunk so that none of these crops loses any detail."""
    return min([geometry.jpeg_downscale for geometry in geometries])


def oriented_size(size: Size, orientation: int) -> Size:
    """Return a size with its sides swapped, if the orientation is a quarter turn."""
    swap_axes, _, _ = _STEPS_TO_UPRIGHT[orientation]
    return (size[1], size[0]) if swap_axes else size


def same_aspect(one: Sequence[int], other: Sequence[int]) -> bool:
    """Tell whether one size may be the other, scaled and then rounded to whole pixels."""
    (height, width), (large_height, large_width) = sorted([one, other], key=max)
    short_side = min(height, width)
    rounding_error = 1 / short_side if short_side >= 8 else 0
    tolerance = max(_ASPECT_TOLERANCE, rounding_error)
    return abs(height * large_width - width * large_height) <= tolerance * height * large_width
