"""The one turn, crop and flip that all pictures of a sample get. It is chosen from their headers, before any pixel."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardmix.config.decoding import Crop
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
_USUAL_RATIO = 3 / 4, 4 / 3
_TRIES = 10  # to draw a crop that fits into the picture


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
    alone: bool  # whether it is its sample's only picture

    @property
    def keeps_every_pixel(self) -> bool:
        return self.box[2:] == self.size == self.upright

    @property
    def rescales(self) -> bool:
        return self.box[2:] != self.size or self.box.top % 1 > 0 or self.box.left % 1 > 0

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


class Picture(NamedTuple):
    """A field of which the header has been read. `cut` decodes it, to an array that ends in rows and columns."""

    size: Size  # as its decoder gives it
    turn: int | None  # the EXIF orientation that its file has
    cut: Callable[[Geometry], NDArray[Any]]
    auto: bool = False  # whether only its extension says that it is a picture
    comes_upright: bool = False  # whether its decoder has turned it already

    @property
    def turn_left_to_do(self) -> int:
        return 1 if self.comes_upright else self.turn or 1


class Framing(NamedTuple):
    """How a subset's pictures are cropped and flipped."""

    crop: Crop | None
    flip: float | None
    evaluation: bool  # then the crop is at the centre, and nothing is flipped
    bucketed: bool  # whether the size is that of an aspect bucket

    def geometries(self, pictures: Sequence[Picture], size: Size | None, key: int) -> list[Geometry]:
        """The geometry of each of a sample's pictures. `key` seeds the sample's own generator."""
        is_set, alone = self.crop is not None or self.flip is not None, len(pictures) == 1
        if not is_set and all(picture.auto for picture in pictures):
            return [_by_itself(picture, size, alone) for picture in pictures]
        # Where nothing asks for a geometry, an `auto` image stays as it is stored, and so must the others.
        upright = is_set or size or not any(picture.auto for picture in pictures)
        turns = _shared_turns(pictures) if upright else [1] * len(pictures)
        first = _upright(pictures[0].size, turns[0])
        box, flipped = self._drawn(first, size, key) if is_set else (_centre(first, size), False)
        bilinear = self.crop is not None and self.crop.name == "random_resized"
        found = []
        for picture, turn in zip(pictures, turns):
            own = _upright(picture.size, turn)
            own_box = _carried_over(box, first, own) if size else Box(0, 0, *own)
            found.append(Geometry(turn, own, own_box, size or own, flipped, bilinear, alone))
        return found

    def _drawn(self, picture: Size, size: Size | None, key: int) -> tuple[Box, bool]:
        """A crop in whole pixels, so that the batch can say exactly where it was, and whether to flip."""
        uniform = random.Random(key).random  # the one method whose results Python keeps the same
        flipped = uniform() < (self.flip or 0) and not self.evaluation
        height, width = (max(1, round(side)) for side in _centre(picture, size)[2:])
        if self.evaluation or size is None or self.crop is None or self.crop.name == "center":
            return Box((picture[0] - height) // 2, (picture[1] - width) // 2, height, width), flipped
        if self.crop.name == "random_resized":
            shape = size[1] / size[0] if self.bucketed else 1
            ratio = self.crop.ratio or (_USUAL_RATIO[0] * shape, _USUAL_RATIO[1] * shape)
            height, width = _random_sides(picture, self.crop.scale, ratio, uniform)
        top, left = int(uniform() * (picture[0] - height + 1)), int(uniform() * (picture[1] - width + 1))
        grid = reduction(Box(top, left, height, width), size)  # the corner is a whole pixel of a reduced JPEG too
        return Box(top - top % grid, left - left % grid, height, width), flipped


def reduction(box: Box, size: Size) -> int:
    """The most of 1, 2, 4 and 8 times that a picture can shrink, so that its `box` still has `size` pixels."""
    most = min(box.height / size[0], box.width / size[1]) + 1e-9
    return 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1


def _by_itself(picture: Picture, size: Size | None, alone: bool) -> Geometry:
    """Images that only `decode: true` or `resize` reaches may have nothing to do with each other."""
    turn = picture.turn_left_to_do if size else 1
    upright = _upright(picture.size, turn)
    return Geometry(turn, upright, _centre(upright, size), size or upright, flipped=False, bilinear=False, alone=alone)


def _upright(stored: Size, turn: int) -> Size:
    return (stored[1], stored[0]) if _TURNS[turn][0] else stored


def _shared_turns(pictures: Sequence[Picture]) -> list[int]:
    """A picture without a turn of its own takes the sample's, unless its shape shows that it was saved upright."""
    leader = next((picture for picture in pictures if picture.turn not in (None, 1)), None)
    if leader is None:
        return [1] * len(pictures)
    turn = leader.turn or 1
    height, width = _upright(leader.size, leader.turn_left_to_do)

    def follows(picture: Picture) -> bool:
        lies_as_upright = (picture.size[0] - picture.size[1]) * (height - width) > 0
        return picture.turn is None and not (_TURNS[turn][0] and lies_as_upright)

    return [turn if follows(picture) else picture.turn_left_to_do for picture in pictures]


def _centre(picture: Size, size: Size | None) -> Box:
    """The largest box with the shape of `size`, at the centre."""
    if size is None:
        return Box(0, 0, *picture)
    height = min(picture[0], picture[1] * size[0] / size[1])
    width = min(picture[1], picture[0] * size[1] / size[0])
    return Box((picture[0] - height) / 2, (picture[1] - width) / 2, height, width)


def _carried_over(box: Box, first: Size, own: Size) -> Box:
    """The same part of a picture that is stored at another size."""
    if own == first:
        return box
    down, across = own[0] / first[0], own[1] / first[1]
    return Box(box.top * down, box.left * across, box.height * down, box.width * across)


def _random_sides(
    picture: Size, scale: tuple[float, float], ratio: tuple[float, float], uniform: Callable[[], float]
) -> Size:
    """The area is uniform within `scale`, and the logarithm of width to height within `ratio`."""
    for _ in range(_TRIES):
        area = picture[0] * picture[1] * (scale[0] + uniform() * (scale[1] - scale[0]))
        shape = ratio[0] * (ratio[1] / ratio[0]) ** uniform()
        height, width = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < height <= picture[0] and 0 < width <= picture[1]:
            return height, width
    # The picture is far from these ratios, so take the most of it that they allow.
    tallest, widest = picture[1] / ratio[0], picture[0] * ratio[1]
    return max(1, round(min(picture[0], tallest))), max(1, round(min(picture[1], widest)))
