"""What is done to one picture: a turn, a crop, a scaling and a flip."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmix.plan.scales import Size

# By EXIF orientation, the way to upright: swap the axes, then reverse the rows, then the columns.
_TURNS = {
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
    """A part of a picture, in pixels."""

    top: float
    left: float
    height: float
    width: float


class Geometry(NamedTuple):
    """What is done to one picture: it is turned upright, cropped to `box`, scaled to `size`, and perhaps flipped."""

    turn: int  # an EXIF orientation
    upright: Size  # of the whole picture
    box: Box
    size: Size
    flipped: bool
    bilinear: bool  # or else bicubic, for a picture that is filtered

    @property
    def keeps_every_pixel(self) -> bool:
        return self.box[2:] == self.size == self.upright

    def as_stored(self) -> tuple[Box, Size]:
        """The box and the size before the turn. Filtering there spares turning the whole picture."""
        swap, reverse_rows, reverse_columns = _TURNS[self.turn]
        top, left, height, width = self.box
        top = max(0, self.upright[0] - top - height) if reverse_rows else top
        left = max(0, self.upright[1] - left - width) if reverse_columns else left
        if swap:
            return Box(left, top, width, height), (self.size[1], self.size[0])
        return Box(top, left, height, width), self.size

    def turned(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """An upright view of stored pixels, whose last two axes are rows and columns."""
        swap, reverse_rows, reverse_columns = _TURNS[self.turn]
        pixels = pixels.swapaxes(-2, -1) if swap else pixels
        return pixels[..., :: -1 if reverse_rows else 1, :: -1 if reverse_columns else 1]

    def mirrored(self, pixels: NDArray[Any]) -> NDArray[Any]:
        return pixels[..., ::-1] if self.flipped else pixels

    def redirected(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        """Turn and flip the directions of vectors [C, H, W], whose x points right and whose y points down."""
        swap, reverse_rows, reverse_columns = _TURNS[self.turn]
        if swap:
            vectors[[0, 1]] = vectors[[1, 0]]
        if reverse_columns != self.flipped:
            vectors[0] *= -1
        if reverse_rows:
            vectors[1] *= -1
        return vectors


class Picture(NamedTuple):
    """A field of which the header has been read. `cut` decodes it, to an array that ends in rows and columns."""

    size: Size  # as its decoder gives it
    turn: int | None  # the EXIF orientation that its file has
    cut: Callable[[Geometry], NDArray[Any]]
    comes_upright: bool = False  # whether its decoder has turned it already
    image_file: bytes | None = None  # unless it is an array or a video
    pixel_aspect: float = 1.0  # the width of a stored pixel over its height

    @property
    def turn_left_to_do(self) -> int:
        return 1 if self.comes_upright else self.turn or 1


def reduction(box: Box, size: Size) -> int:
    """The most of 1, 2, 4 and 8 times that a picture can shrink, so that its `box` still has `size` pixels."""
    most = min(box.height / size[0], box.width / size[1]) + 1e-9
    return 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1


def turned_size(size: Size, turn: int) -> Size:
    return (size[1], size[0]) if _TURNS[turn][0] else size


def same_aspect(one: Sequence[int], other: Sequence[int]) -> bool:
    """Tell whether one size may be the other, scaled and then rounded to whole pixels."""
    (height, width), (large_height, large_width) = sorted([one, other], key=max)
    short_side = min(height, width)
    tolerance = max(_ASPECT_TOLERANCE, 1 / short_side if short_side >= 8 else 0)
    return abs(height * large_width - width * large_height) <= tolerance * height * large_width
