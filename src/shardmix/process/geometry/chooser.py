"""Chooses the geometry of each picture of a sample from the headers, before any pixel is decoded.

The crop is chosen once, in fractions of width and height. A 640x480 photo and its 320x240 depth
map are cut to the same region. A photo with another aspect ratio shows something else, and gets a
separate crop.
"""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from shardmix.config.decoding import MAP_KINDS, Crop, Kind, Resize, ShortSide
from shardmix.plan.scales import Size
from shardmix.process.ambiguity import Ambiguity, AspectMismatch
from shardmix.process.geometry.picture import (
    Box,
    Geometry,
    Picture,
    downscale_factor,
    oriented_size,
    same_aspect,
)
from shardmix.read.fields import Column
from shardmix.util.text import printable

# Where a file is in a field that holds nested lists of files. Empty if the field is one file.
ListIndex: TypeAlias = tuple[int, ...]

# These two are as in torchvision's RandomResizedCrop.
_DEFAULT_RATIO = (3 / 4, 4 / 3)
_CROP_ATTEMPTS = 10
# A crop with a `fraction` serves to reproduce published scores. A JPEG that is shrunk all the way
# during decoding can be as far as 31 dB from Pillow's result, where it has fine detail.
_EVALUATION_OVERSAMPLING = 2


class FieldPicture(NamedTuple):
    """A picture, with the field that it belongs to."""

    column: Column
    list_index: ListIndex
    kind: Kind
    picture: Picture

    @property
    def is_map(self) -> bool:
        return self.kind.name in MAP_KINDS

    def may_show_same_scene(self, other: "FieldPicture") -> bool:
        """Tell whether two pictures are in different fields and, in two lists, at one index."""
        if self.column == other.column:
            return False
        return self.list_index == other.list_index or not self.list_index or not other.list_index


class GeometryChooser(NamedTuple):
    """Chooses how the pictures of a subset are oriented, cropped and flipped."""

    crop: Crop | None
    flip: float | None  # the chance of a horizontal flip
    evaluation: bool  # then a random crop is at the centre, and nothing is flipped
    has_aspect_buckets: bool  # then the size that pictures are resized to is that of a bucket

    def choose(
        self, fields: Sequence[FieldPicture], size: Resize | None, seed: int
    ) -> list[Geometry]:
        """Return the geometry of each of a sample's pictures.

        Args:
            fields: The pictures. There is at least one.
            size: What to resize them to. With None they are not cropped either.
            seed: Seeds the sample's random crop and flip.
        """
        bilinear = self.crop is not None and self.crop.name == "random_resized"
        oversampling = _EVALUATION_OVERSAMPLING if self.crop and self.crop.fraction else 1
        quality = bilinear, oversampling
        first = fields[0].picture
        if len(fields) == 1 and first.pixel_aspect == 1:  # a short cut for most data
            orientation = first.pending_orientation
            upright_size = oriented_size(first.size, orientation)
            box, flipped = self._draw_crop_and_flip(upright_size, size, seed)
            result_size = _result_size(size, box)
            return [Geometry(orientation, upright_size, box, result_size, flipped, *quality)]

        stored_sizes = _sizes_in_square_pixels(fields)
        orientations = [_orientation_of(i, fields, stored_sizes) for i in range(len(fields))]
        display_sizes = list(map(oriented_size, stored_sizes, orientations))
        draws: dict[Size, tuple[Box, bool]] = {}  # by the size that they were drawn on
        geometries = []
        for i, (field, orientation) in enumerate(zip(fields, orientations)):
            reference = _reference_size(i, fields, display_sizes) if size else display_sizes[i]
            if reference not in draws:
                draws[reference] = self._draw_crop_and_flip(reference, size, seed)
            box, flipped = draws[reference]
            upright_size = oriented_size(field.picture.size, orientation)
            result_size = _result_size(size, box)
            box = _scale_box(box, reference, upright_size) if size else Box(0, 0, *upright_size)
            geometry = Geometry(orientation, upright_size, box, result_size, flipped, *quality)
            geometries.append(geometry)
        return geometries

    def _draw_crop_and_flip(self, source: Size, size: Resize | None, seed: int) -> tuple[Box, bool]:
        """Return a crop of a picture that has the size `source`, and whether to flip it.

        Unless it has a `fraction`, the crop is in whole pixels, so the batch reports it exactly.
        """
        random_crop = self.crop if self.crop and self.crop.is_random else None
        if self.evaluation or not (random_crop or self.flip):
            return self._fixed_crop(source, size), False
        # `random` is the only method whose results Python keeps the same across its versions.
        uniform = random.Random(seed).random
        flipped = uniform() < (self.flip or 0)
        if random_crop is None or size is None:
            return self._fixed_crop(source, size), flipped
        shape = size if isinstance(size, tuple) else source
        if random_crop.name == "random_resized":
            aspect = shape[1] / shape[0] if self.has_aspect_buckets else 1
            ratio = random_crop.ratio or (_DEFAULT_RATIO[0] * aspect, _DEFAULT_RATIO[1] * aspect)
            height, width = _random_resized_crop_size(source, random_crop.scale, ratio, uniform)
        else:
            height, width = _largest_crop_size(source, shape)
        top = int(uniform() * (source[0] - height + 1))
        left = int(uniform() * (source[1] - width + 1))
        # Put the corner on a whole pixel of a JPEG that is downscaled during decoding too.
        box = Box(top, left, height, width)
        grid = downscale_factor(box, _result_size(size, box))
        return Box(top - top % grid, left - left % grid, height, width), flipped

    def _fixed_crop(self, source: Size, size: Resize | None) -> Box:
        """Return the crop for which nothing is drawn: the whole picture, or its centre."""
        if not isinstance(size, tuple) or (self.crop and self.crop.name == "none"):
            return Box(0, 0, *source)
        if self.crop and self.crop.fraction:
            return _centre_fraction(source, size, self.crop.fraction)
        return _centre_crop(source, size)


