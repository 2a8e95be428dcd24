"""The kinds `mask` and `depth`: pictures whose stored numbers must arrive as they are."""

import functools
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from shardmix.catalog.images import comes_upright, open_image, orientation, without_metadata
from shardmix.errors import DataError
from shardmix.process import images
from shardmix.process.context import DecodeContext
from shardmix.process.geometry import Geometry, Picture
from shardmix.process.resampling import nearest
from shardmix.util.npy import is_npy

Values = NDArray[Any]

_STRETCHED = {"L;2": 85, "L;4": 17}  # Pillow spreads greys of few bits over 0 to 255
_JPEG2000_SIZES = b"\xff\x4f\xff\x51"  # starts the header that has the bits of each channel


def mask(data: bytes, context: DecodeContext) -> Picture:
    return _picture(data, context, _one_channel, lambda ids: ids.astype(np.int64))


def depth(data: bytes, context: DecodeContext) -> Picture:
    def in_float32(values: Values) -> Values:
        with np.errstate(over="ignore", invalid="ignore"):
            result = values.astype(np.float32)
            if values.dtype.kind == "f":
                changed = values.itemsize > 4 and (np.isinf(result) != np.isinf(values)).any()
            else:
                changed = values.itemsize > 2 and (result.astype(values.dtype) != values).any()
        if changed:
            context.warn("float32 cannot hold its values. For ids use the kind mask, and otherwise a function")
        return result

    return _picture(data, context, lambda values: values, in_float32)


def _picture(
    data: bytes, context: DecodeContext, check: Callable[[Values], Values], convert: Callable[[Values], Values]
) -> Picture:
    """`check` gets all stored values as [C, H, W], and `convert` only those that the geometry keeps."""

    def cut(read: Callable[[], Values], geometry: Geometry) -> Values:
        return convert(nearest(check(read()), geometry))

    if is_npy(data):
        array = _from_npy(data)
        return Picture(array.shape[1:], None, functools.partial(cut, lambda: array))
    image = images.opened(data, context)
    if problem := _altered_by_pillow(image, data):
        raise DataError(
            f"its values cannot be read exactly, as it is a {image.format} file {problem}. Save it as PNG or npy"
        )
    if getattr(image, "is_animated", False) and image.format != "MPO":
        context.warn("it has several pages or frames, and only the first is used. For all, use a function")
    cut_image = functools.partial(cut, lambda: _from_image(image, data))
    return Picture((image.height, image.width), orientation(image), cut_image, comes_upright=comes_upright(image))


def _from_npy(data: bytes) -> Values:
    array = np.load(io.BytesIO(data), allow_pickle=False)
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf":
        raise DataError(f"it is an array {list(array.shape)} of {array.dtype}, and not [H, W] or [H, W, C] of numbers")
    has_channels_first = array.ndim == 3 and len(array) <= 4 and array.shape[2] > 16  # no picture is so flat and deep
    return array if has_channels_first else _channels_first(array)


def _altered_by_pillow(image: Image.Image, data: bytes) -> str | None:
    """What it is about a file that Pillow would give other numbers for, with no way back."""
    bands = len(image.getbands())
    if image.format == "JPEG2000":
        bits = data[data.index(_JPEG2000_SIZES) + 42] + 1
        return None if bits == 8 or (bits, bands) == (16, 1) else f"with {bands} x {bits} bits"
    if image.format != "TIFF":
        return "with colours of 16 bits" if image.format != "PNG" and images.has_16_bit_colours(image) else None
    tags = getattr(image, "tag_v2", {})
    if tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) != bands:
        return "with extra bands"
    if (
        bands > 1
        and tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        and max(tags[TiffImagePlugin.BITSPERSAMPLE]) > 8
    ):
        return "with planes of 16 bits"
    if data.startswith(b"MM") and image.mode in ("I", "F") and tags.get(TiffImagePlugin.COMPRESSION, 1) != 1:
        return "that is compressed and big-endian"
    return None


def _channels_first(array: Values) -> Values:
    return array[None] if array.ndim == 2 else array.transpose(2, 0, 1)


def _from_image(image: Image.Image, data: bytes) -> Values:
    """The numbers in the file. Pillow means to show them, and so changes those of some formats."""
    if images.has_16_bit_colours(image):
        return _channels_first(_16_bit_colours(image, data))
    layout, highest = images.stored_layout(image), images.highest_value(image)
    tags = getattr(image, "tag_v2", {})
    signed, inverted = (
        tags.get(TiffImagePlugin.SAMPLEFORMAT) == (2,),
        tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0,
    )
    values = np.asarray(images.loaded(image, data))
    if image.mode == "1":
        values = values.view(np.uint8) != 0  # Pillow's true is the byte 255
    if inverted and image.mode in ("1", "L"):
        values = ~values
    if highest:
        values = np.rint(values * (highest / (65535 if image.mode == "I" else 255))).astype(np.uint16)
    elif layout[:3] in _STRETCHED:
        values = values // _STRETCHED[layout[:3]]
    elif image.format == "TIFF" and image.mode in ("L", "I"):
        values = values.view(f"{'i' if signed else 'u'}{values.itemsize}")
    return _channels_first(values)


def _16_bit_colours(image: Image.Image, data: bytes) -> Values:
    """Pillow keeps one byte of each value, and which one depends on the byte order that it is told. So ask twice."""
    layout = images.stored_layout(image)

    def read_as(other: str) -> Values:
        again: Any = open_image(without_metadata(data))
        again.tile = [
            tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:])) for tile in again.tile
        ]
        return np.asarray(again)

    if layout == "LA;16B":  # its four bytes pass as those of RGBA
        return read_as("RGBA").view(">u2")
    big_endian = layout.endswith("B") or (layout.endswith("N") and not np.little_endian)
    return read_as(layout).astype(np.uint16) << 8 | read_as(layout[:-1] + ("L" if big_endian else "B"))


def _one_channel(values: Values) -> Values:
    """The ids [H, W]. Tools also save them as grey in three channels, or with an opaque alpha channel."""
    if len(values) in (2, 4) and values.dtype.kind == "u" and (values[-1] == np.iinfo(values.dtype).max).all():
        values = values[:-1]
    if len(values) > 1 and (values[1:] != values[0]).any():
        raise DataError(
            f"it has {len(values)} channels that differ, and a mask has one id for each pixel. The kind depth keeps "
            "all channels, for a transform to turn into ids"
        )
    ids = values[0]
    if ids.dtype.kind == "f" or (ids.dtype.kind == "u" and ids.itemsize == 8):
        with np.errstate(invalid="ignore"):
            if (ids.astype(np.int64) != ids).any():
                raise DataError("it has values that are not whole numbers of 64 bits. Use the kind depth")
    return ids
