"""The kind `rgb`, and images under `auto`: three channels of 8 bits, with a warning where that loses information."""

import contextlib
import functools

import numpy as np
from PIL import Image

from shardmix.catalog.images import comes_upright, open_image, orientation, without_metadata
from shardmix.process import jpeg
from shardmix.process.context import DecodeContext
from shardmix.process.geometry import Geometry, Picture, reduction
from shardmix.process.resampling import Pixels, filtered

_PHOTOGRAPHS = ("JPEG", "MPO")
_FEW_LEVELS = 40  # a lone picture with no more than these looks like a mask
_FEW_COLOURS = 32  # the same, for a picture in colour that goes with another


def rgb(data: bytes, context: DecodeContext) -> Picture:
    auto, header = context.kind.name == "auto", jpeg.read_header(data)
    if header is None or context.exact_resize:
        image = opened(data, context)
        cut = functools.partial(_by_pillow, image, data, context)
        return Picture((image.height, image.width), orientation(image), cut, auto, comes_upright(image))
    context.check_pixels(*header.size)

    def cut_quickly(geometry: Geometry) -> Pixels:
        if found := jpeg.decode(data, header, geometry):
            return filtered(found[0], geometry, exact=False, reduced=found[1])
        return _by_pillow(opened(data, context), data, context, geometry)

    return Picture(header.size, orientation(open_image(data)) if header.has_exif else None, cut_quickly, auto)


def opened(data: bytes, context: DecodeContext) -> Image.Image:
    image = open_image(data)
    context.check_pixels(image.height, image.width)
    return image


def loaded(image: Image.Image, data: bytes) -> Image.Image:
    """The image with its pixels. A PNG may have damaged metadata behind them."""
    try:
        image.load()
    except Exception:
        if image.format != "PNG":
            raise
        image = open_image(without_metadata(data))
        image.load()
    return image


def stored_layout(image: Image.Image) -> str:
    """Pillow's name for the way the pixels lie in the file, such as ``RGB;16B``. Loading forgets it."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else None
    layout = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return layout if isinstance(layout, str) else image.mode


def highest_value(image: Image.Image) -> int | None:
    """The top of a PGM's or PPM's range, if Pillow stretches that to its own. Loading forgets it."""
    tiles = getattr(image, "tile", None)
    return tiles[0].args[1] if tiles and tiles[0].codec_name in ("ppm", "ppm_plain") and image.mode != "1" else None


def has_16_bit_colours(image: Image.Image) -> bool:
    """Whether an image that is not yet loaded has more bits than Pillow keeps of colours."""
    deep = stored_layout(image).endswith((";16B", ";16L", ";16N")) or (highest_value(image) or 0) > 255
    return deep and image.mode in ("RGB", "RGBA")


def _by_pillow(image: Image.Image, data: bytes, context: DecodeContext, geometry: Geometry) -> Pixels:
    reduced, auto = 1, context.kind.name == "auto"
    if image.format in _PHOTOGRAPHS and not context.exact_resize:
        width, factor = image.width, reduction(*geometry.as_stored())
        drafted = image.draft("RGB", (image.width // factor, image.height // factor))
        reduced = round(width / drafted[1][2]) if drafted else 1
    if auto and has_16_bit_colours(image):
        _warn_of_depth(context)
    image = loaded(image, data)
    if auto and _may_be_labels(image, geometry):
        context.warn(
            "it may hold class ids or depth, which decoding it as an image changes. If so, use the kind mask or "
            "depth, and otherwise rgb"
        )
    pixels = np.asarray(_opaque(_in_8_bits(image, context), context))
    with contextlib.suppress(Exception):  # later frames may be damaged
        if auto and image.format not in _PHOTOGRAPHS and getattr(image, "is_animated", False):
            for_all = "the kind video" if image.format in ("GIF", "PNG") else "a function"
            context.warn(
                f"it has several frames, and only the first is used. For all, use {for_all}, and otherwise rgb"
            )
    return filtered(pixels, geometry, context.exact_resize, reduced)


def _may_be_labels(image: Image.Image, geometry: Geometry) -> bool:
    """Whether an image looks like a mask, and will not keep its values. Nothing in a file says that it is one."""
    if image.format in _PHOTOGRAPHS or image.mode not in ("1", "L", "LA", "P", "PA", "I", "RGB", "RGBA"):
        return False
    in_colour = image.mode.startswith("RGB")
    if not (geometry.rescales or image.mode.startswith("P")) or (geometry.alone and in_colour):
        return False
    most = _FEW_LEVELS if geometry.alone else _FEW_COLOURS if in_colour else 2**10
    return len(image.getcolors(most) or ()) > 1


def _warn_of_depth(context: DecodeContext) -> None:
    context.warn("it has more than 8 bits, which are reduced to 8. To keep its values, use the kind depth or mask")


def _in_8_bits(image: Image.Image, context: DecodeContext) -> Image.Image:
    """Scale an image with a wider range. Pillow's own conversion would clip all but its darkest pixels to white."""
    if image.mode[0] not in "IF":
        return image
    values, auto = np.nan_to_num(np.asarray(image)), context.kind.name == "auto"
    low, high = values.min(), values.max()
    fits = low >= 0 and high <= 255 and (image.mode != "F" or not (values % 1).any())
    if image.mode.startswith("I;16") and not (fits and auto and not context.resized):
        values, lossy = values >> 8, auto
    elif fits:
        lossy = False
    elif image.mode == "F":
        values, lossy = values * 255 if low >= 0 and high <= 1 else values, True
    else:
        values, lossy = values >> 8 if low >= 0 and high < 2**16 else values, True
    if lossy:
        _warn_of_depth(context)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def _opaque(image: Image.Image, context: DecodeContext) -> Image.Image:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if background := context.kind.background:
            image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
        elif context.kind.name == "auto" and image.getchannel("A").getextrema() != (255, 255):
            context.warn(
                "it has transparent pixels, and their hidden colours show. Use the kind {rgb: {background: white}} to "
                "blend them, or rgb to go on as now"
            )
    return image if image.mode == "RGB" else image.convert("RGB")
