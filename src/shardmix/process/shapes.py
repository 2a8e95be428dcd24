"""Finds arrays that have a picture's shape but no kind. A geometry would leave them behind."""

import math
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image

from shardmix.config.decoding import Kind
from shardmix.mixture.inferred_kinds import Shape
from shardmix.plan.scales import Size
from shardmix.process.doubts import Doubt
from shardmix.process.geometry import same_aspect
from shardmix.process.kinds import ARRAY, ARRAYS, NESTED, extension_of
from shardmix.read.fields import Column

_SMALLEST_MAP = 8  # an array with a shorter side may be a camera's matrix, or some boxes
_SMALLEST_SQUARE_MAP = 64  # models of depth and masks give squares, whatever the photo's aspect
_WIDEST_PICTURE = (
    3.5  # long side over short. Embeddings of tokens and spectrograms are mostly wider
)
_NAME_OF_A_MAP = re.compile(
    r"(?i)(?<![a-z])(depth|disp|disparity|masks?|seg|flow|normals?)(_?map)?(\.np[yz])?$"
)
_MOST_LEVELS = 4  # of the mappings and lists around an array
PLAIN_TYPES = frozenset((str, bytes, int, float, bool, type(None)))


def shapes_in(value: Any, levels: int = _MOST_LEVELS) -> list[Shape]:
    """List the shapes of the arrays in a value that have two axes or more. Nested lists of numbers count too."""
    if type(value) in PLAIN_TYPES or not levels:
        return []
    if isinstance(value, dict):
        inner = [entry for entry in value.values() if type(entry) not in PLAIN_TYPES]
    elif isinstance(value, list | tuple):
        if shape := _shape_of_lists(value):
            return [shape] if len(shape) > 1 else []
        inner = list(value[:_SMALLEST_MAP])  # a long list holds things of one sort
    else:
        shape = (
            (value.height, value.width)
            if isinstance(value, Image.Image)
            else tuple(getattr(value, "shape", ()))
        )
        return [shape] if len(shape) > 1 else []
    return [shape for entry in inner for shape in shapes_in(entry, levels - 1)]


def _shape_of_lists(value: Sequence[Any]) -> Shape | None:
    """Return the shape of nested lists of numbers, unless their rows differ in length."""
    shape: list[int] = []
    level: Any = value
    while isinstance(level, list | tuple) and level:
        first = level[0]
        if type(first) is list and not all(
            type(row) is list and len(row) == len(first) for row in level
        ):
            return None
        shape.append(len(level))
        level = first
    return tuple(shape) if isinstance(level, int | float) else None


def _sides(shape: Shape, sizes: Sequence[Size]) -> Iterator[tuple[Size, Size]]:
    """Pair each two neighbouring axes with each size, and with that size turned."""
    for sides in pairwise(shape):
        for height, width in sizes:
            yield sides, (height, width)
            yield sides, (width, height)


def has_size_of(shape: Shape, sizes: Sequence[Size]) -> bool:
    return any(sides == size for sides, size in _sides(shape, sizes))


def has_shape_of(shape: Shape, sizes: Sequence[Size]) -> bool:
    """Tell whether an array lies like one of a sample's pictures, perhaps at another scale."""
    scaled = (
        min(sides) >= _SMALLEST_MAP and same_aspect(sides, size)
        for sides, size in _sides(shape, sizes)
    )
    return has_size_of(shape, sizes) or any(scaled)


def is_like_any(shape: Shape, others: Iterable[Shape]) -> bool:
    """Tell whether a shape is one of the others but for one axis, as with another number of boxes or tokens."""
    return any(
        len(shape) == len(other) and sum(map(operator.ne, shape, other)) <= 1 for other in others
    )


def may_be_stretched_map(column: Column, shape: Shape) -> bool:
    """Tell whether an array may cover a picture of another aspect: by its field's name, or as one large square."""
    sides = [side for side in shape if side != 1]
    is_large_square = len(sides) == 2 and sides[0] == sides[1] >= _SMALLEST_SQUARE_MAP
    return is_large_square or (_is_named_as_map(column) and _has_sides_of_a_picture(shape))


def _has_sides_of_a_picture(shape: Shape, widest: float = _WIDEST_PICTURE) -> bool:
    return any(
        min(sides) >= _SMALLEST_MAP and max(sides) <= widest * min(sides)
        for sides in pairwise(shape)
    )


def _is_named_as_map(column: Column) -> bool:
    return any(map(_NAME_OF_A_MAP.search, (column.name, column.field)))


def is_written_out(column: Column, value: Any) -> bool:
    """Tell whether a value's arrays are nested lists, as JSON and most columns have them."""
    extension = extension_of(column)
    return extension in NESTED or (
        column.of_row and extension not in ARRAYS and isinstance(value, list | dict)
    )


def may_be_lone_picture(column: Column, shape: Shape) -> bool:
    """Tell whether an array may be the picture of a sample that has no other. One in a JSON file is taken as none."""
    widest = math.inf if _is_named_as_map(column) else _WIDEST_PICTURE
    return extension_of(column) not in NESTED and _has_sides_of_a_picture(shape, widest)


def doubt_of_array(column: Column, kind: Kind, value: Any, shape: Shape, is_alone: bool) -> Doubt:
    """Return the refusal of a value that has an array of a picture's shape in it. `kind` is `auto` or a function."""
    reason = f"has an array {list(shape)} of a picture's shape, which no turn, crop, resize or flip would reach"
    reader = {"read": kind.function} if kind.function else {}
    untouched = ARRAY.changed(**reader)
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
    name = _likely_kind(column, value, shape)
    if (
        name == "depth" and is_alone and len(shape) == 2 and not _is_named_as_map(column)
    ):  # such as a spectrogram
        advice = "The kind array leaves it as it is. If it is a picture, write depth for array"
        return Doubt(reason, untouched, advice, column)
    if name:
        advice = (
            "The kinds rgb, mask, depth, flow and normals give it the sample's geometry. To leave it as it is, write "
            f"{untouched}"
        )
        return Doubt(reason, ARRAY.changed(name=name, **reader), advice, column)
    advice = (
        "To give it the sample's geometry, write {depth: {read: FUNCTION}} with a function that returns just that "
        "array. The kind array leaves it as it is, for a transform that goes by __crop__ and __flipped__"
    )
    return Doubt(reason, untouched, advice, column)


def _likely_kind(column: Column, value: Any, shape: Shape) -> str | None:
    """Guess the kind of a value, if it is one array that a kind can take."""
    try:
        values = np.asarray(value)
    except Exception:  # a function may return anything
        return None
    if values.dtype.kind not in "biuf" or values.shape[: len(shape)] != shape:
        return None
    channels = 1 if values.ndim == 2 else min(values.shape[-3], values.shape[-1])
    if values.dtype == np.uint8 and channels in (3, 4) and values.ndim <= 4:
        return "rgb" if values.ndim == 3 else "video"
    if values.ndim > 3:
        return None
    if values.dtype.kind == "f":
        has_normals = channels == 3 and "normal" in f"{column.name} {column.field}".lower()
        return "flow" if channels == 2 else "normals" if has_normals else "depth"
    return "mask" if channels == 1 and values.dtype != np.uint16 else "depth"
