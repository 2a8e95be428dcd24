"""Tells plain arrays, such as embeddings and boxes, from arrays that are really pictures.

No geometry is applied to an array without a kind. If it is a photo's depth map, the two no longer
line up once the photo is cropped or flipped. So an array that looks like a picture is refused
until the user gives it a kind.
"""

import math
import operator
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shardmix.config.decoding import Kind
from shardmix.mixture.inferred_kinds import InferredKind, Shape
from shardmix.plan.scales import Size
from shardmix.process.ambiguity import Ambiguity
from shardmix.process.geometry.picture import same_aspect
from shardmix.process.inference.voting import is_majority
from shardmix.process.kinds import ARRAY, ARRAY_EXTENSIONS, NESTED_EXTENSIONS, extension_of
from shardmix.read.fields import Column

SCALAR_TYPES = frozenset((str, bytes, int, float, bool, type(None)))

_MIN_MAP_SIDE = 8  # an array with a shorter side may be a camera matrix, or a few boxes
_MIN_SQUARE_MAP_SIDE = 64  # depth and mask models output squares, whatever the photo's shape
_MAX_PICTURE_ASPECT = 3.5  # long side over short. Most token embeddings and spectrograms exceed it
_MAP_NAME = re.compile(
    r"(?i)(?<![a-z])(depth|disp|disparity|masks?|seg|flow|normals?)(_?map)?(\.np[yz])?$"
)
_MAX_NESTING = 4  # of the dicts and lists that are searched for arrays
_MAX_LIST_ENTRIES = 8  # that are searched, since a long list holds things of one sort


class ArrayObservation(NamedTuple):
    """One value with arrays in it, from a subset's first samples."""

    value: Any
    shapes: list[Shape]  # of its arrays
    picture_sizes: list[Size]  # of the pictures in its sample


def infer_array_kind(
    column: Column, configured: Kind, observations: Sequence[ArrayObservation], has_geometry: bool
) -> InferredKind | None:
    """Return the kind `array` for a field whose first values do not look like pictures.

    If they do, raise `Ambiguity` for a subset that has a geometry. Without one, return None: only
    an EXIF orientation can then misalign the array, and `check_later_arrays` notices that.
    """
    beside_pictures = [observation for observation in observations if observation.picture_sizes]
    observations = beside_pictures or observations
    shapes_vary = len({frozenset(observation.shapes) for observation in observations}) > 1

    suspects = [each for each in observations if _picture_like_shape(column, each)]
    if not is_majority(len(suspects), len(observations)):
        # If all arrays have one shape, it may be a picture's exact size by chance. Otherwise, one
        # such match is evidence enough.
        suspects = [each for each in suspects if shapes_vary and _has_size_of_its_picture(each)]
    if not suspects:
        shapes = frozenset(shape for observation in observations for shape in observation.shapes)
        return InferredKind(ARRAY, shapes=shapes, shapes_vary=shapes_vary)
    if not has_geometry:
        return None
    suspect = suspects[0]
    shape = _picture_like_shape(column, suspect) or ()
    raise _array_ambiguity(column, configured, suspect.value, shape, suspect.picture_sizes)


def check_later_arrays(
    column: Column,
    value: Any,
    configured: Kind,
    inferred: InferredKind | None,
    picture_sizes: Sequence[Size],
) -> None:
    """Raise `Ambiguity` if a value after the first samples has an array that looks like a picture.

    Args:
        column: The field.
        value: Its decoded value.
        configured: Its kind in `decode`, which is `auto` or a function.
        inferred: What the first samples have shown about the field, if anything.
        picture_sizes: The sizes of the pictures in its sample.
    """
    known = inferred if inferred and inferred.kind.name == "array" else None
    for shape in array_shapes_in(value):
        if known and _resembles_any(shape, known.shapes):
            continue
        # Among shapes that vary, as those of polygons do, some have a photo's aspect by chance.
        is_nested_lists = configured.name == "auto" and _holds_nested_lists(column, value)
        if is_nested_lists or (known and known.shapes_vary):
            is_picture = _matches_size(shape, picture_sizes)
        elif picture_sizes:
            is_picture = _matches_aspect(shape, picture_sizes)
        else:
            is_picture = not known and _may_be_only_picture(column, shape)
        if is_picture:
            raise _array_ambiguity(column, configured, value, shape, picture_sizes)