def _result_size(size: Resize | None, crop: Box) -> Size:
    """Return the height and width that a crop is scaled to."""
    if isinstance(size, tuple):
        return size
    if isinstance(size, ShortSide):
        return size.size_for(crop.height, crop.width)
    return int(crop.height), int(crop.width)


def _sizes_in_square_pixels(fields: Sequence[FieldPicture]) -> list[Size]:
    """Return each picture's stored size, with the width stretched if its pixels are not square.

    Only videos declare such pixels. Another picture of the same stored size is taken to have them.
    """
    pictures = [field.picture for field in fields]
    pixel_aspects = {each.size: each.pixel_aspect for each in pictures if each.pixel_aspect != 1}
    sizes = []
    for picture in pictures:
        height, width = picture.size
        sizes.append((height, max(1, round(width * pixel_aspects.get(picture.size, 1)))))
    return sizes


def _orientation_of(index: int, fields: Sequence[FieldPicture], sizes: Sequence[Size]) -> int:
    """Return the orientation that makes the picture ``fields[index]`` upright.

    The hard case is a picture with no EXIF orientation beside one that is turned. It may lie as
    the other is stored, or it may have been saved upright. Only its shape can show which, and only
    if the turn is a quarter turn.
    """
    field = fields[index]
    if field.picture.orientation is not None or field.kind.upright:
        return field.picture.pending_orientation
    for other, other_size in zip(fields, sizes):
        if other.picture.orientation not in (None, 1) and field.may_show_same_scene(other):
            return _orientation_beside(field, sizes[index], other, other_size)
    return 1


def _orientation_beside(
    field: FieldPicture, size: Size, turned: FieldPicture, turned_size: Size
) -> int:
    """Return the orientation of the picture `turned` if `field` needs it too, and otherwise 1."""
    orientation = turned.picture.orientation or 1
    if field.kind.upright is False:
        return orientation
    size_if_upright = oriented_size(turned_size, turned.picture.pending_orientation)
    size_if_stored = oriented_size(size_if_upright, orientation)
    both_are_photos = not field.is_map and not turned.is_map
    if both_are_photos and not same_aspect(size, size_if_stored):
        return 1
    # This is positive if both are portrait or both are landscape, and zero if one is square.
    agreement = (size[0] - size[1]) * (size_if_stored[0] - size_if_stored[1])
    shape_decides = size_if_stored != size_if_upright and agreement != 0
    if shape_decides and (size == size_if_stored or not both_are_photos):
        return orientation if agreement > 0 else 1
    raise Ambiguity(
        f"has no EXIF orientation, while {printable(turned.column.name)!r} has the orientation "
        f"{orientation}, and its shape does not show whether it was saved upright",
        field.kind.changed(upright=True),
        "If it lies as the other's pixels are stored, and so needs the same turn, "
        "write false for true",
        field.column,
    )


