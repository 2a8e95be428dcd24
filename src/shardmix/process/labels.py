"""The kinds `mask`, `depth`, `flow` and `normals`: maps, whose numbers are taken from the nearest pixel."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from shardmix.errors import DataError
from shardmix.process import arrays, image_files
from shardmix.process.arrays import WaitingArray
from shardmix.process.context import DecodeContext
from shardmix.process.doubts import Doubt
from shardmix.process.geometry import Geometry, Picture
from shardmix.process.image_files import Values
from shardmix.process.resampling import nearest
from shardmix.util.images import comes_upright, orientation


def map_of(source: Any, context: DecodeContext) -> Picture | WaitingArray:
    """Open an image file or an array as one of the four kinds."""

    def of_array(values: Values) -> Picture:
        _check_channels(len(values), context)
        return Picture(values.shape[1:], None, functools.partial(_cut, lambda: values, context))

    if not arrays.is_image_file(source):
        return arrays.picture_of(source, context, of_array)
    image = image_files.opened(source, context)
    image_files.refuse_inexact(image, source)
    arrays.refuse_more_frames(image, source, context)
    _check_channels(image_files.count_channels(image), context)

    def read() -> Values:
        values = image_files.stored_values(image, source)
        return values[None] if values.ndim == 2 else values.transpose(2, 0, 1)

    cut = functools.partial(_cut, read, context)
    return Picture(
        (image.height, image.width), orientation(image), cut, comes_upright(image), source
    )


def _check_channels(channels: int, context: DecodeContext) -> None:
    kind = context.kind
    if kind.name == "depth" and context.flips:
        _refuse_possible_vectors(channels, context, "flip")
    if (kind.name == "flow" and channels != 2) or (
        kind.name == "normals" and channels not in (3, 4)
    ):
        raise Doubt(
            f"has {channels} channels, and the kind {kind.name} has {2 if kind.name == 'flow' else 3}",
            kind.changed(read='"module:function"'),
            "Name a function that makes the vectors of its bytes",
        )


def _refuse_possible_vectors(channels: int, context: DecodeContext, change: str) -> None:
    kind = context.kind
    if channels not in (2, 3) or kind.axes:
        return
    vectors = "flow" if channels == 2 else "normals"
    raise Doubt(
        f"has {channels} channels, which may be vectors that a {change} has to change",
        kind.changed(name=vectors),
        f"If they are no {vectors}, write {kind.changed(axes='hwc')}, or chw for an array with its channels first. "
        "For a photo, write rgb",
    )


def _cut(read: Callable[[], Values], context: DecodeContext, geometry: Geometry) -> Values:
    """Bring the stored values [C, H, W] into a geometry, and into the type of their kind."""
    stored, name = read(), context.kind.name
    if name == "mask":
        return nearest(_one_channel(stored), geometry).astype(np.int64)
    if name == "flow":
        return _flow(stored, geometry, context)
    if name == "normals":
        return _normals(stored, geometry, context)
    if geometry.turn != 1:
        _refuse_possible_vectors(len(stored), context, "turn by the photo's EXIF orientation")
    return _in_float32(nearest(stored, geometry), context)


def _flow(stored: Values, geometry: Geometry, context: DecodeContext) -> Values:
    """Flow counts pixels, so it grows with the picture."""
    vectors = geometry.redirected(_in_float32(nearest(stored, geometry), context))
    vectors[0] *= geometry.size[1] / geometry.box.width
    vectors[1] *= geometry.size[0] / geometry.box.height
    return vectors


def _normals(stored: Values, geometry: Geometry, context: DecodeContext) -> Values:
    """Unsigned numbers, as image files have them, stand for -1 to 1. A fourth channel must be opaque alpha."""
    if len(stored) == 4 and not _ends_in_opaque_alpha(stored):
        raise DataError(
            "it has a fourth channel, which normals would lose. Drop it by {normals: {read: FUNCTION}}"
        )
    vectors = _in_float32(nearest(stored[:3], geometry), context)
    if stored.dtype.kind == "u":
        vectors = vectors * np.float32(2 / np.iinfo(stored.dtype).max) - 1
    return geometry.redirected(vectors)


def _in_float32(values: Values, context: DecodeContext) -> Values:
    """Return a copy as float32. Wider floats are rounded, but no whole number may change and none may overflow."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(np.float32)
        if values.dtype.kind == "f":
            changed = values.itemsize > 4 and (np.isinf(result) != np.isinf(values)).any()
        else:
            changed = values.itemsize > 2 and (result.astype(values.dtype) != values).any()
    if changed:
        raise Doubt(
            "has values that float32 cannot hold",
            context.kind.changed(name="array" if values.dtype.kind == "f" else "mask"),
            f"The kind mask keeps ids of 64 bits. To scale them, write {{{context.kind.name}: {{read: FUNCTION}}}}",
        )
    return result


def _ends_in_opaque_alpha(values: Values) -> bool:
    return values.dtype.kind == "u" and bool((values[-1] == np.iinfo(values.dtype).max).all())


def _one_channel(values: Values) -> Values:
    """Return the ids [H, W]. Tools also save them as grey in three channels, or with an opaque alpha channel."""
    if len(values) in (2, 4) and _ends_in_opaque_alpha(values):
        values = values[:-1]
    if len(values) != 1 and (not len(values) or (values[1:] != values[0]).any()):
        raise DataError(
            f"it has {len(values)} channels that differ, and a mask has one id for each pixel. The kind depth keeps "
            "all channels, for a transform to turn into ids"
        )
    ids = values[0]
    if ids.dtype.kind == "f" or (ids.dtype.kind == "u" and ids.itemsize == 8):
        with np.errstate(invalid="ignore"):
            if (ids.astype(np.int64) != ids).any():
                raise DataError(
                    "it has values that are not whole numbers of 64 bits. Use the kind depth"
                )
    return ids
