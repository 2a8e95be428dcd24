"""Reads the numbers that an image file stores. Pillow means to show them, and so changes those of some formats."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from shardmix.errors import DataError
from shardmix.process.context import DecodeContext
from shardmix.util.images import open_image, without_metadata

Values: TypeAlias = NDArray[Any]

PHOTOGRAPHS = ("JPEG", "MPO")
_STRETCHED = {"L;2": 85, "L;4": 17}  # Pillow spreads greys of few bits over 0 to 255
_JPEG2000_SIZES = b"\xff\x4f\xff\x51"  # starts the header that has the bits of each channel


def opened(data: bytes, context: DecodeContext) -> Image.Image:
    image = open_image(data)
    context.check_pixels(image.height, image.width)
    return image


def loaded(image: Image.Image, data: bytes) -> Image.Image:
    """Return the image with its pixels. A PNG may have damaged metadata behind them."""
    try:
        image.load()
    except Exception:
        if image.format != "PNG":
            raise
        image = open_image(without_metadata(data))
        image.load()
    return image


def has_16_bit_colours(image: Image.Image) -> bool:
    """Tell whether an image that is not yet loaded has more bits than Pillow keeps of colours."""
    deep = (
        _stored_layout(image).endswith((";16B", ";16L", ";16N"))
        or (_highest_value(image) or 0) > 255
    )
    return deep and image.mode in ("RGB", "RGBA")


def has_more_frames(image: Image.Image, data: bytes) -> bool:
    """Tell whether an image has frames or pages after the first. Previews, which have another size, do not count."""
    if image.format in PHOTOGRAPHS:
        return False
    try:
        if not getattr(image, "is_animated", False):
            return False
        second = open_image(data)
        second.seek(1)
    except Exception:  # damage behind the first frame must not cost the picture
        return False
    return second.size == image.size


def count_channels(image: Image.Image) -> int:
    """Count the stored channels of an image that is not yet loaded."""
    return 2 if _stored_layout(image) == "LA;16B" else len(image.getbands())


def refuse_inexact(image: Image.Image, data: bytes) -> None:
    """Refuse a file that Pillow would give other numbers for, with no way back."""
    if problem := _altered_by_pillow(image, data):
        raise DataError(
            f"its values cannot be read exactly, as it is a {image.format} file {problem}. Save it as PNG or npy, or "
            "give its kind a function, as in {depth: {read: module:function}}"
        )


def stored_values(image: Image.Image, data: bytes) -> Values:
    """Return the numbers of an image that is not yet loaded, as [H, W] or [H, W, C]."""
    if has_16_bit_colours(image):
        return _16_bit_colours(image, data)
    layout, highest = _stored_layout(image), _highest_value(image)
    tags = getattr(image, "tag_v2", {})
    signed = tags.get(TiffImagePlugin.SAMPLEFORMAT) == (2,)
    inverted = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    values = np.asarray(loaded(image, data))
    if image.mode == "1":
        values = values.view(np.uint8) != 0  # Pillow's true is the byte 255
    if inverted and image.mode in ("1", "L"):
        values = ~values
    if highest:
        values = np.rint(values * (highest / (65535 if image.mode == "I" else 255)))
        return values.astype(np.uint16 if highest > 255 else np.uint8)
    if layout[:3] in _STRETCHED:
        return values // _STRETCHED[layout[:3]]
    if image.format == "TIFF" and image.mode in ("L", "I"):
        return values.view(f"{'i' if signed else 'u'}{values.itemsize}")
    return values


def _stored_layout(image: Image.Image) -> str:
    """Return Pillow's name for the way the pixels lie in the file, such as ``RGB;16B``. Loading forgets it."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    layout = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return layout if isinstance(layout, str) else image.mode


def _highest_value(image: Image.Image) -> int | None:
    """Return the top of a PGM's or PPM's range, if Pillow stretches that to its own. Loading forgets it."""
    tiles = getattr(image, "tile", None)
    return (
        tiles[0].args[1]
        if tiles and tiles[0].codec_name in ("ppm", "ppm_plain") and image.mode != "1"
        else None
    )


def _altered_by_pillow(image: Image.Image, data: bytes) -> str | None:
    bands = len(image.getbands())
    if image.format == "JPEG2000":
        bits = data[data.index(_JPEG2000_SIZES) + 42] + 1
        return None if bits == 8 or (bits, bands) == (16, 1) else f"with {bands} x {bits} bits"
    if image.format != "TIFF":
        return (
            "with colours of 16 bits"
            if image.format != "PNG" and has_16_bit_colours(image)
            else None
        )
    tags = getattr(image, "tag_v2", {})
    if tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) != bands:
        return "with extra bands"
    if (
        bands > 1
        and tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        and max(tags[TiffImagePlugin.BITSPERSAMPLE]) > 8
    ):
        return "with planes of 16 bits"
    if (
        data.startswith(b"MM")
        and image.mode in ("I", "F")
        and tags.get(TiffImagePlugin.COMPRESSION, 1) != 1
    ):
        return "that is compressed and big-endian"
    return None


def _16_bit_colours(image: Image.Image, data: bytes) -> Values:
    """Pillow keeps one byte of each value, and which one depends on the byte order that it is told. So ask twice."""
    layout = _stored_layout(image)

    def read_as(other: str) -> Values:
        again: Any = open_image(without_metadata(data))
        again.tile = [
            tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))
            for tile in again.tile
        ]
        return np.asarray(again)

    if layout == "LA;16B":  # its four bytes pass as those of RGBA
        return read_as("RGBA").view(">u2")
    big_endian = layout.endswith("B") or (layout.endswith("N") and not np.little_endian)
    return read_as(layout).astype(np.uint16) << 8 | read_as(
        layout[:-1] + ("L" if big_endian else "B")
    )
