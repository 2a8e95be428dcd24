"""The kinds `mask`, `depth`, `flow` and `normals`.

These are maps: their numbers describe a photo pixel by pixel. They are resized by nearest
neighbour, since blending two ids or two depths would make a value that is in neither.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shardmix.errors import DataError
from shardmix.process.ambiguity import FUNCTION_PLACEHOLDER, Ambiguity
from shardmix.process.context import DecodeContext
from shardmix.process.geometry.picture import Geometry, Picture, single_view
from shardmix.process.geometry.resampling import resample_nearest
from shardmix.process.media import image_files
from shardmix.process.media.arrays import ArrayWithUnknownAxes, is_image_file, open_array_as_picture
from shardmix.process.media.image_files import Values
from shardmix.util.images import comes_upright, orientation

_VECTOR_CHANNELS = {"flow": (2,), "normals": (3, 4)}  # a fourth channel is alpha


def open_map(source: Any, context: DecodeContext) -> Picture | ArrayWithUnknownAxes:
    """Open an image file or an array as the context's kind of map."""
    if not is_image_file(source):
        return open_array_as_picture(source, context, partial(_picture_of_array, context))
    image = image_files.open_losslessly(source, context)
    check_channels(image_files.count_channels(image), context)

    def decode_views(geometries: Sequence[Geometry]) -> list[Values]:
        values = image_files.stored_values(image, source)
        values = values[None] if values.ndim == 2 else values.transpose(2, 0, 1)
        return [_decode(values, context, geometry) for geometry in geometries]

    return Picture(
        size=(image.height, image.width),
        orientation=orientation(image),
        decode=single_view(decode_views),
        comes_upright=comes_upright(image),
        image_file=source,
        decode_views=decode_views,
    )


def _picture_of_array(context: DecodeContext, values: Values) -> Picture:
    check_channels(len(values), context)
    decode = partial(_decode, values, context)
    return Picture(values.shape[1:], orientation=None, decode=decode)


def check_channels(channels: int, context: DecodeContext) -> None:
    """Raise `Ambiguity` if a number of channels does not suit the kind."""
    kind = context.kind
    if kind.name == "depth" and context.may_flip:
        _refuse_possible_vectors(channels, context, "flip")
    allowed = _VECTOR_CHANNELS.get(kind.name)
    if allowed and channels not in allowed:
        raise Ambiguity(
            f"has {channels} channels, and the kind {kind.name} has {allowed[0]}",
            kind.changed(read=FUNCTION_PLACEHOLDER),
            "Name a function that makes the vectors of its bytes",
        )


def _refuse_possible_vectors(channels: int, context: DecodeContext, operation: str) -> None:
    """Raise `Ambiguity` if `depth` may really hold vectors, whose directions `operation` changes.

    By setting the option `axes`, the user says that it does not.
    """
    kind = context.kind
    if channels not in (2, 3) or kind.axes:
        return
    vector_kind = "flow" if channels == 2 else "normals"
    raise Ambiguity(
        f"has {channels} channels, which may be vectors that a {operation} has to change",
        kind.changed(name=vector_kind),
        f"If they are not {vector_kind}, write {kind.changed(axes='hwc')}, or chw for an array "
        "with its channels first. For a photo, write rgb",
    )


def _decode(stored: Values, context: DecodeContext, geometry: Geometry) -> Values:
    """Apply a geometry to the stored values [C, H, W], and convert them to their kind's type."""
    name = context.kind.name
    if name == "mask":
        return resample_nearest(_mask_ids(stored), geometry).astype(np.int64)
    if name == "flow":
        return _decode_flow(stored, geometry, context)
    if name == "normals":
        return _decode_normals(stored, geometry, context)
    if geometry.orientation != 1:
        _refuse_possible_vectors(len(stored), context, "turn by the photo's EXIF orientation")
    return _to_float32(resample_nearest(stored, geometry), context)


def _decode_flow(stored: Values, geometry: Geometry, context: DecodeContext) -> Values:
    """Return optical flow. It is measured in pixels, so it is scaled along with the picture."""
    vectors = _to_float32(resample_nearest(stored, geometry), context)
    vectors = geometry.reorient_vectors(vectors)
    height, width = geometry.size
    vectors[0] *= width / geometry.box.width
    vectors[1] *= height / geometry.box.height
    return vectors


def _decode_normals(stored: Values, geometry: Geometry, context: DecodeContext) -> Values:
    """Return surface normals. Unsigned integers, as in image files, are mapped to -1 to 1."""
    if len(stored) == 4 and not _last_channel_is_opaque_alpha(stored):
        raise DataError(
            "it has a fourth channel, which normals would lose. "
            "Drop it by {normals: {read: FUNCTION}}"
        )
    vectors = _to_float32(resample_nearest(stored[:3], geometry), context)
    if stored.dtype.kind == "u":
        vectors = vectors * np.float32(2 / np.iinfo(stored.dtype).max) - 1
    return geometry.reorient_vectors(vectors)


def _to_float32(values: Values, context: DecodeContext) -> Values:
    """Return a copy as float32. Floats may be rounded but not overflow. Integers must be exact."""
    is_float = values.dtype.kind == "f"
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(np.float32)
        if is_float:
            is_lossy = values.itemsize > 4 and (np.isinf(result) != np.isinf(values)).any()
        else:
            is_lossy = values.itemsize > 2 and (result.astype(values.dtype) != values).any()
    if is_lossy:
        with_reader = "{" + context.kind.name + ": {read: FUNCTION}}"
        raise Ambiguity(
            "has values that float32 cannot hold",
            context.kind.changed(name="array" if is_float else "mask"),
            f"The kind mask keeps ids of 64 bits. To scale them, write {with_reader}",
        )
    return result


def _last_channel_is_opaque_alpha(values: Values) -> bool:
    return values.dtype.kind == "u" and bool((values[-1] == np.iinfo(values.dtype).max).all())


def _mask_ids(values: Values) -> Values:
    """Return the ids [H, W] in stored values [C, H, W].

    Some tools save a mask as three equal channels, or add an opaque alpha channel.
    """
    if len(values) in (2, 4) and _last_channel_is_opaque_alpha(values):
        values = values[:-1]
    channels = len(values)
    if channels == 0 or (channels > 1 and (values[1:] != values[0]).any()):
        raise DataError(
            f"it has {channels} channels that differ, and a mask has one id for each pixel. "
            "The kind depth keeps all channels, for a transform to turn into ids"
        )
    ids = values[0]
    is_uint64 = ids.dtype.kind == "u" and ids.itemsize == 8
    if is_uint64 or ids.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            fits_int64 = (ids.astype(np.int64) == ids).all()
        if not fits_int64:
            raise DataError(
                "it has values that are not whole numbers of 64 bits. Use the kind depth"
            )
    return ids
