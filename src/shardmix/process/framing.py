"""Chooses the geometry of each of a sample's pictures, from their headers and before any pixel is decoded.

The crop is chosen once, in fractions of width and height. A 640x480 photo and its 320x240 depth map are cut to the
same region. A photo with another aspect ratio shows something else, and gets a crop of its own.
"""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardmix.config.decoding import MAP_KINDS, Crop, Kind
from shardmix.plan.scales import Size
from shardmix.process.doubts import Doubt, MisfitDoubt
from shardmix.process.geometry import Box, Geometry, Picture, reduction, same_aspect, turned_size
from shardmix.read.fields import Column
from shardmix.util.text import printable

_USUAL_RATIO = 3 / 4, 4 / 3
_TRIES = 10  # to draw a crop that fits into the picture


class FieldPicture(NamedTuple):
    """A picture, with the field that it belongs to."""

    column: Column
    place: tuple[int, ...]  # in the field's list of files. Empty if the field is one file
    kind: Kind
    picture: Picture

    @property
    def is_map(self) -> bool:
        return self.kind.name in MAP_KINDS

    def goes_with(self, other: "FieldPicture") -> bool:
        """Tell whether two pictures may show one scene. In two lists, those at the same place do."""
        same_place = self.place == other.place or not self.place or not other.place
        return same_place and self.column != other.column


class Framing(NamedTuple):
    """How a subset's pictures are cropped and flipped."""

    crop: Crop | None
    flip: float | None
    evaluation: bool  # then the crop is at the centre, and nothing is flipped
    bucketed: bool  # whether the size is that of an aspect bucket

    def geometries(
        self, fields: Sequence[FieldPicture], size: Size | None, key: int
    ) -> list[Geometry]:
        """Return the geometry of each of a sample's pictures. `key` seeds the sample's own generator."""
        bilinear = self.crop is not None and self.crop.name == "random_resized"
        first = fields[0].picture
        if len(fields) == 1 and first.pixel_aspect == 1:  # as in most data
            upright = turned_size(first.size, first.turn_left_to_do)
            box, flipped = self._drawn(upright, size, key)
            return [
                Geometry(first.turn_left_to_do, upright, box, size or upright, flipped, bilinear)
            ]
        unturned = _sizes_in_square_pixels(fields)
        turns = [_turn_of(number, fields, unturned) for number in range(len(fields))]
        shown = list(map(turned_size, unturned, turns))
        crops: dict[Size, tuple[Box, bool]] = {}
        geometries = []
        for number, field in enumerate(fields):
            frame = _frame_of(number, fields, shown) if size else shown[number]
            if frame not in crops:
                crops[frame] = self._drawn(frame, size, key)
            box, flipped = crops[frame]
            upright = turned_size(field.picture.size, turns[number])
            box = _carried_over(box, frame, upright) if size else Box(0, 0, *upright)
            geometries.append(
                Geometry(turns[number], upright, box, size or frame, flipped, bilinear)
            )
        return geometries

    def _drawn(self, picture: Size, size: Size | None, key: int) -> tuple[Box, bool]:
        """Return a crop in whole pixels, so that the batch can say exactly where it was, and whether to flip."""
        crop = self.crop if self.crop and self.crop.name != "center" else None
        if self.evaluation or not (crop or self.flip):
            return _centre(picture, size), False
        uniform = random.Random(key).random  # the one method whose results Python keeps the same
        flipped = uniform() < (self.flip or 0)
        if crop is None or size is None:
            return _centre(picture, size), flipped
        if crop.name == "random_resized":
            shape = size[1] / size[0] if self.bucketed else 1
            ratio = crop.ratio or (_USUAL_RATIO[0] * shape, _USUAL_RATIO[1] * shape)
            height, width = _random_sides(picture, crop.scale, ratio, uniform)
        else:
            height, width = _largest_sides(picture, size)
        top, left = (
            int(uniform() * (picture[0] - height + 1)),
            int(uniform() * (picture[1] - width + 1)),
        )
        grid = reduction(
            Box(top, left, height, width), size
        )  # the corner is a whole pixel of a reduced JPEG too
        return Box(top - top % grid, left - left % grid, height, width), flipped


