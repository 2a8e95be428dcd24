"""Reads the exact numbers that an image file stores.

Pillow prepares images for display, and so changes the numbers of some formats. This module undoes
that where it can, and refuses the file where it cannot. Pillow forgets how a file is stored once it
has loaded the pixels, so the functions here need an image that is not yet loaded.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from shardmix.errors import DataError
from shardmix.process.ambiguity import FUNCTION_PLACEHOLDER, Ambiguity
from shardmix.process.context import DecodeContext
from shardmix.util.images import open_image, without_metadata

Values: TypeAlias = NDArray[Any]

JPEG_FORMATS = ("JPEG", "MPO")
# Pillow multiplies greys of 2 and 4 bits by these, to spread them over 0 to 255.
_GREY_SCALE_FACTORS = {"L;2": 85, "L;4": 17}
_JPEG2000_SIZ_MARKER = b"\xff\x4f\xff\x51"  # starts the header that has each channel's bit depth


def open_within_limits(data: bytes, context: DecodeContext) -> Image.Image:
    """Read an image's header, and raise if it has more pixels than the limits allow."""
    image = open_image(data)
    context.check_pixels(image.height, image.width)
    return image


def open_losslessly(data: bytes, context: DecodeContext) -> Image.Image:
    """Read an image's header, and raise unless `stored_values` can give all its numbers exactly."""
    image = open_within_limits(data, context)
    if feature := _feature_that_pillow_alters(image, data):
        raise DataError(
            f"its values cannot be read exactly, as it is a {image.format} file {feature}. Save it "
            "as PNG or npy, or give its kind a function, as in {depth: {read: module:function}}"
        )
    if has_more_frames(image, data):
        raise Ambiguity(
            "has several pages or frames, and all but the first would be lost",
            context.kind.changed(read=FUNCTION_PLACEHOLDER),
            "Name a function that makes one array of its bytes",
        )
    return image


def load_pixels(image: Image.Image, data: bytes) -> Image.Image:
    """Return the image with its pixels loaded, even if a PNG has corrupt metadata after them."""
    try:
        image.load()
    except Exception:
        if image.format != "PNG":
            raise
        image = open_image(without_metadata(data))
        image.load()
    return image


def has_16_bit_colours(image: Image.Image) -> bool:
    """Tell whether a colour image has more bits in each channel than the 8 that Pillow keeps."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    return _raw_mode(image).endswith((";16B", ";16L", ";16N")) or (_ppm_maxval(image) or 0) > 255


def has_more_frames(image: Image.Image, data: bytes) -> bool:
    """Tell whether an image has several frames or pages. A preview, of another size, is none."""
    if image.format in JPEG_FORMATS:
        return False
    try:
        if not getattr(image, "is_animated", False):
            return False
        second = open_image(data)
        second.seek(1)
    except Exception:  # corruption after the first frame must not cost the picture
        return False
    return second.size == image.size


def count_channels(image: Image.Image) -> int:
    """Return the number of stored channels. Pillow reports 16-bit grey with alpha as four."""
    return 2 if _raw_mode(image) == "LA;16B" else len(image.getbands())


def stored_values(image: Image.Image, data: bytes) -> Values:
    """Return the numbers that the file stores, as [H, W] or [H, W, C]."""
    if has_16_bit_colours(image):
        return _read_16_bit_colours(image, data)
    grey_scale_factor = _GREY_SCALE_FACTORS.get(_raw_mode(image)[:3])
    maxval = _ppm_maxval(image)
    tiff_tags = getattr(image, "tag_v2", {})
    is_signed = tiff_tags.get(TiffImagePlugin.SAMPLEFORMAT) == (2,)
    white_is_zero = tiff_tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0

    values = np.asarray(load_pixels(image, data))
    if image.mode == "1":
        values = values.view(np.uint8) != 0  # Pillow's true is the byte 255
    if white_is_zero and image.mode in ("1", "L"):
        values = ~values
    if maxval:
        pillows_maxval = 65535 if image.mode == "I" else 255
        values = np.rint(values * (maxval / pillows_maxval))
        return values.astype(np.uint16 if maxval > 255 else np.uint8)
    if grey_scale_factor:
        return values // grey_scale_factor
    if image.format == "TIFF" and image.mode in ("L", "I"):
        sign = "i" if is_signed else "u"
        return values.view(f"{sign}{values.itemsize}")
    return values


def _raw_mode(image: Image.Image) -> str:
    """Return Pillow's name for how the file stores its pixels, such as ``RGB;16B``."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    raw_mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return raw_mode if isinstance(raw_mode, str) else image.mode


def _ppm_maxval(image: Image.Image) -> int | None:
    """Return the top of a PGM's or PPM's range, if Pillow rescales that to 255 or 65535."""
    tiles = getattr(image, "tile", None)
    if tiles and tiles[0].codec_name in ("ppm", "ppm_plain") and image.mode != "1":
        return tiles[0].args[1]
    return None


def _feature_that_pillow_alters(image: Image.Image, data: bytes) -> str | None:
    """Describe what makes Pillow change a file's numbers irreversibly, or return None."""
    if image.format == "JPEG2000":
        bands = len(image.getbands())
        bits = data[data.index(_JPEG2000_SIZ_MARKER) + 42] + 1
        is_exact = bits == 8 or (bits == 16 and bands == 1)
        return None if is_exact else f"with {bands} x {bits} bits"
    if image.format == "TIFF":
        return _tiff_feature_that_pillow_alters(image, data)
    if image.format != "PNG" and has_16_bit_colours(image):
        return "with colours of 16 bits"
    return None


def _tiff_feature_that_pillow_alters(image: Image.Image, data: bytes) -> str | None:
    bands = len(image.getbands())
    tags = getattr(image, "tag_v2", {})
    if tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) != bands:
        return "with extra bands"
    is_planar = bands > 1 and tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    if is_planar and max(tags[TiffImagePlugin.BITSPERSAMPLE]) > 8:
        return "with planes of 16 bits"
    is_big_endian = data.startswith(b"MM")
    is_compressed = tags.get(TiffImagePlugin.COMPRESSION, 1) != 1
    if is_big_endian and is_compressed and image.mode in ("I", "F"):
        return "that is compressed and big-endian"
    return None


def _read_16_bit_colours(image: Image.Image, data: bytes) -> Values:
    """Read a colour image with all its 16 bits.

    Pillow keeps only the high byte of each value. Told the opposite byte order, it keeps the low
    byte instead. So the file is decoded twice.
    """
    raw_mode = _raw_mode(image)
    if raw_mode == "LA;16B":  # its four bytes can pass as those of one RGBA pixel
        return _decode_with_raw_mode(data, "RGBA").view(">u2")
    is_big_endian = raw_mode.endswith("B") or (raw_mode.endswith("N") and not np.little_endian)
    opposite_mode = raw_mode[:-1] + ("L" if is_big_endian else "B")
    high_bytes = _decode_with_raw_mode(data, raw_mode)
    low_bytes = _decode_with_raw_mode(data, opposite_mode)
    return high_bytes.astype(np.uint16) << 8 | low_bytes


def _decode_with_raw_mode(data: bytes, raw_mode: str) -> Values:
    """Decode an image as if its header had said that the pixels are stored in `raw_mode`."""
    image: Any = open_image(without_metadata(data))
    tiles = []
    for tile in image.tile:
        arguments = raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:])
        tiles.append(tile._replace(args=arguments))
    image.tile = tiles
    return np.asarray(image)