# Finding the arrays in a value.


def array_shapes_in(value: Any, levels: int = _MAX_NESTING) -> list[Shape]:
    """Return the shape of each array with two or more axes in a value, to a depth of `levels`.

    Tensors, Pillow's images and nested lists of numbers count as arrays.
    """
    if type(value) in SCALAR_TYPES or not levels:
        return []
    if isinstance(value, dict):
        entries = [entry for entry in value.values() if type(entry) not in SCALAR_TYPES]
    elif isinstance(value, list | tuple):
        if shape := _shape_of_nested_lists(value):
            return [shape] if len(shape) > 1 else []
        entries = list(value[:_MAX_LIST_ENTRIES])
    elif isinstance(value, Image.Image):
        return [(value.height, value.width)]
    else:
        shape = tuple(getattr(value, "shape", ()))
        return [shape] if len(shape) > 1 else []
    return [shape for entry in entries for shape in array_shapes_in(entry, levels - 1)]


def _shape_of_nested_lists(value: Sequence[Any]) -> Shape | None:
    """Return the shape of nested lists of numbers. None if they are ragged or hold other things."""
    shape: list[int] = []
    level: Any = value
    while isinstance(level, list | tuple) and level:
        first = level[0]
        if type(first) is list:
            is_ragged = any(type(row) is not list or len(row) != len(first) for row in level)
            if is_ragged:
                return None
        shape.append(len(level))
        level = first
    return tuple(shape) if isinstance(level, int | float) else None


def _holds_nested_lists(column: Column, value: Any) -> bool:
    """Tell whether a value's arrays are nested lists, as in JSON and in most columns of tables."""
    extension = extension_of(column)
    if extension in NESTED_EXTENSIONS:
        return True
    return column.of_row and extension not in ARRAY_EXTENSIONS and isinstance(value, list | dict)


# Whether a shape looks like a picture's.


def _picture_like_shape(column: Column, observation: ArrayObservation) -> Shape | None:
    """Return the first shape in a value that may be a picture's, or None."""
    sizes = observation.picture_sizes
    for shape in observation.shapes:
        if sizes:
            is_picture = _matches_aspect(shape, sizes) or _may_be_stretched_map(column, shape)
        else:
            is_picture = _may_be_only_picture(column, shape)
        if is_picture:
            return shape
    return None


def _has_size_of_its_picture(observation: ArrayObservation) -> bool:
    return any(_matches_size(shape, observation.picture_sizes) for shape in observation.shapes)


def _sides_with_sizes(shape: Shape, sizes: Sequence[Size]) -> Iterator[tuple[Size, Size]]:
    """Pair each two neighbouring axes with each size, both as it is and turned by a quarter."""
    for sides in pairwise(shape):
        for height, width in sizes:
            yield sides, (height, width)
            yield sides, (width, height)


def _matches_size(shape: Shape, sizes: Sequence[Size]) -> bool:
    """Tell whether two neighbouring axes are exactly one of the sizes."""
    return any(sides == size for sides, size in _sides_with_sizes(shape, sizes))


def _matches_aspect(shape: Shape, sizes: Sequence[Size]) -> bool:
    """Tell whether two neighbouring axes are one of the sizes, perhaps at another scale."""
    return any(
        sides == size or (min(sides) >= _MIN_MAP_SIDE and same_aspect(sides, size))
        for sides, size in _sides_with_sizes(shape, sizes)
    )