def _reference_size(index: int, fields: Sequence[FieldPicture], sizes: Sequence[Size]) -> Size:
    """Return the size on which the crop of ``fields[index]`` is drawn.

    That is the size of the sample's first picture with the same aspect ratio. A map must have the
    aspect ratio of a photo that it belongs to. With the option `stretched`, it takes the photo's.
    """
    field = fields[index]
    size = sizes[index]
    unstretched = [i for i, other in enumerate(fields) if not other.kind.stretched] or [0]
    if field.is_map or field.kind.stretched:
        same_scene = [i for i in unstretched if field.may_show_same_scene(fields[i])]
        # Where there is no photo, the first other map takes its role.
        photos = [i for i in same_scene if not fields[i].is_map] or same_scene[:1]
        if photos and not any(same_aspect(size, sizes[i]) for i in photos):
            if not field.kind.stretched:
                raise _aspect_mismatch(field, size, fields[photos[0]], sizes[photos[0]])
            size = sizes[photos[0]]
    return next((sizes[i] for i in unstretched if same_aspect(size, sizes[i])), size)


def _aspect_mismatch(
    field: FieldPicture, size: Size, photo: FieldPicture, photo_size: Size
) -> AspectMismatch:
    return AspectMismatch(
        f"has the shape {list(size)}, and {printable(photo.column.name)!r} has {list(photo_size)}. "
        "With another aspect ratio, it is unclear which of their pixels belong together",
        field.kind.changed(stretched=True),
        "The option stretched says that both cover the same scene. If they do not, write array, "
        "which is never cut. If only this sample is odd, leave it out by where",
        field.column,
    )


def _scale_box(box: Box, old_size: Size, new_size: Size) -> Box:
    """Return the same region in a picture of another size."""
    if new_size == old_size:
        return box
    y_scale = new_size[0] / old_size[0]
    x_scale = new_size[1] / old_size[1]
    return Box(box.top * y_scale, box.left * x_scale, box.height * y_scale, box.width * x_scale)


@functools.lru_cache(2**10)
def _centre_crop(source: Size, size: Size) -> Box:
    height, width = _largest_crop_size(source, size)
    return Box((source[0] - height) // 2, (source[1] - width) // 2, height, width)


@functools.lru_cache(2**10)
def _centre_fraction(source: Size, size: Size, fraction: float) -> Box:
    """Return the region that is left after scaling to `size` / `fraction`, and cropping to `size`.

    The roundings are those of torchvision's Resize and CenterCrop. They crop at whole pixels of
    the scaled picture, so the region may start between two pixels of the source.
    """
    least_height, least_width = (int(side / fraction + 1e-9) for side in size)
    scaled_height = max(least_height, least_width * source[0] // source[1])
    scaled_width = max(least_width, least_height * source[1] // source[0])
    top = round((scaled_height - size[0]) / 2)
    left = round((scaled_width - size[1]) / 2)
    return _scale_box(Box(top, left, *size), (scaled_height, scaled_width), source)


def _largest_crop_size(source: Size, size: Size) -> Size:
    """Return the largest size that fits into `source` and has the aspect ratio of `size`."""
    height = min(source[0], source[1] * size[0] / size[1])
    width = min(source[1], source[0] * size[1] / size[0])
    return max(1, round(height)), max(1, round(width))


def _random_resized_crop_size(
    source: Size,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    uniform: Callable[[], float],
) -> Size:
    """Draw the size of a crop by rejection sampling, as torchvision's RandomResizedCrop does.

    Args:
        source: The size of the picture.
        scale: Bounds on the crop's fraction of the picture's area, which is drawn uniformly.
        ratio: Bounds on the crop's width over height, which is drawn log-uniformly.
        uniform: Returns a random number from 0 to 1.
    """
    source_height, source_width = source
    for _ in range(_CROP_ATTEMPTS):
        area = source_height * source_width * (scale[0] + uniform() * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** uniform()
        height = round(math.sqrt(area / aspect))
        width = round(math.sqrt(area * aspect))
        if 0 < height <= source_height and 0 < width <= source_width:
            return height, width
    # The picture's aspect ratio is far outside the bounds, so take the largest crop within them.
    height = round(min(source_height, source_width / ratio[0]))
    width = round(min(source_width, source_height * ratio[1]))
    return max(1, height), max(1, width)