def _sizes_in_square_pixels(fields: Sequence[FieldPicture]) -> list[Size]:
    """A picture that is stored at the size of a video has that video's pixels."""
    pictures = [field.picture for field in fields]
    aspects = {
        picture.size: picture.pixel_aspect for picture in pictures if picture.pixel_aspect != 1
    }
    sizes = [picture.size for picture in pictures]
    return [
        (height, max(1, round(width * aspects.get((height, width), 1)))) for height, width in sizes
    ]


def _turn_of(number: int, fields: Sequence[FieldPicture], sizes: Sequence[Size]) -> int:
    """Return the turn that brings a picture upright.

    One without an EXIF orientation may lie as a turned picture beside it is stored, or may have been saved upright.
    Only its shape can show which, and only after a quarter turn.
    """
    field, size = fields[number], sizes[number]
    if field.picture.turn is not None or field.kind.upright:
        return field.picture.turn_left_to_do
    turned = (
        n
        for n, other in enumerate(fields)
        if other.picture.turn not in (None, 1) and field.goes_with(other)
    )
    if (leader_number := next(turned, None)) is None:
        return 1
    leader = fields[leader_number]
    turn = leader.picture.turn or 1
    if field.kind.upright is False:
        return turn
    as_upright = turned_size(sizes[leader_number], leader.picture.turn_left_to_do)
    as_stored = turned_size(as_upright, turn)
    both_are_photos = not field.is_map and not leader.is_map
    if both_are_photos and not same_aspect(size, as_stored):
        return 1
    agreement = (size[0] - size[1]) * (as_stored[0] - as_stored[1])
    if as_stored != as_upright and agreement and (size == as_stored or not both_are_photos):
        return turn if agreement > 0 else 1
    raise Doubt(
        f"has no EXIF orientation, while {printable(leader.column.name)!r} has the orientation {turn}, and its shape "
        "does not show whether it was saved upright",
        field.kind.changed(upright=True),
        "If it lies as the other's pixels are stored, and so needs the same turn, write false for true",
        field.column,
    )


def _frame_of(number: int, fields: Sequence[FieldPicture], sizes: Sequence[Size]) -> Size:
    """Return the size on which a picture's crop is drawn. It is that of the first picture with the same aspect."""
    field, size = fields[number], sizes[number]
    plain = [n for n, other in enumerate(fields) if not other.kind.stretched] or [0]
    if field.is_map or field.kind.stretched:
        partners = [n for n in plain if field.goes_with(fields[n])]
        photos = [n for n in partners if not fields[n].is_map] or partners[:1]
        if photos and not any(same_aspect(size, sizes[n]) for n in photos):
            if not field.kind.stretched:
                raise _doubt_of_aspect(field, size, fields[photos[0]], sizes[photos[0]])
            size = sizes[photos[0]]
    return next((sizes[n] for n in plain if same_aspect(size, sizes[n])), size)


def _doubt_of_aspect(
    field: FieldPicture, size: Size, photo: FieldPicture, photo_size: Size
) -> Doubt:
    return MisfitDoubt(
        f"has the shape {list(size)}, and {printable(photo.column.name)!r} has {list(photo_size)}. With another aspect "
        "ratio, it is unclear which of their pixels belong together",
        field.kind.changed(stretched=True),
        "The option stretched says that both cover the same scene. If they do not, write array, which is never cut. "
        "If only this sample is odd, leave it out by where",
        field.column,
    )


def _largest_sides(picture: Size, size: Size) -> Size:
    """Return the sides of a picture's largest part that has the aspect of `size`."""
    height = min(picture[0], picture[1] * size[0] / size[1])
    width = min(picture[1], picture[0] * size[1] / size[0])
    return max(1, round(height)), max(1, round(width))


@functools.lru_cache(2**10)
def _centre(picture: Size, size: Size | None) -> Box:
    height, width = _largest_sides(picture, size) if size else picture
    return Box((picture[0] - height) // 2, (picture[1] - width) // 2, height, width)


def _carried_over(box: Box, frame: Size, picture: Size) -> Box:
    """Return the same part of a picture that is stored at another size."""
    if picture == frame:
        return box
    down, across = picture[0] / frame[0], picture[1] / frame[1]
    return Box(box.top * down, box.left * across, box.height * down, box.width * across)


def _random_sides(
    picture: Size,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    uniform: Callable[[], float],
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