def _resembles_any(shape: Shape, known: frozenset[Shape]) -> bool:
    """Tell whether a shape differs from a known one in at most one axis, as with more boxes."""
    if shape in known:
        return True
    same_rank = (other for other in known if len(other) == len(shape))
    return any(sum(map(operator.ne, shape, other)) <= 1 for other in same_rank)


def _may_be_stretched_map(column: Column, shape: Shape) -> bool:
    """Tell whether an array may cover a photo although it has another aspect ratio.

    It may if it is one large square, or if its field is named like a map.
    """
    sides = [side for side in shape if side != 1]
    is_large_square = len(sides) == 2 and sides[0] == sides[1] >= _MIN_SQUARE_MAP_SIDE
    return is_large_square or (_is_named_like_a_map(column) and _has_picture_sides(shape))


def _may_be_only_picture(column: Column, shape: Shape) -> bool:
    """Tell whether an array may be the picture of a sample that has no other. JSON never is."""
    if extension_of(column) in NESTED_EXTENSIONS:
        return False
    max_aspect = math.inf if _is_named_like_a_map(column) else _MAX_PICTURE_ASPECT
    return _has_picture_sides(shape, max_aspect)


def _has_picture_sides(shape: Shape, max_aspect: float = _MAX_PICTURE_ASPECT) -> bool:
    return any(
        min(sides) >= _MIN_MAP_SIDE and max(sides) <= max_aspect * min(sides)
        for sides in pairwise(shape)
    )


def _is_named_like_a_map(column: Column) -> bool:
    return any(map(_MAP_NAME.search, (column.name, column.field)))


# What to tell the user.


def _array_ambiguity(
    column: Column, configured: Kind, value: Any, shape: Shape, picture_sizes: Sequence[Size]
) -> Ambiguity:
    """Describe a value that has an array of a picture's `shape`, and suggest its kind."""
    reason = (
        f"has an array {list(shape)} of a picture's shape, which no turn, crop, resize or flip "
        "would reach"
    )
    options = {"read": configured.function} if configured.function else {}
    plain_array = ARRAY.changed(**options)
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
    guess = _guess_kind_name(column, value, shape)

    if guess is None:
        advice = (
            "To give it the sample's geometry, write {depth: {read: FUNCTION}} with a function "
            "that returns just that array. The kind array leaves it as it is, for a transform "
            "that goes by __crop__ and __flipped__"
        )
        return Ambiguity(reason, plain_array, advice, column)
    is_lone_matrix = not picture_sizes and len(shape) == 2  # such as a spectrogram
    if guess == "depth" and is_lone_matrix and not _is_named_like_a_map(column):
        advice = "The kind array leaves it as it is. If it is a picture, write depth for array"
        return Ambiguity(reason, plain_array, advice, column)
    advice = (
        "The kinds rgb, mask, depth, flow and normals give it the sample's geometry. "
        f"To leave it as it is, write {plain_array}"
    )
    return Ambiguity(reason, ARRAY.changed(name=guess, **options), advice, column)


def _guess_kind_name(column: Column, value: Any, shape: Shape) -> str | None:
    """Guess a value's kind from its dtype and channels. None if no kind can take it as it is."""
    try:
        array = np.asarray(value)
    except Exception:  # a user's function may return anything
        return None
    if array.dtype.kind not in "biuf" or array.shape[: len(shape)] != shape:
        return None
    channels = 1 if array.ndim == 2 else min(array.shape[-3], array.shape[-1])
    if array.dtype == np.uint8 and channels in (3, 4) and array.ndim <= 4:
        return "rgb" if array.ndim == 3 else "video"
    if array.ndim > 3:
        return None
    if array.dtype.kind != "f":
        return "mask" if channels == 1 and array.dtype != np.uint16 else "depth"
    if channels == 2:
        return "flow"
    if channels == 3 and "normal" in f"{column.name} {column.field}".lower():
        return "normals"
    return "depth"
